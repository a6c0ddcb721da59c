/* Runs a part. Each thread that comes while the others are busy gets a session on the same weights. */

#include "plugin/gpu_memory.h"
#include "plugin/part.h"

#include <string.h>

struct Runner {
    Part *part;
    Arena *arena, *scratch; /* the first is the part's own for the first runner, and otherwise a root */
    Session *session;
    bool is_warm;
    OrtKernelContext *context;
    void *stream; /* of the host's CUDA provider, if that has nodes too */
    Runner *next;
};

/* The host's tensors lie elsewhere than the session runs only if the option `device` says so. */
static bool is_foreign(const Runner *runner, int gpu)
{
    return gpu != ON_HOST && gpu != session_gpu(runner->session);
}

static Status read_input(const Runner *runner, size_t index, NamedTensor *input, Error *err)
{
    const OrtValue *value;
    TRY_HOST(KernelContext_GetInput(runner->context, index, &value));
    TRY(describe_host_tensor(value, &input->tensor, err));
    const int gpu = gpu_of_value(value);
    input->on_device = gpu != ON_HOST && !is_foreign(runner, gpu);
    if (!is_foreign(runner, gpu))
        return OK;
    const void *source = input->tensor.data;
    const size_t bytes = tensor_bytes(&input->tensor);
    input->tensor.data = NEW_ARRAY(runner->scratch, max_align_t, bytes / sizeof(max_align_t) + 1);
    return gpu_memory_copy(gpu, runner->stream, input->tensor.data, source, bytes, err);
}

static Status read_inputs(Runner *runner, Run *run, Error *err)
{
    const Graph *graph = session_graph(runner->session);
    NamedTensor *inputs = NEW_ARRAY(runner->scratch, NamedTensor, graph->inputs.count);
    TRY_HOST(KernelContext_GetGPUComputeStream(runner->context, &runner->stream));
    for (size_t i = 0; i < graph->inputs.count; i++) {
        inputs[i].name = graph->inputs.items[i].name;
        TRY(read_input(runner, i, &inputs[i], err));
    }
    *run = (Run){inputs, graph->inputs.count, .leave_on_device = true, .context = runner};
    return session_follow(runner->session, runner->stream, err);
}

/* Sets `data`, to NULL if there is nothing to write. */
static Status ask_for_output(const Runner *runner, size_t index, Tensor *output, int *gpu, Error *err)
{
    OrtValue *value;
    output->data = NULL;
    TRY_HOST(KernelContext_GetOutput(runner->context, index, output->dims, (size_t)output->rank, &value));
    if (!value || tensor_bytes(output) == 0)
        return OK;
    Tensor wanted;
    TRY(describe_host_tensor(value, &wanted, err));
    if (wanted.dtype != output->dtype)
        return fail(err, BAD_MODEL, "output %zu is %s, not %s", index, dtype_name(output->dtype),
                    dtype_name(wanted.dtype));
    *gpu = gpu_of_value(value);
    TRY_HOST(GetTensorMutableData(value, &output->data));
    return output->data ? OK : fail(err, OUT_OF_MEMORY, "out of memory for output %zu", index);
}

static Status find_output(void *context, size_t index, Tensor *output, Error *err)
{
    const Runner *runner = context;
    int gpu = ON_HOST;
    TRY(ask_for_output(runner, index, output, &gpu, err));
    output->data = gpu == session_gpu(runner->session) ? output->data : NULL;
    return OK;
}

/* The session has read all inputs by now, so the host may give any output the memory of one. */
static Status write_output(const Runner *runner, size_t index, const Tensor *result, Error *err)
{
    Tensor target = *result;
    int gpu = ON_HOST;
    TRY(ask_for_output(runner, index, &target, &gpu, err));
    if (!target.data || target.data == result->data)
        return OK;
    return is_foreign(runner, gpu)
               ? gpu_memory_copy(gpu, NULL, target.data, result->data, tensor_bytes(result), err)
               : session_copy(runner->session, target.data, result->data, tensor_bytes(result), err);
}

static Status run_part(void *context, Error *err)
{
    Runner *runner = context;
    const Imported *imported = &runner->part->imported;
    Run run;
    RunResult result;
    arena_reset(runner->scratch);
    for (size_t i = 0; i < imported->files.count; i++)
        TRY(mapping_check(imported->files.items[i], err));
    TRY(read_inputs(runner, &run, err));
    if (!runner->is_warm)
        TRY(session_warm_up(runner->session, &run, err));
    runner->is_warm = true;
    run.find_output = find_output;
    TRY(session_run(runner->session, &run, &result, err));
    TRY(session_wait(runner->session, err));
    for (size_t i = 0; i < result.output_count; i++)
        TRY(write_output(runner, i, &result.outputs[i].tensor, err));
    return OK;
}

typedef struct {
    Part *part;
    Arena *arena;
    Runner *runner;
} Opening;

static Status open_runner(void *context, Error *err)
{
    Opening *opening = context;
    Part *part = opening->part;
    Runner runner = {part, opening->arena, arena_create_child(opening->arena), part->session};
    /* Tuning beside another run would be slow, and time that run too. */
    runner.is_warm = opening->arena != part->arena;
    if (opening->arena != part->arena)
        TRY(session_share(part->session, opening->arena, &runner.session, err));
    opening->runner = arena_copy(opening->arena, &runner, sizeof runner);
    return OK;
}

/* NULL if a new one should be made. */
static Runner *take_idle(Part *part)
{
    pthread_mutex_lock(&part->lock);
    while (!part->idle && !session_can_share(part->session))
        pthread_cond_wait(&part->has_idle, &part->lock);
    Runner *runner = part->idle;
    part->idle = runner ? runner->next : NULL;
    pthread_mutex_unlock(&part->lock);
    return runner;
}

static void give_back(Part *part, Runner *runner)
{
    pthread_mutex_lock(&part->lock);
    runner->next = part->idle;
    part->idle = runner;
    pthread_cond_signal(&part->has_idle);
    pthread_mutex_unlock(&part->lock);
}

static OrtStatus *compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context)
{
    Opening opening = {(Part *)info, .runner = take_idle((Part *)info)};
    (void)state;
    OrtStatus *status = NULL;
    if (!opening.runner) {
        opening.arena = arena_create();
        status = enter_from_host(opening.arena, open_runner, &opening);
    }
    if (!opening.runner) {
        arena_destroy(opening.arena);
        return status;
    }
    opening.runner->context = context;
    status = enter_from_host(opening.runner->arena, run_part, opening.runner);
    give_back(opening.part, opening.runner);
    return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *info, OrtNodeComputeContext *context, void **state)
{
    (void)context;
    *state = info;
    return NULL;
}

static void release_state(OrtNodeComputeInfo *info, void *state)
{
    (void)info, (void)state;
}

Status open_runners(Part *part, Error *err)
{
    Opening opening = {part, part->arena};
    TRY(open_runner(&opening, err));
    part->base = (OrtNodeComputeInfo){HOST_VERSION, create_state, compute, release_state};
    part->idle = opening.runner;
    pthread_mutex_init(&part->lock, NULL);
    pthread_cond_init(&part->has_idle, NULL);
    return OK;
}

void close_runners(Part *part)
{
    for (Runner *runner = part->idle, *next; runner; runner = next) {
        next = runner->next;
        if (runner->arena != part->arena)
            arena_destroy(runner->arena);
    }
    pthread_cond_destroy(&part->has_idle);
    pthread_mutex_destroy(&part->lock);
}
