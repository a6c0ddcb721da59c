#ifndef RUNTIME_GPU_LAUNCHES_WEIGHTS_H
#define RUNTIME_GPU_LAUNCHES_WEIGHTS_H

/* Puts weights on the device in the order that the kernels read them. Each is made once, and leaves no other copy. */

#include "kernels/coded/arguments.h"
#include "ops/weight.h"
#include "runtime/gpu_launches/lower.h"

MapOperation map_operation_of(Activation activation);

/* NULL, or what the kernels lack for it. */
const char *gpu_lacks_format(const Weight *weight);

/* One weight, or a gate and its up projection. */
typedef struct {
    const Weight *parts;
    int part_count;
    DType dtype;      /* that it is multiplied in */
    bool is_unscaled; /* its scales are left to the caller, so that its numbers are exact */
    /* NULL, or the constant that holds the first part's elements: floats that lie as they should are then shared. */
    const View *constant;
} WeightOrder;

Status gpu_store_weight(const Call *call, WeightOrder order, StoredWeight *stored);
/* A constant of [experts, parts, columns] from a table for each part, which gives 1 where it has no tensor. */
Status gpu_join_tables(const Call *call, const WeightTable *tables, const StoredWeight *like, int64_t experts,
                       DType dtype, View *joined);

bool gpu_can_tile(const Gpu *gpu, const StoredWeight *weight);

/* Of one expert, as floats of [parts * columns, depth]. Codes are unpacked for this step. */
Status gpu_weight_matrix(const Call *call, const StoredWeight *stored, DType dtype, View *matrix);

#endif
