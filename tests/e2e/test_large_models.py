"""Large weights, which here are holes in files: zeros that take no room until they are written."""

import os
import pty

import onnx
import pytest
from onnx import TensorProto, helper

from models.deepen import DEMOS, deepen
from programs import DEMO_ENCODER, count_operators, peak_memory
from small_models import declare, field_header, make_model, point_outside, save

MEMORY_BOUND = 100_000_000
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9


def test_a_model_past_two_gigabytes_needs_no_flag(tmp_path):
    size = 2**31 + 4096
    model = make_model([helper.make_node("Gather", ["table", "i"], ["y"])], [], [declare("y", [], TensorProto.UINT8)])
    model.graph.input.append(declare("i", [], TensorProto.INT64))
    tensor = TensorProto(name="table", data_type=TensorProto.UINT8, dims=[size]).SerializeToString()
    tensor += field_header(RAW_DATA, size)
    graph = model.graph.SerializeToString() + field_header(INITIALIZER, len(tensor) + size) + tensor
    model.ClearField("graph")
    source = save(model.SerializeToString() + field_header(GRAPH, len(graph) + size) + graph, tmp_path / "in.onnx")
    with source.open("r+b") as file:
        file.seek(size - 3, os.SEEK_END)
        file.write(b"end")

    controller, terminal = pty.openpty()
    peak = peak_memory("onnx-fuse", source, tmp_path / "out.onnx", stderr=terminal, env={**os.environ, "TERM": "xterm"})
    onnx.checker.check_model(tmp_path / "out.onnx")
    with (tmp_path / "out.onnx.data").open("rb") as data:
        os.unlink(data.name)
        data.seek(size - 3)
        assert data.read() == b"end"
    assert peak < MEMORY_BOUND
    os.set_blocking(controller, False)
    assert b"%" in os.read(controller, 4096), "a progress bar on the terminal"


@pytest.mark.parametrize("flags", [[], ["--dtype", "fp16"]])
def test_weights_stream_through_fusing(tmp_path, flags):
    """The embedding table grows, and the pooler gets a wide layer after it that is stored transposed."""
    model, width, rows = onnx.load(DEMO_ENCODER), 64, 600_000
    graph = model.graph
    table = next(tensor for tensor in graph.initializer if "word_embeddings" in tensor.name)
    table.dims[0] = rows
    point_outside(table, location="zeros")
    point_outside(graph.initializer.add(name="wide", data_type=TensorProto.FLOAT, dims=[rows, width]), location="more")
    graph.node.append(helper.make_node("Transpose", ["wide"], ["turned"]))
    graph.node.append(helper.make_node("MatMul", [graph.output[-1].name, "turned"], ["scores"]))
    graph.output.append(declare("scores", [None, rows]))
    for name in ("zeros", "more"):
        os.truncate(save(b"", tmp_path / name), rows * width * 4)

    peak = peak_memory(
        "onnx-fuse", save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx", "--require", "attention", *flags
    )
    (tmp_path / "out.onnx.data").unlink()
    assert peak < MEMORY_BOUND


@pytest.mark.parametrize("demo", DEMOS)
def test_every_layer_of_a_deep_model_fuses(tmp_path, demo):
    layers = 200
    assert (
        peak_memory("onnx-fuse", save(deepen(demo, layers), tmp_path / "in.onnx"), tmp_path / "out.onnx") < MEMORY_BOUND
    )
    operators = count_operators(tmp_path / "out.onnx")
    assert operators["PackedAttention"] + operators["GroupQueryAttention"] == layers
