#include "api/entry.h"
#include "api/options.h"
#include "api/report.h"
#include "api/requirements.h"
#include "api/verify/verify.h"
#include "optimizer/optimizer.h"
#include "proto/model_file.h"

#include <errno.h>
#include <string.h>

static const char REPORT_KEY[] = "onnx_fuse.report";

typedef struct {
    const char *input, *output;
    const char *other; /* the model to compare the input with, in place of fusing it */
    const OnnxFuseOptions *options;
    bool prefers_stored_report;
    OnnxFuseReport *result;
    Arena *arena; /* a child of the result's, dropped at the end */
} Job;

static Status check_options(const OnnxFuseOptions *options, Error *err)
{
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        if (options->require[pass] && options->fuse.skip[pass])
            return fail(err, BAD_USAGE, "%s is both required and skipped", pass_name(pass));
    if (options->fuse.remove_padding && options->fuse.skip[PASS_PADDING])
        return fail(err, BAD_USAGE, "padding is to be both removed and skipped");
    if (options->inputs && !options->verify)
        return fail(err, BAD_USAGE, "inputs are given, but only verification reads them: add verify");
    return OK;
}

static void tell_of_progress(const Job *job, const char *stage, uint64_t done, uint64_t total)
{
    if (job->options->on_progress)
        job->options->on_progress(job->options->progress_context, stage, done, total);
}

static void tell_of_writing(void *context, uint64_t done, uint64_t total)
{
    tell_of_progress(context, "writing", done, total);
}

static Status write_result(Job *job, Model *model, bool changed, Error *err)
{
    if (changed) {
        const char *json = document_format(job->arena, job->result->document, LAYOUT_COMPACT);
        property_set(job->arena, &model->metadata, REPORT_KEY, json);
    } else {
        arena_reset(job->arena);
        TRY(model_load(job->arena, job->input, &model, err));
    }
    return model_save(model, job->output, &(SaveOptions){job->options->external_data, tell_of_writing, job}, err);
}

/* Fusing again takes no longer than a copy would, and gives the same model. */
static Status make_model(void *context, Arena *arena, Side side, Model **model, Error *err)
{
    const Job *job = context;
    if (side == SIDE_OTHER && job->other)
        return model_load(arena, job->other, model, err);
    TRY(model_load(arena, job->input, model, err));
    return side == SIDE_OTHER ? optimize(*model, &job->options->fuse, &(Report){0}, &(bool){false}, err) : OK;
}

static Status verify(Job *job, const Report *report, Error *err)
{
    VerifyOptions options = {make_model,
                             job,
                             report,
                             session_options(job->arena, job->options),
                             job->options->inputs,
                             job->other ? "the other model" : "the fused model"};
    /* The errors go into the model, whose bytes should not depend on whether there is a GPU. */
    if (options.session.device == DEVICE_AUTO)
        options.session.device = DEVICE_CPU;
    tell_of_progress(job, "verifying", 0, 0);
    Verification verification = {0};
    Status status = verify_models(&options, job->arena, &verification, err);
    if (status == OK || status == NOT_MET)
        TRY(document_add_verification(job->arena, job->result->document, &verification, err));
    return status;
}

static Status read_stored_report(const Job *job, const char *json, Error *err)
{
    job->result->was_stored = true;
    if (document_parse(job->result->arena, json, &job->result->document, err) != OK)
        return add_context(err, "%s", job->input);
    return OK;
}

static void close_file(void *file)
{
    fclose(file);
}

/* An existing file is never replaced, since a slip could name a model. */
static Status open_dump(Job *job, FILE **file, Error *err)
{
    if (!(*file = fopen(job->options->dump, "wxe")))
        return fail(err, IO_ERROR, "%s: cannot make the dump: %s", job->options->dump, strerror(errno));
    arena_defer(job->arena, close_file, *file);
    return OK;
}

