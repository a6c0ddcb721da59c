#include "proto/load_tensor.h"

#include "graph/recipe.h"
#include "proto/limits.h"

#include <inttypes.h>

static Status load_part(Source *source, Span message, uint32_t number, const char **name, const Tensor **part,
                        Error *err)
{
    Field field;
    if (wire_count(&source->wire, message, number, &field) != 1)
        return fail(err, BAD_MODEL, "needs one tensor of %s", number == SPARSE_VALUES ? "values" : "indices");
    return load_tensor(source, field.payload, name, part, err);
}

/* Indices are flat, or have one column for each axis. */
static Status flatten_indices(const Tensor *indices, const Tensor *dense, int64_t count, int64_t *places, Error *err)
{
    bool flat = indices->rank == 1;
    bool fits = flat || (indices->rank == 2 && indices->dims[1] == dense->rank);
    if (!dtype_is_integer(indices->dtype) || !fits || indices->dims[0] != count)
        return fail(err, BAD_MODEL, "its indices are not integers, one or one row for each of its %" PRId64 " values",
                    count);
    int axes = flat ? 1 : dense->rank;
    for (int64_t i = 0; i < count; i++) {
        for (int axis = 0; axis < axes; axis++) {
            int64_t index = tensor_integer(indices, i * axes + axis);
            int64_t size = flat ? tensor_count(dense) : dense->dims[axis];
            if (index < 0 || index >= size)
                return fail(err, BAD_MODEL, "its index %" PRId64 " is out of range for a size of %" PRId64, index,
                            size);
            places[i] = places[i] * size + index;
        }
        if (i && places[i] <= places[i - 1])
            return fail(err, BAD_MODEL, "its indices are not in ascending order, at entry %" PRId64, i);
    }
    return OK;
}

static Status densify(Source *source, Arena *scratch, Span message, const Tensor *values, const Tensor **tensor,
                      Error *err)
{
    if (!dtype_size(values->dtype))
        return fail(err, UNSUPPORTED, "sparse tensors of %s are not supported", dtype_name(values->dtype));
    Onnx__SparseTensorProto header;
    TRY(wire_unpack(scratch, &source->wire, message, &onnx__sparse_tensor_proto__descriptor, FIELD(SPARSE_DIMS),
                    &header, err));
    Tensor dense = {values->dtype};
    TRY(load_shape(scratch, header.n_dims, header.dims, &dense, err));
    source->densified_bytes += tensor_bytes(&dense);
    if (source->densified_bytes > MAX_DENSIFIED_BYTES)
        return fail(err, UNSUPPORTED, "is too large: a model's sparse tensors may stand for %" PRIu64 " GiB in all",
                    MAX_DENSIFIED_BYTES >> 30);

    int64_t count = tensor_count(values);
    int64_t *places = NEW_ARRAY(source->arena, int64_t, (size_t)count);
    if (count) {
        const char *ignored;
        const Tensor *indices;
        TRY(load_part(source, message, SPARSE_INDICES, &ignored, &indices, err));
        TRY(flatten_indices(indices, &dense, count, places, err));
    }
    *tensor = tensor_scattered(source->arena, values, places, dense.rank, dense.dims);
    return tensor_bytes(&dense) <= SMALL_TENSOR_BYTES ? tensor_make_resident(source->arena, *tensor, tensor, err) : OK;
}

Status load_sparse_tensor(Source *source, Span message, const char **name, const Tensor **tensor, Error *err)
{
    const Tensor *values;
    if (load_part(source, message, SPARSE_VALUES, name, &values, err) != OK)
        return add_context(err, "a sparse tensor");
    Arena *scratch = arena_create_child(source->arena);
    Status status = densify(source, scratch, message, values, tensor, err);
    arena_destroy(scratch);
    return status == OK ? OK : add_context(err, "sparse tensor \"%.200s\"", *name);
}
