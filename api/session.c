#include "api/session.h"

#include "api/entry.h"
#include "api/options.h"
#include "api/tensor.h"
#include "proto/model_file.h"
#include "proto/tensor_file.h"
#include "runtime/inputs/made_up.h"

typedef struct {
    Arena *arena;
    const char *path;
    const OnnxFuseOptions *options;
    OnnxFuseSession *opened;
} Opening;

static PublicPorts publish_ports(Arena *arena, const Port *ports, size_t count, bool are_inputs)
{
    PublicPorts published = {0};
    for (const Port *port = ports; port < ports + count; port++)
        VECTOR_PUSH(arena, published,
                    (OnnxFusePort){port->name, (OnnxFuseType)port->dtype, port->rank, port->sizes, port->size_names,
                                   are_inputs && port->value->initializer});
    return published;
}

static const char *describe_device(Arena *arena, const Session *session)
{
    const char *name = session_device_name(session), *why = session_why_no_gpu(session);
    if (session_device(session) == DEVICE_CUDA)
        return arena_printf(arena, "cuda (%s)", name);
    return why ? arena_printf(arena, "%s (%s)", name, why) : name;
}

static Status open_model(const Opening *opening, const char *path, PortRoles declared, OpenModel *opened, Error *err)
{
    Arena *arena = opening->arena;
    SessionOptions options = session_options(arena, opening->options);
    decoder_read_on_opening(arena, declared, &opened->decoder, &options);
    Model *model;
    TRY(model_load(arena, path, &model, err));
    opened->model = model;
    opened->roles = roles_find(arena, model->graph);
    Status status = session_open(model, &options, &opened->session, err);
    if (status != OK)
        return status == DEVICE_ERROR ? status : add_context(err, "%s", path);
    roles_learn_sizes(arena, &opened->roles);
    return OK;
}

static Status open_session(void *context, Error *err)
{
    Opening *opening = context;
    Arena *arena = opening->arena;
    const OnnxFuseOptions *options = opening->options;
    OnnxFuseSession *opened = NEW(arena, OnnxFuseSession);
    TRY(open_model(opening, opening->path, options->ports, &opened->main, err));
    if (options->encoder)
        TRY(open_model(opening, options->encoder, (PortRoles){0}, &opened->encoder, err));
    if (options->first_step)
        TRY(open_model(opening, options->first_step, (PortRoles){0}, &opened->first_step, err));

    const Session *session = opened->main.session;
    const Graph *graph = session_graph(session);
    opened->arena = arena;
    atomic_init(&opened->handles, 1);
    opened->scratch = arena_create_child(arena);
    opened->gpu = session_gpu(session);
    opened->profiles = options->session.profile;
    opened->device = describe_device(arena, session);
    opened->inputs = publish_ports(arena, graph->inputs.items, graph->inputs.count, true);
    opened->outputs = publish_ports(arena, graph->outputs.items, graph->outputs.count, false);
    opened->cache_tokens = options->cache_tokens;
    opening->opened = opened;
    return OK;
}

OnnxFuseStatus onnxfuse_session_open(const char *model, const OnnxFuseOptions *options, OnnxFuseSession **session,
                                     OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    *session = NULL;
    REQUIRE_ARGUMENT(model, error);
    Opening opening = {arena_create(), model, options_or_defaults(options)};
    OnnxFuseStatus status = enter(opening.arena, open_session, &opening, error);
    if (status != ONNXFUSE_OK)
        arena_destroy(opening.arena);
    *session = opening.opened;
    return status;
}

typedef struct {
    Arena *arena;
    OnnxFuseSession *origin, *shared;
} Sharing;

/* It reads only what never changes in the origin. */
static Status share_session(void *context, Error *err)
{
    Sharing *sharing = context;
    const OnnxFuseSession *origin = sharing->origin;
    OnnxFuseSession *shared = NEW(sharing->arena, OnnxFuseSession);
    *shared = (OnnxFuseSession){sharing->arena,
                                arena_create_child(sharing->arena),
                                sharing->origin,
                                .main = {origin->main.model, .roles = origin->main.roles},
                                .gpu = origin->gpu,
                                .profiles = origin->profiles,
                                .is_warm = true, /* tuning beside another run would be slow, and time that run too */
                                .device = origin->device,
                                .inputs = origin->inputs,
                                .outputs = origin->outputs};
    TRY(session_share(origin->main.session, sharing->arena, &shared->main.session, err));
    sharing->shared = shared;
    return OK;
}

