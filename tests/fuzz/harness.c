/* Puts each input into a file, beside the data file that the seeds name, and checks what all refusals must be like. */

#include "tests/fuzz/harness.h"

#include "graph/table.h"
#include "proto/output_file.h"

#include <ctype.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { WEIGHT_COUNT = 1 << 18, WEIGHT_PERIOD = 251, LARGEST_OUTPUT = 32 << 20 };

/* In memory, where a sync costs nothing. */
static char folder[] = "/dev/shm/onnx-fuse-fuzz-XXXXXX";

size_t choose(uint64_t *choices, size_t count)
{
    size_t choice = *choices % count;
    *choices /= count;
    return choice;
}

void report_finding(const char *what, const char *detail)
{
    fprintf(stderr, "finding: %s: %s\n", what, detail);
    abort();
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts;
    (void)kind;
    (void)place;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(Arena *arena, const char *name)
{
    return arena_printf(arena, "%s/%s", folder, name);
}

static const char *store(Arena *arena, const char *name, const void *bytes, size_t size)
{
    const char *path = scratch_path(arena, name);
    Error err;
    if (output_file_replace(arena, path, bytes, size, &err) != OK)
        report_finding("the harness cannot write", err.message);
    return path;
}

static void set_up(Arena *arena)
{
    static bool done;
    if (done)
        return;
    done = true;
    if (!mkdtemp(folder))
        report_finding("the harness cannot make", folder);
    atexit(remove_folder);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){LARGEST_OUTPUT, LARGEST_OUTPUT});
    float *weights = NEW_ARRAY(arena, float, WEIGHT_COUNT);
    for (int i = 0; i < WEIGHT_COUNT; i++)
        weights[i] = (float)(i % WEIGHT_PERIOD) / WEIGHT_PERIOD - 0.5F;
    store(arena, "weights.bin", weights, WEIGHT_COUNT * sizeof *weights);
}

typedef struct {
    Arena *arena;
    const uint8_t *data;
    size_t size;
} Trial;

static Status run_trial(void *context, Error *err)
{
    const Trial *trial = context;
    set_up(trial->arena);
    const char *path = store(trial->arena, "input", trial->data, trial->size);
    return fuzz_file(trial->arena, path, hash_bytes(trial->data, trial->size), err);
}

static void check_refusal(const Trial *trial, const Error *err)
{
    static const char our_fault[] = "internal error";
    /* The fuzzer learns the words, and puts them into names. */
    bool is_quoted = memmem(trial->data, trial->size, our_fault, strlen(our_fault)) != NULL;
    if (!err->message[0] || (strstr(err->message, our_fault) && !is_quoted))
        report_finding("a refusal without a cause in the input", err->message);
    for (const char *c = err->message; *c; c++)
        if (iscntrl((unsigned char)*c))
            report_finding("a control character in a message", err->message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Trial trial = {arena_create(), data, size};
    Error err = {0};
    if (arena_guard(trial.arena, run_trial, &trial, &err) != OK)
        check_refusal(&trial, &err);
    arena_destroy(trial.arena);
    return 0;
}
