"""Makes inputs for the usual transformer interfaces, and compares outputs on real tokens."""

from typing import NamedTuple

import numpy as np
import onnx

SMALLEST_VOCABULARY = 64
SOURCE_TOKENS = 13


class Step(NamedTuple):
    """The shape of one call. Padding is none, left, right, gaps or empty; the first row never has any."""

    padding: str = "none"
    new: int = 11
    past: int = 0
    batch: int = 3
    context: int = 2

    def __str__(self):
        return f"{self.padding}-batch{self.batch}-past{self.past}-new{self.new}"


def make_mask(padding, batch, length, generator):
    lengths = generator.integers(1, max(length, 2), batch)
    lengths[0] = length
    mask = np.arange(length) < lengths[:, None]
    masks = {"none": np.ones_like(mask), "right": mask, "left": mask[:, ::-1], "gaps": generator.permuted(mask, axis=1)}
    masks["empty"] = mask & (np.arange(batch) != 1)[:, None]
    return masks[padding].astype(np.int64)


def make_feed(model, step, seed=0):
    """Inputs for a model file. The cache is random, also in padded slots, which no real token may see."""
    generator = np.random.default_rng(seed)
    total = step.past + step.new
    mask = make_mask(step.padding, step.batch, total, generator)
    known = {
        "input_ids": generator.integers(2, SMALLEST_VOCABULARY, (step.batch, step.new)),
        "token_type_ids": generator.integers(0, 2, (step.batch, step.new)),
        "attention_mask": mask,
        "padding_mask": 1 - mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, step.past :],
        "encoder_attention_mask": make_mask(step.padding, step.batch, SOURCE_TOKENS, generator),
    }
    sizes = {
        "batch_size": step.batch,
        "sequence_length": step.new,
        "past_sequence_length": step.past,
        "total_sequence_length": total,
        "encoder_sequence_length": SOURCE_TOKENS,
        "context_length": step.context,
    }
    feed = {}
    for value in onnx.load(model, load_external_data=False).graph.input:
        tensor = value.type.tensor_type
        array = known.get(value.name)
        if array is None:
            array = generator.standard_normal([dim.dim_value or sizes[dim.dim_param] for dim in tensor.shape.dim])
        feed[value.name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feed


def real_part(name, value, feed):
    """The elements of an output that a fused model must keep: those that belong to no padded position."""
    real = feed["attention_mask"] != 0
    if name.startswith("present"):
        return value.transpose(0, 2, 1, 3)[real]
    if name == "pooler_output":
        return value[real[:, 0]]
    return value[real[:, -value.shape[1] :]]


def assert_same_on_real_tokens(actual, expected, feed, tolerance):
    assert sorted(actual) == sorted(expected)
    for name, wanted in expected.items():
        found = actual[name].astype(np.float32)
        assert found.shape == wanted.shape, name
        assert np.isfinite(found).all(), name
        np.testing.assert_allclose(
            real_part(name, found, feed), real_part(name, wanted, feed), rtol=tolerance, atol=tolerance, err_msg=name
        )
