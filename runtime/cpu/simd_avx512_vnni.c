/* mk/cpu.mk chooses this file's instruction set. */

#include "runtime/cpu/simd/loops.h"

const Simd simd_avx512_vnni = SIMD_LOOPS("avx512_vnni");
