"""Hand-made blocks for what the property test does not vary: sizes, guards, and what follows the padding."""

import numpy as np
import onnx
import pytest
from blocks import (
    CACHE,
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    PADDING_BIAS,
    PRESENT,
    TOKENS,
    TOLERANCE,
    WIDTH,
    attend,
    encoder,
    fuse,
    merge,
    project,
    rotary_encoder,
    save_model,
    stop_message,
)
from onnx import numpy_helper

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, count_operators, run_bundled, run_stock

POOLED = f"float[batch_size, {WIDTH}] pooled"
MASKED_POOLINGS = {
    "product": "w = Unsqueeze(flags, axis2) kept = Mul(x1, w) pooled = ReduceSum<keepdims=0>(kept, axis1)",
    "where": """real = Cast<to=9>(attention_mask) w = Unsqueeze(real, axis2) kept = Where(w, x1, lowest)
                pooled = ReduceMax<keepdims=0>(kept, axis1)""",
    "matrix": "w = Unsqueeze(flags, axis1) total = MatMul(w, x1) pooled = Squeeze(total, axis1)",
}
UNMASKED_POOLINGS = {
    "mean": "pooled = ReduceMean<keepdims=0>(x1, axis1)",
    "inverted": """pad = Sub(unit, flags) w = Unsqueeze(pad, axis2) kept = Mul(x1, w)
                   pooled = ReduceSum<keepdims=0>(kept, axis1)""",
}


@pytest.mark.parametrize("pooling", [*MASKED_POOLINGS, *UNMASKED_POOLINGS])
def test_padding_goes_only_if_the_pooling_masks_it(pooling, tmp_path):
    model = encoder(tmp_path, POOLED, {**MASKED_POOLINGS, **UNMASKED_POOLINGS}[pooling])
    result, report = fuse(model)
    is_masked = pooling in MASKED_POOLINGS
    assert count_operators(result)["PackedAttention" if is_masked else "MultiHeadAttention"] == 1
    assert (report["blocks"][0]["fusions"]["padding"] == "declined") != is_masked
    feed = make_feed(model, Step("gaps"))
    np.testing.assert_allclose(run_bundled(result, feed)["pooled"], run_stock(model, feed)["pooled"], atol=TOLERANCE)


def test_arithmetic_on_a_mask_is_guarded(tmp_path):
    model = encoder(tmp_path, f"{HIDDEN} x1", "")
    feed = make_feed(model, Step("right"))
    feed["attention_mask"][0, 0] = 2
    assert "onnx_fuse_requires_mask_of_zeros_and_ones" in stop_message(fuse(model)[0], feed, tmp_path)


BY_QUERY = "spread = Unsqueeze(attention_mask, axes12) by_query = Transpose<perm=[0, 1, 3, 2]>(spread) "
MASKS_THAT_ARE_NO_PADDING = {
    "one token id": "is_one = Equal(input_ids, one) hidden = Unsqueeze(is_one, axes12)",
    "two segments": BY_QUERY + "same = Equal(spread, by_query) hidden = Not(same)",
    "a prefix that does not see the rest": BY_QUERY + "hidden = Less(spread, by_query)",
}


@pytest.mark.parametrize("mask", MASKS_THAT_ARE_NO_PADDING)
def test_tokens_that_are_hidden_but_real_keep_their_values(mask, tmp_path):
    body = MASKS_THAT_ARE_NO_PADDING[mask] + " bias = Where(hidden, lowest, nothing)"
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", body + project(0) + attend(0, "k0", "v0"))
    result, _ = fuse(model)
    assert count_operators(result)["MultiHeadAttention"] == 1
    feed = make_feed(model, Step("gaps"))
    feed["input_ids"][feed["attention_mask"] == 0] = 1
    np.testing.assert_allclose(run_bundled(result, feed)["x1"], run_stock(model, feed)["x1"], atol=TOLERANCE)


