#include "plugin/part.h"

#include "api/report.h"
#include "optimizer/optimizer.h"
#include "plugin/border.h"
#include "plugin/provider.h"

#include <string.h>

typedef struct {
    Provider *provider;
    const OrtGraph *graph;
    const OrtNode *fused;
    Arena *arena;
    Part *part;
} Compilation;

static OnnxFuseReportFormat format_of(const char *ending)
{
    return strcmp(ending, ".json") == 0   ? ONNXFUSE_REPORT_JSON
           : strcmp(ending, ".html") == 0 ? ONNXFUSE_REPORT_HTML
                                          : ONNXFUSE_REPORT_TEXT;
}

static void destroy_report(void *report)
{
    onnxfuse_report_destroy(report);
}

typedef struct {
    OnnxFuseReport *public;
    const Report *report;
    bool changed;
} Reporting;

static Status build_report(void *context, Error *err)
{
    const Reporting *reporting = context;
    return document_build(reporting->public->arena, reporting->report, reporting->changed, &reporting->public->document,
                          err);
}

/* A second part gets REPORT.2.json, and so on. */
static Status publish_report(const Compilation *c, const Report *report, bool changed, Error *err)
{
    Provider *provider = c->provider;
    Reporting reporting = {report_create(), report, changed};
    if (!reporting.public)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    Arena *scratch = arena_create_child(c->arena);
    arena_defer(scratch, destroy_report, reporting.public);
    TRY(arena_guard(reporting.public->arena, build_report, &reporting, err));
    const char *text, *path = provider->report, *name = path ? strrchr(path, '/') : NULL;
    OnnxFuseError error;
    if (onnxfuse_report_render(reporting.public, ONNXFUSE_REPORT_TEXT, &text, &error) == ONNXFUSE_OK)
        log_to_host(provider->logger, ORT_LOGGING_LEVEL_INFO, text);
    const char *ending = path ? strrchr(name ? name : path, '.') : NULL;
    ending = ending ? ending : "";
    if (path && ++provider->compiled > 1)
        path =
            arena_printf(scratch, "%.*s.%d%s", (int)(strlen(path) - strlen(ending)), path, provider->compiled, ending);
    if (path && onnxfuse_report_save(reporting.public, format_of(ending), path, &error) != ONNXFUSE_OK)
        return fail(err, IO_ERROR, "%s", error.message);
    arena_destroy(scratch);
    return OK;
}

static Status import_fused(const Compilation *c, Error *err)
{
    Imported *imported = &c->part->imported;
    Arena *arena = arena_create_child(c->arena);
    TRY(import_graph(arena, c->graph, c->fused, imported, err));
    Graph *graph = imported->model->graph, before = *graph;
    before.inputs.items = arena_copy(arena, graph->inputs.items, graph->inputs.count * sizeof(Port));
    before.outputs.items = arena_copy(arena, graph->outputs.items, graph->outputs.count * sizeof(Port));
    close_border(graph, &c->provider->shared);
    Report report;
    bool changed;
    TRY(optimize(imported->model, &c->provider->options->fuse, &report, &changed, err));
    TRY(publish_report(c, &report, changed, err));
    if (!changed) {
        arena_destroy(arena);
        TRY(import_graph(c->arena, c->graph, c->fused, imported, err));
        graph = imported->model->graph;
        before = *graph;
        close_border(graph, &c->provider->shared);
    }
    open_border(graph, &before);
    /* What the optimizer assumed of sizes is guarded in the graph, and must not pass for known. */
    dim_unbind_to(imported->model->dims, 0);
    return OK;
}

static Status compile(void *context, Error *err)
{
    Compilation *c = context;
    Part *part = c->part = NEW(c->arena, Part);
    part->arena = c->arena;
    TRY(import_fused(c, err));
    SessionOptions options = session_options(c->arena, c->provider->options);
    TRY(session_open(part->imported.model, &options, &part->session, err));
    const char *why_no_gpu = session_why_no_gpu(part->session);
    log_to_host(c->provider->logger, ORT_LOGGING_LEVEL_INFO,
                arena_printf(c->arena, "runs on %s%s%s", session_device_name(part->session), why_no_gpu ? ": " : "",
                             why_no_gpu ? why_no_gpu : ""));
    return open_runners(part, err);
}

OrtStatus *compile_part(Provider *provider, const OrtGraph *graph, const OrtNode *fused, OrtNodeComputeInfo **info)
{
    Compilation compilation = {provider, graph, fused, arena_create()};
    OrtStatus *status = enter_from_host(compilation.arena, compile, &compilation);
    if (status)
        arena_destroy(compilation.arena);
    *info = status ? NULL : &compilation.part->base;
    return status;
}

void release_part(OrtNodeComputeInfo *info)
{
    Part *part = (Part *)info;
    if (!part)
        return;
    close_runners(part);
    session_close(part->session);
    arena_destroy(part->arena);
}
