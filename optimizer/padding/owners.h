#ifndef OPTIMIZER_PADDING_OWNERS_H
#define OPTIMIZER_PADDING_OWNERS_H

/* The steps of the proof in needs.h: whose token an element is, and what one node makes of that. */

#include "ops/op.h"
#include "optimizer/padding/needs.h"

/* An element can differ from the original's only if one of its owners is padding. These are formulas in its own index.
 */
typedef struct {
    Dim row, slot;
    /* If set, `slot` counts the entries of this NonZero result, each of which is the token's that it lists. */
    const Value *list;
} Owner;

enum { MAX_OWNERS = 4 };

typedef struct {
    int count;
    Owner items[MAX_OWNERS];
} Owners;

typedef struct {
    Owners owners;
    Reader need;
} Mark;

typedef struct {
    Mark *from, *to;
} Flowing;

struct Needs {
    Rewrite *rw;
    Arena *arena;
    Tracer tracer;
    Scores scores;
    Padding padding;
    Table marks;  /* by value, for all that come after a block or a packed value */
    Table blocks; /* by node */
    Table packed; /* by node */
    VECTOR(Flowing) flows;
};

/* Indices that stand for any element: of the value in hand, of a scatter's updates, and of what a list was made from.
 */
typedef enum { OWN_LABELS = 200, UPDATE_LABELS = 210, LISTED_LABELS = 220, SUMMED_LABEL = 230, PICKED_LABEL } Labels;

/* owners.c */

Element any_element(Value *value, Labels labels);
/* The axis that an atom is such an index for; -1 for any other atom. */
int labelled_axis(const Atom *atom, Labels labels);
/* The owner of the element at this index. */
Owner owner_at(Owner owner, Labels labels, const Dim *index);
bool owner_varies_along(Owner owner, Labels labels, unsigned axes);
bool same_owner(Owner a, Owner b);
/* False if there is no room. */
bool owners_add(Owners *owners, Owner owner);
const Owners *owners_of(const Needs *needs, const Value *value);

typedef enum { FATE_PASSES, FATE_SILENCED, FATE_SELECTED, FATE_READ } Fate;

/* What becomes of one owner of an input in one output. If it passes, `*owner` is rewritten for that output. */
Fate follow_owner(Needs *needs, const Node *node, int input, int output, Owner *owner);

/* gates.c */

/* True if the element is one known number wherever its owner is padding. */
bool number_at_owner(Needs *needs, Element element, Owner owner, double *number);
/* For an elementwise node, and an owner in its output's index. */
Fate fate_at_gate(Needs *needs, const Node *node, int input, Owner owner);
/* True if the other factor of a product is 0 wherever this one's owner, which it sums over, is padding. */
bool is_weighed_by_zero(Needs *needs, const Node *node, int input, const Dependence *on, Owner owner);

/* lookups.c: each takes an owner that varies along an axis which the node addresses or lists. */

Fate follow_lookup(Needs *needs, const Node *node, Owner *owner);
Fate follow_scatter(Needs *needs, const Node *node, int input, const Dependence *on, Owner *owner);
/* True if the length of a list, which padding may change, only gives shape to that list's own entries. */
bool length_only_shapes(const Value *sizes, const Value *list);

/* scope.c */

/* What the contract specifies of a model's output that has these owners, of which there is at least one. */
OutputScope scope_of_output(const Needs *needs, const Value *output, const Owners *owners);

#endif
