/* mk/cpu.mk chooses this file's instruction set. */

#include "runtime/cpu/simd/loops.h"

const Simd simd_avx2_vnni = SIMD_LOOPS("avx2_vnni");
