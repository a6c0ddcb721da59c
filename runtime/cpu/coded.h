#ifndef RUNTIME_CPU_CODED_H
#define RUNTIME_CPU_CODED_H

/* Quantised weights as the inner loops read them, and rows of bytes to multiply them with. */

#include "ops/weight.h"
#include "runtime/cpu/panels.h"

/* False for blocks that would end within a word of codes. */
bool can_pack_codes(const Weight *weight);
/* One Panels for each expert, in the call's lasting arena. The weight's tensors need not be resident. */
Status pack_codes(const Call *call, const Weight *weight, Panels *panels);

/* Both fill the call's workspace, for weights that pack_codes made. The second takes `rows` dense rows. */
Status take_byte_rows(const Call *call, const View *bytes, ByteScale by, const Panels *weights, ByteRows *taken);
Status round_to_byte_rows(const Call *call, const float *floats, int64_t rows, const Panels *weights,
                          ByteRows *rounded);

#endif
