"""Runs ONNX's own node tests, as the installed `onnx` package defines them, through onnx-run."""

import functools
import re
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from programs import BAD_INPUT, BUILD, DONE, call_run, read_outputs, write_inputs

NUMBERS = {
    getattr(TensorProto, name)
    for name in ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}
NARROW_INTEGERS = {TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2}
QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}

LACKS_OPERATOR = "an operator that is not in the table"
LACKS_TYPE = "strings, sequences, optionals, floats under 16 bits, or a cast of integers under 8 bits"
# By the names of the cases.
OTHER_GAPS = {
    "training mode": r"test_training_dropout(?!_zero_ratio)|test_batchnorm_.*training_mode",
    "opset 29's Gemm with a first input that is no matrix": r"test_gemm_(linear|high_rank)_",
}
# Cases that we run to another result than the expected one.
DISAGREEMENTS = {
    "LogSoftmax spelled out with Exp and Log, where its rounding cannot meet the fused operator's tolerance": (
        r"test_logsoftmax_small_log_probability_.*_expanded"
    ),
    "an inverse DFT that expects float32 rounding noise where the result is 0": r"test_dft_inverse(_opset19)?$",
    "an AveragePool that expects the overhang of `ceil_mode` to count as padding; we agree with ONNX Runtime": (
        r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ),
}

# The expected values round after every step in these types, and we round once.
LOOSER_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    since: int


@functools.cache
def operator_table():
    listing = subprocess.run([BUILD / "tests" / "list-operators"], capture_output=True, text=True, check=True)
    rows = (line.split("\t") for line in listing.stdout.splitlines())
    return {(domain, name): Operator(domain, name, int(since)) for domain, name, since in rows}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some cases overflow on purpose
        cases = load_model_tests(kind="node")
    return [loaded(case) for case in cases]


def loaded(case):
    """Older packages keep their cases in files."""
    if case.model is None:
        folder = Path(case.model_dir)
        case.model = onnx.load(folder / "model.onnx")
        case.data_sets = [
            [sorted(data.glob(f"{kind}_*.pb")) for kind in ("input", "output")]
            for data in sorted(folder.glob("test_data_set_*"))
        ]
    return case


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def port_types(case):
    """What is no tensor counts as UNDEFINED."""
    graph = case.model.graph
    return {port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}


def gap_of(case):
    """Why we do not expect to run a case, or None if we must pass it."""
    nodes = list(all_nodes(case.model.graph))
    opsets = {opset.domain: opset.version for opset in case.model.opset_import}
    for node in nodes:
        operator = operator_table().get((node.domain, node.op_type))
        if operator is None or opsets[node.domain] < operator.since:
            return LACKS_OPERATOR
    quantises = all(node.op_type in QUANTISERS for node in nodes)
    if not port_types(case) <= (NUMBERS | NARROW_INTEGERS if quantises else NUMBERS):
        return LACKS_TYPE
    return reason_by_name(case, OTHER_GAPS | DISAGREEMENTS)


def reason_by_name(case, patterns):
    return next((reason for reason, pattern in patterns.items() if re.match(pattern, case.name)), None)


def as_array(value):
    value = onnx.load_tensor(value) if isinstance(value, Path) else value
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def compare(case, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    step = LOOSER_TOLERANCES.get(expected.dtype.name, 0)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), rtol=max(case.rtol, step), atol=case.atol
    )


def check_case(case):
    """Fails unless onnx-run gives the expected outputs. In a known gap it may refuse, and the result is False."""
    graph = case.model.graph
    if TensorProto.UNDEFINED in port_types(case) or reason_by_name(case, DISAGREEMENTS):
        return False
    for inputs, outputs in case.data_sets:
        with tempfile.TemporaryDirectory() as scratch:
            model, results = Path(scratch, "model.onnx"), Path(scratch, "outputs")
            onnx.save(case.model, model)
            feed = {port.name: as_array(value) for port, value in zip(graph.input, inputs, strict=True)}
            feed_folder = write_inputs(Path(scratch, "inputs"), feed)
            done = call_run(model, "--inputs", feed_folder, "--outputs", results, "--device", "cpu", status=None)
            if done.returncode == BAD_INPUT and gap_of(case):
                return False
            assert done.returncode == DONE, done.stderr
            actual = read_outputs(results)
        for port, value in zip(graph.output, outputs, strict=True):
            compare(case, actual[port.name], as_array(value))
    return True
