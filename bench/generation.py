"""Times generation on a GPU as bench/peers/vllm_peers.py times vLLM, on the files of published_llama.py.

Usage: python3 -m bench.generation FILE... [--json FILE]
For Llama 1B it also gives the step of one request that samples with top-k and top-p.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import onnx_fuse
from bench.peers.vllm_peers import SERVED, Jobs, Rows, draw_prompts, step_microseconds, time_workloads

SAMPLING: dict[str, dict[str, Any]] = {
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "top-k-and-p": {"top_k": 50, "top_p": 0.9},
}


def seconds(session: onnx_fuse.InferenceSession, jobs: Jobs, **options: Any) -> float:
    """The prompts are new each time, so no page is reused."""
    prompts = draw_prompts(jobs)
    start = time.perf_counter()
    for prompt, (_, new) in zip(prompts, jobs, strict=True):
        session.add_request(prompt, max_new_tokens=new, **options)
    tokens = sum(event.ending != "error" for event in session.stream())
    elapsed = time.perf_counter() - start
    if tokens != sum(new for _, new in jobs):
        raise RuntimeError("a request failed")
    return elapsed


def time_model(path: Path) -> Rows:
    session = onnx_fuse.InferenceSession(path, device="cuda")
    yield from time_workloads(path.stem, partial(seconds, session))
    for name, options in SAMPLING.items() if path.stem == SERVED[0] else ():
        yield {"workload": f"{path.stem}-{name}-b1", "us": step_microseconds(partial(seconds, session, **options), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rows = []
    for path in args.files:
        for row in time_model(path):
            print(row, flush=True)
            rows.append(row)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
