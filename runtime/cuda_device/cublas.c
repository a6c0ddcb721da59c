/* cuBLASLt counts by columns, so it is asked for the transpose: right' left' = output'. */

#include "runtime/cuda_device/cublas.h"

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t right, left, output;
} Problem;

static Status check_cublas(cublasStatus_t result, Error *err)
{
    if (result == CUBLAS_STATUS_SUCCESS)
        return OK;
    return fail(err, result == CUBLAS_STATUS_ALLOC_FAILED ? OUT_OF_MEMORY : DEVICE_ERROR, "cuBLASLt failed: %s",
                cublasLtGetStatusString(result));
}

Status cublas_open(Cublas *cublas, void *workspace, Error *err)
{
    cublas->workspace = workspace;
    return check_cublas(cublasLtCreate(&cublas->handle), err);
}

void cublas_close(Cublas *cublas)
{
    if (cublas->handle)
        cublasLtDestroy(cublas->handle);
}

int32_t cublas_alignment(const void *address)
{
    int32_t alignment = VECTOR_BYTES;
    while ((uintptr_t)address % alignment)
        alignment /= 2;
    return alignment;
}

static void describe_matrix(cublasLtMatrixLayout_t layout, const ProductArgs *args, const Matrix *matrix, int64_t rows,
                            int64_t columns)
{
    cudaDataType type = args->type == ELEMENT_FLOAT32   ? CUDA_R_32F
                        : args->type == ELEMENT_FLOAT16 ? CUDA_R_16F
                                                        : CUDA_R_16BF;
    cublasLtMatrixLayoutInit(layout, type, matrix->transposed ? rows : columns, matrix->transposed ? columns : rows,
                             matrix->stride);
    if (args->batch == 1)
        return;
    int32_t batch = (int32_t)args->batch;
    cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch);
    cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &matrix->batch_stride,
                                     sizeof matrix->batch_stride);
}

static cublasLtEpilogue_t epilogue_of(const ProductArgs *args)
{
    if (args->activation == MAP_RELU)
        return args->bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    if (args->activation == MAP_GELU_TANH)
        return args->bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    return args->bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

/* Sums are kept in float32. */
static void describe(const ProductArgs *args, Problem *problem)
{
    cublasLtMatmulDesc_t operation = &problem->operation;
    cublasLtMatmulDescInit(operation, args->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F);
    int32_t first = args->right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    int32_t second = args->left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    uint32_t epilogue = epilogue_of(args);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &first, sizeof first);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &second, sizeof second);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue);
    if (args->bias)
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &args->bias, sizeof args->bias);
    Matrix output = {args->output, args->columns, false, args->rows * args->columns};
    describe_matrix(&problem->right, args, &args->right, args->depth, args->columns);
    describe_matrix(&problem->left, args, &args->left, args->rows, args->depth);
    describe_matrix(&problem->output, args, &output, args->rows, args->columns);
}

static void prefer(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
                   uint32_t value)
{
    cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
}

Status cublas_list_algorithms(const Cublas *cublas, const ProductArgs *args, cublasLtMatmulHeuristicResult_t *found,
                              int *count, Error *err)
{
    Problem problem;
    describe(args, &problem);
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    uint64_t workspace = WORKSPACE_BYTES;
    cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                         sizeof workspace);
    prefer(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, cublas_alignment(args->right.data));
    prefer(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, cublas_alignment(args->left.data));
    prefer(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    TRY(check_cublas(cublasLtMatmulAlgoGetHeuristic(cublas->handle, &problem.operation, &problem.right, &problem.left,
                                                    &problem.output, &problem.output, &preference, *count, found,
                                                    count),
                     err));
    return *count > 0 ? OK : check_cublas(CUBLAS_STATUS_NOT_SUPPORTED, err);
}

Status cublas_multiply(const Cublas *cublas, const ProductArgs *args, const cublasLtMatmulAlgo_t *algorithm,
                       cudaStream_t stream, Error *err)
{
    Problem problem;
    describe(args, &problem);
    const float residual_scale = args->residual ? 1 : 0;
    return check_cublas(cublasLtMatmul(cublas->handle, &problem.operation, &args->scale, args->right.data,
                                       &problem.right, args->left.data, &problem.left, &residual_scale,
                                       args->residual ? args->residual : args->output, &problem.output, args->output,
                                       &problem.output, algorithm, cublas->workspace, WORKSPACE_BYTES, stream),
                        err);
}
