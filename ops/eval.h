#ifndef OPS_EVAL_H
#define OPS_EVAL_H

/* Helpers for the operators' `eval` functions. */

#include "ops/infer.h"

/* Both are NULL if it is left out or past the end. */
const Tensor *eval_input(const Eval *eval, int index);
Tensor *eval_output(const Eval *eval, int index);
/* The attribute "axis", which `infer` has checked against input 0, counted from the front. */
int eval_axis(const Eval *eval, int64_t fallback);
/* What infer_choice found. */
int eval_choice(const Eval *eval, const char *attribute, const char *const *choices);
/* An `eval`: output 0 has the bytes of input 0. */
Status eval_copy(Eval *eval);

/* Scratch memory, not zeroed: a vector, or NULL with the error set to OUT_OF_MEMORY. */
void *eval_scratch(Eval *eval, DType dtype, int64_t count);
/* The tensor itself if it has that type, otherwise a converted copy. */
Status eval_converted(Eval *eval, const Tensor *tensor, DType dtype, Tensor *converted);
/* Where to compute a result in another type: `target` itself if it has that type. Finish with store_result. */
Status eval_staging(Eval *eval, const Tensor *target, DType dtype, Tensor *staging);
void store_result(const Tensor *staging, Tensor *target);

/* The type to compute in: float32 for floats up to that width, float64, or int64 for integers and bool. */
DType wide_dtype(DType dtype);
/* Among the integer types, those narrower than a byte included. */
bool dtype_is_signed(DType dtype);
void *element_at(const Tensor *tensor, int64_t index);
/* convert_elements for aligned arrays, with tight loops for the usual types. */
void cast_elements(DType from, const void *source, DType to, void *target, int64_t count);
/* Copies `count` elements of `size` bytes. The steps are in elements; a source step of 0 fills. */
void copy_elements(size_t size, const void *source, int64_t source_step, void *target, int64_t target_step,
                   int64_t count);
/* Elements `first`, `first + step` and so on, converted to or from a dense buffer of `dtype`. */
void read_elements(const Tensor *tensor, int64_t first, int64_t step, int64_t count, DType dtype, void *buffer);
void write_elements(Tensor *tensor, int64_t first, int64_t step, int64_t count, DType dtype, const void *buffer);
/* `element` has the tensor's type; NULL gives zeros. */
void fill_tensor(Tensor *tensor, const void *element);

/* A tensor seen as [outer, length, inner]: outer * inner lanes, each of `length` elements that lie `inner` apart. */
typedef struct {
    int64_t outer, length, inner;
} Lanes;

/* The lanes run along the axes [first, end), flattened. */
Lanes lanes_of(const Tensor *tensor, int first, int end);
int64_t lane_count(Lanes lanes);
int64_t lane_start(Lanes lanes, int64_t lane);
void read_lane(const Tensor *tensor, Lanes lanes, int64_t lane, DType dtype, void *buffer);
void write_lane(Tensor *tensor, Lanes lanes, int64_t lane, DType dtype, const void *buffer);

#endif
