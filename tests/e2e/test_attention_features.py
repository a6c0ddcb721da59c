"""What no schema holds still reaches the executor's attention: windows, shared biases, bfloat16 and norms of heads."""

import numpy as np
import onnx
import pytest
from blocks import HIDDEN, PADDING_BIAS, TOKENS, TOLERANCE, attend, fuse, project, save_model
from single_nodes import Case, floats, ints

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import (
    DEMO_ENCODER,
    TARGETS,
    call_fuse,
    call_run,
    count_operators,
    peak_memory,
    run_bundled,
    run_stock,
    write_inputs,
)

DISTANCES = """sizes = Shape(input_ids) length = Gather(sizes, one) slots = Range(zero, length, one)
    rows = Unsqueeze(slots, axis1) distance = Sub(rows, slots) away = Abs(distance)"""
MASKS = {
    "window": "near = LessOrEqual(away, two) band = Where(near, nothing, lowest) both = Min(band, bias)",
    "window in floats": """number = Cast<to=1>(away) far = Greater(number, unit) band = Where(far, lowest, nothing)
        both = Add(band, bias)""",
    "learned bias": """bucket = Min(away, two) by_pair = Gather(weight_bias, bucket)
        by_head = Slice(by_pair, axis0, axis2, axis2)
        relative = Transpose<perm=[2, 0, 1]>(by_head) real = Cast<to=9>(spread) both = Where(real, relative, lowest)""",
}
LONG, BOUND = 4096, 100_000_000


def masked_encoder(folder, mask):
    layers = "".join(project(i) + attend(i, f"k{i}", f"v{i}", "masked{0} = Add(scaled{0}, both)") for i in range(2))
    return save_model(folder, TOKENS, f"{HIDDEN} x2", f"{PADDING_BIAS} {DISTANCES} {MASKS[mask]} {layers}")


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("target", TARGETS)
def test_any_padding_keeps_the_distances(mask, target, tmp_path):
    model = masked_encoder(tmp_path, mask)
    result, _ = fuse(model, "--target", target, "--require", "attention")
    for padding in ("none", "right", "left", "gaps"):
        feed = make_feed(model, Step(padding))
        for run in (run_bundled, run_stock)[: 1 + (target in ("ort-cpu", "onnx"))]:
            assert_same_on_real_tokens(run(result, feed), run_stock(model, feed), feed, TOLERANCE)


@pytest.mark.parametrize("flags", [(), ("--target", "ort-cpu"), ("--dtype", "bf16")])
def test_a_window_needs_no_dense_mask(flags, tmp_path):
    model = masked_encoder(tmp_path, "window")
    result, _ = fuse(model, *flags)
    inputs = write_inputs(tmp_path / "inputs", make_feed(model, Step("right", new=LONG, batch=2)))
    assert peak_memory("onnx-run", result, "--inputs", inputs, "--device", "cpu") < BOUND / 2


def test_a_shared_bias_is_not_copied_for_each_row(tmp_path):
    model = masked_encoder(tmp_path, "learned bias")
    result, _ = fuse(model, "--require", "padding")
    inputs = write_inputs(tmp_path / "inputs", make_feed(model, Step("right", new=256, batch=128)))
    assert peak_memory("onnx-run", result, "--inputs", inputs, "--device", "cpu") < BOUND


def test_bfloat16_loses_its_padding_in_a_file_that_fits_the_schemas(tmp_path):
    result = tmp_path / "fused.onnx"
    call_fuse(DEMO_ENCODER, result, "--dtype", "bf16", "--require", "padding")
    graph = onnx.load(result).graph
    casts = {node.output[0]: node.attribute[0].i for node in graph.node if node.op_type == "Cast"}
    packed = [node for node in graph.node if node.op_type == "PackedMultiHeadAttention"]
    assert [casts[name] for node in packed for name in node.input[:3]] == [onnx.TensorProto.FLOAT] * 6
    assert "RestorePadding" not in count_operators(result)
    inputs = write_inputs(tmp_path / "inputs", make_feed(DEMO_ENCODER, Step("gaps")))
    done = call_run(result, "--inputs", inputs, "--device", "cpu", "--kernel-info")
    assert (done.stdout + done.stderr).count("DataType=bf16") == len(packed)


def test_norms_of_heads_come_before_the_rotation(tmp_path):
    heads, size, tokens = 2, 16, 9
    q, k, v = (floats(1, tokens, heads * size, seed=seed) for seed in range(3))
    scales, epsilons, angles = (floats(size, seed=3), floats(size, seed=4)), (0.5, 2.0), floats(tokens, size // 2)
    rest = [v, None, None, ints(tokens - 1), np.int32(tokens), np.cos(angles), np.sin(angles)]
    options = {"num_heads": heads, "kv_num_heads": heads, "do_rotary": 1, "outputs": "ykv"}

    def normed(x, scale, epsilon):
        by_head = x.reshape(-1, size)
        return (by_head / np.sqrt((by_head**2).mean(1, keepdims=True) + epsilon) * scale).reshape(x.shape)

    plain = Case("GroupQueryAttention", *map(normed, (q, k), scales, epsilons), *rest, **options)
    expected = run_stock(tmp_path / "plain.onnx", plain.save(tmp_path / "plain.onnx", plain.values))
    options |= {"qk_norm_epsilon": epsilons[0], "k_norm_epsilon": epsilons[1]}
    Case("GroupQueryAttention", q, k, *rest, *[None] * 5, *scales, **options).check(tmp_path, expected)
