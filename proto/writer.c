/* Spells a model as a ModelProto. */

#include "proto/writer.h"

#include "proto/ir_version.h"
#include "proto/metadata.h"
#include "proto/port.h"

static void write_graph(Writer *writer, uint32_t number, const Graph *graph);

static const char *name_of(Writer *writer, const Value *value)
{
    const char *name = value ? writer->names.values[value->id] : "";
    if (!name && writer->encoder.status == OK)
        writer->encoder.status = fail(writer->encoder.err, BAD_MODEL,
                                      "internal error: \"%.200s\" is read, but no graph defines it", value->name);
    return or_empty(name);
}

static void set_plain_value(Onnx__AttributeProto *proto, const Attribute *attribute)
{
    switch (attribute->kind) {
    case ATTRIBUTE_FLOAT:
        proto->has_f = true;
        proto->f = attribute->floats[0];
        break;
    case ATTRIBUTE_INT:
        proto->has_i = true;
        proto->i = attribute->ints[0];
        break;
    case ATTRIBUTE_STRING:
        proto->has_s = true;
        proto->s = (ProtobufCBinaryData){attribute->count, (uint8_t *)attribute->text};
        break;
    case ATTRIBUTE_FLOATS:
        proto->n_floats = attribute->count;
        proto->floats = (float *)attribute->floats;
        break;
    case ATTRIBUTE_INTS:
        proto->n_ints = attribute->count;
        proto->ints = (int64_t *)attribute->ints;
        break;
    default:
        break;
    }
}

static void write_attribute(Writer *writer, uint32_t number, const Attribute *attribute)
{
    Encoder *encoder = &writer->encoder;
    Onnx__AttributeProto proto = ONNX__ATTRIBUTE_PROTO__INIT;
    proto.name = (char *)attribute->name;
    proto.ref_attr_name = (char *)attribute->reference;
    proto.has_type = attribute->kind != ATTRIBUTE_OTHER;
    proto.type = (Onnx__AttributeProto__AttributeType)attribute->kind;
    if (!attribute->reference)
        set_plain_value(&proto, attribute);

    Nest nest = encode_open(encoder, number);
    encode_fields(encoder, &proto.base);
    if (attribute->tensor)
        encode_tensor(encoder, ATTR_TENSOR, NULL, attribute->tensor);
    for (size_t i = 0; attribute->graphs && i < attribute->count; i++)
        write_graph(writer, attribute->kind == ATTRIBUTE_GRAPH ? ATTR_GRAPH : ATTR_GRAPHS, attribute->graphs[i]);
    encode_extras_with_tensors(encoder, attribute->extras, &onnx__attribute_proto__descriptor);
    encode_close(encoder, nest);
}

static void encode_text_unless_empty(Encoder *encoder, uint32_t number, const char *text)
{
    if (text && text[0])
        encode_text(encoder, number, text);
}

static void write_node(Writer *writer, uint32_t number, const Node *node)
{
    Encoder *encoder = &writer->encoder;
    Nest nest = encode_open(encoder, number);
    for (int i = 0; i < node->input_count; i++)
        encode_text(encoder, NODE_INPUT, name_of(writer, node->inputs[i]));
    for (int i = 0; i < node->output_count; i++)
        encode_text(encoder, NODE_OUTPUT, name_of(writer, node->outputs[i]));
    encode_text_unless_empty(encoder, NODE_NAME, writer->names.nodes[node->id]);
    encode_text(encoder, NODE_OP_TYPE, node->op_type);
    for (size_t i = 0; i < node->attributes.count; i++)
        write_attribute(writer, NODE_ATTRIBUTE, &node->attributes.items[i]);
    encode_text_unless_empty(encoder, NODE_DOMAIN, node->domain);
    encode_text_unless_empty(encoder, NODE_OVERLOAD, node->overload);
    save_metadata(encoder, NODE_METADATA, &node->metadata, node->extras);
    encode_extras(encoder, node->extras);
    encode_close(encoder, nest);
}

/* An Identity of `value` or, where that is to stand for its constant, a Constant. */
static void write_alias(Writer *writer, uint32_t number, const Value *value, const char *output, bool as_constant)
{
    Encoder *encoder = &writer->encoder;
    Nest nest = encode_open(encoder, number);
    if (!as_constant)
        encode_text(encoder, NODE_INPUT, name_of(writer, value));
    encode_text(encoder, NODE_OUTPUT, output);
    encode_text(encoder, NODE_OP_TYPE, as_constant ? "Constant" : "Identity");
    if (as_constant)
        write_attribute(writer, NODE_ATTRIBUTE, &(Attribute){"value", ATTRIBUTE_TENSOR, .tensor = value->initializer});
    encode_close(encoder, nest);
}

static void write_nodes(Writer *writer, uint32_t number, const Graph *graph)
{
    FOR_EACH_NODE (node, graph)
        write_node(writer, number, node);
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const char *name = names_of_output(&writer->names, graph, i);
        if (name != name_of(writer, graph_output(graph, i)))
            write_alias(writer, number, graph_output(graph, i), name, false);
    }
}

static void write_port(Writer *writer, uint32_t number, const char *name, const Port *port)
{
    arena_reset(writer->scratch);
    save_port(&writer->encoder, writer->scratch, number, name, port);
}

