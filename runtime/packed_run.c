#include "runtime/packed_run.h"

#include "ops/attention/call.h"
#include "ops/attention/form.h"
#include "runtime/padded_queries.h"

enum { QUERY_KEY_VALUE = 3, TOKEN_AXIS = 1, SLOT_AXIS = 2, PRESENTS = 2 };

const Sequences *sequences_of_step(const Planner *planner, const Node *node, const View *const *in)
{
    if (planner->real_tokens && takes_real_tokens(node))
        return planner->real_tokens;
    if (!planner->run->sequences || !node_is_attention(node) || !node_input_for(node, FOR_PAST_KEYS))
        return NULL;
    return in[attention_past_input(node)]->buffer->paged ? planner->run->sequences : NULL;
}

void restore_padded_sizes(const Sequences *sequences, const Node *node, Type *in)
{
    for (int i = 0; sequences && sequences->padded_length && i < QUERY_KEY_VALUE; i++) {
        if (!node->inputs[i])
            continue;
        in[i].dims[0] = dim_of((int64_t)sequences->count);
        in[i].dims[TOKEN_AXIS] = dim_of(sequences->padded_length);
    }
}

static const View *kept(const Call *call, View view)
{
    return arena_copy(call->scratch, &view, sizeof view);
}

static const View *own_tokens(const Call *call, const View *view, const Sequence *sequence)
{
    View part = view_narrowed(view, TOKEN_AXIS, sequence->first, sequence->length);
    part.strides[0] = view_count(&part);
    return kept(call, part);
}

static const View *own_slots(const Call *call, const View *cache, const Sequence *sequence, int64_t slots)
{
    View part = *cache;
    part.dims[SLOT_AXIS] = slots;
    part.buffer = arena_copy(call->scratch, cache->buffer, sizeof(Buffer));
    part.buffer->paged =
        arena_copy(call->scratch, &(PagedHeads){sequence->pages, cache->buffer->paged->offset}, sizeof(PagedHeads));
    return kept(call, part);
}

static const View *own_count(const Call *call, const View *like, int64_t count)
{
    View view = view_dense(DTYPE_INT32, like->rank, like->dims);
    int32_t *element = NEW(call->scratch, int32_t);
    *element = (int32_t)count;
    view.buffer = NEW(call->scratch, Buffer);
    *view.buffer = memory_outside(element, sizeof *element, false);
    return kept(call, view);
}

/* The bias only hides padding, and a sequence has none. */
static const View *own_input(const Call *call, int input, const Sequence *sequence)
{
    const Node *node = call->node;
    const View *view = call->in[input];
    int64_t total = sequence->past + sequence->length;
    if (!view || input == node_place_for(node, FOR_BIAS))
        return NULL;
    if (input < QUERY_KEY_VALUE || input == node_place_for(node, FOR_POSITIONS))
        return own_tokens(call, view, sequence);
    if (view->buffer->paged)
        return own_slots(call, view, sequence, sequence->past);
    if (input == node_place_for(node, FOR_LENGTHS))
        return own_count(call, view, total - 1);
    return input == GROUP_QUERY_TOTAL_LENGTH ? own_count(call, view, total) : view;
}

Status attend_to_each_sequence(const Kernel *kernel, const Call *call)
{
    const View **in = NEW_ARRAY(call->scratch, const View *, call->node->input_count);
    const View **out = NEW_ARRAY(call->scratch, const View *, call->node->output_count);
    Call own = *call;
    own.in = in;
    own.out = out;
    own.sequences = NULL;
    for (size_t i = 0; i < call->sequences->count; i++) {
        const Sequence *sequence = &call->sequences->items[i];
        for (int input = 0; input < call->node->input_count; input++)
            in[input] = own_input(call, input, sequence);
        out[0] = own_tokens(call, call->out[0], sequence);
        for (int output = 1; output <= PRESENTS; output++)
            out[output] = own_slots(call, call->out[output], sequence, sequence->past + sequence->length);
        TRY(kernel->run(&own));
    }
    return OK;
}

bool is_longer_than_last_tokens(const Sequences *sequences, const View *view)
{
    int64_t tokens = sequences_tokens(sequences);
    return view->rank >= 2 && tokens > (int64_t)sequences->count && view->dims[view->rank - 2] == tokens &&
           shape_count(view->rank - 2, view->dims) == 1;
}

Status take_last_tokens(Planner *planner, const View *view, View *last)
{
    const Sequences *sequences = planner->run->sequences;
    int32_t *rows = NEW_ARRAY(planner->scratch, int32_t, sequences->count);
    for (size_t i = 0; i < sequences->count; i++)
        rows[i] = (int32_t)(sequences->items[i].first + sequences->items[i].length - 1);
    View shape = view_narrowed(view, view->rank - 2, 0, (int64_t)sequences->count);
    *last = view_dense(shape.dtype, shape.rank, shape.dims);
    TRY(memory_allocate(&planner->memory, last, view_is_on_device(view), planner->err));
    return planner_take_rows(planner, view, rows, last);
}
