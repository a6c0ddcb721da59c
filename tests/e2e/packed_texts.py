"""Many requests in one session, each judged by a plain run of its whole text. The same check serves both devices."""

import random
import warnings
from collections import defaultdict

import numpy as np

from decoders import log_softmax, onnx_fuse
from programs import run_session

VOCABULARY = 100


def whole_text_scores(judge, prompt, answer):
    """The log-probabilities before each token of the answer."""
    text = np.array([prompt + answer[:-1]])
    known = {"input_ids": text, "attention_mask": np.ones_like(text), "position_ids": np.arange(text.size)[None]}
    feed = {}
    for port in judge.get_inputs():
        dtype = np.float16 if "16" in port.type else np.float32
        empty = [1, *(size if isinstance(size, int) else 0 for size in port.shape[1:])]
        feed[port.name] = known[port.name] if port.name in known else np.zeros(empty, dtype)
    return log_softmax(run_session(judge, feed)["logits"][0, len(prompt) - 1 :].astype(np.float64))


def check_busy_session(path, device, tolerance, cache_tokens, requests=30):
    """Requests are added and cancelled at random, and many begin alike. The first of each three is greedy."""
    choices = random.Random(cache_tokens)
    beginnings = [choices.choices(range(VOCABULARY), k=600) for _ in range(2)]
    prompts, events, cancelled = {}, defaultdict(list), set()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "each prompt is computed whole")
        session = onnx_fuse.InferenceSession(path, device=device, cache_tokens=cache_tokens)
        while len(prompts) < requests or session.requests().open:
            while len(prompts) < requests and choices.random() < 0.4:
                shared = choices.choice(beginnings)[: choices.choice((0, 0, 90, 120, 128, 250, 600))]
                prompt = shared + choices.choices(range(VOCABULARY), k=choices.choice((1, 2, 9, 70)))
                sampling = ({}, {"top_k": 30}, {"top_p": 0.9, "repetition_penalty": choices.choice((1, 1, 1.5))})
                options = {"max_new_tokens": choices.randint(1, 40), **sampling[len(prompts) % 3]}
                prompts[session.add_request(prompt, log_probabilities=True, **options)] = prompt, options
            if prompts and choices.random() < 0.05 and session.cancel(victim := choices.choice(list(prompts))):
                cancelled.add(victim)
            for event in session.step():
                assert event.request not in cancelled and event.ending != "error"
                events[event.request].append(event)
            assert session.requests().tokens_held + session.requests().tokens_kept <= cache_tokens
    assert session.requests().tokens_held == 0 and session.requests().tokens_reused > 0

    judge = onnx_fuse.InferenceSession(path, device="cpu")
    for request, own in events.items():
        (prompt, options), tokens = prompts[request], [event.token for event in own]
        assert request in cancelled or len(tokens) == options["max_new_tokens"]
        scores = whole_text_scores(judge, prompt, tokens)
        chosen = scores[range(len(tokens)), tokens]
        np.testing.assert_allclose([event.log_probability for event in own], chosen, atol=tolerance)
        if len(options) == 1:
            np.testing.assert_allclose(chosen, scores.max(axis=1), atol=tolerance)
