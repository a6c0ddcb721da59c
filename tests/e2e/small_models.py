"""Models without attention, for tests of reading and writing."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from programs import BAD_INPUT, call_fuse

WIDTH = 32
WEIGHT = np.arange(WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)
FEED = {"x": np.eye(WIDTH, dtype=np.float32)}


def declare(name, shape=("rows", WIDTH), element_type=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def make_model(nodes, inputs, outputs, initializers=(), opset=21, **fields):
    graph = helper.make_graph(nodes, "main", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], **{"ir_version": 10, **fields})


def product_model(**fields):
    """y = relu(x @ weight), so that FEED gives WEIGHT."""
    nodes = [helper.make_node("MatMul", ["x", "weight"], ["product"]), helper.make_node("Relu", ["product"], ["y"])]
    return make_model(nodes, [declare("x")], [declare("y")], [numpy_helper.from_array(WEIGHT, "weight")], **fields)


def point_outside(tensor, **entries):
    """Makes a tensor external without writing anything, and returns its bytes."""
    content = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return content


def external_model(**entries):
    model = product_model()
    point_outside(model.graph.initializer[0], **entries)
    return model


def save(model, path):
    """Writes a model or bytes just as they are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def rewrite(model, folder, *flags):
    """What onnx-fuse makes of a model, as folder/out.onnx and loaded."""
    call_fuse(save(model, folder / "in.onnx"), folder / "out.onnx", *flags)
    return onnx.load(folder / "out.onnx")


def refusal(call, *arguments, **options):
    """The one line with which a program gives up."""
    message = call(*arguments, status=BAD_INPUT, **options).stderr
    assert message.count("\n") == 1, message
    return message


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field_header(number, size):
    return varint(number << 3 | 2) + varint(size)


def field(number, payload):
    """A length-prefixed field in wire format, for what the protobuf package will not write."""
    return field_header(number, len(payload)) + payload
