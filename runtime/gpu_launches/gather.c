/* Operators that pick or place slices by index, and others that only move elements. */

#include "ops/walk.h"
#include "runtime/gpu_launches/lower.h"

#include <inttypes.h>
#include <string.h>

Status check_indices(const View *indices, int64_t limit, Error *err)
{
    const void *data = view_data(indices);
    int64_t count = view_count(indices);
    for (int64_t i = 0; i < count; i++) {
        int64_t index = indices->dtype == DTYPE_INT64 ? ((const int64_t *)data)[i] : ((const int32_t *)data)[i];
        if (index < -limit || index >= limit)
            return fail(err, BAD_INPUT, BAD_INDEX_FORMAT, index, limit);
    }
    return OK;
}

/* `program` has its counts and flags, and its slice in elements. */
static Status launch_gather(const Call *call, GatherProgram program, const View *source, const View *indices)
{
    Gpu *gpu = call->backend;
    TRY(gpu_address(gpu, source, &program.source, call->err));
    TRY(gpu_address(gpu, indices, &program.indices, call->err));
    program.target = device_data(call->out[0]);
    program.wide_indices = indices->dtype == DTYPE_INT64;

    int64_t bytes = program.slice * (int64_t)dtype_size(source->dtype);
    GatherArgs args = {.unit = VECTOR_BYTES};
    while (((uintptr_t)program.source | (uintptr_t)bytes) % args.unit)
        args.unit /= 2;
    program.slice = bytes / args.unit;
    args.most = round_to_power_of_two(program.outer * program.count * program.slice);
    TRY(queue_stage(gpu->queue, &program, sizeof program, (void **)&args.program, call->err));
    *QUEUE_LAUNCH(gpu->queue, gather) = args;
    return OK;
}

static bool has_whole_bytes(const Call *call)
{
    return dtype_size(call->in[0]->dtype) > 0;
}

static Status run_gather(const Call *call)
{
    const View *data = call->in[0], *indices = call->in[1];
    int axis = call_axis(call, 0);
    GatherProgram program = {.outer = shape_count(axis, data->dims),
                             .count = view_count(indices),
                             .limit = data->dims[axis],
                             .slice = shape_count(data->rank - axis - 1, data->dims + axis + 1),
                             .node = node_label(call->node)};
    if (view_data(indices))
        TRY(check_indices(indices, program.limit, call->err));
    return launch_gather(call, program, data, indices);
}

/* Turns tuples of indices, which are on the host, into the numbers of the slices that they name. */
static Status flatten_tuples(const Call *call, GatherProgram *program, View *flat)
{
    const View *data = call->in[0], *tuples = call->in[1];
    int depth = (int)tuples->dims[tuples->rank - 1];
    *program = (GatherProgram){.outer = 1,
                               .count = shape_count(tuples->rank - 1, tuples->dims),
                               .limit = shape_count(depth, data->dims),
                               .slice = shape_count(data->rank - depth, data->dims + depth)};
    int64_t *numbers = NEW_ARRAY(call->scratch, int64_t, program->count);
    for (int64_t i = 0; i < program->count; i++) {
        for (int axis = 0; axis < depth; axis++) {
            int64_t index = load_integer(tuples->dtype, view_data(tuples), i * depth + axis), size = data->dims[axis];
            if (index < -size || index >= size)
                return fail(call->err, BAD_INPUT, BAD_INDEX_FORMAT, index, size);
            numbers[i] = numbers[i] * size + (index < 0 ? index + size : index);
        }
    }
    *flat = gpu_host_view(call, DTYPE_INT64, 1, &program->count, numbers);
    return OK;
}

static bool accepts_tuples(const Call *call)
{
    return has_whole_bytes(call) && node_int(call->node, "batch_dims", 0) == 0 &&
           strcmp(node_string(call->node, "reduction", "none"), "none") == 0;
}

static Status run_gather_nd(const Call *call)
{
    GatherProgram program;
    View flat;
    TRY(flatten_tuples(call, &program, &flat));
    return launch_gather(call, program, call->in[0], &flat);
}

