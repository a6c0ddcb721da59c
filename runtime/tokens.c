/* Sampled tokens stay on the device for the next run, while a copy of them travels to the caller. */

#include "runtime/session_state.h"

#include <string.h>

_Static_assert((int)MAX_PENDING_TOKENS <= (int)FETCH_SLOTS, "each pending run needs a slot");

static Status make_room(Session *session, int64_t rows)
{
    Tokens *tokens = &session->tokens;
    if (rows <= tokens->room)
        return OK;
    /* The smaller one is kept until the session closes, since this run may be reading it. */
    int64_t room = round_to_power_of_two(rows);
    TRY(memory_hold(&session->planner.memory, room * sizeof(int64_t), &tokens->latest, session->planner.err));
    for (int i = 0; i < MAX_PENDING_TOKENS && !session->device.state; i++) {
        int64_t *larger = NEW_ARRAY(session->arena, int64_t, room);
        if (tokens->room > 0)
            memcpy(larger, tokens->waiting[i], tokens->room * sizeof *larger);
        tokens->waiting[i] = larger;
    }
    tokens->room = room;
    return OK;
}

Status last_logits(Session *session, size_t output, View *logits)
{
    Planner *planner = &session->planner;
    const Graph *graph = session->model->graph;
    if (output >= graph->outputs.count)
        return fail(planner->err, BAD_USAGE, "the model has no output %zu to sample from", output);
    *logits = view_retain(&planner->values[graph_output(graph, output)->id]);
    if (logits->rank == 3 && logits->dims[1] > 0) {
        View last = view_narrowed(logits, 1, logits->dims[1] - 1, 1);
        view_reshape(&last, 2, (int64_t[]){last.dims[0], last.dims[2]}, logits);
    }
    if (logits->rank != 2 || view_count(logits) == 0 || !dtype_is_float(logits->dtype))
        return fail(planner->err, BAD_INPUT, "output '%s' holds no logits: it is %s %s",
                    graph->outputs.items[output].name, dtype_name(logits->dtype),
                    shape_format(planner->scratch, logits->rank, logits->dims));
    return logits->strides[1] == 1 ? OK : planner_make_dense(planner, logits, false);
}

Status sample_tokens(Session *session, const Sampling *sampling, NamedTensor *tokens)
{
    Planner *planner = &session->planner;
    if (session->tokens.count == MAX_PENDING_TOKENS)
        return fail(planner->err, BAD_USAGE, "the tokens of %d earlier runs are not yet taken", MAX_PENDING_TOKENS);
    View logits;
    TRY(last_logits(session, sampling->logits, &logits));
    TRY(make_room(session, logits.dims[0]));

    bool on_device = session->device.state;
    View chosen = view_dense(DTYPE_INT64, 2, (int64_t[]){logits.dims[0], 1});
    chosen.buffer = memory_borrow(&planner->memory, session->tokens.latest, view_bytes(&chosen), on_device);
    *tokens = (NamedTensor){"", view_tensor(&chosen), on_device};
    tokens->tensor.data = session->tokens.latest;
    if (!on_device)
        TRY(memory_to_host(&planner->memory, logits.buffer, planner->err));
    const Backend *backend = on_device ? &planner->device : &planner->host;
    return backend->sample(backend->state, &logits, sampling, &chosen, planner->err);
}

Status send_tokens(Session *session, const NamedTensor *tokens)
{
    Tokens *pending = &session->tokens;
    const Device *device = &session->device;
    int slot = (pending->first + pending->count) % MAX_PENDING_TOKENS;
    size_t bytes = tensor_bytes(&tokens->tensor);
    if (device->state)
        TRY(device->begin_fetch(device->state, slot, pending->latest, bytes, session->planner.err));
    else
        memcpy(pending->waiting[slot], pending->latest, bytes);
    pending->rows[slot] = tokens->tensor.dims[0];
    pending->count++;
    return OK;
}

Status session_take_tokens(Session *session, int64_t *tokens, Error *err)
{
    Tokens *pending = &session->tokens;
    const Device *device = &session->device;
    if (pending->count == 0)
        return fail(err, BAD_USAGE, "no sampled run has tokens to take");
    int slot = pending->first;
    size_t bytes = pending->rows[slot] * sizeof *tokens;
    pending->first = (slot + 1) % MAX_PENDING_TOKENS;
    pending->count--;
    if (device->state)
        return device->end_fetch(device->state, slot, tokens, bytes, err);
    memcpy(tokens, pending->waiting[slot], bytes);
    return OK;
}

void session_drop_tokens(Session *session)
{
    session->tokens.count = 0;
}
