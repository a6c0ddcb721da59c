"""Requests that come and go, their pages, and conversations. Each must get what ONNX Runtime gives it alone."""

import random
import threading
from collections import defaultdict

import numpy as np
import pytest
from packed_texts import check_busy_session

from decoders import (
    PAGE,
    SLOTS,
    SPLITTABLE,
    VOCABULARY,
    WHOLE,
    WIDTH,
    Decoder,
    LatentDecoder,
    StaticDecoder,
    log_softmax,
    lone_logits,
    onnx_fuse,
    open_session,
    random_text,
    weight_named,
)
from programs import BAD_INPUT, DEMO_DECODER, call_run, count_operators

pytestmark = pytest.mark.filterwarnings("ignore:each prompt is computed whole")
KINDS = SPLITTABLE | WHOLE


@pytest.fixture
def plain(tmp_path):
    return Decoder().save(tmp_path / "plain.onnx")


def assert_as_alone(path, prompt, events):
    """Log-probabilities show a fault that flips no token, and the reference follows our side of a near tie."""
    tokens = iter([event.token for event in events])
    chosen, logits = lone_logits(path, prompt, len(events), lambda _: next(tokens))
    expected = log_softmax(logits)
    np.testing.assert_allclose(expected[range(len(events)), chosen], expected.max(axis=1), atol=1e-3)
    np.testing.assert_allclose([event.log_probability for event in events], expected.max(axis=1), atol=1e-3)


def answer(session, prompt, count):
    session.add_request(prompt, max_new_tokens=count, log_probabilities=True)
    return list(session.stream())


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_come_and_go_under_a_small_cache(kind, tmp_path):
    path, choices = KINDS[kind].save(tmp_path / "model.onnx"), random.Random(kind)
    session = open_session(path, cache_tokens=5 * PAGE)
    beginnings = [random_text(seed, 3 * PAGE) for seed in range(2)]
    prompts, limits, events, cancelled = {}, {}, defaultdict(list), set()
    while len(prompts) < 24 or session.requests().open:
        if len(prompts) < 24 and choices.random() < 0.3:
            shared = choices.choice(beginnings)[: choices.choice((0, 70, 85, PAGE, 100, 180, 2 * PAGE))]
            prompt, limit = shared + random_text(len(prompts), choices.randint(1, 9)), choices.randint(1, 40)
            request = session.add_request(prompt, max_new_tokens=limit, log_probabilities=True)
            prompts[request], limits[request] = prompt, limit
        if prompts and choices.random() < 0.03 and session.cancel(victim := choices.choice(list(prompts))):
            cancelled.add(victim)
        for event in session.step():
            assert event.request not in cancelled
            events[event.request].append(event)
        state = session.requests()
        assert state.tokens_held + state.tokens_kept <= 5 * PAGE
    for request, prompt in prompts.items():
        endings = [event.ending for event in events[request]]
        assert request in cancelled or endings == [None] * (limits[request] - 1) + ["limit"]
        if endings:
            assert_as_alone(path, prompt, events[request])
    assert session.requests().tokens_held == 0
    assert (session.requests().tokens_reused > 0) == (kind in SPLITTABLE)
    session.trim()
    assert session.requests().tokens_kept == 0


@pytest.mark.parametrize("kind", ["plain", "frequencies by the length", "a convolution's state"])
def test_a_request_that_must_give_up_its_pages_is_computed_again(kind, tmp_path):
    path = KINDS[kind].save(tmp_path / "model.onnx")
    session, prompts = open_session(path, cache_tokens=4 * PAGE), [random_text(seed, 100) for seed in range(2)]
    requests = [session.add_request(prompt, max_new_tokens=PAGE + 10, log_probabilities=True) for prompt in prompts]
    events = list(session.stream())
    assert session.requests().tokens_computed > 2 * (100 + PAGE + 10)
    for request, prompt in zip(requests, prompts, strict=True):
        own = [event for event in events if event.request == request]
        assert len(own) == PAGE + 10
        assert_as_alone(path, prompt, own)


