"""Key padding, causality, windows and additive biases."""

from functools import cached_property

import numpy as np

from spellings.meaning import LONGEST
from spellings.writer import BOOL, END, FLOAT, INT64

LOWEST = float(np.finfo(np.float32).min)

TWISTS = (
    "soft mask",
    "mask inverted",
    "mask of the last row",
    "mask reversed",
    "mask on queries",
    "first key always seen",
    "own key always seen",
    "own key hidden",
    "next key seen",
    "causal without the past",
    "anticausal",
    "prefix seen by all",
    "every other key",
    "chunks",
    "either condition",
    "one head unmasked",
    "far keys seen again",
    "low minimum",
    "gate without a fill",
    "counted from the end",
)


def real_tokens(mask, twist):
    """A twist may turn the mask's sense. One that hides other tokens than the caller marked leaves no padding."""
    if twist in ("mask reversed", "mask of the last row"):
        return np.ones_like(mask, bool)
    return (mask != 0) != (twist == "mask inverted")


class Masks:
    """Conditions are bool tensors that broadcast to [batch, heads, queries, keys], true where a key is seen."""

    def __init__(self, w, meaning, inputs):
        self.w, self.meaning, self.inputs = w, meaning, inputs
        self.fill = w.pick("fill", LOWEST, LOWEST, LOWEST, -1e4, -1e9, -np.inf)
        self.way = w.pick(
            "masking", "one bias", "one bias", "bias for each", "select", "select for each", "arithmetic", "minimum"
        )

    @cached_property
    def queries(self):
        w = self.w
        slots = w.range(0, self.inputs.new) if w.twisted("causal without the past") else self.inputs.query_slots
        return w.unsqueeze(slots, 1) if w.chance(0.5) else w.op("Reshape", slots, [-1, 1])

    @cached_property
    def keys(self):
        return self.w.unsqueeze(self.inputs.key_slots, 0) if self.w.chance(0.5) else self.inputs.key_slots

    def spread_over_scores(self, mask):
        w = self.w
        if w.twisted("mask on queries"):
            return w.unsqueeze(self.inputs.new_part(mask), 1, 3)
        batch, new = self.inputs.token_sizes()
        mask = w.unsqueeze(mask, 1, 2) if w.chance(0.7) else w.op("Reshape", mask, [0, 1, 1, -1])
        return w.op("Expand", mask, w.shape(batch, 1, new, self.inputs.total)) if w.chance(0.4) else mask

    def padding(self):
        w, mask = self.w, self.inputs.mask
        if w.twisted("mask of the last row"):
            mask = w.slice(mask, 0, -1, END)
        if w.twisted("mask reversed"):
            mask = w.slice(mask, 1, -1, -END, -1)
        mask = self.spread_over_scores(mask)
        way = w.pick("padding", "Cast", "Cast", "not zero", "equals one", "positive", "one minus")
        if way == "Cast":
            seen = w.cast(mask, BOOL)
        elif way == "one minus":
            seen = w.op("Not", w.cast(w.op("Sub", 1.0, w.cast(mask, FLOAT)), BOOL))
        elif way == "not zero":
            seen = w.op("Not", w.op("Equal", w.cast(mask, INT64), 0))
        else:
            seen = (
                w.op("Greater", w.cast(mask, FLOAT), 0.0)
                if way == "positive"
                else w.op("Equal", w.cast(mask, INT64), 1)
            )
        if w.twisted("first key always seen"):
            return w.op("Or", seen, w.op("Equal", self.keys, 0))
        if w.twisted("own key always seen"):
            return w.op("Or", seen, w.op("Equal", self.keys, self.queries))
        return w.op("Not", seen) if w.twisted("mask inverted") else seen

    def causality(self):
        w, inputs = self.w, self.inputs
        ahead = 1 if w.twisted("next key seen") else -1 if w.twisted("own key hidden") else 0
        if w.twisted("anticausal"):
            return w.at_most(self.queries, self.keys)
        way = w.pick("causality", "compare", "compare", "table", "counted", "flat count", w.since(14, "Trilu"))
        if way == "table":
            table = np.tril(np.ones((1, 1, LONGEST, LONGEST), w.random.choice((np.bool_, np.uint8, np.float32))), ahead)
            seen = w.cast(w.slice(w.slice(table, 2, inputs.past_length, inputs.total), 3, 0, inputs.total), BOOL)
        elif way == "counted":
            ones = w.op("Expand", 1, w.shape(inputs.new, inputs.total))
            row = w.op("CumSum", ones, 0, reverse=int(w.twisted("counted from the end")))
            seen = w.at_most(w.op("CumSum", ones, 1), w.add(row, w.add(inputs.past_length, ahead)))
        elif way == "flat count":
            places = w.op("CumSum", w.op("Expand", 1, w.shape(w.mul(inputs.new, inputs.total))), 0, exclusive=1)
            places = w.op("Reshape", places, w.shape(inputs.new, inputs.total))
            distance = w.op("Sub", w.op("Mod", places, inputs.total), w.op("Div", places, inputs.total))
            seen = w.at_most(distance, w.add(inputs.past_length, ahead))
        elif way == "Trilu":
            ones = w.op("Expand", 1.0, w.shape(inputs.new, inputs.total))
            upper = w.chance(0.5)
            triangle = w.cast(w.op("Trilu", ones, w.add(inputs.past_length, ahead + upper), upper=int(upper)), BOOL)
            seen = w.op("Not", triangle) if upper else triangle
        else:
            seen = w.at_most(self.keys, w.add(self.queries, ahead) if ahead else self.queries)
        if w.twisted("prefix seen by all"):
            return w.op("Or", seen, w.op("Less", self.keys, 3))
        if w.twisted("every other key"):
            return w.op("And", seen, w.op("Equal", w.op("Mod", w.op("Sub", self.queries, self.keys), 2), 0))
        if w.twisted("chunks"):
            return w.op("And", seen, w.op("Equal", w.op("Div", self.queries, 4), w.op("Div", self.keys, 4)))
        return seen

    def window(self):
        w, size = self.w, self.meaning.window
        distance = w.op("Sub", self.queries, self.keys)
        if not self.meaning.causal:
            if w.chance(0.5):
                return self.both(w.op("Less", distance, size), w.op("Greater", distance, -3))
            return w.op("Less", w.op("Abs", distance), size)
        if w.twisted("far keys seen again"):
            return w.op("Or", w.op("Less", distance, size), w.op("Greater", distance, size + 2))
        if w.chance(0.5):
            return w.at_most(distance, size - 1)
        return w.op("Greater", self.keys, w.op("Sub", self.queries, size))

    def both(self, a, b):
        w = self.w
        if w.twisted("either condition"):
            return w.op("Or", a, b)
        way = w.pick("and", "And", "And", "product", "neither hidden")
        if way == "product":
            return w.cast(w.mul(w.cast(a, FLOAT), w.cast(b, FLOAT)), BOOL)
        return w.either_order("And", a, b) if way == "And" else w.op("Not", w.op("Or", w.op("Not", a), w.op("Not", b)))

    @cached_property
    def conditions(self):
        w, meaning = self.w, self.meaning
        wanted = ((meaning.masked, self.padding), (meaning.causal, self.causality), (meaning.window, self.window))
        conditions = [make() for is_wanted, make in wanted if is_wanted]
        w.random.shuffle(conditions)
        while len(conditions) > 1 and not self.way.endswith("for each"):
            conditions[:2] = [self.both(*conditions[:2])]
        if conditions and w.twisted("one head unmasked"):
            conditions[0] = w.op("Or", conditions[0], (np.arange(meaning.heads) == 0).reshape(-1, 1, 1))
        if conditions and w.twisted("soft mask"):
            self.fill = -4.0
        return conditions

    def as_bias(self, seen):
        w = self.w
        way = w.pick("bias", "Where", "Where not", *(("one minus", "minus one") if np.isfinite(self.fill) else ()))
        if way == "one minus":
            return w.mul(w.op("Sub", 1.0, w.cast(seen, FLOAT)), self.fill)
        if way == "minus one":
            return w.mul(w.op("Sub", w.cast(seen, FLOAT), 1.0), -self.fill)
        return (
            w.op("Where", seen, 0.0, self.fill) if way == "Where" else w.op("Where", w.op("Not", seen), self.fill, 0.0)
        )

    @cached_property
    def biases(self):
        biases = [self.as_bias(seen) for seen in self.conditions]
        if len(biases) > 1 and self.w.chance(0.5):
            biases[:2] = [self.w.either_order(self.w.pick("joined biases", "Add", "Min"), *biases[:2])]
        return biases

    @cached_property
    def position_bias(self):
        w, heads = self.w, self.meaning.heads
        if self.meaning.bias == "input":
            return self.inputs.bias
        if self.meaning.bias == "keys":
            return w.mul(w.cast(self.keys, FLOAT), w.constant(w.weight(heads, 1, 1)))
        distance = w.op("Sub", self.keys, self.queries)
        if self.meaning.bias == "alibi":
            return w.mul(w.cast(distance, FLOAT), w.constant(w.weight(1, heads, 1, 1)))
        by_distance = w.op("Gather", w.weight(2 * LONGEST, heads, spread=1), w.add(distance, LONGEST))
        return w.unsqueeze(w.transpose(by_distance, 2, 0, 1), 0)

    def add_bias(self, scores):
        return self.w.add(scores, self.position_bias) if self.meaning.bias else scores

    def select_by_arithmetic(self, scores, seen):
        """As tf2onnx writes a Where."""
        w = self.w
        kept = w.mul(w.cast(seen, FLOAT), scores)
        if w.twisted("gate without a fill"):
            return kept
        return w.add(kept, w.mul(w.cast(w.op("Not", seen), FLOAT), max(self.fill, LOWEST)))

    def apply(self, scores, are_scores=True):
        w = self.w
        if self.meaning.bias == "relative" and len(self.conditions) == 1 and w.chance(0.3):
            return w.add(scores, w.op("Where", self.conditions[0], self.position_bias, self.fill))
        scores = self.add_bias(scores)
        if self.conditions and are_scores and self.way == "arithmetic":
            return self.select_by_arithmetic(scores, self.conditions[0])
        if self.conditions and are_scores and self.way == "minimum" and self.meaning.bias != "input":
            ceiling = 0.5 if w.twisted("low minimum") else w.random.choice((np.inf, 1e9))
            return w.either_order("Min", scores, w.op("Where", self.conditions[0], ceiling, self.fill))
        if self.way.startswith("select"):
            for seen in self.conditions:
                hide = w.chance(0.5)
                scores = (
                    w.op("Where", w.op("Not", seen), self.fill, scores)
                    if hide
                    else w.op("Where", seen, scores, self.fill)
                )
            return scores
        if len(self.biases) > 1 and w.chance(0.2):
            return w.op("Sum", *self.biases, scores)
        for bias in self.biases:
            scores = w.add(scores, bias)
        return scores
