/* mk/cpu.mk chooses this file's instruction set. */

#include "runtime/cpu/simd/loops.h"

const Simd simd_avx2 = SIMD_LOOPS("avx2");
