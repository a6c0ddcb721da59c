"""Sessions of the plug-in provider, and encoders with nodes that it leaves to ONNX Runtime."""

import onnx
import onnxruntime
from onnx import helper

from decoders import onnx_fuse
from programs import DEMO_ENCODER


def open_with_plugin(model, session_options=None, **options):
    provider = onnx_fuse.register()
    source = model if isinstance(model, bytes) else str(model)
    session = onnxruntime.InferenceSession(source, session_options, [(provider, options)], enable_fallback=0)
    assert session.get_providers()[0] == provider
    return session


def with_nodes(folder, change):
    model = onnx.load(DEMO_ENCODER)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    change(model.graph)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def scale_between_layers(graph):
    """What the scaler reads is named "before"."""
    result = [node for node in graph.node if node.op_type == "ReduceMean"][4].input[0]
    (place,) = (index for index, node in enumerate(graph.node) if result in node.output)
    graph.node[place].output[0] = "before"
    scaler = helper.make_node("Scaler", ["before"], [result], domain="ai.onnx.ml", offset=[0.5], scale=[2.0])
    graph.node.insert(place + 1, scaler)
