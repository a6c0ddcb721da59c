"""Hands arrays to the library and takes its results."""

from __future__ import annotations

import weakref
from ctypes import Array, c_int64, c_void_p, memmove
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_fuse import _dlpack as dlpack
from onnx_fuse._errors import InputError, UnsupportedError
from onnx_fuse._handle import SessionHandle
from onnx_fuse._library import DEVICE, HOST, CTensor, call, encode, library
from onnx_fuse._recycler import LARGE_OUTPUT

KEPT_DESCRIPTIONS = 1024


class ElementType(NamedTuple):
    number: int  # ONNX's
    dtype: np.dtype[Any]
    dlpack_code: int

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize


ELEMENT_TYPES = [
    ElementType(1, np.dtype(np.float32), dlpack.FLOAT),
    ElementType(2, np.dtype(np.uint8), dlpack.UINT),
    ElementType(3, np.dtype(np.int8), dlpack.INT),
    ElementType(4, np.dtype(np.uint16), dlpack.UINT),
    ElementType(5, np.dtype(np.int16), dlpack.INT),
    ElementType(6, np.dtype(np.int32), dlpack.INT),
    ElementType(7, np.dtype(np.int64), dlpack.INT),
    ElementType(9, np.dtype(np.bool_), dlpack.BOOL),
    ElementType(10, np.dtype(np.float16), dlpack.FLOAT),
    ElementType(11, np.dtype(np.float64), dlpack.FLOAT),
    ElementType(12, np.dtype(np.uint32), dlpack.UINT),
    ElementType(13, np.dtype(np.uint64), dlpack.UINT),
    ElementType(16, np.dtype(ml_dtypes.bfloat16), dlpack.BFLOAT),
]
BY_NUMBER = {kind.number: kind for kind in ELEMENT_TYPES}
BY_DTYPE = {kind.dtype: kind for kind in ELEMENT_TYPES}
BY_DLPACK = {(kind.dlpack_code, kind.bits): kind for kind in ELEMENT_TYPES}


class Input(NamedTuple):
    tensor: CTensor
    owner: object  # keeps the elements alive


@lru_cache(maxsize=KEPT_DESCRIPTIONS)
def _name_and_shape(name: str, shape: tuple[int, ...]) -> tuple[bytes, Array[c_int64]]:
    return encode(name), (c_int64 * len(shape))(*shape)


def _describe(name: str, kind: ElementType, shape: tuple[int, ...], address: int, memory: int) -> CTensor:
    encoded, sizes = _name_and_shape(name, shape)
    return CTensor(encoded, kind.number, len(shape), sizes, address, memory)


def _from_array(name: str, value: object, declared_type: int) -> Input:
    try:
        array = np.asarray(value)
        # Python's numbers have no width of their own, so they take the model's, unless that would cut off fractions.
        if not hasattr(value, "dtype") and declared_type in BY_NUMBER:
            declared = BY_NUMBER[declared_type].dtype
            if array.dtype.kind != "f" or declared.kind not in "iub" or not array.size:
                array = np.asarray(value, declared)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {name}: {error}") from error
    kind = BY_DTYPE.get(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if kind is None:
        raise InputError(f"input {name}: arrays of {array.dtype} are not supported")
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = np.array(array, kind.dtype, order="C")
    return Input(_describe(name, kind, array.shape, array.ctypes.data, HOST), array)


def _from_dlpack(name: str, value: Any, gpu: int) -> Input:
    device_type, device_id = value.__dlpack_device__()
    on_gpu = device_type in (dlpack.CUDA, dlpack.MANAGED)
    if not on_gpu and device_type not in (dlpack.CPU, dlpack.PINNED):
        raise InputError(f"input {name} is neither on the host nor on an NVIDIA GPU")
    if on_gpu and device_id != gpu:
        place = "the CPU" if gpu < 0 else f"GPU {gpu}"
        raise InputError(f"input {name} is on GPU {device_id}, but the session runs on {place}")
    capsule = value.__dlpack__(stream=dlpack.DEFAULT_STREAM) if on_gpu else value.__dlpack__()
    shared = dlpack.peek(capsule)
    kind = BY_DLPACK.get((shared.code, shared.bits))
    if kind is None or shared.lanes != 1:
        raise InputError(f"input {name}: its element type is not supported")
    if not shared.is_dense():
        if on_gpu:
            raise InputError(f"input {name} is not contiguous; make it so, as with .contiguous()")
        return _from_array(name, np.from_dlpack(value), kind.number)
    shape, address = tuple(shared.shape[: shared.ndim]), (shared.data or 0) + shared.byte_offset
    return Input(_describe(name, kind, shape, address, DEVICE if on_gpu else HOST), capsule)


def describe_input(name: str, value: object, declared_type: int, gpu: int) -> Input:
    """Copies only what is on the host and not dense, aligned and in the machine's byte order."""
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return _from_dlpack(name, value, gpu)
    return _from_array(name, value, declared_type)


def as_array(inputs: list[Input]) -> Array[CTensor]:
    return (CTensor * len(inputs))(*[given.tensor for given in inputs])


def _layout(result: CTensor) -> tuple[ElementType, tuple[int, ...]]:
    if result.type not in BY_NUMBER:
        type_name = library.onnxfuse_type_name(result.type).decode()
        raise UnsupportedError(f"output {result.name.decode(errors='replace')}: NumPy has no {type_name}")
    return BY_NUMBER[result.type], tuple(result.shape[: result.rank])


def copy_to_host(handle: SessionHandle, session: c_void_p, result: CTensor) -> NDArray[Any]:
    kind, shape = _layout(result)
    array = handle.recycler.empty(shape, kind.dtype)
    if result.memory == HOST and array.nbytes <= LARGE_OUTPUT:
        memmove(array.ctypes.data, result.data, array.nbytes)
    else:
        call(library.onnxfuse_session_copy, session, array.ctypes.data, result.data, array.nbytes)
    return array


class DeviceTensor:
    """An output in the GPU's memory. `torch.from_dlpack` and `cupy.from_dlpack` share it, and a run can read it."""

    def __init__(self, handle: SessionHandle, session: c_void_p, result: CTensor) -> None:
        self._kind, self.shape = _layout(result)
        self.dtype = self._kind.dtype
        self._handle = handle
        size, memory = library.onnxfuse_tensor_bytes(result), c_void_p()
        call(library.onnxfuse_session_allocate, session, max(size, 1), memory)
        self._address = memory.value or 0
        weakref.finalize(self, handle.release_later, self._address)
        call(library.onnxfuse_session_copy, session, memory, result.data, size)

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, gpu={self._handle.gpu})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._handle.gpu

    def __dlpack__(self, *, dl_device: tuple[int, int] | None = None, copy: bool | None = None, **_: object) -> Any:
        # The elements are complete, so the consumer's stream has nothing to wait for.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceTensor is only shared in place; numpy() copies it to the host")
        kind = self._kind
        return dlpack.gpu_capsule(self, self._address, self.shape, kind.dlpack_code, kind.bits, self._handle.gpu)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        with self._handle.use() as session:
            return copy_to_host(self._handle, session, _describe("", self._kind, self.shape, self._address, DEVICE))
