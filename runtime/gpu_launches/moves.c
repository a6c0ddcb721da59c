/* Operators that are a map over cleverly strided views. */

#include "runtime/gpu_launches/lower.h"

#include <string.h>

/* Whether an element stays depends on its diagonal alone, so one short vector serves as the whole mask. */
static Status run_trilu(const Call *call)
{
    const View *input = call->in[0], *shift = call_input(call, 1);
    int64_t rows = input->dims[input->rank - 2], columns = input->dims[input->rank - 1], diagonals = rows + columns - 1;
    int64_t bound = shift ? load_integer(shift->dtype, view_data(shift), 0) : 0;
    bool upper = node_int(call->node, "upper", 1);
    bool *kept = NEW_ARRAY(call->scratch, bool, diagonals);
    for (int64_t diagonal = 1 - rows; diagonal < columns; diagonal++)
        kept[diagonal + rows - 1] = upper ? diagonal >= bound : diagonal <= bound;

    View vector = gpu_host_view(call, DTYPE_BOOL, 1, &diagonals, kept);
    View mask = {DTYPE_BOOL, 2, {rows, columns}, {-1, 1}, rows - 1, vector.buffer};
    View zero = gpu_host_view(call, input->dtype, 0, NULL, NEW(call->scratch, int64_t));
    return gpu_apply(call->backend, MAP_WHERE, VIEWS(&mask, input, &zero), call->out[0], call->err);
}

/* A repeated axis becomes two: the repeats, over which the source is broadcast, and its own. */
static bool split_repeats(const Call *call, View *source)
{
    const View *input = call->in[0], *output = call->out[0];
    *source = *input;
    source->rank = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t size = input->dims[axis];
        const int64_t dims[] = {size ? output->dims[axis] / size : 0, size}, strides[] = {0, input->strides[axis]};
        for (size_t part = 0; part < COUNT_OF(dims); part++) {
            if (dims[part] == 1)
                continue;
            if (source->rank == MAX_RANK)
                return false;
            source->dims[source->rank] = dims[part];
            source->strides[source->rank++] = strides[part];
        }
    }
    return true;
}

static bool accepts_tile(const Call *call)
{
    View source;
    return dtype_size(call->in[0]->dtype) && split_repeats(call, &source);
}

static Status run_tile(const Call *call)
{
    View source, target;
    split_repeats(call, &source);
    view_reshape(call->out[0], source.rank, source.dims, &target);
    return gpu_copy(call->backend, &source, &target, call->err);
}

static Status run_blocks(const Call *call)
{
    enum { BATCH, CHANNELS, HEIGHT, WIDTH, SPLIT_RANK = 6 };
    bool to_space = node_is(call->node, "DepthToSpace");
    bool channels_first = strcmp(node_string(call->node, "mode", "DCR"), "CRD") == 0;
    View deep = *(to_space ? call->in[0] : call->out[0]), wide = *(to_space ? call->out[0] : call->in[0]);
    int64_t side = node_int(call->node, "blocksize", 1), channels = wide.dims[CHANNELS];
    const int64_t *steps = deep.strides, block_step = steps[CHANNELS] * (channels_first ? 1 : channels);
    /* Both as the wide image, with its rows and columns split into blocks. */
    View split = {deep.dtype,
                  SPLIT_RANK,
                  {deep.dims[BATCH], channels, deep.dims[HEIGHT], side, deep.dims[WIDTH], side},
                  {steps[BATCH], steps[CHANNELS] * (channels_first ? side * side : 1), steps[HEIGHT], side * block_step,
                   steps[WIDTH], block_step},
                  deep.offset,
                  deep.buffer};
    view_reshape(&wide, SPLIT_RANK, split.dims, &wide);
    return gpu_copy(call->backend, to_space ? &split : &wide, to_space ? &wide : &split, call->err);
}

static bool accepts_one_hot(const Call *call)
{
    ElementType type;
    return has_element_type(call) && element_type_of(call->out[0]->dtype, &type);
}

static Status run_one_hot(const Call *call)
{
    enum { VALUES = 2, RANK = 3 };
    Gpu *gpu = call->backend;
    const View *output = call->out[0];
    int axis = (int)((node_int(call->node, "axis", -1) + output->rank) % output->rank);
    Lines lines = lines_of(output, axis, axis + 1);
    int64_t *numbers = NEW_ARRAY(call->scratch, int64_t, 2 * lines.length);
    for (int64_t i = 0; i < 2 * lines.length; i++)
        numbers[i] = i - lines.length;
    View both = gpu_host_view(call, DTYPE_INT64, 2, (int64_t[]){2 * lines.length, 1}, numbers), indices, target, values;
    View from_end = view_narrowed(&both, 0, 0, lines.length),
         from_front = view_narrowed(&both, 0, lines.length, lines.length);
    TRY(gpu_clone(gpu, call->in[0], DTYPE_INT64, &indices, call->err));
    view_reshape(&indices, RANK, (int64_t[]){lines.outer, 1, lines.inner}, &indices);
    view_reshape(output, RANK, (int64_t[]){lines.outer, lines.length, lines.inner}, &target);
    view_reshape(call->in[VALUES], 1, (int64_t[]){2}, &values);
    View off = view_narrowed(&values, 0, 0, 1), on = view_narrowed(&values, 0, 1, 1),
         zero = view_narrowed(&from_front, 0, 0, 1), hot;
    TRY(gpu_temporary(gpu, DTYPE_BOOL, RANK, target.dims, &hot, call->err));
    enum { INDEX, ZERO, FROM_END, FROM_FRONT };
    const MapSteps find = {3,
                           {{MAP_LESS, {INDEX, ZERO, SOURCE_NONE}},
                            {MAP_WHERE, {SOURCE_PREVIOUS, FROM_END, FROM_FRONT}},
                            {MAP_EQUAL, {SOURCE_PREVIOUS, INDEX, SOURCE_NONE}}}};
    TRY(gpu_map(gpu, &find, VIEWS(&indices, &zero, &from_end, &from_front), &hot, call->err));
    return gpu_apply(gpu, MAP_WHERE, VIEWS(&hot, &on, &off), &target, call->err);
}

const KernelEntry move_kernels[] = {
    {DOMAIN_ONNX, "Trilu", {"map", INPUT_BIT(0), INPUT_BIT(1), .accepts = has_element_type, .run = run_trilu}},
    {DOMAIN_ONNX, "Tile", {"map", INPUT_BIT(0), .accepts = accepts_tile, .run = run_tile}},
    {DOMAIN_ONNX, "DepthToSpace", {"map", INPUT_BIT(0), .accepts = has_element_type, .run = run_blocks}},
    {DOMAIN_ONNX, "SpaceToDepth", {"map", INPUT_BIT(0), .accepts = has_element_type, .run = run_blocks}},
    {DOMAIN_ONNX, "OneHot", {"map", INPUT_BIT(0), .accepts = accepts_one_hot, .run = run_one_hot}},
    {0},
};
