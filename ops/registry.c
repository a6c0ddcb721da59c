#include "ops/families.h"

#include <string.h>

static const OpDef *const families[] = {
    source_ops,
    reshape_ops,
    layout_ops,
    slice_ops,
    gather_ops,
    arithmetic_ops,
    cast_ops,
    matmul_ops,
    logic_ops,
    unary_ops,
    activation_ops,
    reduce_ops,
    lanewise_ops,
    norm_ops,
    scatter_ops,
    conv_ops,
    pool_ops,
    pad_ops,
    quantize_ops,
    quantized_product_ops,
    search_ops,
    einsum_ops,
    resize_ops,
    grid_sample_ops,
    block_ops,
    fourier_ops,
    lstm_ops,
    control_ops,
    attention_ops,
    rotary_ops,
    padding_ops,
    microsoft_norm_ops,
    microsoft_activation_ops,
    microsoft_product_ops,
    block_weight_ops,
    block_gather_ops,
    quantized_attention_ops,
    expert_ops,
    qlinear_ops,
};

const OpDef *op_find(const char *domain, const char *name, int64_t opset)
{
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const OpDef *op = families[i]; op->name; op++)
            if (op->name[0] == name[0] && strcmp(op->name, name) == 0 && strcmp(op->domain, domain) == 0)
                return opset >= op->since_opset ? op : NULL;
    return NULL;
}

const OpDef *op_at(size_t index)
{
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const OpDef *op = families[i]; op->name; op++)
            if (index-- == 0)
                return op;
    return NULL;
}
