#include "plugin/import.h"

#include "graph/recipe.h"
#include "proto/path.h"
#include "runtime/load.h"

#include <string.h>

typedef struct {
    Arena *arena;
    Imported *result;
    const char *folder; /* of the model's file; NULL if it came as bytes */
    bool borrows;
    Table files;   /* path -> Mapping */
    Table strange; /* the values that are no tensors of numbers */
} Importer;

typedef struct Scope {
    const struct Scope *outer;
    Graph *graph;
    Table values;
} Scope;

static Status read_shape(Arena *arena, const OrtTensorTypeAndShapeInfo *shape, Port *port, Error *err)
{
    ONNXTensorElementDataType type;
    size_t rank;
    TRY_HOST(GetTensorElementType(shape, &type));
    TRY_HOST(GetDimensionsCount(shape, &rank));
    port->dtype = rank <= MAX_RANK && dtype_bits((DType)type) ? (DType)type : DTYPE_UNKNOWN;
    if (!port->dtype || !ort->TensorTypeAndShape_HasShape(shape))
        return OK;
    port->rank = (int)rank;
    TRY_HOST(GetDimensions(shape, port->sizes, rank));
    TRY_HOST(GetSymbolicDimensions(shape, port->size_names, rank));
    for (size_t axis = 0; axis < rank; axis++) {
        const char *name = port->size_names[axis];
        port->size_names[axis] = name && *name ? arena_strdup(arena, name) : NULL;
    }
    return OK;
}

/* Its type is unknown if it is no tensor of numbers. */
static Status read_port(Arena *arena, const OrtValueInfo *info, Port *port, Error *err)
{
    const char *name;
    const OrtTypeInfo *type = NULL;
    const OrtTensorTypeAndShapeInfo *shape = NULL;
    TRY_HOST(GetValueInfoName(info, &name));
    *port = (Port){arena_strdup(arena, name), .rank = RANK_UNKNOWN};
    ort->ReleaseStatus(ort->GetValueInfoTypeInfo(info, &type));
    if (type)
        TRY_HOST(CastTypeInfoToTensorInfo(type, &shape));
    return shape ? read_shape(arena, shape, port, err) : OK;
}

static Value *define(Importer *importer, Scope *scope, Value *value, const Port *port)
{
    *table_slot_text(&scope->values, port->name) = value;
    if (!port->dtype)
        *table_slot_pointer(&importer->strange, value) = value;
    return value;
}

static void release_place(void *place)
{
    ort->ReleaseExternalInitializerInfo(place);
}

/* Leaves `tensor` NULL unless the weight lies in a data file that can be mapped. */
static Status map_weight(Importer *importer, const OrtValueInfo *info, const Port *port, Tensor **tensor, Error *err)
{
    OrtExternalInitializerInfo *place = NULL;
    TRY_HOST(ValueInfo_GetExternalInitializerInfo(info, &place));
    if (!place)
        return OK;
    arena_defer(importer->arena, release_place, place);
    if (!importer->folder || port->rank == RANK_UNKNOWN || !shape_is_sane(port->rank, port->sizes))
        return OK;
    const char *path = path_join(importer->arena, importer->folder, ort->ExternalInitializerInfo_GetFilePath(place));
    const Mapping **file = (const Mapping **)table_slot_text(&importer->files, path);
    if (!*file && mapping_open(importer->arena, path, file, err) == OK)
        VECTOR_PUSH(importer->arena, importer->result->files, *file);
    size_t offset = (size_t)ort->ExternalInitializerInfo_GetFileOffset(place);
    Tensor shape = {port->dtype, port->rank};
    memcpy(shape.dims, port->sizes, sizeof shape.dims);
    if (*file && offset <= (*file)->size && tensor_bytes(&shape) <= (*file)->size - offset)
        *tensor = tensor_in_file(importer->arena, port->dtype, port->rank, port->sizes, *file, offset);
    return OK;
}

/* As in a file, so that the optimizer joins and converts it by a recipe. */
static Status read_weight(Importer *importer, const OrtValueInfo *info, const Port *port, Tensor **tensor, Error *err)
{
    TRY(map_weight(importer, info, port, tensor, err));
    if (*tensor)
        return OK;
    const OrtValue *value;
    Tensor borrowed;
    TRY_HOST(ValueInfo_GetInitializerValue(info, &value));
    TRY(describe_host_tensor(value, &borrowed, err));
    Tensor elements = borrowed;
    if (!importer->borrows)
        TRY(tensor_copy(importer->arena, &borrowed, &elements, err));
    *tensor = tensor_mapped(importer->arena, borrowed.dtype, borrowed.rank, borrowed.dims, elements.data);
    return OK;
}

