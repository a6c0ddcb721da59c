"""onnx-run generate on the fused demo decoder, against a plain loop around ONNX Runtime and the original."""

import functools

import numpy as np
import pytest

from programs import DEMO_DECODER, TARGETS, call_run, run_session, stock_session

PROMPTS = ((5, 17, 99, 3, 42, 8, 61), (99,), (3, 42, 8, 61), (7, 7, 7, 7))
STEPS = 16


def generate(model, prompts, *flags):
    words = [word for prompt in prompts for word in ("--prompt", ",".join(map(str, prompt)))]
    done = call_run("generate", model, *words, "--max-new-tokens", STEPS, "--device", "cpu", *flags)
    return [[int(token) for token in line.split()] for line in done.stdout.splitlines()]


@functools.cache
def greedy_tokens(prompt):
    """Without a cache: the whole text is run again for each token."""
    session, text = stock_session(DEMO_DECODER), list(prompt)
    pasts = [port for port in session.get_inputs() if port.name.startswith("past")]
    empty = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in pasts}
    for _ in range(STEPS):
        ids = np.array([text])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(len(text))[None]}
        text.append(int(run_session(session, feed | empty)["logits"][0, -1].argmax()))
    return text[len(prompt) :]


@pytest.mark.parametrize("target", TARGETS)
def test_a_batch_gets_the_originals_greedy_tokens(fused, target):
    assert generate(fused(DEMO_DECODER, "--target", target), PROMPTS) == list(map(greedy_tokens, PROMPTS))


def test_a_batch_draws_what_each_prompt_draws_alone(fused):
    model, flags = fused(DEMO_DECODER), ("--top-k", 40, "--top-p", 0.9, "--temperature", 2, "--seed", 3)
    together = generate(model, PROMPTS, *flags)
    assert together == [generate(model, [prompt], *flags)[0] for prompt in PROMPTS]
    assert together != generate(model, PROMPTS)
