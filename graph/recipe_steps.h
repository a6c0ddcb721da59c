#ifndef GRAPH_RECIPE_STEPS_H
#define GRAPH_RECIPE_STEPS_H

/* What recipe.c builds and recipe_read.c follows. */

#include "graph/recipe.h"

typedef enum { STEP_MAPPED, STEP_CONVERT, STEP_TRANSPOSE, STEP_CONCATENATE, STEP_GATHER, STEP_SCATTER } Step;

/*
 * A step that moves elements sees its result and its sources as matrices, whose rows are the axes before the one it
 * works on. It keeps their measures itself, so that a reshaped tensor can share the recipe.
 */
struct Recipe {
    Step step;
    int depth; /* the most steps between here and stored bytes */
    uint64_t hash;
    const uint8_t *bytes;
    const Mapping *file; /* that holds `bytes`, or NULL */
    const Tensor *const *sources;
    int source_count;
    int64_t rows, columns;
    const int64_t *indices; /* each picks `slice` columns of the source, or places one element of it */
    int64_t slice;
};

#endif
