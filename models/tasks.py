"""Gives a Hugging Face model the flat, named inputs and outputs that ONNX exports usually have."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

Axes = dict[int, str]
Tensors = dict[str, Tensor]

# The example sizes all differ and exceed 1, so that no exporter takes two of them for one or fixes any.
BATCH, NEW_TOKENS, PAST_TOKENS, SOURCE_TOKENS = 2, 5, 7, 9

BATCH_AXIS = {0: "batch_size"}
TOKEN_AXES = {**BATCH_AXIS, 1: "sequence_length"}
TOTAL_AXES = {**BATCH_AXIS, 1: "total_sequence_length"}
SOURCE_AXES = {**BATCH_AXIS, 1: "encoder_sequence_length"}
PAST_AXES = {**BATCH_AXIS, 2: "past_sequence_length"}
PRESENT_AXES = {**BATCH_AXIS, 2: "total_sequence_length"}
SOURCE_CACHE_AXES = {**BATCH_AXIS, 2: "encoder_sequence_length"}


@dataclass
class Input:
    example: Tensor
    axes: Axes


class Task(torch.nn.Module):
    """A model, its inputs and outputs with their dynamic axes, and the call that leads from one to the other."""

    def __init__(
        self, model: Any, inputs: dict[str, Input], outputs: dict[str, Axes], call: Callable[[Tensors], list[Tensor]]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.call = model, inputs, outputs, call
        self.eval()

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.call(dict(zip(self.inputs, tensors, strict=True))))


def token_ids() -> Input:
    return Input(torch.arange(BATCH * NEW_TOKENS).view(BATCH, NEW_TOKENS), TOKEN_AXES)


def padding_mask(length: int, axes: Axes) -> Input:
    """Has real padding, since transformers leaves a mask of ones out of the trace."""
    mask = torch.ones(BATCH, length, dtype=torch.int64)
    mask[-1, -1] = 0
    return Input(mask, axes)


def cache_names(prefix: str, layers: int, part: str = "") -> list[str]:
    return [f"{prefix}.{layer}{part}.{kind}" for layer in range(layers) for kind in ("key", "value")]


def make_cache(tensors: Sequence[Tensor]) -> Any:
    cache = DynamicCache()
    for layer, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(key, value, layer)
    return cache


def cache_tensors(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def cache_inputs(model: Any, names: list[str], heads: int, head_size: int, length: int, axes: Axes) -> dict[str, Input]:
    return {name: Input(torch.zeros(BATCH, heads, length, head_size, dtype=model.dtype), axes) for name in names}


def encoder_task(model: Any, inputs: dict[str, Input], outputs: dict[str, Axes]) -> Task:
    def call(tensors: Tensors) -> list[Tensor]:
        result = model(**tensors)
        return [result[name] for name in outputs]

    return Task(model, inputs, outputs, call)


def text_encoder_task(model: Any, outputs: dict[str, Axes] | None = None) -> Task:
    """`outputs` are those of a task's head."""
    inputs = {"input_ids": token_ids(), "attention_mask": padding_mask(NEW_TOKENS, TOKEN_AXES)}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = Input(torch.zeros(BATCH, NEW_TOKENS, dtype=torch.int64), TOKEN_AXES)
    if outputs is None:
        outputs = {"last_hidden_state": TOKEN_AXES}
        if getattr(model, "pooler", None) is not None:
            outputs["pooler_output"] = BATCH_AXIS
    return encoder_task(model, inputs, outputs)


def signal_encoder_task(model: Any, name: str, shape: Sequence[int], output: str = "last_hidden_state") -> Task:
    """For images and sound: one float input, of which only the batch is dynamic."""
    signal = Input(torch.zeros(BATCH, *shape, dtype=model.dtype), BATCH_AXIS)
    return encoder_task(model, {name: signal}, {output: BATCH_AXIS})


