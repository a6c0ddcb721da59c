"""The Python package, on the library in the build folder."""

import ctypes
import json
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from damaged_models import transformer
from feeds import Step, assert_same_on_real_tokens, make_feed
from oddities import with_leaked_scores, without_attention
from programs import BUILD, DEMO_DECODER, DEMO_ENCODER, call_fuse, call_run, run_session, run_stock, stock_session
from small_models import save

ctypes.CDLL(BUILD / "lib" / "libonnxfuse.so.0")  # the package then finds it by its name

import onnx_fuse  # noqa: E402
from onnx_fuse import _dlpack  # noqa: E402
from onnx_fuse._library import library  # noqa: E402


class Foreign:
    """Another library's tensor: it offers DLPack and nothing else."""

    def __init__(self, array, device=(_dlpack.CPU, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


@pytest.fixture(scope="module")
def encoder(fused):
    return onnx_fuse.InferenceSession(fused(DEMO_ENCODER), device="cpu")


@pytest.fixture(scope="module")
def decoder(fused):
    return onnx_fuse.InferenceSession(fused(DEMO_DECODER), device="cpu")


@pytest.fixture
def feed():
    return make_feed(DEMO_ENCODER, Step("left"))


def test_fuse_does_what_the_command_does(tmp_path, fused):
    report = onnx_fuse.fuse(DEMO_DECODER, tmp_path / "out.onnx", dtype="fp16", target="ort-cuda", skip=["qkv", "norms"])
    same = fused(DEMO_DECODER, "--dtype", "fp16", "--target", "ort-cuda", "--skip", "qkv,norms")
    assert (tmp_path / "out.onnx").read_bytes() == same.read_bytes()
    assert report["summary"]["fused_blocks"] == 2
    assert report == onnx_fuse.inspect(same) == pickle.loads(pickle.dumps(report))
    assert str(report) in call_fuse("inspect", same).stdout


def test_a_report_saves_and_shows_in_a_notebook(tmp_path):
    report = onnx_fuse.fuse(DEMO_ENCODER, None, verify=True)
    report.save(tmp_path / "r.json")
    report.save(tmp_path / "r.html")
    assert json.loads((tmp_path / "r.json").read_text()) == dict(report)
    assert (tmp_path / "r.html").read_text() == report.to_html()
    assert 'srcdoc="&lt;!DOCTYPE html' in report._repr_html_()
    with pytest.raises(onnx_fuse.UsageError):
        report.save(tmp_path / "r.txt")


def test_verify_compares_two_files(tmp_path, fused):
    report = onnx_fuse.verify(DEMO_DECODER, fused(DEMO_DECODER), threads=1)
    assert report["verification"]["passed"] and str(report).startswith("Verified on")
    assert "Verified on" in report.to_html() and report == pickle.loads(pickle.dumps(report))
    right, wrong = save(transformer(), tmp_path / "right.onnx"), save(transformer("all zeros"), tmp_path / "wrong.onnx")
    with pytest.raises(onnx_fuse.NotMetError, match="output 'y'") as unmet:
        onnx_fuse.verify(right, wrong)
    assert not unmet.value.report["verification"]["passed"]
    with pytest.raises(onnx_fuse.InputError, match="interfaces differ"):
        onnx_fuse.verify(DEMO_DECODER, DEMO_ENCODER)


def test_errors_are_exceptions(tmp_path):
    with pytest.raises(onnx_fuse.NotMetError, match="attention is required") as unmet:
        onnx_fuse.fuse(with_leaked_scores(tmp_path), tmp_path / "out.onnx", require="attention")
    assert unmet.value.report["summary"]["fused_blocks"] == 1
    assert not (tmp_path / "out.onnx").exists()
    with pytest.raises(OSError, match=r"absent\.onnx"):
        onnx_fuse.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(onnx_fuse.ModelError):
        onnx_fuse.InferenceSession(b"no model")
    with pytest.raises(ValueError, match="flash"):
        onnx_fuse.InferenceSession(DEMO_ENCODER, sdpa_kernel="fast")
    with pytest.raises(onnx_fuse.UsageError, match="NUL"):
        onnx_fuse.fuse(f"{DEMO_ENCODER}\0.txt", None)


@pytest.mark.parametrize("model", [DEMO_DECODER, DEMO_ENCODER], ids=lambda path: path.stem)
def test_a_script_for_onnxruntime_works_unchanged(fused, model):
    options = onnx_fuse.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnx_fuse.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ours = onnx_fuse.InferenceSession(str(fused(model)), options, providers=["CPUExecutionProvider"])
    stock = stock_session(model)

    def ports(session):
        return [(port.name, port.type, port.shape) for port in session.get_inputs() + session.get_outputs()]

    assert ports(ours) == ports(stock)
    assert ours.get_providers() == stock.get_providers()
    feed = make_feed(model, Step("left"))
    assert_same_on_real_tokens(run_session(ours, feed), run_stock(model, feed), feed, 1e-4)


def test_outputs_are_picked_by_name_and_outlive_the_next_run(encoder, feed):
    hidden, pooled = encoder.run(None, feed)
    kept = hidden.copy()
    encoder.run(None, make_feed(DEMO_ENCODER, Step("none"), seed=1))
    np.testing.assert_array_equal(hidden, kept)
    np.testing.assert_array_equal(encoder.run(["pooler_output"], feed)[0], pooled)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda array: array.astype(">i8"),
        lambda array: array.astype(np.int32),
        lambda array: np.frombuffer(b"\0" + array.tobytes(), np.int64, offset=1).reshape(array.shape),
        Foreign,
        lambda array: Foreign(np.asfortranarray(array)),
    ],
    ids=["list", "fortran", "big-endian", "int32", "unaligned", "dlpack", "strided dlpack"],
)
def test_inputs_come_in_many_forms(encoder, feed, convert):
    converted = {name: convert(value) for name, value in feed.items()}
    np.testing.assert_array_equal(encoder.run(None, converted)[0], encoder.run(None, feed)[0])


