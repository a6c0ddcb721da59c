"""One exception for each status of the C library."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_fuse._report import Report


class Error(Exception):
    """The base of all that this package raises."""


class ModelError(Error, ValueError):
    """The file is no valid ONNX model."""


class InputError(Error, ValueError):
    """A tensor has the wrong name, type, shape or values."""


class UsageError(Error, ValueError):
    """An option or argument is wrong."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but beyond what the library implements."""


class NotMetError(Error):
    """`require` or `verify` failed. `fuse` then writes no model. `report` says why."""

    report: Report


class FileError(Error, OSError):
    """A file cannot be read or written."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the GPU has too little memory."""


class DeviceError(Error, RuntimeError):
    """There is no GPU, or it failed."""


class PerformanceWarning(UserWarning):
    """Something runs slower than the caller may expect."""


ERRORS_BY_STATUS: dict[int, type[Error]] = {
    1: ModelError,
    2: InputError,
    3: UsageError,
    4: UnsupportedError,
    5: NotMetError,
    6: FileError,
    7: OutOfMemoryError,
    8: DeviceError,
}
