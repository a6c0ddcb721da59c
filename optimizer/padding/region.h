#ifndef OPTIMIZER_PADDING_REGION_H
#define OPTIMIZER_PADDING_REGION_H

/* The part of a graph that works token by token on the sequences of one mask. */

#include "optimizer/padding/padding.h"

/* A value whose leading axes run over the tokens, and whose other axes are fixed. */
typedef struct {
    Type type; /* with padding */
    bool length_first;
    int token_axes; /* 2, or 1 if they are merged */
    Value *packed;  /* [real tokens, ...], once there is one */
} Tokens;

enum { MAX_MEMBER_INPUTS = 32 };

/* A node that works token by token. */
typedef struct {
    uint32_t token_inputs; /* a bit for each input that varies with the token */
    bool length_first;     /* of those inputs */
    bool feeds_attention;
    bool is_packed;
    FusedBlock *block; /* if it is an attention node of this mask */
} Member;

typedef struct {
    Rewrite *rw;
    Scores scores; /* its keys are the tokens */
    Padding padding;
    Table tokens, members, blocks; /* by value, by node, and FusedBlock by node */
    Value *key_counts;             /* of all its blocks. The tokens that they count stay too */
} Region;

static inline Tokens *tokens_of(const Region *region, const Value *value)
{
    return table_get_pointer(&region->tokens, value);
}

/* The packed operators lack this type, so they get Casts around them, which our executor drops. */
static inline bool works_in_bfloat16(const Region *region, const Value *value)
{
    return region->rw->options->dtype == DTYPE_BFLOAT16 || value->type.dtype == DTYPE_BFLOAT16;
}

/* tokenwise.c */

/* How many leading axes run over the tokens in this order; 0 if the value is not of that kind. */
int count_token_axes(const Region *region, const Value *value, bool length_first);
/* False unless each token's results depend on that token alone, given inputs in this order. */
bool read_member(const Region *region, const Node *node, bool length_first, Member *member);
bool swaps_token_axes(const Node *node);

/* pack.c: rewrites the members that are marked as packed. */
void pack_region(Region *region);

#endif
