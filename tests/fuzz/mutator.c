/*
 * Changes one field of a protobuf message and mends the lengths around it. Changing bytes at random would seldom get
 * past the first check of a file.
 */

#include "tests/fuzz/harness.h"

#include "proto/wire.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SITES = 1 << 16, MAX_DEPTH = 32, GROWTH = 64, TRIES = 2000, NEIGHBOURHOOD = 120, NO_PARENT = -1 };

typedef struct {
    Field field;
    const ProtobufCFieldDescriptor *declared;
    int parent;
} Site;

typedef struct {
    Arena *arena;
    Mapping input;
    Site *sites;
    int count;
    unsigned seed;
} Mutator;

static size_t random_below(Mutator *mutator, size_t count)
{
    return (size_t)rand_r(&mutator->seed) % count;
}

static void find_sites(Mutator *mutator, Span message, const ProtobufCMessageDescriptor *descriptor, int parent,
                       int depth)
{
    Wire wire = {&mutator->input};
    FOR_EACH_FIELD (field, &wire, message) {
        const ProtobufCFieldDescriptor *declared = protobuf_c_message_descriptor_get_field(descriptor, field.number);
        if (!declared || mutator->count == MAX_SITES)
            continue;
        mutator->sites[mutator->count++] = (Site){field, declared, parent};
        if (declared->type == PROTOBUF_C_TYPE_MESSAGE && field.type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED &&
            depth < MAX_DEPTH)
            find_sites(mutator, field.payload, declared->descriptor, mutator->count - 1, depth + 1);
    }
}

static Span join(Arena *arena, Span a, Span b)
{
    uint8_t *bytes = arena_alloc(arena, 1, a.size + b.size);
    memcpy(mempcpy(bytes, a.bytes, a.size), b.bytes, b.size);
    return (Span){bytes, a.size + b.size};
}

static Span varint(Arena *arena, uint64_t value)
{
    uint8_t *bytes = arena_alloc(arena, 1, MAX_VARINT_BYTES);
    return (Span){bytes, wire_put_varint(bytes, value)};
}

static Span with_payload(Arena *arena, const Field *field, Span payload)
{
    Span head = varint(arena, (uint64_t)field->number << WIRE_TYPE_BITS | field->type);
    if (field->type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
        head = join(arena, head, varint(arena, payload.size));
    return join(arena, head, payload);
}

/* The whole input, with `whole` in place of a site. */
static Span replace(const Mutator *mutator, const Site *site, Span whole)
{
    const Site *parent = site->parent == NO_PARENT ? NULL : &mutator->sites[site->parent];
    Span around = parent ? parent->field.payload : (Span){mutator->input.bytes, mutator->input.size};
    Span before = {around.bytes, (size_t)(site->field.whole.bytes - around.bytes)};
    Span changed = join(mutator->arena, join(mutator->arena, before, whole), site->field.rest);
    return parent ? replace(mutator, parent, with_payload(mutator->arena, &parent->field, changed)) : changed;
}

static int64_t telling_number(Mutator *mutator)
{
    static const int64_t edges[] = {
        INT64_MIN, INT64_MIN + 1,    INT32_MIN,        -65,           16,       17, 32, 64, 65, 255, 4096, 1 << 20,
        INT32_MAX, INT64_C(1) << 32, INT64_C(1) << 55, INT64_MAX - 1, INT64_MAX};
    enum { SMALL_COUNT = 16, LEAST_SMALL = -4 };
    if (random_below(mutator, 3))
        return LEAST_SMALL + (int64_t)random_below(mutator, SMALL_COUNT);
    return edges[random_below(mutator, COUNT_OF(edges))];
}

/* The payload of another site of the same field: this rewires nodes, and swaps operators and attributes. */
static Span borrowed_payload(Mutator *mutator, const Site *site)
{
    size_t count = (size_t)mutator->count, reach = random_below(mutator, 2) ? NEIGHBOURHOOD : count;
    size_t start = (size_t)(site - mutator->sites) + count - reach / 2 % count;
    for (int i = 0; i < TRIES; i++) {
        const Site *other = &mutator->sites[(start + random_below(mutator, reach)) % count];
        if (other != site && other->declared == site->declared && other->field.type == site->field.type)
            return other->field.payload;
    }
    return site->field.payload;
}

static Span changed_payload(Mutator *mutator, const Site *site)
{
    Span payload = site->field.payload;
    int64_t number = telling_number(mutator);
    if (site->field.type == PROTOBUF_C_WIRE_TYPE_VARINT)
        return varint(mutator->arena, (uint64_t)number);
    uint8_t *bytes = memcpy(arena_alloc(mutator->arena, 1, payload.size + GROWTH), payload.bytes, payload.size);
    /* Shapes, axes and indices are raw int64 data. */
    if (site->declared->type == PROTOBUF_C_TYPE_BYTES && payload.size >= sizeof number && random_below(mutator, 4)) {
        memcpy(bytes + random_below(mutator, payload.size / sizeof number) * sizeof number, &number, sizeof number);
        return (Span){bytes, payload.size};
    }
    bool may_resize = site->field.type == PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED;
    size_t size = LLVMFuzzerMutate(bytes, payload.size, payload.size + (may_resize ? GROWTH : 0));
    return (Span){bytes, may_resize ? size : payload.size};
}

static Span mutate_site(Mutator *mutator, const Site *site)
{
    enum { DROP, REPEAT, BORROW, BORROW_TOO, CHANGE, WAYS = CHANGE + 4 };
    const Field *field = &site->field;
    size_t way = random_below(mutator, WAYS);
    if (way == DROP)
        return (Span){field->whole.bytes, 0};
    if (way == REPEAT)
        return join(mutator->arena, field->whole, with_payload(mutator->arena, field, borrowed_payload(mutator, site)));
    /* A name changed at random is merely unknown. */
    bool borrow = way < CHANGE || (site->declared->type == PROTOBUF_C_TYPE_STRING && way > CHANGE);
    return with_payload(mutator->arena, field,
                        borrow ? borrowed_payload(mutator, site) : changed_payload(mutator, site));
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    enum { ONE_BLIND_MUTATION_IN = 16 };
    static Site sites[MAX_SITES];
    Mutator mutator = {arena_create(), {data, size}, sites, .seed = seed};
    find_sites(&mutator, (Span){data, size}, fuzzed_message, NO_PARENT, 0);
    Span result = {0};
    if (mutator.count && random_below(&mutator, ONE_BLIND_MUTATION_IN)) {
        const Site *site = &sites[random_below(&mutator, (size_t)mutator.count)];
        result = replace(&mutator, site, mutate_site(&mutator, site));
    }
    bool fits = result.bytes && result.size <= max_size;
    if (fits)
        memcpy(data, result.bytes, result.size);
    arena_destroy(mutator.arena);
    return fits ? result.size : LLVMFuzzerMutate(data, size, max_size);
}
