/* A run's times as a table and as Chrome's trace events. */

#include "api/entry.h"
#include "api/report/document.h"
#include "api/report/text.h"
#include "api/session.h"
#include "graph/table.h"

#include <stdlib.h>
#include <string.h>

enum { MICROSECONDS_PER_MILLISECOND = 1000, PERCENT = 100, PROCESS = 1, HOST_TRACK = 1, DEVICE_TRACK = 2 };

typedef struct {
    const char *op_type, *kernel;
    bool on_device;
    size_t calls;
    double microseconds;
} Total;

typedef VECTOR(Total *) Totals;

static const char *place_name(bool on_device)
{
    return on_device ? "gpu" : "cpu";
}

static int longest_first(const void *left, const void *right)
{
    const Total *a = *(Total *const *)left, *b = *(Total *const *)right;
    return (a->microseconds < b->microseconds) - (a->microseconds > b->microseconds);
}

static Totals add_up(Arena *arena, const ProfileEvent *events, size_t count)
{
    Table by_kind = {.arena = arena};
    Totals totals = {0};
    for (size_t i = 0; i < count; i++) {
        const ProfileEvent *event = &events[i];
        const char *key = arena_printf(arena, "%d %s %s", event->on_device, event->op_type, event->kernel);
        void **slot = table_slot_text(&by_kind, key);
        if (!*slot) {
            Total first = {printable(arena, event->op_type), printable(arena, event->kernel), event->on_device};
            *slot = arena_copy(arena, &first, sizeof first);
            VECTOR_PUSH(arena, totals, *slot);
        }
        Total *total = *slot;
        total->calls++;
        total->microseconds += event->duration;
    }
    if (totals.count)
        qsort(totals.items, totals.count, sizeof *totals.items, longest_first);
    return totals;
}

static int wider(int width, const char *text)
{
    return (int)strlen(text) > width ? (int)strlen(text) : width;
}

static const char *render_table(Arena *arena, const ProfileEvent *events, size_t count)
{
    Totals totals = add_up(arena, events, count);
    int op_width = wider(0, "operator"), kernel_width = wider(0, "kernel");
    double sum = 0;
    for (size_t i = 0; i < totals.count; i++) {
        op_width = wider(op_width, totals.items[i]->op_type);
        kernel_width = wider(kernel_width, totals.items[i]->kernel);
        sum += totals.items[i]->microseconds;
    }
    Text text = {.arena = arena};
    text_printf(&text, "%-*s  %-*s  on    calls    time (ms)   share\n", op_width, "operator", kernel_width, "kernel");
    for (size_t i = 0; i < totals.count; i++) {
        const Total *total = totals.items[i];
        text_printf(&text, "%-*s  %-*s  %s  %6zu  %11.3f  %5.1f%%\n", op_width, total->op_type, kernel_width,
                    total->kernel, place_name(total->on_device), total->calls,
                    total->microseconds / MICROSECONDS_PER_MILLISECOND,
                    sum > 0 ? PERCENT * total->microseconds / sum : 0);
    }
    text_printf(&text, "%-*s  %-*s       %6zu  %11.3f\n", op_width, "total", kernel_width, "", count,
                sum / MICROSECONDS_PER_MILLISECOND);
    return text_finish(&text);
}

static json_t *track_name(bool on_device)
{
    return json_pack("{s:s, s:s, s:i, s:i, s:{s:s}}", "name", "thread_name", "ph", "M", "pid", PROCESS, "tid",
                     on_device ? DEVICE_TRACK : HOST_TRACK, "args", "name", place_name(on_device));
}

static json_t *trace_event(Arena *arena, const ProfileEvent *event)
{
    // clang-format off
    return json_pack("{s:o, s:s, s:s, s:i, s:i, s:o, s:o, s:{s:o, s:o}}",
                     "name", json_text(arena, event->op_type),
                     "cat", place_name(event->on_device),
                     "ph", "X",
                     "pid", PROCESS,
                     "tid", event->on_device ? DEVICE_TRACK : HOST_TRACK,
                     "ts", json_finite(event->start),
                     "dur", json_finite(event->duration),
                     "args", "node", json_text(arena, event->node), "kernel", json_text(arena, event->kernel));
    // clang-format on
}

static Status render_trace(Arena *arena, const ProfileEvent *events, size_t count, const char **text, Error *err)
{
    json_t *list = json_pack("[o, o]", track_name(false), track_name(true));
    for (size_t i = 0; i < count; i++)
        list = json_appended(list, trace_event(arena, &events[i]));
    json_t *trace = json_pack("{s:s, s:o}", "displayTimeUnit", "ms", "traceEvents", list);
    if (!trace)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    document_hold(arena, trace);
    *text = document_format(arena, trace, LAYOUT_EXACT);
    return OK;
}

typedef struct {
    const OnnxFuseSession *session;
    OnnxFuseProfileFormat format;
    const char **text;
} Request;

static Status render(void *context, Error *err)
{
    const Request *request = context;
    const OnnxFuseSession *session = request->session;
    if (!session->profiles)
        return fail(err, BAD_USAGE, "the session was opened without the option profile");
    size_t count;
    const ProfileEvent *events = session_profile(session->main.session, &count);
    switch (request->format) {
    case ONNXFUSE_PROFILE_TABLE:
        *request->text = render_table(session->scratch, events, count);
        return OK;
    case ONNXFUSE_PROFILE_TRACE:
        return render_trace(session->scratch, events, count, request->text, err);
    }
    return fail(err, BAD_USAGE, "%d is no format of a profile", (int)request->format);
}

OnnxFuseStatus onnxfuse_session_profile(OnnxFuseSession *session, OnnxFuseProfileFormat format, const char **text,
                                        OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(session, error);
    REQUIRE_ARGUMENT(text, error);
    return enter(session->arena, render, &(Request){session, format, text}, error);
}
