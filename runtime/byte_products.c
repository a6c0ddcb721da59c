#include "runtime/byte_products.h"

#include "runtime/program.h"
#include "simplify/expand/expand.h"

enum { LEFT, RIGHT, LEFT_ZERO, RIGHT_ZERO };

static bool is_scalar(const Value *zero)
{
    return !zero || zero->type.rank == 0;
}

static Value *build_centred(Builder *build, Value *codes, Value *zero)
{
    Value *floats = build_cast(build, codes, DTYPE_FLOAT32);
    return zero ? BUILD(build, "Sub", floats, build_cast(build, zero, DTYPE_FLOAT32)) : floats;
}

static bool expand_cast_product(Builder *build, Node *node, void *context)
{
    (void)context;
    const Node *product = node_is(node, "Cast") ? value_made_by(node->inputs[0], "MatMulInteger") : NULL;
    if (!product || node->outputs[0]->type.dtype != DTYPE_FLOAT32 || value_constant(product->inputs[RIGHT]) ||
        !is_scalar(node_input(product, LEFT_ZERO)) || !is_scalar(node_input(product, RIGHT_ZERO)))
        return false;
    Value *left = build_centred(build, product->inputs[LEFT], node_input(product, LEFT_ZERO));
    Value *right = build_centred(build, product->inputs[RIGHT], node_input(product, RIGHT_ZERO));
    return hand_over(node, 0, BUILD(build, "MatMul", left, right));
}

Status spell_byte_products(Graph *graph, Error *err)
{
    Builder build = {graph, .err = err};
    if (expand_nodes(&build, expand_cast_product, NULL))
        graph_sweep(graph);
    return build.status;
}
