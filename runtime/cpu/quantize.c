/* Between float32 and bytes, with one scale for a whole tensor. */

#include "ops/quantize.h"
#include "runtime/cpu/floats.h"

enum { SCALE = 1, ZERO, PART = 1 << 14 };

typedef struct {
    const Simd *simd;
    float *floats;
    int8_t *bytes;
    int64_t count;
    ByteScale by;
    float *ranges; /* two for each part */
} Job;

static void find_range(const void *context, int64_t index, int worker)
{
    const Job *job = context;
    job->ranges[2 * index] = job->ranges[2 * index + 1] = 0;
    job->simd->widen_range(job->floats + index * PART, part_at(index * PART, job->count, PART),
                           job->ranges + 2 * index);
    (void)worker;
}

static void quantize_part(const void *context, int64_t index, int worker)
{
    const Job *job = context;
    job->simd->to_bytes(job->floats + index * PART, job->by, job->bytes + index * PART,
                        part_at(index * PART, job->count, PART));
    (void)worker;
}

static void dequantize_part(const void *context, int64_t index, int worker)
{
    const Job *job = context;
    job->simd->from_bytes(job->bytes + index * PART, job->by, job->floats + index * PART,
                          part_at(index * PART, job->count, PART));
    (void)worker;
}

static Job open_job(const Call *call, const View *floats, const View *bytes)
{
    return (Job){cpu_begin(call)->simd, view_data(floats), view_data(bytes), view_count(floats),
                 byte_scale_of(bytes, call_input(call, SCALE), call_input(call, ZERO))};
}

static Status share_out(const Call *call, const Job *job, Task *task)
{
    const Cpu *cpu = call->backend;
    thread_pool_run(cpu->threads, parts_of(job->count, PART), (double)job->count / 2, task, job);
    return OK;
}

static Status run_quantize(const Call *call)
{
    const Job job = open_job(call, call->in[0], call->out[0]);
    return share_out(call, &job, quantize_part);
}

static Status run_dequantize(const Call *call)
{
    const Job job = open_job(call, call->out[0], call->in[0]);
    return share_out(call, &job, dequantize_part);
}

static Status run_dynamic(const Call *call)
{
    Job job = open_job(call, call->in[0], call->out[0]);
    const int64_t bounds = 2 * parts_of(job.count, PART);
    float range[2] = {0};
    job.ranges = cpu_take(call, bounds);
    if (!job.ranges)
        return OUT_OF_MEMORY;
    share_out(call, &job, find_range);
    job.simd->widen_range(job.ranges, bounds, range);
    job.by.zero = dynamic_zero_point(range[0], range[1], &job.by.scale);
    *(float *)view_data(call->out[SCALE]) = job.by.scale;
    *(uint8_t *)view_data(call->out[ZERO]) = (uint8_t)job.by.zero;
    return share_out(call, &job, quantize_part);
}

static bool is_plain(const Call *call, const View *floats, const View *bytes)
{
    return floats->dtype == DTYPE_FLOAT32 && (bytes->dtype == DTYPE_UINT8 || bytes->dtype == DTYPE_INT8) &&
           call->in[SCALE]->dtype == DTYPE_FLOAT32 && view_count(call->in[SCALE]) == 1 &&
           !node_int(call->node, "precision", 0);
}

static bool accepts_quantize(const Call *call)
{
    return is_plain(call, call->in[0], call->out[0]);
}

static bool accepts_dequantize(const Call *call)
{
    return is_plain(call, call->out[0], call->in[0]);
}

const Kernel *find_quantize_kernel(const Node *node)
{
    static const Kernel quantize = {"quantize", .accepts = accepts_quantize, .run = run_quantize};
    static const Kernel dequantize = {"quantize", .accepts = accepts_dequantize, .run = run_dequantize};
    static const Kernel dynamic = {"quantize", .run = run_dynamic};
    if (node_is(node, "DynamicQuantizeLinear"))
        return &dynamic;
    return node_is(node, "QuantizeLinear") ? &quantize : node_is(node, "DequantizeLinear") ? &dequantize : NULL;
}
