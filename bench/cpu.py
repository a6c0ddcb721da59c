"""Times an encoder on the CPU: fused in onnx-run, beside the original in onnx-run and in ONNX Runtime."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

# Rows, and the fewest and most tokens in one. The first row has the most.
WORKLOADS = ((32, 8, 128), (8, 16, 512), (32, 128, 128), (1, 32, 32))
RUNS_IN_A_TURN = 3
SMALLEST_VOCABULARY = 100
MILLISECONDS = 1e3


def draw_lengths(rows: int, shortest: int, longest: int) -> list[int]:
    generator = random.Random(0)
    return [longest] + [generator.randint(shortest, longest) for _ in range(rows - 1)]


def time_ours(programs: Path, model: Path, lengths: list[int], threads: int) -> float:
    flags = ["--lengths", ",".join(map(str, lengths)), "--runs", str(RUNS_IN_A_TURN), "--threads", str(threads)]
    command = [str(programs / "onnx-run"), "bench", str(model), *flags, "--device", "cpu", "--json"]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["median_ms"])


def time_peer(model: Path, lengths: list[int], threads: int) -> float:
    """With all of its graph optimisations. The session ends here, so that its threads do not spin in our turn."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(SMALLEST_VOCABULARY, size=mask.shape)
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    feed = {port.name: known[port.name] for port in session.get_inputs()}
    times = []
    for _ in range(2 * RUNS_IN_A_TURN):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times[RUNS_IN_A_TURN:]) * MILLISECONDS


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * MILLISECONDS


def open_stock(path: Path, threads: int, provider: object = "CPUExecutionProvider") -> Any:
    """Without spinning, or the idle threads of one session would take the cores from the next."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(path), options, providers=[provider])


def in_turns(contestants: list[Callable[[], float]], turns: int) -> list[float]:
    """The best turn of each. They alternate, so that a busy spell of the machine hits them alike."""
    rounds = [[contestant() for contestant in contestants] for _ in range(turns)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an encoder with input_ids and attention_mask")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    print(f"Milliseconds with {args.threads} threads; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Batch | Lengths | ONNX Runtime, original | onnx-run, original | onnx-run, fused | Ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused.onnx")
        subprocess.run([args.bin / "onnx-fuse", args.model, fused, "--quiet"], check=True)
        for rows, shortest, longest in WORKLOADS:
            lengths = draw_lengths(rows, shortest, longest)
            contestants: list[Callable[[], float]] = [partial(time_peer, args.model, lengths, args.threads)]
            contestants += [partial(time_ours, args.bin, path, lengths, args.threads) for path in (args.model, fused)]
            peer, original, ours = in_turns(contestants, args.turns)
            span = f"{shortest} to {longest}" if shortest < longest else longest
            print(f"| {rows} | {span} | {peer:.1f} | {original:.1f} | {ours:.1f} | {peer / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
