"""The plug-in provider on a GPU, with PyTorch's tensors bound to it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from plugin_sessions import open_with_plugin, scale_between_layers, with_nodes

from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, DEMO_ENCODER, call_fuse, run_session, run_stock

TOLERANCE, BUSY_CYCLES = 1e-4, 200_000_000


def bind(method, name, tensor):
    method(name, "cuda", 0, tensor.cpu().numpy().dtype, tuple(tensor.shape), tensor.data_ptr())


@pytest.mark.parametrize("device", ["auto", "cpu"])
@pytest.mark.parametrize("model", [DEMO_ENCODER, DEMO_DECODER], ids=["encoder", "decoder"])
def test_host_arrays_give_the_originals_values(model, device):
    session = open_with_plugin(model, device=device)
    for step in [Step("left"), Step("left", new=2, past=5)] if model == DEMO_DECODER else [Step("right"), Step()]:
        feed = make_feed(model, step)
        assert_same_on_real_tokens(run_session(session, feed), run_stock(model, feed), feed, TOLERANCE)


def test_past_and_present_share_a_buffer_and_nothing_is_copied(tmp_path):
    call_fuse(DEMO_DECODER, tmp_path / "fused.onnx", "--target", "ort-cuda", "--dtype", "fp16")
    session, feed = open_with_plugin(tmp_path / "fused.onnx"), make_feed(DEMO_DECODER, Step(new=1, past=5, batch=1))
    wanted, binding, caches = run_stock(DEMO_DECODER, feed), session.io_binding(), {}
    for name, array in feed.items():
        if not name.startswith("past"):
            binding.bind_cpu_input(name, array)
            continue
        cache = torch.from_numpy(np.pad(array, [(0, 0), (0, 0), (0, 4), (0, 0)])).cuda().half()
        caches[name.replace("past_key_values", "present")] = cache
        bind(binding.bind_input, name, cache)
    logits = torch.zeros(wanted["logits"].shape, device="cuda")
    for name, tensor in {"logits": logits, **caches}.items():
        bind(binding.bind_output, name, tensor)
    session.run_with_iobinding(binding)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        session.run_with_iobinding(binding)
    names = [event.name for event in profile.events()]
    assert any("attention" in name for name in names)
    assert not any("DtoD" in name for name in names)
    np.testing.assert_allclose(logits.cpu().numpy(), wanted["logits"], atol=5e-2)
    for name, cache in caches.items():
        np.testing.assert_allclose(cache.cpu().numpy()[:, :, :6], wanted[name], atol=5e-2)


def test_a_run_waits_for_the_work_that_makes_its_input():
    text = """<ir_version: 10, opset_import: ["": 18]> m (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, x) }"""
    session = open_with_plugin(onnx.parser.parse_model(text).SerializeToString())
    x, binding = torch.zeros(64, 64, device="cuda"), session.io_binding()
    bind(binding.bind_input, "x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    torch.cuda._sleep(BUSY_CYCLES)
    x.fill_(1)
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    del session, binding
    gc.collect()
    assert y.device_name() == "cuda"
    np.testing.assert_array_equal(y.numpy(), np.full((64, 64), 64))


def test_a_node_of_the_hosts_between_two_layers(tmp_path):
    def interrupt_and_show(graph):
        scale_between_layers(graph)
        graph.output.append(helper.make_tensor_value_info("before", TensorProto.FLOAT, [None] * 3))

    path = with_nodes(tmp_path, interrupt_and_show)
    feed = make_feed(path, Step("right"))
    assert_same_on_real_tokens(run_session(open_with_plugin(path), feed), run_stock(path, feed), feed, TOLERANCE)


def test_threads_share_a_session():
    session = open_with_plugin(DEMO_ENCODER)
    feeds = [make_feed(DEMO_ENCODER, Step("right", batch=20), seed) for seed in range(48)]
    with ThreadPoolExecutor(4) as pool:
        for feed, found in zip(feeds, pool.map(lambda feed: run_session(session, feed), feeds), strict=True):
            assert_same_on_real_tokens(found, run_stock(DEMO_ENCODER, feed), feed, TOLERANCE)


def test_sessions_come_and_go_without_a_leak():
    def free_after(times):
        for _ in range(times):
            run_session(open_with_plugin(DEMO_DECODER), make_feed(DEMO_DECODER, Step()))
        return torch.cuda.mem_get_info()[0]

    # Each holds over 16 MB.
    assert free_after(2) - free_after(6) < 16 << 20
