#include "ops/indices.h"

#include "ops/walk.h"

Status resolve_index(const Eval *eval, int64_t size, int64_t *index)
{
    if (*index < -size || *index >= size)
        return fail(eval->err, BAD_INPUT, "index %" PRId64 " is out of range for an axis of size %" PRId64, *index,
                    size);
    *index += *index < 0 ? size : 0;
    return OK;
}

Status check_element_indices(const Infer *infer)
{
    const Type *data = infer->in[0], *indices = infer->in[1];
    int axis;
    TRY(infer_axis(infer, 0, &axis));
    TRY(require_rank(infer, 1, data->rank, data->rank));
    for (int other = 0; other < data->rank; other++)
        if (other != axis && dim_at_least(indices->dims[other], dim_add(data->dims[other], dim_of(1))))
            return reject(infer, "the indices %s reach beyond the data %s", describe_shape(infer, indices),
                          describe_shape(infer, data));
    return OK;
}

Status element_places(Eval *eval, Places *places)
{
    const Tensor *data = eval->in[0], *indices = eval->in[1];
    int axis = eval_axis(eval, 0);
    *places = (Places){tensor_count(indices), 1, eval_scratch(eval, DTYPE_INT64, tensor_count(indices))};
    if (!places->offsets)
        return OUT_OF_MEMORY;
    read_elements(indices, 0, 1, places->count, DTYPE_INT64, places->offsets);

    Layout layout = dense_layout(data->rank, data->dims);
    int64_t stride = layout.strides[axis], *offset = places->offsets;
    layout.strides[axis] = 0;
    Walk walk;
    walk_start(&walk, indices->rank, indices->dims, 1, &layout);
    while (walk_next(&walk)) {
        for (int64_t i = 0; i < walk.length; i++, offset++) {
            TRY(resolve_index(eval, data->dims[axis], offset));
            *offset = *offset * stride + walk.at[0] + i * walk.step[0];
        }
    }
    return OK;
}

/* ONNX Runtime deals the tuples out evenly among the data's batches, so that one batch may serve all. */
static Status check_batches(const Infer *infer, int batch_axes)
{
    const Type *data = infer->in[0], *indices = infer->in[1];
    const Dim batches = dim_product(batch_axes, data->dims), lists = dim_product(batch_axes, indices->dims);
    const bool is_shared = dim_is(batches, 1) || (dim_is_constant(batches) && dim_is_constant(lists) &&
                                                  batches.constant > 0 && lists.constant % batches.constant == 0);
    if (is_shared && !dim_equal(batches, lists)) {
        note_oddity(infer, "data and indices may differ in their batch sizes");
        return OK;
    }
    for (int axis = 0; axis < batch_axes; axis++)
        TRY(require_equal(infer, data->dims[axis], indices->dims[axis], "the batch sizes of data and indices"));
    return OK;
}

Status infer_tuple_shape(Infer *infer, int64_t batch_axes)
{
    const Type *data = infer->in[0], *indices = infer->in[1];
    TRY(require_rank(infer, 1, 1, MAX_RANK));
    if (batch_axes < 0 || batch_axes >= indices->rank || batch_axes > data->rank)
        return reject(infer, "batch_dims %" PRId64 " is out of range", batch_axes);
    TRY(check_batches(infer, (int)batch_axes));
    int tuples = indices->rank - 1;
    Dim length = indices->dims[tuples];
    if (!dim_is_constant(length))
        return OK;
    if (length.constant > data->rank - batch_axes)
        return reject(infer, "tuples of %" PRId64 " indices are too long for the data %s", length.constant,
                      describe_shape(infer, data));

    int indexed = (int)(batch_axes + length.constant);
    TRY(infer_rank(infer, tuples + data->rank - indexed));
    for (int axis = 0; axis < infer->out->rank; axis++)
        infer->out->dims[axis] = axis < tuples ? indices->dims[axis] : data->dims[axis - tuples + indexed];
    return OK;
}

Status tuple_places(Eval *eval, int batch_axes, Places *places)
{
    const Tensor *data = eval->in[0];
    Tensor indices;
    TRY(eval_converted(eval, eval->in[1], DTYPE_INT64, &indices));
    int tuples = indices.rank - 1, length = (int)indices.dims[tuples], indexed = batch_axes + length;
    int64_t count = shape_count(tuples, indices.dims), batches = shape_count(batch_axes, data->dims);
    *places = (Places){count, shape_count(data->rank - indexed, data->dims + indexed),
                       eval_scratch(eval, DTYPE_INT64, count)};
    if (!places->offsets)
        return OUT_OF_MEMORY;

    const int64_t *next = indices.data;
    for (int64_t tuple = 0; tuple < count; tuple++) {
        int64_t offset = tuple / (count / batches);
        for (int axis = batch_axes; axis < indexed; axis++) {
            int64_t index = *next++;
            TRY(resolve_index(eval, data->dims[axis], &index));
            offset = offset * data->dims[axis] + index;
        }
        places->offsets[tuple] = offset * places->block;
    }
    return OK;
}
