/* The arguments of every kernel but attention. Pointers are to device memory, and strides count elements. */
#ifndef KERNELS_ARGUMENTS_H
#define KERNELS_ARGUMENTS_H

#include "kernels/descriptor.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    ELEMENT_FLOAT32,
    ELEMENT_FLOAT16,
    ELEMENT_BFLOAT16,
    ELEMENT_BOOL,
    ELEMENT_INT8,
    ELEMENT_UINT8,
    ELEMENT_INT16,
    ELEMENT_INT32,
    ELEMENT_INT64,
} ElementType;

/* Kernels move this many adjacent elements at once where addresses are aligned to VECTOR_BYTES. */
enum { VECTOR_LENGTH = 8, VECTOR_BYTES = 16 };

/* What a step of a map computes from its sources a, b and c. Some also serve as a product's activation. */
typedef enum {
    MAP_IDENTITY,
    /* For floats and integers. */
    MAP_ADD,
    MAP_SUBTRACT,
    MAP_MULTIPLY,
    MAP_MINIMUM,
    MAP_MAXIMUM,
    MAP_NEGATE,
    MAP_ABSOLUTE,
    MAP_RELU,
    MAP_EQUAL,
    MAP_LESS,
    MAP_LESS_OR_EQUAL,
    MAP_GREATER,
    MAP_GREATER_OR_EQUAL,
    MAP_AND,
    MAP_OR,
    MAP_XOR,
    MAP_NOT,
    MAP_WHERE,
    MAP_FIRST_FOR_FLOATS,
    MAP_DIVIDE = MAP_FIRST_FOR_FLOATS,
    MAP_POWER,
    MAP_SQUARE_ROOT,
    MAP_RECIPROCAL,
    MAP_EXP,
    MAP_LOG,
    MAP_COS,
    MAP_SIN,
    MAP_TANH,
    MAP_ERF,
    MAP_FLOOR,
    MAP_CEIL,
    MAP_IS_NAN,
    MAP_SIGMOID,
    MAP_SOFTPLUS,
    MAP_SILU,
    MAP_SCALED_SILU, /* a * sigmoid(parameter * a) */
    MAP_LEAKY_RELU,  /* with the slope `parameter` */
    MAP_GELU,
    MAP_GELU_TANH,
    MAP_SCALE, /* a * parameter */
    MAP_ROUND_TO_FLOAT16,
    MAP_ROUND_TO_BFLOAT16,
} MapOperation;

enum { MAP_MAX_RANK = 8, MAP_MAX_INPUTS = 6, MAP_MAX_STEPS = 12, MAP_MAX_SOURCES = 3 };
/* A source is the index of an input, or one of these. */
enum { SOURCE_PREVIOUS = -1, SOURCE_NONE = -2 };

typedef struct {
    MapOperation operation;
    int8_t sources[MAP_MAX_SOURCES];
    float parameter;
} MapStep;

typedef struct {
    void *data;
    ElementType type;
    int64_t strides[MAP_MAX_RANK];
} MapOperand;

/* A chain of elementwise steps over strided tensors. The last step's result is converted to the output's type. */
typedef struct {
    uint32_t count; /* of elements, or of vectors */
    int32_t rank, step_count;
    uint32_t dims[MAP_MAX_RANK]; /* innermost first; the first counts vectors if the map is vectorised */
    MapOperand inputs[MAP_MAX_INPUTS], output;
    MapStep steps[MAP_MAX_STEPS];
} MapProgram;

/* The program lies in device memory, so that a captured launch serves other sizes. */
typedef struct {
    const MapProgram *program;
    uint32_t most; /* an upper bound of its `count` */
    bool integers; /* compute in int64 rather than in float32 */
    bool vectorised;
} MapArgs;
DECLARE_KERNEL(map, MapArgs);

/* The first index that a kernel found out of range. It lies in host memory that the device can write. */
typedef struct {
    const char *node; /* NULL while there is none */
    int64_t index, limit;
} IndexFault;

