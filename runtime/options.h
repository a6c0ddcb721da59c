#ifndef RUNTIME_OPTIONS_H
#define RUNTIME_OPTIONS_H

/* What a caller chooses, for a session and for a run. */

#include "graph/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct Graph;

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceKind;

typedef enum {
    NOTE_WARNING,     /* something runs slower than the caller may expect; said once */
    NOTE_KERNEL_INFO, /* the AttentionKernelOptions line, or an Operator= line */
} NoteKind;

typedef struct {
    DeviceKind device;
    int device_index;
    int threads;          /* 0 for one for each core */
    unsigned sdpa_kernel; /* ONNX Runtime's bit set; 0 lets its ORT_DISABLE_* variables decide */
    bool kernel_info;     /* ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO=1 turns it on too */
    bool profile;
    bool tf32, without_replay;
    int gpu_mebibytes; /* for weights, caches and activations; 0 for no limit */
    void (*note)(void *context, NoteKind kind, const char *line); /* may be NULL; a line has no newline */
    void *note_context;
    /*
     * Sees the graph once it is inferred, and before a back end fuses it. Returns, by output, those that a later run
     * will be fed, or NULL. May be NULL.
     */
    const bool *(*inspect)(void *context, const struct Graph *graph);
    void *inspect_context;
} SessionOptions;

/* Reads names ("flash,math") or a number. An unknown name is BAD_USAGE, and the message lists the known ones. */
Status sdpa_kernel_parse(const char *text, unsigned *bits, Error *err);

/*
 * How to choose a token from a row of logits. The candidates are the `top_k` likeliest, then the fewest of those that
 * hold `top_p` of their probability; tokens that tie with the last one stay. The choice is the first candidate, in the
 * order of ids, at which the running sum of probabilities exceeds `draw` times their total.
 */
typedef struct {
    float temperature; /* 0 takes the likeliest token, the lowest id among equals, and ignores the next three */
    int top_k;         /* 0 for all */
    float top_p;       /* 1 for all */
    float draw;        /* in [0, 1) */
    float penalty;     /* divides the positive logits of the seen tokens, and multiplies their others, once each */
    const int64_t *seen;
    size_t seen_count;
    bool is_scored;
} TokenRule;

typedef struct {
    int64_t token;
    /*
     * Its log-probability by the logits as they came, or NaN unless the rule is scored. Infinity if they hold a NaN or
     * plus infinity, or nothing but minus infinity.
     */
    float score;
} ChosenToken;

typedef struct {
    size_t logits;          /* the index of an output of shape [batch, vocabulary] or [batch, tokens, vocabulary] */
    const TokenRule *rules; /* on the host: one for each row, or each sequence */
    size_t count;
} Sampling;

#endif
