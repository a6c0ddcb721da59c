/* Decides which nodes run on real tokens alone. */

#include "optimizer/analysis/flow.h"
#include "optimizer/padding/needs.h"
#include "optimizer/padding/region.h"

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
        if (node->outputs[i] && node->outputs[i]->type.rank > 0)
            note_tokens(region, node->outputs[i], member.length_first != swaps_token_axes(node));
}

/* In a first layer the norm before the projection joins in only if the residual stream passes it by. */
static bool belongs_before_projection(const Node *node)
{
    return node_kind(node) == KIND_NORM && !value_only_reader(node->inputs[0]);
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
        if (block && block->is_encoder && node->inputs[1]->type.rank == 3) {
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

static const Reader *results_needed_by(const Needs *needs, const Node *node)
{
    for (int i = 0; i < node->output_count; i++)
        if (needed_by(needs, node->outputs[i]))
            return needed_by(needs, node->outputs[i]);
    return NULL;
}

static Element by_token(Value *value, const Frame *frame, Dim token)
{
    Dim channel = dim_index(value->graph->model->dims, INDEX_CHANNEL, value_dim(value, -1));
    return value->type.rank == 3 ? (Element){value, {frame->row, token, channel}}
                                 : (Element){value, {frame->row, frame_head(frame), token, channel}};
}

static const Crossing *crossing_of(Arena *arena, const FusedBlock *block)
{
    const Node *node = block->node;
    const Frame *frame = &block->scores.queries;
    Crossing *crossing = NEW(arena, Crossing);
    *crossing = (Crossing){{node},
                           block->scores,
                           by_token(node->inputs[0], frame, frame->position),
                           by_token(node->inputs[1], frame, block->scores.key),
                           by_token(node->inputs[2], frame, block->scores.key),
                           .output = node->outputs[0],
                           block->report->value_head_size,
                           true,
                           block->padding,
                           block->is_encoder,
                           block->never_reads_padding};
    Addend bias = {0};
    if (element_broadcast(node_input_for(node, FOR_BIAS), 4,
                          (Dim[]){frame->row, frame_head(frame), frame->position, block->scores.key}, &bias.at))
        VECTOR_PUSH(arena, crossing->addends, bias);
    return crossing;
}

static bool is_plain_multi_head(const Node *node)
{
    return node->graph && (node_is_microsoft(node, "MultiHeadAttention") || node_is(node, "Attention")) &&
           node->output_count == 1;
}

static Needs *find_needs(Region *region, const FusedBlocks *blocks, Arena *arena)
{
    Needs *needs = needs_create(region->rw, arena, &region->scores, &region->padding);
    for (size_t i = 0; i < blocks->count; i++)
        if (is_plain_multi_head(blocks->items[i].node) && blocks->items[i].key_counts == region->key_counts)
            needs_add_block(needs, crossing_of(arena, &blocks->items[i]));
    FOR_EACH_NODE (node, region->rw->graph) {
        for (int i = 0; i < node->output_count; i++) {
            const Tokens *tokens = tokens_of(region, node->outputs[i]);
            if (tokens)
                needs_add_packed(needs, node->outputs[i], tokens->token_axes, tokens->length_first);
        }
    }
    needs_solve(needs);
    return needs;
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

static void report_outcome(Rewrite *rw, const Member *member, const Reader *reader)
{
    const FusedBlock *block = member->block;
    if (member->is_packed)
        block->report->outcomes[PASS_PADDING] = OUTCOME_DONE;
    else if (reader)
        decline(rw, block->report, PASS_PADDING, reader->node, reader_advice(reader), "%s", reader_reason(reader));
    else
        decline(rw, block->report, PASS_PADDING, block->node, "Use float16, or --target bundled.",
                "ONNX Runtime's packed operators have no bfloat16");
}

/* Packing pays only around attention, so nothing is packed unless some block is. */
static bool choose_packed(Region *region, const Needs *needs)
{
    bool any_block = false;
    FOR_EACH_NODE (node, region->rw->graph) {
        Member *member = table_get_pointer(&region->members, node);
        if (!member)
            continue;
        const Reader *reader = results_needed_by(needs, node);
        bool has_type = region->rw->options->target != TARGET_ORT_CUDA || !works_in_bfloat16(region, node->outputs[0]);
        member->is_packed = !reader && has_type && (member->feeds_attention || reads_packed(region, node));
        if (member->block)
            report_outcome(region->rw, member, reader);
        any_block |= member->block && member->is_packed;
    }
    return any_block;
}

static void report_picks(Rewrite *rw)
{
    for (size_t i = 0; i < rw->model->graph->outputs.count; i++)
        if (scope_is_picked(rw->report->output_scopes[i]))
            report_assumption(rw, "What is picked from a padded position, as by a pooler under left padding, is "
                                  "unspecified. --skip padding keeps it.");
}

static bool shares_sequences(const FusedBlock *a, const FusedBlock *b)
{
    return same_padding(&a->padding, &b->padding) && dim_equal(a->scores.queries.batch, b->scores.queries.batch) &&
           dim_equal(a->scores.key_count, b->scores.key_count) && a->key_counts == b->key_counts &&
           is_plain_multi_head(b->node);
}

static Status remove_padding_of(Rewrite *rw, FusedBlocks *blocks, const FusedBlock *first)
{
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
    Region region = {rw, .padding = first->padding, {arena}, {arena}, {arena}, first->key_counts};
    region.scores = (Scores){frame_create(&tracer, first->scores.queries.batch, first->scores.key_count, 1, 1, 1),
                             first->scores.key_count, dim_index(rw->model->dims, INDEX_KEY, first->scores.key_count)};
    for (size_t i = 0; i < blocks->count; i++) {
        FusedBlock *block = &blocks->items[i];
        if (!shares_sequences(first, block))
            continue;
        *table_slot_pointer(&region.blocks, block->node) = block;
        region.padding.assumes_binary |= block->padding.assumes_binary;
    }
    find_members(&region);
    if (choose_packed(&region, find_needs(&region, blocks, arena))) {
        report_picks(rw);
        pack_region(&region);
        rw->changed = true;
        rw->opset = rw->opset > PACKED_OPSET ? rw->opset : PACKED_OPSET;
    }
    for (size_t i = 0; i < blocks->count; i++)
        blocks->items[i].is_encoder &= !table_get_pointer(&region.blocks, blocks->items[i].node); /* tried */
    arena_destroy(arena);
    return sort_and_sweep(rw);
}

Status remove_padding(Rewrite *rw, FusedBlocks *blocks)
{
    for (size_t i = 0; i < blocks->count; i++) {
        const FusedBlock *block = &blocks->items[i];
        if (block->is_encoder && block->padding.source && is_plain_multi_head(block->node))
            TRY(remove_padding_of(rw, blocks, block));
    }
    return OK;
}
