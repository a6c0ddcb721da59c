#ifndef API_REPORT_DOCUMENT_H
#define API_REPORT_DOCUMENT_H

/*
 * The report as JSON, laid out by docs/report.schema.json. Every rendering starts from this form, so that a stored
 * report shows as a new one does. A release may add fields; only a change of meaning raises the version.
 */

#include "api/verify/verify.h"
#include "optimizer/report.h"

#include <jansson.h>

enum { REPORT_VERSION = 1 };

/* Documents live as long as `arena`. */
Status document_build(Arena *arena, const Report *report, bool changed, json_t **document, Error *err);
/* For two models that are compared: it has nothing but the verification that is added. */
Status document_build_comparison(Arena *arena, json_t **document, Error *err);
Status document_add_verification(Arena *arena, json_t *document, const Verification *verification, Error *err);
Status document_parse(Arena *arena, const char *json, json_t **document, Error *err);

void document_hold(Arena *arena, json_t *document);

typedef enum {
    LAYOUT_COMPACT,  /* with numbers as precise as a float */
    LAYOUT_INDENTED, /* likewise, and with a newline at the end */
    LAYOUT_EXACT,    /* compact, with numbers as precise as a double */
} JsonLayout;

const char *document_format(Arena *arena, const json_t *document, JsonLayout layout);

/* Makers for the parts of a document. Each takes over the values given, and hands on a failed allocation as NULL. */
json_t *json_text(Arena *arena, const char *text); /* for any bytes: what is not UTF-8 becomes '?' */
json_t *json_finite(double number);                /* null for an infinity or NaN */
json_t *json_appended(json_t *array, json_t *item);

/* A stored report is anyone's data, so a field that is absent or of another type reads as "", 0, false or NULL. */
const char *text_of(const json_t *value);
const char *field_text(const json_t *object, const char *key);
long long field_integer(const json_t *object, const char *key);
double field_number(const json_t *object, const char *key);
bool field_is_set(const json_t *object, const char *key);

#define FOR_EACH_ITEM(item, array)                                                                                     \
    for (size_t item##_index = 0, item##_once = 1; item##_once; item##_once = 0)                                       \
        for (const json_t *(item); ((item) = json_array_get(array, item##_index)); item##_index++)

#endif
