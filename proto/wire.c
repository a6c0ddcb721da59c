#include "proto/wire.h"

#include "proto/limits.h"

#include <string.h>

enum { VARINT_MORE = 0x80, VARINT_BITS = 7, MAX_FIELD_NUMBER = (1 << 29) - 1 };

typedef enum { STEP_DONE, STEP_CUT_SHORT, STEP_MALFORMED } StepResult;

bool field_is_in(const Field *field, FieldSet fields)
{
    return field->number < 64 && (fields & FIELD(field->number));
}

Span wire_whole_file(const Wire *wire)
{
    return (Span){wire->file->bytes, wire->file->size};
}

static size_t offset_of(const Wire *wire, Span bytes)
{
    return (size_t)(bytes.bytes - wire->file->bytes);
}

void wire_touch(Wire *wire, Span bytes)
{
    window_move(&wire->window, wire->file, offset_of(wire, bytes), bytes.size);
}

static void skip(Span *span, size_t size)
{
    span->bytes += size;
    span->size -= size;
}

size_t wire_put_varint(uint8_t *bytes, uint64_t value)
{
    size_t size = 0;
    for (; value >= VARINT_MORE; value >>= VARINT_BITS)
        bytes[size++] = (uint8_t)(value | VARINT_MORE);
    bytes[size++] = (uint8_t)value;
    return size;
}

static StepResult take_varint(Span *span, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; shift < 64; shift += VARINT_BITS) {
        if (!span->size)
            return STEP_CUT_SHORT;
        uint8_t byte = *span->bytes;
        skip(span, 1);
        *value |= (uint64_t)(byte & ~VARINT_MORE) << shift;
        if (!(byte & VARINT_MORE))
            return STEP_DONE;
    }
    return STEP_MALFORMED;
}

/* Leaves `span` at the payload. */
static StepResult measure_payload(Span *span, ProtobufCWireType type, uint64_t *size)
{
    Span ahead = *span;
    StepResult result = STEP_DONE;
    switch (type) {
    case PROTOBUF_C_WIRE_TYPE_VARINT:
        result = take_varint(&ahead, size);
        *size = span->size - ahead.size;
        return result;
    case PROTOBUF_C_WIRE_TYPE_32BIT:
        *size = sizeof(uint32_t);
        return result;
    case PROTOBUF_C_WIRE_TYPE_64BIT:
        *size = sizeof(uint64_t);
        return result;
    case PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED:
        return take_varint(span, size);
    }
    return STEP_MALFORMED;
}

/* On a failure `rest` stays, and `payload` tells how much was asked for. */
static StepResult take_field(Wire *wire, Field *field)
{
    Span span = field->rest;
    wire_touch(wire, (Span){span.bytes, 1});
    uint64_t tag, size = 0;
    StepResult result = take_varint(&span, &tag);
    field->number = (uint32_t)(tag >> WIRE_TYPE_BITS);
    field->type = (ProtobufCWireType)(tag & ((1 << WIRE_TYPE_BITS) - 1));
    if (result == STEP_DONE && (!field->number || tag >> WIRE_TYPE_BITS > MAX_FIELD_NUMBER))
        result = STEP_MALFORMED;
    if (result == STEP_DONE)
        result = measure_payload(&span, field->type, &size);
    field->payload = (Span){span.bytes, size};
    if (result != STEP_DONE)
        return result;
    if (size > span.size)
        return STEP_CUT_SHORT;
    skip(&span, size);
    field->whole = (Span){field->rest.bytes, field->rest.size - span.size};
    field->rest = span;
    return STEP_DONE;
}

bool wire_next(Wire *wire, Field *field)
{
    return field->rest.size && take_field(wire, field) == STEP_DONE;
}

bool wire_next_numbered(Wire *wire, uint32_t number, Field *field)
{
    while (wire_next(wire, field))
        if (field->number == number)
            return true;
    return false;
}

size_t wire_count(Wire *wire, Span message, uint32_t number, Field *last)
{
    size_t count = 0;
    Field found = {0};
    FOR_EACH_NUMBERED (field, wire, message, number) {
        found = field;
        count++;
    }
    if (last)
        *last = found;
    return count;
}

const char *wire_text(Arena *arena, Wire *wire, Span message, uint32_t number)
{
    Field field;
    if (!wire_count(wire, message, number, &field))
        return "";
    return memcpy(arena_alloc(arena, 1, field.payload.size + 1), field.payload.bytes, field.payload.size);
}

typedef struct {
    Wire *wire;
    size_t nodes, records;
} Checker;

static ProtobufCWireType wire_type_of(ProtobufCType type)
{
    switch (type) {
    case PROTOBUF_C_TYPE_FLOAT:
        return PROTOBUF_C_WIRE_TYPE_32BIT;
    case PROTOBUF_C_TYPE_DOUBLE:
        return PROTOBUF_C_WIRE_TYPE_64BIT;
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_BYTES:
    case PROTOBUF_C_TYPE_MESSAGE:
        return PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    default:
        return PROTOBUF_C_WIRE_TYPE_VARINT;
    }
}

/* Any list of numbers may come packed. */
static bool fits_declaration(const Field *field, const ProtobufCFieldDescriptor *declared)
{
    return field->type == wire_type_of(declared->type) ||
           (field->type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED && declared->label == PROTOBUF_C_LABEL_REPEATED);
}

