/* A graph is read in two passes, names first and readers second, so its nodes may come in any order. */

#include "proto/loader.h"

#include "proto/metadata.h"
#include "proto/port.h"

#include <string.h>

enum { QUOTED_NAME_BYTES = 200 };

static const FieldSet node_header_fields =
    FIELD(NODE_OUTPUT) | FIELD(NODE_NAME) | FIELD(NODE_OP_TYPE) | FIELD(NODE_DOMAIN) | FIELD(NODE_OVERLOAD);
static const FieldSet node_fields =
    node_header_fields | FIELD(NODE_INPUT) | FIELD(NODE_ATTRIBUTE) | FIELD(NODE_METADATA);
static const FieldSet graph_fields = FIELD(GRAPH_NODE) | FIELD(GRAPH_NAME) | FIELD(GRAPH_INITIALIZER) |
                                     FIELD(GRAPH_INPUT) | FIELD(GRAPH_OUTPUT) | FIELD(GRAPH_VALUE_INFO) |
                                     FIELD(GRAPH_SPARSE_INITIALIZER);

const char *load_spelling(Loader *loader, const char *text)
{
    void **slot = table_slot_text(loader->spellings, or_empty(text));
    if (!*slot)
        *slot = arena_strdup(loader->model->arena, or_empty(text));
    return *slot;
}

const char *load_domain(Loader *loader, const char *text)
{
    return load_spelling(loader, text && strcmp(text, "ai.onnx") == 0 ? DOMAIN_ONNX : text);
}

static Status define(Scope *scope, Value *value, Error *err)
{
    void **slot = table_slot_text(&scope->values, value->name);
    if (*slot)
        return fail(err, BAD_MODEL, "the name \"%.200s\" is defined twice", value->name);
    *slot = value;
    return OK;
}

static Status resolve(const Scope *scope, Span name, Value **value, Error *err)
{
    for (; scope; scope = scope->outer)
        if ((*value = table_get(&scope->values, name.bytes, name.size)))
            return OK;
    return fail(err, BAD_MODEL, "reads \"%.*s\", which no input, initializer or node defines",
                name.size < QUOTED_NAME_BYTES ? (int)name.size : QUOTED_NAME_BYTES, (const char *)name.bytes);
}

static Status add_output(Scope *scope, Port port, Error *err)
{
    Value *value;
    if (resolve(scope, (Span){(const uint8_t *)port.name, strlen(port.name)}, &value, err) != OK)
        return add_context(err, "an output of the graph");
    graph_add_output(scope->graph, port, value);
    return OK;
}

static Status declare_constant(Loader *loader, Scope *scope, Span message, const char *output, bool *declared,
                               Error *err)
{
    const char *name = arena_strdup(loader->model->arena, output);
    const Tensor *tensor;
    if (load_constant(loader, message, &tensor, err) != OK)
        return add_context(err, "Constant node \"%.200s\"", name);
    *declared = tensor != NULL;
    return tensor && name[0] ? define(scope, graph_add_constant(scope->graph, name, tensor), err) : OK;
}

static Status unpack_node(Loader *loader, Span message, Onnx__NodeProto *proto, Error *err)
{
    arena_reset(loader->scratch);
    TRY(wire_unpack(loader->scratch, loader->wire, message, &onnx__node_proto__descriptor, node_header_fields, proto,
                    err));
    if (!or_empty(proto->op_type)[0])
        return fail(err, BAD_MODEL, "node \"%.200s\" names no operator",
                    proto->name || !proto->n_output ? or_empty(proto->name) : proto->output[0]);
    return OK;
}

static Status declare_node(Loader *loader, Scope *scope, Span message, Error *err)
{
    Arena *arena = loader->model->arena;
    Onnx__NodeProto proto;
    TRY(unpack_node(loader, message, &proto, err));
    const char *domain = load_domain(loader, proto.domain);
    loader->uses_default_domain |= !domain[0];
    if (!domain[0] && strcmp(proto.op_type, "Constant") == 0 && proto.n_output == 1) {
        bool declared = false;
        TRY(declare_constant(loader, scope, message, proto.output[0], &declared, err));
        if (declared)
            return OK;
        TRY(unpack_node(loader, message, &proto, err));
    }
    Node *node = node_create(scope->graph, NULL, domain, load_spelling(loader, proto.op_type),
                             arena_strdup(arena, or_empty(proto.name)));
    node->overload = load_spelling(loader, proto.overload);
    node->extras = extras_create(loader->source, message, node_fields);
    for (int i = 0; i < (int)proto.n_output; i++) {
        if (proto.output[i][0])
            TRY(define(scope, node_add_output(node, i, arena_strdup(arena, proto.output[i])), err));
        else
            node_adopt_output(node, i, NULL);
    }
    return OK;
}

static Status connect_node(Loader *loader, const Scope *scope, Node *node, Error *err)
{
    Span message = ((const Extras *)node->extras)->message;
    FOR_EACH_NUMBERED (input, loader->wire, message, NODE_INPUT) {
        Value *value = NULL;
        if (input.payload.size)
            TRY(resolve(scope, input.payload, &value, err));
        node_set_input(node, node->input_count, value);
    }
    TRY(load_attributes(loader, message, NODE_ATTRIBUTE, scope, &node->attributes, err));
    Graph *subgraph;
    for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
        subgraph->owner = node;
    load_metadata(loader->source, message, NODE_METADATA, &node->metadata);
    return OK;
}

