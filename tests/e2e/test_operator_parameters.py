"""Operators with many parameters, at random ones, against ONNX Runtime. ONNX's own cases try only a few."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from programs import run_bundled, run_stock

NODES_PER_MODEL = 60
OPSET, IR_VERSION = 19, 9


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def sizes(rng, count, low, high):
    return rng.integers(low, high + 1, count).tolist()


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def slice_node(rng):
    far = np.iinfo(np.int64)
    starts = [pick(rng, *range(-7, 8), far.max, far.min) for _ in range(2)]
    steps = [pick(rng, 1, 1, 2, 3, -1, -2) for _ in range(2)]
    ends = [pick(rng, *range(-7, 8), far.max if step > 0 else far.min) for step in steps]
    lists = [starts, ends, rng.permutation(3)[:2], steps]
    return "Slice", [floats(rng, *sizes(rng, 3, 1, 5)), *(np.array(items, np.int64) for items in lists)], {}


def pad_node(rng):
    mode = pick(rng, "constant", "edge", "reflect", "wrap")
    pads = sizes(rng, 6, -1 if mode == "constant" else 0, 2)
    return "Pad", [floats(rng, *sizes(rng, 3, 3, 5)), np.array(pads), floats(rng)], {"mode": mode}


def window(rng, rank):
    kernel = sizes(rng, rank, 2, 3)
    attributes = {"kernel_shape": kernel, "strides": sizes(rng, rank, 1, 2)}
    if rng.random() < 0.3:
        return kernel, {**attributes, "auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    return kernel, {**attributes, "dilations": sizes(rng, rank, 1, 2), "pads": sizes(rng, 2 * rank, 0, 1)}


def conv_node(rng):
    op, rank, groups = pick(rng, "Conv", "ConvTranspose"), pick(rng, 1, 2, 3), pick(rng, 1, 2)
    kernel, attributes = window(rng, rank)
    weights = floats(rng, *((3 * groups, 2) if op == "Conv" else (2 * groups, 3)), *kernel)
    inputs = [floats(rng, 2, 2 * groups, *sizes(rng, rank, 5, 7)), weights, floats(rng, 3 * groups)]
    return op, inputs, {**attributes, "group": groups}


def pool_node(rng):
    op, rank = pick(rng, "MaxPool", "AveragePool"), pick(rng, 1, 2)
    _, attributes = window(rng, rank)
    if "pads" in attributes:
        attributes["ceil_mode"] = pick(rng, 0, 1)
    if op == "AveragePool":
        attributes["count_include_pad"] = pick(rng, 0, 1)
    return op, [floats(rng, 2, 2, *sizes(rng, rank, 5, 8))], attributes


def resize_node(rng):
    attributes = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "nearest_mode": pick(rng, "floor", "round_prefer_floor"),
        "coordinate_transformation_mode": pick(rng, "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
    }
    scales = np.array([1, 1, *(pick(rng, 0.5, 1.5, 2, 3) for _ in range(2))], np.float32)
    target = [scales] if rng.random() < 0.5 else [None, np.array([1, 2, *sizes(rng, 2, 2, 14)])]
    return "Resize", [floats(rng, 1, 2, *sizes(rng, 2, 4, 9)), None, *target], attributes


def einsum_node(rng):
    size = dict(zip("abcde", sizes(rng, 5, 2, 4), strict=True))
    terms = ["".join(rng.permutation(list(size))[: pick(rng, 1, 2, 3)]) for _ in range(pick(rng, 1, 2, 3))]
    kept = [label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6]
    inputs = [floats(rng, *(size[label] for label in term)) for term in terms]
    return "Einsum", inputs, {"equation": f"{','.join(terms)}->{''.join(kept)}"}


def broadcast_node(rng):
    shape = [*sizes(rng, 2, 1, 3), pick(rng, 3, 700)]  # the longer rows take more than one buffer
    shapes = [[pick(rng, size, size, 1) for size in shape][rng.integers(4) :] for _ in range(3)]
    dtype = pick(rng, np.float32, np.int32, np.int64)
    x, y, condition = (np.asarray(floats(rng, *shape) * 9).astype(dtype) for shape in shapes)
    op = pick(rng, "Sub", "Less", "Max", "Where")
    return op, [np.asarray(condition > 0), x, y] if op == "Where" else [x, y], {}


def reduce_node(rng):
    op = pick(rng, "ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2", "ReduceLogSumExp")
    axes = rng.permutation(4)[: pick(rng, 1, 2, 3)] - pick(rng, 0, 4)
    return op, [floats(rng, *sizes(rng, 4, 1, 4)), axes], {"keepdims": pick(rng, 0, 1)}


def model_of(cases):
    """The nodes side by side, with each first operand as an input so that none is folded."""
    nodes, inputs, constants, feed = [], [], [], {}
    for index, (op, operands, attributes) in enumerate(cases):
        names = ["" if operand is None else f"x{index}_{i}" for i, operand in enumerate(operands)]
        first, *rest = (numpy_helper.from_array(x, name) for x, name in zip(operands, names, strict=True) if name)
        inputs.append(helper.make_tensor_value_info(first.name, first.data_type, first.dims))
        feed[first.name] = operands[0]
        constants += rest
        nodes.append(helper.make_node(op, names, [f"y{index}"], **attributes))
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    graph = helper.make_graph(nodes, "parameters", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION), feed


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "make_node", [slice_node, pad_node, conv_node, pool_node, resize_node, einsum_node, broadcast_node, reduce_node]
)
def test_random_parameters_give_onnx_runtimes_result(make_node, seed, tmp_path):
    rng = np.random.default_rng(seed)
    cases = [make_node(rng) for _ in range(NODES_PER_MODEL)]
    model, feed = model_of(cases)
    onnx.save(model, tmp_path / "model.onnx")
    actual, expected = (run(tmp_path / "model.onnx", feed) for run in (run_bundled, run_stock))
    for index, (op, operands, attributes) in enumerate(cases):
        what = f"{op} {attributes} of {[x if np.size(x) < 9 else x.shape for x in operands]}"
        name = f"y{index}"
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=what, strict=True)
