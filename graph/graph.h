#ifndef GRAPH_GRAPH_H
#define GRAPH_GRAPH_H

/*
 * A model in memory, all in one arena. Edges are pointers, also from a subgraph to an outer value, and use lists are
 * always current. Names are labels only: they may be empty or repeat, and the writer makes them unique.
 * Strings are never NULL. Each `extras` holds what the file said beyond our fields; only proto/ looks inside.
 */

#include "graph/dim.h"
#include "graph/tensor.h"

typedef struct Model Model;
typedef struct Graph Graph;
typedef struct Node Node;
typedef struct Value Value;
typedef struct OpDef OpDef;

#define DOMAIN_ONNX ""
#define DOMAIN_MICROSOFT "com.microsoft"

enum { RANK_UNKNOWN = -1, MAX_TRACKED_ELEMENTS = 64 };

/* What is known of a value before it is computed. */
typedef struct {
    DType dtype; /* DTYPE_UNKNOWN also for what is no tensor */
    int rank;
    Dim dims[MAX_RANK];
    const Tensor *constant; /* its elements, if they never change */
    const Dim *elements;    /* those of a small integer or bool tensor that follows from shapes, or NULL */
} Type;

typedef struct Use {
    Node *node;
    int index;
    struct Use *next, *previous;
} Use;

struct Value {
    const char *name;
    uint32_t id; /* dense within the model, for side tables */
    int output_index;
    Graph *graph;
    Node *producer;            /* NULL for inputs and initializers */
    const Tensor *initializer; /* of an input, only its default */
    bool is_input;
    uint8_t recorded_ones; /* bit i: the file records axis i as 1, which proves nothing but warns of a broadcast */
    Type type;
    Use *uses;
    const void *extras;
};

/* An input or output of a graph as the file declares it. */
typedef struct {
    const char *name;
    DType dtype;
    int rank;
    int64_t sizes[MAX_RANK];          /* -1 where it is not fixed */
    const char *size_names[MAX_RANK]; /* NULL where there is none */
    Value *value;                     /* of an input; for an output see graph_output */
    const void *extras;
} Port;

/* Numbered as in ONNX. */
typedef enum {
    ATTRIBUTE_OTHER, /* passes through in `extras` */
    ATTRIBUTE_FLOAT,
    ATTRIBUTE_INT,
    ATTRIBUTE_STRING,
    ATTRIBUTE_TENSOR,
    ATTRIBUTE_GRAPH,
    ATTRIBUTE_FLOATS,
    ATTRIBUTE_INTS,
    ATTRIBUTE_GRAPHS = 10,
} AttributeKind;

typedef struct {
    const char *name;
    AttributeKind kind;
    const char *reference; /* in a function's body, the caller's attribute that gives the value; otherwise NULL */
    size_t count;          /* of `ints`, `floats` or `graphs` (1 for a single one), or the bytes of `text` */
    const int64_t *ints;
    const float *floats;
    const char *text;
    const Tensor *tensor;
    const char *const *words; /* of an ATTRIBUTE_OTHER that lists strings, ending with NULL; only for reading */
    Graph **graphs;
    const void *extras;
} Attribute;

typedef struct {
    const char *key, *value;
} Property;

typedef VECTOR(Attribute) Attributes;
typedef VECTOR(Property) Properties;

struct Node {
    const char *name, *domain, *op_type, *overload;
    const OpDef *op;     /* set by ops/; NULL for an operator that we do not know */
    const char *refusal; /* why its operator's entry does not cover this node, which then counts as unknown; or NULL */
    void *payload;       /* the executor's own: what attributes cannot say */
    uint32_t id;         /* dense within the model */
    int input_count, output_count;
    Value **inputs, **outputs; /* NULL for an optional one that is left out; change them only by the functions below */
    Use **input_uses;
    Attributes attributes;
    Properties metadata;
    Graph *graph; /* NULL once removed */
    Node *previous, *next;
    const void *extras;
};

struct Graph {
    const char *name;
    Model *model;
    Node *owner; /* the If or Loop that holds it; NULL for the main graph and for a function's body */
    Node *first, *last;
    VECTOR(Port) inputs, outputs;
    Node *sink; /* in no list. Its inputs are the graph's outputs, which thereby count as uses */
    VECTOR(Value *) initializers;
    const void *extras;
};

typedef struct {
    const char *domain;
    int64_t version;
} Opset;

typedef VECTOR(Opset) Opsets;

typedef struct {
    const char *domain, *name, *overload;
    Graph *body;
    Attributes defaults;
    Opsets opsets;
    const void *extras;
} Function;

struct Model {
    Arena *arena;
    DimPool *dims;
    Graph *graph;
    int64_t ir_version;
    Opsets opsets;
    VECTOR(Function) functions;
    Properties metadata;
    bool had_external_data;
    uint32_t value_count, node_count; /* the next ids */
    const void *extras;
};

