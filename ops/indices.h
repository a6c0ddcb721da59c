#ifndef OPS_INDICES_H
#define OPS_INDICES_H

/* What gathering and scattering share: turning indices into checked flat offsets into input 0. */

#include "ops/eval.h"

/* Makes an index that may count from the end count from the front, or refuses it. */
Status resolve_index(const Eval *eval, int64_t size, int64_t *index);

/* `count` blocks of `block` elements each. */
typedef struct {
    int64_t count, block;
    int64_t *offsets;
} Places;

/* One element for each of the indices in input 1, which replaces its own position along the attribute "axis". */
Status check_element_indices(const Infer *infer);
Status element_places(Eval *eval, Places *places);

/* One block for each tuple along the last axis of input 1. The shape is that of all blocks together. */
Status infer_tuple_shape(Infer *infer, int64_t batch_axes);
Status tuple_places(Eval *eval, int batch_axes, Places *places);

#endif
