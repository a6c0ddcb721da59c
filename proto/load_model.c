#include "proto/model_file.h"

#include "proto/limits.h"
#include "proto/loader.h"
#include "proto/metadata.h"
#include "proto/mistaken.h"
#include "proto/path.h"

#include <inttypes.h>

static const FieldSet model_fields =
    FIELD(MODEL_IR_VERSION) | FIELD(MODEL_GRAPH) | FIELD(MODEL_OPSET) | FIELD(MODEL_METADATA) | FIELD(MODEL_FUNCTION);
static const FieldSet function_header_fields =
    FIELD(FUNCTION_NAME) | FIELD(FUNCTION_DOMAIN) | FIELD(FUNCTION_OVERLOAD) | FIELD(FUNCTION_OPSET);
static const FieldSet function_fields = function_header_fields | FIELD(FUNCTION_INPUT) | FIELD(FUNCTION_OUTPUT) |
                                        FIELD(FUNCTION_NODE) | FIELD(FUNCTION_DEFAULT) | FIELD(FUNCTION_VALUE_INFO);

/* Of two imports of one domain the higher counts. */
static Status load_opsets(Loader *loader, size_t count, Onnx__OperatorSetIdProto **imports, Opsets *opsets, Error *err)
{
    if (count > MAX_OPSETS)
        return fail(err, BAD_MODEL, "has %zu opset imports, and the limit is %d", count, MAX_OPSETS);
    for (size_t i = 0; i < count; i++) {
        Opset opset = {load_domain(loader, imports[i]->domain), imports[i]->version};
        if (!opset.domain[0] && (opset.version < 1 || opset.version > INT32_MAX))
            return fail(err, BAD_MODEL, "imports opset %" PRId64 ", which is no valid version", opset.version);
        size_t at = 0;
        while (at < opsets->count && opsets->items[at].domain != opset.domain)
            at++;
        if (at == opsets->count)
            VECTOR_PUSH(loader->model->arena, *opsets, opset);
        else if (opsets->items[at].version < opset.version)
            opsets->items[at] = opset;
    }
    return OK;
}

static Status load_function(Loader *loader, Span message, Function *function, Error *err)
{
    Onnx__FunctionProto proto;
    TRY(wire_unpack(loader->scratch, loader->wire, message, &onnx__function_proto__descriptor, function_header_fields,
                    &proto, err));
    function->domain = load_domain(loader, proto.domain);
    function->name = load_spelling(loader, proto.name);
    function->overload = load_spelling(loader, proto.overload);
    function->body = graph_create(loader->model, function->name);
    function->extras = extras_create(loader->source, message, function_fields);
    TRY(load_opsets(loader, proto.n_opset_import, proto.opset_import, &function->opsets, err));
    TRY(load_attributes(loader, message, FUNCTION_DEFAULT, NULL, &function->defaults, err));
    TRY(load_function_body(loader, message, function->body, err));
    return graph_sort(function->body, err);
}

static Status load_functions(Loader *loader, Span message, Error *err)
{
    FOR_EACH_NUMBERED (field, loader->wire, message, MODEL_FUNCTION) {
        Function function = {.name = ""};
        if (load_function(loader, field.payload, &function, err) != OK)
            return add_context(err, "function \"%.200s\"", function.name);
        VECTOR_PUSH(loader->model->arena, loader->model->functions, function);
    }
    return OK;
}

static Status find_graph(Loader *loader, Span message, Field *graph, Error *err)
{
    size_t count = wire_count(loader->wire, message, MODEL_GRAPH, graph);
    if (count > 1)
        return fail(err, BAD_MODEL, "holds %zu main graphs, as if files had been joined; download it again", count);
    if (count)
        return OK;
    const char *mistake = mistaken_format(loader->wire->file);
    return fail(err, BAD_MODEL, "%s", mistake ? mistake : "holds no graph: it is not an ONNX model, or is cut short");
}

static Status load_model(Loader *loader, Error *err)
{
    Model *model = loader->model;
    Span message = wire_whole_file(loader->wire);
    Field graph;
    TRY(source_check(loader->source, &onnx__model_proto__descriptor, err));
    TRY(find_graph(loader, message, &graph, err));

    Onnx__ModelProto proto;
    TRY(wire_unpack(loader->scratch, loader->wire, message, &onnx__model_proto__descriptor,
                    FIELD(MODEL_IR_VERSION) | FIELD(MODEL_OPSET), &proto, err));
    if (proto.ir_version < 1)
        return fail(err, BAD_MODEL, "gives no valid IR version (ir_version); export it again");
    if (!proto.n_opset_import)
        return fail(err, BAD_MODEL, "imports no opset, so its operators have no meaning; it may be cut short");
    model->ir_version = proto.ir_version;
    model->extras = extras_create(loader->source, message, model_fields);
    TRY(load_opsets(loader, proto.n_opset_import, proto.opset_import, &model->opsets, err));
    loader->source->opset = model_opset(model, DOMAIN_ONNX);
    load_metadata(loader->source, message, MODEL_METADATA, &model->metadata);

    TRY(load_graph(loader, graph.payload, NULL, model->graph, err));
    if (loader->uses_default_domain && !loader->source->opset)
        return fail(err, BAD_MODEL, "uses standard operators, but imports no opset for them; it may be cut short");
    TRY(graph_sort(model->graph, err));
    TRY(load_functions(loader, message, err));
    model->had_external_data = loader->source->data_files.count > 0;
    return OK;
}

static Status refuse_folder(Arena *arena, const char *path, Error *err)
{
    const char *const folders[] = {path, path_join(arena, path, "onnx")};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        FileNames models;
        if (path_list(arena, folders[i], ".onnx", &models) && models.count)
            return fail(err, BAD_MODEL, "is a folder, not a model file; pass a file in it, such as %s",
                        path_join(arena, folders[i], models.items[0]));
    }
    return fail(err, BAD_MODEL,
                "is a folder, not a model file, and holds no .onnx file; export the model to ONNX first");
}

static Status load_file(Arena *arena, const char *path, Model **model, Error *err)
{
    if (path_is_folder(path))
        return refuse_folder(arena, path, err);
    Source *source;
    TRY(source_open(arena, path, &source, err));
    Table spellings = {.arena = arena_create_child(arena)};
    Loader loader = {source, &source->wire, model_create(arena), arena_create_child(spellings.arena), &spellings};
    Status status = load_model(&loader, err);
    arena_destroy(spellings.arena);
    window_close(&source->wire.window);
    *model = loader.model;
    return status;
}

Status model_load(Arena *arena, const char *path, Model **model, Error *err)
{
    return load_file(arena, path, model, err) == OK ? OK : add_context(err, "%s", path);
}

Status model_check_files(const Model *model, Error *err)
{
    const Extras *extras = model->extras;
    for (size_t i = 0; extras && i < extras->source->files.count; i++)
        TRY(mapping_check(extras->source->files.items[i], err));
    return OK;
}
