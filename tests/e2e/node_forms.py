"""Bends valid nodes into odd forms, and holds onnx-run and onnx-fuse against ONNX Runtime wherever that runs one."""

import copy
import faulthandler
import multiprocessing
import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, helper, numpy_helper
from single_nodes import MICROSOFT, floats, ints

from node_cases import NUMBERS, all_cases, as_array, operator_table, port_types
from programs import FATAL_MESSAGES_ONLY, call_fuse, call_run, read_outputs, write_inputs

OLDEST_OPSET, NEWEST_OPSET, IR_VERSION = 7, 26, 11
MOST_ELEMENTS = 3000
SECONDS_FOR_ONE = 10
TYPES = [
    np.float32,
    np.float16,
    np.float64,
    np.int8,
    np.uint8,
    np.int16,
    np.int32,
    np.int64,
    np.uint32,
    np.uint64,
    bool,
]


@dataclass
class Form:
    op_type: str
    inputs: list  # None for one left out
    attributes: dict
    outputs: list  # whether each is wanted
    opset: int = 23
    domain: str = ""

    def __str__(self):
        shown = [x if x is None else f"{x.dtype}{list(x.shape)}{x.tolist() if x.size < 9 else ''}" for x in self.inputs]
        return f"{self.op_type}-{self.opset} {shown} {self.attributes} -> {self.outputs}"

    def model(self, fed):
        """The first `fed` inputs have dynamic sizes, and the rest are weights."""
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        given = {name: x for name, x in zip(names, self.inputs, strict=True) if name}
        feed = {name: x for name, x in given.items() if name in names[:fed]}
        results = [f"y{i}" if wanted else "" for i, wanted in enumerate(self.outputs)]
        node = helper.make_node(self.op_type, names, results, domain=self.domain)
        for name, value in self.attributes.items():
            kind = AttributeProto.INTS if value == [] else None
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results if name]
        weights = [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feed]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        graph = helper.make_graph([node], "form", ports, outputs, weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), feed


def form(op_type, *inputs, outputs=1, opset=23, domain="", **attributes):
    arrays = [None if x is None else np.asarray(x) for x in inputs]
    return Form(op_type, arrays, attributes, [True] * outputs if isinstance(outputs, int) else outputs, opset, domain)


def microsoft(op_type, *inputs, **options):
    return form(op_type, *inputs, domain=MICROSOFT, **options)


def standard_seeds():
    """ONNX's own small cases of one node."""
    for case in all_cases():
        graph = case.model.graph
        node = graph.node[0]
        if len(graph.node) > 1 or (node.domain, node.op_type) not in operator_table() or port_types(case) - NUMBERS:
            continue
        values = {port.name: as_array(x) for port, x in zip(graph.input, case.data_sets[0][0], strict=True)}
        is_plain = all(x.size <= MOST_ELEMENTS and x.dtype.isbuiltin == 1 for x in values.values())
        if is_plain and not any(a.HasField("g") for a in node.attribute):
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            opset = min(case.model.opset_import[0].version, NEWEST_OPSET)
            inputs = [values.get(name) for name in node.input]
            yield Form(node.op_type, inputs, attributes, list(map(bool, node.output)), opset)


