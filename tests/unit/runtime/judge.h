#ifndef TESTS_UNIT_RUNTIME_JUDGE_H
#define TESTS_UNIT_RUNTIME_JUDGE_H

/* Holds a result to a small multiple of the error that the CPU's run of the same script, in the same type, has. */

#include "tests/unit/runtime/script.h"

typedef struct {
    RunResult exact; /* in float32 */
    RunResult plain; /* in the type under test */
} Judge;

Judge judge_open(Arena *arena, const char *script, DType floats);
/* The largest error or the mean one, whichever is worse, as a share of its bound. It must not exceed 1. */
double judge_output(const Judge *judge, size_t index, const Tensor *actual);

#endif
