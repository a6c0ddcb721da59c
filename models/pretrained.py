"""Exports Hugging Face models to FOLDER/NAME[-PART]-EXPORTER/model.onnx, and prints each path.

A decoder gets mask, position and cache inputs. A text encoder keeps a head for classes, tags or answers.
An encoder-decoder model becomes three parts: encoder, decoder and decoder-with-past.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
    AutoModelForTokenClassification,
)

from models.catalogue import CATALOGUE, EXPORTERS, Entry, export_path
from models.exporters import export
from models.tasks import (
    BATCH_AXIS,
    TOKEN_AXES,
    Task,
    decoder_task,
    seq2seq_decoder_task,
    signal_encoder_task,
    text_encoder_task,
)

# A head that only served pretraining is left out, since such a model is used for its hidden states.
TEXT_HEADS = {
    "ForSequenceClassification": (AutoModelForSequenceClassification, {"logits": BATCH_AXIS}),
    "ForTokenClassification": (AutoModelForTokenClassification, {"logits": TOKEN_AXES}),
    "ForQuestionAnswering": (AutoModelForQuestionAnswering, {"start_logits": TOKEN_AXES, "end_logits": TOKEN_AXES}),
}


def image_task(model: Any, output: str) -> Task:
    config = model.config
    shape = (config.num_channels, config.image_size, config.image_size)
    return signal_encoder_task(model, "pixel_values", shape, output)


def speech_encoder_task(encoder: Any) -> Task:
    frames = encoder.config.max_source_positions * encoder.conv2.stride[0]
    return signal_encoder_task(encoder, "input_features", (encoder.config.num_mel_bins, frames))


def seq2seq_tasks(model: Any, *, speech: bool) -> dict[str, Task]:
    return {
        "encoder": (speech_encoder_task if speech else text_encoder_task)(model.get_encoder()),
        "decoder": seq2seq_decoder_task(model, source_mask=not speech, source_cache=False),
        "decoder-with-past": seq2seq_decoder_task(model, source_mask=not speech, source_cache=True),
    }


def load_tasks(repository: str) -> dict[str, Task]:
    def load(loader: Any) -> Any:
        torch.manual_seed(0)  # a layer that the checkpoint lacks, such as RoBERTa's pooler, gets random weights
        return loader.from_pretrained(repository, dtype=torch.float32)

    config = AutoConfig.from_pretrained(repository)
    architecture = (config.architectures or [""])[0]
    if config.is_encoder_decoder:
        speech = hasattr(config, "num_mel_bins")
        return seq2seq_tasks(load(AutoModelForSpeechSeq2Seq if speech else AutoModelForSeq2SeqLM), speech=speech)
    for ending, (loader, outputs) in TEXT_HEADS.items():
        if architecture.endswith(ending):
            return {"": text_encoder_task(load(loader), outputs)}
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return {"": decoder_task(load(AutoModelForCausalLM))}
    if architecture.endswith("ForImageClassification"):
        return {"": image_task(load(AutoModelForImageClassification), "logits")}
    if hasattr(config, "image_size"):
        return {"": image_task(load(AutoModel), "last_hidden_state")}
    return {"": text_encoder_task(load(AutoModel))}


def fetch_published(repository: str, folder: Path) -> None:
    path = export_path(folder, repository)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)
    print(path, flush=True)


def export_parts(repository: str, folder: Path, exporter: str) -> None:
    for part, task in load_tasks(repository).items():
        path = export_path(folder, repository, part, exporter)
        export(task, path, exporter)
        print(path, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help=f"a repository, a local folder, or one of {', '.join(CATALOGUE)}"
    )
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="default: %(default)s")
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo", help="default: %(default)s")
    args = parser.parse_args()
    for name in args.names:
        entry = CATALOGUE.get(name, Entry(name, {}))
        if entry.published:
            fetch_published(entry.repository, args.folder)
        else:
            export_parts(entry.repository, args.folder, args.exporter)


if __name__ == "__main__":
    main()
