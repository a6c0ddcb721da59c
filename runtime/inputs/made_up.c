#include "runtime/inputs/made_up.h"

#include "runtime/inputs/random.h"

enum { DEFAULT_LENGTH = 8, UNKNOWN_VOCABULARY = 32, USUAL_PATCHES = 14, USUAL_IMAGE_SIDE = 224 };

Tensor *feed_find(const Feed *feed, const InputRole *input)
{
    for (size_t i = 0; input && i < feed->count; i++)
        if (strcmp(feed->items[i].name, input->port->name) == 0)
            return &feed->items[i].tensor;
    return NULL;
}

void batch_fit(const Roles *roles, Batch *batch)
{
    if (roles->batch >= 0)
        batch->batch = roles->batch;
    if (roles->length >= 0)
        batch->length = roles->length;
    if (roles->past >= 0)
        batch->past = roles->past;
}

static int64_t side_of(const InputRole *input, const Batch *batch)
{
    if (batch->patches)
        return batch->patches * input->patch;
    bool is_image = input->port->rank > FIRST_SPATIAL_AXIS + 1;
    int64_t side = USUAL_PATCHES * input->patch;
    return is_image && side > USUAL_IMAGE_SIDE ? USUAL_IMAGE_SIDE : side;
}

/* What an axis is made, if the model leaves it free. An encoder's states are as long as the mask. */
static int64_t free_size(const InputRole *input, const Batch *batch, int axis)
{
    int rank = input->port->rank, from_end = rank - axis;
    int64_t slots = batch->past + batch->length;
    switch (input->role) {
    case ROLE_TOKENS:
    case ROLE_SEGMENTS:
    case ROLE_POSITIONS:
        return from_end == 1 ? batch->length : from_end == 2 ? batch->batch : 1;
    case ROLE_PAST_LENGTH:
    case ROLE_TOTAL_LENGTH:
    case ROLE_LAST_SLOT:
        return axis == 0 ? batch->batch : 1;
    case ROLE_MASK:
    case ROLE_SOURCE_MASK:
        return axis == 0 ? batch->batch : from_end == 1 ? slots : from_end == 2 ? batch->length : 1;
    case ROLE_CACHE:
    case ROLE_DATA:
        if (input->patch && axis >= FIRST_SPATIAL_AXIS)
            return side_of(input, batch);
        if (axis == input->token_axis)
            return input->role == ROLE_CACHE ? batch->past : slots;
        /* Keys and values may be stacked along a fixed first axis. */
        return axis == 0 || (axis == 1 && input->sizes[0] >= 0) ? batch->batch : 1;
    default:
        return 1;
    }
}

