"""Exports models of BERT-base, Llama 3.2 1B and Llama 3 8B shape, with random weights, to FOLDER/NAME/model.onnx.

The export never touches the weights, so it needs little memory whatever the model's size.
"""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import torch
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig
from transformers.initialization import no_init_weights

from models.exporters import DEFAULT_OPSETS, strip_traces, trace_with_dynamo
from models.fill import Spread, fill
from models.tasks import Task, decoder_task, text_encoder_task
from models.weights import spreads

LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
LLAMA_3_ROTARY = {"rope_type": "default", "rope_theta": 500000.0}
LLAMA_3_2_ROTARY = LLAMA_3_ROTARY | {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CONFIGS = {
    "bert-base": BertConfig(),
    "llama-1b": LlamaConfig(
        **LLAMA,
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        max_position_embeddings=131072,
        rope_parameters=LLAMA_3_2_ROTARY,
    ),
    "llama-8b": LlamaConfig(
        **LLAMA,
        num_hidden_layers=32,
        hidden_size=4096,
        intermediate_size=14336,
        max_position_embeddings=8192,
        rope_parameters=LLAMA_3_ROTARY,
    ),
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def empty_task(config: Any, dtype: torch.dtype, all_logits: bool) -> Task:
    """The parameters are allocated but never written, so the system gives them no pages."""
    with no_init_weights():
        if isinstance(config, BertConfig):
            return text_encoder_task(AutoModel.from_config(config, dtype=dtype))
        return decoder_task(AutoModelForCausalLM.from_config(config, dtype=dtype), last_logits=not all_logits)


def trace_with_weights_as_inputs(task: Task) -> onnx.ModelProto:
    """The exporter's optimizer would read constant weights, so they become inputs before it runs."""
    with torch.no_grad():
        program = trace_with_dynamo(task, DEFAULT_OPSETS["dynamo"], optimize=False)
    graph = program.model.graph
    for name, _ in task.named_parameters():
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    program.optimize()
    model: onnx.ModelProto = program.model_proto
    return model


def external_weight(value: onnx.ValueInfoProto, spread: Spread, location: str) -> onnx.TensorProto:
    tensor_type = value.type.tensor_type
    dims = [dim.dim_value for dim in tensor_type.shape.dim]
    weight = onnx.TensorProto(
        name=value.name, data_type=tensor_type.elem_type, dims=dims, data_location=onnx.TensorProto.EXTERNAL
    )
    length = math.prod(dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
    for key, text in (("location", location), ("offset", "0"), ("length", str(length))):
        weight.external_data.add(key=key, value=text)
    for key, number in spread._asdict().items():
        weight.metadata_props.add(key=key, value=str(number))
    return weight


def make_weights_external(graph: onnx.GraphProto, weights: dict[str, Spread]) -> None:
    """Turns the inputs back into initializers, and folds their Transpose as the exporter does for real weights.

    Each gets a file of its own, since threads that write to one file wait for one another.
    """
    values = {value.name: value for value in (*graph.input, *graph.value_info)}
    readers = Counter(name for node in graph.node for name in node.input)
    transposes = {node.input[0]: node for node in graph.node if node.op_type == "Transpose"}
    for index, (name, spread) in enumerate(weights.items()):
        folds = name in transposes and readers[name] == 1
        stored = transposes[name].output[0] if folds else name
        graph.initializer.append(external_weight(values[stored], spread, f"weight_{index}.bin"))
        graph.input.remove(values[name])
        if folds:
            graph.node.remove(transposes[name])


def export_graph(task: Task, path: Path) -> None:
    model = trace_with_weights_as_inputs(task)
    strip_traces(model)
    make_weights_external(model.graph, {name: spread for name, _, spread in spreads(task)})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CONFIGS, metavar="NAME", help=", ".join(CONFIGS))
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--all-logits", action="store_true", help="logits for every position, not only the last")
    parser.add_argument("--no-weights", action="store_true", help="write the graph alone; models.fill adds the rest")
    args = parser.parse_args()
    for name in args.names:
        path = args.folder / name / "model.onnx"
        export_graph(empty_task(CONFIGS[name], DTYPES[args.dtype], args.all_logits), path)
        if not args.no_weights:
            fill(path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
