"""Whole models: embeddings, layers and pooling."""

import random
from dataclasses import replace
from typing import NamedTuple

import onnx

from feeds import Step
from spellings import attention, masks, norms, rotary, weights, wrappers
from spellings.inputs import Inputs
from spellings.meaning import LONGEST, Meaning, draw_meaning, vary_layer
from spellings.surroundings import Heads, Surroundings, draw_surroundings, embed
from spellings.writer import END, FLOAT, Writer

# These let real tokens see padded ones, or see where they stand, so padding cannot simply be removed around them.
MIXING_TWISTS = (
    "mean over all positions",
    "tokens shifted",
    "running sum",
    "rows mixed",
    "embedding between layers",
    "scaled by the length",
    "pooled without the mask",
)
TWISTS = (*norms.TWISTS, *masks.TWISTS, *rotary.TWISTS, *attention.TWISTS, *weights.TWISTS, *MIXING_TWISTS)
FEED_FORWARD_WIDTH = 40
MAX_ATTEMPTS = 500
PLAIN, TWISTED, SURROUNDED, KINDS_OF_CASE = range(4)


class Case(NamedTuple):
    model: onnx.ModelProto
    unwrapped: onnx.ModelProto
    last_state: str
    meaning: Meaning
    surroundings: Surroundings
    twist: str | None
    choices: dict
    fixed_step: Step

    def __str__(self):
        spelling = "; ".join(
            f"{topic}: {', '.join(map(str, dict.fromkeys(made)))}" for topic, made in self.choices.items()
        )
        opset = self.model.opset_import[0].version
        return f"opset {opset}, twist: {self.twist}\n{self.meaning}\n{self.surroundings}\n{spelling}"