@pytest.mark.parametrize(
    ("element_type", "dtype"),
    [(TensorProto.BFLOAT16, ml_dtypes.bfloat16), (TensorProto.FLOAT16, np.float16), (TensorProto.BOOL, np.bool_)],
)
@pytest.mark.parametrize("values", [[], [1, 0, 1]])
def test_element_types_pass_through(tmp_path, element_type, dtype, values):
    session = onnx_fuse.InferenceSession(without_attention(tmp_path, element_type).read_bytes())
    (result,) = session.run(None, {"x": values})
    assert result.dtype == dtype
    assert result.tolist() == values


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda ids: ids.astype(np.float32), "input_ids"),
        (lambda ids: (ids + 0.5).tolist(), "input_ids"),
        (lambda ids: ids[0], "input_ids"),
        (lambda ids: "text", "input_ids"),
        (lambda ids: [[1], [1, 2]], "input_ids"),
        (lambda ids: ids + 10**6, r"\d{7}"),
        (lambda ids: Foreign(ids, (_dlpack.CUDA, 0)), "session runs on the CPU"),
    ],
)
def test_a_session_survives_a_wrong_input(encoder, feed, wrong, message):
    before = encoder.run(None, feed)[0]
    with pytest.raises(onnx_fuse.InputError, match=message):
        encoder.run(None, feed | {"input_ids": wrong(feed["input_ids"])})
    np.testing.assert_array_equal(encoder.run(None, feed)[0], before)


def test_an_unknown_output_lists_the_known_ones(encoder, feed):
    with pytest.raises(onnx_fuse.InputError, match="last_hidden_state, pooler_output"):
        encoder.run(["logits"], feed)


