#include "ops/attention/attention.h"
#include "simplify/expand/expand.h"

#include <math.h>

enum { PARTS = 3 };

/* False for rotary inside, a shared cache, or a weight whose width is not known. */
static bool read_projection_widths(const Node *node, int64_t widths[PARTS])
{
    size_t count = 0;
    const int64_t *given = node_ints(node, "qkv_hidden_sizes", &count);
    const Type *weight = &node->inputs[1]->type;
    if (node_int(node, "do_rotary", 0) || node_int(node, "past_present_share_buffer", 0) || weight->rank != 2 ||
        !dim_is_constant(weight->dims[1]) || (given && count != PARTS))
        return false;
    int64_t rest = weight->dims[1].constant;
    for (int i = 0; i < PARTS; i++) {
        widths[i] = given ? given[i] : weight->dims[1].constant / PARTS;
        if (widths[i] < 1 || widths[i] > rest)
            return false;
        rest -= widths[i];
    }
    return rest == 0;
}

static bool expand_after_projection(Builder *build, const Node *node, Value *joined, const int64_t widths[PARTS],
                                    Value *mask, Value *stacked_past, Value *bias)
{
    static const char *const shared[] = {"num_heads", "scale", "unidirectional", "mask_filter_value"};
    Node *split = build_begin(build, DOMAIN_ONNX, "Split", VALUES(joined, build_ints(build, PARTS, widths)));
    node_set_int(split, "axis", -1);
    build_end(build, split, PARTS);
    Value **parts = split->outputs, *past[2] = {0};
    for (int i = 0; i < 2 && stacked_past; i++)
        past[i] = BUILD(build, "Gather", stacked_past, build_scalar(build, DTYPE_INT64, i));
    Node *plain = build_begin(build, DOMAIN_MICROSOFT, "MultiHeadAttention",
                              VALUES(parts[0], parts[1], parts[2], NULL, mask, bias, past[0], past[1]));
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        if (node_attribute(node, shared[i]))
            node_set_attribute(plain, *node_attribute(node, shared[i]));
    hand_over(node, 0, build_end(build, plain, node_output(node, 1) ? PARTS : 1));
    if (!node_output(node, 1))
        return true;
    Value *keys = build_unsqueeze(build, plain->outputs[1], INTS(0));
    return hand_over(node, 1, build_concat(build, 0, VALUES(keys, build_unsqueeze(build, plain->outputs[2], INTS(0)))));
}

static bool expand_float_projection(Builder *build, const Node *node, const int64_t widths[PARTS])
{
    enum { WEIGHT = 1, BIAS, MASK, PAST, SCORE_BIAS };
    Value *joined =
        build_biased(build, BUILD(build, "MatMul", node->inputs[0], node->inputs[WEIGHT]), node_input(node, BIAS));
    return expand_after_projection(build, node, joined, widths, node_input(node, MASK), node_input(node, PAST),
                                   node_input(node, SCORE_BIAS));
}

static bool expand_byte_projection(Builder *build, const Node *node, const int64_t widths[PARTS])
{
    enum { WEIGHT = 1, BIAS, SCALE, WEIGHT_SCALE, MASK, ZERO, WEIGHT_ZERO, PAST };
    Value *joined =
        build_microsoft(build, "MatMulIntegerToFloat",
                        VALUES(node->inputs[0], node->inputs[WEIGHT], node->inputs[SCALE], node->inputs[WEIGHT_SCALE],
                               node_input(node, ZERO), node_input(node, WEIGHT_ZERO), node->inputs[BIAS]));
    return expand_after_projection(build, node, joined, widths, node_input(node, MASK), node_input(node, PAST), NULL);
}

bool expand_projection(Builder *build, Node *node)
{
    int64_t widths[PARTS];
    if (node_is_microsoft(node, "QAttention"))
        return read_projection_widths(node, widths) && expand_byte_projection(build, node, widths);
    return node_is_microsoft(node, "Attention") && read_projection_widths(node, widths) &&
           expand_float_projection(build, node, widths);
}

enum { QUERY, KEY, VALUE, QKV_BIAS, MASK, SCORE_BIAS, PAST_KEY };

/* Other lists are twice or three times as long, so one that a caller gives may be any of them. */
static bool has_one_length_a_row(const Value *lengths, const Value *query)
{
    const Atom *size = dim_atom(value_dim(lengths, 0));
    return dim_equal(value_dim(lengths, 0), value_dim(query, 0)) ||
           (size && size->kind == ATOM_INPUT_SIZE && ((const Value *)size->origin)->type.rank > 1 &&
            dim_unify(value_dim(lengths, 0), value_dim(query, 0), EQUALITY_ASSUMED));
}

