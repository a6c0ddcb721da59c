#include "cli/generate.h"

#include "cli/model_session.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { DECIMAL = 10, MILLISECONDS = 1000, FIRST_CAPACITY = 64 };

static const Flag generate_flags[] = {
    {"prompt", "IDS", FOR_PROGRAM, "token ids between commas or spaces; repeat for a batch"},
    {"max-new-tokens", "N", FOR_LIBRARY, "the most tokens to add to each prompt (default 64)"},
    {"stop", "IDS", FOR_LIBRARY, "token ids that end a prompt's text, between commas"},
    {"temperature", "T", FOR_LIBRARY, "0 takes the likeliest token (default 0, or 1 with\n--top-k or --top-p)"},
    {"top-k", "N", FOR_LIBRARY, "draw from the N likeliest tokens"},
    {"top-p", "P", FOR_LIBRARY, "draw from the fewest tokens that hold this share of\nthe probability"},
    {"seed", "N", FOR_LIBRARY, "the seed of the draws (default 0)"},
    {"repetition-penalty", "X", FOR_LIBRARY, "above 1, makes the text's tokens less likely"},
    {"log-probabilities", NULL, FOR_LIBRARY, "print each token as ID:LOG-PROBABILITY"},
    {"encoder", "FILE", FOR_LIBRARY, "the encoder that the decoder attends to"},
    {"first-step", "FILE", FOR_LIBRARY, "the decoder for the prompt, if MODEL needs a past"},
    {"source", "IDS", FOR_LIBRARY, "the encoder's token ids, between commas"},
    {"inputs", "DIR", FOR_PROGRAM, "further inputs, as NAME.npy or input_N.pb files"},
    {"port", "NAME=ROLE", FOR_LIBRARY, "what a port is for, if the graph does not prove it"},
    {"cache-tokens", "N", FOR_LIBRARY, "the most tokens that all prompts may hold at once"},
    {0},
};

typedef struct {
    int64_t *tokens;
    size_t count, capacity;
} Row;

typedef struct {
    OnnxFusePrompt *prompts;
    Row *answers;
    size_t count;
    bool streams, out_of_memory;
} Batch;

static bool append(Row *row, int64_t token)
{
    if (row->count == row->capacity) {
        size_t capacity = row->capacity ? 2 * row->capacity : FIRST_CAPACITY;
        int64_t *tokens = reallocarray(row->tokens, capacity, sizeof *tokens);
        if (!tokens)
            return false;
        *row = (Row){tokens, row->count, capacity};
    }
    row->tokens[row->count++] = token;
    return true;
}

static ExitStatus read_prompt(const Call *call, const char *text, OnnxFusePrompt *prompt)
{
    static const char separators[] = ", \t\r\n[]";
    Row row = {0};
    for (const char *next = text + strspn(text, separators); *next || !row.count; next += strspn(next, separators)) {
        char *end;
        errno = 0;
        int64_t token = strtoll(next, &end, DECIMAL);
        if (!isdigit((unsigned char)*next) || errno)
            return complain_of_usage(call, "--prompt: '%s' is no list of token ids, such as 1,15043,3186", text);
        if (!append(&row, token))
            return complain_of_memory();
        *prompt = (OnnxFusePrompt){row.tokens, row.count};
        next = end;
    }
    return EXIT_DONE;
}

static void print_token(size_t position, int64_t token)
{
    printf("%s%" PRId64, position ? " " : "", token);
}

/* Each prompt has a line of its own, so only the first can be printed as it grows. */
static int take_token(void *context, size_t prompt, int64_t token)
{
    Batch *batch = context;
    if (prompt == 0 && batch->streams) {
        print_token(batch->answers[0].count, token);
        fflush(stdout);
    }
    batch->out_of_memory = !append(&batch->answers[prompt], token);
    return batch->out_of_memory || ferror(stdout);
}

static void print_answers(const Batch *batch, const float *const *log_probabilities)
{
    size_t lines = batch->count;
    while (lines > 0 && batch->answers[lines - 1].count == 0)
        lines--;
    for (size_t line = 0; line < lines; line++) {
        const Row *answer = &batch->answers[line];
        for (size_t i = 0; i < answer->count && (line > 0 || !batch->streams); i++) {
            print_token(i, answer->tokens[i]);
            if (log_probabilities)
                printf(":%.6f", (double)log_probabilities[line][i]);
        }
        putchar('\n');
    }
    fflush(stdout);
}

static ExitStatus continue_prompts(const Call *call, OnnxFuseSession *session, void *context)
{
    Batch *batch = context;
    const OnnxFuseGeneration *summary;
    OnnxFuseError error;
    const char *inputs = call_value(call, "inputs");
    if (inputs && onnxfuse_options_set(call->options, "request_inputs", inputs, &error) != ONNXFUSE_OK)
        return exit_status_of(error.status, &error);
    batch->streams = !call_value(call, "log-probabilities");
    OnnxFuseStatus status = onnxfuse_session_generate(session, batch->prompts, batch->count, call->options, take_token,
                                                      batch, &summary, &error);
    print_answers(batch, status == ONNXFUSE_OK ? summary->log_probabilities : NULL);
    if (status != ONNXFUSE_OK)
        return exit_status_of(status, &error);
    if (batch->out_of_memory)
        return complain_of_memory();
    fprintf(stderr, "device: %s\ngenerated: %" PRId64 " tokens; time to first token %.1f ms, then %.1f tokens/s\n",
            onnxfuse_session_device(session), summary->tokens, summary->seconds_to_first_token * MILLISECONDS,
            summary->tokens_per_second);
    return EXIT_DONE;
}

static ExitStatus read_prompts(const Call *call, Batch *batch)
{
    ExitStatus status = EXIT_DONE;
    size_t position = 0;
    for (const char *text; status == EXIT_DONE && (text = call_next_value(call, "prompt", &position));)
        status = read_prompt(call, text, &batch->prompts[batch->count++]);
    return status;
}

static ExitStatus generate(const Call *call)
{
    if (!call_value(call, "prompt"))
        return complain_of_usage(call, "--prompt is missing");
    Batch batch = {calloc(call->flag_count, sizeof(OnnxFusePrompt)), calloc(call->flag_count, sizeof(Row))};
    ExitStatus status = batch.prompts && batch.answers ? read_prompts(call, &batch) : complain_of_memory();
    if (status == EXIT_DONE)
        status = with_session(call, continue_prompts, &batch);
    for (size_t i = 0; i < batch.count; i++) {
        free((void *)batch.prompts[i].tokens);
        free(batch.answers[i].tokens);
    }
    free(batch.prompts);
    free(batch.answers);
    return status;
}

const Command generate_command = {
    .name = "onnx-run generate",
    .usage = "Usage:\n"
             "  onnx-run generate MODEL --prompt IDS [OPTION]...\n"
             "\n"
             "Continues each prompt with a decoder that has a KV cache, and prints a line of\n"
             "new token ids for each. The first line grows as the tokens come. Times go to\n"
             "standard error.\n",
    .flags = {generate_flags, session_flags},
    .epilogue = "Examples:\n"
                "  # The likeliest 32 tokens, or fewer if token 2 comes\n"
                "  onnx-run generate llama.onnx --prompt 1,450,7483 --max-new-tokens 32 --stop 2\n"
                "  # Two prompts at once, with sampling\n"
                "  onnx-run generate llama.onnx --prompt 1,450 --prompt 1 --top-p 0.9 --seed 7\n"
                "  # T5, whose answer starts with token 0\n"
                "  onnx-run generate dec.onnx --encoder enc.onnx --source 37,1 --prompt 0\n",
    .perform = generate,
};
