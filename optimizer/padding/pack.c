/*
 * Rewrites a region for real tokens alone. ONNX Runtime's packed attention is right only for right padding, so it is
 * told that the rows are right padded, while the tokens move in and out by their true places. Any mask works then.
 */

#include "ops/attention/attention.h"
#include "ops/op.h"
#include "optimizer/attention/projection.h"
#include "optimizer/padding/packed_bias.h"
#include "optimizer/padding/region.h"
#include "optimizer/rotary/rotary.h"

#include <math.h>
#include <string.h>

typedef struct {
    Region *region;
    Builder *build;
    Dim batch, length, count; /* the last is the number of real tokens */
    Value *real;              /* bool [batch, length] */
    Value *counted;           /* the same for the keys, if blocks count them */
    Value *real_places;       /* int64 [count]: row * length + position */
    Value *order;             /* int32 [batch, length]: those, then the places of the padding */
    Value *told_order;        /* the same if each row were right padded */
    Value *ranks;             /* int64 [batch, length]: each token's among the real ones. Only for padded attention */
    Value *cumulative;        /* int32 [batch + 1] */
} Packer;

static Value *build_places(Builder *build, Value *flags)
{
    Value *flat = BUILD(build, "Reshape", flags, build_ints(build, INTS(-1)));
    return BUILD(build, "Squeeze", BUILD(build, "NonZero", flat), build_ints(build, INTS(0)));
}

static Value *build_order(const Packer *packer, Value *real, Value *real_places)
{
    Builder *build = packer->build;
    Value *all = build_concat(build, 0, VALUES(real_places, build_places(build, BUILD(build, "Not", real))));
    Value *shape = build_shape(build, DIMS(packer->batch, packer->length));
    return BUILD(build, "Reshape", build_cast(build, all, DTYPE_INT32), shape);
}

/* The first place always counts, so that every padded one has a real token before it. */
static void build_ranks(Packer *packer, Value *real)
{
    Builder *build = packer->build;
    Value *flat = BUILD(build, "Reshape", real, build_ints(build, INTS(-1)));
    Value *places = build_range(build, dim_of(0), dim_mul(packer->batch, packer->length));
    flat = BUILD(build, "Or", flat, BUILD(build, "Equal", places, build_scalar(build, DTYPE_INT64, 0)));
    packer->real_places = build_places(build, flat);
    packer->count = packer->real_places->type.dims[0];
    Value *counts = BUILD(build, "CumSum", build_cast(build, flat, DTYPE_INT64), build_scalar(build, DTYPE_INT64, 0));
    packer->ranks = build_reshape(build, BUILD(build, "Sub", counts, build_scalar(build, DTYPE_INT64, 1)),
                                  DIMS(packer->batch, packer->length));
}

static void build_indices(Packer *packer)
{
    Builder *build = packer->build;
    Region *region = packer->region;
    Value *real = build_real_keys(region->rw, &region->scores, &region->padding);
    if (!packs_encoders(region->rw->options)) {
        build_ranks(packer, real);
        return;
    }
    if (region->key_counts) {
        Value *ends = build_unsqueeze(build, build_cast(build, region->key_counts, DTYPE_INT64), INTS(1));
        packer->counted = BUILD(build, "Less", build_range(build, dim_of(0), packer->length), ends);
        real = BUILD(build, "Or", real, packer->counted);
    }
    packer->real = real;
    Value *counts = build_reduce(build, "ReduceSum", build_cast(build, real, DTYPE_INT64), 1, false);
    Value *ends = BUILD(build, "CumSum", counts, build_scalar(build, DTYPE_INT64, 0));
    packer->cumulative =
        build_cast(build, build_concat(build, 0, VALUES(build_ints(build, INTS(0)), ends)), DTYPE_INT32);
    packer->real_places = build_places(build, real);
    packer->order = build_order(packer, real, packer->real_places);
    packer->count = packer->real_places->type.dims[0];
    Value *positions = build_range(build, dim_of(0), packer->length);
    Value *right_padded = BUILD(build, "Less", positions, build_unsqueeze(build, counts, INTS(1)));
    packer->told_order = build_order(packer, right_padded, build_places(build, right_padded));
}