Tensor made_up_shape(const InputRole *input, const Batch *batch)
{
    Tensor tensor = {input->port->dtype, input->port->rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.dims[axis] = input->sizes[axis] >= 0 ? input->sizes[axis] : free_size(input, batch, axis);
    return tensor;
}

/* The slots [begin, end) of a row's `slots` that hold real tokens. */
static void find_real_slots(const Batch *batch, int64_t row, int64_t slots, int64_t *begin, int64_t *end)
{
    int64_t padding = batch->padding ? batch->padding[row % batch->batch] : 0;
    *begin = batch->pads_left ? padding : 0;
    *end = batch->pads_left ? slots : slots - padding;
}

static void fill_positions(const Batch *batch, Tensor *tensor)
{
    int64_t length = tensor->rank ? tensor->dims[tensor->rank - 1] : 1, begin = 0, end;
    for (int64_t row = 0; row * length < tensor_count(tensor); row++) {
        /* One list for all rows counts slots. */
        if (tensor->rank > 1)
            find_real_slots(batch, row, batch->past + length, &begin, &end);
        for (int64_t token = 0; token < length; token++) {
            int64_t position = batch->past + token - begin;
            store_integer(tensor->dtype, tensor->data, row * length + token, position > 0 ? position : 0);
        }
    }
}

double mask_element(const InputRole *mask, bool is_real)
{
    if (mask->sense == SENSE_ADDED)
        return is_real ? 0 : -dtype_max(mask->port->dtype);
    return is_real == (mask->sense == SENSE_ZERO_HIDES);
}

/* A query axis is causal where there is a cache. */
static void fill_mask(const Roles *roles, const InputRole *mask, const Batch *batch, Tensor *tensor)
{
    double kept = mask_element(mask, true), hidden = mask_element(mask, false);
    int64_t first_row = 0;
    for (const InputRole *earlier = roles->inputs; batch->staggers_masks && earlier < mask; earlier++)
        first_row += earlier->role == ROLE_MASK;
    int64_t slots = tensor->dims[tensor->rank - 1], queries = tensor->rank > 2 ? tensor->dims[tensor->rank - 2] : 1;
    int64_t lines = tensor_count(tensor) / slots, begin, end;
    int64_t used = batch->fills_from_start ? batch->past + batch->length : slots;
    for (int64_t line = 0; line < lines; line++) {
        find_real_slots(batch, first_row + (tensor->rank > 1 ? line / (lines / tensor->dims[0]) : 0), used, &begin,
                        &end);
        int64_t causal_end = used - queries + line % queries + 1;
        if (mask->role == ROLE_MASK && roles_first(roles, ROLE_CACHE) && causal_end < end)
            end = causal_end;
        for (int64_t slot = 0; slot < slots; slot++)
            store_double(tensor->dtype, tensor->data, line * slots + slot, slot >= begin && slot < end ? kept : hidden);
    }
}

static double make_up_element(const InputRole *input, const Batch *batch, Random *random)
{
    if (input->role == ROLE_CACHE_FLAG)
        return batch->past > 0;
    if (input->role == ROLE_PAST_LENGTH)
        return (double)batch->past;
    if (input->role == ROLE_TOTAL_LENGTH || input->role == ROLE_LAST_SLOT)
        return (double)(batch->past + batch->length - (input->role == ROLE_LAST_SLOT));
    if (input->role == ROLE_TOKENS)
        return (double)random_below(random, input->table_rows ? input->table_rows : UNKNOWN_VOCABULARY);
    /* A speed, a temperature or a scale must be positive, and is often divided by. */
    if (dtype_is_float(input->port->dtype) && input->port->rank <= 1)
        return 0.5 + random_fraction(random);
    if (dtype_is_float(input->port->dtype))
        return 2 * random_fraction(random) - 1;
    return input->role == ROLE_SEGMENTS ? 0 : 1;
}

static void fill_input(const Roles *roles, const InputRole *input, const Batch *batch, Tensor *tensor)
{
    Random random = random_open(batch->seed, (uint64_t)(input - roles->inputs));
    if (input->role == ROLE_POSITIONS)
        fill_positions(batch, tensor);
    else if (input->role == ROLE_MASK || input->role == ROLE_SOURCE_MASK)
        fill_mask(roles, input, batch, tensor);
    else
        for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
            store_double(tensor->dtype, tensor->data, i, make_up_element(input, batch, &random));
}

Status make_up_input(const Roles *roles, const InputRole *input, const Batch *batch, Arena *arena, Tensor *tensor,
                     Error *err)
{
    const Port *port = input->port;
    if (port->rank == RANK_UNKNOWN || !dtype_is_number(port->dtype))
        return fail(err, UNSUPPORTED, "input '%s' cannot be made up: it is not declared as numbers of a known rank",
                    port->name);
    *tensor = made_up_shape(input, batch);
    if (tensor_allocate(arena, tensor, err) != OK)
        return add_context(err, "input '%s'", port->name);
    if (tensor_count(tensor) > 0)
        fill_input(roles, input, batch, tensor);
    return OK;
}

Status make_up_inputs(const Roles *roles, const Batch *batch, Arena *arena, Feed *feed, Error *err)
{
    *feed = (Feed){0};
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        if (input->role == ROLE_DEFAULTED || (input->role == ROLE_CACHE && batch->has_session_cache))
            continue;
        Tensor tensor;
        TRY(make_up_input(roles, input, batch, arena, &tensor, err));
        VECTOR_PUSH(arena, *feed, (NamedTensor){input->port->name, tensor});
    }
    return OK;
}

Status make_up_default_inputs(const Roles *roles, Arena *arena, Feed *feed, Error *err)
{
    Batch batch = {.batch = 1, .length = DEFAULT_LENGTH};
    batch_fit(roles, &batch);
    return make_up_inputs(roles, &batch, arena, feed, err);
}

static void close_cache(void *cache)
{
    cache_close(cache);
}

Status open_cache_for(Session *session, const Roles *roles, int64_t rows, int64_t capacity, Arena *arena, Cache **cache,
                      Error *err)
{
    VECTOR(CacheEntry) entries = {0};
    for (size_t i = 0; i < roles->count; i++) {
        const InputRole *input = &roles->inputs[i];
        if (input->role != ROLE_CACHE)
            continue;
        CacheEntry entry = {i, input->present, input->token_axis};
        Tensor shape = made_up_shape(input, &(Batch){.batch = rows, .past = capacity});
        memcpy(entry.dims, shape.dims, sizeof entry.dims);
        VECTOR_PUSH(arena, entries, entry);
    }
    TRY(cache_open(session, entries.items, entries.count, cache, err));
    arena_defer(arena, close_cache, *cache);
    return OK;
}
