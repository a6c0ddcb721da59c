"""Times a text encoder as a server sees it: requests of random shapes, a large output, two threads, and memory.

The model takes `input_ids` and `attention_mask`, and optionally `token_type_ids`.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import onnx_fuse

MEBIBYTE = 1 << 20
MOST_ROWS, LONGEST_ROW = 8, 128
LARGE_BATCH, LARGE_LENGTH = 64, 512
REQUESTS, REPEATS = 2000, 20

Feed = dict[str, np.ndarray]


def make_feed(session: onnx_fuse.InferenceSession, lengths: np.ndarray) -> Feed:
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    known = {"input_ids": mask * 7, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return {port.name: known[port.name] for port in session.get_inputs()}


def milliseconds(session: onnx_fuse.InferenceSession, feeds: list[Feed], *, on_device: bool = False) -> np.ndarray:
    run = session.run_on_device if on_device else session.run
    times = []
    for feed in feeds:
        start = time.perf_counter()
        run(None, feed)
        times.append(time.perf_counter() - start)
    return np.array(times) * 1e3


def time_beside(session: onnx_fuse.InferenceSession, long: Feed, short: Feed) -> None:
    with ThreadPoolExecutor(1) as pool:
        other, times = pool.submit(milliseconds, session, [long] * REPEATS), []
        while not other.done():
            times.append(milliseconds(session, [short])[0])
    print(
        f"beside runs of {np.median(other.result()):.0f} ms on another thread, a short one: {np.median(times):.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    session = onnx_fuse.InferenceSession(parser.parse_args().model, device="cuda")
    generator = np.random.default_rng(0)

    first = milliseconds(session, [make_feed(session, np.full(MOST_ROWS, LONGEST_ROW))])[0]
    print(f"the first run, which warms up: {first:.0f} ms")
    rows = generator.integers(1, MOST_ROWS + 1, REQUESTS)
    times = milliseconds(session, [make_feed(session, generator.integers(8, LONGEST_ROW + 1, n)) for n in rows])
    median, tail, most = np.percentile(times, [50, 99, 100])
    print(f"{REQUESTS} random small batches: median {median:.2f} ms, 99th percentile {tail:.2f}, slowest {most:.2f}")
    times = milliseconds(session, [make_feed(session, np.array([LONGEST_ROW + 1]))] * REPEATS)
    print("a new shape, run after run:", " ".join(f"{each:.2f}" for each in times[:8]), "ms")

    large = make_feed(session, np.array([LARGE_LENGTH, *generator.integers(16, LARGE_LENGTH, LARGE_BATCH - 1)]))
    session.warm_up(large)
    size = sum(output.nbytes for output in session.run(None, large)) / MEBIBYTE
    to_host, left = (np.median(milliseconds(session, [large] * REPEATS, on_device=side)) for side in (False, True))
    print(f"a large batch: {to_host:.2f} ms with its {size:.0f} MiB of output on the host, {left:.2f} on the GPU")
    time_beside(session, make_feed(session, np.full(4 * LARGE_BATCH, LARGE_LENGTH)), make_feed(session, np.array([16])))
    print(f"held after a trim: {session.trim() / MEBIBYTE:.0f} MiB")


if __name__ == "__main__":
    main()
