#include "optimizer/attention/blocks.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"
#include "optimizer/foreign/foreign.h"

enum { MAX_STEPS = 48, MAX_SKETCH_NODES = 160 };

static bool has_own_projection(const Node *node)
{
    return node_kind(node) == KIND_ATTENTION && node_input_for(node, FOR_WEIGHT);
}

typedef struct {
    Rewrite *rw;
    Sketch sketch;
    Table places; /* from a node to its place in the sketch */
} Sketcher;

static int draw(Sketcher *sketcher, const Node *node, int depth)
{
    Rewrite *rw = sketcher->rw;
    void **place = table_slot_pointer(&sketcher->places, node);
    if (*place)
        return *(int *)*place;
    SketchNode drawn = {node_label(node), node->op_type};
    /* A quantised product takes its scale from above. */
    bool is_top = is_weight_product(rw->flow, node) || node_has_trait(node, OP_ROUNDS_BY_RANGE) ||
                  has_own_projection(node) || depth == MAX_STEPS;
    for (int i = 0; i < node->input_count && !is_top && sketcher->places.count < MAX_SKETCH_NODES; i++) {
        const Value *input = node->inputs[i];
        if (input && input->producer && input->graph == node->graph && is_activation(rw->flow, input)) {
            int source = draw(sketcher, input->producer, depth + 1);
            VECTOR_PUSH(rw->model->arena, drawn.inputs, source);
        }
    }
    int index = (int)sketcher->sketch.count;
    VECTOR_PUSH(rw->model->arena, sketcher->sketch, drawn);
    *place = arena_copy(sketcher->places.arena, &index, sizeof index);
    return index;
}

Sketch sketch_up_from(Rewrite *rw, const Node *last)
{
    Sketcher sketcher = {rw, .places = {arena_create_child(rw->scratch)}};
    draw(&sketcher, last, 0);
    arena_destroy(sketcher.places.arena);
    return sketcher.sketch;
}

/* Any reader that passes data on will do. */
static const Value *next_value(const Value *value)
{
    for (const Use *use = value->uses; use; use = use->next)
        if (!use_is_graph_output(use) && !IS_ONE_OF(use->node, "Shape", "IsNaN") && node_output(use->node, 0))
            return use->node->outputs[0];
    return NULL;
}

BlockReport *block_after(const Rewrite *rw, const Value *value)
{
    const Value *reached[MAX_SKETCH_NODES] = {value};
    for (int next = 0, count = 1; next < count; next++) {
        for (const Use *use = reached[next]->uses; use; use = use->next) {
            const Node *reader = use->node;
            BlockReport *block = table_get_pointer(&rw->blocks, reader);
            if (block)
                return block;
            bool ends = is_weight_product(rw->flow, reader) || node_has_trait(reader, OP_READS_SHAPE);
            for (int i = 0; !ends && i < reader->output_count && count < MAX_SKETCH_NODES; i++)
                if (reader->outputs[i])
                    reached[count++] = reader->outputs[i];
        }
    }
    return NULL;
}

const char *witness_after(const Rewrite *rw, const Value *value)
{
    for (int step = 0; step < MAX_STEPS && (value = next_value(value)); step++)
        if (is_weight_product(rw->flow, value->producer))
            return value->name;
    return "";
}

static const Node *last_layout_after(const Node *node)
{
    for (const Node *next; (next = value_only_reader(node->outputs[0])) && is_layout(next) && node_output(next, 0);)
        node = next;
    return node;
}

static void describe_fused(Rewrite *rw, BlockReport *block, Node *node)
{
    block->became = node->op_type;
    block->heads = node_int(node, "num_heads", node_int(node, "q_num_heads", 0));
    block->kv_heads = node_int(node, "kv_num_heads", block->heads);
    block->outcomes[PASS_ATTENTION] = OUTCOME_DONE;
    *table_slot_pointer(&rw->fused_before, node) = block;
    const bool gains = node_is_microsoft(node, "GroupQueryAttention") && complete_group_query(rw, block, node);
    block->after = sketch_up_from(rw, node);
    if (!gains && !(packs_encoders(rw->options) && is_masked_encoder(node)))
        report_note(rw, "Attention that was fused already stays as it is.");
}

/* The product with the values, if a Softmax's weights reach it as integers. */
static const Node *quantized_block_end(const Rewrite *rw, const Node *node)
{
    bool is_rounded = node_is_microsoft(node, "QLinearSoftmax");
    const Value *weights = is_rounded || node_is(node, "Softmax") ? node_output(node, 0) : NULL;
    for (int step = 0; weights && step < MAX_STEPS && (weights = next_value(weights)); step++) {
        const Node *reader = weights->producer;
        if (is_product(reader))
            return is_rounded && !is_weight_product(rw->flow, reader) ? reader : NULL;
        if (IS_ONE_OF(reader, "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearWhere"))
            is_rounded = true;
        else if (!is_layout(reader) && !node_has_trait(reader, OP_ELEMENTWISE))
            break;
    }
    return NULL;
}

/* The standard operator in the shape that we write it, or with valid lengths, which a bias would only slow down. */
static bool is_already_standard(const Rewrite *rw, const Node *node)
{
    return rw->options->target == TARGET_ONNX && node_is(node, "Attention") &&
           (node->inputs[0]->type.rank == 3 || has_valid_lengths(node));
}

Status list_blocks(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        bool is_done =
            node->op && ((node_kind(node) == KIND_ATTENTION && node->domain[0]) || is_already_standard(rw, node));
        const Node *quantized = node->op ? quantized_block_end(rw, node) : NULL;
        const Node *last = is_done ? node : quantized ? quantized : block_end(rw, node);
        if (!last || !node_output(last, 0))
            continue;
        BlockReport *block = NEW(rw->model->arena, BlockReport);
        *block = (BlockReport){node_label(node), "", .witness = witness_after(rw, last->outputs[0])};
        block->before = sketch_up_from(rw, last_layout_after(last));
        VECTOR_PUSH(rw->model->arena, rw->report->blocks, block);
        if (is_done) {
            describe_fused(rw, block, node);
            continue;
        }
        for (Pass pass = 0; pass < PASS_COUNT; pass++)
            if (rw->options->skip[pass])
                block->outcomes[pass] = OUTCOME_SKIPPED;
        if (!quantized)
            *table_slot_pointer(&rw->blocks, node) = block;
        else if (!rw->options->skip[PASS_ATTENTION])
            decline(
                rw, block, PASS_ATTENTION, node, "Fuse before quantising.",
                "its weights are rounded to integers before the product with the values, which no fused operator does");
    }
    return OK;
}