ONES = "ones = Max(flags, unit) row = Unsqueeze(ones, axis1) "
TURNED = "across = Transpose<perm=[0, 2, 1]>(x1) "
LAST = " back = Neg(one) last = Gather<axis=1>(all, back) result = Unsqueeze(last, axis1)"
DECODER_MIXERS = {
    "matrix": ONES + "result = MatMul(row, x1)",
    "matrix on the right": ONES
    + TURNED
    + "column = Unsqueeze(ones, axis2) sums = MatMul(across, column) result = Transpose<perm=[0, 2, 1]>(sums)",
    "einsum": ONES + 'result = Einsum<equation="bos,bsw->bow">(row, x1)',
    "softmax": "all = Softmax<axis=1>(x1)" + LAST,
    "log softmax": "all = LogSoftmax<axis=-2>(x1)" + LAST,
    "unit length": "all = LpNormalization<axis=1>(x1)" + LAST,
    "norm": "minus = Neg(x1) all = LayerNormalization<axis=1>(minus, unit_list)" + LAST,
    "largest": "result, places = TopK<axis=1>(x1, axis1)",
    "place of the largest": "places = ArgMax<axis=1>(x1) result = Cast<to=1>(places)",
}
DECODER_NON_MIXERS = {
    "masked matrix": "row = Unsqueeze(flags, axis1) result = MatMul(row, x1)",
    "masked before the matrix": ONES + "w = Unsqueeze(flags, axis2) kept = Mul(x1, w) result = MatMul(row, kept)",
    "softmax of each token": "all = Softmax(x1)" + LAST,
    "einsum of each token": 'all = Einsum<equation="bsw,wv->bsv">(x1, weight_head)' + LAST,
}


@pytest.mark.parametrize("tail", [*DECODER_MIXERS, *DECODER_NON_MIXERS])
def test_a_decoder_keeps_the_padded_positions_that_reach_real_ones(tail, tmp_path):
    body = """shape = Shape(input_ids) new = Gather(shape, one) steps = Range(zero, new, one)
        rows = Unsqueeze(steps, axis1) seen = LessOrEqual(steps, rows) flags = Cast<to=1>(attention_mask)
        real = Cast<to=9>(attention_mask) spread = Unsqueeze(real, axes12) visible = And(seen, spread)
        bias = Where(visible, nothing, lowest) unit_list = Unsqueeze(unit, axis0)"""
    body += project(0) + attend(0, "k0", "v0") + " " + (DECODER_MIXERS | DECODER_NON_MIXERS)[tail]
    model = save_model(tmp_path, TOKENS, f"float[batch_size, 1, {WIDTH}] result", body)
    result, _ = fuse(model)
    feed = make_feed(model, Step("left"))
    np.testing.assert_allclose(run_stock(result, feed)["result"], run_stock(model, feed)["result"], atol=TOLERANCE)
    assert count_operators(result)["MultiHeadAttention" if tail in DECODER_MIXERS else "GroupQueryAttention"] == 1


def test_causal_segments_stay_a_bias_of_group_query_attention(tmp_path):
    body = """shape = Shape(input_ids) new = Gather(shape, one) steps = Range(zero, new, one)
        rows = Unsqueeze(steps, axis1) seen = LessOrEqual(steps, rows) """
    body += BY_QUERY + "same = Equal(spread, by_query) visible = And(seen, same)" + project(0)
    body += " context0 = Attention(q0, k0, v0, visible)" + merge(0)
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", body, opset=23)
    result, _ = fuse(model)
    assert count_operators(result)["GroupQueryAttention"] == 1
    feed = make_feed(model, Step())
    feed["attention_mask"] = feed["input_ids"] % 3
    np.testing.assert_allclose(run_stock(result, feed)["x1"], run_stock(model, feed)["x1"], atol=TOLERANCE)


