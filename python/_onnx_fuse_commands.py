"""Starts the wheel's two programs. It stands outside the package so that they need not wait for NumPy to load."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PROGRAMS = Path(__file__).parent / "onnx_fuse" / "bin"


def _become(program: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(PROGRAMS / program, [program, *sys.argv[1:]])


def onnx_fuse() -> NoReturn:
    _become("onnx-fuse")


def onnx_run() -> NoReturn:
    _become("onnx-run")
