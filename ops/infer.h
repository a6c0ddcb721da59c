#ifndef OPS_INFER_H
#define OPS_INFER_H

/* Helpers for the operators' `infer` functions. */

#include "ops/op.h"

#include <inttypes.h>

/* Both take an Infer or an Eval. */
#define reject(context, ...) fail((context)->err, BAD_MODEL, __VA_ARGS__)
#define unsupported(context, ...) fail((context)->err, UNSUPPORTED, __VA_ARGS__)

/* Put this among an output's sizes, and op_infer makes it a found size. Do no arithmetic on it. */
#define UNKNOWN_SIZE dim_of(INT64_MIN)

static inline bool size_is_unknown(Dim size)
{
    return dim_equal(size, UNKNOWN_SIZE);
}

/* Whether the node has to be evaluated, and not only to have shapes. */
static inline bool is_to_run(const Infer *infer)
{
    return !infer->pool || infer->must_run;
}

/* For a rare form that no pass should have to reckon with. The node keeps its shapes, but counts as unknown. */
void note_oddity(const Infer *infer, const char *oddity);

/* NULL if it is left out or past the end. */
const Type *infer_input(const Infer *infer, int index);
/* A value's type with all bindings applied to its sizes. */
Type current_type(const Value *value);
/* One with no data. The sizes must be constants. */
Tensor tensor_of_type(const Type *type);
/* "[2, ?]", for messages. */
const char *describe_shape(const Infer *infer, const Type *type);

/* These leave the element type alone. */
void set_shape(Type *type, int rank, const Dim *dims);
void copy_shape(Type *type, const Type *source);
/* Gives output 0 this rank and unknown sizes. Fails beyond MAX_RANK. */
Status infer_rank(Infer *infer, int64_t rank);
/* An `infer`: output 0 is shaped like input 0. */
Status infer_same_shape(Infer *infer);
/* An `infer`: output 0 is shaped like all the inputs broadcast together. */
Status infer_broadcast(Infer *infer);

/* These three pass an input that is left out or of unknown rank. */
Status require_rank(const Infer *infer, int input, int least, int most);
/* One element, at any rank. */
Status require_scalar(const Infer *infer, int input);
/* The input can be broadcast to this shape without enlarging it. */
Status require_broadcast_to(const Infer *infer, int input, int rank, const Dim *dims);
/* Records that the operator forces two sizes equal. `what` names them in the error, as in "the inner sizes". */
Status require_equal(const Infer *infer, Dim a, Dim b, const char *what);
/* Broadcasts a shape into `result`, whose rank must be known. */
Status broadcast_into(const Infer *infer, Type *result, int rank, const Dim *dims);
bool sizes_differ(Dim a, Dim b);
/* How many multiples of a positive step lie in [0, span). */
Dim count_steps(Dim span, Dim step);

/* Checks an axis that may count from the end, and makes it count from the front. */
Status resolve_axis(const Infer *infer, int64_t given, int rank, int *axis);
/* The same for the attribute "axis" and input 0. */
Status infer_axis(const Infer *infer, int64_t fallback, int *axis);
/* The index of a string attribute among `choices`, which ends with NULL and starts with the default. */
Status infer_choice(const Infer *infer, const char *attribute, const char *const *choices, int *choice);
/* An attribute that names an element type. In the executor that must be a number. */
Status infer_dtype(const Infer *infer, const char *attribute, DType fallback, DType *dtype);

/* Integers that an operator gets from an input or, at older opsets, from an attribute. */
typedef struct {
    bool given;
    bool known;    /* list_at may be called */
    int64_t count; /* -1 if not even that is known */
    const int64_t *ints;
    const Type *type;
} List;

enum { NO_INPUT = INT32_MAX };

/* `attribute` may be NULL. A list that is not given is known and empty. */
List infer_list(const Infer *infer, int input, const char *attribute);
List list_of_type(const Type *type);
Dim list_at(const List *list, int64_t index);
bool list_is_constant(const List *list);
/* Element `index` as a size: unknown if it depends on data, an error if it is negative. */
Status list_size(const Infer *infer, const List *list, int64_t index, Dim *size);
/* Gives output 0 the shape that an input lists, as far as that is known. */
Status infer_listed_shape(Infer *infer, int input);

typedef struct {
    int count;
    int items[MAX_RANK];
    bool has[MAX_RANK];
} Axes;

/* The list must be constant. Refuses an axis that is out of range or comes twice. */
Status resolve_axes(const Infer *infer, const List *list, int rank, Axes *axes);
/* The same for an operator to which the axes are a set, so that one may come twice. */
Status resolve_axis_set(const Infer *infer, const List *list, int rank, Axes *axes);
Axes axes_between(int first, int end);
/* Gives output 0 the shape of input 0, with these axes dropped or kept at size 1. */
void set_reduced_shape(Infer *infer, const Axes *axes, bool keep);

/* Lets `eval` and `index_map` read a node's parameters by the code that `infer` uses. Outputs are not set. */
enum { MAX_INSPECTED_INPUTS = 9 };

typedef struct {
    Infer infer;
    const Type *in[MAX_INSPECTED_INPUTS];
    Type types[MAX_INSPECTED_INPUTS];
    Error err;
} Inspection;

const Infer *inspect_eval(Inspection *inspection, const Eval *eval);
/* NULL unless all inputs and outputs have a known rank. */
const Infer *inspect_node(Inspection *inspection, const Node *node);

#endif
