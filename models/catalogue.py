"""The pretrained models that the project is tested on. It imports no PyTorch, so tests can read it cheaply."""

from pathlib import Path
from typing import NamedTuple

EXPORTERS = ("dynamo", "torchscript")


class Entry(NamedTuple):
    repository: str
    kind: str
    layers: int

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def parts(self) -> dict[str, int]:
        """The files that the model is split into, with the number of attention blocks in each."""
        if self.kind.endswith("-to-text"):
            return {"encoder": self.layers, "decoder": 2 * self.layers, "decoder-with-past": 2 * self.layers}
        return {"": self.layers}

    def path(self, folder: Path, part: str = "", exporter: str = "") -> Path:
        return folder / "-".join(filter(None, (self.name, part, exporter))) / "model.onnx"


CATALOGUE = {
    entry.name: entry
    for entry in (
        Entry("Xenova/all-MiniLM-L6-v2", "published", 6),
        Entry("HuggingFaceTB/SmolLM2-135M-Instruct", "decoder", 30),
        Entry("google-bert/bert-base-uncased", "encoder", 12),
        Entry("FacebookAI/roberta-base", "encoder", 12),
        Entry("distilbert/distilbert-base-uncased", "encoder", 6),
        Entry("sentence-transformers/all-mpnet-base-v2", "encoder", 12),
        Entry("openai-community/gpt2", "decoder", 12),
        Entry("google-t5/t5-small", "text-to-text", 6),
        Entry("openai/whisper-tiny", "speech-to-text", 4),
        Entry("google/vit-base-patch16-224", "image", 12),
    )
}
