#ifndef RUNTIME_CPU_SIMD_MULTIPLY_H
#define RUNTIME_CPU_SIMD_MULTIPLY_H

#include "runtime/cpu/simd/vector.h"

/* In floats. A few rows of weights come from memory faster if they are asked for before their page is reached. */
enum { PREFETCH_DISTANCE = 1024, STREAM_PREFETCH_DISTANCE = 128 };

INLINE const float *vector_at(const float *panel, int64_t panel_stride, int vector)
{
    return panel + vector / PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES;
}

/* Each sum runs over the depth in order, so a row's result does not depend on the rows beside it. */
INLINE void multiply_tile(const PanelProduct *product, int64_t first_row, const int rows, const int vectors)
{
    const int64_t row_stride = product->left.row_stride, column_stride = product->left.column_stride;
    const int64_t result_stride = product->result_stride;
    const float *left = product->left.data + first_row * row_stride, *panel = product->panel;
    float *result = product->result + first_row * result_stride;
    const int64_t panel_stride = product->depth * PANEL_WIDTH;
    const int distance = vectors > PANEL_VECTORS ? STREAM_PREFETCH_DISTANCE : PREFETCH_DISTANCE;
    Floats sums[TILE_ROWS][STREAMED_PANELS * PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const float *start = product->accumulate ? result + i * result_stride : product->bias;
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] = start ? load(start + j * LANES) : splat(0);
    }
    for (int64_t k = product->depth; k > 0; k--, left += column_stride, panel += PANEL_WIDTH) {
        UNROLLED
        for (int j = 0; j < vectors; j++)
            if (j % PANEL_VECTORS * LANES % LINE_FLOATS == 0)
                __builtin_prefetch(vector_at(panel, panel_stride, j) + distance);
        UNROLLED
        for (int i = 0; i < rows; i++) {
            UNROLLED
            for (int j = 0; j < vectors; j++)
                sums[i][j] += left[i * row_stride] * load(vector_at(panel, panel_stride, j));
        }
    }
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int j = 0; j < vectors; j++)
            store(result + i * result_stride + j * LANES, sums[i][j]);
    }
}

INLINE void multiply_rows(const PanelProduct *product, const int vectors)
{
    int64_t row = 0;
    for (; row + TILE_ROWS <= product->rows; row += TILE_ROWS)
        multiply_tile(product, row, TILE_ROWS, vectors);
    UNROLLED
    for (int rows = 4; rows > 0; rows /= 2) {
        if (row + rows <= product->rows) {
            multiply_tile(product, row, rows, vectors);
            row += rows;
        }
    }
}

static void multiply_whole_vectors(const PanelProduct *product)
{
    if (product->columns > LANES)
        multiply_rows(product, PANEL_VECTORS);
    else
        multiply_rows(product, 1);
}

/* The last panel of a result goes through a tile of full width. */
static void multiply_ragged(const PanelProduct *product)
{
    float tile[TILE_ROWS][PANEL_WIDTH] = {0};
    size_t bytes = (size_t)product->columns * sizeof(float);
    PanelProduct part = *product;
    part.result = tile[0];
    part.result_stride = PANEL_WIDTH;
    part.accumulate = product->accumulate || product->bias;
    for (int64_t row = 0; row < product->rows; row += TILE_ROWS) {
        float *result = product->result + row * product->result_stride;
        part.rows = product->rows - row < TILE_ROWS ? product->rows - row : TILE_ROWS;
        part.left.data = product->left.data + row * product->left.row_stride;
        for (int64_t i = 0; part.accumulate && i < part.rows; i++)
            memcpy(tile[i], product->accumulate ? result + i * product->result_stride : product->bias, bytes);
        multiply_whole_vectors(&part);
        for (int64_t i = 0; i < part.rows; i++)
            memcpy(result + i * product->result_stride, tile[i], bytes);
    }
}

/* Takes groups of that many panels off the front. */
INLINE void stream_panels(PanelProduct *rest, const int rows, const int panels)
{
    for (; rest->rows == rows && rest->columns >= panels * PANEL_WIDTH; rest->columns -= panels * PANEL_WIDTH) {
        multiply_tile(rest, 0, rows, panels * PANEL_VECTORS);
        rest->panel += rest->depth * panels * PANEL_WIDTH;
        rest->result += panels * PANEL_WIDTH;
        rest->bias = rest->bias ? rest->bias + panels * PANEL_WIDTH : NULL;
    }
}

/* A few rows wait for memory, which is a quarter faster with several streams than with one. */
static void multiply_several_panels(PanelProduct rest)
{
    stream_panels(&rest, 1, STREAMED_PANELS);
    UNROLLED
    for (int rows = 1; rows <= FEW_ROWS; rows++)
        stream_panels(&rest, rows, 2);
    if (rest.columns)
        multiply_whole_vectors(&rest);
}

static void multiply(const PanelProduct *product)
{
    if (product->columns > PANEL_WIDTH)
        multiply_several_panels(*product);
    else if (product->columns % LANES)
        multiply_ragged(product);
    else
        multiply_whole_vectors(product);
}

#endif
