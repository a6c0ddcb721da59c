"""Runs models, with the interface of onnxruntime.InferenceSession."""

from __future__ import annotations

import itertools
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_char_p, c_void_p
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from onnx_fuse._dlpack import wait_for_producers
from onnx_fuse._errors import InputError, PerformanceWarning, UsageError
from onnx_fuse._generate import (
    Event,
    Request,
    Requests,
    TokenCallback,
    count_requests,
    generate_tokens,
    read_tokens,
    requests_for,
    take_step,
)
from onnx_fuse._handle import SessionHandle
from onnx_fuse._library import DEVICE, HOST, CPort, CTensor, PathLike, call, library
from onnx_fuse._providers import CPU, CUDA, Providers, SessionOptions, options_of_providers
from onnx_fuse._recycler import LARGE_OUTPUT
from onnx_fuse._tensors import DeviceTensor, Input, as_array, copy_to_host, describe_input

ONNX_SPELLINGS = {"float32": "float", "float64": "double"}
PROFILE_TABLE, PROFILE_TRACE = 0, 1


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Each size is a number, a name, or None if it has neither."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _node_arg(port: CPort) -> NodeArg:
    def size(axis: int) -> int | str | None:
        if port.shape[axis] >= 0:
            return int(port.shape[axis])
        return _text(port.dim_names[axis]) if port.dim_names[axis] else None

    type_name = library.onnxfuse_type_name(port.type).decode()
    shape = [size(axis) for axis in range(port.rank)]
    return NodeArg(_text(port.name), f"tensor({ONNX_SPELLINGS.get(type_name, type_name)})", shape)


def _ports(get_port: Any, session: c_void_p) -> Iterator[CPort]:
    ports = (get_port(session, index) for index in itertools.count())
    return (port.contents for port in itertools.takewhile(bool, ports))


def _open(model: PathLike | bytes, values: Mapping[str, object]) -> SessionHandle:
    if not isinstance(model, bytes):
        return SessionHandle.open(model, values)
    # The library maps files, and a mapping outlives the file's name.
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(model)
        file.flush()
        return SessionHandle.open(file.name, values)


