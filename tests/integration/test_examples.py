"""The examples that use MiniLM. tests/pretrained has the one that generates text, since its model must be exported."""

import sys
import tempfile

import numpy as np
import pyarrow.parquet
import pytest
from huggingface_hub import hf_hub_download

from examples.hub import load_tokenizer
from programs import FROM_THE_BUILD, ROOT, run_stock
from tools import run, run_offline

EXAMPLES = ROOT / "examples"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (ROOT / "tests" / "pretrained" / "sentences.txt").read_text().splitlines()


def stock_embedding(text):
    """What ONNX Runtime makes of one text, on the original model and with no padding."""
    encoding = load_tokenizer(REPOSITORY).encode(text)
    ids = np.array([encoding.ids[: sum(encoding.attention_mask)]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = run_stock(hf_hub_download(REPOSITORY, "onnx/model.onnx"), feed)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


@pytest.mark.parametrize(("query", "word"), [("something to eat", "lentils"), ("a bug in my code", "compiler")])
def test_sentence_search(query, word):
    lines = run(sys.executable, EXAMPLES / "sentence_search.py", query, env=FROM_THE_BUILD).splitlines()
    score, best = lines[0].split(maxsplit=1)
    assert len(lines) == 3 and word in best
    assert float(score) == pytest.approx(stock_embedding(query) @ stock_embedding(best), abs=1e-3)


def test_embedding_a_corpus_on_a_local_ray(tmp_path):
    expected = {text: stock_embedding(text) for text in SENTENCES[:4]}  # this also fills the download cache
    (tmp_path / "corpus").mkdir()
    for part in range(4):
        (tmp_path / "corpus" / f"{part}.txt").write_text("\n".join(SENTENCES))
    # Ray's sockets need a short path. It is told of three cores, so that reading has one beside the two actors.
    with tempfile.TemporaryDirectory() as sockets:
        local = {
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": sockets,
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}',
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, EXAMPLES / "embed_corpus.py", tmp_path / "corpus", tmp_path / "out", "--actors", 2]
        run_offline(*command, env=FROM_THE_BUILD | local)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(4 * SENTENCES)
    assert min(expected[row["text"]] @ row["embedding"] for row in rows if row["text"] in expected) > 0.9999
