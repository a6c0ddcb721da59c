#ifndef OPS_WEIGHT_H
#define OPS_WEIGHT_H

/*
 * A stack of matrices by which rows are multiplied, in whatever format and order its file has it. A back end reads
 * this description alone, so a new way to spell a weight needs no new kernel.
 */

#include "graph/graph.h"

/* Numbers by expert, column, and place along the depth. Strides count numbers, and may be 0. */
typedef struct {
    const Tensor *tensor; /* NULL for none */
    int bits;             /* of each number, if the tensor's bytes hold several, low bits first; otherwise 0 */
    int64_t first, expert_stride, column_stride, depth_stride;
} WeightTable;

/* With codes, a column is cut into blocks along the depth, and weight = (code - zero) * scale within each. */
typedef struct {
    int64_t experts, columns, depth;
    int bits; /* of a code; 0 if the elements are floats */
    int64_t block_size;
    WeightTable elements, scales, zeros; /* without scales, all are 1 */
    int usual_zero;                      /* where there are no zeros */
    bool may_round_input;                /* to 8 bits, with a scale for each block */
} Weight;

typedef enum { ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_GELU, ACTIVATION_TANH_GELU, ACTIVATION_SILU } Activation;

/* A matrix of floats or integers of up to 8 bits, as [depth, columns] or its transpose. Codes get one block. */
Weight weight_of_matrix(const Tensor *matrix, bool by_columns);
/* A scalar, or one number for each column. `tensor` may be NULL. */
WeightTable table_by_column(const Tensor *tensor);
/* Every `step`th column from `first` on. */
Weight weight_columns(const Weight *weight, int64_t first, int64_t step, int64_t count);
WeightTable table_columns(WeightTable table, int64_t first, int64_t step);

int64_t weight_blocks(const Weight *weight);
bool weight_has_whole_zeros(const Weight *weight);
/* True if they differ only in their numbers. */
bool weights_are_alike(const Weight *a, const Weight *b);

/* Both make tensors resident by a copy in `arena`, so that nothing of the file stays in memory once that is gone. */
Status table_load(Arena *arena, WeightTable *table, Error *err);
Status weight_load(Arena *arena, Weight *weight, Error *err);

/* The rest need resident tensors. Signed codes and their zeros come back moved up from 0. */
float table_number(const WeightTable *table, int64_t expert, int64_t column, int64_t place);
float weight_scale(const Weight *weight, int64_t expert, int64_t column, int64_t block);
float weight_zero(const Weight *weight, int64_t expert, int64_t column, int64_t block);
void weight_read_codes(const Weight *weight, int64_t expert, int64_t column, uint8_t *codes);
void weight_read_column(const Weight *weight, int64_t expert, int64_t column, float *values);

/* Element `index` of unsigned codes that are packed into bytes, low bits first. */
static inline int packed_code(const uint8_t *codes, int64_t bits, int64_t index)
{
    enum { BYTE = 8 };
    const uint64_t bit = (uint64_t)(index * bits);
    return codes[bit / BYTE] >> (bit % BYTE) & ((1 << bits) - 1);
}

#endif
