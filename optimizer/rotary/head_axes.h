#ifndef OPTIMIZER_ROTARY_HEAD_AXES_H
#define OPTIMIZER_ROTARY_HEAD_AXES_H

/* The ways to read a value as rows, tokens, heads and channels. */

#include "optimizer/analysis/columns.h"

enum { MAX_HEAD_SIZE = 4096 };

typedef struct {
    int batch, heads, length,
        channels; /* the axes that play each part; heads is -1 if there is one head and no axis for it */
} HeadAxes;

size_t possible_axes(const Value *value, const HeadAxes **axes);
/* The value as a frame, and its element there. False unless the heads and channels are fixed. */
bool frame_of(Tracer *tracer, Value *value, HeadAxes axes, Frame *frame, Element *element);
/* Brings [batch, length, heads * size] into those axes. */
Value *build_like(Builder *build, Value *tokens, const Frame *frame, HeadAxes axes);

#endif
