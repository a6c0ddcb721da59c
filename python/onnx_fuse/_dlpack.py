"""Reads and makes DLPack capsules, by which array libraries share memory."""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from onnx_fuse._errors import DeviceError

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
DEFAULT_STREAM = 1
INT, UINT, FLOAT, BFLOAT, BOOL = 0, 1, 2, 4, 6


class DLTensor(Structure):
    """The head of the DLManagedTensor in a capsule, with its two inner structs spelled out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def is_dense(self) -> bool:
        shape = self.shape[: self.ndim]
        if not self.strides or 0 in shape:
            return True
        dense_stride = 1
        for size, stride in zip(shape[::-1], self.strides[: self.ndim][::-1], strict=True):
            if size != 1 and stride != dense_stride:
                return False
            dense_stride *= size
        return True


_capsule_pointer = ctypes.PYFUNCTYPE(POINTER(DLTensor), ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def peek(capsule: object) -> DLTensor:
    """The tensor stays the capsule's, and is valid as long as that lives."""
    tensor: DLTensor = _capsule_pointer(capsule, b"dltensor").contents
    return tensor


class _Memory:
    def __init__(self, owner: object, address: int, shape: tuple[int, ...], bits: int) -> None:
        self.owner = owner
        typestr = np.dtype(f"uint{bits}").str
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}


def gpu_capsule(owner: object, address: int, shape: tuple[int, ...], code: int, bits: int, gpu: int) -> Any:
    """A capsule that keeps `owner` alive.

    Its deleter must be native code, since consumers call it from any thread and while Python shuts down. So NumPy
    makes the capsule for an array that nobody reads, and we correct the device and type.
    """
    capsule = np.asarray(_Memory(owner, address, shape, bits)).__dlpack__()
    tensor = peek(capsule)
    tensor.device_type, tensor.device_id, tensor.code = CUDA, gpu, code
    return capsule


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def wait_for_producers(gpu: int) -> None:
    """Waits for CUDA's default stream, behind which `__dlpack__` puts the work that makes a tensor."""

    def check(result: int) -> None:
        if result:
            raise DeviceError(f"waiting for the inputs on GPU {gpu} failed with CUDA error {result}")

    driver, device, context = _driver(), c_int(), c_void_p()
    check(driver.cuDeviceGet(ctypes.byref(device), gpu))
    check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    try:
        check(driver.cuCtxPushCurrent_v2(context))
        result = driver.cuStreamSynchronize(None)
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        check(result)
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(device)
