"""Owns one OnnxFuseSession, which only one thread may use at a time."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_void_p

from onnx_fuse._errors import PerformanceWarning, UsageError
from onnx_fuse._library import MessageHandler, PathLike, call, encode, library, native_options
from onnx_fuse._recycler import Recycler

KERNEL_INFO = 1
Messages = deque[tuple[int, bytes]]


class SessionHandle:
    def __init__(self, pointer: c_void_p, messages: Messages, on_message: object, *, shares: bool) -> None:
        self._pointer = pointer
        self._messages, self._on_message = messages, on_message
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._user: int | None = None
        self._unused_memory: list[int] = []
        self.recycler = Recycler()
        # At exit another thread may be in a run, or hold a tensor, so that is left to the system.
        weakref.finalize(self, library.onnxfuse_session_close, pointer).atexit = False
        self.gpu: int = library.onnxfuse_session_gpu(pointer)
        self._shares = shares
        self._spares: list[SessionHandle] = []

    @classmethod
    def open(cls, model: PathLike, values: Mapping[str, object]) -> SessionHandle:
        # Messages wait for the end of the call, since an exception could not leave a callback.
        messages, pointer = Messages(), c_void_p()
        on_message = MessageHandler(lambda _, kind, line: messages.append((kind, line)))
        with native_options(values) as options:
            library.onnxfuse_options_on_message(options, on_message, None)
            call(library.onnxfuse_session_open, encode(model), options, pointer)
        is_capped = library.onnxfuse_session_gpu(pointer) >= 0 and values.get("gpu_memory")
        return cls(pointer, messages, on_message, shares=not values.get("profile") and not is_capped)

    @contextmanager
    def use(self) -> Iterator[c_void_p]:
        self._check_user()
        with self._lock, self._in_use():
            yield self._pointer

    @contextmanager
    def use_any(self) -> Iterator[tuple[SessionHandle, c_void_p]]:
        """A thread that finds the session busy gets another handle on the same weights."""
        self._check_user()
        handle = next((each for each in (self, *self._spares) if each._lock.acquire(not self._shares)), None)
        if handle is None:
            pointer = c_void_p()
            call(library.onnxfuse_session_share, self._pointer, pointer)
            handle = SessionHandle(pointer, self._messages, self._on_message, shares=False)
            handle._lock.acquire()
            self._spares.append(handle)
        try:
            with handle._in_use():
                yield handle, handle._pointer
        finally:
            handle._lock.release()

    def drop_spares(self) -> None:
        """Each is closed once its run has ended."""
        self._spares = []

    def _check_user(self) -> None:
        if self._process != os.getpid():
            if any(each._lock.locked() for each in (self, *self._spares)):
                raise UsageError("the session was in use when this process was forked; open a new one")
            self._process = os.getpid()
        if self._user == threading.get_ident():
            raise UsageError("a session cannot be used from its own callback")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._user = threading.get_ident()
        try:
            while self._unused_memory:
                library.onnxfuse_session_release(self._pointer, self._unused_memory.pop())
            yield
        finally:
            self._user = None
            self._deliver_messages()

    def release_later(self, memory: int) -> None:
        """Takes no lock, because the garbage collector may call it while this thread holds it."""
        self._unused_memory.append(memory)

    def _deliver_messages(self) -> None:
        while True:
            try:
                kind, line = self._messages.popleft()
            except IndexError:  # another thread may take the last one at any time
                return
            if kind == KERNEL_INFO:
                sys.stdout.write(line.decode(errors="replace") + "\n")
            else:
                warnings.warn(line.decode(errors="replace"), PerformanceWarning, stacklevel=1)
