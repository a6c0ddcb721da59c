#ifndef SIMPLIFY_STEPS_H
#define SIMPLIFY_STEPS_H

/* The steps of simplify_graph. Each looks at one inferred node, and says whether it changed the graph. */

#include "graph/table.h"
#include "simplify/builder.h"

/* Gives a graph's inputs their declared shapes, with symbols for the sizes that are not fixed. */
void infer_inputs(Graph *graph);
/* Infers any node: also an If, a Loop, a guard and an operator that we do not know. */
Status infer_any_node(Node *node, Error *err);

/* Folding's allowance for one graph. */
typedef struct {
    Arena *scratch; /* emptied after each node */
    size_t bytes_spent;
    double work_spent;
    Table recipe_depths; /* of the tensors that folding described, by address */
} Folder;

/* Both replace the node's outputs by constants: computed now, or described by a recipe. */
bool fold_node(Folder *folder, Node *node);
bool fold_into_recipes(Folder *folder, Node *node);
void replace_by_constant(Value *value, Graph *home, const Tensor *tensor);
/* The number of elements, with the sizes in `dims`; -1 unless every size is a constant. */
int64_t fixed_count(const Value *value, int64_t *dims);

/* Makes the readers of a node that changes nothing read its input. */
bool bypass_node(Node *node);
/* Gives a node its plainest spelling. It needs to be inferred again. */
bool respell_node(Node *node);
/* Moves the branch that an If is known to take in front of it, and makes its readers read that. */
bool inline_known_branch(Node *node);

/* Computes whatever follows from the inputs' shapes from those alone. The graph must be sorted and inferred. */
Status reroute_sizes(Graph *graph, Error *err);

/* Makes the readers of a sequence's fixed elements read tensors instead. Needs no shapes. */
Status remove_sequences(Graph *graph, Error *err);

#endif
