/* Runs a part. On the CPU each thread that comes while the others are busy gets a session on the same weights. */

#include "plugin/part.h"

#include <string.h>

struct Runner {
    Part *part;
    Arena *arena, *scratch; /* the first is the part's own for the first runner, and otherwise a root */
    Session *session;
    bool is_warm;
    OrtKernelContext *context;
    Runner *next;
};

static Status read_inputs(Runner *runner, Run *run, Error *err)
{
    const Graph *graph = session_graph(runner->session);
    NamedTensor *inputs = NEW_ARRAY(runner->scratch, NamedTensor, graph->inputs.count);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const OrtValue *value;
        TRY_HOST(KernelContext_GetInput(runner->context, i, &value));
        inputs[i].name = graph->inputs.items[i].name;
        TRY(describe_host_tensor(value, &inputs[i].tensor, err));
    }
    *run = (Run){inputs, graph->inputs.count, .leave_on_device = true};
    return OK;
}

/* The session has read all inputs by now, so the host may give a present the memory of its past. */
static Status write_output(const Runner *runner, size_t index, const Tensor *result, Error *err)
{
    OrtValue *value;
    void *target;
    TRY_HOST(KernelContext_GetOutput(runner->context, index, result->dims, (size_t)result->rank, &value));
    if (!value || tensor_bytes(result) == 0)
        return OK;
    Tensor wanted;
    TRY(describe_host_tensor(value, &wanted, err));
    if (wanted.dtype != result->dtype)
        return fail(err, BAD_MODEL, "output %zu is %s, not %s", index, dtype_name(result->dtype),
                    dtype_name(wanted.dtype));
    TRY_HOST(GetTensorMutableData(value, &target));
    return session_copy(runner->session, target, result->data, tensor_bytes(result), err);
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
