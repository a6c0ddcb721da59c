#include "runtime/gpu_launches/weights.h"

#include "ops/eval.h"

#include <limits.h>
#include <string.h>

enum { NIBBLE_BITS = 4, MOST_GROUPS = RECORD_DEPTH / SHORTEST_GROUP };

static int64_t parts_of(int64_t count, int64_t part)
{
    return (count + part - 1) / part;
}

const char *gpu_lacks_format(const Weight *weight)
{
    if (weight->columns >= INT32_MAX / 4 || weight->depth >= INT32_MAX / RECORD_DEPTH ||
        parts_of(weight->columns, RECORD_COLUMNS) * parts_of(weight->depth, RECORD_DEPTH) >= INT32_MAX / 4)
        return "weights of this size";
    if (weight->bits && weight_blocks(weight) > 1 && weight->block_size % SHORTEST_GROUP)
        return "quantised weights in blocks that are no multiple of 16";
    const Tensor *scales = weight->scales.tensor, *zeros = weight->zeros.tensor;
    return (scales && !is_gpu_float(scales->dtype)) || (zeros && zeros->dtype == DTYPE_FLOAT64) ? "scales of this type"
                                                                                                : NULL;
}

static StoredWeight describe(WeightOrder order)
{
    const Weight *weight = order.parts;
    const int64_t size = (int64_t)dtype_size(order.dtype);
    StoredWeight stored = {.type = element_type(order.dtype),
                           .parts = order.part_count,
                           (int32_t)weight->columns,
                           (int32_t)weight->depth,
                           (int32_t)(RECORD_COLUMNS * RECORD_DEPTH * size),
                           order.part_count * weight->columns * weight->depth * size};
    if (!weight->bits)
        return stored;
    stored.bits = weight->bits > NIBBLE_BITS ? CHAR_BIT : NIBBLE_BITS;
    stored.groups = weight_blocks(weight) == 1 ? 1 : MOST_GROUPS;
    while (stored.groups > 1 && weight->block_size % (2 * RECORD_DEPTH / stored.groups) == 0)
        stored.groups /= 2;
    stored.has_offsets = weight->zeros.tensor || weight->usual_zero != 1 << (weight->bits - 1);
    stored.record_bytes = RECORD_COLUMNS * (RECORD_DEPTH * stored.bits / CHAR_BIT +
                                            stored.groups * (int32_t)size * (1 + stored.has_offsets));
    stored.expert_bytes = 2 * parts_of(stored.parts * weight->columns, PAIR_COLUMNS) *
                          parts_of(weight->depth, RECORD_DEPTH) * stored.record_bytes;
    return stored;
}

static Status upload_table(const Call *call, const WeightTable *table, CodeTable *uploaded)
{
    Memory *memory = ((Gpu *)call->backend)->memory;
    const Tensor *tensor = table->tensor;
    if (!tensor)
        return OK;
    const int bits = dtype_is_float(tensor->dtype) ? 0 : table->bits ? table->bits : dtype_bits(tensor->dtype);
    *uploaded = (CodeTable){NULL,
                            element_type(tensor->dtype),
                            bits,
                            bits && dtype_is_signed(tensor->dtype) ? 1 << (bits - 1) : 0,
                            table->first,
                            table->expert_stride,
                            table->column_stride,
                            table->depth_stride};
    TRY(memory_hold(memory, tensor_bytes(tensor), (void **)&uploaded->data, call->err));
    return memory_upload(memory, tensor, (void *)uploaded->data, call->err);
}

static Status copy_floats(const Call *call, const PackArgs *args, DType dtype)
{
    const StoredWeight *to = &args->weight;
    const CodeTable *from = &args->codes;
    Buffer plain = {.kind = BUFFER_BORROWED, .device = (void *)from->data, .made_on_device = true}, packed = plain;
    packed.device = to->data;
    const int64_t matrix = (int64_t)to->columns * to->depth;
    const View source = {dtype,
                         3,
                         {args->experts, to->columns, to->depth},
                         {from->expert_stride, from->column_stride, from->depth_stride},
                         from->first,
                         &plain};
    const View target = {
        dtype,  3, {args->experts, to->columns, to->depth}, {to->parts * matrix, to->depth, 1}, args->part * matrix,
        &packed};
    return gpu_copy(call->backend, &source, &target, call->err);
}

static Status fill_part(const Call *call, WeightOrder order, PackArgs *args)
{
    Gpu *gpu = call->backend;
    const Weight *weight = &order.parts[args->part];
    TRY(upload_table(call, &weight->elements, &args->codes));
    TRY(upload_table(call, order.is_unscaled ? &(WeightTable){0} : &weight->scales, &args->scales));
    TRY(upload_table(call, &weight->zeros, &args->zeros));
    if (weight->bits)
        *QUEUE_LAUNCH(gpu->queue, pack) = *args;
    else
        TRY(copy_floats(call, args, order.dtype));
    return queue_submit(gpu->queue, call->err);
}

