#include "ops/microsoft/experts.h"

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/sizes.h"

#include <limits.h>
#include <math.h>
#include <string.h>

enum { DEFAULT_BITS = 4, FIRST_UNSUPPORTED = EXPERTS_MIXING + 1, STACK_RANK = 3 };
enum { APART, INTERLEAVED, HALVES };

typedef struct {
    const char *name;
    int elements, bias, scales, zeros;
} Places;

static const Places plain_places[EXPERT_PARTS] = {
    {"fc1", 2, 3, NO_INPUT, NO_INPUT}, {"fc3", 6, 7, NO_INPUT, NO_INPUT}, {"fc2", 4, 5, NO_INPUT, NO_INPUT}};
static const Places coded_places[EXPERT_PARTS] = {{"fc1", 2, 4, 3, 11}, {"fc3", 8, 10, 9, 13}, {"fc2", 5, 7, 6, 12}};

typedef struct {
    const char *name;
    Activation activation;
    bool gated;
} Spelling;

static const Spelling spellings[] = {
    {"relu", ACTIVATION_RELU},     {"gelu", ACTIVATION_TANH_GELU},    {"silu", ACTIVATION_SILU},
    {"identity", ACTIVATION_NONE}, {"swiglu", ACTIVATION_SILU, true}, {"geglu", ACTIVATION_TANH_GELU, true},
};

bool node_has_experts(const Node *node)
{
    return node_is_microsoft(node, "MoE") || node_is_microsoft(node, "QMoE");
}

bool has_constant_experts(const Node *node)
{
    for (int i = EXPERTS_LOGITS + 1; i < node->input_count && i < EXPERTS_MIXING; i++)
        if (node->inputs[i] && (node->inputs[i]->is_input || !node->inputs[i]->initializer))
            return false;
    return true;
}

static const Places *places_of(const Node *node)
{
    return node_is_microsoft(node, "QMoE") ? coded_places : plain_places;
}

static const Spelling *spelling_of(const Node *node)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (strcmp(node_string(node, "activation_type", "relu"), spellings[i].name) == 0)
            return &spellings[i];
    return NULL;
}

/* Files from before that attribute interleave the two. */
static int64_t joining_of(const Node *node)
{
    if (!spelling_of(node)->gated || node_input(node, places_of(node)[EXPERT_UP].elements))
        return APART;
    return node_int(node, "swiglu_fusion", APART) == HALVES ? HALVES : INTERLEAVED;
}

static int64_t bits_of(const Node *node, ExpertPart part)
{
    static const char *const names[] = {"fc1_expert_weight_bits", "fc3_expert_weight_bits", "fc2_expert_weight_bits"};
    return places_of(node) == coded_places
               ? node_int(node, names[part], node_int(node, "expert_weight_bits", DEFAULT_BITS))
               : 0;
}

static int64_t in_each_element(int64_t bits)
{
    return bits ? CHAR_BIT / bits : 1;
}

static Status check_features(const Infer *infer)
{
    const Node *node = infer->node;
    const char *format = node_string(node, "quant_type", "int");
    if (!spelling_of(node))
        return unsupported(infer, "we do not implement the activation '%s'", node_string(node, "activation_type", ""));
    if (node_int(node, "use_sparse_mixer", 0) || node_int(node, "swiglu_limit_after_activation", 0))
        return unsupported(infer, "we do not implement use_sparse_mixer or swiglu_limit_after_activation");
    for (int i = FIRST_UNSUPPORTED; i < node->input_count; i++)
        format = infer_input(infer, i) && strcmp(format, "int") == 0 ? "with global scales" : format;
    if (strcmp(format, "int") != 0)
        return unsupported(infer, "we implement experts of integers, not those of the format %s", format);
    for (ExpertPart part = 0; part < EXPERT_PARTS && places_of(node) == coded_places; part++)
        if (bits_of(node, part) != 2 && bits_of(node, part) != 4 && bits_of(node, part) != CHAR_BIT)
            return unsupported(infer, "we implement weights of 2, 4 and 8 bits, not of %" PRId64, bits_of(node, part));
    return OK;
}

