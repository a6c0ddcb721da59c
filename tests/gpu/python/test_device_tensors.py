"""The Python package on a GPU, with PyTorch on the other side of DLPack."""

import ctypes
import gc
import mmap
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx_fuse
from feeds import Step, assert_same_on_real_tokens, make_feed
from oddities import without_attention
from programs import DEMO_DECODER, DEMO_ENCODER, run_session, run_stock

BUSY_CYCLES = 200_000_000


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    paths = {model: tmp_path_factory.mktemp("fused") / model.name for model in (DEMO_DECODER, DEMO_ENCODER)}
    for model, path in paths.items():
        onnx_fuse.fuse(model, path, dtype="fp16")
    return paths


def decoder_feed(step):
    feed = make_feed(DEMO_DECODER, step)
    return feed, {name: value.astype(np.float16) if "past" in name else value for name, value in feed.items()}


@pytest.mark.parametrize("mask_on_gpu", [False, True])
def test_gpu_inputs_give_what_host_inputs_give(halves, mask_on_gpu):
    session = onnx_fuse.InferenceSession(halves[DEMO_DECODER], device="cuda")
    original_feed, feed = decoder_feed(Step("left", new=1, past=9))
    moved = {name: torch.from_numpy(value).cuda() for name, value in feed.items() if mask_on_gpu or "mask" not in name}
    outputs = run_session(session, feed | moved)
    assert_same_on_real_tokens(outputs, run_stock(DEMO_DECODER, original_feed), feed, 5e-2)
    np.testing.assert_array_equal(outputs["logits"], session.run(None, feed)[0])


def test_a_device_output_is_shared_and_outlives_its_session(halves):
    session = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], providers=["CUDAExecutionProvider"])
    feed = make_feed(DEMO_ENCODER, Step("right"))
    expected = session.run(None, feed)[0]
    hidden = session.run_on_device(None, feed)[0]
    session.run(None, make_feed(DEMO_ENCODER, Step("right"), seed=1))
    np.testing.assert_array_equal(hidden.numpy(), expected)
    shared = torch.from_dlpack(hidden)
    assert shared.is_cuda and shared.data_ptr() == torch.from_dlpack(hidden).data_ptr()
    del session, hidden
    gc.collect()
    np.testing.assert_array_equal(shared.cpu().numpy(), expected)


def test_a_device_output_feeds_the_next_run(halves):
    session = onnx_fuse.InferenceSession(halves[DEMO_DECODER], device="cuda")
    prompt, step = decoder_feed(Step(new=5))[1], decoder_feed(Step(new=1, past=5))[1]
    names = [port.name for port in session.get_inputs() if "past" in port.name]

    def next_logits(run):
        return session.run(["logits"], step | dict(zip(names, run(None, prompt)[1:], strict=True)))[0]

    np.testing.assert_array_equal(next_logits(session.run_on_device), next_logits(session.run))


@pytest.mark.parametrize(
    ("element_type", "dtype"), [(TensorProto.BFLOAT16, torch.bfloat16), (TensorProto.INT64, torch.int64)]
)
def test_a_run_waits_for_the_stream_that_makes_its_input(tmp_path, element_type, dtype):
    session = onnx_fuse.InferenceSession(without_attention(tmp_path, element_type), device="cuda")
    values = torch.zeros(1000, dtype=dtype, device="cuda")
    session.run_on_device(None, {"x": values})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        values += 7
        result = torch.from_dlpack(session.run_on_device(None, {"x": values[10:]})[0])
    assert result.dtype == dtype and result.tolist() == [7] * 990
    with pytest.raises(onnx_fuse.InputError, match="contiguous"):
        session.run(None, {"x": values[::2]})


def test_two_sessions_on_two_threads_keep_their_own_kernels(halves, capsys):
    feed = make_feed(DEMO_ENCODER, Step("left"))
    expected = run_stock(DEMO_ENCODER, feed)

    def use(kernel):
        session = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda", sdpa_kernel=kernel, kernel_info=True)
        for _ in range(5):
            assert_same_on_real_tokens(run_session(session, feed), expected, feed, 5e-2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(use, ["flash", "math"]))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Operator=")]
    assert {line.split()[-1] for line in lines} == {"FLASH_ATTENTION=1", "MATH=1"}