static bool is_declared_as_output(Writer *writer, const Value *value)
{
    for (const Use *use = value->uses; use; use = use->next)
        if (use->node == value->graph->sink &&
            names_of_output(&writer->names, value->graph, (size_t)use->index) == name_of(writer, value))
            return true;
    return false;
}

/* What we inferred replaces what the file recorded, except behind an operator that we do not know. */
static void write_value_info(Writer *writer, uint32_t number, const Value *value)
{
    Encoder *encoder = &writer->encoder;
    const Extras *record = value->extras;
    bool keep_record = record && !value->producer->op && value->producer->extras;
    if ((!keep_record && value->type.dtype == DTYPE_UNKNOWN) || is_declared_as_output(writer, value))
        return;
    if (keep_record) {
        Nest nest = encode_open(encoder, number);
        encode_text(encoder, VALUE_INFO_NAME, name_of(writer, value));
        encode_extras(encoder, record);
        encode_close(encoder, nest);
        return;
    }
    Port port = size_names_describe(&writer->sizes, value);
    arena_reset(writer->scratch);
    save_inferred(encoder, writer->scratch, number, name_of(writer, value), &port, record);
}

static void write_value_infos(Writer *writer, uint32_t number, const Graph *graph)
{
    FOR_EACH_NODE (node, graph)
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                write_value_info(writer, number, node->outputs[i]);
}

static void write_graph(Writer *writer, uint32_t number, const Graph *graph)
{
    Encoder *encoder = &writer->encoder;
    Nest nest = encode_open(encoder, number);
    write_nodes(writer, GRAPH_NODE, graph);
    encode_text(encoder, GRAPH_NAME, graph->name[0] ? graph->name : "graph");
    for (size_t i = 0; i < graph->initializers.count; i++) {
        const Value *value = graph->initializers.items[i];
        encode_tensor(encoder, GRAPH_INITIALIZER, name_of(writer, value), value->initializer);
    }
    for (size_t i = 0; i < graph->inputs.count; i++)
        write_port(writer, GRAPH_INPUT, name_of(writer, graph->inputs.items[i].value), &graph->inputs.items[i]);
    for (size_t i = 0; i < graph->outputs.count; i++)
        write_port(writer, GRAPH_OUTPUT, names_of_output(&writer->names, graph, i), &graph->outputs.items[i]);
    write_value_infos(writer, GRAPH_VALUE_INFO, graph);
    encode_extras(encoder, graph->extras);
    encode_close(encoder, nest);
}

static void write_opsets(Encoder *encoder, uint32_t number, const Opsets *opsets)
{
    for (size_t i = 0; i < opsets->count; i++) {
        Onnx__OperatorSetIdProto import = ONNX__OPERATOR_SET_ID_PROTO__INIT;
        import.domain = (char *)opsets->items[i].domain;
        import.has_version = true;
        import.version = opsets->items[i].version;
        encode_message(encoder, number, &import.base);
    }
}

static void write_function(Writer *writer, const Function *function)
{
    Encoder *encoder = &writer->encoder;
    const Graph *body = function->body;
    Nest nest = encode_open(encoder, MODEL_FUNCTION);
    encode_text(encoder, FUNCTION_NAME, function->name);
    for (size_t i = 0; i < body->inputs.count; i++)
        encode_text(encoder, FUNCTION_INPUT, name_of(writer, body->inputs.items[i].value));
    for (size_t i = 0; i < body->outputs.count; i++)
        encode_text(encoder, FUNCTION_OUTPUT, names_of_output(&writer->names, body, i));
    for (size_t i = 0; i < body->initializers.count; i++)
        write_alias(writer, FUNCTION_NODE, body->initializers.items[i], name_of(writer, body->initializers.items[i]),
                    true);
    write_nodes(writer, FUNCTION_NODE, body);
    write_opsets(encoder, FUNCTION_OPSET, &function->opsets);
    encode_text(encoder, FUNCTION_DOMAIN, function->domain);
    for (size_t i = 0; i < function->defaults.count; i++)
        write_attribute(writer, FUNCTION_DEFAULT, &function->defaults.items[i]);
    write_value_infos(writer, FUNCTION_VALUE_INFO, body);
    encode_text_unless_empty(encoder, FUNCTION_OVERLOAD, function->overload);
    encode_extras(encoder, function->extras);
    encode_close(encoder, nest);
}

Status write_model(Writer *writer)
{
    Encoder *encoder = &writer->encoder;
    const Model *model = writer->model;
    Onnx__ModelProto header = ONNX__MODEL_PROTO__INIT;
    header.has_ir_version = true;
    header.ir_version = writer->ir_version;
    encode_fields(encoder, &header.base);
    encode_extras_with_tensors(encoder, model->extras, &onnx__model_proto__descriptor);
    write_graph(writer, MODEL_GRAPH, model->graph);
    write_opsets(encoder, MODEL_OPSET, &model->opsets);
    save_metadata(encoder, MODEL_METADATA, &model->metadata, model->extras);
    for (size_t i = 0; i < model->functions.count; i++)
        write_function(writer, &model->functions.items[i]);
    return encoder->status;
}

void writer_start(Writer *writer, Arena *arena, const Model *model, Error *err)
{
    *writer = (Writer){{arena, .err = err}, model, arena_create_child(arena), .ir_version = ir_version_to_write(model)};
    names_assign(arena, model, &writer->names);
    size_names_start(arena, model->graph, &writer->sizes);
}
