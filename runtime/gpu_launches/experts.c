/* MoE and QMoE. The device chooses the experts, so the launches are the same whatever it chooses. */

#include "ops/microsoft/experts.h"

#include "runtime/gpu_launches/fusions.h"
#include "runtime/gpu_launches/weights.h"

#include <math.h>

enum { FIRST, SECOND, PRODUCTS };

typedef struct {
    Experts experts;
    StoredWeight weights[PRODUCTS];
    View biases[PRODUCTS]; /* without a buffer where there is none */
} Prepared;

static Status prepare_experts(const Call *call)
{
    Prepared own = {experts_of(call->node, constant_inputs(call->scratch, call->node))};
    const Experts *experts = &own.experts;
    const DType dtype = call->in[EXPERTS_INPUT]->dtype;
    for (int i = 0; i < PRODUCTS; i++) {
        const ExpertPart part = i == FIRST ? EXPERT_GATE : EXPERT_DOWN;
        TRY(gpu_store_weight(call, (WeightOrder){&experts->weights[part], 1 + (i == FIRST && experts->gated), dtype},
                             &own.weights[i]));
        if (experts->biases[part].tensor)
            TRY(gpu_join_tables(call, &experts->biases[part], &own.weights[i], experts->weights->experts, dtype,
                                &own.biases[i]));
    }
    *call->prepared = arena_copy(call->lasting, &own, sizeof own);
    return OK;
}

static Status take_room(const Call *call, DType dtype, int64_t count, void *address)
{
    View view;
    TRY(gpu_temporary(call->backend, dtype, 1, &count, &view, call->err));
    *(void **)address = device_data(&view);
    return OK;
}

/* A group is as small as most experts' picks still fit. */
static int32_t choose_group_rows(const RouteArgs *route, bool can_tile)
{
    const int64_t ample = 2 * (int64_t)route->tokens * route->chosen / route->experts;
    if (ample <= NARROW_ROWS || route->tokens <= NARROW_ROWS || route->type == ELEMENT_FLOAT32)
        return NARROW_ROWS;
    int32_t rows = WIDE_ROWS;
    while (can_tile && rows < TILED_ROWS && rows < ample && rows < route->tokens)
        rows *= 2;
    return rows;
}

static Status launch_route(const Call *call, RouteArgs *args)
{
    Gpu *gpu = call->backend;
    const Prepared *own = *call->prepared;
    const Experts *experts = &own->experts;
    const View *logits = call->in[EXPERTS_LOGITS];
    *args = (RouteArgs){element_type(logits->dtype), (int32_t)logits->dims[0], (int32_t)logits->dims[1],
                        (int32_t)experts->chosen, experts->normalizes};
    const int32_t picks = args->tokens * args->chosen;
    const bool can_tile = gpu_can_tile(gpu, &own->weights[FIRST]) && gpu_can_tile(gpu, &own->weights[SECOND]);
    args->group_rows = choose_group_rows(args, can_tile);
    args->group_count = picks <= args->experts ? picks : args->experts + (picks - args->experts) / args->group_rows;
    TRY(gpu_address(gpu, logits, &args->logits, call->err));
    TRY(gpu_address(gpu, call_input(call, EXPERTS_MIXING), &args->mixing, call->err));
    TRY(take_room(call, DTYPE_FLOAT32, picks, &args->shares));
    TRY(take_room(call, DTYPE_INT32, picks, &args->choices));
    TRY(take_room(call, DTYPE_INT32, picks, &args->picks));
    if (can_tile && args->group_rows > NARROW_ROWS)
        TRY(take_room(call, DTYPE_INT32, picks, &args->pickers));
    TRY(take_room(call, DTYPE_UINT8, args->group_count * (int64_t)sizeof(ExpertGroup), &args->groups));
    *QUEUE_LAUNCH(gpu->queue, route) = *args;
    return OK;
}

