"""Writes an ONNX graph, choosing at random between the ways to spell each simple step."""

import functools
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, INT32, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL
END = np.iinfo(np.int64).max
OPSETS = (11, 12, 13, 14, 14, 17, 17, 18, 18, 20, 21, 23)
IR_VERSION = 8
AXES_AS_INPUT, REDUCE_AXES_AS_INPUT = 13, 18


class Writer:
    """Values are names. Python floats, ints, lists of ints and arrays stand for constants."""

    def __init__(self, seed, twist):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.opset = self.random.choice(OPSETS)
        self.twist, self.twist_was_used = twist, False
        self.keeps_dead_rows = bool(twist)
        self.nodes, self.initializers, self.inputs, self.outputs = [], [], [], []
        self.choices = {}
        self.constants_are_nodes = self.chance(0.3)
        self.names_made = 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, topic, *options):
        """One of the options that are not None. The choice is kept, to be printed with a failure."""
        choice = self.random.choice([option for option in options if option is not None])
        self.choices.setdefault(topic, []).append(choice)
        return choice

    def since(self, opset, option):
        return option if self.opset >= opset else None

    def twisted(self, twist):
        self.twist_was_used |= twist == self.twist
        return twist == self.twist

    def new_name(self, stem):
        self.names_made += 1
        return f"{stem}_{self.names_made}"

    def constant(self, value):
        if isinstance(value, str):
            return value
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        name = self.new_name("constant")
        tensor = numpy_helper.from_array(value.astype(np.float32) if value.dtype == np.float64 else value, name)
        if self.constants_are_nodes:
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self.initializers.append(tensor)
        return name

    def weight(self, *shape, mean=0.0, spread=0.3):
        return self.numbers.normal(mean, spread, shape).astype(np.float32)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.new_name(op_type) for _ in range(outputs)]
        inputs = [self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        return names[0] if outputs == 1 else names

    def input(self, name, dtype, *dims):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, dims))
        return name

    def output(self, name, value, *dims):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, dims))

    def branch(self, condition, then, otherwise):
        """An If whose branches are what two functions write."""
        outer, graphs = self.nodes, []
        for write in (then, otherwise):
            self.nodes = []
            result = helper.make_empty_tensor_value_info(write())
            graphs.append(helper.make_graph(self.nodes, self.new_name("branch"), [], [result]))
        self.nodes = outer
        return self.op("If", condition, then_branch=graphs[0], else_branch=graphs[1])

    def model(self):
        graph = helper.make_graph(self.nodes, "spelling", self.inputs, self.outputs, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=IR_VERSION)
        onnx.checker.check_model(model)
        return model

    def noise(self, x):
        """Sometimes a node that changes nothing, as exporters leave them."""
        if not self.chance(0.15):
            return x
        return self.random.choice(
            (
                lambda: self.op("Identity", x),
                lambda: self.op("Dropout", x),
                lambda: self.cast(x, FLOAT),
                lambda: self.op("Reshape", x, self.op("Shape", x)),
                lambda: self.op("Expand", x, [1]),
                lambda: self.slice(x, 0, 0, END),
                lambda: self.mul(x, 1.0),
            )
        )()

    def either_order(self, op_type, a, b):
        return self.op(op_type, *self.random.sample((a, b), 2))

    def add(self, a, b):
        return self.either_order("Add", a, b)

    def mul(self, a, b):
        return self.either_order("Mul", a, b)

    def sub(self, a, b):
        return self.add(a, self.op("Neg", b)) if self.chance(0.2) else self.op("Sub", a, b)

    def negate(self, x):
        return self.random.choice(
            (lambda: self.op("Neg", x), lambda: self.mul(x, -1.0), lambda: self.op("Sub", 0.0, x))
        )()

    def times(self, x, number):
        return self.mul(x, float(number)) if self.chance(0.5) else self.op("Div", x, float(1 / number))

    def product(self, *factors):
        """In any order and grouping. Floats are factors too."""
        factors = self.random.sample(factors, len(factors))
        while len(factors) > 1:
            at = self.random.randrange(len(factors) - 1)
            factors[at : at + 2] = [self.mul(*factors[at : at + 2])]
        return factors[0]

    def square(self, x):
        return self.op("Pow", x, 2.0) if self.chance(0.5) else self.op("Mul", x, x)

    def cast(self, x, dtype):
        return self.op("Cast", x, to=dtype)

    def with_axes(self, op_type, x, axes, since, **attributes):
        if self.opset >= since:
            return self.op(op_type, x, list(axes), **attributes)
        return self.op(op_type, x, axes=axes, **attributes)

    def unsqueeze(self, x, *axes):
        if len(axes) > 1 and self.chance(0.5):
            return functools.reduce(self.unsqueeze, axes, x)
        return self.with_axes("Unsqueeze", x, axes, AXES_AS_INPUT)

    def squeeze(self, x, axis):
        return self.with_axes("Squeeze", x, [axis], AXES_AS_INPUT)

    def reduce(self, op_type, x, axis, keep=True):
        since = AXES_AS_INPUT if op_type == "ReduceSum" else REDUCE_AXES_AS_INPUT
        return self.with_axes(op_type, x, [axis], since, keepdims=int(keep))

    def transpose(self, x, *order):
        if not self.chance(0.15):
            return self.op("Transpose", x, perm=order)
        first = self.random.sample(range(len(order)), len(order))
        return self.op("Transpose", self.op("Transpose", x, perm=first), perm=[first.index(axis) for axis in order])

    def concat(self, axis, *parts):
        return self.op("Concat", *parts, axis=axis)

    def slice(self, x, axis, start, end, step=1):
        steps = [[step]] if step != 1 or self.chance(0.5) else []
        return self.op("Slice", x, self.shape(start), self.shape(end), [axis], *steps)

    def split(self, x, axis, *sizes):
        if self.chance(0.5):
            ends = np.cumsum(sizes).tolist()
            return [self.slice(x, axis, end - size, end) for size, end in zip(sizes, ends, strict=True)]
        if self.opset >= AXES_AS_INPUT:
            return self.op("Split", x, list(sizes), axis=axis, outputs=len(sizes))
        return self.op("Split", x, split=sizes, axis=axis, outputs=len(sizes))

    def assign(self, x, rank, axis, places, update):
        """x[..., places, ...] = update, as either of PyTorch's exporters writes it."""
        places = np.array(places, np.int64)
        if self.pick("assignment", "axis first", "every element") == "axis first":
            order = [axis, *(other for other in range(rank) if other != axis)]
            first = [self.transpose(y, *order) for y in (x, update)]
            written = self.op("ScatterND", first[0], places.reshape(-1, 1), first[1])
            return self.transpose(written, *np.argsort(order).tolist())
        ranges = [places if each == axis else self.range(0, self.size(x, each)) for each in range(axis + 1)]
        shape = self.shape(*(len(places) if each == axis else self.size(x, each) for each in range(axis + 1)), 1)
        columns = [self.op("Reshape", part, [-1] + [1] * (axis + 1 - each)) for each, part in enumerate(ranges)]
        return self.op("ScatterND", x, self.concat(-1, *(self.op("Expand", y, shape) for y in columns)), update)

    def size(self, x, axis):
        """As a scalar."""
        if self.opset >= 15 and self.chance(0.5):
            return self.squeeze(self.op("Shape", x, start=axis, end=axis + 1), 0)
        return self.op("Gather", self.op("Shape", x), axis)

    def shape(self, *sizes):
        """A list of ints and scalars."""
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)
        return self.concat(0, *([size] if isinstance(size, int) else self.unsqueeze(size, 0) for size in sizes))

    def reshape(self, x, *sizes, kept=0):
        """The first `kept` sizes are those that x has, so they may be written as 0."""
        sizes = list(sizes)
        if self.chance(0.3):
            sizes[:kept] = [0] * kept
        if self.chance(0.4):
            sizes[self.random.randrange(len(sizes))] = -1
        return self.op("Reshape", x, self.shape(*sizes))

    def range(self, start, end):
        return self.op("Range", start, end, 1)

    def at_most(self, a, b):
        """a <= b, for integers."""
        return self.random.choice(
            [
                lambda: self.op("Not", self.op("Greater", a, b)),
                lambda: self.op("Less", a, self.add(b, 1)),
                lambda: self.op("Greater", self.op("Sub", b, a), -1),
            ]
            + [lambda: self.op("LessOrEqual", a, b), lambda: self.op("GreaterOrEqual", b, a)] * (self.opset >= 12) * 2
        )()

    def linear(self, x, weight, bias, sizes):
        """x [batch, tokens, in] times weight [in, out]. `sizes` are the first two of x."""
        way = self.pick("product", "MatMul", "MatMul", "transposed weight", "Gemm")
        if way == "Gemm":
            transposed = self.chance(0.5)
            operands = [weight.T.copy() if transposed else weight] + ([] if bias is None else [bias])
            rows = self.op("Gemm", self.op("Reshape", x, [-1, len(weight)]), *operands, transB=int(transposed))
            return self.reshape(rows, *sizes, weight.shape[1])
        y = self.op("MatMul", x, weight if way == "MatMul" else self.op("Transpose", weight.T.copy(), perm=[1, 0]))
        return y if bias is None else self.add(y, self.constant(bias))
