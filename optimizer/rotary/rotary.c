/* Finds the values that may be rotations, and replaces those that are. */

#include "optimizer/attention/blocks.h"
#include "optimizer/rotary/rotation.h"

#include <math.h>

enum { MAX_HEAD_SIZE = 4096 };

typedef struct {
    Rewrite *rw;
    Table mixed;       /* the values made of data times something that varies, by layouts and sums alone */
    Table comparisons; /* of table columns */
} Search;

typedef struct {
    int batch, heads, length; /* the axes that play each part; heads is -1 if there is one head and no axis for it */
} Axes;

static const Value *side_operand(const Flow *flow, const Node *product)
{
    Role left = role_of(flow, product->inputs[0]), right = role_of(flow, product->inputs[1]);
    return left == right ? NULL : product->inputs[left < right ? 0 : 1];
}

static bool is_signs(const Tensor *tensor)
{
    for (int64_t i = 0; i < tensor_count(tensor); i++)
        if (fabs(tensor_double(tensor, i)) != 1)
            return false;
    return true;
}

/* A scale or a norm's weight is the same for all tokens, and a mask for all channels. */
static bool may_be_wave(const Value *side)
{
    int varying = 0, fixed = 0;
    for (int axis = 0; axis < side->type.rank; axis++) {
        varying += !dim_is(value_dim(side, axis), 1);
        fixed += !dim_is(value_dim(side, axis), 1) && dim_is_constant(value_dim(side, axis));
    }
    return fixed && (varying > 1 || !side->type.constant);
}

static bool only_rearranges(const Node *node)
{
    return is_layout(node) || is_float_cast(node) || node_is(node, "Neg") || node_is(node, "Concat") ||
           node_is(node, "Gather");
}

static bool is_mixed(const Search *search, const Value *value)
{
    return table_get_pointer(&search->mixed, value) != NULL;
}

static bool mixes(const Search *search, const Node *node)
{
    if (node_is(node, "Mul")) {
        const Value *side = side_operand(search->rw->flow, node);
        return side && may_be_wave(side);
    }
    if (node_is(node, "Add") || node_is(node, "Sub"))
        return is_mixed(search, node->inputs[0]) && is_mixed(search, node->inputs[1]);
    for (int i = 0; i < node->input_count && only_rearranges(node); i++)
        if (is_mixed(search, node->inputs[i]))
            return true;
    return false;
}

/* The trace must end at the rotation's input, and not run on into a bias or a norm's weight. */
static bool is_opaque(const Value *value, const void *context)
{
    const Search *search = context;
    const Node *node = value->producer;
    if (role_of(search->rw->flow, value) == ROLE_SIDE_DATA || is_mixed(search, value) || only_rearranges(node))
        return false;
    const Value *side = node_is(node, "Mul") ? side_operand(search->rw->flow, node) : NULL;
    return !side || !side->type.constant || !is_signs(side->type.constant);
}

static Tracer tracer_for(Search *search, Arena *arena)
{
    Tracer tracer = tracer_create(arena, search->rw->model->dims, &search->rw->patterns);
    tracer.is_opaque = is_opaque;
    tracer.context = search;
    return tracer;
}

static bool frame_of(Tracer *tracer, Value *value, Axes axes, Frame *frame, Element *element)
{
    Dim heads = axes.heads < 0 ? dim_of(1) : value_dim(value, axes.heads), size = value_dim(value, -1);
    if (!dim_is_constant(heads) || !dim_is_constant(size) || heads.constant < 1 || size.constant < 2 ||
        size.constant > MAX_HEAD_SIZE || heads.constant > MAX_COLUMNS / size.constant)
        return false;
    *frame = frame_create(tracer, value_dim(value, axes.batch), value_dim(value, axes.length), heads.constant, 1,
                          size.constant);
    *element = (Element){value};
    element->index[axes.batch] = frame->row;
    element->index[axes.length] = frame->position;
    element->index[value->type.rank - 1] = frame->channel;
    if (axes.heads >= 0)
        element->index[axes.heads] = frame_head(frame);
    return true;
}

static Value *build_like(Builder *build, Value *tokens, const Frame *frame, Axes axes)
{
    if (axes.heads < 0)
        return tokens;
    int64_t permutation[] = {0, 0, 0, 3};
    permutation[axes.length] = 1;
    permutation[axes.heads] = 2;
    Value *heads =
        build_reshape(build, tokens, DIMS(frame->batch, frame->length, dim_of(frame->heads), dim_of(frame->size)));
    return build_transpose(build, heads, COUNT_OF(permutation), permutation);
}