def sliced_mask_decoder(folder):
    """A causal square joined to zeros for the past, which each layer cuts to the length of its own cache."""
    body = """
        shape = Shape(input_ids) new = Gather(shape, one) new_list = Gather(shape, axis1)
        past_shape = Shape(past_k0) past_list = Gather(past_shape, axis2)
        steps = Range(zero, new, one) rows = Unsqueeze(steps, axis1) seen = LessOrEqual(steps, rows)
        square = Where(seen, nothing, lowest)
        past_part = Concat<axis=0>(new_list, past_list) zeros = ConstantOfShape(past_part)
        causal = Concat<axis=1>(zeros, square)
        real = Cast<to=9>(attention_mask) spread = Unsqueeze(real, axes12) whole = Where(spread, causal, lowest)"""
    masking = """
        key_shape{0} = Shape(present_k{0}) end{0} = Gather(key_shape{0}, axis2)
        cut{0} = Slice(whole, axis0, end{0}, axis3) masked{0} = Add(scaled{0}, cut{0})"""
    for layer in range(2):
        body += project(layer)
        body += "".join(f" present_{n}{layer} = Concat<axis=2>(past_{n}{layer}, {n}{layer})" for n in "kv")
        body += attend(layer, f"present_k{layer}", f"present_v{layer}", masking)
    names = [f"{name}{layer}" for layer in range(2) for name in "kv"]
    inputs = ", ".join([TOKENS, *(f"{CACHE} past_{name}" for name in names)])
    return save_model(folder, inputs, ", ".join([f"{HIDDEN} x2", *(f"{PRESENT} present_{n}" for n in names)]), body)


def test_layers_that_slice_one_mask(tmp_path):
    model = sliced_mask_decoder(tmp_path)
    result, report = fuse(model)
    assert count_operators(result)["GroupQueryAttention"] == 2
    assert "ConstantOfShape" not in count_operators(result), report
    feed = make_feed(model, Step("left", new=3, past=5))
    assert_same_on_real_tokens(run_bundled(result, feed), run_stock(model, feed), feed, TOLERANCE)


def test_unequal_caches_stop_a_model_that_assumed_them_equal(tmp_path):
    model = sliced_mask_decoder(tmp_path)
    feed = make_feed(model, Step(new=1, past=5))
    feed |= {name: feed[name][:, :, :3] for name in ("past_k1", "past_v1")}
    assert run_stock(model, feed)["present_k1"].shape[2] == 4
    assert "onnx_fuse_requires_matching_sizes" in stop_message(fuse(model)[0], feed, tmp_path)


def test_causal_mask_applied_as_a_product(tmp_path):
    """The first GPT-2 exports zero the future's scores, and then subtract 10000 from them."""
    body = """shape = Shape(input_ids) new = Gather(shape, one) steps = Range(zero, new, one)
        rows = Unsqueeze(steps, axis1) seen = LessOrEqual(steps, rows) gate = Cast<to=1>(seen)
        future = Sub(unit, gate) penalty = Mul(future, weak)"""
    masking = "gated{0} = Mul(scaled{0}, gate) masked{0} = Sub(gated{0}, penalty)"
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", body + project(0) + attend(0, "k0", "v0", masking))
    result, _ = fuse(model)
    assert count_operators(result)["GroupQueryAttention"] == 1
    feed = make_feed(model, Step())
    assert_same_on_real_tokens(run_stock(result, feed), run_stock(model, feed), feed, TOLERANCE)

    without_penalty = "masked{0} = Mul(scaled{0}, gate)"
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", body + project(0) + attend(0, "k0", "v0", without_penalty))
    assert count_operators(fuse(model)[0])["Softmax"] == 1


