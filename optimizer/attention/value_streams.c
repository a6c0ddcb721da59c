/* Weights that serve two streams of values, as in differential attention, serve them as one that is twice as wide. */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"
#include "optimizer/passes.h"

/* The first later product with these weights whose values do not follow from the result of `first`, or NULL. */
static Node *find_second(Rewrite *rw, const Node *first)
{
    Table follows = {rw->scratch};
    *table_slot_pointer(&follows, first) = rw;
    for (Node *node = first->next; node && !node_subgraph(node, 0); node = node->next) {
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] && node->inputs[i]->producer && table_get_pointer(&follows, node->inputs[i]->producer))
                *table_slot_pointer(&follows, node) = rw;
        if (node_is(node, "MatMul") && node->inputs[0] == first->inputs[0])
            return is_plain_product(node) && !table_get_pointer(&follows, node) ? node : NULL;
    }
    return NULL;
}

static bool can_join(const Rewrite *rw, const Value *first, const Value *second)
{
    Type widened = second->type;
    widened.dims[widened.rank - 1] = value_dim(first, -1);
    return dim_is_constant(value_dim(first, -1)) && dim_is_constant(value_dim(second, -1)) &&
           type_same_shape(&first->type, &widened) && provenance_of(rw->flow, second) != FROM_SIDE_DATA;
}

static bool has_two_readers(const Value *value)
{
    int count = 0;
    for (const Use *use = value->uses; use; use = use->next)
        count += !node_has_trait(use->node, OP_READS_SHAPE);
    return count == 2;
}

static void join(Rewrite *rw, const Node *first, Node *second)
{
    Builder *build = rw->build;
    int64_t width = value_dim(first->inputs[1], -1).constant;
    rewrite_at(rw, second);
    Value *values = build_concat(build, -1, VALUES(first->inputs[1], second->inputs[1]));
    Value *both = BUILD(build, "MatMul", first->inputs[0], values);
    value_replace(first->outputs[0], build_slice(build, both, -1, 0, width));
    value_replace(second->outputs[0], build_slice(build, both, -1, width, INT64_MAX));
}

Status join_value_streams(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        int operand = 0;
        const Node *any = node->op && node_is(node, "Softmax") && score_product(rw->flow, node->inputs[0])
                              ? weighted_sum_after(rw->flow, node, &operand)
                              : NULL;
        if (!any || !node_is(any, "MatMul") || operand != 0 || !has_two_readers(any->inputs[0]))
            continue;
        for (const Use *use = any->inputs[0]->uses; use; use = use->next) {
            const Node *first = use->node;
            bool is_own = use->index == 0 && first->graph == rw->graph && node_is(first, "MatMul");
            Node *second = is_own && is_plain_product(first) ? find_second(rw, first) : NULL;
            if (second && can_join(rw, first->inputs[1], second->inputs[1])) {
                join(rw, first, second);
                break;
            }
        }
    }
    return OK;
}
