"""Collects generated tokens from the library's callback."""

from __future__ import annotations

import operator
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_int64, c_void_p

from onnx_fuse._errors import InputError
from onnx_fuse._library import CPrompt, TokenHandler, call, library, native_options

TokenCallback = Callable[[int, int], object]
GO_ON, STOP = 0, 1
TOKEN_RANGE = range(-(2**63), 2**63)


def _describe_prompt(prompt: Iterable[int]) -> CPrompt:
    try:
        tokens = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise InputError(f"prompts must be lists of token ids, as in [[1, 2, 3]]: {error}") from error
    if not all(token in TOKEN_RANGE for token in tokens):
        raise InputError("a token id does not fit in 64 bits")
    return CPrompt((c_int64 * len(tokens))(*tokens), len(tokens))


@contextmanager
def _deferred_interrupt(raised: list[BaseException]) -> Iterator[None]:
    """Ctrl-C would be raised on entry to the callback, where ctypes drops it. This notes it in `raised` instead."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: raised.append(KeyboardInterrupt()))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def generate_tokens(
    session: c_void_p, prompts: Iterable[Iterable[int]], values: Mapping[str, object], on_token: TokenCallback | None
) -> list[list[int]]:
    described = [_describe_prompt(prompt) for prompt in prompts]
    rows: list[list[int]] = [[] for _ in described]
    raised: list[BaseException] = []

    def receive(_: object, row: int, token: int) -> int:
        try:
            rows[row].append(token)
            if on_token:
                on_token(row, token)
        except BaseException as error:  # it cannot pass through C, so it is raised after the call
            raised.append(error)
        return STOP if raised else GO_ON

    with native_options(values) as options, _deferred_interrupt(raised):
        array, handler = (CPrompt * len(described))(*described), TokenHandler(receive)
        call(library.onnxfuse_session_generate, session, array, len(array), options, handler, None, None)
    if raised:
        raise raised[0]
    return rows
