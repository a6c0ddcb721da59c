#include "runtime/lanes.h"

#include "runtime/by_token.h"
#include "runtime/cache.h"
#include "runtime/linear/linear.h"

enum { MOST_PACKED_INPUTS = 31 };

/* Lanes that have come the same way. */
typedef struct {
    Planner *planner;
    const Lane *joint;
    Lane **lanes;
    size_t count;
} Convoy;

void lane_enter(Planner *planner, const Lane *lane)
{
    planner->values = lane->values;
    planner->cache = lane->cache;
    planner->err = lane->err;
}

static uint32_t find_token_inputs(const Step *step)
{
    const Node *node = step->node;
    bool is_linear = linear_of(node);
    if (step->shortcut || node->input_count > MOST_PACKED_INPUTS ||
        !(is_linear || routes_tokens(node) || works_by_token(node)))
        return 0;
    uint32_t inputs = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        bool by_token = is_linear ? i == LINEAR_INPUT || i == LINEAR_RESIDUAL : use_of_input(node, i) == INPUT_BY_TOKEN;
        /* A table with a row for each token, or a range that each lane has for itself. */
        if (by_token == (value_constant(node->inputs[i]) != NULL))
            return 0;
        inputs |= by_token ? INPUT_BIT(i) : 0;
    }
    return inputs;
}

/* Its tokens, if it is [1, ..., 1, tokens, channels] and not empty; otherwise 0. */
static int64_t count_tokens(const View *view)
{
    if (view->rank < 2 || !dtype_size(view->dtype) || view_count(view) == 0)
        return 0;
    return shape_count(view->rank - 2, view->dims) == 1 ? view->dims[view->rank - 2] : 0;
}

static int64_t lane_tokens(const Lane *lane, const Step *step)
{
    return count_tokens(&lane->values[step->node->inputs[__builtin_ctz(step->token_inputs)]->id]);
}

/* Small work on masks and positions gains nothing. */
static bool can_pack(const Convoy *convoy, const Step *step)
{
    const Node *node = step->node;
    bool has_floats = linear_of(node);
    for (int i = 0; i < node->input_count; i++) {
        for (size_t j = 0; has_input_bit(step->token_inputs, i) && j < convoy->count; j++) {
            const Lane *lane = convoy->lanes[j];
            const View *view = &lane->values[node->inputs[i]->id];
            const View *first = &convoy->lanes[0]->values[node->inputs[i]->id];
            if (cache_runs_once(lane->cache, node) || !count_tokens(view) ||
                count_tokens(view) != lane_tokens(lane, step) || view->dtype != first->dtype ||
                view->rank != first->rank || view->dims[view->rank - 1] != first->dims[view->rank - 1])
                return false;
            has_floats |= dtype_is_float(view->dtype);
        }
    }
    return has_floats;
}

static bool lie_end_to_end(const Convoy *convoy, const Value *value)
{
    const View *first = &convoy->lanes[0]->values[value->id];
    int64_t offset = first->offset;
    for (size_t i = 0; i < convoy->count; i++) {
        const View *view = &convoy->lanes[i]->values[value->id];
        if (view->buffer != first->buffer || view->offset != offset || !view_is_dense(view))
            return false;
        offset += view_count(view);
    }
    return true;
}

static Status pack_input(const Convoy *convoy, const Value *value, int64_t tokens)
{
    Planner *planner = convoy->planner;
    View first = convoy->lanes[0]->values[value->id];
    int axis = first.rank - 2;
    first.dims[axis] = tokens;
    View packed = view_dense(first.dtype, first.rank, first.dims);
    if (lie_end_to_end(convoy, value)) {
        packed.buffer = first.buffer;
        packed.offset = first.offset;
        planner_set(planner, value, view_retain(&packed));
        return OK;
    }
    TRY(memory_allocate(&planner->memory, &packed, view_is_on_device(&first), planner->err));
    planner_set(planner, value, packed);
    int64_t start = 0;
    for (size_t i = 0; i < convoy->count; i++) {
        const View *own = &convoy->lanes[i]->values[value->id];
        View part = view_narrowed(&packed, axis, start, own->dims[axis]);
        TRY(planner_copy(planner, own, &part));
        start += own->dims[axis];
    }
    return OK;
}

