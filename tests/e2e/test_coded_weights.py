"""Quantised products and experts on the CPU."""

import ctypes

import coded_weights
import numpy as np
import onnx
import pytest
from coded_weights import MIXTURES, Writer, check, in_blocks, write_mixture, write_product
from onnx import numpy_helper

from programs import BAD_INPUT, BUILD, call_run, run_bundled, run_stock, write_inputs

ctypes.CDLL(BUILD / "lib" / "libonnxfuse.so.0")  # the package then finds it by its name

import onnx_fuse  # noqa: E402


@pytest.mark.parametrize("name, form, dtype", list(coded_weights.products(["fp32", "fp16"])))
def test_products_are_as_exact_as_their_type(name, form, dtype, tmp_path):
    path = tmp_path / "case.onnx"
    check(onnx_fuse, path, write_product(path, name, form, dtype), "cpu", [1, 3, 15 if form == "many columns" else 111])


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_as_exact_as_their_type(name, dtype, tmp_path):
    path = tmp_path / "case.onnx"
    check(onnx_fuse, path, write_mixture(path, name, dtype), "cpu", [1, 5, 200])


@pytest.mark.parametrize("name", [name for name in MIXTURES if name not in ("third weight", "halves")])
def test_experts_and_their_reference_agree_with_onnx_runtime(name, tmp_path):
    path = tmp_path / "case.onnx"
    w, depth, _ = write_mixture(path, name, "fp32")
    feed, model = {"x": w.floats(9, depth)}, onnx.load(path)
    (expected,) = run_stock(path, feed).values()
    np.testing.assert_allclose(*run_bundled(path, feed).values(), expected, atol=1e-4)
    # A weight that the caller may replace has no kernel.
    weight = model.graph.initializer[3]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    onnx.save(model, path)
    np.testing.assert_allclose(*run_bundled(path, feed).values(), expected, atol=1e-4)


@pytest.mark.parametrize("bits, size, zeros", [(4, 32, None), (4, 16, "whole"), (8, 128, "whole"), (4, 256, "float")])
def test_accuracy_level_4_rounds_each_block_of_the_input_to_bytes(bits, size, zeros, tmp_path):
    w, path, depth = Writer(np.float32), tmp_path / "case.onnx", 200
    result = in_blocks(bits, size, zeros, accuracy_level=4)(w, "x", depth, 45)
    w.save(path, depth, result)
    x = w.floats(23, depth) * np.float32(np.geomspace(1e-2, 1e2, depth))
    x[1], x[2, 7] = 0, np.nan
    blocks = np.pad(x, [(0, 0), (0, -depth % size)]).reshape(len(x), -1, size)
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    rounded = (np.rint(blocks * (127 / peaks)) * (peaks / 127)).reshape(len(x), -1)[:, :depth]
    expected = w.formulas[result](rounded.astype(np.float64), lambda y: y)
    np.testing.assert_allclose(run_bundled(path, {"x": x})[result], expected, atol=1e-3)


@pytest.mark.parametrize(
    "name, table, word",
    [
        ("4 bits", 1, "scales"),
        ("8 bits with zero points", 2, "zero_points"),
        ("dequantised int4", 1, "scale"),
        ("dequantised and transposed uint4", 2, "zero point"),
    ],
)
def test_a_table_of_the_wrong_size_is_named(name, table, word, tmp_path):
    path = tmp_path / "case.onnx"
    w, depth, _ = write_product(path, name, "residual", "fp32")
    model = onnx.load(path)
    tensor = model.graph.initializer[table]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[:-1], tensor.name))
    onnx.save(model, path)
    inputs = write_inputs(tmp_path / "inputs", {"x": w.floats(2, depth)})
    assert word in call_run(path, "--inputs", inputs, "--outputs", tmp_path / "outputs", status=BAD_INPUT).stderr
