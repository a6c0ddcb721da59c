/* MoE and QMoE: each expert multiplies the tokens that chose it, and no other is read. */

#include "ops/microsoft/experts.h"

#include "runtime/cpu/coded.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"
#include "runtime/program.h"

#include <math.h>
#include <string.h>

typedef struct {
    Experts experts;
    Panels *weights[EXPERT_PARTS]; /* one for each expert */
    float *biases[EXPERT_PARTS];   /* [experts, columns], or NULL */
} Prepared;

static Status prepare_part(const Call *call, Prepared *prepared, ExpertPart part)
{
    const Weight *weight = &prepared->experts.weights[part];
    WeightTable bias = prepared->experts.biases[part];
    prepared->weights[part] = NEW_ARRAY(call->lasting, Panels, (size_t)weight->experts);
    TRY(weight_panels(call, weight, prepared->weights[part]));
    if (!bias.tensor)
        return OK;
    TRY(table_load(call->scratch, &bias, call->err));
    prepared->biases[part] = NEW_ARRAY(call->lasting, float, (size_t)(weight->experts * weight->columns));
    for (int64_t i = 0; i < weight->experts * weight->columns; i++)
        prepared->biases[part][i] = table_number(&bias, i / weight->columns, i % weight->columns, 0);
    return OK;
}

static Status prepare_experts(const Call *call)
{
    Prepared prepared = {experts_of(call->node, constant_inputs(call->scratch, call->node))};
    for (ExpertPart part = 0; part < EXPERT_PARTS; part++)
        if (prepared.experts.weights[part].experts)
            TRY(prepare_part(call, &prepared, part));
    *call->prepared = arena_copy(call->lasting, &prepared, sizeof prepared);
    return OK;
}

/* A pick is one of a token's experts: token * chosen + rank. */
typedef struct {
    int64_t picks;
    float *shares;
    int64_t *order, *ends; /* the picks, expert by expert, and where each expert's end */
} Routes;

static Status route(const Call *call, const Experts *experts, Routes *routes)
{
    const int64_t tokens = call->in[EXPERTS_LOGITS]->dims[0], count = experts->weights->experts;
    const float *logits, *mixing;
    TRY(cpu_optional_floats(call, EXPERTS_LOGITS, &logits));
    TRY(cpu_optional_floats(call, EXPERTS_MIXING, &mixing));
    const size_t picks = (size_t)(tokens * experts->chosen);
    int32_t *chosen = NEW_ARRAY(call->scratch, int32_t, picks);
    *routes = (Routes){(int64_t)picks, NEW_ARRAY(call->scratch, float, picks), NEW_ARRAY(call->scratch, int64_t, picks),
                       NEW_ARRAY(call->scratch, int64_t, (size_t)count + 1)};
    for (int64_t token = 0; token < tokens; token++)
        route_token(experts, logits + token * count, mixing ? mixing + token * count : NULL,
                    chosen + token * experts->chosen, routes->shares + token * experts->chosen);
    for (size_t pick = 0; pick < picks; pick++)
        routes->ends[chosen[pick] + 1]++;
    for (int64_t expert = 0; expert < count; expert++)
        routes->ends[expert + 1] += routes->ends[expert];
    for (size_t pick = 0; pick < picks; pick++)
        routes->order[routes->ends[chosen[pick]]++] = (int64_t)pick;
    return OK;
}

static Status project(const Call *call, ExpertPart part, int64_t expert, int64_t rows, const float *left, float *result)
{
    const Prepared *prepared = *call->prepared;
    const Weight *weight = &prepared->experts.weights[part];
    const float *biases = prepared->biases[part];
    Product product = {1,
                       rows,
                       weight->columns,
                       weight->depth,
                       {left, weight->depth, 1},
                       .right = prepared->weights[part][expert],
                       .bias = biases ? biases + expert * weight->columns : NULL};
    product.result = result;
    return product_run(call, &product);
}

