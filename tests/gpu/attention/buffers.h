/* Test data that lives twice: as doubles on the host, and in the tested type on the device. */
#ifndef TESTS_GPU_ATTENTION_BUFFERS_H
#define TESTS_GPU_ATTENTION_BUFFERS_H

#include "kernels/attention/attention.h"

#include <check.h>

#define CHECK_CUDA(call)                                                                                               \
    do {                                                                                                               \
        cudaError_t result = (call);                                                                                   \
        ck_assert_msg(result == cudaSuccess, "%s: %s", #call, cudaGetErrorString(result));                             \
    } while (0)

typedef struct {
    uint64_t state;
} Random;

/* From `low` to `high`, both included. */
int random_between(Random *random, int low, int high);
/* True once in `odds` times. */
bool random_chance(Random *random, int odds);
/* From -1 to 1. */
double random_signed(Random *random);
int random_pick(Random *random, const int *choices, int count);
#define PICK(random, ...)                                                                                              \
    random_pick(random, (const int[]){__VA_ARGS__}, sizeof((const int[]){__VA_ARGS__}) / sizeof(int))

size_t type_bytes(AttentionType type);
double round_to_type(AttentionType type, double value);
/* The distance from 1 to the next number. */
double type_epsilon(AttentionType type);

typedef struct {
    AttentionType type;
    size_t count;
    double *values;
    void *device;
} Buffer;

/* Every value starts as NaN. */
Buffer buffer_create(AttentionType type, size_t count);
void buffer_free(Buffer *buffer);
void buffer_poison(Buffer *buffer);
/* Rounds the host's values to the type, and copies them to the device. */
void buffer_upload(Buffer *buffer);
/* What the device holds now. The caller frees it. */
double *buffer_download(const Buffer *buffer);
/* The device's address of one of the host's values. */
void *buffer_device_address(const Buffer *buffer, const double *value);

#endif