static Status run_scatter_nd(const Call *call)
{
    GatherProgram program;
    View flat;
    TRY(flatten_tuples(call, &program, &flat));
    TRY(gpu_copy(call->backend, call->in[0], call->out[0], call->err));
    program.scatter = true;
    return program.count > 0 ? launch_gather(call, program, call->in[2], &flat) : OK;
}

static Status run_gather_elements(const Call *call)
{
    const View *data = call->in[0], *indices = call->in[1];
    int axis = call_axis(call, 0);
    TRY(check_indices(indices, data->dims[axis], call->err));
    GatherProgram program = {.outer = 1, .count = view_count(indices), .limit = view_count(data), .slice = 1};
    int64_t *places = NEW_ARRAY(call->scratch, int64_t, program.count), position[MAX_RANK] = {0};
    for (int64_t i = 0; i < program.count; i++, next_index(indices->rank, indices->dims, position)) {
        int64_t index = load_integer(indices->dtype, view_data(indices), i);
        index += index < 0 ? data->dims[axis] : 0;
        for (int other = 0; other < data->rank; other++)
            places[i] = places[i] * data->dims[other] + (other == axis ? index : position[other]);
    }
    View flat = gpu_host_view(call, DTYPE_INT64, 1, &program.count, places);
    return launch_gather(call, program, data, &flat);
}

/* Gathers by the inverse of token_offset, so that one pass also writes the padding's zeros. */
static Status run_restore_padding(const Call *call)
{
    const View *tokens = call->in[0];
    const int32_t *offsets = view_data(call->in[1]);
    GatherProgram program = {
        .outer = 1, .count = view_count(call->in[1]), .limit = tokens->dims[0], .slice = tokens->dims[1]};
    int32_t *sources = NEW_ARRAY(call->scratch, int32_t, program.count);
    for (int64_t place = 0; place < program.count; place++)
        sources[place] = INT32_MAX;
    for (int32_t token = 0; token < program.limit; token++) {
        if (offsets[token] < 0 || offsets[token] >= program.count)
            return fail(call->err, BAD_INPUT, "token_offset holds %" PRId32 ", but there are %" PRId64 " places",
                        offsets[token], program.count);
        sources[offsets[token]] = token;
    }
    View indices = gpu_host_view(call, DTYPE_INT32, 1, &program.count, sources);
    return launch_gather(call, program, tokens, &indices);
}

static bool accepts_trilu(const Call *call)
{
    ElementType type;
    return element_type_of(call->in[0]->dtype, &type);
}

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
    return has_whole_bytes(call) && split_repeats(call, &source);
}

static Status run_tile(const Call *call)
{
    View source, target;
    split_repeats(call, &source);
    view_reshape(call->out[0], source.rank, source.dims, &target);
    return gpu_copy(call->backend, &source, &target, call->err);
}

const KernelEntry gather_kernels[] = {
    {DOMAIN_ONNX, "Gather", {"gather", .accepts = has_whole_bytes, .run = run_gather}},
    {DOMAIN_ONNX,
     "GatherElements",
     {"gather", 0, INPUT_BIT(1), .accepts = has_whole_bytes, .run = run_gather_elements}},
    {DOMAIN_ONNX, "GatherND", {"gather", 0, INPUT_BIT(1), .accepts = accepts_tuples, .run = run_gather_nd}},
    {DOMAIN_ONNX,
     "ScatterND",
     {"gather", INPUT_BIT(0), INPUT_BIT(1), .accepts = accepts_tuples, .run = run_scatter_nd}},
    {DOMAIN_MICROSOFT, "RestorePadding", {"gather", 0, INPUT_BIT(1), .run = run_restore_padding}},
    {DOMAIN_ONNX, "Trilu", {"map", INPUT_BIT(0), INPUT_BIT(1), .accepts = accepts_trilu, .run = run_trilu}},
    {DOMAIN_ONNX, "Tile", {"map", INPUT_BIT(0), .accepts = accepts_tile, .run = run_tile}},
    {0},
};