static void apply_gate(const Simd *simd, const Experts *experts, float *gate, float *up, int64_t count)
{
    for (int64_t i = 0; (isfinite(experts->limit) || experts->beta != 0) && i < count; i++) {
        gate[i] = gate[i] > experts->limit ? experts->limit : gate[i];
        up[i] = (fabsf(up[i]) > experts->limit ? copysignf(experts->limit, up[i]) : up[i]) + experts->beta;
    }
    simd->unary(unary_of(experts->activation), experts->alpha, gate, gate, count);
    if (experts->gated)
        simd->binary(BINARY_MULTIPLY, gate, up, gate, count);
}

static Status add_expert(const Call *call, const Routes *routes, int64_t expert, const float *input, float *output)
{
    const Cpu *cpu = call->backend;
    const Experts *experts = &((const Prepared *)*call->prepared)->experts;
    const int64_t first = expert ? routes->ends[expert - 1] : 0, rows = routes->ends[expert] - first;
    const int64_t width = experts->weights->depth, inner = experts->weights->columns, *picks = routes->order + first;
    if (rows == 0)
        return OK;
    float *tokens = cpu_take(call, rows * width), *gate = cpu_take(call, rows * inner),
          *up = cpu_take(call, rows * inner);
    if (!tokens || !gate || !up)
        return OUT_OF_MEMORY;
    for (int64_t row = 0; row < rows; row++)
        memcpy(tokens + row * width, input + picks[row] / experts->chosen * width, (size_t)width * sizeof *tokens);
    TRY(project(call, EXPERT_GATE, expert, rows, tokens, gate));
    if (experts->gated)
        TRY(project(call, EXPERT_UP, expert, rows, tokens, up));
    apply_gate(cpu->simd, experts, gate, up, rows * inner);
    TRY(project(call, EXPERT_DOWN, expert, rows, gate, tokens));
    for (int64_t row = 0; row < rows; row++) {
        float *result = tokens + row * width, *sum = output + picks[row] / experts->chosen * width;
        cpu->simd->unary(UNARY_SCALE, routes->shares[picks[row]], result, result, width);
        cpu->simd->binary(BINARY_ADD, sum, result, sum, width);
    }
    return OK;
}

static Status run_experts(const Call *call)
{
    Cpu *cpu = cpu_begin(call);
    if (!*call->prepared)
        TRY(prepare_experts(call));
    const Experts *experts = &((const Prepared *)*call->prepared)->experts;
    const float *input = cpu_floats(call, call->in[EXPERTS_INPUT]);
    float *output = cpu_staging(call, call->out[0]);
    if (!input || !output)
        return OUT_OF_MEMORY;
    Routes routes;
    TRY(route(call, experts, &routes));
    cpu->simd->fill(0, output, view_count(call->out[0]));
    const size_t mark = cpu->workspace_taken;
    for (int64_t expert = 0; expert < experts->weights->experts; expert++) {
        TRY(add_expert(call, &routes, expert, input, output));
        cpu->workspace_taken = mark;
    }
    cpu_store(call, output, call->out[0]);
    return OK;
}

static bool accepts_experts(const Call *call)
{
    if (!*call->prepared && has_constant_experts(call->node)) {
        const Experts experts = experts_of(call->node, constant_inputs(call->scratch, call->node));
        return accepts_floats(call) && can_pack_codes(experts.weights) &&
               can_pack_codes(&experts.weights[EXPERT_DOWN]) &&
               (!experts.gated || can_pack_codes(&experts.weights[EXPERT_UP]));
    }
    return *call->prepared;
}

const Kernel *find_experts_kernel(const Node *node)
{
    static const Kernel kernel = {
        "experts", .accepts = accepts_experts, .run = run_experts,
        .unloaded_constants = ~(INPUT_BIT(EXPERTS_INPUT) | INPUT_BIT(EXPERTS_LOGITS) | INPUT_BIT(EXPERTS_MIXING))};
    return node_has_experts(node) ? &kernel : NULL;
}
