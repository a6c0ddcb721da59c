"""From masked scores to weighted values: the Softmax, sinks, and what is done to the weights."""

from spellings.masks import LOWEST
from spellings.writer import END, FLOAT

TWISTS = (
    "softmax over queries",
    "softmax over heads",
    "maximum over queries",
    "minimum subtracted",
    "sum over queries",
    "sum of the first row",
    "sum of squares",
    "epsilon in the sum",
    "floor under the sum",
    "NaN becomes a number",
    "NaN result becomes a number",
    "low ceiling",
    "low scores dropped",
    "probabilities doubled",
    "probabilities squared",
    "probabilities clipped",
    "probabilities masked again",
    "probabilities masked by distance",
    "probabilities masked by head",
    "probabilities masked by query",
    "probabilities masked by both tokens",
    "probabilities are an output",
    "only the probabilities masked",
    "hidden keys get a weight",
    "soft factor in the sum",
    "sink is not shifted",
    "sink meets a value",
    "sink for each query",
    "sink beside shifted scores",
    "share of other scores",
    "share of the sink",
)
ANY_SUM = (
    "sum over queries",
    "sum of the first row",
    "sum of squares",
    "epsilon in the sum",
    "floor under the sum",
    "soft factor in the sum",
)
KEYS = 3


def nan_to_num(w, x, replacement=0.0):
    """As either of PyTorch's exporters writes it."""
    y = w.op("Where", w.op("IsNaN", x), replacement, x)
    way = w.pick("nan_to_num", "NaN alone", "by sign", "by IsInf")
    for bound, compare, ignored in ((-LOWEST, "Greater", "detect_negative"), (LOWEST, "Less", "detect_positive")):
        if way == "by sign":
            y = w.op("Where", w.op("And", w.op("IsInf", y), w.op(compare, y, 0.0)), bound, y)
        elif way == "by IsInf":
            y = w.op("Where", w.op("IsInf", x, **{ignored: 0}), bound, y)
    return y


