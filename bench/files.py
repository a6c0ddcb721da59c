"""Times onnx-fuse beside cp and ONNX Runtime's transformer optimizer, and on ever deeper copies of the demo models."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from models.deepen import DEMOS, deepen

Command = Sequence[str | Path]

LAYER_COUNTS = {"encoder": (10, 100, 1000), "decoder": (14, 140, 1400)}
MEGA = 1e6


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(command: Command, results: Path) -> Cost:
    """The time until the results are on the disk. GNU time starts the command, as a fork of Python would look large."""
    results.mkdir()
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        subprocess.run(["time", "-f", "%M", "-o", usage.name, *command], check=True, capture_output=True)
        subprocess.run(["sync", results, *results.iterdir()], check=True)
        cost = Cost(time.perf_counter() - start, int(usage.read()) * 1024)
    shutil.rmtree(results)
    return cost


def measure_in_turns(commands: dict[str, Command], results: Path, repeats: int) -> dict[str, Cost]:
    """The median time and the highest peak of each. They take turns, so that a busy spell hits them alike."""
    rounds = [{name: measure(command, results) for name, command in commands.items()} for _ in range(repeats)]
    return {
        name: Cost(
            statistics.median(costs[name].seconds for costs in rounds), max(costs[name].peak_bytes for costs in rounds)
        )
        for name in commands
    }


def files_of(model: Path) -> list[Path]:
    tensors = onnx.load(model, load_external_data=False).graph.initializer
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [model, *(model.parent / location for location in sorted(locations))]


def peer_command(model: Path, result: Path) -> Command:
    """It has to be told the kind of model. Without ONNX Runtime's own passes (level 0) it is at its fastest."""
    has_cache = any("past" in value.name for value in onnx.load(model, load_external_data=False).graph.input)
    flags = ["--model_type", "gpt2" if has_cache else "bert", "--opt_level", "0", "--use_external_data_format"]
    return [sys.executable, "-m", "onnxruntime.transformers.optimizer", "--input", model, "--output", result, *flags]


def print_head(subject: str, comparison: str) -> None:
    print(f"\n| {subject} | Seconds | {comparison} | Peak memory, MB |\n| --- | --- | --- | --- |")


def print_row(name: str, cost: Cost, reference: Cost | None) -> None:
    ratio = f"{cost.seconds / reference.seconds:.2f}x" if reference else ""
    print(f"| {name} | {cost.seconds:.3g} | {ratio} | {cost.peak_bytes / MEGA:,.0f} |", flush=True)


def compare(model: Path, results: Path, args: argparse.Namespace) -> None:
    files, result = files_of(model), results / "out.onnx"
    commands: dict[str, Command] = {
        "cp": ["cp", "--reflink=never", *files, results],
        "onnx-fuse": [args.program, model, result],
        "onnx-fuse --dtype fp16": [args.program, model, result, "--dtype", "fp16"],
    }
    measure(commands["cp"], results)  # everyone then finds the input in the page cache
    costs = measure_in_turns(commands, results, args.repeats)
    print_head(f"{model.parent.name}, {sum(file.stat().st_size for file in files) / MEGA:,.0f} MB", "Against cp")
    for name, cost in costs.items():
        print_row(name, cost, costs["cp"])
    # Last and once, since it is slow and may run out of memory.
    peer = "ONNX Runtime's optimizer"
    try:
        print_row(peer, measure(peer_command(model, result), results), costs["cp"])
    except subprocess.CalledProcessError as error:
        print(f"| {peer} | failed with status {error.returncode} | | |", flush=True)
        shutil.rmtree(results)


def scale(demo: str, results: Path, args: argparse.Namespace) -> None:
    commands: dict[str, Command] = {}
    for layers in LAYER_COUNTS[demo]:
        model, path = deepen(demo, layers), results.parent / f"{demo}-{layers}.onnx"
        onnx.save(model, path)
        name = f"{layers:,} layers, {len(model.graph.node):,} nodes"
        commands[name] = [args.program, path, results / "out.onnx", "--require", "attention"]
    costs = measure_in_turns(commands, results, args.repeats)
    print_head(f"Demo {demo}", "Against a tenth of the layers")
    earlier = None
    for name, cost in costs.items():
        print_row(name, cost, earlier)
        earlier = cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL", help="as models.benchmark exports them")
    parser.add_argument("--program", type=Path, default=Path("build/bin/onnx-fuse"))
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to write to")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not shutil.which("time"):
        parser.error("GNU time is missing: apt-get install time")
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        for model in args.models:
            compare(model, Path(scratch, "results"), args)
        for demo in DEMOS:
            scale(demo, Path(scratch, "results"), args)


if __name__ == "__main__":
    main()
