/* The tiled kernel without tensor cores: float32 arithmetic for any type, alignment and head size up to 256.
 * A block takes 64 queries of one key head through its keys, 64 keys and 64 channels at a time. */
#include "kernels/attention/shown_keys.cuh"

namespace attention
{
namespace
{

constexpr int TILE = 64;
constexpr int PATCH = 4;            /* a thread computes PATCH x PATCH of a tile */
constexpr int LANES = TILE / PATCH; /* threads that share a query */
constexpr int THREADS = LANES * LANES;

struct alignas(VECTOR_BYTES) Floats {
    float at[PATCH];
};

/* The extra column spreads neighbouring rows over the banks. */
using FloatTile = Floats[TILE][LANES + 1];
using Patch = float[PATCH][PATCH];

__device__ int patch_row(int index)
{
    return threadIdx.x / LANES * PATCH + index;
}

__device__ int patch_key(int index)
{
    return threadIdx.x % LANES + index * LANES;
}

/* The queries that share a key head, numbered token by token, so that one tile serves the whole group. */
__device__ Query grouped_query(const AttentionArgs &args, int kv_head, int number)
{
    const int group = group_size(args);
    return {number / group, kv_head * group + number % group};
}

/* `row_at` gives each row's first channel, or NULL for a row of zeros. */
template <class RowAt> __device__ void load_tile(FloatTile &tile, int first_channel, int channels, RowAt row_at)
{
    const int column = threadIdx.x % LANES;
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        const auto *source = row_at(i);
        Floats floats;
#pragma unroll
        for (int j = 0; j < PATCH; j++) {
            const int channel = first_channel + column * PATCH + j;
            floats.at[j] = source && channel < channels ? float(source[channel]) : 0;
        }
        tile[patch_row(i)][column] = floats;
    }
}

__device__ void add_dots(Patch &dots, const FloatTile &queries, const FloatTile &keys, int channels)
{
#pragma unroll 2
    for (int column = 0; column < divide_up(channels, PATCH); column++) {
        Floats query[PATCH], key[PATCH];
#pragma unroll
        for (int i = 0; i < PATCH; i++) {
            query[i] = queries[patch_row(i)][column];
            key[i] = keys[patch_key(i)][column];
        }
#pragma unroll
        for (int channel = 0; channel < PATCH; channel++)
#pragma unroll
            for (int i = 0; i < PATCH * PATCH; i++)
                dots[i / PATCH][i % PATCH] += query[i / PATCH].at[channel] * key[i % PATCH].at[channel];
    }
}

__device__ void add_weighted(Patch &sums, const FloatTile &weights, const FloatTile &values, int keys)
{
#pragma unroll 2
    for (int column = 0; column < divide_up(keys, PATCH); column++) {
        Floats weight[PATCH], value[PATCH];
#pragma unroll
        for (int i = 0; i < PATCH; i++) {
            weight[i] = weights[patch_row(i)][column];
            value[i] = values[column * PATCH + i][threadIdx.x % LANES];
        }
#pragma unroll
        for (int key = 0; key < PATCH; key++)
#pragma unroll
            for (int i = 0; i < PATCH * PATCH; i++)
                sums[i / PATCH][i % PATCH] += weight[i / PATCH].at[key] * value[key].at[i % PATCH];
    }
}

/* One thread's share of a tile of queries. */
template <class T, int PANELS> struct Worker {
    const AttentionArgs &args;
    FloatTile &left, &right; /* queries and keys, then weights and values */
    Row row;
    int kv_head;
    Query queries[PATCH];
    float peak[PATCH], sum[PATCH];
    Patch weighted[PANELS];

    __device__ bool is_real(int index) const
    {
        return queries[index].token < row.queries;
    }

    __device__ void load_slots(const HeadTensor &tensor, Span slots, int first_channel, int channels)
    {
        load_tile(right, first_channel, channels, [&](int i) {
            const int slot = slots.begin + patch_row(i);
            return slot < slots.end ? slot_at<T>(args, tensor, row, slot, kv_head) : nullptr;
        });
    }

    __device__ void multiply_keys(Patch &dots, Span slots)
    {
        for (int first = 0; first < args.head_size; first += TILE) {
            load_tile(left, first, args.head_size, [&](int i) {
                return is_real(i) ? token_at<T>(args.query, row, queries[i].token, queries[i].head) : nullptr;
            });
            load_slots(attended_keys(args), slots, first, args.head_size);
            __syncthreads();
            if (is_real(0))
                add_dots(dots, left, right, min(args.head_size - first, TILE));
            __syncthreads();
        }
    }

    __device__ void weigh(Patch &scores, int first_slot)
    {
#pragma unroll
        for (int i = 0; i < PATCH; i++) {
            const Span visible = is_real(i) ? visible_keys(args, row, queries[i].token) : Span{0, 0};
            float highest = peak[i];
#pragma unroll
            for (int j = 0; j < PATCH; j++) {
                const int slot = first_slot + patch_key(j);
                scores[i][j] =
                    visible.holds(slot) ? exact_score<T>(args, row, queries[i], slot, scores[i][j]) : -INFINITY;
                highest = fmaxf(highest, scores[i][j]);
            }
            highest = lanes_max<LANES>(highest);
            const float correction = __expf(peak[i] - highest);
            peak[i] = highest;
            sum[i] *= correction;
#pragma unroll
            for (int j = 0; j < PATCH; j++) {
                const float weight = __expf(scores[i][j] - highest);
                sum[i] += weight;
                left[patch_row(i)][patch_key(j) / PATCH].at[patch_key(j) % PATCH] = weight;
#pragma unroll
                for (int panel = 0; panel < PANELS; panel++)
                    weighted[panel][i][j] *= correction;
            }
        }
    }

    __device__ void multiply_values(Span slots)
    {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            load_slots(attended_values(args), slots, panel * TILE, args.value_size);
            __syncthreads();
            if (is_real(0))
                add_weighted(weighted[panel], left, right, slots.size());
            __syncthreads();
        }
    }

