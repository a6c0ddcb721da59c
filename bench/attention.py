"""Times our attention kernels beside the peers, in one run on one GPU.

bench/peers/torch_peers.py defines the plain workloads and times cuDNN and FlashAttention-2 through PyTorch.
FlashAttention-3 takes part if vLLM is installed. This has our program time each workload, and prints a Markdown table.
"""

import argparse
import importlib.util
import math
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from bench.peers import flash3
from bench.peers import torch_peers as peers
from bench.peers.flash3 import Shape

# The peers' entries that each group is compared with: cuDNN's, then FlashAttention-2's. They do attention alone.
PEER_NAMES = {
    "prefill": ("cudnn", "flash2"),
    "decode": ("cudnn", "flash2"),
    "packed": ("cudnn-varlen", "flash2-varlen"),
}
KERNELS = ("flash", "flash-overlapped", "flash-sm80")
ROWS, FEW_COPIES, MANY_COPIES, LONG_CONTEXT = [2048] * 4, 4, 32, 4096
# As gpt-oss, DeepSeek-V2-Lite and ModernBERT have them.
FEATURES = {
    "sinks-window128-b4-s2048": Shape(ROWS, ROWS, 64, 8, 64, 64, before=127, after=0, has_sinks=True),
    "latent-192-128-b4-s2048": Shape(ROWS, ROWS, 16, 16, 192, 128, after=0),
    "two-sided-window64-b16-s2048": Shape(ROWS * 4, ROWS * 4, 12, 12, 64, 64, before=64, after=64),
}


@dataclass
class Workload:
    name: str
    flop: float
    moved: float
    peers: dict[str, float] = field(default_factory=dict)  # microseconds by name, as is `ours`
    ours: dict[str, float] = field(default_factory=dict)

    @property
    def group(self) -> str:
        return self.name.split("-")[0]

    def rate(self, microseconds: float) -> float:
        """Operations a microsecond where the workload counts them, and otherwise bytes."""
        return (self.flop or self.moved) / microseconds

    def shape(self) -> Shape:
        if self.name in FEATURES:
            return FEATURES[self.name]
        batch, length, *others, size = (int(number) for number in re.findall(r"\d+", self.name))
        if self.group == "packed":
            rows = peers.lengths(batch, length, others[0])
            return Shape(rows, rows, 12, 12, size, size)
        if self.group == "decode":
            return Shape([1] * batch, [length] * batch, 32, 8, size, size)
        return Shape([length] * batch, [length] * batch, 32, 8, size, size, after=0)

    def copies(self) -> int:
        """As many as our program takes."""
        if self.group == "decode":
            return MANY_COPIES if self.shape().keys[0] < LONG_CONTEXT else FEW_COPIES
        return FEW_COPIES if self.group == "packed" else 2 * FEW_COPIES


def operations(shape: Shape) -> float:
    pairs = 0
    for length in shape.queries:
        before, after = (length if side == flash3.UNBOUNDED else side for side in (shape.before, shape.after))
        pairs += sum(min(query, before) + 1 + min(length - 1 - query, after) for query in range(length))
    return 2 * pairs * shape.heads * (shape.head_size + shape.value_size)


def time_torch() -> dict[str, Workload]:
    torch = peers.torch
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    with torch.no_grad():
        for group in (*PEER_NAMES, "ceilings"):
            getattr(peers, group)()
    torch.cuda.empty_cache()
    workloads: dict[str, Workload] = {}
    for row in peers.ROWS:
        workload = workloads.setdefault(row["workload"], Workload(row["workload"], row["flop"], row["bytes"]))
        workload.peers[row["peer"]] = row["us"]
    return workloads


def request(workload: Workload, alone: bool) -> str:
    """The workload in the form that our program reads."""
    shape = workload.shape()
    numbers = [len(shape.keys), max(shape.keys), shape.head_size]
    if alone or workload.name in FEATURES:
        numbers += [shape.value_size, shape.heads, shape.kv_heads, shape.before, shape.after, int(shape.has_sinks)]
        return " ".join(["alone", *map(str, numbers)])
    return " ".join([workload.group, *map(str, numbers + (shape.keys if workload.group == "packed" else []))])


def time_ours(program: Path, workloads: list[Workload], kernels: list[str]) -> None:
    runs = [(workload, kernel, f"{kernel} {request(workload, False)}") for workload in workloads for kernel in kernels]
    runs += [(load, "alone", f"flash {request(load, True)}") for load in workloads if load.group == "prefill"]
    requests = "".join(f"{line}\n" for _, _, line in runs)
    answers = subprocess.run([program.resolve()], input=requests, stdout=subprocess.PIPE, text=True, check=True)
    for (workload, column, _), answer in zip(runs, answers.stdout.split(), strict=True):
        workload.ours[column] = float(answer)


def table_row(workload: Workload, kernels: list[str], ceiling: float) -> list[str]:
    names = (*PEER_NAMES.get(workload.group, PEER_NAMES["prefill"]), "flash3", "cudnn+rotary+cache")
    theirs = [workload.peers.get(name, math.nan) for name in names]
    ours = [workload.ours.get(column, math.nan) for column in ("alone", *kernels)]
    best = min((time for time in theirs if not math.isnan(time)), default=math.nan)
    rate = workload.rate(workload.ours["flash"])
    return [
        workload.name,
        *("-" if math.isnan(time) else f"{time:.1f}" for time in theirs + ours),
        f"{best / workload.ours['flash']:.2f}",
        f"{rate / 1e6:.0f} TFLOP/s" if workload.flop else f"{rate / 1e6:.2f} TB/s",
        f"{rate / ceiling:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="built from attention.c")
    parser.add_argument("--also", nargs="*", default=[], choices=("cudnn", "efficient", "math"), help="more kernels")
    options = parser.parse_args()
    timed = time_torch()
    workloads = [workload for workload in timed.values() if workload.group in PEER_NAMES]
    workloads += [Workload(name, operations(shape), 0) for name, shape in FEATURES.items()]
    for workload in workloads if importlib.util.find_spec("vllm") else ():
        workload.peers["flash3"] = flash3.microseconds(workload.shape(), workload.copies())
    kernels = [*KERNELS, *options.also]
    time_ours(options.program, workloads, kernels)

    product, copy = timed["gemm-8192"], timed["copy"]
    product_rate, copy_rate = product.rate(product.peers["cublas"]), copy.rate(copy.peers["torch"])
    header = ["Workload (µs)", "cuDNN", "FlashAttention-2", "FlashAttention-3", "cuDNN after a rotary pass"]
    header += ["flash without rotary and cache", *kernels, "Best peer / flash", "Rate", "Of the ceiling"]
    rows = [table_row(workload, kernels, product_rate if workload.flop else copy_rate) for workload in workloads]
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
