/* The pipeline, top to bottom. */

#include "optimizer/optimizer.h"

#include "graph/inspect.h"
#include "ops/op.h"
#include "optimizer/analysis/flow.h"
#include "optimizer/attention/attention.h"
#include "optimizer/attention/blocks.h"
#include "optimizer/census.h"
#include "optimizer/foreign/foreign.h"
#include "optimizer/guards.h"
#include "optimizer/odd_nodes.h"
#include "optimizer/padding/padding.h"
#include "optimizer/passes.h"
#include "optimizer/rotary/positions.h"
#include "optimizer/rotary/rotary.h"
#include "proto/ir_version.h"
#include "simplify/simplify.h"

#include <inttypes.h>

enum { STANDARD_ATTENTION_OPSET = 23 };

static Status finish_pass(Rewrite *rw, const char *name)
{
    if (rw->options->dump) {
        fprintf(rw->options->dump, "== %s, after %s\n", rw->graph->owner ? node_label(rw->graph->owner) : "main graph",
                name);
        graph_list(rw->graph, rw->options->dump);
    }
    return graph_check(rw->graph, rw->err) == OK ? OK : add_context(rw->err, "internal error after %s", name);
}

static Status run_pass(Rewrite *rw, const char *name, Status (*pass)(Rewrite *rw))
{
    uint32_t nodes_made = rw->model->node_count;
    TRY(pass(rw));
    TRY(rw->build->status);
    if (rw->model->node_count != nodes_made)
        TRY(tidy_graph(rw->graph, rw->err));
    return finish_pass(rw, name);
}

static Status fuse_blocks(Rewrite *rw)
{
    FusedBlocks fused = {0};
    if (!rw->options->skip[PASS_ATTENTION])
        TRY(fuse_attention(rw, &fused));
    FOR_EACH_NODE (node, rw->graph) {
        BlockReport *report = table_get_pointer(&rw->fused_before, node);
        if (report && packs_encoders(rw->options) && is_masked_encoder(node))
            adopt_fused_encoder(rw, report, node, &fused);
    }
    TRY(sort_and_sweep(rw));
    positions_finish(rw);
    TRY(sort_and_sweep(rw));
    TRY(finish_pass(rw, "attention"));
    if (removes_padding(rw->options))
        TRY(remove_padding(rw, &fused));
    for (size_t i = 0; i < fused.count; i++)
        if (fused.items[i].node->graph)
            fused.items[i].report->after = sketch_up_from(rw, fused.items[i].node);
    return OK;
}

static Status fuse_graph(Rewrite *rw)
{
    const bool *skip = rw->options->skip;
    TRY(sort_and_sweep(rw));
    TRY(finish_pass(rw, "simplification"));
    TRY(run_pass(rw, "taking apart", take_apart_fused_nodes));
    flow_refresh(rw->flow, rw->graph);
    if (!skip[PASS_NORMS]) {
        TRY(run_pass(rw, "norms", fuse_norms));
        TRY(run_pass(rw, "activations", fuse_activations));
    }
    TRY(run_pass(rw, "einsums", respell_einsums));
    flow_refresh(rw->flow, rw->graph); /* an outer product is now known as one */
    TRY(run_pass(rw, "softmaxes", respell_softmaxes));
    TRY(run_pass(rw, "value streams", join_value_streams));
    TRY(run_pass(rw, "listing", list_blocks));
    if (!skip[PASS_ROTARY])
        TRY(run_pass(rw, "rotary", fuse_rotary));
    TRY(run_pass(rw, "padding", fuse_blocks));
    TRY(run_pass(rw, "assignments", respell_assignments));
    return skip[PASS_NORMS] ? OK : run_pass(rw, "residual sums", fuse_residual_sums);
}

static Status optimize_graph(Rewrite *outer, Graph *graph);

/* What a branch forces or assumes of sizes holds within that branch alone. */
static Status optimize_subgraphs(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        Graph *subgraph;
        for (size_t i = 0; node->op && (subgraph = node_subgraph(node, i)); i++) {
            size_t bindings = dim_binding_count(rw->model->dims);
            TRY(optimize_graph(rw, subgraph));
            dim_unbind_to(rw->model->dims, bindings);
        }
    }
    return OK;
}

