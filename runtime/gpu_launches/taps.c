/* Every operator that pads, pools or interpolates, from the taps of its entry. */

#include "ops/taps.h"
#include "runtime/gpu_launches/lower.h"

/* The positions from `first` on are copies of `count` consecutive elements, and the others have no source. */
typedef struct {
    int64_t first, count, source;
} Shift;

static bool find_shift(const Taps *taps, int64_t positions, Shift *shift)
{
    *shift = (Shift){0};
    for (int64_t position = 0; taps->kind == TAPS_COPY && position < positions; position++) {
        int64_t source = taps->sources[position];
        if (source == NO_SOURCE)
            continue;
        if (shift->count == 0)
            *shift = (Shift){position, 0, source};
        if (position != shift->first + shift->count || source != shift->source + shift->count++)
            return false;
    }
    return taps->kind == TAPS_COPY;
}

static Status fill_and_copy(const Call *call, const Taps *taps, const Shift *shifts)
{
    View source = *call->in[0], target = *call->out[0];
    for (int axis = 0; axis < source.rank; axis++) {
        source = view_narrowed(&source, axis, shifts[axis].source, shifts[axis].count);
        target = view_narrowed(&target, axis, shifts[axis].first, shifts[axis].count);
    }
    if (view_count(&target) < view_count(call->out[0])) {
        View fill = gpu_host_view(call, target.dtype, 0, NULL, NEW(call->scratch, double));
        store_double(fill.dtype, view_data(&fill), 0, taps->fill);
        if (taps->fill_input)
            view_reshape(call->in[taps->fill_input], 0, NULL, &fill);
        TRY(gpu_copy(call->backend, &fill, call->out[0], call->err));
    }
    return gpu_copy(call->backend, &source, &target, call->err);
}

static Status pick_along(const Call *call, const Taps *taps, int axis, const View *source, const View *target)
{
    int64_t dims[MAX_RANK];
    for (int other = 0; other < target->rank; other++)
        dims[other] = other == axis ? target->dims[axis] : 1;
    View indices = gpu_host_view(call, DTYPE_INT32, target->rank, dims, taps->sources);
    return gpu_gather_elements(call, source, axis, &indices, target);
}

static Status resample_along(const Call *call, const Taps *taps, int axis, const View *source, const View *target)
{
    Gpu *gpu = call->backend;
    ResampleArgs args = {.type = element_type(source->dtype),
                         .output_type = element_type(target->dtype),
                         .output = device_data(target),
                         .lines = lines_of(source, axis, axis + 1),
                         .positions = target->dims[axis],
                         .taps = taps->count,
                         .fill = taps->fill};
    int64_t count = args.positions * args.taps;
    View dense, sources = gpu_host_view(call, DTYPE_INT32, 1, &count, taps->sources);
    View weights = gpu_host_view(call, DTYPE_FLOAT32, 1, &count, taps->weights);
    TRY(gpu_dense(gpu, source, &dense, call->err));
    TRY(gpu_address(gpu, &dense, &args.input, call->err));
    TRY(gpu_address(gpu, &sources, (const void **)&args.sources, call->err));
    TRY(gpu_address(gpu, taps->kind == TAPS_WEIGH ? &weights : NULL, (const void **)&args.weights, call->err));
    *QUEUE_LAUNCH(gpu->queue, resample) = args;
    return OK;
}

static Status read_taps(const Call *call, Taps *taps)
{
    Infer infer = call_infer(call);
    for (int axis = 0; axis < call->in[0]->rank; axis++)
        TRY(call->node->op->taps(&infer, axis, call->out[0]->dims[axis], &taps[axis]));
    return OK;
}

static bool accepts_taps(const Call *call)
{
    const View *input = call->in[0], *output = call->out[0];
    if (!output || call_output(call, 1) || !has_element_type(call))
        return false;
    double largest = 1; /* of the tensors between the axes' passes */
    for (int axis = 0; axis < input->rank; axis++)
        largest *= (double)(input->dims[axis] > output->dims[axis] ? input->dims[axis] : output->dims[axis]);
    if (largest > INT32_MAX)
        return false;
    if (is_gpu_float(input->dtype) || view_count(output) == 0)
        return true;
    Taps *taps = NEW_ARRAY(call->scratch, Taps, input->rank);
    bool only_copies = read_taps(call, taps) == OK;
    for (int axis = 0; only_copies && axis < input->rank; axis++)
        only_copies = taps[axis].kind == TAPS_COPY;
    return only_copies;
}

static Status run_taps(const Call *call)
{
    const View *output = call->out[0];
    View current = *call->in[0];
    Taps *taps = NEW_ARRAY(call->scratch, Taps, current.rank);
    Shift shifts[MAX_RANK] = {0};
    bool changes[MAX_RANK] = {0}, all_shift = true;
    int last = 0;
    TRY(read_taps(call, taps));
    for (int axis = 0; axis < current.rank; axis++) {
        bool is_shift = find_shift(&taps[axis], output->dims[axis], &shifts[axis]);
        all_shift &= is_shift;
        changes[axis] =
            !is_shift || shifts[axis].count != current.dims[axis] || shifts[axis].count != output->dims[axis];
        last = changes[axis] ? axis : last;
    }
    if (all_shift)
        return fill_and_copy(call, taps, shifts);
    for (int axis = 0; axis < current.rank; axis++) {
        if (!changes[axis])
            continue;
        View next = axis == last ? *output : current;
        next.dims[axis] = output->dims[axis];
        if (axis < last)
            TRY(gpu_temporary(call->backend, taps[axis].kind == TAPS_WEIGH ? DTYPE_FLOAT32 : next.dtype, next.rank,
                              next.dims, &next, call->err));
        TRY((taps[axis].kind == TAPS_COPY ? pick_along : resample_along)(call, &taps[axis], axis, &current, &next));
        current = next;
    }
    return OK;
}

const Kernel taps_kernel = {"resample", INPUT_BIT(0), .accepts = accepts_taps, .run = run_taps};
