"""Times our attention kernels beside the peers, in one run on one GPU.

bench/peers/torch_peers.py defines the workloads and times cuDNN and FlashAttention-2 through PyTorch.
This reads each workload from its name, has our program time it, and prints a Markdown table.
"""

import argparse
import math
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from bench.peers import torch_peers as peers

GROUPS = ("prefill", "decode", "packed")
# The peers' entries that each group is compared with: cuDNN's, then FlashAttention-2's. They do attention alone.
PEER_NAMES = {
    "prefill": ("cudnn", "flash2"),
    "decode": ("cudnn", "flash2"),
    "packed": ("cudnn-varlen", "flash2-varlen"),
}
KERNELS = ("flash", "flash-overlapped", "flash-sm80")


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


def time_peers() -> dict[str, Workload]:
    torch = peers.torch
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    with torch.no_grad():
        for group in (*GROUPS, "ceilings"):
            getattr(peers, group)()
    torch.cuda.empty_cache()
    workloads: dict[str, Workload] = {}
    for row in peers.ROWS:
        workload = workloads.setdefault(row["workload"], Workload(row["workload"], row["flop"], row["bytes"]))
        workload.peers[row["peer"]] = row["us"]
    return workloads


def request(workload: Workload) -> str:
    """The workload in the form that our program reads."""
    sizes = [int(number) for number in re.findall(r"\d+", workload.name)]
    batch, head_size = sizes[0], sizes[-1]
    if workload.group == "packed":
        shortest, longest = sizes[1:3]
        numbers = [batch, longest, head_size, *peers.lengths(batch, shortest, longest)]
    else:
        numbers = [batch, sizes[1], head_size]
    return " ".join([workload.group, *map(str, numbers)])


def time_ours(program: Path, workloads: list[Workload], kernels: list[str]) -> None:
    runs = [(workload, kernel) for workload in workloads for kernel in kernels]
    requests = "".join(f"{kernel} {request(workload)}\n" for workload, kernel in runs)
    answers = subprocess.run([program.resolve()], input=requests, stdout=subprocess.PIPE, text=True, check=True)
    for (workload, kernel), answer in zip(runs, answers.stdout.split(), strict=True):
        workload.ours[kernel] = float(answer)


def table_row(workload: Workload, kernels: list[str], ceiling: float) -> list[str]:
    times = workload.ours
    cudnn, flash2 = (workload.peers[name] for name in PEER_NAMES[workload.group])
    shown = [cudnn, flash2, workload.peers.get("cudnn+rotary+cache", math.nan), *(times[kernel] for kernel in kernels)]
    rate = workload.rate(times["flash"])
    return [
        workload.name,
        *("-" if math.isnan(time) else f"{time:.1f}" for time in shown),
        f"{min(cudnn, flash2) / times['flash']:.2f}",
        f"{flash2 / times['flash-sm80']:.2f}",
        f"{rate / 1e6:.0f} TFLOP/s" if workload.flop else f"{rate / 1e6:.2f} TB/s",
        f"{rate / ceiling:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="built from attention.c")
    parser.add_argument("--also", nargs="*", default=[], choices=("cudnn", "efficient", "math"), help="more kernels")
    options = parser.parse_args()
    timed = time_peers()
    workloads = [workload for workload in timed.values() if workload.group in GROUPS]
    kernels = [*KERNELS, *options.also]
    time_ours(options.program, workloads, kernels)

    product, copy = timed["gemm-8192"], timed["copy"]
    product_rate, copy_rate = product.rate(product.peers["cublas"]), copy.rate(copy.peers["torch"])
    header = ["Workload (µs)", "cuDNN", "FlashAttention-2", "cuDNN after a rotary pass", *kernels]
    header += ["Best peer / flash", "FlashAttention-2 / flash-sm80", "Rate", "Of the ceiling"]
    rows = [table_row(workload, kernels, product_rate if workload.flop else copy_rate) for workload in workloads]
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