/* The body may remove the current node, and insert nodes, which it will not visit. */
// NOLINTBEGIN(bugprone-macro-parentheses): `node` is being declared
#define FOR_EACH_NODE(node, of_graph)                                                                                  \
    for (Node *node = (of_graph)->first, *node##_next; (node) && (node##_next = (node)->next, 1); (node) = node##_next)
#define FOR_EACH_NODE_BACKWARDS(node, of_graph)                                                                        \
    for (Node *node = (of_graph)->last, *node##_next; (node) && (node##_next = (node)->previous, 1);                   \
         (node) = node##_next)
// NOLINTEND(bugprone-macro-parentheses)

/* Strings given to the functions below are kept, not copied. */

Model *model_create(Arena *arena);
/* 0 if the domain is not imported. */
int64_t model_opset(const Model *model, const char *domain);
void model_set_opset(Model *model, const char *domain, int64_t version);

/* NULL if the key is absent. */
const char *property_get(const Properties *properties, const char *key);
void property_set(Arena *arena, Properties *properties, const char *key, const char *value);

Graph *graph_create(Model *model, const char *name);
/* The new value has the port's element type, and no shape until it is inferred. */
Value *graph_add_input(Graph *graph, Port port);
void graph_add_output(Graph *graph, Port port, Value *value);
Value *graph_output(const Graph *graph, size_t index);
/* Both give -1 if there is none. */
int64_t graph_find_input(const Graph *graph, const char *name);
int64_t graph_find_output(const Graph *graph, const char *name);
Value *graph_add_constant(Graph *graph, const char *name, const Tensor *tensor);
/* Gives an input the tensor that it has when the caller passes none. */
void graph_set_default(Value *input, const Tensor *tensor);
/* Counts those of subgraphs too. */
size_t graph_count_nodes(const Graph *graph);

/* Puts each node after all that it reads, in subgraphs too, and otherwise keeps the order. Fails on a cycle. */
Status graph_sort(Graph *graph, Error *err);
/* Removes the nodes and initializers that no output needs, in subgraphs too. The graph must be sorted. */
void graph_sweep(Graph *graph);

/* A node with no inputs or outputs yet, placed before `before`, or last if that is NULL. */
Node *node_create(Graph *graph, Node *before, const char *domain, const char *op_type, const char *name);
/* Both grow the list as needed. */
void node_set_input(Node *node, int index, Value *value);
Value *node_add_output(Node *node, int index, const char *name);
void node_truncate_inputs(Node *node, int count);
/* Its outputs must have no reader left. */
void node_remove(Node *node);
/* Also into another graph, along with its outputs. */
void node_move(Node *node, Graph *graph, Node *before);

/* NULL past the end. */
Value *node_input(const Node *node, int index);
Value *node_output(const Node *node, int index);
/* Both take NULL. A node with a `refusal` is none of the operators that these three ask about. */
bool node_is(const Node *node, const char *op_type);
bool node_is_microsoft(const Node *node, const char *op_type);
/* Whether its type is among the names, which end with NULL. The domain is not looked at. */
bool node_is_one_of(const Node *node, const char *const *names);
#define IS_ONE_OF(node, ...) node_is_one_of(node, (const char *const[]){__VA_ARGS__, NULL})
/* True if any of its outputs has a use. */
bool node_is_read(const Node *node);
/* Its name or, lacking one, its first output's. */
const char *node_label(const Node *node);
/* The graphs in a node's attributes, in order; NULL past the last. */
Graph *node_subgraph(const Node *node, size_t index);
/* Calls `visit` for each input, and for each outer value that its subgraphs read. A value may come more than once. */
void node_visit_reads(const Node *node, void (*visit)(Value *value, void *context), void *context);

/* Getters treat an attribute of another kind as absent. */
const Attribute *node_attribute(const Node *node, const char *name);
int64_t node_int(const Node *node, const char *name, int64_t fallback);
float node_float(const Node *node, const char *name, float fallback);
const char *node_string(const Node *node, const char *name, const char *fallback);
/* NULL if absent. */
const int64_t *node_ints(const Node *node, const char *name, size_t *count);
const Tensor *node_tensor(const Node *node, const char *name);
Graph *node_graph(const Node *node, const char *name);

/* Replaces one of the same name, and makes the node the owner of any graphs in it. */
void node_set_attribute(Node *node, Attribute attribute);
void node_set_int(Node *node, const char *name, int64_t value);
void node_set_float(Node *node, const char *name, float value);
void node_set_string(Node *node, const char *name, const char *value);
void node_set_ints(Node *node, const char *name, const int64_t *values, size_t count);
void node_set_tensor(Node *node, const char *name, const Tensor *tensor);
void node_remove_attribute(Node *node, const char *name);

/* A value that nothing makes yet, for a reader that comes before its producer; node_adopt_output completes it. */
Value *value_create(Graph *graph, const char *name);
void node_adopt_output(Node *node, int index, Value *value);
/* Makes every reader of `old`, graph outputs included, read `replacement`. The latter's own producer is spared. */
void value_replace(Value *old, Value *replacement);
/* The one node that reads it, or NULL if there are none, several, or it is a graph output. */
Node *value_only_reader(const Value *value);
/* True once its producer has been removed. */
bool value_is_removed(const Value *value);
bool value_is_graph_output(const Value *value);
bool use_is_graph_output(const Use *use);
/* Its producer, if that is this operator of the default domain. Takes NULL. */
Node *value_made_by(const Value *value, const char *op_type);
/* The size of an axis with all bindings applied. A negative axis counts from the end. */
Dim value_dim(const Value *value, int axis);
/* True if it is a constant with exactly one element. */
bool value_scalar(const Value *value, double *scalar);

Type type_unknown(void);
Type type_of_tensor(const Tensor *tensor);
/* The rank must be known. */
Dim type_count(const Type *type);
bool type_same_shape(const Type *a, const Type *b);

#endif
