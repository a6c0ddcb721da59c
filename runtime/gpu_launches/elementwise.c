/* Which operators are chains for the map kernel. */

#include "ops/microsoft/defaults.h"
#include "runtime/gpu_launches/lower.h"

#include <math.h>
#include <string.h>

typedef struct {
    const char *attribute;
    float fallback;
} Parameter;

typedef struct {
    const char *op_type;
    MapOperation operation;
    Parameter parameters[2];
} Spelling;

/* Each takes the node's inputs as its sources. */
static const Spelling plain[] = {
    {"Add", MAP_ADD},
    {"Sub", MAP_SUBTRACT},
    {"Mul", MAP_MULTIPLY},
    {"Div", MAP_DIVIDE},
    {"Pow", MAP_POWER},
    {"Neg", MAP_NEGATE},
    {"Abs", MAP_ABSOLUTE},
    {"Relu", MAP_RELU},
    {"Equal", MAP_EQUAL},
    {"Less", MAP_LESS},
    {"LessOrEqual", MAP_LESS_OR_EQUAL},
    {"Greater", MAP_GREATER},
    {"GreaterOrEqual", MAP_GREATER_OR_EQUAL},
    {"And", MAP_AND},
    {"Or", MAP_OR},
    {"Xor", MAP_XOR},
    {"Not", MAP_NOT},
    {"Where", MAP_WHERE},
    {"Sqrt", MAP_SQUARE_ROOT},
    {"Reciprocal", MAP_RECIPROCAL},
    {"Exp", MAP_EXP},
    {"Log", MAP_LOG},
    {"Cos", MAP_COS},
    {"Sin", MAP_SIN},
    {"Tanh", MAP_TANH},
    {"Erf", MAP_ERF},
    {"Floor", MAP_FLOOR},
    {"Ceil", MAP_CEIL},
    {"IsNaN", MAP_IS_NAN},
    {"Sigmoid", MAP_SIGMOID},
    {"Softplus", MAP_SOFTPLUS},
    {"Tan", MAP_TAN},
    {"Cosh", MAP_COSH},
    {"Sinh", MAP_SINH},
    {"Acos", MAP_ACOS},
    {"Asin", MAP_ASIN},
    {"Atan", MAP_ATAN},
    {"Acosh", MAP_ACOSH},
    {"Asinh", MAP_ASINH},
    {"Atanh", MAP_ATANH},
    {"Expm1", MAP_EXPM1},
    {"Log1p", MAP_LOG1P},
    {"Round", MAP_ROUND},
    {"Sign", MAP_SIGN},
    {"PRelu", MAP_PRELU},
    {"Mish", MAP_MISH},
    {"Softsign", MAP_SOFTSIGN},
    {"BitwiseNot", MAP_BITWISE_NOT},
    {"BitwiseAnd", MAP_BITWISE_AND},
    {"BitwiseOr", MAP_BITWISE_OR},
    {"BitwiseXor", MAP_BITWISE_XOR},
    {"HardSwish", MAP_HARD_SWISH},
    {"LeakyRelu", MAP_LEAKY_RELU, {{"alpha", 0.01F}}},
    {"ThresholdedRelu", MAP_THRESHOLDED_RELU, {{"alpha", 1}}},
    {"Elu", MAP_SELU, {{"alpha", 1}, {NULL, 1}}},
    {"Selu", MAP_SELU, {{"alpha", 1.67326319F}, {"gamma", 1.05070102F}}},
    {"Celu", MAP_CELU, {{"alpha", 1}}},
    {"HardSigmoid", MAP_HARD_SIGMOID, {{"alpha", 0.2F}, {"beta", 0.5F}}},
    {"Shrink", MAP_SHRINK, {{"lambd", 0.5F}, {"bias", 0}}},
    /* The kernel converts as it loads and stores. */
    {"Identity", MAP_IDENTITY},
    {"Cast", MAP_IDENTITY},
};

/* Each combines any number of inputs. */
static const Spelling folding[] = {{"Sum", MAP_ADD}, {"Mean", MAP_ADD}, {"Min", MAP_MINIMUM}, {"Max", MAP_MAXIMUM}};

static void then(MapSteps *map, MapOperation operation, int other)
{
    int8_t first = map->step_count ? SOURCE_PREVIOUS : 0;
    map->steps[map->step_count++] = (MapStep){operation, {first, (int8_t)other, SOURCE_NONE}};
}

static bool spell_biased_gelu(const Node *node, MapOperation gelu, MapSteps *map)
{
    if (node_input(node, 1))
        then(map, MAP_ADD, 1);
    then(map, gelu, SOURCE_NONE);
    return true;
}

static bool spell_scaled_silu(float alpha, MapSteps *map)
{
    *map = alpha == 1 ? single_map_step(MAP_SILU, 1, 0) : single_map_step(MAP_SCALED_SILU, 1, alpha);
    return true;
}

/* A gated activation multiplies by its second input. */
static bool spell_gate(const Node *node, MapSteps *map)
{
    if (node_input(node, 1))
        then(map, MAP_MULTIPLY, 1);
    return true;
}

