/* Crossed nodes: scores by relative position, gathered once along the queries' rows and once along the keys'. */

#include "ops/infer.h"
#include "runtime/gpu_launches/fusions.h"

#include <math.h>
#include <string.h>

enum { ROW_DATA, ROW_INDICES, COLUMN_DATA, COLUMN_INDICES, INPUT_COUNT };
enum { BATCH, LINE, POSITION, STACK_RANK };
enum { LONGEST_PATH = 4 };

static const char *const factor_names[] = {"row_factor", "column_factor"};

static Status check_gather(const Infer *infer, int input)
{
    const Type *data = infer->in[input], *indices = infer->in[input + 1];
    TRY(require_rank(infer, input, 2, MAX_RANK));
    TRY(require_rank(infer, input + 1, data->rank, data->rank));
    for (int axis = 0; axis < data->rank - 1; axis++)
        if (dim_at_least(indices->dims[axis], dim_add(data->dims[axis], dim_of(1))))
            return reject(infer, "the indices of a GatherElements are larger than its data on axis %d", axis);
    return OK;
}

static Status crossed_infer(Infer *infer)
{
    TRY(check_gather(infer, ROW_DATA));
    TRY(check_gather(infer, COLUMN_DATA));
    Type turned = *infer->in[COLUMN_INDICES];
    turned.dims[turned.rank - 1] = infer->in[COLUMN_INDICES]->dims[turned.rank - 2];
    turned.dims[turned.rank - 2] = infer->in[COLUMN_INDICES]->dims[turned.rank - 1];
    copy_shape(infer->out, infer->in[ROW_INDICES]);
    return broadcast_into(infer, infer->out, turned.rank, turned.dims);
}

static const OpDef op_crossed = {DOMAIN_RUNTIME,
                                 "Crossed",
                                 1,
                                 {INPUT_COUNT, INPUT_COUNT},
                                 {1, 1},
                                 {T_FLOAT, T_INDEX, T_AS_0, T_INDEX},
                                 {T_AS_0},
                                 .infer = crossed_infer};

typedef struct {
    const Node *gather;
    double factor;
    bool is_turned;
} Addend;

static bool swaps_last_axes(const Node *node)
{
    size_t rank;
    const int64_t *permutation = node_is(node, "Transpose") ? node_ints(node, "perm", &rank) : NULL;
    for (size_t axis = 0; permutation && axis < rank; axis++)
        if (permutation[axis] != (int64_t)(axis + 2 < rank ? axis : 2 * rank - 3 - axis))
            return false;
    return permutation && rank >= 2;
}

/* The operand that a node multiplies by one number, or NULL. */
static const Value *scaled_operand(const Node *node, double *factor)
{
    bool divides = node_is(node, "Div");
    for (int i = divides; (divides || node_is(node, "Mul")) && i < 2; i++) {
        double number;
        if (value_scalar(node->inputs[i], &number) && node->inputs[i]->type.rank <= 2 && isnormal((float)number)) {
            *factor *= divides ? 1 / number : number;
            return node->inputs[!i];
        }
    }
    return NULL;
}

static bool read_addend(const Value *value, const Graph *graph, Addend *addend)
{
    *addend = (Addend){.factor = 1};
    for (int step = 0; step < LONGEST_PATH && value && value_only_reader(value); step++) {
        const Node *node = value->producer;
        if (!node || node->graph != graph)
            return false;
        if (node_is(node, "GatherElements")) {
            int64_t axis = node_int(node, "axis", 0);
            addend->gather = node;
            return value->type.rank >= 2 && (axis == -1 || axis == value->type.rank - 1);
        }
        addend->is_turned ^= swaps_last_axes(node);
        value = swaps_last_axes(node) ? node->inputs[0] : scaled_operand(node, &addend->factor);
    }
    return false;
}

