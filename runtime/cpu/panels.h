#ifndef RUNTIME_CPU_PANELS_H
#define RUNTIME_CPU_PANELS_H

/*
 * The right side of a product is read in panels: a few columns, row by row, as floats. Weights are laid out that way
 * once, in their own element type. Anything else is gathered as it is needed.
 */

#include "runtime/cpu/state.h"

/* The most rows that are read at once. So many products of two bytes still add up exactly in a float. */
enum { PANEL_DEPTH = 256 };

typedef struct {
    int64_t batch;
    int64_t first_depth, depth;
    int64_t first_column, columns;
} PanelPlace;

typedef struct {
    /* Gives [depth, panel_width] floats, where they lie or else in `buffer`. Columns past the last are finite. */
    const float *(*read)(const void *source, const Simd *simd, PanelPlace place, float *buffer);
    const void *source;
} Panels;

/* Matrices of one shape within a view. */
typedef struct {
    Tensor elements; /* only its type and data count */
    int64_t depth_stride, column_stride;
    const int64_t *offsets; /* of each matrix; NULL if there is one */
} StridedMatrices;

/* The last two axes. */
StridedMatrices strided_matrices(const View *view);
Panels strided_panels(const StridedMatrices *matrices);

/* The constant that a value is, or is a Transpose of; otherwise NULL. */
const Tensor *weight_behind(const Value *value);
/* True if this input is absent or the same matrix in every run. */
bool is_fixed_input(const Call *call, int index);
/* `matrix` is input `index`, perhaps transposed. If that is fixed, it is packed once for all its readers. */
Status matrix_panels(const Call *call, int index, const View *matrix, Panels *panels);

/* Weights of one byte each. A column is cut into blocks, in which weight = (code - zero) * scale. */
typedef struct {
    int64_t depth, columns, block_size, blocks;
    int width;
    uint8_t *codes;
    float *zeros, *scales;
} CodedWeights;

/* Makes zeroed room in the call's lasting arena, for weights whose first three fields are set. */
Status coded_weights_allocate(const Call *call, CodedWeights *weights);
/* A column's codes lie `width` apart. */
uint8_t *coded_column(const CodedWeights *weights, int64_t column);
void set_coded_block(const CodedWeights *weights, int64_t column, int64_t block, float zero, float scale);
Panels coded_panels(const CodedWeights *weights);

#endif
