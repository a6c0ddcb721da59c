/* Merges constants that hold the same, and nodes that compute the same. */

#include "graph/recipe.h"
#include "graph/table.h"
#include "ops/op.h"
#include "simplify/simplify.h"
#include "simplify/steps.h"

#include <string.h>

static void merge_constants(Arena *scratch, Graph *graph)
{
    Table seen = {.arena = scratch};
    for (size_t i = 0; i < graph->initializers.count; i++) {
        Value *value = graph->initializers.items[i];
        if (value->is_input || !value->uses || !dtype_bits(value->initializer->dtype))
            continue;
        const uint64_t hash = tensor_hash(value->initializer);
        Value **first = (Value **)table_slot(&seen, &hash, sizeof hash);
        if (!*first)
            *first = value;
        else if (tensor_same((*first)->initializer, value->initializer))
            value_replace(value, *first);
    }
}

/* All that decides what a node computes, as bytes. */
typedef struct {
    Arena *arena;
    VECTOR(unsigned char) bytes;
} Signature;

static void append(Signature *signature, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        VECTOR_PUSH(signature->arena, signature->bytes, ((const unsigned char *)bytes)[i]);
}

static void append_number(Signature *signature, size_t number)
{
    const uint32_t narrow = (uint32_t)number;
    append(signature, &narrow, sizeof narrow);
}

static void append_text(Signature *signature, const char *text)
{
    append(signature, text, strlen(text) + 1);
}

static bool append_tensor(Signature *signature, const Tensor *tensor)
{
    if (!tensor->data || !dtype_bits(tensor->dtype) || tensor_count(tensor) > MAX_TRACKED_ELEMENTS)
        return false;
    append_number(signature, tensor->dtype);
    append_number(signature, (size_t)tensor->rank);
    append(signature, tensor->dims, (size_t)tensor->rank * sizeof *tensor->dims);
    append(signature, tensor->data, tensor_bytes(tensor));
    return true;
}

/* False for one that cannot be compared. */
static bool append_attribute(Signature *signature, const Attribute *attribute)
{
    append_text(signature, attribute->name);
    append_number(signature, attribute->kind);
    append_number(signature, attribute->count);
    if (attribute->reference)
        return false;
    switch (attribute->kind) {
    case ATTRIBUTE_INT:
    case ATTRIBUTE_INTS:
        append(signature, attribute->ints, attribute->count * sizeof *attribute->ints);
        return true;
    case ATTRIBUTE_FLOAT:
    case ATTRIBUTE_FLOATS:
        append(signature, attribute->floats, attribute->count * sizeof *attribute->floats);
        return true;
    case ATTRIBUTE_STRING:
        append(signature, attribute->text, attribute->count);
        return true;
    case ATTRIBUTE_TENSOR:
        return append_tensor(signature, attribute->tensor);
    default:
        return false;
    }
}

static void append_inputs(Signature *signature, const Node *node)
{
    const bool commutes = node->input_count == 2 && (node_is(node, "Add") || node_is(node, "Mul"));
    const bool swap = commutes && node->inputs[0] && node->inputs[1] && node->inputs[0]->id > node->inputs[1]->id;
    append_number(signature, (size_t)node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[swap ? 1 - i : i];
        append_number(signature, input ? input->id + 1 : 0);
    }
}

/* False for a node that must not be merged. */
static bool sign_node(Signature *signature, const Node *node)
{
    const OpDef *op = node_entry(node);
    if (!op || op->traits & OP_RANDOM)
        return false;
    signature->bytes.count = 0;
    append_text(signature, node->domain);
    append_text(signature, node->op_type);
    append_text(signature, node_is_guard(node) ? node->name : "");
    append_inputs(signature, node);
    append_number(signature, (size_t)node->output_count);
    for (int i = 0; i < node->output_count; i++)
        append_number(signature, node->outputs[i] != NULL);
    for (size_t i = 0; i < node->attributes.count; i++)
        if (!append_attribute(signature, &node->attributes.items[i]))
            return false;
    return true;
}

static void merge_nodes(Arena *scratch, Graph *graph)
{
    Table seen = {.arena = scratch};
    Signature signature = {.arena = scratch};
    FOR_EACH_NODE (node, graph) {
        if (!sign_node(&signature, node))
            continue;
        Node **first = (Node **)table_slot(&seen, signature.bytes.items, signature.bytes.count);
        if (!*first) {
            *first = node;
            continue;
        }
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                value_replace(node->outputs[i], (*first)->outputs[i]);
        node_remove(node);
    }
}

Status tidy_graph(Graph *graph, Error *err)
{
    TRY(graph_sort(graph, err));
    TRY(remove_sequences(graph, err));
    graph_sweep(graph);
    Arena *scratch = arena_create_child(graph->model->arena);
    merge_constants(scratch, graph);
    arena_reset(scratch);
    merge_nodes(scratch, graph);
    arena_destroy(scratch);
    graph_sweep(graph);
    return OK;
}
