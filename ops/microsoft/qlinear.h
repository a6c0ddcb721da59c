#ifndef OPS_MICROSOFT_QLINEAR_H
#define OPS_MICROSOFT_QLINEAR_H

/* The operators of static quantisation that dequantise their operands, apply a standard operator, and quantise. */

#include "graph/graph.h"

/* An operand is three inputs: codes, scale and zero point. The result's scale and zero point are two. */
enum { QLINEAR_SCALE = 1, QLINEAR_ZERO, QLINEAR_OPERAND };

typedef struct {
    const char *inner;
    int plain_inputs; /* these come first, and are passed on as they are */
    int first_operand, operand_count, result_scale;
} QLinear;

/* False for any other node. */
bool read_qlinear(const Node *node, QLinear *form);

/* True if a QLinearSoftmax runs over its axis and all later ones. */
bool qlinear_softmax_flattens(const Node *node);

#endif
