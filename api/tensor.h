#ifndef API_TENSOR_H
#define API_TENSOR_H

#include "onnxfuse.h"
#include "runtime/session.h"

/* Checks all that a caller's description can get wrong. */
Status tensor_from_public(const OnnxFuseTensor *given, NamedTensor *tensor, Error *err);
/* The result points into `tensor`. */
OnnxFuseTensor tensor_to_public(const NamedTensor *tensor);

#endif