SCORES = PADDING_BIAS + project(0) + " turned = Transpose<perm=[0, 1, 3, 2]>(k0) scores = MatMul(q0, turned)"
RARE_FORMS = {
    "spelled-out softmax": """scaled = Mul(scores, scale) masked = Add(scaled, bias)
        most = ReduceMax(masked, axis3) shifted = Sub(masked, most) raised = Exp(shifted)
        total = ReduceSum(raised, axis3) weights = Div(raised, total) context0 = MatMul(weights, v0)""",
    "temperature for each head": """scaled = Mul(scores, temperatures) masked = Add(scaled, bias)
        weights = Softmax(masked) context0 = MatMul(weights, v0)""",
    "weights on the right": """scaled = Mul(scores, scale) masked = Add(scaled, bias) weights = Softmax(masked)
        by_key = Transpose<perm=[0, 1, 3, 2]>(weights) by_channel = Transpose<perm=[0, 1, 3, 2]>(v0)
        sums = MatMul(by_channel, by_key) context0 = Transpose<perm=[0, 1, 3, 2]>(sums)""",
    "cap without causality": """scaled = Mul(scores, scale) capped = Tanh(scaled) masked = Add(capped, bias)
        weights = Softmax(masked) context0 = MatMul(weights, v0)""",
    "weights cleared afterwards": """real = Cast<to=9>(spread) by_query = Transpose<perm=[0, 1, 3, 2]>(real)
        both = And(real, by_query) scaled = Mul(scores, scale) masked = Where(both, scaled, lowest)
        all_weights = Softmax(masked) weights = Where(both, all_weights, nothing) context0 = MatMul(weights, v0)""",
}


@pytest.mark.parametrize("form", RARE_FORMS)
@pytest.mark.parametrize("target", ["ort-cpu", "onnx"])
def test_rare_forms_keep_even_their_padded_positions(form, target, tmp_path):
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", SCORES + " " + RARE_FORMS[form] + merge(0))
    result, _ = fuse(model, "--target", target)
    assert not {"Softmax", "Exp"} & set(count_operators(result))
    feed = make_feed(model, Step("gaps"))
    for run in (run_stock, run_bundled):
        np.testing.assert_allclose(run(result, feed)["x1"], run_stock(model, feed)["x1"], atol=TOLERANCE)


CAUSAL = """shape = Shape(input_ids) new = Gather(shape, one) steps = Range(zero, new, one)
    rows = Unsqueeze(steps, axis1) seen = LessOrEqual(steps, rows) """
BESIDE_A_SINK = """scaled = Mul(scores, scale) padded_scores = Add(scaled, bias)
    masked = Where(seen, padded_scores, lowest) first = Slice(shape, axis0, axis1) new_list = Unsqueeze(new, axis0)
    column_shape = Concat<axis=0>(first, axis1, new_list, axis1) column = Expand(slopes, column_shape)
    joined = Concat<axis=-1>(column, masked) all_weights = Softmax(joined) end = Add(new_list, axis1)
    weights = Slice(all_weights, axis1, end, axis3) context0 = MatMul(weights, v0)"""


def test_a_sink_becomes_the_operators_own(tmp_path):
    model = save_model(tmp_path, TOKENS, f"{HIDDEN} x1", CAUSAL + SCORES + " " + BESIDE_A_SINK + merge(0))
    result, report = fuse(model)
    (node,) = (node for node in onnx.load(result).graph.node if node.op_type == "GroupQueryAttention")
    head_sink = 11
    assert node.input[head_sink]
    assert report["blocks"][0]["sink"]
    feed = make_feed(model, Step("left"))
    for run in (run_stock, run_bundled):
        assert_same_on_real_tokens(run(result, feed), run_stock(model, feed), feed, TOLERANCE)


NO_SOFTMAX_OF_A_PRODUCT = {
    "clamps the scores": "low = Min(masked, unit) weights = Softmax(low)",
    "chooses keys by their scores": """is_low = Less(masked, nothing) kept = Where(is_low, lowest, masked)
        weights = Softmax(kept)""",
    "more than a factor": "all_weights = Softmax(masked) weights = Mul(all_weights, all_weights)",
    "differently for each query": "all_weights = Softmax(masked) weights = Where(seen, all_weights, nothing)",
    "no fixed score": """top = ReduceMax(masked, axis3) shifted = Sub(masked, top) raised = Exp(shifted)
        total = ReduceSum(raised, axis3) more = Add(total, unit) weights = Div(raised, more)""",
    "a row that sees no key": "total = ReduceLogSumExp(masked, axis3) logs = Sub(masked, total) weights = Exp(logs)",
}


