#include "optimizer/rotary/rotation.h"

#include <string.h>

/* One loaded channel times a factor. */
typedef struct {
    int64_t *columns; /* for each head */
    Factor factor;
} Part;

typedef struct {
    Part parts[2];
    int count;
} Channel;

typedef struct {
    const Frame *frame;
    const Flow *flow;
    Table *cache;
    Table located; /* from a load to its column as a formula */
    TokenLayout layout;
    Channel *channels;
    bool has_odd_factor;
} Reader;

static bool add_part(Reader *reader, const Term *load, Factor factor, int64_t channel)
{
    const Frame *frame = reader->frame;
    Arena *arena = frame->tracer->arena;
    Channel *sum = &reader->channels[channel];
    void **column = table_slot_pointer(&reader->located, load);
    if (!*column) {
        TokenLayout layout;
        *column = NEW(arena, Dim);
        if (!locate_column(frame, &load->at, &layout, *column) ||
            (reader->layout.source && !same_layout(&layout, &reader->layout)))
            return false;
        reader->layout = layout;
    }
    if (sum->count == 2)
        return false;
    Part *part = &sum->parts[sum->count++];
    *part = (Part){NEW_ARRAY(arena, int64_t, (size_t)frame->heads), factor};
    for (int64_t head = 0; head < frame->heads; head++)
        if (!frame_evaluate(frame, *(Dim *)*column, head, channel, &part->columns[head]) || part->columns[head] < 0 ||
            part->columns[head] >= reader->layout.width)
            return false;
    return true;
}

static Provenance provenance_of_term(const Reader *reader, const Term *term)
{
    return term->at.value ? provenance_of(reader->flow, term->at.value) : FROM_SIDE_DATA;
}

static Factor negated(Factor factor)
{
    factor.scale = -factor.scale;
    return factor;
}

static bool multiply_by_side(const Frame *frame, Factor *factor, const Term *product, int side, int64_t channel)
{
    const Factor before = *factor;
    if (!factor_multiply(frame, factor, product->operands[side], channel))
        return false;
    if (!before.term && factor->term && value_made_by(product->at.value, "Mul") &&
        element_of_input(&product->at, side, &factor->operand))
        factor->own_scale = factor->scale / before.scale;
    return true;
}

/* Multiplies a term out into parts. */
static bool expand(Reader *reader, const Term *term, Factor factor, int64_t channel)
{
    term = frame_choose(reader->frame, term, channel);
    const Term *const *operands = term->operands;
    switch (term->kind) {
    case TERM_LOAD:
        return add_part(reader, term, factor, channel);
    case TERM_CAST:
        return dtype_is_float(operands[0]->dtype) && expand(reader, operands[0], factor, channel);
    case TERM_NEGATE:
        return expand(reader, operands[0], negated(factor), channel);
    case TERM_ADD:
    case TERM_SUB:
        return expand(reader, operands[0], factor, channel) &&
               expand(reader, operands[1], term->kind == TERM_ADD ? factor : negated(factor), channel);
    case TERM_MUL: {
        int data = provenance_of_term(reader, operands[1]) > provenance_of_term(reader, operands[0]);
        reader->has_odd_factor = !multiply_by_side(reader->frame, &factor, term, !data, channel);
        return !reader->has_odd_factor && expand(reader, operands[data], factor, channel);
    }
    default:
        return false;
    }
}

static bool same_columns(const Reader *reader, const Part *a, const Part *b)
{
    return memcmp(a->columns, b->columns, (size_t)reader->frame->heads * sizeof *a->columns) == 0;
}

static void place(const Reader *reader, FoundRotation *rotation, int64_t channel, const Part *part)
{
    for (int64_t head = 0; head < reader->frame->heads; head++)
        rotation->input.items[head * reader->frame->size + channel] = part->columns[head];
}

/* first = u * c - v * s and second = v * c + u * s, whichever of its two loads is u. */
static bool read_pair(const Reader *reader, FoundRotation *rotation, int64_t pair)
{
    int64_t first = rotation->interleaved ? 2 * pair : pair,
            second = first + (rotation->interleaved ? 1 : rotation->pairs);
    const Part *a = reader->channels[first].parts, *b = reader->channels[second].parts;
    int crossed = !same_columns(reader, &a[0], &b[0]);
    if (!same_columns(reader, &a[0], &b[crossed]) || !same_columns(reader, &a[1], &b[!crossed]))
        return false;
    for (int u = 0; u < 2; u++) {
        int v = !u;
        if (!factors_match(reader->frame, reader->cache, &a[u].factor, &b[v ^ crossed].factor, 1) ||
            !factors_match(reader->frame, reader->cache, &b[u ^ crossed].factor, &a[v].factor, -1))
            continue;
        rotation->cosines[pair] = a[u].factor;
        rotation->sines[pair] = b[u ^ crossed].factor;
        place(reader, rotation, first, &a[u]);
        place(reader, rotation, second, &a[v]);
        return true;
    }
    return false;
}

static bool read_pairs(const Reader *reader, FoundRotation *rotation, bool interleaved)
{
    rotation->interleaved = interleaved;
    for (int64_t pair = 0; pair < rotation->pairs; pair++)
        if (!read_pair(reader, rotation, pair))
            return false;
    return true;
}

static bool read_unturned(const Reader *reader, FoundRotation *rotation)
{
    for (int64_t channel = 2 * rotation->pairs; channel < reader->frame->size; channel++) {
        const Channel *sum = &reader->channels[channel];
        if (sum->count != 1 || sum->parts[0].factor.kind != FACTOR_CONSTANT || sum->parts[0].factor.scale != 1)
            return false;
        place(reader, rotation, channel, &sum->parts[0]);
    }
    return true;
}

static bool miss(FoundRotation *rotation, RotationMiss why)
{
    rotation->miss = why;
    return false;
}

bool find_rotation(const Frame *frame, const Flow *flow, Table *cache, const Term *term, FoundRotation *rotation)
{
    Arena *arena = frame->tracer->arena;
    Reader reader = {frame, flow, cache, {arena}, .channels = NEW_ARRAY(arena, Channel, (size_t)frame->size)};
    *rotation = (FoundRotation){0};
    int64_t turned = 0;
    for (int64_t channel = 0; channel < frame->size; channel++) {
        if (!expand(&reader, term, (Factor){FACTOR_CONSTANT, 1}, channel))
            return miss(rotation, reader.has_odd_factor ? MISS_FACTORS : MISS_SOURCE);
        turned += turned == channel && reader.channels[channel].count == 2;
    }
    int64_t count = frame->heads * frame->size;
    if (!turned || turned % 2)
        return miss(rotation, MISS_SOURCE);
    rotation->pairs = turned / 2;
    rotation->input = (Columns){reader.layout, NEW_ARRAY(arena, int64_t, (size_t)count), count};
    rotation->cosines = NEW_ARRAY(arena, Factor, (size_t)rotation->pairs);
    rotation->sines = NEW_ARRAY(arena, Factor, (size_t)rotation->pairs);
    if (!read_pairs(&reader, rotation, false) && !read_pairs(&reader, rotation, true))
        return miss(rotation, MISS_PAIRS);
    return read_unturned(&reader, rotation) || miss(rotation, MISS_UNTURNED);
}