/* Reshapes to `rows` followed by the axes of `like` from `first` on. */
static Value *build_rows(Builder *build, Value *value, Dim rows, const Type *like, int first)
{
    Dim dims[MAX_RANK] = {rows};
    memcpy(dims + 1, like->dims + first, (size_t)(like->rank - first) * sizeof *dims);
    return build_reshape(build, value, like->rank - first + 1, dims);
}

static Value *build_swapped(Builder *build, Value *value)
{
    const int64_t permutation[MAX_RANK] = {1, 0, 2, 3, 4, 5, 6, 7};
    return build_transpose(build, value, value->type.rank, permutation);
}

static Value *build_packed(const Packer *packer, Value *value, int token_axes, bool length_first)
{
    Builder *build = packer->build;
    const Type type = value->type;
    if (length_first)
        value = build_swapped(build, build_reshape(build, value,
                                                   DIMS(packer->length, packer->batch,
                                                        dim_product(type.rank - token_axes, type.dims + token_axes))));
    value = build_rows(build, value, dim_mul(packer->batch, packer->length), &type, token_axes);
    return build_on_axis(build, "Gather", 0, VALUES(value, packer->real_places));
}

/* RestorePadding takes only two types. */
static Value *build_in_places(const Packer *packer, Value *rows)
{
    Builder *build = packer->build;
    DType dtype = rows->type.dtype;
    if (packer->order && (dtype == DTYPE_FLOAT32 || dtype == DTYPE_FLOAT16) && !works_in_bfloat16(packer->region, rows))
        return build_end(build, build_begin(build, DOMAIN_MICROSOFT, "RestorePadding", VALUES(rows, packer->order)), 1);
    Dim width = value_dim(rows, 1);
    Value *zeros =
        build_expand(build, build_scalar(build, dtype, 0), DIMS(dim_mul(packer->batch, packer->length), width));
    Value *all = BUILD(build, "ScatterND", zeros, build_unsqueeze(build, packer->real_places, INTS(1)), rows);
    return build_reshape(build, all, DIMS(packer->batch, packer->length, width));
}

/* Padded positions come back as zeros. */
static Value *build_restored(const Packer *packer, const Tokens *tokens)
{
    Builder *build = packer->build;
    const Type *type = &tokens->type;
    Dim width = dim_product(type->rank - tokens->token_axes, type->dims + tokens->token_axes);
    Value *value = build_in_places(packer, build_reshape(build, tokens->packed, DIMS(packer->count, width)));
    return build_reshape(build, tokens->length_first ? build_swapped(build, value) : value, type->rank, type->dims);
}

/* `result` is the node's, with padding. An operand that is broadcast along the tokens is filled out first. */
static Value *packed_input(const Packer *packer, Value *input, const Member *member, const Tokens *result,
                           bool broadcasts)
{
    Tokens *tokens = tokens_of(packer->region, input);
    const Type *type = tokens ? &tokens->type : &input->type;
    bool is_whole = !broadcasts || type->rank == result->type.rank;
    if (tokens && tokens->packed && is_whole)
        return tokens->packed;
    if (tokens && tokens->packed)
        input = build_restored(packer, tokens);
    if (!broadcasts)
        return build_packed(packer, input, count_token_axes(packer->region, input, member->length_first),
                            member->length_first);
    Dim dims[MAX_RANK];
    for (int axis = 0, rank = result->type.rank; axis < rank; axis++)
        dims[axis] = axis < result->token_axes   ? result->type.dims[axis]
                     : rank - axis <= type->rank ? type->dims[axis - rank + type->rank]
                                                 : dim_of(1);
    return build_packed(packer, build_expand(packer->build, input, result->type.rank, dims), result->token_axes,
                        member->length_first);
}

