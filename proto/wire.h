#ifndef PROTO_WIRE_H
#define PROTO_WIRE_H

/*
 * Protobuf's wire format in a mapped file. protobuf-c copies all that it unpacks and recurses without limit, so it is
 * given one small message at a time, and only after wire_check has passed the whole file.
 */

#include "graph/mapping.h"
#include "proto/schema.h"

#include <stdbool.h>

enum { MAX_VARINT_BYTES = 10, WIRE_TYPE_BITS = 3 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} Span;

typedef struct {
    const Mapping *file;
    MappedWindow window;
} Wire;

typedef struct {
    uint32_t number;
    ProtobufCWireType type;
    Span whole, payload;
    Span rest; /* of the message, after this field */
} Field;

/* One bit for each field number. The schema has none above 63. */
typedef uint64_t FieldSet;
#define FIELD(number) (UINT64_C(1) << (number))

bool field_is_in(const Field *field, FieldSet fields);

/* Returns how many bytes it took. */
size_t wire_put_varint(uint8_t *bytes, uint64_t value);

Span wire_whole_file(const Wire *wire);
/* Checks every length, wire type and limit of the file, taken as one message. */
Status wire_check(Wire *wire, const ProtobufCMessageDescriptor *descriptor, Error *err);

/* Steps to the first field of `field->rest`. False at the end. */
bool wire_next(Wire *wire, Field *field);
/* The same, but skips the fields with other numbers. */
bool wire_next_numbered(Wire *wire, uint32_t number, Field *field);
#define FOR_EACH_FIELD(field, wire, message) for (Field field = {.rest = (message)}; wire_next(wire, &(field));)
#define FOR_EACH_NUMBERED(field, wire, message, number)                                                                \
    for (Field field = {.rest = (message)}; wire_next_numbered(wire, number, &(field));)

/* How often a field occurs. `last`, which may be NULL, gets the last one or zeros. */
size_t wire_count(Wire *wire, Span message, uint32_t number, Field *last);
/* Call this before reading a payload that may be large, so that its pages are given back later. */
void wire_touch(Wire *wire, Span bytes);
/* Empty if the field is absent, and cut at any NUL. */
const char *wire_text(Arena *arena, Wire *wire, Span message, uint32_t number);

/* Unpacks the chosen fields into `arena`. Absent strings are NULL. Refuses a string that holds a NUL. */
Status wire_unpack(Arena *arena, Wire *wire, Span message, const ProtobufCMessageDescriptor *descriptor,
                   FieldSet fields, void *unpacked, Error *err);

static inline const char *or_empty(const char *text)
{
    return text ? text : "";
}

#endif
