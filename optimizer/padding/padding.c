/* Decides which nodes run on real tokens alone. */

#include "optimizer/analysis/flow.h"
#include "optimizer/padding/region.h"

#include <string.h>

enum { PACKED_OPSET = 14, QUERY_KEY_VALUE = 7 };

static void note_tokens(Region *region, Value *value, bool length_first)
{
    Tokens tokens = {value->type, length_first, count_token_axes(region, value, length_first)};
    *table_slot_pointer(&region->tokens, value) = arena_copy(region->tokens.arena, &tokens, sizeof tokens);
}

static void add_member(Region *region, Node *node, Member member)
{
    *table_slot_pointer(&region->members, node) = arena_copy(region->members.arena, &member, sizeof member);
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            note_tokens(region, node->outputs[i], member.length_first != swaps_token_axes(node));
}

/* In a first layer the norm before the projection joins in only if the residual stream passes it by. */
static bool belongs_before_projection(const Node *node)
{
    return strstr(node->op_type, "Normalization") && !value_only_reader(node->inputs[0]);
}

/* The region starts at the projections. */
static void add_path_to_attention(Region *region, const Value *value)
{
    bool length_first = false, past_projection = false;
    for (Node *node = value->producer; node && node->graph == region->rw->graph;) {
        Member member;
        bool only_moves = is_layout(node) && node->output_count == 1;
        length_first = length_first != swaps_token_axes(node);
        if (table_get_pointer(&region->members, node) || !read_member(region, node, length_first, &member) ||
            (past_projection && !only_moves && !belongs_before_projection(node)))
            return;
        member.feeds_attention = true;
        add_member(region, node, member);
        past_projection |= is_weight_product(region->rw->flow, node);
        int data = 0;
        while (data + 1 < node->input_count &&
               !(member.token_inputs >> data & 1 && is_activation(region->rw->flow, node->inputs[data])))
            data++;
        node = member.token_inputs >> data & 1 ? node->inputs[data]->producer : NULL;
    }
}

static bool orders_agree(const Region *region, const Node *node, const Member *member)
{
    for (int i = 0; i < node->input_count; i++) {
        const Tokens *tokens = tokens_of(region, node->inputs[i]);
        if (tokens && (!(member->token_inputs >> i & 1) || tokens->length_first != member->length_first))
            return false;
    }
    return true;
}

static void find_members(Region *region)
{
    FOR_EACH_NODE (node, region->rw->graph) {
        FusedBlock *block = table_get_pointer(&region->blocks, node);
        if (block && block->is_encoder && node->inputs[1]->type.rank == 3 && node->output_count == 1) {
            add_member(region, node, (Member){QUERY_KEY_VALUE, .feeds_attention = true, .block = block});
            for (int i = 0; i < 3; i++)
                add_path_to_attention(region, node->inputs[i]);
            continue;
        }
        const Tokens *tokens = NULL;
        for (int i = 0; i < node->input_count && !tokens; i++)
            tokens = tokens_of(region, node->inputs[i]);
        Member member;
        if (tokens && read_member(region, node, tokens->length_first, &member) && orders_agree(region, node, &member))
            add_member(region, node, member);
    }
}

static const Node *results_needed_by(const Region *region, const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && tokens_of(region, node->outputs[i])->needed_by)
            return tokens_of(region, node->outputs[i])->needed_by;
    return NULL;
}

static const Node *needed_through(Region *region, const Use *use, const Tokens *tokens)
{
    Node *reader = use->node;
    const Member *member = table_get_pointer(&region->members, reader);
    if (!member || (member->block && use->index > 0))
        return ignores_padding(region, use, tokens) ? NULL : reader;
    if (use->index >= MAX_MEMBER_INPUTS || !(member->token_inputs >> use->index & 1) ||
        member->length_first != tokens->length_first)
        return reader;
    const Node *needed_by = results_needed_by(region, reader);
    if (!needed_by)
        return NULL;
    const Tokens *results = tokens_of(region, reader->outputs[0]);
    Element result = element_of_token(&region->scores, reader->outputs[0], results->token_axes, results->length_first);
    return silences_padding(region->rw, &region->scores, &region->padding, &result, use->index) ? NULL : needed_by;
}

