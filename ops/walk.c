#include "ops/walk.h"

#include "ops/eval.h"

Layout dense_layout(int rank, const int64_t *dims)
{
    Layout layout = {0};
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        layout.strides[axis] = stride;
        stride *= dims[axis];
    }
    return layout;
}

Layout broadcast_layout(int rank, const int64_t *dims, int to_rank)
{
    Layout dense = dense_layout(rank, dims), layout = {0};
    for (int axis = 0; axis < rank; axis++)
        if (dims[axis] != 1)
            layout.strides[to_rank - rank + axis] = dense.strides[axis];
    return layout;
}

/* Axes are kept innermost first. */
static void add_outer_axis(Walk *walk, int64_t size, const Layout *layouts, int axis)
{
    int inner = walk->rank - 1;
    bool joins = inner >= 0;
    for (int i = 0; joins && i < walk->count; i++)
        joins = layouts[i].strides[axis] == walk->strides[inner][i] * walk->dims[inner];
    if (joins) {
        walk->dims[inner] *= size;
        return;
    }
    for (int i = 0; i < walk->count; i++)
        walk->strides[walk->rank][i] = layouts[i].strides[axis];
    walk->index[walk->rank] = 0;
    walk->dims[walk->rank++] = size;
}

void walk_start(Walk *walk, int rank, const int64_t *dims, int count, const Layout *layouts)
{
    int64_t elements = shape_count(rank, dims);
    walk->rank = 0;
    walk->count = count;
    for (int axis = rank - 1; axis >= 0 && elements; axis--)
        if (dims[axis] != 1)
            add_outer_axis(walk, dims[axis], layouts, axis);
    walk->length = walk->rank ? walk->dims[0] : 1;
    walk->rows = elements / walk->length;
    walk->row = 0;
    for (int i = 0; i < MAX_WALKERS; i++) {
        walk->at[i] = i < count ? layouts[i].offset : 0;
        walk->step[i] = i < count && walk->rank ? walk->strides[0][i] : 1;
    }
}

bool walk_next(Walk *walk)
{
    if (walk->row == walk->rows)
        return false;
    if (walk->row++ == 0)
        return true;
    for (int axis = 1; axis < walk->rank; axis++) {
        bool wraps = ++walk->index[axis] == walk->dims[axis];
        for (int i = 0; i < walk->count; i++)
            walk->at[i] += walk->strides[axis][i] * (wraps ? 1 - walk->dims[axis] : 1);
        if (!wraps)
            break;
        walk->index[axis] = 0;
    }
    return true;
}

void copy_box(int rank, const int64_t *dims, const Tensor *source, Layout from, Tensor *target, Layout to)
{
    int64_t size = (int64_t)dtype_size(source->dtype);
    Walk walk;
    walk_start(&walk, rank, dims, 2, (Layout[]){from, to});
    while (walk_next(&walk))
        copy_elements((size_t)size, (const char *)source->data + walk.at[0] * size, walk.step[0],
                      (char *)target->data + walk.at[1] * size, walk.step[1], walk.length);
}

void copy_dense(int rank, const int64_t *dims, const Tensor *source, Layout from, Tensor *target)
{
    copy_box(rank, dims, source, from, target, dense_layout(rank, dims));
}

void copy_permuted(const Tensor *source, const int *order, Tensor *target)
{
    Layout dense = dense_layout(source->rank, source->dims), from = {0};
    target->rank = source->rank;
    for (int axis = 0; axis < source->rank; axis++) {
        target->dims[axis] = source->dims[order[axis]];
        from.strides[axis] = dense.strides[order[axis]];
    }
    copy_dense(target->rank, target->dims, source, from, target);
}

bool next_index(int rank, const int64_t *dims, int64_t *index)
{
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (++index[axis] < dims[axis])
            return true;
        index[axis] = 0;
    }
    return false;
}
