/* One run: inputs in, the program, outputs out. */

#include "runtime/cache.h"
#include "runtime/feeds.h"
#include "runtime/lanes.h"
#include "runtime/session_state.h"

#include <string.h>

static void forget_variables(const Session *session, View *values)
{
    for (size_t i = 0; i < session->variables.count; i++)
        values[session->variables.items[i]].buffer = NULL;
}

/* A few answers go on for many steps as they are, and only such short steps need a graph. */
static bool may_come_again(const Sequences *sequences)
{
    enum { MOST_REPLAYED_SEQUENCES = 32 };
    return sequences->count <= MOST_REPLAYED_SEQUENCES && sequences_tokens(sequences) == (int64_t)sequences->count;
}

static void begin_run(Session *session, const Run *run, Error *err)
{
    Planner *planner = &session->planner;
    planner->err = err;
    planner->run = run;
    planner->real_tokens = NULL;
    session->queue.is_unlikely_to_repeat = run->sequences && !may_come_again(run->sequences);
    arena_reset(planner->scratch);
    forget_variables(session, planner->values);
    memory_begin_run(&planner->memory);
    if (planner->profile)
        profile_begin(planner->profile, planner->memory.run);
}

static Status feed_defaults(Session *session, Error *err)
{
    const Graph *graph = session->model->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const Port *port = &graph->inputs.items[i];
        View *view = &session->planner.values[port->value->id];
        if (!view->buffer)
            *view = session->defaults[i];
        if (!view->buffer)
            return fail(err, BAD_INPUT, "input '%s' is missing", port->name);
    }
    return OK;
}

/* Makes it dense, the session's own, and on the device if it is to stay there. */
static Status settle_output(Planner *planner, View *view, bool on_device)
{
    bool must_move = on_device && !view_is_on_device(view);
    if (!must_move && view->buffer->kind != BUFFER_BORROWED)
        return planner_make_dense(planner, view, false);
    View copy = view_dense(view->dtype, view->rank, view->dims);
    TRY(memory_allocate(&planner->memory, &copy, on_device || view_is_on_device(view), planner->err));
    TRY(planner_copy(planner, view, &copy));
    *view = copy;
    return OK;
}

/* A view costs nothing until it is an output, so that is where a node's huge result can first fail. */
static Status blame_output(const Graph *graph, size_t index, Error *err)
{
    const Node *producer = graph_output(graph, index)->producer;
    add_context(err, "output '%s'", graph->outputs.items[index].name);
    return producer ? blame_node(producer, err) : err->status;
}

static bool goes_to_cache(const Cache *cache, size_t output)
{
    for (size_t i = 0; cache && i < cache->count; i++)
        if (cache->slots[i].output == output)
            return true;
    return false;
}

static Status describe_output(Planner *planner, const View *view, bool on_device, NamedTensor *output)
{
    if (!on_device)
        TRY(memory_to_host(&planner->memory, view->buffer, planner->err));
    output->tensor = view_tensor(view);
    output->on_device = on_device;
    if (on_device)
        output->tensor.data = (char *)view->buffer->device + view->offset * dtype_size(view->dtype);
    return OK;
}

static Status collect_outputs(Session *session, const Run *run, RunResult *result)
{
    Planner *planner = &session->planner;
    const Graph *graph = session->model->graph;
    bool on_device = run->leave_on_device && session->device.state;
    size_t count = graph->outputs.count;
    NamedTensor *outputs = NEW_ARRAY(planner->memory.run, NamedTensor, count);
    View *views = NEW_ARRAY(planner->memory.run, View, count);
    /* All copies are queued before the first wait. */
    for (size_t i = 0; i < count; i++) {
        const View *view = &planner->values[graph_output(graph, i)->id];
        outputs[i] = (NamedTensor){graph->outputs.items[i].name, view_tensor(view)};
        outputs[i].tensor.data = NULL;
        if (!goes_to_cache(run->cache, i)) {
            views[i] = view_retain(view);
            if (settle_output(planner, &views[i], on_device) != OK)
                return blame_output(graph, i, planner->err);
        }
    }
    if (run->cache)
        TRY(cache_collect(run->cache));
    if (session->device.state)
        TRY(queue_submit(&session->queue, planner->err));
    for (size_t i = 0; i < count; i++)
        if (views[i].buffer)
            TRY(describe_output(planner, &views[i], on_device, &outputs[i]));
    result->outputs = outputs;
    result->output_count = count;
    return OK;
}

typedef struct {
    Session *session;
    const Run *run;
    RunResult *result;
} Running;

static Status feed_run(Session *session, const Run *run)
{
    Planner *planner = &session->planner;
    if (run->cache && run->cache->session != session)
        return fail(planner->err, BAD_USAGE, "the cache belongs to another session");
    planner->cache = run->cache;
    if (run->cache)
        cache_feed(run->cache);
    TRY(feed_inputs(planner, session->model->graph, run, &session->facts));
    if (run->sequences && run->sequences->continued > 0)
        TRY(feed_chosen_tokens(session, run->sequences));
    return feed_defaults(session, planner->err);
}

static Status fetch_logits(Session *session, size_t output, Tensor *logits)
{
    View view;
    TRY(last_logits(session, output, &view));
    TRY(planner_fetch(&session->planner, &view));
    *logits = view_tensor(&view);
    return OK;
}

