"""Times a decoder on the CPU: fused in our executor, beside the original in ONNX Runtime.

Usage: python3 -m bench.cpu_decoder MODEL...    It needs the package onnx_fuse.
Both sides compute all of a prompt's logits. In a step both write into the cache in place where the file lets them.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnx_fuse
from bench.cpu import MILLISECONDS, SMALLEST_VOCABULARY, in_turns

PROMPT, PROMPT_RUNS, STEP_RUNS = 256, 3, 40


def make_feed(model: Path, head_size: int, new: int, total: int, slots: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    known = {
        "input_ids": generator.integers(SMALLEST_VOCABULARY, size=(1, new)),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(total - new, total)[None],
    }
    return {
        port.name: known[port.name]
        if port.name in known
        else generator.random((1, port.type.tensor_type.shape.dim[1].dim_value, slots, head_size), np.float32)
        for port in onnx.load(model, load_external_data=False).graph.input
    }


def median_ms(run: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * MILLISECONDS


def time_peer(model: Path, args: argparse.Namespace, is_step: bool) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    if not is_step:
        return median_ms(partial(session.run, None, make_feed(model, args.head_size, PROMPT, PROMPT, 0)), PROMPT_RUNS)
    nodes = onnx.load(model, load_external_data=False).graph.node
    shares = any(node.op_type == "GroupQueryAttention" for node in nodes)
    feed, binding = make_feed(model, args.head_size, 1, PROMPT + 1, PROMPT + shares), session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for port in session.get_outputs():
        if shares and port.name.startswith("present"):
            binding.bind_ortvalue_output(port.name, values[port.name.replace("present", "past_key_values")])
        else:
            binding.bind_output(port.name)
    return median_ms(partial(session.run_with_iobinding, binding), STEP_RUNS)


def time_ours(model: Path, args: argparse.Namespace, is_step: bool) -> float:
    if not is_step:
        session = onnx_fuse.InferenceSession(model, device="cpu", threads=args.threads)
        return median_ms(partial(session.run, None, make_feed(model, args.head_size, PROMPT, PROMPT, 0)), PROMPT_RUNS)
    flags = ["--context", PROMPT, "--runs", STEP_RUNS, "--threads", args.threads, "--device", "cpu", "--json"]
    command = [str(word) for word in (args.bin / "onnx-run", "bench", model, *flags)]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="decoders with a float32 cache")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="default: %(default)s")
    parser.add_argument("--head-size", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    print(f"Milliseconds with {args.threads} threads; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Model | Workload | ONNX Runtime | Ours | Ratio |\n| --- | --- | --- | --- | --- |")
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            fused = Path(scratch, "fused.onnx")
            subprocess.run([args.bin / "onnx-fuse", model, fused, "--quiet"], check=True)
            for is_step, workload in enumerate((f"Prompt of {PROMPT}", "A step after it")):
                sides = [partial(time_peer, model), partial(time_ours, fused)]
                peer, ours = in_turns([partial(side, args, bool(is_step)) for side in sides], args.turns)
                print(f"| {model.parent.name} | {workload} | {peer:.2f} | {ours:.2f} | {peer / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
