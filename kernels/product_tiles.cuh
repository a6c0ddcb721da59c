/* How the Hopper product cuts its output into tiles, and turns a tile of sums into results. */
#ifndef KERNELS_PRODUCT_TILES_CUH
#define KERNELS_PRODUCT_TILES_CUH

#include "kernels/attention/tiles.cuh"
#include "kernels/common.cuh"

namespace kernels::product
{

constexpr int TILE_ROWS = 128, TILE_WIDTH = 256;
constexpr int PAIR = 2;     /* blocks in a cluster: they take tiles one above the other, and share the weight */
constexpr int MAX_CUTS = 2; /* times that a tile's width may be halved */
constexpr int BAND = 8;     /* pairs of tiles down that run side by side, so that both factors stay in L2 */

using Sums = attention::Tile<TILE_ROWS, TILE_WIDTH>;

/* A gated tile's first half holds the gate's sums, and its second half those that they multiply. */
struct Place {
    int row, column; /* of the output */
    int cuts;

    __device__ int width() const
    {
        return TILE_WIDTH >> cuts;
    }
};

/* Clusters take the pairs of tiles in turn. Those of a last round that would leave most of them idle are cut up. */
struct Order {
    int pairs_down, tiles_across, tile_columns;
    int whole, cuts, count;

    Order(const ProductArgs &args, int clusters) : tile_columns(args.halves ? TILE_WIDTH / 2 : TILE_WIDTH), cuts(0)
    {
        pairs_down = int(divide_up<int64_t>(args.rows, PAIR * TILE_ROWS));
        tiles_across = int(divide_up<int64_t>(args.columns, tile_columns));
        const int last_round = pairs_down * tiles_across % clusters;
        while (cuts < MAX_CUTS && last_round << (cuts + 1) <= clusters)
            cuts++;
        whole = pairs_down * tiles_across - last_round;
        count = whole + (last_round << cuts);
    }

    __device__ Place place(int turn, int rank) const
    {
        const int own_cuts = turn < whole ? 0 : cuts;
        const unsigned pair = whole + ((turn - whole) >> own_cuts), part = (turn - whole) & ((1 << own_cuts) - 1);
        const unsigned top = pair / (BAND * tiles_across) * BAND, within = pair - top * tiles_across;
        const unsigned height = min(unsigned(BAND), pairs_down - top);
        return {int((top + within % height) * PAIR + rank) * TILE_ROWS,
                int(within / height * tile_columns + part * (tile_columns >> own_cuts)), own_cuts};
    }
};

/* The tanh is the hardware's, as in cuBLASLt. */
__device__ inline float fast_gelu(float x)
{
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * fmaf(x * x, GELU_SLOPE * GELU_CUBIC, GELU_SLOPE)));
    return fmaf(0.5F * x, tanh, 0.5F * x);
}

/* One warp's way through some rows of a tile of sums. Each lane keeps to one word of columns. Every step rounds to T,
 * as it does in the unfused model. */
