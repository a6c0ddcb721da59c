"""Blocks whose tokens are not one plain sequence: streams, blocks, a prefix, a latent or fixed-size cache."""

from typing import NamedTuple

import numpy as np
import onnx

from spellings import norms
from spellings.writer import BOOL, END, FLOAT, INT64, Writer

WIDTH, HEADS, HEAD_SIZE = 24, 4, 8
PAIRS = HEAD_SIZE // 2
PREFIX, BLOCK, SLOTS = 2, 4, 16


class Layout(NamedTuple):
    model: onnx.ModelProto
    feeds: list
    twist: str | None
    products: int  # with a weight, once the projections are joined


def project(w, x, heads=HEADS):
    """[batch, tokens, heads, HEAD_SIZE]"""
    y = w.linear(x, w.weight(WIDTH, heads * HEAD_SIZE), None, (w.size(x, 0), w.size(x, 1)))
    return w.op("Reshape", y, [0, 0, heads, HEAD_SIZE])


def attend(w, q, k, v, bias=None, rank=4):
    """Each is [..., tokens, HEAD_SIZE]."""
    scores = w.times(w.op("MatMul", q, w.transpose(k, *range(rank - 2), rank - 1, rank - 2)), HEAD_SIZE**-0.5)
    return w.op("MatMul", w.op("Softmax", w.add(scores, bias) if bias else scores, axis=-1), v)


def attend_by_token(w, q, k, v, bias=None):
    context = attend(w, *(w.transpose(x, 0, 2, 1, 3) for x in (q, k, v)), bias)
    w.output("result", w.transpose(context, 0, 2, 1, 3), None, None, HEADS, HEAD_SIZE)


def tokens(w, name, *lengths):
    return {name: w.weight(*lengths, WIDTH, spread=1)}


def two_streams(w):
    streams = [w.input(name, FLOAT, "batch", f"{name}_length", WIDTH) for name in ("text", "image")]
    has_norms, joined = w.chance(0.5), []
    for role in "qkv":
        parts = [project(w, x) for x in streams]
        if has_norms and role != "v":
            parts = [norms.rms_norm(w, part, HEAD_SIZE, rank=4) for part in parts]
        joined.append(w.concat(1, *(parts[::-1] if role == "v" and w.twisted("values in another order") else parts)))
    attend_by_token(w, *joined)
    return [tokens(w, "text", batch, 3) | tokens(w, "image", batch, 6) for batch in (1, 2)], len(streams)


