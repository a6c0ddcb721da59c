#ifndef OPS_WALK_H
#define OPS_WALK_H

/* Steps through several strided arrays together, one innermost row at a time. */

#include "graph/tensor.h"

enum { MAX_WALK_RANK = 2 * MAX_RANK, MAX_WALKERS = 4 };

/* Where an array's elements lie, counted in elements, over the shape being walked. */
typedef struct {
    int64_t offset;
    int64_t strides[MAX_WALK_RANK];
} Layout;

Layout dense_layout(int rank, const int64_t *dims);
/* A dense array, broadcast to a shape of rank `to_rank`. */
Layout broadcast_layout(int rank, const int64_t *dims, int to_rank);

typedef struct {
    int64_t length;                             /* of every row */
    int64_t at[MAX_WALKERS], step[MAX_WALKERS]; /* of each array within the current row */
    /* The rest is private. */
    int rank, count;
    int64_t rows, row;
    int64_t dims[MAX_WALK_RANK], index[MAX_WALK_RANK], strides[MAX_WALK_RANK][MAX_WALKERS];
} Walk;

/* Joins the axes that all the arrays step through evenly, so that rows are long. Then: `while (walk_next(&walk))`. */
void walk_start(Walk *walk, int rank, const int64_t *dims, int count, const Layout *layouts);
bool walk_next(Walk *walk);

/* Copies a box of elements between two tensors of one type. */
void copy_box(int rank, const int64_t *dims, const Tensor *source, Layout from, Tensor *target, Layout to);
/* Fills all of `target`, taken to have this shape. */
void copy_dense(int rank, const int64_t *dims, const Tensor *source, Layout from, Tensor *target);
/* Axis i of `target` is axis order[i] of `source`. Sets its shape. */
void copy_permuted(const Tensor *source, const int *order, Tensor *target);

/* Counts a multi-index up in row-major order. False once it has wrapped around to zeros. */
bool next_index(int rank, const int64_t *dims, int64_t *index);

#endif
