#include "ops/op.h"
#include "optimizer/foreign/foreign.h"
#include "optimizer/rotary/rotary.h"
#include "simplify/expand/expand.h"
#include "simplify/simplify.h"

static bool standardize_rotary(Rewrite *rw, const Node *node)
{
    Rotary rotary;
    Value *input = node_input(node, 0);
    if (!node_is_microsoft(node, "RotaryEmbedding") || !rotary_of_node(node, &rotary))
        return false;
    rotary.positions = build_expand(rw->build, rotary.positions, DIMS(value_dim(input, 0), value_dim(input, -2)));
    return hand_over(node, 0, build_rotary(rw, &rotary, input));
}

static bool take_apart(Builder *build, Node *node, void *context)
{
    Rewrite *rw = context;
    const bool takes_attention = !rw->options->skip[PASS_ATTENTION];
    if (rw->options->target != TARGET_ONNX)
        return packs_encoders(rw->options) && takes_attention && is_masked_encoder(node) &&
               !node_input_for(node, FOR_BIAS) && expand_projection(build, node);
    if (takes_attention && (expand_projection(build, node) || expand_multi_head(build, node)))
        return true;
    return node_is_nonstandard(node) &&
           (expand_quantized(build, node) || expand_layer(build, node) || standardize_rotary(rw, node));
}

Status take_apart_fused_nodes(Rewrite *rw)
{
    if (expand_nodes(rw->build, take_apart, rw) == 0)
        return OK;
    rw->changed = true;
    TRY(rw->build->status);
    return simplify_graph(rw->graph, rw->err);
}

static void list_nonstandard(Rewrite *rw, const Graph *graph, Table *seen, const char **names)
{
    FOR_EACH_NODE (node, graph) {
        void **slot = node_is_nonstandard(node) ? table_slot_text(seen, node->op_type) : NULL;
        if (slot && !*slot)
            *slot = (void *)(*names = arena_printf(rw->scratch, "%s%s%s", *names, **names ? ", " : "", node->op_type));
        for (size_t i = 0; node_subgraph(node, i); i++)
            list_nonstandard(rw, node_subgraph(node, i), seen, names);
    }
}

void note_nonstandard_nodes(Rewrite *rw)
{
    const char *names = "";
    if (rw->options->target == TARGET_ONNX)
        list_nonstandard(rw, rw->model->graph, &(Table){rw->scratch}, &names);
    if (*names)
        report_note(rw, "These operators of ONNX Runtime have no exact standard form here, and stay: %s.", names);
}
