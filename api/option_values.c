#include "api/option_values.h"

#include "api/report/text.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

enum { DECIMAL = 10 };

Status parse_switch(const char *text, bool *value, Error *err)
{
    if (strcmp(text, "0") != 0 && strcmp(text, "1") != 0)
        return fail(err, BAD_USAGE, "'%s' is neither 0 nor 1", text);
    *value = *text == '1';
    return OK;
}

Status parse_integer(const char *text, int64_t least, int64_t most, int64_t *value, Error *err)
{
    char *end;
    errno = 0;
    int64_t number = strtoll(text, &end, DECIMAL);
    if (end == text || *end || errno || number < least || number > most)
        return fail(err, BAD_USAGE, "'%s' is not a whole number from %" PRId64 " to %" PRId64, text, least, most);
    *value = number;
    return OK;
}

Status parse_int(const char *text, int least, int most, int *value, Error *err)
{
    int64_t number;
    TRY(parse_integer(text, least, most, &number, err));
    *value = (int)number;
    return OK;
}

Status parse_float(const char *text, float least, float most, float *value, Error *err)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    char *end;
    float number = strtof_l(text, &end, plain);
    freelocale(plain);
    if (end == text || *end || !(number >= least && number <= most))
        return fail(err, BAD_USAGE, "'%s' is not a number from %g to %g", text, least, most);
    *value = number;
    return OK;
}

Status parse_integers(Arena *arena, const char *text, int64_t least, int64_t most, Integers *values, Error *err)
{
    Items items = split_list(arena, text);
    for (size_t i = 0; i < items.count; i++) {
        int64_t number;
        TRY(parse_integer(items.items[i], least, most, &number, err));
        VECTOR_PUSH(arena, *values, number);
    }
    return OK;
}

Status parse_choice(Arena *arena, const char *text, const char *const *names, int count, int *index, Error *err)
{
    Text known = {.arena = arena};
    for (int i = 0; i < count; i++) {
        if (strcmp(text, names[i]) == 0) {
            *index = i;
            return OK;
        }
        text_append_item(&known, ", ", names[i]);
    }
    return fail(err, BAD_USAGE, "'%s' is unknown; choose from %s", text, text_finish(&known));
}

Items split_list(Arena *arena, const char *text)
{
    Items items = {0};
    for (char *rest = arena_strdup(arena, text); rest;) {
        const char *item = strsep(&rest, ",");
        VECTOR_PUSH(arena, items, item);
    }
    return items;
}
