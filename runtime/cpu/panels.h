#ifndef RUNTIME_CPU_PANELS_H
#define RUNTIME_CPU_PANELS_H

/*
 * The right side of a product is read in panels: a few columns, row by row, as floats. Weights are laid out that way
 * once, in their own element type. Anything else is gathered as it is needed.
 */

#include "ops/weight.h"
#include "runtime/cpu/state.h"

/* The most rows that are read at once. */
enum { PANEL_DEPTH = 256 };

typedef struct {
    int64_t batch;
    int64_t first_depth, depth;
    int64_t first_column, columns;
} PanelPlace;

typedef struct {
    CodedPanel first; /* the others follow it in each array */
    int64_t depth, blocks;
    bool may_round_input;
} CodedWeights;

CodedPanel coded_panel(const CodedWeights *weights, int64_t first_column);

typedef struct {
    /* Gives [depth, panel_width] floats, where they lie or else in `buffer`. Columns past the last are finite. */
    const float *(*read)(const void *source, const Simd *simd, PanelPlace place, float *buffer);
    const void *source;
    const CodedWeights *coded; /* NULL for floats */
    const float *packed;       /* [panels, depth, panel_width], if they all lie so */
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

/* One Panels for each expert, packed once for all sessions of the model. Floats are packed once for all their readers.
 */
Status weight_panels(const Call *call, const Weight *weight, Panels *panels);
/* `matrix` is input `index`, perhaps transposed. A constant is packed as a weight is. */
Status matrix_panels(const Call *call, int index, const View *matrix, Panels *panels);

#endif