static Status perform(void *context, Error *err)
{
    Job *job = context;
    job->arena = arena_create_child(job->result->arena);
    TRY(check_options(job->options, err));

    Model *model;
    TRY(model_load(job->arena, job->input, &model, err));
    const char *stored = property_get(&model->metadata, REPORT_KEY);
    if (stored && job->prefers_stored_report)
        return read_stored_report(job, stored, err);

    Report report = {0};
    bool changed;
    FuseOptions options = job->options->fuse;
    if (job->options->dump)
        TRY(open_dump(job, &options.dump, err));
    if (optimize(model, &options, &report, &changed, err) != OK)
        return add_context(err, "%s", job->input);
    if (job->options->verify && !changed)
        VECTOR_PUSH(job->arena, report.notes, "Nothing was changed, so there is nothing to verify.");
    TRY(document_build(job->result->arena, &report, changed, &job->result->document, err));
    TRY(check_requirements(&report, job->options->require, err));
    if (job->options->verify && changed)
        TRY(verify(job, &report, err));
    return job->output ? write_result(job, model, changed, err) : OK;
}

/* A model of ours says which inputs it was made to take. Any other must take all. */
static Status read_limits_of_other(const Job *job, FuseOptions *limits, Error *err)
{
    Arena *arena = arena_create_child(job->arena);
    Model *other;
    json_t *document;
    TRY(model_load(arena, job->other, &other, err));
    const char *stored = property_get(&other->metadata, REPORT_KEY);
    if (stored && document_parse(arena, stored, &document, &(Error){0}) == OK) {
        const json_t *options = json_object_get(document, "options");
        if (strcmp(field_text(options, "target"), target_name(TARGET_ORT_CUDA)) == 0)
            limits->target = TARGET_ORT_CUDA;
        if (field_integer(options, "max_positions") > 0)
            limits->max_positions = field_integer(options, "max_positions");
    }
    arena_destroy(arena);
    return OK;
}

static Status compare(void *context, Error *err)
{
    Job *job = context;
    job->arena = arena_create_child(job->result->arena);
    Model *model;
    Report report;
    TRY(model_load(job->arena, job->input, &model, err));
    /* Only to learn which inputs mark padding, and how much of each output is specified. What will not fuse may run. */
    const FuseOptions *defaults = &options_or_defaults(NULL)->fuse;
    if (optimize(model, defaults, &report, &(bool){false}, err) != OK)
        report = (Report){*defaults};
    TRY(read_limits_of_other(job, &report.options, err));
    TRY(document_build_comparison(job->result->arena, &job->result->document, err));
    return verify(job, &report, err);
}

static OnnxFuseStatus run_job(Job job, OnnxFuseReport **report, OnnxFuseError *error)
{
    job.result = report_create();
    OnnxFuseStatus status = enter(job.result ? job.result->arena : NULL, job.other ? compare : perform, &job, error);
    arena_destroy(job.arena);
    if (report && (status == ONNXFUSE_OK || status == ONNXFUSE_NOT_MET))
        *report = job.result;
    else
        onnxfuse_report_destroy(job.result);
    return status;
}

OnnxFuseStatus onnxfuse_fuse(const char *input, const char *output, const OnnxFuseOptions *options,
                             OnnxFuseReport **report, OnnxFuseError *error)
{
    if (report)
        *report = NULL;
    REQUIRE_ARGUMENT(input, error);
    return run_job((Job){input, output, .options = options_or_defaults(options)}, report, error);
}

OnnxFuseStatus onnxfuse_inspect(const char *model, const OnnxFuseOptions *options, OnnxFuseReport **report,
                                OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(report, error);
    *report = NULL;
    REQUIRE_ARGUMENT(model, error);
    return run_job((Job){model, .options = options_or_defaults(options), .prefers_stored_report = true}, report, error);
}

OnnxFuseStatus onnxfuse_verify(const char *original, const char *other, const OnnxFuseOptions *options,
                               OnnxFuseReport **report, OnnxFuseError *error)
{
    if (report)
        *report = NULL;
    REQUIRE_ARGUMENT(original, error);
    REQUIRE_ARGUMENT(other, error);
    return run_job((Job){original, .other = other, .options = options_or_defaults(options)}, report, error);
}
