"""One node that we do not accept stops nothing else, and the report says what became of it."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from single_nodes import MICROSOFT, floats

from feeds import Step, make_feed
from programs import DEMO_DECODER, DEMO_ENCODER, TARGETS, call_fuse, call_run, run_bundled, run_stock, write_inputs
from small_models import FEED, WEIGHT, declare, make_model, product_model, refusal, save

PASSED, UNRUNNABLE = "Passed through like an unknown operator", "onnx-run cannot run the result"
SIDE = floats(2, 4, 8)


def training_norm(source, result):
    inputs = [source, *["four"] * 4]
    return [helper.make_node("BatchNormalization", inputs, [result, "mean", "variance"], "odd", training_mode=1)]


def nine_axes(source, result):
    return [
        helper.make_node("Unsqueeze", [source, "axes"], ["deep"], "odd"),
        helper.make_node("ReduceSum", ["deep", "axes"], [result], keepdims=0),
    ]


def in_a_branch(source, result):
    taken = helper.make_graph(training_norm(source, "taken"), "then", [], [declare("taken", None)])
    other = helper.make_graph([helper.make_node("Neg", [source], ["other"])], "else", [], [declare("other", None)])
    return [
        helper.make_node("ReduceMax", [source], ["peak"], keepdims=0),
        helper.make_node("Cast", ["peak"], ["flag"], to=TensorProto.BOOL),
        helper.make_node("If", ["flag"], [result], then_branch=taken, else_branch=other),
    ]


ODD = {training_norm: "training", nine_axes: "rank 9", in_a_branch: "training"}


def beside_the_encoder(odd, folder):
    """The odd nodes stand between two products, which --dtype converts."""
    model = onnx.load(DEMO_ENCODER)
    graph = model.graph
    graph.node.append(helper.make_node("MatMul", ["side", "eye"], ["before"]))
    graph.node.extend(odd("before", "after"))
    graph.node.append(helper.make_node("Add", ["after", "after"], ["side_out"]))
    graph.input.append(declare("side", SIDE.shape))
    graph.output.append(declare("side_out", None))
    constants = {"eye": np.eye(8, dtype=np.float32), "four": np.float32([1, 2, 3, 4]), "axes": np.arange(6)}
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return save(model, folder / "in.onnx")


def fuse(source, *flags):
    result, report = source.with_name("out.onnx"), source.with_name("report.json")
    call_fuse(source, result, "--report", report, *flags)
    return result, json.loads(report.read_text())["notes"]


def notes_on(heading, notes):
    return [note for note in notes if note.startswith(heading)]


@pytest.mark.parametrize("flags", [["--target", target] for target in TARGETS] + [["--dtype", "fp16"]], ids=" ".join)
@pytest.mark.parametrize("odd", ODD, ids=lambda odd: odd.__name__)
def test_the_rest_is_fused(tmp_path, odd, flags):
    source = beside_the_encoder(odd, tmp_path)
    result, notes = fuse(source, "--require", "attention", *flags)
    for heading in (PASSED, UNRUNNABLE):
        (note,) = notes_on(heading, notes)
        assert "'odd'" in note and ODD[odd] in note

    np.testing.assert_allclose(run_side(result), run_side(source), atol=0.03 if "fp16" in flags else 1e-5)


def run_side(path):
    """ONNX Runtime's CPU provider lacks the packed operators, so it gets the side alone."""
    model = onnx.load(path)
    graph = model.graph
    of_encoder, kept = {port.name for port in graph.input[:-1]}, []
    for node in graph.node:
        if of_encoder.intersection(node.input):
            of_encoder.update(filter(None, node.output))
        else:
            kept.append(node)
    graph.CopyFrom(helper.make_graph(kept, "side", graph.input[-1:], graph.output[-1:], graph.initializer))
    return run_stock(save(model, path.with_name("side.onnx")), {"side": SIDE})["side_out"]


def test_blocks_behind_an_odd_node_are_fused_and_run(tmp_path):
    model = onnx.load(DEMO_ENCODER)
    place, first = next((i, node) for i, node in enumerate(model.graph.node) if node.op_type == "MatMul")
    hidden = first.input[0]
    for node in model.graph.node[place:]:
        node.input[:] = ["same" if name == hidden else name for name in node.input]
    model.graph.node.insert(place, helper.make_node("Squeeze", ["deep", "twice"], ["same"], "odd"))
    model.graph.node.insert(place, helper.make_node("Unsqueeze", [hidden, "once"], ["deep"]))
    for name, axes in {"once": [0], "twice": [0, 0]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(axes), name))
    result, notes = fuse(save(model, tmp_path / "in.onnx"), "--require", "attention")
    assert notes_on(PASSED, notes) and not notes_on(UNRUNNABLE, notes)
    feed = {port.name: np.ones((2, 5), np.int64) for port in model.graph.input}
    found = run_bundled(result, feed)
    for name, expected in run_stock(DEMO_ENCODER, feed).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-4)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_node_with_an_unknown_attribute_keeps_its_type(tmp_path, is_recorded):
    model = after_the_product("QuickGelu", ["product"], MICROSOFT, shift=1.0)
    graph = model.graph
    graph.node.extend([helper.make_node("MatMul", ["y", "weight"], ["z"]), helper.make_node("Add", ["z", "y"], ["w"])])
    graph.output[0].name = "w"
    graph.value_info.extend([declare("y")] * is_recorded)
    graph.initializer[0].CopyFrom(numpy_helper.from_array(np.eye(len(WEIGHT), dtype=np.float32), "weight"))
    result = onnx.load(fuse(save(model, tmp_path / "in.onnx"), "--dtype", "fp16")[0])
    outputs = []
    for version in (model, result):  # ONNX Runtime does not know the attribute either
        (odd,) = (node for node in version.graph.node if node.name == "odd")
        assert odd.attribute.pop().name == "shift"
        outputs.append(run_stock(save(version, tmp_path / "plain.onnx"), FEED)["w"])
    np.testing.assert_allclose(*outputs, atol=1e-2)


