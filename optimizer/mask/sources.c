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

static unsigned reach_of_number(double number)
{
    /* float16 has steps of 1/64 from here on. */
    const double largest_precise = 16;
    if (!(fabs(number) < -MASKED_SCORE))
        return isinf(number) ? REACHES_INFINITY : REACHES_HIDING;
    return fabs(number) > largest_precise ? REACHES_POSITIONS : 0;
}

static unsigned reach_of_tensor(Rewrite *rw, const Tensor *tensor)
{
    const void *key[] = {tensor, NULL, NULL};
    void **known = table_slot(&rw->patterns, key, sizeof key);
    if (!*known) {
        unsigned reach = 0;
        for (int64_t i = 0; i < tensor_count(tensor); i++)
            reach |= reach_of_number(tensor_double(tensor, i));
        *known = arena_copy(rw->scratch, &reach, sizeof reach);
    }
    return *(unsigned *)*known;
}

/* What this value adds to the reach of its sources. */
static unsigned own_reach(Rewrite *rw, const Value *value)
{
    const Node *node = value->producer;
    if (!dtype_is_float(value->type.dtype))
        return value->type.dtype == DTYPE_BOOL ? 0 : REACHES_POSITIONS;
    const Tensor *tensor = node_is(node, "ConstantOfShape") ? node_tensor(node, "value") : value->type.constant;
    if (tensor)
        return reach_of_tensor(rw, tensor);
    if (!node || !node->op || node_subgraph(node, 0))
        return REACHES_HIDING | REACHES_POSITIONS;
    bool divides_by_constant = node_primitive(node) == PRIMITIVE_DIV && node->inputs[1]->type.constant;
    if (node->op->is_unbounded && !divides_by_constant)
        return REACHES_HIDING;
    return node_kind(node) == KIND_SUM ||
                   (!node->op->depends && !is_layout(node) && !node_has_trait(node, OP_ELEMENTWISE))
               ? REACHES_POSITIONS
               : 0;
}

/* A product of activations is of the size of a score. An index or a condition adds nothing. */
static bool passes_magnitude(const Rewrite *rw, const Value *value, int input)
{
    const Node *node = value->producer;
    bool is_number = dtype_is_float(node->inputs[input]->type.dtype) || node_primitive(node) == PRIMITIVE_CAST;
    return is_number && dtype_is_float(value->type.dtype) && !node_has_trait(node, OP_READS_SHAPE) &&
           !(node_kind(node) >= KIND_PRODUCT && is_activation(rw->flow, value));
}

unsigned reach_of_addends(Rewrite *rw, const Addends *addends)
{
    Table seen = {arena_create_child(rw->scratch)};
    Sources sources = {0};
    unsigned reach = 0;
    for (size_t i = 0; i < addends->count; i++) {
        VECTOR_PUSH(seen.arena, sources, addends->items[i].at.value);
        reach |= reach_of_number(addends->items[i].factor);
    }
    for (size_t next = 0; next < sources.count; next++) {
        const Value *value = sources.items[next];
        const Node *node = value->producer;
        reach |= own_reach(rw, value);
        for (int i = 0; node && i < node->input_count; i++) {
            if (!node->inputs[i] || !passes_magnitude(rw, value, i) || table_get_pointer(&seen, node->inputs[i]))
                continue;
            *table_slot_pointer(&seen, node->inputs[i]) = rw;
            VECTOR_PUSH(seen.arena, sources, node->inputs[i]);
        }
    }
    arena_destroy(seen.arena);
    return reach;
}
