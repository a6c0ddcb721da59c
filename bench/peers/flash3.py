"""Times FlashAttention-3, as vLLM ships it, in the manner of torch_peers.py. It does attention alone."""

from dataclasses import dataclass

import torch

from bench.peers.torch_peers import micros, offsets, rand

UNBOUNDED = -1


@dataclass(frozen=True)
class Shape:
    queries: list[int]  # of each row, as are the keys
    keys: list[int]
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    before: int = UNBOUNDED  # the keys that a query sees before its own, and after it
    after: int = UNBOUNDED
    has_sinks: bool = False


def microseconds(shape: Shape, copies: int) -> float:
    """It takes sinks only in bf16."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    dtype = torch.bfloat16 if shape.has_sinks else torch.half
    sizes = (
        (sum(shape.queries), shape.heads, shape.head_size),
        (sum(shape.keys), shape.kv_heads, shape.head_size),
        (sum(shape.keys), shape.kv_heads, shape.value_size),
    )
    sets = [[rand(*size).to(dtype) for size in sizes] for _ in range(copies)]
    rows = max(shape.queries), offsets(shape.queries), max(shape.keys), offsets(shape.keys)
    options = {
        "causal": shape.after == 0,
        "window_size": [shape.before, shape.after],
        "s_aux": rand(shape.heads).to(dtype) if shape.has_sinks else None,
    }
    with torch.no_grad():
        return micros(lambda i: flash_attn_varlen_func(*sets[i], *rows, fa_version=3, **options), copies)