static Status require_type(const Infer *infer, int index, bool suits, const char *wanted)
{
    const Type *type = infer_input(infer, index);
    return !is_typed(infer, type) || suits
               ? OK
               : reject(infer, "input %d is %s, but must be %s", index, dtype_name(type->dtype), wanted);
}

static Status check_types(const Infer *infer, const Places *places)
{
    const int indices[] = {places->elements, places->bias, places->scales, places->zeros};
    for (size_t i = 0; i < COUNT_OF(indices); i++) {
        DType dtype = infer_input(infer, indices[i]) ? infer->in[indices[i]]->dtype : DTYPE_UNKNOWN;
        bool holds_codes =
            places->scales != NO_INPUT && (indices[i] == places->elements || indices[i] == places->zeros);
        TRY(require_type(infer, indices[i], holds_codes ? dtype == DTYPE_UINT8 : dtype_is_float(dtype),
                         holds_codes ? "uint8" : "a float"));
    }
    return OK;
}

static Dim bytes_for(Dim count, int64_t bits)
{
    return count_steps(count, dim_of(in_each_element(bits)));
}

static Status check_codes(const Infer *infer, const Places *places, int64_t bits, const Dim *shape)
{
    const Type *scales = infer_input(infer, places->scales);
    const char *scale_name = arena_printf(infer->arena, "%s_scales", places->name);
    const char *zero_name = arena_printf(infer->arena, "%s_zero_points", places->name);
    if (!scales)
        return reject(infer, "%s is required", scale_name);
    if (scales->rank != STACK_RANK) {
        TRY(require_sizes(infer, places->scales, scale_name, SIZES(shape[0], shape[1])));
        return require_sizes(infer, places->zeros, zero_name, SIZES(shape[0], bytes_for(shape[1], bits)));
    }
    int64_t block_size = node_int(infer->node, "block_size", 0);
    Dim blocks = block_size > 0 ? dim_div(shape[2], dim_of(block_size)) : scales->dims[2];
    if (dim_is_constant(blocks) && dim_is_constant(shape[2]) &&
        (blocks.constant == 0 || shape[2].constant % (block_size > 0 ? block_size : blocks.constant) != 0))
        return reject(infer, "the depth of %s, %" PRId64 ", is no whole number of blocks", places->name,
                      shape[2].constant);
    TRY(require_sizes(infer, places->scales, scale_name, SIZES(shape[0], shape[1], blocks)));
    return require_sizes(infer, places->zeros, zero_name, SIZES(shape[0], shape[1], bytes_for(blocks, bits)));
}

/* `shape` is [experts, columns, depth]. */
static Status check_part(const Infer *infer, ExpertPart part, const Dim *shape)
{
    const Places *places = &places_of(infer->node)[part];
    const Type *elements = infer_input(infer, places->elements);
    const int64_t bits = bits_of(infer->node, part);
    if (!elements)
        return OK;
    TRY(check_types(infer, places));
    TRY(require_sizes(infer, places->elements, arena_printf(infer->arena, "%s_experts_weights", places->name),
                      SIZES(shape[0], shape[1], bytes_for(shape[2], bits))));
    TRY(require_sizes(infer, places->bias, arena_printf(infer->arena, "%s_experts_bias", places->name),
                      SIZES(shape[0], shape[1])));
    if (dim_is(shape[1], 0) || dim_is(shape[2], 0) ||
        (dim_is_constant(shape[2]) && shape[2].constant % in_each_element(bits)))
        return reject(infer, "%s is empty, or its rows are no whole bytes", places->name);
    return bits ? check_codes(infer, places, bits, shape) : OK;
}

