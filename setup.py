"""Has make build the library and the programs into the Python package. CUDA=0 in the environment builds no kernels."""

import os
import re
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent


def read_version() -> str:
    versions: list[str] = re.findall(r'#define ONNXFUSE_VERSION "(.*)"', (ROOT / "include/onnxfuse.h").read_text())
    return versions[0]


class BuildWithMake(build_py):
    def run(self) -> None:
        super().run()
        package = Path("python" if self.editable_mode else self.build_lib, "onnx_fuse")
        jobs = len(os.sched_getaffinity(0))
        subprocess.run(["make", f"--jobs={jobs}", "python-package", f"PACKAGE={package}"], cwd=ROOT, check=True)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """The package calls the library through ctypes, so it depends on the platform but not on Python's version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=read_version(),
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithMake, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": "build/python"}},
)
