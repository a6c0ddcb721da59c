/* GatherBlockQuantized: a lookup in a table of codes, which share a scale and a zero point in blocks along one axis. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/microsoft/products.h"
#include "ops/sizes.h"

#include <limits.h>

enum { CODES, INDICES, SCALES, ZERO_POINTS };
enum { NIBBLE_BITS = 4, DEFAULT_BLOCK_SIZE = 128 };

typedef struct {
    int gather_axis, block_axis;
    int64_t bits, block_size;
    int64_t in_byte;           /* codes in each element of a uint8 table, along its last axis; otherwise 1 */
    Type table, scales, zeros; /* their shapes, with one element for each code */
} Lookup;

static Dim parts_to_hold(Dim count, int64_t part)
{
    return dim_div(dim_add(count, dim_of(part - 1)), dim_of(part));
}

static Status read_lookup(const Infer *infer, Lookup *lookup)
{
    const Node *node = infer->node;
    const Type *codes = infer->in[CODES];
    bool in_bytes = codes->dtype == DTYPE_UINT8;
    *lookup = (Lookup){.bits = node_int(node, "bits", NIBBLE_BITS),
                       .block_size = node_int(node, "block_size", DEFAULT_BLOCK_SIZE)};
    bool is_known = in_bytes
                        ? lookup->bits == 2 || lookup->bits == NIBBLE_BITS || lookup->bits == CHAR_BIT
                        : lookup->bits == NIBBLE_BITS && (codes->dtype == DTYPE_INT4 || codes->dtype == DTYPE_UINT4);
    if (!is_known)
        return unsupported(infer, "we do not implement codes of %" PRId64 " bits in %s", lookup->bits,
                           dtype_name(codes->dtype));
    if (lookup->block_size < 1 || lookup->block_size > INT32_MAX)
        return reject(infer, "block_size cannot be %" PRId64, lookup->block_size);
    TRY(resolve_axis(infer, node_int(node, "gather_axis", 0), codes->rank, &lookup->gather_axis));
    TRY(resolve_axis(infer, node_int(node, "quantize_axis", 1), codes->rank, &lookup->block_axis));

    int last = codes->rank - 1;
    lookup->in_byte = in_bytes ? CHAR_BIT / lookup->bits : 1;
    lookup->table = *codes;
    lookup->table.dims[last] = dim_mul(codes->dims[last], dim_of(lookup->in_byte));
    lookup->scales = lookup->table;
    lookup->scales.dims[lookup->block_axis] = parts_to_hold(lookup->table.dims[lookup->block_axis], lookup->block_size);
    lookup->zeros = lookup->scales;
    lookup->zeros.dims[last] = parts_to_hold(lookup->scales.dims[last], lookup->in_byte);
    return OK;
}

static Status block_gather_infer(Infer *infer)
{
    Lookup lookup;
    TRY(read_lookup(infer, &lookup));
    const Type *table = &lookup.table, *indices = infer->in[INDICES];
    TRY(require_sizes(infer, SCALES, "scales", table->rank, lookup.scales.dims));
    TRY(require_sizes(infer, ZERO_POINTS, "zero_points", table->rank, lookup.zeros.dims));
    TRY(infer_rank(infer, table->rank - 1 + indices->rank));
    infer->out->dtype = infer->in[SCALES]->dtype;
    Dim *size = infer->out->dims;
    for (int axis = 0; axis < table->rank; axis++) {
        if (axis != lookup.gather_axis)
            *size++ = table->dims[axis];
        for (int i = 0; axis == lookup.gather_axis && i < indices->rank; i++)
            *size++ = indices->dims[i];
    }
    return OK;
}

