#include "graph/tensor.h"

#include "graph/recipe.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum { WIDEST_ELEMENT_BITS = 128, ALWAYS_FITS = 1 << 20 };

bool shape_is_sane(int rank, const int64_t *dims)
{
    if (rank < 0 || rank > MAX_RANK)
        return false;
    /* Empty axes count as 1, so that strides cannot overflow either. */
    int64_t bits = WIDEST_ELEMENT_BITS;
    for (int i = 0; i < rank; i++)
        if (dims[i] < 0 || __builtin_mul_overflow(bits, dims[i] ? dims[i] : 1, &bits))
            return false;
    return true;
}

int64_t shape_count(int rank, const int64_t *dims)
{
    int64_t count = 1;
    for (int i = 0; i < rank; i++)
        count *= dims[i];
    return count;
}

const char *shape_format(Arena *arena, int rank, const int64_t *dims)
{
    const char *text = "";
    for (int i = 0; i < rank; i++)
        text = arena_printf(arena, "%s%s%" PRId64, text, i ? ", " : "", dims[i]);
    return arena_printf(arena, "[%s]", text);
}

int64_t tensor_count(const Tensor *tensor)
{
    return shape_count(tensor->rank, tensor->dims);
}

size_t tensor_bytes(const Tensor *tensor)
{
    return ((size_t)tensor_count(tensor) * (size_t)dtype_bits(tensor->dtype) + 7) / 8;
}

bool tensor_same_shape(const Tensor *a, const Tensor *b)
{
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]) == 0;
}

/* The kernel overcommits, so malloc alone would accept a size that kills the process once it is filled. */
static bool fits_in_memory(size_t bytes)
{
    return bytes <= ALWAYS_FITS || bytes / (size_t)sysconf(_SC_PAGESIZE) < (size_t)sysconf(_SC_PHYS_PAGES);
}

Status tensor_allocate(Arena *arena, Tensor *tensor, Error *err)
{
    if (!shape_is_sane(tensor->rank, tensor->dims))
        return fail(err, BAD_MODEL, "the shape %s is negative or too large",
                    shape_format(arena, tensor->rank, tensor->dims));
    size_t bytes = tensor_bytes(tensor);
    tensor->recipe = NULL;
    tensor->data = fits_in_memory(bytes) ? arena_try_alloc(arena, bytes) : NULL;
    if (!tensor->data)
        return fail(err, OUT_OF_MEMORY, "a %s tensor of shape %s needs %zu bytes, which is too large for memory",
                    dtype_name(tensor->dtype), shape_format(arena, tensor->rank, tensor->dims), bytes);
    return OK;
}

Status tensor_copy(Arena *arena, const Tensor *source, Tensor *copy, Error *err)
{
    *copy = (Tensor){source->dtype, source->rank};
    memcpy(copy->dims, source->dims, sizeof copy->dims);
    TRY(tensor_allocate(arena, copy, err));
    if (tensor_bytes(source))
        memcpy(copy->data, source->data, tensor_bytes(source));
    return OK;
}

Tensor *tensor_create(Arena *arena, DType dtype, int rank, const int64_t *dims, const void *data)
{
    Tensor *tensor = NEW(arena, Tensor);
    tensor->dtype = dtype;
    tensor->rank = rank;
    for (int i = 0; i < rank; i++)
        tensor->dims[i] = dims[i];
    size_t bytes = tensor_bytes(tensor);
    tensor->data = data ? arena_copy(arena, data, bytes) : arena_alloc(arena, 1, bytes);
    return tensor;
}

double tensor_double(const Tensor *tensor, int64_t index)
{
    if (tensor->data)
        return load_double(tensor->dtype, tensor->data, index);
    char element[WIDEST_ELEMENT_BITS / 8] = {0};
    tensor_read(tensor, index, 1, element);
    return load_double(tensor->dtype, element, 0);
}

int64_t tensor_integer(const Tensor *tensor, int64_t index)
{
    if (tensor->data)
        return load_integer(tensor->dtype, tensor->data, index);
    char element[WIDEST_ELEMENT_BITS / 8] = {0};
    tensor_read(tensor, index, 1, element);
    return load_integer(tensor->dtype, element, 0);
}
