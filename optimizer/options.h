#ifndef OPTIMIZER_OPTIONS_H
#define OPTIMIZER_OPTIONS_H

#include "graph/dtype.h"

#include <stdio.h>

typedef enum { TARGET_BUNDLED, TARGET_ORT_CUDA, TARGET_ORT_CPU, TARGET_ONNX } Target;

typedef enum { PASS_ATTENTION, PASS_QKV, PASS_ROTARY, PASS_PADDING, PASS_NORMS, PASS_COUNT } Pass;

enum { DEFAULT_MAX_POSITIONS = 131072 };

typedef struct {
    Target target;
    DType dtype;           /* DTYPE_UNKNOWN keeps the model's */
    int64_t max_positions; /* rows of a rotary table */
    bool skip[PASS_COUNT];
    bool remove_padding; /* also for the targets that have no packed attention */
    FILE *dump;          /* gets the graph after each pass; may be NULL */
} FuseOptions;

#endif
