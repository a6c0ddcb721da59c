#ifndef RUNTIME_CPU_FLOATS_H
#define RUNTIME_CPU_FLOATS_H

/* The kernels compute in float32 on dense runs. These bring any view to that form and back, copying only if needed. */

#include "runtime/cpu/state.h"

/* float16, bfloat16 and float32. */
bool computes_as_float(DType dtype);
/* A Kernel's `accepts`: the first input and the first output have such a type. */
bool accepts_floats(const Call *call);

typedef struct {
    const Simd *simd;
    Tensor elements; /* only its type and data count */
    int rank;        /* axes that lie end to end are joined; there is at least one */
    int64_t dims[MAX_RANK], strides[MAX_RANK];
} FloatReader;

/* Reads `view` as if broadcast to the shape of `shape`. */
FloatReader float_reader(const Simd *simd, const View *view, const View *shape);
/* Elements from the flat index `first` on: where they lie, or else in `buffer`. */
const float *reader_run(const FloatReader *reader, int64_t first, int64_t count, float *buffer);

/* Where to compute a run of a dense view's elements: in place, or else in `buffer`. Then call writer_end. */
float *writer_begin(const View *target, int64_t first, float *buffer);
void writer_end(const Simd *simd, const View *target, int64_t first, int64_t count, const float *values);

/* All of a view, dense. NULL as for cpu_take. */
const float *cpu_floats(const Call *call, const View *view);
/* The same for an optional input, which gives NULL with OK. */
Status cpu_optional_floats(const Call *call, int index, const float **floats);
/* Where to compute all of a dense view. Then call cpu_store. NULL as for cpu_take. */
float *cpu_staging(const Call *call, const View *target);
void cpu_store(const Call *call, const float *values, const View *target);

/* From a scale and a zero point of one element each, which may be NULL. */
ByteScale byte_scale_of(const View *bytes, const View *scale, const View *zero);

/* The call's inputs as the reference sees them. Strided ones keep their first element's address. */
const Tensor *const *input_tensors(const Call *call);

#endif