def key_value_heads(config: Any) -> tuple[int, int]:
    """The number and the size of a decoder's cached heads."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "num_key_value_heads", None) or heads, size


def own_cache_inputs(model: Any, names: list[str]) -> dict[str, Input]:
    """What latent attention caches differs between families and releases, so a token is run to see it."""
    if not getattr(model.config, "kv_lora_rank", None):
        return cache_inputs(model, names, *key_value_heads(model.config), PAST_TOKENS, PAST_AXES)
    with torch.no_grad():
        seen = cache_tensors(model(torch.zeros(BATCH, 1, dtype=torch.int64), use_cache=True).past_key_values)
    return {
        name: Input(tensor.repeat(1, 1, PAST_TOKENS, 1), PAST_AXES) for name, tensor in zip(names, seen, strict=True)
    }


def decoder_task(model: Any, *, last_logits: bool = False) -> Task:
    layers = model.config.num_hidden_layers
    past_names = cache_names("past_key_values", layers)
    inputs = {"input_ids": token_ids(), "attention_mask": padding_mask(PAST_TOKENS + NEW_TOKENS, TOTAL_AXES)}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = Input(PAST_TOKENS + torch.arange(NEW_TOKENS).repeat(BATCH, 1), TOKEN_AXES)
    inputs |= own_cache_inputs(model, past_names)
    outputs = {"logits": BATCH_AXIS if last_logits else TOKEN_AXES}
    outputs |= dict.fromkeys(cache_names("present", layers), PRESENT_AXES)
    options = {"logits_to_keep": 1} if last_logits else {}

    def call(tensors: Tensors) -> list[Tensor]:
        past = make_cache([tensors.pop(name) for name in past_names])
        result = model(**tensors, past_key_values=past, use_cache=True, **options)
        return [result.logits, *cache_tensors(result.past_key_values)]

    return Task(model, inputs, outputs, call)


def seq2seq_decoder_task(model: Any, *, source_mask: bool, source_cache: bool) -> Task:
    """The decoder of an encoder-decoder model, with its cache.

    With `source_cache` the keys and values of the cross-attention are inputs too, as in every step but the first.
    """
    config = model.config
    layers = getattr(config, "num_decoder_layers", None) or config.decoder_layers
    heads = key_value_heads(config)
    own_names = cache_names("past_key_values", layers, ".decoder")
    source_names = cache_names("past_key_values", layers if source_cache else 0, ".encoder")
    states = torch.zeros(BATCH, SOURCE_TOKENS, config.d_model, dtype=model.dtype)
    inputs = {"input_ids": token_ids()}
    if source_mask:
        inputs["encoder_attention_mask"] = padding_mask(SOURCE_TOKENS, SOURCE_AXES)
    if not source_cache:
        inputs["encoder_hidden_states"] = Input(states, SOURCE_AXES)
    inputs |= cache_inputs(model, own_names, *heads, PAST_TOKENS, PAST_AXES)
    inputs |= cache_inputs(model, source_names, *heads, SOURCE_TOKENS, SOURCE_CACHE_AXES)
    outputs = {"logits": TOKEN_AXES} | dict.fromkeys(cache_names("present", layers, ".decoder"), PRESENT_AXES)

    def call(tensors: Tensors) -> list[Tensor]:
        own, source = ([tensors[name] for name in names] for names in (own_names, source_names))
        # Beside a cache, the model reads only the shape of the encoder's states.
        encoded = source[0].transpose(1, 2).flatten(2) if source_cache else tensors["encoder_hidden_states"]
        result = model(
            decoder_input_ids=tensors["input_ids"],
            attention_mask=tensors.get("encoder_attention_mask"),
            encoder_outputs=(encoded,),
            past_key_values=EncoderDecoderCache(make_cache(own), make_cache(source)),
            use_cache=True,
        )
        return [result.logits, *cache_tensors(result.past_key_values.self_attention_cache)]

    return Task(model, inputs, outputs, call)
