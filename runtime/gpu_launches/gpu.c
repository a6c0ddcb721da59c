#include "runtime/gpu_launches/fusions.h"
#include "runtime/gpu_launches/lower.h"
#include "runtime/packed_run.h"

#include <string.h>

bool element_type_of(DType dtype, ElementType *type)
{
    static const DType dtypes[] = {
        [ELEMENT_FLOAT32] = DTYPE_FLOAT32, [ELEMENT_FLOAT16] = DTYPE_FLOAT16, [ELEMENT_BFLOAT16] = DTYPE_BFLOAT16,
        [ELEMENT_BOOL] = DTYPE_BOOL,       [ELEMENT_INT8] = DTYPE_INT8,       [ELEMENT_UINT8] = DTYPE_UINT8,
        [ELEMENT_INT16] = DTYPE_INT16,     [ELEMENT_INT32] = DTYPE_INT32,     [ELEMENT_INT64] = DTYPE_INT64,
    };
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        if (dtypes[i] == dtype) {
            *type = (ElementType)i;
            return true;
        }
    }
    return false;
}

ElementType element_type(DType dtype)
{
    ElementType type = ELEMENT_FLOAT32;
    element_type_of(dtype, &type);
    return type;
}

bool is_gpu_float(DType dtype)
{
    return dtype_is_float(dtype) && dtype != DTYPE_FLOAT64;
}

bool has_one_float_type(const Call *call)
{
    for (int i = 1; i < call->node->input_count; i++)
        if (call->in[i] && call->in[i]->dtype != call->in[0]->dtype)
            return false;
    return is_gpu_float(call->in[0]->dtype);
}

bool has_only_floats(const Call *call)
{
    for (int i = 0; i < call->node->input_count; i++)
        if (call->in[i] && !is_gpu_float(call->in[i]->dtype))
            return false;
    return true;
}

int call_axis(const Call *call, int fallback)
{
    int axis = (int)node_int(call->node, "axis", fallback);
    return axis < 0 ? axis + call->in[0]->rank : axis;
}

const Type *const *call_types(const Call *call)
{
    const Type **in = NEW_ARRAY(call->scratch, const Type *, call->node->input_count);
    Type *types = NEW_ARRAY(call->scratch, Type, call->node->input_count);
    for (int i = 0; i < call->node->input_count; i++) {
        if (!call->in[i])
            continue;
        bool decides_shape = has_input_bit(call->node->op->shape_inputs, i);
        types[i] = decides_shape ? view_constant_type(call->in[i], call->scratch) : view_type(call->in[i]);
        in[i] = &types[i];
    }
    restore_padded_sizes(call->sequences, call->node, types);
    return in;
}

Infer call_infer(const Call *call)
{
    return (Infer){call->node, call->opset, call_types(call), .arena = call->scratch, .err = call->err};
}

bool has_element_type(const Call *call)
{
    ElementType type;
    return element_type_of(call->in[0]->dtype, &type);
}

Lines lines_of(const View *view, int first, int end)
{
    return (Lines){shape_count(first, view->dims), shape_count(end - first, view->dims + first),
                   shape_count(view->rank - end, view->dims + end)};
}

void *device_data(const View *view)
{
    return (char *)view->buffer->device + view->offset * dtype_size(view->dtype);
}

Status gpu_address(Gpu *gpu, const View *view, const void **address, Error *err)
{
    if (view)
        TRY(memory_to_device(gpu->memory, view->buffer, err));
    *address = view ? device_data(view) : NULL;
    return OK;
}

bool is_vector_aligned(const void *address)
{
    return (uintptr_t)address % VECTOR_BYTES == 0;
}

Status gpu_temporary(Gpu *gpu, DType dtype, int rank, const int64_t *dims, View *view, Error *err)
{
    *view = view_dense(dtype, rank, dims);
    return memory_temporary(gpu->memory, view, err);
}

Status gpu_clone(Gpu *gpu, const View *view, DType dtype, View *clone, Error *err)
{
    View source = *view;
    TRY(gpu_temporary(gpu, dtype, source.rank, source.dims, clone, err));
    return dtype == source.dtype ? gpu_copy(gpu, &source, clone, err)
                                 : gpu_apply(gpu, MAP_IDENTITY, VIEWS(&source), clone, err);
}

Status gpu_dense(Gpu *gpu, const View *view, View *dense, Error *err)
{
    *dense = *view;
    return view_is_dense(view) ? OK : gpu_clone(gpu, view, view->dtype, dense, err);
}

