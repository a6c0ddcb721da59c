"""onnxfuse.h in ctypes, which lets go of the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from onnx_fuse._errors import ERRORS_BY_STATUS, Error, OutOfMemoryError, UsageError

SONAME = "libonnxfuse.so.0"
MESSAGE_CAPACITY = 1024
HOST, DEVICE = 0, 1

PathLike = str | os.PathLike[str]


class CError(Structure):
    _fields_ = (("status", c_int), ("message", c_char * MESSAGE_CAPACITY))


class CTensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("memory", c_int),
    )


class CPort(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("rank", c_int),
        ("shape", POINTER(c_int64)),
        ("dim_names", POINTER(c_char_p)),
        ("is_optional", c_int),
    )


class CPrompt(Structure):
    _fields_ = (("tokens", POINTER(c_int64)), ("count", c_size_t))


class CEvent(Structure):
    _fields_ = (
        ("request", c_uint64),
        ("token", c_int64),
        ("log_probability", c_float),
        ("ending", c_int),
        ("error", POINTER(CError)),
    )


class CRequests(Structure):
    _fields_ = (
        ("waiting", c_int64),
        ("running", c_int64),
        ("tokens_held", c_int64),
        ("tokens_kept", c_int64),
        ("token_limit", c_int64),
        ("tokens_computed", c_int64),
        ("tokens_reused", c_int64),
    )


MessageHandler = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)

_HANDLE, _NEW_HANDLE, _NEW_TEXT = c_void_p, POINTER(c_void_p), POINTER(c_char_p)

# The arguments before the last, OnnxFuseError *, of the functions that return a status.
_FALLIBLE: dict[str, tuple[Any, ...]] = {
    "options_set": (_HANDLE, c_char_p, c_char_p),
    "fuse": (c_char_p, c_char_p, _HANDLE, _NEW_HANDLE),
    "inspect": (c_char_p, _HANDLE, _NEW_HANDLE),
    "verify": (c_char_p, c_char_p, _HANDLE, _NEW_HANDLE),
    "report_parse": (c_char_p, _NEW_HANDLE),
    "report_render": (_HANDLE, c_int, _NEW_TEXT),
    "report_save": (_HANDLE, c_int, c_char_p),
    "session_open": (c_char_p, _HANDLE, _NEW_HANDLE),
    "session_share": (_HANDLE, _NEW_HANDLE),
    "session_run": (_HANDLE, POINTER(CTensor), c_size_t, c_int),
    "session_warm_up": (_HANDLE, POINTER(CTensor), c_size_t),
    "session_allocate": (_HANDLE, c_size_t, _NEW_HANDLE),
    "session_copy": (_HANDLE, c_void_p, c_void_p, c_size_t),
    "session_profile": (_HANDLE, c_int, _NEW_TEXT),
    "session_add_request": (_HANDLE, POINTER(CPrompt), POINTER(CTensor), c_size_t, _HANDLE, POINTER(c_uint64)),
    "session_step": (_HANDLE,),
}

# The result, then the arguments, of the others.
_INFALLIBLE: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "back_ends": (c_char_p,),
    "options_create": (_HANDLE,),
    "options_destroy": (None, _HANDLE),
    "options_on_message": (None, _HANDLE, MessageHandler, c_void_p),
    "report_destroy": (None, _HANDLE),
    "type_name": (c_char_p, c_int),
    "tensor_bytes": (c_size_t, POINTER(CTensor)),
    "session_close": (None, _HANDLE),
    "session_trim": (c_size_t, _HANDLE),
    "session_gpu": (c_int, _HANDLE),
    "session_device": (c_char_p, _HANDLE),
    "session_input": (POINTER(CPort), _HANDLE, c_size_t),
    "session_output": (POINTER(CPort), _HANDLE, c_size_t),
    "session_result": (POINTER(CTensor), _HANDLE, c_size_t),
    "session_release": (None, _HANDLE, c_void_p),
    "session_cancel": (c_int, _HANDLE, c_uint64),
    "session_event": (POINTER(CEvent), _HANDLE, c_size_t),
    "session_requests": (POINTER(CRequests), _HANDLE),
}


def _load() -> ctypes.CDLL:
    """Takes the wheel's own library, or else the one that `make install` put on the loader's path."""
    bundled = Path(__file__).parent / "lib" / SONAME
    loaded = ctypes.CDLL(str(bundled) if bundled.exists() else SONAME)
    signatures = _INFALLIBLE | {name: (c_int, *arguments, POINTER(CError)) for name, arguments in _FALLIBLE.items()}
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, f"onnxfuse_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()
VERSION: str = library.onnxfuse_version().decode()


def call(function: Any, *arguments: object) -> None:
    """Calls a function that returns a status, and raises its error."""
    error = CError()
    status = function(*arguments, error)
    if status:
        raise ERRORS_BY_STATUS.get(status, Error)(error.message.decode(errors="replace"))


def encode(text: PathLike) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise UsageError(f"{text!r} holds a NUL character")
    return encoded


def _option_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__iter__"):
        return ",".join(map(str, value))
    return str(value)


@contextmanager
def native_options(values: Mapping[str, object]) -> Iterator[int]:
    """An OnnxFuseOptions handle. None and empty lists keep their defaults."""
    handle = library.onnxfuse_options_create()
    if not handle:
        raise OutOfMemoryError("out of memory")
    try:
        for name, value in values.items():
            if value is not None and ((text := _option_text(value)) or isinstance(value, str)):
                call(library.onnxfuse_options_set, handle, encode(name), encode(text))
        yield handle
    finally:
        library.onnxfuse_options_destroy(handle)
