"""The wheel and the git URL, each installed into a new environment outside the checkout."""

import os
import re
import sys

import pytest

from programs import BUILD, DEMO_ENCODER, ROOT, call_run
from tools import run

SCRIPT = """
import sys
from pathlib import Path
import onnx_fuse

report = onnx_fuse.fuse(sys.argv[1], "fused.onnx", verify=True)
session = onnx_fuse.InferenceSession("fused.onnx")
hidden, _ = session.run(None, {port.name: [[1, 1, 1]] for port in session.get_inputs()})
assert report["summary"]["fused_blocks"] == 2 and hidden.shape == (1, 3, 64)
assert Path(onnx_fuse.__file__).with_name("py.typed").exists()
print(Path("/proc/self/maps").read_text())
"""

IN_ONNXRUNTIME = """
import sys
import onnxruntime
import onnx_fuse

onnx_fuse.register()
session = onnxruntime.InferenceSession(sys.argv[1], providers=["OnnxFuseExecutionProvider"])
hidden, _ = session.run(None, {port.name: [[1, 1, 0]] for port in session.get_inputs()})
assert hidden[0, 0].any() and not hidden[0, 2].any(), "the padding was computed"
print(session.get_providers())
"""


def install_and_use(folder, requirement, env=None):
    """Returns what `onnx-run --version` says there."""
    programs = folder / "venv" / "bin"
    run(sys.executable, "-m", "venv", folder / "venv")
    run(programs / "pip", "install", requirement, cwd=folder, env=env)
    mapped = run(programs / "python", "-c", SCRIPT, DEMO_ENCODER, cwd=folder)
    libraries = set(re.findall(r"/\S*lib(?:onnxfuse|protobuf-c|jansson)\.so\S*", mapped))
    assert len(libraries) == 3 and all(path.startswith(str(folder)) for path in libraries)
    assert "Fused 2 of 2" in run(programs / "onnx-fuse", DEMO_ENCODER, "again.onnx", cwd=folder)
    assert "last_hidden_state" in run(programs / "onnx-run", "again.onnx", cwd=folder)
    return run(programs / "onnx-run", "--version")


def test_the_wheel(tmp_path):
    build = {"BUILD": os.path.relpath(BUILD, ROOT)}
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, env=build)
    (wheel,) = tmp_path.glob("onnx_fuse-*-py3-none-linux_*.whl")
    assert install_and_use(tmp_path, wheel) == call_run("--version").stdout
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", "onnxruntime")
    assert "OnnxFuseExecutionProvider" in run(programs / "python", "-c", IN_ONNXRUNTIME, DEMO_ENCODER, cwd=tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_the_git_url(tmp_path):
    quickly = {"CUDA": "0", "CFLAGS": "-O0", "BUILD": "build"}
    assert install_and_use(tmp_path, f"git+{ROOT.as_uri()}", quickly).endswith("back ends: cpu\n")
