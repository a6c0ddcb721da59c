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
    bool must_run;       /* with a pool: refuse what the executor would, even where the shapes follow */
    const char **oddity; /* NULL, or where `infer` says why no pass may reason from this node; see note_oddity */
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
    OP_ELEMENTWISE = 1 << 0,        /* each output element depends only on the broadcast inputs at its own index */
    OP_RESHAPES = 1 << 1,           /* the output has the first input's elements in the same order */
    OP_READS_SHAPE = 1 << 2,        /* never looks at its input's elements */
    OP_RANDOM = 1 << 3,             /* must not be folded or merged */
    OP_SIZED_BY_DATA = 1 << 4,      /* only `eval` learns an output's shape, and allocates it */
    OP_TAKES_UNRANKED = 1 << 5,     /* `infer` copes with inputs of unknown rank; other operators are spared the call */
    OP_CONTROL_FLOW = 1 << 6,       /* has subgraphs, which the caller infers and runs: there is no `eval` */
    OP_REDUCES = 1 << 7,            /* one of the Reduce operators, over its `axes` */
    OP_ROUNDS_BY_RANGE = 1 << 8,    /* quantises input 0 by its own range, which `depends` counts as rounding */
    OP_KEEPS_MEAN = 1 << 9,         /* a norm by the root mean square */
    OP_TRANSPOSES = 1 << 10,        /* a product that heeds `transA` and `transB` */
    OP_LISTS_NONZERO = 1 << 11,     /* gives a column of coordinates for each element that is not 0 */
    OP_EXACT_RULES = 1 << 12,       /* no runtime takes a node that `infer` rejects, so a file with one is damaged */
    OP_INDEXES_BY_TUPLES = 1 << 13, /* writes at places that the last axis of its indices spells out */
    OP_AVERAGES_CHANNELS = 1 << 14, /* the mean over all axes after the second, which it keeps */
    OP_OVERWRITES = 1 << 15,        /* gives input 0 with some elements changed, and may do so in that one's memory */
} OpTraits;

/* What an operator is for, as far as the passes tell operators apart. */
typedef enum {
    KIND_OTHER,
    KIND_MOVER, /* computes nothing, like all that have `moved_inputs` */
    KIND_SUM,   /* adds up or multiplies many elements of one input */
    /* The rest are the layers that networks are made of. */
    KIND_PRODUCT,
    KIND_CONVOLUTION,
    KIND_NORM,
    KIND_ROTARY,
    KIND_ATTENTION,
} OpKind;

/* The 16-bit types in which both the ONNX schema and ONNX Runtime let an operator work. */
typedef enum { HALVES_NONE, HALVES_FLOAT16, HALVES_BOTH } Halves;

/* What an input is for. */
typedef enum {
    FOR_DATA,
    FOR_WEIGHT,  /* the right factor of a product, or a convolution's filters */
    FOR_BIAS,    /* added to a product, or to attention's scores */
    FOR_INDICES, /* say where to read or write, along the axes that `depends` leaves combined */
    FOR_UPDATES, /* written there */
    FOR_AXES,
    FOR_KEYS,
    FOR_VALUES,
    FOR_PAST_KEYS, /* and the values too, if no input is for those */
    FOR_PAST_VALUES,
    FOR_LENGTHS, /* small int32 data that says which keys each row has */
    FOR_POSITIONS,
    FOR_HEAD_NORM, /* the scale of an RMS norm on each query head. That of the keys follows */
    FOR_FLOAT32,   /* a parameter that keeps this type whatever the others have */
} Purpose;

/* The operations that formulas are made of. */
typedef enum {
    PRIMITIVE_NONE,
    PRIMITIVE_CAST,
    PRIMITIVE_NEGATE,
    PRIMITIVE_NOT,
    PRIMITIVE_COS,
    PRIMITIVE_SIN,
    PRIMITIVE_ADD,
    PRIMITIVE_SUB,
    PRIMITIVE_MUL,
    PRIMITIVE_DIV,
    PRIMITIVE_MIN,
    PRIMITIVE_MAX,
    PRIMITIVE_LESS,
    PRIMITIVE_EQUAL,
    PRIMITIVE_SELECT,
    PRIMITIVE_ABS,
    PRIMITIVE_CLIP,
    PRIMITIVE_MOD,
    /* A trace stops at the rest, and whoever knows one of them asks for its argument. */
    PRIMITIVE_RECIPROCAL,
    PRIMITIVE_EXP,
    PRIMITIVE_LOG,
    PRIMITIVE_TANH,
    PRIMITIVE_SIGMOID,
    PRIMITIVE_IS_NAN,
    PRIMITIVE_IS_INFINITE,
} Primitive;