/* A node that was written anew still reads its input until it is swept. */
static bool is_read_only_by(const Region *region, const Value *value, const Node *reader)
{
    for (const Use *use = value->uses; use; use = use->next) {
        const Tokens *result = tokens_of(region, node_output(use->node, 0));
        if (use->node != reader && !(result && result->packed && result->packed != use->node->outputs[0]))
            return false;
    }
    return true;
}

/* True if the queries, keys and values are the three equal parts of one float projection, and nothing else is. */
static bool find_own_projection(const Region *region, const Node *attention, Projection *projection)
{
    Rewrite *rw = region->rw;
    const Node *split = value_made_by(attention->inputs[0], "Split");
    if (!split || split->output_count != 3 || rw->options->skip[PASS_QKV])
        return false;
    for (int i = 0; i < 3; i++)
        if (attention->inputs[i] != split->outputs[i] || value_only_reader(split->outputs[i]) != attention ||
            !type_same_shape(&split->outputs[0]->type, &split->outputs[i]->type))
            return false;
    Value *result = split->inputs[0];
    return is_read_only_by(region, result, split) && projection_ending_at(rw, result, projection) &&
           !projection->quantised && result->type.rank == 2 && dim_is(value_dim(result, 1), projection->width);
}

/* The counted tokens come first, so their ranks are their places. Under right padding it hides no packed token. */
static Value *build_counted_bias(const Packer *packer, const Node *node)
{
    Builder *build = packer->build;
    const DType dtype = node->outputs[0]->type.dtype;
    const double low = fmax(node_float(node, "mask_filter_value", DEFAULT_MASK_VALUE), -dtype_max(DTYPE_FLOAT16));
    Value *bias =
        BUILD(build, "Where", packer->counted, build_scalar(build, dtype, 0), build_scalar(build, dtype, low));
    return build_expand(build, build_unsqueeze(build, bias, INTS(1, 2)),
                        DIMS(packer->batch, dim_of(1), packer->length, packer->length));
}

static Value *pack_bias(const Packer *packer, const FusedBlock *block)
{
    if (packer->counted)
        return build_counted_bias(packer, block->node);
    if (!block->has_bias)
        return NULL;
    Value *bias = node_input_for(block->node, FOR_BIAS);
    return block->window.is_all ? build_packed_window(packer->build, packer->real, bias, block->window)
                                : build_packed_bias(packer->build, packer->real, bias);
}

static Value *pack_attention(const Packer *packer, FusedBlock *block)
{
    Builder *build = packer->build;
    Rewrite *rw = packer->region->rw;
    const Node *old = block->node;
    Value *bias = pack_bias(packer, block);
    Projection projection;
    bool widens = works_in_bfloat16(packer->region, old->inputs[0]);
    DType dtype = old->outputs[0]->type.dtype;
    if (!widens && find_own_projection(packer->region, old, &projection)) {
        const Tensor *weight = projection.parts[PART_WEIGHT];
        Value *input = build_reshape(build, projection.input, DIMS(packer->count, dim_of(weight->dims[0])));
        Value *weights = build_part(rw, &projection, PART_WEIGHT), *shifts = build_part(rw, &projection, PART_BIAS);
        if (!shifts)
            shifts = build_constant(build, tensor_create(rw->model->arena, weight->dtype, 1, &projection.width, NULL));
        block->node = build_begin(build, DOMAIN_MICROSOFT, "PackedAttention",
                                  VALUES(input, weights, shifts, packer->told_order, packer->cumulative, bias));
        report_note(rw, "ONNX Runtime's quantisers pass over PackedAttention's weights: quantise the original and fuse "
                        "that, or add --skip qkv.");
        int64_t third = projection.width / 3;
        node_set_ints(block->node, "qkv_hidden_sizes", (int64_t[]){third, third, third}, 3);
    } else {
        Value *in[] = {old->inputs[0], old->inputs[1], old->inputs[2], bias};
        for (size_t i = 0; i < COUNT_OF(in) && widens; i++)
            in[i] = in[i] ? build_cast(build, in[i], DTYPE_FLOAT32) : NULL;
        block->node = build_begin(build, DOMAIN_MICROSOFT, "PackedMultiHeadAttention",
                                  VALUES(in[0], in[1], in[2], NULL, packer->told_order, packer->cumulative, in[3]));
    }
    node_set_attribute(block->node, *node_attribute(old, "num_heads"));
    node_set_attribute(block->node, *node_attribute(old, "scale"));
    if (block->window.is_all)
        property_set(rw->model->arena, &block->node->metadata, BIAS_HAS_WINDOW_KEY,
                     property_get(&old->metadata, BIAS_IS_WINDOW_KEY));
    block->report->became = block->node->op_type;
    block->is_encoder = false;
    return build_cast(build, build_end(build, block->node, 1), dtype);
}

