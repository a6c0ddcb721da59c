/* Products by quantised weights, which stay one byte each and become floats a panel at a time. */

#include "ops/eval.h"
#include "ops/microsoft/products.h"
#include "ops/microsoft/steps.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/product.h"

typedef struct {
    const BlockWeights *from;
    const CodedWeights *to;
} Recoding;

static void recode_panel(const void *context, int64_t index, int worker)
{
    const BlockWeights *from = ((const Recoding *)context)->from;
    const CodedWeights *to = ((const Recoding *)context)->to;
    for (int64_t column = index * to->width; column < to->columns && column < (index + 1) * to->width; column++) {
        uint8_t *codes = coded_column(to, column);
        for (int64_t k = 0; k < to->depth; k++)
            codes[k * to->width] = block_code(from, column, k);
        for (int64_t block = 0; block < to->blocks; block++)
            set_coded_block(to, column, block, block_zero_point(from, column, block), block_scale(from, column, block));
    }
    (void)worker;
}

static Status prepare_blocks(const Call *call)
{
    const Cpu *cpu = call->backend;
    BlockWeights from;
    TRY(block_weights_open(call->node, input_tensors(call), &from, call->err));
    CodedWeights to = {from.depth, from.columns, from.block_size};
    TRY(coded_weights_allocate(call, &to));
    thread_pool_run(cpu->threads, parts_of(to.columns, to.width), (double)to.depth * (double)to.columns, recode_panel,
                    &(Recoding){&from, &to});
    *call->prepared = arena_copy(call->lasting, &to, sizeof to);
    return OK;
}

static Status run_blocks(const Call *call)
{
    cpu_begin(call);
    if (!*call->prepared)
        TRY(prepare_blocks(call));
    const CodedWeights *weights = *call->prepared;
    Product product;
    TRY(product_of_rows(call, call->in[0], weights->columns, &product));
    TRY(cpu_optional_floats(call, BLOCK_WEIGHTS_BIAS, &product.bias));
    product.right = coded_panels(weights);
    return product_to_output(call, &product);
}

static bool accepts_blocks(const Call *call)
{
    for (int i = 1; i < BLOCK_WEIGHTS_ORDER; i++)
        if (!is_fixed_input(call, i))
            return false;
    return accepts_floats(call) && !call_input(call, BLOCK_WEIGHTS_ORDER);
}

/* Which input plays each part. Inputs 0 and 1 are the two sides. */
enum { NONE = INT32_MAX };

typedef struct {
    int a_scale, b_scale, a_zero, b_zero, bias;
} ByteInputs;

static ByteInputs byte_inputs(const Node *node)
{
    if (node_is(node, "MatMulInteger"))
        return (ByteInputs){.a_scale = NONE, .b_scale = NONE, .a_zero = 2, .b_zero = 3, .bias = NONE};
    if (node_is_microsoft(node, "DynamicQuantizeMatMul"))
        return (ByteInputs){.a_scale = NONE, .b_scale = 2, .a_zero = NONE, .b_zero = 3, .bias = 4};
    return (ByteInputs){.a_scale = 2, .b_scale = 3, .a_zero = 4, .b_zero = 5, .bias = 6};
}

/* One for all columns or one for each. */
static float column_parameter(const View *view, int64_t column, float fallback)
{
    return view ? (float)load_double(view->dtype, view_data(view), view_count(view) == 1 ? 0 : column) : fallback;
}

static Status prepare_bytes(const Call *call, ByteInputs inputs, void **prepared)
{
    const View *matrix = call->in[1];
    const uint8_t *bytes = view_data(matrix);
    /* Signed codes and their zero points move up into the unsigned range. */
    uint8_t shift = matrix->dtype == DTYPE_INT8 ? -INT8_MIN : 0;
    CodedWeights weights = {matrix->dims[0], matrix->dims[1], matrix->dims[0]};
    TRY(coded_weights_allocate(call, &weights));
    for (int64_t column = 0; column < weights.columns; column++) {
        uint8_t *codes = coded_column(&weights, column);
        for (int64_t k = 0; k < weights.depth; k++)
            codes[k * weights.width] = (uint8_t)(bytes[k * weights.columns + column] + shift);
        set_coded_block(&weights, column, 0, column_parameter(call_input(call, inputs.b_zero), column, 0) + shift,
                        column_parameter(call_input(call, inputs.b_scale), column, 1));
    }
    *prepared = arena_copy(call->lasting, &weights, sizeof weights);
    return OK;
}

