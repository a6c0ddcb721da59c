#ifndef OPS_OP_H
#define OPS_OP_H

/* Everything that is true of an operator, in one entry. */

#include "graph/graph.h"

enum { NEWEST_OPSET = 29 };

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
    OP_ELEMENTWISE = 1 << 0,    /* each output element depends only on the broadcast inputs at its own index */
    OP_RESHAPES = 1 << 1,       /* the output has the first input's elements in the same order */
    OP_READS_SHAPE = 1 << 2,    /* never looks at its input's elements */
    OP_RANDOM = 1 << 3,         /* must not be folded or merged */
    OP_SIZED_BY_DATA = 1 << 4,  /* only `eval` learns an output's shape, and allocates it */
    OP_TAKES_UNRANKED = 1 << 5, /* `infer` copes with inputs of unknown rank; other operators are spared the call */
    OP_CONTROL_FLOW = 1 << 6,   /* has subgraphs, which the caller infers and runs: there is no `eval` */
    OP_REDUCES = 1 << 7,        /* one of the Reduce operators, over its `axes` */
} OpTraits;

typedef struct {
    int least, most;
} Arity;

enum { VARIADIC = INT32_MAX, MAX_TYPED_INPUTS = 16, MAX_TYPED_OUTPUTS = 4 };

/* What element type an input may have, or an output gets. */
typedef enum {
    T_CUSTOM, /* `infer` sees to it */
    T_AS_0,   /* that of input 0 */
    T_AS_1,
    T_BOOL,
    T_UINT8,
    T_INT32,
    T_INT64,
    T_FLOAT32,
    /* The rest are for inputs only. */
    T_BYTE,  /* int8 or uint8 */
    T_INDEX, /* int32 or int64 */
    T_INTEGER,
    T_FLOAT,
    T_NUMBER, /* a float, an integer or bool */
    T_ANY,    /* of whole bytes */
    T_PACKED, /* also narrower than a byte */
} TypeRule;

#define INPUT(index) (1U << (index))
#define ALL_INPUTS UINT32_MAX

struct OpDef {
    const char *domain, *name;
    int since_opset;
    Arity inputs, outputs;                                      /* the first `least` inputs are never left out */
    TypeRule takes[MAX_TYPED_INPUTS], gives[MAX_TYPED_OUTPUTS]; /* in a variadic list the last rule repeats */
    unsigned traits;
    uint32_t shape_inputs; /* bit i: the elements of input i decide the output's shape */
    uint32_t moved_inputs; /* bit i: the outputs are copies of input i's elements, chosen by the other inputs */
    /* Checks the inputs, and says what is certain about the outputs. Call it through op_infer. */
    Status (*infer)(Infer *infer);
    /*
     * For an operator that only moves the elements of its first input: which of them is at `index` of an output.
     * Works from the inferred types of the node's values. False if they do not tell.
     */
    bool (*index_map)(const Node *node, int output, const Dim *index, Dim *input_index);
    /* The reference: folds constants, runs what has no faster kernel, and judges those that do. See op_evaluate. */
    Status (*eval)(Eval *eval);
};

/* NULL for an operator that we do not know at this opset. */
const OpDef *op_find(const char *domain, const char *name, int64_t opset);
/* The whole table, in no special order; NULL past its end. */
const OpDef *op_at(size_t index);

/* Checks the arity and the element types, calls `infer`, and checks the shapes that result. Errors name the node. */
Status op_infer(const OpDef *op, Infer *infer);
/* Calls `eval` on tensors that op_infer has accepted, unless every output is empty. Errors name the node. */
Status op_evaluate(const OpDef *op, Eval *eval);
/* Puts the node's name and operator before the message. */
Status blame_node(const Node *node, Error *err);

/*
 * Sets node->op, checks the arity, and infers the types of the node's outputs from those of its inputs, with all
 * bindings applied. An unknown operator, or a use beyond our limits, leaves them unknown; subgraphs are the caller's
 * business. An entry from outside the table stays in node->op while it bears the node's domain and name.
 */
Status node_infer(Node *node, Error *err);

/* Infers, allocates the outputs in `arena` and evaluates. Errors name the node. */
Status node_evaluate(const Node *node, const Tensor *const *in, Tensor *out, Arena *arena, Error *err);

#endif