OnnxFuseStatus onnxfuse_session_share(OnnxFuseSession *session, OnnxFuseSession **shared, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(shared, error);
    *shared = NULL;
    REQUIRE_ARGUMENT(session, error);
    Sharing sharing = {arena_create(), session->origin ? session->origin : session};
    OnnxFuseStatus status = enter(sharing.arena, share_session, &sharing, error);
    if (status == ONNXFUSE_OK)
        atomic_fetch_add(&sharing.origin->handles, 1);
    else
        arena_destroy(sharing.arena);
    *shared = sharing.shared;
    return status;
}

void onnxfuse_session_close(OnnxFuseSession *session)
{
    OnnxFuseSession *origin = session ? session->origin : NULL;
    if (origin) {
        arena_destroy(session->arena);
        session = origin;
    }
    if (!session || atomic_fetch_sub(&session->handles, 1) > 1)
        return;
    engine_close(session->engine);
    session_close(session->first_step.session);
    session_close(session->encoder.session);
    session_close(session->main.session);
    arena_destroy(session->arena);
}

int onnxfuse_session_gpu(const OnnxFuseSession *session)
{
    return session ? session->gpu : -1;
}

const char *onnxfuse_session_device(const OnnxFuseSession *session)
{
    return session ? session->device : NULL;
}

const OnnxFusePort *onnxfuse_session_input(const OnnxFuseSession *session, size_t index)
{
    return session && index < session->inputs.count ? &session->inputs.items[index] : NULL;
}

const OnnxFusePort *onnxfuse_session_output(const OnnxFuseSession *session, size_t index)
{
    return session && index < session->outputs.count ? &session->outputs.items[index] : NULL;
}

const OnnxFuseTensor *onnxfuse_session_result(const OnnxFuseSession *session, size_t index)
{
    return session && session->results && index < session->outputs.count ? &session->results[index] : NULL;
}

void session_forget_results(OnnxFuseSession *session)
{
    session->results = NULL;
    session->events.count = 0;
    arena_reset(session->scratch);
}

typedef struct {
    OnnxFuseSession *session;
    Status (*work)(void *context, Error *err);
    void *context;
} CheckedWork;

static Status check_files(const OnnxFuseSession *session, Error *err)
{
    if (session->encoder.model)
        TRY(model_check_files(session->encoder.model, err));
    if (session->first_step.model)
        TRY(model_check_files(session->first_step.model, err));
    return model_check_files(session->main.model, err);
}

static Status work_between_checks(void *context, Error *err)
{
    const CheckedWork *checked = context;
    OnnxFuseSession *session = checked->session;
    Status status = check_files(session, err);
    if (status == OK)
        status = checked->work(checked->context, err);
    if (check_files(session, err) == OK)
        return status;
    session_forget_results(session);
    return err->status;
}

OnnxFuseStatus enter_session(OnnxFuseSession *session, Status (*work)(void *context, Error *err), void *context,
                             OnnxFuseError *error)
{
    return enter(session->arena, work_between_checks, &(CheckedWork){session, work, context}, error);
}

static Status run_and_wait(OnnxFuseSession *session, const Run *run, RunResult *result, Error *err)
{
    TRY(session_run(session->main.session, run, result, err));
    if (run->leave_on_device)
        TRY(session_wait(session->main.session, err));
    OnnxFuseTensor *results = NEW_ARRAY(session->scratch, OnnxFuseTensor, result->output_count);
    for (size_t i = 0; i < result->output_count; i++)
        results[i] = tensor_to_public(&result->outputs[i]);
    session->results = results;
    return OK;
}

typedef struct {
    OnnxFuseSession *session;
    const OnnxFuseTensor *inputs;
    size_t count;
    OnnxFuseMemory outputs_in;
    bool warms_up;
} TensorRun;

