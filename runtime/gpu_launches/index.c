/* Operators that gather or scatter by a tensor of indices, which may lie on the device. */

#include "runtime/gpu_launches/lower.h"

#include <string.h>

enum { DATA, INDICES, WALKED, PART_COUNT };
enum { UPDATES = 2 };

/* As IndexProgram. The views have the walked one's shape, and the data's stride is 0 along what the indices replace. */
typedef struct {
    View parts[PART_COUNT];
    IndexProgram program;
} Indexing;

static void index_elements(const View *data, int axis, const View *indices, const View *walked, Indexing *indexing)
{
    *indexing = (Indexing){{*data, view_expanded(indices, walked->rank, walked->dims), *walked},
                           {.depth = 1, .limits = {data->dims[axis]}, .steps = {data->strides[axis]}}};
    memcpy(indexing->parts[DATA].dims, walked->dims, sizeof walked->dims);
    indexing->parts[DATA].strides[axis] = 0;
}

static void index_tuples(const View *data, int batch_axes, const View *tuples, const View *walked, Indexing *indexing)
{
    int listing = tuples->rank - 1, depth = (int)tuples->dims[listing];
    *indexing = (Indexing){{*data, *tuples, *walked}, {.depth = depth, .tuple_stride = tuples->strides[listing]}};
    for (int i = 0; i < depth; i++) {
        indexing->program.limits[i] = data->dims[batch_axes + i];
        indexing->program.steps[i] = data->strides[batch_axes + i];
    }
    View *parts = indexing->parts;
    parts[DATA].rank = parts[INDICES].rank = walked->rank;
    for (int axis = 0; axis < walked->rank; axis++) {
        parts[DATA].dims[axis] = parts[INDICES].dims[axis] = walked->dims[axis];
        parts[INDICES].strides[axis] = axis < listing ? tuples->strides[axis] : 0;
        parts[DATA].strides[axis] = axis < batch_axes ? data->strides[axis]
                                    : axis < listing  ? 0
                                                      : data->strides[axis - listing + batch_axes + depth];
    }
}

static bool moves_in_pairs(const Indexing *indexing, int unit)
{
    const View *parts = indexing->parts;
    const IndexProgram *program = &indexing->program;
    int inner = parts->rank - 1;
    int64_t counts = parts->dims[inner];
    for (int axis = 0; axis < inner; axis++)
        counts |= parts[DATA].strides[axis] | parts[WALKED].strides[axis];
    for (int i = 0; i < program->depth; i++)
        counts |= program->steps[i];
    return counts % 2 == 0 && ((uintptr_t)program->data | (uintptr_t)program->walked) % (2 * unit) == 0 &&
           parts[DATA].strides[inner] == 1 && parts[WALKED].strides[inner] == 1 && parts[INDICES].strides[inner] == 0;
}

/* Where one tuple names a run of elements, several move as one. Returns the bytes of that. */
static int widen_unit(Indexing *indexing, int unit)
{
    View *parts = indexing->parts;
    for (; unit < VECTOR_BYTES && moves_in_pairs(indexing, unit); unit *= 2) {
        parts->dims[parts->rank - 1] /= 2;
        for (int axis = 0; axis < parts->rank - 1; axis++) {
            parts[DATA].strides[axis] /= 2;
            parts[WALKED].strides[axis] /= 2;
        }
        for (int i = 0; i < indexing->program.depth; i++)
            indexing->program.steps[i] /= 2;
    }
    return unit;
}

static void lay_out(const View *parts, IndexProgram *program)
{
    int repeated = 0;
    while (repeated < parts->rank - 1 && parts[INDICES].strides[repeated] != 0)
        repeated++;
    program->count = program->repeats = 1;
    for (int axis = parts->rank - 1; axis >= 0; axis--) {
        if (axis == repeated && axis < parts->rank - 1) {
            program->repeats = parts->dims[axis];
            program->walked_repeat_stride = parts[WALKED].strides[axis];
            program->data_repeat_stride = parts[DATA].strides[axis];
            continue;
        }
        program->count *= program->dims[program->rank] = (uint32_t)parts->dims[axis];
        program->walked_strides[program->rank] = parts[WALKED].strides[axis];
        program->data_strides[program->rank] = parts[DATA].strides[axis];
        program->index_strides[program->rank++] = parts[INDICES].strides[axis];
    }
}

