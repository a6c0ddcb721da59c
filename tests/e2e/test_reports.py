"""The report in its three renderings, and as the fused model stores it."""

import copy
import json
import random
import re
import shutil

import jsonschema
import numpy as np
import onnx
import pytest

from feeds import assert_same_on_real_tokens
from oddities import HOSTILE_NAME, with_leaked_scores, with_stored_report, without_attention
from programs import BAD_INPUT, DEMO_DECODER, DEMO_ENCODER, ROOT, call_fuse, count_operators, run_bundled

SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
RELEASED = ROOT / "tests" / "released"


def report_of(folder, *arguments):
    call_fuse(*arguments, "--report", folder / "report.json")
    report = json.loads((folder / "report.json").read_text())
    jsonschema.validate(report, SCHEMA)
    return report


def show(folder, report):
    """The terminal's and the page's rendering of a report."""
    done = call_fuse("inspect", with_stored_report(folder, json.dumps(report)), "--report", folder / "report.html")
    return done.stdout, (folder / "report.html").read_text()


@pytest.fixture
def decoder_report(tmp_path):
    return report_of(tmp_path, DEMO_DECODER, "--dry-run", "--verify")


def test_a_block_is_described(decoder_report):
    block = decoder_report["blocks"][0]
    assert block["became"] == "GroupQueryAttention"
    assert (block["heads"], block["kv_heads"], block["head_size"]) == (4, 2, 32)
    assert block["rotary"] == {"channels": 32, "interleaved": False}
    assert block["mask"]["causal"] and block["cache"] and block["window"] is None
    assert [block["fusions"][fusion] for fusion in ("attention", "qkv", "rotary")] == ["done"] * 3
    assert block["name"] in block["nodes"]
    assert set(block["nodes"]) <= {node.name for node in onnx.load(DEMO_DECODER).graph.node}
    assert len(block["nodes"]) == len(decoder_report["drawings"][block["drawing"]]["before"])


def test_verification_is_reported(decoder_report):
    verification = decoder_report["verification"]
    assert verification["passed"] and verification["input_sets"] > 1
    assert [output["name"] for output in verification["outputs"]] == [
        output.name for output in onnx.load(DEMO_DECODER).graph.output
    ]
    assert all(output["error"] <= output["tolerance"] for output in verification["outputs"])


@pytest.mark.parametrize("target", ["bundled", "ort-cuda", "ort-cpu", "onnx"])
@pytest.mark.parametrize("model", [DEMO_DECODER, DEMO_ENCODER], ids=lambda path: path.stem)
def test_operator_counts_are_those_of_the_files(tmp_path, model, target):
    report = report_of(tmp_path, model, tmp_path / "out.onnx", "--target", target)
    for side, path in (("before", model), ("after", tmp_path / "out.onnx")):
        counts = {row["operator"]: row[side] for row in report["operators"] if row[side]}
        assert counts == {name: count for name, count in count_operators(path).items() if name != "Constant"}
        assert report["summary"][f"nodes_{side}"] == sum(counts.values())


def test_a_declined_fusion_names_its_node_and_reason(tmp_path):
    report = report_of(tmp_path, with_leaked_scores(tmp_path), "--dry-run")
    block = report["blocks"][1]
    assert block["became"] is None and block["fusions"]["attention"] == "declined"
    terminal, page = show(tmp_path, report)
    declined = block["declined"][0]
    assert declined["node"] in terminal and declined["reason"] in " ".join(terminal.split())
    assert re.search(rf'class="node \w+ declined"[^>]*><title>{declined["node"]}', page)


def test_inspect_shows_the_stored_report(tmp_path):
    written = report_of(tmp_path, DEMO_ENCODER, tmp_path / "out.onnx", "--skip", "qkv", "--dtype", "fp16")
    assert written["options"] == {"target": "bundled", "dtype": "fp16", "max_positions": 131072, "skip": ["qkv"]}
    assert report_of(tmp_path, "inspect", tmp_path / "out.onnx") == written


def test_inspect_shows_what_would_fuse(tmp_path):
    assert "would fuse" in call_fuse("inspect", DEMO_DECODER).stdout
    assert report_of(tmp_path, "inspect", DEMO_DECODER) == report_of(tmp_path, DEMO_DECODER, "--dry-run")
    assert report_of(tmp_path, "inspect", without_attention(tmp_path))["blocks"] == []