static Status count_record(Checker *checker, const ProtobufCFieldDescriptor *declared, Error *err)
{
    if (declared->descriptor == &onnx__node_proto__descriptor && ++checker->nodes > MAX_FILE_NODES)
        return fail(err, BAD_MODEL, "has too many nodes: the limit is %d", MAX_FILE_NODES);
    bool is_record = declared->type == PROTOBUF_C_TYPE_MESSAGE || declared->type == PROTOBUF_C_TYPE_STRING;
    if (is_record && ++checker->records > MAX_FILE_RECORDS)
        return fail(err, BAD_MODEL, "has too many names and records: the limit is %d", MAX_FILE_RECORDS);
    return OK;
}

static Status refuse_cut_short(const Wire *wire, const Field *field, Error *err)
{
    size_t missing =
        field->payload.size ? field->payload.size - (wire->file->size - offset_of(wire, field->payload)) : 1;
    return fail(err, BAD_MODEL,
                "is cut short: it ends after %zu bytes, at least %zu too soon; download or copy it again",
                wire->file->size, missing);
}

static Status refuse_damage(const Wire *wire, Span at, const ProtobufCMessageDescriptor *descriptor, int depth,
                            Error *err)
{
    if (depth == 0)
        return fail(err, BAD_MODEL, "is not an ONNX %s, or is damaged at byte %zu",
                    descriptor == &onnx__model_proto__descriptor ? "model" : "tensor", offset_of(wire, at));
    return fail(err, BAD_MODEL, "is damaged or incomplete at byte %zu, inside a %s; download or export it again",
                offset_of(wire, at), descriptor->short_name);
}

static Status check_message(Checker *checker, Span message, const ProtobufCMessageDescriptor *descriptor, int depth,
                            Error *err)
{
    if (depth > MAX_MESSAGE_DEPTH)
        return fail(err, BAD_MODEL, "is nested too deep: the limit is %d levels of messages, or about %d of subgraphs",
                    MAX_MESSAGE_DEPTH, MAX_MESSAGE_DEPTH / 3 - 1);
    for (Field field = {.rest = message}; field.rest.size;) {
        Span start = field.rest;
        StepResult result = take_field(checker->wire, &field);
        const ProtobufCFieldDescriptor *declared = protobuf_c_message_descriptor_get_field(descriptor, field.number);
        bool fits = !declared || fits_declaration(&field, declared);
        if (result == STEP_CUT_SHORT && depth == 0 && declared && fits)
            return refuse_cut_short(checker->wire, &field, err);
        if (result != STEP_DONE || !fits)
            return refuse_damage(checker->wire, start, descriptor, depth, err);
        if (!declared)
            continue;
        TRY(count_record(checker, declared, err));
        if (declared->type == PROTOBUF_C_TYPE_MESSAGE)
            TRY(check_message(checker, field.payload, declared->descriptor, depth + 1, err));
    }
    return OK;
}

Status wire_check(Wire *wire, const ProtobufCMessageDescriptor *descriptor, Error *err)
{
    if (!wire->file->size)
        return fail(err, BAD_MODEL, "is empty (0 bytes); download or export it again");
    Checker checker = {wire};
    return check_message(&checker, wire_whole_file(wire), descriptor, 0, err);
}

static void *allocate(void *arena, size_t size)
{
    return arena_alloc(arena, 1, size);
}

static void leave_to_arena(void *arena, void *memory)
{
    (void)arena;
    (void)memory;
}

/* protobuf-c would cut the string there, and two names could become one. */
static Status check_no_nul(const Field *field, const ProtobufCMessageDescriptor *descriptor, Error *err)
{
    const ProtobufCFieldDescriptor *declared = protobuf_c_message_descriptor_get_field(descriptor, field->number);
    if (declared->type == PROTOBUF_C_TYPE_STRING && memchr(field->payload.bytes, 0, field->payload.size))
        return fail(err, BAD_MODEL, "the %s \"%.200s...\" of a %s holds a NUL character", declared->name,
                    (const char *)field->payload.bytes, descriptor->short_name);
    return OK;
}

Status wire_unpack(Arena *arena, Wire *wire, Span message, const ProtobufCMessageDescriptor *descriptor,
                   FieldSet fields, void *unpacked, Error *err)
{
    size_t size = 0;
    FOR_EACH_FIELD (field, wire, message)
        size += field_is_in(&field, fields) ? field.whole.size : 0;
    if (size > MAX_PROTOBUF_BYTES)
        return fail(err, BAD_MODEL, "a %s holds more than protobuf's limit of 2 GB", descriptor->short_name);

    uint8_t *chosen = arena_alloc(arena, 1, size), *end = chosen;
    FOR_EACH_FIELD (field, wire, message) {
        if (!field_is_in(&field, fields))
            continue;
        wire_touch(wire, field.whole);
        TRY(check_no_nul(&field, descriptor, err));
        end = mempcpy(end, field.whole.bytes, field.whole.size);
    }
    ProtobufCAllocator allocator = {allocate, leave_to_arena, arena};
    ProtobufCMessage *result = protobuf_c_message_unpack(descriptor, &allocator, size, chosen);
    if (!result)
        return refuse_damage(wire, message, descriptor, 1, err);
    memcpy(unpacked, result, descriptor->sizeof_message);
    return OK;
}
