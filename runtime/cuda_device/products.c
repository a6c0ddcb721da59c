/* Chooses for each shape of product between our own kernel and cuBLASLt's algorithms. */

#include "runtime/cuda_device/cublas.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEPT_SHAPES = 4096,
    PLACES_TRIED = 8,
    ALGORITHMS = 16,
    MAX_METHODS = ALGORITHMS + 1,
    TRIAL_LAUNCHES = 8,
    TRIAL_ROUNDS = 2
};

/* A trial takes no more than this many multiplications, or a millisecond or two, unless one product does. */
static const double trial_work = 4e11;
/* Counts of rows at which a method is loaded: each up to the first, then each multiple of the second, and so on. */
enum { EXACT_ROWS = 8, ROW_STEP = 16, STEPS_PER_DOUBLING = 32 };

/* A method must beat the first choice by more than the noise. */
static const float required_speedup = 1.02F;

/* All that decides a method: the arguments, with each address reduced to its alignment. It has no padding. */
typedef struct {
    int64_t batch, rows, columns, depth;
    int64_t strides[2], batch_strides[2];
    int64_t type, activation, transposed[2], alignments[2], has_bias, has_residual, gated, suits_own, tf32;
} Shape;

typedef struct {
    bool own;
    cublasLtMatmulAlgo_t algorithm; /* if not */
} Method;

typedef struct {
    Shape shape;
    Method method;
    bool tuned, loaded;
} Choice;

struct Products {
    Cublas cublas;
    Choice choices[KEPT_SHAPES]; /* each near the place that its shape hashes to */
    size_t choice_count;         /* ever made */
};

Status products_open(Products **products, void *workspace, Error *err)
{
    *products = calloc(1, sizeof **products);
    return *products ? cublas_open(&(*products)->cublas, workspace, err) : fail(err, OUT_OF_MEMORY, "out of memory");
}

void products_close(Products *products)
{
    if (products)
        cublas_close(&products->cublas);
    free(products);
}

static Shape shape_of(const Context *context, const ProductArgs *args)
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
                   {cublas_alignment(args->right.data), cublas_alignment(args->left.data)},
                   args->bias != NULL,
                   args->residual != NULL,
                   args->halves != NULL,
                   product_sm90_takes(args, &context->kernels),
                   args->tf32};
}

static bool has_shape(const Context *context, const ProductArgs *args, const Shape *shape)
{
    Shape own = shape_of(context, args);
    return memcmp(&own, shape, sizeof own) == 0;
}

/* A gated product's two halves, as a plain product. */
static ProductArgs before_gate(const ProductArgs *args)
{
    ProductArgs plain = *args;
    if (args->halves) {
        plain.columns *= 2;
        plain.activation = MAP_IDENTITY;
        plain.output = args->halves;
        plain.halves = NULL;
    }
    return plain;
}

/* The likeliest to be the fastest comes first. */
static Status list_methods(const Context *context, const ProductArgs *args, int algorithms, Method *methods, int *count,
                           Error *err)
{
    cublasLtMatmulHeuristicResult_t found[ALGORITHMS];
    ProductArgs plain = before_gate(args);
    TRY(cublas_list_algorithms(&context->products->cublas, &plain, found, &algorithms, err));
    bool suits = product_sm90_takes(args, &context->kernels);
    bool leads = suits && product_sm90_likely_wins(args, &context->kernels);
    for (int i = 0; i < algorithms; i++)
        methods[leads + i] = (Method){false, found[i].algo};
    if (suits)
        methods[leads ? 0 : algorithms] = (Method){.own = true};
    *count = algorithms + suits;
    return OK;
}

static size_t place_of(const Shape *shape)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    enum { HALF_WORD = 32 };
    uint64_t hash = 0;
    for (const int64_t *size = (const int64_t[]){shape->batch, shape->rows, shape->columns, shape->depth, 0}; *size;
         size++)
        hash = (hash + (uint64_t)*size) * golden_ratio;
    return hash >> HALF_WORD;
}

static Status choose(const Context *context, const ProductArgs *args, Choice **choice, Error *err)
{
    Products *products = context->products;
    Shape shape = shape_of(context, args);
    Choice *room = NULL;
    for (size_t i = 0, place = place_of(&shape); i < PLACES_TRIED; i++) {
        *choice = &products->choices[(place + (i + products->choice_count) % PLACES_TRIED) % KEPT_SHAPES];
        if (memcmp(&(*choice)->shape, &shape, sizeof shape) == 0)
            return OK;
        if (!room || (room->shape.rows && (room->tuned || !(*choice)->shape.rows)))
            room = *choice;
    }
    Method methods[2] = {0};
    TRY(list_methods(context, args, 1, methods, &(int){0}, err));
    products->choice_count++;
    *(*choice = room) = (Choice){shape, methods[0]};
    return OK;
}

