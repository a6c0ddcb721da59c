#ifndef OPS_OP_H
#define OPS_OP_H

/* Everything that is true of an operator, in one entry. */

#include "graph/graph.h"

/* The optimizer infers with symbolic sizes; the executor with constant ones, and `constant` set for host tensors. */
typedef struct {
    const Node *node;
    int64_t opset;         /* of the node's domain */
    const Type *const *in; /* one for each of the node's inputs; NULL for one left out */
    Type *out;             /* one for each of its outputs, unknown at first */
    DimPool *pool;         /* NULL in the executor, where a size that depends on data leaves the rank unknown */
    Arena *arena;          /* for `elements` and messages */
    Error *err;
} Infer;

typedef struct {
    const Node *node;
    int64_t opset;
    const Tensor *const *in; /* resident; NULL for one left out */
    Tensor *out;             /* allocated as inferred; one whose rank is unknown is the operator's to allocate */
    Arena *arena;            /* for such outputs, and scratch */
    Error *err;
} Eval;

typedef enum {
    OP_ELEMENTWISE = 1 << 0, /* each output element depends only on the broadcast inputs at its own index */
    OP_RESHAPES = 1 << 1,    /* the output has the first input's elements in the same order */
    OP_READS_SHAPE = 1 << 2, /* never looks at its input's elements */
    OP_RANDOM = 1 << 3,      /* must not be folded or merged */
} OpTraits;

typedef struct {
    int least, most;
} Arity;

struct OpDef {
    const char *domain, *name;
    int since_opset;
    Arity inputs, outputs; /* the first `least` inputs are never left out */
    unsigned traits;
    uint32_t shape_inputs; /* bit i: the elements of input i decide the output's shape */
    /* Checks the inputs, and says what is certain about the outputs. Unknown inputs are no error. */
    Status (*infer)(Infer *infer);
    /*
     * For an operator that only moves the elements of its first input: which of them is at `index` of an output.
     * Works from the inferred types of the node's values. False if they do not tell.
     */
    bool (*index_map)(const Node *node, int output, const Dim *index, Dim *input_index);
    /* The reference: folds constants, runs what has no faster kernel, and judges those that do. */
    Status (*eval)(Eval *eval);
};

/* NULL for an operator that we do not know at this opset. */
const OpDef *op_find(const char *domain, const char *name, int64_t opset);

/*
 * Sets node->op, checks the arity, and infers the types of the node's outputs from those of its inputs, with all
 * bindings applied. An unknown operator leaves them unknown; subgraphs are the caller's business.
 */
Status node_infer(Node *node, Error *err);

/* Infers, allocates the outputs in `arena` and evaluates. Errors name the node. */
Status node_evaluate(const Node *node, const Tensor *const *in, Tensor *out, Arena *arena, Error *err);

#endif
