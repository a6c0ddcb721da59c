#ifndef RUNTIME_CPU_BLAS_H
#define RUNTIME_CPU_BLAS_H

/* OpenBLAS, opened at first need. The back end works without it. */

#include "runtime/cpu/simd.h"

typedef struct {
    bool tried;
    void (*sgemm)(int order, int transpose_a, int transpose_b, int rows, int columns, int depth, float alpha,
                  const float *a, int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride);
} Blas;

/* True if the library is there. It then computes on the calling thread alone. */
bool blas_open(Blas *blas);
/* True if the matrix has adjacent rows or columns, and sizes of 32 bits. */
bool blas_takes(Matrix matrix, int64_t rows, int64_t columns);

typedef struct {
    int64_t rows, columns, depth;
    float alpha;
    Matrix left, right;
    float *result; /* dense */
} BlasProduct;

void blas_multiply(const Blas *blas, const BlasProduct *product);

#endif
