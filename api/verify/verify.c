#include "api/verify/verify.h"

#include "api/verify/compare.h"
#include "api/verify/trials.h"
#include "ops/eval.h"

#include <math.h>
#include <string.h>

/* Some tens of roundings of each type, as add up over a deep model. A wrong fusion is off by about 1. */
static const double float32_tolerance = 1e-3, float16_tolerance = 0.08, bfloat16_tolerance = 0.4;
/* Where activations are quantised, the least change can move one to the next code. */
static const double quantized_tolerance = 0.2;

typedef struct {
    const VerifyOptions *options;
    Arena *arena; /* holds the original's model, the trials and their results */
    Roles roles;
    const Graph *graph;
    Trials trials;
    const Tensor **expected; /* for each trial, the original's outputs; NULL if it cannot run that one */
    double tolerance;
    const Trial *failed;
    Verification *result;
    Error *err;
} Verifier;

static double tolerance_of_type(DType dtype)
{
    if (dtype == DTYPE_BFLOAT16)
        return bfloat16_tolerance;
    return dtype == DTYPE_FLOAT16 ? float16_tolerance : float32_tolerance;
}

static double tolerance_of_graph(const Graph *graph)
{
    double tolerance = float32_tolerance;
    for (size_t i = 0; i < graph->initializers.count; i++)
        tolerance = fmax(tolerance, tolerance_of_type(graph->initializers.items[i]->initializer->dtype));
    for (size_t i = 0; i < graph->inputs.count; i++)
        tolerance = fmax(tolerance, tolerance_of_type(graph->inputs.items[i].dtype));
    FOR_EACH_NODE (node, graph) {
        if (node_is(node, "DynamicQuantizeLinear") || node_is(node, "QuantizeLinear") ||
            node_is_microsoft(node, "DynamicQuantizeMatMul"))
            tolerance = fmax(tolerance, quantized_tolerance);
        for (size_t i = 0; node_subgraph(node, i); i++)
            tolerance = fmax(tolerance, tolerance_of_graph(node_subgraph(node, i)));
    }
    return tolerance;
}

/* Floats take the type of the model's input, since conversion changes that of a cache. */
static Status adapt_feed(const Graph *graph, const Feed *given, Arena *arena, Feed *feed, Error *err)
{
    *feed = (Feed){0};
    for (size_t i = 0; i < given->count; i++) {
        NamedTensor input = given->items[i];
        for (const Port *port = graph->inputs.items; port < graph->inputs.items + graph->inputs.count; port++)
            if (dtype_is_float(port->dtype) && dtype_is_float(input.tensor.dtype) &&
                strcmp(port->name, input.name) == 0)
                TRY(eval_converted(&(Eval){.arena = arena, .err = err}, &given->items[i].tensor, port->dtype,
                                   &input.tensor));
        VECTOR_PUSH(arena, *feed, input);
    }
    return OK;
}

/* The outputs are copied into `arena`. */
static Status run_trial(Session *session, const Trial *trial, Arena *arena, const Tensor **outputs, Error *err)
{
    Feed feed;
    RunResult result;
    TRY(adapt_feed(session_graph(session), &trial->feed, arena, &feed, err));
    TRY(session_run(session, &(Run){feed.items, feed.count}, &result, err));
    Tensor *copies = NEW_ARRAY(arena, Tensor, result.output_count);
    for (size_t i = 0; i < result.output_count; i++) {
        copies[i] = result.outputs[i].tensor;
        copies[i].data = arena_copy(arena, copies[i].data, tensor_bytes(&copies[i]));
    }
    *outputs = copies;
    return OK;
}

/* A made-up set that the original refuses, such as one beyond its positions, proves nothing and is left out. */
static Status run_original(Verifier *v)
{
    const VerifyOptions *options = v->options;
    Model *model;
    Session *session;
    TRY(options->make_model(options->context, v->arena, false, &model, v->err));
    v->graph = model->graph;
    v->roles = roles_find(v->arena, v->graph);
    v->tolerance = fmax(tolerance_of_graph(v->graph), tolerance_of_type(options->report->options.dtype));
    TRY(options->inputs ? read_trial(options->inputs, v->graph, v->arena, &v->trials, v->err)
                        : make_up_trials(&v->roles, options->report, v->arena, &v->trials, v->err));
    if (session_open(model, &options->session, &session, v->err) != OK)
        return add_context(v->err, "cannot verify, since the original does not run");

    v->expected = NEW_ARRAY(v->arena, const Tensor *, v->trials.count);
    bool any_ran = false;
    for (size_t i = 0; i < v->trials.count; i++) {
        if (v->expected[0])
            give_real_past(&v->roles, v->expected[0], &v->trials.items[i]);
        any_ran |= run_trial(session, &v->trials.items[i], v->arena, &v->expected[i], i ? &(Error){0} : v->err) == OK;
    }
    session_close(session);
    if (any_ran)
        return OK;
    return add_context(v->err, "cannot verify, since the original does not run on %s",
                       options->inputs ? "the given inputs" : "made-up inputs (give it real ones)");
}

static void compare_outputs(Verifier *v, const Trial *trial, const Tensor *expected, const Tensor *found)
{
    RealTokens real = find_real_tokens(&v->roles, &trial->feed);
    for (size_t i = 0; i < v->graph->outputs.count; i++) {
        OutputCheck *check = &v->result->outputs.items[i];
        double error = compare_tensors(&real, &v->graph->outputs.items[i], &expected[i], &found[i]);
        if (isnan(error) || error > check->error)
            check->error = error;
        check->passed = check->error <= check->tolerance;
        if (!check->passed && !v->failed)
            v->failed = trial;
    }
    v->result->sets++;
}

