#include "plugin/provider.h"

#include <string.h>
#include <strings.h>

static const char PREFIX[] = "ep." PROVIDER_NAME ".";

typedef enum { DEVICE, DEVICE_ID, REPORT, FIRST_OF_LIBRARY } OwnOption;

static const char *const names[] = {"device",  "device_id",   "report", "dtype",      "skip",   "max_positions",
                                    "threads", "sdpa_kernel", "tf32",   "gpu_memory", "replay", "kernel_info"};

static Status set_option(const Provider *provider, const char *name, const char *value, Error *err)
{
    OnnxFuseError error;
    /* Python's bools arrive as their names. */
    value = strcmp(value, "True") == 0 ? "1" : strcmp(value, "False") == 0 ? "0" : value;
    return onnxfuse_options_set(provider->options, name, value, &error) == ONNXFUSE_OK
               ? OK
               : fail(err, BAD_USAGE, "%s", error.message);
}

static void release_entries(void *entries)
{
    ort->ReleaseKeyValuePairs(entries);
}

static void destroy_options(void *options)
{
    onnxfuse_options_destroy(options);
}

static void log_message(void *context, OnnxFuseMessageKind kind, const char *message)
{
    (void)kind;
    log_to_host(context, ORT_LOGGING_LEVEL_WARNING, message);
}

Status read_provider_options(Provider *provider, const OrtSessionOptions *session_options, Error *err)
{
    Arena *arena = provider->arena;
    if (!(provider->options = onnxfuse_options_create()))
        return fail(err, OUT_OF_MEMORY, "out of memory");
    arena_defer(arena, destroy_options, provider->options);
    onnxfuse_options_on_message(provider->options, log_message, (void *)provider->logger);
    OrtKeyValuePairs *entries;
    TRY_HOST(GetSessionOptionsConfigEntries(session_options, &entries));
    arena_defer(arena, release_entries, entries);
    const char *const *keys, *const *values, *own[FIRST_OF_LIBRARY] = {"auto"};
    size_t count;
    ort->GetKeyValuePairs(entries, &keys, &values, &count);
    for (size_t i = 0; i < count; i++) {
        int index;
        if (strncasecmp(keys[i], PREFIX, strlen(PREFIX)) != 0)
            continue;
        if (parse_choice(arena, keys[i] + strlen(PREFIX), names, COUNT_OF(names), &index, err) != OK)
            return add_context(err, "option");
        if (index < FIRST_OF_LIBRARY)
            own[index] = values[i];
        else
            TRY(set_option(provider, names[index], values[i], err));
    }
    provider->report = own[REPORT];
    if (!own[DEVICE_ID] && provider->gpu != ON_HOST && !strchr(own[DEVICE], ':'))
        own[DEVICE_ID] = arena_printf(arena, "%d", provider->gpu);
    bool is_numbered = own[DEVICE_ID] && strcmp(own[DEVICE], "cpu") != 0;
    return set_option(provider, "device",
                      is_numbered ? arena_printf(arena, "%s:%s", own[DEVICE], own[DEVICE_ID]) : own[DEVICE], err);
}