def test_threads_may_share_a_session(encoder):
    feeds = [make_feed(DEMO_ENCODER, Step("right", new=5 + seed), seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: encoder.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, encoder.run(None, feed)[0])


def test_a_run_releases_the_gil(encoder, monkeypatch):
    """A call that held the GIL would leave the other thread a turn only just before and after it."""
    feed, turns, stop = make_feed(DEMO_ENCODER, Step(new=512, batch=16)), [], threading.Event()
    native_run, gained = library.onnxfuse_session_run, []

    def watched_run(*arguments):
        before = len(turns)
        status = native_run(*arguments)
        gained.append(len(turns) - before)
        return status

    def take_turns():
        while not stop.wait(0.0001):
            turns.append(None)

    monkeypatch.setattr(library, "onnxfuse_session_run", watched_run)
    other = threading.Thread(target=take_turns)
    other.start()
    for _ in range(5):
        encoder.run(None, feed)
    stop.set()
    other.join()
    assert max(gained) > 2


def test_generate_gives_the_commands_tokens_as_they_come(decoder, fused):
    seen = []
    rows = decoder.generate([[5, 6, 7], np.array([9])], max_new_tokens=6, on_token=lambda *pair: seen.append(pair))
    flags = ["--prompt", "5,6,7", "--prompt", "9", "--max-new-tokens", "6", "--device", "cpu"]
    printed = call_run("generate", fused(DEMO_DECODER), *flags).stdout
    assert rows == [list(map(int, line.split())) for line in printed.splitlines()]
    assert [len(row) for row in rows] == [6, 6]
    assert [token for row, token in seen if row == 1] == rows[1]
    assert decoder.generate([[5, 6, 7]], stop=rows[0][0]) == [rows[0][:1]]


def test_sampling_follows_its_seed(decoder):
    def sample(seed):
        return decoder.generate([[5]], max_new_tokens=12, temperature=1.5, top_k=50, top_p=0.95, seed=seed)

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize(
    ("act", "raised"),
    [
        (lambda session: 1 / 0, ZeroDivisionError),
        (lambda session: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda session: session.generate([[1]]), onnx_fuse.UsageError),
    ],
)
def test_an_exception_in_the_callback_ends_the_generation(decoder, act, raised):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    seen = []
    with pytest.raises(raised):
        decoder.generate([[5]], on_token=lambda _, token: (seen.append(token), act(decoder)))
    assert decoder.generate([[5]], max_new_tokens=1) == [seen]


def test_kernel_info_and_profile(fused, feed, capsys):
    session = onnx_fuse.InferenceSession(fused(DEMO_ENCODER), device="cpu", kernel_info=True, profile=True)
    session.run(None, feed)
    assert capsys.readouterr().out.count("Operator=PackedAttention") == 2
    assert "PackedAttention" in session.profile()
    assert json.loads(session.profile(trace=True))["traceEvents"]


def test_a_gpu_capsule_describes_its_memory_and_holds_its_owner():
    released = []

    class Owner:
        def __del__(self):
            released.append(True)

    capsule = _dlpack.gpu_capsule(Owner(), 0x7000, (2, 3), _dlpack.BFLOAT, 16, gpu=1)
    tensor = _dlpack.peek(capsule)
    assert (tensor.data, tensor.shape[: tensor.ndim], tensor.is_dense()) == (0x7000, [2, 3], True)
    assert (tensor.device_type, tensor.device_id, tensor.code, tensor.bits) == (_dlpack.CUDA, 1, _dlpack.BFLOAT, 16)
    assert not released
    del capsule
    assert released


def test_a_run_does_not_wait_for_a_generation(decoder):
    feed, results = make_feed(DEMO_DECODER, Step("left")), []

    def run_from_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(run_session, decoder, feed).result(timeout=60))

    decoder.generate([[5]], max_new_tokens=2, on_token=run_from_another_thread)
    for found in results:
        assert_same_on_real_tokens(found, run_stock(DEMO_DECODER, feed), feed, 1e-4)
    assert len(results) == 2


def test_asking_for_the_gpu_and_getting_the_cpu_warns():
    providers = [("CUDAExecutionProvider", {"device_id": 99}), "CPUExecutionProvider"]
    with pytest.warns(onnx_fuse.PerformanceWarning, match=r"asked for, but the session runs on cpu \(.*CUDA"):
        onnx_fuse.InferenceSession(DEMO_ENCODER, providers=providers)
