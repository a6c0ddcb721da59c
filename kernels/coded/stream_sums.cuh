/* The warps of a cluster send their sums to each other's blocks, which add them up and write the results. */
#ifndef KERNELS_CODED_STREAM_SUMS_CUH
#define KERNELS_CODED_STREAM_SUMS_CUH

#include "kernels/coded/stream_plan.cuh"

namespace kernels::coded::stream
{

static __device__ __noinline__ float activate_rarely(MapOperation activation, float x)
{
    return activate(activation, x);
}

/*
 * A unit is one pair for one band of rows, and the units are dealt out to the blocks. An inbox holds, for each of its
 * units, each warp that has a part in it and each side, the four sums of each place.
 */
template <class T, int BANDS> class Sums
{
  public:
    /* A thread writes the same element of several units, this many at a time. */
    static constexpr int AT_ONCE = BANDS == 1 ? 1 : 2;

    /* All that can be known before the sums have come. The next kernel waits for every instruction after that. */
    struct Element {
        int sums; /* in floats; negative if there is no such element */
        int column;
        int64_t place;
        float residual;
    };

    __device__ Sums(const Params &params, const Share &share, char *shared)
        : args(params.args), plan(params.plan), share(share),
          inbox(reinterpret_cast<float4 *>(shared + plan.inbox_offset)),
          barrier{shared_address(&reinterpret_cast<Header *>(shared + plan.header_offset)->inbox)}
    {
    }

    __device__ void open() const
    {
        barrier.initialize(1);
        barrier.arrive_expecting(own_units() * plan.senders * 2 * plan.places * sizeof(float4));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    __device__ void send(const float (&own)[2][BANDS][4], int pair, int slice) const
    {
        const int lane = threadIdx.x % WARP, place = lane % QUAD * HALF_TILE + lane / QUAD;
        if (place >= plan.places)
            return;
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            const int unit = pair * BANDS + band, round = plan.by_splits(unit), receiver = unit - round * plan.splits;
            const int sender = round * plan.senders + share.split * plan.slices + slice;
#pragma unroll
            for (int side = 0; side < 2; side++) {
                float4 *target = inbox + (2 * sender + side) * plan.places + place;
                const float(&sums)[4] = own[side][band];
                if (plan.splits > 1)
                    attention::send_to_block(receiver, target, sums, barrier);
                else
                    *target = {sums[0], sums[1], sums[2], sums[3]};
            }
        }
    }

    __device__ Element find_element(int turn) const
    {
        const unsigned number = turn * CONSUMER_THREADS + threadIdx.x, unit = number >> plan.unit_bits;
        const unsigned own = number & ((1 << plan.width_bits) - 1), among_all = unit * plan.splits + share.split;
        const unsigned in_band = (number - (unit << plan.unit_bits)) >> plan.width_bits;
        const int row = among_all % BANDS * NARROW_ROWS + in_band;
        Element element = {-1, int(((share.first_pair + among_all / BANDS) << plan.width_bits) + own), 0, 0};
        if (int(among_all) >= share.pairs * BANDS || row >= share.rows || element.column >= args.weight.columns)
            return element;
        const int place =
            (2 * unit * plan.senders + own / RECORD_COLUMNS) * plan.places + in_band / 2 * HALF_TILE + own % HALF_TILE;
        element.sums = place * 4 + own / HALF_TILE % 2 * 2 + in_band % 2;
        const int output_row = BANDS == 1 && args.picks ? args.picks[share.first_row + row] : share.first_row + row;
        element.place = int64_t(output_row) * args.weight.columns + element.column;
        if (args.residual)
            element.residual = load(args.residual, element.place);
        return element;
    }

    /* `first` is the element of turn 0. */
    __device__ void finish(const Element &first) const
    {
        if (plan.splits > 1)
            barrier.wait(0);
        else
            sync_consumers();
        write(first);
#pragma unroll 1
        for (int turn = 1; turn < plan.turns; turn += AT_ONCE) {
            Element elements[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                elements[i] = find_element(turn + i);
#pragma unroll
            for (const Element &element : elements)
                write(element);
        }
    }

  private:
    const LinearArgs &args;
    const Plan &plan;
    const Share &share;
    float4 *inbox;
    Barrier barrier;

    __device__ int own_units() const
    {
        return plan.by_splits(share.pairs * BANDS + plan.splits - 1 - share.split);
    }

    __device__ float load(const void *data, int64_t index) const
    {
        return args.output_type == ELEMENT_FLOAT32 ? static_cast<const float *>(data)[index]
                                                   : float(static_cast<const T *>(data)[index]);
    }

    __device__ float adjust(float total, int column) const
    {
        const int64_t expert_columns = int64_t(share.expert) * args.weight.parts * args.weight.columns;
        total *= (args.column_scales ? args.column_scales[column] : 1) * (args.input_scale ? *args.input_scale : 1);
        return total + (args.bias ? load(args.bias, expert_columns + column) : 0);
    }

    __device__ void write(const Element &element) const
    {
        if (element.sums < 0)
            return;
        const float *sums = reinterpret_cast<const float *>(inbox) + element.sums;
        const int pitch = 4 * plan.places, to_up = args.weight.parts == 2 ? pitch : 0;
        float gate = 0, up = 0;
#pragma unroll 1
        for (int left = plan.senders; left > 0; left -= QUAD)
#pragma unroll
            for (int i = 0; i < QUAD; i++, sums += 2 * pitch) {
                gate += i < left ? sums[0] : 0;
                up += i < left ? sums[to_up] : 0;
            }
        if (plan.adjusts) {
            gate = adjust(gate, element.column);
            up = to_up ? adjust(up, args.weight.columns + element.column) : 0;
        }
        const float result = element.residual + finish_product(args, gate, up, [&](float x) {
                                 return args.activation == MAP_IDENTITY ? x : activate_rarely(args.activation, x);
                             });
        if (args.output_type == ELEMENT_FLOAT32)
            static_cast<float *>(args.output)[element.place] = result;
        else
            static_cast<T *>(args.output)[element.place] = T(result);
    }
};

} // namespace kernels::coded::stream

#endif
