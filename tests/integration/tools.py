"""Runs the outside tools that these tests drive."""

import os
import subprocess

import pytest

from programs import TIMEOUT_SECONDS

UNSHARE = ["unshare", "--map-root-user", "--net"]


def run(*command, env=None, **options):
    """The standard output of a command that must succeed. `env` adds to the environment."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=TIMEOUT_SECONDS, **options)
    assert done.returncode == 0, f"{' '.join(words)}: exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_offline(*command, **options):
    """As `run`, with no network but a loopback of its own. Ray and Chromium call other hosts unasked."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    return run(*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command, **options)
