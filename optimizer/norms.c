/* Finds each spelled-out norm from its sum of squares, and replaces it by one node. */

#include "optimizer/norms.h"

#include "ops/op.h"
#include "optimizer/passes.h"

#include <math.h>

enum {
    LAYER_NORM_OPSET = 17,
    RMS_NORM_OPSET = 23,
    MAX_WIDTH = 1 << 20, /* a scale may have to be computed in memory */
    MAX_BRANCHES = 4,    /* norms that share their statistics */
    MAX_EXTENSIONS = 6,  /* nodes after the division that a norm takes in */
};

/* The value whose square a reduction sums, or NULL. */
static Value *squared_value(const Node *reduction)
{
    Value *summand = before_float_casts(reduction->inputs[0]);
    if (node_is(reduction, "ReduceSumSquare") || node_is(reduction, "ReduceL2"))
        return summand;
    double number;
    const Node *node = summand->producer;
    /* The division by the count may come before the sum. */
    for (int i = 0; i < 2 && (node_is(node, "Mul") || node_is(node, "Div")); i++)
        if (value_scalar(node->inputs[1 - i], &number))
            node = before_float_casts(node->inputs[i])->producer;
    if (node_is(node, "Pow") && value_scalar(node->inputs[1], &number) && number == 2)
        return before_float_casts(node->inputs[0]);
    if (node_is(node, "Mul") && before_float_casts(node->inputs[0]) == before_float_casts(node->inputs[1]))
        return before_float_casts(node->inputs[0]);
    return NULL;
}

static double parameter_element(const Formula *formula, int64_t index)
{
    double sum = 0;
    for (int i = 0; i < formula->count; i++) {
        const Summand *term = &formula->terms[i];
        double product = term->coefficient;
        for (int j = 0; j < term->count; j++)
            product *= pow(tensor_double(term->factors[j].value->type.constant, index), term->factors[j].exponent);
        sum += product;
    }
    return sum;
}

/* The wider of the types at the norm's two ends. Its statistics are float32 in any case. */
static DType working_type(const Norm *norm, const Value *result)
{
    const DType in = norm->x->type.dtype, out = result->type.dtype;
    return in == out ? in : DTYPE_FLOAT32;
}

static bool fits_type(const Norm *norm, const Formula *formula, DType dtype)
{
    const Value *sole = sole_factor(norm, formula);
    if (sole && (sole->type.dtype == dtype || !sole->type.constant))
        return dtype_size(sole->type.dtype) <= dtype_size(dtype);
    for (int64_t i = 0; i < norm->width; i++)
        if (!(fabs(parameter_element(formula, i)) <= dtype_max(dtype)))
            return false;
    return true;
}

static bool can_replace(Norm *norm, Value *value, Affine *affine)
{
    const DType dtype = working_type(norm, value);
    return value->type.dtype != DTYPE_FLOAT64 && norm_read(norm, value, affine) &&
           fits_type(norm, &affine->scale, dtype) && fits_type(norm, &affine->bias, dtype);
}

static Value *build_parameter(Builder *build, const Norm *norm, const Formula *formula, DType dtype)
{
    const int rank = norm->x->type.rank - norm->axis;
    const Dim *dims = norm->x->type.dims + norm->axis;
    Value *sole = sole_factor(norm, formula);
    if (sole && (!sole->type.constant || (sole->type.dtype == dtype && sole->type.rank == rank)))
        return build_cast(build, build_reshape(build, sole, rank, dims), dtype);

    int64_t sizes[MAX_RANK];
    for (int i = 0; i < rank; i++)
        sizes[i] = dim_resolve(dims[i]).constant;
    Tensor *tensor = tensor_create(build->graph->model->arena, dtype, rank, sizes, NULL);
    for (int64_t i = 0; i < norm->width; i++)
        store_double(dtype, tensor->data, i, parameter_element(formula, i));
    return build_constant(build, tensor);
}

static const char *choose_operator(Rewrite *rw, const Norm *norm)
{
    if (!norm->is_centred)
        return model_opset(rw->model, DOMAIN_ONNX) >= RMS_NORM_OPSET ? "RMSNormalization"
                                                                     : "SimplifiedLayerNormalization";
    if (rw->opset < LAYER_NORM_OPSET)
        rw->opset = LAYER_NORM_OPSET;
    return "LayerNormalization";
}

