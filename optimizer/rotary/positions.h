#ifndef OPTIMIZER_ROTARY_POSITIONS_H
#define OPTIMIZER_ROTARY_POSITIONS_H

/*
 * A table has only so many rows, and engines differ in what they do beyond it. So rotary nodes read their positions
 * through a placeholder, which is filled in last: by then attention has said which tokens are padding, whose
 * positions may be anything.
 */

#include "optimizer/rewrite.h"

/* Token s has the position start + s or, if `given` is set, the one at start + s of its row there. */
typedef struct {
    Value *given; /* a row for each of the batch, or one for all */
    Dim start, row_length;
} Position;

typedef struct {
    Value *ids; /* the placeholder: int64 [batch, length] */
    int64_t rows;
    bool counts_up; /* every row is start, start + 1, and so on */
    Dim start;
    Value *real;               /* bool [batch, keys], if all its attention blocks pad the same tokens */
    uint32_t first_block_node; /* the first id of a node that such a block made; 0 while there is none */
} Positions;

/* Equal arguments give the same Positions. */
Positions *positions_of(Rewrite *rw, const Position *position, Dim batch, Dim length, int64_t rows);
/* Those for which this is the placeholder, or NULL. */
Positions *positions_behind(const Rewrite *rw, const Value *ids);

/* A block reads them, and cares only about the tokens marked in `real`; NULL means all. */
void positions_note_block(Positions *positions, Value *real);
/* Of the elements of `broken`, [batch, length], those at real tokens. */
Value *build_at_real_tokens(Builder *build, Value *broken, Value *real_keys);

/* Guards and clamps the positions that are still read. The graph must be swept. */
void positions_finish(Rewrite *rw);

#endif
