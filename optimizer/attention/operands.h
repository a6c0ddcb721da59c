#ifndef OPTIMIZER_ATTENTION_OPERANDS_H
#define OPTIMIZER_ATTENTION_OPERANDS_H

/* Where a block's queries, keys and values come from: through which cache, rotation and scale, from which columns. */

#include "optimizer/attention/core.h"
#include "optimizer/rotary/rotary.h"

typedef struct {
    Columns columns; /* of the new tokens, before any rotation */
    bool is_rotated;
    Rotary rotary;
    Value *past;    /* [batch, heads, past length, size], or NULL */
    Value *present; /* the past and the new tokens, in the same layout; NULL if the graph keeps no cache */
} Operand;

typedef struct {
    Operand query, key, value;
    double scale; /* the core's, times what was found on the queries and keys */
    int64_t kv_heads;
    /* The queries' heads, ordered so that each group shares a key head: place i holds the original's head_order[i]. */
    const int64_t *head_order;
    bool heads_moved;
} Operands;

typedef enum {
    TAKE_GROUPS = 1,       /* fewer key heads than query heads */
    TAKE_PAST = 2,         /* a cache that comes in and goes out */
    TAKE_FIRST_PRESENT = 4 /* a cache that only goes out */
} Takes;

/* Reads as far up as an operator that `takes` these can follow; the rest stays in the graph. */
bool read_operands(const Core *core, unsigned takes, Operands *operands);

#endif
