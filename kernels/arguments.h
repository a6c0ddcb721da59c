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
    MAP_SIGN,
    MAP_PRELU,
    MAP_DIVIDE,
    MAP_REMAINDER, /* with the sign of a */
    MAP_MODULO,    /* with the sign of b */
    /* For integers. */
    MAP_BITWISE_NOT,
    MAP_BITWISE_AND,
    MAP_BITWISE_OR,
    MAP_BITWISE_XOR,
    MAP_SHIFT_LEFT,
    MAP_SHIFT_RIGHT,
    MAP_FIRST_FOR_FLOATS,
    MAP_POWER = MAP_FIRST_FOR_FLOATS,
    MAP_SQUARE_ROOT,
    MAP_RECIPROCAL,
    MAP_EXP,
    MAP_LOG,
    MAP_COS,
    MAP_SIN,
    MAP_TANH,
    MAP_TAN,
    MAP_COSH,
    MAP_SINH,
    MAP_ACOS,
    MAP_ASIN,
    MAP_ATAN,
    MAP_ACOSH,
    MAP_ASINH,
    MAP_ATANH,
    MAP_EXPM1,
    MAP_LOG1P,
    MAP_ROUND,
    MAP_ERF,
    MAP_FLOOR,
    MAP_CEIL,
    MAP_IS_NAN,
    MAP_IS_INFINITE, /* the parameters say whether the positive and the negative one count */
    MAP_SIGMOID,
    MAP_SOFTPLUS,
    MAP_SILU,
    MAP_SCALED_SILU, /* a * sigmoid(parameter * a) */
    /* These take ONNX's attributes as their parameters. */
    MAP_LEAKY_RELU,
    MAP_THRESHOLDED_RELU,
    MAP_SELU,
    MAP_CELU,
    MAP_HARD_SIGMOID,
    MAP_SHRINK,
    MAP_HARD_SWISH,
    MAP_MISH,
    MAP_SOFTSIGN,
    MAP_GELU,
    MAP_GELU_TANH,
    MAP_SCALE,  /* a * parameter */
    MAP_CLAMP,  /* between the parameters */
    MAP_OFFSET, /* a + parameter */
    MAP_ROUND_TO_FLOAT16,
    MAP_ROUND_TO_BFLOAT16,
} MapOperation;

enum { MAP_MAX_RANK = 8, MAP_MAX_INPUTS = 6, MAP_MAX_STEPS = 12, MAP_MAX_SOURCES = 3 };
/* A source is the index of an input, or one of these. */
enum { SOURCE_PREVIOUS = -1, SOURCE_NONE = -2 };

typedef struct {
    MapOperation operation;
    int8_t sources[MAP_MAX_SOURCES];
    float parameter, second_parameter;
} MapStep;

typedef struct {
    void *data;
    ElementType type;
    bool is_scattered; /* a thread's elements are no aligned vector */
    int64_t lane_stride, strides[MAP_MAX_RANK];
} MapOperand;

/* A chain of elementwise steps over strided tensors. The last step's result is converted to the output's type. */
typedef struct {
    uint32_t count; /* of threads' shares: each is MapArgs.lanes elements along one axis, as far as its extent goes */
    int32_t rank, step_count, lane_axis;
    uint32_t lane_extent;
    uint32_t dims[MAP_MAX_RANK]; /* innermost first, in shares */
    MapOperand inputs[MAP_MAX_INPUTS], output;
    MapStep steps[MAP_MAX_STEPS];
    const char *node; /* a label to report a division by zero with */
} MapProgram;

/* The program lies in device memory, so that a captured launch serves other sizes. */
typedef struct {
    const MapProgram *program;
    uint32_t most; /* an upper bound of its `count` */
    bool integers; /* compute in int64 rather than in float32 */
    int32_t lanes; /* 1, VECTOR_LENGTH or, in float32, twice that */
} MapArgs;
DECLARE_KERNEL(map, MapArgs);

