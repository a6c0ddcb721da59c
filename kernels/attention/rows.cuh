/* Where a row's tokens lie, which keys a query sees, and what a score is. */
#ifndef KERNELS_ATTENTION_ROWS_CUH
#define KERNELS_ATTENTION_ROWS_CUH

#include "kernels/attention/launch.cuh"

#include <cfloat>

namespace attention
{

constexpr float LOG2_E = 1.4426950408889634f;

__device__ inline float fast_exp2(float power)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

struct Span {
    int begin, end;

    __device__ int size() const
    {
        return max(end - begin, 0);
    }

    __device__ bool holds(int index) const
    {
        return index >= begin && index < end;
    }
};

struct Row {
    int index;
    int first_token; /* in packed tensors; otherwise 0 */
    int queries, new_keys;
    int past;
    Span keys;
};

/* `tokens` is the row's part of the packed tensors, and is ignored if they are not packed. */
__device__ inline Row load_row(const AttentionArgs &args, int index, Span tokens)
{
    Row row = {index, 0, args.queries, args.keys, 0, {0, 0}};
    Span range = {0, INT_MAX};
    /* These bypass L1, which may hold what an overlapped launch read before its predecessor had finished. */
    if (args.past_lengths)
        row.past = __ldcg(args.past_lengths + index);
    if (args.key_ranges)
        range = {__ldcg(args.key_ranges + 2 * index), __ldcg(args.key_ranges + 2 * index + 1)};
    if (args.starts) {
        row.first_token = tokens.begin;
        row.queries = min(tokens.size(), args.queries);
        row.new_keys = min(tokens.size(), args.keys);
    }
    row.past = has_cache(args) ? max(row.past, 0) : row.past;
    const int stored = has_cache(args) ? min(row.past + row.new_keys, args.cache.capacity) : row.new_keys;
    row.keys = {max(range.begin, 0), min(range.end, stored)};
    return row;
}

__device__ inline Span packed_tokens(const AttentionArgs &args, int index)
{
    return args.starts ? Span{__ldcg(args.starts + index), __ldcg(args.starts + index + 1)} : Span{0, 0};
}

__device__ inline Row load_row(const AttentionArgs &args, int index)
{
    return load_row(args, index, packed_tokens(args, index));
}

__device__ inline Span visible_keys(const AttentionArgs &args, const Row &row, int query)
{
    const int slot = row.past + query;
    return {args.window > 0 ? max(row.keys.begin, slot - args.window + 1) : row.keys.begin,
            args.causal ? min(row.keys.end, slot + 1 + args.lookahead) : row.keys.end};
}

/* The keys that at least one of `queries` sees. */
__device__ inline Span keys_seen_by_any(const AttentionArgs &args, const Row &row, Span queries)
{
    return {visible_keys(args, row, queries.begin).begin, visible_keys(args, row, queries.end - 1).end};
}

__device__ inline Span keys_seen_by_all(const AttentionArgs &args, const Row &row, Span queries)
{
    return {visible_keys(args, row, queries.end - 1).begin, visible_keys(args, row, queries.begin).end};
}

__device__ inline int64_t offset_of(const HeadTensor &tensor, int batch, int token, int head)
{
    return batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
}

/* In the query, the output, or the new keys and values. */
__device__ inline int64_t token_offset(const HeadTensor &tensor, const Row &row, int token, int head)
{
    return offset_of(tensor, row.index, row.first_token + token, head);
}

/* Widens a span, so that no block of KEYS from its beginning on lies in two pages. */
template <int KEYS> __device__ Span in_whole_blocks(const AttentionArgs &args, Span keys)
{
    static_assert(SLOTS_IN_PAGE % KEYS == 0);
    return {args.cache.pages && keys.size() > 0 ? keys.begin & -KEYS : keys.begin, keys.end};
}

/* In attended_keys() or attended_values(), or with pages in one of them. */
__device__ inline int64_t slot_offset(const AttentionArgs &args, const HeadTensor &tensor, const Row &row, int slot,
                                      int head)
{
    return offset_of(tensor, row.index, (has_cache(args) ? 0 : row.first_token) + slot, head);
}

template <class T> __device__ T *token_at(const HeadTensor &tensor, const Row &row, int token, int head)
{
    return static_cast<T *>(tensor.data) + token_offset(tensor, row, token, head);
}

/* One head of a row in attended_keys() or attended_values(). */
template <class T> struct Slots {
    T *first;
    const int64_t *pages;

    __device__ Slots(const AttentionArgs &args, const HeadTensor &tensor, const Row &row, int head)
        : first(static_cast<T *>(tensor.data) + slot_offset(args, tensor, row, 0, head)),
          pages(args.cache.pages + row.index * (unsigned(args.cache.capacity) / SLOTS_IN_PAGE))
    {
    }

    /* The row must have that slot. */
    __device__ T *in_page(int64_t token_stride, unsigned slot) const
    {
        return reinterpret_cast<T *>(reinterpret_cast<char *>(first) + __ldg(pages + slot / SLOTS_IN_PAGE)) +
               slot % SLOTS_IN_PAGE * token_stride;
    }

    __device__ T *at(const AttentionArgs &args, const HeadTensor &tensor, unsigned slot) const
    {
        return args.cache.pages ? in_page(tensor.token_stride, slot) : first + slot * tensor.token_stride;
    }
};

template <class T>
__device__ T *slot_at(const AttentionArgs &args, const HeadTensor &tensor, const Row &row, int slot, int head)
{
    return Slots<T>(args, tensor, row, head).at(args, tensor, slot);
}

struct Query {
    int token, head;
};

template <class T> __device__ const T *score_row(const ScoreTensor &tensor, const Row &row, Query query)
{
    return static_cast<const T *>(tensor.data) + row.index * tensor.batch_stride + query.head * tensor.head_stride +
           query.token * tensor.query_stride;
}

template <class T>
__device__ float add_terms(const AttentionArgs &args, const Row &row, Query query, int key, float score)
{
    if (args.bias.data && args.bias_is_float32)
        score += score_row<float>(args.bias, row, query)[key * args.bias.key_stride];
    else if (args.bias.data)
        score += float(score_row<T>(args.bias, row, query)[key * args.bias.key_stride]);
    if (args.mask.data && !score_row<uint8_t>(args.mask, row, query)[key * args.mask.key_stride])
        score += args.mask_value;
    return score;
}

/* The score of a key that the query sees, from their dot product. */
template <class T>
__device__ float exact_score(const AttentionArgs &args, const Row &row, Query query, int key, float dot)
{
    float score = dot * args.scale;
    if (args.softcap != 0)
        score = args.softcap * tanhf(score / args.softcap);
    return add_terms<T>(args, row, query, key, score);
}

/* What turns a query's weighted values into its output, where `sum` adds up exp(score - reference). Without weights
 * the output is zeros. */
template <class T> __device__ float normalizer(const AttentionArgs &args, int head, float reference, float sum)
{
    const float total = args.sinks ? sum + __expf(float(static_cast<const T *>(args.sinks)[head]) - reference) : sum;
    return sum == 0 ? 0 : __fdividef(1, total);
}

/* Across each aligned group of LANES lanes. */
template <int LANES> __device__ float lanes_max(float value)
{
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <int LANES> __device__ float lanes_sum(float value)
{
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

} // namespace attention

#endif
