#include "simplify/expand/expand.h"

#include <string.h>

size_t expand_nodes(Builder *build, bool (*expand)(Builder *build, Node *node, void *context), void *context)
{
    size_t count = 0;
    for (Node *node = build->graph->first, *next; node && build->status == OK; node = next) {
        Node *previous = node->previous;
        next = node->next;
        build->before = node;
        build->prefix = node_label(node);
        if (!node->op || !node_output(node, 0) || !expand(build, node, context))
            continue;
        node_remove(node);
        next = previous ? previous->next : build->graph->first;
        count++;
    }
    build->before = NULL;
    return count;
}

bool node_is_nonstandard(const Node *node)
{
    return strcmp(node->domain, DOMAIN_MICROSOFT) == 0 || node_is(node, "SimplifiedLayerNormalization");
}

bool hand_over(const Node *node, int output, Value *value)
{
    if (node_output(node, output)) {
        value->name = node->outputs[output]->name;
        value_replace(node->outputs[output], value);
    }
    return true;
}

Value *build_biased(Builder *build, Value *value, Value *bias)
{
    return bias ? BUILD(build, "Add", value, bias) : value;
}

Value *build_microsoft(Builder *build, const char *op_type, int count, Value *const *inputs)
{
    return build_end(build, build_begin(build, DOMAIN_MICROSOFT, op_type, count, inputs), 1);
}