/* Bad input that a kernel found. It lies in host memory that the device can write. */
typedef struct {
    const char *node;     /* NULL while there is none */
    int64_t index, limit; /* an index out of range */
    bool divides_by_zero; /* instead */
} InputFault;

/* Copies slices: target[o, i] = source[o, indices[i]]. */
typedef struct {
    const void *source, *indices;
    void *target;
    int64_t outer, count, limit; /* `count` indices, each in [-limit, limit) */
    int64_t slice;               /* in units */
    bool wide_indices;
    const char *node; /* a label to report a bad index with, or NULL not to. Either way it gathers zeros */
} GatherProgram;

typedef struct {
    const GatherProgram *program;
    int64_t most; /* an upper bound of the units copied */
    int32_t unit; /* bytes: a power of two up to VECTOR_BYTES */
} GatherArgs;
DECLARE_KERNEL(gather, GatherArgs);

typedef enum { COMBINE_NOTHING, COMBINE_SUM, COMBINE_PRODUCT, COMBINE_MINIMUM, COMBINE_MAXIMUM } Combination;

enum { INDEX_REPEATS = 8 };

/*
 * Walks a strided tensor. Each element has a place in `data`: its position times `data_strides`, plus its tuple of
 * indices times `steps`. A gather reads from there, and a scatter writes.
 */
typedef struct {
    void *walked, *data;
    const void *indices;
    uint32_t count;
    int32_t rank, depth;         /* `depth` indices make a tuple */
    uint32_t dims[MAP_MAX_RANK]; /* innermost first */
    int64_t walked_strides[MAP_MAX_RANK], data_strides[MAP_MAX_RANK], index_strides[MAP_MAX_RANK];
    int64_t tuple_stride, limits[MAP_MAX_RANK], steps[MAP_MAX_RANK];
    /* One more axis, along which the indices stay the same. A thread takes INDEX_REPEATS of it. */
    int64_t repeats, walked_repeat_stride, data_repeat_stride;
    bool wide_indices, scatters;
    const char *node; /* a label to report a bad index with */
} IndexProgram;

typedef struct {
    const IndexProgram *program;
    int64_t most; /* an upper bound of the threads needed */
    int32_t unit; /* an element's bytes: a power of two up to VECTOR_BYTES */
    /* Of a scattered element with the one in its place, in no fixed order. The elements are then float32 or int64. */
    Combination combination;
} IndexArgs;
DECLARE_KERNEL(index, IndexArgs);

/* A stack of matrices whose element [line, i] is factor * data[line, indices[line, i]]. */
typedef struct {
    const void *data, *indices;
    int64_t batch_stride, line_stride, index_batch_stride, index_line_stride; /* a line's elements are adjacent */
    int32_t limit;                                                            /* a line's length in `data` */
    bool wide_indices;
    float factor;
} PickedLines;

/* The sum of one such stack and the transpose of another, as relative positions give for a bias. */
typedef struct {
    ElementType type; /* a float */
    int32_t batch, rows, columns;
    PickedLines by_rows, by_columns;
    void *output;     /* dense */
    const char *node; /* a label to report a bad index with */
} CrossedArgs;
DECLARE_KERNEL(crossed, CrossedArgs);

/* A dense tensor as [outer, length, inner]. Each line runs along the middle axis. */
typedef struct {
    int64_t outer, length, inner;
} Lines;

/* output[outer, part, inner] = finish(the combination of term(x - centre) over that part of a line / divisor) */
typedef struct {
    ElementType type, output_type; /* both floats or neither */
    Combination combination;
    MapOperation term;   /* MAP_IDENTITY, MAP_ABSOLUTE, MAP_EXP, or MAP_MULTIPLY for the square */
    MapOperation finish; /* MAP_IDENTITY, MAP_SQUARE_ROOT or MAP_LOG */
    float divisor;
    const void *input;
    const float *centres; /* one for each line, or NULL */
    void *output;
    Lines lines;
    int64_t parts, part_length; /* which is a multiple of VECTOR_LENGTH */
    bool by_warps;              /* a warp takes each part rather than a thread; only if `inner` is 1 */
} ReduceArgs;
DECLARE_KERNEL(reduce, ReduceArgs);

