#include "api/report/document.h"

#include <ctype.h>
#include <math.h>

enum { INDENT = 2, FLOAT_DIGITS = 7 };

static void release_document(void *document)
{
    json_decref(document);
}

void document_hold(Arena *arena, json_t *document)
{
    arena_defer(arena, release_document, document);
}

Status document_parse(Arena *arena, const char *json, json_t **document, Error *err)
{
    json_error_t fault;
    *document = json_loads(json, 0, &fault);
    if (!*document)
        return fail(err, BAD_MODEL, "the report is no valid JSON: %s", fault.text);
    document_hold(arena, *document);
    long long version = field_integer(*document, "version");
    if (version < 1)
        return fail(err, BAD_MODEL, "the report has no version");
    if (version > REPORT_VERSION)
        return fail(err, UNSUPPORTED, "the report has version %lld, and this release reads up to %d: upgrade onnx-fuse",
                    version, REPORT_VERSION);
    return OK;
}

const char *document_format(Arena *arena, const json_t *document, JsonLayout layout)
{
    static const size_t layout_flags[] = {
        [LAYOUT_COMPACT] = JSON_COMPACT | JSON_REAL_PRECISION(FLOAT_DIGITS),
        [LAYOUT_INDENTED] = JSON_INDENT(INDENT) | JSON_REAL_PRECISION(FLOAT_DIGITS),
        [LAYOUT_EXACT] = JSON_COMPACT,
    };
    size_t flags = JSON_ENCODE_ANY | JSON_ENSURE_ASCII | layout_flags[layout];
    size_t size = json_dumpb(document, NULL, 0, flags);
    char *json = NEW_ARRAY(arena, char, size + sizeof "\n");
    json_dumpb(document, json, size, flags);
    if (layout == LAYOUT_INDENTED)
        json[size] = '\n';
    return json;
}

json_t *json_text(Arena *arena, const char *text)
{
    json_t *string = json_string(text);
    if (string)
        return string;
    char *ascii = arena_strdup(arena, text);
    for (char *c = ascii; *c; c++)
        if (!isascii((unsigned char)*c))
            *c = '?';
    return json_string(ascii);
}

json_t *json_finite(double number)
{
    return isfinite(number) ? json_real(number) : json_null();
}

json_t *json_appended(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

const char *text_of(const json_t *value)
{
    return json_is_string(value) ? json_string_value(value) : "";
}

const char *field_text(const json_t *object, const char *key)
{
    return text_of(json_object_get(object, key));
}

long long field_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

double field_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

bool field_is_set(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}
