"""Flags, messages and exit statuses of both programs."""

import json
import os
import pty
import re
import subprocess

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from feeds import Step, make_feed
from oddities import with_leaked_scores, without_attention
from programs import BAD_INPUT, BAD_USAGE, BIN, DEMO_DECODER, DEMO_ENCODER, NOT_MET, ROOT, call, call_fuse, call_run

COMMANDS = ["onnx-fuse", "onnx-fuse inspect", "onnx-fuse verify", "onnx-run", "onnx-run generate", "onnx-run bench"]
ESCAPE = "\x1b"


def flags_of(command):
    return re.findall(r"^  (--[a-z-]+)", call(*command.split(), "--help").stdout, re.MULTILINE)


def on_a_terminal(*command, env=None):
    ours, theirs = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment | (env or {})) as process:
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                chunks.append(screen.read(4096))
    assert process.returncode == 0
    return b"".join(chunks).decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_fits_a_terminal(command):
    text = call(*command.split(), "--help").stdout
    assert f"\n  {command} " in text.partition("Examples:")[2]
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_docs(command):
    docs = (ROOT / "docs" / "commands.md").read_text()
    assert [flag for flag in flags_of(command) if f"`{flag}" not in docs] == []


@pytest.mark.parametrize("program", ["onnx-fuse", "onnx-run"])
def test_version_names_the_back_ends(program):
    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\nback ends: cpu(, cuda)?\n", call(program, "--version").stdout)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("onnx-fuse", "the input model is missing"),
        ("onnx-fuse in", "the output path is missing"),
        ("onnx-fuse in out more", "unexpected argument 'more'"),
        ("onnx-fuse in out --nonsense", "unknown option --nonsense"),
        ("onnx-fuse in out --dry", "unknown option --dry"),
        ("onnx-fuse in out -x", "unknown option -x"),
        ("onnx-fuse in out --target", "--target needs a value"),
        ("onnx-fuse in out --verify=1", "--verify takes no value"),
        ("onnx-fuse in out --target gpu", "--target: 'gpu' is unknown; choose from bundled, ort-cuda, ort-cpu, onnx"),
        ("onnx-fuse in out --dtype int8", "fp16, bf16"),
        ("onnx-fuse in out --skip qkv,", "attention, qkv, rotary, padding, norms"),
        ("onnx-fuse in out --max-positions 0", "--max-positions: '0' is not a whole number from 1"),
        ("onnx-fuse in out --max-positions 99999999999999999999", "not a whole number"),
        ("onnx-fuse in out --report report.txt", "neither in .json nor in .html"),
        ("onnx-fuse in out --skip qkv --require qkv", "qkv is both required and skipped"),
        ("onnx-fuse in out --inputs folder", "verify"),
        ("onnx-fuse inspect", "the model is missing"),
        ("onnx-run", "the model is missing"),
        ("onnx-run in --device tpu", "auto, cpu, cuda"),
        ("onnx-run in --threads -1", "--threads"),
        ("onnx-run in --sdpa-kernel fast", "flash"),
        ("onnx-run generate in", "--prompt is missing"),
        ("onnx-run generate in --prompt hello", "token ids"),
        ("onnx-run generate in --prompt 1 --top-p 2", "--top-p"),
        ("onnx-run generate in --prompt 1 --temperature nan", "--temperature"),
        ("onnx-run bench in --length 9:3", "--length"),
    ],
)
def test_bad_usage_is_refused_before_any_file_is_opened(command, message):
    done = call(*command.split(), status=BAD_USAGE)
    assert message in done.stderr
    assert done.stdout == ""


def test_dry_run_writes_only_the_report(tmp_path):
    done = call_fuse(DEMO_DECODER, tmp_path / "out.onnx", "--dry-run", "--report", tmp_path / "report.json")
    assert "Fused 2 of 2" in done.stdout
    assert os.listdir(tmp_path) == ["report.json"]
    assert call_fuse(DEMO_DECODER, "--dry-run").stdout == done.stdout


def test_quiet_prints_nothing(tmp_path):
    done = call_fuse(DEMO_ENCODER, tmp_path / "out.onnx", "--quiet")
    assert (done.stdout, done.stderr) == ("", "")


def test_requirements_that_hold(tmp_path):
    call_fuse(DEMO_DECODER, tmp_path / "out.onnx", "--require", "attention,qkv", "--require", "rotary")
    call_fuse(tmp_path / "out.onnx", "--dry-run", "--require", "attention")