def own_seeds():
    """ONNX Runtime's own operators, and what ONNX's cases leave out."""
    x, y, gamma, beta = floats(2, 3, 16), floats(2, 3, 16, seed=1), floats(16), floats(16, seed=1)
    codes, places, ids = (
        (floats(16, 5) * 20 + 64).astype(np.uint8),
        np.arange(6).reshape(2, 3),
        ints(0, 1, 1).reshape(1, 3),
    )
    past, bias, mask = floats(2, 2, 4, 8), floats(2, 2, 3, 7), ints(*[1] * 13, 0).reshape(2, 7)
    tables, scale = (floats(9, 4), floats(9, 4, seed=1)), np.float32(0.1)
    projection = x, floats(16, 48) / 4, floats(48)
    recurrent = floats(4, 2, 3), floats(2, 20, 3), floats(2, 20, 5), floats(2, 40), ints(4, 2), *[floats(2, 2, 5)] * 2
    return [
        *(microsoft(name, x) for name in ("Gelu", "QuickGelu")),
        *(microsoft(name, x, beta) for name in ("BiasGelu", "FastGelu")),
        form("SimplifiedLayerNormalization", x, gamma, axis=-1),
        form("LayerNormalization", x, gamma, beta, opset=14),
        microsoft("SkipLayerNormalization", x, y, gamma, beta, beta, outputs=[True, False, False, True]),
        microsoft("SkipSimplifiedLayerNormalization", x, y, gamma, beta),
        microsoft("EmbedLayerNormalization", ids, ids, *[floats(5, 16)] * 3, gamma, beta, ids, ids, outputs=3),
        microsoft("FusedMatMul", x, floats(2, 16, 5)),
        microsoft("FusedMatMul", floats(2, 2, 2, 2), floats(2, 2, 2, 2, seed=1)),
        microsoft("FusedGemm", x[0], floats(16, 5), floats(5), activation="Relu"),
        microsoft("DynamicQuantizeMatMul", x, codes, scale, np.uint8(3), floats(5)),
        microsoft("MatMulIntegerToFloat", codes.T, codes, scale, floats(5), np.uint8(3), codes[0], floats(5)),
        microsoft("RotaryEmbedding", x, places, *tables, num_heads=2),
        microsoft("RotaryEmbedding", x, places, *tables, num_heads=2, rotary_embedding_dim=4),
        microsoft("RotaryEmbedding", past, np.array([2]), *tables),
        microsoft("MultiHeadAttention", x, y, x, floats(48), mask, bias, past, -past, outputs=3, num_heads=2),
        microsoft("MultiHeadAttention", x, y, x, None, ints(3, 2), num_heads=2),
        microsoft("MultiHeadAttention", x, past, -past, floats(48), num_heads=2),
        microsoft("Attention", *projection, mask, np.stack([past, -past]), outputs=2, num_heads=2),
        microsoft("Attention", *projection, ints(3, 2), None, bias[..., :3], num_heads=2),
        microsoft(
            "GroupQueryAttention",
            *(x, y, x, past, -past, ints(2, 2), np.int32(3), None, None, None, bias[..., :3], floats(2)),
            **{"outputs": 1, "num_heads": 2, "kv_num_heads": 2},
        ),
        microsoft(
            "GroupQueryAttention",
            *(floats(2, 1, 64), None, None, *[floats(2, 1, 4, 16)] * 2, ints(4, 4), np.int32(5), *[floats(9, 8)] * 2),
            places[:, :1],
            **{"outputs": 3, "num_heads": 2, "kv_num_heads": 1, "do_rotary": 1},
        ),
        form("LSTM", *recurrent, floats(2, 15), outputs=3, hidden_size=5, direction="bidirectional"),
        form("STFT", floats(2, 20, 1), np.int64(3), floats(8), np.int64(8)),
        form("Conv", floats(2, 4, 7), floats(6, 2, 3), floats(6), group=2),
        form("ConvTranspose", floats(2, 4, 5), floats(4, 3, 3), floats(6), group=2, strides=[2]),
        form("Upsample", floats(1, 2, 3, 4), np.float32([1, 1, 2, 1.5]), opset=9),
        form("Resize", floats(1, 2, 5, 4), np.float32([1, 1, 0.6, 1.5]), opset=10),
    ]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def given_inputs(node):
    return [i for i, x in enumerate(node.inputs) if x is not None]


def resized(x, axis, size):
    return np.take(x, np.arange(size) % x.shape[axis], axis) if x.shape[axis] else x


def change_rank(rng, node):
    i = pick(rng, given_inputs(node))
    x = node.inputs[i]
    ends = [x[0, ...], x[..., 0], x.ravel()[0, ...], x.ravel()[:1]] if x.ndim and x.size else []
    node.inputs[i] = pick(rng, [x[None], x[..., None], x.ravel(), x.squeeze(), *ends])


def change_one_size(rng, node):
    i = pick(rng, given_inputs(node))
    x = node.inputs[i]
    if x.ndim:
        axis = rng.integers(x.ndim)
        node.inputs[i] = resized(x, axis, pick(rng, [0, 1, 1, x.shape[axis] + 1, 2 * x.shape[axis]]))


def change_shared_size(rng, node):
    old, new = pick(rng, node.inputs[0].shape or [1]), pick(rng, [0, 0, 1])
    for i in given_inputs(node):
        for axis in np.flatnonzero(np.equal(node.inputs[i].shape, old)):
            node.inputs[i] = resized(node.inputs[i], axis, new)


def change_type(rng, node):
    old, new = node.inputs[pick(rng, given_inputs(node))].dtype, pick(rng, TYPES)
    for i in given_inputs(node):
        x = node.inputs[i]
        if x.dtype == old and rng.random() < 0.9:
            node.inputs[i] = np.asarray(np.abs(x) if np.dtype(new).kind == "u" else x).astype(new)


def change_integer(rng, node):
    i = pick(rng, given_inputs(node))
    if node.inputs[i].dtype.kind == "i" and node.inputs[i].size:
        node.inputs[i].flat[rng.integers(node.inputs[i].size)] = rng.integers(-3, 6)


def leave_out(rng, node):
    ports = pick(rng, [node.inputs, node.inputs, node.outputs])
    if len(ports) > 1:
        ports[rng.integers(1, len(ports))] = None


