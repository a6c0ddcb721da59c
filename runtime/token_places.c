#include "runtime/token_places.h"

#include "ops/attention/form.h"
#include "runtime/planner.h"

#include <inttypes.h>

enum { QUERY, PAST, LAST_SLOTS, TOTAL, COUNTS, PLACES_INPUTS };
enum { NEW_LAST_SLOTS, NEW_TOTAL, POSITIONS, KEPT, PLACES_OUTPUTS };
enum { GROWN, OLD, KEPT_SLOTS };
enum { SLOT_AXIS = 2, CACHE_RANK = 4 };

/* KEPT has each row's first slot and count. */
static Status places_infer(Infer *infer)
{
    TRY(require_rank(infer, QUERY, 3, 3));
    TRY(require_rank(infer, PAST, CACHE_RANK, CACHE_RANK));
    const Dim *query = infer->in[QUERY]->dims;
    TRY(require_elements(infer, LAST_SLOTS, "seqlens_k", query[0]));
    TRY(require_scalar(infer, TOTAL));
    if (infer_input(infer, COUNTS))
        TRY(require_elements(infer, COUNTS, "query_seqlens", query[0]));
    declare_sizes(infer, NEW_LAST_SLOTS, SIZES(query[0]));
    declare_sizes(infer, NEW_TOTAL, 0, NULL);
    declare_sizes(infer, POSITIONS, SIZES(query[0], query[1]));
    declare_sizes(infer, KEPT, SIZES(query[0], dim_of(2)));
    return OK;
}

static const OpDef op_places = {DOMAIN_RUNTIME,
                                "TokenPlaces",
                                1,
                                {COUNTS, PLACES_INPUTS},
                                {PLACES_OUTPUTS, PLACES_OUTPUTS},
                                {T_FLOAT, T_CUSTOM, T_INT32, T_INT32, T_INT32},
                                {T_INT32, T_INT32, T_INT64, T_INT64},
                                .shape_inputs = INPUT(LAST_SLOTS) | INPUT(TOTAL) | INPUT(COUNTS),
                                .infer = places_infer,
                                .purposes = {[PAST] = FOR_PAST_KEYS, FOR_LENGTHS}};
/* The planner settles the length. */
static const OpDef op_evict = {DOMAIN_RUNTIME, "Evict",    1,        {3, 3},
                               {1, 1},         {T_CUSTOM}, {T_AS_0}, .infer = infer_same_shape};

/* A session's own cache keeps every token, and so does one that is too short for the window. */
static bool evicts(const Node *node, const View *past)
{
    const int64_t window = node_int(node, "window", 0);
    return window > 0 && past->dims[SLOT_AXIS] >= window && !past->buffer->cache;
}

/* Of the last `total` tokens. Slots are freed in steps, as the operator's schema prescribes. */
static int64_t count_resident(const Node *node, const View *past, int64_t total)
{
    const int64_t capacity = past->dims[SLOT_AXIS], step = capacity - node_int(node, "window", 0) + 1;
    return !evicts(node, past) || total <= capacity ? total : total - (total - capacity + step - 1) / step * step;
}

/* A chunk's padding is appended too: it lands in slots that are unspecified, and no real query sees it. */
static Status place_tokens(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const Node *node = step->node;
    void *out[PLACES_OUTPUTS];
    for (int i = 0; i < PLACES_OUTPUTS; i++) {
        View view = shapes[i];
        TRY(memory_allocate(&planner->memory, &view, false, planner->err));
        out[i] = view_data(&view);
        planner_set(planner, node->outputs[i], view);
    }
    const int64_t tokens = in[QUERY]->dims[1], bound = *(const int32_t *)view_data(in[TOTAL]);
    const int32_t *last_slots = view_data(in[LAST_SLOTS]),
                  *counts = node_input(node, COUNTS) ? view_data(in[COUNTS]) : NULL;
    int64_t slots = evicts(node, in[PAST]) || bound < tokens ? tokens : bound;
    for (int64_t row = 0; row < in[QUERY]->dims[0]; row++) {
        const int64_t total = (int64_t)last_slots[row] + 1, most = total < tokens ? total : tokens;
        const int64_t count = counts ? counts[row] : most, past = total - count;
        if (total > bound || count < 0 || count > most || total > INT32_MAX - tokens)
            return fail(planner->err, BAD_INPUT,
                        "row %" PRId64 " has %" PRId64 " new tokens and %" PRId64 " in all, but there may be %" PRId64
                        " and %" PRId64,
                        row, count, total, tokens, bound);
        const int64_t held = count_resident(node, in[PAST], past), kept = count_resident(node, in[PAST], total);
        ((int32_t *)out[NEW_LAST_SLOTS])[row] = (int32_t)(held + (counts ? tokens : count) - 1);
        slots = held + tokens > slots ? held + tokens : slots;
        for (int64_t token = 0; token < tokens; token++)
            ((int64_t *)out[POSITIONS])[row * tokens + token] = token < count || !counts ? past + token : 0;
        ((int64_t *)out[KEPT])[2 * row] = held + count - kept;
        ((int64_t *)out[KEPT])[2 * row + 1] = kept;
    }
    /* Only a first prompt may end before its last token. */
    for (int64_t row = 0; slots > tokens && row < in[QUERY]->dims[0]; row++)
        if (((int32_t *)out[NEW_LAST_SLOTS])[row] < tokens - 1)
            ((int32_t *)out[NEW_LAST_SLOTS])[row] = (int32_t)(tokens - 1);
    *(int32_t *)out[NEW_TOTAL] = (int32_t)slots;
    *done = true;
    return OK;
}

