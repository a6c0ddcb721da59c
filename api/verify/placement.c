#include "api/verify/placement.h"

#include <string.h>

/* Stands for a size that inference does not know. */
static const Dim no_size = {-1};

static Dim size_of(const Value *value, const Tensor *tensor, int axis)
{
    if (!value || value->type.rank != tensor->rank)
        return no_size;
    Dim size = value_dim(value, axis);
    return dim_has_kind(size, ATOM_FOUND_SIZE) ? no_size : size;
}

static bool is_unknown(Dim size)
{
    return dim_equal(size, no_size);
}

static int64_t stride_of(const Tensor *tensor, int axis)
{
    return shape_count(tensor->rank - axis - 1, tensor->dims + axis + 1);
}

static void add_cache_spans(const Subject *subject, const Feed *feed, Padding *padding)
{
    const InputRole *cache = roles_first(&subject->roles, ROLE_CACHE);
    const Tensor *past = feed_find(feed, cache);
    if (!past || past->rank <= cache->token_axis || past->dims[cache->token_axis] >= padding->slots)
        return;
    Dim all = padding->spans[0].size, old = size_of(cache->port->value, past, cache->token_axis);
    int64_t length = past->dims[cache->token_axis];
    Dim added = is_unknown(all) || is_unknown(old) ? no_size : dim_sub(all, old);
    padding->spans[padding->span_count++] = (Span){added, padding->slots - length, length};
    padding->spans[padding->span_count++] = (Span){old, length};
}

/* A mask that is as long as another input by itself does not cover the cache. */
static void tie_to_inputs(const Subject *subject, Padding *padding)
{
    const Roles *roles = &subject->roles;
    for (int span = padding->span_count > 1; span >= 0; span--) {
        Dim size = padding->spans[span].size;
        for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++)
            for (int axis = 0; input->role != ROLE_MASK && axis < input->port->value->type.rank; axis++)
                padding->is_tied |= !dim_is_constant(size) && dim_equal(value_dim(input->port->value, axis), size);
        if (padding->is_tied) {
            padding->span_count = span ? padding->span_count : 1;
            return;
        }
    }
}

bool find_padding(const Subject *subject, const InputRole *mask, const Feed *feed, Arena *arena, Padding *padding)
{
    const Tensor *tensor = feed_find(feed, mask);
    if (!tensor || tensor->rank == 0 || !dtype_is_number(tensor->dtype) || tensor_count(tensor) == 0)
        return false;
    int last = tensor->rank - 1;
    int64_t count = tensor_count(tensor), rows = last ? tensor->dims[0] : 1, slots = tensor->dims[last];
    /* With an axis of queries, padding is what none of them sees. */
    bool *is_padding = memset(NEW_ARRAY(arena, bool, (size_t)(rows * slots)), true, (size_t)(rows * slots));
    for (int64_t i = 0; i < count; i++) {
        double element = tensor_double(tensor, i);
        if (mask->sense == SENSE_ADDED ? element > -LEAST_PENALTY : (element != 0) == (mask->sense == SENSE_ZERO_HIDES))
            is_padding[i / (count / rows) * slots + i % slots] = false;
    }
    const Value *value = mask->port->value;
    *padding = (Padding){
        rows, slots, is_padding, last ? size_of(value, tensor, 0) : dim_of(1), {{size_of(value, tensor, last), slots}},
        1};
    add_cache_spans(subject, feed, padding);
    tie_to_inputs(subject, padding);
    return memchr(is_padding, true, (size_t)(rows * slots));
}

typedef enum { FIT_NONE, FIT_BY_NUMBER, FIT_PROVED, FIT_AS_FACTOR } Fit;

/* How an axis of symbolic `size` and actual `length` holds `part`, which is `part_length` long. */
static Fit fit_of(Dim size, int64_t length, Dim part, int64_t part_length, bool trusts_symbols)
{
    if (part_length == 0 || length % part_length != 0)
        return FIT_NONE;
    if (is_unknown(size) || is_unknown(part) || (dim_is_constant(size) && dim_is_constant(part)))
        return FIT_BY_NUMBER;
    if (dim_is_constant(size))
        return FIT_NONE;
    if (dim_equal(size, part))
        return length == part_length ? FIT_PROVED : FIT_NONE;
    if (dim_divide_exactly(size, part, &(Dim){0}) && !dim_is_constant(part))
        return FIT_AS_FACTOR;
    return trusts_symbols ? FIT_NONE : FIT_BY_NUMBER;
}