static Status resolve(Importer *importer, Scope *scope, const OrtValueInfo *info, Value **value, Error *err)
{
    const char *name;
    TRY_HOST(GetValueInfoName(info, &name));
    for (const Scope *searched = scope; searched; searched = searched->outer)
        if ((*value = table_get_text(&searched->values, name)))
            return OK;
    Port port;
    bool is_constant;
    TRY(read_port(importer->arena, info, &port, err));
    TRY_HOST(ValueInfo_IsConstantInitializer(info, &is_constant));
    if (!is_constant)
        return fail(err, BAD_MODEL, "'%s' is read before anything defines it", name);
    Tensor *tensor = port.dtype ? NULL : tensor_create(importer->arena, DTYPE_UINT8, 0, NULL, NULL);
    if (!tensor)
        TRY(read_weight(importer, info, &port, &tensor, err));
    *value = define(importer, scope, graph_add_constant(scope->graph, port.name, tensor), &port);
    return OK;
}

static Status import_body(Importer *importer, const OrtGraph *source, const OrtNode *fused, Scope *scope, Error *err);

static Status import_subgraphs(Importer *importer, Scope *scope, const OrtNode *source, Node *node, Error *err)
{
    Arena *arena = importer->arena;
    size_t count;
    TRY_HOST(Node_GetNumSubgraphs(source, &count));
    if (count == 0)
        return OK;
    LIST_FROM_HOST(arena, OrtValueInfo, outer, Node_GetNumImplicitInputs, Node_GetImplicitInputs, source);
    for (size_t i = 0; i < outer_count; i++)
        TRY(resolve(importer, scope, outer[i], &(Value *){NULL}, err));
    const OrtGraph **bodies = NEW_ARRAY(arena, const OrtGraph *, count);
    const char **names = NEW_ARRAY(arena, const char *, count);
    TRY_HOST(Node_GetSubgraphs(source, bodies, count, names));
    for (size_t i = 0; i < count; i++) {
        Scope inner = {scope, graph_create(importer->result->model, "body"), {arena}};
        Graph **graphs = arena_copy(arena, &inner.graph, sizeof(Graph *));
        node_set_attribute(node,
                           (Attribute){arena_strdup(arena, names[i]), ATTRIBUTE_GRAPH, .count = 1, .graphs = graphs});
        TRY(import_body(importer, bodies[i], NULL, &inner, err));
    }
    return OK;
}

static Status import_edges(Importer *importer, Scope *scope, const OrtNode *source, Node *node, Error *err)
{
    LIST_FROM_HOST(importer->arena, OrtValueInfo, inputs, Node_GetNumInputs, Node_GetInputs, source);
    LIST_FROM_HOST(importer->arena, OrtValueInfo, outputs, Node_GetNumOutputs, Node_GetOutputs, source);
    bool is_foreign = false;
    for (size_t i = 0; i < inputs_count; i++) {
        Value *value = NULL;
        if (inputs[i])
            TRY(resolve(importer, scope, inputs[i], &value, err));
        node_set_input(node, (int)i, value);
        is_foreign |= table_get_pointer(&importer->strange, value) != NULL;
    }
    for (size_t i = 0; i < outputs_count; i++) {
        Port port;
        if (!outputs[i]) {
            node_adopt_output(node, (int)i, NULL);
            continue;
        }
        TRY(read_port(importer->arena, outputs[i], &port, err));
        define(importer, scope, node_add_output(node, (int)i, port.name), &port)->type = (Type){port.dtype, port.rank};
        is_foreign |= !port.dtype;
    }
    if (is_foreign)
        *table_slot_pointer(&importer->result->foreign, node) = node;
    return OK;
}

static const char *own_domain(Arena *arena, const char *domain)
{
    return strcmp(domain, "ai.onnx") == 0 ? DOMAIN_ONNX : arena_strdup(arena, domain);
}