static Status run_on_tensors(void *context, Error *err)
{
    const TensorRun *call = context;
    OnnxFuseSession *session = call->session;
    session_forget_results(session);
    NamedTensor *inputs = NEW_ARRAY(session->scratch, NamedTensor, call->count);
    for (size_t i = 0; i < call->count; i++) {
        TRY(tensor_from_public(&call->inputs[i], &inputs[i], err));
        if (inputs[i].on_device && session->gpu < 0)
            return fail(err, BAD_INPUT, "input %s is on a GPU, but the session runs on the CPU", inputs[i].name);
    }
    Run run = {inputs, call->count, .leave_on_device = call->outputs_in == ONNXFUSE_DEVICE};
    if (call->warms_up) {
        TRY(session_warm_up(session->main.session, &run, err));
        session->is_warm = true;
    }
    return run_and_wait(session, &run, &(RunResult){0}, err);
}

OnnxFuseStatus onnxfuse_session_run(OnnxFuseSession *session, const OnnxFuseTensor *inputs, size_t count,
                                    OnnxFuseMemory outputs_in, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    if (count)
        REQUIRE_ARGUMENT(inputs, error);
    return enter_session(session, run_on_tensors, &(TensorRun){session, inputs, count, outputs_in, !session->is_warm},
                         error);
}

OnnxFuseStatus onnxfuse_session_warm_up(OnnxFuseSession *session, const OnnxFuseTensor *inputs, size_t count,
                                        OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    if (count)
        REQUIRE_ARGUMENT(inputs, error);
    return enter_session(session, run_on_tensors, &(TensorRun){session, inputs, count, ONNXFUSE_HOST, true}, error);
}

size_t onnxfuse_session_trim(OnnxFuseSession *session)
{
    if (!session)
        return 0;
    session_forget_results(session);
    if (session->engine)
        engine_trim(session->engine);
    Session *sessions[] = {session->main.session, session->encoder.session, session->first_step.session};
    size_t bytes = 0;
    for (size_t i = 0; i < COUNT_OF(sessions); i++) {
        if (!sessions[i])
            continue;
        session_trim(sessions[i]);
        bytes += session_device_bytes(sessions[i]);
    }
    return bytes;
}

typedef struct {
    OnnxFuseSession *session;
    const char *inputs, *outputs;
} FileRun;

static Status gather_inputs(const FileRun *call, Feed *feed, TensorFormat *format, Error *err)
{
    Arena *scratch = call->session->scratch;
    if (!call->inputs)
        return make_up_default_inputs(&call->session->main.roles, scratch, feed, err);
    TensorFolder folder = {0};
    TRY(tensor_folder_read(scratch, call->inputs, session_graph(call->session->main.session), &folder, err));
    for (size_t i = 0; i < folder.files.count; i++)
        VECTOR_PUSH(scratch, *feed, (NamedTensor){folder.files.items[i].name, *folder.files.items[i].tensor});
    *format = folder.format;
    return OK;
}

static Status run_on_files(void *context, Error *err)
{
    const FileRun *call = context;
    Arena *scratch = call->session->scratch;
    session_forget_results(call->session);
    Feed feed = {0};
    RunResult result;
    TensorFolder outputs = {TENSOR_FORMAT_NPY};
    TRY(gather_inputs(call, &feed, &outputs.format, err));
    TRY(run_and_wait(call->session, &(Run){feed.items, feed.count}, &result, err));
    for (size_t i = 0; i < result.output_count; i++)
        VECTOR_PUSH(scratch, outputs.files, (TensorFile){result.outputs[i].name, &result.outputs[i].tensor});
    return call->outputs ? tensor_folder_write(scratch, call->outputs, &outputs, err) : OK;
}

OnnxFuseStatus onnxfuse_session_run_files(OnnxFuseSession *session, const char *inputs, const char *outputs,
                                          OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    return enter_session(session, run_on_files, &(FileRun){session, inputs, outputs}, error);
}

OnnxFuseStatus onnxfuse_session_allocate(OnnxFuseSession *session, size_t bytes, void **memory, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    REQUIRE_ARGUMENT(memory, error);
    Error err;
    return publish(session_allocate(session->main.session, bytes, memory, &err), &err, error);
}

void onnxfuse_session_release(OnnxFuseSession *session, void *memory)
{
    if (session && memory)
        session_release(session->main.session, memory);
}

OnnxFuseStatus onnxfuse_session_copy(OnnxFuseSession *session, void *target, const void *source, size_t bytes,
                                     OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    if (!bytes)
        return publish(OK, NULL, error);
    REQUIRE_ARGUMENT(target, error);
    REQUIRE_ARGUMENT(source, error);
    Error err;
    return publish(session_copy(session->main.session, target, source, bytes, &err), &err, error);
}
