#include "optimizer/attention/blocks.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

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
        if (!use_is_graph_output(use) && !node_is(use->node, "Shape") && node_output(use->node, 0))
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

static void describe_fused(BlockReport *block, const Node *node)
{
    block->became = node->op_type;
    block->heads = node_int(node, "num_heads", node_int(node, "q_num_heads", 0));
    block->kv_heads = node_int(node, "kv_num_heads", block->heads);
    block->outcomes[PASS_ATTENTION] = OUTCOME_DONE;
    block->after = block->before;
}

/* The standard operator in the shape that we write it. */
static bool is_already_standard(const Rewrite *rw, const Node *node)
{
    return rw->options->target == TARGET_ONNX && node_is(node, "Attention") && node->inputs[0]->type.rank == 3;
}

void list_blocks(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        bool is_done =
            node->op && ((node_kind(node) == KIND_ATTENTION && node->domain[0]) || is_already_standard(rw, node));
        const Node *last = is_done ? node : block_end(rw, node);
        if (!last || !node_output(last, 0))
            continue;
        BlockReport *block = NEW(rw->model->arena, BlockReport);
        *block = (BlockReport){node_label(node), "", .witness = witness_after(rw, last->outputs[0])};
        block->before = sketch_up_from(rw, last_layout_after(last));
        VECTOR_PUSH(rw->model->arena, rw->report->blocks, block);
        if (is_done) {
            describe_fused(block, node);
            report_note(rw, "Attention that was fused already stays as it is.");
            continue;
        }
        for (Pass pass = 0; pass < PASS_COUNT; pass++)
            if (rw->options->skip[pass])
                block->outcomes[pass] = OUTCOME_SKIPPED;
        *table_slot_pointer(&rw->blocks, node) = block;
    }
}
