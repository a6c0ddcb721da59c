"""Verification fails on each kind of wrong result, and passes right ones."""

import json
import resource
import shutil

import jsonschema
import numpy as np
import pytest

from damaged_models import FLOAT, VOCABULARY, Sketch, image_attention, replacing, transformer
from programs import BAD_INPUT, BAD_USAGE, DEMO_DECODER, DONE, NOT_MET, ROOT, TARGETS, call_fuse, write_inputs
from small_models import refusal, save

SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
DECODER = ("causal", "cache")
LAYOUTS = [
    (),
    ("true means padding",),
    ("fixed shapes",),
    ("length first",),
    ("rows merged",),
    ("rows merged length first",),
    ("first token dropped",),
    ("fixed shapes", "length first"),
    DECODER,
]
# What the model is, what is done to it, and the first set of inputs that shows it.
DAMAGE = [
    ((), "wrong scale", "without padding"),
    ((), "scale off by 1%", "without padding"),
    ((), "mask dropped", "right-padded"),
    ((), "mask shifted", "right-padded"),
    ((), "infinity in padding", "right-padded"),
    ((), "not a number", "without padding"),
    *((layout, "one row wrong under left padding", "left-padded") for layout in LAYOUTS),
    (("causal",), "causality off by one", "without padding"),
    (("causal",), "forgets after 500 tokens", "long sequence"),
    (DECODER, "cache in the wrong slots", "without padding"),
    (DECODER, "cache wrong under left padding", "left-padded"),
    (("masked mean",), "pooled wrong under left padding", "left-padded"),
    (("fixed shapes", "masked mean"), "pooled wrong under left padding", "left-padded"),
    (("first token",), "pooled wrong under right padding", "right-padded"),
    (("plain mean",), "other values in padding", "right-padded"),
    (("plain mean",), "no weights without keys", "empty row"),
    (("fills in hidden tokens",), "other values in padding", "right-padded"),
    (("banned logits",), "scale off by 1%", "without padding"),
]
COARSE_DAMAGE = ["scaled by a quarter", "all zeros", "wrong scale", "mask dropped", "one row wrong under left padding"]
LEFT_PADDED = {"ids": np.arange(12).reshape(2, 6), "mask": np.array([[1] * 6, [0, 0, 1, 1, 1, 1]])}


def label(value):
    return ", ".join(value) or "plain" if isinstance(value, tuple) else None


def verification_of(folder, *arguments, status, **options):
    """The report's verification, and the message."""
    done = call_fuse(*arguments, "--report", folder / "report.json", status=status, **options)
    report = json.loads((folder / "report.json").read_text())
    jsonschema.validate(report, SCHEMA)
    assert report["verification"]["passed"] == (status == DONE)
    return report["verification"], done.stderr


@pytest.fixture
def compare(tmp_path):
    def compare(original, other, *flags, status, dtype=None):
        paths = [save(transformer(*traits), tmp_path / name) for traits, name in ((original, "a"), (other, "b"))]
        if dtype:
            call_fuse(paths[1], paths[1], "--dtype", dtype)
        return verification_of(tmp_path, "verify", *paths, *flags, status=status)[0]

    return compare


@pytest.mark.parametrize(("traits", "damage", "shown_by"), DAMAGE, ids=label)
def test_damage_is_caught(compare, traits, damage, shown_by):
    assert shown_by in compare(traits, (*traits, damage), status=NOT_MET)["failed_inputs"]


@pytest.mark.parametrize("marker", [-999.0, np.nan])
def test_a_value_that_the_original_looks_for_is_tried(tmp_path, marker):
    paths = save(replacing(marker, 1.0), tmp_path / "a.onnx"), save(replacing(marker, 2.0), tmp_path / "b.onnx")
    assert "special values" in verification_of(tmp_path, "verify", *paths, status=NOT_MET)[0]["failed_inputs"]


@pytest.mark.parametrize("traits", [*LAYOUTS, ("first token",), ("masked mean",), ("banned logits",)], ids=label)
def test_padding_may_hold_other_values(compare, traits):
    assert compare(traits, (*traits, "other values in padding"), status=DONE)["input_sets"] >= 6


