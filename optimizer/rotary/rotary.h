#ifndef OPTIMIZER_ROTARY_ROTARY_H
#define OPTIMIZER_ROTARY_ROTARY_H

#include "optimizer/analysis/columns.h"
#include "optimizer/rewrite.h"

/* A RotaryEmbedding node of either domain that looks its positions up in tables. */
typedef struct {
    Value *positions, *cos, *sin;
    int64_t head_size, pairs;
    bool interleaved;
} Rotary;

bool rotary_of_node(const Node *node, Rotary *rotary);
/* Assumes that positions or tables have the input's tokens, or one row for all. False if they cannot. */
bool rotary_tokens_agree(const Value *input, const Value *per_token);
bool same_rotary(const Rotary *a, const Rotary *b);
/* Then its "positions" only number the tokens of the batch. */
bool has_row_for_each_token(Rewrite *rw, const Rotary *rotary);
/* For a rotation inside GroupQueryAttention, which takes slots for positions or is given them. */
void guard_rotary_positions(Rewrite *rw, bool by_slots, Value *broken);
/* Moves from such a node's output to the same place in its input, if the node turns the frame's tokens and heads. */
bool step_back_over_rotary(const Frame *frame, Element *element);
/* Rotates [batch, length, heads * head_size] with the target's operator. */
Value *build_rotary(Rewrite *rw, const Rotary *rotary, Value *input);

/* Brings the RotaryEmbedding nodes of an export into that form, each over whole heads. */
void normalise_rotary_nodes(Rewrite *rw);

/* A product with a matrix that only reorders channels and flips signs becomes a Gather and a Mul. */
void respell_swapping_matrices(Rewrite *rw);

/* Every rotary embedding, however it is spelled, becomes one such node. Attention may then take it in. */
Status fuse_rotary(Rewrite *rw);

#endif
