#include "optimizer/attention/operands.h"

#include <math.h>
#include <string.h>

enum { MAX_STEPS = 48, CACHE_RANK = 4 };

/* One value on the way up from a product. */
typedef struct {
    Element at;
    double scale;
    const Node *rotary; /* that was passed on the way, or NULL */
} Step;

typedef struct {
    Step steps[MAX_STEPS];
    int count;
} Chain;

static bool step_over_rotary(const Frame *frame, Step *step)
{
    const Node *node = step->at.value->producer;
    if (step->rotary || !step_back_over_rotary(frame, &step->at))
        return false;
    step->rotary = node;
    return true;
}

static bool step_over_scale(const Frame *frame, Step *step)
{
    const Node *node = step->at.value->producer;
    bool is_product = node_is(node, "Mul");
    for (int input = is_product ? 0 : 1; input < 2 && (is_product || node_is(node, "Div")); input++) {
        double number;
        if (node->inputs[input]->type.constant && input_is_uniform(frame->tracer, &step->at, input, &number) &&
            number > 0 && isfinite(number) && element_of_input(&step->at, !input, &step->at)) {
            step->scale = is_product ? step->scale * number : step->scale / number;
            return true;
        }
    }
    return false;
}

static void follow(const Frame *frame, Element start, bool through_scales, bool through_rotary, Chain *chain)
{
    Step step = {start, 1};
    for (chain->count = 0; chain->count < MAX_STEPS;) {
        chain->steps[chain->count++] = step;
        const Node *node = step.at.value->producer;
        if (!node || !node->op)
            break;
        bool moved = is_float_cast(node)
                         ? element_of_input(&step.at, 0, &step.at)
                         : step_back(frame->tracer, &step.at) || (through_scales && step_over_scale(frame, &step)) ||
                               (through_rotary && step_over_rotary(frame, &step));
        if (!moved)
            break;
    }
}

/* The furthest value in which the heads can be found leaves the fewest nodes behind. */
static bool read_source(const Frame *frame, const Chain *chain, Operand *operand, double *scale)
{
    for (int i = chain->count - 1; i >= 0; i--) {
        const Step *step = &chain->steps[i];
        if (!locate_columns(frame, &step->at, &operand->columns))
            continue;
        operand->is_rotated = step->rotary && rotary_of_node(step->rotary, &operand->rotary);
        *scale *= step->scale;
        return true;
    }
    return false;
}

typedef struct {
    const Core *core;
    Frame frame; /* over all keys, with the queries' heads */
    Chain chain;
    bool is_key;
    int64_t *head_of; /* for each query head, the cache's */
} Side;

static void begin_side(Side *side, const Core *core, bool is_key)
{
    side->core = core;
    side->is_key = is_key;
    side->frame = core->scores.queries;
    side->frame.length = core->scores.key_count;
    side->frame.position = core->scores.key;
    if (!is_key) {
        side->frame.size = core->value_size;
        side->frame.channel = core_value_channel(core);
    }
    side->head_of = NEW_ARRAY(side->frame.tracer->arena, int64_t, (size_t)side->frame.heads);
    follow(&side->frame, is_key ? core->key : core->value, is_key, is_key, &side->chain);
}

static bool has_cache_layout(Side *side, const Step *step)
{
    const Frame *frame = &side->frame;
    const Element *at = &step->at;
    if (step->rotary || at->value->type.rank != CACHE_RANK || !dim_is_constant(value_dim(at->value, 1)) ||
        !dim_equal(value_dim(at->value, 0), frame->batch) || !dim_equal(at->index[0], frame->row) ||
        !dim_equal(value_dim(at->value, 2), frame->length) || !dim_equal(at->index[2], frame->position) ||
        !dim_is(value_dim(at->value, 3), frame->size) || !dim_equal(at->index[3], frame->channel))
        return false;
    for (int64_t head = 0; head < frame->heads; head++) {
        Dim index = at->index[1];
        if (dim_mentions(index, dim_atom(frame->channel)) ||
            !frame_evaluate(frame, index, head, 0, &side->head_of[head]))
            return false;
    }
    return true;
}

/* The value that holds the new tokens, if this step is the cache. */
static Value *fresh_part(const Side *side, const Step *step, unsigned takes, Operand *operand)
{
    Value *value = step->at.value;
    const Node *concat = value_made_by(value, "Concat");
    Dim length = side->core->scores.queries.length;
    *operand = (Operand){.present = value};
    if (takes & TAKE_PAST && concat && concat->input_count == 2 && axis_attribute(concat, 0, CACHE_RANK) == 2 &&
        concat->inputs[0]->type.rank == CACHE_RANK && concat->inputs[1]->type.rank == CACHE_RANK &&
        dim_equal(value_dim(concat->inputs[1], 2), length)) {
        operand->past = concat->inputs[0];
        return concat->inputs[1];
    }
    bool is_first = takes & TAKE_FIRST_PRESENT && value_is_graph_output(value) && dim_equal(side->frame.length, length);
    return is_first ? value : NULL;
}

