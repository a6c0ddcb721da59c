#include "api/verify/verify.h"

#include "api/verify/diagnose.h"
#include "api/verify/run.h"

#include <math.h>

typedef struct {
    Comparison comparison;
    Arena *arena; /* holds the models, the trials and their results */
    Arena *result_arena;
    Trials trials;
    const Trial *failed;
    OutputCheck first_failure;
    size_t failed_output;
    Verification *result;
    Error *err;
} Verifier;

static Status study_models(Verifier *v)
{
    const VerifyOptions *options = v->comparison.options;
    Arena *scratch = arena_create_child(v->arena);
    Model *original, *other;
    TRY(options->make_model(options->context, v->arena, SIDE_ORIGINAL, &original, v->err));
    TRY(options->make_model(options->context, scratch, SIDE_OTHER, &other, v->err));
    TRY(check_interfaces(options, original->graph, other->graph, v->err));
    v->comparison.rounding = (Rounding){coarseness_of(original->graph), coarseness_of(other->graph)};
    arena_destroy(scratch);
    v->comparison.subject = subject_study(original, options->report);
    for (size_t i = 0; i < original->graph->outputs.count; i++) {
        const char *name = arena_strdup(v->result_arena, original->graph->outputs.items[i].name);
        Difference tolerance = tolerance_for(&v->comparison.rounding, (Difference){0});
        VECTOR_PUSH(v->result_arena, v->result->outputs, (OutputCheck){name, .tolerance = tolerance, .passed = true});
    }
    return OK;
}

/* NaN in the original is compared with nothing, and the user is told. */
static Status check_original_is_finite(Verifier *v, size_t output, bool is_given)
{
    const Trial *first_with_nan = NULL;
    int64_t finite = 0, infinite = 0;
    for (const Trial *trial = v->trials.items; trial < v->trials.items + v->trials.count; trial++) {
        const Expected *expected = &trial->expected[output];
        finite += expected->finite;
        infinite += expected->infinite;
        if (expected->not_numbers && !first_with_nan)
            first_with_nan = trial;
    }
    const char *name = v->result->outputs.items[output].name;
    if (finite == 0 && (first_with_nan || infinite))
        return fail(v->err, BAD_INPUT, "cannot verify, since the original itself is not finite: its output '%s', on %s",
                    name, is_given ? "the given inputs" : "all made-up inputs; give it real ones with --inputs");
    if (first_with_nan && v->result->notes.count == 0)
        VECTOR_PUSH(
            v->result_arena, v->result->notes,
            arena_printf(v->result_arena,
                         "The original itself is not finite in its output '%s' on %s. Its NaNs were not compared.",
                         name, first_with_nan->name));
    return OK;
}

static Status run_original(Verifier *v, const char *inputs)
{
    const VerifyOptions *options = v->comparison.options;
    const Subject *subject = &v->comparison.subject;
    Model *model;
    Session *session;
    TRY(options->make_model(options->context, v->arena, SIDE_ORIGINAL, &model, v->err));
    if (session_open(model, &options->session, &session, v->err) != OK)
        return add_context(v->err, "cannot verify, since the original does not run");
    v->trials = (Trials){0};
    TRY(inputs ? read_trial(subject, inputs, session, v->arena, &v->trials, v->err)
               : make_up_trials(subject, options->report, session, v->arena, &v->trials, v->err));

    size_t count = subject->graph->outputs.count;
    const OutputScope *scopes = options->report->output_scopes;
    OutputFacts *outputs = NEW_ARRAY(v->arena, OutputFacts, count);
    for (size_t i = 0; i < count; i++)
        outputs[i] = (OutputFacts){graph_output(subject->graph, i), scopes ? scopes[i] : SCOPE_UNTRACED};
    TRY(set_expectations(&v->comparison, outputs, session, &v->trials, v->arena, v->err));
    for (size_t i = 0; i < count; i++)
        TRY(check_original_is_finite(v, i, inputs != NULL));
    return OK;
}

static void compare_outputs(Verifier *v, const Trial *trial, const Graph *other, const Tensor *found)
{
    for (size_t i = 0; i < v->result->outputs.count; i++) {
        OutputCheck *worst = &v->result->outputs.items[i];
        OutputCheck check = {worst->name,
                             compare_tensor(&trial->expected[i], &found[graph_find_output(other, worst->name)]),
                             tolerance_for(&v->comparison.rounding, trial->expected[i].noise)};
        double excess = excess_of(check.error, check.tolerance);
        check.passed = excess <= 1;
        if (excess > excess_of(worst->error, worst->tolerance))
            *worst = check;
        if (!check.passed && !v->failed) {
            v->failed = trial;
            v->first_failure = check;
            v->failed_output = i;
        }
    }
    v->result->sets++;
}

/* ONNX Runtime's fast kernels for decoders take right-padded batches only, and the report says so. */
static bool may_stop_at_guard(const Verifier *v, const Trial *trial, Arena *scratch)
{
    return v->comparison.options->report->options.target == TARGET_ORT_CUDA &&
           !is_right_padded(&v->comparison.subject, &trial->feed, scratch);
}

