#include "optimizer/rotary/head_axes.h"

size_t possible_axes(const Value *value, const HeadAxes **axes)
{
    static const HeadAxes of_four[] = {{0, 1, 2, 3}, {0, 2, 1, 3}, {1, 2, 0, 3}, {0, 1, 3, 2}},
                          of_three[] = {{0, -1, 1, 2}};
    /* A slice assignment may put the channels first, and go from there straight to the transposed keys. */
    bool may_be_transposed =
        value_made_by(value, "Transpose") && value_made_by(value->producer->inputs[0], "ScatterND");
    *axes = value->type.rank == 4 ? of_four : of_three;
    return value->type.rank == 4 ? COUNT_OF(of_four) - !may_be_transposed : value->type.rank == 3;
}

bool frame_of(Tracer *tracer, Value *value, HeadAxes axes, Frame *frame, Element *element)
{
    Dim heads = axes.heads < 0 ? dim_of(1) : value_dim(value, axes.heads), size = value_dim(value, axes.channels);
    if (!dim_is_constant(heads) || !dim_is_constant(size) || heads.constant < 1 || size.constant < 2 ||
        size.constant > MAX_HEAD_SIZE || heads.constant > MAX_COLUMNS / size.constant)
        return false;
    *frame = frame_create(tracer, value_dim(value, axes.batch), value_dim(value, axes.length), heads.constant, 1,
                          size.constant);
    *element = (Element){value};
    element->index[axes.batch] = frame->row;
    element->index[axes.length] = frame->position;
    element->index[axes.channels] = frame->channel;
    if (axes.heads >= 0)
        element->index[axes.heads] = frame_head(frame);
    return true;
}

Value *build_like(Builder *build, Value *tokens, const Frame *frame, HeadAxes axes)
{
    if (axes.heads < 0)
        return tokens;
    int64_t permutation[] = {0, 0, 0, 0};
    permutation[axes.channels] = 3;
    permutation[axes.length] = 1;
    permutation[axes.heads] = 2;
    Value *heads =
        build_reshape(build, tokens, DIMS(frame->batch, frame->length, dim_of(frame->heads), dim_of(frame->size)));
    return build_transpose(build, heads, COUNT_OF(permutation), permutation);
}
