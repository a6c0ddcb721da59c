/* Matrix products. */

#include "ops/matmul.h"

#include "ops/families.h"
#include "ops/map.h"
#include "ops/walk.h"

typedef void RowProduct(const void *row, const void *matrix, int64_t depth, int64_t columns, void *sums);

#define DEFINE_ROW_PRODUCT(name, Element, Total)                                                                       \
    static void name(const void *row, const void *matrix, int64_t depth, int64_t columns, void *sums)                  \
    {                                                                                                                  \
        typedef Element Number;                                                                                        \
        typedef Total Sum;                                                                                             \
        const Number *xs = row, *ys = matrix;                                                                          \
        Sum *restrict totals = sums;                                                                                   \
        for (int64_t column = 0; column < columns; column++)                                                           \
            totals[column] = 0;                                                                                        \
        for (int64_t k = 0; k < depth; k++)                                                                            \
            for (int64_t column = 0; column < columns; column++)                                                       \
                totals[column] += (Sum)xs[k] * ys[k * columns + column];                                               \
    }

DEFINE_ROW_PRODUCT(multiply_floats, float, double)
DEFINE_ROW_PRODUCT(multiply_doubles, double, double)
DEFINE_ROW_PRODUCT(multiply_integers, uint64_t, uint64_t)

static int batch_rank(int rank)
{
    return rank > 2 ? rank - 2 : 0;
}

Status infer_product(Infer *infer, const Type *a, const Type *b)
{
    if (a->rank == 0 || b->rank == 0)
        return reject(infer, "a factor is a scalar");
    Dim depth = a->dims[a->rank - 1], other_depth = b->dims[batch_rank(b->rank)];
    if (sizes_differ(depth, other_depth))
        return reject(infer, "cannot multiply %s by %s", describe_shape(infer, a), describe_shape(infer, b));
    TRY(require_equal(infer, depth, other_depth, "the inner sizes"));

    Type *out = infer->out;
    set_shape(out, batch_rank(a->rank), a->dims);
    TRY(broadcast_into(infer, out, batch_rank(b->rank), b->dims));
    if (a->rank > 1)
        out->dims[out->rank++] = a->dims[a->rank - 2];
    if (b->rank > 1)
        out->dims[out->rank++] = b->dims[b->rank - 1];
    return OK;
}

Status multiply_tensors(Eval *eval, const Tensor *a, const Tensor *b, Tensor *out)
{
    DType wide = wide_dtype(a->dtype), summed = wide == DTYPE_INT64 ? wide : DTYPE_FLOAT64;
    RowProduct *multiply = wide == DTYPE_INT64 ? multiply_integers
                           : wide == summed    ? multiply_doubles
                                               : multiply_floats;
    int64_t depth = a->dims[a->rank - 1];
    int64_t rows = a->rank > 1 ? a->dims[a->rank - 2] : 1, columns = b->rank > 1 ? b->dims[b->rank - 1] : 1;
    if (tensor_count(out) == 0 || depth == 0) {
        fill_tensor(out, NULL);
        return OK;
    }
    Tensor left, right;
    TRY(eval_converted(eval, a, wide, &left));
    TRY(eval_converted(eval, b, wide, &right));
    void *sums = eval_scratch(eval, summed, columns);
    if (!sums)
        return OUT_OF_MEMORY;

    int rank = batch_rank(a->rank > b->rank ? a->rank : b->rank);
    Layout matrices[] = {broadcast_layout(batch_rank(a->rank), a->dims, rank),
                         broadcast_layout(batch_rank(b->rank), b->dims, rank)};
    int64_t written = 0;
    Walk walk;
    walk_start(&walk, rank, out->dims, COUNT_OF(matrices), matrices);
    while (walk_next(&walk)) {
        for (int64_t i = 0; i < walk.length; i++) {
            int64_t first_row = (walk.at[0] + i * walk.step[0]) * rows;
            const void *matrix = element_at(&right, (walk.at[1] + i * walk.step[1]) * depth * columns);
            for (int64_t row = 0; row < rows; row++, written += columns) {
                multiply(element_at(&left, (first_row + row) * depth), matrix, depth, columns, sums);
                write_elements(out, written, 1, columns, summed, sums);
            }
        }
    }
    return OK;
}