/* Copies slices: target[o, i] = source[o, indices[i]], or with `scatter`, target[o, indices[i]] = source[o, i]. */
typedef struct {
    const void *source, *indices;
    void *target;
    int64_t outer, count, limit; /* `count` indices, each in [-limit, limit) */
    int64_t slice;               /* in units */
    bool wide_indices, scatter;
    const char *node; /* a label to report a bad index with, or NULL not to. Either way it gathers zeros */
} GatherProgram;

typedef struct {
    const GatherProgram *program;
    int64_t most; /* an upper bound of the units copied */
    int32_t unit; /* bytes: a power of two up to VECTOR_BYTES */
} GatherArgs;
DECLARE_KERNEL(gather, GatherArgs);

typedef enum {
    REDUCE_SUM,
    REDUCE_MEAN,
    REDUCE_SUM_OF_SQUARES,
    REDUCE_L1,
    REDUCE_L2,
    REDUCE_MAXIMUM,
    REDUCE_MINIMUM,
    REDUCE_SOFTMAX, /* these two give an output shaped like the input */
    REDUCE_LOG_SOFTMAX,
} Reduction;

/* Over the middle axis of [outer, length, inner]. */
typedef struct {
    ElementType type;
    Reduction reduction;
    const void *input;
    void *output;
    int64_t outer, length, inner;
} ReduceArgs;
DECLARE_KERNEL(reduce, ReduceArgs);

enum { NORM_MAX_TERMS = 3, NORM_MAX_WIDTH = 16384 };

typedef struct {
    const void *data;    /* NULL for none */
    const int32_t *rows; /* the row of `data` for each row of the sum; NULL for the same one */
} NormTerm;

/* Sums the terms and `bias`, and normalises each row. */
typedef struct {
    ElementType type;
    int32_t rows, width;
    NormTerm terms[NORM_MAX_TERMS];
    const void *bias, *scale, *shift; /* [width]; all but `scale` may be NULL */
    void *output, *sum;               /* `sum` may be NULL */
    float epsilon;
    bool centred; /* a layer norm rather than an RMS norm */
} NormArgs;
DECLARE_KERNEL(norm, NormArgs);

typedef struct {
    const void *data;
    int64_t stride;  /* between rows, or between columns if transposed */
    bool transposed; /* rows are adjacent rather than columns */
    int64_t batch_stride;
} Matrix;

/*
 * output[rows, columns] = activation(scale * left[rows, depth] right[depth, columns] + bias) + residual
 * A gated product has twice the columns in `right` and `bias`, and its activated first half multiplies the second.
 */
typedef struct {
    ElementType type;
    int64_t batch, rows, columns, depth;
    Matrix left, right;
    float scale;
    const void *bias;        /* [columns], or NULL */
    MapOperation activation; /* MAP_IDENTITY; with no residual, MAP_RELU or MAP_GELU_TANH; any if gated */
    const void *residual;    /* like the output, or NULL */
    void *output;            /* dense */
    void *halves;            /* NULL unless gated: room for both halves. Rows are then aligned whole vectors */
} ProductArgs;
DECLARE_KERNEL(product, ProductArgs);

enum { MATVEC_MAX_ROWS = 4, MATVEC_MAX_INPUT_BYTES = 40 << 10 };

/*
 * A few rows times a weight, with what stands around the product. `depth` is a multiple of VECTOR_LENGTH, and the
 * input, scale and weight are aligned. The weight is read before the previous kernel has ended.
 */
typedef struct {
    ElementType type;
    int32_t rows, columns, depth;
    const void *input;
    const void *norm_scale; /* the input passes an RMS norm first; NULL for none */
    float epsilon;
    const void *weight; /* [columns, depth]; if gated, the gate's rows and then as many that it multiplies */
    const void *bias;   /* one for each row of the weight, or NULL */
    MapOperation activation;
    bool gated;
    const void *residual; /* like the output, or NULL */
    void *output;         /* [rows, columns] */
} MatvecArgs;
DECLARE_KERNEL(matvec, MatvecArgs);

/* Chooses a token for each row, by the rule in runtime/options.h. */
typedef struct {
    ElementType type;
    int32_t rows, vocabulary;
    const void *logits;
    int64_t row_stride;
    float temperature, top_p;
    int32_t top_k;
    const float *draws;
    int64_t *tokens;
} SampleArgs;
DECLARE_KERNEL(sample, SampleArgs);

#endif