class Weights:
    """`seen` are the conditions that the scores were masked by, and `masks_later` says that they have yet to be."""

    def __init__(self, w, meaning, inputs, seen=(), may_sink=True):
        self.w, self.meaning, self.inputs, self.seen = w, meaning, inputs, seen
        self.sink = meaning.sink if may_sink else ""
        sums = ("quotient", "quotient", None if w.twist == "sum over queries" else "late quotient")
        others = ("Softmax",) * 6 + (() if self.sink else ("LogSoftmax", "ReduceLogSumExp", "logarithm"))
        self.way = w.pick("softmax", *sums, *(() if w.twist in (*ANY_SUM, "sink is not shifted") else others))
        if self.sink and self.way == "Softmax" and (w.chance(0.3) or (w.twist or "").startswith("share")):
            self.way = w.pick("sink's factor", "share", "late share")
        self.filter = w.pick("filter", *[""] * 8, "weights", "weights", "results")
        gates_may_mask = seen and not (self.filter or self.sink or meaning.bias == "input")
        in_the_sum = "in the sum" if self.way.endswith("quotient") else "normalised again"
        self.gating = w.pick("gating", *[""] * 6, *(("after", in_the_sum) if gates_may_mask else ()))
        self.pads_values, self.value_pads = not (w.twist or self.filter) and w.chance(0.25), None
        self.masks_later = self.gating in ("in the sum", "normalised again") and w.chance(0.6)
        self.masks_later |= bool(seen) and w.twisted("only the probabilities masked")

    def over_keys(self, op_type, x, axis=KEYS):
        w = self.w
        if w.chance(0.3):
            return w.unsqueeze(w.reduce(op_type, x, axis, keep=False), axis)
        return w.reduce(op_type, x, w.random.choice((axis, axis - 4)))

    def maximum(self, scores):
        w = self.w
        op_type = "ReduceMin" if w.twisted("minimum subtracted") else "ReduceMax"
        return self.over_keys(op_type, scores, 2 if w.twisted("maximum over queries") else KEYS)

    def shifted(self, scores):
        w = self.w
        way = w.pick("shift", "none", "none", "maximum", "rescaled")
        if way == "rescaled":
            scores = w.times(scores, 1 / 32)
            return w.times(w.sub(scores, self.maximum(scores)), 32)
        return w.sub(scores, self.maximum(scores)) if way == "maximum" else scores

    def sinks(self):
        """[1, heads, 1, 1]"""
        w = self.w
        sinks = w.constant(w.weight(1, self.meaning.heads, 1, 1, spread=2 * (self.sink == "learned")))
        if w.twisted("sink for each query"):
            return w.add(sinks, w.unsqueeze(w.cast(self.inputs.query_slots, FLOAT), 1))
        return sinks

    def share_beside_a_sink(self, scores):
        """What the keys get of each query's weight, as [batch, heads, queries, 1]."""
        w, sinks, keeps_axis = self.w, self.sinks(), self.w.chance(0.5)
        summed = w.mul(scores, 0.5) if w.twisted("share of other scores") else scores
        total = w.reduce("ReduceLogSumExp", summed, KEYS, keep=keeps_axis)
        sinks = sinks if keeps_axis else w.squeeze(sinks, KEYS)
        margin = w.op("Sub", sinks, total) if w.twisted("share of the sink") else w.sub(total, sinks)
        return w.op("Sigmoid", margin) if keeps_axis else w.unsqueeze(w.op("Sigmoid", margin), KEYS)

    def beside_a_sink(self, scores):
        w = self.w
        is_first = w.pick("sink", "last", "last", "first") == "first"
        if self.sink == "zero" and w.chance(0.5):
            joined = w.op("Pad", scores, [0, 0, 0, int(is_first), 0, 0, 0, int(not is_first)])
        else:
            column = w.op("Expand", self.sinks(), w.shape(w.size(scores, 0), self.meaning.heads, w.size(scores, 2), 1))
            joined = w.concat(-1, *((column, scores) if is_first else (scores, column)))
        weights = w.op("Softmax", self.shifted(joined), axis=KEYS)
        if self.pads_values:
            self.value_pads = [0, 0, int(is_first), 0, 0, 0, int(not is_first), 0]
            return weights
        return w.slice(weights, KEYS, *((1, END) if is_first != w.twisted("sink meets a value") else (0, -1)))

    def gated(self, x):
        w = self.w
        for seen in self.seen:
            way = w.pick("gate", "Mul", "Where", "arithmetic" if self.gating == "after" else None)
            x = w.op("Where", seen, x, 0.0) if way == "Where" else w.mul(x, w.cast(seen, FLOAT))
            if way == "arithmetic":
                x = w.add(x, w.mul(w.cast(w.op("Not", seen), FLOAT), 0.1 * w.twisted("hidden keys get a weight")))
        return x

    def exponentials_and_sum(self, scores):
        w, sinks, is_guarded = self.w, self.sink and self.sinks(), False
        # Without the maximum, a filter would see 0 / 0 in a row where a Softmax has weights.
        if self.filter or w.twist == "sink is not shifted" or w.chance(0.7):
            top = self.maximum(scores)
            top = w.op("Max", top, sinks) if sinks else top
            scores, is_guarded = w.op("Sub", scores, top), w.chance(0.3) and not (sinks or self.gating)
            sinks = w.op("Sub", sinks, top) if sinks and not w.twisted("sink is not shifted") else sinks
        raised = w.op("Exp", scores)
        raised = self.gated(raised) if self.gating == "in the sum" else raised
        if w.twisted("soft factor in the sum"):
            raised = w.mul(raised, w.add(w.cast(self.inputs.key_slots, FLOAT), 1.0) if self.seen else 2.0)
        summed = w.square(raised) if w.twisted("sum of squares") else raised
        total = self.over_keys("ReduceSum", summed, 2 if w.twisted("sum over queries") else KEYS)
        if w.twisted("sum of the first row"):
            total = w.slice(total, 0, 0, 1)
        if w.twisted("epsilon in the sum"):
            total = w.add(total, 0.1)
        if w.twisted("floor under the sum"):
            total = w.op("Max", total, 2.0)
        if is_guarded:
            total = w.op(w.pick("guard of the sum", "Add", "Max"), total, 1e-9)
        return raised, w.add(total, w.op("Exp", sinks)) if sinks else total

    def divided(self, x, total):
        w = self.w
        way = w.pick("division", "Div", "Div", "Reciprocal", "one over")
        if way == "Div":
            return w.op("Div", x, total)
        return w.mul(x, w.op("Reciprocal", total) if way == "Reciprocal" else w.op("Div", 1.0, total))

    def in_one_step(self, scores):
        w = self.w
        if self.sink:
            return self.beside_a_sink(scores)
        axis = 2 if w.twisted("softmax over queries") else 1 if w.twisted("softmax over heads") else KEYS
        if self.way in ("Softmax", "LogSoftmax") or self.filter:
            # Before opset 13 these normalise over all axes from `axis` on.
            op_type = "Softmax" if self.way == "Softmax" else "LogSoftmax"
            weights = w.op(op_type, self.shifted(scores), axis=w.random.choice((axis, axis - 4)))
            return weights if op_type == "Softmax" else w.op("Exp", weights)
        scores = w.op("Sub", scores, self.maximum(scores))
        if self.way == "logarithm":
            total = w.op("Log", self.over_keys("ReduceSum", w.op("Exp", scores), axis))
        else:
            total = self.over_keys("ReduceLogSumExp", scores, axis)
        return w.op("Exp", w.op("Sub", scores, total))

    def changed(self, weights):
        w, inputs = self.w, self.inputs
        if w.twisted("probabilities doubled"):
            return w.mul(weights, 2.0)
        if w.twisted("probabilities squared"):
            return w.square(weights)
        if w.twisted("probabilities clipped"):
            return w.op("Min", weights, 0.3)
        if w.twisted("probabilities masked by head"):
            return w.mul(weights, w.constant(w.weight(self.meaning.heads, 1, 1, mean=1)))
        keys, queries = w.range(0, w.size(weights, KEYS)), w.unsqueeze(inputs.query_slots, 1)
        for twist, places in (("again", keys), ("by query", queries), ("by distance", w.op("Sub", queries, keys))):
            if w.twisted(f"probabilities masked {twist}"):
                return w.op("Where", w.op("Equal", places, 1), 0.0, weights)
        if self.seen and w.twisted("probabilities masked by both tokens"):
            return w.mul(weights, w.cast(w.op("And", self.seen[0], w.op("Less", queries, 7)), FLOAT))
        if w.twisted("probabilities are an output"):
            name = f"inner.{len(w.outputs)}"
            w.output(name, w.transpose(weights, 0, 2, 1, 3), *inputs.token_dims, self.meaning.heads, None)
        return (
            w.op("Clip", weights, 0.0, 1.0) if w.chance(0.05) and not self.way.startswith("late") else w.noise(weights)
        )

    def bounded(self, scores):
        w = self.w
        if w.twisted("low ceiling"):
            return w.op("Min", scores, 0.5)
        if w.twisted("low scores dropped"):
            return w.op("Where", w.op("Less", scores, -0.5), -1e9, scores)
        if self.sink and w.twisted("sink beside shifted scores"):
            return w.add(scores, w.op("Expand", 2.0, w.shape(w.size(scores, KEYS))))
        way = w.pick("bounds", *[""] * 10, "floor", "both", "nan_to_num")
        if way == "nan_to_num" and self.meaning.bias != "input":
            return nan_to_num(w, scores)
        return (
            w.op("Max", scores, LOWEST) if way == "floor" else w.op("Clip", scores, LOWEST, -LOWEST) if way else scores
        )

    def apply(self, scores, values, weigh):
        """`weigh` multiplies weights with values."""
        w, scores, total, share = self.w, self.bounded(scores), None, None
        if self.way.endswith("quotient"):
            weights, total = self.exponentials_and_sum(scores)
        elif self.way.endswith("share"):
            weights, share = w.op("Softmax", scores, axis=KEYS), self.share_beside_a_sink(scores)
            if self.way == "share" or self.filter == "weights" or w.twist:
                weights, share = w.mul(weights, share), None
        else:
            weights = self.in_one_step(scores)
        if total and (self.way == "quotient" or self.filter == "weights" or self.gating == "after"):
            weights, total = self.divided(weights, total), None
        if self.gating in ("after", "normalised again") or (self.masks_later and self.gating != "in the sum"):
            weights = self.gated(weights)
        if self.gating == "normalised again":
            weights = self.divided(weights, self.over_keys("ReduceSum", weights))
        if not total and (self.filter == "weights" or w.twist == "NaN becomes a number"):
            weights = nan_to_num(w, weights, 0.1 * w.twisted("NaN becomes a number"))
        results = weigh(self.changed(weights), w.op("Pad", values, self.value_pads) if self.value_pads else values)
        results = self.divided(results, total) if total else w.mul(results, share) if share else results
        if self.filter == "results" or w.twist == "NaN result becomes a number":
            return nan_to_num(w, results, 0.1 * w.twisted("NaN result becomes a number"))
        return results
