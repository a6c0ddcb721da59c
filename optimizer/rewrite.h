#ifndef OPTIMIZER_REWRITE_H
#define OPTIMIZER_REWRITE_H

/* What every pass works with. A pass proves first and edits last; the driver sorts and sweeps after it. */

#include "graph/table.h"
#include "optimizer/report.h"
#include "simplify/builder.h"

typedef struct Flow Flow;
typedef struct Guards Guards;

typedef struct {
    Model *model;
    Graph *graph; /* the one being rewritten: simplified, sorted and inferred when a pass starts */
    const FuseOptions *options;
    Report *report;
    Builder *build; /* adds to `graph`; the driver checks its status */
    Arena *scratch; /* emptied when `graph` is done */
    int64_t opset;  /* the default domain's opset that the result needs; a pass may raise it */
    Error *err;
    bool changed; /* by more than simplification, in any graph so far */
    const Flow *flow;
    /* The rest is about `graph` alone. */
    Guards *guards;
    Table blocks;       /* from a Softmax or Attention node to its BlockReport */
    Table fused_before; /* the same for the attention nodes that came fused */
    Table patterns;     /* what tracers found in constants */
    Table masks;        /* what mask/ has worked out and built, for the layers that share it */
    Table positions;    /* see rotary/positions.h */
} Rewrite;

/* New nodes go before this one, and are named after it. */
void rewrite_at(Rewrite *rw, Node *node);

/* Between the steps of a pass. Keeps the identity of every node, which merging duplicates would not. */
Status sort_and_sweep(Rewrite *rw);

/* Records why a node was left alone, in `block` or, if that is NULL, for the model. Returns false. */
bool decline(Rewrite *rw, BlockReport *block, Pass pass, const Node *node, const char *advice, const char *format, ...)
    PRINTF_LIKE(6);

/* The result is right only from this version of ONNX Runtime on: "1.24". */
void report_needs_onnxruntime(Rewrite *rw, const char *version);

/* Each sentence is listed once, however often it is said. */
void report_assumption(Rewrite *rw, const char *format, ...) PRINTF_LIKE(2);
void report_note(Rewrite *rw, const char *format, ...) PRINTF_LIKE(2);

#endif
