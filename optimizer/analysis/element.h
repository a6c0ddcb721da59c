#ifndef OPTIMIZER_ANALYSIS_ELEMENT_H
#define OPTIMIZER_ANALYSIS_ELEMENT_H

/* One element of a value, at a symbolic index. A fact proved of it holds for every element that the index can be. */

#include "graph/graph.h"

typedef struct {
    Value *value; /* of known rank */
    Dim index[MAX_RANK];
} Element;

Element element_of(Value *value, const Dim *index);
/* One that stands for all. */
Element any_element_of(Value *value);
/* The element at a row-major offset. */
Element element_at_offset(Value *value, Dim offset);
/* The element of an operand that is broadcast to an index of `rank` axes. False if its shape does not tell. */
bool element_broadcast(Value *operand, int rank, const Dim *index, Element *element);
/* The same for an input of the elementwise node that makes `of`. */
bool element_of_input(const Element *of, int input, Element *element);
Dim element_offset(const Element *element);
bool varies_with(const Element *element, Dim index);
bool same_element(const Element *a, const Element *b);

/* The `axis` of a node, counted from the front; -1 if it is out of range. */
int axis_attribute(const Node *node, int64_t fallback, int rank);
bool is_reduction(const Node *node);
/* The one axis along which a Reduce node or a running sum works; -1 if there are several, or they are not known. */
int reduced_axis(const Node *node);
/* Of the input of such a Reduce node, the element at `along` among those that make `result`. */
Element element_before_reduction(const Element *result, Dim along);
/* A Cast between two floating types. */
bool is_float_cast(const Node *node);
/* True for a node that only moves the elements of its first input. */
bool is_layout(const Node *node);

#endif
