/* A case's memory and data, and the comparison of what a kernel made of them with the reference. */
#ifndef TESTS_GPU_ATTENTION_PROBLEM_H
#define TESTS_GPU_ATTENTION_PROBLEM_H

#include "tests/gpu/attention/cases.h"

enum { MAX_TEST_TOKENS = 1 << 15, MAX_TEST_PAGES = 1 << 10 };

typedef enum { QUERY, KEY, VALUE, OUTPUT, CACHED_KEYS, CACHED_VALUES, COS, SIN, BIAS, SINKS, BUFFERS } BufferName;

typedef struct {
    int32_t starts[MAX_TEST_BATCH + 1], past_lengths[MAX_TEST_BATCH], key_ranges[2 * MAX_TEST_BATCH];
    int64_t positions[MAX_TEST_TOKENS], pages[MAX_TEST_PAGES];
} Indices;

typedef struct {
    Case test;
    Buffer buffers[BUFFERS];
    Indices indices, *device_indices;
    AttentionArgs host, device;
    uint8_t *mask;
    void *device_mask;
    size_t mask_count;
} Problem;

Problem *problem_create(const Case *test);
void problem_free(Problem *problem);

/* Draws new lengths and values within the same bounds, and uploads them. Whatever a kernel must not use is NaN. */
void problem_fill(Problem *problem, Random *random);

/* These print the first difference, and return whether there was none. The second needs reference_prepare() first. */
bool problem_check(Problem *problem);
bool problem_check_buffer(const Problem *problem, BufferName name);

#endif