class Transformer:
    def __init__(self, w, meaning, surroundings):
        self.w, self.meaning, self.surroundings = w, meaning, surroundings
        self.inputs = Inputs(w, meaning, surroundings.hiding)
        self.attention = self.make_attention(meaning)

    def make_attention(self, meaning):
        w, inputs = self.w, self.inputs
        turn = rotary.Rotary(w, meaning, inputs) if meaning.rotary_channels else None
        return attention.Attention(w, meaning, inputs, masks.Masks(w, meaning, inputs), turn)

    def norm(self, x):
        return (norms.rms_norm if self.meaning.rms else norms.layer_norm)(self.w, x, self.meaning.width)

    def dense(self, x, rows, columns):
        w = self.w
        bias = w.weight(columns) if w.chance(0.5) else None
        return w.linear(x, w.weight(rows, columns, spread=rows**-0.5), bias, self.inputs.token_sizes(x))

    def residual(self, x, branch):
        if self.meaning.norm_first:
            return self.w.add(x, branch(self.norm(x)))
        return self.norm(self.w.add(x, branch(x)))

    def feed_forward(self, x):
        w, width = self.w, self.meaning.width
        hidden = norms.gelu(w, self.dense(x, width, FEED_FORWARD_WIDTH))
        if w.chance(0.3):
            hidden = w.mul(hidden, self.dense(x, width, FEED_FORWARD_WIDTH))
        return self.dense(hidden, FEED_FORWARD_WIDTH, width)

    def position_embedding(self):
        return self.w.op("Gather", self.w.weight(LONGEST, self.meaning.width), self.inputs.query_slots)

    def mix(self, x):
        w = self.w
        if w.twisted("mean over all positions"):
            return w.add(x, w.reduce("ReduceMean", x, 1))
        if w.twisted("tokens shifted"):
            return w.add(x, w.concat(1, w.slice(x, 1, -1, END), w.slice(x, 1, 0, -1)))
        if w.twisted("running sum"):
            return w.add(x, w.mul(w.op("CumSum", x, 1), 0.2))
        if w.twisted("rows mixed"):
            return w.add(x, w.slice(x, 0, -1, END))
        if w.twisted("scaled by the length"):
            return w.op("Div", x, w.op("Sqrt", w.cast(w.size(x, 1), FLOAT)))
        return w.add(x, self.position_embedding()) if w.twisted("embedding between layers") else x

    def layer(self, x, index):
        meaning = self.meaning
        inner = meaning.heads * meaning.value_size
        if index and self.w.pick("later layers", "alike", "varied") == "varied":
            self.attention = self.make_attention(vary_layer(meaning, self.w.random))
        x = self.residual(x, lambda y: self.dense(self.attention.apply(y, index), inner, meaning.width))
        if meaning.cross:
            x = self.residual(x, lambda y: self.dense(self.attention.across(y), inner, meaning.width))
        return self.residual(self.mix(x), self.feed_forward)

    def pool(self, x):
        w, dims = self.w, (self.inputs.token_dims[0], self.meaning.width)
        if w.twisted("pooled without the mask"):
            w.output("pooled", w.reduce(w.random.choice(("ReduceMean", "ReduceMax")), x, 1, keep=False), *dims)
        elif self.meaning.pooling == "first":
            w.output("pooler_output", w.op("Tanh", w.op("Gather", x, 0, axis=1)), *dims)
        elif self.meaning.pooling == "mean":
            real = w.unsqueeze(w.cast(self.inputs.mask, FLOAT), 2)
            total, count = (w.reduce("ReduceSum", part, 1, keep=False) for part in (w.mul(x, real), real))
            w.output("pooled", w.op("Div", total, w.op("Max", count, 1e-9)), *dims)

    def wrap(self, model, first_layer_node, first_head_node):
        if self.surroundings.subgraph == "layers":
            wrappers.into_branches(model, first_layer_node, first_head_node)
        elif self.surroundings.subgraph == "head":
            wrappers.into_branches(model, first_head_node)
        elif not self.surroundings.head:
            wrapper = self.w.pick("wrapper", *["none"] * 10, "function", "branches")
            if wrapper != "none":
                (wrappers.into_function if wrapper == "function" else wrappers.into_branches)(model)
        return model

    def write(self):
        w, meaning, surroundings = self.w, self.meaning, self.surroundings
        x = embed(w, self.inputs, surroundings, meaning.width)
        first_layer_node = len(w.nodes)
        if not meaning.rotary_channels:
            x = w.add(x, self.position_embedding())
        for index in range(meaning.layers):
            x = self.layer(x, index)
        first_head_node = len(w.nodes)
        if surroundings.head:
            self.inputs.forget_sizes()
            surroundings.head(Heads(w, meaning, self.inputs), x)
        else:
            w.output("hidden", x, *self.inputs.token_dims, meaning.width)
            self.pool(x)
        wrapped = self.wrap(w.model(), first_layer_node, first_head_node)
        return Case(wrapped, w.model(), x, meaning, surroundings, w.twist, w.choices, self.inputs.fixed_step)


def make_surrounded_case(seed):
    generator = random.Random(f"{seed} meaning")
    meaning = replace(draw_meaning(generator), masked=True, softcap=0.0)
    w = Writer(f"{seed} spelling", None)
    w.keeps_dead_rows = True
    return Transformer(w, meaning, draw_surroundings(generator, seed // KINDS_OF_CASE, meaning)).write()


def make_case(seed):
    """In turn: a plain transformer, one with a twist, and one in other surroundings. Every twist comes up in turn."""
    turn, kind = divmod(seed, KINDS_OF_CASE)
    if kind == SURROUNDED:
        return make_surrounded_case(seed)
    twists = random.Random(turn // len(TWISTS)).sample(TWISTS, len(TWISTS))
    twist = twists[turn % len(TWISTS)] if kind == TWISTED else None
    for attempt in range(MAX_ATTEMPTS):
        w = Writer(f"{seed} spelling {attempt}", twist)
        case = Transformer(w, draw_meaning(random.Random(f"{seed} meaning {attempt}")), Surroundings()).write()
        if w.twist_was_used or not twist:
            return case
    raise AssertionError(f"no model had a place for the twist {twist!r}")