@pytest.mark.parametrize("fusion", ["attention", "qkv", "padding"])
def test_an_unmet_requirement_keeps_the_earlier_output(tmp_path, fusion):
    model, output = with_leaked_scores(tmp_path), tmp_path / "out.onnx"
    output.write_bytes(b"earlier")
    done = call_fuse(model, output, "--require", fusion, "--report", tmp_path / "why.json", status=NOT_MET)
    assert f"{fusion} is required" in done.stderr
    assert "Left alone" in done.stdout
    assert output.read_bytes() == b"earlier"
    assert json.loads((tmp_path / "why.json").read_text())["summary"]["fused_blocks"] == 1


def test_a_model_without_attention_is_written_back(tmp_path):
    model, output = without_attention(tmp_path), tmp_path / "out.onnx"
    assert "no attention" in call_fuse(model, output).stdout
    assert onnx.load(output) == onnx.load(model)
    assert "no attention" in call_fuse(model, output, "--require", "attention", status=NOT_MET).stderr


def test_colour_is_for_terminals_only():
    command = [BIN / "onnx-fuse", DEMO_DECODER, "--dry-run"]
    assert ESCAPE in on_a_terminal(*command)
    assert ESCAPE not in on_a_terminal(*command, env={"NO_COLOR": "1"})
    assert ESCAPE not in on_a_terminal(*command, env={"TERM": "dumb"})
    assert ESCAPE not in call_fuse(*command[1:]).stdout


def test_long_work_shows_progress_on_a_terminal_only(tmp_path):
    model = onnx.load(DEMO_ENCODER)
    table = next(node.input[0] for node in model.graph.node if node.input[1:] == ["input_ids"])
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == table)
    weight.CopyFrom(numpy_helper.from_array(np.ones((1 << 18, weight.dims[1]), np.float32), table))
    onnx.save(model, tmp_path / "large.onnx")
    arguments = [tmp_path / "large.onnx", tmp_path / "out.onnx", "--verify"]
    screen = on_a_terminal(BIN / "onnx-fuse", *arguments)
    assert "verifying" in screen and re.search(r"writing \[#+ +\] +\d\d%", screen)
    assert on_a_terminal(BIN / "onnx-fuse", *arguments, "--quiet") == ""
    assert call_fuse(*arguments).stderr == ""


@pytest.mark.parametrize("report", ["absent/r.html", "folder.json"])
def test_a_report_that_cannot_be_written_stops_the_work_before_it_begins(tmp_path, report):
    (tmp_path / "folder.json").mkdir()
    done = call_fuse(DEMO_DECODER, tmp_path / "out.onnx", "--report", tmp_path / report, status=BAD_INPUT)
    assert report in done.stderr
    assert not (tmp_path / "out.onnx").exists()


def test_a_full_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "onnx-fuse", DEMO_DECODER, "--dry-run"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == BAD_INPUT
    assert b"standard output" in done.stderr


def test_run_answers_npy_with_npy_and_names_its_device(tmp_path, fused):
    for name, value in make_feed(DEMO_ENCODER, Step("right")).items():
        np.save(tmp_path / name, value)
    done = call_run(fused(DEMO_ENCODER), "--inputs", tmp_path, "--outputs", tmp_path / "out")
    hidden = np.load(tmp_path / "out" / "last_hidden_state.npy")
    assert re.match(r"device: (cpu|cuda)", done.stdout)
    assert f"last_hidden_state: float32 {list(hidden.shape)} {hidden.flat[0]:.6g}" in done.stdout


def test_run_makes_up_inputs_if_there_are_none(fused):
    assert "logits: float32" in call_run(fused(DEMO_DECODER)).stdout


def test_the_profile_and_its_trace_agree(tmp_path, fused):
    done = call_run(fused(DEMO_DECODER), "--device", "cpu", "--profile", "--trace", tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    calls, milliseconds = re.search(r"^total +(\d+) +([\d.]+)$", done.stdout, re.MULTILINE).groups()
    assert sum(event["name"] == "GroupQueryAttention" for event in events) == 2
    assert re.search(r"^GroupQueryAttention .* cpu +2 ", done.stdout, re.MULTILINE)
    assert len(events) == int(calls)
    assert sum(event["dur"] for event in events) / 1000 == pytest.approx(float(milliseconds), abs=0.001)


def test_kernel_info_comes_by_flag_or_variable(fused):
    arguments = [fused(DEMO_DECODER), "--device", "cpu"]
    lines = call_run(*arguments, "--kernel-info").stdout
    assert lines.count("AttentionKernelOptions: ") == 1
    assert len(re.findall(r"Operator=GroupQueryAttention Node=\S+ DataType=fp32 MATH=1", lines)) == 2
    assert call_run(*arguments, env={"ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO": "1"}).stdout == lines
    assert "Operator=" not in call_run(*arguments).stdout
