/* Finds the values that may be rotations, and replaces those that are. */

#include "optimizer/attention/blocks.h"
#include "optimizer/rotary/head_axes.h"
#include "optimizer/rotary/rotation.h"

#include <math.h>

enum { MAX_STEPS_TO_SUM = 4 };

typedef struct {
    Rewrite *rw;
    Table mixed;       /* the values made of data times something that varies, by layouts and sums alone */
    Table misses;      /* for those that are part of a larger one, how far that got */
    Table comparisons; /* of table columns */
} Search;

static const Value *side_operand(const Flow *flow, const Node *product)
{
    Provenance left = provenance_of(flow, product->inputs[0]), right = provenance_of(flow, product->inputs[1]);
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
           node_is(node, "Gather") || node_is(node, "ScatterND");
}

static bool is_mixed(const Search *search, const Value *value)
{
    return table_get_pointer(&search->mixed, value) != NULL;
}

/* Unlike a norm's weight for each head, a wave's product goes on into a sum with another. */
static bool feeds_sum(const Flow *flow, const Value *value, int steps)
{
    for (const Use *use = value->uses; use; use = use->next) {
        const Node *reader = use->node;
        if ((node_is(reader, "Add") || node_is(reader, "Sub")) &&
            provenance_of(flow, reader->inputs[!use->index]) != FROM_SIDE_DATA)
            return true;
        if (steps && only_rearranges(reader) && node_output(reader, 0) &&
            feeds_sum(flow, reader->outputs[0], steps - 1))
            return true;
    }
    return false;
}

