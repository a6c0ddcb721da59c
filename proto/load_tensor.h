#ifndef PROTO_LOAD_TENSOR_H
#define PROTO_LOAD_TENSOR_H

#include "proto/source.h"

/* Larger tensors stay in their file, and are written to the data file if there is one. */
enum { SMALL_TENSOR_BYTES = 1024 };

/* Both take a message that wire_check has passed. The tensor and its name go into the source's arena. */
Status load_tensor(Source *source, Span message, const char **name, const Tensor **tensor, Error *err);
/* The result is dense. */
Status load_sparse_tensor(Source *source, Span message, const char **name, const Tensor **tensor, Error *err);

/* Sets a tensor's shape from a file's list of sizes. */
Status load_shape(Arena *scratch, size_t rank, const int64_t *dims, Tensor *tensor, Error *err);

#endif
