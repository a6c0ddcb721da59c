/* Elementwise work and copies: one kernel that follows a short program. */

#include "runtime/gpu_launches/lower.h"

_Static_assert((int)MAX_RANK <= (int)MAP_MAX_RANK, "a map takes any view");

/* In elements: a thread takes more of a map this large, to spread the cost of following the program. */
enum { FEWEST_FOR_SCATTERED_LANES = 1 << 15, FEWEST_FOR_TWO_VECTORS = 1 << 20 };

/* The inputs that are given, then the output. */
typedef struct {
    int count;
    View views[MAP_MAX_INPUTS + 1];
    MapOperand *operands[MAP_MAX_INPUTS + 1];
} Operands;

MapSteps single_map_step(MapOperation operation, int arity, float parameter)
{
    MapSteps map = {1, {{.operation = operation, .parameter = parameter}}};
    for (int i = 0; i < MAP_MAX_SOURCES; i++)
        map.steps[0].sources[i] = (int8_t)(i < arity ? i : SOURCE_NONE);
    return map;
}

static bool moves_in_vectors(const View *view, const void *data, int length)
{
    int inner = view->rank - 1;
    if (view->strides[inner] != 1 || view->dims[inner] % length || !is_vector_aligned(data))
        return false;
    for (int axis = 0; axis < inner; axis++)
        if (view->strides[axis] % length)
            return false;
    return true;
}

/* The axis along which some input is adjacent although it is not along the innermost; -1 if there is none. */
static int find_transposed_axis(const Operands *operands)
{
    for (const View *view = operands->views; view < operands->views + operands->count; view++)
        for (int axis = 0; view->strides[view->rank - 1] > VECTOR_LENGTH && axis < view->rank - 1; axis++)
            if (view->strides[axis] == 1)
                return axis;
    return -1;
}

/* Makes neighbouring threads step along that axis after a short run, so that both sides move whole sectors. */
static void walk_in_tiles(Operands *operands, int transposed)
{
    for (View *view = operands->views; view < operands->views + operands->count; view++) {
        const View plain = *view;
        int inner = plain.rank - 1;
        int64_t run = plain.dims[inner] % (2 * VECTOR_LENGTH) ? VECTOR_LENGTH : 2 * VECTOR_LENGTH;
        for (int axis = transposed; axis < inner; axis++) {
            view->dims[axis] = plain.dims[axis + 1];
            view->strides[axis] = plain.strides[axis + 1];
        }
        view->dims[inner - 1] /= run;
        view->strides[inner - 1] *= run;
        view->dims[inner] = plain.dims[transposed];
        view->strides[inner] = plain.strides[transposed];
        view->dims[view->rank] = run;
        view->strides[view->rank++] = plain.strides[inner];
    }
}

static Status add_operand(Gpu *gpu, Operands *operands, const View *view, const View *output, MapOperand *operand,
                          Error *err)
{
    TRY(gpu_address(gpu, view, (const void **)&operand->data, err));
    operand->type = element_type(view->dtype);
    operands->views[operands->count] = view_expanded(view, output->rank, output->dims);
    operands->operands[operands->count++] = operand;
    return OK;
}

/* Where the output is no vectors: a thread's elements lie along another axis, so that its neighbours' are adjacent. */
static int find_lane_axis(const Operands *operands)
{
    const View *shape = operands->views;
    int transposed = find_transposed_axis(operands);
    if (transposed >= 0 && shape->dims[transposed] >= VECTOR_LENGTH)
        return transposed;
    for (int axis = 0; axis < shape->rank - 1; axis++)
        if (shape->dims[axis] >= VECTOR_LENGTH)
            return axis;
    return -1;
}

/* Returns the number of lanes. */
static int choose_lanes(Operands *operands, const void *output_data, bool integers, int *lane_axis)
{
    const View *output = &operands->views[operands->count - 1];
    if (!moves_in_vectors(output, output_data, VECTOR_LENGTH)) {
        int axis = view_count(output) >= FEWEST_FOR_SCATTERED_LANES ? find_lane_axis(operands) : -1;
        *lane_axis = axis < 0 ? output->rank - 1 : axis;
        return axis < 0 ? 1 : VECTOR_LENGTH;
    }
    int transposed = output->rank < MAX_RANK ? find_transposed_axis(operands) : -1;
    if (transposed >= 0)
        walk_in_tiles(operands, transposed);
    *lane_axis = output->rank - 1;
    bool takes_two = !integers && view_count(output) >= FEWEST_FOR_TWO_VECTORS &&
                     moves_in_vectors(output, output_data, 2 * VECTOR_LENGTH);
    return takes_two ? 2 * VECTOR_LENGTH : VECTOR_LENGTH;
}