static bool mixes(const Search *search, const Node *node)
{
    if (node_is(node, "Mul")) {
        const Value *side = side_operand(search->rw->flow, node);
        return side && may_be_wave(side) && feeds_sum(search->rw->flow, node->outputs[0], MAX_STEPS_TO_SUM);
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
    if (provenance_of(search->rw->flow, value) == FROM_SIDE_DATA || is_mixed(search, value))
        return false;
    if (node_is(node, "Concat")) /* of channels, not of heads or tokens */
        return axis_attribute(node, 0, value->type.rank) < (value->type.rank > 4 ? 3 : value->type.rank - 1);
    if (only_rearranges(node))
        return false;
    const Value *side = node_is(node, "Mul") ? side_operand(search->rw->flow, node) : NULL;
    return !side || !side->type.constant || !is_signs(side->type.constant);
}

/* Where only some tokens turn, the rotation's input is what was cut from all of them, or written among them. */
static bool chooses_tokens(const Value *value, const void *context)
{
    const Search *search = context;
    const Node *node = value->producer;
    if (provenance_of(search->rw->flow, value) == FROM_SIDE_DATA || is_mixed(search, value) || !only_rearranges(node))
        return false;
    const Value *all = node->inputs[0];
    return node_is(node, "ScatterND") ||
           (all->type.rank == value->type.rank && value->type.rank > 0 && !node_is(node, "Concat") &&
            dim_equal(value_dim(all, -1), value_dim(value, -1)) &&
            !dim_equal(type_count(&all->type), type_count(&value->type)));
}

static Tracer tracer_for(Search *search, Arena *arena)
{
    Tracer tracer = tracer_create(arena, search->rw->model->dims, &search->rw->patterns);
    tracer.is_opaque = is_opaque;
    tracer.context = search;
    return tracer;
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

static bool fuse_as(Search *search, Tracer *tracer, Value *value, HeadAxes axes, RotationMiss *miss)
{
    Rewrite *rw = search->rw;
    Frame frame;
    Element element;
    FoundRotation found;
    if (!frame_of(tracer, value, axes, &frame, &element))
        return false;
    if (!find_rotation(&frame, rw->flow, &search->comparisons, trace(tracer, element), &found)) {
        *miss = found.miss > *miss ? found.miss : *miss;
        return false;
    }
    Rotary rotary = {.head_size = frame.size, .pairs = found.pairs, .interleaved = found.interleaved};
    rewrite_at(rw, value->producer);
    if (!build_tables(rw, &frame, found.cosines, found.sines, &rotary)) {
        *miss = MISS_TABLES;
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

/* Heads that are repeated after the rotation are better rotated once, before. */
static bool repeats_heads(const Value *value)
{
    for (const Node *node = value->producer; node && only_rearranges(node); node = node->inputs[0]->producer) {
        if (node_is(node, "ScatterND") ||
            (node_is(node, "Concat") && node->inputs[0] != node->inputs[node->input_count - 1]))
            return false;
        if (node->inputs[0]->type.rank == RANK_UNKNOWN ||
            !dim_at_least(type_count(&node->inputs[0]->type), type_count(&value->type)))
            return true;
    }
    return false;
}

/* Outside a block, only what does mix pairs of channels is worth a word. */
static void report_miss(Rewrite *rw, const Value *sum, RotationMiss miss)
{
    static const char *const reasons[] = {
        [MISS_AXES] = "it cannot be read as rows, tokens and heads of a fixed size",
        [MISS_SOURCE] = "its channels could not be traced to pairs of columns of one value",
        [MISS_FACTORS] = "its factors could not be read as one cosine or sine for each token and channel",
        [MISS_PAIRS] = "it mixes channels, but not as pairs that share one cosine and one sine",
        [MISS_UNTURNED] = "it also changes the channels after those that it turns",
        [MISS_TABLES] = "its cosines and sines do not lie in one table each, by token and for all heads",
    };
    BlockReport *block = block_after(rw, sum);
    if (block || miss >= MISS_PAIRS)
        decline(rw, block, PASS_ROTARY, sum->producer, "", "%s", reasons[miss]);
}

static void fuse_value(Search *search, Value *value)
{
    Rewrite *rw = search->rw;
    const Node *node = value->producer;
    const HeadAxes *orders;
    size_t order_count = repeats_heads(value) ? 0 : possible_axes(value, &orders);
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracers[] = {tracer_for(search, arena), tracer_for(search, arena)};
    tracers[1].is_leaf = chooses_tokens;
    const RotationMiss *of_whole = table_get_pointer(&search->misses, value);
    RotationMiss miss = of_whole ? *of_whole : MISS_AXES;
    bool fused = false;
    for (size_t i = 0; i < COUNT_OF(tracers) * order_count && !fused; i++)
        fused = fuse_as(search, &tracers[i / order_count], value, orders[i % order_count], &miss);
    arena_destroy(arena);
    if (!fused && !only_rearranges(node))
        report_miss(rw, value, miss);
    for (int i = 0; !fused && only_rearranges(node) && i < node->input_count; i++)
        *table_slot_pointer(&search->misses, node->inputs[i]) = arena_copy(rw->scratch, &miss, sizeof miss);
}

/* An exporter flattens Concats, so the halves of a rotation may stand among other channels. Gives them one of their
 * own. */
static Node *join_mixed_parts(Search *search, Node *concat)
{
    Rewrite *rw = search->rw;
    int first = 0, count = 0, axis = (int)node_int(concat, "axis", 0);
    while (first < concat->input_count && !is_mixed(search, concat->inputs[first]))
        first++;
    while (first + count < concat->input_count && is_mixed(search, concat->inputs[first + count]))
        count++;
    if (count < 2 || count == concat->input_count)
        return NULL;
    rewrite_at(rw, concat);
    Value *joined = build_concat(rw->build, axis, count, concat->inputs + first);
    node_set_input(concat, first, joined);
    for (int i = first + count; i < concat->input_count; i++)
        node_set_input(concat, i - count + 1, concat->inputs[i]);
    node_truncate_inputs(concat, concat->input_count - count + 1);
    *table_slot_pointer(&search->mixed, joined) = joined->producer;
    return joined->producer;
}

Status fuse_rotary(Rewrite *rw)
{
    Search search = {rw, {rw->scratch}, {rw->scratch}, {rw->scratch}};
    normalise_rotary_nodes(rw);
    respell_swapping_matrices(rw);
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
        Value *result = node_output(node, 0);
        if (node_is_read(node) && result && is_mixed(&search, result) && !node_is(node, "Mul"))
            fuse_value(&search, result);
        /* Its parts are then not tried, and not reported as missed. */
        if (!node_is_read(node)) {
            node_remove(node);
            continue;
        }
        Node *part = node_is(node, "Concat") && is_mixed(&search, result) ? join_mixed_parts(&search, node) : NULL;
        if (part && rw->build->status == OK)
            VECTOR_PUSH(rw->scratch, nodes, part);
    }
    return OK;
}
