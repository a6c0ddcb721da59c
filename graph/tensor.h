#ifndef GRAPH_TENSOR_H
#define GRAPH_TENSOR_H

#include "graph/arena.h"
#include "graph/dtype.h"

enum { MAX_RANK = 8 };

typedef struct Recipe Recipe;

/*
 * Elements in row-major order. A tensor is *resident* when `data` holds them, aligned and in memory. Weights are not:
 * their `recipe` says how to get them from a mapped file or from other tensors (see recipe.h).
 */
typedef struct Tensor {
    DType dtype;
    int rank;
    int64_t dims[MAX_RANK];
    void *data;
    const Recipe *recipe;
    const void *extras; /* what the file said beyond these fields; only proto/ looks inside */
} Tensor;

/* False if a size is negative, or the elements' bits would overflow. Every tensor's shape has passed this. */
bool shape_is_sane(int rank, const int64_t *dims);
int64_t shape_count(int rank, const int64_t *dims);
/* "[2, 3]", for messages. */
const char *shape_format(Arena *arena, int rank, const int64_t *dims);

int64_t tensor_count(const Tensor *tensor);
size_t tensor_bytes(const Tensor *tensor);
bool tensor_same_shape(const Tensor *a, const Tensor *b);

/* Gives a tensor whose type and shape are set its memory, not zeroed. Refuses what this machine cannot hold. */
Status tensor_allocate(Arena *arena, Tensor *tensor, Error *err);
/* The same, with the elements of a resident tensor. */
Status tensor_copy(Arena *arena, const Tensor *source, Tensor *copy, Error *err);
/* For small tensors of our own making. `data` is copied; NULL gives zeros. */
Tensor *tensor_create(Arena *arena, DType dtype, int rank, const int64_t *dims, const void *data);

/* One element of any tensor of numbers, resident or not, by flat index. */
double tensor_double(const Tensor *tensor, int64_t index);
int64_t tensor_integer(const Tensor *tensor, int64_t index);

#endif