static Status check_trial(Verifier *v, Session *session, size_t index, Arena *scratch)
{
    const Trial *trial = &v->trials.items[index];
    const Tensor *found;
    Status status = run_trial(session, trial, scratch, &found, v->err);
    if (status == OK) {
        compare_outputs(v, trial, v->expected[index], found);
        return OK;
    }
    if (status == OUT_OF_MEMORY || status == DEVICE_ERROR)
        return status;
    bool at_guard = status == STOPPED_AT_GUARD;
    if (at_guard && v->options->inputs)
        return add_context(v->err, "cannot verify on the given inputs, which the fused model declines");
    if (at_guard && trial->batch.pads_left && v->options->report->options.target == TARGET_ORT_CUDA) {
        v->result->stopped++;
        return OK;
    }
    v->result->failed_set = trial->name;
    v->err->status = NOT_MET;
    return add_context(v->err, "the fused model stops on %s, which the original runs", trial->name);
}

static Status run_fused(Verifier *v)
{
    const VerifyOptions *options = v->options;
    Arena *arena = arena_create_child(v->arena), *scratch = arena_create_child(arena);
    Model *model;
    Session *session;
    TRY(options->make_model(options->context, arena, true, &model, v->err));
    TRY(session_open(model, &options->session, &session, v->err));
    for (size_t i = 0; i < v->trials.count; i++) {
        if (v->expected[i])
            TRY(check_trial(v, session, i, scratch));
        arena_reset(scratch);
    }
    arena_destroy(arena);
    return OK;
}

static Value *find_value(const Graph *graph, const char *name)
{
    FOR_EACH_NODE (node, graph)
        for (int i = 0; name[0] && i < node->output_count; i++)
            if (node->outputs[i] && strcmp(node->outputs[i]->name, name) == 0)
                return node->outputs[i];
    return NULL;
}

/* Runs the failed trial with each block's witness as a further output. `witnesses` gets NULL where there is none. */
static Status run_with_witnesses(const Verifier *v, bool fused, const Tensor **witnesses, Error *err)
{
    const VerifyOptions *options = v->options;
    Arena *arena = arena_create_child(v->arena);
    Model *model;
    TRY(options->make_model(options->context, arena, fused, &model, err));
    size_t blocks = options->report->blocks.count, *places = NEW_ARRAY(arena, size_t, blocks);
    for (size_t i = 0; i < blocks; i++) {
        Value *value = find_value(model->graph, options->report->blocks.items[i]->witness);
        places[i] = value ? model->graph->outputs.count : 0;
        if (value)
            graph_add_output(model->graph, (Port){value->name, .rank = RANK_UNKNOWN}, value);
    }
    Session *session;
    const Tensor *outputs;
    TRY(session_open(model, &options->session, &session, err));
    TRY(run_trial(session, v->failed, v->arena, &outputs, err));
    for (size_t i = 0; i < blocks; i++)
        witnesses[i] = places[i] ? &outputs[places[i]] : NULL;
    arena_destroy(arena);
    return OK;
}

static const char *find_first_differing_block(const Verifier *v)
{
    const Report *report = v->options->report;
    const Tensor **expected = NEW_ARRAY(v->arena, const Tensor *, report->blocks.count);
    const Tensor **found = NEW_ARRAY(v->arena, const Tensor *, report->blocks.count);
    Error ignored;
    if (run_with_witnesses(v, false, expected, &ignored) != OK || run_with_witnesses(v, true, found, &ignored) != OK)
        return "";
    RealTokens real = find_real_tokens(&v->roles, &v->failed->feed);
    for (size_t i = 0; i < report->blocks.count; i++)
        if (expected[i] && found[i] && !(compare_tensors(&real, NULL, expected[i], found[i]) <= v->tolerance))
            return report->blocks.items[i]->name;
    return "";
}

static Status report_mismatch(const Verifier *v)
{
    Verification *result = v->result;
    result->failed_set = v->failed->name;
    result->failed_block = find_first_differing_block(v);
    const OutputCheck *check = result->outputs.items;
    while (check->passed)
        check++;
    const char *how = isnan(check->error) ? "is not finite"
                                          : arena_printf(v->arena, "is off by %.2g, where %.2g is allowed",
                                                         check->error, check->tolerance);
    return fail(v->err, NOT_MET, "on %s, the fused model's output '%s' %s%s%s", result->failed_set, check->name, how,
                result->failed_block[0] ? "; the first block that differs is " : "", result->failed_block);
}

static Status verify(Verifier *v, Arena *result_arena)
{
    TRY(run_original(v));
    for (size_t i = 0; i < v->graph->outputs.count; i++) {
        const char *name = arena_strdup(result_arena, v->graph->outputs.items[i].name);
        VECTOR_PUSH(result_arena, v->result->outputs, (OutputCheck){name, 0, v->tolerance, true});
    }
    TRY(run_fused(v));
    v->result->passed = !v->failed;
    return v->failed ? report_mismatch(v) : OK;
}

Status verify_fusion(const VerifyOptions *options, Arena *arena, Verification *verification, Error *err)
{
    *verification = (Verification){.failed_set = "", .failed_block = ""};
    Verifier verifier = {options, arena_create_child(arena), .result = verification, .err = err};
    Status status = verify(&verifier, arena);
    arena_destroy(verifier.arena);
    return status;
}
