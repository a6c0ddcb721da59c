#include "api/options.h"

#include "api/entry.h"
#include "optimizer/report.h"

#include <limits.h>
#include <string.h>

enum { TARGET_COUNT = TARGET_ONNX + 1, MAX_THREADS = 1024, DEFAULT_NEW_TOKENS = 64 };
enum { MAX_TEMPERATURE = 1000, MAX_PENALTY = 1000 };

static const OnnxFuseOptions defaults = {
    .fuse.max_positions = DEFAULT_MAX_POSITIONS,
    .max_new_tokens = DEFAULT_NEW_TOKENS,
    .temperature = -1,
    .top_p = 1,
};

static const char *const precision_names[] = {"keep", "fp16", "bf16"};
static const DType precisions[] = {DTYPE_UNKNOWN, DTYPE_FLOAT16, DTYPE_BFLOAT16};

const char *precision_name(DType dtype)
{
    for (size_t i = 1; i < COUNT_OF(precisions); i++)
        if (precisions[i] == dtype)
            return precision_names[i];
    return NULL;
}

static Status set_target(OnnxFuseOptions *options, const char *text, Error *err)
{
    const char *names[TARGET_COUNT];
    for (int i = 0; i < TARGET_COUNT; i++)
        names[i] = target_name((Target)i);
    int index;
    TRY(parse_choice(options->arena, text, names, TARGET_COUNT, &index, err));
    options->fuse.target = (Target)index;
    return OK;
}

static Status set_dtype(OnnxFuseOptions *options, const char *text, Error *err)
{
    int index;
    TRY(parse_choice(options->arena, text, precision_names, COUNT_OF(precision_names), &index, err));
    options->fuse.dtype = precisions[index];
    return OK;
}

static Status set_max_positions(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 1, INT32_MAX, &options->fuse.max_positions, err);
}

static Status add_passes(Arena *arena, const char *text, bool *passes, Error *err)
{
    const char *names[PASS_COUNT];
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        names[pass] = pass_name(pass);
    Items items = split_list(arena, text);
    for (size_t i = 0; i < items.count; i++) {
        int index;
        TRY(parse_choice(arena, items.items[i], names, PASS_COUNT, &index, err));
        passes[index] = true;
    }
    return OK;
}

static Status set_skip(OnnxFuseOptions *options, const char *text, Error *err)
{
    return add_passes(options->arena, text, options->fuse.skip, err);
}

static Status set_require(OnnxFuseOptions *options, const char *text, Error *err)
{
    return add_passes(options->arena, text, options->require, err);
}

static Status set_path(OnnxFuseOptions *options, const char *text, const char *what, const char **path, Error *err)
{
    if (!*text)
        return fail(err, BAD_USAGE, "the %s's name is empty", what);
    *path = arena_strdup(options->arena, text);
    return OK;
}

static Status set_inputs(OnnxFuseOptions *options, const char *text, Error *err)
{
    return set_path(options, text, "folder", &options->inputs, err);
}

static Status set_dump(OnnxFuseOptions *options, const char *text, Error *err)
{
    return set_path(options, text, "file", &options->dump, err);
}

static Status set_device(OnnxFuseOptions *options, const char *text, Error *err)
{
    static const char *const names[] = {[DEVICE_AUTO] = "auto", [DEVICE_CPU] = "cpu", [DEVICE_CUDA] = "cuda"};
    char *number = arena_strdup(options->arena, text);
    const char *name = strsep(&number, ":");
    int kind, index = 0;
    TRY(parse_choice(options->arena, name, names, COUNT_OF(names), &kind, err));
    if (number && kind == DEVICE_CPU)
        return fail(err, BAD_USAGE, "only a GPU has a number");
    if (number)
        TRY(parse_int(number, 0, INT_MAX, &index, err));
    options->session.device = (DeviceKind)kind;
    options->session.device_index = index;
    return OK;
}

static Status set_threads(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_int(text, 0, MAX_THREADS, &options->session.threads, err);
}

static Status set_sdpa_kernel(OnnxFuseOptions *options, const char *text, Error *err)
{
    return sdpa_kernel_parse(text, &options->session.sdpa_kernel, err);
}