/* The left side as floats: its codes less their zero point, times their scale. */
static Status dequantize_left(const Call *call, ByteInputs inputs, Matrix *left)
{
    const Tensor *codes = input_tensors(call)[0];
    float zero = column_parameter(call_input(call, inputs.a_zero), 0, 0);
    float scale = column_parameter(call_input(call, inputs.a_scale), 0, 1);
    if (dtype_is_float(codes->dtype)) {
        Steps steps = {&(Eval){.node = call->node, .arena = call->scratch, .err = call->err}};
        codes = step_with(&steps, "DynamicQuantizeLinear", 1, &codes, 3);
        TRY(steps.status);
        scale = (float)tensor_double(&codes[1], 0);
        zero = (float)tensor_double(&codes[2], 0);
    }
    int64_t count = tensor_count(codes);
    float *values = cpu_take(call, count);
    if (!values)
        return OUT_OF_MEMORY;
    const uint8_t *bytes = codes->data;
    bool is_signed = codes->dtype == DTYPE_INT8;
    for (int64_t i = 0; i < count; i++)
        values[i] = ((float)(is_signed ? (int8_t)bytes[i] : bytes[i]) - zero) * scale;
    *left = (Matrix){values, codes->dims[codes->rank - 1], 1};
    return OK;
}

static Status run_bytes(const Call *call)
{
    cpu_begin(call);
    ByteInputs inputs = byte_inputs(call->node);
    if (!*call->prepared)
        TRY(prepare_bytes(call, inputs, call->prepared));
    const CodedWeights *weights = *call->prepared;
    Product product = {1, view_count(call->in[0]) / weights->depth, weights->columns, weights->depth,
                       .right = coded_panels(weights)};
    TRY(dequantize_left(call, inputs, &product.left));
    TRY(cpu_optional_floats(call, inputs.bias, &product.bias));
    if (call->out[0]->dtype != DTYPE_INT32)
        return product_to_output(call, &product);
    product.exact = view_data(call->out[0]);
    return product_run(call, &product);
}

static bool is_vector_of(const View *view, int64_t count)
{
    return !view || (view->rank <= 1 && view_count(view) == count);
}

static bool is_fixed_for_columns(const Call *call, int index, int64_t columns)
{
    const View *view = call_input(call, index);
    return is_fixed_input(call, index) && (is_vector_of(view, 1) || is_vector_of(view, columns));
}

static bool accepts_bytes(const Call *call)
{
    ByteInputs inputs = byte_inputs(call->node);
    const View *matrix = call->in[1];
    if (matrix->rank != 2 || view_count(matrix) == 0 || !is_fixed_input(call, 1))
        return false;
    int64_t columns = matrix->dims[1];
    return is_vector_of(call_input(call, inputs.a_scale), 1) && is_vector_of(call_input(call, inputs.a_zero), 1) &&
           is_fixed_for_columns(call, inputs.b_scale, columns) && is_fixed_for_columns(call, inputs.b_zero, columns) &&
           is_vector_of(call_input(call, inputs.bias), columns);
}

const Kernel *find_quantized_kernel(const Node *node)
{
    static const Kernel blocks = {"product by blocks", INPUT_BIT(0), .accepts = accepts_blocks, .run = run_blocks};
    static const Kernel bytes = {"product by bytes", .accepts = accepts_bytes, .run = run_bytes};
    if (node_is(node, "MatMulInteger") || node_is_microsoft(node, "DynamicQuantizeMatMul") ||
        node_is_microsoft(node, "MatMulIntegerToFloat"))
        return &bytes;
    return node_is_microsoft(node, "MatMulNBits") ? &blocks : NULL;
}
