"""Owns one OnnxFuseSession, which only one thread may use at a time."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_void_p

from onnx_fuse._errors import PerformanceWarning, UsageError
from onnx_fuse._library import MessageHandler, PathLike, call, encode, library, native_options
from onnx_fuse._recycler import Recycler

KERNEL_INFO = 1


class SessionHandle:
    def __init__(self, model: PathLike, values: Mapping[str, object]) -> None:
        # Messages wait for the end of the call, since an exception could not leave a callback.
        messages: list[tuple[int, bytes]] = []
        self._messages = messages
        self._on_message = MessageHandler(lambda _, kind, line: messages.append((kind, line)))
        self._pointer = c_void_p()
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._user: int | None = None
        self._unused_memory: list[int] = []
        self.recycler = Recycler()
        with native_options(values) as options:
            library.onnxfuse_options_on_message(options, self._on_message, None)
            call(library.onnxfuse_session_open, encode(model), options, self._pointer)
        # At exit another thread may be in a run, or hold a tensor, so that is left to the system.
        weakref.finalize(self, library.onnxfuse_session_close, self._pointer).atexit = False
        self.gpu: int = library.onnxfuse_session_gpu(self._pointer)

    @contextmanager
    def use(self) -> Iterator[c_void_p]:
        if self._process != os.getpid():
            if self._lock.locked():
                raise UsageError("the session was in use when this process was forked; open a new one")
            self._process = os.getpid()
        if self._user == threading.get_ident():
            raise UsageError("a session cannot be used from its own callback")
        with self._lock:
            self._user = threading.get_ident()
            try:
                while self._unused_memory:
                    library.onnxfuse_session_release(self._pointer, self._unused_memory.pop())
                yield self._pointer
            finally:
                self._user = None
                self._deliver_messages()

    def release_later(self, memory: int) -> None:
        """Takes no lock, because the garbage collector may call it while this thread holds it."""
        self._unused_memory.append(memory)

    def _deliver_messages(self) -> None:
        while self._messages:
            kind, line = self._messages.pop(0)
            if kind == KERNEL_INFO:
                sys.stdout.write(line.decode(errors="replace") + "\n")
            else:
                warnings.warn(line.decode(errors="replace"), PerformanceWarning, stacklevel=1)
