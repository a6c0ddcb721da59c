/* Opens and closes sessions. */

#include "runtime/cpu/cpu.h"
#include "runtime/gpu_launches/gpu.h"
#include "runtime/load.h"
#include "runtime/session_state.h"

static void close_device(void *resource)
{
    const Device *device = resource;
    device->close(device->state);
}

static Status choose_device(Session *session, const SessionOptions *options, const Device *given, Error *err)
{
    DeviceOptions chosen = {options->device_index, !options->without_replay, cpu_copy_bytes, &session->planner.host};
    if (given) {
        session->device = *given;
    } else if (options->device != DEVICE_CPU && cuda_device_open(&chosen, &session->device, err) != OK) {
        session->device = (Device){0};
        session->why_no_gpu = arena_strdup(session->arena, err->message);
        return options->device == DEVICE_CUDA ? err->status : OK;
    }
    if (session->device.state)
        arena_defer(session->arena, close_device, &session->device);
    return OK;
}

static Status open_planner(Session *session, const SessionOptions *options, Error *err)
{
    Planner *planner = &session->planner;
    Queue *queue = session->device.state ? &session->queue : NULL;
    planner->err = err;
    planner->scratch = arena_create_child(session->arena);
    planner->profile = options->profile ? &session->profile : NULL;
    if (queue)
        TRY(queue_open(queue, session->arena, &session->device, NULL, err));
    memory_open(&planner->memory, session->arena, queue, session->store, (size_t)options->gpu_mebibytes * MEBIBYTE);
    notes_open(&planner->notes, session->arena, options);
    if (queue)
        gpu_backend_open(&planner->memory, &planner->notes, &planner->device);
    return cpu_backend_open(session->arena, options->threads, session->store, &planner->host, err);
}

static void note_variable(Session *session, const Value *value)
{
    if (value)
        VECTOR_PUSH(session->arena, session->variables, value->id);
}

static void lay_out_values(Session *session, const Graph *graph)
{
    Planner *planner = &session->planner;
    for (size_t i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        planner->values[value->id] = memory_constant(&planner->memory, value->initializer);
    }
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Value *input = graph->inputs.items[i].value;
        note_variable(session, input);
        if (input->initializer && !graph->owner)
            session->defaults[i] = memory_constant(&planner->memory, input->initializer);
    }
    FOR_EACH_NODE (node, graph) {
        for (int i = 0; i < node->output_count; i++)
            note_variable(session, node->outputs[i]);
        for (size_t i = 0; node_subgraph(node, i); i++)
            lay_out_values(session, node_subgraph(node, i));
    }
}

typedef struct {
    Model *model;
    const SessionOptions *options;
    const Device *device;
    Arena *arena;
    Session *session;
} Opening;

static void compile(Session *session)
{
    Planner *planner = &session->planner;
    const Model *model = session->model;
    const Backend *device = planner->device.state ? &planner->device : NULL;
    session->program = program_compile(session->arena, model, &planner->host, device, &session->facts);
    planner->values = NEW_ARRAY(session->arena, View, model->value_count);
    session->defaults = NEW_ARRAY(session->arena, View, model->graph->inputs.count);
    lay_out_values(session, model->graph);
    session->queue.profile = planner->profile;
}

static Status open_guarded(void *context, Error *err)
{
    Opening *opening = context;
    Model *model = opening->model;
    opening->arena = arena_create_child(model->arena);
    Session *session = opening->session = NEW(opening->arena, Session);
    *session = (Session){opening->arena, model, .options = *opening->options};
    TRY(choose_device(session, opening->options, opening->device, err));
    /* After the device, so that it ends before it. */
    if (!(session->store = store_open(opening->arena)))
        return fail(err, OUT_OF_MEMORY, "out of memory");
    TRY(open_planner(session, opening->options, err));
    const Planner *planner = &session->planner;
    TRY(prepare_model(model, planner->device.state ? &planner->device : &planner->host, opening->options, err));
    compile(session);
    return OK;
}

bool session_can_share(const Session *session)
{
    return !session->device.state || !session->options.gpu_mebibytes;
}

Status session_share_on(const Session *origin, Arena *arena, const Device *device, Session **opened, Error *err)
{
    if (!session_can_share(origin))
        return fail(err, UNSUPPORTED, "a session with a limit on its GPU memory does not share its weights");
    arena = arena_create_child(arena);
    Session *session = NEW(arena, Session);
    *session = (Session){arena, origin->model, origin->store, origin->options, .why_no_gpu = origin->why_no_gpu};
    session->options.device = session_device(origin);
    TRY(choose_device(session, &session->options, device, err));
    TRY(open_planner(session, &session->options, err));
    session->planner.memory.store_device = origin->planner.memory.store_device;
    compile(session);
    *opened = session;
    return OK;
}

Status session_share(const Session *origin, Arena *arena, Session **opened, Error *err)
{
    return session_share_on(origin, arena, NULL, opened, err);
}

Status session_open_on(Model *model, const SessionOptions *options, const Device *device, Session **opened, Error *err)
{
    Opening opening = {model, options, device};
    Status status = arena_guard(model->arena, open_guarded, &opening, err);
    if (status != OK)
        arena_destroy(opening.arena);
    *opened = status == OK ? opening.session : NULL;
    return status;
}

Status session_open(Model *model, const SessionOptions *options, Session **opened, Error *err)
{
    return session_open_on(model, options, NULL, opened, err);
}

void session_close(Session *session)
{
    if (session)
        arena_destroy(session->arena);
}

const Graph *session_graph(const Session *session)
{
    return session->model->graph;
}

DeviceKind session_device(const Session *session)
{
    return session->device.state ? DEVICE_CUDA : DEVICE_CPU;
}

int session_gpu(const Session *session)
{
    return session->device.state ? session->options.device_index : -1;
}

const char *session_device_name(const Session *session)
{
    return session->device.state ? session->device.name : "cpu";
}

const char *session_why_no_gpu(const Session *session)
{
    return session->why_no_gpu;
}

void session_warn(Session *session, const char *line)
{
    note_warning(&session->planner.notes, "%s", line);
}

const ProfileEvent *session_profile(const Session *session, size_t *count)
{
    *count = session->profile.events.count;
    return session->profile.events.items;
}
