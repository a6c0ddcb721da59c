#include "ops/weight.h"

#include "graph/recipe.h"
#include "ops/eval.h"

#include <string.h>

Weight weight_of_matrix(const Tensor *matrix, bool by_columns)
{
    int64_t columns = matrix->dims[!by_columns], depth = matrix->dims[by_columns];
    int bits = dtype_is_float(matrix->dtype) ? 0 : dtype_bits(matrix->dtype);
    return (Weight){1,
                    columns,
                    depth,
                    bits,
                    depth,
                    {matrix, .column_stride = by_columns ? depth : 1, .depth_stride = by_columns ? 1 : columns},
                    .usual_zero = bits && dtype_is_signed(matrix->dtype) ? 1 << (bits - 1) : 0};
}

WeightTable table_by_column(const Tensor *tensor)
{
    return (WeightTable){tensor, .column_stride = tensor && tensor_count(tensor) > 1};
}

WeightTable table_columns(WeightTable table, int64_t first, int64_t step)
{
    table.first += first * table.column_stride;
    table.column_stride *= step;
    return table;
}

Weight weight_columns(const Weight *weight, int64_t first, int64_t step, int64_t count)
{
    Weight part = *weight;
    part.columns = count;
    part.elements = table_columns(weight->elements, first, step);
    part.scales = table_columns(weight->scales, first, step);
    part.zeros = table_columns(weight->zeros, first, step);
    return part;
}

int64_t weight_blocks(const Weight *weight)
{
    return (weight->depth + weight->block_size - 1) / weight->block_size;
}

bool weight_has_whole_zeros(const Weight *weight)
{
    return !weight->zeros.tensor || !dtype_is_float(weight->zeros.tensor->dtype);
}

bool weights_are_alike(const Weight *a, const Weight *b)
{
    return a->experts == b->experts && a->columns == b->columns && a->depth == b->depth && a->bits == b->bits &&
           a->block_size == b->block_size && a->elements.tensor->dtype == b->elements.tensor->dtype &&
           a->elements.depth_stride == b->elements.depth_stride && !a->zeros.tensor == !b->zeros.tensor &&
           a->usual_zero == b->usual_zero && a->may_round_input == b->may_round_input;
}

static Status append_bytes(void *context, const void *bytes, size_t size, Error *err)
{
    char **end = context;
    *end = mempcpy(*end, bytes, size);
    (void)err;
    return OK;
}

Status table_load(Arena *arena, WeightTable *table, Error *err)
{
    if (!table->tensor || table->tensor->data)
        return OK;
    const Tensor *stored = table->tensor;
    Tensor *copy = arena_copy(arena, stored, sizeof *stored);
    TRY(tensor_allocate(arena, copy, err));
    char *end = copy->data;
    table->tensor = copy;
    return tensor_stream(arena, stored, append_bytes, &end, err);
}

Status weight_load(Arena *arena, Weight *weight, Error *err)
{
    TRY(table_load(arena, &weight->elements, err));
    TRY(table_load(arena, &weight->scales, err));
    return table_load(arena, &weight->zeros, err);
}

static int64_t index_in(const WeightTable *table, int64_t expert, int64_t column, int64_t place)
{
    return table->first + expert * table->expert_stride + column * table->column_stride + place * table->depth_stride;
}

static int bits_in(const WeightTable *table)
{
    return table->bits ? table->bits : dtype_bits(table->tensor->dtype);
}

static int sign_bit_of(const WeightTable *table)
{
    return dtype_is_signed(table->tensor->dtype) ? 1 << (bits_in(table) - 1) : 0;
}

float table_number(const WeightTable *table, int64_t expert, int64_t column, int64_t place)
{
    const Tensor *tensor = table->tensor;
    int64_t index = index_in(table, expert, column, place);
    if (dtype_is_float(tensor->dtype))
        return (float)load_double(tensor->dtype, tensor->data, index);
    return (float)(packed_code(tensor->data, bits_in(table), index) ^ sign_bit_of(table));
}

float weight_scale(const Weight *weight, int64_t expert, int64_t column, int64_t block)
{
    return weight->scales.tensor ? table_number(&weight->scales, expert, column, block) : 1;
}

float weight_zero(const Weight *weight, int64_t expert, int64_t column, int64_t block)
{
    return weight->zeros.tensor ? table_number(&weight->zeros, expert, column, block) : (float)weight->usual_zero;
}

void weight_read_codes(const Weight *weight, int64_t expert, int64_t column, uint8_t *codes)
{
    enum { NIBBLE = 4 };
    const WeightTable *table = &weight->elements;
    const uint8_t *bytes = table->tensor->data;
    const int64_t first = index_in(table, expert, column, 0), step = table->depth_stride, depth = weight->depth;
    const int bits = weight->bits, sign = sign_bit_of(table);
    int64_t k = 0;
    for (; bits == NIBBLE && step == 1 && first % 2 == 0 && k + 1 < depth; k += 2) {
        codes[k] = (uint8_t)((bytes[(first + k) >> 1] & ((1 << NIBBLE) - 1)) ^ sign);
        codes[k + 1] = (uint8_t)((bytes[(first + k) >> 1] >> NIBBLE) ^ sign);
    }
    for (; k < depth; k++)
        codes[k] = (uint8_t)(packed_code(bytes, bits, first + k * step) ^ sign);
}

void weight_read_column(const Weight *weight, int64_t expert, int64_t column, float *values)
{
    for (int64_t first = 0, block = 0; first < weight->depth; first += weight->block_size, block++) {
        float scale = weight_scale(weight, expert, column, block), zero = weight_zero(weight, expert, column, block);
        for (int64_t k = first; k < first + weight->block_size && k < weight->depth; k++)
            values[k] = (table_number(&weight->elements, expert, column, k) - zero) * scale;
    }
}
