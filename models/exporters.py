"""Exports a task with either of PyTorch's two exporters."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch

from models.tasks import Task

DEFAULT_OPSETS = {"dynamo": 18, "torchscript": 17}
# Half of what protobuf allows in one file, since an exporter may store a tied weight twice.
LARGEST_INLINE_WEIGHTS = 1 << 30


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
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.onnx"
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
        return onnx.load(file)


def strip_traces(model: onnx.ModelProto) -> None:
    """Drops the exporter's stack traces, which hold the paths of the machine that made the file."""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def export(task: Task, path: Path, exporter: str, opset: int | None = None) -> None:
    opset = opset or DEFAULT_OPSETS[exporter]
    with torch.no_grad():
        is_dynamo = exporter == "dynamo"
        model = trace_with_dynamo(task, opset).model_proto if is_dynamo else trace_with_torchscript(task, opset)
    strip_traces(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(path.name + ".data")
    data.unlink(missing_ok=True)
    is_large = sum(parameter.nbytes for parameter in task.parameters()) > LARGEST_INLINE_WEIGHTS
    onnx.save(model, path, save_as_external_data=is_large, location=data.name)