@pytest.mark.parametrize("reason", NO_SOFTMAX_OF_A_PRODUCT)
def test_what_is_not_equivalent_stays_with_its_reason(reason, tmp_path):
    body = f" masked = Add(scores, bias) {NO_SOFTMAX_OF_A_PRODUCT[reason]} context0 = MatMul(weights, v0)"
    _, report = fuse(save_model(tmp_path, TOKENS, f"{HIDDEN} x1", CAUSAL + SCORES + body + merge(0)))
    (declined,) = report["declined"] + [each for block in report["blocks"] for each in block["declined"]]
    assert reason in declined["reason"]


@pytest.mark.parametrize("projected", [True, False])
def test_cross_attention_whose_sizes_no_operator_ties(projected, tmp_path):
    inputs, body = f"{TOKENS}, float[batch_size, encoder_sequence_length, {WIDTH}] states", project(0)
    if projected:
        body += """ own = Shape(input_ids) batch = Gather(own, axis0)
            other = Shape(states) length = Gather(other, axis1)
            shape = Concat<axis=0>(batch, length, any_heads)"""
        for name in "kv":
            body += f""" {name}_flat = MatMul(states, weight_{name}) {name}_split = Reshape({name}_flat, shape)
                {name} = Transpose<perm=[0, 2, 1, 3]>({name}_split)"""
    else:
        inputs += "".join(f", float[batch_size, {HEADS}, encoder_sequence_length, {HEAD_SIZE}] {n}" for n in "kv")
    model = save_model(tmp_path, inputs, f"{HIDDEN} x1", body + attend(0, "k", "v", "masked0 = Identity(scaled0)"))
    result, _ = fuse(model)
    assert count_operators(result)["MultiHeadAttention"] == 1
    feed = make_feed(model, Step())
    assert_same_on_real_tokens(run_stock(result, feed), run_stock(model, feed), feed, TOLERANCE)


def test_exported_partial_rotary_goes_into_the_attention(tmp_path):
    body = """positions = Cast<to=1>(position_ids) column = Unsqueeze(positions, axis2)
        angles = Mul(column, frequencies) cos = Cos(angles) sin = Sin(angles)""" + project(0)
    for name in "qk":
        body += f"""
        {name}_front = Slice({name}0, axis0, half_head, axis3)
        {name}_back = Slice({name}0, half_head, whole_head, axis3)
        {name}_turned = RotaryEmbedding({name}_front, cos, sin)
        {name}_whole = Concat<axis=-1>({name}_turned, {name}_back)"""
    body += " context0 = Attention<is_causal=1>(q_whole, k_whole, v0)" + merge(0)
    inputs = f"{TOKENS}, int64[batch_size, sequence_length] position_ids"
    model = save_model(tmp_path, inputs, f"{HIDDEN} x1", body, opset=23)
    result, report = fuse(model)
    assert report["blocks"][0]["became"] == "GroupQueryAttention"
    assert not {"RotaryEmbedding", "Split", "Transpose"} & set(count_operators(result))
    feed = make_feed(model, Step())
    assert_same_on_real_tokens(run_stock(result, feed), run_stock(model, feed), feed, TOLERANCE)


def test_ort_cuda_rotates_packed_tokens_as_one_sequence(tmp_path):
    model = rotary_encoder(tmp_path)
    result, report = fuse(model, "--target", "ort-cuda", "--max-positions", "64", "--require", "rotary,padding")
    nodes = [node for node in onnx.load(result).graph.node if node.op_type == "RotaryEmbedding"]
    assert [onnx.helper.get_node_attr_value(node, "is_packed_batching") for node in nodes] == [1, 1]
    assert "is_packed_batching" not in str(report)
    feed = make_feed(model, Step("right", batch=20))
    assert_same_on_real_tokens(run_bundled(result, feed), run_stock(model, feed), feed, TOLERANCE)


