"""The demo models give ONNX Runtime's answers on the originals, in every target and type."""

import numpy as np
import onnx
import onnxruntime
import pytest

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import (
    BAD_INPUT,
    DEMO_DECODER,
    DEMO_ENCODER,
    TARGETS,
    call_fuse,
    call_run,
    run_bundled,
    run_stock,
    write_inputs,
)

TOLERANCES = {"fp32": 1e-4, "fp16": 3e-2, "bf16": 2e-1}
GUARD = "onnx_fuse_requires_"

ENCODER_STEPS = [Step(padding) for padding in ("none", "right", "left", "gaps")] + [
    Step(new=1, batch=1),
    Step("right", new=130),
]
# Each real token sits in the slot of its position.
ALIGNED_STEPS = [
    Step(),
    Step(new=1, batch=1),
    Step("right"),
    Step("right", new=130),
    Step(new=1, past=9),
    Step(new=4, past=9, batch=1),
]
SHIFTED_STEPS = [Step("left"), Step("gaps"), Step("left", new=1, past=9), Step("gaps", new=1, past=9)]
BATCHED_CONTINUATION = Step(new=4, past=9)


def check(run, model, original, step, tolerance=TOLERANCES["fp32"]):
    expected = run_stock(original, make_feed(original, step))
    feed = make_feed(model, step)
    assert_same_on_real_tokens(run(model, feed), expected, feed, tolerance)


@pytest.mark.parametrize("step", ENCODER_STEPS, ids=str)
def test_original_encoder(step):
    check(run_bundled, DEMO_ENCODER, DEMO_ENCODER, step)


@pytest.mark.parametrize("step", [*ALIGNED_STEPS, *SHIFTED_STEPS, BATCHED_CONTINUATION], ids=str)
def test_original_decoder(step):
    check(run_bundled, DEMO_DECODER, DEMO_DECODER, step)