static Status import_node(Importer *importer, Scope *scope, const OrtNode *source, Error *err)
{
    Arena *arena = importer->arena;
    const char *name, *domain, *op_type;
    TRY_HOST(Node_GetName(source, &name));
    TRY_HOST(Node_GetDomain(source, &domain));
    TRY_HOST(Node_GetOperatorType(source, &op_type));
    Node *node = node_create(scope->graph, NULL, own_domain(arena, domain), arena_strdup(arena, op_type),
                             arena_strdup(arena, name));
    *table_slot_pointer(&importer->result->host_nodes, node) = (void *)source;
    TRY(import_attributes(source, node, err));
    TRY(import_subgraphs(importer, scope, source, node, err));
    TRY(import_edges(importer, scope, source, node, err));
    restore_guard_metadata(node);
    return OK;
}

static Status add_inputs(Importer *importer, Scope *scope, const OrtValueInfo **inputs, size_t count, Error *err)
{
    for (size_t i = 0; i < count; i++) {
        Port port;
        bool is_constant = false;
        TRY(read_port(importer->arena, inputs[i], &port, err));
        if (importer->borrows || scope->outer)
            TRY_HOST(ValueInfo_IsConstantInitializer(inputs[i], &is_constant));
        if (!is_constant)
            define(importer, scope, graph_add_input(scope->graph, port), &port);
    }
    return OK;
}

static Status add_outputs(Importer *importer, Scope *scope, const OrtValueInfo **outputs, size_t count, Error *err)
{
    for (size_t i = 0; i < count; i++) {
        Port port;
        Value *value;
        TRY(read_port(importer->arena, outputs[i], &port, err));
        TRY(resolve(importer, scope, outputs[i], &value, err));
        graph_add_output(scope->graph, port, value);
    }
    return OK;
}

static Status import_nodes(Importer *importer, Scope *scope, const OrtGraph *source, Error *err)
{
    LIST_FROM_HOST(importer->arena, OrtNode, nodes, Graph_GetNumNodes, Graph_GetNodes, source);
    for (size_t i = 0; i < nodes_count; i++)
        TRY(import_node(importer, scope, nodes[i], err));
    return OK;
}

static Status import_body(Importer *importer, const OrtGraph *source, const OrtNode *fused, Scope *scope, Error *err)
{
    Arena *arena = importer->arena;
    if (fused) {
        LIST_FROM_HOST(arena, OrtValueInfo, inputs, Node_GetNumInputs, Node_GetInputs, fused);
        LIST_FROM_HOST(arena, OrtValueInfo, outputs, Node_GetNumOutputs, Node_GetOutputs, fused);
        TRY(add_inputs(importer, scope, inputs, inputs_count, err));
        TRY(import_nodes(importer, scope, source, err));
        return add_outputs(importer, scope, outputs, outputs_count, err);
    }
    LIST_FROM_HOST(arena, OrtValueInfo, inputs, Graph_GetNumInputs, Graph_GetInputs, source);
    LIST_FROM_HOST(arena, OrtValueInfo, outputs, Graph_GetNumOutputs, Graph_GetOutputs, source);
    TRY(add_inputs(importer, scope, inputs, inputs_count, err));
    TRY(import_nodes(importer, scope, source, err));
    return add_outputs(importer, scope, outputs, outputs_count, err);
}

static Status import_opsets(const OrtGraph *graph, Model *model, Error *err)
{
    size_t count;
    TRY_HOST(Graph_GetOnnxIRVersion(graph, &model->ir_version));
    TRY_HOST(Graph_GetNumOperatorSets(graph, &count));
    const char **domains = NEW_ARRAY(model->arena, const char *, count);
    int64_t *versions = NEW_ARRAY(model->arena, int64_t, count);
    TRY_HOST(Graph_GetOperatorSets(graph, domains, versions, count));
    for (size_t i = 0; i < count; i++)
        model_set_opset(model, own_domain(model->arena, domains[i]), versions[i]);
    return OK;
}

Status import_graph(Arena *arena, const OrtGraph *graph, const OrtNode *fused, Imported *imported, Error *err)
{
    const char *path;
    TRY_HOST(Graph_GetModelPath(graph, &path));
    *imported = (Imported){model_create(arena), {arena}, {arena}};
    Model *model = imported->model;
    model->graph = graph_create(model, "main");
    Importer importer = {arena, imported, path && *path ? path_folder(arena, path) : NULL, !fused, {arena}, {arena}};
    TRY(import_opsets(graph, model, err));
    return import_body(&importer, graph, fused, &(Scope){NULL, model->graph, {arena}}, err);
}
