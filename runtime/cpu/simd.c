#include "runtime/cpu/simd.h"

const Simd *simd_available(size_t index)
{
#ifdef __x86_64__
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && index-- == 0)
        return &simd_avx512;
    if (has_avx2 && index-- == 0)
        return &simd_avx2;
#endif
    return index == 0 ? &simd_baseline : NULL;
}
