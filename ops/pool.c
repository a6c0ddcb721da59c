/* Pools over a sliding window. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/taps.h"
#include "ops/walk.h"
#include "ops/window.h"

#include <math.h>

typedef enum { POOL_MAX, POOL_AVERAGE, POOL_LP } PoolKind;

typedef struct {
    PoolKind kind;
    Window window;
    const int64_t *dims; /* of the input's plane */
    bool counts_padding;
    double power;
} Pool;

static Status pool_infer(Infer *infer)
{
    Window window;
    TRY(read_window(infer, NULL, &window));
    if (node_int(infer->node, "p", 2) < 1)
        return reject(infer, "p must be 1 or more");
    set_windowed_shape(infer, &window, infer->in[0]->dims[CHANNEL_AXIS]);
    if (infer->node->output_count > 1)
        copy_shape(&infer->out[1], infer->out);
    return OK;
}

/* Walks the taps that fall inside the input, and returns how many an average counts. */
static double walk_window(const Pool *pool, const int64_t *position, Walk *walk)
{
    const Window *window = &pool->window;
    Layout layout = dense_layout(window->rank, pool->dims);
    int64_t box[MAX_SPATIAL_RANK], first, end;
    double counted = 1;
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t before = window->pad_before[axis], step = window->dilations[axis];
        int64_t start = position[axis] * window->strides[axis] - before;
        steps_inside(start, step, window->kernel[axis], pool->dims[axis], &first, &end);
        box[axis] = end - first;
        if (box[axis] > 0)
            layout.offset += (start + first * step) * layout.strides[axis];
        if (box[axis] > 1)
            layout.strides[axis] *= step;
        if (pool->counts_padding)
            steps_inside(start + before, step, window->kernel[axis],
                         before + pool->dims[axis] + window->pad_after[axis], &first, &end);
        counted *= (double)(end - first);
    }
    walk_start(walk, window->rank, box, 1, &layout);
    return counted;
}

static double pool_window(const Pool *pool, const double *plane, const int64_t *position, int64_t *peak)
{
    Walk walk;
    double counted = walk_window(pool, position, &walk), total = 0;
    *peak = -1;
    while (walk_next(&walk)) {
        for (int64_t i = 0; i < walk.length; i++) {
            int64_t at = walk.at[0] + i * walk.step[0];
            if (pool->kind != POOL_MAX)
                total += pool->kind == POOL_LP ? pow(fabs(plane[at]), pool->power) : plane[at];
            else if (*peak < 0 || plane[at] > plane[*peak] || isnan(plane[*peak]))
                *peak = at;
        }
    }
    if (pool->kind == POOL_MAX)
        return *peak < 0 ? -INFINITY : plane[*peak];
    return pool->kind == POOL_LP ? pow(total, 1 / pool->power) : total / counted;
}

static int64_t to_column_major(const Pool *pool, int64_t flat)
{
    int64_t result = 0;
    for (int axis = pool->window.rank - 1; axis >= 0; axis--) {
        result = result * pool->dims[axis] + flat % pool->dims[axis];
        flat /= pool->dims[axis];
    }
    return result;
}

static Status run_pool(Eval *eval, PoolKind kind)
{
    const Node *node = eval->node;
    const Tensor *input = eval->in[0];
    Tensor *out = eval->out, *indices = eval_output(eval, 1);
    Pool pool = {kind, .dims = input->dims + FIRST_SPATIAL_AXIS,
                 .counts_padding = node_int(node, "count_include_pad", 0), .power = (double)node_int(node, "p", 2)};
    bool column_major = node_int(node, "storage_order", 0);
    Inspection inspection;
    TRY(read_window(inspect_eval(&inspection, eval), NULL, &pool.window));
    Lanes planes = lanes_of(input, FIRST_SPATIAL_AXIS, input->rank);
    double *values = eval_scratch(eval, DTYPE_FLOAT64, planes.length);
    if (!values)
        return OUT_OF_MEMORY;

    int64_t position[MAX_SPATIAL_RANK] = {0}, written = 0, peak;
    for (int64_t plane = 0; plane < planes.outer; plane++) {
        read_lane(input, planes, plane, DTYPE_FLOAT64, values);
        do {
            store_double(out->dtype, out->data, written, pool_window(&pool, values, position, &peak));
            if (indices && peak >= 0)
                peak = plane * planes.length + (column_major ? to_column_major(&pool, peak) : peak);
            if (indices)
                ((int64_t *)indices->data)[written] = peak;
            written++;
        } while (next_index(pool.window.rank, out->dims + FIRST_SPATIAL_AXIS, position));
    }
    return OK;
}

static Status window_taps(const Infer *infer, int axis, int64_t positions, TapKind kind, Taps *taps)
{
    if (axis < FIRST_SPATIAL_AXIS) {
        *taps = taps_unchanged(infer->arena, positions);
        return OK;
    }
    Window window;
    TRY(read_window(infer, NULL, &window));
    int own = axis - FIRST_SPATIAL_AXIS;
    int64_t size = infer->in[0]->dims[axis].constant, before = window.pad_before[own], step = window.dilations[own];
    bool counts_padding = node_int(infer->node, "count_include_pad", 0);
    *taps = taps_create(infer->arena, kind, positions, window.kernel[own] < size ? window.kernel[own] : size);
    taps->fill = kind == TAPS_LARGEST ? -INFINITY : counts_padding ? 0 : NAN;
    for (int64_t position = 0; position < positions; position++) {
        int64_t start = position * window.strides[own], first, end, first_padded, end_padded;
        steps_inside(start - before, step, window.kernel[own], size, &first, &end);
        steps_inside(start, step, window.kernel[own], before + size + window.pad_after[own], &first_padded,
                     &end_padded);
        for (int64_t tap = first, at = position * taps->count; tap < end; tap++, at++) {
            taps->sources[at] = (int32_t)(start - before + tap * step);
            taps->weights[at] = 1 / (float)(counts_padding ? end_padded - first_padded : end - first);
        }
    }
    return OK;
}

static Status max_pool_taps(const Infer *infer, int axis, int64_t positions, Taps *taps)
{
    return window_taps(infer, axis, positions, TAPS_LARGEST, taps);
}

static Status average_pool_taps(const Infer *infer, int axis, int64_t positions, Taps *taps)
{
    return window_taps(infer, axis, positions, TAPS_WEIGH, taps);
}

static Status max_pool_eval(Eval *eval)
{
    return run_pool(eval, POOL_MAX);
}

static Status average_pool_eval(Eval *eval)
{
    return run_pool(eval, POOL_AVERAGE);
}

static Status lp_pool_eval(Eval *eval)
{
    return run_pool(eval, POOL_LP);
}

const OpDef pool_ops[] = {
    ONNX_OP("MaxPool", 1, {1, 1}, {1, 2}, {T_NUMBER}, {T_AS_0, T_INT64}, .infer = pool_infer, .eval = max_pool_eval,
            .taps = max_pool_taps, .depends = depends_on_window, .halves = HALVES_FLOAT16, .flags = "ceil_mode"),
    ONNX_OP("AveragePool", 1, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, .infer = pool_infer, .eval = average_pool_eval,
            .taps = average_pool_taps, .depends = depends_on_window, .halves = HALVES_FLOAT16, .flags = "ceil_mode"),
    ONNX_OP("LpPool", 2, {1, 1}, {1, 1}, {T_FLOAT}, {T_AS_0}, .infer = pool_infer, .eval = lp_pool_eval,
            .depends = depends_on_window, .flags = "ceil_mode"),
    {0},
};