/* The tables go through the device's memory, where they are reordered. */
static Status store_part(const Call *call, WeightOrder order, const StoredWeight *stored, int part)
{
    Memory *memory = ((Gpu *)call->backend)->memory;
    const Weight *weight = &order.parts[part];
    PackArgs args = {*stored, (int32_t)weight->experts, part,
                     .block_size = (int32_t)(weight_blocks(weight) == 1 ? weight->depth : weight->block_size),
                     weight->usual_zero};
    const Status status = fill_part(call, order, &args);
    memory_let_go(memory, (void *)args.codes.data);
    memory_let_go(memory, (void *)args.scales.data);
    memory_let_go(memory, (void *)args.zeros.data);
    return status;
}

static bool lies_as_stored(WeightOrder order)
{
    const Weight *first = order.parts, *last = &order.parts[order.part_count - 1];
    return order.constant && !first->bits && first->elements.depth_stride == 1 && first->elements.first == 0 &&
           first->elements.column_stride == first->depth && last->elements.tensor == first->elements.tensor &&
           last->elements.first == (order.part_count - 1) * first->columns * first->depth;
}

/* A Reshape keeps what this gives, so a table of embeddings and the product that is tied to it share their records. */
static int64_t identity_of(const Tensor *tensor)
{
    return !tensor ? 0 : tensor->data ? (intptr_t)tensor->data : (intptr_t)tensor->recipe;
}

typedef struct {
    const Call *call;
    WeightOrder order;
    StoredWeight *stored;
} Storing;

static Status store_parts(void *context, void *target, Error *err)
{
    const Storing *storing = context;
    (void)err;
    storing->stored->data = target;
    for (int part = 0; part < storing->order.part_count; part++)
        TRY(store_part(storing->call, storing->order, storing->stored, part));
    return OK;
}

Status gpu_store_weight(const Call *call, WeightOrder order, StoredWeight *stored)
{
    enum { TABLES = 3, FACTS = 4, SIZES = 7 };
    Gpu *gpu = call->backend;
    *stored = describe(order);
    if (lies_as_stored(order))
        return gpu_address(gpu, order.constant, (const void **)&stored->data, call->err);
    const Weight *first = order.parts;
    int64_t key[SIZES + 2 * TABLES * FACTS] = {order.dtype, order.is_unscaled, first->columns,   first->depth,
                                               first->bits, first->block_size, first->usual_zero};
    for (int i = 0; i < order.part_count * TABLES; i++) {
        const Weight *part = &order.parts[i / TABLES];
        const WeightTable *table = (const WeightTable *[]){&part->elements, &part->scales, &part->zeros}[i % TABLES];
        if (table->tensor)
            memcpy(key + SIZES + i * FACTS,
                   (int64_t[]){identity_of(table->tensor), table->first, table->column_stride, table->depth_stride},
                   FACTS * sizeof *key);
    }
    const SharedWeight weight = {key, sizeof key, (size_t)(first->experts * stored->expert_bytes), store_parts,
                                 &(Storing){call, order, stored}};
    return memory_share(gpu->memory, &weight, &stored->data, call->err);
}

Status gpu_join_tables(const Call *call, const WeightTable *tables, const StoredWeight *like, int64_t experts,
                       DType dtype, View *joined)
{
    Tensor *tensor = tensor_create(call->lasting, dtype, 1, &(int64_t){experts * like->parts * like->columns}, NULL);
    for (int part = 0; part < like->parts; part++) {
        WeightTable table = tables[part];
        TRY(table_load(call->scratch, &table, call->err));
        for (int64_t expert = 0; expert < experts; expert++)
            for (int64_t column = 0; column < like->columns; column++)
                store_double(dtype, tensor->data, (expert * like->parts + part) * like->columns + column,
                             table.tensor ? table_number(&table, expert, column, 0) : 1);
    }
    Memory *memory = ((Gpu *)call->backend)->memory;
    *joined = memory_constant(memory, tensor);
    /* It is not the model's, so it stays out of the store. */
    TRY(memory_hold(memory, tensor_bytes(tensor), &joined->buffer->device, call->err));
    return memory_upload(memory, tensor, joined->buffer->device, call->err);
}

bool gpu_can_tile(const Gpu *gpu, const StoredWeight *weight)
{
    return gpu->queue->device->is_hopper && weight->type != ELEMENT_FLOAT32 && weight->columns % VECTOR_LENGTH == 0 &&
           is_vector_aligned(weight->data);
}

Status gpu_weight_matrix(const Call *call, const StoredWeight *stored, DType dtype, View *matrix)
{
    Gpu *gpu = call->backend;
    const int64_t dims[] = {(int64_t)stored->parts * stored->columns, stored->depth};
    if (stored->bits) {
        TRY(gpu_temporary(gpu, dtype, 2, dims, matrix, call->err));
        *QUEUE_LAUNCH(gpu->queue, unpack) =
            (UnpackArgs){*stored, .output_type = element_type(dtype), device_data(matrix)};
        return OK;
    }
    *matrix = view_dense(dtype, 2, dims);
    matrix->buffer = NEW(call->scratch, Buffer);
    *matrix->buffer = (Buffer){BUFFER_CONSTANT, view_bytes(matrix), .device = stored->data, .made_on_device = true};
    return OK;
}
