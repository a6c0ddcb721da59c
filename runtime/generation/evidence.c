#include "runtime/generation/evidence.h"

#include "ops/attention/form.h"

#include <string.h>

enum { MOST_STEPS = 12, VALID_KEY_COUNTS = 6 };

static bool is_stored(const Value *value, int steps)
{
    const Node *node = value->producer;
    if (!node)
        return value->initializer;
    return steps > 0 && node_input(node, 0) && is_stored(node->inputs[0], steps - 1);
}

static bool leads_back_to_projection(const Value *value, int steps)
{
    const Node *node = value ? value->producer : NULL;
    if (!node || !node->op || steps == 0)
        return false;
    if (node_is(node, "If"))
        return leads_back_to_projection(graph_output(node_subgraph(node, 0), (size_t)value->output_index), steps - 1);
    if (node_kind(node) == KIND_PRODUCT)
        return node_input(node, 1) && is_stored(node->inputs[1], MOST_STEPS);
    if (!node_has_trait(node, OP_ELEMENTWISE | OP_RESHAPES) && !node->op->moved_inputs &&
        !IS_ONE_OF(node, "Cast", "LogSoftmax"))
        return false;
    /* A residual sum has two operands that are computed from weights. */
    const Value *operand = node->inputs[0];
    for (int i = 1; i < node->input_count && node_has_trait(node, OP_ELEMENTWISE); i++) {
        if (!node->inputs[i] || !node->inputs[i]->producer || !dtype_is_float(node->inputs[i]->type.dtype))
            continue;
        if (operand->producer && dtype_is_float(operand->type.dtype) && node_primitive(node) == PRIMITIVE_ADD)
            return false;
        operand = operand->producer && dtype_is_float(operand->type.dtype) ? operand : node->inputs[i];
    }
    return leads_back_to_projection(operand, steps - 1);
}

bool is_projected(const Value *output)
{
    return leads_back_to_projection(output, MOST_STEPS);
}

int64_t find_overwritten(const Value *input)
{
    for (const Use *use = input->uses; use; use = use->next) {
        bool writes = node_has_trait(use->node, OP_OVERWRITES);
        const Value *result = use->index == 0 && writes ? node_output(use->node, 0) : NULL;
        for (const Use *later = result ? result->uses : NULL; later; later = later->next)
            if (later->node == input->graph->sink)
                return later->index;
    }
    return -1;
}

static bool counts_from_zero(const Value *value, int steps)
{
    const Node *node = value ? value->producer : NULL;
    double start;
    if (node && node_is(node, "Range"))
        return stored_scalar(node->inputs[0], &start) && start == 0;
    return steps > 0 && node && node_has_trait(node, OP_RESHAPES) && counts_from_zero(node->inputs[0], steps - 1);
}

/* A fused file cuts the cache that it has written to its longest row. */
static bool ends_written_cache(const Use *use, int steps)
{
    enum { ENDS = 2 };
    const Node *node = use->node;
    if (node_is(node, "Slice"))
        return use->index == ENDS && node_has_trait(node->inputs[0]->producer, OP_OVERWRITES);
    const Value *largest = steps && node_primitive(node) == PRIMITIVE_MAX ? node_output(node, 0) : NULL;
    for (const Use *next = largest ? largest->uses : NULL; next; next = next->next)
        if (ends_written_cache(next, steps - 1))
            return true;
    return false;
}

static Role length_role_of_use(const Use *use)
{
    enum { WRITE_INDICES = 2, MAXIMA_BEFORE_CUT = 2 };
    const Node *node = use->node;
    if (node_is_microsoft(node, "GroupQueryAttention"))
        return node_purpose(node, use->index) == FOR_LENGTHS ? ROLE_LAST_SLOT
               : use->index == GROUP_QUERY_TOTAL_LENGTH      ? ROLE_TOTAL_LENGTH
                                                             : ROLE_DATA;
    if ((node_is(node, "Attention") && use->index == VALID_KEY_COUNTS) || ends_written_cache(use, MAXIMA_BEFORE_CUT))
        return ROLE_TOTAL_LENGTH;
    bool places_new_tokens = (node_is(node, "TensorScatter") && use->index == WRITE_INDICES) ||
                             (node_is(node, "Range") && use->index == 0) ||
                             (node_is(node, "Add") && counts_from_zero(node->inputs[!use->index], MOST_STEPS));
    return places_new_tokens ? ROLE_PAST_LENGTH : ROLE_DATA;
}

static Role search_length_role(const Value *value, int steps)
{
    Role role = ROLE_DATA;
    for (const Use *use = value && steps ? value->uses : NULL; use && role == ROLE_DATA; use = use->next)
        role = use->index == 0 && use_keeps_values(use) ? search_length_role(node_output(use->node, 0), steps - 1)
                                                        : length_role_of_use(use);
    return role;
}

Role find_length_role(const Value *input)
{
    return search_length_role(input, MOST_STEPS);
}

bool shares_length(const Port *port, const Port *other)
{
    int last = port->rank - 1;
    for (int axis = 1; last > 0 && port->sizes[last] < 0 && axis < other->rank; axis++) {
        const char *name = port->size_names[last], *other_name = other->size_names[axis];
        if (name && other_name && strcmp(name, other_name) == 0)
            return true;
        if (port->value->type.rank == port->rank && other->value->type.rank == other->rank &&
            dim_equal(value_dim(port->value, last), value_dim(other->value, axis)))
            return true;
    }
    return false;
}
