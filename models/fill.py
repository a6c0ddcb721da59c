"""Writes the random weights of a graph from models.benchmark into the files that it names beside itself.

It needs only numpy and onnx, so a graph can be exported on one machine and filled on another.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

# Drawing billions of numbers takes minutes, so each weight repeats one pool, from a start of its own.
# The size is prime: no two rows of a matrix are then equal.
POOL_SIZE = 1_048_573


class Spread(NamedTuple):
    """A normal distribution. A weight's metadata holds these fields."""

    mean: float
    deviation: float


def fill_weight(weight: onnx.TensorProto, folder: Path, pool: np.ndarray) -> None:
    spread = Spread(**{entry.key: float(entry.value) for entry in weight.metadata_props})
    location = next(entry.value for entry in weight.external_data if entry.key == "location")
    count = math.prod(weight.dims)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
    values = (pool[:count] * spread.deviation + spread.mean).astype(dtype)
    with (folder / location).open("wb") as file:
        for written in range(0, count, POOL_SIZE):
            file.write(values[: count - written].view(np.uint8).data)


def fill(path: Path, seed: int = 0) -> None:
    graph = onnx.load(path, load_external_data=False).graph
    weights = [weight for weight in graph.initializer if weight.data_location == onnx.TensorProto.EXTERNAL]
    generator = np.random.default_rng(seed)
    pool = np.tile(generator.standard_normal(POOL_SIZE, dtype=np.float32), 2)
    starts = generator.choice(POOL_SIZE, len(weights), replace=False)
    with ThreadPoolExecutor() as threads:
        jobs = [
            threads.submit(fill_weight, weight, path.parent, pool[start : start + POOL_SIZE])
            for weight, start in zip(weights, starts, strict=True)
        ]
    for job in jobs:
        job.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for path in args.models:
        fill(path, args.seed)


if __name__ == "__main__":
    main()
