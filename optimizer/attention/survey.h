#ifndef OPTIMIZER_ATTENTION_SURVEY_H
#define OPTIMIZER_ATTENTION_SURVEY_H

/* Reads all blocks before any is replaced, since a block's form depends on what the later ones do with its padding. */

#include "optimizer/attention/core.h"
#include "optimizer/padding/needs.h"

typedef struct {
    Padding padding;
    bool is_self_attention;
    bool may_see_no_key;      /* a real query */
    bool never_reads_padding; /* it sees a real one, or gives zeros */
    Reader reader;            /* of the results of padded queries; its node is NULL if nothing reads them */
} Finding;

/* From each Softmax or Attention node that can be read to its Finding. Leaves nodes that nothing reads. */
Table survey_blocks(Rewrite *rw);

#endif
