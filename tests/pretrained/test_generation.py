"""The examples that generate, and encoder-decoder models beside ONNX Runtime."""

import os
import re
import subprocess
import sys

import pytest

from decoders import onnx_fuse, open_session
from models.catalogue import CATALOGUE, EXPORTERS
from programs import FROM_THE_BUILD, ROOT, stock_session

# isort: split
# This imports onnx_fuse, whose library `decoders` has loaded by now.
from bench.cpu_generation import SPEECH_PROMPT, TEXT_PROMPT, made_up_source, stock_tokens

SMOLLM, WHISPER, T5 = (CATALOGUE[name] for name in ("SmolLM2-135M-Instruct", "whisper-tiny", "t5-small"))


def run_example(name, *arguments, **options):
    command, environment = [sys.executable, f"examples/{name}.py", *arguments], os.environ | FROM_THE_BUILD
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True, **options)


def test_the_generation_example_continues_a_prompt(exported):
    model, prompt = exported(SMOLLM, exporter="torchscript"), "The capital of France is"
    printed = run_example("generate_text", model, SMOLLM.repository, prompt, "--max-new-tokens", "8").stdout
    assert printed.startswith(f"{prompt} Paris")


def test_the_chat_example_reuses_its_first_turn(exported):
    turns = "What is the capital of France?\nAnd what is the capital of Italy?\n"
    model = exported(SMOLLM, exporter="torchscript")
    done = run_example("chat", model, SMOLLM.repository, "--max-new-tokens", "16", input=turns)
    assert re.search("Paris.*Rome", done.stdout, re.DOTALL)
    (_, first), (reused, _) = re.findall(r"(\d+) of (\d+) tokens reused", done.stderr)
    assert int(reused) > int(first)


def test_the_speech_example_writes_down_what_is_said(exported, tmp_path):
    said, sound = "Hello, this is a test. Thank you for listening.", tmp_path / "said.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", sound, said], check=True)
    parts = [exported(WHISPER, part, "torchscript") for part in ("encoder", "decoder")]
    assert "Thank you for listening" in run_example("transcribe", *parts, WHISPER.repository, sound).stdout


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("entry", "prompt"), [(T5, TEXT_PROMPT), (WHISPER, SPEECH_PROMPT)], ids=["t5", "whisper"])
def test_an_encoder_decoder_gives_the_same_tokens(entry, prompt, exporter, exported, tmp_path):
    originals = {part: exported(entry, part, exporter) for part in ("encoder", "decoder")}
    for part, path in originals.items():
        onnx_fuse.fuse(path, tmp_path / part)
    encoder, decoder = map(stock_session, originals.values())
    source = made_up_source(encoder)
    session = open_session(tmp_path / "decoder", encoder=tmp_path / "encoder")
    wanted = stock_tokens(encoder, decoder, decoder, source, prompt, 12)
    assert session.generate([prompt], inputs=[source], max_new_tokens=12) == [wanted]
