/* Reductions over any axes. */

#include "ops/infer.h"
#include "ops/window.h"
#include "runtime/gpu_launches/fusions.h"
#include "runtime/program.h"

enum { WARP = 32, SHORTEST_LINE_FOR_WARPS = 16 };
/* Lines are cut into parts until there are threads to fill a chip. A second launch then combines each line's. */
enum { WANTED_THREADS = 1 << 18, ELEMENTS_PER_THREAD = 32, FEWEST_PARTS = 4, MOST_PARTS_PER_THREAD = 64 };

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static void launch_parts(Gpu *gpu, ReduceArgs args, int64_t part_length)
{
    args.part_length = part_length;
    args.parts = part_length ? (args.lines.length + part_length - 1) / part_length : 1;
    args.by_warps = args.lines.inner == 1 && part_length >= SHORTEST_LINE_FOR_WARPS;
    *QUEUE_LAUNCH(gpu->queue, reduce) = args;
}

static int64_t whole_vectors(int64_t length)
{
    return (length + VECTOR_LENGTH - 1) / VECTOR_LENGTH * VECTOR_LENGTH;
}

static Status launch_reduce(Gpu *gpu, ReduceArgs args, DType wide, Error *err)
{
    Lines lines = args.lines;
    int64_t lanes = lines.inner == 1 ? WARP : 1;
    int64_t parts =
        least(least(WANTED_THREADS / (lines.outer * lines.inner * lanes), lines.length / (lanes * ELEMENTS_PER_THREAD)),
              lanes * MOST_PARTS_PER_THREAD);
    if (parts >= FEWEST_PARTS) {
        int64_t part_length = whole_vectors((lines.length + parts - 1) / parts);
        lines.length = (lines.length + part_length - 1) / part_length;
        View partial;
        TRY(gpu_temporary(gpu, wide, 1, &(int64_t){lines.outer * lines.length * lines.inner}, &partial, err));
        ReduceArgs first = args;
        first.output_type = args.type = element_type(wide);
        args.input = first.output = device_data(&partial);
        first.finish = args.term = MAP_IDENTITY;
        first.divisor = 1;
        args.centres = NULL;
        args.lines = lines;
        launch_parts(gpu, first, part_length);
    }
    launch_parts(gpu, args, whole_vectors(lines.length));
    return OK;
}

/* False unless the reduced axes are neighbours, as far as they have a size. */
static bool find_lines(const View *view, unsigned axes, Lines *lines)
{
    *lines = (Lines){1, 1, 1};
    for (int axis = 0; axis < view->rank; axis++) {
        bool reduced = axes >> axis & 1;
        if (reduced && view->dims[axis] != 1 && lines->inner != 1)
            return false;
        *(reduced ? &lines->length : lines->length == 1 ? &lines->outer : &lines->inner) *= view->dims[axis];
    }
    return true;
}

static View with_reduced_axes_last(const View *view, unsigned *axes)
{
    int64_t order[MAX_RANK];
    int kept = 0, moved = view->rank - __builtin_popcount(*axes);
    for (int axis = 0; axis < view->rank; axis++)
        order[*axes >> axis & 1 ? moved++ : kept++] = axis;
    *axes = (1U << view->rank) - (1U << kept);
    return view_transposed(view, order);
}

Status gpu_reduce(Gpu *gpu, Reduction reduction, const View *input, unsigned axes, const View *output, Error *err)
{
    if (view_count(output) == 0)
        return OK;
    ReduceArgs args = {.type = element_type(input->dtype),
                       .output_type = element_type(output->dtype),
                       .combination = reduction.combination,
                       .term = reduction.term,
                       .finish = reduction.finish,
                       .output = device_data(output)};
    View source = *input;
    if (!find_lines(&source, axes, &args.lines)) {
        source = with_reduced_axes_last(input, &axes);
        find_lines(&source, axes, &args.lines);
    }
    args.divisor = reduction.averages && args.lines.length ? (float)args.lines.length : 1;
    TRY(gpu_dense(gpu, &source, &source, err));
    TRY(gpu_address(gpu, &source, &args.input, err));
    TRY(gpu_address(gpu, reduction.centres, (const void **)&args.centres, err));
    return launch_reduce(gpu, args, dtype_is_float(input->dtype) ? DTYPE_FLOAT32 : DTYPE_INT64, err);
}

static const struct {
    const char *op_type;
    Reduction reduction;
} reductions[] = {
    {"ReduceSum", {COMBINE_SUM}},
    {"ReduceProd", {COMBINE_PRODUCT}},
    {"ReduceMax", {COMBINE_MAXIMUM}},
    {"ReduceMin", {COMBINE_MINIMUM}},
    {"ReduceMean", {COMBINE_SUM, .averages = true}},
    {"ReduceSumSquare", {COMBINE_SUM, MAP_MULTIPLY}},
    {"ReduceL1", {COMBINE_SUM, MAP_ABSOLUTE}},
    {"ReduceL2", {COMBINE_SUM, MAP_MULTIPLY, MAP_SQUARE_ROOT}},
    {"ReduceLogSum", {COMBINE_SUM, MAP_IDENTITY, MAP_LOG}},
    {"ReduceLogSumExp", {COMBINE_SUM, MAP_EXP, MAP_LOG}},
    {"GlobalAveragePool", {COMBINE_SUM, .averages = true}},
    {"GlobalMaxPool", {COMBINE_MAXIMUM}},
};

