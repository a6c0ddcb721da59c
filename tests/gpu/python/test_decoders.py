"""Decoders without padding on the GPU: requests in pages, and the real tokens of a padded batch."""

import numpy as np
import pytest
from packed_texts import check_busy_session
from test_encoder_decoder import STEPS, files, lone_tokens  # noqa: F401

import onnx_fuse
from bench.peers import published_llama
from decoders import SPLITTABLE, WHOLE, random_text
from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, run_session, run_stock

pytestmark = pytest.mark.filterwarnings("error:.*on the CPU")
TOLERANCES = {None: 1e-3, "fp16": 5e-2}
SMALL_CACHE, LARGE_CACHE = 3 * 384, 64 * 384


@pytest.mark.parametrize("cache_tokens", [SMALL_CACHE, LARGE_CACHE])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_requests_of_an_export_come_and_go(dtype, cache_tokens, tmp_path):
    onnx_fuse.fuse(DEMO_DECODER, tmp_path / "fused.onnx", dtype=dtype)
    check_busy_session(tmp_path / "fused.onnx", "cuda", TOLERANCES[dtype], cache_tokens)


@pytest.mark.parametrize("quantised", [False, True])
def test_requests_of_a_published_file_come_and_go(quantised, tmp_path):
    published_llama.write_pools(tmp_path, published_llama.largest_weight("tiny"))
    (tmp_path / "tiny.onnx").write_bytes(published_llama.build("tiny", quantised).SerializeToString())
    check_busy_session(tmp_path / "tiny.onnx", "cuda", 1e-2, LARGE_CACHE, requests=150)


@pytest.mark.filterwarnings("ignore:each prompt is computed whole")
@pytest.mark.parametrize("kind", SPLITTABLE | WHOLE)
def test_a_decoder_that_does_not_pack_gives_the_tokens_of_the_cpu(kind, tmp_path):
    path, prompts = (SPLITTABLE | WHOLE)[kind].save(tmp_path / "model.onnx"), [random_text(0, 105), random_text(1, 7)]
    gpu, cpu = (onnx_fuse.InferenceSession(path, device=device) for device in ("cuda", "cpu"))
    assert gpu.generate(prompts, max_new_tokens=9) == cpu.generate(prompts, max_new_tokens=9)


@pytest.mark.parametrize("past", [0, 4, 150])
@pytest.mark.parametrize("padding", ["left", "right", "gaps", "empty"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_padded_batch_gives_the_values_of_the_original(dtype, padding, past, tmp_path):
    onnx_fuse.fuse(DEMO_DECODER, tmp_path / "fused.onnx", dtype=dtype)
    feed = make_feed(DEMO_DECODER, Step(padding, new=200, past=past, batch=5))
    own = {name: value.astype(np.float16) if dtype and "past" in name else value for name, value in feed.items()}
    results = run_session(onnx_fuse.InferenceSession(tmp_path / "fused.onnx", device="cuda"), own)
    assert_same_on_real_tokens(results, run_stock(DEMO_DECODER, feed), feed, TOLERANCES[dtype])
    assert all(np.isfinite(value).all() for value in results.values())
    real = feed["attention_mask"][-1, past:] != 0
    if padding == "right" and past == 0:
        assert (results["logits"][-1, ~real] == results["logits"][-1, 0]).all()


@pytest.mark.filterwarnings("ignore:each prompt is computed whole")
@pytest.mark.parametrize("form", ["plain", "merged"])
def test_sources_of_one_shape_share_their_runs(files, form, tmp_path):  # noqa: F811
    sources = [[5, 17, 9], [9, 1], [3, 2, 8], [7, 7, 1]]
    onnx_fuse.fuse(files[form], tmp_path / "fused.onnx")
    session = onnx_fuse.InferenceSession(tmp_path / "fused.onnx", encoder=files["encoder"], device="cuda")
    numbers = [session.add_request([0], source=source, max_new_tokens=STEPS) for source in sources]
    events = session.step()
    assert len(events) == 3
    events += session.stream()
    found = [[event.token for event in events if event.request == number] for number in numbers]
    assert found == [lone_tokens(files, source, [0]) for source in sources]
