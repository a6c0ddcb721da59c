/* Changes of the element type. */

#include "ops/elements.h"
#include "ops/eval.h"
#include "ops/families.h"

static void track_from_floats(Infer *infer)
{
    Dim found[MAX_TRACKED_ELEMENTS];
    int count = infer->pool && infer->out->dtype != DTYPE_BOOL ? tracked_count(infer->out) : 0;
    for (int i = 0; i < count; i++)
        if (!truncated_element(infer->node->inputs[0], i, &found[i]))
            return;
    if (count)
        infer->out->elements = arena_copy(infer->arena, found, count * sizeof *found);
}

static Status infer_converted(Infer *infer)
{
    TRY(infer_same_shape(infer));
    if (dtype_is_float(infer->in[0]->dtype))
        track_from_floats(infer);
    else
        track_elementwise(infer, 1, infer->out->dtype == DTYPE_BOOL ? rule_nonzero : rule_same);
    return OK;
}

static Status cast_infer(Infer *infer)
{
    TRY(infer_dtype(infer, "to", DTYPE_UNKNOWN, &infer->out->dtype));
    return infer_converted(infer);
}

static Status cast_eval(Eval *eval)
{
    store_result(eval->in[0], eval->out);
    return OK;
}

static Status bit_cast_infer(Infer *infer)
{
    DType from = infer->in[0]->dtype, *to = &infer->out->dtype;
    TRY(infer_dtype(infer, "to", DTYPE_UNKNOWN, to));
    if (dtype_bits(from) && dtype_bits(*to) && dtype_bits(from) != dtype_bits(*to))
        return reject(infer, "%s and %s differ in width", dtype_name(from), dtype_name(*to));
    return infer_same_shape(infer);
}

const OpDef cast_ops[] = {
    ONNX_OP("Cast", 6, {1, 1}, {1, 1}, {T_NUMBER}, .traits = OP_ELEMENTWISE | OP_TAKES_UNRANKED, .infer = cast_infer,
            .eval = cast_eval, .kind = KIND_MOVER, .halves = HALVES_BOTH, .formula = {PRIMITIVE_CAST}),
    ONNX_OP("CastLike", 15, {2, 2}, {1, 1}, {T_NUMBER, T_NUMBER}, {T_AS_1}, OP_TAKES_UNRANKED, .infer = infer_converted,
            .eval = cast_eval, .depends = depends_on_same_element, .takes_any_rank = true),
    ONNX_OP("BitCast", 26, {1, 1}, {1, 1}, {T_PACKED}, .traits = OP_TAKES_UNRANKED, .infer = bit_cast_infer,
            .eval = eval_copy, .depends = depends_on_same_element),
    {0},
};