def test_a_second_turn_computes_only_what_is_new(plain):
    session, first = open_session(plain), random_text(0, 250)
    second = first + [event.token for event in answer(session, first, 10)] + random_text(1, 7)
    before = session.requests()
    assert_as_alone(plain, second, answer(session, second, 1))
    assert session.requests().tokens_computed - before.tokens_computed == 1 + 7
    edited = second[:200] + random_text(2, 5)
    for prompt in (edited, second, first):
        assert_as_alone(plain, prompt, answer(session, prompt, 3))


def test_a_long_prompt_goes_in_chunks_beside_a_running_request(plain):
    session, long = open_session(plain), random_text(0, 1000)
    running = session.add_request([1, 2, 3], max_new_tokens=100)
    session.step()
    late = session.add_request(long, max_new_tokens=2, log_probabilities=True)
    events = list(session.stream())
    assert [event.request for event in events[:5]] == [running] * 5
    assert_as_alone(plain, long, [event for event in events if event.request == late])


def test_memory_follows_the_tokens_held(plain):
    session = open_session(plain)
    request = session.add_request([1, 2, 3], max_new_tokens=2**31 - 1)
    for _ in range(PAGE):
        session.step()
    assert session.requests().tokens_held == 2 * PAGE
    assert session.cancel(request) and not session.cancel(request)


def test_a_text_that_can_never_fit_is_told_so_and_the_others_go_on(plain):
    session = open_session(plain, cache_tokens=PAGE)
    with pytest.raises(onnx_fuse.InputError, match="97 tokens can never fit: the cache holds 96"):
        session.add_request(random_text(0, PAGE + 1))
    outgrowing, short = session.add_request(random_text(0, 90)), session.add_request([4], max_new_tokens=3)
    events = list(session.stream())
    assert [event.request for event in events] == [outgrowing] * 8 + [short] * 3
    assert events[7].ending == "error" and "--cache-tokens" in str(events[7].error)


def test_a_model_that_cannot_be_cut_says_why(tmp_path):
    session = open_session(WHOLE["frequencies by the length"].save(tmp_path / "model.onnx"))
    with pytest.warns(onnx_fuse.PerformanceWarning, match="computed whole.*ReduceMax"):
        session.add_request(random_text(0, 200))


@pytest.mark.parametrize("name", ["model.onnx", "fused.onnx"])
def test_a_cache_of_fixed_size_is_carried(name, tmp_path):
    path, prompts = StaticDecoder().save(tmp_path / "model.onnx"), [[5, 6, 7, 8, 9], [3]]
    onnx_fuse.fuse(path, tmp_path / "fused.onnx")
    session = open_session(tmp_path / name)
    assert session.generate(prompts, max_new_tokens=12) == [lone_logits(path, prompt, 12)[0] for prompt in prompts]
    with pytest.raises(onnx_fuse.InputError, match="TensorScatter"):
        session.generate(prompts, max_new_tokens=SLOTS)


def test_a_cache_of_fixed_size_that_is_read_again_is_not_overwritten(tmp_path):
    decoder = StaticDecoder()
    decoder.head = "old = ReduceSum(past_0_value) change = Sub(present_0_value, past_0_value) news = ReduceSum(change) "
    decoder.head += "both = Add(old, news) one_number = Squeeze(both) moved = Add(last, one_number) "
    decoder.head += "logits = MatMul(moved, w_logits)"
    path = decoder.save(tmp_path / "model.onnx")
    assert_as_alone(path, [5, 6, 7], answer(open_session(path), [5, 6, 7], 6))


def test_keys_and_values_of_different_sizes_lie_in_pages(tmp_path):
    path, fused, first = LatentDecoder().save(tmp_path / "model.onnx"), tmp_path / "fused.onnx", random_text(0, 200)
    onnx_fuse.fuse(path, fused)
    assert count_operators(fused)["MultiHeadAttention"] == 2
    session = open_session(fused)
    for prompt in (first, first + random_text(1, 30)):
        assert_as_alone(path, prompt, answer(session, prompt, 4))
    assert session.requests().tokens_reused >= 2 * PAGE