/* A scale above the cache is part of what the cache holds, so it stays. */
static bool read_cached(Side *side, unsigned takes, Operand *operand, double *scale)
{
    for (int i = side->chain.count - 1; i >= 0; i--) {
        const Step *step = &side->chain.steps[i];
        Value *fresh = has_cache_layout(side, step) ? fresh_part(side, step, takes, operand) : NULL;
        if (!fresh || value_dim(fresh, 1).constant < 1 || value_dim(fresh, 1).constant > side->frame.heads)
            continue;
        Frame frame = frame_create(side->frame.tracer, side->frame.batch, value_dim(fresh, 2),
                                   value_dim(fresh, 1).constant, 1, side->frame.size);
        Chain chain;
        follow(&frame, (Element){fresh, {frame.row, frame_head(&frame), frame.position, frame.channel}}, false,
               side->is_key, &chain);
        *scale *= step->scale;
        return read_source(&frame, &chain, operand, scale);
    }
    return false;
}

/* False unless each of the key heads serves equally many query heads. */
static bool order_heads(Arena *arena, const int64_t *head_of, int64_t heads, Operands *operands)
{
    int64_t group_size = heads / operands->kv_heads, *order = NEW_ARRAY(arena, int64_t, (size_t)heads);
    int64_t *filled = NEW_ARRAY(arena, int64_t, (size_t)operands->kv_heads);
    bool moved = false;
    for (int64_t head = 0; head < heads; head++) {
        int64_t group = head_of[head];
        if (group < 0 || group >= operands->kv_heads || filled[group] == group_size)
            return false;
        int64_t place = group * group_size + filled[group]++;
        order[place] = head;
        moved |= place != head;
    }
    operands->head_order = order;
    operands->heads_moved = moved;
    return true;
}

static bool read_with_cache(Side *keys, Side *values, unsigned takes, Operands *operands)
{
    const Frame *frame = &keys->frame;
    Operands found = *operands;
    if (!read_cached(keys, takes, &found.key, &found.scale) || !read_cached(values, takes, &found.value, &found.scale))
        return false;
    found.kv_heads = found.key.columns.count / frame->size;
    if (!found.key.past != !found.value.past || found.key.present == found.value.present ||
        found.value.columns.count != found.kv_heads * values->frame.size ||
        memcmp(keys->head_of, values->head_of, (size_t)frame->heads * sizeof *keys->head_of) != 0 ||
        !order_heads(frame->tracer->arena, keys->head_of, frame->heads, &found) ||
        (found.kv_heads != frame->heads && !(takes & TAKE_GROUPS)))
        return false;
    *operands = found;
    return true;
}

/* Query heads whose keys and values lie in the same columns form a group. */
static void find_groups(Side *keys, const Side *values, Operands *operands)
{
    Arena *arena = keys->frame.tracer->arena;
    int64_t heads = keys->frame.heads, *first_member = NEW_ARRAY(arena, int64_t, (size_t)heads);
    size_t key_size = (size_t)keys->frame.size, value_size = (size_t)values->frame.size;
    int64_t *both = NEW_ARRAY(arena, int64_t, key_size + value_size);
    Table groups = {arena};
    for (int64_t head = 0; head < heads; head++) {
        memcpy(both, operands->key.columns.items + (size_t)head * key_size, key_size * sizeof *both);
        memcpy(both + key_size, operands->value.columns.items + (size_t)head * value_size, value_size * sizeof *both);
        void **group = table_slot(&groups, both, (key_size + value_size) * sizeof *both);
        if (!*group) {
            *group = &first_member[groups.count - 1];
            first_member[groups.count - 1] = head;
        }
        keys->head_of[head] = (int64_t *)*group - first_member;
    }
    Operands found = *operands;
    found.kv_heads = (int64_t)groups.count;
    if (!found.kv_heads || !order_heads(arena, keys->head_of, heads, &found))
        return;
    found.key.columns = columns_of_heads(arena, &found.key.columns, keys->frame.size, first_member, found.kv_heads);
    found.value.columns =
        columns_of_heads(arena, &found.value.columns, values->frame.size, first_member, found.kv_heads);
    *operands = found;
}

bool read_operands(const Core *core, unsigned takes, Operands *operands)
{
    const Frame *frame = &core->scores.queries;
    Arena *arena = frame->tracer->arena;
    Chain *queries = NEW(arena, Chain);
    Side *keys = NEW(arena, Side), *values = NEW(arena, Side);
    follow(frame, core->query, true, true, queries);
    begin_side(keys, core, true);
    begin_side(values, core, false);

    *operands = (Operands){.scale = core->scale, .kv_heads = frame->heads};
    if (!read_source(frame, queries, &operands->query, &operands->scale))
        return false;
    if (!read_with_cache(keys, values, takes, operands)) {
        if (!read_source(&keys->frame, &keys->chain, &operands->key, &operands->scale) ||
            !read_source(&values->frame, &values->chain, &operands->value, &operands->scale))
            return false;
        if (takes & TAKE_GROUPS)
            find_groups(keys, values, operands);
    }
    if (operands->heads_moved)
        operands->query.columns =
            columns_of_heads(arena, &operands->query.columns, frame->size, operands->head_order, frame->heads);
    return true;
}
