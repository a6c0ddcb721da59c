"""Every spelling of a transformer fuses, and no small change of its meaning or its surroundings is lost.

SPELLING_SEEDS=FIRST-LAST runs other seeds than the usual few.
"""

import os

import numpy as np
import onnx
import pytest

from programs import call_fuse, count_operators, run_bundled, run_stock
from spellings.judge import FUSED, TARGETS, TOLERANCE, difference, half_tolerance, judge, judge_conversion, make_trials
from spellings.layouts import make_layout
from spellings.transformer import KINDS_OF_CASE, make_case

FIRST, _, LAST = os.environ.get("SPELLING_SEEDS", "0-95").partition("-")
LAYOUT_SEEDS = 96


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_result_equals_original(seed, tmp_path):
    case, source = make_case(seed), tmp_path / "original.onnx"
    onnx.save(case.model, source)
    trials = make_trials(case, source)
    faults = [f"--target {target}: {fault}" for target in TARGETS for fault in judge(case, trials, source, target)]
    if not case.twist and not case.surroundings.head:
        dtype = "bf16" if seed % 2 else "fp16"
        faults += [f"--dtype {dtype}: {fault}" for fault in judge_conversion(case, trials, source, dtype)]
    replay = f"Replay: SPELLING_SEEDS={seed} make test-e2e PYTEST_FLAGS='-k test_spellings'\nModels: {tmp_path}"
    assert not faults, "\n".join([*faults, str(case), replay])


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1)[:LAYOUT_SEEDS])
def test_layout_equals_original(seed, tmp_path):
    case, source, result = make_layout(seed), tmp_path / "original.onnx", tmp_path / "fused.onnx"
    onnx.save(case.model, source)
    expected = [run_stock(source, feed) for feed in case.feeds]
    for target in TARGETS:
        call_fuse(source, result, "--target", target)
        operators = count_operators(result)
        if not case.twist:
            assert sum(operators[name] for name in FUSED) == 1
            assert not {"Softmax", "Neg", "ScatterND"} & set(operators)
            stays_as_it_is = target == "onnx" and operators["TensorScatter"]
            assert stays_as_it_is or operators["MatMul"] + operators["Gemm"] == case.products
            assert bool(operators["RotaryEmbedding"]) == bool(operators["Cos"])
        for feed, wanted in zip(case.feeds, expected, strict=True):
            for found in (run_stock(result, feed), run_bundled(result, feed)):
                for name, value in wanted.items():
                    np.testing.assert_allclose(found[name], value, atol=TOLERANCE, err_msg=f"{target}: {name}")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("seed", range(0, 6 * KINDS_OF_CASE, KINDS_OF_CASE))
def test_half_tolerances_reject_damage(seed, dtype, tmp_path):
    case, source = make_case(seed), tmp_path / "original.onnx"
    onnx.save(case.model, source)
    trials = make_trials(case, source)
    tolerance = half_tolerance(case, trials, tmp_path, dtype)
    for factor in (0, 0.25, 0.5 if dtype == "bf16" else 0.9):
        assert difference(case, trials[0], {name: factor * x for name, x in trials[0].expected.items()}, tolerance)
