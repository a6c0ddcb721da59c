"""onnx-run's --inputs and --outputs."""

import io
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from programs import call_run, read_outputs
from small_models import declare, make_model, refusal, save

VALUES = np.arange(24).reshape(2, 3, 4)


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def echo_arguments(tmp_path, dtype, files, names=("x", "y")):
    """The arguments that run an Identity on a folder with these files."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs, outputs = ([declare(name, None, element_type)] for name in names)
    model = save(
        make_model([helper.make_node("Identity", names[:1], names[1:])], inputs, outputs), tmp_path / "echo.onnx"
    )
    (tmp_path / "in").mkdir()
    for name, content in files.items():
        save(content, tmp_path / "in" / name)
    return model, "--device", "cpu", "--inputs", tmp_path / "in", "--outputs", tmp_path / "new" / "out"


def echo(tmp_path, dtype, content):
    call_run(*echo_arguments(tmp_path, dtype, {"x.npy": content}))
    return (tmp_path / "new" / "out" / "y.npy").read_bytes()


@pytest.mark.parametrize("code", ["?", "i1", "u2", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("byte_order", "order", "version"), [("<", "C", 1), (">", "C", 2), ("<", "F", 3), (">", "F", 1)]
)
def test_every_layout_gives_the_same_array(tmp_path, code, byte_order, order, version):
    content = npy_bytes(VALUES.astype(byte_order + code, order=order), (version, 0))
    np.testing.assert_array_equal(np.load(io.BytesIO(echo(tmp_path, code, content))), VALUES.astype(code), strict=True)


@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3)])
def test_unusual_shapes(tmp_path, shape):
    array = np.ones(shape, np.float32)
    np.testing.assert_array_equal(np.load(io.BytesIO(echo(tmp_path, "f4", npy_bytes(array)))), array, strict=True)


@pytest.mark.parametrize(("given", "declared"), [("i4", "i8"), ("i8", "i4"), ("u1", "i8"), ("u8", "i8")])
def test_integers_are_converted_when_they_fit(tmp_path, given, declared):
    result = np.load(io.BytesIO(echo(tmp_path, declared, npy_bytes(VALUES.astype(given)))))
    np.testing.assert_array_equal(result, VALUES.astype(declared), strict=True)


def test_names_that_no_file_can_have(tmp_path):
    call_run(*echo_arguments(tmp_path, "i8", {"_in_x.npy": npy_bytes(VALUES)}, ("/in/x", "../../y")))
    assert os.listdir(tmp_path / "new" / "out") == ["_._.._y.npy"]


def test_a_tensor_without_a_name_goes_by_its_number(tmp_path):
    listed = helper.make_tensor("", onnx.TensorProto.INT64, VALUES.shape, VALUES)
    call_run(*echo_arguments(tmp_path, "i8", {"input_0.pb": listed, "output_0.pb": b"not read"}))
    np.testing.assert_array_equal(read_outputs(tmp_path / "new" / "out")["y"], VALUES)


NAMED = numpy_helper.from_array(VALUES, "x")
BAD_FOLDERS = {
    "empty": ({}, '"x.npy"'),
    "too_large": ({"x.npy": npy_bytes(np.int64([1, 2**31]))}, "x.npy", "int32", "2147483648"),
    "sign_lost": ({"x.npy": npy_bytes(np.uint64([2**64 - 1]))}, "x.npy", "cannot hold"),
    "cut_in_the_data": ({"x.npy": npy_bytes(VALUES)[:-1]}, "x.npy", "cut short"),
    "cut_in_the_header": ({"x.npy": npy_bytes(VALUES)[:20]}, "x.npy", "cut short"),
    "ragged": ({"x.npy": npy_bytes(np.array([[1], [2, 3]], object))}, "x.npy", "Python objects"),
    "strings": ({"x.npy": npy_bytes(np.array(["text"]))}, "x.npy", "U4"),
    "records": ({"x.npy": npy_bytes(np.zeros(1, "i4,f4"))}, "x.npy", "records"),
    "npz": ({"x.npy": b"PK\3\4" + bytes(30)}, "x.npy", "zip"),
    "cut_tensor": ({"input_0.pb": NAMED.SerializeToString()[:-1]}, "input_0.pb", "cut short"),
    "given_twice": ({"input_0.pb": NAMED, "input_1.pb": NAMED}, "input_0.pb", "input_1.pb"),
    "no_such_number": ({"input_1.pb": numpy_helper.from_array(VALUES)}, "input_1.pb", "no name"),
}


@pytest.mark.parametrize("name", BAD_FOLDERS)
def test_a_bad_folder(tmp_path, name):
    files, *words = BAD_FOLDERS[name]
    message = refusal(call_run, *echo_arguments(tmp_path, "i4", files))
    assert all(word in message for word in words), message