static void find_needs(Region *region)
{
    FOR_EACH_NODE_BACKWARDS (node, region->rw->graph) {
        for (int i = 0; i < node->output_count; i++) {
            Tokens *tokens = tokens_of(region, node->outputs[i]);
            for (const Use *use = tokens ? node->outputs[i]->uses : NULL; use && !tokens->needed_by; use = use->next)
                tokens->needed_by = needed_through(region, use, tokens);
        }
    }
}

static bool has_packed_type(const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->type.dtype != DTYPE_FLOAT32 &&
            node->outputs[i]->type.dtype != DTYPE_FLOAT16)
            return false;
    return true;
}

static bool reads_packed(const Region *region, const Node *node)
{
    for (int i = 0; i < node->input_count; i++) {
        const Member *source = node->inputs[i] ? table_get_pointer(&region->members, node->inputs[i]->producer) : NULL;
        if (source && source->is_packed)
            return true;
    }
    return false;
}

static void report_outcome(Region *region, const Member *member, const Node *needed_by)
{
    Rewrite *rw = region->rw;
    const FusedBlock *block = member->block;
    if (member->is_packed)
        block->report->outcomes[PASS_PADDING] = OUTCOME_DONE;
    else if (!needed_by)
        decline(rw, block->report, PASS_PADDING, block->node, "Use float16.", "the packed operators have no bfloat16");
    else if (!region->padding.is_declared)
        decline(rw, block->report, PASS_PADDING, block->node, "Export the model with an attention mask as an input.",
                "no input marks the hidden tokens as padding, so their own results may count");
    else if (needed_by == rw->graph->sink)
        decline(rw, block->report, PASS_PADDING, rw->graph->owner, "", "the padded positions leave the subgraph");
    else
        decline(rw, block->report, PASS_PADDING, needed_by, "Apply the mask before that node.",
                "its result may depend on the values at padded positions");
}

/* Packing pays only around attention, so nothing is packed unless some block is. */
static bool choose_packed(Region *region)
{
    bool any_block = false, allowed = region->rw->options->dtype != DTYPE_BFLOAT16;
    FOR_EACH_NODE (node, region->rw->graph) {
        Member *member = table_get_pointer(&region->members, node);
        if (!member)
            continue;
        const Node *needed_by = results_needed_by(region, node);
        member->is_packed =
            allowed && !needed_by && has_packed_type(node) && (member->feeds_attention || reads_packed(region, node));
        if (member->block)
            report_outcome(region, member, needed_by);
        any_block |= member->block && member->is_packed;
    }
    return any_block;
}

static bool shares_sequences(const FusedBlock *a, const FusedBlock *b)
{
    return same_padding(&a->padding, &b->padding) && dim_equal(a->batch, b->batch) &&
           dim_equal(a->key_count, b->key_count) && node_is_microsoft(b->node, "MultiHeadAttention");
}

static Status remove_padding_of(Rewrite *rw, FusedBlocks *blocks, const FusedBlock *first)
{
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
    Region region = {rw, .padding = first->padding, {arena}, {arena}, {arena}};
    region.scores = (Scores){frame_create(&tracer, first->batch, first->key_count, 1, 1, 1), first->key_count,
                             dim_index(rw->model->dims, INDEX_KEY, first->key_count)};
    for (size_t i = 0; i < blocks->count; i++) {
        FusedBlock *block = &blocks->items[i];
        if (!shares_sequences(first, block))
            continue;
        *table_slot_pointer(&region.blocks, block->node) = block;
        region.padding.assumes_binary |= block->padding.assumes_binary;
    }
    find_members(&region);
    find_needs(&region);
    if (choose_packed(&region)) {
        pack_region(&region);
        rw->opset = rw->opset > PACKED_OPSET ? rw->opset : PACKED_OPSET;
    }
    for (size_t i = 0; i < blocks->count; i++)
        blocks->items[i].is_encoder &= !table_get_pointer(&region.blocks, blocks->items[i].node); /* tried */
    arena_destroy(arena);
    TRY(rw->build->status);
    TRY(graph_sort(rw->graph, rw->err));
    graph_sweep(rw->graph);
    return OK;
}

Status remove_padding(Rewrite *rw, FusedBlocks *blocks)
{
    for (size_t i = 0; i < blocks->count; i++) {
        const FusedBlock *block = &blocks->items[i];
        if (block->is_encoder && block->padding.source && block->node->graph &&
            node_is_microsoft(block->node, "MultiHeadAttention"))
            TRY(remove_padding_of(rw, blocks, block));
    }
    return OK;
}