static Status multiply(const Context *context, const ProductArgs *args, const Method *method, Error *err)
{
    const KernelStream *kernels = &context->kernels;
    if (method->own)
        return check_cuda(product_sm90_run(args, kernels), "launch a kernel", err);
    ProductArgs plain = before_gate(args);
    TRY(cublas_multiply(&context->products->cublas, &plain, &method->algorithm, kernels->stream, err));
    return args->halves ? check_cuda(gate_run(args, kernels), "launch a kernel", err) : OK;
}

Status product_run(const Context *context, const ProductArgs *args, Error *err)
{
    Choice *choice;
    TRY(choose(context, args, &choice, err));
    return multiply(context, args, &choice->method, err);
}

/* One product by the weights of several layers in turn, so that they come from memory, as in a real run. */
typedef struct {
    const Context *context;
    ProductArgs args;
    const void *weights[TRIAL_LAUNCHES];
    int weight_count, launches;
    const Method *method;
} Trial;

static Status issue_trial(void *state, Error *err)
{
    Trial *trial = state;
    for (int i = 0; i < trial->launches; i++) {
        trial->args.right.data = trial->weights[i % trial->weight_count];
        TRY(multiply(trial->context, &trial->args, trial->method, err));
    }
    return OK;
}

/* Lowers `milliseconds` to the trial's time. A method that does not run leaves it. */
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

static int fastest_method(Trial *trial, const Method *methods, int count)
{
    cudaEvent_t start, end;
    if (cudaEventCreate(&start) != cudaSuccess)
        return 0;
    int fastest = 0;
    if (cudaEventCreate(&end) == cudaSuccess) {
        float times[MAX_METHODS];
        for (int i = 0; i < MAX_METHODS; i++)
            times[i] = INFINITY;
        for (int turn = 0; turn < TRIAL_ROUNDS * count; turn++) {
            trial->method = &methods[turn % count];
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

/* The library loads each of its kernels at the first use, which takes milliseconds. */
static Status load_for_fewer_rows(const Context *context, ProductArgs args, Error *err)
{
    const int64_t rows = args.rows;
    for (int64_t step = args.rows = 1; args.rows < rows; args.rows += step - args.rows % step) {
        Choice *choice;
        TRY(choose(context, &args, &choice, err));
        if (!choice->loaded)
            TRY(multiply(context, &args, &choice->method, err));
        choice->loaded = true;
        step = args.rows < EXACT_ROWS                       ? 1
               : step < ROW_STEP                            ? ROW_STEP
               : args.rows >= 2 * STEPS_PER_DOUBLING * step ? 2 * step
                                                            : step;
    }
    return OK;
}

Status product_tune(const Context *context, const Launch *launches, size_t count, Error *err)
{
    Trial trial = {context, *(const ProductArgs *)launches->arguments};
    const ProductArgs *args = &trial.args;
    Choice *choice;
    TRY(choose(context, args, &choice, err));
    if (choice->tuned || args->batch > 1)
        return OK;
    TRY(load_for_fewer_rows(context, *args, err));
    TRY(choose(context, args, &choice, err));
    choice->tuned = true;
    /* float32 keeps the library's first choice, so that its results never depend on a timing. */
    if (args->type == ELEMENT_FLOAT32 || !context->options.replays)
        return OK;
    trial.launches =
        (int)fmin(1 + trial_work / (double)args->rows / (double)args->columns / (double)args->depth, TRIAL_LAUNCHES);
    for (size_t i = 0; i < count && trial.weight_count < TRIAL_LAUNCHES; i++) {
        const ProductArgs *other = LAUNCH_ARGUMENTS(&launches[i], product);
        if (other && has_shape(context, other, &choice->shape))
            trial.weights[trial.weight_count++] = other->right.data;
    }

    Method methods[MAX_METHODS] = {0};
    int found = 0;
    TRY(list_methods(context, &trial.args, ALGORITHMS, methods, &found, err));
    choice->method = methods[fastest_method(&trial, methods, found)];
    return OK;
}
