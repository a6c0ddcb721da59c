"""Pretrained models fuse in every block and keep their answers."""

from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from feeds import Step, make_feed
from models.catalogue import CATALOGUE, EXPORTERS, export_path
from programs import call_fuse, call_run, count_operators, run_bundled, run_session, run_stock, stock_session

MINILM = CATALOGUE["all-MiniLM-L6-v2"]
SMOLLM = CATALOGUE["SmolLM2-135M-Instruct"]
FUSED_ATTENTION = ("GroupQueryAttention", "MultiHeadAttention", "PackedAttention", "PackedMultiHeadAttention")
PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKENS = 32

EXPORTS = [
    pytest.param(entry, part, exporter, id=export_path(Path(), entry.repository, part, exporter).parent.name)
    for entry in CATALOGUE.values()
    for part in entry.blocks
    for exporter in ([""] if entry.published else EXPORTERS)
]


@pytest.fixture
def result(tmp_path):
    """Where the fused model goes. Together they would take gigabytes, so each is deleted after its test."""
    path = tmp_path / "fused.onnx"
    yield path
    path.unlink(missing_ok=True)


def sentence_feed():
    tokenizer = Tokenizer.from_pretrained(MINILM.repository)
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(Path(__file__).with_name("sentences.txt").read_text().splitlines())
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}


def embeddings(outputs, feed):
    """The mean over real tokens, scaled to length 1."""
    sums = (outputs["last_hidden_state"].astype(np.float64) * feed["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def stock_greedy_tokens(model, prompt):
    session = stock_session(model)
    feed = make_feed(model, Step(new=len(prompt), batch=1)) | {"input_ids": np.array([prompt])}
    tokens = []
    while len(tokens) < NEW_TOKENS:
        outputs = run_session(session, feed)
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        length = len(prompt) + len(tokens)
        feed = {name.replace("present", "past_key_values"): cache for name, cache in outputs.items()} | {
            "input_ids": np.array([tokens[-1:]]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.array([[length - 1]]),
        }
    return tokens


@pytest.mark.parametrize(("entry", "part", "exporter"), EXPORTS)
def test_every_block_fuses_and_verifies(exported, entry, part, exporter, result):
    call_fuse(exported(entry, part, exporter), result, "--verify", "--require", "attention")
    operators = count_operators(result)
    assert sum(operators[name] for name in FUSED_ATTENTION) == entry.blocks[part]
    assert "Softmax" not in operators


@pytest.mark.parametrize(("flags", "least_cosine"), [((), 0.9999), (("--dtype", "fp16"), 0.999)], ids=["fp32", "fp16"])
def test_minilm_embeds_a_ragged_batch_without_padding(exported, flags, least_cosine, result):
    original, feed = exported(MINILM), sentence_feed()
    call_fuse(original, result, *flags)
    assert count_operators(result)["PackedAttention"] == MINILM.blocks[""]
    expected = embeddings(run_stock(original, feed), feed)
    cosine = (embeddings(run_bundled(result, feed, device="auto"), feed) * expected).sum(1).min()
    print(f"least cosine {cosine:.8f}")
    assert cosine >= least_cosine


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_smollm_gives_the_same_greedy_tokens(exported, exporter, result):
    original = exported(SMOLLM, exporter=exporter)
    call_fuse(original, result)
    prompt = Tokenizer.from_pretrained(SMOLLM.repository).encode(PROMPT).ids
    flags = ("--prompt", ",".join(map(str, prompt)), "--max-new-tokens", NEW_TOKENS, "--device", "cpu")
    tokens = [int(token) for token in call_run("generate", result, *flags).stdout.split()]
    assert tokens == stock_greedy_tokens(original, prompt)


def test_a_reranker_gives_its_score(exported, result):
    entry = CATALOGUE["ms-marco-MiniLM-L6-v2"]
    call_fuse(exported(entry, exporter="torchscript"), result)
    passages = ["Berlin has about 3.7 million inhabitants.", "Bananas are yellow."]
    tokenizer = AutoTokenizer.from_pretrained(entry.repository)
    pairs = tokenizer(["How many people live in Berlin?"] * 2, passages, padding=True, return_tensors="pt")
    wanted = AutoModelForSequenceClassification.from_pretrained(entry.repository)(**pairs).logits.detach().numpy()
    scores = run_bundled(result, {name: value.numpy() for name, value in pairs.items()})["logits"]
    np.testing.assert_allclose(scores, wanted, atol=1e-3)
    assert scores[0] > 0 > scores[1]
