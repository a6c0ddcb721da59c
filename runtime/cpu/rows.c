/* Norms and softmax along the last axis. */

#include "ops/microsoft/defaults.h"
#include "runtime/cpu/floats.h"

enum { TASK_ELEMENTS = 1 << 13, MOST_ADDENDS = 3 };
enum { SKIP = 1, SKIP_GAMMA, SKIP_BETA, SKIP_SUM_OUTPUT = 3 };

/* Each row is the sum of the addends' rows, normalised. */
typedef struct {
    const Simd *simd;
    FloatReader addends[MOST_ADDENDS];
    int addend_count;
    RowNorm norm; /* a softmax if it has no gamma */
    const View *output, *sum;
    int64_t rows, task_rows;
    WorkerScratch scratch;
} Rows;

static void compute_row(const Rows *job, int64_t first, float *buffer, float *spare)
{
    int64_t width = job->norm.width;
    const float *row = reader_run(&job->addends[0], first, width, buffer);
    for (int i = 1; i < job->addend_count; i++) {
        job->simd->binary(BINARY_ADD, row, reader_run(&job->addends[i], first, width, spare), buffer, width);
        row = buffer;
    }
    if (job->sum)
        writer_end(job->simd, job->sum, first, width, row);
    float *result = writer_begin(job->output, first, spare);
    if (job->norm.gamma)
        job->simd->normalize(&job->norm, row, result);
    else
        job->simd->softmax(row, result, width);
    writer_end(job->simd, job->output, first, width, result);
}

static void compute_part(const void *context, int64_t index, int worker)
{
    const Rows *job = context;
    float *buffer = worker_scratch(&job->scratch, worker);
    for (int64_t row = index * job->task_rows; row < (index + 1) * job->task_rows && row < job->rows; row++)
        compute_row(job, row * job->norm.width, buffer, buffer + job->norm.width);
}

static void add_input(const Call *call, int index, Rows *job)
{
    if (call_input(call, index))
        job->addends[job->addend_count++] = float_reader(job->simd, call->in[index], job->output);
}

static Rows begin_rows(const Call *call)
{
    Rows job = {cpu_begin(call)->simd, .output = call->out[0]};
    job.norm.width = job.output->dims[job.output->rank - 1];
    job.rows = view_count(job.output) / job.norm.width;
    job.task_rows = parts_of(TASK_ELEMENTS, job.norm.width);
    add_input(call, 0, &job);
    return job;
}

static Status run_rows(const Call *call, Rows *job)
{
    const Cpu *cpu = call->backend;
    TRY(cpu_take_for_workers(call, 2 * job->norm.width, &job->scratch));
    thread_pool_run(cpu->threads, parts_of(job->rows, job->task_rows), (double)view_count(job->output), compute_part,
                    job);
    return OK;
}

static Status run_softmax(const Call *call)
{
    Rows job = begin_rows(call);
    return run_rows(call, &job);
}

static Status run_norm(const Call *call)
{
    Rows job = begin_rows(call);
    job.norm.centered = node_is(call->node, "LayerNormalization");
    job.norm.epsilon = node_float(call->node, "epsilon", PLAIN_NORM_EPSILON);
    TRY(cpu_optional_floats(call, 1, &job.norm.gamma));
    TRY(cpu_optional_floats(call, 2, &job.norm.beta));
    return run_rows(call, &job);
}

static Status run_skip_norm(const Call *call)
{
    Rows job = begin_rows(call);
    job.norm.centered = node_is_microsoft(call->node, "SkipLayerNormalization");
    job.norm.epsilon = node_float(call->node, "epsilon", SKIP_NORM_EPSILON);
    job.sum = call_output(call, SKIP_SUM_OUTPUT);
    add_input(call, SKIP, &job);
    add_input(call, job.norm.centered ? SKIP_BETA + 1 : SKIP_BETA, &job);
    TRY(cpu_optional_floats(call, SKIP_GAMMA, &job.norm.gamma));
    if (job.norm.centered)
        TRY(cpu_optional_floats(call, SKIP_BETA, &job.norm.beta));
    return run_rows(call, &job);
}

static bool is_along_last_axis(const Call *call, int64_t default_axis)
{
    int64_t axis = node_int(call->node, "axis", default_axis);
    return call->in[0]->rank > 0 && (axis == -1 || axis == call->in[0]->rank - 1);
}

static bool accepts_softmax(const Call *call)
{
    enum { FIRST_OPSET_ALONG_ONE_AXIS = 13 };
    return accepts_floats(call) && is_along_last_axis(call, call->opset < FIRST_OPSET_ALONG_ONE_AXIS ? 1 : -1);
}

/* Outputs 1 and 2 are statistics, which the reference works out. */
static bool accepts_skip_norm(const Call *call)
{
    return accepts_floats(call) && !call_output(call, 1) && !call_output(call, 2);
}

static bool accepts_norm(const Call *call)
{
    if (!accepts_skip_norm(call) || !is_along_last_axis(call, -1))
        return false;
    int64_t width = call->in[0]->dims[call->in[0]->rank - 1];
    for (int i = 1; i < call->node->input_count; i++) {
        const View *vector = call->in[i];
        if (vector && (vector->rank == 0 || vector->dims[vector->rank - 1] != width || view_count(vector) != width))
            return false;
    }
    return true;
}

const Kernel *find_row_kernel(const Node *node)
{
    static const Kernel softmax = {"softmax", ALL_INPUTS, .accepts = accepts_softmax, .run = run_softmax};
    static const Kernel norm = {"norm", ALL_INPUTS, .accepts = accepts_norm, .run = run_norm};
    static const Kernel skip_norm = {"sum and norm", ALL_INPUTS, .accepts = accepts_skip_norm, .run = run_skip_norm};
    if (node_is(node, "LayerNormalization") || node_is(node, "RMSNormalization") ||
        node_is(node, "SimplifiedLayerNormalization"))
        return &norm;
    if (node_is_microsoft(node, "SkipLayerNormalization") ||
        node_is_microsoft(node, "SkipSimplifiedLayerNormalization"))
        return &skip_norm;
    return node_is(node, "Softmax") ? &softmax : NULL;
}