static bool spell_activation(const Node *node, MapSteps *map)
{
    if (node_is_microsoft(node, "Gelu") || node_is_microsoft(node, "BiasGelu"))
        return spell_biased_gelu(node, MAP_GELU, map);
    if (node_is_microsoft(node, "FastGelu"))
        return spell_biased_gelu(node, MAP_GELU_TANH, map);
    if (node_is(node, "Gelu") || node_is(node, "GeGLU")) {
        bool approximate = strcmp(node_string(node, "approximate", "none"), "tanh") == 0;
        then(map, approximate ? MAP_GELU_TANH : MAP_GELU, SOURCE_NONE);
        return spell_gate(node, map);
    }
    if (node_is_microsoft(node, "QuickGelu"))
        return spell_scaled_silu(node_float(node, "alpha", QUICK_GELU_ALPHA), map);
    return (node_is(node, "Swish") || node_is(node, "SwiGLU")) &&
           spell_scaled_silu(node_float(node, "alpha", 1), map) && spell_gate(node, map);
}

static float read_parameter(const Node *node, Parameter parameter)
{
    return parameter.attribute ? node_float(node, parameter.attribute, parameter.fallback) : parameter.fallback;
}

static bool spell_by_table(const Node *node, MapSteps *map)
{
    for (const Spelling *spelling = plain; spelling < plain + COUNT_OF(plain); spelling++) {
        if (node_is(node, spelling->op_type)) {
            *map =
                single_map_step(spelling->operation, node->input_count, read_parameter(node, spelling->parameters[0]));
            map->steps[0].second_parameter = read_parameter(node, spelling->parameters[1]);
            return true;
        }
    }
    for (size_t i = 0; i < COUNT_OF(folding); i++) {
        if (!node_is(node, folding[i].op_type))
            continue;
        for (int input = 1; input < node->input_count; input++)
            then(map, folding[i].operation, input);
        if (node_is(node, "Mean")) {
            then(map, MAP_SCALE, SOURCE_NONE);
            map->steps[map->step_count - 1].parameter = 1 / (float)node->input_count;
        }
        return true;
    }
    return false;
}

/* Before opset 11 the bounds were attributes. One that is absent is the type's last finite number. */
static bool spell_clip(const Node *node, MapSteps *map)
{
    enum { LOW = 1, HIGH };
    DType dtype = node_output(node, 0) ? node->outputs[0]->type.dtype : DTYPE_UNKNOWN;
    if (dtype_is_float(dtype) && !(node_input(node, LOW) && node_input(node, HIGH))) {
        float most = (float)dtype_max(dtype);
        *map = single_map_step(MAP_CLAMP, 1, node_input(node, LOW) ? -INFINITY : node_float(node, "min", -most));
        map->steps[0].second_parameter = node_input(node, HIGH) ? INFINITY : node_float(node, "max", most);
    }
    for (int bound = LOW; bound <= HIGH; bound++)
        if (node_input(node, bound))
            then(map, bound == LOW ? MAP_MAXIMUM : MAP_MINIMUM, bound);
    return dtype_is_float(dtype) || node->attributes.count == 0;
}

/* Those whose attributes choose the operation. */
static bool spell_by_attributes(const Node *node, MapSteps *map)
{
    if (node_is(node, "Mod")) {
        then(map, node_int(node, "fmod", 0) ? MAP_REMAINDER : MAP_MODULO, 1);
    } else if (node_is(node, "BitShift")) {
        then(map, strcmp(node_string(node, "direction", "LEFT"), "LEFT") == 0 ? MAP_SHIFT_LEFT : MAP_SHIFT_RIGHT, 1);
    } else if (node_is(node, "IsInf")) {
        *map = single_map_step(MAP_IS_INFINITE, 1, (float)node_int(node, "detect_positive", 1));
        map->steps[0].second_parameter = (float)node_int(node, "detect_negative", 1);
    } else if (node_is(node, "Clip")) {
        return spell_clip(node, map);
    } else {
        return node_is(node, "CastLike");
    }
    return true;
}

bool map_steps_of_node(const Node *node, MapSteps *map)
{
    const MapSteps *chain = node->op == &op_chain ? node->payload : NULL;
    *map = chain ? *chain : (MapSteps){0};
    if (chain)
        return true;
    if (node->input_count > MAP_MAX_INPUTS ||
        !(spell_by_table(node, map) || spell_by_attributes(node, map) || spell_activation(node, map)))
        return false;
    if (map->step_count == 0)
        then(map, MAP_IDENTITY, SOURCE_NONE);
    return true;
}

static const MapSteps *formula_of_call(const Call *call)
{
    if (!*call->prepared) {
        MapSteps *map = NEW(call->lasting, MapSteps);
        map_steps_of_node(call->node, map);
        *call->prepared = map;
    }
    return *call->prepared;
}

/* CastLike's second input gives only a type. */
static int source_count(const Node *node)
{
    return node_is(node, "CastLike") ? 1 : node->input_count;
}

static bool accepts_elementwise(const Call *call)
{
    ElementType type;
    for (int i = 0; i < source_count(call->node); i++)
        if (call->in[i] && !element_type_of(call->in[i]->dtype, &type))
            return false;
    bool needs_floats = formula_of_call(call)->steps[0].operation >= MAP_FIRST_FOR_FLOATS;
    return element_type_of(call->out[0]->dtype, &type) && (!needs_floats || !dtype_is_integer(call->out[0]->dtype));
}

static Status run_elementwise(const Call *call)
{
    return gpu_map(call->backend, formula_of_call(call), source_count(call->node), call->in, call->out[0], call->err);
}

const Kernel elementwise_kernel = {"map", ALL_INPUTS, .accepts = accepts_elementwise, .run = run_elementwise};
