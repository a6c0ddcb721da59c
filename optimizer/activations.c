/* GELU, found from its Erf, Tanh or Sigmoid: x * (1 + erf(x / sqrt 2)) / 2, or the tanh approximation of it. */

#include "optimizer/formula.h"
#include "optimizer/passes.h"

#include <math.h>

enum { STANDARD_GELU_OPSET = 20 };

/* CURVE is the erf or the tanh, with the sign that makes it rise. */
enum { X, CURVE };

#define TANH_SLOPE (M_2_SQRTPI * M_SQRT1_2)
#define TANH_CUBIC 0.044715
/* Models write these constants with as few as five digits. The result then moves by under 2e-5. */
#define CONSTANT_TOLERANCE 5e-5

typedef struct {
    FormulaReader reader;
    Value *x;
    const Node *curve;
    double sign; /* of the slope of the curve's argument */
} Gelu;

static bool recognise(FormulaReader *reader, Value *value, Formula *formula)
{
    const Gelu *gelu = (const Gelu *)reader;
    if (before_float_casts(value) == gelu->x) {
        *formula = formula_of_symbol(X, 1);
        return true;
    }
    if (value->producer != gelu->curve)
        return false;
    if (!node_is(gelu->curve, "Sigmoid")) {
        *formula = formula_of_symbol(CURVE, gelu->sign);
        return true;
    }
    /* sigmoid(2u) = (1 + tanh(u)) / 2 */
    *formula = formula_of_symbol(CURVE, gelu->sign / 2);
    return formula_add_term(formula, &(Summand){.coefficient = 0.5});
}

static bool argument_fits(Gelu *gelu)
{
    Formula argument;
    formula_read(&gelu->reader, gelu->curve->inputs[0], &argument);
    const double stretch = node_is(gelu->curve, "Sigmoid") ? 2 : 1;
    const double slope = formula_take(&argument, POWERS([X] = 1)) / stretch;
    const double cubic = formula_take(&argument, POWERS([X] = 3)) / stretch;
    gelu->sign = slope < 0 ? -1 : 1;
    if (argument.count)
        return false;
    if (node_is(gelu->curve, "Erf"))
        return cubic == 0 && nearly_equal(&gelu->reader, fabs(slope), M_SQRT1_2, CONSTANT_TOLERANCE);
    return nearly_equal(&gelu->reader, fabs(slope), TANH_SLOPE, CONSTANT_TOLERANCE) &&
           nearly_equal(&gelu->reader, cubic / slope, TANH_CUBIC, CONSTANT_TOLERANCE);
}

/* Tries each value that the curve's argument is computed from as x, nearest first. */
static bool find_input(const Node *curve, Gelu *gelu)
{
    Neighbours sources = {0};
    add_neighbour(&sources, before_float_casts(curve->inputs[0]));
    for (int i = 0; i < sources.count; i++) {
        *gelu = (Gelu){{.recognise = recognise}, sources.values[i], curve};
        if (argument_fits(gelu))
            return true;
        const Node *producer = sources.values[i]->producer;
        for (int j = 0; is_arithmetic(producer) && j < producer->input_count; j++)
            if (producer->inputs[j] && !producer->inputs[j]->type.constant)
                add_neighbour(&sources, before_float_casts(producer->inputs[j]));
    }
    return false;
}

/* A value that is scale * GELU(x), times `gate` if that is not NULL. */
typedef struct {
    Value *value, *gate;
    double scale;
} Multiple;

static bool read_multiple(Gelu *gelu, Value *value, Multiple *multiple)
{
    Formula formula;
    formula_read(&gelu->reader, value, &formula);
    if (formula.count != 2 || !type_same_shape(&value->type, &gelu->x->type))
        return false;
    const int curved = formula.terms[0].powers[CURVE] != 0 ? 0 : 1;
    const Summand *product = &formula.terms[curved], *linear = &formula.terms[1 - curved];
    if (!term_has_powers(product, POWERS([X] = 1, [CURVE] = 1)) || !term_has_powers(linear, POWERS([X] = 1)) ||
        !term_same_factors(product, linear) ||
        !nearly_equal(&gelu->reader, product->coefficient, linear->coefficient, 0))
        return false;
    if (linear->count > 1 || (linear->count == 1 && linear->factors[0].exponent != 1))
        return false;
    *multiple = (Multiple){value, linear->count ? linear->factors[0].value : NULL, 2 * linear->coefficient};
    return true;
}

