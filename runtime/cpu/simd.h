#ifndef RUNTIME_CPU_SIMD_H
#define RUNTIME_CPU_SIMD_H

/*
 * The inner loops, on float32. They are written once, in runtime/cpu/simd/, and compiled for each instruction set.
 * Strides count elements, and no pointer need be aligned to a vector.
 */

#include "graph/dtype.h"

enum { WIDEST_PANEL = 32, FEW_ROWS = 3, STREAMED_PANELS = 4, SMALLEST_BYTE_BLOCK = 16 };

typedef struct {
    const float *data;
    int64_t row_stride, column_stride;
} Matrix;

/* result = left * panel, plus the bias or what `result` held. */
typedef struct {
    int64_t rows, depth, columns; /* at most Simd.panel_width columns; for FEW_ROWS also several whole panels */
    Matrix left;
    const float *panel; /* [panels, depth, panel_width] */
    float *result;
    int64_t result_stride;
    const float *bias; /* for each column, or NULL */
    bool accumulate;
} PanelProduct;

/* A panel of quantised weights, in whole blocks. Each is (code - zero) * scale, and its code is unsigned. */
typedef struct {
    uint32_t *words;       /* [depth * bits / 32, panel_width]: each has neighbours along the depth, at code_shift */
    float *scales, *zeros; /* [blocks, panel_width]; without zeros, each is `usual_zero` */
    uint32_t *totals;      /* where there is one block: of each column's codes less their zero */
    uint32_t *bases;       /* likewise: see base_of_codes */
    float usual_zero;
    int bits;           /* 4 or 8 */
    int64_t block_size; /* a multiple of SMALLEST_BYTE_BLOCK */
} CodedPanel;

enum { NO_BASE = 1 };

/* A column's least code, in each byte of a word, if two products of the rest by bytes fit 16 bits. Otherwise NO_BASE.
 */
static inline uint32_t base_of_codes(int least, int largest)
{
    enum { WIDEST_RANGE = 128, EACH_BYTE = 0x01010101 };
    return largest - least <= WIDEST_RANGE ? (uint32_t)least * EACH_BYTE : NO_BASE;
}

/* A word's low nibbles come first, so that one mask gives four neighbours as bytes. */
static inline int code_shift(int place, int bits)
{
    enum { BYTES = 4, BYTE_BITS = 8 };
    return place % BYTES * BYTE_BITS + place / BYTES * bits;
}

/* x = (byte - zero) * scale */
typedef struct {
    float scale;
    int32_t zero;
    bool is_signed;
} ByteScale;

/* With the sum of its bytes. */
typedef struct {
    float scale;
    union {
        int32_t total; /* of given bytes */
        float real_total;
    };
} ByteBlock;

/* Rows of signed bytes, in the blocks of a CodedPanel. */
typedef struct {
    int64_t depth, blocks;
    int8_t *codes;        /* each row takes depth * Simd.byte_planes */
    ByteBlock *of_blocks; /* [rows, blocks] */
    bool is_given;        /* as bytes, with one block and this zero point, rather than rounded from floats */
    int32_t zero;
} ByteRows;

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

/* The same step for one query, with its two products. */
typedef struct {
    const float *query;  /* scaled */
    Matrix keys, values; /* `count` rows of adjacent channels */
    int64_t count, head_size, value_size;
    float softcap;
    const float *terms;
    float *scores; /* room for `count`, rounded up to whole vectors */
    float *maximum, *total, *output;
} LoneStep;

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
    int lanes, panel_width, tile_rows, byte_planes;
    void (*multiply)(const PanelProduct *product);
    /* `depth` rows from `first` on, both rounded up to whole words. */
    void (*dequantize)(const CodedPanel *panel, int64_t first, int64_t depth, float *target);
    /* These two fill a panel's whole width, and need a bias. This takes FEW_ROWS or fewer, of whole words and dense. */
    void (*multiply_coded)(const PanelProduct *product, const CodedPanel *panel);
    void (*multiply_bytes)(const PanelProduct *product, const ByteRows *left, const CodedPanel *panel);
    /* Both fill one of the rows from `count` elements. */
    void (*take_row)(const void *source, int64_t count, ByteScale by, const ByteRows *rows, int64_t row);
    void (*round_row)(const float *source, int64_t count, const ByteRows *rows, int64_t row);
    /* The least and the largest so far, which start at 0. NaN does not count. */
    void (*widen_range)(const float *source, int64_t count, float range[2]);
    void (*to_bytes)(const float *source, ByteScale by, void *target, int64_t count);
    void (*from_bytes)(const void *source, ByteScale by, float *target, int64_t count);
    void (*softmax_step)(const SoftmaxStep *step);
    void (*lone_step)(const LoneStep *step);
    void (*softmax)(const float *source, float *target, int64_t count);
    /* NaN if there is one. */
    float (*largest)(const float *source, int64_t count);
    /* exp((x - largest) / temperature). Returns their sum. */
    float (*weigh)(const float *source, float largest, float temperature, float *target, int64_t count);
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

extern const Simd simd_avx512_vnni, simd_avx512, simd_avx2_vnni, simd_avx2, simd_baseline;

#endif
