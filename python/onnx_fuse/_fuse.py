"""Fuses model files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from onnx_fuse._library import PathLike, encode, library, native_options
from onnx_fuse._report import Report, call_for_report

Target = Literal["bundled", "ort-cuda", "ort-cpu", "onnx"]
Precision = Literal["fp16", "bf16"]
Fusion = Literal["attention", "qkv", "rotary", "padding", "norms"]


def fuse(
    model: PathLike,
    output: PathLike | None,
    *,
    target: Target = "bundled",
    dtype: Precision | None = None,
    max_positions: int | None = None,
    skip: Fusion | Iterable[Fusion] = (),
    remove_padding: bool = False,
    require: Fusion | Iterable[Fusion] = (),
    external_data: bool = False,
    verify: bool = False,
    inputs: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Report:
    """Fuses a model and writes it to `output`, or nowhere if that is None. The keywords are onnx-fuse's flags.

    Raises NotMetError, which carries the report, if `require` or `verify` fails. After any error an earlier output is
    as it was.
    """
    values = {
        "target": target,
        "dtype": dtype,
        "max_positions": max_positions,
        "skip": skip,
        "remove_padding": remove_padding,
        "require": require,
        "external_data": external_data,
        "verify": verify,
        "inputs": inputs,
        "device": device,
        "threads": threads,
    }
    with native_options(values) as options:
        return call_for_report(
            library.onnxfuse_fuse, encode(model), None if output is None else encode(output), options
        )


def inspect(model: PathLike) -> Report:
    """The report that a fused model carries. For any other model, what `fuse` would do."""
    return call_for_report(library.onnxfuse_inspect, encode(model), None)
