#ifndef RUNTIME_CPU_SIMD_H
#define RUNTIME_CPU_SIMD_H

/*
 * The inner loops, on float32. They are written once, in runtime/cpu/simd/, and compiled for each instruction set.
 * Strides count elements, and no pointer need be aligned to a vector.
 */

#include "graph/dtype.h"

enum { WIDEST_PANEL = 32 };

typedef struct {
    const float *data;
    int64_t row_stride, column_stride;
} Matrix;

/* result = left * panel, plus the bias or what `result` held. */
typedef struct {
    int64_t rows, depth, columns; /* at most Simd.panel_width columns */
    Matrix left;
    const float *panel; /* [depth, panel_width] */
    float *result;
    int64_t result_stride;
    const float *bias; /* for each column, or NULL */
    bool accumulate;
} PanelProduct;

/* One step of an online softmax. Each column is a query: all arrays have Simd.panel_width columns. */
typedef struct {
    float *scores; /* [keys, width]; they become weights, relative to the new maximum */
    int32_t first_key;
    int64_t keys, columns;
    float softcap;
    const float *terms; /* added after the softcap: NULL, [keys, width], or [keys] if they are shared */
    bool terms_are_shared;
    const int32_t *begin, *end; /* the keys that each query sees; NULL if each sees all */
    float *maximum, *total;
    float *output; /* [value_size, width]; rescaled to the new maximum */
    int64_t value_size;
} SoftmaxStep;

typedef enum {
    UNARY_IDENTITY,
    UNARY_SCALE, /* alpha * x */
    UNARY_SQUARE,
    UNARY_RELU,
    UNARY_SIGMOID,
    UNARY_TANH,
    UNARY_ERF,
    UNARY_GELU,
    UNARY_TANH_GELU,
    UNARY_SWISH, /* x * sigmoid(alpha * x) */
} Unary;

typedef enum { BINARY_ADD, BINARY_SUBTRACT, BINARY_MULTIPLY, BINARY_DIVIDE } Binary;

typedef struct {
    int64_t width;
    bool centered; /* LayerNorm rather than RMSNorm */
    float epsilon;
    const float *gamma, *beta; /* beta may be NULL */
} RowNorm;

/* Sources and targets may be the same array, where their types allow. */
typedef struct {
    const char *name;
    int lanes, panel_width, tile_rows;
    void (*multiply)(const PanelProduct *product);
    /* target[i, j] = (codes[i, j] - zeros[j]) * scales[j], for `depth` rows of a panel. */
    void (*dequantize)(const uint8_t *codes, const float *zeros, const float *scales, int64_t depth, float *target);
    void (*softmax_step)(const SoftmaxStep *step);
    void (*softmax)(const float *source, float *target, int64_t count);
    void (*normalize)(const RowNorm *norm, const float *source, float *target);
    void (*unary)(Unary operation, float alpha, const float *source, float *target, int64_t count);
    void (*binary)(Binary operation, const float *a, const float *b, float *target, int64_t count);
    void (*select)(const float *condition, const float *chosen, const float *otherwise, float *target, int64_t count);
    void (*fill)(float value, float *target, int64_t count);
    void (*widen)(DType from, const void *source, float *target, int64_t count);
    void (*narrow)(const float *source, DType to, void *target, int64_t count);
} Simd;

/* Those that this processor can run, the fastest first; NULL past the last. */
const Simd *simd_available(size_t index);

extern const Simd simd_avx512, simd_avx2, simd_baseline;

#endif
