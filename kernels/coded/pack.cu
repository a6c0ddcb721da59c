/* Between a file's tables, records and floats. */

#include "kernels/coded/record.cuh"

namespace kernels::coded
{
namespace
{

__device__ float number_at(const CodeTable &table, float fallback, int64_t expert, int column, int place)
{
    const int64_t index =
        table.first + expert * table.expert_stride + column * table.column_stride + place * table.depth_stride;
    if (!table.data)
        return fallback;
    if (!table.bits)
        return load_element<float>(table.type, table.data, index);
    const uint64_t bit = index * table.bits;
    return float(
        (static_cast<const uint8_t *>(table.data)[bit / CHAR_BIT] >> bit % CHAR_BIT & ((1 << table.bits) - 1)) ^
        table.sign);
}

/* What lies past the last column or the depth repeats the last, and is multiplied by nothing that counts. */
template <class T, int BITS> __global__ void __launch_bounds__(BLOCK) pack_kernel(PackArgs args)
{
    wait_for_predecessor();
    const StoredWeight &weight = args.weight;
    const int middle = 1 << (args.codes.bits - 1); /* narrower codes move up to the same middle */
    const int chunks = chunks_of(weight), tiles = 2 * pairs_of(weight) / weight.parts, lane = threadIdx.x % WARP;
    for (int64_t item = thread_number() / WARP; item < int64_t(args.experts) * tiles * chunks;
         item += thread_count() / WARP) {
        const int64_t expert = item / chunks / tiles;
        const int tile = item / chunks % tiles, chunk = item % chunks,
                  first = chunk * RECORD_DEPTH + lane % QUAD * LINE;
        const int block = min(first, weight.depth - 1) / args.block_size;
        Codes<T, BITS> codes = {};
#pragma unroll
        for (int line = 0; line < 2; line++) {
            const int column = min(tile * RECORD_COLUMNS + line * HALF_TILE + lane / QUAD, weight.columns - 1);
            const float scale = number_at(args.scales, 1, expert, column, block);
            codes.scales.items[line] = T(scale);
            codes.offsets.items[line] =
                T((middle - number_at(args.zeros, args.usual_zero, expert, column, block)) * scale);
#pragma unroll
            for (int place = 0; place < LINE; place++)
                codes.parts[part_at<BITS>(place)] |=
                    uint32_t(number_at(args.codes, 0, expert, column, min(first + place, weight.depth - 1)) +
                             (MIDDLE<BITS> - middle))
                    << shift_of<BITS>(line, place);
        }
        const int place = tile * weight.parts + args.part;
        const int64_t record = (int64_t(place / 2) * chunks + chunk) * 2 + place % 2;
        codes.write(weight,
                    static_cast<char *>(weight.data) + expert * weight.expert_bytes + record * weight.record_bytes,
                    lane);
    }
}

struct UnpackParams {
    UnpackArgs args;
    InputFault *fault;
};

template <class Output>
__device__ void store_line(const float (&weights)[LINE], void *output, int64_t row, int first, int depth)
{
    Output *target = static_cast<Output *>(output) + row * depth + first;
    if (depth % LINE == 0) {
        if (first < depth)
            store_pack<Output>(target, 0, weights);
        return;
    }
#pragma unroll
    for (int place = 0; place < LINE; place++)
        if (first + place < depth)
            target[place] = Output(weights[place]);
}

template <class T, int BITS>
__device__ void write_line(const UnpackArgs &args, const Codes<T, BITS> &codes, int line, int64_t row, int first)
{
    float weights[LINE];
    codes.to_floats(line, weights);
    if (args.output_type == ELEMENT_FLOAT32)
        store_line<float>(weights, args.output, row, first, args.weight.depth);
    else
        store_line<T>(weights, args.output, row, first, args.weight.depth);
}

template <class T, int BITS> __global__ void __launch_bounds__(BLOCK) unpack_kernel(UnpackParams params)
{
    const UnpackArgs &args = params.args;
    const StoredWeight &weight = args.weight;
    const unsigned chunks = chunks_of(weight), lane = threadIdx.x % WARP;
    let_successor_start();
    wait_for_predecessor();
    for (unsigned record = thread_number() / WARP; record < 2 * pairs_of(weight) * chunks;
         record += thread_count() / WARP) {
        const auto codes = Codes<T, BITS>::read(
            weight, static_cast<const char *>(weight.data) + int64_t(record) * weight.record_bytes, lane);
        const int side = record % 2, pair = record / 2 / chunks, part = part_of(weight, side);
        const int first = (record / 2 - pair * chunks) * RECORD_DEPTH + lane % QUAD * LINE;
#pragma unroll
        for (int line = 0; line < 2; line++) {
            const int column = first_column(weight, pair, side) + line * HALF_TILE + lane / QUAD;
            if (column < weight.columns)
                write_line(args, codes, line, part * weight.columns + column, first);
        }
    }
}

template <class T, int BITS> __global__ void __launch_bounds__(BLOCK) look_up_kernel(UnpackParams params)
{
    const UnpackArgs &args = params.args;
    const StoredWeight &weight = args.weight;
    const int chunks = chunks_of(weight), lines = chunks * QUAD;
    let_successor_start();
    wait_for_predecessor();
    for (int64_t item = thread_number(); item < args.count * lines; item += thread_count()) {
        const int64_t row = item / lines;
        const int64_t index = args.wide_indices ? static_cast<const int64_t *>(args.indices)[row]
                                                : static_cast<const int32_t *>(args.indices)[row];
        const bool in_range = index >= -weight.columns && index < weight.columns;
        const int column = !in_range ? 0 : index < 0 ? index + weight.columns : index, line = item % lines;
        if (!in_range && line == 0)
            *params.fault = {args.node, index, weight.columns, false};
        const int64_t record =
            (int64_t(column / PAIR_COLUMNS) * chunks + line / QUAD) * 2 + column / RECORD_COLUMNS % 2;
        const auto codes =
            Codes<T, BITS>::read(weight, static_cast<const char *>(weight.data) + record * weight.record_bytes,
                                 column % HALF_TILE * QUAD + line % QUAD);
        if (column % RECORD_COLUMNS < HALF_TILE)
            write_line(args, codes, 0, row, line * LINE);
        else
            write_line(args, codes, 1, row, line * LINE);
    }
}

} // namespace
} // namespace kernels::coded

DEFINE_KERNEL(pack)
{
    using namespace kernels;
    using namespace coded;
    const int64_t records = int64_t(args->experts) * 2 * pairs_of(args->weight) * chunks_of(args->weight);
    return with_codes(args->weight, [&](auto element, auto bits) {
        return launch(pack_kernel<decltype(element), bits>, striding_grid(records * WARP, *stream), *stream, *args);
    });
}

DEFINE_KERNEL(unpack)
{
    using namespace kernels;
    using namespace coded;
    const StoredWeight &weight = args->weight;
    const int64_t threads =
        chunks_of(weight) * (args->indices ? args->count * QUAD : int64_t(pairs_of(weight)) * 2 * WARP);
    return with_codes(weight, [&](auto element, auto bits) {
        using T = decltype(element);
        return launch(args->indices ? look_up_kernel<T, bits> : unpack_kernel<T, bits>, striding_grid(threads, *stream),
                      *stream, UnpackParams{*args, stream->fault});
    });
}
