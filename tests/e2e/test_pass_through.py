"""What the optimizer does not understand comes out as it went in."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from programs import DEMO_ENCODER, run_stock
from small_models import FEED, WEIGHT, declare, field, make_model, point_outside, product_model, rewrite

GRAPH, NODE, ATTRIBUTE, STRING = 7, 1, 5, 4
UNKNOWN_FIELD = field(1000, b"from a later version")
NOTED_TYPES = (
    onnx.ModelProto,
    onnx.GraphProto,
    onnx.NodeProto,
    onnx.TensorProto,
    onnx.ValueInfoProto,
    onnx.FunctionProto,
)
LISTED_TYPES = sorted(helper.get_all_tensor_dtypes() - {TensorProto.STRING})


def add_notes(message):
    """Gives every message that can have them a doc string, metadata and a field that nobody knows."""
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                add_notes(inner)
    if isinstance(message, (*NOTED_TYPES, AttributeProto)):
        message.doc_string = "a note with a \0 in it"
        message.MergeFromString(UNKNOWN_FIELD)
    if isinstance(message, NOTED_TYPES):
        for key, value in [("plain", "välue"), ("pkg.torch.onnx.stack_trace", "line 1\nline 2"), ("binary", "a\0b")]:
            message.metadata_props.add(key=key, value=value)


def custom_node(inputs, outputs):
    tensor = numpy_helper.from_array(WEIGHT)
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([1])), numpy_helper.from_array(np.int64([2])), [4]
    )
    body = helper.make_graph([helper.make_node("Neg", inputs[:1], ["inner"])], "body", [], [declare("inner")])
    values = [0.5, -3, b"bytes\0\xff", tensor, body, sparse, declare("").type]
    attributes = {f"one_{index}": value for index, value in enumerate(values)}
    attributes |= {f"many_{index}": [value, value] for index, value in enumerate(values)}
    node = helper.make_node("Mystery", inputs, outputs, "mystery", domain="com.example", **attributes)
    node.attribute.add(name="none", type=AttributeProto.INTS)
    return node


def test_a_model_full_of_oddities_comes_back_equal(tmp_path):
    model = product_model(producer_name="somebody", model_version=7, domain="org.example")
    model.opset_import.add(domain="com.example", version=3)
    graph = model.graph
    graph.node.append(custom_node(["y", "", "x"], ["", "odd", "list"]))
    graph.value_info.append(declare("odd", ["what", None, 3]))
    graph.output.append(helper.make_tensor_sequence_value_info("list", TensorProto.INT8, None))
    graph.input.extend([declare("weight", WEIGHT.shape), declare("deep", [1] * 12), declare("minus", [-1, 0])])
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [2], [b"a", b"b"]))
    graph.initializer.append(TensorProto(name="future", data_type=99, dims=[3], raw_data=b"??"))
    graph.quantization_annotation.add(tensor_name="y")
    model.configuration.add(name="cluster", num_devices=2)
    model.training_info.add().algorithm.CopyFrom(product_model().graph)
    add_notes(model)
    assert rewrite(model, tmp_path) == model


def test_notes_survive_fusing(tmp_path):
    model = onnx.load(DEMO_ENCODER)
    add_notes(model)
    result = rewrite(model, tmp_path)
    assert len(result.graph.node) < len(model.graph.node)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    for before, after in [(model, result), (model.graph, result.graph)]:
        assert after.doc_string == before.doc_string
        assert all(entry in after.metadata_props for entry in before.metadata_props)
        assert after.SerializeToString().endswith(UNKNOWN_FIELD)


def test_a_function_keeps_its_constants_and_references(tmp_path):
    slope = helper.make_node("Constant", [], ["slope"])
    slope.attribute.add(name="value_float", ref_attr_name="slope", type=AttributeProto.FLOAT)
    nodes = [
        slope,
        helper.make_node("Constant", [], ["shift"], value_floats=[1.0]),
        helper.make_node("Mul", ["a", "slope"], ["scaled"]),
        helper.make_node("Add", ["scaled", "shift"], ["b"]),
    ]
    model = make_model([helper.make_node("Line", ["x"], ["y"], domain="local")], [declare("x")], [declare("y")])
    defaults = [helper.make_attribute("slope", 3.0)]
    model.functions.append(helper.make_function("local", "Line", ["a"], ["b"], nodes, model.opset_import, [], defaults))
    model.opset_import.add(domain="local", version=1)
    onnx.checker.check_model(rewrite(model, tmp_path))
    np.testing.assert_array_equal(run_stock(tmp_path / "out.onnx", FEED)["y"], FEED["x"] * 3 + 1)


@pytest.mark.parametrize("size", [5, 3001])
def test_elements_in_lists_keep_their_values(tmp_path, size):
    def listed(element_type):
        values = (np.arange(size) % 2 + 1).astype(helper.tensor_dtype_to_np_dtype(element_type))
        return helper.make_tensor(f"type_{element_type}", element_type, [size], values)

    model = product_model()
    model.graph.initializer.extend(map(listed, LISTED_TYPES))
    for before, after in zip(model.graph.initializer, rewrite(model, tmp_path).graph.initializer, strict=True):
        assert (after.name, after.data_type) == (before.name, before.data_type)
        assert numpy_helper.to_array(after).tobytes() == numpy_helper.to_array(before).tobytes()


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("value_float", 1.5),
        ("value_floats", [1.5, 2.0]),
        ("value_int", -7),
        ("value_ints", [1, 2**40]),
        ("value_string", "word"),
        ("value_strings", ["two", "words"]),
    ],
)
def test_each_form_of_constant(tmp_path, attribute, value):
    element_type = {"f": TensorProto.FLOAT, "i": TensorProto.INT64, "s": TensorProto.STRING}[attribute[len("value_")]]
    node = helper.make_node("Constant", [], ["y"], **{attribute: value})
    rewrite(make_model([node], [], [declare("y", np.shape(value), element_type)]), tmp_path)
    assert run_stock(tmp_path / "out.onnx", {})["y"].tolist() == value


@pytest.mark.parametrize(("fields", "text"), [(b"", b""), (field(STRING, b"first") + field(STRING, b"last"), b"last")])
def test_a_string_constant_whose_field_is_absent_or_repeated(tmp_path, fields, text):
    attribute = AttributeProto(name="value_string", type=AttributeProto.STRING).SerializeToString() + fields
    node = helper.make_node("Constant", [], ["y"]).SerializeToString() + field(ATTRIBUTE, attribute)
    model = make_model([], [], [declare("y", [], TensorProto.STRING)])
    graph = model.graph.SerializeToString() + field(NODE, node)
    model.ClearField("graph")
    result = rewrite(model.SerializeToString() + field(GRAPH, graph), tmp_path)
    assert result.graph.initializer[0].string_data == [text]


def test_external_data_comes_along_from_every_place(tmp_path):
    model = product_model()
    model.opset_import.add(domain="com.example", version=1)
    model.graph.node.append(custom_node(["y"], ["odd"]))
    attributes = {attribute.name: attribute for attribute in model.graph.node[-1].attribute}
    for tensor in (model.graph.initializer[0], attributes["one_3"].t, *attributes["many_3"].tensors):
        (tmp_path / "weights").write_bytes(point_outside(tensor, location="weights"))
    rewrite(model, tmp_path)
    (tmp_path / "weights").unlink()

    graph = onnx.load(tmp_path / "out.onnx").graph
    attributes = {attribute.name: attribute for attribute in graph.node[-1].attribute}
    for tensor in (graph.initializer[0], attributes["one_3"].t, *attributes["many_3"].tensors):
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), WEIGHT)