static Status set_gpu_memory(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_int(text, 0, INT_MAX, &options->session.gpu_mebibytes, err);
}

static Status set_replay(OnnxFuseOptions *options, const char *text, Error *err)
{
    bool replays;
    TRY(parse_switch(text, &replays, err));
    options->session.without_replay = !replays;
    return OK;
}

static Status set_encoder(OnnxFuseOptions *options, const char *text, Error *err)
{
    return set_path(options, text, "file", &options->encoder, err);
}

static Status set_first_step(OnnxFuseOptions *options, const char *text, Error *err)
{
    return set_path(options, text, "file", &options->first_step, err);
}

static Status set_port(OnnxFuseOptions *options, const char *text, Error *err)
{
    Items items = split_list(options->arena, text);
    for (size_t i = 0; i < items.count; i++) {
        char *role = arena_strdup(options->arena, items.items[i]);
        const char *port = strsep(&role, "=");
        if (!role || !*role || !*port)
            return fail(err, BAD_USAGE, "'%s' is not NAME=ROLE, such as padding_mask=padding", items.items[i]);
        VECTOR_PUSH(options->arena, options->ports, (PortRole){port, role});
    }
    return OK;
}

static Status set_cache_tokens(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 0, INT32_MAX, &options->cache_tokens, err);
}

static Status set_max_new_tokens(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 1, INT32_MAX, &options->max_new_tokens, err);
}

static Status set_temperature(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_float(text, 0, MAX_TEMPERATURE, &options->temperature, err);
}

static Status set_top_k(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_int(text, 0, INT_MAX, &options->top_k, err);
}

static Status set_top_p(OnnxFuseOptions *options, const char *text, Error *err)
{
    TRY(parse_float(text, 0, 1, &options->top_p, err));
    return options->top_p > 0 ? OK : fail(err, BAD_USAGE, "0 would leave no token to draw");
}

static Status set_stop(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integers(options->arena, text, 0, INT64_MAX, &options->stop, err);
}

static Status set_seed(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 0, INT64_MAX, &options->seed, err);
}

static Status set_variant(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 0, INT64_MAX, &options->variant, err);
}

static Status set_repetition_penalty(OnnxFuseOptions *options, const char *text, Error *err)
{
    TRY(parse_float(text, 0, MAX_PENALTY, &options->repetition_penalty, err));
    return options->repetition_penalty > 0 ? OK : fail(err, BAD_USAGE, "it must be above 0; 1 is no penalty");
}

static Status set_source(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integers(options->arena, text, 0, INT64_MAX, &options->source, err);
}

static Status set_request_inputs(OnnxFuseOptions *options, const char *text, Error *err)
{
    return set_path(options, text, "folder", &options->request_inputs, err);
}

static Status set_batch(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 1, INT32_MAX, &options->bench.batch, err);
}

static Status set_length(OnnxFuseOptions *options, const char *text, Error *err)
{
    char *longest = arena_strdup(options->arena, text);
    const char *shortest = strsep(&longest, ":");
    TRY(parse_integer(shortest, 1, INT32_MAX, &options->bench.shortest, err));
    return parse_integer(longest ? longest : shortest, options->bench.shortest, INT32_MAX, &options->bench.longest,
                         err);
}

static Status set_lengths(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integers(options->arena, text, 1, INT32_MAX, &options->lengths, err);
}

static Status set_context(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 0, INT32_MAX, &options->bench.context, err);
}

static Status set_runs(OnnxFuseOptions *options, const char *text, Error *err)
{
    return parse_integer(text, 1, INT32_MAX, &options->bench.runs, err);
}

typedef struct {
    const char *name;
    Status (*set)(OnnxFuseOptions *options, const char *text, Error *err);
    size_t switch_offset; /* without `set`: where its bool lies */
} Option;

#define SWITCH(field) NULL, offsetof(OnnxFuseOptions, field)

