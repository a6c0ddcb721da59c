/* Rotary embedding of one unit: two vectors of a head that hold each other's partners. */
#ifndef KERNELS_ATTENTION_ROTARY_CUH
#define KERNELS_ATTENTION_ROTARY_CUH

#include "kernels/attention/rows.cuh"

namespace attention
{

template <class T, int N = VECTOR_BYTES / sizeof(T)> struct alignas(N * sizeof(T)) Vector {
    T at[N];
};

/* Moves as one word, which a copy of the struct does not. */
template <class T, int N> using Word = std::conditional_t<N * sizeof(T) == VECTOR_BYTES, uint4, Vector<T, N>>;

template <int N, class T> __device__ Vector<T, N> load_vector(const T *source)
{
    const Word<T, N> word = *reinterpret_cast<const Word<T, N> *>(source);
    return reinterpret_cast<const Vector<T, N> &>(word);
}

template <class T, int N> __device__ void store_vector(T *target, const Vector<T, N> &vector)
{
    /* The compiler splits a plain 16-byte store whose words it loaded one by one. */
    if constexpr (sizeof(vector) == VECTOR_BYTES) {
        const uint4 word = reinterpret_cast<const uint4 &>(vector);
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(word.x), "r"(word.y), "r"(word.z),
                     "r"(word.w)
                     : "memory");
    } else {
        *reinterpret_cast<Vector<T, N> *>(target) = vector;
    }
}

/* The first channels of a unit's vectors. Units past the rotated channels only copy, and `second` may then lie past
 * the head. */
struct Unit {
    int first, second;
    bool rotates;
};

template <int N> __device__ Unit find_unit(int unit, int pairs, bool interleaved, int channels)
{
    const int pair = unit * N;
    if (pair >= pairs)
        return {pairs + pair, pairs + pair + divide_up(channels - 2 * pairs, 2 * N) * N, false};
    return interleaved ? Unit{2 * pair, 2 * pair + N, true} : Unit{pair, pair + pairs, true};
}

__device__ inline int table_row(const RotaryTables &rotary, const Row &row, int token)
{
    const int64_t first = row.index * rotary.position_batch_stride;
    const bool for_each_token = rotary.positions && !rotary.positions_are_starts;
    const int64_t *given = rotary.positions + first + (for_each_token ? row.first_token + token : 0);
    const int64_t position = (rotary.positions ? *given : first + row.past) + (for_each_token ? 0 : token);
    return int(min(max(position, int64_t(0)), int64_t(rotary.rows - 1)));
}

/* Rounds where the 16-bit multiply-adds below do, which is once less than the unfused model. */
template <class T> __device__ void rotate_pair(T &x, T &y, T cos, T sin)
{
    const float a = float(x), b = float(y);
    x = T(fmaf(a, float(cos), -float(T(b * float(sin)))));
    y = T(fmaf(b, float(cos), float(T(a * float(sin)))));
}

/* Older chips have no arithmetic on bfloat16. */
#if __CUDA_ARCH__ >= 800
template <class T, int N> constexpr bool ROTATES_BY_TWOS = sizeof(T) == sizeof(half) && N > 1;
#else
template <class T, int N> constexpr bool ROTATES_BY_TWOS = false;
#endif

template <class Two> __device__ void rotate_two_pairs(Two &x, Two &y, Two cos, Two sin)
{
    const Two a = x, b = y;
    x = __hfma2(a, cos, __hneg2(__hmul2_rn(b, sin)));
    y = __hfma2(b, cos, __hmul2_rn(a, sin));
}

/* Puts the even channels of the two vectors in the first, and the odd ones in the second. */
template <class T, int N> __device__ void separate(Vector<T, N> &first, Vector<T, N> &second)
{
    const Vector<T, N> both[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        (i % 2 == 0 ? first : second).at[i / 2] = both[i / N].at[i % N];
}

template <class T, int N> __device__ void interleave(Vector<T, N> &first, Vector<T, N> &second)
{
    const Vector<T, N> both[2] = {first, second};
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        (i < N ? first : second).at[i % N] = both[i % 2].at[i / 2];
}

template <class T, int N = VECTOR_BYTES / sizeof(T)> struct Angles {
    Vector<T, N> cos, sin;

    __device__ void load(const RotaryTables &rotary, int row, int unit)
    {
        const int64_t offset = int64_t(row) * rotary.pairs + unit * N;
        cos = load_vector<N>(static_cast<const T *>(rotary.cos) + offset);
        sin = load_vector<N>(static_cast<const T *>(rotary.sin) + offset);
    }

    __device__ void rotate(Vector<T, N> &first, Vector<T, N> &second, bool interleaved) const
    {
        if (interleaved)
            separate(first, second);
        if constexpr (ROTATES_BY_TWOS<T, N>) {
            using Two = std::conditional_t<std::is_same_v<T, half>, half2, nv_bfloat162>;
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                rotate_two_pairs(reinterpret_cast<Two *>(first.at)[i], reinterpret_cast<Two *>(second.at)[i],
                                 reinterpret_cast<const Two *>(cos.at)[i], reinterpret_cast<const Two *>(sin.at)[i]);
        } else {
#pragma unroll
            for (int i = 0; i < N; i++)
                rotate_pair(first.at[i], second.at[i], cos.at[i], sin.at[i]);
        }
        if (interleaved)
            interleave(first, second);
    }
};

} // namespace attention

#endif
