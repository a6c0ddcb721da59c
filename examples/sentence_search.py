"""Ranks sentences by how close they are in meaning to a query, with a fused all-MiniLM-L6-v2.

pip install huggingface_hub tokenizers
python examples/sentence_search.py "something to eat" [--sentences FILE]
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from hub import load_tokenizer
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import onnx_fuse

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 64

SENTENCES = [
    "The night train to Vienna leaves from platform nine.",
    "Simmer the lentils with garlic and serve them with warm bread.",
    "A kitten fell asleep on the windowsill.",
    "The central bank raised interest rates again.",
    "Rain is expected along the coast for most of the weekend, with strong winds by Sunday evening.",
    "The compiler rejected the program because of a missing semicolon.",
]


class Embedder:
    """Downloads the model, fuses it and opens a session, on the GPU if there is one."""

    def __init__(self, device: str = "auto", threads: int = 0) -> None:
        self.tokenizer = load_tokenizer(REPOSITORY)
        with tempfile.TemporaryDirectory() as folder:
            fused = Path(folder, "fused.onnx")
            onnx_fuse.fuse(hf_hub_download(REPOSITORY, "onnx/model.onnx"), fused, require="padding")
            self.session = onnx_fuse.InferenceSession(fused, device=device, threads=threads)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One vector of unit length for each text. The fused model skips their padding to 128 tokens."""
        encodings = self.tokenizer.encode_batch(list(texts))
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self.session.run(["last_hidden_state"], feed)
        sums = (tokens * mask[:, :, None]).sum(axis=1, dtype=np.float32)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("--sentences", type=Path, help="a file with one sentence on each line")
    parser.add_argument("--top", type=int, default=3, help="how many to show (default: %(default)s)")
    args = parser.parse_args()
    sentences = args.sentences.read_text().splitlines() if args.sentences else SENTENCES
    if not sentences:
        parser.error(f"{args.sentences} is empty")

    embedder = Embedder()
    batches = (sentences[start : start + BATCH_SIZE] for start in range(0, len(sentences), BATCH_SIZE))
    scores = np.concatenate([embedder.embed(batch) for batch in batches]) @ embedder.embed([args.query])[0]
    for index in np.argsort(-scores)[: args.top]:
        print(f"{scores[index]:.3f}  {sentences[index]}")


if __name__ == "__main__":
    main()
