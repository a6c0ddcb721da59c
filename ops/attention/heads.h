#ifndef OPS_ATTENTION_HEADS_H
#define OPS_ATTENTION_HEADS_H

#include <stdint.h>

/* In place of the index of an input or output that a node does not have. */
enum { ABSENT = -1 };

/* Part of one input or output, seen as [batch, token, head, channel]. Channels are adjacent; all count elements. */
typedef struct {
    int index;
    int64_t offset, batch_stride, token_stride, head_stride;
} HeadView;

static inline int64_t head_offset(const HeadView *view, int64_t row, int64_t token, int64_t head)
{
    return view->offset + row * view->batch_stride + token * view->token_stride + head * view->head_stride;
}

/* Of a dense [batch, tokens, heads * size]. */
static inline HeadView view_by_tokens(int index, int64_t tokens, int64_t heads, int64_t size)
{
    return (HeadView){index, 0, tokens * heads * size, heads * size, size};
}

/* Of a dense [batch, heads, tokens, size]. */
static inline HeadView view_by_heads(int index, int64_t tokens, int64_t heads, int64_t size)
{
    return (HeadView){index, 0, tokens * heads * size, size, tokens * size};
}

#endif
