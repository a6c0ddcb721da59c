#ifndef RUNTIME_CPU_PRODUCT_H
#define RUNTIME_CPU_PRODUCT_H

/* Matrix products, tiled and shared among the threads. */

#include "runtime/cpu/panels.h"

typedef struct {
    int64_t batch, rows, columns, depth;
    Matrix left;
    const int64_t *left_offsets; /* of each matrix; NULL if there is one */
    Panels right;
    const float *bias;     /* for each column, or NULL */
    Unary finish;          /* applied next, while the result is still in the cache */
    float alpha;           /* its parameter */
    float *result;         /* dense */
    const ByteRows *bytes; /* NULL, or takes the place of `left` beside coded weights */
    Panels up;             /* if it can be read, a second right side: its product multiplies the finished one */
    const float *up_bias;
    const float *residual; /* like the result and added last, or NULL */
} Product;

Unary unary_of(Activation activation);

/* Coded weights that allow it get dense rows rounded to bytes. */
Status product_run(const Call *call, const Product *product);

/* Of a view's last axis, with all its other axes as rows, by `columns` columns. The caller sets the rest. */
Status product_of_rows(const Call *call, const View *left, int64_t columns, Product *product);
/* Runs it into the call's first output. */
Status product_to_output(const Call *call, Product *product);

#endif