static bool is_exact(const Reduction *reduction)
{
    return !reduction->averages && reduction->finish == MAP_IDENTITY;
}

const Reduction *find_reduction(const Node *node)
{
    for (size_t i = 0; i < COUNT_OF(reductions); i++)
        if (node_is(node, reductions[i].op_type))
            return &reductions[i].reduction;
    return NULL;
}

void fuse_widening_reductions(Graph *graph)
{
    Arena *arena = arena_create_child(graph->model->arena);
    const bool *weighted = find_weighted_values(arena, graph->model);
    FOR_EACH_NODE (node, graph) {
        const Reduction *reduction = node_has_trait(node, OP_REDUCES) ? find_reduction(node) : NULL;
        const Node *cast = reduction && is_exact(reduction) ? value_made_by(node->inputs[0], "Cast") : NULL;
        if (!cast || cast->inputs[0]->type.dtype != DTYPE_BOOL || cast->outputs[0]->type.dtype != DTYPE_INT64 ||
            !weighted[cast->outputs[0]->id])
            continue;
        OpDef *widening = arena_copy(graph->model->arena, node->op, sizeof *node->op);
        widening->gives[0] = T_INT64;
        widening->eval = NULL;
        node->op = widening;
        node_set_input(node, 0, cast->inputs[0]);
    }
    arena_destroy(arena);
    graph_sweep(graph);
}

static unsigned reduced_axes(const Call *call)
{
    int rank = call->in[0]->rank;
    unsigned all = (1U << rank) - 1, axes = 0;
    if (!node_has_trait(call->node, OP_REDUCES))
        return all >> FIRST_SPATIAL_AXIS << FIRST_SPATIAL_AXIS;
    Infer infer = call_infer(call);
    List list = infer_list(&infer, 1, "axes");
    for (int64_t i = 0; i < list.count && rank > 0; i++)
        axes |= 1U << (list_at(&list, i).constant + rank) % rank;
    return list.count || node_int(call->node, "noop_with_empty_axes", 0) ? axes : all;
}

/* The kernel's integers are exact, and of the widest type, whose extremes an empty line would give. */
static bool accepts_reduce(const Call *call)
{
    const Reduction *reduction = find_reduction(call->node);
    bool orders = reduction->combination == COMBINE_MAXIMUM || reduction->combination == COMBINE_MINIMUM;
    DType result = call->out[0] ? call->out[0]->dtype : DTYPE_UNKNOWN;
    if (is_gpu_float(result))
        return true;
    return has_element_type(call) && is_exact(reduction) && (result == DTYPE_INT64 || view_count(call->in[0]) > 0) &&
           (orders || result != DTYPE_BOOL);
}

/* Measured from each line's largest element, which must be finite to be subtracted. */
static Status log_sum_exp(const Call *call, Reduction reduction, unsigned axes)
{
    Gpu *gpu = call->backend;
    const View *output = call->out[0];
    View peaks, logarithms;
    TRY(gpu_temporary(gpu, DTYPE_FLOAT32, output->rank, output->dims, &peaks, call->err));
    TRY(gpu_temporary(gpu, DTYPE_FLOAT32, output->rank, output->dims, &logarithms, call->err));
    TRY(gpu_reduce(gpu, (Reduction){COMBINE_MAXIMUM}, call->in[0], axes, &peaks, call->err));
    reduction.centres = &peaks;
    TRY(gpu_reduce(gpu, reduction, call->in[0], axes, &logarithms, call->err));
    const MapSteps add_peak = {3,
                               {{MAP_IS_INFINITE, {0, SOURCE_NONE, SOURCE_NONE}, 1, 1},
                                {MAP_WHERE, {SOURCE_PREVIOUS, 0, 1}},
                                {MAP_ADD, {SOURCE_PREVIOUS, 0, SOURCE_NONE}}}};
    return gpu_map(gpu, &add_peak, VIEWS(&peaks, &logarithms), output, call->err);
}

static Status run_reduce(const Call *call)
{
    Reduction reduction = *find_reduction(call->node);
    if (reduction.term == MAP_EXP)
        return log_sum_exp(call, reduction, reduced_axes(call));
    return gpu_reduce(call->backend, reduction, call->in[0], reduced_axes(call), call->out[0], call->err);
}

const Kernel reduce_kernel = {"reduce", INPUT_BIT(0), .accepts = accepts_reduce, .run = run_reduce};