static bool compute_packed(const Convoy *convoy, Step *step)
{
    const Node *node = step->node;
    int64_t tokens = 0;
    for (size_t i = 0; i < convoy->count; i++)
        tokens += lane_tokens(convoy->lanes[i], step);
    for (int i = 0; i < node->input_count; i++)
        if (has_input_bit(step->token_inputs, i) && pack_input(convoy, node->inputs[i], tokens) != OK)
            return false;
    if (planner_take_step(convoy->planner, step) != OK)
        return false;
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && count_tokens(&convoy->joint->values[node->outputs[i]->id]) != tokens)
            return false;
    return true;
}

static void share_output(const Convoy *convoy, const Step *step, const Value *value)
{
    const View *packed = &convoy->joint->values[value->id];
    int64_t start = 0;
    for (size_t i = 0; i < convoy->count; i++) {
        int64_t tokens = lane_tokens(convoy->lanes[i], step);
        View part = view_narrowed(packed, packed->rank - 2, start, tokens);
        lane_enter(convoy->planner, convoy->lanes[i]);
        planner_set(convoy->planner, value, view_retain(&part));
        start += tokens;
    }
}

/* False if each lane must take the step by itself, which also shows whose fault a failure was. */
static bool take_packed(const Convoy *convoy, Step *step)
{
    const Node *node = step->node;
    if (!step->is_classified)
        step->token_inputs = find_token_inputs(step);
    step->is_classified = true;
    if (!step->token_inputs || !can_pack(convoy, step))
        return false;
    lane_enter(convoy->planner, convoy->joint);
    bool is_done = compute_packed(convoy, step);
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        if (is_done)
            share_output(convoy, step, node->outputs[i]);
        memory_release(&convoy->planner->memory, &convoy->joint->values[node->outputs[i]->id]);
    }
    for (int i = 0; i < node->input_count; i++)
        if (has_input_bit(step->token_inputs, i))
            memory_release(&convoy->planner->memory, &convoy->joint->values[node->inputs[i]->id]);
    return is_done;
}

static void run_program(Convoy convoy, Program *program);

static Convoy empty_like(const Convoy *convoy, size_t room)
{
    return (Convoy){convoy->planner, convoy->joint, NEW_ARRAY(convoy->planner->memory.run, Lane *, room)};
}

static void take_branches(const Convoy *convoy, const Step *step)
{
    Planner *planner = convoy->planner;
    Convoy sides[] = {empty_like(convoy, convoy->count), empty_like(convoy, convoy->count)};
    for (size_t i = 0; i < convoy->count; i++) {
        Lane *lane = convoy->lanes[i];
        Program *branch = NULL;
        lane_enter(planner, lane);
        lane->status = enter_branch(planner, step, &branch);
        Convoy *side = &sides[branch == step->subprograms[true]];
        side->lanes[side->count++] = lane;
    }
    for (size_t side = 0; side < COUNT_OF(sides); side++) {
        run_program(sides[side], step->subprograms[side]);
        for (size_t i = 0; i < sides[side].count; i++) {
            lane_enter(planner, sides[side].lanes[i]);
            if (sides[side].lanes[i]->status == OK)
                leave_branch(planner, step, step->subprograms[side]);
        }
    }
}

static void take_step(const Convoy *convoy, Step *step)
{
    if (convoy->count > 1 && node_is(step->node, "If")) {
        take_branches(convoy, step);
    } else if (convoy->count == 1 || !take_packed(convoy, step)) {
        for (size_t i = 0; i < convoy->count; i++) {
            lane_enter(convoy->planner, convoy->lanes[i]);
            convoy->lanes[i]->status = planner_take_step(convoy->planner, step);
        }
    }
    for (size_t i = 0; i < convoy->count; i++) {
        lane_enter(convoy->planner, convoy->lanes[i]);
        planner_leave_step(convoy->planner, step);
    }
}

static void run_program(Convoy convoy, Program *program)
{
    Convoy alive = empty_like(&convoy, convoy.count);
    for (size_t i = 0; i < program->steps.count; i++) {
        alive.count = 0;
        for (size_t j = 0; j < convoy.count; j++)
            if (convoy.lanes[j]->status == OK)
                alive.lanes[alive.count++] = convoy.lanes[j];
        if (alive.count == 0)
            return;
        take_step(&alive, &program->steps.items[i]);
    }
}

void lanes_run(Planner *planner, Program *program, Lane *lanes, size_t count, const Lane *joint)
{
    Convoy convoy = empty_like(&(Convoy){planner, joint}, count);
    for (; convoy.count < count; convoy.count++)
        convoy.lanes[convoy.count] = &lanes[convoy.count];
    run_program(convoy, program);
}