template <class T> class Finisher
{
  public:
    __device__ Finisher(const ProductArgs &args, Place place, Sums sums, int top, int height) : args(args), sums(sums)
    {
        row_step = 1 << (place.cuts + (args.halves != nullptr));
        row_words = WARP / row_step;
        word = attention::lane() & (row_words - 1);
        first_row = top + attention::lane() * row_step / WARP;
        const int column = place.column + word * PER_WORD<T>;
        origin = place.row * args.columns + column;
        end_row = column < args.columns ? min(min(top + height, TILE_ROWS), int(args.rows) - place.row) : 0;
        const bool has_bias = args.bias && first_row < end_row;
        bias = has_bias ? word_at(args.bias, column) : Word{};
        second_bias = has_bias && args.halves ? word_at(args.bias, args.columns + column) : Word{};
    }

    __device__ void prefetch_residual() const
    {
        constexpr int LINE_WORDS = CACHE_LINE / sizeof(Word);
#pragma unroll 1
        for (int row = first_row + word % LINE_WORDS * row_step; args.residual && row < end_row;
             row += LINE_WORDS * row_step)
            prefetch(static_cast<const T *>(args.residual) + origin + row * args.columns);
    }

    /* The usual activations get code without a branch for each element. */
    __device__ void run() const
    {
        const auto any = [&](float x) { return activate(args.activation, x); };
        if (args.halves && args.activation == MAP_SILU)
            finish<4, GATE>([](float x) { return activate(MAP_SILU, x); });
        else if (args.halves && args.activation == MAP_GELU_TANH)
            finish<4, GATE>(fast_gelu);
        else if (args.halves)
            finish<1, GATE>(any);
        else if (args.residual)
            finish<16, RESIDUAL>(nullptr);
        else if (args.activation == MAP_IDENTITY)
            finish<4, NOTHING>(nullptr);
        else if (args.activation == MAP_GELU_TANH)
            finish<4, NOTHING>(fast_gelu);
        else
            finish<4, NOTHING>([](float x) { return activate(MAP_RELU, x); });
    }

  private:
    enum Second { NOTHING, GATE, RESIDUAL };
    using Two = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;

    const ProductArgs &args;
    Sums sums;
    int first_row, end_row, row_step; /* of this lane, from the tile's top */
    int row_words, word;
    int64_t origin;
    Word bias, second_bias;

    __device__ static Word word_at(const void *base, int64_t element)
    {
        return *reinterpret_cast<const Word *>(static_cast<const T *>(base) + element);
    }

    __device__ Word load_sums(unsigned row, int at) const
    {
        const auto vector = attention::load_shared<T>(sums.at(row % TILE_ROWS, at));
        return reinterpret_cast<const Word &>(vector);
    }

    template <Second SECOND, class Activation>
    __device__ Word finish_word(Word result, const Word &second, Activation activation) const
    {
#pragma unroll
        for (int i = 0; i < PER_WORD<Two>; i++) {
            const auto part = [i](const Word &word) { return reinterpret_cast<const Two *>(&word)[i]; };
            Two value = __hadd2_rn(part(result), part(bias));
            if constexpr (!std::is_null_pointer_v<Activation>) {
                const uint32_t activated = attention::pack<T>(activation(float(value.x)), activation(float(value.y)));
                value = reinterpret_cast<const Two &>(activated);
            }
            if constexpr (SECOND == GATE)
                value = __hmul2_rn(value, __hadd2_rn(part(second), part(second_bias)));
            if constexpr (SECOND == RESIDUAL)
                value = __hadd2_rn(value, part(second));
            reinterpret_cast<Two *>(&result)[i] = value;
        }
        return result;
    }

    /* The loads for AT_ONCE rows start together. */
    template <int AT_ONCE, Second SECOND, class Activation> __device__ void finish(Activation activation) const
    {
#pragma unroll 1
        for (int top = first_row; top < end_row; top += AT_ONCE * row_step) {
            Word own[AT_ONCE], second[AT_ONCE] = {};
#pragma unroll
            for (int i = 0, row = top; i < AT_ONCE; i++, row += row_step) {
                if constexpr (SECOND == GATE)
                    second[i] = load_sums(row, row_words + word);
                else if (SECOND == RESIDUAL && row < end_row)
                    second[i] = word_at(args.residual, origin + row * args.columns);
                if constexpr (SECOND != RESIDUAL)
                    own[i] = load_sums(row, word);
            }
#pragma unroll
            for (int i = 0, row = top; i < AT_ONCE; i++, row += row_step) {
                const Word result =
                    finish_word<SECOND>(SECOND == RESIDUAL ? load_sums(row, word) : own[i], second[i], activation);
                store_if(row < end_row, static_cast<T *>(args.output) + origin + row * args.columns, result);
            }
        }
    }

    /* Not a branch, which would keep the rows' arithmetic from overlapping. */
    __device__ static void store_if(bool stores, T *target, const Word &word)
    {
        asm volatile(
            "{ .reg .pred stores; setp.ne.b32 stores, %5, 0; @stores st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
                target),
            "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w), "r"(int(stores)));
    }
};

} // namespace kernels::product

#endif