def schema_of(node):
    if node.domain or not onnx.defs.has(node.op_type, node.opset):
        schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
        return next((s for s in schemas if (s.domain, s.name) == (node.domain, node.op_type)), None)
    return onnx.defs.get_schema(node.op_type, node.opset)


def change_attribute(rng, node):
    schema = schema_of(node)
    if not schema or not schema.attributes:
        return
    name = pick(rng, sorted(schema.attributes))
    kind, old = int(schema.attributes[name].type), node.attributes.pop(name, None)
    if old is not None and rng.random() < 0.2:
        return
    if kind == AttributeProto.INT:
        node.attributes[name] = pick(rng, [0, 0, 0, 1, 1, 1, 1, 2, 3, 4, -1, -2])
    elif kind == AttributeProto.FLOAT:
        node.attributes[name] = pick(rng, [0.0, 0.5, 2.0, -1.0])
    elif kind == AttributeProto.INTS:
        count = len(old) if old and rng.random() < 0.8 else pick(rng, [0, 1, 2, 2, 4])
        node.attributes[name] = [pick(rng, [0, 1, 1, 2, 2, 3, -1]) for _ in range(count)]
    elif kind == AttributeProto.STRING:
        words = re.findall(r"[\"'`](\w+)[\"'`]|\b([A-Z_]{5,})\b", schema.attributes[name].description)
        node.attributes[name] = "".join(pick(rng, words)) if words else old or ""


def change_opset(rng, node):
    """An input becomes the attribute of its name, where the older operator has one."""
    schema = schema_of(node)
    names = [port.name.replace("constant_", "").lower() for port in schema.inputs] if schema else []
    node.opset = int(rng.integers(OLDEST_OPSET, NEWEST_OPSET + 1))
    schema = schema_of(node)
    known = schema.attributes if schema else {}
    node.attributes = {name: value for name, value in node.attributes.items() if name in known}
    for i, (name, x) in enumerate(zip(names, node.inputs, strict=False)):
        if name in known and x is not None and x.size:
            is_list = int(known[name].type) in (AttributeProto.INTS, AttributeProto.FLOATS)
            node.attributes[name], node.inputs[i] = x.ravel().tolist() if is_list else x.flat[0].item(), None
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()


CHANGES = [change_rank, change_one_size, change_attribute] * 2
CHANGES += [change_shared_size, change_type, change_integer, leave_out, change_opset]


def bent(rng, seed):
    node = copy.deepcopy(seed)
    for _ in range(pick(rng, [1, 1, 2, 3])):
        if node.inputs and node.inputs[0] is not None:
            with np.errstate(all="ignore"):
                pick(rng, CHANGES)(rng, node)
    node.inputs = [None if x is None else np.array(x, order="C") for x in node.inputs]
    return node


def serve(pipe):
    faulthandler.disable()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_MESSAGES_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    while True:
        model, feed = pipe.recv()
        try:
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
            pipe.send(session.run(None, feed))
        except Exception:
            pipe.send(None)


class Stock:
    """ONNX Runtime in a process of its own, since some forms crash it."""

    process = None

    def run(self, model, feed):
        """None unless it runs the model."""
        if not self.process:
            self.pipe, other_end = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("fork").Process(target=serve, args=[other_end], daemon=True)
            self.process.start()
            other_end.close()
        try:
            self.pipe.send((model.SerializeToString(), feed))
            if self.pipe.poll(SECONDS_FOR_ONE):
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        self.close()
        return None

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()
        self.process = None


def difference(found, expected):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"output {index} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
        tolerance = {"float16": 2e-2, "float32": 2e-4, "float64": 2e-4}.get(ours.dtype.name, 0)
        scale = np.abs(theirs[np.isfinite(theirs)].astype(np.float64)).max(initial=1)
        if not np.allclose(ours, theirs, 0, tolerance * scale, equal_nan=True):
            return f"output {index} differs: {ours.ravel()[:6]}, not {theirs.ravel()[:6]}"
    return None


def fault_in(node, fed, stock, folder):
    """What we get wrong; None if nothing, and False if ONNX Runtime does not run the node."""
    model, feed = node.model(fed)
    expected = stock.run(model, feed)
    if expected is None:
        return False
    source, result = folder / "form.onnx", folder / "fused.onnx"
    onnx.save(model, source)
    for stale in folder.glob("*puts/*"):
        stale.unlink()
    done = call_fuse(source, result, status=None)
    if done.returncode:
        return f"not fused: {done.stderr}"
    inputs = write_inputs(folder / "inputs", feed)
    flags = ["--inputs", inputs, "--outputs", folder / "outputs", "--device", "cpu", "--threads", 1]
    done = call_run(source, *flags, status=None)
    if done.returncode:
        return f"refused: {done.stderr}"
    outputs = read_outputs(folder / "outputs")
    return difference([outputs[port.name] for port in model.graph.output], expected)
