"""Compares two model files."""

from __future__ import annotations

from onnx_fuse._library import PathLike, encode, library, native_options
from onnx_fuse._report import Report, call_for_report


def verify(
    original: PathLike,
    other: PathLike,
    *,
    inputs: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Report:
    """Runs both models on the same inputs, made up or from the folder `inputs`, as `onnx-fuse verify` does.

    The report holds only `verification`. Raises NotMetError, which carries it, if the models differ, and InputError if
    their interfaces do.
    """
    with native_options({"inputs": inputs, "device": device, "threads": threads}) as options:
        return call_for_report(library.onnxfuse_verify, encode(original), encode(other), options)