static const Option known_options[] = {
    {"target", set_target},
    {"dtype", set_dtype},
    {"max_positions", set_max_positions},
    {"skip", set_skip},
    {"remove_padding", SWITCH(fuse.remove_padding)},
    {"require", set_require},
    {"external_data", SWITCH(external_data)},
    {"verify", SWITCH(verify)},
    {"inputs", set_inputs},
    {"dump", set_dump},
    {"device", set_device},
    {"threads", set_threads},
    {"sdpa_kernel", set_sdpa_kernel},
    {"kernel_info", SWITCH(session.kernel_info)},
    {"profile", SWITCH(session.profile)},
    {"tf32", SWITCH(session.tf32)},
    {"gpu_memory", set_gpu_memory},
    {"replay", set_replay},
    {"encoder", set_encoder},
    {"first_step", set_first_step},
    {"port", set_port},
    {"cache_tokens", set_cache_tokens},
    {"max_new_tokens", set_max_new_tokens},
    {"temperature", set_temperature},
    {"top_k", set_top_k},
    {"top_p", set_top_p},
    {"stop", set_stop},
    {"seed", set_seed},
    {"variant", set_variant},
    {"repetition_penalty", set_repetition_penalty},
    {"log_probabilities", SWITCH(log_probabilities)},
    {"source", set_source},
    {"request_inputs", set_request_inputs},
    {"batch", set_batch},
    {"length", set_length},
    {"lengths", set_lengths},
    {"context", set_context},
    {"stream", SWITCH(bench.stream)},
    {"runs", set_runs},
};

typedef struct {
    OnnxFuseOptions *options;
    const char *name, *value;
} Assignment;

static Status assign(void *context, Error *err)
{
    const Assignment *assignment = context;
    const char *names[COUNT_OF(known_options)];
    for (size_t i = 0; i < COUNT_OF(known_options); i++)
        names[i] = known_options[i].name;
    int index;
    if (parse_choice(assignment->options->arena, assignment->name, names, COUNT_OF(names), &index, err) != OK)
        return add_context(err, "option");

    const Option *option = &known_options[index];
    OnnxFuseOptions changed = *assignment->options;
    Status status = option->set
                        ? option->set(&changed, assignment->value, err)
                        : parse_switch(assignment->value, (bool *)((char *)&changed + option->switch_offset), err);
    if (status != OK)
        return add_context(err, "%s", option->name);
    *assignment->options = changed;
    return OK;
}

OnnxFuseStatus onnxfuse_options_set(OnnxFuseOptions *options, const char *name, const char *value, OnnxFuseError *error)
{
    REQUIRE_ARGUMENT(options, error);
    REQUIRE_ARGUMENT(name, error);
    REQUIRE_ARGUMENT(value, error);
    return enter(options->arena, assign, &(Assignment){options, name, value}, error);
}

OnnxFuseOptions *onnxfuse_options_create(void)
{
    Arena *arena = arena_create();
    OnnxFuseOptions *options = arena ? arena_try_alloc(arena, sizeof *options) : NULL;
    if (!options) {
        arena_destroy(arena);
        return NULL;
    }
    *options = defaults;
    options->arena = arena;
    return options;
}

void onnxfuse_options_destroy(OnnxFuseOptions *options)
{
    if (options)
        arena_destroy(options->arena);
}

void onnxfuse_options_on_progress(OnnxFuseOptions *options, OnnxFuseProgressHandler *handler, void *context)
{
    if (!options)
        return;
    options->on_progress = handler;
    options->progress_context = context;
}

void onnxfuse_options_on_message(OnnxFuseOptions *options, OnnxFuseMessageHandler *handler, void *context)
{
    if (options)
        options->listener = (Listener){handler, context};
}

const OnnxFuseOptions *options_or_defaults(const OnnxFuseOptions *options)
{
    return options ? options : &defaults;
}

static void forward_note(void *context, NoteKind kind, const char *line)
{
    const Listener *listener = context;
    Error masked; /* the line may quote a node's name */
    error_set(&masked, OK, "%s", line);
    listener->handler(listener->context,
                      kind == NOTE_KERNEL_INFO ? ONNXFUSE_MESSAGE_KERNEL_INFO : ONNXFUSE_MESSAGE_WARNING,
                      masked.message);
}

SessionOptions session_options(Arena *arena, const OnnxFuseOptions *options)
{
    SessionOptions session = options->session;
    if (options->listener.handler) {
        session.note = forward_note;
        session.note_context = arena_copy(arena, &options->listener, sizeof options->listener);
    }
    return session;
}
