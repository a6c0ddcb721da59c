/* What arguments.h promises, in float64 loops. Here the arguments' tensors are doubles on the host. */
#ifndef TESTS_GPU_ATTENTION_REFERENCE_H
#define TESTS_GPU_ATTENTION_REFERENCE_H

#include "kernels/attention/arguments.h"

enum { MAX_TEST_CHANNELS = 320 };

double *head_at(const HeadTensor *tensor, int batch, int token, int head);
/* On the device, a cache in pages is said to begin this much earlier, so that its pages seem far away. */
#define FAR_BYTES (INT64_C(0x123456789) << 12)
double *cached_head(const AttentionArgs *args, const HeadTensor *tensor, int row, int slot, int head);
/* In one of the four tensors that may be packed. */
double *token_head(const AttentionArgs *args, const HeadTensor *tensor, int row, int token, int head);
int row_queries(const AttentionArgs *args, int row);
int row_new_keys(const AttentionArgs *args, int row);
int row_past(const AttentionArgs *args, int row);

/* Rotates queries and keys in place, rounding them as the kernels do, and fills the cache. */
void reference_prepare(const AttentionArgs *args);
/* After reference_prepare(), gives one query's result. */
void reference_attend(const AttentionArgs *args, int row, int query, int head, double *result);

#endif