typedef struct {
    ElementType type;
    bool logarithm;
    const void *input;
    void *output;
    Lines lines;
} SoftmaxArgs;
DECLARE_KERNEL(softmax, SoftmaxArgs);

/* Running sums or products. */
typedef struct {
    ElementType type;
    bool multiplies, exclusive, reverse;
    const void *input;
    void *output;
    Lines lines;
} ScanArgs;
DECLARE_KERNEL(scan, ScanArgs);

/* The best `count` elements of each line, best first. NaN is the largest number. */
typedef struct {
    ElementType type;
    bool largest, prefers_last; /* among equals */
    const void *input;
    void *values; /* may be NULL */
    int64_t *indices;
    Lines lines;
    int64_t count;
} TopArgs;
DECLARE_KERNEL(top, TopArgs);

/* Each position of a new line is a weighted sum of some elements of the old one, or the largest that is a number. */
typedef struct {
    ElementType type, output_type; /* floats */
    const void *input;
    void *output;
    Lines lines;
    int64_t positions, taps;
    const int32_t *sources; /* [positions, taps]; a negative one ends a position's */
    const float *weights;   /* the same, or NULL for the largest */
    float fill;             /* for a position without a source */
} ResampleArgs;
DECLARE_KERNEL(resample, ResampleArgs);

enum { GRID_MAX_RANK = 3 };
typedef enum { GRID_ZEROS, GRID_BORDER, GRID_REFLECTION } GridPadding;

/* ONNX's GridSample of an image [batch, channels, dims...] at a grid [batch, points, rank]. */
typedef struct {
    ElementType type, grid_type; /* floats */
    const void *image, *grid;
    void *output;
    int64_t batch, channels, points;
    int32_t rank, dims[GRID_MAX_RANK];
    int32_t taps; /* along each axis: 1 for the nearest, 2 for linear and 4 for cubic */
    GridPadding padding;
    bool aligns_corners;
} GridSampleArgs;
DECLARE_KERNEL(grid_sample, GridSampleArgs);

enum { NORM_MAX_TERMS = 3, NORM_MAX_WIDTH = 16384, NORM_MAX_AHEAD = 2 };

typedef struct {
    const void *data;    /* NULL for none */
    const int32_t *rows; /* the row of `data` for each row of the sum; NULL for the same one */
    int64_t stride;      /* of those rows */
} NormTerm;

/* Aligned memory that a later launch reads. */
typedef struct {
    const void *data; /* NULL for none */
    int64_t bytes;
} Ahead;

/* Sums the terms and `bias`, and normalises each row. */
typedef struct {
    ElementType type;
    int32_t rows, width;
    NormTerm terms[NORM_MAX_TERMS];
    const void *bias, *scale, *shift; /* [width]; all but `scale` may be NULL */
    void *output, *sum;               /* `sum` may be NULL */
    float epsilon;
    bool centred;                /* a layer norm rather than an RMS norm */
    Ahead ahead[NORM_MAX_AHEAD]; /* Hopper starts to fetch these into L2 */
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
    bool tf32;               /* float32 factors may be rounded to 10 bits */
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

/* A TokenRule of runtime/options.h. */
typedef struct {
    float temperature, top_p, draw, penalty;
    int32_t top_k, first_seen, seen_count, is_scored;
} SampleRule;

typedef struct {
    int32_t token;
    float logit; /* the kernel's scratch memory */
} SeenToken;

/* Chooses a token for each row, and gives it a score as in ChosenToken. A penalty changes the logits meanwhile. */
typedef struct {
    ElementType type;
    int32_t rows, vocabulary;
    void *logits;
    int64_t row_stride;
    const SampleRule *rules;
    SeenToken *seen;
    int64_t *tokens;
    float *scores;
} SampleArgs;
DECLARE_KERNEL(sample, SampleArgs);

#endif
