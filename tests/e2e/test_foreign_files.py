"""Files that ONNX Runtime's tools have fused or quantised."""

import numpy as np
import onnx
import pytest
from blocks import HEADS, TOLERANCE, WIDTH, fuse, stop_message
from coded_weights import Writer
from onnx import TensorProto, helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_dynamic, quantize_static

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_ENCODER, NOT_MET, TARGETS, call_fuse, count_operators, run_bundled, run_stock

ROWS, PACKED = ["batch_size", "sequence_length"], {"PackedAttention", "PackedMultiHeadAttention"}


def save(w, folder, inputs, result):
    ports = [helper.make_tensor_value_info(name, TensorProto.INT64, ROWS) for name in inputs]
    w.nodes.append(helper.make_node("Identity", [result], ["hidden"]))
    output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, [*ROWS, WIDTH])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(w.nodes, "model", ports, [output], w.constants)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


def optimised_bert(folder, masking="embedding's lengths", operator="Attention", head=None):
    w = Writer(np.float32)
    ids, mask = (w.op("Cast", name, to=TensorProto.INT32) for name in ("input_ids", "attention_mask"))

    def weight(columns=WIDTH):
        return w.floats(WIDTH, columns, spread=0.15)

    def norm():
        return w.floats(WIDTH, spread=0.1, mean=1), w.floats(WIDTH, spread=0.1)

    counted = mask if masking == "embedding's lengths" else None
    x, lengths = w.op("ms:EmbedLayerNormalization", ids, None, weight(), weight(), None, *norm(), counted, outputs=2)
    mask = lengths if counted else w.op("ReduceSum", mask, np.int64([1]), keepdims=0) if masking == "sum" else mask
    for _ in range(2):
        if operator == "Attention":
            y = w.op("ms:Attention", x, weight(3 * WIDTH), w.floats(3 * WIDTH), mask, num_heads=HEADS)
        else:
            qkv = [w.op("MatMul", x, weight()) for _ in range(3)]
            y = w.op("ms:MultiHeadAttention", *qkv, w.floats(3 * WIDTH), mask, num_heads=HEADS)
        x = w.op("ms:SkipLayerNormalization", w.op("MatMul", y, weight()), x, *norm(), w.floats(WIDTH))
        y = w.op("ms:BiasGelu", w.op("ms:FusedMatMul", x, weight(), alpha=0.5), w.floats(WIDTH))
        x = w.op("ms:SkipLayerNormalization", w.op("ms:QuickGelu", w.op("MatMul", y, weight())), x, *norm())
    return save(w, folder, ["input_ids", "attention_mask"], w.op(head, x, np.int64(1)) if head else x)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("masking", ["embedding's lengths", "sum", "mask"])
def test_an_optimised_bert_loses_its_padding(masking, operator, tmp_path):
    model = optimised_bert(tmp_path, masking, operator)
    result, _ = fuse(model, "--require", "attention,qkv,padding", "--verify")
    assert count_operators(result)["PackedAttention"] == 2
    for padding in ("right", "left", "gaps", "empty"):
        feed = make_feed(model, Step(padding))
        assert_same_on_real_tokens(run_bundled(result, feed), run_stock(model, feed), feed, TOLERANCE)


def test_padding_that_must_stay_fails_the_requirement_each_time(tmp_path):
    model = optimised_bert(tmp_path, "mask", head="CumSum")
    result, _ = fuse(model)
    feed = make_feed(model, Step("left"))
    np.testing.assert_allclose(run_bundled(result, feed)["hidden"], run_stock(model, feed)["hidden"], atol=1e-3)
    for file in (model, result):
        call_fuse(file, "--dry-run", "--require", "padding", status=NOT_MET)


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("masking", ["embedding's lengths", "mask"])
def test_the_onnx_target_leaves_only_standard_operators(masking, operator, tmp_path):
    model = optimised_bert(tmp_path, masking, operator)
    result, _ = fuse(model, "--target", "onnx")
    onnx.checker.check_model(result, full_check=True)
    assert not any(node.domain for node in onnx.load(result).graph.node)
    assert count_operators(result)["Attention"] == 2
    feed = make_feed(model, Step("left"))
    assert_same_on_real_tokens(run_stock(result, feed), run_stock(model, feed), feed, TOLERANCE)


