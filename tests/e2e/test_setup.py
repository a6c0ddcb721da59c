"""The scripts around the build: the check for missing packages, and the filler of benchmark weights."""

import os
import subprocess

import numpy as np
import onnx
import pytest

from models.fill import POOL_SIZE, fill
from programs import ROOT


def test_plain_make_names_a_missing_package(tmp_path):
    (tmp_path / "jansson.h").write_text("#error not installed\n")
    command = ["make", "--dry-run", f"CPPFLAGS=-I{tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True, text=True)
    assert done.returncode != 0
    assert "apt-get install libjansson-dev." in done.stderr


def test_filled_weights_have_their_spread_and_no_equal_rows(tmp_path):
    shape = (3 * POOL_SIZE // 1024, 1024)
    weight = onnx.TensorProto(
        name="weight", data_type=onnx.TensorProto.FLOAT16, dims=shape, data_location=onnx.TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value="weight.bin")
    weight.metadata_props.add(key="mean", value="1")
    weight.metadata_props.add(key="deviation", value="0.25")
    path = tmp_path / "model.onnx"
    path.write_bytes(onnx.ModelProto(graph=onnx.GraphProto(initializer=[weight])).SerializeToString())

    fill(path)

    values = onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).astype(np.float64)
    assert values.shape == shape
    assert (values.mean(), values.std()) == pytest.approx((1, 0.25), abs=0.01)
    assert len({row.tobytes() for row in values}) == len(values)