def rotated_after_a_prefix(w):
    x, grid = w.input("x", FLOAT, "batch", "length", WIDTH), w.input("grid", FLOAT, "patches", 2)
    angles = w.op("Reshape", w.mul(w.unsqueeze(grid, 2), w.constant(w.weight(PAIRS // 2))), [-1, 1, PAIRS])
    cos, sin = (w.op(wave, w.concat(-1, angles, angles)) for wave in ("Cos", "Sin"))
    prefix = w.op("Sub", w.size(x, 1), w.size(grid, 0)) if w.chance(0.5) else PREFIX

    def rotate(y):
        kept, patches = w.slice(y, 1, 0, prefix), w.slice(y, 1, prefix, END)
        other = w.slice(y, 1, 0, w.size(grid, 0)) if w.twisted("turned copy of other tokens") else patches
        first, second = w.split(other, -1, PAIRS, PAIRS)
        return w.concat(1, kept, w.add(w.mul(patches, cos), w.mul(w.concat(-1, w.negate(second), first), sin)))

    attend_by_token(w, rotate(project(w, x)), rotate(project(w, x)), project(w, x))
    return [tokens(w, "x", batch, PREFIX + n) | {"grid": w.weight(n, 2, spread=4)} for batch, n in ((1, 4), (2, 9))], 1


def blocks_on_their_own_axis(w):
    x, mask = w.input("x", FLOAT, "batch", "length", WIDTH), w.input("mask", INT64, "batch", "length")
    order = w.pick("order", (0, 1, 3, 2, 4), (0, 3, 1, 2, 4))
    q, k, v = (w.op("Reshape", project(w, x), [0, -1, BLOCK, HEADS, HEAD_SIZE]) for _ in range(3))
    if w.twisted("keys of the first block"):
        k = w.slice(k, 1, 0, 1)
    biases = {
        "by head": lambda: w.constant(w.weight(1, 1, BLOCK, HEADS, BLOCK, spread=1)),
        "by row": lambda: w.op("Reshape", w.cast(w.slice(mask, 1, 0, BLOCK), FLOAT), [0, 1, 1, 1, BLOCK]),
        "mask": lambda: w.op("Where", w.cast(w.op("Reshape", mask, [0, -1, 1, 1, BLOCK]), BOOL), 0.0, -1e10),
        "none": lambda: None,
    }
    bias = biases[w.pick("bias", *biases)]()
    q, k, v, bias = (y and w.transpose(y, *order) for y in (q, k, v, bias))
    context = w.transpose(attend(w, q, k, v, bias, rank=5), *np.argsort(order).tolist())
    w.output("result", w.op("Reshape", context, [0, -1, HEADS, HEAD_SIZE]), None, None, HEADS, HEAD_SIZE)
    sizes = ((1, BLOCK), (3, 3 * BLOCK))
    masks = [np.arange(length) < length - 3 * np.arange(batch)[:, None] for batch, length in sizes]
    # The mask goes into a sum too, so that it marks no padding and every result counts.
    w.output("weighted", w.mul(w.unsqueeze(w.cast(mask, FLOAT), 2), w.constant(w.weight(WIDTH))), None, None, WIDTH)
    return [tokens(w, "x", *mask.shape) | {"mask": mask.astype(np.int64)} for mask in masks], 1


def fixed_size_cache(w):
    w.opset, kv_heads = 24, w.pick("key heads", 1, 2, HEADS)
    x = w.input("x", FLOAT, "batch", "length", WIDTH)
    starts, lengths = (w.input(name, INT64, "batch") for name in ("starts", "lengths"))
    by_head = w.chance(0.5)
    sizes = (kv_heads, SLOTS, HEAD_SIZE) if by_head else (SLOTS, kv_heads * HEAD_SIZE)

    def arrange(y):
        return w.transpose(y, 0, 2, 1, 3) if by_head else w.op("Reshape", y, [0, 0, -1])

    caches = []
    for name in ("keys", "values"):
        past = w.input(name, FLOAT, "batch", *sizes)
        caches.append(w.op("TensorScatter", past, arrange(project(w, x, kv_heads)), starts))
        w.output(f"new_{name}", caches[-1], "batch", *sizes)
    heads = {} if by_head else {"q_num_heads": HEADS, "kv_num_heads": kv_heads}
    lengths = w.op("Sub", lengths, 1) if w.twisted("last key not valid") else lengths
    is_causal = int(w.chance(0.7) and not w.twist)
    context = w.op("Attention", arrange(project(w, x)), *caches, "", "", "", lengths, is_causal=is_causal, **heads)
    w.output("result", context, *[None] * (len(sizes) + 1))
    feeds = []
    for new, first in ((5, [0]), (1, [7, 2]), (4, [12, 0, 3])):
        feed = {name: w.weight(len(first), *sizes, spread=1) for name in ("keys", "values")}
        feeds.append(
            feed | tokens(w, "x", len(first), new) | {"starts": np.array(first), "lengths": np.add(first, new)}
        )
    return feeds, 1


def latent_keys(w):
    """Only the last channels turn, and the keys' come from one head. Both are put together as DeepSeek's are."""
    x, angles = w.input("x", FLOAT, "batch", "length", WIDTH), w.input("angles", FLOAT, "length", PAIRS)
    cos, sin = (w.op(wave, angles) for wave in ("Cos", "Sin"))
    q, q_turning, k, v = (w.transpose(project(w, x), 0, 2, 1, 3) for _ in range(4))

    def rotate(y):
        first, second = w.split(y, -1, PAIRS, PAIRS)
        return w.add(w.mul(first, cos), w.mul(w.negate(second), sin)), w.add(w.mul(second, cos), w.mul(first, sin))

    halves = rotate(q_turning)
    q = w.concat(-1, q, *(halves if w.pick("queries", "flat", "flat", "nested") == "flat" else [w.concat(-1, *halves)]))
    shared = w.concat(-1, *rotate(w.transpose(project(w, x, 1), 0, 2, 1, 3)))
    keys = w.op("ConstantOfShape", w.op("Shape", q))
    parts = [(0, k), (HEAD_SIZE - 3 * w.twisted("parts overlap"), w.op("Expand", shared, [1, HEADS, 1, 1]))]
    for first, part in parts[:: w.pick("assigned first", 1, -1)]:
        keys = w.assign(keys, 4, 3, range(first, first + HEAD_SIZE), part)
    w.output("result", attend(w, q, keys, v), None, HEADS, None, HEAD_SIZE)
    return [tokens(w, "x", b, n) | {"angles": w.weight(n, PAIRS, spread=4)} for b, n in ((1, 1), (2, 7))], 2


def two_streams_of_values(w):
    x = w.input("x", FLOAT, "batch", "length", WIDTH)
    q, k, first, second = (w.transpose(project(w, x), 0, 2, 1, 3) for _ in range(4))
    weights = w.op("Softmax", w.op("MatMul", q, w.transpose(k, 0, 1, 3, 2)), axis=-1)
    earlier = w.op("MatMul", weights, first)
    second = w.add(second, earlier) if w.twisted("values from the first result") else second
    for name, result in (("result", w.op("Tanh", earlier)), ("other", w.op("MatMul", weights, second))):
        w.output(name, result, None, HEADS, None, HEAD_SIZE)
    return [tokens(w, "x", batch, length) for batch, length in ((1, 1), (2, 7))], 1


LAYOUTS = {
    two_streams_of_values: "values from the first result",
    latent_keys: "parts overlap",
    two_streams: "values in another order",
    rotated_after_a_prefix: "turned copy of other tokens",
    blocks_on_their_own_axis: "keys of the first block",
    fixed_size_cache: "last key not valid",
}


def make_layout(seed):
    """Every layout comes up in turn, and one time in four with its change of meaning."""
    turn, kind = divmod(seed, len(LAYOUTS))
    write, twist = list(LAYOUTS.items())[kind]
    w = Writer(f"{seed} layout", twist if turn % 4 == 3 else None)
    feeds, products = write(w)
    return Layout(w.model(), feeds, w.twist, products)