static Status launch_index(const Call *call, Indexing *indexing, Combination combination)
{
    Gpu *gpu = call->backend;
    View *parts = indexing->parts;
    IndexProgram *program = &indexing->program;
    if (view_count(&parts[WALKED]) == 0)
        return OK;
    TRY(gpu_address(gpu, &parts[DATA], (const void **)&program->data, call->err));
    TRY(gpu_address(gpu, &parts[INDICES], &program->indices, call->err));
    TRY(gpu_address(gpu, &parts[WALKED], (const void **)&program->walked, call->err));
    program->wide_indices = parts[INDICES].dtype == DTYPE_INT64;
    program->node = node_label(call->node);
    views_merge_axes(parts, PART_COUNT);
    IndexArgs args = {.unit = (int32_t)dtype_size(parts[DATA].dtype), .combination = combination};
    if (combination == COMBINE_NOTHING)
        args.unit = widen_unit(indexing, args.unit);
    lay_out(parts, program);
    args.most = round_to_power_of_two(program->count * ((program->repeats + INDEX_REPEATS - 1) / INDEX_REPEATS));
    TRY(queue_stage(gpu->queue, program, sizeof *program, (void **)&args.program, call->err));
    *QUEUE_LAUNCH(gpu->queue, index) = args;
    return OK;
}

Status gpu_gather_elements(const Call *call, const View *data, int axis, const View *indices, const View *output)
{
    Indexing indexing;
    index_elements(data, axis, indices, output, &indexing);
    return launch_index(call, &indexing, COMBINE_NOTHING);
}

static bool can_walk(const View *view)
{
    return dtype_size(view->dtype) > 0 && dtype_size(view->dtype) <= sizeof(int64_t) && view_count(view) <= INT32_MAX;
}

static bool accepts_gather(const Call *call)
{
    return can_walk(call->out[0]);
}

static Status run_gather_elements(const Call *call)
{
    return gpu_gather_elements(call, call->in[DATA], call_axis(call, 0), call->in[INDICES], call->out[0]);
}

static bool accepts_gather_nd(const Call *call)
{
    size_t batch_axes = (size_t)node_int(call->node, "batch_dims", 0);
    return accepts_gather(call) &&
           memcmp(call->in[DATA]->dims, call->in[INDICES]->dims, batch_axes * sizeof(int64_t)) == 0;
}

static Status run_gather_nd(const Call *call)
{
    Indexing indexing;
    index_tuples(call->in[DATA], (int)node_int(call->node, "batch_dims", 0), call->in[INDICES], call->out[0],
                 &indexing);
    return launch_index(call, &indexing, COMBINE_NOTHING);
}

static bool read_combination(const Node *node, Combination *combination)
{
    static const char *const names[] = {[COMBINE_NOTHING] = "none",
                                        [COMBINE_SUM] = "add",
                                        [COMBINE_PRODUCT] = "mul",
                                        [COMBINE_MINIMUM] = "min",
                                        [COMBINE_MAXIMUM] = "max"};
    for (*combination = 0; *combination < COUNT_OF(names); ++*combination)
        if (strcmp(node_string(node, "reduction", "none"), names[*combination]) == 0)
            return true;
    return false;
}

static bool accepts_scatter(const Call *call)
{
    Combination combination;
    return can_walk(call->in[UPDATES]) && read_combination(call->node, &combination) &&
           (combination == COMBINE_NOTHING || has_element_type(call));
}

/* A cache that is overwritten in place holds them already. */
static Status copy_old_elements(const Call *call)
{
    return call->out[0]->buffer->cache ? OK : gpu_copy(call->backend, call->in[DATA], call->out[0], call->err);
}