def test_no_size_of_one_behind_an_unknown_node_is_assumed_to_be_another(tmp_path):
    """Each Unsqueeze in turn is hidden from the optimizer, and restored for the run."""
    model = onnx.shape_inference.infer_shapes(onnx.load(DEMO_DECODER))
    model.opset_import.add(domain="com.example", version=1)
    feed = make_feed(DEMO_DECODER, Step(new=4, past=3, batch=1))
    expected = run_stock(DEMO_DECODER, feed)["logits"]
    for node in (node for node in model.graph.node if node.op_type == "Unsqueeze"):
        node.domain = "com.example"
        result = onnx.load(fuse(save(model, tmp_path / "in.onnx"), "--target", "ort-cpu")[0])
        node.domain = ""
        for hidden in (node for node in result.graph.node if node.domain == "com.example"):
            hidden.domain = ""
        found = run_stock(save(result, tmp_path / "restored.onnx"), feed)["logits"]
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=node.name)


def test_a_refused_node_is_upgraded_with_the_others(tmp_path):
    nodes = [
        helper.make_node("Unsqueeze", ["x"], ["deep"], "odd", axes=range(7)),
        helper.make_node("ReduceMax", ["deep"], ["flat"], axes=range(7), keepdims=0),
        helper.make_node("MatMul", ["flat", "weight"], ["y"]),
    ]
    model = make_model(nodes, [declare("x")], [declare("y")], [numpy_helper.from_array(WEIGHT, "weight")], opset=11)
    model.graph.node.append(helper.make_node("MatMul", ["x", "weight"], ["z"]))
    model.graph.output.append(declare("z"))
    result, notes = fuse(save(model, tmp_path / "in.onnx"), "--target", "onnx", "--dtype", "fp16")
    assert notes_on(PASSED, notes) and onnx.load(result).opset_import[0].version == 23
    np.testing.assert_array_equal(run_stock(result, FEED)["y"], WEIGHT)


def after_the_product(op_type, inputs, domain="", **attributes):
    model = product_model()
    model.opset_import.add(domain=domain or "unused", version=1)
    model.graph.node[1].CopyFrom(helper.make_node(op_type, inputs, ["y"], "odd", domain=domain, **attributes))
    model.graph.initializer.append(numpy_helper.from_array(floats(3, 5), "misfit"))
    return model


UNKNOWN = {
    "attribute": (after_the_product("QuickGelu", ["product"], MICROSOFT, shift=1.0), "attribute 'shift'"),
    "input": (after_the_product("Gelu", ["product", "x"], MICROSOFT), "input 1 ('x')"),
    "operator": (after_the_product("Mystery", ["product"], "com.example"), "com.example::Mystery"),
    "type": (after_the_product("Cast", ["product"], to=TensorProto.STRING), "string"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_each_report_says_what_the_executor_would(tmp_path, name):
    model, cause = UNKNOWN[name]
    source, page = save(model, tmp_path / "in.onnx"), tmp_path / "report.html"
    result, notes = fuse(source)
    (note,) = notes_on(UNRUNNABLE, notes)
    message = refusal(call_run, result, "--device", "cpu", "--inputs", write_inputs(tmp_path / "inputs", FEED))
    assert all(cause in text and "'odd'" in text for text in (note, message))
    shown = call_fuse(source, result, "--report", page)
    assert UNRUNNABLE in shown.stdout + shown.stderr and UNRUNNABLE in page.read_text()
    assert onnx.load(result).graph.node[1].attribute == model.graph.node[1].attribute


def test_a_later_input_that_is_left_out_does_no_harm(tmp_path):
    result, notes = fuse(save(after_the_product("Gelu", ["product", ""], MICROSOFT), tmp_path / "in.onnx"))
    assert not notes_on(PASSED, notes) + notes_on(UNRUNNABLE, notes)
    np.testing.assert_allclose(run_bundled(result, FEED)["y"][1:], WEIGHT[1:])


@pytest.mark.parametrize(
    "model",
    [
        after_the_product("MatMul", ["product", "misfit"]),
        after_the_product("Add", ["product", "misfit"]),
        after_the_product("Softmax", ["product"], axis=2),
        after_the_product("Conv", ["product"]),
    ],
    ids=lambda model: model.graph.node[1].op_type,
)
def test_a_node_that_no_runtime_takes_is_damage(tmp_path, model):
    assert "'odd'" in refusal(call_fuse, save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx")
