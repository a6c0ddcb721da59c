#include "tests/unit/runtime/recorder.h"

#include "runtime/session_state.h"

#include <stdlib.h>
#include <string.h>

static void close_device(void *state)
{
    ck_assert_int_eq(((Recorder *)state)->live_allocations, 0);
}

/* Host memory stands in, so that staged arguments can be read back. */
static Status allocate(void *state, size_t bytes, void **memory, Error *err)
{
    Recorder *recorder = state;
    if (recorder->memory_limit && bytes > recorder->memory_limit) {
        error_set(err, OUT_OF_MEMORY, "out of GPU memory");
        return OUT_OF_MEMORY;
    }
    ck_assert_int_eq(posix_memalign(memory, DEVICE_ALIGNMENT, bytes), 0);
    recorder->allocations++;
    recorder->live_allocations++;
    return OK;
}

static void release(void *state, void *memory)
{
    ((Recorder *)state)->live_allocations--;
    free(memory);
}

static Status upload(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    (void)err;
    ((Recorder *)state)->uploads++;
    memcpy(target, source, bytes);
    return OK;
}

static Status submit(void *state, const Launch *launches, size_t count, Submission submission, float *microseconds,
                     Error *err)
{
    (void)err;
    Recorder *recorder = state;
    recorder->slow_submissions += submission > SUBMIT_ONCE;
    recorder->submissions++;
    for (size_t i = 0; i < count; i++) {
        VECTOR_PUSH(recorder->arena, recorder->launches, launches[i]);
        if (microseconds)
            microseconds[i] = 1;
    }
    return OK;
}

static void forget(void *state)
{
    (void)state;
}

static Status wait_for_all(void *state, Error *err)
{
    (void)err;
    ((Recorder *)state)->waits++;
    return OK;
}

static Status copy(void *state, void *target, const void *source, size_t bytes, Error *err)
{
    (void)source;
    memset(target, 0, bytes);
    return wait_for_all(state, err);
}

static Status begin_fetch(void *state, int slot, const void *source, size_t bytes, Error *err)
{
    (void)state, (void)slot, (void)source, (void)bytes, (void)err;
    return OK;
}

static Status end_fetch(void *state, int slot, void *target, size_t bytes, Error *err)
{
    (void)slot;
    return copy(state, target, NULL, bytes, err);
}

static const char *why_unsuited(void *state, AttentionKernel kernel, const AttentionArgs *args)
{
    (void)args;
    return ((Recorder *)state)->unsuited & kernel ? "it is told so" : NULL;
}

static AttentionChoice choose_attention(void *state, unsigned allowed, const AttentionArgs *args)
{
    unsigned kernel = ATTENTION_FLASH;
    while (kernel < ATTENTION_MATH && (!(allowed & kernel) || why_unsuited(state, (AttentionKernel)kernel, args)))
        kernel *= 2;
    return (AttentionChoice){(AttentionKernel)kernel, DEVICE_ALIGNMENT};
}

static void keep_note(void *context, NoteKind kind, const char *line)
{
    (void)kind;
    Recorder *recorder = context;
    recorder->notes = arena_printf(recorder->arena, "%s%s\n", recorder->notes, line);
}

static Device device_of(Recorder *recorder)
{
    return (Device){recorder,
                    "recorder",
                    close_device,
                    allocate,
                    release,
                    upload,
                    submit,
                    forget,
                    wait_for_all,
                    copy,
                    begin_fetch,
                    end_fetch,
                    choose_attention,
                    why_unsuited,
                    .memory_bytes = (size_t)1 << 30,
                    .is_hopper = recorder->is_hopper};
}

Session *recorder_share(Recorder *recorder, Arena *arena, const Session *origin)
{
    const Device device = device_of(recorder);
    recorder->arena = arena;
    Session *session;
    Error err;
    ASSERT_RUNS(session_share_on(origin, arena, &device, &session, &err), &err);
    return session;
}

Session *recorder_open(Recorder *recorder, Model *model, SessionOptions options)
{
    const Device device = device_of(recorder);
    recorder->arena = model->arena;
    recorder->notes = "";
    options.note = keep_note;
    options.note_context = recorder;
    Session *session;
    Error err;
    ASSERT_RUNS(session_open_on(model, &options, &device, &session, &err), &err);
    return session;
}

Status recorder_run(Recorder *recorder, Session *session, Run run, Error *err)
{
    recorder->allocations = recorder->uploads = recorder->submissions = recorder->waits = 0;
    recorder->launches.items = NULL;
    recorder->launches.count = 0;
    return session_run(session, &run, &(RunResult){0}, err);
}

const char *recorded_kernels(const Recorder *recorder)
{
    const char *list = "";
    for (size_t i = 0; i < recorder->launches.count; i++)
        list = arena_printf(recorder->arena, "%s%s%s", list, i ? " " : "", recorder->launches.items[i].kernel.name);
    return list;
}

const void *recorded_arguments(const Recorder *recorder, const char *kernel)
{
    size_t i = recorder->launches.count;
    while (i > 0 && strcmp(recorder->launches.items[i - 1].kernel.name, kernel) != 0)
        i--;
    ck_assert_msg(i > 0, "no %s among %s", kernel, recorded_kernels(recorder));
    return recorder->launches.items[i - 1].arguments;
}
