"""Hand-made blocks at the edges of the contract, and what the report says of blocks that are hard to fuse."""

import numpy as np
import pytest
from blocks import HIDDEN, PADDING_BIAS, TOKENS, TOLERANCE, WIDTH, attend, encoder, fuse, merge, project, save_model
from onnxruntime.quantization import quantize_dynamic

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_ENCODER, NOT_MET, TARGETS, call_fuse, count_operators, run_bundled, run_stock

IDS = "int64[batch_size, sequence_length] input_ids"
SLOTS = """sizes = Shape(input_ids) length = Gather(sizes, one) slots = Range(zero, length, one)
    rows = Unsqueeze(slots, axis1) earlier = LessOrEqual(slots, rows) causal = Where(earlier, nothing, lowest)"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_bias_that_grows_with_the_position_keeps_its_digits(target, tmp_path):
    body = SLOTS + " places = Cast<to=1>(slots) alibi = Mul(places, slopes) bias = Add(alibi, causal)"
    model = save_model(tmp_path, IDS, f"{HIDDEN} x1", body + project(0) + attend(0, "k0", "v0"))
    result, _ = fuse(model, "--target", target, "--dtype", "fp16")
    assert "Softmax" not in count_operators(result)
    feed = make_feed(model, Step(new=2048, batch=1))
    errors = np.abs(run_bundled(result, feed)["x1"] - run_stock(model, feed)["x1"])[0]
    assert errors[-64:].max() <= 3 * errors[:64].max()


HIDINGS = {
    "weak sum": "low = Mul(padded, weak) masked{0} = Sub(scaled{0}, low)",
    "absorbing sum": "masked{0} = Add(scaled{0}, bias)",
    "weak fill": "hide = Cast<to=9>(padded) low = Neg(weak) masked{0} = Where(hide, low, scaled{0})",
    "looked-up bias": """by_key = Gather(weight_bias, input_ids) one_column = Slice(by_key, axis0, axis1, axis2)
        row = Transpose<perm=[0, 2, 1]>(one_column) relative = Unsqueeze(row, axis1) both = Add(relative, bias)
        masked{0} = Add(scaled{0}, both)""",
    "floor": "sum = Add(scaled{0}, bias) masked{0} = Max(sum, lowest)",
}


@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("flags, tolerance", [((), 2e-3), (("--dtype", "fp16"), 0.02), (("--dtype", "bf16"), 0.15)])
@pytest.mark.parametrize("target", ["bundled", "onnx"])
def test_an_empty_row_gets_the_original_weights(hiding, flags, tolerance, target, tmp_path):
    body = PADDING_BIAS + project(0) + attend(0, "k0", "v0", HIDINGS[hiding])
    model = save_model(tmp_path, TOKENS, f"float[batch_size, 1, {WIDTH}] top", body + " top = ReduceMax(x1, axis1)")
    result, _ = fuse(model, "--target", target, *flags)
    assert "Softmax" not in count_operators(result)
    feed = make_feed(model, Step("empty"))
    np.testing.assert_allclose(run_bundled(result, feed)["top"], run_stock(model, feed)["top"], atol=tolerance)


def test_a_gate_after_the_mask_undoes_it(tmp_path):
    masking = (
        "low = Mul(padded, weak) early = Sub(scaled{0}, low) gated = Mul(early, spread) masked{0} = Add(gated, causal)"
    )
    model = save_model(
        tmp_path, TOKENS, f"{HIDDEN} x1", SLOTS + PADDING_BIAS + project(0) + attend(0, "k0", "v0", masking)
    )
    feed = make_feed(model, Step("left"))
    assert_same_on_real_tokens(run_bundled(fuse(model)[0], feed), run_stock(model, feed), feed, TOLERANCE)


GROWN_MASK = """front = Slice(attention_mask, axis0, axis2, axis1) front_sizes = Shape(front)
    extra = ConstantOfShape<value=int64[1] {{{}}}>(front_sizes) grown = Concat<axis=1>(extra, attention_mask)
    flags = Cast<to=1>(grown) spread = Unsqueeze(flags, axes12) padded = Sub(unit, spread) bias = Mul(padded, lowest)
    batch = Shape<end=1>(input_ids) learned_sizes = Concat<axis=0>(batch, axis2, axis1)
    two_tokens = Slice(weight_tokens, axis0, axis2) learned = Expand(two_tokens, learned_sizes)
    x1 = Concat<axis=1>(learned, x0)"""


@pytest.mark.parametrize("flag, became", [(1, "PackedAttention"), (0, "MultiHeadAttention")])
def test_a_token_of_the_graphs_own_is_real_even_if_it_is_hidden(flag, became, tmp_path):
    body = GROWN_MASK.format(flag) + project(1) + attend(1, "k1", "v1") + " first = Gather<axis=1>(x2, zero)"
    model = save_model(tmp_path, TOKENS, f"float[batch_size, {WIDTH}] first", body)
    result, report = fuse(model)
    assert report["blocks"][0]["became"] == became
    feed = make_feed(model, Step("gaps"))
    np.testing.assert_allclose(run_bundled(result, feed)["first"], run_stock(model, feed)["first"], atol=TOLERANCE)


def rotated(positions, swap="Concat<axis=-1>({0}_minus, {0}_front)"):
    body = f"""{SLOTS} {positions} numbers = Cast<to=1>(positions) column = Unsqueeze(numbers, axis1)
        quarter = Mul(column, frequencies) half = Concat<axis=-1>(quarter, quarter) angles = Concat<axis=-1>(half, half)
        cos = Cos(angles) sin = Sin(angles) {project(0)}"""
    for name in "qk":
        body += f"""
        {name}_front = Slice({name}0, axis0, half_head, axis3)
        {name}_back = Slice({name}0, half_head, whole_head, axis3)
        {name}_minus = Neg({name}_back) {name}_swapped = {swap.format(name)}
        {name}_cos = Mul({name}0, cos) {name}_sin = Mul({name}_swapped, sin)
        {name}_whole = Add({name}_cos, {name}_sin)"""
    return body + " context0 = Attention<is_causal=1>(q_whole, k_whole, v0)" + merge(0)


@pytest.mark.parametrize("positions", ["positions = Sub(slots, two)", "positions = Neg(slots)"])
@pytest.mark.parametrize("target", TARGETS)
def test_positions_may_be_negative(positions, target, tmp_path):
    model = save_model(tmp_path, IDS, f"{HIDDEN} x1", rotated(positions), opset=23)
    result, _ = fuse(model, "--target", target, "--require", "rotary")
    feed = make_feed(model, Step())
    np.testing.assert_allclose(run_bundled(result, feed)["x1"], run_stock(model, feed)["x1"], atol=TOLERANCE)


def test_a_rotation_that_is_missed_is_listed(tmp_path):
    body = rotated("positions = Identity(slots)", "Tanh({0}0)")
    model = save_model(tmp_path, IDS, f"{HIDDEN} x1", body, opset=23)
    assert fuse(model)[1]["blocks"][0]["fusions"]["rotary"] == "declined"
    call_fuse(model, "--dry-run", "--require", "rotary", status=NOT_MET)


def test_the_halves_of_a_fused_rotation_are_not_listed(tmp_path):
    body = f"""{SLOTS} numbers = Cast<to=1>(slots) column = Unsqueeze(numbers, axis1) quarter = Mul(column, frequencies)
        slower = Mul(quarter, scale) half = Concat<axis=-1>(quarter, slower)
        cos = Cos(half) sin = Sin(half) {project(0)}"""
    for name in "qk":
        body += f"""
        {name}_u = Slice({name}0, axis0, half_head, axis3) {name}_v = Slice({name}0, half_head, whole_head, axis3)
        {name}_uc = Mul({name}_u, cos) {name}_vs = Mul({name}_v, sin) {name}_first = Sub({name}_uc, {name}_vs)
        {name}_vc = Mul({name}_v, cos) {name}_us = Mul({name}_u, sin) {name}_second = Add({name}_vc, {name}_us)
        {name}_whole = Concat<axis=-1>({name}_first, {name}_second)"""
    body += " context0 = Attention<is_causal=1>(q_whole, k_whole, v0)" + merge(0)
    _, report = fuse(save_model(tmp_path, IDS, f"{HIDDEN} x1", body, opset=23), "--require", "rotary")
    assert report["blocks"][0]["fusions"]["rotary"] == "done"
    assert not report["declined"]


@pytest.mark.parametrize("reader, is_advised", [("Identity(weights0)", True), ("ReduceMax(weights0)", False)])
def test_weights_are_called_an_output_only_if_they_are_one(reader, is_advised, tmp_path):
    _, report = fuse(encoder(tmp_path, f"{HIDDEN} x1, float[a, b, c, d] more", f" more = {reader}"))
    (declined,) = report["blocks"][0]["declined"]
    assert "another reader" in declined["reason"]
    assert bool(declined["advice"]) == is_advised


def test_a_float_model_is_not_told_to_fuse_before_quantising(tmp_path):
    body = PADDING_BIAS + " grown = Size(input_ids) factor = Cast<to=1>(grown) varying = Mul(weight_q, factor)"
    body += project(0).replace("weight_q0", "varying") + attend(0, "k0", "v0")
    _, report = fuse(save_model(tmp_path, TOKENS, f"{HIDDEN} x1", body))
    (declined,) = report["blocks"][0]["declined"]
    assert (declined["fusion"], bool(declined["advice"])) == ("qkv", False)


def test_int8_layers_lose_their_padding_and_are_drawn_once(tmp_path):

    model = tmp_path / "model.onnx"
    quantize_dynamic(DEMO_ENCODER, model)
    result, report = fuse(model)
    assert [block["fusions"]["padding"] for block in report["blocks"]] == ["done", "done"]
    assert len(report["drawings"]) == 1
    feed = make_feed(model, Step("gaps"))
    name, real = "last_hidden_state", feed["attention_mask"] != 0
    exact = run_stock(DEMO_ENCODER, feed)[name][real]
    ours, its_own = (
        np.linalg.norm(run[name][real] - exact) for run in (run_bundled(result, feed), run_stock(model, feed))
    )
    assert ours <= 1.2 * its_own


def test_dump_lists_each_pass_and_replaces_no_file(tmp_path):
    dump = tmp_path / "passes.txt"
    call_fuse(DEMO_ENCODER, "--dry-run", "--dump", dump)
    listing = dump.read_text()
    before, after = listing.split("after attention")
    assert "float32[input_ids[0], 2, input_ids[1], input_ids[1]] = Softmax(" in before
    assert "= Softmax(" not in after
    assert "cannot make the dump" in call_fuse(DEMO_ENCODER, "--dry-run", "--dump", dump, status=1).stderr
    assert dump.read_text() == listing


def test_verify_knows_a_poolers_slot_where_the_contents_of_padding_do_not_count(tmp_path):
    body = PADDING_BIAS + " gate = Unsqueeze(flags, axis2) x1 = Mul(x0, gate)" + project(1) + attend(1, "k1", "v1")
    model = save_model(
        tmp_path, TOKENS, f"float[batch_size, {WIDTH}] first", body + " first = Gather<axis=1>(x2, zero)"
    )
    _, report = fuse(model, "--verify")
    assert report["blocks"][0]["became"] == "PackedAttention"


def test_what_another_test_of_the_mask_puts_at_padded_places_stays(tmp_path):
    body = (
        """ shown = Greater(attention_mask, zero) keys = Unsqueeze(shown, axes12) bias = Where(keys, nothing, lowest)"""
    )
    head = """ is_one = Equal(attention_mask, one) gate = Unsqueeze(is_one, axis2) filled = Where(gate, x1, unit)
        total = ReduceSum(filled, axis1)"""
    model = save_model(
        tmp_path, TOKENS, f"float[batch_size, 1, {WIDTH}] total", body + project(0) + attend(0, "k0", "v0") + head
    )
    feed = make_feed(model, Step("right"))
    np.testing.assert_allclose(
        run_bundled(fuse(model)[0], feed)["total"], run_stock(model, feed)["total"], atol=TOLERANCE
    )


SPREAD = "first = Slice({0}, axis0, axis1, {1}) all = Shape({0}) {2} = Expand(first, all)"
EITHER_WAY = (
    "unread = Add(axis0, axis1) count = Size(input_ids) many = Greater(count, two)"
    " {0} = If(many) <then_branch={1}, else_branch={2}>"
)


def in_a_branch(result, body):
    """`body` makes {0}, and its other names end in {0} too."""
    graphs = (f"{way} () => ({way}_) {{ {body.format(way + '_')} }}" for way in ("yes", "no"))
    return EITHER_WAY.format(result, *graphs)


@pytest.mark.parametrize(
    "head",
    [
        SPREAD.format("x1", "axis0", "y"),
        in_a_branch("x2", "{0} = Neg(x1)") + SPREAD.format("x2", "axis1", "y"),
        in_a_branch("y", "a{0} = Slice(x1, axis0, axis1, axis1) b{0} = Shape(x1) {0} = Expand(a{0}, b{0})"),
        "a = Slice(x1, axis0, axis1, axis1) b = Concat<axis=1>(x1, x1) c = Shape(b) y = Expand(a, c)",
    ],
)
def test_padding_that_is_spread_over_real_tokens_stays(head, tmp_path):
    body = PADDING_BIAS + project(0) + attend(0, "k0", "v0") + " " + head
    model = save_model(tmp_path, TOKENS, f"float[rows, places, {WIDTH}] y", body)
    result, _ = fuse(model)
    assert "Softmax" not in count_operators(result)
    feed = make_feed(model, Step("left"))
    feed = {name: value[::-1] if feed["attention_mask"][0].all() else value for name, value in feed.items()}
    np.testing.assert_allclose(run_bundled(result, feed)["y"], run_stock(model, feed)["y"], atol=TOLERANCE)
