/* QAttention: com.microsoft Attention, with its input and weights in bytes. */

#include "ops/attention/form.h"
#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/steps.h"

enum { INPUT, WEIGHTS, BIAS, INPUT_SCALE, WEIGHT_SCALE, MASK, INPUT_ZERO_POINT, WEIGHT_ZERO_POINT, PAST };

/* Which of these inputs each of Attention's is. */
static const int plain_inputs[] = {INPUT, WEIGHTS, BIAS, MASK, PAST};
enum { PLAIN_COUNT = COUNT_OF(plain_inputs) };

static Node plain_node(const Node *node, Value **inputs)
{
    Node plain = *node;
    plain.op_type = "Attention";
    plain.op = op_find(plain.domain, plain.op_type, 1);
    plain.inputs = inputs;
    plain.input_count = PLAIN_COUNT;
    for (int i = 0; i < PLAIN_COUNT; i++)
        inputs[i] = node_input(node, plain_inputs[i]);
    return plain;
}

static Status quantized_attention_infer(Infer *infer)
{
    enum { ONLY_AXIS = 1 << 0 };
    TRY(require_rank(infer, WEIGHTS, 2, 2));
    const int of_input[] = {INPUT_SCALE, INPUT_ZERO_POINT}, of_weights[] = {WEIGHT_SCALE, WEIGHT_ZERO_POINT};
    for (size_t i = 0; i < COUNT_OF(of_input); i++) {
        const Type *by_column = infer_input(infer, of_weights[i]);
        TRY(require_rank(infer, of_input[i], 0, 1));
        TRY(require_scalar(infer, of_input[i]));
        if (by_column && by_column->rank > 0)
            TRY(require_sizes_or_one(infer, of_weights[i], "the weights' scale or zero point", ONLY_AXIS,
                                     SIZES(infer->in[WEIGHTS]->dims[1])));
    }
    Value *values[PLAIN_COUNT];
    const Type *in[PLAIN_COUNT];
    Node node = plain_node(infer->node, values);
    for (int i = 0; i < PLAIN_COUNT; i++)
        in[i] = infer_input(infer, plain_inputs[i]);
    for (int i = 0; i < node.output_count; i++)
        infer->out[i].dtype = infer->in[BIAS]->dtype;
    Infer plain = *infer;
    plain.node = &node;
    plain.in = in;
    return node.op->infer(&plain);
}

static Status quantized_attention_eval(Eval *eval)
{
    Value *values[PLAIN_COUNT];
    const Tensor *in[PLAIN_COUNT];
    Node node = plain_node(eval->node, values);
    for (int i = 0; i < PLAIN_COUNT; i++)
        in[i] = eval_input(eval, plain_inputs[i]);
    Steps steps = {eval};
    in[INPUT] = step_dequantized(&steps, INPUT, INPUT_SCALE, INPUT_ZERO_POINT);
    in[WEIGHTS] = step_dequantized(&steps, WEIGHTS, WEIGHT_SCALE, WEIGHT_ZERO_POINT);
    TRY(steps.status);
    return attention_eval(&(Eval){&node, eval->opset, in, eval->out, eval->arena, eval->err});
}

const OpDef quantized_attention_ops[] = {
    MICROSOFT_OP("QAttention", 1, {5, 9}, {1, 2},
                 {T_BYTE, T_BYTE, T_FLOAT, T_FLOAT, T_FLOAT, T_INT32, T_AS_0, T_AS_1, T_FLOAT},
                 .infer = quantized_attention_infer, .eval = quantized_attention_eval,
                 .attributes = "num_heads scale unidirectional mask_filter_value do_rotary past_present_share_buffer",
                 .flags = "unidirectional"),
    {0},
};
