"""Sequences that only spell a split, an unbind or a stack are rewritten away."""

import numpy as np
import onnx
import pytest

from programs import BAD_INPUT, call_fuse, call_run, run_bundled, run_stock, write_inputs

FEED = {"x": np.arange(30, dtype=np.float32).reshape(2, 5, 3), "open": np.array(1)}


def saved(body, folder):
    text = f"""<ir_version: 9, opset_import: ["": 18]>
        main (float[batch, 5, 3] x, int64 open) => (float[] y) <int64 two = {{2}}, int64 last = {{-1}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence<axis=1>(x, two) y = SequenceAt(s, two)",
        "n = Constant<value_ints=[1,4]>() m = Cast<to=6>(n) s = SplitToSequence<axis=1>(x, m) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, last)",
        "s = SplitToSequence<axis=2>(x) y = SequenceAt(s, two)",
        "z = Neg(x) s = SequenceConstruct(x, z) y = SequenceAt(s, last)",
        "z = Neg(x) s = SequenceConstruct(x, z) y = ConcatFromSequence<axis=1>(s)",
        "z = Neg(x) s = SequenceConstruct(x, z) y = ConcatFromSequence<axis=-1, new_axis=1>(s)",
    ],
)
def test_fixed_elements_become_tensors(body, tmp_path):
    model = saved(body, tmp_path)
    np.testing.assert_array_equal(run_bundled(model, FEED)["y"], run_stock(model, FEED)["y"], strict=True)


def test_an_open_position_passes_through_and_is_named(tmp_path):
    model, fused = saved("s = SplitToSequence<axis=1>(x, two) y = SequenceAt(s, open)", tmp_path), tmp_path / "f.onnx"
    call_fuse(model, fused)
    np.testing.assert_array_equal(run_stock(fused, FEED)["y"], FEED["x"][:, 2:4])
    refusal = call_run(model, "--inputs", write_inputs(tmp_path / "inputs", FEED), status=BAD_INPUT)
    assert "SplitToSequence" in refusal.stderr
