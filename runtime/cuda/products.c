/* Matrix products. cuBLASLt counts by columns, so it is asked for the transpose: right' left' = output'. */

#include "runtime/cuda/context.h"

#include <cublasLt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { WORKSPACE_BYTES = 32 << 20, KEPT_SHAPES = 512, CANDIDATES = 16, TRIAL_LAUNCHES = 8, TRIAL_ROUNDS = 2 };

/* A candidate must beat the library's own choice by more than the noise. */
static const float required_speedup = 1.02F;

/* All that decides an algorithm: the arguments, with each address reduced to its alignment. */
typedef struct {
    int64_t batch, rows, columns, depth;
    int64_t strides[2], batch_strides[2];
    int32_t type, activation, transposed[2], alignments[2], has_bias, has_residual;
} Shape;

typedef struct {
    Shape shape;
    cublasLtMatmulAlgo_t algorithm;
    bool tuned;
} Choice;

struct Products {
    cublasLtHandle_t handle;
    void *workspace;
    Choice choices[KEPT_SHAPES];
    size_t choice_count; /* ever made; the oldest gives way */
};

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

Status products_open(Products **products, Error *err)
{
    *products = calloc(1, sizeof **products);
    if (!*products)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    TRY(check_cublas(cublasLtCreate(&(*products)->handle), err));
    return check_cuda(cudaMalloc(&(*products)->workspace, WORKSPACE_BYTES), "allocate memory", err);
}

void products_close(Products *products)
{
    if (!products)
        return;
    if (products->handle)
        cublasLtDestroy(products->handle);
    cudaFree(products->workspace);
    free(products);
}

static int32_t alignment_of(const void *address)
{
    int32_t alignment = VECTOR_BYTES;
    while ((uintptr_t)address % alignment)
        alignment /= 2;
    return alignment;
}

static Shape shape_of(const ProductArgs *args)
{
    return (Shape){args->batch,
                   args->rows,
                   args->columns,
                   args->depth,
                   {args->right.stride, args->left.stride},
                   {args->right.batch_stride, args->left.batch_stride},
                   args->type,
                   args->activation,
                   {args->right.transposed, args->left.transposed},
                   {alignment_of(args->right.data), alignment_of(args->left.data)},
                   args->bias != NULL,
                   args->residual != NULL};
}

