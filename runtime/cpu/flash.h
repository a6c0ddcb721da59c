#ifndef RUNTIME_CPU_FLASH_H
#define RUNTIME_CPU_FLASH_H

#include "ops/attention/call.h"
#include "runtime/cpu/state.h"

/* Fills the first output, and the present ones. Its scratch memory is at most linear in the queries. */
Status flash_attend(const Call *call, const AttentionCall *attention);

#endif
