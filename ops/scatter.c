/* Operators that write updates into a copy of their input. */

#include "ops/families.h"
#include "ops/indices.h"
#include "ops/map.h"
#include "ops/sizes.h"

enum { UPDATES = 2 };
enum { REDUCTION_MEAN = 5 };

static const char *const reductions[] = {"none", "add", "mul", "min", "max", [REDUCTION_MEAN] = "mean", NULL};
static const Loops *const reduction_loops[] = {NULL, &add_loops, &mul_loops, &min_loops, &max_loops};

static Status check_updates(Infer *infer, const Type *expected)
{
    int reduction;
    TRY(infer_choice(infer, "reduction", reductions, &reduction));
    if (reduction && is_to_run(infer) && is_typed(infer, infer->out) && !dtype_is_number(infer->out->dtype))
        return unsupported(infer, "a reduction of %s is not implemented", dtype_name(infer->out->dtype));
    if (expected->rank != RANK_UNKNOWN)
        TRY(require_rank(infer, UPDATES, expected->rank, expected->rank));
    for (int axis = 0; axis < expected->rank; axis++)
        TRY(require_equal(infer, infer->in[UPDATES]->dims[axis], expected->dims[axis],
                          "the sizes of updates and indices"));
    return infer_same_shape(infer);
}

/* Without loops, the updates replace what is there. */
static void apply_updates(const Places *places, const Loops *loops, const Tensor *updates, Tensor *out)
{
    for (int64_t i = 0; i < places->count; i++) {
        Tensor target = {out->dtype, 1, {places->block}, element_at(out, places->offsets[i])};
        Tensor update = {updates->dtype, 1, {places->block}, element_at(updates, i * places->block)};
        if (loops)
            map_tensors(loops, &target, &update, &target, 0, 0);
        else
            copy_elements(dtype_size(out->dtype), update.data, 1, target.data, 1, places->block);
    }
}

static Status scatter_mean(Eval *eval, const Places *places)
{
    bool real = dtype_is_float(eval->out->dtype);
    Tensor sums, counts = {DTYPE_INT64, 1, {tensor_count(eval->out)}};
    TRY(eval_staging(eval, eval->out, real ? DTYPE_FLOAT64 : DTYPE_INT64, &sums));
    TRY(tensor_allocate(eval->arena, &counts, eval->err));
    store_result(eval->in[0], &sums);
    apply_updates(places, &add_loops, eval->in[UPDATES], &sums);

    int64_t *terms = counts.data;
    fill_tensor(&counts, &(int64_t){1});
    for (int64_t i = 0; i < places->count * places->block; i++)
        terms[places->offsets[i / places->block] + i % places->block]++;
    for (int64_t i = 0; i < counts.dims[0]; i++) {
        if (real)
            ((double *)sums.data)[i] /= (double)terms[i];
        else
            ((int64_t *)sums.data)[i] = dim_div(dim_of(tensor_integer(&sums, i)), dim_of(terms[i])).constant;
    }
    store_result(&sums, eval->out);
    return OK;
}

static Status scatter_places(Eval *eval, const Places *places)
{
    int reduction = eval_choice(eval, "reduction", reductions);
    if (reduction == REDUCTION_MEAN)
        return scatter_mean(eval, places);
    TRY(eval_copy(eval));
    apply_updates(places, reduction_loops[reduction], eval->in[UPDATES], eval->out);
    return OK;
}

static Status scatter_elements_infer(Infer *infer)
{
    TRY(check_element_indices(infer));
    return check_updates(infer, infer->in[1]);
}

static Status scatter_elements_eval(Eval *eval)
{
    Places places;
    TRY(element_places(eval, &places));
    return scatter_places(eval, &places);
}

static Status scatter_nd_infer(Infer *infer)
{
    TRY(infer_tuple_shape(infer, 0));
    Type expected = *infer->out;
    return check_updates(infer, &expected);
}

static Status scatter_nd_eval(Eval *eval)
{
    Places places;
    TRY(tuple_places(eval, 0, &places));
    return scatter_places(eval, &places);
}

enum { CACHE_AXIS = -2, CACHE_UPDATE = 1, CACHE_POSITIONS };

static const char *const cache_modes[] = {"linear", "circular", NULL};

static Status tensor_scatter_infer(Infer *infer)
{
    const Type *cache = infer->in[0], *update = infer->in[CACHE_UPDATE],
               *positions = infer_input(infer, CACHE_POSITIONS);
    int sequence, mode;
    TRY(infer_axis(infer, CACHE_AXIS, &sequence));
    TRY(infer_choice(infer, "mode", cache_modes, &mode));
    if (sequence == 0)
        return reject(infer, "the axis is that of the batch");
    TRY(require_rank(infer, CACHE_UPDATE, cache->rank, cache->rank));
    TRY(require_rank(infer, CACHE_POSITIONS, 1, 1));
    for (int axis = 0; axis < cache->rank; axis++)
        if (axis != sequence)
            TRY(require_equal(infer, cache->dims[axis], update->dims[axis], "the sizes of cache and update"));
    if (positions)
        TRY(require_equal(infer, cache->dims[0], positions->dims[0], "the batch sizes of cache and indices"));
    return infer_same_shape(infer);
}