POSITIONS_FROM_FLOATS = {
    "as they are": "positions = Identity(position_ids)",
    "through integers": "whole = Cast<to=7>(position_ids) positions = Cast<to=1>(whole)",
}


@pytest.mark.parametrize("spelling", POSITIONS_FROM_FLOATS)
def test_rotary_whose_positions_come_from_a_float_input(spelling, tmp_path):
    body = POSITIONS_FROM_FLOATS[spelling] + project(0)
    body += """ column = Unsqueeze(positions, axis2) quarter = Mul(column, frequencies)
        slower = Mul(quarter, scale) half = Concat<axis=-1>(quarter, slower) angles = Concat<axis=-1>(half, half)
        spread = Unsqueeze(angles, axis1) cos = Cos(spread) sin = Sin(spread)"""
    for name in "qk":
        body += f"""
        {name}_front = Slice({name}0, axis0, half_head, axis3)
        {name}_back = Slice({name}0, half_head, whole_head, axis3)
        {name}_minus = Neg({name}_back) {name}_swapped = Concat<axis=-1>({name}_minus, {name}_front)
        {name}_cos = Mul({name}0, cos) {name}_sin = Mul({name}_swapped, sin)
        {name}_whole = Add({name}_cos, {name}_sin)"""
    body += " context0 = Attention<is_causal=1>(q_whole, k_whole, v0)" + merge(0)
    inputs = f"{TOKENS}, float[batch_size, sequence_length] position_ids"
    model = save_model(tmp_path, inputs, f"{HIDDEN} x1", body, opset=23)
    result, _ = fuse(model, "--require", "rotary")
    assert "Neg" not in count_operators(result)
    feed = make_feed(model, Step())
    feed["position_ids"] = feed["position_ids"].astype(np.float32) + np.float32(0.5)
    assert_same_on_real_tokens(run_stock(result, feed), run_stock(model, feed), feed, TOLERANCE)


@pytest.mark.parametrize("target", ["bundled", "ort-cuda"])
def test_fixed_shapes_with_a_table_for_the_new_tokens_alone(target, tmp_path):
    model, feed = onnx.load(DEMO_DECODER), make_feed(DEMO_DECODER, Step(new=3, past=5, batch=1))
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            dim.dim_value = size
    model.graph.input.remove(next(value for value in model.graph.input if value.name == "position_ids"))
    model.graph.initializer.append(numpy_helper.from_array(feed.pop("position_ids"), "position_ids"))
    onnx.save(model, tmp_path / "model.onnx")
    result, _ = fuse(tmp_path / "model.onnx", "--target", target)
    assert "RotaryEmbedding" not in count_operators(result)
    for run in (run_stock, run_bundled):
        assert_same_on_real_tokens(run(result, feed), run_stock(tmp_path / "model.onnx", feed), feed, TOLERANCE)


def test_mask_of_another_length_stops_the_run(fused, tmp_path):
    feed = make_feed(DEMO_DECODER, Step(new=1, past=4))
    feed["attention_mask"] = np.ones((3, 7), np.int64)
    assert "onnx_fuse_requires_matching_sizes" in stop_message(fused(DEMO_DECODER), feed, tmp_path)


@pytest.mark.parametrize("step", [Step(new=5, batch=2), Step(new=1, past=6, batch=2)], ids=str)
def test_ort_cuda_takes_a_cache_with_spare_room(fused, step):
    feed = make_feed(DEMO_DECODER, step)
    room = [(0, 0), (0, 0), (0, 16 - step.past), (0, 0)]
    roomy = {name: np.pad(value, room, constant_values=9) if value.ndim == 4 else value for name, value in feed.items()}
    actual = run_stock(fused(DEMO_DECODER, "--target", "ort-cuda"), roomy)
    np.testing.assert_allclose(actual["logits"], run_stock(DEMO_DECODER, feed)["logits"], atol=TOLERANCE)
