/* Sampled tokens stay on the device for the next run, while a copy of them travels to the caller. */

#include "runtime/packed_run.h"
#include "runtime/session_state.h"

#include <string.h>

_Static_assert((int)MAX_PENDING_TOKENS <= (int)FETCH_SLOTS, "each pending run needs a slot");

enum { ROW_BYTES = sizeof(int64_t) + sizeof(float), FEWEST_ROWS = 128 };

static Status make_room(Session *session, int64_t rows)
{
    Tokens *tokens = &session->tokens;
    if (rows <= tokens->room)
        return OK;
    /* The smaller one is kept until the session closes, since this run may be reading it. */
    int64_t room = round_to_power_of_two(rows > FEWEST_ROWS ? rows : FEWEST_ROWS);
    TRY(memory_hold(&session->planner.memory, room * ROW_BYTES, &tokens->latest, session->planner.err));
    for (int i = 0; i < MAX_PENDING_TOKENS; i++) {
        int64_t *larger = NEW_ARRAY(session->arena, int64_t, 2 * room);
        if (tokens->room > 0)
            memcpy(larger, tokens->waiting[i], tokens->room * ROW_BYTES);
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
    if (planner->run->sequences && is_longer_than_last_tokens(planner->run->sequences, logits))
        TRY(take_last_tokens(planner, &planner->values[graph_output(graph, output)->id], logits));
    if (planner->run->sequences && logits->rank == 3 && logits->dims[0] == 1) {
        View rows = *logits;
        view_reshape(&rows, 2, rows.dims + 1, logits);
    } else if (logits->rank == 3 && logits->dims[1] > 0) {
        View last = view_narrowed(logits, 1, logits->dims[1] - 1, 1);
        view_reshape(&last, 2, (int64_t[]){last.dims[0], last.dims[2]}, logits);
    }
    if (logits->rank != 2 || view_count(logits) == 0 || !dtype_is_float(logits->dtype))
        return fail(planner->err, BAD_INPUT, "output '%s' holds no logits: it is %s %s",
                    graph->outputs.items[output].name, dtype_name(logits->dtype),
                    shape_format(planner->scratch, logits->rank, logits->dims));
    return logits->strides[1] == 1 ? OK : planner_make_dense(planner, logits, false);
}

Status feed_chosen_tokens(Session *session, const Sequences *sequences)
{
    Planner *planner = &session->planner;
    const Value *input = session->model->graph->inputs.items[sequences->tokens_input].value;
    const View *given = &planner->values[input->id];
    bool on_device = session->device.state;
    int64_t continued = (int64_t)sequences->continued, others = given->dims[1] - continued;
    View ids = view_dense(DTYPE_INT64, 2, given->dims);
    TRY(memory_allocate(&planner->memory, &ids, on_device, planner->err));

    View latest = view_dense(DTYPE_INT64, 2, (int64_t[]){session->tokens.room, 1});
    latest.buffer = memory_borrow(&planner->memory, session->tokens.latest, view_bytes(&latest), on_device);
    View front = view_narrowed(&ids, 1, 0, continued), back = view_narrowed(&ids, 1, continued, others);
    View known = view_narrowed(given, 1, continued, others);
    TRY(planner_take_rows(planner, &latest, sequences->earlier_rows, &front));
    TRY(planner_copy(planner, &known, &back));
    planner_set(planner, input, ids);
    return OK;
}

Status sample_tokens(Session *session, const Sampling *sampling, NamedTensor *tokens)
{
    Planner *planner = &session->planner;
    if (session->tokens.count == MAX_PENDING_TOKENS)
        return fail(planner->err, BAD_USAGE, "the tokens of %d earlier runs are not yet taken", MAX_PENDING_TOKENS);
    View logits;
    TRY(last_logits(session, sampling->logits, &logits));
    if (logits.dims[0] != (int64_t)sampling->count)
        return fail(planner->err, BAD_MODEL, "the logits do not have a row for each prompt");
    TRY(make_room(session, logits.dims[0]));

    bool on_device = session->device.state;
    View chosen = view_dense(DTYPE_INT64, 2, (int64_t[]){logits.dims[0], 1});
    chosen.buffer = memory_borrow(&planner->memory, session->tokens.latest, logits.dims[0] * ROW_BYTES, on_device);
    *tokens = (NamedTensor){"", view_tensor(&chosen), on_device};
    tokens->tensor.data = session->tokens.latest;
    if (!on_device)
        TRY(memory_to_host(&planner->memory, logits.buffer, planner->err));
    const Backend *backend = on_device ? &planner->device : &planner->host;
    return backend->sample(backend->state, &logits, sampling->rules, &chosen, planner->err);
}

Status send_tokens(Session *session, const NamedTensor *tokens)
{
    Tokens *pending = &session->tokens;
    const Device *device = &session->device;
    int slot = (pending->first + pending->count) % MAX_PENDING_TOKENS;
    size_t bytes = tokens->tensor.dims[0] * ROW_BYTES;
    if (device->state)
        TRY(device->begin_fetch(device->state, slot, pending->latest, bytes, session->planner.err));
    else
        memcpy(pending->waiting[slot], pending->latest, bytes);
    pending->rows[slot] = tokens->tensor.dims[0];
    pending->count++;
    return OK;
}

Status session_take_tokens(Session *session, ChosenToken *chosen, Error *err)
{
    Tokens *pending = &session->tokens;
    const Device *device = &session->device;
    if (pending->count == 0)
        return fail(err, BAD_USAGE, "no sampled run has tokens to take");
    int slot = pending->first;
    int64_t rows = pending->rows[slot], *tokens = pending->waiting[slot];
    pending->first = (slot + 1) % MAX_PENDING_TOKENS;
    pending->count--;
    if (device->state)
        TRY(device->end_fetch(device->state, slot, tokens, rows * ROW_BYTES, err));
    for (int64_t row = 0; row < rows; row++)
        chosen[row] = (ChosenToken){tokens[row], ((const float *)(tokens + rows))[row]};
    return OK;
}

void session_drop_tokens(Session *session)
{
    session->tokens.count = 0;
}