static Status tensor_scatter_eval(Eval *eval)
{
    const Tensor *update = eval->in[CACHE_UPDATE], *positions = eval_input(eval, CACHE_POSITIONS);
    int axis = eval_axis(eval, CACHE_AXIS);
    bool circular = eval_choice(eval, "mode", cache_modes);
    Lanes cache = lanes_of(eval->out, axis, axis + 1);
    int64_t count = update->dims[axis], per_batch = cache.outer / eval->out->dims[0];
    TRY(eval_copy(eval));
    for (int64_t outer = 0; outer < cache.outer; outer++) {
        int64_t first = positions ? tensor_integer(positions, outer / per_batch) : 0;
        if (first < 0 || (!circular && first > cache.length - count))
            return fail(eval->err, BAD_INPUT,
                        "%" PRId64 " entries from index %" PRId64 " on do not fit a cache of %" PRId64, count, first,
                        cache.length);
        for (int64_t i = 0; i < count; i++) {
            int64_t slot = outer * cache.length + (first % cache.length + i) % cache.length;
            copy_elements(dtype_size(update->dtype), element_at(update, (outer * count + i) * cache.inner), 1,
                          element_at(eval->out, slot * cache.inner), 1, cache.inner);
        }
    }
    return OK;
}

enum { TRILU_DIAGONAL = 1 };

static Status trilu_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, 2, MAX_RANK));
    TRY(require_scalar(infer, TRILU_DIAGONAL));
    return infer_same_shape(infer);
}

static int64_t clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

static Status trilu_eval(Eval *eval)
{
    Tensor *out = eval->out;
    const Tensor *given = eval_input(eval, TRILU_DIAGONAL);
    int64_t rows = out->dims[out->rank - 2], columns = out->dims[out->rank - 1];
    int64_t diagonal = clamp(given ? tensor_integer(given, 0) : 0, -rows, columns);
    bool upper = node_int(eval->node, "upper", 1);
    TRY(eval_copy(eval));
    for (int64_t row = 0, count = tensor_count(out) / columns; row < count; row++) {
        int64_t edge = clamp(row % rows + diagonal + !upper, 0, columns);
        Tensor dropped = {
            out->dtype, 1, {upper ? edge : columns - edge}, element_at(out, row * columns + (upper ? 0 : edge))};
        fill_tensor(&dropped, NULL);
    }
    return OK;
}

/* The data keeps its place. The other inputs keep theirs but along the axis that is written along. */
static void follow_unwritten_axes(const Link *link, int default_axis, Dependence *on)
{
    int written;
    if (infer_axis(link->infer, default_axis, &written) != OK)
        return;
    for (int axis = 0; axis < link->infer->in[link->input]->rank; axis++)
        if (link->input == 0 || axis != written)
            follow_axis(on, axis, link->index[axis]);
}

static void scatter_elements_depends(const Link *link, Dependence *on)
{
    follow_unwritten_axes(link, 0, on);
}

static void tensor_scatter_depends(const Link *link, Dependence *on)
{
    follow_unwritten_axes(link, CACHE_AXIS, on);
}

static void scatter_nd_depends(const Link *link, Dependence *on)
{
    int rank = link->infer->in[link->input]->rank, tuples = link->infer->in[1]->rank - 1;
    int shift = link->infer->in[0]->rank - rank;
    for (int axis = link->input == 0 ? 0 : tuples; link->input != 1 && axis < rank; axis++)
        follow_axis(on, axis, link->index[axis + shift]);
}

#define ENTRY(name, since, infer_function, eval_function, ...)                                                         \
    ONNX_OP(name, since, {3, 3}, {1, 1}, {T_ANY, T_INDEX, T_AS_0}, {T_AS_0}, .infer = (infer_function),                \
            .eval = (eval_function), .purposes = {[1] = FOR_INDICES, FOR_UPDATES}, __VA_ARGS__)

const OpDef scatter_ops[] = {
    ENTRY("Scatter", 9, scatter_elements_infer, scatter_elements_eval, .depends = scatter_elements_depends,
          .traits = OP_OVERWRITES),
    ENTRY("ScatterElements", 11, scatter_elements_infer, scatter_elements_eval, .depends = scatter_elements_depends,
          .halves = HALVES_BOTH, .traits = OP_OVERWRITES),
    ENTRY("ScatterND", 11, scatter_nd_infer, scatter_nd_eval, .depends = scatter_nd_depends, .halves = HALVES_BOTH,
          .traits = OP_OVERWRITES | OP_INDEXES_BY_TUPLES),
    ONNX_OP("TensorScatter", 24, {2, 3}, {1, 1}, {T_ANY, T_AS_0, T_INDEX}, {T_AS_0}, .infer = tensor_scatter_infer,
            .eval = tensor_scatter_eval, .depends = tensor_scatter_depends, .traits = OP_OVERWRITES),
    ONNX_OP("Trilu", 14, {1, 2}, {1, 1}, {T_ANY, T_INDEX}, {T_AS_0}, .infer = trilu_infer, .eval = trilu_eval,
            .depends = depends_on_same_element, .kind = KIND_MOVER, .halves = HALVES_FLOAT16),
    {0},
};
