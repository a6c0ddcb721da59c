"""One attention block, from its projections to its merged heads."""

import numpy as np

from spellings import norms
from spellings.meaning import HEADS_FIRST
from spellings.weights import Weights
from spellings.writer import BOOL, FLOAT

TWISTS = (
    "heads interleaved",
    "kv heads tiled",
    "heads merged out of order",
    "heads merged without a transpose",
    "scale for each head",
    "scale for each query",
    "scale for each key",
    "negative scale",
    "zero scale",
    "scale after the mask",
    "softcap after the mask",
    "softcap halves differ",
    "cache appended in front",
    "cache holds unrotated keys",
    "cache holds scaled keys",
    "past values read as keys",
    "past is ignored",
    "values rotated",
    "bias after rotary",
    "queries are an output",
    "keys from another source",
)


class Attention:
    def __init__(self, w, meaning, inputs, masks, rotary):
        self.w, self.meaning, self.inputs, self.masks, self.rotary = w, meaning, inputs, masks, rotary

    def project_once(self, x, columns):
        w, meaning = self.w, self.meaning
        weight = w.weight(meaning.width, columns, spread=meaning.width**-0.5)
        return w.linear(x, weight, w.weight(columns) if meaning.projection_bias else None, self.inputs.token_sizes(x))

    def project_into_heads(self, x, heads, size):
        w, width = self.w, self.meaning.width
        letters = w.pick("stacked weight", "whd", "whd", "hdw", "wdh")
        sizes = {"w": width, "h": heads, "d": size}
        weight = w.weight(*(sizes[letter] for letter in letters), spread=width**-0.5)
        y = w.op("Einsum", x, weight, equation=f"bsw,{letters}->bshd")
        return w.add(y, w.constant(w.weight(heads, size))) if self.meaning.projection_bias else y

    def split_heads(self, x, heads, size=None):
        w, size = self.w, size or self.meaning.head_size
        sizes = self.inputs.token_sizes(x)
        if w.twisted("heads interleaved"):
            return w.transpose(w.reshape(x, *sizes, size, heads, kept=2), 0, 1, 3, 2)
        return w.reshape(w.noise(x), *sizes, heads, size, kept=2)

    def project(self, x):
        """Q, K and V as [batch, new, heads, head size]."""
        w, meaning, size = self.w, self.meaning, self.meaning.head_size
        counts = (meaning.heads, meaning.kv_heads, meaning.kv_heads)
        key_source = w.op("Tanh", x) if w.twisted("keys from another source") else x
        joinings = ("joined", "joined heads", "joined in groups") * (key_source == x and meaning.value_size == size)
        way = w.pick("projections", "separate", "separate", w.since(12, "Einsum"), *joinings)
        parts = zip((x, key_source, x), counts, (size, size, meaning.value_size), strict=True)
        if way == "Einsum":
            return [self.project_into_heads(*part) for part in parts]
        if way == "separate":
            return [self.split_heads(self.project_once(y, heads * each), heads, each) for y, heads, each in parts]
        joined = self.project_once(x, sum(counts) * size)
        order = w.random.sample(range(3), 3)
        if way == "joined":
            parts = w.split(joined, -1, *(counts[part] * size for part in order))
            return [self.split_heads(parts[order.index(part)], counts[part]) for part in range(3)]
        if way == "joined heads":
            parts = w.split(self.split_heads(joined, sum(counts)), 2, *(counts[part] for part in order))
            return [parts[order.index(part)] for part in range(3)]
        group, sizes = meaning.heads // meaning.kv_heads, self.inputs.token_sizes(x)
        parts = w.split(w.reshape(joined, *sizes, meaning.kv_heads, group + 2, size, kept=2), 3, group, 1, 1)
        return [w.reshape(part, *sizes, count, size, kept=2) for part, count in zip(parts, counts, strict=True)]

    def place(self, x, role):
        """Norms and rotates, and puts the heads before the tokens."""
        w, meaning = self.w, self.meaning
        steps = ["norm"] * (meaning.head_norms and role != "value")
        if self.rotary and (
            role != "value" or (meaning.value_size == meaning.head_size and w.twisted("values rotated"))
        ):
            steps.append("rotary")
        steps.insert(w.random.randint(0, len(steps)), "transpose")
        head_axis, unrotated = 2, None
        for step in steps:
            if step == "norm":
                x = norms.rms_norm(w, x, meaning.head_size, rank=4)
            elif step == "rotary":
                unrotated = x if head_axis == 1 else w.transpose(x, 0, 2, 1, 3)
                x = self.rotary.apply(x, role == "key", head_axis)
                x = w.add(x, w.constant(w.weight(meaning.head_size))) if w.twisted("bias after rotary") else x
            else:
                x, head_axis = w.transpose(x, 0, 2, 1, 3), 1
        return w.noise(x), unrotated

    def reorder_cache(self, x):
        """Each order in use is its own inverse."""
        order = self.meaning.cache_order
        return x if order == HEADS_FIRST else self.w.transpose(x, *order)

    def append(self, layer, kind, new):
        w, meaning = self.w, self.meaning
        new, axis = self.reorder_cache(new), meaning.cache_order.index(2)
        if not meaning.cache:
            return new
        as_keys = meaning.head_size == meaning.value_size and w.twisted("past values read as keys")
        past = self.inputs.past[layer][kind == "value" or as_keys]
        parts = (new, past) if w.twisted("cache appended in front") else (past, new)
        return w.concat(w.random.choice((axis, axis - 4)), *parts)

    def join_cache(self, layer, kind, new, unrotated):
        w = self.w
        present = joined = self.append(layer, kind, new)
        if unrotated and w.twisted("cache holds unrotated keys"):
            present = self.append(layer, kind, unrotated)
        if kind == "key" and w.twisted("cache holds scaled keys"):
            present = w.mul(joined, 0.5)
        w.output(f"present.{layer}.{kind}", present, *self.inputs.cache_dims(kind, self.inputs.total_dim))
        if self.meaning.cache and w.twisted("past is ignored"):
            return w.concat(2, w.mul(self.reorder_cache(self.inputs.past[layer][kind == "value"]), 0.0), new)
        return self.reorder_cache(joined)

    def repeat_heads(self, x, size):
        w, meaning = self.w, self.meaning
        group = meaning.heads // meaning.kv_heads
        if group == 1:
            return x
        if w.twisted("kv heads tiled"):
            return w.op("Tile", x, [1, group, 1, 1])
        way = w.pick(
            "repeat", "Expand", "Expand", "Tile", "Concat", "Gather", "broadcast" if meaning.kv_heads == 1 else None
        )
        if way == "broadcast":
            return x
        if way == "Gather":
            return w.op("Gather", x, np.arange(meaning.heads) // group, axis=1)
        batch, keys, single = w.size(x, 0), w.size(x, 2), w.unsqueeze(x, 2)
        if way == "Expand":
            copies = w.op("Expand", single, w.shape(batch, meaning.kv_heads, group, keys, size))
        else:
            copies = w.op("Tile", single, [1, 1, group, 1, 1]) if way == "Tile" else w.concat(2, *[single] * group)
        return w.reshape(copies, batch, meaning.heads, keys, size, kept=1)

    def multiply(self, a, b, equation):
        """a [batch, heads, rows, inner] by b, which holds the keys or the values."""
        w, heads = self.w, self.meaning.heads
        whole = self.meaning.kv_heads > 1 or heads == 1
        way = w.pick("batched product", *["MatMul"] * 6, *(("three axes", w.since(12, "Einsum")) if whole else ()))
        if way == "Einsum":
            return w.op("Einsum", a, b, equation=equation)
        if equation.endswith("k"):
            b = w.transpose(b, 0, 1, 3, 2)
        if way == "MatMul":
            return w.op("MatMul", a, b)
        flat = [w.op("Reshape", x, w.shape(-1, w.size(x, 2), w.size(x, 3))) for x in (a, b)]
        return w.reshape(w.op("MatMul", *flat), w.size(a, 0), heads, w.size(a, 2), w.size(b, 3))

    def scaled_scores(self, q, k):
        w, scale = self.w, self.meaning.scale
        way = w.pick("scale", "scores", "scores", "queries", "keys", "both")
        if way in ("queries", "both"):
            q = w.times(q, scale if way == "queries" else scale**0.5)
        if way in ("keys", "both"):
            k = w.times(k, scale if way == "keys" else scale**0.5)
        scores = self.multiply(q, k, "bhqd,bhkd->bhqk")
        if w.twisted("scale for each head"):
            scores = w.mul(scores, w.constant(w.weight(self.meaning.heads, 1, 1, mean=1)))
        for twist, axis, spread in (("scale for each query", 2, (1,)), ("scale for each key", 3, (0,))):
            if w.twisted(twist):
                factors = w.add(w.cast(w.range(0, w.size(scores, axis)), FLOAT), 1.0)
                scores = w.op("Div", scores, w.unsqueeze(factors, *spread))
        if w.twisted("negative scale") or w.twisted("zero scale"):
            scores = w.mul(scores, 0.0 if w.twisted("zero scale") else -1.0)
        return w.noise(w.times(scores, scale) if way == "scores" else scores)

    def cap(self, scores):
        w, cap = self.w, self.meaning.softcap
        return w.times(w.op("Tanh", w.times(scores, 1 / cap)), cap * (0.5 if w.twisted("softcap halves differ") else 1))

    def weigh(self, weights, values):
        w = self.w
        if w.pick("weights", *["on the left"] * 9, "on the right") == "on the left":
            return self.multiply(weights, values, "bhqk,bhkd->bhqd")
        turned = [w.transpose(x, 0, 1, 3, 2) for x in (values, weights)]
        return w.transpose(w.op("MatMul", *turned), 0, 1, 3, 2)

    def attend(self, q, k, v):
        w, scores = self.w, self.scaled_scores(q, k)
        weights = Weights(w, self.meaning, self.inputs, self.masks.conditions)
        caps_late = self.meaning.softcap and w.twisted("softcap after the mask")
        scores = self.cap(scores) if self.meaning.softcap and not caps_late else scores
        scores = self.masks.add_bias(scores) if weights.masks_later else self.masks.apply(scores)
        scores = self.cap(scores) if caps_late else scores
        scores = w.mul(scores, 1e-4) if w.twisted("scale after the mask") else scores
        return weights.apply(scores, v, self.weigh)

    def merge_heads(self, x, sizes):
        w = self.w
        if not w.twisted("heads merged without a transpose"):
            x = w.transpose(x, *((0, 2, 3, 1) if w.twisted("heads merged out of order") else (0, 2, 1, 3)))
        return w.reshape(x, *sizes, self.meaning.heads * self.meaning.value_size, kept=1)

    def across(self, x):
        """Attention to an encoder's states."""
        w, meaning, source = self.w, self.meaning, self.inputs.source
        sizes = (w.size(source, 0), w.size(source, 1))
        q = self.split_heads(self.project_once(x, meaning.heads * meaning.head_size), meaning.heads)
        keys_and_values = []
        for size in (meaning.head_size, meaning.value_size):
            weight = w.weight(meaning.width, meaning.kv_heads * size, spread=meaning.width**-0.5)
            heads = w.reshape(w.linear(source, weight, None, sizes), *sizes, meaning.kv_heads, size, kept=2)
            keys_and_values.append(self.repeat_heads(w.transpose(heads, 0, 2, 1, 3), size))
        k, v = keys_and_values
        bias = self.masks.as_bias(w.cast(w.unsqueeze(self.inputs.source_mask, 1, 2), BOOL))
        scores = w.add(self.scaled_scores(w.transpose(q, 0, 2, 1, 3), k), bias)
        context = Weights(w, meaning, self.inputs, may_sink=False).apply(scores, v, self.weigh)
        return self.merge_heads(context, self.inputs.token_sizes(x))

    def standard_operator(self, q, k, v):
        """Opset 23's Attention, whose mask ONNX Runtime wants in full."""
        w, meaning, masks = self.w, self.meaning, self.masks
        batch, new = self.inputs.token_sizes()
        zeros = w.op("ConstantOfShape", w.shape(batch, 1, new, self.inputs.total))
        mask = masks.apply(zeros, are_scores=False)
        if len(masks.conditions) == 1 and not meaning.bias and w.chance(0.5):
            mask = w.op("Expand", masks.conditions[0], w.op("Shape", zeros))
        return w.op("Attention", q, k, v, mask, scale=meaning.scale, softcap=meaning.softcap)

    def apply(self, x, layer):
        w, meaning = self.w, self.meaning
        projected = zip(self.project(x), ("query", "key", "value"), strict=True)
        (q, _), (k, unrotated), (v, _) = [self.place(part, role) for part, role in projected]
        if meaning.presents:
            k, v = self.join_cache(layer, "key", k, unrotated), self.join_cache(layer, "value", v, None)
        # Where a query sees no key, ONNX Runtime's Attention departs from the schema, and so cannot be the judge.
        has_operator = w.opset >= 23 and not w.keeps_dead_rows and not meaning.sink
        if has_operator and w.pick("attention", "operator", "spelled out") == "operator":
            return self.merge_heads(self.standard_operator(q, k, v), self.inputs.token_sizes(x))
        if w.twisted("queries are an output"):
            w.output(f"inner.{layer}", w.transpose(q, 0, 2, 1, 3), *self.inputs.token_dims, meaning.heads, None)
        context = self.attend(q, self.repeat_heads(k, meaning.head_size), self.repeat_heads(v, meaning.value_size))
        return self.merge_heads(context, self.inputs.token_sizes(x))