static Status evict(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    View result = *shapes;
    *done = true;
    if (!evicts(step->node, in[OLD])) {
        planner_set(planner, step->node->outputs[0], view_retain(in[GROWN]));
        return OK;
    }
    result = view_dense(result.dtype, CACHE_RANK, in[OLD]->dims);
    TRY(memory_allocate(&planner->memory, &result, view_is_on_device(in[GROWN]), planner->err));
    planner_set(planner, step->node->outputs[0], result);
    TRY(planner_clear(planner, &result));
    const int64_t *kept = view_data(in[KEPT_SLOTS]);
    for (int64_t row = 0; row < result.dims[0]; row++) {
        View from = view_narrowed(in[GROWN], 0, row, 1), to = view_narrowed(&result, 0, row, 1);
        from = view_narrowed(&from, SLOT_AXIS, kept[2 * row], kept[2 * row + 1]);
        to = view_narrowed(&to, SLOT_AXIS, 0, kept[2 * row + 1]);
        TRY(planner_copy(planner, &from, &to));
    }
    return OK;
}

Shortcut *find_place_shortcut(const Node *node)
{
    return node->op == &op_places ? place_tokens : node->op == &op_evict ? evict : NULL;
}

const Value *after_eviction(const Value *present)
{
    const Node *reader = value_only_reader(present);
    return reader && reader->op == &op_evict ? reader->outputs[0] : present;
}

static Node *create_step(Node *attention, Node *before, const OpDef *op)
{
    Node *node = node_create(attention->graph, before, op->domain, op->name, node_label(attention));
    node->op = op;
    if (node_int(attention, "sliding_window_cache", 0))
        node_set_int(node, "window", node_int(attention, "local_window_size", 0));
    return node;
}

static Status add_eviction(Node *attention, int output, Value *kept, Error *err)
{
    Value *present = attention->outputs[output];
    Node *node = create_step(attention, attention->next, &op_evict);
    node_set_input(node, GROWN, present);
    node_set_input(node, OLD, node_input(attention, attention_past_input(attention) + output - 1));
    node_set_input(node, KEPT_SLOTS, kept);
    value_replace(present, node_add_output(node, 0, present->name));
    return node_infer(node, err);
}

static Status spell_places(Node *node, Error *err)
{
    const int past = attention_past_input(node), lengths = node_place_for(node, FOR_LENGTHS);
    const int sources[PLACES_INPUTS] = {0, past, lengths, GROUP_QUERY_TOTAL_LENGTH, GROUP_QUERY_COUNTS};
    Node *places = create_step(node, node, &op_places);
    for (int i = 0; i < PLACES_INPUTS; i++)
        node_set_input(places, i, node_input(node, sources[i]));
    for (int i = 0; i < PLACES_OUTPUTS; i++)
        node_add_output(places, i, node_label(node));
    TRY(node_infer(places, err));
    for (int output = 1; output <= 2 && node_int(node, "sliding_window_cache", 0) && node_input(node, past + 1);
         output++)
        if (node_output(node, output))
            TRY(add_eviction(node, output, places->outputs[KEPT], err));
    node_remove_attribute(node, "sliding_window_cache");
    node_set_input(node, GROUP_QUERY_COUNTS, NULL);
    node_set_input(node, lengths, places->outputs[NEW_LAST_SLOTS]);
    node_set_input(node, GROUP_QUERY_TOTAL_LENGTH, places->outputs[NEW_TOTAL]);
    if (node_int(node, "do_rotary", 0) && !node_input_for(node, FOR_POSITIONS))
        node_set_input(node, node_place_for(node, FOR_POSITIONS), places->outputs[POSITIONS]);
    return OK;
}

Status spell_token_places(Graph *graph, Error *err)
{
    FOR_EACH_NODE (node, graph)
        if (node_is_microsoft(node, "GroupQueryAttention") && places_tokens_itself(node) &&
            !lack_in_placing_tokens(node))
            TRY(spell_places(node, err));
    return OK;
}
