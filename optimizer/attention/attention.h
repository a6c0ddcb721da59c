#ifndef OPTIMIZER_ATTENTION_ATTENTION_H
#define OPTIMIZER_ATTENTION_ATTENTION_H

#include "optimizer/mask/mask.h"

/* What later passes need to know of a block that was fused. */
typedef struct {
    BlockReport *report;
    Node *node;
    Scores scores;
    Padding padding;
    bool never_reads_padding; /* a real query sees some real key, or gives zeros */
    bool is_encoder;          /* each token sees all real tokens of its row, so the padding could go */
    bool has_bias;            /* beyond the padding */
    Window window;
    Value *key_counts; /* NULL, or [batch]: its keys are so many first tokens, wherever the padding lies */
} FusedBlock;

typedef VECTOR(FusedBlock) FusedBlocks;

bool packs_encoders(const FuseOptions *options);
/* Also where attention itself keeps its padding. */
bool removes_padding(const FuseOptions *options);

/* Fuses the blocks that list_blocks found. */
Status fuse_attention(Rewrite *rw, FusedBlocks *fused);

#endif