/* ONNX Runtime's CUDA layout is stored as [experts, depth, columns]. */
static bool is_prepacked(const Infer *infer, Dim width)
{
    const Type *first = infer->in[coded_places[EXPERT_GATE].elements],
               *last = infer->in[coded_places[EXPERT_DOWN].elements];
    return node_int(infer->node, "weights_prepacked", -1) == 1 ||
           (dim_equal(first->dims[1], width) && sizes_differ(last->dims[1], width)) ||
           (dim_equal(first->dims[1], width) &&
            sizes_differ(dim_mul(first->dims[2], dim_of(in_each_element(bits_of(infer->node, EXPERT_GATE)))), width));
}

static Status experts_infer(Infer *infer)
{
    const Node *node = infer->node;
    const Places *places = places_of(node);
    int64_t chosen = node_int(node, "k", 1);
    TRY(check_features(infer));
    if (!infer_input(infer, places[EXPERT_DOWN].elements))
        return reject(infer, "fc2_experts_weights is required");
    TRY(require_rank(infer, EXPERTS_INPUT, 2, STACK_RANK));
    TRY(require_rank(infer, places[EXPERT_GATE].elements, STACK_RANK, STACK_RANK));
    TRY(require_rank(infer, places[EXPERT_DOWN].elements, STACK_RANK, STACK_RANK));
    const Type *input = infer->in[EXPERTS_INPUT], *down = infer->in[places[EXPERT_DOWN].elements];
    Dim width = input->dims[input->rank - 1], experts = down->dims[0];
    if (places == coded_places && is_prepacked(infer, width))
        return unsupported(
            infer,
            "its weights were packed for another engine's kernels; build the model with qmoe_weights_prepacked=0");
    if (chosen < 1 || (dim_is_constant(experts) && chosen > experts.constant))
        return reject(infer, "k is %" PRId64 ", but must be at least 1 and at most the number of experts", chosen);
    Dim inner = dim_mul(down->dims[2], dim_of(in_each_element(bits_of(node, EXPERT_DOWN))));
    Dim tokens = dim_product(input->rank - 1, input->dims);
    TRY(check_part(infer, EXPERT_GATE,
                   (Dim[]){experts, dim_mul(inner, dim_of(joining_of(node) == APART ? 1 : 2)), width}));
    TRY(check_part(infer, EXPERT_UP, (Dim[]){experts, inner, width}));
    TRY(check_part(infer, EXPERT_DOWN, (Dim[]){experts, width, inner}));
    TRY(require_sizes(infer, EXPERTS_LOGITS, "router_probs", SIZES(tokens, experts)));
    TRY(require_sizes(infer, EXPERTS_MIXING, "router_weights", SIZES(tokens, experts)));
    return infer_same_shape(infer);
}

static Weight read_weight(const Node *node, const Tensor *const *in, ExpertPart part)
{
    enum { ROUNDS_TO_BYTES = 4 };
    const Places *places = &places_of(node)[part];
    const Tensor *elements = in[places->elements];
    const int bits = (int)bits_of(node, part);
    const int64_t in_byte = in_each_element(bits), columns = elements->dims[1], depth = elements->dims[2] * in_byte;
    Weight weight = {elements->dims[0], columns, depth, bits, depth, {elements, bits, 0, columns * depth, depth, 1}};
    if (!bits)
        return weight;
    const Tensor *scales = in[places->scales], *zeros = node_input(node, places->zeros) ? in[places->zeros] : NULL;
    const int64_t blocks = scales->rank == STACK_RANK ? scales->dims[2] : 1;
    weight.block_size = depth / blocks;
    weight.scales = (WeightTable){scales, 0, 0, columns * blocks, blocks, 1};
    if (zeros)
        weight.zeros = (WeightTable){zeros,
                                     bits,
                                     0,
                                     tensor_count(zeros) / weight.experts * in_byte,
                                     zeros->rank == STACK_RANK ? zeros->dims[2] * in_byte : 1,
                                     1};
    weight.usual_zero = 1 << (bits - 1);
    weight.may_round_input = node_int(node, "accuracy_level", 0) == ROUNDS_TO_BYTES;
    return weight;
}

