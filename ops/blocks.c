/* DepthToSpace and SpaceToDepth: square blocks of an image trade places with channels. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/walk.h"

enum { IMAGE_BATCH, IMAGE_CHANNELS, IMAGE_HEIGHT, IMAGE_WIDTH, IMAGE_RANK };

static const char *const modes[] = {"DCR", "CRD", NULL};

static Status divide_axis(Infer *infer, int axis, Dim divisor)
{
    Dim *size = &infer->out->dims[axis];
    if (dim_is_constant(*size) && size->constant % divisor.constant)
        return reject(infer, "the blocks do not fit axis %d of %s", axis, describe_shape(infer, infer->in[0]));
    *size = dim_div(*size, divisor);
    return OK;
}

static Status blocks_infer(Infer *infer)
{
    int mode;
    Dim side = dim_of(node_int(infer->node, "blocksize", 0)), area = dim_mul(side, side), *dims = infer->out->dims;
    if (side.constant <= 0)
        return reject(infer, "blocksize must be positive");
    TRY(infer_choice(infer, "mode", modes, &mode));
    TRY(require_rank(infer, 0, IMAGE_RANK, IMAGE_RANK));
    TRY(infer_same_shape(infer));
    if (node_is(infer->node, "DepthToSpace")) {
        dims[IMAGE_HEIGHT] = dim_mul(dims[IMAGE_HEIGHT], side);
        dims[IMAGE_WIDTH] = dim_mul(dims[IMAGE_WIDTH], side);
        return divide_axis(infer, IMAGE_CHANNELS, area);
    }
    dims[IMAGE_CHANNELS] = dim_mul(dims[IMAGE_CHANNELS], area);
    TRY(divide_axis(infer, IMAGE_HEIGHT, side));
    return divide_axis(infer, IMAGE_WIDTH, side);
}

static Status blocks_eval(Eval *eval)
{
    bool to_space = node_is(eval->node, "DepthToSpace"), channels_first = eval_choice(eval, "mode", modes);
    const int64_t *deep = (to_space ? eval->in[0] : eval->out)->dims;
    int64_t side = node_int(eval->node, "blocksize", 1), channels = deep[IMAGE_CHANNELS] / (side * side);
    int64_t width = deep[IMAGE_WIDTH], plane = deep[IMAGE_HEIGHT] * width;
    int64_t channel_step = channels_first ? side * side * plane : plane,
            block_step = channels_first ? plane : channels * plane;

    /* The wide image with its rows and columns split into blocks, and where the deep one keeps each element. */
    int64_t dims[] = {deep[IMAGE_BATCH], channels, deep[IMAGE_HEIGHT], side, width, side};
    Layout in_depth = {0, {deep[IMAGE_CHANNELS] * plane, channel_step, width, side * block_step, 1, block_step}};
    Layout in_space = dense_layout(COUNT_OF(dims), dims);
    copy_box(COUNT_OF(dims), dims, eval->in[0], to_space ? in_depth : in_space, eval->out,
             to_space ? in_space : in_depth);
    return OK;
}

const OpDef block_ops[] = {
    ONNX_OP("DepthToSpace", 1, {1, 1}, {1, 1}, {T_ANY}, {T_AS_0}, .infer = blocks_infer, .eval = blocks_eval,
            .kind = KIND_MOVER, .halves = HALVES_FLOAT16),
    ONNX_OP("SpaceToDepth", 1, {1, 1}, {1, 1}, {T_ANY}, {T_AS_0}, .infer = blocks_infer, .eval = blocks_eval,
            .kind = KIND_MOVER, .halves = HALVES_FLOAT16),
    {0},
};
