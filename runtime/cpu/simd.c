#include "runtime/cpu/simd.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Older compilers' __builtin_cpu_supports does not know it. */
static bool has_avx_vnni(void)
{
    enum { FEATURE_LEAF = 7, AVX_VNNI = 1 << 4 };
    unsigned features = 0, unused;
    return __get_cpuid_count(FEATURE_LEAF, 1, &features, &unused, &unused, &unused) && features & AVX_VNNI;
}
#endif

const Simd *simd_available(size_t index)
{
#ifdef __x86_64__
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni") && index-- == 0)
        return &simd_avx512_vnni;
    if (has_avx512 && index-- == 0)
        return &simd_avx512;
    if (has_avx2 && has_avx_vnni() && index-- == 0)
        return &simd_avx2_vnni;
    if (has_avx2 && index-- == 0)
        return &simd_avx2;
#endif
    return index == 0 ? &simd_baseline : NULL;
}