static Status run_scatter(const Call *call)
{
    Gpu *gpu = call->backend;
    Combination combination;
    read_combination(call->node, &combination);
    View target = *call->out[0], updates = *call->in[UPDATES];
    DType wide = dtype_is_float(target.dtype) ? DTYPE_FLOAT32 : DTYPE_INT64;
    bool widens = combination != COMBINE_NOTHING && target.dtype != wide;
    if (widens) {
        TRY(gpu_clone(gpu, call->in[DATA], wide, &target, call->err));
        TRY(gpu_clone(gpu, &updates, wide, &updates, call->err));
    } else {
        TRY(copy_old_elements(call));
    }
    Indexing indexing;
    if (node_is(call->node, "ScatterND"))
        index_tuples(&target, 0, call->in[INDICES], &updates, &indexing);
    else
        index_elements(&target, call_axis(call, 0), call->in[INDICES], &updates, &indexing);
    indexing.program.scatters = true;
    TRY(launch_index(call, &indexing, combination));
    return widens ? gpu_apply(gpu, MAP_IDENTITY, VIEWS(&target), call->out[0], call->err) : OK;
}

enum { CACHE_AXIS = -2, CACHE_UPDATE = 1, CACHE_POSITIONS };

static bool accepts_tensor_scatter(const Call *call)
{
    return can_walk(call->in[CACHE_UPDATE]) &&
           call->in[CACHE_UPDATE]->dims[call_axis(call, CACHE_AXIS)] <= call->in[0]->dims[call_axis(call, CACHE_AXIS)];
}

static Status run_tensor_scatter(const Call *call)
{
    const View *update = call->in[CACHE_UPDATE], *positions = call_input(call, CACHE_POSITIONS), *cache = call->out[0];
    int axis = call_axis(call, CACHE_AXIS);
    bool circular = strcmp(node_string(call->node, "mode", "linear"), "circular") == 0;
    int64_t count = update->dims[axis], length = cache->dims[axis], dims[MAX_RANK];
    int64_t *slots = NEW_ARRAY(call->scratch, int64_t, cache->dims[0] * count);
    for (int64_t row = 0; row < cache->dims[0]; row++) {
        int64_t first = positions ? load_integer(positions->dtype, view_data(positions), row) : 0;
        if (first < 0 || (!circular && first > length - count))
            return fail(call->err, BAD_INPUT,
                        "%" PRId64 " entries from index %" PRId64 " on do not fit a cache of %" PRId64, count, first,
                        length);
        for (int64_t i = 0; i < count; i++)
            slots[row * count + i] = (first % length + i) % length;
    }
    for (int other = 0; other < cache->rank; other++)
        dims[other] = other == 0 || other == axis ? update->dims[other] : 1;
    View indices = gpu_host_view(call, DTYPE_INT64, cache->rank, dims, slots);
    TRY(copy_old_elements(call));
    Indexing indexing;
    index_elements(cache, axis, &indices, update, &indexing);
    indexing.program.scatters = true;
    return launch_index(call, &indexing, COMBINE_NOTHING);
}

const KernelEntry index_kernels[] = {
    {DOMAIN_ONNX, "GatherElements", {"index", ALL_INPUTS, .accepts = accepts_gather, .run = run_gather_elements}},
    {DOMAIN_ONNX, "GatherND", {"index", ALL_INPUTS, .accepts = accepts_gather_nd, .run = run_gather_nd}},
    {DOMAIN_ONNX, "Scatter", {"index", ALL_INPUTS, .accepts = accepts_scatter, .run = run_scatter}},
    {DOMAIN_ONNX, "ScatterElements", {"index", ALL_INPUTS, .accepts = accepts_scatter, .run = run_scatter}},
    {DOMAIN_ONNX, "ScatterND", {"index", ALL_INPUTS, .accepts = accepts_scatter, .run = run_scatter}},
    {DOMAIN_ONNX,
     "TensorScatter",
     {"index", ~INPUT_BIT(CACHE_POSITIONS), INPUT_BIT(CACHE_POSITIONS), .accepts = accepts_tensor_scatter,
      .run = run_tensor_scatter}},
    {0},
};
