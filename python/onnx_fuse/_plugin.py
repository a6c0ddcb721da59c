"""Hands the plug-in provider to stock ONNX Runtime."""

from __future__ import annotations

from pathlib import Path

from onnx_fuse._errors import UnsupportedError

PROVIDER = "OnnxFuseExecutionProvider"
PLUGIN = "libonnxfuse_ep.so"


def plugin_path() -> str:
    """The provider's shared object, which lies beside the library that this package has loaded."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    path = next(Path(name) for name in mapped if Path(name).name.startswith("libonnxfuse.so")).with_name(PLUGIN)
    if not path.exists():
        raise UnsupportedError(f"{path} was not built: run `make plugin`, and install the package again")
    return str(path)


def register() -> str:
    """Returns the name to put among a session's providers. Calling it again does nothing."""
    import onnxruntime

    if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(PROVIDER, plugin_path())
    return PROVIDER
