"""Exports a task with either of PyTorch's two exporters."""

import io
from pathlib import Path
from typing import Any

import onnx
import torch

from models.tasks import Task

DEFAULT_OPSETS = {"dynamo": 18, "torchscript": 17}


def trace_with_dynamo(task: Task, opset: int, *, optimize: bool = True) -> Any:
    """Returns a torch.onnx.ONNXProgram."""
    return torch.onnx.export(
        task,
        ([spec.example for spec in task.inputs.values()],),
        input_names=list(task.inputs),
        output_names=list(task.outputs),
        dynamic_shapes=([spec.axes for spec in task.inputs.values()],),
        opset_version=opset,
        optimize=optimize,
        dynamo=True,
        verbose=False,
    )


def trace_with_torchscript(task: Task, opset: int) -> onnx.ModelProto:
    file = io.BytesIO()
    torch.onnx.export(
        task,
        ([spec.example for spec in task.inputs.values()],),
        file,
        input_names=list(task.inputs),
        output_names=list(task.outputs),
        dynamic_axes={name: spec.axes for name, spec in task.inputs.items()} | task.outputs,
        opset_version=opset,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


def strip_traces(model: onnx.ModelProto) -> None:
    """Drops the exporter's stack traces, which hold the paths of the machine that made the file."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def export(task: Task, path: Path, exporter: str, opset: int | None = None) -> None:
    """Writes one file, so the model must be smaller than 2 GB."""
    opset = opset or DEFAULT_OPSETS[exporter]
    with torch.no_grad():
        is_dynamo = exporter == "dynamo"
        model = trace_with_dynamo(task, opset).model_proto if is_dynamo else trace_with_torchscript(task, opset)
    strip_traces(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