static Status run_guarded(void *context, Error *err)
{
    const Running *running = context;
    Session *session = running->session;
    const Run *run = running->run;
    begin_run(session, run, err);
    TRY(feed_run(session, run));
    TRY(planner_run(&session->planner, session->program));

    session->queue.node = NULL;
    if (run->sampling)
        TRY(sample_tokens(session, run->sampling, &running->result->tokens));
    if (run->logits)
        TRY(fetch_logits(session, *run->logits, &running->result->logits));
    TRY(collect_outputs(session, run, running->result));
    if (run->sampling)
        TRY(send_tokens(session, &running->result->tokens));
    if (!run->leave_on_device)
        TRY(session_wait(session, err));
    profile_planning(session->planner.profile);
    return OK;
}

/* Drops what the run had queued, and after a lack of memory gives back what it took. */
static void abandon_run(Session *session, Status status)
{
    Memory *memory = &session->planner.memory;
    if (memory->queue)
        queue_reset(memory->queue);
    if (status == OUT_OF_MEMORY) {
        pool_clear(&memory->host);
        pool_clear(&memory->device);
    }
}

Status session_run(Session *session, const Run *run, RunResult *result, Error *err)
{
    *result = (RunResult){0};
    Status status = arena_guard(session->arena, run_guarded, &(Running){session, run, result}, err);
    if (status != OK)
        abandon_run(session, status);
    return status;
}

typedef struct {
    Session *session;
    const Run *runs;
    size_t count;
    LaneResult *results;
} LaneRunning;

static View *values_for_lane(Session *session, const View *own, size_t lane)
{
    if (lane == session->lane_values.count) {
        View *copy = arena_copy(session->arena, own, session->model->value_count * sizeof *own);
        VECTOR_PUSH(session->arena, session->lane_values, copy);
    }
    forget_variables(session, session->lane_values.items[lane]);
    return session->lane_values.items[lane];
}

static Status finish_lane(Session *session, const Run *run, LaneResult *result)
{
    TRY(fetch_logits(session, *run->logits, &result->logits));
    return run->cache ? cache_collect(run->cache) : OK;
}

static Status run_lanes_guarded(void *context, Error *err)
{
    const LaneRunning *running = context;
    Session *session = running->session;
    Planner *planner = &session->planner;
    begin_run(session, running->runs, err);
    Lane joint = {planner->values, .err = err}, *lanes = NEW_ARRAY(planner->memory.run, Lane, running->count);
    for (size_t i = 0; i < running->count; i++) {
        lanes[i] = (Lane){values_for_lane(session, joint.values, i), running->runs[i].cache, &running->results[i].err};
        lane_enter(planner, &lanes[i]);
        lanes[i].status = feed_run(session, &running->runs[i]);
    }
    lanes_run(planner, session->program, lanes, running->count, &joint);
    for (size_t i = 0; i < running->count; i++) {
        lane_enter(planner, &lanes[i]);
        if (lanes[i].status == OK)
            lanes[i].status = finish_lane(session, &running->runs[i], &running->results[i]);
        running->results[i].err.status = lanes[i].status;
    }
    profile_planning(planner->profile);
    return OK;
}

Status session_run_lanes(Session *session, const Run *runs, size_t count, LaneResult *results, Error *err)
{
    View *own = session->planner.values;
    Status status = arena_guard(session->arena, run_lanes_guarded, &(LaneRunning){session, runs, count, results}, err);
    session->planner.values = own;
    if (status != OK)
        abandon_run(session, status);
    return status;
}

Status session_warm_up(Session *session, const Run *run, Error *err)
{
    /* The first brings the weights and sizes the pool, which gives the others their final addresses. */
    static const Submission passes[] = {SUBMIT_PROMPTLY, SUBMIT_TUNING, SUBMIT_CAPTURING};
    if (!session->device.state || session->planner.profile)
        return OK;
    int64_t length = run->cache && run->cache->count ? run->cache->slots[0].length : 0;
    Status status = OK;
    for (size_t i = 0; i < COUNT_OF(passes) && status == OK; i++) {
        session->queue.submission = passes[i];
        status = session_run(session, run, &(RunResult){0}, err);
        if (status == OK)
            status = session_wait(session, err);
        if (run->cache)
            cache_truncate(run->cache, length);
    }
    session->queue.submission = SUBMIT_PROMPTLY;
    return status;
}

void session_trim(Session *session)
{
    pool_clear(&session->planner.memory.host);
    pool_clear(&session->planner.memory.device);
    if (session->device.state)
        session->device.forget(session->device.state);
}

Status session_wait(Session *session, Error *err)
{
    session->queue.device_is_idle = true;
    return session->device.state ? session->device.wait(session->device.state, err) : OK;
}

Status session_follow(Session *session, void *stream, Error *err)
{
    return session->device.state ? session->device.follow(session->device.state, stream, err) : OK;
}

Status session_copy(Session *session, void *target, const void *source, size_t bytes, Error *err)
{
    if (bytes == 0)
        return OK;
    if (session->device.state)
        return session->device.copy(session->device.state, target, source, bytes, err);
    memmove(target, source, bytes);
    return OK;
}

typedef struct {
    Memory *memory;
    size_t bytes;
    void **held;
} Holding;

static Status hold_guarded(void *context, Error *err)
{
    const Holding *holding = context;
    return memory_hold(holding->memory, holding->bytes, holding->held, err);
}

Status session_allocate(Session *session, size_t bytes, void **memory, Error *err)
{
    return arena_guard(session->arena, hold_guarded, &(Holding){&session->planner.memory, bytes, memory}, err);
}

void session_release(Session *session, void *memory)
{
    memory_let_go(&session->planner.memory, memory);
}

size_t session_device_bytes(const Session *session)
{
    return memory_device_bytes(&session->planner.memory);
}

size_t session_most_bytes(const Session *session)
{
    size_t limit = session->planner.memory.device.limit, all = session->device.memory_bytes;
    if (!session->device.state)
        return installed_host_bytes();
    return limit && limit < all ? limit : all;
}
