"""Our files in ONNX Runtime's quantisation tools."""

import pytest
from onnxruntime.quantization import quant_pre_process, quantize_dynamic

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, DEMO_ENCODER, call_fuse, count_operators, run_bundled, run_stock


@pytest.mark.parametrize(
    ("model", "flags"),
    [(DEMO_DECODER, ["--target", "ort-cpu"]), (DEMO_ENCODER, ["--target", "ort-cpu", "--remove-padding"])],
)
def test_a_fused_file_survives_pre_processing(model, flags, tmp_path):
    call_fuse(model, tmp_path / "fused.onnx", *flags)
    # The original encoder needs that option too, for its table of positions.
    quant_pre_process(tmp_path / "fused.onnx", tmp_path / "ready.onnx", auto_merge=model == DEMO_ENCODER)
    feed = make_feed(model, Step("right"))
    assert_same_on_real_tokens(run_stock(tmp_path / "ready.onnx", feed), run_stock(model, feed), feed, 1e-4)


def test_the_reports_advice_gets_packed_attentions_weights_quantised(tmp_path):
    assert "add --skip qkv" in " ".join(call_fuse(DEMO_ENCODER, "--dry-run").stdout.split())
    call_fuse(DEMO_ENCODER, tmp_path / "fused.onnx", "--skip", "qkv")
    quantize_dynamic(tmp_path / "fused.onnx", tmp_path / "int8.onnx")
    operators, feed = count_operators(tmp_path / "int8.onnx"), make_feed(DEMO_ENCODER, Step("right"))
    assert operators["PackedMultiHeadAttention"] == 2 and not operators["MatMul"]
    assert_same_on_real_tokens(run_bundled(tmp_path / "int8.onnx", feed), run_stock(DEMO_ENCODER, feed), feed, 0.3)
