/* A TensorProto's elements may be raw bytes, lists of numbers, or a part of another file. */

#include "proto/load_tensor.h"

#include "graph/recipe.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const FieldSet header_fields = FIELD(TENSOR_DIMS) | FIELD(TENSOR_DATA_TYPE) | FIELD(TENSOR_NAME) |
                                      FIELD(TENSOR_EXTERNAL_DATA) | FIELD(TENSOR_DATA_LOCATION);
static const FieldSet list_fields = FIELD(TENSOR_FLOAT_DATA) | FIELD(TENSOR_INT32_DATA) | FIELD(TENSOR_INT64_DATA) |
                                    FIELD(TENSOR_DOUBLE_DATA) | FIELD(TENSOR_UINT64_DATA);

typedef struct {
    Source *source;
    Arena *scratch;
    Span message;
    Onnx__TensorProto header;
    Tensor shape; /* and type */
} TensorLoader;

typedef struct {
    const Mapping *file;
    uint64_t offset, size;
} Stored;

Status load_shape(Arena *scratch, size_t rank, const int64_t *dims, Tensor *tensor, Error *err)
{
    if (rank > MAX_RANK)
        return fail(err, BAD_MODEL, "has rank %zu, and the limit is %d", rank, MAX_RANK);
    tensor->rank = (int)rank;
    bool negative = false;
    for (size_t i = 0; i < rank; i++) {
        tensor->dims[i] = dims[i];
        negative |= dims[i] < 0;
    }
    if (!shape_is_sane(tensor->rank, dims))
        return fail(err, BAD_MODEL, "its shape %s %s", shape_format(scratch, tensor->rank, dims),
                    negative ? "has a negative size" : "is too large: the count of its bytes would overflow");
    return OK;
}

static Status refuse_size(const TensorLoader *loader, const char *what, uint64_t found, uint64_t needed, Error *err)
{
    const Tensor *shape = &loader->shape;
    return fail(err, BAD_MODEL, "%s is %" PRIu64 ", but %s %s needs %" PRIu64, what, found, dtype_name(shape->dtype),
                shape_format(loader->scratch, shape->rank, shape->dims), needed);
}

static Tensor *tensor_at(Source *source, const Tensor *shape, Stored stored)
{
    if (stored.size > SMALL_TENSOR_BYTES)
        return tensor_in_file(source->arena, shape->dtype, shape->rank, shape->dims, stored.file, stored.offset);
    window_move(&source->wire.window, stored.file, stored.offset, stored.size);
    return tensor_create(source->arena, shape->dtype, shape->rank, shape->dims, stored.file->bytes + stored.offset);
}

static const char *external_entry(const Onnx__TensorProto *header, const char *key)
{
    for (size_t i = header->n_external_data; i-- > 0;)
        if (strcmp(or_empty(header->external_data[i]->key), key) == 0)
            return or_empty(header->external_data[i]->value);
    return "";
}

/* 0 if it is absent. */
static Status external_number(const Onnx__TensorProto *header, const char *key, uint64_t *number, Error *err)
{
    const char *text = external_entry(header, key);
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    if (text[0] && (!isdigit((unsigned char)text[0]) || *end || errno))
        return fail(err, BAD_MODEL, "its external data has the %s \"%.40s\", which is no count of bytes", key, text);
    return OK;
}

static Status find_external(TensorLoader *loader, Stored *stored, Error *err)
{
    const char *location = external_entry(&loader->header, "location");
    if (!location[0])
        return fail(err, BAD_MODEL, "its data is external, but has no location");
    TRY(external_number(&loader->header, "offset", &stored->offset, err));
    TRY(external_number(&loader->header, "length", &stored->size, err));
    TRY(source_map_data(loader->source, location, &stored->file, err));

    size_t file_size = stored->file->size, left = stored->offset < file_size ? file_size - stored->offset : 0;
    if (!stored->size)
        stored->size = dtype_bits(loader->shape.dtype) ? tensor_bytes(&loader->shape) : left;
    if (stored->offset > file_size || stored->size > left)
        return fail(err, BAD_MODEL,
                    "needs %" PRIu64 " bytes at offset %" PRIu64 ", but the data file \"%.200s\" has only %zu; "
                    "it is cut short or belongs to another model, so download or copy it again",
                    stored->size, stored->offset, location, file_size);
    return OK;
}

static uint32_t list_field_of(DType dtype)
{
    switch (dtype) {
    case DTYPE_FLOAT32:
    case DTYPE_COMPLEX64:
        return TENSOR_FLOAT_DATA;
    case DTYPE_FLOAT64:
    case DTYPE_COMPLEX128:
        return TENSOR_DOUBLE_DATA;
    case DTYPE_INT64:
        return TENSOR_INT64_DATA;
    case DTYPE_UINT32:
    case DTYPE_UINT64:
        return TENSOR_UINT64_DATA;
    default:
        return TENSOR_INT32_DATA;
    }
}

/* Leaves `stored->file` NULL if the elements do not lie anywhere as they would in memory. */
static Status find_bytes(TensorLoader *loader, Stored *stored, Error *err)
{
    *stored = (Stored){0};
    if (loader->header.data_location == ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL)
        return find_external(loader, stored, err);

    Wire *wire = &loader->source->wire;
    uint32_t list = list_field_of(loader->shape.dtype);
    Field field;
    bool found = wire_count(wire, loader->message, TENSOR_RAW_DATA, &field) &&
                 (field.payload.size || !wire_count(wire, loader->message, list, NULL));
    /* A packed list of floats has the layout of raw data. */
    if (!found && (list == TENSOR_FLOAT_DATA || list == TENSOR_DOUBLE_DATA))
        found =
            wire_count(wire, loader->message, list, &field) == 1 && field.payload.size == tensor_bytes(&loader->shape);
    if (found)
        *stored = (Stored){wire->file, (uint64_t)(field.payload.bytes - wire->file->bytes), field.payload.size};
    return OK;
}

