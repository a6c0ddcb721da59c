#ifndef OPTIMIZER_ATTENTION_CORE_H
#define OPTIMIZER_ATTENTION_CORE_H

/*
 * The heart of a block, whatever its nodes:
 *     output = softmax(cap(scale * query . key) + addends, sink) . value
 * Its operands are elements at the indices of `scores`, so their layouts do not matter here.
 */

#include "optimizer/mask/gates.h"

typedef struct {
    Node *anchor;        /* the Softmax or Attention node */
    const Node *product; /* of queries and keys, if that is a node */
    Scores scores;
    Element query, key; /* at the channel of scores.queries */
    Element value;      /* at the channel index below value_size */
    int64_t value_size;
    double scale, softcap;
    Addends addends;
    Addend sink; /* the score of one more key, which has no value; `at.value` is NULL if there is none */
    Gates on_queries, on_values, on_results; /* factors that vary, but not both by query and by key */
    VECTOR(Value *) binary_sources;          /* the reading holds only while these have nothing but 0 and 1 */
    double floor;                            /* unless 0, masked scores are raised to this */
    bool zeroes_dead_rows;                   /* a query that sees no key gives 0, not NaN */
    bool dead_rows_differ;                   /* such a query gets something that the fields above do not tell */
    Value *output;                           /* holds [batch, heads, length, value_size] */
    bool output_by_token;                    /* or [batch, length, heads, value_size] */
    bool output_by_channel;                  /* or [batch, heads, value_size, length] */
} Core;

/* The last node of the block that `node` anchors; NULL if it anchors none, like the Softmax of a classifier. */
const Node *block_end(const Rewrite *rw, const Node *node);

typedef struct {
    const Node *node;
    const char *reason, *advice;
} Obstacle;

/* Rows of a matrix product can be split into batch, heads and length in several ways. Each is a valid reading. */
enum { MAX_READINGS = 3 };

/* Returns how many readings it found; if none, says why. It may add nodes, but changes no meaning. */
int read_softmax_core(Rewrite *rw, Tracer *tracer, Node *softmax, Core readings[MAX_READINGS], Obstacle *obstacle);
int read_standard_core(Rewrite *rw, Tracer *tracer, Node *node, Core readings[MAX_READINGS], Obstacle *obstacle);

/* True for a standard Attention that is told how much of a fixed-size cache each row has filled. */
bool has_valid_lengths(const Node *attention);

/* Shared by the two readers. False if there are too many channels, or none. */
bool core_set_sizes(Core *core, Tracer *tracer, Dim batch, Dim length, Dim key_count, const int64_t heads[2],
                    Dim head_size, Dim value_size);
Dim core_value_channel(const Core *core);
/* For scores or weights that something else reads. Advises only if that is an output of the model. */
bool obstruct_as_shared(Obstacle *obstacle, const Value *shared, bool are_weights);
bool obstruct(Obstacle *obstacle, const Node *node, const char *reason, const char *advice);

/* score_path.c: the way from the product of queries and keys to the Softmax. */

/* Fills in all that happens before the Softmax, given the element of its input for a key. */
bool read_score_path(Rewrite *rw, Core *core, Element scores, Obstacle *obstacle);
/* True if it is the same for all rows and queries. */
bool sink_is_by_head(const Core *core);
void note_binary_source(Rewrite *rw, Core *core, const GateEffect *effect);

/* weight_path.c: the way from the Softmax to the product with the values. */

/* That product, or NULL. `*operand` says which of its inputs has the weights. */
Node *weighted_sum_after(const Flow *flow, const Node *softmax, int *operand);
/* Fills in all that happens to one element of the weights, and to the scores before. */
bool read_weight_path(Rewrite *rw, Core *core, Element weight, Obstacle *obstacle);

/* products.c */

/* The product whose result becomes this value by scaling, masking and layouts, or NULL. */
const Node *score_product(const Flow *flow, const Value *scores);
/* A MatMul, or a FusedMatMul, of two matrices or stacks of them. */
bool is_plain_product(const Node *node);
/* One operand's element in the sum for an element of such a product, and the number of terms in that sum. */
bool product_operand(const Element *result, int operand, Dim inner, Element *element);
Dim product_inner_size(const Node *product);

#endif
