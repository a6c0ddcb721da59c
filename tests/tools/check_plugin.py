"""Runs folders of cases through the plug-in, and compares with the stored outputs on real tokens.

Usage: check_plugin.py FOLDER...    A case has model.onnx and test_data_set_N, in ONNX's test layout.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import onnx_fuse


def read_tensors(folder, prefix):
    tensors = (onnx.load_tensor(path) for path in sorted(folder.glob(f"{prefix}_*.pb")))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def specified(name, value, feed):
    real = feed.get("attention_mask", np.ones(0)) != 0
    if real.ndim != 2:
        return value
    if name.startswith("present"):
        return value.transpose(0, 2, 1, 3)[real]
    if value.shape[:2] == feed["input_ids"].shape:
        return value[real[:, real.shape[1] - value.shape[1] :]]
    return value[real[:, 0]]


def find_fault(case):
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        providers = [(onnx_fuse.register(), {"report": report.name})]
        session = onnxruntime.InferenceSession(case / "model.onnx", providers=providers, enable_fallback=0)
        summary = json.loads(Path(report.name).read_text())["summary"]
    facts = json.loads((case / "case.json").read_text())
    if summary["fused_blocks"] != facts["attention_blocks"]:
        return f"{summary['fused_blocks']} of {facts['attention_blocks']} blocks fused"
    for folder in sorted(case.glob("test_data_set_*")):
        feed, wanted = read_tensors(folder, "input"), read_tensors(folder, "output")
        for name, found in zip(wanted, session.run(list(wanted), feed), strict=True):
            pair = [specified(name, value.astype(np.float64), feed) for value in (found, wanted[name])]
            if not np.allclose(*pair, atol=1e-3 if facts["dtype"] == "float32" else 6e-2, rtol=1e-3):
                return f"{folder.name}: {name} is wrong"
    return None


def main():
    cases = [path.parent for folder in sys.argv[1:] for path in sorted(Path(folder).glob("*/model.onnx"))]
    faults = [f"{case.name}: {fault}" for case in cases if (fault := find_fault(case))]
    print(*faults, f"{len(cases) - len(faults)} passed, {len(faults)} failed", sep="\n")
    return bool(faults) or not cases


if __name__ == "__main__":
    sys.exit(main())
