/* For each block: read its core, join its projections, analyse its mask, choose an operator, and replace it. */

#include "optimizer/attention/attention.h"

#include "ops/attention/attention.h"
#include "optimizer/attention/choose.h"
#include "optimizer/attention/projection.h"
#include "optimizer/attention/read.h"

typedef struct {
    Rewrite *rw;
    FusedBlocks *fused;
    Table findings;
    Dim past_length; /* of the first block with a cache */
} AttentionPass;

bool packs_encoders(const FuseOptions *options)
{
    return !options->skip[PASS_PADDING] && (options->target == TARGET_BUNDLED || options->target == TARGET_ORT_CUDA);
}

bool removes_padding(const FuseOptions *options)
{
    return packs_encoders(options) || options->remove_padding;
}

static void hand_on(AttentionPass *pass, const Block *block, const Mask *mask, const Finding *finding, Node *node)
{
    Rewrite *rw = pass->rw;
    Scores scores = block->core.scores;
    scores.queries.tracer = NULL;
    bool is_free = block->dead_rows == DEAD_ROWS_FREE;
    bool is_encoder = finding->is_self_attention && !mask->causal && !block->core.sink.at.value &&
                      dim_equal(scores.key_count, scores.queries.length);
    if (is_encoder && !is_free && mask->padding.source && removes_padding(rw->options)) {
        Reader reader = finding->reader.node ? finding->reader : (Reader){block->core.anchor, READS_WITHOUT_KEY};
        decline(rw, block->report, PASS_PADDING, reader.node, reader_advice(&reader), "%s", reader_reason(&reader));
    }
    if (is_encoder && is_free && mask->padding.source && !removes_padding(rw->options) &&
        !rw->options->skip[PASS_PADDING])
        report_note(rw, "If the rows of a batch differ in length, --remove-padding spares the work on their padding.");
    if (block->frees_padding && mask->causal && rw->options->target == TARGET_BUNDLED)
        property_set(rw->model->arena, &node->metadata, PADDED_QUERIES_KEY, PADDED_QUERIES_UNSPECIFIED);
    VECTOR_PUSH(rw->scratch, *pass->fused,
                (FusedBlock){block->report, node, scores, mask->padding, finding->never_reads_padding,
                             is_encoder && is_free, block->report->bias, block->mask.both_sides});
    rw->changed = true;
}

static void record(const Block *block, const Mask *mask, const Node *node)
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
    report->sink = block->core.sink.at.value != NULL;
    report->window = mask->window;
    report->scale = (float)block->operands.scale;
    report->softcap = (float)block->core.softcap;
    if (block->operands.query.is_rotated && report->outcomes[PASS_ROTARY] == OUTCOME_ABSENT) {
        report->outcomes[PASS_ROTARY] = OUTCOME_DONE;
        report->rotary_channels = 2 * block->operands.query.rotary.pairs;
        report->rotary_interleaved = block->operands.query.rotary.interleaved;
    }
}

static bool fuse_block(AttentionPass *pass, Tracer *tracer, Node *anchor, BlockReport *report, Obstacle *obstacle)
{
    Rewrite *rw = pass->rw;
    Block block = {report};
    Core *core = &block.core;
    if (!read_core(rw, tracer, anchor, &pass->past_length, core, obstacle))
        return false;
    /* What only now can be read has no proof. */
    static const Finding unproved = {.may_see_no_key = true};
    const Finding *finding = table_get_pointer(&pass->findings, anchor);
    finding = finding ? finding : &unproved;
    Mask mask = mask_analyse(rw, &core->scores, &core->addends, finding->is_self_attention);
    if (!choose_mask(rw, finding, &mask, &block, obstacle))
        return false;
    Value **const operands[] = {&core->query.value, &core->key.value, &core->value.value};
    if (!rw->options->skip[PASS_QKV])
        join_projections(rw, report, operands);
    OperatorWriter *lower = choose_operator(rw, &block, obstacle);
    if (!lower)
        return false;
    for (size_t i = 0; i < core->binary_sources.count; i++)
        guard_binary(rw, core->binary_sources.items[i]);
    Node *node = lower(rw, &block);
    if (rw->build->status == OK) {
        replace_outputs(rw, &block, node);
        record(&block, &mask, node);
        hand_on(pass, &block, &mask, finding, node);
    }
    return true;
}

Status fuse_attention(Rewrite *rw, FusedBlocks *fused)
{
    AttentionPass pass = {rw, fused, survey_blocks(rw)};
    TRY(sort_and_sweep(rw));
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
