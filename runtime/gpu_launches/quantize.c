/* Between floats and codes, outside products. */

#include "ops/eval.h"
#include "ops/microsoft/products.h"
#include "runtime/gpu_launches/weights.h"
#include "runtime/program.h"

enum { SCALE = 1, ZERO };

static bool has_plain_parameters(const Call *call)
{
    ElementType type;
    for (int i = 0; i < call->node->input_count; i++)
        if (call->in[i] && !element_type_of(call->in[i]->dtype, &type))
            return false;
    return element_type_of(call->out[0]->dtype, &type) &&
           (view_count(call->in[SCALE]) == 1 || node_int(call->node, "block_size", 0) <= 0);
}

/* The kernel computes in float32, which holds no wider codes exactly. */
static bool accepts_quantize(const Call *call)
{
    return has_plain_parameters(call) && dtype_size(call->out[0]->dtype) <= sizeof(int16_t) &&
           is_gpu_float(call->in[SCALE]->dtype) && !node_int(call->node, "precision", 0);
}

/* Gives the scale and the zero point the axes after theirs. */
static Status map_with_parameters(const Call *call, const MapSteps *map)
{
    View aligned[ZERO + 1];
    const View *in[ZERO + 1] = {call->in[0]};
    const bool is_single = view_count(call->in[SCALE]) == 1;
    for (int i = SCALE; i <= ZERO && call_input(call, i); i++) {
        int64_t dims[MAX_RANK] = {view_count(call->in[i]), 1, 1, 1, 1, 1, 1, 1};
        view_reshape(call->in[i], is_single ? 0 : in[0]->rank - call_axis(call, 1), dims, &aligned[i]);
        in[i] = &aligned[i];
    }
    return gpu_map(call->backend, map, COUNT_OF(in), in, call->out[0], call->err);
}

static void then(MapSteps *map, MapOperation operation, int8_t other)
{
    map->steps[map->step_count++] = (MapStep){operation, {SOURCE_PREVIOUS, other, SOURCE_NONE}};
}

static Status run_quantize(const Call *call)
{
    const DType codes = call->out[0]->dtype, precision = call->in[SCALE]->dtype;
    const float count = (float)(1 << dtype_bits(codes)), lowest = dtype_is_signed(codes) ? -count / 2 : 0;
    MapSteps map = single_map_step(MAP_DIVIDE, 2, 0);
    if (precision != DTYPE_FLOAT32)
        then(&map, precision == DTYPE_FLOAT16 ? MAP_ROUND_TO_FLOAT16 : MAP_ROUND_TO_BFLOAT16, SOURCE_NONE);
    then(&map, MAP_ROUND, SOURCE_NONE);
    if (call_input(call, ZERO))
        then(&map, MAP_ADD, ZERO);
    map.steps[map.step_count++] =
        (MapStep){MAP_CLAMP, {SOURCE_PREVIOUS, SOURCE_NONE, SOURCE_NONE}, lowest, lowest + count - 1};
    return map_with_parameters(call, &map);
}

static Status run_dequantize(const Call *call)
{
    MapSteps map = single_map_step(MAP_IDENTITY, 1, 0);
    if (call_input(call, ZERO))
        then(&map, MAP_SUBTRACT, ZERO);
    then(&map, MAP_MULTIPLY, SCALE);
    return map_with_parameters(call, &map);
}

static Status run_dynamic(const Call *call)
{
    Gpu *gpu = call->backend;
    View ranges;
    TRY(gpu_temporary(gpu, DTYPE_FLOAT32, 1, &(int64_t){2 * RANGE_PARTS}, &ranges, call->err));
    RoundingArgs args = {NULL,
                         view_count(call->in[0]),
                         device_data(&ranges),
                         device_data(call->out[0]),
                         device_data(call->out[ZERO]),
                         device_data(call->out[SCALE])};
    TRY(gpu_address(gpu, call->in[0], (const void **)&args.input, call->err));
    *QUEUE_LAUNCH(gpu->queue, rounding) = args;
    return OK;
}

enum { INDICES = 1 };

static bool read_table(const Call *call, Weight *table)
{
    const Tensor *const *in = constant_inputs(call->scratch, call->node);
    for (int i = 0; i < call->node->input_count; i++)
        if (i != INDICES && call->in[i] && !in[i])
            return false;
    return tensor_count(in[0]) > 0 && block_table_of(call->node, in, table) && !gpu_lacks_format(table);
}

static bool accepts_look_up(const Call *call)
{
    Weight table;
    return *call->prepared || read_table(call, &table);
}

static Status run_look_up(const Call *call)
{
    Gpu *gpu = call->backend;
    const View *indices = call->in[INDICES], *output = call->out[0];
    if (!*call->prepared) {
        Weight table;
        StoredWeight stored;
        if (!read_table(call, &table))
            return fail(call->err, UNSUPPORTED, "the CUDA back end cannot store this table");
        TRY(gpu_store_weight(call, (WeightOrder){&table, 1, output->dtype}, &stored));
        *call->prepared = arena_copy(call->lasting, &stored, sizeof stored);
    }
    UnpackArgs args = {*(const StoredWeight *)*call->prepared,
                       NULL,
                       view_count(indices),
                       node_label(call->node),
                       indices->dtype == DTYPE_INT64,
                       element_type(output->dtype),
                       device_data(output)};
    if (view_data(indices))
        TRY(check_indices(indices, args.weight.columns, call->err));
    TRY(gpu_address(gpu, indices, &args.indices, call->err));
    *QUEUE_LAUNCH(gpu->queue, unpack) = args;
    return OK;
}

const KernelEntry quantize_kernels[] = {
    {DOMAIN_ONNX, "QuantizeLinear", {"map", INPUT_BIT(0), .accepts = accepts_quantize, .run = run_quantize}},
    {DOMAIN_ONNX, "DequantizeLinear", {"map", INPUT_BIT(0), .accepts = has_plain_parameters, .run = run_dequantize}},
    {DOMAIN_ONNX, "DynamicQuantizeLinear", {"rounding", .run = run_dynamic}},
    {DOMAIN_MICROSOFT, "GatherBlockQuantized", {"unpack", .accepts = accepts_look_up, .run = run_look_up}},
    {0},
};
