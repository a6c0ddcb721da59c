#include "runtime/sdpa.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct {
    AttentionKernel kernel;
    const char *name;
    const char *label;    /* ONNX Runtime's name for it */
    const char *variable; /* set to `forbids`, it rules the kernel out */
    int forbids;
} KernelEntry;

static const KernelEntry entries[] = {
    {ATTENTION_FLASH, "flash", "FLASH_ATTENTION", "ORT_DISABLE_FLASH_ATTENTION", 1},
    {ATTENTION_EFFICIENT, "efficient", "EFFICIENT_ATTENTION", "ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION", 1},
    {ATTENTION_CUDNN, "cudnn", "CUDNN_FLASH_ATTENTION", "ORT_ENABLE_CUDNN_FLASH_ATTENTION", 0},
    {ATTENTION_MATH, "math", "MATH", NULL, 0},
};

enum { UNSET = -1, DECIMAL = 10 };

static const KernelEntry *entry_of(AttentionKernel kernel)
{
    size_t i = 0;
    while (i + 1 < COUNT_OF(entries) && entries[i].kernel != kernel)
        i++;
    return &entries[i];
}

const char *sdpa_kernel_name(AttentionKernel kernel)
{
    return entry_of(kernel)->name;
}

static unsigned bit_named(const char *name, size_t length)
{
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        if (strlen(entries[i].name) == length && strncasecmp(entries[i].name, name, length) == 0)
            return entries[i].kernel;
    return 0;
}

static bool parse_number(const char *text, unsigned *bits)
{
    char *end;
    unsigned long number = strtoul(text, &end, DECIMAL);
    *bits = (unsigned)number;
    return isdigit((unsigned char)*text) && *end == '\0' && number <= INT_MAX;
}

Status sdpa_kernel_parse(const char *text, unsigned *bits, Error *err)
{
    if (parse_number(text, bits))
        return OK;
    *bits = 0;
    do {
        text += strspn(text, " ");
        size_t length = strcspn(text, ", ");
        unsigned bit = bit_named(text, length);
        if (!bit)
            return fail(err, BAD_USAGE,
                        "unknown attention kernel '%.*s': give a list of flash, efficient, cudnn and math, or the sum "
                        "of their bits (1, 2, 8 and 16)",
                        (int)length, text);
        *bits |= bit;
        text += length;
    } while (*text++);
    return OK;
}

static int read_switch(const char *variable)
{
    const char *text = variable ? getenv(variable) : NULL;
    if (!text || !*text)
        return UNSET;
    return strcmp(text, "0") != 0 && strcasecmp(text, "false") != 0;
}

static void say(const Notes *notes, NoteKind kind, const char *line)
{
    if (notes->options.note)
        notes->options.note(notes->options.note_context, kind, line);
}

static void say_options(const Notes *notes)
{
    const char *line = "AttentionKernelOptions:";
    for (size_t i = 0; i < COUNT_OF(entries); i++) {
        bool allowed = entries[i].kernel == ATTENTION_MATH || (notes->allowed & entries[i].kernel);
        line = arena_printf(notes->said.arena, "%s %s=%d", line, entries[i].label, allowed);
    }
    say(notes, NOTE_KERNEL_INFO, line);
}

void notes_open(Notes *notes, Arena *arena, const SessionOptions *options)
{
    *notes = (Notes){.options = *options, .allowed = options->sdpa_kernel, .said = {.arena = arena}};
    for (size_t i = 0; i < COUNT_OF(entries) && !options->sdpa_kernel; i++) {
        int value = read_switch(entries[i].variable);
        bool on_request = entries[i].kernel == ATTENTION_CUDNN;
        if (value == UNSET ? !on_request : value != entries[i].forbids)
            notes->allowed |= entries[i].kernel;
    }
    notes->options.kernel_info |= read_switch("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO") == 1;
    if (notes->options.kernel_info)
        say_options(notes);
}

static bool is_news(Notes *notes, const void *key, size_t size)
{
    void **slot = table_slot(&notes->said, key, size);
    bool news = !*slot;
    *slot = notes;
    return news;
}

void note_warning(Notes *notes, const char *format, ...)
{
    char text[ERROR_CAPACITY];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    Error line; /* for its treatment of control characters */
    error_set(&line, OK, "%s", text);
    if (is_news(notes, line.message, strlen(line.message)))
        say(notes, NOTE_WARNING, line.message);
}

static const char *short_type_name(DType dtype)
{
    return dtype == DTYPE_FLOAT16    ? "fp16"
           : dtype == DTYPE_BFLOAT16 ? "bf16"
           : dtype == DTYPE_FLOAT32  ? "fp32"
                                     : "fp64";
}

void note_attention_kernel(Notes *notes, const Node *node, DType dtype, AttentionKernel kernel)
{
    const uint32_t key[] = {node->id, kernel};
    if (!notes->options.kernel_info || !is_news(notes, key, sizeof key))
        return;
    Error line;
    error_set(&line, OK, "Operator=%s Node=%s DataType=%s %s=1", node->op_type, node_label(node),
              short_type_name(dtype), entry_of(kernel)->label);
    say(notes, NOTE_KERNEL_INFO, line.message);
}
