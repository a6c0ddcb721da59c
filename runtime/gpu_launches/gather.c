/* Operators that pick whole slices by index. */

#include "runtime/gpu_launches/lower.h"

#include <inttypes.h>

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

/* `program` has its counts, indices and flags, and its slice in elements. */
static Status queue_gather(Gpu *gpu, GatherProgram program, const View *source, const View *target, Error *err)
{
    TRY(gpu_address(gpu, source, &program.source, err));
    program.target = device_data(target);
    int64_t bytes = program.slice * (int64_t)dtype_size(source->dtype);
    GatherArgs args = {.unit = VECTOR_BYTES};
    while (((uintptr_t)program.source | (uintptr_t)bytes) % args.unit)
        args.unit /= 2;
    program.slice = bytes / args.unit;
    args.most = round_to_power_of_two(program.outer * program.count * program.slice);
    TRY(queue_stage(gpu->queue, &program, sizeof program, (void **)&args.program, err));
    *QUEUE_LAUNCH(gpu->queue, gather) = args;
    return OK;
}

static Status launch_gather(const Call *call, GatherProgram program, const View *source, const View *indices)
{
    TRY(gpu_address(call->backend, indices, &program.indices, call->err));
    program.wide_indices = indices->dtype == DTYPE_INT64;
    return queue_gather(call->backend, program, source, call->out[0], call->err);
}

Status gpu_gather_rows(Gpu *gpu, const View *source, const int32_t *rows, const View *target, Error *err)
{
    int64_t width = source->dims[source->rank - 1];
    GatherProgram program = {.indices = rows,
                             .outer = 1,
                             .count = view_count(target) / width,
                             .limit = view_count(source) / width,
                             .slice = width};
    return queue_gather(gpu, program, source, target, err);
}

Status gpu_take_rows(void *state, const View *source, const int32_t *rows, const View *target, Error *err)
{
    const void *sent;
    TRY(gpu_send(state, rows, (size_t)(view_count(target) / source->dims[source->rank - 1]) * sizeof *rows, &sent,
                 err));
    return gpu_gather_rows(state, source, sent, target, err);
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

const KernelEntry gather_kernels[] = {
    {DOMAIN_ONNX, "Gather", {"gather", .accepts = has_whole_bytes, .run = run_gather}},
    {DOMAIN_MICROSOFT, "RestorePadding", {"gather", 0, INPUT_BIT(1), .run = run_restore_padding}},
    {0},
};
