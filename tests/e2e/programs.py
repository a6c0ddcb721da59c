"""Finds and calls the two programs, and runs models in stock ONNX Runtime."""

import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parents[2]
BUILD = (ROOT / os.environ.get("BUILD", "build")).resolve()
BIN = BUILD / "bin"
DEMO_DECODER = ROOT / "models" / "demo" / "decoder.onnx"
DEMO_ENCODER = ROOT / "models" / "demo" / "encoder.onnx"

TARGETS = ("bundled", "ort-cuda", "ort-cpu", "onnx")
# The environment in which Python imports onnx_fuse from the checkout.
FROM_THE_BUILD = {"PYTHONPATH": str(ROOT / "python"), "LD_LIBRARY_PATH": str(BUILD / "lib")}

DONE, BAD_INPUT, BAD_USAGE, NOT_MET = range(4)
TIMEOUT_SECONDS = 600
FATAL_MESSAGES_ONLY = 4


def call(program, *arguments, status=DONE, env=None, **options):
    """Runs a built program and checks its exit status, unless that is None. `env` adds to the environment."""
    command = [str(BIN / program), *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, "timeout": TIMEOUT_SECONDS, **options}
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env={**os.environ, **(env or {})}, **options
    )
    assert status in (None, done.returncode), f"{' '.join(command)}: exit {done.returncode}\n{done.stderr}"
    return done


def call_fuse(*arguments, **options):
    return call("onnx-fuse", *arguments, **options)


def call_run(*arguments, **options):
    return call("onnx-run", *arguments, **options)


def peak_memory(program, *arguments, **options):
    """In bytes. GNU time starts the program, since a fork of Python would count as large already."""
    with tempfile.NamedTemporaryFile("r") as usage:
        command = ["time", "-f", "%M", "-o", usage.name, BIN / program, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
        return int(usage.read()) * 1024


def write_inputs(folder, feed):
    """Stores a dict of arrays as input_N.pb files, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, (name, value) in enumerate(feed.items()):
        onnx.save_tensor(numpy_helper.from_array(value, name), folder / f"input_{index}.pb")
    return folder


def read_outputs(folder):
    tensors = (onnx.load_tensor(path) for path in sorted(folder.glob("output_*.pb")))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def run_bundled(model, feed, *flags, device="cpu"):
    """The outputs of onnx-run, by name."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs, outputs = write_inputs(Path(scratch, "inputs"), feed), Path(scratch, "outputs")
        outputs.mkdir()
        call_run(model, "--inputs", inputs, "--outputs", outputs, "--device", device, *flags)
        return read_outputs(outputs)


def stock_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = FATAL_MESSAGES_ONLY
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def run_session(session, feed):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def run_stock(model, feed):
    """The outputs of ONNX Runtime's CPU provider, by name."""
    return run_session(stock_session(model), feed)


def count_operators(model):
    """How often each operator occurs in the main graph of a model file."""
    return Counter(node.op_type for node in onnx.load(model, load_external_data=False).graph.node)