static Status load_nodes(Loader *loader, Scope *scope, Span message, uint32_t number, Error *err)
{
    FOR_EACH_NUMBERED (field, loader->wire, message, number)
        TRY(declare_node(loader, scope, field.payload, err));
    FOR_EACH_NODE (node, scope->graph) {
        Status status = connect_node(loader, scope, node, err);
        if (status == OK)
            continue;
        /* The innermost and the outermost node are named: a long chain of them would push the cause out. */
        if (loader->node_named && scope->outer)
            return status;
        loader->node_named = true;
        return add_context(err, "%.40s node \"%.200s\"", node->op_type, node_label(node));
    }
    return OK;
}

/* What the file records of a value may be stale, but behind an unknown operator it is all that there is. */
static void attach_records(Loader *loader, const Scope *scope, Span message, uint32_t number)
{
    FOR_EACH_NUMBERED (record, loader->wire, message, number) {
        Field name;
        if (!wire_count(loader->wire, record.payload, VALUE_INFO_NAME, &name))
            continue;
        Value *value = table_get(&scope->values, name.payload.bytes, name.payload.size);
        if (!value || !value->producer)
            continue;
        arena_reset(loader->scratch);
        value->type = load_recorded_type(loader->source, loader->scratch, record.payload, &value->recorded_ones);
        value->extras = extras_create(loader->source, record.payload, FIELD(VALUE_INFO_NAME));
    }
}

static Status load_initializers(Loader *loader, Scope *scope, Span message, Error *err)
{
    FOR_EACH_FIELD (field, loader->wire, message) {
        if (field.number != GRAPH_INITIALIZER && field.number != GRAPH_SPARSE_INITIALIZER)
            continue;
        const char *name;
        const Tensor *tensor;
        TRY((field.number == GRAPH_INITIALIZER ? load_tensor : load_sparse_tensor)(loader->source, field.payload, &name,
                                                                                   &tensor, err));
        if (!name[0])
            return fail(err, BAD_MODEL, "an initializer has no name");
        Value *input = table_get_text(&scope->values, name);
        if (input && !input->initializer)
            graph_set_default(input, tensor);
        else
            TRY(define(scope, graph_add_constant(scope->graph, name, tensor), err));
    }
    return OK;
}

static Status load_inputs(Loader *loader, Scope *scope, Span message, Error *err)
{
    FOR_EACH_NUMBERED (field, loader->wire, message, GRAPH_INPUT) {
        Port port;
        arena_reset(loader->scratch);
        TRY(load_port(loader->source, loader->scratch, field.payload, &port, err));
        const Value *earlier = table_get_text(&scope->values, port.name);
        if (!earlier || earlier->is_input)
            TRY(define(scope, graph_add_input(scope->graph, port), err));
    }
    return OK;
}

static Status fill_graph(Loader *loader, Scope *scope, Span message, Error *err)
{
    /* The oldest files had to list every initializer as an input, so there it is a constant all the same. */
    bool constants_first = loader->model->ir_version < IR_FREE_INITIALIZERS;
    TRY((constants_first ? load_initializers : load_inputs)(loader, scope, message, err));
    TRY((constants_first ? load_inputs : load_initializers)(loader, scope, message, err));
    TRY(load_nodes(loader, scope, message, GRAPH_NODE, err));
    FOR_EACH_NUMBERED (field, loader->wire, message, GRAPH_OUTPUT) {
        Port port;
        arena_reset(loader->scratch);
        TRY(load_port(loader->source, loader->scratch, field.payload, &port, err));
        TRY(add_output(scope, port, err));
    }
    attach_records(loader, scope, message, GRAPH_VALUE_INFO);
    attach_records(loader, scope, message, GRAPH_OUTPUT);
    return OK;
}

Status load_graph(Loader *loader, Span message, const Scope *outer, Graph *graph, Error *err)
{
    graph->name = wire_text(loader->model->arena, loader->wire, message, GRAPH_NAME);
    graph->extras = extras_create(loader->source, message, graph_fields);
    Scope scope = {outer, graph, {.arena = arena_create_child(loader->model->arena)}};
    Status status = fill_graph(loader, &scope, message, err);
    arena_destroy(scope.values.arena);
    return status;
}

static Status fill_function_body(Loader *loader, Scope *scope, Span message, Error *err)
{
    Onnx__FunctionProto proto;
    TRY(wire_unpack(loader->model->arena, loader->wire, message, &onnx__function_proto__descriptor,
                    FIELD(FUNCTION_INPUT) | FIELD(FUNCTION_OUTPUT), &proto, err));
    for (size_t i = 0; i < proto.n_input; i++)
        TRY(define(scope, graph_add_input(scope->graph, (Port){proto.input[i], .rank = RANK_UNKNOWN}), err));
    TRY(load_nodes(loader, scope, message, FUNCTION_NODE, err));
    for (size_t i = 0; i < proto.n_output; i++)
        TRY(add_output(scope, (Port){proto.output[i], .rank = RANK_UNKNOWN}, err));
    attach_records(loader, scope, message, FUNCTION_VALUE_INFO);
    return OK;
}

Status load_function_body(Loader *loader, Span message, Graph *body, Error *err)
{
    Scope scope = {NULL, body, {.arena = arena_create_child(loader->model->arena)}};
    Status status = fill_function_body(loader, &scope, message, err);
    arena_destroy(scope.values.arena);
    return status;
}
