/* Which operators are chains for the map kernel. */

#include "ops/microsoft/defaults.h"
#include "runtime/gpu_launches/lower.h"

#include <string.h>

static const float default_leaky_slope = 0.01F;

typedef struct {
    const char *op_type;
    MapOperation operation;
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
};

/* Each combines any number of inputs. */
static const Spelling folding[] = {{"Sum", MAP_ADD}, {"Min", MAP_MINIMUM}, {"Max", MAP_MAXIMUM}};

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

static bool spell_activation(const Node *node, MapSteps *map)
{
    if (node_is_microsoft(node, "Gelu") || node_is_microsoft(node, "BiasGelu"))
        return spell_biased_gelu(node, MAP_GELU, map);
    if (node_is_microsoft(node, "FastGelu"))
        return spell_biased_gelu(node, MAP_GELU_TANH, map);
    if (node_is(node, "Gelu")) {
        bool approximate = strcmp(node_string(node, "approximate", "none"), "tanh") == 0;
        return spell_biased_gelu(node, approximate ? MAP_GELU_TANH : MAP_GELU, map);
    }
    if (node_is_microsoft(node, "QuickGelu"))
        return spell_scaled_silu(node_float(node, "alpha", QUICK_GELU_ALPHA), map);
    if (node_is(node, "Swish"))
        return spell_scaled_silu(node_float(node, "alpha", 1), map);
    *map = single_map_step(MAP_LEAKY_RELU, 1, node_float(node, "alpha", default_leaky_slope));
    return node_is(node, "LeakyRelu");
}

static bool spell_standard(const Node *node, MapSteps *map)
{
    for (size_t i = 0; i < COUNT_OF(plain); i++) {
        if (node_is(node, plain[i].op_type)) {
            *map = single_map_step(plain[i].operation, node->input_count, 0);
            return true;
        }
    }
    for (size_t i = 0; i < COUNT_OF(folding); i++) {
        if (node_is(node, folding[i].op_type)) {
            for (int input = 1; input < node->input_count; input++)
                then(map, folding[i].operation, input);
            return true;
        }
    }
    if (node_is(node, "Clip") && node->attributes.count == 0) {
        for (int bound = 1; bound <= 2; bound++)
            if (node_input(node, bound))
                then(map, bound == 1 ? MAP_MAXIMUM : MAP_MINIMUM, bound);
        return true;
    }
    /* The kernel converts as it loads and stores. */
    return node_is(node, "Cast") || node_is(node, "CastLike");
}

bool map_steps_of_node(const Gpu *gpu, const Node *node, MapSteps *map)
{
    const MapSteps *chain = table_get_pointer(&gpu->chains, node);
    *map = chain ? *chain : (MapSteps){0};
    if (chain)
        return true;
    if (node->input_count > MAP_MAX_INPUTS || !(spell_standard(node, map) || spell_activation(node, map)))
        return false;
    if (map->step_count == 0)
        then(map, MAP_IDENTITY, SOURCE_NONE);
    return true;
}

static const MapSteps *formula_of_call(const Call *call)
{
    if (!*call->prepared) {
        MapSteps *map = NEW(call->lasting, MapSteps);
        map_steps_of_node(call->backend, call->node, map);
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
