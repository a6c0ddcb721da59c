/* mk/cpu.mk chooses this file's instruction set. */

#include "runtime/cpu/simd/loops.h"

const Simd simd_baseline = SIMD_LOOPS("baseline");