static Status optimize_graph(Rewrite *outer, Graph *graph)
{
    Arena *scratch = arena_create_child(outer->model->arena);
    Builder builder = {graph, .err = outer->err};
    Rewrite rw = *outer;
    rw.graph = graph;
    rw.build = &builder;
    rw.scratch = scratch;
    rw.blocks = rw.fused_before = rw.patterns = rw.masks = rw.positions = (Table){scratch};
    rw.guards = guards_create(&rw);

    /* A branch that cannot run with these inputs is no fault of the model's, and is left as far as it got. */
    Status simplified = simplify_graph(graph, rw.err);
    if (simplified != OK && !(simplified == BAD_MODEL && graph->owner))
        return simplified;
    flow_refresh(rw.flow, graph);
    guards_note_inferred(&rw);
    if (simplified == OK)
        TRY(fuse_graph(&rw));
    TRY(run_pass(&rw, "guards", guards_finish));
    arena_destroy(scratch);
    flow_refresh(rw.flow, graph);
    if (simplified == OK)
        TRY(optimize_subgraphs(&rw));
    outer->opset = rw.opset;
    outer->changed = rw.changed;
    return OK;
}

static void note_newer_formats(Rewrite *rw)
{
    int64_t opset = rw->report->opset_before;
    if (opset > NEWEST_OPSET)
        report_note(rw,
                    "Opset %" PRId64 " is newer than this version knows (%d). Known operators are read as of that one "
                    "and others pass through: check the result in your runtime.",
                    opset, NEWEST_OPSET);
    if (rw->model->ir_version > NEWEST_KNOWN_IR_VERSION)
        report_note(rw, "IR version %" PRId64 " is newer than this version knows (%d). What it adds passes through.",
                    rw->model->ir_version, NEWEST_KNOWN_IR_VERSION);
}

static Status rewrite_model(Rewrite *rw)
{
    const Report *report = rw->report;
    TRY(inline_functions(rw->model, rw->err));
    Status upgraded = upgrade_opset(rw->model, rw->opset, rw->err);
    if (upgraded == UNSUPPORTED && !rw->options->dtype) {
        report_note(rw, "Nothing was fused, since that needs opset %" PRId64 ": %s.", rw->opset, rw->err->message);
        TRY(tidy_graph(rw->graph, rw->err));
        return infer_graph(rw->graph, rw->err); /* for the notes on odd nodes */
    }
    TRY(upgraded);
    TRY(optimize_graph(rw, rw->graph));
    rw->changed |= report->norms || report->activations || report->residual_sums;
    TRY(tidy_graph(rw->graph, rw->err));
    if (rw->options->dtype) {
        TRY(convert_dtype(rw));
        TRY(rw->build->status);
        TRY(tidy_graph(rw->graph, rw->err));
        TRY(finish_pass(rw, "conversion"));
    }
    return upgrade_opset(rw->model, rw->opset, rw->err);
}

Status optimize(Model *model, const FuseOptions *options, Report *report, bool *changed, Error *err)
{
    Builder builder = {model->graph, .err = err};
    int64_t opset = options->target == TARGET_ONNX ? STANDARD_ATTENTION_OPSET : BUILDER_OPSET;
    Rewrite rw = {model, model->graph, options, report, &builder, arena_create_child(model->arena), opset, err};
    *report = (Report){*options, .oldest_onnxruntime = "1.22"};
    rw.flow = flow_create(rw.scratch);
    census_before(&rw);
    note_newer_formats(&rw);
    TRY(rewrite_model(&rw));
    note_odd_nodes(&rw);
    note_nonstandard_nodes(&rw);
    if (rw.changed)
        census_after(&rw);
    else
        census_unchanged(report);
    if (report->opset_after >= STANDARD_ATTENTION_OPSET)
        report_needs_onnxruntime(&rw, "1.24");
    arena_destroy(rw.scratch);
    *changed = rw.changed;
    return OK;
}
