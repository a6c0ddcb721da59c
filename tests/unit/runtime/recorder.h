#ifndef TESTS_UNIT_RUNTIME_RECORDER_H
#define TESTS_UNIT_RUNTIME_RECORDER_H

/* A device that computes nothing and notes what it is asked, so that planning is tested without a GPU. */

#include "runtime/device.h"
#include "tests/unit/runtime/script.h"

typedef struct {
    Arena *arena;
    size_t memory_limit; /* of one allocation; 0 for none */
    unsigned unsuited;   /* bits of the attention kernels that take nothing */
    bool is_hopper;
    const char *notes; /* the session's, each followed by a newline */
    int live_allocations, slow_submissions;
    /* Since recorder_run began. */
    int allocations, uploads, submissions, waits;
    VECTOR(Launch) launches;
} Recorder;

/* The recorder must outlive the model's arena. */
Session *recorder_open(Recorder *recorder, Model *model, SessionOptions options);
Session *recorder_share(Recorder *recorder, Arena *arena, const Session *origin);
Status recorder_run(Recorder *recorder, Session *session, Run run, Error *err);
/* The kernels of the launches, between spaces. */
const char *recorded_kernels(const Recorder *recorder);
/* The arguments of a kernel's last launch. */
#define RECORDED(recorder, name) ((const name##_arguments *)recorded_arguments(recorder, #name))
const void *recorded_arguments(const Recorder *recorder, const char *kernel);

#endif