/*
 * ONNX Runtime refuses a sequence longer than the table, so each token is one of its own. Its CUDA kernel takes only
 * 65,535 of those, so there all are one sequence, and an attribute lifts the first limit.
 */
static Value *pack_rotary(const Packer *packer, const Node *node)
{
    Builder *build = packer->build;
    Rotary rotary;
    Node padded = *node;
    Dim width = value_dim(node->inputs[0], 1);
    const bool is_one_sequence = packer->region->rw->options->target == TARGET_ORT_CUDA;
    const int64_t new_axis = is_one_sequence ? 0 : 1;
    Value *inputs[] = {build_unsqueeze(build, node->inputs[0], INTS(new_axis)), node->inputs[1], node->inputs[2],
                       node->inputs[3]};
    int positions = node_place_for(node, FOR_POSITIONS);
    inputs[positions] = build_unsqueeze(build, inputs[positions], INTS(new_axis));
    padded.inputs = inputs;
    rotary_of_node(&padded, &rotary);
    Value *rotated = build_rotary(packer->region->rw, &rotary, inputs[0]);
    if (is_one_sequence && rotated)
        node_set_int(rotated->producer, "is_packed_batching", 1);
    return build_reshape(build, rotated, DIMS(packer->count, width));
}

static Value *pack_transpose(Builder *build, const Node *node, int token_axes)
{
    size_t count;
    const int64_t *padded = node_ints(node, "perm", &count);
    int64_t permutation[MAX_RANK] = {0};
    for (size_t axis = (size_t)token_axes; axis < count; axis++)
        permutation[axis - token_axes + 1] = padded[axis] - token_axes + 1;
    return build_transpose(build, node->inputs[0], (int)count - token_axes + 1, permutation);
}

/* A new node for those whose attributes or inputs spell out the padded shape; NULL for the rest. */
static Value *pack_by_replacing(const Packer *packer, const Node *node, const Member *member, const Tokens *result)
{
    Builder *build = packer->build;
    if (member->block)
        return pack_attention(packer, member->block);
    if (node_kind(node) == KIND_ROTARY)
        return pack_rotary(packer, node);
    if (node_is(node, "Transpose"))
        return pack_transpose(build, node, result->token_axes);
    if (node_is(node, "Expand"))
        return build_expand(build, node->inputs[0], result->type.rank - result->token_axes,
                            result->type.dims + result->token_axes);
    if (node->op->traits & OP_RESHAPES)
        return build_rows(build, node->inputs[0], packer->count, &result->type, result->token_axes);
    return NULL;
}

/* Axes that count from the end mean the same with and without padding. */
static void count_axes_from_the_end(Builder *build, Node *node, int rank)
{
    int64_t axis = node_int(node, "axis", -1);
    if (axis >= 0)
        node_set_int(node, "axis", axis - rank);
    int input = node_place_for(node, FOR_AXES);
    const Tensor *listed = node_input_for(node, FOR_AXES) ? node->inputs[input]->type.constant : NULL;
    size_t count;
    const int64_t *attribute = node_ints(node, "axes", &count);
    if (!listed && !attribute)
        return;
    Arena *arena = node->graph->model->arena;
    Tensor *axes = listed ? tensor_create(arena, listed->dtype, listed->rank, listed->dims, NULL)
                          : tensor_create(arena, DTYPE_INT64, INTS((int64_t)count), NULL);
    for (int64_t i = 0; i < tensor_count(axes); i++) {
        axis = listed ? tensor_integer(listed, i) : attribute[i];
        store_integer(axes->dtype, axes->data, i, axis < 0 ? axis : axis - rank);
    }
    if (listed)
        node_set_input(node, input, build_constant(build, axes));
    else
        node_set_ints(node, "axes", axes->data, count);
}

