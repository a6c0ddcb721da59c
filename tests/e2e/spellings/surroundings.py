"""What stands around attention: where the hidden keys come from, and what reads the layers' results.

An output's name says what the contract specifies of it: `whole`, `hidden` at real tokens, or `picked` in the rows where
the position that `picked.at` gives is real.
"""

from dataclasses import dataclass

import numpy as np

from spellings.meaning import VOCABULARY
from spellings.writer import BOOL, END, FLOAT, INT64

# Only these mark padding. A token that is hidden in another way is real.
MASK_INPUTS = ("mask", "mask of padding")
HIDINGS = (*MASK_INPUTS, "id", "clamped id", "value", "position", "mask and id", "mask and constant", "shifted mask")
HIDDEN_ID, HIDDEN_FROM = 0, 4
EXPERTS = 3


class Heads:
    """Each method takes the last hidden state."""

    def __init__(self, w, meaning, inputs):
        self.w, self.inputs, self.width = w, inputs, meaning.width
        self.rows, self.tokens = inputs.token_dims

    def flags(self):
        return self.inputs.new_part(self.w.cast(self.inputs.mask, INT64))

    def gate(self):
        return self.w.unsqueeze(self.w.cast(self.flags(), FLOAT), 2)

    def is_real(self):
        return self.w.unsqueeze(self.w.cast(self.flags(), BOOL), 2)

    def whole(self, x, rank):
        self.w.output("whole", x, *[None] * rank)

    def total(self, x):
        self.whole(self.w.reduce("ReduceSum", x, 1, keep=False), 2)

    def by_token(self, x):
        self.w.output("hidden", x, self.rows, self.tokens, None)

    def picked(self, x, position):
        self.w.output("picked", x, self.rows, self.width)
        self.w.output("picked.at", self.w.cast(position, FLOAT), self.rows)

    def in_each_row(self, position):
        return self.w.op("Expand", position, self.w.shape(self.w.size(self.inputs.ids, 0)))

    def look_up(self, x, position):
        w = self.w
        way = w.pick("lookup", "GatherElements", "flat", w.since(12, "GatherND"))
        if way == "GatherND":
            return w.op("GatherND", x, w.unsqueeze(position, 1), batch_dims=1)
        if way == "flat":
            starts = w.mul(w.range(0, w.size(x, 0)), w.size(x, 1))
            return w.op("Gather", w.op("Reshape", x, [-1, self.width]), w.add(starts, position))
        indices = w.op("Expand", w.unsqueeze(position, 1, 2), [1, 1, self.width])
        return w.squeeze(w.op("GatherElements", x, indices, axis=1), 1)

    def count(self):
        return self.w.reduce("ReduceSum", self.flags(), 1, keep=False)

    def previous(self, x):
        return self.w.op("Pad", self.w.slice(x, 1, 0, -1), [0, 1, 0, 0, 0, 0])

    def tokens_as_they_are(self, x):
        self.by_token(x)

    def channels_first_and_back(self, x):
        w = self.w
        pointwise = w.op("Conv", w.transpose(x, 0, 2, 1), w.weight(8, self.width, 1))
        self.by_token(w.transpose(w.op("Softmax", pointwise, axis=1) if w.opset >= 13 else pointwise, 0, 2, 1))

    def unit_length(self, x):
        w = self.w
        turned = w.transpose(x, 0, 2, 1)
        self.by_token(w.transpose(w.op("Div", turned, w.reduce("ReduceL2", turned, 1)), 0, 2, 1))

    def best_channel(self, x):
        self.by_token(self.w.cast(self.w.op("ArgMax", x, axis=2), FLOAT))

    def masked_sum(self, x):
        w = self.w
        self.total(w.mul(x, self.gate()) if w.chance(0.5) else w.op("Where", self.is_real(), x, 0.0))

    def masked_maximum(self, x):
        self.whole(self.w.reduce("ReduceMax", self.w.op("Where", self.is_real(), x, -100.0), 1, keep=False), 2)

    def product_with_the_mask(self, x):
        self.whole(self.w.op("MatMul", self.w.transpose(self.gate(), 0, 2, 1), x), 3)

    def masked_logits(self, x):
        self.whole(self.w.op("Where", self.is_real(), x, -100.0), 3)

    def masked_convolution(self, x):
        w = self.w
        self.whole(
            w.op("Conv", w.transpose(w.mul(x, self.gate()), 0, 2, 1), w.weight(4, self.width, 3), pads=[2, 0]), 3
        )

    def first_slot(self, x):
        w = self.w
        first = w.op("Gather", x, 0, axis=1) if w.chance(0.5) else w.squeeze(w.slice(x, 1, 0, 1), 1)
        self.picked(first, self.in_each_row(0))

    def last_slot(self, x):
        self.picked(self.w.op("Gather", x, -1, axis=1), self.in_each_row(-1))

    def last_counted_token(self, x):
        position = self.w.op("Mod", self.w.op("Sub", self.count(), 1), self.inputs.new)
        self.picked(self.look_up(x, position), position)

    def experts(self, x):
        w = self.w
        rows = w.op("Reshape", x, [-1, self.width])
        choice = w.op("ArgMax", w.op("MatMul", rows, w.weight(self.width, EXPERTS)), axis=1, keepdims=0)
        for expert in range(EXPERTS):
            chosen = w.transpose(w.op("NonZero", w.op("Equal", choice, expert)), 1, 0)
            mine = w.op("GatherND", rows, chosen)
            rows = w.op("ScatterND", rows, chosen, w.op("MatMul", mine, w.weight(self.width, self.width, spread=0.1)))
        self.by_token(w.op("Reshape", rows, w.op("Shape", x)))

    def plain_mean(self, x):
        self.whole(self.w.reduce(self.w.random.choice(("ReduceMean", "ReduceMax")), x, 1, keep=False), 2)

    def sum_of_all_rows(self, x):
        w = self.w
        self.whole(w.reduce("ReduceSum", w.op("Reshape", x, [-1, self.width]), 0, keep=False), 1)

    def sum_under_the_next_flag(self, x):
        self.total(self.w.mul(self.w.slice(x, 1, 0, -1), self.w.slice(self.gate(), 1, 1, END)))

    def sum_under_another_rows_mask(self, x):
        self.total(self.w.mul(x, self.w.slice(self.gate(), 0, 0, 1)))

    def sum_of_the_hidden(self, x):
        self.total(self.w.mul(x, self.w.op("Sub", 1.0, self.gate())))

    def sum_under_a_soft_mask(self, x):
        self.total(self.w.mul(x, self.w.add(self.gate(), 0.5)))

    def softmax_over_tokens(self, x):
        w = self.w
        weights = w.op("Softmax", w.transpose(w.op("MatMul", x, w.weight(self.width, 1)), 0, 2, 1), axis=2)
        self.whole(w.op("MatMul", weights, x), 3)

    def imputed(self, x):
        w, given = self.w, self.w.constant(self.w.weight(self.width))
        way = w.pick("imputation", "Where", "two products", "difference")
        if way == "Where":
            self.whole(w.op("Where", self.is_real(), given, x), 3)
        elif way == "two products":
            self.whole(w.add(w.mul(self.gate(), given), w.mul(w.op("Sub", 1.0, self.gate()), x)), 3)
        else:
            self.whole(w.add(x, w.mul(self.gate(), w.op("Sub", given, x))), 3)

    def list_of_the_hidden(self, x):
        w = self.w
        self.whole(w.op("GatherND", x, w.transpose(w.op("NonZero", w.op("Equal", self.flags(), 0)), 1, 0)), 2)

    def first_hidden_token(self, x):
        self.whole(self.look_up(x, self.w.op("ArgMin", self.flags(), axis=1, keepdims=0)), 2)

    def named_position(self, x):
        self.whole(self.look_up(x, "readout"), 2)

    def with_the_previous_token(self, x):
        self.by_token(self.w.add(x, self.previous(x)))

    def only_the_previous_token(self, x):
        self.by_token(self.previous(x))

    def reversed_tokens(self, x):
        self.by_token(self.w.slice(x, 1, -1, -END, -1))

    def first_slot_for_all(self, x):
        self.by_token(self.w.op("Expand", self.w.slice(x, 1, 0, 1), self.w.op("Shape", x)))

    def convolution(self, x):
        w = self.w
        padded = w.op("Pad", w.transpose(x, 0, 2, 1), [0, 0, 2, 0, 0, 0])
        self.by_token(w.transpose(w.op("Conv", padded, w.weight(4, self.width, 3, spread=0.1)), 0, 2, 1))

    def rank_among_like_tokens(self, x):
        w = self.w
        is_chosen = w.cast(w.op("Less", w.op("ArgMax", x, axis=2), self.width // 2), INT64)
        self.by_token(w.cast(w.op("CumSum", is_chosen, 1), FLOAT))

    def count_of_a_list(self, x):
        w = self.w
        listed = w.op("NonZero", w.op("Less", w.op("ArgMax", x, axis=2, keepdims=0), self.width // 2))
        self.whole(w.cast(w.op("Shape", listed), FLOAT), 1)

    def tokens_as_channels(self, x):
        w = self.w
        self.by_token(w.transpose(w.reshape(x, w.size(x, 0), self.width, w.size(x, 1)), 0, 2, 1))


# Padding must still go in front of the first kind, and must stay in front of the second.
SPARING_HEADS = (
    Heads.tokens_as_they_are,
    Heads.channels_first_and_back,
    Heads.best_channel,
    Heads.masked_sum,
    Heads.masked_maximum,
    Heads.product_with_the_mask,
    Heads.masked_logits,
    Heads.masked_convolution,
    Heads.first_slot,
    Heads.last_slot,
    Heads.last_counted_token,
    Heads.experts,
)
READING_HEADS = (
    Heads.unit_length,
    Heads.plain_mean,
    Heads.sum_of_all_rows,
    Heads.sum_under_the_next_flag,
    Heads.sum_under_another_rows_mask,
    Heads.sum_of_the_hidden,
    Heads.sum_under_a_soft_mask,
    Heads.softmax_over_tokens,
    Heads.imputed,
    Heads.list_of_the_hidden,
    Heads.first_hidden_token,
    Heads.named_position,
    Heads.with_the_previous_token,
    Heads.only_the_previous_token,
    Heads.reversed_tokens,
    Heads.first_slot_for_all,
    Heads.convolution,
    Heads.rank_among_like_tokens,
    Heads.count_of_a_list,
    Heads.tokens_as_channels,
)
HEADS = (*SPARING_HEADS, *READING_HEADS)
MASKING_HEADS = (
    Heads.masked_sum,
    Heads.masked_maximum,
    Heads.product_with_the_mask,
    Heads.masked_logits,
    Heads.masked_convolution,
)


@dataclass(frozen=True)
class Surroundings:
    hiding: str = "mask"
    head: object = None
    context: str = ""
    subgraph: str = ""

    @property
    def marks_padding(self):
        return self.hiding in MASK_INPUTS


def draw_surroundings(random, turn, meaning):
    """Every head comes up in turn. Hidden keys that follow from the new tokens cannot cover a cache."""
    other_hiding = not meaning.cache and random.random() < 0.4
    return Surroundings(
        hiding=random.choice(HIDINGS if other_hiding else MASK_INPUTS),
        head=HEADS[turn % len(HEADS)],
        context=random.choice(("", "", "", "branch", "choice", "clamped count")),
        subgraph=random.choice(("", "", "", "layers", "head")),
    )


def hide_keys(w, inputs, hiding, dims):
    """1 for each key that is seen."""
    if hiding == "mask":
        return w.input("attention_mask", inputs.mask_type, *dims)
    if hiding == "mask of padding":
        return w.op("Not", w.cast(w.input("padding_mask", inputs.mask_type, *dims), BOOL))
    if hiding == "value":
        return w.op("Not", w.op("IsNaN", w.input("measured", FLOAT, *dims)))
    slots = w.op("Expand", w.range(0, w.size(inputs.ids, 1)), w.op("Shape", inputs.ids))
    by_id = w.cast(inputs.ids, BOOL) if w.chance(0.5) else w.op("Not", w.op("Equal", inputs.ids, HIDDEN_ID))
    if hiding.endswith("id") and "mask" not in hiding:
        return by_id
    if hiding == "position":
        return w.op("Less", slots, HIDDEN_FROM)
    mask = w.cast(w.input("attention_mask", inputs.mask_type, *dims), INT64)
    if hiding == "shifted mask":
        return w.op("Pad", w.slice(mask, 1, 0, -1), [0, 1, 0, 0], 1)
    return w.op("And", w.cast(mask, BOOL), by_id if hiding == "mask and id" else w.op("Greater", slots, 0))


def embed(w, inputs, surroundings, width):
    table, ids = w.weight(VOCABULARY, width, mean=0.3, spread=1), inputs.ids
    if surroundings.hiding == "clamped id":
        ids = w.op("Where", w.op("Less", ids, 1), 1, ids)
    x = w.op("Gather", table, ids)
    if surroundings.hiding == "value":
        known = w.op("Where", w.op("IsNaN", "measured"), 0.0, "measured")
        x = w.add(x, w.mul(w.unsqueeze(known, 2), w.constant(w.weight(width))))
    if surroundings.head is Heads.named_position:
        w.input("readout", INT64, inputs.token_dims[0])
    return add_context(w, inputs, surroundings.context, x, width) if surroundings.context else x


def add_context(w, inputs, way, x, width):
    """A further input, which callers leave empty when they have none."""
    context = w.input("context", FLOAT, inputs.token_dims[0], "context_length", width)
    length, total = w.size(context, 1), w.reduce("ReduceSum", context, 1)
    default = w.constant(w.weight(1, 1, width, spread=1))
    if way == "clamped count":
        count = w.op("Where", w.op("Less", length, 1), 1, length)
        return w.add(x, w.op("Div", w.add(total, default), w.cast(count, FLOAT)))
    is_given = w.op("Greater", length, 0)
    if way == "choice":
        return w.add(x, w.op("Where", is_given, total, default))
    return w.branch(is_given, lambda: w.add(x, total), lambda: w.add(x, default))


def adapt_feed(feed, mask, surroundings):
    """Hides the mask's zeros in the way that the model looks for."""
    hidden = mask[:, mask.shape[1] - feed["input_ids"].shape[1] :] == 0
    if surroundings.hiding.endswith("id"):
        feed["input_ids"][np.roll(hidden, 2, 1) if "mask" in surroundings.hiding else hidden] = HIDDEN_ID
    if "measured" in feed:
        feed["measured"][hidden] = np.nan
    if "readout" in feed:
        feed["readout"] = hidden.argmax(1)
