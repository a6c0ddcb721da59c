"""Fuses the attention of ONNX models, and runs them on an NVIDIA GPU or the CPU.

report = onnx_fuse.fuse("in.onnx", "out.onnx", dtype="fp16")
session = onnx_fuse.InferenceSession("out.onnx")
outputs = session.run(None, {"input_ids": ids, "attention_mask": mask})
"""

from onnx_fuse._errors import (
    DeviceError,
    Error,
    FileError,
    InputError,
    ModelError,
    NotMetError,
    OutOfMemoryError,
    PerformanceWarning,
    UnsupportedError,
    UsageError,
)
from onnx_fuse._fuse import fuse, inspect
from onnx_fuse._generate import Event, Requests
from onnx_fuse._library import VERSION
from onnx_fuse._plugin import plugin_path, register
from onnx_fuse._providers import GraphOptimizationLevel, SessionOptions, get_available_providers
from onnx_fuse._report import Report
from onnx_fuse._session import InferenceSession, NodeArg
from onnx_fuse._tensors import DeviceTensor
from onnx_fuse._verify import verify

__version__ = VERSION

__all__ = [
    "DeviceError",
    "DeviceTensor",
    "Error",
    "Event",
    "FileError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "ModelError",
    "NodeArg",
    "NotMetError",
    "OutOfMemoryError",
    "PerformanceWarning",
    "Report",
    "Requests",
    "SessionOptions",
    "UnsupportedError",
    "UsageError",
    "fuse",
    "get_available_providers",
    "inspect",
    "plugin_path",
    "register",
    "verify",
]