static Status check_trial(Verifier *v, Session *session, const Trial *trial, Arena *scratch)
{
    const char *other_name = v->comparison.options->other_name;
    const Tensor *found;
    Error cause;
    Status status = run_feed(session, &trial->feed, scratch, &found, &cause);
    if (status == OK) {
        compare_outputs(v, trial, session_graph(session), found);
        return OK;
    }
    if (status == STOPPED_AT_GUARD && may_stop_at_guard(v, trial, scratch)) {
        v->result->stopped++;
        return OK;
    }
    if (v->failed)
        return OK;
    *v->err = cause;
    if (status == OUT_OF_MEMORY || status == DEVICE_ERROR)
        return status;
    if (status == STOPPED_AT_GUARD && trial->is_given)
        return add_context(v->err, "cannot verify on the given inputs, which %s declines", other_name);
    v->result->failed_set = trial->name;
    v->err->status = NOT_MET;
    return add_context(v->err, "%s stops on %s, which the original runs", other_name, trial->name);
}

static Status run_other(Verifier *v)
{
    const VerifyOptions *options = v->comparison.options;
    Arena *arena = arena_create_child(v->arena), *scratch = arena_create_child(arena);
    Model *model;
    Session *session;
    TRY(options->make_model(options->context, arena, SIDE_OTHER, &model, v->err));
    if (session_open(model, &options->session, &session, v->err) != OK)
        return add_context(v->err, "cannot verify, since %s does not run", options->other_name);
    for (size_t i = 0; i < v->trials.count; i++) {
        TRY(check_trial(v, session, &v->trials.items[i], scratch));
        arena_reset(scratch);
    }
    arena_destroy(arena);
    return OK;
}

static const char *describe_failure(Arena *arena, const OutputCheck *check)
{
    if (isnan(check->error.largest))
        return "is not finite where the original's is, or the reverse";
    if (isinf(check->error.largest))
        return "has another shape";
    if (check->error.largest > check->tolerance.largest)
        return arena_printf(arena, "is off by %.2g, where %.2g is allowed", check->error.largest,
                            check->tolerance.largest);
    return arena_printf(arena, "is off by %.2g on average, where %.2g is allowed", check->error.rms,
                        check->tolerance.rms);
}

/* Some models, such as vocoders, magnify even the rounding of float32. A difference then shows no fault. */
static const char *describe_instability(const Verifier *v)
{
    Trial trial = *v->failed;
    if (rounding_is_coarse(&v->comparison.rounding) ||
        measure_noise(&v->comparison, &(Trials){&trial, 1}, v->arena, &(Error){0}) != OK)
        return "";
    Difference noise = trial.expected[v->failed_output].noise;
    if (excess_of(noise, v->first_failure.tolerance) <= 1)
        return "";
    return arena_printf(v->arena, "; but rounding alone moves the original by %.2g on these inputs", noise.largest);
}

static Status report_mismatch(const Verifier *v)
{
    Verification *result = v->result;
    result->failed_set = v->failed->name;
    result->failed_block = find_first_differing_block(&v->comparison, v->failed, v->result_arena);
    result->overflowing_node = find_overflowing_node(&v->comparison, v->failed, v->result_arena);
    const char *where = "";
    if (*result->overflowing_node)
        where = arena_printf(v->arena, "; the result of node '%s' overflows fp16: use --dtype bf16",
                             result->overflowing_node);
    else if (*result->failed_block)
        where = arena_printf(v->arena, "; the first block that differs is %s", result->failed_block);
    return fail(v->err, NOT_MET, "on %s, %s's output '%s' %s%s%s", result->failed_set,
                v->comparison.options->other_name, v->first_failure.name, describe_failure(v->arena, &v->first_failure),
                where, describe_instability(v));
}

static Status verify(Verifier *v)
{
    const VerifyOptions *options = v->comparison.options;
    TRY(study_models(v));
    TRY(run_original(v, options->inputs));
    TRY(run_other(v));
    if (v->result->sets == 0 && options->inputs) {
        VECTOR_PUSH(v->result_arena, v->result->notes,
                    "A guard stops the given inputs, since ort-cuda takes only right-padded batches. Made-up inputs "
                    "were compared instead.");
        if (run_original(v, NULL) != OK)
            return add_context(v->err, "a guard stops the given inputs, which are not right padded");
        TRY(run_other(v));
    }
    if (v->result->sets == 0)
        return fail(v->err, BAD_INPUT, "cannot verify without --inputs, since a guard stops all made-up ones");
    v->result->passed = !v->failed;
    return v->failed ? report_mismatch(v) : OK;
}

Status verify_models(const VerifyOptions *options, Arena *arena, Verification *verification, Error *err)
{
    *verification = (Verification){.failed_set = "", .failed_block = "", .overflowing_node = ""};
    Verifier verifier = {{options}, arena_create_child(arena), arena, .result = verification, .err = err};
    Status status = verify(&verifier);
    arena_destroy(verifier.arena);
    return status;
}