def test_padding_of_a_fused_original_may_hold_other_values(tmp_path):
    original = save(transformer(), tmp_path / "original.onnx")
    call_fuse(original, original, "--target", "ort-cpu")
    for damage, status in (("other values in padding", DONE), ("one row wrong under left padding", NOT_MET)):
        call_fuse("verify", original, save(transformer(damage), tmp_path / "other.onnx"), status=status)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("traits", [("true means padding",), ("first token",), DECODER], ids=label)
def test_a_fused_model_passes_both_ways(tmp_path, traits, target):
    original, result = save(transformer(*traits), tmp_path / "original.onnx"), tmp_path / "fused.onnx"
    at_once, _ = verification_of(tmp_path, original, result, "--verify", "--target", target, status=DONE)
    afterwards, _ = verification_of(tmp_path, "verify", original, result, status=DONE)
    assert at_once == afterwards and at_once["input_sets"] >= 3


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("damage", COARSE_DAMAGE)
def test_damage_is_caught_in_half_types(compare, dtype, damage):
    compare(("fixed shapes",), ("fixed shapes", damage), dtype=dtype, status=NOT_MET)


@pytest.mark.parametrize(("dtype", "most"), [("fp16", 0.005), ("bf16", 0.04)])
def test_half_types_pass_within_a_few_times_their_error(compare, dtype, most):
    (output,) = compare(("fixed shapes",), ("fixed shapes",), dtype=dtype, status=DONE)["outputs"]
    assert output["rms_error"] < output["rms_tolerance"] < min(10 * output["rms_error"], most)


@pytest.mark.parametrize("original", [(), ("int8",)], ids=label)
@pytest.mark.parametrize("damage", COARSE_DAMAGE)
def test_damage_is_caught_in_int8(compare, original, damage):
    compare(("fixed shapes", *original), ("fixed shapes", "int8", damage), status=NOT_MET)


@pytest.mark.parametrize("original", [(), ("int8",)], ids=label)
def test_int8_passes_though_its_padding_moves_its_ranges(compare, original):
    other = ("int8", "banned logits", "other values in padding")
    (output,) = compare((*original, "banned logits"), other, status=DONE)["outputs"]
    assert output["error"] > 1e-3


def test_an_int8_pooler_counts_unless_it_is_picked_from_padding(compare):
    traits = ("int8", "first token")
    compare(traits, (*traits, "other values in padding"), status=DONE)
    compare(traits, (*traits, "pooled wrong under right padding"), status=NOT_MET)


def test_an_overflow_names_its_node_and_the_remedy(tmp_path):
    model = save(transformer("fixed shapes", "grows past float16"), tmp_path / "model.onnx")
    verification, message = verification_of(tmp_path, model, "--dry-run", "--verify", "--dtype", "fp16", status=NOT_MET)
    assert verification["overflowing_node"] == "sum 2"
    assert "'sum 2'" in message and "--dtype bf16" in message


def test_other_damage_in_fp16_is_not_called_an_overflow(compare):
    traits = ("fixed shapes",)
    assert compare(traits, (*traits, "not a number"), dtype="fp16", status=NOT_MET)["overflowing_node"] is None


def test_an_original_that_is_never_finite_is_refused(tmp_path):
    model = save(transformer("not a number"), tmp_path / "model.onnx")
    message = refusal(call_fuse, "verify", model, model)
    assert "the original itself is not finite" in message and "--inputs" in message


def test_an_original_that_is_not_always_finite_is_noted(compare):
    (note,) = compare(("masked mean", "divides by no tokens"), ("masked mean",), status=DONE)["notes"]
    assert "not finite" in note and "empty row" in note


def test_given_inputs_replace_the_made_up_ones(compare, tmp_path):
    flags = ("--inputs", write_inputs(tmp_path / "inputs", LEFT_PADDED))
    assert compare((), ("other values in padding",), *flags, status=DONE)["input_sets"] == 1
    compare((), ("one row wrong under left padding",), *flags, status=NOT_MET)