typedef struct {
    const char *what;
    const void *entries;
    size_t count, entry_size;
} List;

static List list_in(const Onnx__TensorProto *lists, uint32_t field)
{
    switch (field) {
    case TENSOR_FLOAT_DATA:
        return (List){"the length of its float_data", lists->float_data, lists->n_float_data, sizeof(float)};
    case TENSOR_DOUBLE_DATA:
        return (List){"the length of its double_data", lists->double_data, lists->n_double_data, sizeof(double)};
    case TENSOR_INT64_DATA:
        return (List){"the length of its int64_data", lists->int64_data, lists->n_int64_data, sizeof(int64_t)};
    case TENSOR_UINT64_DATA:
        return (List){"the length of its uint64_data", lists->uint64_data, lists->n_uint64_data, sizeof(uint64_t)};
    default:
        return (List){"the length of its int32_data", lists->int32_data, lists->n_int32_data, sizeof(int32_t)};
    }
}

/* An entry's low bytes hold one element, half a complex one, or a byte's worth of narrower ones. */
static Status load_list(TensorLoader *loader, Tensor **tensor, Error *err)
{
    uint32_t field = list_field_of(loader->shape.dtype);
    Onnx__TensorProto lists;
    TRY(wire_unpack(loader->scratch, &loader->source->wire, loader->message, &onnx__tensor_proto__descriptor,
                    FIELD(field), &lists, err));
    List list = list_in(&lists, field);
    size_t used = dtype_size(loader->shape.dtype) ? dtype_size(loader->shape.dtype) : 1;
    if (used > list.entry_size)
        used = list.entry_size;
    size_t needed = tensor_bytes(&loader->shape) / used;
    if (list.count != needed)
        return refuse_size(loader, list.count ? list.what : "the number of its stored values", list.count, needed, err);

    *tensor = arena_copy(loader->source->arena, &loader->shape, sizeof(Tensor));
    TRY(tensor_allocate(loader->source->arena, *tensor, err));
    for (size_t i = 0; i < list.count; i++)
        memcpy((char *)(*tensor)->data + i * used, (const char *)list.entries + i * list.entry_size, used);
    return OK;
}

static void keep_extras(const TensorLoader *loader, Tensor *tensor, FieldSet taken, const Tensor *bytes)
{
    TensorExtras kept = {{loader->source, loader->message, taken}, bytes};
    if (bytes || extras_needed(loader->source, loader->message, taken))
        tensor->extras = arena_copy(loader->source->arena, &kept, sizeof kept);
}

/* Strings, and element types newer than we are, only pass through. */
static Status load_opaque(TensorLoader *loader, Stored stored, Tensor **tensor, Error *err)
{
    const Tensor *shape = &loader->shape;
    size_t strings = wire_count(&loader->source->wire, loader->message, TENSOR_STRING_DATA, NULL);
    if (shape->dtype == DTYPE_STRING && strings != (size_t)tensor_count(shape))
        return refuse_size(loader, "the length of its string_data", strings, (uint64_t)tensor_count(shape), err);
    const Tensor bytes = {DTYPE_UINT8, 1, {(int64_t)stored.size}};
    *tensor = tensor_create(loader->source->arena, shape->dtype, shape->rank, shape->dims, NULL);
    keep_extras(loader, *tensor, header_fields | FIELD(TENSOR_RAW_DATA),
                stored.file ? tensor_at(loader->source, &bytes, stored) : NULL);
    return OK;
}

static Status load_elements(TensorLoader *loader, Tensor **tensor, Error *err)
{
    Source *source = loader->source;
    TRY(wire_unpack(loader->scratch, &source->wire, loader->message, &onnx__tensor_proto__descriptor, header_fields,
                    &loader->header, err));
    if (loader->header.data_type <= DTYPE_UNKNOWN)
        return fail(err, BAD_MODEL, "has no valid element type");
    if (wire_count(&source->wire, loader->message, TENSOR_SEGMENT, NULL))
        return fail(err, UNSUPPORTED, "is one segment of a larger tensor, which is not supported");
    loader->shape.dtype = (DType)loader->header.data_type;
    TRY(load_shape(loader->scratch, loader->header.n_dims, loader->header.dims, &loader->shape, err));

    Stored stored;
    TRY(find_bytes(loader, &stored, err));
    if (!dtype_bits(loader->shape.dtype))
        return load_opaque(loader, stored, tensor, err);
    if (!stored.file)
        TRY(load_list(loader, tensor, err));
    else if (stored.size == tensor_bytes(&loader->shape))
        *tensor = tensor_at(source, &loader->shape, stored);
    else
        return refuse_size(loader,
                           stored.file == source->wire.file ? "the count of bytes in its raw_data"
                                                            : "the length of its external data",
                           stored.size, tensor_bytes(&loader->shape), err);
    keep_extras(loader, *tensor, header_fields | list_fields | FIELD(TENSOR_RAW_DATA), NULL);
    return OK;
}

Status load_tensor(Source *source, Span message, const char **name, const Tensor **tensor, Error *err)
{
    *name = wire_text(source->arena, &source->wire, message, TENSOR_NAME);
    TensorLoader loader = {source, arena_create_child(source->arena), message};
    Tensor *loaded = NULL;
    Status status = load_elements(&loader, &loaded, err);
    arena_destroy(loader.scratch);
    *tensor = loaded;
    return status == OK || !**name ? status : add_context(err, "tensor \"%.200s\"", *name);
}
