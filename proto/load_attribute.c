#include "proto/loader.h"

#include "proto/limits.h"

#include <string.h>

/* Longer lists of strings are vocabularies, which no operator of ours reads. */
enum { MAX_WORDS = 16, LONGEST_WORD = 64 };

static const FieldSet naming_fields = FIELD(ATTR_NAME) | FIELD(ATTR_REFERENCE);
static const FieldSet plain_fields =
    FIELD(ATTR_TYPE) | FIELD(ATTR_FLOAT) | FIELD(ATTR_INT) | FIELD(ATTR_STRING) | FIELD(ATTR_FLOATS) | FIELD(ATTR_INTS);
static const FieldSet nested_fields = FIELD(ATTR_TENSOR) | FIELD(ATTR_GRAPH) | FIELD(ATTR_GRAPHS);

static const struct {
    AttributeKind kind;
    uint32_t field;
} known_kinds[] = {
    {ATTRIBUTE_FLOAT, ATTR_FLOAT},   {ATTRIBUTE_INT, ATTR_INT},       {ATTRIBUTE_STRING, ATTR_STRING},
    {ATTRIBUTE_TENSOR, ATTR_TENSOR}, {ATTRIBUTE_GRAPH, ATTR_GRAPH},   {ATTRIBUTE_FLOATS, ATTR_FLOATS},
    {ATTRIBUTE_INTS, ATTR_INTS},     {ATTRIBUTE_GRAPHS, ATTR_GRAPHS},
};

/* The oldest files give no type, and the field that is there tells it. */
static AttributeKind kind_of(Wire *wire, Span message, int type)
{
    for (size_t i = 0; i < COUNT_OF(known_kinds); i++)
        if (type ? type == (int)known_kinds[i].kind : wire_count(wire, message, known_kinds[i].field, NULL) > 0)
            return known_kinds[i].kind;
    return ATTRIBUTE_OTHER;
}

static Status load_graphs(Loader *loader, Span message, const Scope *scope, Attribute *attribute, Error *err)
{
    uint32_t number = attribute->kind == ATTRIBUTE_GRAPH ? ATTR_GRAPH : ATTR_GRAPHS;
    attribute->count = wire_count(loader->wire, message, number, NULL);
    if (attribute->kind == ATTRIBUTE_GRAPH && attribute->count != 1)
        return fail(err, BAD_MODEL, "should hold one graph, but holds %zu", attribute->count);
    Graph **graph = attribute->graphs = NEW_ARRAY(loader->model->arena, Graph *, attribute->count);
    FOR_EACH_NUMBERED (field, loader->wire, message, number) {
        *graph = graph_create(loader->model, "");
        TRY(load_graph(loader, field.payload, scope, *graph++, err));
    }
    return OK;
}

static Status load_one_tensor(Loader *loader, Span message, uint32_t number, const Tensor **tensor, Error *err)
{
    Field field;
    size_t count = wire_count(loader->wire, message, number, &field);
    if (count != 1)
        return fail(err, BAD_MODEL, "should hold one tensor, but holds %zu", count);
    const char *ignored;
    return (number == ATTR_TENSOR ? load_tensor : load_sparse_tensor)(loader->source, field.payload, &ignored, tensor,
                                                                      err);
}

static void keep_plain_value(Arena *arena, const Onnx__AttributeProto *proto, Attribute *attribute)
{
    bool single = attribute->kind == ATTRIBUTE_FLOAT || attribute->kind == ATTRIBUTE_INT;
    if (attribute->kind == ATTRIBUTE_FLOAT || attribute->kind == ATTRIBUTE_FLOATS) {
        attribute->count = single ? 1 : proto->n_floats;
        attribute->floats = arena_copy(arena, single ? &proto->f : proto->floats, attribute->count * sizeof(float));
    } else if (attribute->kind == ATTRIBUTE_INT || attribute->kind == ATTRIBUTE_INTS) {
        attribute->count = single ? 1 : proto->n_ints;
        attribute->ints = arena_copy(arena, single ? &proto->i : proto->ints, attribute->count * sizeof(int64_t));
    } else if (attribute->kind == ATTRIBUTE_STRING) {
        char *text = arena_alloc(arena, 1, proto->s.len + 1);
        attribute->count = proto->s.len;
        attribute->text = proto->s.len ? memcpy(text, proto->s.data, proto->s.len) : text;
    }
}

static const char *const *load_words(Loader *loader, Span message)
{
    Arena *arena = loader->model->arena;
    const size_t count = wire_count(loader->wire, message, ATTR_STRINGS, NULL);
    if (count == 0 || count > MAX_WORDS)
        return NULL;
    const char **words = NEW_ARRAY(arena, const char *, count + 1), **next = words;
    FOR_EACH_NUMBERED (field, loader->wire, message, ATTR_STRINGS) {
        const size_t length = field.payload.size < LONGEST_WORD ? field.payload.size : LONGEST_WORD;
        *next++ = memcpy(arena_alloc(arena, 1, length + 1), field.payload.bytes, length);
    }
    return words;
}