class InferenceSession:
    """Runs a model, fused or not. Threads may share a session. Their runs go side by side, but take turns on a GPU."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | None = None,
        threads: int | None = None,
        sdpa_kernel: str | int | Iterable[str] | None = None,
        kernel_info: bool = False,
        profile: bool = False,
        tf32: bool | None = None,
        gpu_memory: int | None = None,
        replay: bool = True,
        encoder: PathLike | None = None,
        first_step: PathLike | None = None,
        ports: Mapping[str, str] | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        """The keywords are onnx-run's flags. They win over the arguments before them, which are ONNX Runtime's.

        `replay=False` captures no CUDA graphs, for a program in which another thread synchronizes the whole device.
        """
        values = options_of_providers(providers, provider_options)
        values["threads"] = sess_options.intra_op_num_threads if sess_options else None
        keywords = {
            "device": device,
            "threads": threads,
            "sdpa_kernel": sdpa_kernel,
            "tf32": tf32,
            "gpu_memory": gpu_memory,
            "encoder": encoder,
            "first_step": first_step,
            "port": [f"{name}={role}" for name, role in (ports or {}).items()],
            "cache_tokens": cache_tokens,
        }
        values.update({name: value for name, value in keywords.items() if value is not None})
        self._handle = _open(
            path_or_bytes, {**values, "kernel_info": kernel_info, "profile": profile, "replay": replay}
        )
        with self._handle.use() as session:
            self._inputs = list(_ports(library.onnxfuse_session_input, session))
            self._outputs = list(_ports(library.onnxfuse_session_output, session))
            self._device = _text(library.onnxfuse_session_device(session))
        if self._handle.gpu < 0 and device is None and str(values.get("device")).startswith("auto"):
            warnings.warn(f"{CUDA} was asked for, but the session runs on {self._device}", PerformanceWarning, 2)
        self._results_in = HOST
        self._input_types = {_text(port.name): port.type for port in self._inputs}
        self._output_indices = {_text(port.name): index for index, port in enumerate(self._outputs)}

    @property
    def device(self) -> str:
        """For people: the GPU's name, or "cpu" with the reason why no GPU was taken."""
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._inputs if not port.is_optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return [_node_arg(port) for port in self._inputs if port.is_optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._outputs]

    def get_providers(self) -> list[str]:
        return [CPU] if self._handle.gpu < 0 else [CUDA, CPU]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them, as NumPy arrays.

        An input is a NumPy array, a nested list, or a tensor with `__dlpack__`, which is read in place even on the
        GPU. `run_options` is there for ONNX Runtime's callers, and has no effect.
        """
        inputs = self._describe(input_feed)
        with self._handle.use_any() as (handle, session):
            results = self._run(session, inputs, output_names, self._results_in)
            arrays = [copy_to_host(handle, session, result) for result in results]
            # Large outputs go straight from the GPU into their arrays, and small ones come sooner with the run.
            self._results_in = DEVICE if any(array.nbytes > LARGE_OUTPUT for array in arrays) else HOST
            return arrays

    def run_on_device(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[DeviceTensor]:
        """As `run`, but the outputs stay on the GPU."""
        if self._handle.gpu < 0:
            raise UsageError(f"run_on_device needs a session on a GPU, and this one runs on {self._device}")
        inputs = self._describe(input_feed)
        with self._handle.use_any() as (handle, session):
            results = self._run(session, inputs, output_names, DEVICE)
            return [DeviceTensor(handle, session, result) for result in results]

    def warm_up(self, input_feed: Mapping[str, Any]) -> None:
        """Tunes a GPU session for inputs of this shape, as its first run does. Give it the largest batch."""
        inputs = self._describe(input_feed)
        with self._handle.use_any() as (_, session):
            call(library.onnxfuse_session_warm_up, session, as_array(inputs), len(inputs))

    def trim(self) -> int:
        """Gives back the memory that runs took, and returns the bytes that the session still holds on the GPU."""
        with self._handle.use() as session:
            self._handle.recycler.clear()
            self._handle.drop_spares()
            return int(library.onnxfuse_session_trim(session))

    def generate(
        self,
        prompts: Iterable[Iterable[int]],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: int | Iterable[int] = (),
        on_token: TokenCallback | None = None,
        repetition_penalty: float | None = None,
        sources: Sequence[Iterable[int]] | None = None,
        inputs: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[list[int]]:
        """Continues each prompt of token ids, and returns the new tokens. The keywords are `onnx-run generate`'s.

        `on_token(row, token)` sees each token as it comes. An exception from it ends the generation.
        `sources` and `inputs` have an entry for each prompt; see `add_request`.
        """
        values = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "stop": list(stop) if isinstance(stop, Iterator) else stop,
            "repetition_penalty": repetition_penalty,
        }
        requests = requests_for(prompts, values, sources, inputs)
        with self._handle.use() as session:
            return generate_tokens(session, requests, self._input_types, on_token)

    def add_request(
        self,
        prompt: Iterable[int],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: int | Iterable[int] = (),
        repetition_penalty: float | None = None,
        log_probabilities: bool = False,
        source: Iterable[int] = (),
        inputs: Mapping[str, Any] | None = None,
    ) -> int:
        """Returns the request's number. It joins the others at the next step.

        `source` holds the encoder's token ids, and `inputs` any further inputs by name, with a batch of one.
        """
        values = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "stop": stop,
            "repetition_penalty": repetition_penalty,
            "log_probabilities": log_probabilities,
            "source": read_tokens(source),
        }
        request = Request(read_tokens(prompt), values, inputs or {})
        with self._handle.use() as session:
            return request.add_to(session, self._input_types)

    def step(self) -> list[Event]:
        """Runs the model once. A request gets no event while it waits or its prompt is being read."""
        with self._handle.use() as session:
            return take_step(session)

    def stream(self) -> Iterator[Event]:
        """Steps until no request is open. Meanwhile any thread may add and cancel requests."""
        while self.requests().open:
            yield from self.step()

    def cancel(self, request: int) -> bool:
        """False if the request was not open."""
        with self._handle.use() as session:
            return bool(library.onnxfuse_session_cancel(session, request))

    def requests(self) -> Requests:
        with self._handle.use() as session:
            return count_requests(session)

    def profile(self, *, trace: bool = False) -> str:
        """The last run's times as a table, or as a Chrome trace. The session needs `profile=True`."""
        text = c_char_p()
        with self._handle.use() as session:
            call(library.onnxfuse_session_profile, session, PROFILE_TRACE if trace else PROFILE_TABLE, text)
            return _text(text.value or b"")

    def _output_index(self, name: str) -> int:
        if name not in self._output_indices:
            raise InputError(f"the model has no output {name}; it has {', '.join(self._output_indices)}")
        return self._output_indices[name]

    def _describe(self, feed: Mapping[str, Any]) -> list[Input]:
        gpu = self._handle.gpu
        inputs = [describe_input(name, value, self._input_types.get(name, 0), gpu) for name, value in feed.items()]
        if any(given.tensor.memory == DEVICE for given in inputs):
            wait_for_producers(gpu)
        return inputs

    def _run(self, session: c_void_p, inputs: list[Input], names: Sequence[str] | None, memory: int) -> list[CTensor]:
        indices = [*map(self._output_index, names)] if names else range(len(self._outputs))
        call(library.onnxfuse_session_run, session, as_array(inputs), len(inputs), memory)
        return [library.onnxfuse_session_result(session, index).contents for index in indices]
