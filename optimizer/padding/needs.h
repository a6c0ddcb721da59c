#ifndef OPTIMIZER_PADDING_NEEDS_H
#define OPTIMIZER_PADDING_NEEDS_H

/*
 * Which values must be right at padded positions too? The proof follows each element's token from node to node, by what
 * the operators' entries say, until a mask silences it or it reaches an output at that token's own place. Wherever it
 * cannot follow, the node counts as a reader of padding, and everything that flows into it is needed.
 */

#include "optimizer/mask/mask.h"

typedef struct Needs Needs;

typedef enum {
    READS_ACROSS,      /* it combines or moves tokens without a mask */
    READS_UNKNOWN,     /* an operator that we do not know, a loop, or a shape that is not known */
    READS_SELECTED,    /* it chooses the hidden tokens' results */
    READS_WITHOUT_KEY, /* attention in which a real query may see no key, and then averages the hidden ones */
    READS_UNDECLARED,  /* an output, where no mask input calls the hidden tokens padding */
    READS_AS_OUTPUT,   /* an output that is specified at those places */
    READS_ZEROS,       /* it may not be finite on the zeros that stand for removed padding */
} Reading;

typedef struct {
    const Node *node; /* for an output, the last node before it */
    Reading why;
} Reader;

/* An attention block, spelled out or fused, which the proof crosses in one step. */
typedef struct {
    const Node *nodes[3]; /* that read its operands and normalise its scores; the first makes `output` */
    Scores scores;
    Element query, key, value;
    Addends addends;
    Value *output; /* holds [batch, heads, length, value_size], or with `output_by_token` the length before the heads */
    int64_t value_size;
    bool output_by_token;
    Padding padding;
    bool may_free_padding;    /* its queries are among its keys, and their results may change where those are padding */
    bool never_reads_padding; /* a real query sees some real key, or gives zeros */
    bool output_by_channel;   /* the output has the length after the channels */
} Crossing;

/* For the tokens that are the keys of these scores. */
Needs *needs_create(Rewrite *rw, Arena *arena, const Scores *scores, const Padding *padding);
/* True if the block hides just that padding. */
bool needs_cover(const Needs *needs, const Crossing *block);
void needs_add_block(Needs *needs, const Crossing *block);
/* The value would come back with zeros at padded positions. Its leading axes, 2 or merged into 1, run over the tokens.
 */
void needs_add_packed(Needs *needs, Value *value, int token_axes, bool length_first);
/* Also tells the report how much of each output is specified. */
void needs_solve(Needs *needs);
/* NULL if nothing that is specified depends on the value's padded positions. */
const Reader *needed_by(const Needs *needs, const Value *value);

/* For the report: what the reader does, and what would help. */
const char *reader_reason(const Reader *reader);
const char *reader_advice(const Reader *reader);

#endif
