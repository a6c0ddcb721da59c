"""Every spelling of a transformer fuses, and no small change of its meaning is lost.

SPELLING_SEEDS=FIRST-LAST runs other seeds than the usual few.
"""

import os

import onnx
import pytest

from spellings.judge import TARGETS, judge, judge_conversion, make_trials
from spellings.transformer import make_case

FIRST, _, LAST = os.environ.get("SPELLING_SEEDS", "0-23").partition("-")


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_result_equals_original(seed, tmp_path):
    case, source = make_case(seed), tmp_path / "original.onnx"
    onnx.save(case.model, source)
    trials = make_trials(case, source)
    faults = [f"--target {target}: {fault}" for target in TARGETS for fault in judge(case, trials, source, target)]
    if not case.twist:
        dtype = "bf16" if seed % 4 else "fp16"
        faults += [f"--dtype {dtype}: {fault}" for fault in judge_conversion(case, trials, source, dtype)]
    replay = f"Replay: SPELLING_SEEDS={seed} make test-e2e PYTEST_FLAGS='-k test_spellings'\nModels: {tmp_path}"
    assert not faults, "\n".join([*faults, str(case), replay])