static Status matmul_infer(Infer *infer)
{
    return infer_product(infer, infer->in[0], infer->in[1]);
}

static Status matmul_eval(Eval *eval)
{
    return multiply_tensors(eval, eval->in[0], eval->in[1], eval->out);
}

enum { GEMM_FACTORS = 2, GEMM_ADDEND = 2 };

static bool is_transposed(const Node *node, int factor)
{
    return node_int(node, factor ? "transB" : "transA", 0);
}

static Status gemm_infer(Infer *infer)
{
    enum { ANY_RANK_OPSET = 29 };
    if (infer->opset >= ANY_RANK_OPSET && infer->in[0]->rank != 2)
        return unsupported(infer, "a first input of rank %d is not implemented", infer->in[0]->rank);
    Type factors[GEMM_FACTORS];
    for (int i = 0; i < GEMM_FACTORS; i++) {
        TRY(require_rank(infer, i, 2, 2));
        bool swapped = is_transposed(infer->node, i);
        set_shape(&factors[i], 2, (Dim[]){infer->in[i]->dims[swapped], infer->in[i]->dims[!swapped]});
    }
    TRY(infer_product(infer, &factors[0], &factors[1]));
    return require_broadcast_to(infer, GEMM_ADDEND, 2, infer->out->dims);
}

DEFINE_REAL_LOOPS(scaled_sum, (alpha * x + beta * y))
DEFINE_REAL_LOOPS(scaled, (alpha * x))

static Status gemm_eval(Eval *eval)
{
    Tensor factors[GEMM_FACTORS], product;
    for (int i = 0; i < GEMM_FACTORS; i++) {
        factors[i] = *eval->in[i];
        if (is_transposed(eval->node, i)) {
            TRY(tensor_allocate(eval->arena, &factors[i], eval->err));
            copy_permuted(eval->in[i], (int[]){1, 0}, &factors[i]);
        }
    }
    TRY(eval_staging(eval, eval->out, wide_dtype(eval->out->dtype), &product));
    TRY(multiply_tensors(eval, &factors[0], &factors[1], &product));

    float alpha = node_float(eval->node, "alpha", 1), beta = node_float(eval->node, "beta", 1);
    const Tensor *addend = beta != 0 ? eval_input(eval, GEMM_ADDEND) : NULL;
    if (!addend && alpha == 1)
        store_result(&product, eval->out);
    else if (!addend)
        map_tensors(&(Loops){scaled_floats, scaled_doubles}, &product, NULL, eval->out, alpha, 0);
    else if (alpha == 1 && beta == 1)
        map_tensors(&add_loops, &product, addend, eval->out, 0, 0);
    else
        map_tensors(&(Loops){scaled_sum_floats, scaled_sum_doubles}, &product, addend, eval->out, alpha, beta);
    return OK;
}

const OpDef matmul_ops[] = {
    ONNX_OP("MatMul", 1, {2, 2}, {1, 1}, {T_NUMBER, T_AS_0}, {T_AS_0}, OP_EXACT_RULES, .infer = matmul_infer,
            .eval = matmul_eval, .depends = depends_as_product, .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT},
            .halves = HALVES_BOTH, .takes_any_rank = true),
    ONNX_OP("Gemm", 7, {2, 3}, {1, 1}, {T_NUMBER, T_AS_0, T_AS_0}, {T_AS_0}, .infer = gemm_infer, .eval = gemm_eval,
            .depends = depends_as_product, .traits = OP_TRANSPOSES, .kind = KIND_PRODUCT,
            .purposes = {[1] = FOR_WEIGHT, FOR_BIAS}, .halves = HALVES_BOTH, .takes_any_rank = true),
    {0},
};
