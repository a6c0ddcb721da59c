"""Exports the two small models of models/demo: a Llama with a cache and a BERT, both with random weights."""

import argparse
from pathlib import Path

from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

from models.exporters import export
from models.tasks import decoder_task, text_encoder_task
from models.weights import randomize

SHAPE = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "demo")
    folder = parser.parse_args().folder

    decoder = LlamaForCausalLM(LlamaConfig(**SHAPE, num_attention_heads=4, num_key_value_heads=2, head_dim=32))
    randomize(decoder)
    export(decoder_task(decoder), folder / "decoder.onnx", "dynamo")

    encoder = BertModel(BertConfig(**SHAPE, num_attention_heads=2))
    randomize(encoder)
    export(text_encoder_task(encoder), folder / "encoder.onnx", "torchscript", opset=14)


if __name__ == "__main__":
    main()