@pytest.mark.parametrize("flags", [[], ["--verify"], ["--dtype", "fp16"]], ids=" ".join)
@pytest.mark.parametrize("model", [DEMO_DECODER, DEMO_ENCODER], ids=lambda path: path.stem)
def test_the_bytes_depend_on_no_path_and_fusing_again_changes_none(tmp_path, fused, model, flags):
    moved = shutil.copy(model, tmp_path / "moved.onnx")
    for _ in range(2):
        call_fuse(moved, moved, *flags)
        assert moved.read_bytes() == fused(model, *flags).read_bytes()


def test_identical_layers_fold(tmp_path, decoder_report):
    block = decoder_report["blocks"][0]
    decoder_report["blocks"] = [{**block, "window": 4096 if layer % 2 else None} for layer in range(80)]
    terminal, page = show(tmp_path, decoder_report)
    rows = [line.split()[0] for line in terminal.splitlines() if re.match(r"  [\d,.]+ +GroupQueryAttention", line)]
    assert rows == ["0,2,...,78", "1,3,...,79"]
    assert page.count("<details") == 2
    assert page.count('<td class="cell') == 80 * 3


def test_names_from_the_model_stay_text(tmp_path):
    model = with_leaked_scores(tmp_path, HOSTILE_NAME)
    report = report_of(tmp_path, model, "--dry-run")
    assert report["blocks"][1]["name"] == HOSTILE_NAME
    terminal, page = show(tmp_path, report)
    assert "\u00e9" in terminal and "\u00e9" in page
    assert not set("\x1b\u009b\u202e") & set(terminal + page)
    assert "<img" not in page and "<script>document" not in page


def test_names_that_are_no_utf8_are_reported(tmp_path):
    model = with_leaked_scores(tmp_path, "broken-name")
    model.write_bytes(model.read_bytes().replace(b"broken-name", b"broken\xffname"))
    assert report_of(tmp_path, model, "--dry-run")["blocks"][1]["name"] == "broken?name"


def test_unknown_fields_are_ignored_and_kept(tmp_path, decoder_report):
    later = copy.deepcopy(decoder_report)
    later["novelty"] = later["blocks"][0]["novelty"] = {"a": [1]}
    assert show(tmp_path, decoder_report) == show(tmp_path, later)
    assert report_of(tmp_path, "inspect", tmp_path / "stored.onnx") == later


@pytest.mark.parametrize(
    ("text", "message"), [("{", "no valid JSON"), ("[]", "no version"), ('{"version": 2}', "upgrade onnx-fuse")]
)
def test_an_unreadable_stored_report_is_refused(tmp_path, text, message):
    model = with_stored_report(tmp_path, text)
    assert message in call_fuse("inspect", model, status=BAD_INPUT).stderr
    call_fuse(model, "--dry-run")


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_stored_report_still_shows(tmp_path, decoder_report, seed):
    generator = random.Random(seed)

    def damaged(value):
        if generator.random() < 0.08:
            return generator.choice([None, -1, 2**63 - 1, -(2**63), 1e308, 7, HOSTILE_NAME, [], [[]], {}, True])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    terminal, page = show(tmp_path, {key: damaged(item) for key, item in decoder_report.items()} | {"version": 1})
    assert "\x1b" not in terminal
    assert page.endswith("</html>\n") and "<img" not in page


@pytest.mark.parametrize("model", sorted(RELEASED.glob("*/*.onnx")), ids=lambda path: str(path.relative_to(RELEASED)))
def test_what_earlier_releases_wrote_still_opens_and_runs(tmp_path, model):
    """These files are never written again. Each .npz has inputs, and ONNX Runtime's outputs for the original."""
    assert report_of(tmp_path, "inspect", model) == json.loads(model.with_suffix(".json").read_text())
    tensors = dict(np.load(model.with_suffix(".npz")))
    feed = {port.name: tensors.pop(port.name) for port in onnx.load(model).graph.input}
    assert_same_on_real_tokens(run_bundled(model, feed), tensors, feed, 5e-2)