bool block_table_of(const Node *node, const Tensor *const *in, Weight *table)
{
    const Tensor *codes = in[CODES], *zeros = node_input(node, ZERO_POINTS) ? in[ZERO_POINTS] : NULL;
    int64_t gather_axis = node_int(node, "gather_axis", 0), block_axis = node_int(node, "quantize_axis", 1);
    if (codes->rank != 2 || gather_axis % 2 != 0 || block_axis % 2 == 0)
        return false;
    int bits = (int)node_int(node, "bits", NIBBLE_BITS), in_byte = codes->dtype == DTYPE_UINT8 ? CHAR_BIT / bits : 1;
    *table = (Weight){1,
                      codes->dims[0],
                      codes->dims[1] * in_byte,
                      bits,
                      node_int(node, "block_size", DEFAULT_BLOCK_SIZE),
                      {codes, bits, .column_stride = codes->dims[1] * in_byte, 1},
                      {in[SCALES], .column_stride = in[SCALES]->dims[1], 1},
                      {zeros, bits, .column_stride = zeros ? zeros->dims[1] * in_byte : 0, 1},
                      codes->dtype == DTYPE_UINT4 ? 0 : 1 << (bits - 1)};
    return true;
}

static int signed_code(const Tensor *codes, int64_t bits, int64_t index)
{
    int code = packed_code(codes->data, bits, index), half = 1 << (bits - 1);
    return codes->dtype == DTYPE_INT4 && code >= half ? code - 2 * half : code;
}

/* By flat index in the table. */
static float dequantize_element(const Eval *eval, const Lookup *lookup, Lanes blocks, int64_t index)
{
    const Tensor *codes = eval->in[CODES], *scales = eval->in[SCALES], *zeros = eval_input(eval, ZERO_POINTS);
    int64_t outer = index / blocks.inner / blocks.length,
            block = index / blocks.inner % blocks.length / lookup->block_size;
    int64_t at = (outer * scales->dims[lookup->block_axis] + block) * blocks.inner + index % blocks.inner;
    int zero = codes->dtype == DTYPE_UINT8 ? 1 << (lookup->bits - 1) : 0;
    if (zeros) {
        int64_t row = scales->dims[scales->rank - 1], padded_row = zeros->dims[zeros->rank - 1] * lookup->in_byte;
        zero = signed_code(zeros, lookup->bits, at / row * padded_row + at % row);
    }
    return (float)(signed_code(codes, lookup->bits, index) - zero) * (float)tensor_double(scales, at);
}

static Status block_gather_eval(Eval *eval)
{
    Inspection inspection;
    Lookup lookup;
    TRY(read_lookup(inspect_eval(&inspection, eval), &lookup));
    Tensor table = tensor_of_type(&lookup.table);
    Lanes rows = lanes_of(&table, lookup.gather_axis, lookup.gather_axis + 1);
    Lanes blocks = lanes_of(&table, lookup.block_axis, lookup.block_axis + 1);
    int64_t written = 0;
    for (int64_t outer = 0; outer < rows.outer; outer++) {
        for (int64_t i = 0; i < tensor_count(eval->in[INDICES]); i++) {
            int64_t row = tensor_integer(eval->in[INDICES], i);
            if (row < -rows.length || row >= rows.length)
                return fail(eval->err, BAD_INPUT, "the index %" PRId64 " lies outside a table of %" PRId64 " rows", row,
                            rows.length);
            int64_t first = (outer * rows.length + (row < 0 ? row + rows.length : row)) * rows.inner;
            for (int64_t j = 0; j < rows.inner; j++)
                store_double(eval->out->dtype, eval->out->data, written++,
                             dequantize_element(eval, &lookup, blocks, first + j));
        }
    }
    return OK;
}

/* Each result comes from one index, as in Gather. */
static void block_gather_depends(const Link *link, Dependence *on)
{
    int64_t axis = node_int(link->node, "gather_axis", 0);
    for (int i = 0; link->input == INDICES && axis >= 0 && i < link->infer->in[INDICES]->rank; i++)
        follow_axis(on, i, link->index[axis + i]);
}

const OpDef block_gather_ops[] = {
    MICROSOFT_OP("GatherBlockQuantized", 1, {3, 4}, {1, 1}, {T_PACKED, T_INDEX, T_FLOAT, T_AS_0},
                 .infer = block_gather_infer, .eval = block_gather_eval, .depends = block_gather_depends,
                 .purposes = {[1] = FOR_INDICES}, .attributes = "bits block_size quantize_axis gather_axis"),
    {0},
};