static View borrow_for_step(Memory *memory, View view, void *data)
{
    view.buffer = memory_borrow(memory, data, view_bytes(&view), false);
    VECTOR_PUSH(memory->lasting, memory->temporaries, view);
    return view;
}

Status gpu_send(Gpu *gpu, const void *data, size_t bytes, const void **address, Error *err)
{
    View view = borrow_for_step(gpu->memory, view_dense(DTYPE_UINT8, 1, &(int64_t){(int64_t)bytes}), (void *)data);
    return gpu_address(gpu, &view, address, err);
}

View gpu_host_view(const Call *call, DType dtype, int rank, const int64_t *dims, void *data)
{
    return borrow_for_step(((Gpu *)call->backend)->memory, view_dense(dtype, rank, dims), data);
}

bool has_room(const View *view, int64_t rows, int64_t stride, int64_t width)
{
    if (!view)
        return true;
    size_t end = (size_t)(view->offset + (rows - 1) * stride + width) * dtype_size(view->dtype);
    return view->buffer->kind == BUFFER_DEVICE && end <= view->buffer->bytes;
}

int64_t roomy_rows(int64_t rows, int count, const View *const *views)
{
    int64_t bucket = round_to_bucket(rows);
    for (int i = 0; i < count && bucket > rows; i++) {
        int64_t width = views[i] ? view_count(views[i]) / rows : 0;
        if (!has_room(views[i], bucket, width, width))
            return rows;
    }
    return bucket;
}

static const Kernel *find_kernel(void *state, const Node *node)
{
    static const KernelEntry *const tables[] = {
        attention_kernels, gather_kernels,  norm_kernels,   product_kernels, linear_kernels, convolution_kernels,
        embedding_kernels, index_kernels,   line_kernels,   move_kernels,    einsum_kernels, grid_kernels,
        statistic_kernels, crossed_kernels, expert_kernels, quantize_kernels};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        for (const KernelEntry *entry = tables[i]; entry->op_type; entry++)
            if (strcmp(entry->op_type, node->op_type) == 0 && strcmp(entry->domain, node->domain) == 0)
                return &entry->kernel;
    if (find_reduction(node))
        return &reduce_kernel;
    if (node->op->taps)
        return &taps_kernel;
    MapSteps map;
    (void)state;
    return map_steps_of_node(node, &map) ? &elementwise_kernel : NULL;
}

/* Packed attention takes only its shape from token_offset, so the host need not work out its elements. */
static Status skip_token_offsets(Graph *graph, Error *err)
{
    enum { OF_PROJECTING = 3, OF_MULTI_HEAD = 4 };
    Arena *arena = graph->model->arena;
    FOR_EACH_NODE (node, graph) {
        int input = node_is_microsoft(node, "PackedAttention") ? OF_PROJECTING : OF_MULTI_HEAD;
        if (input == OF_MULTI_HEAD && !node_is_microsoft(node, "PackedMultiHeadAttention"))
            continue;
        const Node *reshape = value_made_by(node_input(node, input), "Reshape");
        if (!reshape || !value_made_by(node_input(reshape, 1), "Shape"))
            continue;
        Node *fill = node_create(graph, node, DOMAIN_ONNX, "ConstantOfShape", node_label(reshape));
        node_set_tensor(fill, "value", tensor_create(arena, DTYPE_INT32, 1, &(int64_t){1}, NULL));
        node_set_input(fill, 0, reshape->inputs[1]);
        Value *offsets = node_add_output(fill, 0, reshape->outputs[0]->name);
        TRY(node_infer(fill, err));
        for (Node *reader = node; reader; reader = reader->next)
            if (reader->op == node->op && node_input(reader, input) == reshape->outputs[0])
                node_set_input(reader, input, offsets);
    }
    return OK;
}

static Status prepare(void *state, Graph *graph, Error *err)
{
    TRY(skip_token_offsets(graph, err));
    fuse_embeddings(graph);
    fuse_widening_reductions(graph);
    fuse_crossed_gathers(graph);
    TRY(fuse_linears_for_gpu(state, graph, err));
    fuse_chains(graph);
    return OK;
}

void gpu_backend_open(Memory *memory, Notes *notes, Backend *backend)
{
    Gpu *gpu = NEW(memory->lasting, Gpu);
    *gpu = (Gpu){memory, memory->queue, notes};
    *backend = (Backend){gpu, find_kernel, prepare, gpu_copy, gpu_sample, gpu_take_rows};
}