static bool can_spell(const Node *node)
{
    const Value *mask = node_input(node, MASK), *past = node_input(node, PAST_KEY);
    for (int i = QUERY; i <= VALUE; i++) {
        const Value *operand = node_input(node, i);
        if (!operand || operand->type.rank != 3 || !dim_is_constant(value_dim(operand, -1)))
            return false;
    }
    return node->outputs[0]->type.rank == 3 && (!past || past->type.rank == 4) &&
           (!mask || mask->type.rank == 2 || mask->type.rank == 3 ||
            (mask->type.rank == 1 && has_one_length_a_row(mask, node->inputs[QUERY])));
}

/* [batch, heads, slots, size]. `first` is the operand's first channel in the bias, and moves past its last. */
static Value *build_operand(Builder *build, const Node *node, int input, int64_t *first)
{
    Value *value = node->inputs[input], *past = input == QUERY ? NULL : node_input(node, PAST_KEY + input - KEY);
    const int64_t heads = node_int(node, "num_heads", 1), width = value_dim(value, -1).constant;
    if (node_input(node, QKV_BIAS))
        value = BUILD(build, "Add", value, build_slice(build, node->inputs[QKV_BIAS], 0, *first, *first + width));
    *first += width;
    value = build_reshape(build, value,
                          DIMS(value_dim(value, 0), value_dim(value, 1), dim_of(heads), dim_of(width / heads)));
    value = build_transpose(build, value, INTS(0, 2, 1, 3));
    value = past ? build_concat(build, 2, VALUES(past, value)) : value;
    if (input != QUERY)
        hand_over(node, input, value);
    return value;
}

static Value *build_masked(Builder *build, Value *scores, Value *hidden, double fill)
{
    const DType dtype = scores->type.dtype;
    Value *low = build_scalar(build, dtype, isinf(fill) ? fill : fmax(fill, -dtype_max(dtype)));
    return BUILD(build, "Add", scores, BUILD(build, "Where", hidden, low, build_scalar(build, dtype, 0)));
}

static Value *build_hidden_keys(Builder *build, Value *mask, Dim slots)
{
    if (mask->type.rank == 1) {
        Value *ends = build_unsqueeze(build, build_cast(build, mask, DTYPE_INT64), INTS(1, 2, 3));
        return BUILD(build, "GreaterOrEqual", build_range(build, dim_of(0), slots), ends);
    }
    Value *hidden = BUILD(build, "Equal", mask, build_scalar(build, mask->type.dtype, 0));
    return mask->type.rank == 2 ? build_unsqueeze(build, hidden, INTS(1, 2)) : build_unsqueeze(build, hidden, INTS(1));
}

bool expand_multi_head(Builder *build, Node *node)
{
    if (!node_is_microsoft(node, "MultiHeadAttention") || !can_spell(node))
        return false;
    int64_t first = 0;
    Value *query = build_operand(build, node, QUERY, &first), *key = build_operand(build, node, KEY, &first);
    Value *value = build_operand(build, node, VALUE, &first);
    if (build->status != OK)
        return true;
    const Dim slots = value_dim(key, 2), queries = value_dim(query, 2);
    const double given = node_float(node, "scale", 0),
                 scale = given ? given : 1 / sqrt((double)value_dim(query, 3).constant);
    Value *scores = BUILD(build, "MatMul", query, build_transpose(build, key, INTS(0, 1, 3, 2)));
    scores = BUILD(build, "Mul", scores, build_scalar(build, query->type.dtype, scale));
    scores = build_biased(build, scores, node_input(node, SCORE_BIAS));
    if (node_input(node, MASK))
        scores = build_masked(build, scores, build_hidden_keys(build, node->inputs[MASK], slots),
                              node_float(node, "mask_filter_value", DEFAULT_MASK_VALUE));
    if (node_int(node, "unidirectional", 0)) {
        const Dim past = dim_sub(slots, value_dim(node->inputs[KEY], 1));
        Value *own = build_unsqueeze(build, build_range(build, past, dim_add(past, queries)), INTS(1));
        scores =
            build_masked(build, scores, BUILD(build, "Greater", build_range(build, dim_of(0), slots), own), -INFINITY);
    }
    Value *result = BUILD(build, "MatMul", build_on_axis(build, "Softmax", -1, VALUES(scores)), value);
    const Type *type = &node->outputs[0]->type;
    return hand_over(node, 0,
                     build_reshape(build, build_transpose(build, result, INTS(0, 2, 1, 3)), type->rank, type->dims));
}
