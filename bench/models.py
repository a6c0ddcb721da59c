"""Times whole models in fp16 beside the peers, in one run on one GPU, and prints Markdown tables.

FOLDER/NAME/model.onnx comes from `python -m models.benchmark NAME --dtype fp16`; missing weights are filled in.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bench.peers import torch_peers as peers
from models.fill import fill

MODELS = ("bert-base", "llama-1b", "llama-8b")
RAGGED_BATCHES = ((64, 16, 512), (256, 8, 128))
CONTEXT, PROMPT = 1024, 2048
# As many as the peers time. The card's clock falls as it warms, so a longer pass would not compare with theirs.
PEER_RUNS = 20
STREAM_RUNS = 200
# The workloads on which a fused model is also compared with its original.
BEFORE_AND_AFTER = {"bert-base": "bert-base-b64-len16..512", "llama-1b": f"llama-1b-prefill-b1-ctx{PROMPT}"}


class Programs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def call(self, program: str, *arguments: object) -> str:
        command = [str(word) for word in (self.folder / program, *arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    def fuse(self, original: Path) -> Path:
        fused = original.with_name("fused.onnx")
        if not fused.exists():
            if not any(original.parent.glob("*.bin")):
                fill(original)
            self.call("onnx-fuse", original, fused, "--quiet")
        return fused

    def time(self, model: Path, flags: list[object]) -> dict[str, float]:
        timing: dict[str, float] = json.loads(self.call("onnx-run", "bench", model, "--device=cuda", "--json", *flags))
        return timing

    def first_output(self, model: Path, feed: dict[str, np.ndarray]) -> np.ndarray:
        with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
            for name, value in feed.items():
                np.save(Path(inputs, f"{name}.npy"), value)
            self.call("onnx-run", model, "--device=cuda", "--inputs", inputs, "--outputs", outputs)
            output: np.ndarray = np.load(Path(outputs, f"{onnx_graph(model).output[0].name}.npy"))
        return output.astype(np.float64)


def onnx_graph(model: Path) -> onnx.GraphProto:
    return onnx.load(model, load_external_data=False).graph


def workloads(model: str) -> dict[str, list[object]]:
    """The flags of `onnx-run bench` under the peers' name for each workload."""
    if model.startswith("llama"):
        return {
            f"{model}-decode-b1-ctx{CONTEXT}": ["--context", CONTEXT - 1],
            f"{model}-prefill-b1-ctx{PROMPT}": ["--length", PROMPT],
        }
    return {
        f"{model}-b{batch}-len{low}..{high}": ["--lengths", ",".join(map(str, peers.lengths(batch, low, high)))]
        for batch, low, high in (*RAGGED_BATCHES, (1, 128, 128))
    }


def ragged_feed(model: Path) -> dict[str, np.ndarray]:
    """Three rows, right padded for an encoder and left padded for a decoder, whose last position counts."""
    inputs = {value.name: value.type.tensor_type.shape.dim for value in onnx_graph(model).input}
    mask = (np.arange(300) < np.array([[300], [171], [40]])).astype(np.int64)
    mask = mask[:, ::-1].copy() if "position_ids" in inputs else mask
    known = {
        "input_ids": np.random.default_rng(0).integers(30000, size=mask.shape),
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
    }
    return {
        name: known[name]
        if name in known
        else np.zeros((len(mask), dims[1].dim_value, 0, dims[3].dim_value), np.float16)
        for name, dims in inputs.items()
    }


def relative_difference(programs: Programs, original: Path, fused: Path) -> float:
    feed = ragged_feed(original)
    before, after = (programs.first_output(model, feed) for model in (original, fused))
    real = feed["attention_mask"][:, -before.shape[1] :] != 0
    return float(np.linalg.norm((after - before)[real]) / np.linalg.norm(before[real]))


def print_table(*rows: list[str]) -> None:
    print()
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(row), "|", flush=True)


def compare_with_originals(programs: Programs, fused: dict[str, Path], ours: dict[str, Any]) -> None:
    rows = [["Workload (median, ms)", "Original", "Fused", "Original / fused", "Relative difference"]]
    for model in sorted(fused.keys() & BEFORE_AND_AFTER.keys()):
        name, original = BEFORE_AND_AFTER[model], fused[model].with_name("model.onnx")
        before = programs.time(original, workloads(model)[name])["median_ms"]
        after, difference = ours[name]["median_ms"], relative_difference(programs, original, fused[model])
        rows.append([name, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}", f"{difference:.1e}"])
    print_table(*rows)


def compare_with_streams(programs: Programs, fused: Path) -> None:
    rows = [["Workload (ns a token, back to back)", "One batch repeated", f"{STREAM_RUNS} different batches", "Ratio"]]
    for batch, low, high in RAGGED_BATCHES:
        name = f"bert-base-b{batch}-len{low}..{high}"
        repeated = programs.time(fused, [*workloads("bert-base")[name], "--runs", STREAM_RUNS])
        stream = programs.time(
            fused, ["--batch", batch, "--length", f"{low}:{high}", "--stream", "--runs", STREAM_RUNS]
        )
        fixed, varied = (timing["back_to_back_ms"] * 1e6 / timing["tokens"] for timing in (repeated, stream))
        rows.append([name, f"{fixed:.0f}", f"{varied:.0f}", f"{varied / fixed:.2f}"])
    print_table(*rows)


def compare_with_peers(ours: dict[str, Any]) -> None:
    with peers.torch.no_grad():
        peers.torch._dynamo.config.recompile_limit = 64
        if any(name.startswith("bert") for name in ours):
            peers.encoder()
        if any(name.startswith("llama") for name in ours):
            peers.decoder()
    rows = [["Workload (µs)", "Best peer", "Its time", "Back to back", "Ratio", "With a wait after each", "Ratio"]]
    for name, timing in ours.items():
        best = min((row for row in peers.ROWS if row["workload"] == name), key=lambda row: row["us"])
        rows.append([name, best["peer"], f"{best['us']:.0f}"])
        for microseconds in (timing["back_to_back_ms"] * 1e3, timing["median_ms"] * 1e3):
            rows[-1] += [f"{microseconds:.0f}", f"{best['us'] / microseconds:.2f}"]
    print_table(*rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--bin", type=Path, required=True, help="the folder with both programs")
    parser.add_argument("--folder", type=Path, required=True, help="the folder with the models")
    options = parser.parse_args()
    programs = Programs(options.bin)
    fused = {model: programs.fuse(options.folder / model / "model.onnx") for model in options.models}
    ours = {}
    for model, path in fused.items():
        for name, flags in workloads(model).items():
            ours[name] = programs.time(path, [*flags, "--runs", PEER_RUNS])
            print(name, ours[name], flush=True)
    compare_with_originals(programs, fused, ours)
    if "bert-base" in fused:
        compare_with_streams(programs, fused["bert-base"])
    print(peers.torch.cuda.get_device_name(), "torch", peers.torch.__version__)
    compare_with_peers(ours)


if __name__ == "__main__":
    main()
