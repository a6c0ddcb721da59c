"""What a plain run in a half type suffers: the original in ONNX Runtime, with its weights and activations rounded."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT32_BITS = 24
SIGNIFICANT_BITS = {"fp16": 11, "bf16": 8}
PRODUCTS = {"MatMul", "Gemm", "Einsum"}
ROUNDED = PRODUCTS | {"Add", "Mul", "Softmax", "Attention", "LayerNormalization", "RMSNormalization", "Gelu"}
CONTENT_INPUTS = ("input_ids", "encoder_hidden_states", "past_key_values")


def rounding_nodes(source, result):
    """Veltkamp's split keeps the leading bits. A mask's huge numbers stay as they are."""
    wide, rest, kept, size, is_small = (f"{result}/{part}" for part in ("wide", "rest", "kept", "size", "is_small"))
    return [
        helper.make_node("Mul", [source, "splitter"], [wide]),
        helper.make_node("Sub", [wide, source], [rest]),
        helper.make_node("Sub", [wide, rest], [kept]),
        helper.make_node("Abs", [source], [size]),
        helper.make_node("Less", [size, "largest_rounded"], [is_small]),
        helper.make_node("Where", [is_small, kept, source], [result]),
    ]


def with_rounding(model, dtype):
    """Takes a model without functions or subgraphs."""
    rounded = onnx.ModelProto.FromString(model.SerializeToString())
    graph, nodes = rounded.graph, []
    activations = {value.name for value in graph.input if value.name.startswith(CONTENT_INPUTS)}
    for index, node in enumerate(graph.node):
        is_active = node.op_type != "Shape" and bool(activations & set(node.input))
        activations.update(node.output if is_active else ())
        for place, name in enumerate(node.input[:2] if is_active and node.op_type in PRODUCTS else ()):
            node.input[place] = f"{name}/for {index}.{place}"
            nodes += rounding_nodes(name, node.input[place])
        nodes.append(node)
        if is_active and node.op_type in ROUNDED:
            result, node.output[0] = node.output[0], f"{node.output[0]}/exact"
            nodes += rounding_nodes(node.output[0], result)
    numbers = {"splitter": 2 ** (FLOAT32_BITS - SIGNIFICANT_BITS[dtype]) + 1, "largest_rounded": 1e3}
    initializers = [numpy_helper.from_array(np.float32(number), name) for name, number in numbers.items()]
    rounded.graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, [*graph.initializer, *initializers])
    )
    return rounded
