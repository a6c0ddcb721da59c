/* Reading and making RotaryEmbedding nodes. The two domains differ only in the order of their inputs. */

#include "optimizer/guards.h"
#include "optimizer/mask/sources.h"
#include "optimizer/rotary/positions.h"
#include "optimizer/rotary/rotary.h"

static int64_t fixed_size(const Value *value, int axis)
{
    return dim_is_constant(value_dim(value, axis)) ? value_dim(value, axis).constant : 0;
}

bool rotary_of_node(const Node *node, Rotary *rotary)
{
    if (node_is(node, "RotaryEmbedding") && node_input(node, 3))
        *rotary = (Rotary){node->inputs[3], node->inputs[1], node->inputs[2]};
    else if (node_is_microsoft(node, "RotaryEmbedding") && node_input(node, 3) &&
             !node_int(node, "is_packed_batching", 0))
        *rotary = (Rotary){node->inputs[1], node->inputs[2], node->inputs[3]};
    else
        return false;
    const Value *input = node->inputs[0];
    if (!node->op || rotary->cos->type.rank != 2 || rotary->positions->type.rank != 2 || input->type.rank < 3)
        return false;
    int64_t heads = input->type.rank == 4 ? 1 : node_int(node, "num_heads", 0);
    int64_t channels = node_int(node, "rotary_embedding_dim", 0);
    rotary->pairs = fixed_size(rotary->cos, 1);
    rotary->head_size = heads > 0 ? fixed_size(input, -1) / heads : 2 * rotary->pairs;
    rotary->interleaved = node_int(node, "interleaved", 0) != 0;
    return rotary->pairs > 0 && 2 * rotary->pairs == (channels ? channels : rotary->head_size);
}

bool rotary_tokens_agree(const Value *input, const Value *per_token)
{
    return per_token->type.rank >= 2 && dim_unify(value_dim(per_token, 1), value_dim(input, -2), EQUALITY_ASSUMED) &&
           (dim_is(value_dim(per_token, 0), 1) ||
            dim_unify(value_dim(per_token, 0), value_dim(input, 0), EQUALITY_ASSUMED));
}

bool same_rotary(const Rotary *a, const Rotary *b)
{
    return a->positions == b->positions && a->cos == b->cos && a->sin == b->sin && a->head_size == b->head_size &&
           a->interleaved == b->interleaved;
}

bool has_row_for_each_token(Rewrite *rw, const Rotary *rotary)
{
    if (positions_behind(rw, rotary->positions))
        return false;
    Sources sources = sources_of(rw, rotary->positions);
    for (size_t i = 0; i < sources.count; i++)
        if (sources.items[i]->is_input)
            return false;
    return true;
}

void guard_rotary_positions(Rewrite *rw, bool by_slots, Value *broken)
{
    if (by_slots)
        guard(rw, "positions_equal_to_slots", GUARD_EVERYWHERE, broken,
              "Each real token's position is its place in the cache.");
    else
        guard(rw, "consecutive_positions_in_a_first_prompt", GUARD_ONNXRUNTIME_ONLY, broken,
              "In a first prompt, all rows count their positions up from one start.");
}

bool step_back_over_rotary(const Frame *frame, Element *element)
{
    const Node *node = element->value->producer;
    const Dim *index = element->index;
    int last = element->value->type.rank - 1;
    Rotary rotary;
    if (!rotary_of_node(node, &rotary) || rotary.head_size != frame->size || last < 2 ||
        !dim_equal(value_dim(rotary.positions, 0), frame->batch) ||
        !dim_equal(value_dim(rotary.positions, 1), frame->length))
        return false;
    if (!dim_equal(index[0], frame->row) || !dim_equal(index[last - 1], frame->position) ||
        !dim_equal(dim_mod(index[last], dim_of(frame->size)), frame->channel))
        return false;
    element->value = node->inputs[0];
    return true;
}

Value *build_rotary(Rewrite *rw, const Rotary *rotary, Value *input)
{
    Builder *build = rw->build;
    Value *cos = build_cast(build, rotary->cos, input->type.dtype);
    Value *sin = build_cast(build, rotary->sin, input->type.dtype);
    Node *node =
        rw->options->target == TARGET_ONNX
            ? build_begin(build, DOMAIN_ONNX, "RotaryEmbedding", VALUES(input, cos, sin, rotary->positions))
            : build_begin(build, DOMAIN_MICROSOFT, "RotaryEmbedding", VALUES(input, rotary->positions, cos, sin));
    node_set_int(node, "num_heads", input->type.rank == 3 ? value_dim(input, 2).constant / rotary->head_size : 0);
    node_set_int(node, "interleaved", rotary->interleaved);
    if (2 * rotary->pairs != rotary->head_size)
        node_set_int(node, "rotary_embedding_dim", 2 * rotary->pairs);
    return build_end(build, node, 1);
}
