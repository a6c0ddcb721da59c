"""Times files for stock ONNX Runtime, and the plug-in, beside the original in its CPU provider.

Usage: python3 -m bench.stock_cpu MODEL...    It needs the package onnx_fuse, with the plug-in.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import onnx_fuse
from bench.cpu import MILLISECONDS, SMALLEST_VOCABULARY, draw_lengths, milliseconds, open_stock

TEXT_WORKLOADS = {"1 x 32": [32], "8 x 128": [128] * 8, "32 x 8 to 128": draw_lengths(32, 8, 128)}
PROMPT, SOURCE = 128, 1500

Tensors = dict[str, np.ndarray]


def make_feed(session: Any, lengths: list[int], past: int = 0) -> Tensors:
    generator, new = np.random.default_rng(0), max(lengths)
    mask = (np.arange(past + new) < past + np.array(lengths)[:, None]).astype(np.int64)
    known = {
        "input_ids": generator.integers(SMALLEST_VOCABULARY, size=(len(lengths), new)),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
        "position_ids": np.arange(past, past + new)[None],
        "encoder_attention_mask": np.ones((1, PROMPT), np.int64),
    }
    source = PROMPT if any(port.name == "encoder_attention_mask" for port in session.get_inputs()) else SOURCE

    def floats(port: Any) -> np.ndarray:
        free = source if "encoder" in port.name else past
        shape = [len(lengths), *(size if isinstance(size, int) else free for size in port.shape[1:])]
        return generator.standard_normal(shape, np.float32)

    return {port.name: known[port.name] if port.name in known else floats(port) for port in session.get_inputs()}


def workloads(session: Any) -> dict[str, Tensors]:
    names = [port.name for port in session.get_inputs()]
    if any(name.startswith("past") for name in names):
        return {f"Prompt of {PROMPT}": make_feed(session, [PROMPT]), "A step": make_feed(session, [1], PROMPT)}
    if "input_ids" not in names:
        return {"One input": make_feed(session, [1])}
    return {name: make_feed(session, lengths) for name, lengths in TEXT_WORKLOADS.items()}


def open_sides(model: Path, args: argparse.Namespace) -> dict[str, Any]:
    sides = {"Original": open_stock(model, args.threads)}
    with tempfile.TemporaryDirectory() as scratch:
        for name, removes_padding in (("`ort-cpu`", False), ("With `--remove-padding`", True)):
            fused = Path(scratch, f"{len(sides)}.onnx")
            onnx_fuse.fuse(model, fused, target="ort-cpu", remove_padding=removes_padding)
            sides[name] = open_stock(fused, args.threads)
    provider = (onnx_fuse.register(), {"device": "cpu", "threads": args.threads})
    return sides | {"Plug-in": open_stock(model, args.threads, provider)}


def time_sides(sides: dict[str, Any], feed: Tensors, seconds: float) -> list[float]:
    """They take turns run by run, so that a busy spell of the machine hits them alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 6 or sum(map(sum, rounds)) < seconds * MILLISECONDS:
        rounds.append([milliseconds(partial(session.run, None, feed)) for session in sides.values()])
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="float32 exports")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=5, help="for each workload; default: %(default)s")
    args = parser.parse_args()
    print(f"ONNX Runtime {onnxruntime.__version__}, {args.threads} threads: milliseconds, then that over the others'\n")
    for index, model in enumerate(args.models):
        sides = open_sides(model, args)
        if index == 0:
            print(f"| Model | Workload | {' | '.join(sides)} |\n" + "| --- " * (2 + len(sides)) + "|")
        for name, feed in workloads(sides["Original"]).items():
            original, *others = time_sides(sides, feed, args.seconds)
            ratios = " | ".join(f"{original / other:.2f}" for other in others)
            print(f"| {model.parent.name} | {name} | {original:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
