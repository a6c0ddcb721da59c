/* For each block: read its core, join its projections, analyse its mask, choose an operator, and replace it. */

#include "optimizer/attention/attention.h"

#include "optimizer/attention/choose.h"
#include "optimizer/attention/projection.h"
#include "optimizer/attention/read.h"

typedef struct {
    Rewrite *rw;
    FusedBlocks *fused;
    MixerSearch mixers;
    Dim past_length; /* of the first block with a cache */
} AttentionPass;

static void record(AttentionPass *pass, const Block *block, const Mask *mask, bool self_attention, Node *node)
{
    const Scores *scores = &block->core.scores;
    BlockReport *report = block->report;
    report->became = node->op_type;
    report->outcomes[PASS_ATTENTION] = OUTCOME_DONE;
    report->heads = scores->queries.heads;
    report->kv_heads = block->operands.kv_heads;
    report->head_size = scores->queries.size;
    report->value_head_size = block->core.value_size;
    report->cache = block->operands.key.present != NULL;
    report->causal = mask->causal && (report->cache || !dim_is(scores->queries.length, 1));
    report->key_padding = mask->padding.source != NULL;
    report->bias = mask->residual.count > 0;
    report->window = mask->window;
    report->scale = (float)block->operands.scale;
    report->softcap = (float)block->core.softcap;
    if (block->operands.query.is_rotated && report->outcomes[PASS_ROTARY] == OUTCOME_ABSENT) {
        report->outcomes[PASS_ROTARY] = OUTCOME_DONE;
        report->rotary_channels = 2 * block->operands.query.rotary.pairs;
        report->rotary_interleaved = block->operands.query.rotary.interleaved;
    }
    if (block->operands.key.past && dim_is(pass->past_length, 0))
        pass->past_length = value_dim(block->operands.key.past, 2);
    const Padding *padding = &mask->padding;
    if (padding->is_declared && padding->source->is_input && !pass->rw->report->mask_inputs.count) {
        bool one_passes = padding->test == TEST_EQUAL ? padding->constant == 1 : padding->test == TEST_GREATER;
        VECTOR_PUSH(pass->rw->model->arena, pass->rw->report->mask_inputs,
                    (MaskInput){padding->source->name, one_passes == padding->real_if});
    }
    bool is_encoder = self_attention && !mask->causal && dim_equal(scores->key_count, scores->queries.length);
    VECTOR_PUSH(
        pass->rw->scratch, *pass->fused,
        (FusedBlock){report, node, scores->queries.batch, scores->key_count, mask->padding, is_encoder, report->bias});
    pass->rw->changed = true;
}

static bool fuse_block(AttentionPass *pass, Tracer *tracer, Node *anchor, BlockReport *report, Obstacle *obstacle)
{
    Rewrite *rw = pass->rw;
    Block block = {report};
    Core *core = &block.core;
    if (!read_core(rw, tracer, anchor, pass->past_length, core, obstacle))
        return false;
    bool self_attention = is_self_attention(rw, core);
    Value **const operands[] = {&core->query.value, &core->key.value, &core->value.value};
    if (!rw->options->skip[PASS_QKV])
        join_projections(rw, report, operands);

    Mask mask = mask_analyse(rw, &core->scores, &core->addends, self_attention);
    Lowering *lower =
        choose_mask(rw, &pass->mixers, &mask, &block, obstacle) ? choose_operator(rw, &block, obstacle) : NULL;
    if (!lower)
        return false;
    Node *node = lower(rw, &block);
    if (rw->build->status == OK) {
        replace_outputs(rw, &block, node);
        record(pass, &block, &mask, self_attention, node);
    }
    return true;
}

Status fuse_attention(Rewrite *rw, FusedBlocks *fused)
{
    AttentionPass pass = {rw, fused};
    FOR_EACH_NODE (node, rw->graph) {
        BlockReport *report = table_get_pointer(&rw->blocks, node);
        if (!report || rw->build->status != OK)
            continue;
        Arena *arena = arena_create_child(rw->scratch);
        Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
        Obstacle obstacle;
        rewrite_at(rw, node);
        if (!fuse_block(&pass, &tracer, node, report, &obstacle))
            decline(rw, report, PASS_ATTENTION, obstacle.node, obstacle.advice, "%s", obstacle.reason);
        arena_destroy(arena);
    }
    return OK;
}
