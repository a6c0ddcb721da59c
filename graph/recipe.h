#ifndef GRAPH_RECIPE_H
#define GRAPH_RECIPE_H

/*
 * Tensors that are described instead of stored, so that a model of any size is rewritten in little memory. Making
 * one costs no time and reads no data. A step that would change nothing returns its source.
 */

#include "graph/mapping.h"
#include "graph/tensor.h"

/* Bytes that outlive the tensor and never change, at any alignment. */
Tensor *tensor_mapped(Arena *arena, DType dtype, int rank, const int64_t *dims, const void *bytes);
/* The same for bytes in a file, whose pages can be given back after use. */
Tensor *tensor_in_file(Arena *arena, DType dtype, int rank, const int64_t *dims, const Mapping *file, size_t offset);

const Tensor *tensor_reshaped(Arena *arena, const Tensor *source, int rank, const int64_t *dims);
/* The rest need elements of whole bytes. This one takes a matrix. */
const Tensor *tensor_transposed(Arena *arena, const Tensor *source);
const Tensor *tensor_converted(Arena *arena, const Tensor *source, DType dtype);
/* The parts agree in type and in every other axis. */
const Tensor *tensor_concatenated(Arena *arena, const Tensor *const *parts, int count, int axis);
/* The slices `indices` along an axis, all within range. The indices are copied. */
const Tensor *tensor_gathered(Arena *arena, const Tensor *source, int axis, const int64_t *indices, int64_t count);
/* Zeros, but for `values` at the flat indices `places`, which ascend and are kept, not copied. */
const Tensor *tensor_scattered(Arena *arena, const Tensor *values, const int64_t *places, int rank,
                               const int64_t *dims);

/* Copies `count` elements of any tensor, from the flat index `first` on. */
void tensor_read(const Tensor *tensor, int64_t first, int64_t count, void *out);

/* Hands all the bytes to `sink` in order, a few megabytes at a time, and lets go of the mapped pages behind it. */
typedef Status TensorSink(void *context, const void *bytes, size_t size, Error *err);
Status tensor_stream(Arena *scratch, const Tensor *tensor, TensorSink *sink, void *context, Error *err);
/* The same, in whatever order is fastest: a large transposed matrix comes many times sooner in tiles than in rows. */
typedef Status PlacedSink(void *context, size_t offset, const void *bytes, size_t size, Error *err);
Status tensor_stream_placed(Arena *scratch, const Tensor *tensor, PlacedSink *sink, void *context, Error *err);

/* The same elements with `data` set. Aligned mapped bytes are used where they lie, and are read-only. */
Status tensor_make_resident(Arena *arena, const Tensor *tensor, const Tensor **resident, Error *err);

/* True if both surely hold the same: resident ones by their bytes, others by being made the same way. */
bool tensor_same(const Tensor *a, const Tensor *b);
/* Equal for tensors that are the same. */
uint64_t tensor_hash(const Tensor *tensor);

#endif