/* An elementwise operator applies this to its inputs, and a reduction or a search to the elements that it combines. */
typedef struct {
    Primitive primitive;
    bool swapped, negated; /* the operands; the result */
} OpFormula;

/* One element of an output, and the input that it is asked about. Both have a known rank. */
typedef struct {
    const Node *node;
    int output, input;
    const Dim *index;
    const Infer *infer; /* for reading the node's parameters */
} Link;

enum { ALL_AXES = (1 << MAX_RANK) - 1 };

/* The elements of that input on which it may depend. An index outside the input stands for none. */
typedef struct {
    Dim index[MAX_RANK];
    unsigned combined; /* bit i: any element along axis i, whatever index[i] says */
} Dependence;

struct AttentionForm;
struct Taps;

typedef struct {
    int least, most;
} Arity;

enum { VARIADIC = INT32_MAX, MAX_TYPED_INPUTS = 17, MAX_TYPED_OUTPUTS = 4 };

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
    /*
     * Which axes of an input it keeps apart; see dependence.h. Elementwise operators and those with an `index_map` need
     * none. Any other that lacks it is taken to combine everything.
     */
    void (*depends)(const Link *link, Dependence *on);
    /* For one that pads, pools or interpolates: see taps.h. Sizes are constants, and `positions` is the output's. */
    Status (*taps)(const Infer *infer, int axis, int64_t positions, struct Taps *taps);
    OpKind kind;
    Halves halves; /* with none, --dtype puts Casts around it */
    Purpose purposes[MAX_TYPED_INPUTS];
    OpFormula formula;
    /* Treats alike all axes before those that `axis` or its input FOR_AXES names, so that they can be merged or cut. */
    bool takes_any_rank;
    bool is_unbounded; /* may give an infinity for inputs of modest size */
    Status (*read_attention)(Infer *infer, struct AttentionForm *form); /* of KIND_ATTENTION; see attention/form.h */
    /* All that it may have, between spaces. Not for the default domain, where the opset tells what is new. */
    const char *attributes;
    const char *flags; /* attributes that must be 0 or 1: ONNX Runtime takes other values for false, and we would not */
};

/* NULL for an operator that we do not know at this opset. */
const OpDef *op_find(const char *domain, const char *name, int64_t opset);
/* The whole table, in no special order; NULL past its end. */
const OpDef *op_at(size_t index);

/* The node's entry, also before it is inferred. These all take NULL, and an operator that we do not know. */
const OpDef *node_entry(const Node *node);
bool node_has_trait(const Node *node, OpTraits trait);
OpKind node_kind(const Node *node);
Primitive node_primitive(const Node *node);
Purpose node_purpose(const Node *node, int input);
/* The first input that the operator has for a purpose, whether or not the node gives it; -1 if there is none. */
int node_place_for(const Node *node, Purpose purpose);
/* NULL if it is left out. */
Value *node_input_for(const Node *node, Purpose purpose);

/* Works from the inferred types of the node's values. Where they do not tell, every axis is combined. */
Dependence node_dependence(const Node *node, int output, int input, const Dim *index);
/* True if the operator takes any rank, and the node names none of the first `count` axes of its first input. */
bool node_spares_leading_axes(const Node *node, int count);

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
/*
 * The same for a node that came from a file. If its entry does not accept it, it gets a `refusal` in place of `op` and
 * its outputs, like those of an unknown operator, keep only the element type and rank that the loader left on them.
 * That fails only for a node that no runtime would take.
 */
Status node_infer_or_refuse(Node *node, Error *err);
/* Fails for an operator that the executor lacks, and for an attribute or input that its entry does not know. */
Status node_require_known(const Node *node, Error *err);
/* Also fails for a form that the executor refuses, as far as the inferred types tell. */
Status node_require_runnable(const Node *node, Error *err);

/* Infers, allocates the outputs in `arena` and evaluates. Errors name the node. */
Status node_evaluate(const Node *node, const Tensor *const *in, Tensor *out, Arena *arena, Error *err);

#endif