def test_given_inputs_that_ort_cuda_declines_are_replaced_and_noted(tmp_path):
    past = {f"past_key_values.{i}.{kind}": np.zeros((2, 2, 0, 32), "f") for i in (0, 1) for kind in ("key", "value")}
    feed = {"input_ids": LEFT_PADDED["ids"], "attention_mask": LEFT_PADDED["mask"], **past}
    inputs = write_inputs(tmp_path / "inputs", {**feed, "position_ids": np.tile(np.arange(6), (2, 1))})
    flags = ("--dry-run", "--verify", "--target", "ort-cuda", "--inputs", inputs)
    verification, _ = verification_of(tmp_path, DEMO_DECODER, *flags, status=DONE)
    assert verification["input_sets"] > 1 and "guard stops the given inputs" in verification["notes"][0]


def test_an_image_of_free_size_stays_small(tmp_path):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    model = save(image_attention(), tmp_path / "model.onnx")
    verification_of(tmp_path, "verify", model, model, "--threads", 1, status=DONE, preexec_fn=cap_memory)


@pytest.mark.parametrize("gain", [1.0, 1e7])
def test_an_original_that_magnifies_rounding_is_named(tmp_path, gain):
    def waves(function):
        s = Sketch(())
        s.output("y", s.op(function, s.op("Mul", s.dense(s.input("x", FLOAT, 2, 5, 32), "phase"), gain)), 3)
        return save(s.model(), tmp_path / function)

    _, message = verification_of(tmp_path, "verify", waves("Sin"), waves("Cos"), status=NOT_MET)
    assert ("rounding alone moves the original" in message) == (gain > 1)


def test_a_made_up_factor_is_positive(tmp_path):
    sketch = Sketch(())
    sketch.output("y", sketch.op("Log", sketch.input("speeds", FLOAT, 32)), 1)
    model = save(sketch.model(), tmp_path / "model.onnx")
    assert verification_of(tmp_path, "verify", model, model, status=DONE)[0]["notes"] == []


def test_inputs_that_cannot_be_made_up_are_asked_for(tmp_path):
    sketch = Sketch(())
    sketch.output("y", sketch.op("Reshape", sketch.input("x", FLOAT, "rows", "columns"), [VOCABULARY + 1, 11]), 2)
    model = save(sketch.model(), tmp_path / "model.onnx")
    assert "--inputs" in refusal(call_fuse, "verify", model, model)
    call_fuse("verify", model, model, "--inputs", write_inputs(tmp_path / "inputs", {"x": np.ones((11, 49), "f")}))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (DECODER, "the other model has the input 'past', which the original lacks"),
        (("first token",), "the original has the output 'y', which the other model lacks"),
        (("true means padding",), "'mask' is int64 in the original and bool in the other model"),
        (("fixed shapes",), "only the other model fixes axis 0 of input 'ids' at 3"),
    ],
    ids=label,
)
def test_different_interfaces_are_refused(tmp_path, other, cause):
    paths = save(transformer(), tmp_path / "a.onnx"), save(transformer(*other), tmp_path / "b.onnx")
    assert cause in refusal(call_fuse, "verify", *paths)


def test_outputs_are_matched_by_name(tmp_path):
    model = transformer(*DECODER)
    original = save(model, tmp_path / "a.onnx")
    model.graph.output.reverse()
    assert call_fuse("verify", original, save(model, tmp_path / "b.onnx")).stdout.startswith("Verified on 10 sets")


def test_a_missing_file_or_operand_is_named(tmp_path):
    assert "absent.onnx" in call_fuse("verify", DEMO_DECODER, tmp_path / "absent.onnx", status=BAD_INPUT).stderr
    assert "other model is missing" in call_fuse("verify", DEMO_DECODER, status=BAD_USAGE, cwd=tmp_path).stderr


def test_a_file_named_verify_is_still_fused(tmp_path):
    shutil.copy(DEMO_DECODER, tmp_path / "verify")
    assert "blocks" in call_fuse("verify", "--target", "onnx", "out.onnx", cwd=tmp_path).stdout
    assert call_fuse("verify", "verify", "out.onnx", cwd=tmp_path).stdout.startswith("Verified")
