"""Every attention operator, on lengths that cross the CPU kernel's tiles."""

import numpy as np
import pytest
from single_nodes import Case, floats, ints

from programs import BAD_INPUT, call_run, write_inputs

HEADS, KV_HEADS, SIZE = 6, 2, 32
WIDTH = HEADS * SIZE


def group_query(batch, new, past=0, *, joined=True, pairs=0, positions=None, bias=None, sink=None, **options):
    last_slots = options.pop("last_slots", [past + new - 1] * batch)
    kv = [None] * 2 if joined else [floats(batch, new, KV_HEADS * SIZE, seed=seed) for seed in (1, 2)]
    # What the present holds beyond a row's last slot is unspecified, unless the past has zeros there.
    in_use = (np.arange(past) <= ints(*last_slots)[:, None] - new)[:, None, :, None]
    cache = [floats(batch, KV_HEADS, past, SIZE, seed=seed) * in_use if past else None for seed in (3, 4)]
    angles = floats(400, pairs)
    tables = [np.cos(angles), np.sin(angles)] if pairs else [None] * 2
    query = floats(batch, new, WIDTH + 2 * KV_HEADS * SIZE * joined)
    inputs = [query, *kv, *cache, ints(*last_slots), np.int32(past + new), *tables, positions, bias, sink]
    options |= {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": int(pairs > 0)}
    return Case("GroupQueryAttention", *inputs, outputs="ykv", **options)


def multi_head(*rest, new=70, keys=110, **options):
    qkv = floats(2, new, WIDTH), floats(2, keys, WIDTH, seed=1), floats(2, keys, HEADS * 20, seed=2)
    return Case("MultiHeadAttention", *qkv, *rest, num_heads=HEADS, **options)


def projecting(*rest, **options):
    inputs = floats(2, 40, 24), floats(24, 3 * WIDTH) / 5, floats(3 * WIDTH)
    return Case("Attention", *inputs, *rest, num_heads=HEADS, **options)


def standard(*rest, new=50, **options):
    qkv = floats(2, HEADS, new, 12), floats(2, KV_HEADS, new, 12, seed=1), floats(2, KV_HEADS, new, 7, seed=2)
    return Case("Attention", *qkv, *rest, domain="", **options)


def keep(*shape):
    return floats(*shape) > -0.5


def mha_past(seed):
    return floats(2, HEADS, 100, SIZE, seed=seed)


def by_segments(segments, hidden, seen=0.0):
    """Each query sees the keys of its own segment. The keys are more than one search reads at a time."""
    same = segments[:, None, -200:, None] == segments[:, None, None, :]
    return multi_head(None, None, np.where(same, seen, hidden).astype(np.float32), new=200, keys=600)


RUNS = np.stack([np.arange(600) // 37, (np.arange(600) + 250) // 400])
LAST_QUERIES = np.arange(200)[:, None] > 150
ANGLES = floats(50, 6)
PLACES = np.arange(18).reshape(2, 9) * 5 % 50
CASES = {
    "blocks on the diagonal": by_segments(RUNS, -np.inf),
    "blocks out of order": by_segments(RUNS * 7 % 5, -1e9),
    "blocks with a bias inside": by_segments(RUNS, -1e9, floats(200, 600) * keep(200, 600)),
    "blocks, and queries without a key": by_segments(RUNS, -1e30, LAST_QUERIES * -1e30),
    "blocks that hide weakly": by_segments(RUNS, -2),
    "chunks after a past": group_query(1, 150, 120, bias=by_segments(RUNS, -1e9).values["in5"][:1, :, 50:, 330:]),
    "prompt": group_query(2, 150),
    "prompt, separate": group_query(1, 33, joined=False, scale=0.3),
    "prompt, rotary": group_query(2, 40, pairs=16),
    "prompt, partial interleaved rotary": group_query(2, 40, pairs=8, rotary_interleaved=1),
    "prompt, window and softcap": group_query(1, 300, local_window_size=70, softcap=2.0),
    "prompt, bias": group_query(2, 100, bias=floats(2, HEADS, 100, 100)),
    "prompt, sink": group_query(2, 20, sink=floats(HEADS)),
    "prompt, smooth softmax": group_query(2, 20, smooth_softmax=1),
    "decode": group_query(3, 1, 200, pairs=16, positions=np.array([[3], [200], [77]])),
    "decode, rows of different lengths": group_query(3, 1, 120, pairs=16, last_slots=[120, 5, 97]),
    "decode, window": group_query(2, 1, 200, local_window_size=9, bias=floats(2, 1, 1, 201)),
    "continuation": group_query(1, 37, 100, pairs=8, bias=floats(1, 1, 37, 137)),
    "cross-attention": multi_head(floats(2 * WIDTH + HEADS * 20)),
    "lengths": multi_head(None, ints(110, 31)),
    "key mask": multi_head(None, keep(2, 110).astype(np.int32), floats(1, HEADS, 70, 110)),
    "query mask": multi_head(None, keep(2, 70, 110).astype(np.int32), mask_filter_value=-3.0),
    "causal with a past": Case(
        "MultiHeadAttention",
        *(floats(2, 9, WIDTH, seed=seed) for seed in range(3)),
        *(floats(3 * WIDTH), None, None, mha_past(1), mha_past(2)),
        outputs="ykv",
        num_heads=HEADS,
        unidirectional=1,
    ),
    "keys by heads": Case("MultiHeadAttention", floats(2, 5, WIDTH), mha_past(1), mha_past(2), num_heads=HEADS),
    "projection": projecting(ints(40, 17)),
    "projection, ends and starts": projecting(ints(40, 30, 4, 0), None, floats(2, HEADS, 40, 40)),
    "projection, unequal sizes": projecting(qkv_hidden_sizes=[WIDTH + 12, WIDTH + 12, WIDTH - 24]),
    "projection, past": projecting(None, floats(2, 2, HEADS, 11, SIZE), outputs="yp", unidirectional=1),
    "standard, causal": standard(is_causal=1, new=130),
    "standard, boolean mask": standard(keep(2, 1, 50, 50), softcap=3.0),
    "standard, past": standard(
        floats(50, 110), floats(2, KV_HEADS, 60, 12), floats(2, KV_HEADS, 60, 7), outputs="ykv", is_causal=1
    ),
    "rotary": Case("RotaryEmbedding", floats(2, 9, 36), PLACES, np.cos(ANGLES), np.sin(ANGLES)),
    "rotary, from a start": Case(
        "RotaryEmbedding", floats(2, 3, 9, 12), np.array([7]), np.cos(ANGLES), np.sin(ANGLES), interleaved=1
    ),
    "rotary, partial": Case(
        "RotaryEmbedding",
        *(floats(2, 9, 40), PLACES, np.cos(ANGLES), np.sin(ANGLES)),
        num_heads=2,
        rotary_embedding_dim=12,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, tmp_path):
    CASES[name].check(tmp_path)


def test_group_query_takes_rows_and_positions_that_onnx_runtime_does_not(tmp_path):
    """Each row equals itself fed token by token, which ONNX Runtime does take."""
    new, past = 3, 4
    positions = np.array([[9, 2, 30], [0, 1, 1]])
    case = group_query(2, new, past, pairs=16, positions=positions)
    keys, values, outputs = case.values["in3"], case.values["in4"], []
    for token in range(new):
        step = group_query(2, 1, past + token, pairs=16, positions=positions[:, token : token + 1])
        step.values |= {"in0": case.values["in0"][:, token : token + 1], "in3": keys, "in4": values}
        output, keys, values = step.run_stock(tmp_path).values()
        outputs.append(output)
    case.check(tmp_path, {"y": np.concatenate(outputs, 1), "k": keys, "v": values})


def test_a_score_can_outweigh_a_weak_mask(tmp_path):
    query, keys, values = (np.float32(x).reshape(1, -1, 1) for x in ([200], [1, 100], [3, 7]))
    bias = np.float32([0, -10000]).reshape(1, 1, 1, 2)
    Case("MultiHeadAttention", query, keys, values, None, None, bias, num_heads=1).check(tmp_path, {"y": values[:, 1:]})


def test_a_query_that_sees_no_key_gives_zeros(tmp_path):
    case = group_query(1, 5, bias=np.full((1, 1, 5, 5), -np.inf, np.float32))
    case.check(tmp_path, {"y": np.zeros((1, 5, WIDTH), np.float32)})


def test_half_precision(tmp_path):
    group_query(2, 1, 120, pairs=16).halved().check(tmp_path, tolerance=1e-2)


LENGTHS = (130, 0, 7, 33)
STARTS = ints(0, *np.cumsum(LENGTHS))
REAL = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
OFFSETS = np.argsort(~REAL.ravel(), kind="stable").astype(np.int32).reshape(REAL.shape)


def attend_per_sequence(qkv, bias):
    """`qkv` is [tokens, 3, heads, size]."""
    results = []
    for row, length in enumerate(LENGTHS):
        q, k, v = qkv[STARTS[row] : STARTS[row + 1]].transpose(1, 2, 0, 3)
        weights = np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(SIZE) + bias[row, :, :length, :length])
        results.append((weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(length, WIDTH))
    return {"y": np.concatenate(results).astype(np.float32)}


@pytest.mark.parametrize("layout", ["projected", "separate", "interleaved"])
def test_packed_attention(layout, tmp_path):
    x, weights, bias = floats(sum(LENGTHS), 24), floats(24, 3 * WIDTH) / 8, floats(3 * WIDTH)
    scores = floats(len(LENGTHS), 1, max(LENGTHS), max(LENGTHS))
    qkv = (x @ weights).reshape(-1, 3, HEADS, SIZE)
    op_type, *inputs = {
        "projected": ("PackedAttention", x, weights),
        "separate": ("PackedMultiHeadAttention", *(qkv[:, part].reshape(-1, WIDTH) for part in range(3))),
        "interleaved": ("PackedMultiHeadAttention", qkv.transpose(0, 2, 1, 3), None, None),
    }[layout]
    case = Case(op_type, *inputs, bias, OFFSETS, STARTS, scores, num_heads=HEADS)
    case.check(tmp_path, attend_per_sequence(qkv + bias.reshape(3, HEADS, SIZE), scores))


def test_padding_is_removed_and_restored(tmp_path):
    x = floats(*REAL.shape, 5)
    expected = {"t": x[REAL], "o": OFFSETS, "s": STARTS, "l": ints(max(LENGTHS))}
    Case("RemovePadding", x, ints(*LENGTHS), outputs="tosl").check(tmp_path, expected)
    Case("RestorePadding", x[REAL], OFFSETS).check(tmp_path, {"y": x * REAL[..., None]})


def packed(starts):
    return Case("PackedMultiHeadAttention", floats(170, 1, 3, 4), None, None, None, OFFSETS, starts, num_heads=1)


REFUSED = {
    "seqlens_k holds 9": group_query(1, 1, 4, last_slots=[9]),
    "seqlens_k holds 0": group_query(1, 2, 4, last_slots=[0]),
    "position 400 lies outside": group_query(1, 1, 4, pairs=8, positions=np.array([[400]])),
    "has only 32 channels": group_query(1, 1, pairs=17),
    "attention_bias has the shape": group_query(2, 3, bias=floats(2, 1, 3, 4)),
    "does not split into 7": Case("MultiHeadAttention", *[floats(1, 2, WIDTH)] * 3, num_heads=7),
    "gives row 1 the tokens 130 to 100": packed(ints(0, 130, 100, 137, 170)),
    "gives row 3 the tokens 137 to 171": packed(ints(0, 130, 130, 137, 171)),
    "token_offset holds 2": Case("RestorePadding", floats(1, 4), np.array([[2, 0]], np.int32)),
    "cannot have 4 tokens": Case("RemovePadding", floats(1, 3, 2), ints(4), outputs="tosl"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_inputs_are_named(message, tmp_path):
    case, model = REFUSED[message], tmp_path / "case.onnx"
    inputs = write_inputs(tmp_path / "inputs", case.save(model, case.values))
    assert message in call_run(model, "--inputs", inputs, "--device", "cpu", status=BAD_INPUT).stderr
