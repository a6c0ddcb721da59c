#ifndef TESTS_UNIT_RUNTIME_SCRIPT_H
#define TESTS_UNIT_RUNTIME_SCRIPT_H

/*
 * A model and its inputs from a line of text. Statements end with ';', and the last one's results are the outputs:
 *
 *     x input float 2x3; i constant int64 2 0,-1; y Gather x i axis=1
 *
 * An input or constant has a type, a shape (or "scalar") and optionally values, which repeat. `float` is the type that
 * the caller names. Floats and codes without values are random, and exact in every type. "ms." before an operator means
 * com.microsoft, '-' is an input or output left out, and an attribute with a '.' is a float, with a ',' a list,
 * and in quotes a string. The value "lowest" is that of the type, and @KEY=VALUE is a node's metadata.
 * A last statement such as "y,k outputs" names other outputs.
 */

#include "runtime/session.h"
#include "tests/unit/suite.h"

typedef struct {
    Model *model;
    VECTOR(NamedTensor) inputs;
} Script;

/* Lives in `arena`. */
Script script_build(Arena *arena, const char *text, DType floats);
/* The same numbers as with `floats`, held and computed with in float32. */
Script script_build_widened(Arena *arena, const char *text, DType floats);
Run script_run(const Script *script);

#define ASSERT_RUNS(step, err) ck_assert_msg((step) == OK, "%s", (err)->message)

#endif
