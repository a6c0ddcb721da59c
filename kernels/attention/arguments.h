/* The arguments of the attention and rotary kernels. Using them needs no CUDA toolkit.
 *
 * Every pointer in these structs is to device memory, and every stride counts elements. Lengths, ranges and positions
 * are read by the kernels, and launches depend only on the upper bounds, so a captured call stays valid while a cache
 * grows or a ragged batch changes. */
#ifndef KERNELS_ATTENTION_ARGUMENTS_H
#define KERNELS_ATTENTION_ARGUMENTS_H

#include "kernels/descriptor.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum { ATTENTION_FLOAT32, ATTENTION_FLOAT16, ATTENTION_BFLOAT16 } AttentionType;

/* The values are the bits of ONNX Runtime's sdpa_kernel option. */
typedef enum {
    ATTENTION_FLASH = 1,
    ATTENTION_EFFICIENT = 2,
    ATTENTION_CUDNN = 8,
    ATTENTION_MATH = 16,
} AttentionKernel;

/* A view of [batch, token, head, channel] in any order and packing. Channels are adjacent. */
typedef struct {
    void *data;
    int64_t batch_stride, token_stride, head_stride;
} HeadTensor;

/* One element for each score. It is indexed by a query's rank in its row and by a key's slot. Any stride may be 0. */
typedef struct {
    const void *data; /* NULL for none */
    int64_t batch_stride, head_stride, query_stride, key_stride;
} ScoreTensor;

/* Rotates the first 2 * pairs channels of each head. A position outside the tables is clamped: callers check it. */
typedef struct {
    const void *cos, *sin; /* [rows, pairs]; NULL for no rotation */
    int32_t rows, pairs;
    bool interleaved; /* channel 2i pairs with 2i + 1, rather than i with i + pairs */
    /* Token s of row b is at positions[b * position_batch_stride + s]; packed tokens are at positions[token].
     * With NULL, a token's position is b * position_batch_stride plus its slot. */
    const int64_t *positions;
    int64_t position_batch_stride;
    bool positions_are_starts; /* token s is at positions[b * position_batch_stride] + s instead */
} RotaryTables;

/* An RMS norm on each head. */
typedef struct {
    const void *scale; /* [head_size]; NULL for no norm */
    float epsilon;
} HeadScaling;

/* A multiple of every kernel's block of keys. */
enum { SLOTS_IN_PAGE = 128 };

/* The new keys (rotated) and values are written in place after each row's past, and attention reads the cache.
 * Slots outside a row's key range may hold anything, NaN included. cuDNN clears some of those after the new ones. */
typedef struct {
    HeadTensor key, value; /* data is NULL for no cache */
    int32_t capacity;      /* slots in a row; new tokens that do not fit are dropped */
    /* [batch, capacity / SLOTS_IN_PAGE], or NULL. Each page of a row begins that many bytes after `key.data` and after
     * `value.data`: a multiple of 16. The batch strides are then ignored, and there are no key ranges.
     * No kernel may write this table. */
    const int64_t *pages;
} AttentionCache;

/* Query s of row b stands at slot past_lengths[b] + s. It sees the keys that lie in the row's range and pass `causal`
 * and `window`. A query that sees no key, or only keys whose score is minus infinity, gives zeros. */
typedef struct {
    AttentionType type;            /* of the heads and the rotary tables */
    int32_t batch;                 /* rows, which may be empty when packed */
    int32_t heads, kv_heads;       /* query head n reads key head n / (heads / kv_heads) */
    int32_t head_size, value_size; /* channels of query and key; of value and output */
    int32_t queries, keys;         /* tokens in a row of `query`, and of `key` and `value`; upper bounds when packed */
    HeadTensor query, key, value, output; /* only `output` is written */

    /* Packed sequences: row b is tokens [starts[b], starts[b + 1]) of all four tensors, whose batch strides are then
     * ignored. Output tokens from starts[batch] on are left alone. */
    const int32_t *starts; /* [batch + 1]; NULL if not packed */
    int32_t packed_tokens; /* upper bound of starts[batch] */

    /* [batch]; NULL for zeros. Without a cache, `key` holds the past too, and a length may be negative. */
    const int32_t *past_lengths;
    const int32_t *key_ranges; /* [batch, 2] of first slot and end slot, clipped to the keys; NULL for all */
    AttentionCache cache;
    /* Both norms or neither, and then the rotation. With either, queries and new keys must be equally many. */
    HeadScaling query_norm, key_norm;
    RotaryTables rotary;

    float scale;   /* taken as it is: 0 is not a default */
    float softcap; /* score = softcap * tanh(score / softcap); 0 for none */
    /* These two are added after the softcap, in float32. */
    ScoreTensor bias; /* of `type` unless `bias_is_float32` */
    ScoreTensor mask; /* bytes: where one is 0, `mask_value` */
    float mask_value;
    bool bias_is_float32;
    const void *sinks; /* [heads] of `type`: the score of one more key, which has no value; NULL for none */

    bool causal; /* no key after slot + lookahead */
    int32_t lookahead;
    int32_t window; /* no key before slot - window + 1; 0 for none */

    void *workspace; /* attention_workspace_size() bytes, aligned to 256; needs no clearing and is not kept */
    /* Launch with programmatic stream serialization where the chip has it. The kernels let their successor start early
     * and wait for their predecessor before they use any memory, so this is safe after any kernel. */
    bool overlap_launch;
} AttentionArgs;

typedef struct {
    AttentionKernel kernel;
    AttentionArgs args;
} ChosenAttention;
DECLARE_KERNEL(attention, ChosenAttention);

/* The stand-alone rotary embedding. Channels past the rotated ones are copied. `output` may be `input`. */
typedef struct {
    AttentionType type;
    int32_t batch, tokens, heads, head_size;
    HeadTensor input, output;
    RotaryTables rotary;
} RotaryArgs;
DECLARE_KERNEL(rotary, RotaryArgs);

#endif
