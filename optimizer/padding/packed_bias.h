#ifndef OPTIMIZER_PADDING_PACKED_BIAS_H
#define OPTIMIZER_PADDING_PACKED_BIAS_H

#include "optimizer/mask/mask.h"

/* Both take bool [batch, length], the real tokens, and give the bias of a packed operator. */
Value *build_packed_bias(Builder *build, Value *real, Value *bias);
/* Its two parts are those that BIAS_HAS_WINDOW_KEY speaks of. */
Value *build_packed_window(Builder *build, Value *real, Value *bias, Window window);

#endif
