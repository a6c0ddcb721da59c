/* One pass that normalises, rotates and copies heads: the stand-alone rotary embedding, and the preparation for
 * attention. */
#include "kernels/attention/rotary.cuh"

namespace attention
{
namespace
{

constexpr int THREADS = 128;
constexpr int MAX_MOVES = 3; /* queries, keys and values */

struct Move {
    HeadTensor source, target;
    int heads, channels;
    bool rotates, appends;
    HeadScaling norm;
};

struct Pass {
    AttentionArgs args;
    Move moves[MAX_MOVES];
    int move_count;
};

template <int N> __host__ __device__ int units_per_head(const Move &move)
{
    return divide_up(move.channels, 2 * N);
}

template <class T, int N> __device__ float sum_of_squares(const Vector<T, N> &vector)
{
    float sum = 0;
#pragma unroll
    for (const T element : vector.at)
        sum = fmaf(float(element), float(element), sum);
    return sum;
}

/* `share` is this unit's. A head's units are an aligned group of lanes if their number is a power of two. */
template <class T, int N> __device__ float squares_of_head(const Move &move, const T *head, float share)
{
    const unsigned units = units_per_head<N>(move);
    if (units <= WARP && (units & (units - 1)) == 0) {
        const unsigned group = ALL_LANES >> (WARP - units) << (threadIdx.x % WARP / units * units);
        for (unsigned distance = 1; distance < units; distance *= 2)
            share += __shfl_xor_sync(group, share, distance);
        return share;
    }
    float sum = 0;
    for (int channel = 0; channel < move.channels; channel += N)
        sum += sum_of_squares(load_vector<N>(head + channel));
    return sum;
}

template <class T, int N> __device__ void scale_vector(Vector<T, N> &vector, const void *scale, int first, float factor)
{
    const Vector<T, N> scales = load_vector<N>(static_cast<const T *>(scale) + first);
#pragma unroll
    for (int i = 0; i < N; i++)
        vector.at[i] = T(float(vector.at[i]) * factor * float(scales.at[i]));
}

template <class T, int N>
__device__ void move_unit(const AttentionArgs &args, const Move &move, const Row &row, int token, int item)
{
    const int units = units_per_head<N>(move), head = item / units, number = item % units;
    const Unit unit =
        find_unit<N>(number, move.rotates ? args.rotary.pairs : 0, args.rotary.interleaved, move.channels);
    const bool has_second = unit.second < move.channels;
    const T *source = token_at<T>(move.source, row, token, head);
    Vector<T, N> first = load_vector<N>(source + unit.first);
    Vector<T, N> second = load_vector<N>(source + (has_second ? unit.second : unit.first));
    if (move.norm.scale) {
        const float share = sum_of_squares(first) + (has_second ? sum_of_squares(second) : 0);
        const float factor = rsqrtf(squares_of_head<T, N>(move, source, share) / move.channels + move.norm.epsilon);
        scale_vector(first, move.norm.scale, unit.first, factor);
        scale_vector(second, move.norm.scale, has_second ? unit.second : unit.first, factor);
    }
    if (unit.rotates) {
        Angles<T, N> angles;
        angles.load(args.rotary, table_row(args.rotary, row, token), number);
        angles.rotate(first, second, args.rotary.interleaved);
    }
    if (move.appends && row.past + token >= args.cache.capacity)
        return;
    T *target = move.appends ? slot_at<T>(args, move.target, row, row.past + token, head)
                             : token_at<T>(move.target, row, token, head);
    store_vector(target + unit.first, first);
    if (has_second)
        store_vector(target + unit.second, second);
}

/* One block for each token. */
template <class T, int N> __global__ void __launch_bounds__(THREADS) rotate_and_copy(const __grid_constant__ Pass pass)
{
    /* In this order, so that attention may read all that this pass does not write without waiting. */
    wait_for_predecessor();
    let_successor_start();
    const AttentionArgs &args = pass.args;
    const Row row = load_row(args, blockIdx.x / args.keys);
    const int token = blockIdx.x % args.keys;
    if (token >= row.new_keys)
        return;
    int item = threadIdx.x;
    for (int index = 0; index < pass.move_count;) {
        const Move &move = pass.moves[index];
        const int items = move.heads * units_per_head<N>(move);
        if (item < items) {
            move_unit<T, N>(args, move, row, token, item);
            item += THREADS;
        } else {
            item -= items;
            index++;
        }
    }
}

bool is_aligned(const void *pointer)
{
    return reinterpret_cast<uintptr_t>(pointer) % VECTOR_BYTES == 0;
}

cudaError_t run_pass(const Pass &pass, cudaStream_t stream, bool overlap)
{
    const AttentionArgs &args = pass.args;
    bool vectorized = is_vectorized(args.type, args.rotary);
    for (int index = 0; index < pass.move_count; index++) {
        const Move &move = pass.moves[index];
        vectorized = vectorized && is_aligned(move.norm.scale) &&
                     is_vectorized(args.type, move.source, move.channels) &&
                     is_vectorized(args.type, move.target, move.channels);
    }
    return with_type(args.type, [&](auto element) {
        using T = decltype(element);
        const auto kernel = vectorized ? rotate_and_copy<T, VECTOR_BYTES / sizeof(T)> : rotate_and_copy<T, 1>;
        return launch(kernel, {int64_t(args.batch) * args.keys, THREADS}, stream, overlap, pass);
    });
}

bool changes_heads(const AttentionArgs &args)
{
    return args.rotary.cos || args.key_norm.scale;
}

bool rotates_queries(const AttentionArgs &args, Preparation preparation)
{
    return changes_heads(args) && preparation == Preparation::keys_and_queries;
}

bool rotates_keys_aside(const AttentionArgs &args, Preparation preparation)
{
    return changes_heads(args) && !has_cache(args) && preparation != Preparation::none;
}

size_t rotated_bytes(const AttentionArgs &args, int heads)
{
    const size_t tokens = args.starts ? args.packed_tokens : size_t(args.batch) * args.queries;
    return workspace_part(tokens * heads * args.head_size * element_bytes(args.type));
}

/* Adds a move that rotates `tensor` into the workspace, and points `tensor` there. */
void rotate_aside(Pass &pass, AttentionArgs &args, HeadTensor &tensor, int heads, HeadScaling norm)
{
    const int64_t token_stride = int64_t(heads) * args.head_size;
    const HeadTensor rotated = {args.workspace, args.starts ? 0 : args.queries * token_stride, token_stride,
                                args.head_size};
    pass.moves[pass.move_count++] = {tensor, rotated, heads, args.head_size, true, false, norm};
    tensor = rotated;
    args.workspace = static_cast<char *>(args.workspace) + rotated_bytes(args, heads);
}

/* Also points `args` at the pass's results. The values come last, so that the others' units stay aligned. */
Pass plan_pass(AttentionArgs &args, Preparation preparation)
{
    Pass pass = {args, {}, 0};
    const bool appends = has_cache(args) && preparation != Preparation::none;
    if (rotates_keys_aside(args, preparation))
        rotate_aside(pass, args, args.key, args.kv_heads, args.key_norm);
    if (appends)
        pass.moves[pass.move_count++] = {args.key, args.cache.key, args.kv_heads, args.head_size,
                                         true,     true,           args.key_norm};
    if (rotates_queries(args, preparation)) {
        rotate_aside(pass, args, args.query, args.heads, args.query_norm);
        args.rotary = {};
        args.query_norm = args.key_norm = {};
    }
    if (appends)
        pass.moves[pass.move_count++] = {args.value, args.cache.value, args.kv_heads, args.value_size, false, true, {}};
    return pass;
}

} // namespace

bool is_vectorized(AttentionType type, const HeadTensor &tensor, int channels)
{
    const int elements = VECTOR_BYTES / element_bytes(type);
    return is_aligned(tensor.data) && channels % elements == 0 && tensor.batch_stride % elements == 0 &&
           tensor.token_stride % elements == 0 && tensor.head_stride % elements == 0;
}

bool is_vectorized(AttentionType type, const RotaryTables &rotary)
{
    return !rotary.cos ||
           (is_aligned(rotary.cos) && is_aligned(rotary.sin) && rotary.pairs * element_bytes(type) % VECTOR_BYTES == 0);
}

size_t preparation_workspace(const AttentionArgs &args, Preparation preparation)
{
    return (rotates_queries(args, preparation) ? rotated_bytes(args, args.heads) : 0) +
           (rotates_keys_aside(args, preparation) ? rotated_bytes(args, args.kv_heads) : 0);
}

AttentionArgs prepared(AttentionArgs args, Preparation preparation)
{
    plan_pass(args, preparation);
    return args;
}

cudaError_t prepare(Call &call, Preparation preparation)
{
    const Pass pass = plan_pass(call.args, preparation);
    if (pass.move_count == 0)
        return cudaSuccess;
    const cudaError_t error = run_pass(pass, call.stream, overlaps(call));
    call.follows_pass_over_keys = preparation == Preparation::keys && call.args.keys > 0;
    call.args.overlap_launch = true; /* between our own two kernels, whatever the caller wants of its own */
    return error;
}

} // namespace attention

cudaError_t rotary_run(const RotaryArgs *args, cudaStream_t stream)
{
    const RotaryTables &rotary = args->rotary;
    if (args->batch < 0 || args->tokens < 0 || !rotary.cos || !rotary.sin || rotary.rows < 1 || rotary.pairs < 0 ||
        rotary.pairs > args->head_size / 2)
        return cudaErrorInvalidValue;
    attention::Pass pass = {{}, {{args->input, args->output, args->heads, args->head_size, true, false, {}}}, 1};
    pass.args.type = args->type;
    pass.args.batch = args->batch;
    pass.args.queries = pass.args.keys = args->tokens;
    pass.args.rotary = rotary;
    return attention::run_pass(pass, stream, false);
}
