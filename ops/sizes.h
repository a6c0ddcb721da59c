#ifndef OPS_SIZES_H
#define OPS_SIZES_H

/* Checks for operators with many optional inputs. An absent one passes, and sizes are never bound to each other. */

#include "ops/infer.h"

/* The arguments `rank, dims` of the functions below, from a list of Dims. */
#define SIZES(...) (int)(sizeof((Dim[]){__VA_ARGS__}) / sizeof(Dim)), ((Dim[]){__VA_ARGS__})

/* The index, or ABSENT if the node leaves that input or output out. */
int given_index(const Infer *infer, int index);
int wanted_index(const Infer *infer, int index);

/* False for NULL, and for an element type that only the run will tell. */
bool is_typed(const Infer *infer, const Type *type);

Status require_sizes(const Infer *infer, int index, const char *name, int rank, const Dim *dims);
/* The same, but an axis among the bits of `broadcast` may also be 1. */
Status require_sizes_or_one(const Infer *infer, int index, const char *name, unsigned broadcast, int rank,
                            const Dim *dims);
/* This many elements, at any rank. */
Status require_elements(const Infer *infer, int index, const char *name, Dim count);
/* Both or neither. */
Status require_together(const Infer *infer, int first, int second, const char *names);
/* An attribute that counts something: present, positive, and of 32 bits. */
Status require_count(const Infer *infer, const char *name, int64_t *count);
/* Cuts a width into equal parts, none of them empty. */
Status split_evenly(const Infer *infer, const char *name, Dim width, int64_t parts, Dim *part);

/* Ignores an output that the node does not list. */
void declare_sizes(const Infer *infer, int index, int rank, const Dim *dims);

/* For reading a node with constant sizes once more, outside inference. The outputs' types are dropped. */
Infer infer_again(const Node *node, const Type *const *in, Arena *scratch, Error *err);
const Type *const *types_of_inputs(const Node *node, const Tensor *const *in, Arena *arena);

#endif