@pytest.mark.parametrize("step", ENCODER_STEPS, ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_encoder_takes_any_mask(fused, target, step):
    check(run_bundled, fused(DEMO_ENCODER, "--target", target), DEMO_ENCODER, step)


@pytest.mark.parametrize("step", ENCODER_STEPS, ids=str)
@pytest.mark.parametrize("flags", [("--target", "ort-cpu"), ("--target", "onnx"), ("--skip", "padding")], ids=" ".join)
def test_unpacked_encoder_in_onnx_runtime(fused, flags, step):
    check(run_stock, fused(DEMO_ENCODER, *flags), DEMO_ENCODER, step)


@pytest.mark.parametrize("step", ALIGNED_STEPS, ids=str)
@pytest.mark.parametrize("run", [run_bundled, run_stock])
@pytest.mark.parametrize("target", TARGETS)
def test_decoder_on_aligned_rows(fused, target, run, step):
    check(run, fused(DEMO_DECODER, "--target", target), DEMO_DECODER, step)


@pytest.mark.parametrize("step", SHIFTED_STEPS, ids=str)
@pytest.mark.parametrize(
    ("target", "run"),
    [("bundled", run_bundled), *((target, run) for target in ("ort-cpu", "onnx") for run in (run_bundled, run_stock))],
)
def test_decoder_on_shifted_rows(fused, target, run, step):
    check(run, fused(DEMO_DECODER, "--target", target), DEMO_DECODER, step)


@pytest.mark.parametrize("target", TARGETS)
def test_decoder_continues_a_batch(fused, target):
    check(run_bundled, fused(DEMO_DECODER, "--target", target), DEMO_DECODER, BATCHED_CONTINUATION)


@pytest.mark.parametrize("target", ["bundled", "ort-cuda"])
def test_guard_stops_onnx_runtime_on_a_left_padded_prompt(fused, target):
    with pytest.raises(Exception, match=GUARD):
        run_stock(fused(DEMO_DECODER, "--target", target), make_feed(DEMO_DECODER, Step("left")))


@pytest.mark.parametrize("step", SHIFTED_STEPS, ids=str)
def test_ort_cuda_guard_stops_onnx_run(fused, step, tmp_path):
    inputs = write_inputs(tmp_path, make_feed(DEMO_DECODER, step))
    done = call_run(fused(DEMO_DECODER, "--target", "ort-cuda"), "--inputs", inputs, status=BAD_INPUT)
    assert GUARD in done.stderr


@pytest.mark.parametrize("target", ["bundled", "ort-cpu"])
def test_position_beyond_the_rotary_table_stops_both_engines(fused, target, tmp_path):
    model = fused(DEMO_DECODER, "--target", target, "--max-positions", "32")
    feed = make_feed(DEMO_DECODER, Step(new=1, past=9))
    feed["position_ids"][-1] = 32
    with pytest.raises(Exception, match=GUARD):
        run_stock(model, feed)
    assert GUARD in call_run(model, "--inputs", write_inputs(tmp_path, feed), status=BAD_INPUT).stderr


@pytest.mark.parametrize("run", [run_bundled, run_stock])
@pytest.mark.parametrize("target", TARGETS)
def test_guards_ignore_positions_of_padding(fused, target, run):
    feed = make_feed(DEMO_DECODER, Step("right"))
    feed["position_ids"][feed["attention_mask"] == 0] = -1
    actual = run(fused(DEMO_DECODER, "--target", target), feed)
    assert_same_on_real_tokens(actual, run_stock(DEMO_DECODER, feed), feed, TOLERANCES["fp32"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("original", "step"),
    [(DEMO_ENCODER, Step("left")), (DEMO_DECODER, Step("right")), (DEMO_DECODER, Step(new=1, past=9))],
    ids=["encode", "prefill", "decode"],
)
def test_narrow_types(fused, original, step, dtype, target):
    check(run_bundled, fused(original, "--target", target, "--dtype", dtype), original, step, TOLERANCES[dtype])


def test_decoder_reads_its_own_left_padded_cache(fused):
    prompt, following = Step("left", new=9), Step("left", new=1, past=9)
    feed = make_feed(DEMO_DECODER, following)
    prompt_feed = make_feed(DEMO_DECODER, prompt)
    prompt_feed["attention_mask"] = feed["attention_mask"][:, :-1]
    prompt_feed["position_ids"] = (prompt_feed["attention_mask"].cumsum(1) - 1).clip(0)

    def two_steps(run, model):
        outputs = run(model, prompt_feed)
        cache = {name.replace("present", "past_key_values"): outputs[name] for name in outputs if name != "logits"}
        return run(model, feed | cache)

    actual, expected = two_steps(run_bundled, fused(DEMO_DECODER)), two_steps(run_stock, DEMO_DECODER)
    assert_same_on_real_tokens(actual, expected, feed, TOLERANCES["fp32"])


@pytest.mark.parametrize("step", [*ENCODER_STEPS, Step("empty")], ids=str)
@pytest.mark.parametrize("run", [run_bundled, run_stock])
@pytest.mark.parametrize("target", ["ort-cpu", "onnx"])
def test_padding_is_removed_with_standard_operators(fused, target, run, step):
    model = fused(DEMO_ENCODER, "--target", target, "--remove-padding", "--require", "padding")
    check(run, model, DEMO_ENCODER, step)
    feed = make_feed(model, step)
    assert not run(model, feed)["last_hidden_state"][1:][feed["attention_mask"][1:] == 0].any()


def test_a_batch_without_any_real_token_runs(fused):
    feed = make_feed(DEMO_ENCODER, Step())
    feed["attention_mask"][:] = 0
    results = run_stock(fused(DEMO_ENCODER, "--target", "ort-cpu", "--remove-padding"), feed)
    assert all(np.isfinite(value).all() for value in results.values())


def test_the_report_recommends_it_only_where_it_applies():
    def recommends(model, *flags):
        return "--remove-padding" in call_fuse(model, "--dry-run", *flags).stdout

    assert recommends(DEMO_ENCODER, "--target", "ort-cpu") and not recommends(DEMO_ENCODER)
    assert not recommends(DEMO_DECODER, "--target", "ort-cpu")
    assert not recommends(DEMO_ENCODER, "--target", "ort-cpu", "--remove-padding")


def test_an_encoder_for_the_cpu_provider_keeps_sums_apart_from_norms(fused, tmp_path):
    """The graph that the provider runs is judged, since it fuses a residual Add by itself."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "as-run.onnx")
    onnxruntime.InferenceSession(fused(DEMO_ENCODER, "--target", "ort-cpu"), options)
    operators = {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
    assert "MultiHeadAttention" in operators and "SkipLayerNormalization" not in operators
