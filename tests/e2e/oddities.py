"""Models that give a report something to say."""

import onnx
from onnx import TensorProto, helper

from programs import DEMO_ENCODER

HOSTILE_NAME = '</title></svg><script>document.title="owned"</script><img src=x>"\'&\x1b[31m\u009b\u202e\u00e9'


def with_leaked_scores(folder, softmax_name="leaky"):
    """The demo encoder, with the attention weights of its second block as an output, so that it cannot fuse."""
    model = onnx.load(DEMO_ENCODER)
    softmax = [node for node in model.graph.node if node.op_type == "Softmax"][1]
    softmax.name = softmax_name
    model.graph.output.append(helper.make_tensor_value_info(softmax.output[0], TensorProto.FLOAT, [None] * 4))
    onnx.save(model, folder / "leaky.onnx")
    return folder / "leaky.onnx"


def without_attention(folder, element_type=TensorProto.FLOAT):
    """y = Identity(x), for a vector of any length."""
    ports = [[helper.make_tensor_value_info(name, element_type, ["size"])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "plain", *ports)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "plain.onnx"
    )
    return folder / "plain.onnx"


def with_stored_report(folder, text):
    model = onnx.load(without_attention(folder))
    helper.set_model_props(model, {"onnx_fuse.report": text})
    onnx.save(model, folder / "stored.onnx")
    return folder / "stored.onnx"
