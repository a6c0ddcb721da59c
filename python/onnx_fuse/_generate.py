"""Requests that come and go, and `generate` on top of them."""

from __future__ import annotations

import itertools
import math
import operator
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Literal

from onnx_fuse._errors import ERRORS_BY_STATUS, Error, InputError, UsageError
from onnx_fuse._library import CEvent, CPrompt, CRequests, call, library, native_options
from onnx_fuse._tensors import as_array, describe_input

TokenCallback = Callable[[int, int], object]
Ending = Literal["stop", "limit", "error"]
ENDINGS: tuple[Ending | None, ...] = (None, "stop", "limit", "error")
TOKEN_RANGE = range(-(2**63), 2**63)


@dataclass(frozen=True)
class Event:
    """A request's next token, or its failure. With an `ending` it is the request's last event."""

    request: int
    token: int | None
    log_probability: float | None
    ending: Ending | None
    error: Error | None


@dataclass(frozen=True)
class Requests:
    """How a session's requests stand. Held and kept tokens count whole pages; kept ones wait for reuse."""

    waiting: int
    running: int
    tokens_held: int
    tokens_kept: int
    token_limit: int
    tokens_computed: int
    tokens_reused: int

    @property
    def open(self) -> int:
        return self.waiting + self.running


def read_tokens(prompt: Iterable[int]) -> tuple[int, ...]:
    try:
        tokens = tuple(map(operator.index, prompt))
    except TypeError as error:
        raise InputError(f"prompts must be lists of token ids, as in [[1, 2, 3]]: {error}") from error
    if tokens and not (min(tokens) in TOKEN_RANGE and max(tokens) in TOKEN_RANGE):
        raise InputError("a token id does not fit in 64 bits")
    return tokens


@dataclass
class Request:
    prompt: tuple[int, ...]
    options: Mapping[str, object]
    inputs: Mapping[str, Any]

    def add_to(self, session: c_void_p, input_types: Mapping[str, int]) -> int:
        described = [describe_input(name, value, input_types.get(name, 0), -1) for name, value in self.inputs.items()]
        tensors = as_array(described)
        tokens = (c_int64 * len(self.prompt)).from_buffer(array("q", self.prompt))
        prompt, request = CPrompt(tokens, len(tokens)), c_uint64()
        with native_options(self.options) as options:
            call(library.onnxfuse_session_add_request, session, prompt, tensors, len(tensors), options, request)
        return request.value


def _read_event(event: CEvent) -> Event:
    if event.error:
        kind = ERRORS_BY_STATUS.get(event.error.contents.status, Error)
        return Event(event.request, None, None, "error", kind(event.error.contents.message.decode(errors="replace")))
    log_probability = None if math.isnan(event.log_probability) else event.log_probability
    return Event(event.request, event.token, log_probability, ENDINGS[event.ending], None)


def take_step(session: c_void_p) -> list[Event]:
    call(library.onnxfuse_session_step, session)
    events = (library.onnxfuse_session_event(session, index) for index in itertools.count())
    return [_read_event(event.contents) for event in itertools.takewhile(bool, events)]


def count_requests(session: c_void_p) -> Requests:
    counts = library.onnxfuse_session_requests(session).contents
    return Requests(*(getattr(counts, field[0]) for field in CRequests._fields_))


def requests_for(
    prompts: Iterable[Iterable[int]],
    options: Mapping[str, object],
    sources: Sequence[Iterable[int]] | None,
    inputs: Sequence[Mapping[str, Any]] | None,
) -> list[Request]:
    """Equal prompts draw differently, by their order among each other."""
    texts, seen = [read_tokens(prompt) for prompt in prompts], Counter[tuple[int, ...]]()
    if not texts:
        raise UsageError("there is no prompt")
    if any(each is not None and (isinstance(each, Mapping) or len(each) != len(texts)) for each in (sources, inputs)):
        raise UsageError("sources and inputs must be lists with one entry for each prompt")
    requests = []
    for row, text in enumerate(texts):
        own = {"variant": seen[text], "source": () if sources is None else read_tokens(sources[row])}
        requests.append(Request(text, {**options, **own}, {} if inputs is None else inputs[row]))
        seen[text] += 1
    return requests


def generate_tokens(
    session: c_void_p, requests: Sequence[Request], input_types: Mapping[str, int], on_token: TokenCallback | None
) -> list[list[int]]:
    if count_requests(session).open:
        raise UsageError("requests are still open, whose tokens would be lost: finish or cancel them first")
    rows: dict[int, int] = {}
    answers: list[list[int]] = [[] for _ in requests]
    errors: list[Error] = []
    try:
        for row, request in enumerate(requests):
            rows[request.add_to(session, input_types)] = row
        while rows:
            for event in take_step(session):
                row = rows.pop(event.request) if event.ending else rows[event.request]
                errors += [event.error] if event.error else []
                if event.token is not None:
                    answers[row].append(event.token)
                    if on_token:
                        on_token(row, event.token)
    finally:
        for unfinished in rows:
            library.onnxfuse_session_cancel(session, unfinished)
    if errors:
        raise errors[0]
    return answers
