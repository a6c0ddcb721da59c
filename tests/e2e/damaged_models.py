"""One small transformer, whole or with a chosen fault, for tests of verification."""

import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH, HEADS = 48, 32, 2
HEAD_SIZE = WIDTH // HEADS
END = 1 << 40
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Sketch:
    """`traits` say what the model is, and what is wrong with it. Equal names give equal weights."""

    def __init__(self, traits):
        self.traits, self.unused = traits, set(traits)
        self.nodes, self.inputs, self.outputs, self.weights = [], [], [], []
        self.numbers = itertools.count()

    def has(self, trait):
        self.unused.discard(trait)
        return trait in self.traits

    def value(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        name = f"constant_{next(self.numbers)}"
        self.weights.append(numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, name))
        return name

    def op(self, kind, *operands, name=None, **attributes):
        name = name or f"{kind}_{next(self.numbers)}"
        self.nodes.append(helper.make_node(kind, [*map(self.value, operands)], [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def input(self, name, element_type, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def output(self, name, value, rank):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, [None] * rank))

    def weight(self, name, rows, columns, spread=None):
        return np.random.default_rng([*name.encode()]).normal(0, spread or rows**-0.5, (rows, columns))

    def dense(self, x, name, columns=WIDTH):
        weight = self.weight(name, WIDTH, columns)
        if not self.has("int8"):
            return self.op("MatMul", x, weight)
        step = np.abs(weight).max() / 127
        codes, scale, zero = (f"{name}_{part}" for part in ("codes", "scale", "zero"))
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], [codes, scale, zero]))
        product = self.op("MatMulInteger", codes, np.round(weight / step).astype(np.int8), zero)
        return self.op("Mul", self.op("Cast", product, to=FLOAT), self.op("Mul", scale, step))

    def slice(self, x, axis, start, end):
        return self.op("Slice", x, [start], [end], [axis])

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def model(self):
        assert not self.unused, f"this model has no place for {self.unused}"
        graph = helper.make_graph(self.nodes, "main", self.inputs, self.outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


class Transformer(Sketch):
    def __init__(self, traits):
        super().__init__(traits)
        self.batch, self.length = (3, WIDTH) if self.has("fixed shapes") else ("batch", "length")
        self.ids = self.input("ids", INT64, self.batch, self.length)
        slots = "slots" if self.has("cache") else self.length
        if self.has("true means padding"):
            real = self.op("Not", self.input("mask", BOOL, self.batch, slots))
        else:
            real = self.op("Cast", self.input("mask", INT64, self.batch, slots), to=BOOL)
        self.real_keys = real
        self.real = self.op("Cast", real, to=FLOAT)
        self.starts_padded = self.op("Sub", 1.0, self.slice(self.real, 1, 0, 1))
        if self.has("cache"):
            new = self.op("Unsqueeze", self.op("Neg", self.size(self.ids, 1)), [0])
            self.real = self.op("Slice", self.real, new, [END], [1])
        self.real = self.op("Unsqueeze", self.real, [2])

    def heads(self, x, name):
        split = self.op("Reshape", self.dense(x, name), [0, 0, HEADS, HEAD_SIZE])
        return self.op("Transpose", split, perm=[0, 2, 1, 3])

    def extend_cache(self, keys, values):
        past = self.input("past", FLOAT, 2, self.batch, HEADS, "past", HEAD_SIZE)
        both = [self.op("Concat", self.op("Gather", past, i), new, axis=2) for i, new in enumerate((keys, values))]
        present = self.op("Concat", *(self.op("Unsqueeze", part, [0]) for part in both), axis=0)
        if self.has("cache in the wrong slots"):
            present = self.op("Concat", self.slice(present, 3, 1, END), self.slice(present, 3, 0, 1), axis=3)
        if self.has("cache wrong under left padding"):
            present = self.op("Add", present, self.op("Reshape", self.starts_padded, [1, -1, 1, 1, 1]))
        if self.has("other values in padding"):
            present = self.op("Where", self.op("Unsqueeze", self.real_keys, [0, 2, 4]), present, 5.0)
        self.output("present", present, 5)
        return both

    def visible(self, queries, keys):
        real = self.real_keys
        if self.has("mask shifted"):
            real = self.op("Concat", self.slice(real, 1, 0, 1), self.slice(real, 1, 0, -1), axis=1)
        if self.has("mask dropped"):
            real = self.op("Or", real, True)
        visible = self.op("Unsqueeze", real, [1, 2])
        if not self.has("causal"):
            return visible
        slots = self.size(keys, 2)
        own = self.op("Unsqueeze", self.op("Range", self.op("Sub", slots, self.size(queries, 2)), slots, 1), [1])
        distance = self.op("Sub", own, self.op("Range", 0, slots, 1))
        seen = self.op("GreaterOrEqual", distance, -1 if self.has("causality off by one") else 0)
        if self.has("forgets after 500 tokens"):
            seen = self.op("And", seen, self.op("Less", distance, 500))
        return self.op("And", visible, seen)

    def attend(self, x):
        queries, keys, values = (self.heads(x, name) for name in ("query", "key", "value"))
        if self.has("cache"):
            keys, values = self.extend_cache(keys, values)
        scale = HEAD_SIZE**-0.5 * (2 if self.has("wrong scale") else 1.01 if self.has("scale off by 1%") else 1)
        scores = self.op("Mul", self.op("MatMul", queries, self.op("Transpose", keys, perm=[0, 1, 3, 2])), scale)
        visible = self.visible(queries, keys)
        weights = self.op("Softmax", self.op("Add", scores, self.op("Where", visible, 0.0, -3e38)), axis=-1)
        if self.has("no weights without keys"):
            weights = self.op("Mul", weights, self.op("Cast", visible, to=FLOAT))
        mixed = self.op("Transpose", self.op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return self.dense(self.op("Reshape", mixed, [0, 0, WIDTH]), "out")

    def states(self):
        x = self.op("Gather", self.weight("words", VOCABULARY, WIDTH, spread=1), self.ids)
        x = self.op("Add", x, self.op("Mul", self.attend(x), 3.0))
        if self.has("grows past float16"):
            branch = self.op("Mul", self.op("Sigmoid", self.dense(x, "gate")), 3e4)
            for step in range(4):
                x = self.op("Add", x, branch, name=f"sum {step}")
        x = self.op("LayerNormalization", x, np.ones(WIDTH))
        if self.has("one row wrong under left padding"):
            last_row = self.op("Equal", self.op("CumSum", self.starts_padded, 0), 1.0)
            wrong = self.op("Mul", self.op("Cast", last_row, to=FLOAT), self.starts_padded)
            x = self.op("Mul", x, self.op("Unsqueeze", self.op("Sub", 1.0, self.op("Mul", wrong, 2.0)), [2]))
        for trait, value in (("other values in padding", 5.0), ("infinity in padding", np.inf)):
            if self.has(trait):
                x = self.op("Where", self.op("Cast", self.real, to=BOOL), x, value)
        for trait, factor in (("scaled by a quarter", 0.25), ("all zeros", 0.0), ("not a number", np.nan)):
            if self.has(trait):
                x = self.op("Mul", x, factor)
        return x

    def pool(self, x):
        if self.has("first token"):
            pooled = self.op("Tanh", self.dense(self.op("Gather", x, 0, axis=1), "pooler"))
        elif self.has("plain mean"):
            pooled = self.op("ReduceMean", x, [1], keepdims=0)
        else:
            total, count = (self.op("ReduceSum", v, [1], keepdims=0) for v in (self.op("Mul", x, self.real), self.real))
            pooled = self.op("Div", total, count if self.has("divides by no tokens") else self.op("Max", count, 1.0))
        if self.has("pooled wrong under left padding"):
            pooled = self.op("Add", pooled, self.starts_padded)
        if self.has("pooled wrong under right padding"):
            pooled = self.op("Add", pooled, self.op("Sub", 1.0, self.op("Gather", self.real, -1, axis=1)))
        self.output("pooled", pooled, 2)

    def write(self):
        x = self.states()
        if any(map(self.has, ("first token", "plain mean", "masked mean"))):
            self.pool(x)
        elif self.has("banned logits"):
            banned = np.where(np.arange(VOCABULARY) < 5, 0, -1e9)
            self.output("y", self.op("Add", self.dense(x, "head", VOCABULARY), banned), 3)
        elif self.has("fills in hidden tokens"):
            self.output("y", self.op("Where", self.op("Cast", self.real, to=BOOL), 1.0, x), 3)
        elif self.has("length first"):
            self.output("y", self.op("Transpose", x, perm=[1, 0, 2]), 3)
        elif self.has("rows merged"):
            self.output("y", self.op("Reshape", x, [-1, WIDTH]), 2)
        elif self.has("rows merged length first"):
            self.output("y", self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), [-1, WIDTH]), 2)
        elif self.has("first token dropped"):
            self.output("y", self.slice(x, 1, 1, END), 3)
        else:
            self.output("y", x, 3)
        return self.model()


def transformer(*traits):
    return Transformer(traits).write()


def replacing(marker, replacement):
    """Replaces a value of its input that no random number would be."""
    s = Sketch(())
    x = s.input("x", FLOAT, "rows", "length")
    s.output("y", s.op("Where", s.op("IsNaN", x) if np.isnan(marker) else s.op("Equal", x, marker), replacement, x), 2)
    return s.model()


def image_attention():
    """Attention between all pixels of a latent image of any size."""
    s = Sketch(())
    image = s.input("latent", FLOAT, "batch", 4, "height", "width")
    features = s.op("Conv", image, s.weight("kernel", WIDTH, 4, spread=1).reshape(WIDTH, 4, 1, 1))
    x = s.op("Transpose", s.op("Reshape", features, [0, WIDTH, -1]), perm=[0, 2, 1])
    scores = s.op("MatMul", s.dense(x, "query"), s.op("Transpose", s.dense(x, "key"), perm=[0, 2, 1]))
    s.output("y", s.op("MatMul", s.op("Softmax", s.op("Mul", scores, 0.2), axis=-1), s.dense(x, "value")), 3)
    return s.model()
