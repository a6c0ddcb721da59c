/* Hands a fused node's results to the readers of the old ones. */

#include "optimizer/attention/lower.h"

enum { MAX_STEPS = 12, PRESENT_KEY = 1, PRESENT_VALUE = 2 };

static bool copies(const Node *node)
{
    return node && node->output_count == 1 && (is_layout(node) || is_float_cast(node)) &&
           node->outputs[0]->type.rank != RANK_UNKNOWN;
}

typedef enum { BY_CHANNEL, BY_HEAD, BY_TOKEN, BY_TOKEN_LENGTH_FIRST } Order;

/* Of batch, length, heads and channels. */
static const int64_t axes_in_order[][4] = {[BY_CHANNEL] = {0, 2, 3, 1},
                                           [BY_HEAD] = {0, 2, 1, 3},
                                           [BY_TOKEN] = {0, 1, 2, 3},
                                           [BY_TOKEN_LENGTH_FIRST] = {1, 0, 2, 3}};

static Order own_order(const Core *core)
{
    return core->output_by_token ? BY_TOKEN : core->output_by_channel ? BY_CHANNEL : BY_HEAD;
}

static Dim offset_in_order(const Core *core, Order order)
{
    const Frame *frame = &core->scores.queries;
    const Dim indices[] = {frame->row, frame->position, frame_head(frame), core_value_channel(core)};
    const Dim sizes[] = {frame->batch, frame->length, dim_of(frame->heads), dim_of(core->value_size)};
    Dim offset = dim_of(0);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        offset = dim_add(dim_mul(offset, sizes[axes_in_order[order][i]]), indices[axes_in_order[order][i]]);
    return offset;
}

/* True if a copy of the block's output holds just its elements, in this order. */
static bool holds_output(const Core *core, Value *copy, Order order)
{
    if (!dim_equal(type_count(&copy->type), type_count(&core->output->type)))
        return false;
    Element element = element_at_offset(copy, offset_in_order(core, order));
    while (element.value != core->output)
        if (is_float_cast(element.value->producer) ? !element_of_input(&element, 0, &element)
                                                   : !step_back(core->scores.queries.tracer, &element))
            return false;
    return dim_equal(element_offset(&element), offset_in_order(core, own_order(core)));
}

/* The graph goes on to merge the heads, as the fused operator has done already: find where it is through. */
static Value *last_copy(const Core *core, Order *order)
{
    Value *value = core->output, *last = value;
    *order = own_order(core);
    for (int step = 0; step < MAX_STEPS && copies(value_only_reader(value)); step++) {
        value = value_only_reader(value)->outputs[0];
        for (Order candidate = BY_TOKEN_LENGTH_FIRST; candidate > BY_HEAD; candidate--) {
            if (holds_output(core, value, candidate)) {
                last = value;
                *order = candidate;
            }
        }
    }
    return last;
}

static Value *build_original_heads(Rewrite *rw, const Block *block, Value *heads)
{
    int64_t count = block->core.scores.queries.heads, *places = NEW_ARRAY(rw->scratch, int64_t, (size_t)count);
    for (int64_t place = 0; place < count; place++)
        places[block->operands.head_order[place]] = place;
    return build_on_axis(rw->build, "Gather", 2, VALUES(heads, build_ints(rw->build, (int)count, places)));
}

static void replace_output(Rewrite *rw, const Block *block, Value *result)
{
    Builder *build = rw->build;
    const Frame *frame = &block->core.scores.queries;
    Order order;
    Value *old = last_copy(&block->core, &order);
    result = build_with_gates(rw, block, &block->core.on_results, build_without_dead_rows(rw, block, result));
    if (order <= BY_HEAD || block->operands.heads_moved)
        result = build_reshape(build, result,
                               DIMS(frame->batch, frame->length, dim_of(frame->heads), dim_of(block->core.value_size)));
    if (block->operands.heads_moved)
        result = build_original_heads(rw, block, result);
    result = build_transpose(build, result, result->type.rank, axes_in_order[order]);
    value_replace(old,
                  build_cast(build, build_reshape(build, result, old->type.rank, old->type.dims), old->type.dtype));
}

static bool leads_only_to_outputs(const Use *use, int steps)
{
    if (use_is_graph_output(use))
        return true;
    if (!steps || use->index != 0 || !copies(use->node))
        return false;
    for (const Use *next = use->node->outputs[0]->uses; next; next = next->next)
        if (!leads_only_to_outputs(next, steps - 1))
            return false;
    return true;
}

/* Any other reader keeps the old value: it might be one that the fused node depends on. */
static void replace_present(Builder *build, Value *old, Value *present)
{
    if (!old)
        return;
    present = build_cast(build, present, old->type.dtype);
    for (Use *use = old->uses, *next; use; use = next) {
        next = use->next;
        if (use->node->graph == build->graph && leads_only_to_outputs(use, MAX_STEPS))
            node_set_input(use->node, use->index, present);
    }
}

void replace_outputs(Rewrite *rw, const Block *block, const Node *node)
{
    replace_output(rw, block, node->outputs[0]);
    replace_present(rw->build, block->operands.key.present, node_output(node, PRESENT_KEY));
    replace_present(rw->build, block->operands.value.present, node_output(node, PRESENT_VALUE));
}
