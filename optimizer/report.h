#ifndef OPTIMIZER_REPORT_H
#define OPTIMIZER_REPORT_H

/* What the optimizer did and why it left the rest. Plain data, in the model's arena; strings are never NULL. */

#include "graph/graph.h"
#include "optimizer/options.h"

typedef enum {
    OUTCOME_ABSENT, /* the block has nothing for this pass, or the target has no operator for it */
    OUTCOME_DONE,
    OUTCOME_DECLINED,
    OUTCOME_SKIPPED,
} Outcome;

typedef struct {
    Pass pass;
    const char *node, *op_type;
    const char *reason;
    const char *advice; /* what the user can do; may be empty */
} Declined;

typedef VECTOR(Declined) DeclinedList;
typedef VECTOR(const char *) Sentences;

typedef struct {
    const char *name, *op_type;
    VECTOR(int) inputs; /* earlier nodes of the same sketch */
} SketchNode;

/* The nodes of one block from its projections to its output, sorted. */
typedef VECTOR(SketchNode) Sketch;

typedef struct {
    const char *name;                                    /* of its Softmax or Attention node */
    const char *became;                                  /* the fused operator; empty if it was left alone */
    int64_t heads, kv_heads, head_size, value_head_size; /* 0 where not worked out */
    int64_t rotary_channels;
    bool rotary_interleaved;
    bool causal, key_padding, bias, cache, sink;
    int64_t window; /* 0 for none */
    float scale, softcap;
    const char *witness; /* a value just after the block that has this name in both models; may be empty */
    Outcome outcomes[PASS_COUNT];
    DeclinedList declined;
    Sketch before, after;
} BlockReport;

typedef struct {
    const char *domain, *op_type;
    size_t before, after;
} OperatorCount;

/* An input that marks padding, in the sense in which attention reads it. */
typedef struct {
    const char *name;
    bool one_is_real;
} MaskInput;

/* How much of an output the contract specifies. */
typedef enum {
    SCOPE_UNTRACED, /* no padded token was followed to it */
    SCOPE_BY_TOKEN, /* each element belongs to one token, and those of padding are unspecified */
    SCOPE_PICKED,   /* each row comes from one position, and is unspecified if that is padding */
    SCOPE_FIRST,    /* the same, and that is the mask's first slot */
    SCOPE_LAST,
    SCOPE_WHOLE, /* hidden tokens are selected or mixed into it, so all of it counts */
} OutputScope;

static inline bool scope_is_picked(OutputScope scope)
{
    return scope == SCOPE_PICKED || scope == SCOPE_FIRST || scope == SCOPE_LAST;
}

typedef struct {
    FuseOptions options;
    VECTOR(BlockReport *) blocks;
    DeclinedList declined; /* outside any block */
    size_t norms, activations, residual_sums, lone_rotaries;
    VECTOR(MaskInput) mask_inputs;
    OutputScope *output_scopes; /* one for each output of the model; NULL if none was traced */
    Sentences assumptions;
    Sentences notes; /* advice on flags, and what was passed through */
    size_t nodes_before, nodes_after;
    VECTOR(OperatorCount) operators; /* by domain, then name */
    int64_t opset_before, opset_after;
    const char *oldest_onnxruntime;
    /* Multiply-adds in products with weights for one token: where padding was removed, and in all. */
    double packed_work_per_token, work_per_token;
} Report;

/* "attention", "qkv", "rotary", "padding", "norms"; and "bundled", "ort-cuda", "ort-cpu", "onnx". */
const char *pass_name(Pass pass);
const char *target_name(Target target);

#endif
