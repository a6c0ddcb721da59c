"""What the fused demo models hold, and that other tools can go on working with them."""

import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, DEMO_ENCODER, TARGETS, count_operators, run_stock

LAYERS = 2
SPELLED_OUT = {"Softmax", "ReduceMean", "Erf", "Neg"}
INT8_TOLERANCE = 0.25

each_demo_model = pytest.mark.parametrize("original", [DEMO_DECODER, DEMO_ENCODER], ids=lambda path: path.stem)
each_target = pytest.mark.parametrize("target", TARGETS)


def attention_nodes(path, operator):
    return [node for node in onnx.load(path).graph.node if node.op_type == operator]


@pytest.mark.parametrize(
    ("original", "target", "operator"),
    [
        (DEMO_DECODER, "bundled", "GroupQueryAttention"),
        (DEMO_DECODER, "ort-cuda", "GroupQueryAttention"),
        (DEMO_DECODER, "ort-cpu", "GroupQueryAttention"),
        (DEMO_DECODER, "onnx", "Attention"),
        (DEMO_ENCODER, "bundled", "PackedAttention"),
        (DEMO_ENCODER, "ort-cuda", "PackedAttention"),
        (DEMO_ENCODER, "ort-cpu", "MultiHeadAttention"),
        (DEMO_ENCODER, "onnx", "Attention"),
    ],
)
def test_every_block_fuses(fused, original, target, operator):
    operators = count_operators(fused(original, "--target", target))
    assert operators[operator] == LAYERS
    assert not SPELLED_OUT & set(operators)


@pytest.mark.parametrize("target", ["bundled", "ort-cuda"])
def test_decoder_attention_takes_packed_qkv_and_rotates_it(fused, target):
    nodes = attention_nodes(fused(DEMO_DECODER, "--target", target), "GroupQueryAttention")
    assert [node.input[1:3] for node in nodes] == [["", ""]] * LAYERS
    assert [onnx.helper.get_node_attr_value(node, "do_rotary") for node in nodes] == [1] * LAYERS


@each_demo_model
def test_onnx_target_is_valid_standard_onnx(fused, original):
    model = onnx.load(fused(original, "--target", "onnx"))
    assert {node.domain for node in model.graph.node} == {""}
    onnx.checker.check_model(model, full_check=True)


@each_target
@each_demo_model
def test_inputs_and_outputs_stay(fused, original, target):
    before, after = (onnx.load(path).graph for path in (original, fused(original, "--target", target)))
    assert after.input == before.input
    assert after.output == before.output


@each_demo_model
def test_fp16_converts_only_the_cache_among_inputs_and_outputs(fused, original):
    before, after = (onnx.load(path).graph for path in (original, fused(original, "--dtype", "fp16")))
    for old, new in zip((*before.input, *before.output), (*after.input, *after.output), strict=True):
        is_cache = old.name.startswith(("past", "present"))
        assert new.type.tensor_type.elem_type == (
            onnx.TensorProto.FLOAT16 if is_cache else old.type.tensor_type.elem_type
        )


@each_target
@each_demo_model
def test_fusing_again_changes_nothing(fused, original, target):
    once = fused(original, "--target", target)
    first, second = (onnx.load(path).graph for path in (once, fused(once, "--target", target)))
    assert second.node == first.node
    assert second.initializer == first.initializer


@pytest.mark.parametrize("target", ["ort-cpu", "onnx"])
@each_demo_model
def test_quantiser_works_after_fusing(fused, original, target, tmp_path):
    quantised = tmp_path / "int8.onnx"
    quantize_dynamic(fused(original, "--target", target), quantised, ["MatMul"], weight_type=QuantType.QUInt8)
    assert count_operators(quantised)["MatMulInteger"] >= 4 * LAYERS
    feed = make_feed(original, Step("right"))
    assert_same_on_real_tokens(run_stock(quantised, feed), run_stock(original, feed), feed, INT8_TOLERANCE)
