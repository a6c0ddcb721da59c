import os
import subprocess
import sys

from models.catalogue import CATALOGUE
from programs import FROM_THE_BUILD, ROOT

SMOLLM = CATALOGUE["SmolLM2-135M-Instruct"]


def test_the_generation_example_continues_a_prompt(exported):
    model, prompt = exported(SMOLLM, exporter="torchscript"), "The capital of France is"
    command = [sys.executable, "examples/generate_text.py", model, SMOLLM.repository, prompt, "--max-new-tokens", "8"]
    environment = os.environ | FROM_THE_BUILD
    printed = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.startswith(f"{prompt} Paris")
