#include "runtime/cpu/epilogues.h"

#include "runtime/cpu/elementwise.h"
#include "runtime/cpu/floats.h"
#include "runtime/cpu/panels.h"
#include "runtime/last_position.h"
#include "runtime/program.h"

static Status finished_product_infer(Infer *infer)
{
    return op_find(DOMAIN_MICROSOFT, "FusedMatMul", 1)->infer(infer);
}

const OpDef op_finished_product = {
    DOMAIN_RUNTIME, "Linear", 0, {2, 3}, {1, 1}, {T_FLOAT, T_AS_0, T_AS_0}, {T_AS_0}, .infer = finished_product_infer,
};

/* A constant with one element for each of the product's columns. */
static bool is_bias_for(const Node *product, const Value *value)
{
    const Tensor *bias = value_constant(value);
    const Type *weights = &product->inputs[1]->type;
    return bias && bias->rank == 1 && bias->dtype == weights->dtype &&
           dim_is(weights->dims[node_int(product, "transB", 0) ? 0 : 1], bias->dims[0]);
}

static bool is_product_by_weights(const Node *node)
{
    bool is_gemm = node_is(node, "Gemm") && node->inputs[0]->type.rank == 2 && node_float(node, "alpha", 1) == 1 &&
                   node_float(node, "beta", 1) == 1;
    if (!is_gemm && !(node_is(node, "MatMul") && node->attributes.count == 0))
        return false;
    const Type *weights = &node->inputs[1]->type;
    const Value *bias = node_input(node, PRODUCT_BIAS);
    return weight_behind(node->inputs[1]) && weights->rank == 2 && computes_as_float(weights->dtype) &&
           (!bias || is_bias_for(node, bias));
}

static Node *only_reader(const Node *node)
{
    Node *reader = value_only_reader(node->outputs[0]);
    return reader && reader->graph == node->graph ? reader : NULL;
}

/* The reader is left for the sweep. */
static void take_result_of(Node *product, Node *reader)
{
    value_replace(reader->outputs[0], product->outputs[0]);
    node_truncate_inputs(reader, 0);
}

static void set_finish(Node *product, Unary finish, float alpha)
{
    node_set_int(product, "finish", finish);
    node_set_float(product, "alpha", alpha);
}

/* True if it took in the next node, and that was a bias alone. */
static bool absorb_reader(Node *product)
{
    Node *reader = only_reader(product);
    Elementwise formula;
    if (!reader || !read_elementwise(reader, &formula) || node_is(reader, "Cast"))
        return false;
    if (formula.operands > 1) {
        Value *bias = reader->inputs[reader->inputs[0] == product->outputs[0]];
        if (formula.operands != 2 || formula.binary != BINARY_ADD || node_input(product, PRODUCT_BIAS) ||
            !is_bias_for(product, bias))
            return false;
        node_set_input(product, PRODUCT_BIAS, bias);
    }
    set_finish(product, formula.unary, formula.alpha);
    take_result_of(product, reader);
    return formula.unary == UNARY_IDENTITY;
}

/* x * Sigmoid(x), as exporters spell SiLU. */
static void absorb_silu(Node *product)
{
    const Use *first = product->outputs[0]->uses, *second = first ? first->next : NULL;
    if (!second || second->next || node_int(product, "finish", UNARY_IDENTITY) != UNARY_IDENTITY)
        return;
    Node *sigmoid = node_is(first->node, "Sigmoid") ? first->node : second->node;
    Node *multiply = sigmoid == first->node ? second->node : first->node;
    if (!multiply || !node_is(sigmoid, "Sigmoid") || !node_is(multiply, "Mul") || only_reader(sigmoid) != multiply)
        return;
    set_finish(product, UNARY_SWISH, 1);
    take_result_of(product, multiply);
}

Status fuse_epilogues(void *state, Graph *graph, Error *err)
{
    (void)state, (void)err;
    FOR_EACH_NODE (node, graph) {
        if (!is_product_by_weights(node))
            continue;
        node->op = &op_finished_product;
        node->domain = node->op->domain;
        node->op_type = node->op->name;
        set_finish(node, UNARY_IDENTITY, 1);
        if (absorb_reader(node))
            absorb_reader(node);
        absorb_silu(node);
    }
    return OK;
}
