"""The plug-in provider, in the stock onnxruntime wheel."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from plugin_sessions import open_with_plugin, scale_between_layers, with_nodes

from decoders import onnx_fuse
from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import BUILD, DEMO_DECODER, DEMO_ENCODER, ROOT, call_fuse, run_session, run_stock
from tools import run

STEPS = {DEMO_ENCODER: [Step("right"), Step("gaps")], DEMO_DECODER: [Step("left"), Step("left", new=2, past=5)]}
PACKED = "PackedAttention"


def blocks_in(report):
    return [block["became"] for block in json.loads(report.read_text())["blocks"]]


def assert_right(session, original, steps, tolerance=1e-4):
    for step in steps:
        feed = make_feed(original, step)
        assert_same_on_real_tokens(run_session(session, feed), run_stock(original, feed), feed, tolerance)


@pytest.mark.parametrize("model", STEPS, ids=["encoder", "decoder"])
@pytest.mark.parametrize("form", ["file", "bytes", "external data", "fused"])
def test_an_export_is_fused_in_memory(model, form, tmp_path):
    path, report = tmp_path / "model.onnx", tmp_path / "report.json"
    onnx.save(onnx.load(model), path, save_as_external_data=form == "external data", size_threshold=256)
    if form == "fused":
        call_fuse(model, path)
    session = open_with_plugin(path.read_bytes() if form == "bytes" else path, report=report)
    assert_right(session, model, STEPS[model])
    assert form == "fused" or blocks_in(report) == [PACKED if model == DEMO_ENCODER else "GroupQueryAttention"] * 2


@pytest.mark.parametrize("model", STEPS, ids=["encoder", "decoder"])
def test_a_conversion_keeps_the_types_of_the_ports(model, tmp_path):
    session = open_with_plugin(model, dtype="fp16", skip="padding", device="cpu", report=tmp_path / "report.json")
    assert_right(session, model, STEPS[model], 5e-2)
    options = json.loads((tmp_path / "report.json").read_text())["options"]
    assert (options["dtype"], options["skip"]) == ("fp16", ["padding"])


def test_what_the_host_computes_from_a_result_reads_its_padding(tmp_path):
    def pool_without_the_mask(graph):
        scaler = {"domain": "ai.onnx.ml", "offset": [0.0], "scale": [1.0]}
        graph.node.append(helper.make_node("Scaler", ["last_hidden_state"], ["scaled"], **scaler))
        graph.node.append(helper.make_node("ReduceMean", ["scaled"], ["mean"], axes=[1]))
        graph.output.append(helper.make_tensor_value_info("mean", TensorProto.FLOAT, [None] * 3))

    path, report = with_nodes(tmp_path, pool_without_the_mask), tmp_path / "report.json"
    feed = make_feed(path, Step("right"))
    found = run_session(open_with_plugin(path, report=report), feed)
    np.testing.assert_allclose(found["mean"], run_stock(path, feed)["mean"], atol=1e-4)
    assert blocks_in(report) == ["MultiHeadAttention"] * 2


def test_a_node_of_the_hosts_between_two_layers(tmp_path):
    path = with_nodes(tmp_path, scale_between_layers)
    assert_right(open_with_plugin(path, report=tmp_path / "report.json"), path, STEPS[DEMO_ENCODER])
    assert [len(blocks_in(tmp_path / name)) for name in ("report.json", "report.2.json")] == [1, 1]


def test_past_and_present_share_a_buffer(tmp_path):
    call_fuse(DEMO_DECODER, tmp_path / "fused.onnx", "--target", "ort-cuda")
    session, feed = open_with_plugin(tmp_path / "fused.onnx"), make_feed(DEMO_DECODER, Step(new=1, past=5, batch=1))
    wanted, binding, caches = run_stock(DEMO_DECODER, feed), session.io_binding(), {}
    for name, array in feed.items():
        is_cache = name.startswith("past")
        value = onnxruntime.OrtValue.ortvalue_from_numpy(
            np.pad(array, [(0, 0), (0, 0), (0, 4), (0, 0)]) if is_cache else array
        )
        binding.bind_ortvalue_input(name, value)
        if is_cache:
            caches[name.replace("past_key_values", "present")] = value
    binding.bind_output("logits")
    for name, value in caches.items():
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], wanted["logits"], atol=1e-4)
    for name, value in caches.items():
        np.testing.assert_allclose(value.numpy()[:, :, :6], wanted[name], atol=1e-4)


def test_an_output_may_have_the_memory_of_an_input():
    text = """<ir_version: 10, opset_import: ["": 18]>
        model (float[64, 64] x) => (float[64, 64] y, float[64, 64] z) { y = MatMul(x, x) z = MatMul(y, x) }"""
    session = open_with_plugin(onnx.parser.parse_model(text).SerializeToString())
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    value, binding = onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(value.numpy(), x @ x, atol=1e-4)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[1], x @ x @ x, atol=1e-3)


def test_errors_are_the_hosts_and_the_session_goes_on():
    session, feed = open_with_plugin(DEMO_ENCODER), make_feed(DEMO_ENCODER, Step())
    with pytest.raises(InvalidArgument, match=r"onnx-fuse: .*1000000"):
        session.run(None, feed | {"input_ids": np.full_like(feed["input_ids"], 1000000)})
    assert_right(session, DEMO_ENCODER, [Step()])


@pytest.mark.parametrize(("options", "words"), [({"dtipe": "fp16"}, "'dtipe' is unknown"), ({"dtype": "fp8"}, "bf16")])
def test_a_wrong_option_is_explained(options, words):
    with pytest.raises(Exception, match=words):
        open_with_plugin(DEMO_ENCODER, **options)


def test_threads_share_a_session():
    session, feeds = (
        open_with_plugin(DEMO_ENCODER),
        [make_feed(DEMO_ENCODER, Step("right", batch=20), n) for n in range(24)],
    )
    with ThreadPoolExecutor(4) as pool:
        for feed, found in zip(feeds, pool.map(lambda feed: run_session(session, feed), feeds), strict=True):
            assert_same_on_real_tokens(found, run_stock(DEMO_ENCODER, feed), feed, 1e-4)


def test_sessions_come_and_go_without_a_leak():
    def use(times):
        for _ in range(times):
            run_session(open_with_plugin(DEMO_DECODER), make_feed(DEMO_DECODER, Step()))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    # Each holds 16 MB of rotary tables.
    (memory, *others), (later_memory, *later_others) = use(10), use(30)
    assert later_memory - memory < 100 << 20 and later_others == others


def test_the_plugin_exports_its_two_functions():
    exported = re.findall(r" T (\S+)", run("nm", "--dynamic", "--defined-only", onnx_fuse.plugin_path()))
    assert sorted(exported) == ["CreateEpFactories", "ReleaseEpFactory"]


def test_a_c_program_uses_it(tmp_path):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    headers = run("make", "-s", "--no-print-directory", "-C", ROOT, f"BUILD={BUILD}", "ort-headers").split()[-1]
    run(
        "cc",
        "-Wall",
        "-Werror",
        ROOT / "examples/plugin.c",
        "-isystem",
        ROOT / headers,
        library,
        "-o",
        tmp_path / "plugin",
    )
    printed = run(tmp_path / "plugin", onnx_fuse.plugin_path(), DEMO_ENCODER, env={"LD_LIBRARY_PATH": str(tmp_path)})
    ids = np.array([[11, 25, 37, 12]])
    wanted = run_stock(DEMO_ENCODER, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    assert float(printed.split()[-1]) == pytest.approx(wanted["last_hidden_state"][0, 0, 0], abs=1e-3)