Experts experts_of(const Node *node, const Tensor *const *in)
{
    const Spelling *spelling = spelling_of(node);
    const Places *places = places_of(node);
    const bool has_parameters = spelling->gated && spelling->activation == ACTIVATION_SILU;
    Experts experts = {.gated = spelling->gated || node_input(node, places[EXPERT_UP].elements),
                       spelling->activation,
                       has_parameters ? node_float(node, "activation_alpha", 1) : 1,
                       has_parameters ? node_float(node, "activation_beta", 0) : 0,
                       has_parameters ? node_float(node, "swiglu_limit", INFINITY) : INFINITY,
                       node_int(node, "k", 1),
                       node_int(node, "normalize_routing_weights", 0) == 1};
    for (ExpertPart part = 0; part < EXPERT_PARTS; part++) {
        if (!node_input(node, places[part].elements))
            continue;
        experts.weights[part] = read_weight(node, in, part);
        if (node_input(node, places[part].bias))
            experts.biases[part] =
                (WeightTable){in[places[part].bias], .expert_stride = experts.weights[part].columns, 1};
    }
    const int64_t joining = joining_of(node), inner = experts.weights[EXPERT_DOWN].depth;
    for (int part = EXPERT_UP; joining != APART && part >= EXPERT_GATE; part--) {
        int64_t first = joining == HALVES ? part * inner : part, step = joining == HALVES ? 1 : 2;
        experts.weights[part] = weight_columns(&experts.weights[EXPERT_GATE], first, step, inner);
        experts.biases[part] = table_columns(experts.biases[EXPERT_GATE], first, step);
    }
    return experts;
}

/* NaN counts as the lowest, so that there is an order. */
static bool precedes(const float *logits, int32_t a, int32_t b)
{
    float first = isnan(logits[a]) ? -INFINITY : logits[a], second = isnan(logits[b]) ? -INFINITY : logits[b];
    return first > second || (first == second && a < b);
}

void route_token(const Experts *experts, const float *logits, const float *mixing, int32_t *chosen, float *shares)
{
    const int32_t count = (int32_t)experts->weights->experts;
    float total = 0, all = 0;
    for (int64_t rank = 0; rank < experts->chosen; rank++) {
        int32_t best = -1;
        for (int32_t expert = 0; expert < count; expert++)
            if ((rank == 0 || precedes(logits, chosen[rank - 1], expert)) &&
                (best < 0 || precedes(logits, expert, best)))
                best = expert;
        chosen[rank] = best;
        total += shares[rank] = mixing ? mixing[best] : expf(logits[best] - logits[chosen[0]]);
    }
    for (int32_t expert = 0; expert < count; expert++)
        all += expf(logits[expert] - logits[chosen[0]]);
    const float divisor = experts->normalizes ? total : mixing ? 1 : all;
    for (int64_t rank = 0; rank < experts->chosen; rank++)
        shares[rank] = divisor == 0 ? 0 : shares[rank] / divisor;
}

static float project(const Experts *experts, ExpertPart part, int64_t expert, int64_t column, const float *x,
                     float *line)
{
    const Weight *weight = &experts->weights[part];
    double sum = experts->biases[part].tensor ? table_number(&experts->biases[part], expert, column, 0) : 0;
    weight_read_column(weight, expert, column, line);
    for (int64_t k = 0; k < weight->depth; k++)
        sum += (double)x[k] * line[k];
    return (float)sum;
}

static float activated(const Experts *experts, float x)
{
    const float slope = 0.79788456F, cubic = 0.044715F;
    x = x > experts->limit ? experts->limit : x;
    switch (experts->activation) {
    case ACTIVATION_RELU:
        return x < 0 ? 0 : x;
    case ACTIVATION_SILU:
        return x / (1 + expf(-experts->alpha * x));
    case ACTIVATION_TANH_GELU:
        return x / 2 * (1 + tanhf(slope * (x + cubic * x * x * x)));
    default:
        return x;
    }
}

