"""Small decoders with one twist each, and the tokens that ONNX Runtime gives a prompt alone."""

import ctypes
import re
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from programs import BUILD, run_session, stock_session

ctypes.CDLL(BUILD / "lib" / "libonnxfuse.so.0")  # the package then finds it by its name

import onnx_fuse  # noqa: E402

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, LAYERS, SLOTS = 40, 32, 2, 16, 2, 24
PAGE, VALUE_SIZE = 96, 12
HEAD_COUNTS = f"q_num_heads={HEADS}, kv_num_heads={HEADS}"
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "boundary": 110,
    "at_0": [0],
    "at_1": [1],
    "at_2": [2],
    "before_1": [-1],
    "before_2": [-2],
    "far": [2**62],
    "middle": [1, 2],
    "ones": [1, 1],
    "shift": [0, 1, 0, 0, -1, 0],
    "by_heads": [0, 0, HEADS, HEAD_SIZE],
    "nothing": np.float32(0),
    "half": np.float32(0.5),
    "penalty": np.float32(-1e9),
    "short": np.float32(0.6) ** np.arange(HEAD_SIZE // 2, dtype=np.float32),
    "long": np.float32(0.3) ** np.arange(HEAD_SIZE // 2, dtype=np.float32),
}


@dataclass
class Decoder:
    """Each text is part of the graph, in ONNX's own syntax."""

    ports: str = "int64[b,t] attention_mask, int64[b,s] position_ids"
    positions: str = "positions = Identity(position_ids) frequencies = Identity(short)"
    hidden: str = "is_real = Cast<to=9>(attention_mask)"
    twist: str = "x0 = Identity(embedded)"
    causal: int = 1
    head: str = "logits = MatMul(last, w_logits)"
    outputs: str = f"float[b,s,{VOCABULARY}] logits"
    slots: str = "p"
    names: dict[str, str] = field(default_factory=dict)

    def attention(self, n):
        return f"""a{n}, present_{n}_key, present_{n}_value = Attention<{HEAD_COUNTS}, is_causal={self.causal}>(
            turned_q{n}, turned_k{n}, v{n}, bias, past_{n}_key, past_{n}_value)"""

    def cache_ports(self, prefix, slots):
        parts = [f"{prefix}_{n}_{part}" for n in range(LAYERS) for part in ("key", "value")]
        return ", ".join(f"float[b,{HEADS},{slots},{HEAD_SIZE}] {name}" for name in parts)

    def bias(self):
        return f"""{self.hidden} row = Where(is_real, nothing, penalty) rows = Unsqueeze(row, middle)
            bias_shape = Concat<axis=0>(ones, count, at_1) bias = Expand(rows, bias_shape)"""

    def layer(self, n):
        return f"""n{n} = RMSNormalization(x{n}, w_norm)
            q{n} = MatMul(n{n}, w_q{n}) k{n} = MatMul(n{n}, w_k{n}) v{n} = MatMul(n{n}, w_v{n})
            turned_q{n} = RotaryEmbedding<num_heads={HEADS}>(q{n}, cos, sin)
            turned_k{n} = RotaryEmbedding<num_heads={HEADS}>(k{n}, cos, sin)
            {self.attention(n)}
            o{n} = MatMul(a{n}, w_o{n}) x{n + 1} = Add(x{n}, o{n})"""

    def body(self):
        return f"""count = Shape<start=1, end=2>(input_ids) embedded = Gather(w_table, input_ids)
            {self.positions}
            real_positions = Cast<to=1>(positions) column = Unsqueeze(real_positions, at_2)
            angles = Mul(column, frequencies) cos = Cos(angles) sin = Sin(angles)
            {self.bias()} {self.twist} {" ".join(map(self.layer, range(LAYERS)))}
            last = RMSNormalization(x{LAYERS}, w_norm) {self.head}"""

    def save(self, path, **weights):
        total = "total" if self.slots == "p" else self.slots
        inputs = f"int64[b,s] input_ids, {self.ports}, {self.cache_ports('past', self.slots)}"
        outputs = f"{self.outputs}, {self.cache_ports('present', total)}"
        return save_text(path, inputs, outputs, self.body(), self.names, weights)


def weight_named(name):
    shapes = {"w_table": (VOCABULARY, WIDTH), "w_logits": (WIDTH, VOCABULARY), "w_norm": (WIDTH,)}
    values = np.random.default_rng(list(name.encode())).standard_normal(shapes.get(name, (WIDTH, WIDTH)), np.float32)
    return 1 + values / 8 if name == "w_norm" else values if name == "w_table" else values / 4


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def save_text(path, inputs, outputs, body, names=None, weights=None):
    """Every name that starts with w_ is a weight."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> g ({inputs}) => ({outputs}) {{{body}}}')
    read = {name for node in all_nodes(model.graph) for name in node.input}
    known = CONSTANTS | {name: weight_named(name) for name in read if name.startswith("w_")} | (weights or {})
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in sorted(known.items()) if name in read
    )
    for port in (*model.graph.input, *model.graph.output):
        port.name = (names or {}).get(port.name, port.name)
    for node in model.graph.node:
        for ends in (node.input, node.output):
            ends[:] = [(names or {}).get(name, name) for name in ends]
    onnx.save(model, path)
    return path


class StaticDecoder(Decoder):
    def __init__(self):
        super().__init__(ports="int64[b,s] position_ids, int64[b] first, int64[b] valid", slots=str(SLOTS))

    def bias(self):
        return ""

    def attention(self, n):
        def by_heads(name):
            return f"r_{name} = Reshape({name}, by_heads) h_{name} = Transpose<perm=[0,2,1,3]>(r_{name})"

        return f"""{by_heads(f"turned_q{n}")} {by_heads(f"turned_k{n}")} {by_heads(f"v{n}")}
            present_{n}_key = TensorScatter(past_{n}_key, h_turned_k{n}, first)
            present_{n}_value = TensorScatter(past_{n}_value, h_v{n}, first)
            h{n} = Attention<is_causal=1>(h_turned_q{n}, present_{n}_key, present_{n}_value, , , , valid)
            t{n} = Transpose<perm=[0,2,1,3]>(h{n}) s{n} = Shape(x{n}) a{n} = Reshape(t{n}, s{n})"""


class LatentDecoder(Decoder):
    """Its values are smaller than its keys, and two query heads share each key head."""

    def cache_ports(self, prefix, slots):
        ports = super().cache_ports(prefix, slots)
        return re.sub(rf"{HEAD_SIZE}(\] \w+_value)", rf"{VALUE_SIZE}\1", ports)

    def layer(self, n):
        text = super().layer(n).replace(f"q_num_heads={HEADS}", f"q_num_heads={2 * HEADS}")
        return text.replace(f"<num_heads={HEADS}>(q", f"<num_heads={2 * HEADS}>(q")

    def save(self, path):
        random = np.random.default_rng(0)
        parts = {"q": (WIDTH, 2 * WIDTH), "v": (WIDTH, HEADS * VALUE_SIZE), "o": (2 * HEADS * VALUE_SIZE, WIDTH)}
        shapes = {f"w_{part}{n}": shape for part, shape in parts.items() for n in range(LAYERS)}
        weights = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
        return super().save(path, **weights)


def with_state(port, output, twist):
    return Decoder(
        ports=f"{Decoder.ports}, {port}",
        outputs=f"{Decoder.outputs}, {output}",
        twist=f"{twist} x0 = Add(embedded, more)",
    )


def with_addend(text):
    return Decoder(twist=f"{text} x0 = Add(embedded, more)")


# A text gives the same however it is cut into runs.
SPLITTABLE = {
    "plain": Decoder(),
    "positions from the mask": Decoder(
        ports="int64[b,t] attention_mask",
        positions="""sums = CumSum(attention_mask, one) slots = Sub(sums, one) back = Neg(count)
            positions = Slice(slots, back, far, at_1) frequencies = Identity(short)""",
    ),
    "last logits only": Decoder(
        head="end = Slice(last, before_1, far, at_1) logits = MatMul(end, w_logits)",
        outputs=f"float[b,1,{VOCABULARY}] logits",
    ),
}
WHOLE = {
    "frequencies by the length": Decoder(
        positions="""positions = Identity(position_ids) furthest = ReduceMax<keepdims=0>(position_ids)
            is_long = Greater(furthest, boundary) frequencies = Where(is_long, long, short)"""
    ),
    "a scale by the length": with_addend(
        "slots = Shape<start=1>(attention_mask) l = Cast<to=1>(slots) wave = Sin(l) more = Mul(embedded, wave)"
    ),
    "positions from the run's start": Decoder(
        positions="""start = Slice(position_ids, at_0, at_1, at_1) positions = Sub(position_ids, start)
            frequencies = Identity(short)"""
    ),
    "a prompt that sees all of itself": Decoder(causal=0),
    "the mean of a run": with_addend("more = ReduceMean(embedded, at_1)"),
    "the last token of a run": with_addend("more = Slice(embedded, before_1, far, at_1)"),
    "the token before": with_addend("more = Pad(embedded, shift)"),
    "a triangle": with_addend("more = Trilu(embedded)"),
    "a convolution's state": with_state(
        f"float[b,2,{WIDTH}] earlier",
        f"float[b,2,{WIDTH}] later",
        """joined = Concat<axis=1>(earlier, embedded) later = Slice(joined, before_2, far, at_1)
            more = Slice(joined, at_0, before_2, at_1)""",
    ),
    "a recurrent state": with_state(
        f"float[b,1,{WIDTH}] past_sum",
        f"float[b,1,{WIDTH}] present_sum",
        "more = Mul(past_sum, half) news = ReduceMean(embedded, at_1) present_sum = Add(more, news)",
    ),
}
CONTINUED_BY = {"earlier": "later"}


def open_session(path, **options):
    return onnx_fuse.InferenceSession(path, device="cpu", threads=2, **options)


def empty_state(port):
    return np.zeros([1, *(size if isinstance(size, int) else 0 for size in port.shape[1:])], np.float32)


def lone_logits(path, prompt, steps, choose=np.argmax):
    """The prompt in one run, and then a token at a time. Gives the new tokens, and the logits before each."""
    session, text, rows, held = stock_session(path), list(prompt), [], 0
    states = {port.name: empty_state(port) for port in session.get_inputs() if port.type == "tensor(float)"}
    for _ in range(steps):
        known = {
            "input_ids": [text[held:]],
            "attention_mask": [[1] * len(text)],
            "position_ids": [range(held, len(text))],
            "first": [held],
            "valid": [len(text)],
        }
        feed = {port.name: np.array(known[port.name]) for port in session.get_inputs() if port.name in known}
        results = run_session(session, feed | states)
        states = {name: results[CONTINUED_BY.get(name, name.replace("past", "present"))] for name in states}
        rows.append(results["logits"][0, -1].astype(np.float64))
        held = len(text)
        text.append(int(choose(rows[-1])))
    return text[len(prompt) :], np.array(rows)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def random_text(seed, length):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()
