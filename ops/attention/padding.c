/* RemovePadding and RestorePadding, between [batch, tokens, width] and the real tokens laid end to end. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/sizes.h"

#include <string.h>

enum { TOKENS, OFFSETS, STARTS, LONGEST };

static Status count_tokens(const Infer *infer, Dim *total)
{
    const Tensor *counts = infer->in[1]->constant;
    Dim length = infer->in[0]->dims[1];
    *total = counts ? dim_of(0) : UNKNOWN_SIZE;
    for (int64_t row = 0; counts && row < tensor_count(counts); row++) {
        int64_t count = tensor_integer(counts, row);
        if (count < 0 || (dim_is_constant(length) && count > length.constant))
            return fail(infer->err, BAD_INPUT, "row %" PRId64 " cannot have %" PRId64 " tokens", row, count);
        *total = dim_add(*total, dim_of(count));
    }
    return OK;
}

static Status remove_padding_infer(Infer *infer)
{
    TRY(require_rank(infer, 0, 3, 3));
    const Dim *x = infer->in[0]->dims;
    TRY(require_sizes(infer, 1, "sequence_token_count", SIZES(x[0])));
    if (dim_mul(x[0], x[1]).constant > INT32_MAX)
        return reject(infer, "has more tokens than 32 bits can count");
    Dim total;
    TRY(count_tokens(infer, &total));
    declare_sizes(infer, TOKENS, SIZES(total, x[2]));
    declare_sizes(infer, OFFSETS, SIZES(x[0], x[1]));
    declare_sizes(infer, STARTS, SIZES(dim_add(x[0], dim_of(1))));
    declare_sizes(infer, LONGEST, SIZES(dim_of(1)));
    return OK;
}

static Status remove_padding_eval(Eval *eval)
{
    const Tensor *x = eval->in[0];
    const int32_t *counts = eval->in[1]->data;
    int32_t *offsets = eval->out[OFFSETS].data, *starts = eval->out[STARTS].data, *longest = eval->out[LONGEST].data;
    int64_t length = x->dims[1], width = x->dims[2], next_padding = eval->out[TOKENS].dims[0];
    starts[0] = *longest = 0;
    for (int64_t row = 0; row < x->dims[0]; row++) {
        memcpy(element_at(&eval->out[TOKENS], starts[row] * width), element_at(x, row * length * width),
               (size_t)(counts[row] * width) * dtype_size(x->dtype));
        for (int64_t token = 0; token < length; token++)
            offsets[token < counts[row] ? starts[row] + token : next_padding++] = (int32_t)(row * length + token);
        starts[row + 1] = starts[row] + counts[row];
        *longest = counts[row] > *longest ? counts[row] : *longest;
    }
    return OK;
}

static Status restore_padding_infer(Infer *infer)
{
    TRY(require_rank(infer, TOKENS, 2, 2));
    TRY(require_rank(infer, OFFSETS, 2, 2));
    const Dim *tokens = infer->in[TOKENS]->dims, *offsets = infer->in[OFFSETS]->dims;
    if (dim_at_least(tokens[0], dim_add(type_count(infer->in[OFFSETS]), dim_of(1))))
        return reject(infer, "has more tokens than token_offset has places");
    declare_sizes(infer, 0, SIZES(offsets[0], offsets[1], tokens[1]));
    return OK;
}

static Status restore_padding_eval(Eval *eval)
{
    const Tensor *tokens = eval->in[TOKENS];
    const int32_t *offsets = eval->in[OFFSETS]->data;
    int64_t places = tensor_count(eval->in[OFFSETS]), width = tokens->dims[1];
    memset(eval->out->data, 0, tensor_bytes(eval->out));
    for (int64_t token = 0; token < tokens->dims[0]; token++) {
        if (offsets[token] < 0 || offsets[token] >= places)
            return fail(eval->err, BAD_INPUT, "token_offset holds %" PRId32 ", but there are %" PRId64 " places",
                        offsets[token], places);
        memcpy(element_at(eval->out, offsets[token] * width), element_at(tokens, token * width),
               (size_t)width * dtype_size(tokens->dtype));
    }
    return OK;
}

const OpDef padding_ops[] = {
    MICROSOFT_OP("RemovePadding", 1, {2, 2}, {4, 4}, {T_ANY, T_INT32}, {T_AS_0, T_INT32, T_INT32, T_INT32},
                 .shape_inputs = 1 << 1, .infer = remove_padding_infer, .eval = remove_padding_eval,
                 .halves = HALVES_FLOAT16),
    MICROSOFT_OP("RestorePadding", 1, {2, 2}, {1, 1}, {T_ANY, T_INT32}, {T_AS_0}, .infer = restore_padding_infer,
                 .eval = restore_padding_eval, .halves = HALVES_FLOAT16),
    {0},
};
