"""Products by weights in every format, and mixtures of experts, each with its result in float64.

`check` takes the device, so the same cases judge the CPU and the GPU.
"""

import itertools
import math
import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
ALLOWED_MULTIPLE = 4
EPSILON = 1e-5


def pack(codes, bits):
    """Along the last axis, low bits first."""
    in_byte = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % in_byte)]).astype(np.uint8)
    return sum(codes[..., i::in_byte] << (bits * i) for i in range(in_byte)).astype(np.uint8)


class Writer:
    """A graph, and beside each value a function from (input, rounding) to its elements."""

    def __init__(self, dtype):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.nodes, self.constants, self.formulas = [], [], {"x": lambda x, _: x}

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def floats(self, *shape, spread=1.0, mean=0.0):
        return (mean + spread * self.random.standard_normal(shape)).astype(self.dtype)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        inputs = [i if isinstance(i, str) else "" if i is None else self.constant(i) for i in inputs]
        domain, _, op_type = op_type.rpartition(":")
        self.nodes.append(helper.make_node(op_type, inputs, names, domain=domain and "com.microsoft", **attributes))
        return names if outputs > 1 else names[0]

    def define(self, name, formula, *sources):
        self.formulas[name] = lambda x, rounded: rounded(formula(*(self.formulas[s](x, rounded) for s in sources)))
        return name

    def define_product(self, name, source, weight, round_input=None):
        def formula(x, rounded):
            rows = self.formulas[source](x, rounded)
            return rounded((round_input(rows) if round_input else rows) @ rounded(weight))

        self.formulas[name] = formula
        return name

    def save(self, path, depth, result):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        ports = [
            [helper.make_tensor_value_info(name, element, ["rows", size])]
            for name, size in (("x", depth), (result, None))
        ]
        graph = helper.make_graph(self.nodes, "case", *ports, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def draw_codes(w, shape, bits, size, zeros):
    """Codes, scales, zero points and weights, with blocks along the last axis."""
    blocks = (*shape[:-1], -(-shape[-1] // size))
    codes = w.random.integers(0, 2**bits, shape)
    spread = 4 / 2**bits / math.sqrt(shape[-1])
    scales = w.floats(*blocks, spread=spread / 4, mean=spread)
    points = w.random.integers(2**bits // 4, 2**bits * 3 // 4 + 1, blocks) if zeros else np.full(blocks, 2**bits // 2)
    points = (points + w.random.random(blocks) / 4).astype(w.dtype) if zeros == "float" else points
    each_scale, each_point = (np.repeat(t.astype(np.float64), size, -1)[..., : shape[-1]] for t in (scales, points))
    return codes, scales, points, (codes - each_point) * each_scale


def plain(w, x, depth, columns):
    weight = w.floats(depth, columns, spread=depth**-0.5)
    return w.define_product(w.op("MatMul", x, weight), x, weight.astype(np.float64))


def in_blocks(bits, size, zeros=None, **attributes):
    def product(w, x, depth, columns):
        codes, scales, points, weight = draw_codes(w, (columns, depth), bits, size, zeros)
        stored = pack(np.pad(codes, [(0, 0), (0, -depth % size)]), bits).reshape(columns, -1, size * bits // 8)
        points = points if zeros == "float" else pack(points, bits) if zeros else None
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": size}
        return w.define_product(w.op("ms:MatMulNBits", x, stored, scales, points, **sizes, **attributes), x, weight.T)

    return product


def dequantized(code_type, size=0, zeros=None, transposed=False):
    def product(w, x, depth, columns):
        limits = ml_dtypes.iinfo(code_type)
        codes, scales, points, weight = draw_codes(w, (columns, depth), limits.bits, size or depth, zeros)
        codes, points = ((t + int(limits.min)).astype(code_type) for t in (codes, points))
        tables = [t if transposed else t.T for t in (codes, scales, points)][: 3 if zeros or not limits.min else 2]
        tables = tables if size else [tables[0], *(t.ravel() for t in tables[1:])]
        floats = w.op("DequantizeLinear", *tables, axis=int(bool(size) == transposed), block_size=size)
        return w.define_product(w.op("MatMul", x, w.op("Transpose", floats) if transposed else floats), x, weight.T)

    return product


def round_by_range(x):
    x = x.astype(np.float32)
    low, high = min(x.min(), np.float32(0)), max(x.max(), np.float32(0))
    scale = (high - low) / np.float32(255)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero).astype(np.float64) * scale


def dynamic(code_type, as_one_node=False):
    def product(w, x, depth, columns):
        codes, scales, points, weight = draw_codes(w, (columns, depth), 8, depth, "whole")
        codes, points = ((t + np.iinfo(code_type).min).astype(code_type) for t in (codes.T, points.ravel()))
        if as_one_node:
            result = w.op("ms:DynamicQuantizeMatMul", x, codes, scales.ravel(), points)
        else:
            rows, scale, zero = w.op("DynamicQuantizeLinear", x, outputs=3)
            sums = w.op("Cast", w.op("MatMulInteger", rows, codes, zero, points), to=onnx.TensorProto.FLOAT)
            result = w.op("Mul", sums, w.op("Mul", scale, scales.ravel()))
        return w.define_product(result, x, weight.T, round_by_range)

    return product


FORMATS = {
    "floats": plain,
    "4 bits": in_blocks(4, 32),
    "4 bits in blocks of 16 with zero points": in_blocks(4, 16, "whole"),
    "4 bits in blocks of 128 with float zero points": in_blocks(4, 128, "float"),
    "8 bits": in_blocks(8, 64),
    "8 bits with zero points": in_blocks(8, 32, "whole"),
    "2 bits": in_blocks(2, 32),
    "dequantised int4": dequantized(ml_dtypes.int4, 48),
    "dequantised and transposed uint4": dequantized(ml_dtypes.uint4, 32, "whole", transposed=True),
    "dequantised int8 columns": dequantized(np.int8),
    "dynamic int8": dynamic(np.int8),
    "dynamic uint8 as one node": dynamic(np.uint8, as_one_node=True),
}


def silu(x):
    return x / (1 + np.exp(-x))


def biased(w, product, x, depth, columns):
    y, bias = product(w, x, depth, columns), w.floats(columns)
    return w.define(w.op("Add", y, bias), lambda y: y + bias.astype(np.float64), y)


def gate(w, first, second):
    gated = w.op("Mul", w.op("Mul", first, w.op("Sigmoid", first)), second)
    return w.define(gated, lambda a, b: silu(a) * b, first, second)


def with_residual(w, product, depth, _):
    y = biased(w, product, "x", depth, depth)
    return w.define(w.op("Add", "x", y), np.add, "x", y)


def activated(w, product, depth, columns):
    y = biased(w, product, "x", depth, columns)
    return w.define(w.op("Relu", y), lambda y: np.maximum(y, 0), y)


def normed_and_gated(w, product, depth, columns):
    scale = w.floats(depth, spread=0.2, mean=1)
    x = w.op("RMSNormalization", "x", scale, epsilon=EPSILON)
    w.define(x, lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * scale.astype(np.float64), "x")
    return gate(w, product(w, x, depth, columns), product(w, x, depth, columns))


def gated_by_halves(w, product, depth, columns):
    both = biased(w, product, "x", depth, 2 * columns)
    first, second = w.op("Split", both, outputs=2, axis=-1, num_outputs=2)
    return gate(w, w.define(first, lambda y: y[:, :columns], both), w.define(second, lambda y: y[:, columns:], both))


# each with its depth and columns
FORMS = {
    "residual": (with_residual, 328, 0),
    "odd sizes": (activated, 301, 37),
    "norm and gate": (normed_and_gated, 1088, 1004),
    "halves": (gated_by_halves, 72, 41),
    "gate of whole vectors": (normed_and_gated, 1096, 1000),
    "halves of whole vectors": (gated_by_halves, 72, 40),
    "many columns": (activated, 136, 19001),
    "whole chunks": (with_residual, 1472, 0),
    "many columns of whole chunks": (activated, 256, 9001),
    "many columns of whole vectors": (activated, 1024, 9000),
}


def products(types):
    """A norm before a dynamic quantisation would let its own rounding flip codes."""
    for name, form, dtype in itertools.product(FORMATS, FORMS, types):
        if not name.startswith("dynamic") or (dtype == "fp32" and FORMS[form][0] != normed_and_gated):
            yield name, form, dtype


def write_product(path, name, form, dtype):
    w, (build, depth, columns) = Writer(TYPES[dtype]), FORMS[form]
    result = build(w, FORMATS[name], depth, columns)
    w.save(path, depth, result)
    return w, depth, w.formulas[result]


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": silu,
}
CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
# bits, block size and zero points; whether there are biases; the attributes
MIXTURES = {
    "relu": ((0, 0, None), True, {"activation_type": "relu", "k": 1}),
    "gelu": ((0, 0, None), False, {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1}),
    "third weight": ((0, 0, None), False, {"activation_type": "silu", "k": 3}),
    "interleaved": ((0, 0, None), True, {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, **CLAMPED}),
    "halves": ((0, 0, None), False, {"activation_type": "swiglu", "swiglu_fusion": 2, "k": 8}),
    "4 bits": ((4, 32, None), True, {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 4, **CLAMPED}),
    "4 bits with zero points": ((4, 16, "whole"), False, {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}),
    "8 bits by column": ((8, 0, None), True, {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}),
}
EXPERTS, WIDTH, INNER = 40, 192, 96


def draw_experts(w, coding, has_bias, columns, depth):
    """The inputs for weights, scales, bias and zero points, and the product in float64."""
    (bits, size, zeros), shape = coding, (EXPERTS, columns, depth)
    bias = w.floats(EXPERTS, columns) if has_bias else None
    if bits:
        codes, scales, points, weight = draw_codes(w, shape, bits, size or depth, zeros)
        inputs = pack(codes, bits), scales if size else scales[..., 0], bias, pack(points, bits) if zeros else None
    else:
        inputs = w.floats(*shape, spread=depth**-0.5), None, bias, None
        weight = inputs[0].astype(np.float64)
    shift = bias.astype(np.float64) if has_bias else np.zeros(shape[:2])
    return inputs, lambda x, expert, rounded: rounded(x @ rounded(weight[expert]).T + shift[expert])


def activate(attributes, first, third):
    if attributes["activation_type"] != "swiglu":
        return ACTIVATIONS[attributes["activation_type"]](first) * third
    a, b = (first[:, ::2], first[:, 1::2]) if attributes["swiglu_fusion"] == 1 else np.split(first, 2, -1)
    alpha, limit = attributes.get("activation_alpha", 1), attributes.get("swiglu_limit", np.inf)
    return (
        silu(alpha * np.minimum(a, limit)) / alpha * (np.clip(b, -limit, limit) + attributes.get("activation_beta", 0))
    )


def write_mixture(path, name, dtype):
    """The logits are the first channels of the input, so that no rounding changes a choice."""
    w, (coding, has_bias, attributes) = Writer(TYPES[dtype]), MIXTURES[name]
    # ONNX Runtime's QMoE on the CPU normalises whatever this says.
    attributes = {"normalize_routing_weights": int(coding[0] > 0), **attributes}
    inputs1, fc1 = draw_experts(w, coding, has_bias, INNER * (1 + ("swiglu_fusion" in attributes)), WIDTH)
    inputs2, fc2 = draw_experts(w, coding, has_bias, WIDTH, INNER)
    inputs3, fc3 = draw_experts(w, coding, has_bias, INNER, WIDTH) if name == "third weight" else ((None,) * 4, None)
    logits = w.op("Slice", "x", *np.int64([[0], [EXPERTS], [1]]))
    if coding[0]:
        tables = *inputs1[:3], *inputs2[:3], *inputs3[:3], inputs1[3], inputs2[3]
        blocks = {"block_size": coding[1]} if coding[1] else {}
        result = w.op("ms:QMoE", "x", logits, *tables, expert_weight_bits=coding[0], **blocks, **attributes)
    else:
        result = w.op("ms:MoE", "x", logits, *inputs1[::2], *inputs2[::2], *inputs3[::2], **attributes)
    w.save(path, WIDTH, result)

    def formula(x, rounded):
        chosen = np.argsort(-x[:, :EXPERTS], axis=-1, kind="stable")[:, : attributes["k"]]
        weights, total = np.exp(x[:, :EXPERTS]), np.zeros_like(x)
        counted = np.take_along_axis(weights, chosen, -1) if attributes.get("normalize_routing_weights") else weights
        for expert in range(EXPERTS):
            rows = (chosen == expert).any(-1)
            hidden = activate(attributes, fc1(x[rows], expert, rounded), fc3(x[rows], expert, rounded) if fc3 else 1)
            total[rows] += (weights[:, expert] / counted.sum(-1))[rows, None] * fc2(rounded(hidden), expert, rounded)
        return rounded(total)

    return w, WIDTH, formula


def check(onnx_fuse, path, written, device, row_counts):
    """Each error is within a few times that of rounding every value and weight to the model's type."""
    w, depth, formula = written
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(lacks|no fast kernel)")
        warnings.filterwarnings("ignore", ".*tensor cores idle")
        session = onnx_fuse.InferenceSession(path, device=device)
        for rows in row_counts:
            x = w.floats(rows, depth)
            exact = formula(x.astype(np.float64), lambda y: y)
            usual = np.abs(formula(x.astype(np.float64), lambda y: y.astype(w.dtype).astype(np.float64)) - exact)
            errors = np.abs(session.run(None, {"x": x})[0].astype(np.float64) - exact)
            # Sums in float32 err more than one rounding to it does.
            multiple = ALLOWED_MULTIPLE * (math.sqrt(depth) if w.dtype == np.float32 else 1)
            assert errors.max() <= multiple * usual.max(), rows
            assert errors.mean() <= multiple * usual.mean(), rows
