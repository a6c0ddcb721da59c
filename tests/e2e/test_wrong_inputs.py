"""Each everyday mistake gets one message that names the cause, and exit status 1."""

import numpy as np
import onnx
import pytest

from feeds import Step, make_feed
from programs import BAD_INPUT, DEMO_DECODER, DEMO_ENCODER, call_fuse, call_run, write_inputs

BROKEN_FILES = {
    "missing": None,
    "cut-short": DEMO_ENCODER.read_bytes()[:100_000],
    "text": b"This is no model.\n",
}


def refusal(call, *arguments, **options):
    """The one line that the program prints when it refuses."""
    done = call(*arguments, status=BAD_INPUT, **options)
    (message,) = done.stderr.splitlines()
    return message


def refusal_of_feed(model, feed, folder):
    return refusal(call_run, model, "--inputs", write_inputs(folder, feed), "--device", "cpu")


@pytest.fixture(params=BROKEN_FILES)
def broken_file(request, tmp_path):
    path = tmp_path / "broken.onnx"
    if BROKEN_FILES[request.param]:
        path.write_bytes(BROKEN_FILES[request.param])
    return path


@pytest.fixture(params=["original", "fused"])
def decoder(request, fused):
    return fused(DEMO_DECODER) if request.param == "fused" else DEMO_DECODER


@pytest.fixture
def feed():
    return make_feed(DEMO_DECODER, Step(new=2, past=5))


def test_onnx_fuse_names_a_broken_file_and_keeps_the_earlier_output(broken_file, tmp_path):
    output = tmp_path / "fused.onnx"
    output.write_bytes(b"earlier")
    assert broken_file.name in refusal(call_fuse, broken_file, output)
    assert output.read_bytes() == b"earlier"


def test_onnx_run_names_a_broken_file(broken_file):
    assert broken_file.name in refusal(call_run, broken_file, "--device", "cpu")


def test_operator_that_the_executor_lacks(tmp_path):
    model = onnx.load(DEMO_ENCODER)
    node = next(node for node in model.graph.node if node.op_type == "Tanh")
    node.domain, node.op_type = "org.example", "Squash"
    model.opset_import.add(domain=node.domain, version=1)
    onnx.save(model, tmp_path / "model.onnx")
    assert "Squash" in refusal_of_feed(tmp_path / "model.onnx", make_feed(DEMO_ENCODER, Step()), tmp_path)


def test_missing_input(decoder, feed, tmp_path):
    del feed["position_ids"]
    assert "position_ids" in refusal_of_feed(decoder, feed, tmp_path)


def test_input_of_the_wrong_name(decoder, feed, tmp_path):
    feed["tokens"] = feed.pop("input_ids")
    assert "input_ids" in refusal_of_feed(decoder, feed, tmp_path)


def test_input_of_the_wrong_type(decoder, feed, tmp_path):
    feed["input_ids"] = feed["input_ids"].astype(np.float32)
    message = refusal_of_feed(decoder, feed, tmp_path)
    assert "input_ids" in message
    assert "int64" in message


def test_input_of_the_wrong_rank(decoder, feed, tmp_path):
    feed["attention_mask"] = feed["attention_mask"][0]
    assert "attention_mask" in refusal_of_feed(decoder, feed, tmp_path)


def test_input_of_the_wrong_size(decoder, feed, tmp_path):
    feed["past_key_values.1.key"] = feed["past_key_values.1.key"][..., :-1]
    assert "past_key_values.1.key" in refusal_of_feed(decoder, feed, tmp_path)


def test_mask_that_leaves_out_the_cache(decoder, feed, tmp_path):
    feed["attention_mask"] = np.ones_like(feed["input_ids"])
    assert refusal_of_feed(decoder, feed, tmp_path)


def test_token_outside_the_vocabulary(decoder, feed, tmp_path):
    feed["input_ids"][0, 0] = 54321
    assert "54321" in refusal_of_feed(decoder, feed, tmp_path)


def test_cuda_without_a_gpu(feed, tmp_path):
    inputs = write_inputs(tmp_path, feed)
    message = refusal(call_run, DEMO_DECODER, "--inputs", inputs, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "cuda" in message.lower()


def test_automatic_device_says_which_it_took(feed, tmp_path):
    done = call_run(DEMO_DECODER, "--inputs", write_inputs(tmp_path, feed), env={"CUDA_VISIBLE_DEVICES": ""})
    assert "cpu" in (done.stdout + done.stderr).lower()
