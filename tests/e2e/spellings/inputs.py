"""A model's inputs, and the sizes and positions that follow from them."""

from functools import cached_property

from feeds import SOURCE_TOKENS, Step
from spellings.surroundings import hide_keys
from spellings.writer import BOOL, END, FLOAT, INT32, INT64

KINDS = ("key", "value")


class Inputs:
    def __init__(self, w, meaning, hiding):
        self.w, self.meaning = w, meaning
        self.fixed_step = Step(new=5, past=4 if meaning.cache else 0, batch=w.random.choice((1, 3)))
        batch, new, past, total = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
        if meaning.fixed_shapes:
            batch, new, past = self.fixed_step.batch, self.fixed_step.new, self.fixed_step.past
            total = past + new
        self.token_dims = (batch, new)
        self.total_dim = total

        self.ids = w.input("input_ids", INT64, batch, new)
        self.mask_type = w.random.choice((INT64, INT64, INT64, INT32, BOOL, FLOAT))
        w.choices["mask type"] = [self.mask_type]
        self.mask = meaning.masked and hide_keys(w, self, hiding, (batch, total if meaning.cache else new))
        if meaning.rotary_channels and meaning.positions == "input":
            w.input("position_ids", INT64, batch, new)
        if meaning.cross:
            source = SOURCE_TOKENS if meaning.fixed_shapes else "encoder_sequence_length"
            self.source = w.input("encoder_hidden_states", FLOAT, batch, source, meaning.width)
            self.source_mask = w.input("encoder_attention_mask", INT64, batch, source)
        if meaning.bias == "input":
            self.bias = w.input("bias", FLOAT, batch, w.random.choice((1, meaning.heads)), new, total)
        self.past = [
            [w.input(f"past_key_values.{layer}.{kind}", FLOAT, *self.cache_dims(kind, past)) for kind in KINDS]
            for layer in range(meaning.layers if meaning.cache else 0)
        ]

    def cache_dims(self, kind, length):
        meaning = self.meaning
        dims = (
            self.token_dims[0],
            meaning.kv_heads,
            length,
            meaning.head_size if kind == "key" else meaning.value_size,
        )
        return [dims[axis] for axis in meaning.cache_order]

    def token_sizes(self, x=None):
        """The batch and the number of new tokens, read off an activation or an input."""
        if self.meaning.fixed_shapes and self.w.chance(0.7):
            return self.token_dims
        source = x if x and self.w.chance(0.6) else self.ids
        return self.w.size(source, 0), self.w.size(source, 1)

    def forget_sizes(self):
        """Later nodes then read none that the layers made, which may lie in a branch."""
        for name in ("new", "past_length"):
            self.__dict__.pop(name, None)

    @cached_property
    def new(self):
        return self.w.size(self.ids, 1)

    @cached_property
    def past_length(self):
        return self.w.size(self.past[0][0], self.meaning.cache_order.index(2)) if self.past else 0

    @cached_property
    def total(self):
        if self.mask and self.w.pick("total", "mask", "sum") == "mask":
            return self.w.size(self.mask, 1)
        return self.w.add(self.past_length, self.new) if self.past else self.new

    @cached_property
    def key_slots(self):
        return self.w.range(0, self.total)

    @cached_property
    def query_slots(self):
        w = self.w
        way = w.pick("query slots", "range", "shifted", "sliced")
        if way == "shifted":
            return w.add(w.range(0, self.new), self.past_length)
        if way == "sliced":
            return w.slice(self.key_slots, 0, self.past_length, END)
        return w.range(self.past_length, self.total)

    def new_part(self, x):
        """Of something [batch, total]."""
        if not self.past:
            return x
        return self.w.slice(x, 1, self.past_length if self.w.chance(0.5) else self.w.op("Neg", self.new), END)

    @cached_property
    def positions(self):
        """[batch or 1, new]"""
        w = self.w
        if self.meaning.positions == "input":
            return "position_ids"
        if self.meaning.positions == "slots":
            return w.unsqueeze(self.query_slots, 0)
        mask = w.cast(self.mask, INT64)
        return self.new_part(w.op("Where", w.op("Equal", mask, 0), 1, w.op("Sub", w.op("CumSum", mask, 1), 1)))