static bool has_shape(const ProductArgs *args, const Shape *shape)
{
    Shape own = shape_of(args);
    return memcmp(&own, shape, sizeof own) == 0;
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

/* Sums are kept in float32, and float32 products do not use TF32. */
static void describe(const ProductArgs *args, Problem *problem)
{
    cublasLtMatmulDesc_t operation = &problem->operation;
    cublasLtMatmulDescInit(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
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

/* Best first, by the library's estimate. */
static Status list_candidates(const Products *products, const ProductArgs *args, cublasLtMatmulHeuristicResult_t *found,
                              int *count, Error *err)
{
    Problem problem;
    describe(args, &problem);
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    uint64_t workspace = WORKSPACE_BYTES;
    cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                         sizeof workspace);
    prefer(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(args->right.data));
    prefer(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(args->left.data));
    prefer(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    TRY(check_cublas(cublasLtMatmulAlgoGetHeuristic(products->handle, &problem.operation, &problem.right, &problem.left,
                                                    &problem.output, &problem.output, &preference, *count, found,
                                                    count),
                     err));
    return *count > 0 ? OK : check_cublas(CUBLAS_STATUS_NOT_SUPPORTED, err);
}

static Status choose(Products *products, const ProductArgs *args, Choice **choice, Error *err)
{
    Shape shape = shape_of(args);
    for (size_t i = 0; i < products->choice_count && i < KEPT_SHAPES; i++) {
        *choice = &products->choices[i];
        if (memcmp(&(*choice)->shape, &shape, sizeof shape) == 0)
            return OK;
    }
    cublasLtMatmulHeuristicResult_t best;
    TRY(list_candidates(products, args, &best, &(int){1}, err));
    *choice = &products->choices[products->choice_count++ % KEPT_SHAPES];
    **choice = (Choice){shape, best.algo};
    return OK;
}

static Status multiply(const Context *context, const ProductArgs *args, const cublasLtMatmulAlgo_t *algorithm,
                       Error *err)
{
    Problem problem;
    describe(args, &problem);
    const float residual_scale = args->residual ? 1 : 0;
    return check_cublas(cublasLtMatmul(context->products->handle, &problem.operation, &args->scale, args->right.data,
                                       &problem.right, args->left.data, &problem.left, &residual_scale,
                                       args->residual ? args->residual : args->output, &problem.output, args->output,
                                       &problem.output, algorithm, context->products->workspace, WORKSPACE_BYTES,
                                       context->kernels.stream),
                        err);
}

Status product_run(const Context *context, const ProductArgs *args, Error *err)
{
    Choice *choice;
    TRY(choose(context->products, args, &choice, err));
    return multiply(context, args, &choice->algorithm, err);
}

/* One product by the weights of several layers in turn, so that they come from memory, as in a real run. */
typedef struct {
    const Context *context;
    ProductArgs args;
    const void *weights[TRIAL_LAUNCHES];
    int weight_count;
    const cublasLtMatmulAlgo_t *algorithm;
} Trial;

static Status issue_trial(void *state, Error *err)
{
    Trial *trial = state;
    for (int i = 0; i < TRIAL_LAUNCHES; i++) {
        trial->args.right.data = trial->weights[i % trial->weight_count];
        TRY(multiply(trial->context, &trial->args, trial->algorithm, err));
    }
    return OK;
}

/* Lowers `milliseconds` to the trial's time. A candidate that does not run leaves it. */
static void time_trial(Trial *trial, cudaEvent_t start, cudaEvent_t end, float *milliseconds)
{
    Error ignored;
    cudaGraphExec_t graph;
    if (capture_graph(trial->context, issue_trial, trial, &graph, &ignored) != OK)
        return;
    cudaStream_t stream = trial->context->kernels.stream;
    cudaGraphLaunch(graph, stream);
    cudaEventRecord(start, stream);
    cudaGraphLaunch(graph, stream);
    cudaEventRecord(end, stream);
    float elapsed;
    if (cudaEventSynchronize(end) == cudaSuccess && cudaEventElapsedTime(&elapsed, start, end) == cudaSuccess &&
        elapsed < *milliseconds)
        *milliseconds = elapsed;
    cudaGraphExecDestroy(graph);
}

static int fastest_candidate(Trial *trial, const cublasLtMatmulHeuristicResult_t *candidates, int count)
{
    cudaEvent_t start, end;
    if (cudaEventCreate(&start) != cudaSuccess)
        return 0;
    int fastest = 0;
    if (cudaEventCreate(&end) == cudaSuccess) {
        float times[CANDIDATES];
        for (int i = 0; i < CANDIDATES; i++)
            times[i] = INFINITY;
        for (int turn = 0; turn < TRIAL_ROUNDS * count; turn++) {
            trial->algorithm = &candidates[turn % count].algo;
            time_trial(trial, start, end, &times[turn % count]);
        }
        times[0] /= required_speedup;
        for (int i = 1; i < count; i++)
            fastest = times[i] < times[fastest] ? i : fastest;
        cudaEventDestroy(end);
    }
    cudaEventDestroy(start);
    return fastest;
}

/* float32 keeps the library's first choice, so that its results never depend on a timing. */
Status product_tune(const Context *context, const Launch *launches, size_t count, Error *err)
{
    Trial trial = {context, launches->product};
    Choice *choice;
    TRY(choose(context->products, &trial.args, &choice, err));
    if (choice->tuned || trial.args.type == ELEMENT_FLOAT32 || trial.args.batch > 1)
        return OK;
    choice->tuned = true;
    for (size_t i = 0; i < count && trial.weight_count < TRIAL_LAUNCHES; i++)
        if (launches[i].kind == LAUNCH_PRODUCT && has_shape(&launches[i].product, &choice->shape))
            trial.weights[trial.weight_count++] = launches[i].product.right.data;

    cublasLtMatmulHeuristicResult_t candidates[CANDIDATES];
    int found = CANDIDATES;
    TRY(list_candidates(context->products, &trial.args, candidates, &found, err));
    choice->algorithm = candidates[fastest_candidate(&trial, candidates, found)].algo;
    return OK;
}
