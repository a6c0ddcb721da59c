/* Merges the decode kernel's partial results: a block's warps first, then a team's splits. */
#ifndef KERNELS_ATTENTION_DECODE_MERGE_CUH
#define KERNELS_ATTENTION_DECODE_MERGE_CUH

#include "kernels/attention/barrier.cuh"
#include "kernels/attention/decode_task.cuh"
#include "kernels/attention/softmax.cuh"

namespace attention::decode
{

/* Four channels of a Partial. */
struct Piece {
    float4 weighted;
    float reference, sum;
};

/* Merges `count` partial results, loading several at once to pay their latency once. */
template <class PartialAt> __device__ Piece merge(const Params &params, int count, int column, PartialAt partial_at)
{
    constexpr int AT_ONCE = 8;
    Piece total = {{0, 0, 0, 0}, -FLT_MAX, 0};
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE) {
        Piece pieces[AT_ONCE];
        float reference = total.reference;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const auto *partial = partial_at(min(first + i, count - 1));
            pieces[i] = {partial->weighted[column], partial->reference, partial->sum};
            reference = fmaxf(reference, pieces[i].reference);
        }
        Piece next = {{0, 0, 0, 0}, reference, 0};
        const auto add = [&](const Piece &piece, bool counts) {
            const float factor = counts ? fast_exp2((piece.reference - reference) * params.power) : 0;
            next.weighted.x += factor * piece.weighted.x;
            next.weighted.y += factor * piece.weighted.y;
            next.weighted.z += factor * piece.weighted.z;
            next.weighted.w += factor * piece.weighted.w;
            next.sum += factor * piece.sum;
        };
        add(total, true);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            add(pieces[i], first + i < count);
        total = next;
    }
    return total;
}

template <class T>
__device__ void write_piece(const Params &params, const Task &task, int index, int column, const Piece &piece)
{
    if (column * FLOATS >= params.args.value_size)
        return;
    const Query query = query_of(params, task, index);
    const float inverse = normalizer<T>(params.args, query.head, piece.reference * (params.power / LOG2_E), piece.sum);
    const float4 &sums = piece.weighted;
    reinterpret_cast<uint2 *>(token_at<T>(params.args.output, task.row, query.token, query.head))[column] = {
        pack<T>(sums.x * inverse, sums.y * inverse), pack<T>(sums.z * inverse, sums.w * inverse)};
}

/* Calls `visit(query, column)` for each piece of that many queries, dealt out to the block's threads. */
template <int WIDTH, class Visit> __device__ void for_each_piece(int queries, Visit visit)
{
    constexpr unsigned COLUMNS = WIDTH / FLOATS;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < queries * COLUMNS; item += blockDim.x)
        visit(item / COLUMNS, item % COLUMNS);
}

/* Calls `visit(index, column, piece)` with the merged results of the block's warps. */
template <int WIDTH, class Visit>
__device__ void merge_warps(const Params &params, const Task &task, Layout<WIDTH> layout, Visit visit)
{
    for_each_piece<WIDTH>(task.query_count, [&](int index, int column) {
        visit(index, column,
              merge(params, params.plan.warps, column, [&](int warp) { return layout.warp_partials(warp) + index; }));
    });
}

#if __CUDA_ARCH__ >= 900 && SENDS_IN_CLUSTERS

/* In a cluster, split s merges the queries s, s + splits and so on. */
__device__ inline int queries_to_merge(const Params &params, const Task &task)
{
    return params.by_splits.divide(task.query_count - task.split + params.plan.splits - 1);
}

template <int WIDTH> __device__ void open_inbox(const Params &params, const Task &task, Layout<WIDTH> layout)
{
    if (threadIdx.x == 0) {
        const Barrier barrier = {shared_address(&layout.inbox(params.plan.warps).barrier)};
        barrier.initialize(1);
        barrier.arrive_expecting(queries_to_merge(params, task) * params.plan.splits * Partial<WIDTH>::USED_BYTES);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

template <int WIDTH>
__device__ void send_piece(const Params &params, Inbox<WIDTH> &inbox, int sender, int index, int column,
                           const Piece &piece)
{
    const int first = params.by_splits.divide(index) * params.plan.splits, receiver = index - first;
    Partial<WIDTH> &partial = inbox.partials[first + sender];
    const Barrier barrier = {shared_address(&inbox.barrier)};
    const float4 &sums = piece.weighted;
    send_to_block(receiver, &partial.weighted[column], {sums.x, sums.y, sums.z, sums.w}, barrier);
    if (column == 0)
        send_to_block(receiver, &partial.reference, {piece.reference, piece.sum}, barrier);
}

template <class T, int WIDTH>
__device__ void merge_in_cluster(const Params &params, const Task &task, Layout<WIDTH> layout)
{
    const int splits = params.plan.splits;
    Inbox<WIDTH> &inbox = layout.inbox(params.plan.warps);
    asm volatile("barrier.cluster.wait;" ::: "memory"); /* every inbox is open */
    merge_warps(params, task, layout, [&](int index, int column, const Piece &piece) {
        send_piece(params, inbox, task.split, index, column, piece);
    });
    for_each_piece<WIDTH>(queries_to_merge(params, task), [&](int number, int column) {
        Barrier{shared_address(&inbox.barrier)}.wait(0);
        const auto partial_at = [&](int split) { return &inbox.partials[number * splits + split]; };
        write_piece<T>(params, task, number * splits + task.split, column, merge(params, splits, column, partial_at));
    });
}

#endif

/* Counts the block in, after its writes. The counter is zero again when the last has arrived. */
__device__ inline bool arrives_last(int *counter, int blocks)
{
    int earlier = -1;
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(earlier)
                     : "l"(counter), "r"(blocks - 1)
                     : "memory");
    return __syncthreads_or(earlier == blocks - 1);
}

/* The last split to arrive merges them all. */
template <class T, int WIDTH>
__device__ void merge_in_workspace(const Params &params, const Task &task, Layout<WIDTH> layout)
{
    const int splits = params.plan.splits, team = blockIdx.z * gridDim.y + blockIdx.y;
    const auto partial_of = [&](int split, int index) {
        return static_cast<Partial<WIDTH> *>(params.args.workspace) + (team * splits + split) * MMA_ROWS + index;
    };
    merge_warps(params, task, layout, [&](int index, int column, const Piece &piece) {
        if (splits == 1) {
            write_piece<T>(params, task, index, column, piece);
            return;
        }
        Partial<WIDTH> &partial = *partial_of(task.split, index);
        partial.weighted[column] = piece.weighted;
        if (column == 0) {
            partial.reference = piece.reference;
            partial.sum = piece.sum;
        }
    });
    if (splits == 1 || !arrives_last(params.counters + team, splits))
        return;
    for_each_piece<WIDTH>(task.query_count, [&](int index, int column) {
        const auto partial_at = [&](int split) { return partial_of(split, index); };
        write_piece<T>(params, task, index, column, merge(params, splits, column, partial_at));
    });
}

} // namespace attention::decode

#endif
