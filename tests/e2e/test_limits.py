"""Small files that ask for much, or for what is out of range."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from programs import DEMO_ENCODER, call_fuse, call_run, count_operators, write_inputs
from small_models import FEED, declare, make_model, refusal, save


def one_node(op_type, *constants, inputs=("x",), **attributes):
    tensors = [numpy_helper.from_array(np.int64(value), f"constant_{index}") for index, value in enumerate(constants)]
    node = helper.make_node(op_type, [*inputs, *(tensor.name for tensor in tensors)], ["y"], "culprit", **attributes)
    return make_model([node], [declare("x")], [declare("y", None)], tensors)


def run_refusal(model, tmp_path):
    inputs = write_inputs(tmp_path / "inputs", FEED)
    return refusal(call_run, save(model, tmp_path / "in.onnx"), "--inputs", inputs, "--device", "cpu")


def calls(callees):
    """Function N calls those that callees[N] lists, one after the other."""
    model = one_node("F0", domain="local")
    model.opset_import.add(domain="local", version=1)
    for index, called in enumerate(callees):
        nodes = [helper.make_node(f"F{n}", [f"v{i}"], [f"v{i + 1}"], domain="local") for i, n in enumerate(called)]
        nodes.append(helper.make_node("Neg", [f"v{len(called)}"], ["result"]))
        model.functions.append(
            helper.make_function("local", f"F{index}", ["v0"], ["result"], nodes, model.opset_import)
        )
    return model


@pytest.mark.parametrize(
    "callees",
    [[[0]], [[1], [0]], [[n + 1] for n in range(1000)] + [[]], [[n + 1] * 2 for n in range(40)] + [[]]],
    ids=["itself", "each_other", "deep", "doubling"],
)
def test_functions_that_expand_without_end(tmp_path, callees):
    assert "function" in run_refusal(calls(callees), tmp_path)
    assert "function" in refusal(call_fuse, tmp_path / "in.onnx", tmp_path / "out.onnx")


def test_a_huge_constant_stays_unfolded_and_is_never_filled(tmp_path):
    message = run_refusal(one_node("ConstantOfShape", [2**20, 2**20], inputs=()), tmp_path)
    assert "culprit" in message and "memory" in message
    call_fuse(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert count_operators(tmp_path / "out.onnx") == {"ConstantOfShape": 1}


OUT_OF_RANGE = {
    "axis": one_node("Softmax", axis=2),
    "negative_axis": one_node("Concat", axis=-(2**63)),
    "permutation": one_node("Transpose", perm=[0, 2]),
    "repeated_axis": one_node("Transpose", perm=[1, 1]),
    "index": one_node("Gather", [32]),
    "shape": one_node("Reshape", [-1, -1]),
    "rank": one_node("Unsqueeze", list(range(20))),
    "count": one_node("Expand", [2**40, 2**40, 1, 1]),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_what_is_out_of_range_names_its_node(tmp_path, name):
    assert "culprit" in run_refusal(OUT_OF_RANGE[name], tmp_path)


def test_control_characters_in_names_never_reach_the_report(tmp_path):
    model = onnx.load(DEMO_ENCODER)
    for node in model.graph.node:
        node.name = f"\x1b[2J\x9b\r{node.name}"
        if node.op_type == "Softmax":
            node.attribute[0].i = 2
    report = call_fuse(save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx").stdout
    assert "[2J" in report
    assert report.replace("\n", "").isprintable()
