#ifndef RUNTIME_BY_TOKEN_H
#define RUNTIME_BY_TOKEN_H

/* Whether a node treats each token by itself, where tokens lie along the axis before the last. */

#include "ops/op.h"

typedef enum { INPUT_BY_TOKEN, INPUT_SHARED, INPUT_MIXED } InputUse;

bool works_by_token(const Node *node);
/* The node's first output has a rank of 2 or more, unless it is elementwise. */
InputUse use_of_input(const Node *node, int input);
/* Experts, whose inputs by token are the tokens and, with the leading axes merged, what routes them. */
bool routes_tokens(const Node *node);
/* Equal in all sizes but the last, which may rest on assumptions. */
bool has_same_tokens(const Value *a, const Value *b);

#endif
