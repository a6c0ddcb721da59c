/* The order in which tiles of queries are handed out. */
#ifndef KERNELS_ATTENTION_TILE_ORDER_CUH
#define KERNELS_ATTENTION_TILE_ORDER_CUH

#include "kernels/attention/rows.cuh"

namespace attention
{

struct TilePlace {
    int row, head, tile;
};

/* The heads of all rows are cut into sections whose keys and values fit in L2. Within a section the last tiles, which
 * are the longest under a causal mask, go first, so that short ones are left to even out the end. */
struct TileOrder {
    int heads, all_heads, section_heads, tiles_per_head;

    TileOrder(const Call &call, int tile_rows)
    {
        constexpr int L2_SHARE = 3; /* queries and outputs stream through too, and each half of L2 keeps its own copy */
        const AttentionArgs &args = call.args;
        const int64_t head_bytes =
            int64_t(most_keys(args)) * (args.head_size + args.value_size) * element_bytes(args.type);
        const int64_t fitting =
            std::max<int64_t>(call.context->l2_bytes / L2_SHARE / std::max<int64_t>(head_bytes, 1), 1);
        const int64_t kv_heads = int64_t(args.batch) * args.kv_heads;
        heads = args.heads;
        all_heads = args.batch * args.heads;
        section_heads = int(divide_up(kv_heads, divide_up(kv_heads, fitting))) * group_size(args);
        tiles_per_head = divide_up(args.queries, tile_rows);
    }

    __host__ __device__ int64_t count() const
    {
        return int64_t(all_heads) * tiles_per_head;
    }

    __device__ TilePlace place(unsigned index) const
    {
        const unsigned first_head = index / (section_heads * tiles_per_head) * section_heads;
        const unsigned within = index - first_head * tiles_per_head;
        const unsigned width = min(unsigned(section_heads), all_heads - first_head);
        const unsigned head = first_head + within % width;
        return {int(head / heads), int(head % heads), int(tiles_per_head - 1 - within / width)};
    }
};

} // namespace attention

#endif