static void replace_norm(Rewrite *rw, const Norm *norm, Value *value, const Affine *affine)
{
    Builder *build = rw->build;
    const DType dtype = working_type(norm, value);
    rewrite_at(rw, value->producer);
    Value *x = build_cast(build, norm->x, dtype);
    Value *scale = build_parameter(build, norm, &affine->scale, dtype);
    Value *bias = affine->bias.count ? build_parameter(build, norm, &affine->bias, dtype) : NULL;

    Node *node = build_begin(build, DOMAIN_ONNX, choose_operator(rw, norm), VALUES(x, scale, bias));
    node->op = op_find(node->domain, node->op_type, RMS_NORM_OPSET); /* the model's opset is raised only at the end */
    node_set_int(node, "axis", norm->axis - norm->x->type.rank);
    node_set_float(node, "epsilon", (float)norm->epsilon);
    Value *result = build_cast(build, build_end(build, node, 1), value->type.dtype);
    result->name = value->name;
    value_replace(value, result);
    rw->report->norms++;
}

/* True if the value is read only by nodes that scale, shift or cast it, so that the norm can do their work. */
static bool readers_join_norm(Norm *norm, const Value *value, Neighbours *readers)
{
    for (const Use *use = value->uses; use; use = use->next) {
        Affine affine;
        if (readers->count == MAX_BRANCHES || use->node->graph != value->graph || !is_arithmetic(use->node) ||
            !can_replace(norm, use->node->outputs[0], &affine))
            return false;
        add_neighbour(readers, use->node->outputs[0]);
    }
    return true;
}

static void replace_furthest(Rewrite *rw, Norm *norm, Value *value, int extensions)
{
    Neighbours readers = {0};
    Affine affine;
    if (extensions > 0 && readers_join_norm(norm, value, &readers)) {
        for (int i = 0; i < readers.count; i++)
            replace_furthest(rw, norm, readers.values[i], (extensions - 1) / readers.count);
    } else if (value->uses && can_replace(norm, value, &affine)) {
        replace_norm(rw, norm, value, &affine);
    }
}

static bool may_lead_to_norm(const Node *node)
{
    return is_arithmetic(node) || node_is(node, "Max") || node_is(node, "Relu") || node_is(node, "Unsqueeze") ||
           node_is(node, "Reshape");
}

static bool fuse_norm_of(Rewrite *rw, Value *x, const Node *reduction)
{
    Norm norm;
    if (!dtype_is_float(x->type.dtype) || x->type.dtype == DTYPE_FLOAT64 || !norm_start(&norm, x, reduction) ||
        norm.width > MAX_WIDTH)
        return false;
    bool fused = false;
    Neighbours results = {0};
    add_neighbour(&results, reduction->outputs[0]);
    for (int i = 0; i < results.count; i++) {
        Affine affine;
        if (can_replace(&norm, results.values[i], &affine)) {
            replace_furthest(rw, &norm, results.values[i], MAX_EXTENSIONS);
            fused = true;
        } else {
            add_readers(&results, results.values[i], may_lead_to_norm);
        }
    }
    return fused;
}

/* What is squared may be x less its mean. */
static bool fuse_centred_norm(Rewrite *rw, const Node *reduction, Value *squared)
{
    const Node *centring = squared->producer;
    for (int i = 0; i < 2 && (node_is(centring, "Sub") || node_is(centring, "Add")); i++)
        if (fuse_norm_of(rw, before_float_casts(centring->inputs[i]), reduction))
            return true;
    return false;
}

static const char *why_not_fused(const Node *reduction)
{
    const Value *summand = reduction->inputs[0];
    if (summand->type.rank == RANK_UNKNOWN)
        return "the rank of its input is not known";
    if (first_reduced_axis(reduction) < 0)
        return "it does not average over the last axes";
    if (!dim_is_constant(value_dim(summand, -1)))
        return "the size of the axis that it averages over is not fixed";
    if (summand->type.dtype == DTYPE_FLOAT64)
        return "the norm operators would keep its float64 statistics in float32";
    return "its result is not used as in (x - mean) / sqrt(variance + epsilon) or x / sqrt(mean square + epsilon)";
}

Status fuse_norms(Rewrite *rw)
{
    if (rw->options->target == TARGET_ONNX && model_opset(rw->model, DOMAIN_ONNX) < RMS_NORM_OPSET)
        return OK;
    FOR_EACH_NODE (node, rw->graph) {
        if (is_rms_norm(node))
            fuse_centred_norm(rw, node, before_float_casts(node->inputs[0]));
        Value *squared = is_summation(node) ? squared_value(node) : NULL;
        if (!squared || fuse_centred_norm(rw, node, squared) || fuse_norm_of(rw, squared, node))
            continue;
        if (is_mean(node))
            decline(rw, NULL, PASS_NORMS, node, "", "%s", why_not_fused(node));
    }
    return rw->build->status;
}