    __device__ void write_output() const
    {
#pragma unroll
        for (int i = 0; i < PATCH; i++) {
            const float inverse = normalizer<T>(args, queries[i].head, peak[i], lanes_sum<LANES>(sum[i]));
            T *output = token_at<T>(args.output, row, queries[i].token, queries[i].head);
#pragma unroll
            for (int j = 0; j < PANELS * PATCH; j++) {
                const int channel = j / PATCH * TILE + threadIdx.x % LANES * PATCH + j % PATCH;
                if (is_real(i) && channel < args.value_size)
                    output[channel] = T(weighted[j / PATCH][i][j % PATCH] * inverse);
            }
        }
    }
};

__host__ __device__ int tiles_per_head(const AttentionArgs &args)
{
    return divide_up(args.queries * group_size(args), TILE);
}

template <class T, int PANELS>
__global__ void __launch_bounds__(THREADS, PANELS > 2 ? 1 : 2)
    efficient_attention(const __grid_constant__ AttentionArgs args)
{
    __shared__ FloatTile left, right;
    let_successor_start();
    wait_for_predecessor();
    const int tiles = tiles_per_head(args), head_of_batch = blockIdx.x / tiles;
    const int first = (tiles - 1 - blockIdx.x % tiles) * TILE; /* causal tiles run longest first */
    Worker<T, PANELS> worker = {
        args, left, right, load_row(args, head_of_batch / args.kv_heads), head_of_batch % args.kv_heads, {},
        {},   {},   {}};
    const Span tokens = {first / group_size(args), min(divide_up(first + TILE, group_size(args)), worker.row.queries)};
    if (tokens.size() == 0)
        return;
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        worker.queries[i] = grouped_query(args, worker.kv_head, first + patch_row(i));
        worker.peak[i] = -FLT_MAX;
    }
    const Span keys = keys_to_weigh(args, worker.row, tokens);
    for (int slot = keys.begin; slot < keys.end; slot += TILE) {
        const Span slots = {slot, min(slot + TILE, keys.end)};
        Patch scores = {};
        worker.multiply_keys(scores, slots);
        worker.weigh(scores, slot);
        worker.multiply_values(slots);
    }
    worker.write_output();
}

} // namespace

cudaError_t run_efficient(const Call &call)
{
    const AttentionArgs &args = call.args;
    const Grid grid = {int64_t(args.batch) * args.kv_heads * tiles_per_head(args), THREADS};
    return with_type(args.type, [&](auto element) {
        return with_tile_width(args.value_size, [&](auto width) {
            return launch(efficient_attention<decltype(element), decltype(width)::value / TILE>, grid, call, args);
        });
    });
}

} // namespace attention
