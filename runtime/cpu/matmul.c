/* MatMul, FusedMatMul and Gemm, where they are no Linear. */

#include "ops/microsoft/products.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"
#include "runtime/program.h"

#include <math.h>

/* Our own loops win with packed weights, and where gathering the right side's panels costs little. */
enum { LEAST_BLAS_ELEMENTS = 1 << 16, LEAST_BLAS_ROWS = 16, BLAS_TASK_ROWS = 256 };
enum { PRODUCT_BIAS = 2 };

/* With the axes in the order that the product takes them. A vector becomes a matrix of one row or one column. */
static View operand_of(const Call *call, int index)
{
    View view = *call->in[index];
    if (view.rank == 1) {
        view = view_expanded(&view, 2, (int64_t[]){1, view.dims[0]});
        return index == 0 ? view : view_transposed(&view, (int64_t[]){1, 0});
    }
    if (node_is(call->node, "MatMul"))
        return view;
    int order[MAX_RANK];
    int64_t permutation[MAX_RANK];
    fused_operand_order(call->node, index, view.rank, order);
    for (int axis = 0; axis < view.rank; axis++)
        permutation[axis] = order[axis];
    return view_transposed(&view, permutation);
}

/* Where each matrix of an operand starts, once it is broadcast over these leading axes. */
static const int64_t *matrix_offsets(const Call *call, const View *operand, int rank, const int64_t *dims)
{
    View leading = *operand;
    leading.rank -= 2;
    leading = view_expanded(&leading, rank, dims);
    int64_t count = shape_count(rank, dims);
    int64_t *offsets = NEW_ARRAY(call->scratch, int64_t, (size_t)count);
    for (int64_t matrix = 0; matrix < count; matrix++) {
        int64_t rest = matrix;
        for (int axis = rank - 1; axis >= 0; axis--) {
            offsets[matrix] += rest % dims[axis] * leading.strides[axis];
            rest /= dims[axis];
        }
    }
    return offsets;
}

typedef struct {
    const Blas *blas;
    const Product *product;
    const StridedMatrices *right;
    int64_t row_parts;
} BlasJob;

static Matrix matrix_at(const StridedMatrices *matrices, int64_t batch)
{
    return (Matrix){(const float *)matrices->elements.data + matrices->offsets[batch], matrices->depth_stride,
                    matrices->column_stride};
}

static void multiply_by_blas(const void *context, int64_t index, int worker)
{
    const BlasJob *job = context;
    const Product *p = job->product;
    int64_t batch = index / job->row_parts, first_row = index % job->row_parts * BLAS_TASK_ROWS;
    BlasProduct part = {
        .rows = part_at(first_row, p->rows, BLAS_TASK_ROWS),
        .columns = p->columns,
        .depth = p->depth,
        .alpha = p->alpha,
        .left = p->left,
        .right = matrix_at(job->right, batch),
        .result = p->result + (batch * p->rows + first_row) * p->columns,
    };
    part.left.data += p->left_offsets[batch] + first_row * p->left.row_stride;
    blas_multiply(job->blas, &part);
    (void)worker;
}

static bool suits_blas(Cpu *cpu, const Product *p, const StridedMatrices *right)
{
    return right->elements.dtype == DTYPE_FLOAT32 && !p->bias && p->rows >= LEAST_BLAS_ROWS &&
           p->columns * p->depth >= LEAST_BLAS_ELEMENTS &&
           p->batch * parts_of(p->rows, BLAS_TASK_ROWS) >= thread_pool_size(cpu->threads) &&
           blas_takes(p->left, p->rows, p->depth) && blas_takes(matrix_at(right, 0), p->depth, p->columns) &&
           blas_open(&cpu->blas);
}

static Status read_options(const Call *call, Product *product)
{
    product->alpha = node_is(call->node, "MatMul") ? 1 : node_float(call->node, "alpha", 1);
    product->finish = product->alpha == 1 ? UNARY_IDENTITY : UNARY_SCALE;
    return cpu_optional_floats(call, PRODUCT_BIAS, &product->bias);
}

static Status multiply_batches(const Call *call, View left, const View *right)
{
    Cpu *cpu = call->backend;
    const float *floats = left.dtype == DTYPE_FLOAT32 && view_count(&left) ? view_data(&left) : NULL;
    if (!floats) {
        floats = cpu_floats(call, &left);
        left = view_dense(DTYPE_FLOAT32, left.rank, left.dims);
    }
    if (!floats)
        return OUT_OF_MEMORY;
    int leading = (left.rank > right->rank ? left.rank : right->rank) - 2;
    const int64_t *dims = call->out[0]->dims;
    StridedMatrices matrices = strided_matrices(right);
    matrices.offsets = matrix_offsets(call, right, leading, dims);
    Product product = {
        .batch = shape_count(leading, dims),
        .rows = left.dims[left.rank - 2],
        .columns = right->dims[right->rank - 1],
        .depth = left.dims[left.rank - 1],
        .left = {floats, left.strides[left.rank - 2], left.strides[left.rank - 1]},
        .left_offsets = matrix_offsets(call, &left, leading, dims),
        .right = strided_panels(&matrices),
    };
    TRY(read_options(call, &product));
    if (!suits_blas(cpu, &product, &matrices))
        return product_to_output(call, &product);
    product.result = view_data(call->out[0]);
    BlasJob job = {&cpu->blas, &product, &matrices, parts_of(product.rows, BLAS_TASK_ROWS)};
    thread_pool_run(cpu->threads, product.batch * job.row_parts, INFINITY, multiply_by_blas, &job);
    return OK;
}

static Status run_product(const Call *call)
{
    cpu_begin(call);
    View left = operand_of(call, 0), right = operand_of(call, 1);
    if (right.rank > 2 || (left.rank == 2 && !value_constant(call->node->inputs[1])))
        return multiply_batches(call, left, &right);
    Product product;
    TRY(product_of_rows(call, &left, right.dims[1], &product));
    TRY(read_options(call, &product));
    TRY(matrix_panels(call, 1, &right, &product.right));
    return product_to_output(call, &product);
}

/* Gemm's third input must be a plain bias. */
static bool accepts_product(const Call *call)
{
    const View *bias = call_input(call, PRODUCT_BIAS);
    if (!accepts_floats(call) || !bias)
        return accepts_floats(call);
    int64_t columns = call->out[0]->dims[1];
    return bias->rank > 0 && bias->dims[bias->rank - 1] == columns && view_count(bias) == columns &&
           node_float(call->node, "alpha", 1) == 1 && node_float(call->node, "beta", 1) == 1;
}

const Kernel *find_product_kernel(const Node *node)
{
    static const Kernel kernel = {"product", ALL_INPUTS, .accepts = accepts_product, .run = run_product};
    return node_is(node, "MatMul") || node_is(node, "Gemm") || node_is_microsoft(node, "FusedMatMul") ? &kernel : NULL;
}
