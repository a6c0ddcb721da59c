"""Rotary embeddings, by halves or interleaved, of all channels or the first few."""

import numpy as np

from spellings.meaning import LONGEST
from spellings.writer import END, FLOAT

TWISTS = (
    "rotates backwards",
    "keys not rotated",
    "keys at another base",
    "keys one position on",
    "positions doubled",
    "sine and cosine swapped",
    "reflects instead",
    "pairs and angles disagree",
    "halves differ in frequency",
    "last channels rotate",
    "only the cosine scaled",
    "matrix mixes more",
    "assignments overlap",
)


class Rotary:
    def __init__(self, w, meaning, inputs):
        self.w, self.meaning, self.inputs = w, meaning, inputs
        self.pairs = meaning.rotary_channels // 2
        self.frequencies = w.random.choice((100.0, 10000.0)) ** -(np.arange(self.pairs) / self.pairs)
        self.amplitude = w.pick("amplitude", 1.0, 1.0, 1.0, 1.2)
        self.source = w.pick("angles", "MatMul", "Mul", "table", "table made in the graph")
        self.way = w.pick("rotation", "turned copy", "turned copy", "by pairs")
        self.has_axes = meaning.position_axes > 1 and self.pairs >= meaning.position_axes
        self.widen_first = self.way == "turned copy" and not self.has_axes and w.chance(0.6)
        self.axes_in_turn = w.chance(0.5)
        self.made = {}

    def widen(self, x, last_axis):
        """One angle for each pair becomes one for each channel."""
        w = self.w
        if self.meaning.interleaved == w.twisted("pairs and angles disagree"):
            other = w.mul(x, 0.5) if w.twisted("halves differ in frequency") else x
            return w.concat(-1, x, other) if other != x or w.chance(0.8) else w.op("Tile", x, [1] * last_axis + [2])
        if w.chance(0.3):
            return w.op("Gather", x, np.arange(2 * self.pairs) // 2, axis=last_axis)
        column = w.unsqueeze(x, last_axis + 1)
        doubled = w.concat(-1, column, column) if w.chance(0.5) else w.op("Tile", column, [1] * (last_axis + 1) + [2])
        return w.op("Reshape", doubled, [0] * last_axis + [2 * self.pairs])

    def angles(self, positions, frequencies):
        """[batch or 1, new, pairs], or a table's [positions, pairs]."""
        w = self.w
        if self.source == "table":
            return w.constant(np.outer(np.arange(4 * LONGEST), frequencies))
        if self.source == "table made in the graph":
            return w.mul(w.unsqueeze(w.cast(w.range(0, 4 * LONGEST), FLOAT), 1), w.constant(frequencies))
        if self.source == "Mul":
            return w.mul(w.unsqueeze(w.cast(positions, FLOAT), 2), w.constant(frequencies))
        column = w.op("Expand", frequencies.reshape(1, -1, 1), w.shape(w.size(positions, 0), 1, 1))
        return w.transpose(w.op("MatMul", column, w.cast(w.unsqueeze(positions, 1), FLOAT)), 0, 2, 1)

    def from_all_axes(self, waves):
        """Of [axes, batch, new, pairs], each pair takes the wave of one axis, in runs or in turn."""
        w, axes = self.w, self.meaning.position_axes
        each = [w.op("Gather", waves, axis) for axis in range(axes)]
        if self.axes_in_turn:
            for axis in range(1, axes):
                each[0] = w.assign(
                    each[0], 3, 2, range(axis, self.pairs, axes), w.slice(each[axis], 2, axis, END, axes)
                )
            return each[0]
        ends = [self.pairs * axis // axes for axis in range(axes + 1)]
        return w.concat(-1, *(w.slice(each[axis], 2, ends[axis], ends[axis + 1]) for axis in range(axes)))

    def make_waves_of_axes(self):
        w, along = self.w, self.w.unsqueeze(self.inputs.positions, 0)
        positions = w.concat(0, along, w.op("Div", along, 3), w.op("Mod", along, 3))
        angles = w.mul(w.unsqueeze(w.cast(positions, FLOAT), 3), w.constant(self.frequencies))
        waves = [self.from_all_axes(w.op(op_type, angles)) for op_type in ("Cos", "Sin")]
        return [self.widen(wave, 2) for wave in waves] if self.way == "turned copy" else waves

    def make_waves(self, for_keys):
        w, positions, is_table = self.w, self.inputs.positions, self.source.startswith("table")
        if self.has_axes:
            return self.make_waves_of_axes()
        if w.twisted("positions doubled"):
            positions = w.mul(positions, 2)
        if for_keys and w.twisted("keys one position on"):
            positions = w.add(positions, 1)
        angles = self.angles(
            positions, self.frequencies * (0.5 if for_keys and w.twisted("keys at another base") else 1)
        )
        if self.widen_first:
            angles = self.widen(angles, 1 if is_table else 2)
        waves = [w.op("Cos", angles), w.op("Sin", angles)]
        if self.amplitude != 1:
            waves = [w.mul(wave, self.amplitude) for wave in waves]
        if w.twisted("only the cosine scaled"):
            waves[0] = w.mul(waves[0], 0.7)
        if is_table:
            waves = [w.op("Gather", wave, positions) for wave in waves]
        if self.way == "turned copy" and not self.widen_first:
            waves = [self.widen(wave, 2) for wave in waves]
        return waves[::-1] if w.twisted("sine and cosine swapped") else waves

    def waves(self, for_keys, head_axis):
        for_keys = for_keys and self.w.twist in TWISTS
        if for_keys not in self.made:
            self.made[for_keys] = self.make_waves(for_keys)
        return [self.w.unsqueeze(wave, head_axis) for wave in self.made[for_keys]]

    def unpair(self, x):
        w = self.w
        if not self.meaning.interleaved:
            return w.split(x, -1, self.pairs, self.pairs)
        if w.chance(0.6):
            return [w.slice(x, 3, start, END, 2) for start in (0, 1)]
        pairs = w.op("Reshape", x, [0, 0, 0, self.pairs, 2])
        return [w.op("Gather", pairs, index, axis=4) for index in (0, 1)]

    def places(self):
        """Of the first and the second channel of each pair."""
        channels = np.arange(2 * self.pairs)
        return (channels[::2], channels[1::2]) if self.meaning.interleaved else np.split(channels, 2)

    def turned_by_a_matrix(self, x):
        matrix, (first, second) = np.zeros((2 * self.pairs,) * 2, np.float32), self.places()
        matrix[second, first], matrix[first, second] = -1, 1
        matrix[0, 0] = self.w.twisted("matrix mixes more")
        return self.w.op("MatMul", x, matrix)

    def pair(self, first, second):
        w = self.w
        if w.pick("pairing", *["joined"] * 5, "assigned") == "assigned":
            places = self.places()
            whole = w.op("ConstantOfShape", w.shape(*(w.size(first, axis) for axis in range(3)), 2 * self.pairs))
            whole = w.assign(whole, 4, 3, places[0], first)
            return w.assign(whole, 4, 3, places[1] - w.twisted("assignments overlap"), second)
        if not self.meaning.interleaved:
            return w.concat(w.random.choice((-1, 3)), first, second)
        return w.op("Reshape", w.concat(4, w.unsqueeze(first, 4), w.unsqueeze(second, 4)), [0, 0, 0, -1])

    def rotate(self, x, cos, sin):
        w = self.w
        first, second = self.unpair(x)
        if w.twisted("rotates backwards"):
            sin = w.negate(sin)
        reflects = w.twisted("reflects instead")
        if self.way == "by pairs":
            new_first = (w.add if reflects else w.sub)(w.mul(first, cos), w.mul(second, sin))
            return self.pair(new_first, w.add(w.mul(second, cos), w.mul(first, sin)))
        if not reflects and w.pick("turned copy", *["sliced"] * 5, "matrix") == "matrix":
            return w.add(w.mul(x, cos), w.mul(self.turned_by_a_matrix(x), sin))
        if not reflects and w.chance(0.2):
            return w.sub(w.mul(x, cos), w.mul(self.pair(second, w.negate(first)), sin))
        return w.add(w.mul(x, cos), w.mul(self.pair(second if reflects else w.negate(second), first), sin))

    def apply(self, x, for_keys, head_axis):
        w, channels = self.w, self.meaning.rotary_channels
        if for_keys and w.twisted("keys not rotated"):
            return x
        waves, rest = self.waves(for_keys, head_axis), self.meaning.head_size - channels
        if not rest:
            return self.rotate(x, *waves)
        if w.twisted("last channels rotate"):
            kept, turning = w.split(x, -1, rest, channels)
            return w.concat(-1, kept, self.rotate(turning, *waves))
        turning, kept = w.split(x, -1, channels, rest)
        return w.concat(-1, self.rotate(turning, *waves), kept)