/* Takes in the final halving and a cast back, which may come after the product. */
static void extend(Gelu *gelu, Multiple *multiple)
{
    for (int step = 0; step < MAX_NEIGHBOURS; step++) {
        const Node *reader = value_only_reader(multiple->value);
        Multiple next;
        if (!is_arithmetic(reader) || reader->graph != gelu->curve->graph ||
            !read_multiple(gelu, reader->outputs[0], &next) || (multiple->scale == 1 && !node_is(reader, "Cast")))
            return;
        *multiple = next;
    }
}

static Value *build_gelu(Rewrite *rw, Value *x, bool is_exact)
{
    const bool is_standard = model_opset(rw->model, DOMAIN_ONNX) >= STANDARD_GELU_OPSET;
    const char *op_type = is_standard || is_exact ? "Gelu" : "FastGelu";
    Node *node = build_begin(rw->build, is_standard ? DOMAIN_ONNX : DOMAIN_MICROSOFT, op_type, VALUES(x));
    if (is_standard && !is_exact)
        node_set_string(node, "approximate", "tanh");
    return build_end(rw->build, node, 1);
}

static void replace_multiple(Rewrite *rw, const Gelu *gelu, const Multiple *multiple)
{
    Builder *build = rw->build;
    const DType dtype = multiple->value->type.dtype;
    rewrite_at(rw, multiple->value->producer);
    Value *x = dtype_size(gelu->x->type.dtype) < dtype_size(dtype) ? build_cast(build, gelu->x, dtype) : gelu->x;
    Value *result = build_cast(build, build_gelu(rw, x, node_is(gelu->curve, "Erf")), dtype);
    if (multiple->scale != 1)
        result = BUILD(build, "Mul", result, build_scalar(build, dtype, multiple->scale));
    if (multiple->gate)
        result = BUILD(build, "Mul", result, build_cast(build, multiple->gate, dtype));
    result->name = multiple->value->name;
    value_replace(multiple->value, result);
    rw->report->activations++;
}

static bool fuse_gelu(Rewrite *rw, const Node *curve)
{
    Gelu gelu;
    if (!find_input(curve, &gelu))
        return false;
    bool fused = false;
    Neighbours results = {0};
    add_readers(&results, curve->outputs[0], is_arithmetic);
    for (int i = 0; i < results.count; i++) {
        Multiple multiple;
        if (!read_multiple(&gelu, results.values[i], &multiple)) {
            add_readers(&results, results.values[i], is_arithmetic);
            continue;
        }
        extend(&gelu, &multiple);
        /* ONNX Runtime's CPU has no GELU in float64. */
        if (gelu.x->type.dtype == DTYPE_FLOAT64 || multiple.value->type.dtype == DTYPE_FLOAT64)
            return false;
        replace_multiple(rw, &gelu, &multiple);
        fused = true;
    }
    return fused;
}

Status fuse_activations(Rewrite *rw)
{
    if (rw->options->target == TARGET_ONNX && model_opset(rw->model, DOMAIN_ONNX) < STANDARD_GELU_OPSET)
        return OK;
    FOR_EACH_NODE (node, rw->graph) {
        const bool is_erf = node_is(node, "Erf");
        if (!(is_erf || node_is(node, "Tanh") || node_is(node, "Sigmoid")) || !node_output(node, 0))
            continue;
        if (!fuse_gelu(rw, node) && is_erf)
            decline(rw, NULL, PASS_NORMS, node, "", "it is not part of x * (1 + erf(x / sqrt(2))) / 2");
    }
    return rw->build->status;
}
