#ifndef PROTO_NPY_H
#define PROTO_NPY_H

/* NumPy's .npy format. */

#include "graph/mapping.h"
#include "graph/tensor.h"

bool npy_recognise(const Mapping *file);
/* Any header version, byte order and axis order. The tensor is resident, and does not point into the file. */
Status npy_read(Arena *arena, const Mapping *file, const Tensor **tensor, Error *err);
/* What precedes the elements. NumPy has no bfloat16, so that is for the caller to widen. */
Status npy_header(Arena *arena, const Tensor *tensor, const char **header, size_t *size, Error *err);

#endif
