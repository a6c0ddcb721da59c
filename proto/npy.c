#include "proto/npy.h"

#include "proto/load_tensor.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";

enum {
    MAGIC_BYTES = sizeof magic - 1,
    VERSION_BYTES = 2,
    NEWEST_VERSION = 3,
    HEADER_ALIGNMENT = 64,
    MAX_NUMPY_RANK = 64,
};

static const char *const codes[DTYPE_COUNT] = {
    [DTYPE_BOOL] = "b1",      [DTYPE_INT8] = "i1",        [DTYPE_INT16] = "i2",   [DTYPE_INT32] = "i4",
    [DTYPE_INT64] = "i8",     [DTYPE_UINT8] = "u1",       [DTYPE_UINT16] = "u2",  [DTYPE_UINT32] = "u4",
    [DTYPE_UINT64] = "u8",    [DTYPE_FLOAT16] = "f2",     [DTYPE_FLOAT32] = "f4", [DTYPE_FLOAT64] = "f8",
    [DTYPE_COMPLEX64] = "c8", [DTYPE_COMPLEX128] = "c16",
};

typedef struct {
    Tensor shape; /* and type */
    bool big_endian, fortran_order;
    size_t size;
} Header;

bool npy_recognise(const Mapping *file)
{
    return file->size >= MAGIC_BYTES && memcmp(file->bytes, magic, MAGIC_BYTES) == 0;
}

static const char *skip_space(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static bool is_quote(char character)
{
    return character == '\'' || character == '"';
}

/* The text after a key of the header's Python dictionary. Empty if the key is absent. */
static const char *value_of(const char *text, const char *key)
{
    const char *found = strstr(text, key);
    if (!found || !is_quote(found[strlen(key)]))
        return "";
    const char *colon = skip_space(found + strlen(key) + 1);
    return *colon == ':' ? skip_space(colon + 1) : "";
}

static Status parse_type(const char *text, Header *header, Error *err)
{
    if (*text == '[')
        return fail(err, BAD_INPUT, "holds records with named fields; save a plain array of numbers");
    if (!is_quote(*text))
        return fail(err, BAD_INPUT, "its header gives no element type");
    const char *code = text + 1;
    header->big_endian = *code == '>';
    code += *code && strchr("<>|=", *code);
    size_t size = strcspn(code, "'\"");
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        header->shape.dtype = (DType)dtype;
        if (codes[dtype] && strlen(codes[dtype]) == size && strncmp(codes[dtype], code, size) == 0)
            return OK;
    }
    if (*code == 'O')
        return fail(err, BAD_INPUT,
                    "holds Python objects, as rows of unequal length become; pad them and save numbers");
    return fail(err, BAD_INPUT, "has the NumPy type \"%.*s\", which is no number that ONNX has",
                size < HEADER_ALIGNMENT ? (int)size : HEADER_ALIGNMENT, code);
}

static Status parse_shape(Arena *arena, const char *text, Tensor *shape, Error *err)
{
    if (*text != '(')
        return fail(err, BAD_INPUT, "its header gives no shape");
    int64_t dims[MAX_NUMPY_RANK];
    size_t rank = 0;
    for (text = skip_space(text + 1); *text != ')'; text = skip_space(text + (*text == ','))) {
        char *end;
        errno = 0;
        long long size = strtoll(text, &end, 10);
        if (end == text || errno || rank == MAX_NUMPY_RANK)
            return fail(err, BAD_INPUT, "its header gives no valid shape");
        dims[rank++] = size;
        text = skip_space(end + (*end == 'L')); /* as Python 2 wrote them */
    }
    return load_shape(arena, rank, dims, shape, err);
}

