/* norm(x + skip + bias) becomes one SkipLayerNormalization, which also hands on the sum if others read it. */

#include "optimizer/norms.h"
#include "optimizer/passes.h"

enum { NORM_SCALE = 1, NORM_BIAS = 2, SUM_OUTPUT = 3 };

typedef struct {
    Value *x, *skip, *bias;
} ResidualSum;

/* A weight with one element for each channel of `like`. It has no producer, so it cannot depend on the sum. */
static bool is_channel_weight(const Value *value, const Value *like)
{
    return !value->producer && value->type.dtype == like->type.dtype && value->type.rank == 1 &&
           dim_is_constant(value_dim(value, 0)) && dim_equal(value_dim(value, 0), value_dim(like, -1));
}

static bool has_skip_form(const Node *norm)
{
    const Value *x = norm->inputs[0], *bias = node_input(norm, NORM_BIAS);
    const int64_t axis = node_int(norm, "axis", -1);
    for (int i = 1; i < norm->output_count; i++)
        if (norm->outputs[i] && norm->outputs[i]->uses)
            return false;
    return norm->outputs[0] && (x->type.rank == 2 || x->type.rank == 3) && (axis == -1 || axis == x->type.rank - 1) &&
           dtype_is_float(x->type.dtype) && x->type.dtype != DTYPE_FLOAT64 &&
           is_channel_weight(norm->inputs[NORM_SCALE], x) && (!bias || is_channel_weight(bias, x));
}

/* If the value is something of its own shape plus a bias, gives the bias and returns the rest. Otherwise NULL. */
static Value *split_bias(const Value *value, const Graph *graph, Value **bias)
{
    const Node *add = value_made_by(value, "Add");
    for (int i = 0; add && add->graph == graph && i < 2; i++) {
        if (is_channel_weight(add->inputs[i], value) && type_same_shape(&add->inputs[1 - i]->type, &value->type)) {
            *bias = add->inputs[i];
            return add->inputs[1 - i];
        }
    }
    return NULL;
}

/* Both operands must have the whole shape: ONNX Runtime broadcasts a smaller x wrongly, and in silence. */
static bool match_sum(const Value *sum, const Graph *graph, ResidualSum *match)
{
    *match = (ResidualSum){0};
    const Value *unbiased = split_bias(sum, graph, &match->bias);
    if (unbiased && !value_only_reader(unbiased))
        return false;
    const Node *add = value_made_by(unbiased ? unbiased : sum, "Add");
    if (!add || add->graph != graph || !type_same_shape(&add->inputs[0]->type, &sum->type) ||
        !type_same_shape(&add->inputs[1]->type, &sum->type))
        return false;
    match->x = add->inputs[0];
    match->skip = add->inputs[1];
    for (int i = 0; i < 2 && !match->bias; i++) {
        Value *rest = value_only_reader(add->inputs[i]) ? split_bias(add->inputs[i], graph, &match->bias) : NULL;
        if (rest) {
            match->x = rest;
            match->skip = add->inputs[1 - i];
        }
    }
    return true;
}

static void take_over(Value *old, Value *replacement)
{
    replacement->name = old->name;
    value_replace(old, replacement);
}

static void fuse_sum(Rewrite *rw, Node *norm, const ResidualSum *match)
{
    Value *sum = norm->inputs[0], *scale = norm->inputs[NORM_SCALE];
    const bool hands_on_sum = !value_only_reader(sum);
    rewrite_at(rw, norm);
    Node *node = is_rms_norm(norm)
                     ? build_begin(rw->build, DOMAIN_MICROSOFT, "SkipSimplifiedLayerNormalization",
                                   VALUES(match->x, match->skip, scale, match->bias))
                     : build_begin(rw->build, DOMAIN_MICROSOFT, "SkipLayerNormalization",
                                   VALUES(match->x, match->skip, scale, node_input(norm, NORM_BIAS), match->bias));
    node_set_float(node, "epsilon", node_float(norm, "epsilon", DEFAULT_NORM_EPSILON));
    if (hands_on_sum)
        take_over(sum, node_add_output(node, SUM_OUTPUT, ""));
    take_over(norm->outputs[0], build_end(rw->build, node, 1));
    rw->report->residual_sums++;
}

/* ONNX Runtime's CPU kernel for the fused node takes twice the time of its parts, and it would fuse an Add itself. */
static void keep_sum_apart(Rewrite *rw, Node *norm)
{
    Node *add = norm->inputs[0]->producer;
    if (is_rms_norm(norm))
        return;
    rewrite_at(rw, add);
    take_over(add->outputs[0], build_op(rw->build, "Sum", VALUES(add->inputs[0], add->inputs[1])));
}

Status fuse_residual_sums(Rewrite *rw)
{
    const Target target = rw->options->target;
    if (target == TARGET_ONNX)
        return OK;
    FOR_EACH_NODE (node, rw->graph) {
        ResidualSum match;
        if (!node->op || !(is_rms_norm(node) || node_is(node, "LayerNormalization")) || !has_skip_form(node) ||
            !match_sum(node->inputs[0], rw->graph, &match))
            continue;
        if (target == TARGET_ORT_CPU)
            keep_sum_apart(rw, node);
        else
            fuse_sum(rw, node, &match);
    }
    return rw->build->status;
}