/* Replaces `rows` by the product's. */
static Status launch_product(const Call *call, const RouteArgs *route, int which, const void **rows)
{
    Gpu *gpu = call->backend;
    const Prepared *own = *call->prepared;
    const Experts *experts = &own->experts;
    const int32_t picks = route->tokens * route->chosen;
    LinearArgs args = {own->weights[which],
                       picks,
                       route->group_rows,
                       *rows,
                       .alpha = experts->alpha,
                       .beta = experts->beta,
                       .limit = which == FIRST ? experts->limit : INFINITY,
                       .output_type = route->type,
                       .groups = route->groups,
                       route->picks,
                       route->group_count,
                       which == FIRST ? route->chosen : 1};
    args.activation = which == FIRST ? map_operation_of(experts->activation) : MAP_IDENTITY;
    TRY(gpu_address(gpu, own->biases[which].buffer ? &own->biases[which] : NULL, &args.bias, call->err));
    TRY(take_room(call, call->out[0]->dtype, (int64_t)picks * args.weight.columns, &args.output));
    if (route->pickers) {
        args.picks = which == FIRST ? NULL : args.picks;
        *QUEUE_LAUNCH(gpu->queue, tiled) = args;
    } else {
        *QUEUE_LAUNCH(gpu->queue, skinny) = args;
    }
    *rows = args.output;
    return OK;
}

static Status run_experts(const Call *call)
{
    Gpu *gpu = call->backend;
    if (!*call->prepared)
        TRY(prepare_experts(call));
    const Prepared *own = *call->prepared;
    View input = *call->in[EXPERTS_INPUT];
    const void *rows;
    TRY(gpu_address(gpu, &input, &rows, call->err));
    if (!is_vector_aligned(rows)) {
        TRY(gpu_clone(gpu, &input, input.dtype, &input, call->err));
        rows = device_data(&input);
    }
    RouteArgs route;
    TRY(launch_route(call, &route));
    if (route.pickers) {
        const int64_t dims[] = {(int64_t)route.tokens * route.chosen, own->weights[FIRST].depth};
        View sorted;
        TRY(gpu_temporary(gpu, input.dtype, COUNT_OF(dims), dims, &sorted, call->err));
        TRY(gpu_gather_rows(gpu, &input, route.pickers, &sorted, call->err));
        rows = device_data(&sorted);
    }
    TRY(launch_product(call, &route, FIRST, &rows));
    TRY(launch_product(call, &route, SECOND, &rows));
    *QUEUE_LAUNCH(gpu->queue, mix) = (MixArgs){route.type,
                                               route.tokens,
                                               route.chosen,
                                               own->weights[SECOND].columns,
                                               rows,
                                               route.shares,
                                               device_data(call->out[0])};
    return OK;
}

static bool has_kernels_for(const Experts *experts)
{
    for (ExpertPart part = 0; part < EXPERT_PARTS; part++) {
        const Weight *weight = &experts->weights[part];
        const Tensor *bias = experts->biases[part].tensor;
        if (weight->experts &&
            (gpu_lacks_format(weight) || weight->depth % VECTOR_LENGTH || (bias && !is_gpu_float(bias->dtype))))
            return false;
    }
    return experts->weights->experts <= MOST_EXPERTS &&
           (!experts->gated || (weights_are_alike(experts->weights, &experts->weights[EXPERT_UP]) &&
                                !experts->biases[EXPERT_GATE].tensor == !experts->biases[EXPERT_UP].tensor));
}

static bool accepts_experts(const Call *call)
{
    if (view_count(call->in[EXPERTS_LOGITS]) > INT32_MAX / 2)
        return false;
    if (*call->prepared || !is_gpu_float(call->in[EXPERTS_INPUT]->dtype) || !has_constant_experts(call->node))
        return *call->prepared;
    const Experts experts = experts_of(call->node, constant_inputs(call->scratch, call->node));
    return has_kernels_for(&experts);
}

const KernelEntry expert_kernels[] = {
    {DOMAIN_MICROSOFT, "MoE", {"experts", .accepts = accepts_experts, .run = run_experts}},
    {DOMAIN_MICROSOFT, "QMoE", {"experts", .accepts = accepts_experts, .run = run_experts}},
    {0},
};
