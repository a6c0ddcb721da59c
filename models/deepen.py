"""Repeats the last layer of a demo model, to get a real export's graph at a depth that no exporter would finish."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from onnx import numpy_helper

Message = TypeVar("Message", onnx.NodeProto, onnx.TensorProto, onnx.ValueInfoProto)

# The operator with which each norm begins to read the residual stream, and how many of them a layer has.
DEMOS = {"encoder": ("ReduceMean", 4), "decoder": ("Pow", 2)}
DEMO_LAYERS = 2
LAST_CACHE = f"past_key_values.{DEMO_LAYERS - 1}."


def reached_from(nodes: Iterable[onnx.NodeProto], sources: set[str]) -> set[str]:
    reached = set(sources)
    for node in nodes:
        if reached.intersection(node.input):
            reached.update(node.output)
    return reached


def renamed(message: Message, names: dict[str, str], suffix: str) -> Message:
    copy = type(message).FromString(message.SerializeToString())
    copy.name += suffix
    if isinstance(copy, onnx.NodeProto):
        for side in (copy.input, copy.output):
            side[:] = [names.get(name, name) for name in side]
    return copy


def distinct(weight: onnx.TensorProto, index: int) -> onnx.TensorProto:
    """Equal weights could be merged, which those of a trained model cannot."""
    return numpy_helper.from_array(np.roll(numpy_helper.to_array(weight), index), weight.name)


def deepen(demo: str, layers: int) -> onnx.ModelProto:
    model = onnx.load(Path(__file__).parent / "demo" / f"{demo}.onnx")
    graph = model.graph
    operator, per_layer = DEMOS[demo]
    stream = [node.input[0] for node in graph.node if node.op_type == operator]
    first, last = stream[per_layer], stream[DEMO_LAYERS * per_layer]

    caches = [value for value in graph.input if value.name.startswith(LAST_CACHE)]
    after = reached_from(graph.node, {last}) - {last}
    # The exporter reads each size once, from whichever input it likes, for all the layers.
    computing = [node for node in graph.node if node.op_type != "Shape" or not node.input[0].startswith(LAST_CACHE)]
    own = reached_from(computing, {first, *(value.name for value in caches)}) - after - {first}
    read = {name for node in graph.node if own.intersection(node.output) for name in node.input}
    weights = [t for t in graph.initializer if t.name in read and t.data_type == t.FLOAT and np.prod(t.dims) > 1]
    own |= {t.name for t in weights} | {
        n.output[0] for n in graph.node if n.op_type == "Constant" and n.output[0] in read
    }
    layer = [node for node in graph.node if own.intersection(node.output)]
    tail = [node for node in graph.node if after.intersection(node.output)]
    nodes = [node for node in graph.node if not after.intersection(node.output)]
    presents, records = (
        [value for value in values if value.name in own] for values in (graph.output, graph.value_info)
    )

    previous = last
    for index in range(DEMO_LAYERS, layers):
        suffix = f".{index}"
        names = {name: name + suffix for name in own} | {first: previous}
        nodes += [renamed(node, names, suffix) for node in layer]
        graph.initializer.extend(renamed(distinct(weight, index), names, suffix) for weight in weights)
        for values, originals in ((graph.input, caches), (graph.output, presents), (graph.value_info, records)):
            values.extend(renamed(value, names, suffix) for value in originals)
        previous = names[last]
    nodes += [renamed(node, {last: previous}, "") for node in tail]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model
