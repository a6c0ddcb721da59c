"""Moves a model's nodes into a function, or some of them into both branches of an If."""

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


def reads(node):
    inner = (name for attribute in node.attribute for each in attribute.g.node for name in reads(each))
    return {*node.input, *inner}


def into_branches(model, first=0, end=None):
    """Wraps these nodes. The branch that runs depends on the number of input ids."""
    graph = model.graph
    nodes = list(graph.node)
    before, inner, after = nodes[:first], nodes[first:end], nodes[end:] if end else []
    made = {name for node in inner for name in node.output}
    results = sorted(made & {value.name for value in graph.output}.union(*map(reads, after)))
    branches = {}
    for branch in ("then_branch", "else_branch"):
        outputs = [helper.make_empty_tensor_value_info(name + branch) for name in results]
        branches[branch] = helper.make_graph(renamed(inner, made, branch), branch, [], outputs)
    graph.initializer.append(numpy_helper.from_array(np.array(4, np.int64), "few"))
    choice = [
        helper.make_node("Size", ["input_ids"], ["count"]),
        helper.make_node("Greater", ["count", "few"], ["many"]),
        helper.make_node("If", ["many"], results, **branches),
    ]
    replace_nodes(graph, renamed([*before, *choice, *after], (), ""))
