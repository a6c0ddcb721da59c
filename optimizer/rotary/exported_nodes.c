/* RotaryEmbedding nodes that the exporter wrote. */

#include "optimizer/rotary/factor.h"
#include "optimizer/rotary/head_axes.h"

#include <string.h>

static bool read_token_table(const Frame *frame, Value *table, Factor *factors)
{
    Element element;
    if (table->type.rank != 3 || !element_broadcast(table, DIMS(frame->row, frame->position, frame->channel), &element))
        return false;
    const Term *term = trace(frame->tracer, element);
    for (int64_t pair = 0; pair < frame->size; pair++) {
        factors[pair] = (Factor){FACTOR_CONSTANT, 1};
        if (!factor_multiply(frame, &factors[pair], term, pair))
            return false;
    }
    return true;
}

/* The standard operator can take a cosine and a sine for each token. Attention needs them as tables by position. */
static void look_up_by_position(Rewrite *rw, Tracer *tracer, Node *node)
{
    Value *input = node->inputs[0], *cos = node->inputs[1];
    int64_t heads = input->type.rank == 4 ? 1 : node_int(node, "num_heads", 0);
    if (input->type.rank < 3 || cos->type.rank != 3 || heads < 1 || !dim_is_constant(value_dim(input, -1)) ||
        !dim_within(dim_sub(value_dim(cos, 2), dim_of(1)), dim_of(MAX_HEAD_SIZE)) ||
        !dim_is_constant(value_dim(cos, 2)))
        return;
    Rotary rotary = {.head_size = value_dim(input, -1).constant / heads,
                     .pairs = value_dim(cos, 2).constant,
                     .interleaved = node_int(node, "interleaved", 0) != 0};
    if (!rotary_tokens_agree(input, cos) || !rotary_tokens_agree(input, node->inputs[2]))
        return;
    Frame frame = frame_create(tracer, value_dim(input, 0), value_dim(input, -2), 1, 1, rotary.pairs);
    Factor *cosines = NEW_ARRAY(tracer->arena, Factor, 2 * (size_t)rotary.pairs), *sines = cosines + rotary.pairs;
    rewrite_at(rw, node);
    if (read_token_table(&frame, cos, cosines) && read_token_table(&frame, node->inputs[2], sines) &&
        factors_share_tables(cosines, sines, rotary.pairs) && build_tables(rw, &frame, cosines, sines, &rotary))
        value_replace(node->outputs[0], build_rotary(rw, &rotary, input));
}

/* The columns of one part of a head. The first part must be rotated, and is located before its rotation. */
static bool locate_part(Tracer *tracer, Value *part, HeadAxes axes, Rotary *rotary, Columns *columns)
{
    Frame frame;
    Element element;
    if (part->type.rank != 4 || !frame_of(tracer, part, axes, &frame, &element))
        return false;
    while (step_back(tracer, &element))
        continue;
    if (rotary && !(rotary_of_node(element.value->producer, rotary) && step_back_over_rotary(&frame, &element)))
        return false;
    while (step_back(tracer, &element))
        continue;
    return locate_columns(&frame, &element, columns);
}

/* A partial rotary is exported as a whole one of a slice, and a Concat with the rest. */
static bool widen_as(Rewrite *rw, Tracer *tracer, Node *concat, HeadAxes axes)
{
    Value *whole = concat->outputs[0];
    Frame frame;
    Element element;
    Rotary rotary;
    Columns turned, rest;
    if (!frame_of(tracer, whole, axes, &frame, &element) ||
        !locate_part(tracer, concat->inputs[0], axes, &rotary, &turned) ||
        !locate_part(tracer, concat->inputs[1], axes, NULL, &rest) || !same_layout(&turned.layout, &rest.layout))
        return false;
    Columns all = {turned.layout, NEW_ARRAY(tracer->arena, int64_t, (size_t)(turned.count + rest.count))};
    size_t turned_size = (size_t)rotary.head_size, rest_size = (size_t)frame.size - turned_size;
    for (size_t head = 0; head < (size_t)frame.heads; head++, all.count += frame.size) {
        memcpy(all.items + all.count, turned.items + head * turned_size, turned_size * sizeof *all.items);
        memcpy(all.items + all.count + turned_size, rest.items + head * rest_size, rest_size * sizeof *all.items);
    }
    rotary.head_size = frame.size;
    rewrite_at(rw, concat);
    value_replace(whole,
                  build_like(rw->build, build_rotary(rw, &rotary, build_columns(rw->build, &all)), &frame, axes));
    return true;
}

static void widen(Rewrite *rw, Tracer *tracer, Node *concat)
{
    const HeadAxes *orders;
    size_t count = concat->outputs[0]->type.rank == 4 ? possible_axes(concat->outputs[0], &orders) : 0;
    for (size_t i = 0; i < count && !widen_as(rw, tracer, concat, orders[i]); i++)
        continue;
}

static bool joins_rotated_channels(const Node *node)
{
    if (!node_is(node, "Concat") || node->input_count != 2 || axis_attribute(node, 0, 4) != 3)
        return false;
    const Node *source = node->inputs[0]->producer;
    while (is_layout(source))
        source = source->inputs[0]->producer;
    return source && strcmp(source->op_type, "RotaryEmbedding") == 0;
}

void normalise_rotary_nodes(Rewrite *rw)
{
    Arena *arena = arena_create_child(rw->scratch);
    FOR_EACH_NODE (node, rw->graph) {
        Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
        Rotary rotary;
        if (rotary_of_node(node, &rotary))
            rotary_tokens_agree(node->inputs[0], rotary.positions);
        else if (node->op && node_is(node, "RotaryEmbedding") && !node_input(node, 3))
            look_up_by_position(rw, &tracer, node);
        else if (node->op && joins_rotated_channels(node))
            widen(rw, &tracer, node);
        arena_reset(arena);
    }
    arena_destroy(arena);
}
