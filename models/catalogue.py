"""The pretrained models that the project is tested on. It imports no PyTorch, so tests can read it cheaply."""

from pathlib import Path
from typing import NamedTuple

EXPORTERS = ("dynamo", "torchscript")


class Entry(NamedTuple):
    repository: str
    blocks: dict[str, int]
    """The number of attention blocks in each part. A model that is one file has the part ""."""
    published: bool = False
    """Whether the repository has an ONNX file of its own, which is taken in place of an export."""


def encoder_decoder(layers: int) -> dict[str, int]:
    return {"encoder": layers, "decoder": 2 * layers, "decoder-with-past": 2 * layers}


def export_path(folder: Path, repository: str, part: str = "", exporter: str = "") -> Path:
    return folder / "-".join(filter(None, (Path(repository).name, part, exporter))) / "model.onnx"


CATALOGUE = {
    Path(entry.repository).name: entry
    for entry in (
        Entry("Xenova/all-MiniLM-L6-v2", {"": 6}, published=True),
        Entry("HuggingFaceTB/SmolLM2-135M-Instruct", {"": 30}),
        Entry("google-bert/bert-base-uncased", {"": 12}),
        Entry("FacebookAI/roberta-base", {"": 12}),
        Entry("distilbert/distilbert-base-uncased", {"": 6}),
        Entry("sentence-transformers/all-mpnet-base-v2", {"": 12}),
        Entry("cross-encoder/ms-marco-MiniLM-L6-v2", {"": 6}),
        Entry("openai-community/gpt2", {"": 12}),
        Entry("google-t5/t5-small", encoder_decoder(6)),
        Entry("openai/whisper-tiny", encoder_decoder(4)),
        Entry("google/vit-base-patch16-224", {"": 12}),
    )
}