def test_quantised_attention_loses_its_padding_and_stays_as_close_to_the_floats(tmp_path):
    model, quantised = optimised_bert(tmp_path), tmp_path / "int8.onnx"
    quantize_dynamic(model, quantised, extra_options={"DefaultTensorType": TensorProto.FLOAT})
    assert count_operators(quantised)["QAttention"] == 2
    result, _ = fuse(quantised, "--require", "padding")
    assert count_operators(result)["PackedMultiHeadAttention"] == 2
    feed = make_feed(model, Step("right", batch=16))
    real, exact = feed["attention_mask"] != 0, run_stock(model, feed)["hidden"]
    theirs, unfused, ours = (
        np.linalg.norm((run(file, feed)["hidden"] - exact)[real])
        for run, file in ((run_stock, quantised), (run_bundled, quantised), (run_bundled, result))
    )
    assert max(ours, unfused) <= 1.1 * theirs


def published_decoder(folder):
    w, size = Writer(np.float32), WIDTH // HEADS
    x = w.op("Gather", w.floats(64, WIDTH), "input_ids")
    count = w.op("ReduceSum", "attention_mask", np.int64([1]), keepdims=0)
    last = w.op("Cast", w.op("Sub", count, np.int64([1])), to=TensorProto.INT32)
    total = w.op("Cast", w.op("Gather", w.op("Shape", "attention_mask"), np.int64(1)), to=TensorProto.INT32)
    tables = [
        w.constant(f(np.outer(np.arange(300), np.geomspace(1, 0.01, size // 2))).astype(np.float32))
        for f in (np.cos, np.sin)
    ]
    q, k, v = (w.op("MatMul", x, w.floats(WIDTH, width, spread=0.15)) for width in (WIDTH, size, size))
    q, k = (w.op("ms:RotaryEmbedding", part, "position_ids", *tables) for part in (q, k))
    y = w.op("ms:GroupQueryAttention", q, k, v, None, None, last, total, outputs=3, num_heads=HEADS, kv_num_heads=1)[0]
    return save(w, folder, ["input_ids", "attention_mask", "position_ids"], y)


@pytest.mark.parametrize("target", TARGETS)
def test_group_query_attention_takes_in_its_rotation_and_projections(target, tmp_path):
    model = published_decoder(tmp_path)
    result, report = fuse(model, "--target", target, "--require", "qkv,rotary")
    operators, feed = count_operators(result), make_feed(model, Step("right"))
    assert (operators["MatMul"], operators["RotaryEmbedding"]) == (1, 0 if target in ("bundled", "ort-cuda") else 2)
    for run in (run_stock, run_bundled):
        assert_same_on_real_tokens(run(result, feed), run_stock(model, feed), feed, TOLERANCE)
    assert any("stay: GroupQueryAttention." in note for note in report["notes"]) == (target == "onnx")
    feed["position_ids"] = feed["position_ids"] * 2
    if target == "ort-cuda":
        assert "positions_equal_to_slots" in stop_message(result, feed, tmp_path)
    else:
        assert_same_on_real_tokens(run_bundled(result, feed), run_stock(model, feed), feed, TOLERANCE)


class Calibration(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([make_feed(DEMO_ENCODER, Step(), seed) for seed in range(4)])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_statically_quantised_attention_is_reported_and_runs(form, tmp_path):
    model = tmp_path / "int8.onnx"
    quantize_static(DEMO_ENCODER, model, Calibration(), form, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True)
    result, report = fuse(model)
    assert [block["declined"][0]["advice"] for block in report["blocks"]] == ["Fuse before quantising."] * 2
    feed, name = make_feed(model, Step()), "last_hidden_state"
    exact = run_stock(DEMO_ENCODER, feed)[name]
    theirs, ours = (
        np.linalg.norm(found[name] - exact) for found in (run_stock(model, feed), run_bundled(result, feed))
    )
    assert ours <= 1.1 * theirs