/* Gives the program its shape and strides, and returns the number of lanes. */
static int lay_out(Operands *operands, bool integers, MapProgram *program)
{
    views_merge_axes(operands->views, operands->count);
    const View *shape = operands->views;
    int lane_axis, lanes = choose_lanes(operands, program->output.data, integers, &lane_axis), inner = shape->rank - 1;
    for (int i = 0; i < operands->count; i++) {
        const View *view = &operands->views[i];
        MapOperand *operand = operands->operands[i];
        operand->is_scattered = lane_axis != inner || !moves_in_vectors(view, operand->data, lanes);
        operand->lane_stride = view->strides[lane_axis];
        for (int axis = 0; axis <= inner; axis++)
            operand->strides[inner - axis] = view->strides[axis] * (axis == lane_axis ? lanes : 1);
    }
    program->rank = shape->rank;
    program->lane_axis = inner - lane_axis;
    program->lane_extent = (uint32_t)shape->dims[lane_axis];
    program->count = 1;
    for (int axis = 0; axis <= inner; axis++) {
        int64_t size = shape->dims[axis];
        program->count *= program->dims[inner - axis] =
            (uint32_t)(axis == lane_axis ? (size + lanes - 1) / lanes : size);
    }
    return lanes;
}

/* Between truth values alone, a chain may pass through floats. So may a copy of short integers, and it is faster. */
static bool computes_in_integers(const MapSteps *map, const Operands *operands)
{
    const View *views = operands->views;
    if (map->step_count == 1 && map->steps[0].operation == MAP_IDENTITY && views[0].dtype == views[1].dtype &&
        dtype_size(views->dtype) <= sizeof(int16_t))
        return false;
    bool has_integers = false;
    for (int i = 0; i < operands->count; i++) {
        if (dtype_is_float(operands->views[i].dtype))
            return false;
        has_integers |= operands->views[i].dtype != DTYPE_BOOL;
    }
    return has_integers;
}

/* The kernel counts in 32 bits. */
static Status map_in_halves(Gpu *gpu, const MapSteps *map, int count, const View *const *inputs, const View *output,
                            Error *err)
{
    int axis = 0;
    while (output->dims[axis] == 1)
        axis++;
    const int64_t bounds[] = {0, output->dims[axis] / 2, output->dims[axis]};
    for (int half = 0; half < 2; half++) {
        int64_t first = bounds[half], length = bounds[half + 1] - first;
        View parts[MAP_MAX_INPUTS], target = view_narrowed(output, axis, first, length);
        const View *sources[MAP_MAX_INPUTS] = {0};
        for (int i = 0; i < count; i++) {
            if (inputs[i]) {
                parts[i] = view_expanded(inputs[i], output->rank, output->dims);
                parts[i] = view_narrowed(&parts[i], axis, first, length);
                sources[i] = &parts[i];
            }
        }
        TRY(gpu_map(gpu, map, count, sources, &target, err));
    }
    return OK;
}

Status gpu_map(Gpu *gpu, const MapSteps *map, int count, const View *const *inputs, const View *output, Error *err)
{
    if (view_count(output) == 0)
        return OK;
    if (view_count(output) > INT32_MAX)
        return map_in_halves(gpu, map, count, inputs, output, err);

    MapProgram program = {.step_count = map->step_count, .node = gpu->queue->node ? node_label(gpu->queue->node) : ""};
    for (int i = 0; i < map->step_count; i++)
        program.steps[i] = map->steps[i];
    Operands operands;
    operands.count = 0;
    for (int i = 0; i < count; i++)
        if (inputs[i])
            TRY(add_operand(gpu, &operands, inputs[i], output, &program.inputs[i], err));
    TRY(add_operand(gpu, &operands, output, output, &program.output, err));
    MapArgs args = {.integers = computes_in_integers(map, &operands)};
    args.lanes = lay_out(&operands, args.integers, &program);
    args.most = (uint32_t)round_to_power_of_two(program.count);
    TRY(queue_stage(gpu->queue, &program, sizeof program, (void **)&args.program, err));
    *QUEUE_LAUNCH(gpu->queue, map) = args;
    return OK;
}

Status gpu_apply(Gpu *gpu, MapOperation operation, int count, const View *const *inputs, const View *output, Error *err)
{
    MapSteps map = single_map_step(operation, count, 0);
    return gpu_map(gpu, &map, count, inputs, output, err);
}

/* A type whose way through the kernel keeps every bit of an element of this one. */
static DType carrier_of(DType dtype)
{
    if (dtype == DTYPE_FLOAT32)
        return dtype;
    static const DType integers[] = {DTYPE_UINT8, DTYPE_INT16, DTYPE_INT32, DTYPE_INT64};
    for (size_t i = 0; i < COUNT_OF(integers); i++)
        if (dtype_size(integers[i]) == dtype_size(dtype))
            return integers[i];
    return DTYPE_UNKNOWN;
}

Status gpu_copy(void *state, const View *source, const View *target, Error *err)
{
    View from = *source, to = *target;
    from.dtype = to.dtype = carrier_of(target->dtype);
    if (to.dtype == DTYPE_UNKNOWN)
        return fail(err, UNSUPPORTED, "the CUDA back end cannot move elements of %s", dtype_name(target->dtype));
    return gpu_apply(state, MAP_IDENTITY, VIEWS(&from), &to, err);
}

Status gpu_clear(const Call *call, const View *target)
{
    View zero = gpu_host_view(call, target->dtype, 0, NULL, NEW(call->scratch, int64_t));
    return gpu_copy(call->backend, &zero, target, call->err);
}