void fuse_crossed_gathers(Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        Addend addends[2];
        if (!node_is(node, "Add") || !is_gpu_float(node->outputs[0]->type.dtype) ||
            !read_addend(node->inputs[0], graph, &addends[0]) || !read_addend(node->inputs[1], graph, &addends[1]) ||
            addends[0].is_turned == addends[1].is_turned)
            continue;
        Node *crossed = replace_by_private(node, 0, &op_crossed);
        for (const Addend *addend = addends; addend < addends + COUNT_OF(addends); addend++) {
            int first = addend->is_turned ? COLUMN_DATA : ROW_DATA;
            node_set_input(crossed, first, addend->gather->inputs[0]);
            node_set_input(crossed, first + 1, addend->gather->inputs[1]);
            node_set_float(crossed, factor_names[addend->is_turned], (float)addend->factor);
        }
    }
    graph_sweep(graph);
}

/* Broadcasts the view to `dims`, and sees that as a stack of matrices with adjacent columns, by a copy if it must. */
static Status as_stack(const Call *call, View view, const int64_t *dims, View *stack)
{
    int rank = call->out[0]->rank;
    const int64_t sizes[] = {shape_count(rank - 2, dims), dims[rank - 2], dims[rank - 1]};
    view = view_expanded(&view, rank, dims);
    if (view_reshape(&view, STACK_RANK, sizes, stack) && (stack->strides[POSITION] == 1 || sizes[POSITION] == 1))
        return OK;
    TRY(gpu_clone(call->backend, &view, view.dtype, &view, call->err));
    view_reshape(&view, STACK_RANK, sizes, stack);
    return OK;
}

static Status lower_addend(const Call *call, bool is_turned, PickedLines *lines)
{
    const View *output = call->out[0], *const *in = call->in + (is_turned ? COLUMN_DATA : ROW_DATA);
    View data = *in[0], indices = *in[1];
    int64_t dims[MAX_RANK], limit = data.dims[data.rank - 1];
    memcpy(dims, output->dims, sizeof dims);
    dims[output->rank - 2] = output->dims[output->rank - 2 + is_turned];
    dims[output->rank - 1] = output->dims[output->rank - 1 - is_turned];
    memcpy(data.dims, indices.dims, (size_t)(data.rank - 1) * sizeof *data.dims);
    TRY(as_stack(call, indices, dims, &indices));
    dims[output->rank - 1] = limit;
    if (limit == 0)
        return fail(call->err, BAD_INPUT, "a GatherElements has indices into an empty axis");
    TRY(as_stack(call, data, dims, &data));
    if (view_count(output) / data.dims[BATCH] > INT32_MAX || data.dims[BATCH] > INT32_MAX / 2 ||
        (data.dims[LINE] - 1) * data.strides[LINE] + limit > INT32_MAX)
        return fail(call->err, UNSUPPORTED, "one matrix of relative scores has more than 2^31 elements");
    *lines = (PickedLines){.batch_stride = data.strides[BATCH],
                           .line_stride = data.strides[LINE],
                           .index_batch_stride = indices.strides[BATCH],
                           .index_line_stride = indices.strides[LINE],
                           .limit = (int32_t)limit,
                           .wide_indices = indices.dtype == DTYPE_INT64,
                           .factor = node_float(call->node, factor_names[is_turned], 1)};
    TRY(gpu_address(call->backend, &data, &lines->data, call->err));
    return gpu_address(call->backend, &indices, &lines->indices, call->err);
}

static Status run_crossed(const Call *call)
{
    const View *output = call->out[0];
    CrossedArgs args = {.type = element_type(output->dtype),
                        .batch = (int32_t)shape_count(output->rank - 2, output->dims),
                        .rows = (int32_t)output->dims[output->rank - 2],
                        .columns = (int32_t)output->dims[output->rank - 1],
                        .output = device_data(output),
                        .node = node_label(call->node)};
    TRY(lower_addend(call, false, &args.by_rows));
    TRY(lower_addend(call, true, &args.by_columns));
    *QUEUE_LAUNCH(((Gpu *)call->backend)->queue, crossed) = args;
    return OK;
}

const KernelEntry crossed_kernels[] = {
    {DOMAIN_RUNTIME, "Crossed", {"crossed", ALL_INPUTS, .run = run_crossed}},
    {0},
};
