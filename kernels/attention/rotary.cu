/* One pass that rotates and copies heads: the stand-alone rotary embedding, and the preparation for attention. */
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
    let_successor_start();
    wait_for_predecessor();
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

cudaError_t run_pass(const Pass &pass, cudaStream_t stream, bool overlap)
{
    const AttentionArgs &args = pass.args;
    bool vectorized = is_vectorized(args.type, args.rotary);
    for (int index = 0; index < pass.move_count; index++) {
        const Move &move = pass.moves[index];
        vectorized = vectorized && is_vectorized(args.type, move.source, move.channels) &&
                     is_vectorized(args.type, move.target, move.channels);
    }
    return with_type(args.type, [&](auto element) {
        using T = decltype(element);
        const auto kernel = vectorized ? rotate_and_copy<T, VECTOR_BYTES / sizeof(T)> : rotate_and_copy<T, 1>;
        return launch(kernel, {int64_t(args.batch) * args.keys, THREADS}, stream, overlap, pass);
    });
}

bool rotates_queries(const AttentionArgs &args, Preparation preparation)
{
    return args.rotary.cos && preparation == Preparation::keys_and_queries;
}

bool rotates_keys_aside(const AttentionArgs &args, Preparation preparation)
{
    return args.rotary.cos && !has_cache(args) && preparation != Preparation::none;
}

size_t rotated_bytes(const AttentionArgs &args, int heads)
{
    const size_t tokens = args.starts ? args.packed_tokens : size_t(args.batch) * args.queries;
    return workspace_part(tokens * heads * args.head_size * element_bytes(args.type));
}

/* Adds a move that rotates `tensor` into the workspace, and points `tensor` there. */
void rotate_aside(Pass &pass, AttentionArgs &args, HeadTensor &tensor, int heads)
{
    const int64_t token_stride = int64_t(heads) * args.head_size;
    const HeadTensor rotated = {args.workspace, args.starts ? 0 : args.queries * token_stride, token_stride,
                                args.head_size};
    pass.moves[pass.move_count++] = {tensor, rotated, heads, args.head_size, true, false};
    tensor = rotated;
    args.workspace = static_cast<char *>(args.workspace) + rotated_bytes(args, heads);
}

/* Also points `args` at the pass's results. */
Pass plan_pass(AttentionArgs &args, Preparation preparation)
{
    Pass pass = {args, {}, 0};
    if (rotates_keys_aside(args, preparation))
        rotate_aside(pass, args, args.key, args.kv_heads);
    if (has_cache(args) && preparation != Preparation::none) {
        const bool rotates = args.rotary.cos != nullptr;
        pass.moves[pass.move_count++] = {args.key, args.cache.key, args.kv_heads, args.head_size, rotates, true};
        pass.moves[pass.move_count++] = {args.value, args.cache.value, args.kv_heads, args.value_size, false, true};
    }
    if (rotates_queries(args, preparation)) {
        rotate_aside(pass, args, args.query, args.heads);
        args.rotary = {};
    }
    return pass;
}

bool is_aligned(const void *pointer)
{
    return reinterpret_cast<uintptr_t>(pointer) % VECTOR_BYTES == 0;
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
    attention::Pass pass = {{}, {{args->input, args->output, args->heads, args->head_size, true, false}}, 1};
    pass.args.type = args->type;
    pass.args.batch = args->batch;
    pass.args.queries = pass.args.keys = args->tokens;
    pass.args.rotary = rotary;
    return attention::run_pass(pass, stream, false);
}