static Status parse_header(Arena *arena, const Mapping *file, Header *header, Error *err)
{
    uint8_t version = file->size > MAGIC_BYTES ? file->bytes[MAGIC_BYTES] : 1;
    if (version < 1 || version > NEWEST_VERSION)
        return fail(err, BAD_INPUT, "has version %d of the .npy format, and we know 1 to %d", version, NEWEST_VERSION);
    size_t length_bytes = version == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    size_t start = MAGIC_BYTES + VERSION_BYTES + length_bytes;
    uint32_t length = 0;
    if (file->size >= start)
        memcpy(&length, file->bytes + start - length_bytes, length_bytes);
    header->size = start + length;
    if (header->size > file->size)
        return fail(err, BAD_INPUT, "is cut short inside its header; save or copy it again");

    const char *text = memcpy(arena_alloc(arena, 1, (size_t)length + 1), file->bytes + start, length);
    const char *order = value_of(text, "fortran_order");
    header->fortran_order = strncmp(order, "True", strlen("True")) == 0;
    TRY(parse_type(value_of(text, "descr"), header, err));
    if (!header->fortran_order && strncmp(order, "False", strlen("False")) != 0)
        return fail(err, BAD_INPUT, "its header gives no fortran_order");
    return parse_shape(arena, value_of(text, "shape"), &header->shape, err);
}

/* In the file the first axis runs fastest. */
static void copy_from_fortran_order(const uint8_t *bytes, Tensor *tensor)
{
    size_t size = dtype_size(tensor->dtype);
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++) {
        int64_t rest = i, place = 0;
        for (int axis = 0; axis < tensor->rank; axis++) {
            place = place * tensor->dims[axis] + rest % tensor->dims[axis];
            rest /= tensor->dims[axis];
        }
        memcpy((char *)tensor->data + (size_t)place * size, bytes + (size_t)i * size, size);
    }
}

static void swap_bytes(Tensor *tensor)
{
    size_t size = dtype_size(tensor->dtype) / (codes[tensor->dtype][0] == 'c' ? 2 : 1);
    uint8_t *end = (uint8_t *)tensor->data + tensor_bytes(tensor);
    for (uint8_t *number = tensor->data; number < end; number += size) {
        for (size_t low = 0, high = size - 1; low < high; low++, high--) {
            uint8_t byte = number[low];
            number[low] = number[high];
            number[high] = byte;
        }
    }
}

Status npy_read(Arena *arena, const Mapping *file, const Tensor **tensor, Error *err)
{
    Header header = {0};
    TRY(parse_header(arena, file, &header, err));
    Tensor *result = arena_copy(arena, &header.shape, sizeof header.shape);
    size_t needed = tensor_bytes(result), found = file->size - header.size;
    if (found != needed)
        return fail(err, BAD_INPUT, "%s: %s %s needs %zu bytes, but %zu follow the header",
                    found < needed ? "is cut short" : "is too long, as if it held several arrays",
                    dtype_name(result->dtype), shape_format(arena, result->rank, result->dims), needed, found);
    TRY(tensor_allocate(arena, result, err));
    if (header.fortran_order)
        copy_from_fortran_order(file->bytes + header.size, result);
    else
        memcpy(result->data, file->bytes + header.size, needed);
    if (header.big_endian)
        swap_bytes(result);
    *tensor = result;
    return OK;
}

Status npy_header(Arena *arena, const Tensor *tensor, const char **header, size_t *size, Error *err)
{
    const char *code = (unsigned)tensor->dtype < DTYPE_COUNT ? codes[tensor->dtype] : NULL;
    if (!code)
        return fail(err, UNSUPPORTED, "NumPy has no %s; use .pb files", dtype_name(tensor->dtype));
    const char *shape = "";
    for (int i = 0; i < tensor->rank; i++)
        shape = arena_printf(arena, "%s%s%" PRId64, shape, i ? ", " : "", tensor->dims[i]);
    const char *text =
        arena_printf(arena, "{'descr': '%c%s', 'fortran_order': False, 'shape': (%s%s), }",
                     dtype_size(tensor->dtype) == 1 ? '|' : '<', code, shape, tensor->rank == 1 ? "," : "");
    size_t start = MAGIC_BYTES + VERSION_BYTES + sizeof(uint16_t);
    *size = (start + strlen(text) + HEADER_ALIGNMENT) / HEADER_ALIGNMENT * HEADER_ALIGNMENT;
    uint16_t length = (uint16_t)(*size - start);
    char *bytes = arena_printf(arena, "%s\1%c%c%c%-*s\n", magic, 0, 0, 0, length - 1, text);
    memcpy(bytes + start - sizeof length, &length, sizeof length);
    *header = bytes;
    return OK;
}