/* `room` has the inner width, and then the wider of that and the outer one. */
static void add_expert(const Experts *experts, int64_t expert, float share, const float *x, float *y, float *room)
{
    const Weight *down = &experts->weights[EXPERT_DOWN];
    float *hidden = room, *line = room + down->depth;
    for (int64_t i = 0; i < down->depth; i++) {
        hidden[i] = activated(experts, project(experts, EXPERT_GATE, expert, i, x, line));
        float up = experts->gated ? project(experts, EXPERT_UP, expert, i, x, line) : 1;
        hidden[i] *= (fabsf(up) > experts->limit ? copysignf(experts->limit, up) : up) + experts->beta;
    }
    for (int64_t i = 0; i < down->columns; i++)
        y[i] += share * project(experts, EXPERT_DOWN, expert, i, hidden, line);
}

static Status experts_eval(Eval *eval)
{
    const Experts experts = experts_of(eval->node, eval->in);
    const Weight *down = &experts.weights[EXPERT_DOWN];
    Tensor input, logits, mixing = {0}, result;
    TRY(eval_converted(eval, eval->in[EXPERTS_INPUT], DTYPE_FLOAT32, &input));
    TRY(eval_converted(eval, eval->in[EXPERTS_LOGITS], DTYPE_FLOAT32, &logits));
    if (eval_input(eval, EXPERTS_MIXING))
        TRY(eval_converted(eval, eval->in[EXPERTS_MIXING], DTYPE_FLOAT32, &mixing));
    TRY(eval_staging(eval, eval->out, DTYPE_FLOAT32, &result));
    fill_tensor(&result, NULL);
    int32_t *chosen = eval_scratch(eval, DTYPE_INT32, experts.chosen);
    float *shares = eval_scratch(eval, DTYPE_FLOAT32, experts.chosen + 2 * down->depth + down->columns);
    if (!chosen || !shares)
        return OUT_OF_MEMORY;
    for (int64_t token = 0; token < logits.dims[0]; token++) {
        route_token(&experts, element_at(&logits, token * down->experts),
                    mixing.data ? element_at(&mixing, token * down->experts) : NULL, chosen, shares);
        for (int64_t rank = 0; rank < experts.chosen; rank++)
            add_expert(&experts, chosen[rank], shares[rank], element_at(&input, token * down->columns),
                       element_at(&result, token * down->columns), shares + experts.chosen);
    }
    store_result(&result, eval->out);
    return OK;
}

static void experts_depends(const Link *link, Dependence *on)
{
    const Type *input = link->infer->in[EXPERTS_INPUT];
    if (link->input == EXPERTS_INPUT)
        depends_along_last_axis(link, on);
    else if (link->input == EXPERTS_LOGITS || link->input == EXPERTS_MIXING)
        follow_axis(on, 0,
                    input->rank == 2 ? link->index[0]
                                     : dim_add(dim_mul(link->index[0], input->dims[1]), link->index[1]));
}

#define SHARED_ATTRIBUTES                                                                                              \
    "k activation_type activation_alpha activation_beta normalize_routing_weights use_sparse_mixer swiglu_fusion "     \
    "swiglu_limit swiglu_limit_after_activation"

const OpDef expert_ops[] = {
    MICROSOFT_OP("MoE", 1, {3, 8}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_AS_0, T_AS_0, T_AS_0, T_AS_0}, {T_AS_0},
                 .infer = experts_infer, .eval = experts_eval, .depends = experts_depends,
                 .attributes = SHARED_ATTRIBUTES),
    MICROSOFT_OP("QMoE", 1, {3, EXPERTS_MOST_INPUTS}, {1, 1}, {T_FLOAT, T_AS_0, [EXPERTS_MIXING] = T_AS_0}, {T_AS_0},
                 .infer = experts_infer, .eval = experts_eval, .depends = experts_depends,
                 .attributes =
                     SHARED_ATTRIBUTES " expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits "
                                       "fc3_expert_weight_bits block_size quant_type weights_prepacked accuracy_level"),
    {0},
};
