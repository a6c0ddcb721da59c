#ifndef GRAPH_RECIPE_STEPS_H
#define GRAPH_RECIPE_STEPS_H

/* What the recipe*.c files share. */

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

/* `rows` runs of `width` elements, `stride` apart from the flat index `first` on. They go `pitch` bytes apart. */
typedef struct {
    int64_t first, stride, rows, width;
    uint8_t *out;
    size_t pitch;
} Block;

static inline bool is_stored(const Tensor *tensor)
{
    return tensor->data || tensor->recipe->step == STEP_MAPPED;
}

/* For both, `window` is NULL where the pages that are read are to stay. A block is never empty. */
const uint8_t *stored_bytes(const Tensor *tensor, size_t offset, size_t size, MappedWindow *window);
void read_block(const Tensor *tensor, Block block, MappedWindow *window);

#endif
