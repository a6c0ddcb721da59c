#include "api/report.h"

#include "api/entry.h"
#include "api/option_values.h"
#include "api/report/render.h"
#include "proto/output_file.h"

#include <string.h>

OnnxFuseReport *report_create(void)
{
    Arena *arena = arena_create();
    OnnxFuseReport *report = arena ? arena_try_alloc(arena, sizeof *report) : NULL;
    if (report)
        *report = (OnnxFuseReport){arena};
    else
        arena_destroy(arena);
    return report;
}

void onnxfuse_report_destroy(OnnxFuseReport *report)
{
    if (report)
        arena_destroy(report->arena);
}

int onnxfuse_report_was_stored(const OnnxFuseReport *report)
{
    return report && report->was_stored;
}

typedef struct {
    OnnxFuseReport *report;
    const char *argument; /* JSON to parse, a field's path or a file's */
    OnnxFuseReportFormat format;
    const char *result;
} Request;

static Status parse(void *context, Error *err)
{
    const Request *request = context;
    return document_parse(request->report->arena, request->argument, &request->report->document, err);
}

OnnxFuseStatus onnxfuse_report_parse(const char *json, OnnxFuseReport **report, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(report, error);
    *report = NULL;
    REQUIRE_ARGUMENT(json, error);
    Request request = {report_create(), json};
    OnnxFuseStatus status = enter(request.report ? request.report->arena : NULL, parse, &request, error);
    if (status == ONNXFUSE_OK)
        *report = request.report;
    else
        onnxfuse_report_destroy(request.report);
    return status;
}

static Status find_field(void *context, Error *err)
{
    Request *request = context;
    Arena *arena = request->report->arena;
    const json_t *value = request->report->document;
    for (char *rest = arena_strdup(arena, request->argument); rest && value;) {
        const char *step = strsep(&rest, "/");
        int64_t index;
        if (json_is_array(value) && parse_integer(step, 0, INT64_MAX, &index, err) == OK)
            value = json_array_get(value, (size_t)index);
        else
            value = json_object_get(value, step);
    }
    if (value)
        request->result = json_is_string(value) ? text_of(value) : document_format(arena, value, LAYOUT_COMPACT);
    return OK;
}

const char *onnxfuse_report_field(OnnxFuseReport *report, const char *path)
{
    Request request = {report, path};
    if (report && path)
        enter(report->arena, find_field, &request, NULL);
    return request.result;
}

static Status render_in(Arena *scratch, const Request *request, const char **text, Error *err)
{
    const json_t *document = request->report->document;
    switch (request->format) {
    case ONNXFUSE_REPORT_TEXT:
    case ONNXFUSE_REPORT_COLOURED_TEXT:
        *text = render_terminal(scratch, document, request->format == ONNXFUSE_REPORT_COLOURED_TEXT);
        return OK;
    case ONNXFUSE_REPORT_JSON:
        *text = document_format(scratch, document, LAYOUT_INDENTED);
        return OK;
    case ONNXFUSE_REPORT_HTML:
        *text = render_page(scratch, document);
        return OK;
    }
    return fail(err, BAD_USAGE, "%d is no format of a report", (int)request->format);
}

/* Writes the text to the file that the request names, or else keeps it as the result. */
static Status render(void *context, Error *err)
{
    Request *request = context;
    Arena *scratch = arena_create_child(request->report->arena);
    const char *text;
    Status status = render_in(scratch, request, &text, err);
    if (status == OK && request->argument)
        status = output_file_replace(scratch, request->argument, text, strlen(text), err);
    else if (status == OK)
        request->result = arena_strdup(request->report->arena, text);
    arena_destroy(scratch);
    return status;
}

OnnxFuseStatus onnxfuse_report_render(OnnxFuseReport *report, OnnxFuseReportFormat format, const char **text,
                                      OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(report, error);
    REQUIRE_ARGUMENT(text, error);
    Request request = {report, .format = format};
    OnnxFuseStatus status = enter(report->arena, render, &request, error);
    *text = request.result;
    return status;
}

OnnxFuseStatus onnxfuse_report_save(OnnxFuseReport *report, OnnxFuseReportFormat format, const char *path,
                                    OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(report, error);
    REQUIRE_ARGUMENT(path, error);
    return enter(report->arena, render, &(Request){report, path, format}, error);
}