typedef struct {
    const Padding *padding;
    const Value *value;
    const Tensor *tensor;
    Arena *arena;
    Placements found;
} Search;

static void add_if_apart(Search *search, Placement placement)
{
    int64_t rows = search->padding->rows;
    if (rows > 1 && placement.row_stride % (placement.token_stride * placement.length) != 0 &&
        placement.token_stride % (placement.row_stride * rows) != 0)
        return;
    for (const Placement *old = search->found.items; old < search->found.items + search->found.count; old++)
        if (old->row_stride == placement.row_stride && old->token_stride == placement.token_stride &&
            old->length == placement.length && old->first_slot == placement.first_slot)
            return;
    VECTOR_PUSH(search->arena, search->found, placement);
}

static Fit fit_of_rows(const Padding *padding, const Value *value, const Tensor *tensor, int axis)
{
    /* Batches are often equal only by a broadcast that inference does not see through. */
    return fit_of(size_of(value, tensor, axis), tensor->dims[axis], padding->row_size, padding->rows, false);
}

/* Rows may share their axis with the tokens or the heads, as its major or its minor part. */
static void add_with_rows(Search *search, Placement placement)
{
    const Tensor *tensor = search->tensor;
    int64_t rows = search->padding->rows;
    placement.row_stride = 1;
    if (rows == 1)
        add_if_apart(search, placement);
    for (int axis = 0; rows > 1 && axis < tensor->rank; axis++) {
        Fit fit = fit_of_rows(search->padding, search->value, tensor, axis);
        if (!fit || (fit == FIT_BY_NUMBER && tensor->dims[axis] != rows && axis != 0))
            continue;
        placement.row_stride = stride_of(tensor, axis) * (tensor->dims[axis] / rows);
        add_if_apart(search, placement);
        placement.row_stride = stride_of(tensor, axis);
        add_if_apart(search, placement);
    }
}

static bool is_mentioned(const Atom *atom, const void *dim)
{
    return dim_mentions(*(const Dim *)dim, atom);
}

/* Tokens were put before or after the span's, or some were cut off. */
static bool is_shifted(Dim size, Dim span)
{
    return !dim_is_constant(size) && !dim_is_constant(span) && !dim_any_atom(dim_sub(size, span), is_mentioned, &span);
}

static void add_for_span(Search *search, int axis, const Span *span)
{
    const Padding *padding = search->padding;
    Dim size = size_of(search->value, search->tensor, axis);
    int64_t length = search->tensor->dims[axis], stride = stride_of(search->tensor, axis);
    Fit fit = fit_of(size, length, span->size, span->length, padding->is_tied);
    Placement placement = {0, stride, span->length, span->first_slot, axis, fit >= FIT_PROVED, !dim_is_constant(size)};
    if (fit >= FIT_PROVED || (fit && (length == span->length || length == span->length * padding->rows))) {
        add_with_rows(search, placement);
        placement.token_stride = stride * (length / span->length);
        add_with_rows(search, placement);
    } else if (is_shifted(size, span->size)) {
        placement.length = length;
        add_with_rows(search, placement);
        placement.first_slot += span->length - length;
        add_with_rows(search, placement);
    }
}

Placements find_placements(const Padding *padding, const Value *value, const Tensor *tensor, Arena *arena)
{
    Search search = {padding, value, tensor, arena};
    for (int axis = 0; tensor_count(tensor) > 0 && axis < tensor->rank; axis++)
        for (int span = 0; span < padding->span_count; span++)
            add_for_span(&search, axis, &padding->spans[span]);
    return search.found;
}

int64_t find_row_stride(const Padding *padding, const Value *value, const Tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (fit_of_rows(padding, value, tensor, axis) == FIT_PROVED)
            return stride_of(tensor, axis);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->dims[axis] == padding->rows)
            return stride_of(tensor, axis);
    return 0;
}

bool is_at_padding(const Padding *padding, const Placement *placement, int64_t index)
{
    int64_t row = index / placement->row_stride % padding->rows;
    int64_t slot = index / placement->token_stride % placement->length + placement->first_slot;
    return slot >= 0 && slot < padding->slots && padding->is_padding[row * padding->slots + slot];
}

int64_t count_padding_in_row(const Padding *padding, int64_t row)
{
    int64_t count = 0;
    for (int64_t slot = 0; slot < padding->slots; slot++)
        count += padding->is_padding[row * padding->slots + slot];
    return count;
}
