"""Moves a model's nodes into a function, or into both branches of an If."""

import numpy as np
from onnx import helper, numpy_helper


def renamed(nodes, names, suffix):
    """Copies of the nodes, in which each of `names` has the suffix."""
    copies = []
    for node in nodes:
        inputs, outputs = ([name + suffix * (name in names) for name in side] for side in (node.input, node.output))
        copies.append(helper.make_node(node.op_type, inputs, outputs))
        copies[-1].attribute.extend(node.attribute)
    return copies


def replace_nodes(graph, nodes):
    del graph.node[:]
    graph.node.extend(nodes)


def into_function(model):
    graph = model.graph
    inputs = [value.name for value in (*graph.input, *graph.initializer)]
    outputs = [value.name for value in graph.output]
    model.functions.append(helper.make_function("local", "Layers", inputs, outputs, graph.node, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    replace_nodes(graph, [helper.make_node("Layers", inputs, outputs, domain="local")])


def into_branches(model):
    """The branch that runs depends on the number of input ids."""
    graph = model.graph
    made = {name for node in graph.node for name in node.output}
    branches = {}
    for branch in ("then_branch", "else_branch"):
        outputs = [helper.make_value_info(value.name + branch, value.type) for value in graph.output]
        branches[branch] = helper.make_graph(renamed(graph.node, made, branch), branch, [], outputs)
    graph.initializer.append(numpy_helper.from_array(np.array(4, np.int64), "few"))
    nodes = [
        helper.make_node("Size", ["input_ids"], ["count"]),
        helper.make_node("Greater", ["count", "few"], ["many"]),
        helper.make_node("If", ["many"], [value.name for value in graph.output], **branches),
    ]
    replace_nodes(graph, nodes)
