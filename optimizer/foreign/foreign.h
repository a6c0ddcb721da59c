#ifndef OPTIMIZER_FOREIGN_FOREIGN_H
#define OPTIMIZER_FOREIGN_FOREIGN_H

/* What is done for nodes that were fused before, by another tool or for another target. */

#include "optimizer/attention/attention.h"

/* Spells out those that the target lacks, and takes the projection out of attention that may yet lose its padding. */
Status take_apart_fused_nodes(Rewrite *rw);
/* Lists the operators that --target onnx could not replace. */
void note_nonstandard_nodes(Rewrite *rw);

/* True for com.microsoft attention among the tokens of one sequence, with a mask of keys or of lengths. */
bool is_masked_encoder(const Node *node);
/* Hands such a node to the padding pass, or says why not. */
void adopt_fused_encoder(Rewrite *rw, BlockReport *report, Node *node, FusedBlocks *fused);

/* Gives a GroupQueryAttention the rotation before it, and one product for its Q, K and V. False if it gains neither. */
bool complete_group_query(Rewrite *rw, BlockReport *report, Node *node);

#endif
