#ifndef OPS_WINDOW_H
#define OPS_WINDOW_H

/* The sliding window of convolutions and pools, over the spatial axes of an [N, C, ...] tensor. */

#include "ops/infer.h"

enum { BATCH_AXIS, CHANNEL_AXIS, FIRST_SPATIAL_AXIS, MAX_SPATIAL_RANK = MAX_RANK - FIRST_SPATIAL_AXIS };

/*
 * Tap t of output position p reads the input at p * stride + t * dilation - pad_before. For ConvTranspose, input
 * position p writes there in the output.
 */
typedef struct {
    int rank;
    int64_t kernel[MAX_SPATIAL_RANK], strides[MAX_SPATIAL_RANK], dilations[MAX_SPATIAL_RANK];
    int64_t pad_before[MAX_SPATIAL_RANK], pad_after[MAX_SPATIAL_RANK]; /* with auto_pad, only for constant sizes */
    Dim output[MAX_SPATIAL_RANK];
} Window;

/* Reads and checks the attributes against input 0. `weights` gives the kernel's size, and is NULL for a pool. */
Status read_window(const Infer *infer, const Type *weights, Window *window);
/* Gives output 0 the input's batch, these channels and the window's positions. */
void set_windowed_shape(Infer *infer, const Window *window, Dim channels);

/* A `depends` for convolutions and pools. They keep rows apart, and the axes along which the window is one element. */
void depends_on_window(const Link *link, Dependence *on);

/* The steps i in [*first, *end), out of `count`, for which start + i * step lies in [0, size). */
void steps_inside(int64_t start, int64_t step, int64_t count, int64_t size, int64_t *first, int64_t *end);

/* Gives output 0 the shape of a convolution, whose weights and bias are these inputs. */
Status infer_convolution(Infer *infer, int weights, int bias);
/* Computes one in float64. The types may differ, and `bias` may be NULL. */
Status convolve(Eval *eval, const Tensor *input, const Tensor *weights, const Tensor *bias, Tensor *out);

#endif