def test_threads_run_side_by_side_on_one_copy_of_the_weights(halves):
    session = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda")
    feeds = [make_feed(DEMO_ENCODER, Step("right", batch=20), seed) for seed in range(48)]
    with ThreadPoolExecutor(4) as pool:
        for feed, found in zip(feeds, pool.map(lambda feed: session.run_on_device(None, feed), feeds), strict=True):
            expected = run_stock(DEMO_ENCODER, feed)
            assert_same_on_real_tokens(
                dict(zip(expected, (x.numpy() for x in found), strict=True)), expected, feed, 5e-2
            )
    assert session._handle._spares


def test_generation_gives_the_tokens_of_the_cpu(tmp_path):
    onnx_fuse.fuse(DEMO_DECODER, tmp_path / "fused.onnx", verify=True, device="cuda")
    gpu, cpu = (onnx_fuse.InferenceSession(tmp_path / "fused.onnx", device=device) for device in ("cuda", "cpu"))
    prompts = [[5, 6, 7], [9]]
    assert gpu.generate(prompts, max_new_tokens=8) == cpu.generate(prompts, max_new_tokens=8)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 20, "seed": 3}])
def test_a_batch_of_prompts_gives_each_its_own_tokens(tmp_path, sampling):
    onnx_fuse.fuse(DEMO_DECODER, tmp_path / "fused.onnx")
    session = onnx_fuse.InferenceSession(tmp_path / "fused.onnx", device="cuda")
    prompts = [[5, 6, 7], [9], list(range(3, 43)), [8, 8], [4] * 17]
    alone = [session.generate([prompt], max_new_tokens=40, **sampling)[0] for prompt in prompts]
    assert session.generate(prompts, max_new_tokens=40, **sampling) == alone


def test_memory_stays_flat_over_a_thousand_tokens(halves):
    session = onnx_fuse.InferenceSession(halves[DEMO_DECODER], device="cuda")
    used = []

    def measure(row, token):
        free, total = torch.cuda.mem_get_info()
        used.append((int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE, total - free))

    session.generate([[5, 6, 7]], max_new_tokens=1000, on_token=measure)
    assert len(used) == 1000
    assert np.ptp(used[20:], axis=0).max() <= 4 << 20


def test_large_tensors_cross_the_link_unchanged(tmp_path):
    session = onnx_fuse.InferenceSession(without_attention(tmp_path, TensorProto.INT64), device="cuda")
    for count in (5_000_001, 5_000_001, 200_000, 7):
        values = np.random.default_rng(count).integers(1 << 62, size=count)
        np.testing.assert_array_equal(session.run(None, {"x": torch.from_numpy(values).cuda()})[0], values)
        np.testing.assert_array_equal(session.run_on_device(None, {"x": values})[0].numpy(), values)


def test_memory_is_capped_and_given_back(halves):
    feed = make_feed(DEMO_ENCODER, Step("right"))
    large = {name: np.tile(value, (20_000, 1)) for name, value in feed.items()}
    session = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda")
    expected, small = session.run(None, feed)[0], session.trim()
    session.run(None, large)
    assert session.trim() == small
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)
    capped = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda", gpu_memory=24)
    with pytest.raises(onnx_fuse.OutOfMemoryError, match="gpu_memory"):
        capped.run(None, large)
    np.testing.assert_allclose(capped.run(None, feed)[0], expected, atol=1e-2)


def test_without_replay_another_thread_may_synchronize(halves):
    done = threading.Event()

    def synchronize():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronize)
        try:
            session = onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda", replay=False)
            feed = make_feed(DEMO_ENCODER, Step("right"))
            results = [session.run(None, feed)[0] for _ in range(20)]
        finally:
            done.set()
        other.result()
    np.testing.assert_array_equal(results[0], results[-1])


def test_a_thread_without_a_current_gpu_is_left_without(halves):
    def context_after_a_run():
        onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda").run(None, make_feed(DEMO_ENCODER, Step()))
        context = ctypes.c_void_p(1)
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(context_after_a_run).result() is None


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_child_is_refused_and_drops_the_session(halves):
    feed = make_feed(DEMO_ENCODER, Step("right"))
    sessions = [onnx_fuse.InferenceSession(halves[DEMO_ENCODER], device="cuda")]
    expected = sessions[0].run(None, feed)[0]

    def work():
        with pytest.raises(onnx_fuse.DeviceError, match="fork"):
            sessions[0].run(None, feed)
        sessions.clear()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    np.testing.assert_array_equal(sessions[0].run(None, feed)[0], expected)
