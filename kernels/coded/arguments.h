/* The arguments of the kernels for quantised weights and for experts. */
#ifndef KERNELS_CODED_ARGUMENTS_H
#define KERNELS_CODED_ARGUMENTS_H

#include "kernels/arguments.h"

enum { RECORD_COLUMNS = 16, PAIR_COLUMNS = 2 * RECORD_COLUMNS, RECORD_DEPTH = 64, SHORTEST_GROUP = 16 };

/*
 * Floats lie as [experts, parts, columns, depth]. Codes lie in records, as [experts, pairs, chunks of the depth, 2].
 * A pair is a tile of a gate's columns and the same of its up projection, or else two tiles that follow each other.
 * A record has its codes, its scales and perhaps its offsets: weight = (code - middle) * scale + offset.
 */
typedef struct {
    void *data;
    ElementType type; /* of floats, scales and offsets */
    int32_t bits;     /* 4 or 8, or 0 for floats */
    int32_t groups;   /* of each column in a record, with a scale each: 1, 2 or 4 */
    int32_t has_offsets;
    int32_t parts; /* 2 for a gate and its up projection, and otherwise 1 */
    int32_t columns, depth;
    int32_t record_bytes;
    int64_t expert_bytes;
} StoredWeight;

/* A WeightTable of ops/weight.h. */
typedef struct {
    const void *data; /* NULL for none */
    ElementType type; /* if `bits` is 0 */
    int32_t bits, sign;
    int64_t first, expert_stride, column_stride, depth_stride;
} CodeTable;

/* Writes the records of one part, from tables as a file has them. Without scales, all are 1. */
typedef struct {
    StoredWeight weight;
    int32_t experts, part;
    CodeTable codes, scales, zeros;
    int32_t block_size, usual_zero;
} PackArgs;
DECLARE_KERNEL(pack, PackArgs);

/* Makes floats of codes: [parts, columns, depth], or the columns that `indices` names. */
typedef struct {
    StoredWeight weight;
    const void *indices; /* NULL for all */
    int64_t count;
    const char *node; /* a label to report a bad index with */
    int32_t wide_indices;
    ElementType output_type;
    void *output;
} UnpackArgs;
DECLARE_KERNEL(unpack, UnpackArgs);

/* Some of the picks that chose one expert. A pick is token * chosen + rank. */
typedef struct {
    int32_t expert, first, count;
} ExpertGroup;

enum { NARROW_ROWS = 8, WIDE_ROWS = 32, TILED_ROWS = 128, MOST_STAGED_BYTES = 32 << 10 };

/*
 * A few rows times a weight, which streams once for each group of rows:
 *     output = activation(min(gate, limit)) * (clamp(up, limit) + beta) + residual
 * `depth` is a multiple of VECTOR_LENGTH and the input is aligned. Without experts, the weight is read before the
 * previous kernel has ended.
 */
typedef struct {
    StoredWeight weight;
    int32_t rows;
    int32_t group_rows;     /* NARROW_ROWS or, but for float32, WIDE_ROWS */
    const void *input;      /* of the weight's type */
    const void *norm_scale; /* for an RMS norm first; only on up to NARROW_ROWS rows within MOST_STAGED_BYTES */
    float epsilon;
    const float *column_scales, *input_scale; /* both multiply the sums; NULL, or the second is */
    const void *bias;                         /* [experts, parts, columns], or NULL */
    MapOperation activation;
    float alpha, beta, limit; /* SiLU is x * sigmoid(alpha * x) */
    ElementType output_type;  /* also of the bias and the residual */
    const void *residual;
    void *output;
    /* With experts, each pick has a row of the output, and `picks_in_row` of them share one of the input. */
    const ExpertGroup *groups;
    const int32_t *picks;
    int32_t group_count, picks_in_row;
} LinearArgs;
DECLARE_KERNEL(skinny, LinearArgs);
/*
 * The same for any number of rows, on Hopper. It takes halves, aligned rows of whole vectors and no norm. With experts,
 * `group_rows` is a power of two from WIDE_ROWS to TILED_ROWS. The input then
 * has a row for each pick, in the order of the groups, and so has the output if `picks` is NULL.
 */
DECLARE_KERNEL(tiled, LinearArgs);

enum { MOST_EXPERTS = 8192 };

/* Chooses each token's experts as route_token of ops/microsoft/experts.h does, and sorts the picks into groups. */
typedef struct {
    ElementType type;
    int32_t tokens, experts, chosen;
    bool normalizes;
    const void *logits, *mixing; /* the second may be NULL */
    float *shares;               /* by pick */
    int32_t *choices;            /* room for each pick's expert */
    int32_t *picks;
    int32_t *pickers;    /* NULL, or gets the token of each of `picks` */
    ExpertGroup *groups; /* those that are left over get a count of 0 */
    int32_t group_count, group_rows;
} RouteArgs;
DECLARE_KERNEL(route, RouteArgs);

/* Adds up each token's `chosen` rows, each times its share. */
typedef struct {
    ElementType type;
    int32_t tokens, chosen, width;
    const void *rows;
    const float *shares;
    void *output;
} MixArgs;
DECLARE_KERNEL(mix, MixArgs);

enum { RANGE_PARTS = 256 };

/* DynamicQuantizeLinear. */
typedef struct {
    const float *input;
    int64_t count;
    float *ranges; /* room for two in each part */
    uint8_t *codes, *zero;
    float *scale;
} RoundingArgs;
DECLARE_KERNEL(rounding, RoundingArgs);

#endif