/* Loads all but a tensor or graphs. */
static Status load_header(Loader *loader, Span message, Attribute *attribute, Error *err)
{
    arena_reset(loader->scratch);
    Onnx__AttributeProto proto;
    TRY(wire_unpack(loader->scratch, loader->wire, message, &onnx__attribute_proto__descriptor,
                    naming_fields | plain_fields, &proto, err));
    *attribute = (Attribute){load_spelling(loader, proto.name), kind_of(loader->wire, message, (int)proto.type)};
    if (or_empty(proto.ref_attr_name)[0])
        attribute->reference = load_spelling(loader, proto.ref_attr_name);
    else
        keep_plain_value(loader->model->arena, &proto, attribute);
    if (attribute->kind == ATTRIBUTE_OTHER)
        attribute->words = load_words(loader, message);
    FieldSet taken = naming_fields | (attribute->kind == ATTRIBUTE_OTHER ? 0 : plain_fields | nested_fields);
    if (extras_needed(loader->source, message, taken))
        attribute->extras = extras_create(loader->source, message, taken);
    return OK;
}

static Status load_nested(Loader *loader, Span message, const Scope *scope, Attribute *attribute, Error *err)
{
    if (attribute->reference)
        return OK;
    if (attribute->kind == ATTRIBUTE_GRAPH || attribute->kind == ATTRIBUTE_GRAPHS)
        return load_graphs(loader, message, scope, attribute, err);
    if (attribute->kind != ATTRIBUTE_TENSOR)
        return OK;
    attribute->count = 1;
    return load_one_tensor(loader, message, ATTR_TENSOR, &attribute->tensor, err);
}

Status load_attributes(Loader *loader, Span message, uint32_t number, const Scope *scope, Attributes *attributes,
                       Error *err)
{
    size_t count = wire_count(loader->wire, message, number, NULL);
    if (count > MAX_ATTRIBUTES)
        return fail(err, BAD_MODEL, "has %zu attributes, and the limit is %d", count, MAX_ATTRIBUTES);
    if (count)
        *attributes = (Attributes){NEW_ARRAY(loader->model->arena, Attribute, count), .capacity = count};
    FOR_EACH_NUMBERED (field, loader->wire, message, number) {
        Attribute *attribute = &attributes->items[attributes->count++];
        TRY(load_header(loader, field.payload, attribute, err));
        for (const Attribute *earlier = attributes->items; earlier < attribute; earlier++)
            if (earlier->name == attribute->name)
                return fail(err, BAD_MODEL, "has two attributes named \"%.200s\"", attribute->name);
        /* An error inside a subgraph names its own node, and a long chain of places would push the cause out. */
        Status status = load_nested(loader, field.payload, scope, attribute, err);
        if (status != OK)
            return scope && scope->outer ? status : add_context(err, "attribute \"%.60s\"", attribute->name);
    }
    return OK;
}

static const Tensor *string_constant(Loader *loader, Span message, uint32_t number)
{
    Arena *arena = loader->model->arena;
    int64_t count = (int64_t)wire_count(loader->wire, message, number, NULL);
    Tensor *tensor = tensor_create(arena, DTYPE_STRING, number == ATTR_STRINGS, &count, NULL);
    TensorExtras kept = {{loader->source, message}, .strings_field = number};
    tensor->extras = arena_copy(arena, &kept, sizeof kept);
    return tensor;
}

Status load_constant(Loader *loader, Span node, const Tensor **tensor, Error *err)
{
    Field field;
    size_t attribute_count = wire_count(loader->wire, node, NODE_ATTRIBUTE, &field);
    if (attribute_count != 1)
        return fail(err, BAD_MODEL, "needs one attribute, but has %zu", attribute_count);
    Attribute value;
    TRY(load_header(loader, field.payload, &value, err));
    Arena *arena = loader->model->arena;
    const int64_t count = (int64_t)value.count;
    *tensor = NULL;
    if (value.reference)
        return OK;
    if (value.kind == ATTRIBUTE_TENSOR)
        return load_one_tensor(loader, field.payload, ATTR_TENSOR, tensor, err);
    if (strcmp(value.name, "sparse_value") == 0)
        return load_one_tensor(loader, field.payload, ATTR_SPARSE_TENSOR, tensor, err);
    if (value.floats)
        *tensor = tensor_create(arena, DTYPE_FLOAT32, value.kind == ATTRIBUTE_FLOATS, &count, value.floats);
    else if (value.ints)
        *tensor = tensor_create(arena, DTYPE_INT64, value.kind == ATTRIBUTE_INTS, &count, value.ints);
    else if (value.text || strcmp(value.name, "value_strings") == 0)
        *tensor = string_constant(loader, field.payload, value.text ? ATTR_STRING : ATTR_STRINGS);
    else
        return fail(err, BAD_MODEL, "its attribute \"%.200s\" holds no constant", value.name);
    return OK;
}
