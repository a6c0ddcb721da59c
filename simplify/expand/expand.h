#ifndef SIMPLIFY_EXPAND_EXPAND_H
#define SIMPLIFY_EXPAND_EXPAND_H

/* Spells compound operators with simpler ones, so that what knows those need not know these. */

#include "simplify/builder.h"

/* Builds the node's results anew and hands them to its readers. False, with nothing changed, for any other node. */
typedef bool Expansion(Builder *build, Node *node);

/* Replaces each node that an Expansion takes, also among those that it makes. Returns how many there were. */
size_t expand_nodes(Builder *build, bool (*expand)(Builder *build, Node *node, void *context), void *context);

/* QLinearMatMul and com.microsoft's operators on bytes. These suit any opset that has quantisation. */
Expansion expand_quantized;
/* Its Attention and QAttention become a product and MultiHeadAttention. */
Expansion expand_projection;
/* That becomes products and a Softmax, if its heads are of a fixed size. */
Expansion expand_multi_head;
/* Its norms, activations and float products become the standard ones of opset 23. */
Expansion expand_layer;

/* One of ONNX Runtime's own, also in the default domain. */
bool node_is_nonstandard(const Node *node);

/* For the expansions. */

/* The readers of this output, if it exists, read `value`, which takes its name. Returns true. */
bool hand_over(const Node *node, int output, Value *value);
/* `bias` may be NULL. */
Value *build_biased(Builder *build, Value *value, Value *bias);
/* An operator of com.microsoft with one output and no attributes. */
Value *build_microsoft(Builder *build, const char *op_type, int count, Value *const *inputs);

#endif
