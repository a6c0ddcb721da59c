"""Reads the arguments of onnxruntime.InferenceSession that choose a device, so that a script switches by its import."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from onnx_fuse._errors import UsageError
from onnx_fuse._library import library

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(Enum):
    """For scripts that set one. The planner always does all that it can."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


@dataclass
class SessionOptions:
    """Stands in for ONNX Runtime's. Any attribute may be set, but only the threads have an effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL


def get_available_providers() -> list[str]:
    """The back ends that are installed. Whether there is a GPU shows when a session opens."""
    return [CUDA, CPU] if b"cuda" in library.onnxfuse_back_ends() else [CPU]


def options_of_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> dict[str, object]:
    """The library's options for ONNX Runtime's list of providers, in which the first usable one wins."""
    settings = dict((entry, {}) if isinstance(entry, str) else entry for entry in providers or ())
    if not settings:
        return {}
    settings.update(zip(list(settings), provider_options or (), strict=False))
    known = [name for name in settings if name in (CUDA, CPU)]
    if not known:
        raise UsageError(f"providers: {', '.join(settings)} is unknown; choose from {CUDA}, {CPU}")
    if known[0] == CPU:
        return {"device": "cpu"}
    gpu = settings[CUDA].get("device_id", 0)
    kind = "auto" if CPU in known else "cuda"
    limit = settings[CUDA].get("gpu_mem_limit")
    return {
        "device": f"{kind}:{gpu}",
        "sdpa_kernel": settings[CUDA].get("sdpa_kernel"),
        "tf32": settings[CUDA].get("use_tf32"),
        "gpu_memory": None if limit is None else min(max(int(limit) >> 20, 1), 2**31 - 1),
    }