def test_each_request_has_its_own_sampling(plain):
    session = open_session(plain)
    settings = [{"temperature": 2, "seed": 1}, {"top_k": 5, "seed": 2}, {"top_p": 0.8}, {"repetition_penalty": 3}, {}]
    alone = [session.generate([[7, 8]], max_new_tokens=12, **setting)[0] for setting in settings]
    requests = [session.add_request([7, 8], max_new_tokens=12, **setting) for setting in settings]
    stopped = session.add_request([7, 8], stop=[alone[-1][0]])
    events = list(session.stream())
    assert [[event.token for event in events if event.request == request] for request in requests] == alone
    assert len({tuple(tokens) for tokens in alone}) == len(settings)
    assert [event.ending for event in events if event.request == stopped] == ["stop"]


def test_the_repetition_penalty_counts_the_prompt_and_the_answer_once(plain):
    seen = {7, 8}

    def choose(logits):
        penalized = np.where(logits > 0, logits / 1.7, logits * 1.7)
        token = int(np.where(np.isin(range(VOCABULARY), list(seen)), penalized, logits).argmax())
        seen.add(token)
        return token

    expected = lone_logits(plain, [7, 8, 7], 60, choose)[0]
    assert open_session(plain).generate([[7, 8, 7]], max_new_tokens=60, repetition_penalty=1.7) == [expected]


def test_the_command_prints_log_probabilities(plain):
    flags = ["--prompt", "5,6", "--prompt", "9", "--max-new-tokens", 4, "--log-probabilities", "--device", "cpu"]
    for line, prompt in zip(call_run("generate", plain, *flags).stdout.splitlines(), ([5, 6], [9]), strict=True):
        tokens, logits = lone_logits(plain, prompt, 4)
        printed = np.array([word.split(":") for word in line.split()], float)
        np.testing.assert_allclose(printed, np.transpose([tokens, log_softmax(logits).max(axis=1)]), atol=1e-4)


def test_logits_that_are_not_finite_end_their_own_request(tmp_path):
    table = weight_named("w_table")
    table[3] = np.full(WIDTH, np.inf)
    path = Decoder().save(tmp_path / "model.onnx", w_table=table)
    done = call_run("generate", path, "--prompt", "3", "--prompt", "4", "--max-new-tokens", 1, status=BAD_INPUT)
    assert "prompt 1: the logits after 1 tokens are not finite" in done.stderr
    assert done.stdout == f"\n{lone_logits(path, [4], 1)[0][0]}\n"


def test_float16_overflow_names_its_cure(tmp_path, fused):
    path = Decoder().save(tmp_path / "model.onnx", w_logits=weight_named("w_logits") * 40000)
    with pytest.raises(onnx_fuse.InputError, match="--dtype bf16"):
        open_session(fused(path, "--dtype", "fp16")).generate([[1, 2]])
    assert open_session(fused(path, "--dtype", "bf16")).generate([[1, 2]])


def test_generate_will_not_swallow_an_open_requests_tokens(plain):
    session = open_session(plain)
    session.add_request([1])
    with pytest.raises(onnx_fuse.UsageError, match="still open"):
        session.generate([[2]])


def test_another_thread_adds_requests_while_one_streams(plain):
    session = open_session(plain)
    endless, added = session.add_request([1], max_new_tokens=10**6), []
    thread = threading.Thread(target=lambda: added.append(session.add_request([2], max_new_tokens=3)))
    thread.start()
    tokens = []
    for event in session.stream():
        thread.join()
        tokens += [event.token] if event.request != endless else []
        if event.ending:
            session.cancel(endless)
    assert tokens == lone_logits(plain, [2], 3)[0]


@pytest.mark.parametrize("pages", [12, 200])
def test_requests_of_a_fused_export_share_a_row(pages, fused):
    check_busy_session(fused(DEMO_DECODER), "cpu", 1e-3, pages * PAGE)