static void record(Rewrite *rw, const Value *value, const Rotary *rotary)
{
    BlockReport *block = block_after(rw, value);
    rw->changed = true;
    if (!block) {
        rw->report->lone_rotaries++;
        return;
    }
    block->rotary_channels = 2 * rotary->pairs;
    block->rotary_interleaved = rotary->interleaved;
    if (block->outcomes[PASS_ROTARY] == OUTCOME_ABSENT)
        block->outcomes[PASS_ROTARY] = OUTCOME_DONE;
}

static bool fuse_as(Search *search, Tracer *tracer, Value *value, Axes axes, const char **obstacle)
{
    Rewrite *rw = search->rw;
    Frame frame;
    Element element;
    FoundRotation found;
    if (!frame_of(tracer, value, axes, &frame, &element))
        return false;
    if (!find_rotation(&frame, rw->flow, &search->comparisons, trace(tracer, element), &found)) {
        *obstacle = found.obstacle ? found.obstacle : *obstacle;
        return false;
    }
    Rotary rotary = {.head_size = frame.size, .pairs = found.pairs, .interleaved = found.interleaved};
    rewrite_at(rw, value->producer);
    if (!build_tables(rw, &frame, found.cosines, found.sines, &rotary)) {
        *obstacle = "its angles differ between heads";
        return false;
    }
    /* A rotation that was done in a wider type is done so inside the operator too. */
    DType dtype = found.input.layout.source->type.dtype;
    Value *input = build_columns(rw->build, &found.input);
    if (dtype_size(value->type.dtype) > dtype_size(dtype))
        input = build_cast(rw->build, input, value->type.dtype);
    Value *rotated = build_like(rw->build, build_rotary(rw, &rotary, input), &frame, axes);
    record(rw, value, &rotary);
    value_replace(value, build_cast(rw->build, rotated, value->type.dtype));
    return true;
}

static void fuse_value(Search *search, Value *value)
{
    static const Axes four_axes[] = {{0, 1, 2}, {0, 2, 1}, {1, 2, 0}}, three_axes[] = {{0, -1, 1}};
    Rewrite *rw = search->rw;
    const Axes *orders = value->type.rank == 4 ? four_axes : three_axes;
    size_t order_count = value->type.rank == 4 ? COUNT_OF(four_axes) : value->type.rank == 3;
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = tracer_for(search, arena);
    const char *obstacle = NULL;
    bool fused = false;
    for (size_t i = 0; i < order_count && !fused; i++)
        fused = fuse_as(search, &tracer, value, orders[i], &obstacle);
    arena_destroy(arena);
    /* Layouts after the sum meet the same obstacle. */
    if (!fused && obstacle && !only_rearranges(value->producer))
        decline(rw, block_after(rw, value), PASS_ROTARY, value->producer, "", "%s", obstacle);
}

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
static void look_up_by_position(Search *search, Node *node)
{
    Rewrite *rw = search->rw;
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
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = tracer_for(search, arena);
    Frame frame = frame_create(&tracer, value_dim(input, 0), value_dim(input, -2), 1, 1, rotary.pairs);
    Factor *cosines = NEW_ARRAY(arena, Factor, 2 * (size_t)rotary.pairs), *sines = cosines + rotary.pairs;
    rewrite_at(rw, node);
    if (read_token_table(&frame, cos, cosines) && read_token_table(&frame, node->inputs[2], sines) &&
        factors_share_tables(cosines, sines, rotary.pairs) && build_tables(rw, &frame, cosines, sines, &rotary))
        value_replace(node->outputs[0], build_rotary(rw, &rotary, input));
    arena_destroy(arena);
}

Status fuse_rotary(Rewrite *rw)
{
    Search search = {rw, {rw->scratch}, {rw->scratch}};
    VECTOR(Node *) nodes = {0};
    FOR_EACH_NODE (node, rw->graph) {
        if (node->op && mixes(&search, node))
            for (int i = 0; i < node->output_count; i++)
                if (node->outputs[i] && dtype_is_float(node->outputs[i]->type.dtype))
                    *table_slot_pointer(&search.mixed, node->outputs[i]) = node;
        VECTOR_PUSH(rw->scratch, nodes, node);
    }
    /* Backwards, so that a partial rotation is met whole before its turned part is met alone. */
    while (nodes.count) {
        Node *node = nodes.items[--nodes.count];
        Rotary existing;
        if (!node_is_read(node))
            node_remove(node);
        else if (rotary_of_node(node, &existing))
            rotary_tokens_agree(node->inputs[0], existing.positions);
        else if (node->op && node_is(node, "RotaryEmbedding") && !node_input(node, 3))
            look_up_by_position(&search, node);
        else if (is_mixed(&search, node_output(node, 0)) && !node_is(node, "Mul"))
            fuse_value(&search, node->outputs[0]);
    }
    return OK;
}
