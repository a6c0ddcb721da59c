#include "ops/map.h"

#include "ops/walk.h"

enum { CHUNK = 512 };

typedef struct {
    _Alignas(double) char bytes[CHUNK * sizeof(double)];
} Buffer;

static Loop *choose_loop(const Loops *loops, DType dtype, DType *wide)
{
    *wide = dtype;
    if (dtype == DTYPE_BOOL && loops->bools)
        return loops->bools;
    if (dtype == DTYPE_UINT64 && loops->naturals)
        return loops->naturals;
    *wide = wide_dtype(dtype);
    if (*wide == DTYPE_FLOAT32)
        return loops->floats;
    if (*wide == DTYPE_INT64 && loops->integers)
        return loops->integers;
    *wide = DTYPE_FLOAT64;
    return loops->doubles;
}

/* Part of a row, dense and in the wide type: where it lies if possible, otherwise in the buffer. */
static const void *dense_part(const Tensor *tensor, int64_t first, int64_t step, int64_t count, DType wide,
                              Buffer *buffer)
{
    if (step == 1 && tensor->dtype == wide)
        return element_at(tensor, first);
    read_elements(tensor, first, step ? step : 1, step ? count : 1, wide, buffer->bytes);
    if (step == 0)
        copy_elements(dtype_size(wide), buffer->bytes, 0, buffer->bytes + dtype_size(wide), 1, count - 1);
    return buffer->bytes;
}

void map_tensors(const Loops *loops, const Tensor *x, const Tensor *y, Tensor *out, double alpha, double beta)
{
    enum { X, Y, OUT, WALKERS };
    DType wide;
    Loop *loop = choose_loop(loops, x->dtype, &wide);
    DType result = loops->gives_bool ? DTYPE_BOOL : wide;
    const Tensor *second = y ? y : x;
    Layout layouts[WALKERS] = {broadcast_layout(x->rank, x->dims, out->rank),
                               broadcast_layout(second->rank, second->dims, out->rank),
                               dense_layout(out->rank, out->dims)};
    Buffer buffers[WALKERS];
    Row row = {.alpha = alpha, .beta = beta};
    Walk walk;
    walk_start(&walk, out->rank, out->dims, WALKERS, layouts);
    while (walk_next(&walk)) {
        for (int64_t done = 0; done < walk.length; done += CHUNK) {
            row.count = walk.length - done < CHUNK ? walk.length - done : CHUNK;
            /* A broadcast element is still in its buffer from the row's first part. */
            if (!done || walk.step[X])
                row.x = dense_part(x, walk.at[X] + done * walk.step[X], walk.step[X], row.count, wide, &buffers[X]);
            if (!y)
                row.y = row.x;
            else if (!done || walk.step[Y])
                row.y = dense_part(y, walk.at[Y] + done * walk.step[Y], walk.step[Y], row.count, wide, &buffers[Y]);
            void *target = element_at(out, walk.at[OUT] + done);
            row.out = out->dtype == result ? target : buffers[OUT].bytes;
            loop(&row);
            if (row.out != target)
                cast_elements(result, row.out, out->dtype, target, row.count);
        }
    }
}

Status map_inputs(Eval *eval, const Loops *loops)
{
    int count = eval->node->input_count;
    if (count == 1)
        return eval_copy(eval);
    Tensor total = *eval->out;
    if (count > 2 && dtype_is_float(total.dtype))
        TRY(eval_staging(eval, eval->out, wide_dtype(total.dtype), &total));
    for (int i = 1; i < count; i++)
        map_tensors(loops, i == 1 ? eval->in[0] : &total, eval->in[i], &total, 0, 0);
    store_result(&total, eval->out);
    return OK;
}
