/* Merges the decode kernel's partial results: a block's warps first, then a team's splits. */
#ifndef KERNELS_ATTENTION_DECODE_MERGE_CUH
#define KERNELS_ATTENTION_DECODE_MERGE_CUH

#include "kernels/attention/decode_task.cuh"
#include "kernels/attention/softmax.cuh"

#include <cooperative_groups.h>

namespace attention::decode
{

/* Four channels of a Partial. */
struct Piece {
    float4 weighted;
    float reference, sum;
};

/* Merges `count` partial results, loading several at once to pay their latency once. */
template <class PartialAt> __device__ Piece merge(int count, int column, PartialAt partial_at)
{
    constexpr int AT_ONCE = 8;
    Piece total = {{0, 0, 0, 0}, -FLT_MAX, 0};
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
            const float factor = counts ? fast_exp2(piece.reference - reference) : 0;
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
__device__ void write_piece(const AttentionArgs &args, const Task &task, int index, int column, const Piece &piece)
{
    if (column * FLOATS >= args.value_size)
        return;
    const Query query = grouped_query(args, task.kv_head, task.first_query + index);
    const float inverse = inverse_or_zero(piece.sum);
    const float4 &sums = piece.weighted;
    reinterpret_cast<uint2 *>(token_at<T>(args.output, task.row, query.token, query.head))[column] = {
        pack<T>(sums.x * inverse, sums.y * inverse), pack<T>(sums.z * inverse, sums.w * inverse)};
}

/* Calls `visit(index, column)` for each piece of the task's queries, dealt out to `threads` threads. */
template <int WIDTH, class Visit> __device__ void for_each_piece(const Task &task, int thread, int threads, Visit visit)
{
    constexpr int COLUMNS = WIDTH / FLOATS;
    for (int item = thread; item < task.query_count * COLUMNS; item += threads)
        visit(item / COLUMNS, item % COLUMNS);
}

template <class T, int WIDTH> __device__ void merge_cluster(const Params &params, const Task &task, Partial<WIDTH> *own)
{
#if __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    const int splits = params.plan.splits;
    cluster.sync();
    for_each_piece<WIDTH>(task, (threadIdx.x / WARP * splits + task.split) * WARP + lane(), splits * blockDim.x,
                          [&](int index, int column) {
                              const auto partial_at = [&](int split) {
                                  return cluster.map_shared_rank(own + index, split);
                              };
                              write_piece<T>(params.args, task, index, column, merge(splits, column, partial_at));
                          });
    /* No block may leave while another reads its memory. */
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

/* The last split to arrive merges them all. */
template <class T, int WIDTH>
__device__ void merge_workspace(const Params &params, const Task &task, const Partial<WIDTH> *team_partials)
{
    const int splits = params.plan.splits;
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        int arrived;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(params.counters + task.team), "r"(splits - 1)
                     : "memory");
        last = arrived == splits - 1;
    }
    if (!__syncthreads_or(last))
        return;
    for_each_piece<WIDTH>(task, threadIdx.x, blockDim.x, [&](int index, int column) {
        const auto partial_at = [&](int split) { return team_partials + split * MMA_ROWS + index; };
        write_piece<T>(params.args, task, index, column, merge(splits, column, partial_at));
    });
}

template <class T, int WIDTH>
__device__ void merge_results(const Params &params, const Task &task, Layout<WIDTH> layout)
{
    const Plan &plan = params.plan;
    auto *team_partials = static_cast<Partial<WIDTH> *>(params.args.workspace) + task.team * plan.splits * MMA_ROWS;
    Partial<WIDTH> *own = plan.clustered ? layout.block_partials() : team_partials + task.split * MMA_ROWS;
    for_each_piece<WIDTH>(task, threadIdx.x, blockDim.x, [&](int index, int column) {
        const Piece piece = merge(plan.warps, column, [&](int warp) { return layout.warp_partials(warp) + index; });
        if (plan.splits == 1) {
            write_piece<T>(params.args, task, index, column, piece);
            return;
        }
        own[index].weighted[column] = piece.weighted;
        if (column == 0) {
            own[index].reference = piece.reference;
            own[index].sum = piece.sum;
        }
    });
    if (plan.clustered)
        merge_cluster<T>(params, task, own);
    else if (plan.splits > 1)
        merge_workspace<T>(params, task, team_partials);
}

} // namespace attention::decode

#endif
