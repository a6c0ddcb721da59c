"""Times vLLM, with its own defaults and random weights.

Usage: python3 -m bench.peers.vllm_peers [--only NAME,...] [--json FILE]
A decode step is the time of 129 new tokens less that of one, over 128, from a context of 960. `requests` submits the
mix of requests() at once and counts new tokens a second. Engines start side by side, and take turns to be timed:
four fit one card, and take about two minutes to start.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "torch_dtype": "float16",
}
LLAMA_1B = LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
LLAMA_8B = LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
# Without the list, random weights stay in fp16. The log names the kernel that multiplies them.
INT4 = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "modules_in_block_to_quantize": [
        f"{name}_proj" for name in ["q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down"]
    ],
}
OLMOE = {
    "architectures": ["OlmoeForCausalLM"],
    "model_type": "olmoe",
    "vocab_size": 50304,
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
# configuration, options of the engine, GiB of cache
ENGINES: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "llama-1b-fp16": (LLAMA_1B, {}, 4),
    "llama-8b-fp16": (LLAMA_8B, {}, 13),
    "llama-8b-int4": (LLAMA_8B | {"quantization_config": INT4}, {}, 5),
    "llama-8b-fp8": (LLAMA_8B, {"quantization": "fp8"}, 5),
    "olmoe-fp16": (OLMOE, {}, 5),
}
SERVED = ("llama-1b-fp16", "llama-8b-fp16")  # these also take the mix of requests
Rows = Iterator[dict[str, Any]]
Jobs = list[tuple[int, int]]


def requests(count: int = 512) -> Jobs:
    """The prompt's length and the number of new tokens of each. At most 128 run at once."""
    rng = random.Random(0)
    return [(rng.randint(32, 768), rng.randint(16, 384)) for _ in range(count)]


def draw_prompts(jobs: Jobs) -> list[list[int]]:
    return [random.choices(range(1000, 30000), k=length) for length, _ in jobs]


def step_microseconds(seconds: Callable[[Jobs], float], batch: int) -> int:
    long, short = (min(seconds([(960, new)] * batch) for _ in range(2)) for new in (129, 1))
    return round((long - short) / 128 * 1e6)


def time_workloads(name: str, seconds: Callable[[Jobs], float]) -> Rows:
    for batch in (8, 32):
        seconds([(960, 24)] * batch)
    for batch in (1, 8, 32):
        yield {"workload": f"{name}-decode-b{batch}", "us": step_microseconds(seconds, batch)}
    prefill = statistics.median(seconds([(2048, 1)]) for _ in range(7))
    yield {"workload": f"{name}-prefill-b1", "us": round(prefill * 1e6)}
    if name not in SERVED:
        return
    # Either side loads or compiles some kernels when a size first comes.
    seconds([(length, new // 12) for length, new in requests(192)])
    jobs = requests()
    yield {"workload": f"{name}-requests", "tokens_per_second": round(sum(new for _, new in jobs) / seconds(jobs))}


def time_engine(name: str, engine: Any) -> Rows:
    from vllm import SamplingParams

    def seconds(jobs: Jobs) -> float:
        prompts = [{"prompt_token_ids": prompt} for prompt in draw_prompts(jobs)]
        options = [SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False) for _, new in jobs]
        start = time.perf_counter()
        engine.generate(prompts, options, use_tqdm=False)
        return time.perf_counter() - start

    return time_workloads(name, seconds)


def work(name: str, parent: Any) -> None:
    from vllm import LLM

    config, options, cache = ENGINES[name]
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(json.dumps(config))
    engine = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float16",
        max_model_len=4096,
        max_num_seqs=128,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=cache << 30,
        gpu_memory_utilization=0.1,
        **options,
    )
    parent.send("ready")
    parent.recv()
    for row in time_engine(name, engine):
        parent.send(row)
    parent.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(SERVED), help=", ".join(ENGINES))
    parser.add_argument("--seconds", type=int, default=240, help="for starting; a later engine is left out")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    context, workers, rows = multiprocessing.get_context("spawn"), {}, []
    for name in args.only.split(","):
        mine, theirs = context.Pipe()
        workers[name] = context.Process(target=work, args=(name, theirs)), mine
        workers[name][0].start()
        theirs.close()
    deadline = time.monotonic() + args.seconds
    for worker, pipe in workers.values():
        if not pipe.poll(max(0, deadline - time.monotonic())):
            worker.kill()
    for name, (_, pipe) in workers.items():
        try:
            pipe.recv()
            pipe.send("go")
            for row in iter(pipe.recv, None):
                print("RESULT", row, flush=True)
                rows.append(row)
        except (EOFError, OSError):
            print("RESULT", name, "failed, or was not ready in time", flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
