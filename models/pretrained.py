"""Downloads pretrained models from Hugging Face and exports each part to FOLDER/NAME[-PART]-EXPORTER/model.onnx."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from models.catalogue import CATALOGUE, EXPORTERS, Entry
from models.exporters import export
from models.tasks import Task, decoder_task, seq2seq_decoder_task, signal_encoder_task, text_encoder_task


def image_task(model: Any) -> Task:
    config = model.config
    shape = (config.num_channels, config.image_size, config.image_size)
    return signal_encoder_task(model, "pixel_values", shape, output="logits")


def speech_encoder_task(model: Any) -> Task:
    encoder = model.get_encoder()
    frames = model.config.max_source_positions * encoder.conv2.stride[0]
    return signal_encoder_task(encoder, "input_features", (model.config.num_mel_bins, frames))


def seq2seq_tasks(model: Any, encoder: Task) -> list[Task]:
    masked = "attention_mask" in encoder.inputs
    return [encoder, *(seq2seq_decoder_task(model, source_mask=masked, source_cache=flag) for flag in (False, True))]


# For each kind of model: the class that loads it, and its tasks in the order of the catalogue's parts.
KINDS: dict[str, tuple[Any, Callable[[Any], list[Task]]]] = {
    "encoder": (AutoModel, lambda model: [text_encoder_task(model)]),
    "decoder": (AutoModelForCausalLM, lambda model: [decoder_task(model)]),
    "image": (AutoModelForImageClassification, lambda model: [image_task(model)]),
    "text-to-text": (AutoModelForSeq2SeqLM, lambda model: seq2seq_tasks(model, text_encoder_task(model.get_encoder()))),
    "speech-to-text": (AutoModelForSpeechSeq2Seq, lambda model: seq2seq_tasks(model, speech_encoder_task(model))),
}


def fetch_published(entry: Entry, folder: Path) -> None:
    path = entry.path(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(entry.repository, "onnx/model.onnx"), path)
    print(path, flush=True)


def export_parts(entry: Entry, folder: Path, exporters: list[str]) -> None:
    loader, make_tasks = KINDS[entry.kind]
    torch.manual_seed(0)  # a layer that the checkpoint lacks, such as RoBERTa's pooler, gets random weights
    model = loader.from_pretrained(entry.repository, dtype="float32")
    for part, task in zip(entry.parts, make_tasks(model), strict=True):
        for exporter in exporters:
            path = entry.path(folder, part, exporter)
            export(task, path, exporter)
            print(path, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CATALOGUE, metavar="NAME", help=", ".join(CATALOGUE))
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--exporter", action="append", choices=EXPORTERS, help="both by default")
    args = parser.parse_args()
    for name in args.names:
        entry = CATALOGUE[name]
        if entry.kind == "published":
            fetch_published(entry, args.folder)
        else:
            export_parts(entry, args.folder, args.exporter or list(EXPORTERS))


if __name__ == "__main__":
    main()
