#include "optimizer/mask/sources.h"

#include "ops/op.h"
#include "optimizer/analysis/flow.h"
#include "optimizer/mask/mask.h"

#include <math.h>

Sources sources_of(Rewrite *rw, Value *root)
{
    Table seen = {arena_create_child(rw->scratch)};
    Sources sources = {0};
    VECTOR_PUSH(rw->scratch, sources, root);
    for (size_t next = 0; next < sources.count; next++) {
        const Node *node = sources.items[next]->producer;
        if (!node || is_product(node) || (node->op && node->op->traits & OP_READS_SHAPE))
            continue;
        for (int i = 0; i < node->input_count; i++) {
            void **mark = table_slot_pointer(&seen, node->inputs[i]);
            if (node->inputs[i] && !*mark)
                VECTOR_PUSH(rw->scratch, sources, node->inputs[i]);
            *mark = rw;
        }
    }
    arena_destroy(seen.arena);
    return sources;
}

static bool is_looked_up(const Value *value, int steps)
{
    for (const Use *use = value->uses; use; use = use->next) {
        const Node *reader = use->node;
        if (node_is(reader, "Gather") && use->index == 1)
            return true;
        if (steps && use->index == 0 && (is_layout(reader) || node_is(reader, "Cast")) && node_output(reader, 0) &&
            is_looked_up(reader->outputs[0], steps - 1))
            return true;
    }
    return false;
}

bool is_made_of_mask_inputs(Rewrite *rw, Value *root)
{
    enum { MAX_STEPS = 4 };
    Sources sources = sources_of(rw, root);
    bool has_input = false;
    for (size_t i = 0; i < sources.count; i++) {
        const Value *value = sources.items[i];
        if (!value->is_input)
            continue;
        if (is_looked_up(value, MAX_STEPS) ||
            (value != root && dtype_is_float(value->type.dtype) && value->type.rank > 2))
            return false;
        has_input = true;
    }
    return has_input;
}

bool reads_mask_by_query(Rewrite *rw, Value *root)
{
    Sources sources = sources_of(rw, root);
    for (size_t i = 0; i < sources.count; i++)
        if (sources.items[i]->is_input && sources.items[i]->type.rank > 2)
            return true;
    return false;
}

static bool may_bring_infinity(const Value *value)
{
    const Tensor *tensor = value->type.constant;
    if (!dtype_is_float(value->type.dtype))
        return false;
    for (int64_t i = 0; tensor && i < tensor_count(tensor); i++)
        if (!(fabs(tensor_double(tensor, i)) < -MASKED_SCORE))
            return true;
    if (value_made_by(value, "ConstantOfShape") && node_tensor(value->producer, "value"))
        return !(fabs(tensor_double(node_tensor(value->producer, "value"), 0)) < -MASKED_SCORE);
    return value->is_input || (value->producer && !value->producer->op);
}

bool addends_may_be_infinite(Rewrite *rw, const Addends *addends)
{
    for (size_t i = 0; i < addends->count; i++) {
        Sources sources = sources_of(rw, addends->items[i].at.value);
        for (size_t j = 0; j < sources.count; j++)
            if (may_bring_infinity(sources.items[j]))
                return true;
    }
    return false;
}
