/* An encoder's attention that is fused already goes to the padding pass as it is. */

#include "graph/recipe.h"
#include "ops/attention/attention.h"
#include "optimizer/attention/projection.h"
#include "optimizer/foreign/foreign.h"

#include <math.h>

enum { QUERY, KEY, VALUE, QKV_BIAS, EMBEDDING_MASK = 7, QUANTIZED_MASK = 5 };

static Value *mask_of(const Node *node)
{
    if (node_is_microsoft(node, "QAttention"))
        return node_input(node, QUANTIZED_MASK);
    return node_is_microsoft(node, "Attention") || node_is_microsoft(node, "MultiHeadAttention")
               ? node_input_for(node, FOR_LENGTHS)
               : NULL;
}

bool is_masked_encoder(const Node *node)
{
    const Value *mask = mask_of(node), *keys = node_input_for(node, FOR_KEYS);
    if (!mask || mask->type.rank < 1 || mask->type.rank > 2 || node_int(node, "unidirectional", 0) ||
        node_output(node, 1) || node_input_for(node, FOR_PAST_KEYS) || node->outputs[0]->type.rank != 3)
        return false;
    return node_place_for(node, FOR_KEYS) < 0 ||
           (keys && keys->type.rank == 3 && dim_equal(value_dim(keys, 1), value_dim(node->inputs[QUERY], 1)));
}

/* The [batch, length] value whose ones these lengths count, or NULL. */
static Value *counted_mask(const Value *lengths)
{
    while (value_made_by(lengths, "Cast") && dtype_is_integer(lengths->producer->inputs[0]->type.dtype))
        lengths = lengths->producer->inputs[0];
    const Node *node = lengths->producer;
    if (node_is_microsoft(node, "EmbedLayerNormalization") || node_is_microsoft(node, "QEmbedLayerNormalization"))
        return node_input(node, EMBEDDING_MASK);
    return node_is(node, "ReduceSum") && node->inputs[0]->type.rank == 2 && reduced_axis(node) == 1 ? node->inputs[0]
                                                                                                    : NULL;
}

/* What the node would add to its scores, if it read `flags` itself. */
static Padding read_padding(Rewrite *rw, const Node *node, const Scores *scores, Value *flags)
{
    Builder *build = rw->build;
    Value *hidden = BUILD(build, "Equal", flags, build_scalar(build, flags->type.dtype, 0));
    Value *low = build_scalar(build, DTYPE_FLOAT32, node_float(node, "mask_filter_value", DEFAULT_MASK_VALUE));
    Addend addend = {
        {BUILD(build, "Where", hidden, low, build_scalar(build, DTYPE_FLOAT32, 0)), {scores->queries.row, scores->key}},
        1};
    if (build->status != OK)
        return (Padding){0};
    const Mask mask = mask_analyse(rw, scores, &(Addends){&addend, 1}, true);
    return mask.residual.count ? (Padding){0} : mask.padding;
}

/* The packed operators take that bias only with their own product. */
static void move_bias_out(Builder *build, Node *node)
{
    int64_t first = 0;
    for (int i = QUERY; i <= VALUE && node_input(node, QKV_BIAS); i++) {
        const int64_t width = value_dim(node->inputs[i], -1).constant;
        const Tensor *all = node->inputs[QKV_BIAS]->type.constant;
        Value *part = build_slice(build, node->inputs[QKV_BIAS], 0, first, first + width);
        if (all) {
            Tensor *copy = tensor_create(build->graph->model->arena, all->dtype, 1, &width, NULL);
            tensor_read(all, first, width, copy->data);
            part = build_constant(build, copy);
        }
        node_set_input(node, i, BUILD(build, "Add", node->inputs[i], part));
        first += width;
    }
    node_set_input(node, QKV_BIAS, NULL);
}

static const char *read_block(Rewrite *rw, Tracer *tracer, Node *node, FusedBlock *block)
{
    Value *mask = mask_of(node), *flags = mask->type.rank == 1 ? counted_mask(mask) : mask;
    const Value *query = node->inputs[QUERY];
    const Dim batch = value_dim(query, 0), length = value_dim(query, 1);
    if (!node_is_microsoft(node, "MultiHeadAttention") || node_input_for(node, FOR_BIAS) ||
        !dim_is_constant(value_dim(query, 2)) || !dim_is_constant(value_dim(node->inputs[KEY], 2)) ||
        !dim_is_constant(value_dim(node->inputs[VALUE], 2)))
        return "it is fused already, with a feature that may let a real token see padding";
    if (!flags || dim_is(value_dim(flags, 1), 1) || !dim_unify(value_dim(flags, 0), batch, EQUALITY_ASSUMED) ||
        !dim_unify(value_dim(flags, 1), length, EQUALITY_ASSUMED))
        return "no mask input says which tokens its lengths or its mask stand for";
    BlockReport *report = block->report;
    report->head_size = value_dim(query, 2).constant / report->heads;
    report->value_head_size = value_dim(node->inputs[VALUE], 2).constant / report->heads;
    block->scores = (Scores){frame_create(tracer, batch, length, report->heads, 1, report->head_size),
                             dim_resolve(length), dim_index(rw->model->dims, INDEX_KEY, length)};
    block->padding = read_padding(rw, node, &block->scores, flags);
    block->padding.assumes_binary |= flags != mask;
    block->key_counts = flags != mask ? mask : NULL;
    block->scores.queries.tracer = NULL;
    return block->padding.is_declared ? NULL : "no mask input marks the keys that it hides as padding";
}

void adopt_fused_encoder(Rewrite *rw, BlockReport *report, Node *node, FusedBlocks *fused)
{
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
    FusedBlock block = {report, node, .never_reads_padding = true, .is_encoder = true};
    rewrite_at(rw, node);
    const char *obstacle = read_block(rw, &tracer, node, &block);
    arena_destroy(arena);
    if (obstacle) {
        decline(rw, report, PASS_PADDING, node, "", "%s", obstacle);
        return;
    }
    move_bias_out(rw->build, node);
    Value *operands[] = {node->inputs[QUERY], node->inputs[KEY], node->inputs[VALUE]};
    if (!rw->options->skip[PASS_QKV])
        join_projections(rw, report, (Value * *const[]){&operands[QUERY], &operands[KEY], &operands[VALUE]});
    if (node_float(node, "scale", 0) == 0)
        node_set_float(node, "scale", (float)(1 / sqrt((double)report->head_size)));
    report->scale = node_float(node, "scale", 0);
    report->key_padding = true;
    VECTOR_PUSH(rw->scratch, *fused, block);
}
