/* What the dispatcher and the kernels' host sides share. */
#ifndef KERNELS_ATTENTION_CALL_H
#define KERNELS_ATTENTION_CALL_H

#include "kernels/attention/attention.h"

namespace attention
{
struct Cudnn;
}

struct AttentionContext {
    int capability; /* 90 for SM 9.0 */
    int multiprocessors;
    int shared_bytes; /* the most that one block may have */
    int l2_bytes;
    int *counters;           /* on the device; every kernel finds them zero and leaves them so */
    attention::Cudnn *cudnn; /* NULL until that kernel is first asked about */
};

namespace attention
{

constexpr int AMPERE = 80;
constexpr int HOPPER = 90;
constexpr int COUNTERS = 1024;
constexpr int MAX_TILED_HEAD = 256;
constexpr int VECTOR_BYTES = 16;
constexpr size_t WORKSPACE_ALIGNMENT = 256;

/* In `args`, the batch strides of packed tensors are 0, and `workspace` is the part that no earlier step has taken. */
struct Call {
    AttentionContext *context;
    AttentionArgs args;
    cudaStream_t stream;
    bool follows_pass_over_keys; /* all but the keys and values is then ready when a kernel starts */
};

template <class Integer> __host__ __device__ constexpr Integer divide_up(Integer count, Integer step)
{
    return (count + step - 1) / step;
}

__host__ __device__ inline size_t workspace_part(size_t bytes)
{
    return divide_up(bytes, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT;
}

inline int element_bytes(AttentionType type)
{
    return type == ATTENTION_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
}

__host__ __device__ inline bool has_cache(const AttentionArgs &args)
{
    return args.cache.key.data != nullptr;
}

__host__ __device__ inline const HeadTensor &attended_keys(const AttentionArgs &args)
{
    return has_cache(args) ? args.cache.key : args.key;
}

__host__ __device__ inline const HeadTensor &attended_values(const AttentionArgs &args)
{
    return has_cache(args) ? args.cache.value : args.value;
}

__host__ __device__ inline int most_keys(const AttentionArgs &args)
{
    return has_cache(args) ? args.cache.capacity : args.keys;
}

/* Query heads for each key head. */
__host__ __device__ inline int group_size(const AttentionArgs &args)
{
    return args.heads / args.kv_heads;
}

/* Whether the tiled kernels find each query's range of keys in the workspace. It pays for a large mask alone. */
__host__ __device__ inline bool has_shown_keys(const AttentionArgs &args)
{
    constexpr int FEWEST_QUERIES = 128, FEWEST_KEYS = 512;
    const auto is_square = [](const ScoreTensor &terms) {
        return terms.data && terms.query_stride && terms.key_stride;
    };
    const auto is_by_head = [](const ScoreTensor &terms) { return terms.data && terms.head_stride; };
    return (is_square(args.bias) || is_square(args.mask)) && !is_by_head(args.bias) && !is_by_head(args.mask) &&
           args.queries >= FEWEST_QUERIES && most_keys(args) > FEWEST_KEYS;
}

size_t shown_keys_workspace(const AttentionArgs &args);
cudaError_t run_shown_keys(const Call &call);

/* Whether the heads, or the rotated pairs, can be moved 16 bytes at a time. */
bool is_vectorized(AttentionType type, const HeadTensor &tensor, int channels);
bool is_vectorized(AttentionType type, const RotaryTables &rotary);

/* The pass before attention normalises and rotates the new keys, and fills the cache. Kernels that can rotate queries
 * do it faster. */
enum class Preparation { none, keys, keys_and_queries };
size_t preparation_workspace(const AttentionArgs &args, Preparation preparation);
/* The arguments that a kernel gets after the pass. */
AttentionArgs prepared(AttentionArgs args, Preparation preparation);
/* Launches the pass, if it has anything to do, and points `call` at the results. */
cudaError_t prepare(Call &call, Preparation preparation);

const char *why_not_math(const AttentionArgs &args);
cudaError_t run_math(const Call &call);
cudaError_t run_efficient(const Call &call);
cudaError_t run_flash_sm80(const Call &call);

bool flash_sm90_takes(const AttentionContext &context, const AttentionArgs &args);
cudaError_t run_flash_sm90(const Call &call);

bool flash_decode_takes(const AttentionArgs &args);
size_t flash_decode_workspace(const AttentionContext &context, const AttentionArgs &args);
/* With `appends`, the kernel also rotates the new keys and writes them to the cache. */
cudaError_t run_flash_decode(const Call &call, bool appends);

/* These see the arguments as prepare() leaves them. The others need why_not_cudnn() to have accepted them. */
const char *why_not_cudnn(AttentionContext &context, const AttentionArgs &args);
size_t cudnn_workspace(AttentionContext &context, const AttentionArgs &args);
cudaError_t run_cudnn(const Call &call);
void close_cudnn(AttentionContext &context);

} // namespace attention

#endif
