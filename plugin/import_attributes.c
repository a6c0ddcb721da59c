#include "plugin/import.h"

#include <string.h>

Status describe_host_tensor(const OrtValue *value, Tensor *tensor, Error *err)
{
    ONNXTensorElementDataType type;
    const int64_t *shape;
    size_t rank;
    TRY_HOST(GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    if (rank > MAX_RANK || !dtype_bits((DType)type))
        return fail(err, UNSUPPORTED, "the executor takes no %s tensor of %zu axes", dtype_name((DType)type), rank);
    *tensor = (Tensor){(DType)type, (int)rank};
    for (size_t axis = 0; axis < rank; axis++)
        tensor->dims[axis] = shape[axis];
    static const int64_t no_elements;
    const void *data = NULL;
    TRY_HOST(GetTensorData(value, &data));
    tensor->data = (void *)(data ? data : &no_elements);
    return OK;
}

static void release_value(void *value)
{
    ort->ReleaseValue(value);
}

/* The executor has no use for one of strings, and its node then stays with the host. */
static Status read_tensor(Arena *arena, const OrtOpAttr *source, Attribute *attribute, Error *err)
{
    OrtValue *value;
    TRY_HOST(OpAttr_GetTensorAttributeAsOrtValue(source, &value));
    Arena *scratch = arena_create_child(arena);
    arena_defer(scratch, release_value, value);
    Tensor borrowed, *copy = NULL;
    if (describe_host_tensor(value, &borrowed, err) == OK) {
        copy = NEW(arena, Tensor);
        TRY(tensor_copy(arena, &borrowed, copy, err));
    }
    *attribute = (Attribute){attribute->name, copy ? ATTRIBUTE_TENSOR : ATTRIBUTE_OTHER, .count = 1, .tensor = copy};
    arena_destroy(scratch);
    return OK;
}

/* Each ends with NUL. */
static const char *const *split_words(Arena *arena, const char *bytes, size_t size)
{
    VECTOR(const char *) words = {0};
    for (const char *word = bytes; word < bytes + size; word += strlen(word) + 1)
        VECTOR_PUSH(arena, words, word);
    VECTOR_PUSH(arena, words, NULL);
    return words.items;
}

static Status read_plain(Arena *arena, const OrtOpAttr *source, OrtOpAttrType type, Attribute *attribute, Error *err)
{
    size_t size = 0;
    /* The host tells the size by refusing a buffer that is too small. */
    ort->ReleaseStatus(ort->ReadOpAttr(source, type, &(char){0}, 0, &size));
    void *bytes = arena_alloc(arena, size + 1, 1);
    TRY_HOST(ReadOpAttr(source, type, bytes, size, &size));
    const char *name = attribute->name;
    if (type == ORT_OP_ATTR_INT || type == ORT_OP_ATTR_INTS)
        *attribute = (Attribute){name, type == ORT_OP_ATTR_INT ? ATTRIBUTE_INT : ATTRIBUTE_INTS,
                                 .count = size / sizeof(int64_t), .ints = bytes};
    else if (type == ORT_OP_ATTR_FLOAT || type == ORT_OP_ATTR_FLOATS)
        *attribute = (Attribute){name, type == ORT_OP_ATTR_FLOAT ? ATTRIBUTE_FLOAT : ATTRIBUTE_FLOATS,
                                 .count = size / sizeof(float), .floats = bytes};
    else if (type == ORT_OP_ATTR_STRING)
        *attribute = (Attribute){name, ATTRIBUTE_STRING, .count = size, .text = bytes};
    else
        attribute->words = split_words(arena, bytes, size);
    return OK;
}

Status import_attributes(const OrtNode *source, Node *node, Error *err)
{
    Arena *arena = node->graph->model->arena;
    LIST_FROM_HOST(arena, OrtOpAttr, attributes, Node_GetNumAttributes, Node_GetAttributes, source);
    for (size_t i = 0; i < attributes_count; i++) {
        const char *name;
        OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
        TRY_HOST(OpAttr_GetName(attributes[i], &name));
        ort->ReleaseStatus(ort->OpAttr_GetType(attributes[i], &type));
        Attribute attribute = {arena_strdup(arena, name)};
        if (type == ORT_OP_ATTR_TENSOR)
            TRY(read_tensor(arena, attributes[i], &attribute, err));
        else if (type != ORT_OP_ATTR_UNDEFINED && type != ORT_OP_ATTR_GRAPH)
            TRY(read_plain(arena, attributes[i], type, &attribute, err));
        node_set_attribute(node, attribute);
    }
    return OK;
}