static void pack_inputs(const Packer *packer, Node *node, const Member *member, const Tokens *result)
{
    bool broadcasts = node->op->traits & OP_ELEMENTWISE;
    int inner_rank = result->type.rank - result->token_axes;
    for (int i = 0; i < node->input_count; i++) {
        Value *input = node->inputs[i];
        if (member->token_inputs >> i & 1)
            node_set_input(node, i, packed_input(packer, input, member, result, broadcasts));
        else if (broadcasts && input && input->type.rank > inner_rank + 1)
            node_set_input(
                node, i,
                build_reshape(packer->build, input, inner_rank, input->type.dims + input->type.rank - inner_rank));
    }
}

static void restore_for_other_readers(const Packer *packer, Value *value)
{
    Value *restored = NULL;
    for (Use *use = value->uses, *next; use; use = next) {
        next = use->next;
        const Member *reader = table_get_pointer(&packer->region->members, use->node);
        if (reader && reader->is_packed)
            continue;
        restored = restored ? restored : build_restored(packer, tokens_of(packer->region, value));
        node_set_input(use->node, use->index, restored);
    }
}

static void pack_node(const Packer *packer, Node *node, const Member *member)
{
    Builder *build = packer->build;
    Tokens *result = tokens_of(packer->region, node->outputs[0]);
    const Tokens *first = tokens_of(packer->region, node->inputs[0]);
    int padded_rank = first ? first->type.rank : node->inputs[0]->type.rank;
    rewrite_at(packer->region->rw, node);
    pack_inputs(packer, node, member, result);
    if (build->status != OK)
        return;
    result->packed = pack_by_replacing(packer, node, member, result);
    if (!result->packed) {
        count_axes_from_the_end(build, node, padded_rank);
        build->status = node_infer(node, build->err);
        for (int i = 0; i < node->output_count; i++)
            if (tokens_of(packer->region, node->outputs[i]))
                tokens_of(packer->region, node->outputs[i])->packed = node->outputs[i];
    }
    for (int i = 0; i < node->output_count && build->status == OK; i++)
        if (tokens_of(packer->region, node->outputs[i]))
            restore_for_other_readers(packer, node->outputs[i]);
}

/* Its operands have another token's values at padded positions, which is one Gather, and which the mask hides. */
static void pack_around_attention(const Packer *packer, Node *node)
{
    enum { OPERANDS = 3 };
    Builder *build = packer->build;
    rewrite_at(packer->region->rw, node);
    for (int i = 0; i < OPERANDS; i++) {
        const Tokens *tokens = tokens_of(packer->region, node->inputs[i]);
        if (tokens && tokens->packed)
            node_set_input(node, i, build_on_axis(build, "Gather", 0, VALUES(tokens->packed, packer->ranks)));
    }
    build->before = node->next;
    tokens_of(packer->region, node->outputs[0])->packed = build_packed(packer, node->outputs[0], 2, false);
}

void pack_region(Region *region)
{
    Packer packer = {region, region->rw->build, region->scores.queries.batch, region->scores.key_count};
    packer.build->before = region->rw->graph->first;
    packer.build->prefix = "padding";
    build_indices(&packer);
    FOR_EACH_NODE (node, region->rw->graph) {
        const Member *member = table_get_pointer(&region->members, node);
        if (!member || !member->is_packed || packer.build->status != OK)
            continue;
        if (member->block && packer.ranks)
            pack_around_attention(&packer, node);
        else
            pack_node(&packer, node, member);
    }
}
