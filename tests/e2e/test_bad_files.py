"""Each bad file gets one line from either program that names it and the cause, and nothing is lost."""

import gzip
import io
import lzma
import os
import pickle
import resource
import tarfile
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from programs import DEMO_ENCODER, call_fuse, call_run
from small_models import WEIGHT, declare, external_model, field, make_model, product_model, refusal, save

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"
WEB_PAGE = b"\xef\xbb\xbf\n<!DOCTYPE html><html>" + b"Not found " * 500
GRAPH, NODE, ATTRIBUTE, SUBGRAPH = 7, 1, 5, 6


def assert_refused(source, tmp_path, *words):
    result = save(b"earlier", tmp_path / "out" / "fused.onnx")
    for message in (refusal(call_fuse, source, result), refusal(call_run, source, "--device", "cpu")):
        assert str(source) in message
        assert all(word in message.replace(str(tmp_path), "") for word in words), message
    assert os.listdir(result.parent) == [result.name]
    assert result.read_bytes() == b"earlier"


def zipped(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "content")
    return file.getvalue()


def nested(levels):
    graph = b""
    for _ in range(levels):
        graph = field(NODE, field(ATTRIBUTE, field(SUBGRAPH, graph)))
    return field(GRAPH, graph)


def changed(change):
    model = product_model()
    change(model)
    return model


def with_weight(**fields):
    fields = {"name": "weight", "data_type": TensorProto.FLOAT, **fields}
    return changed(lambda model: model.graph.initializer[0].CopyFrom(TensorProto(**fields)))


def with_node(*arguments, **attributes):
    return changed(lambda model: model.graph.node.append(helper.make_node(*arguments, **attributes)))


def with_sparse(indices, dims):
    values = numpy_helper.from_array(np.ones(2, np.float32), "thin")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), dims)
    return changed(lambda model: model.graph.sparse_initializer.append(sparse))


def with_damage():
    content = bytearray(product_model().SerializeToString())
    content[8:] = bytes(len(content) - 8)
    return bytes(content)


BAD_FILES = {
    "empty": (b"", "empty"),
    "lfs_pointer": (LFS_POINTER, "Git LFS", "git lfs pull"),
    "web_page": (WEB_PAGE, "web page"),
    "json": (b'{"error": "Entry not found"}', "JSON"),
    "text": (b"Entry not found", "text"),
    "pytorch": (zipped("archive/data.pkl"), "PyTorch", "export"),
    "pickle": (pickle.dumps({}, protocol=2), "PyTorch"),
    "safetensors": (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors", "export"),
    "gguf": (b"GGUF\3\0\0\0", "GGUF"),
    "zip": (zipped("model.onnx"), "zip", "unpack"),
    "gzip": (gzip.compress(b"model"), "gzip", "unpack"),
    "xz": (lzma.compress(b"model"), "xz", "unpack"),
    "tar": (tarfile.TarInfo("model.onnx").tobuf(), "tar", "unpack"),
    "tensor": (numpy_helper.from_array(WEIGHT), "not an ONNX model"),
    "half_a_download": (product_model().SerializeToString()[:2000], "cut short", "2000 bytes"),
    "download_into_zeros": (with_damage(), "incomplete"),
    "two_files_joined": (product_model().SerializeToString() * 2, "2 main graphs"),
    "nested": (nested(3000), "nested too deep"),
    "too_many_nodes": (field(GRAPH, field(NODE, b"") * 1_000_001), "too many nodes", "1000000"),
    "no_graph": (changed(lambda model: model.ClearField("graph")), "no graph"),
    "no_opset": (changed(lambda model: model.ClearField("opset_import")), "opset"),
    "opset_zero": (product_model(opset=0), "opset 0"),
    "no_ir_version": (product_model(ir_version=0), "IR version"),
    "too_few_bytes": (with_weight(dims=[4], raw_data=b"123"), '"weight"', "is 3", "needs 16"),
    "too_many_values": (with_weight(dims=[1], float_data=[1, 2]), '"weight"', "is 2", "needs 1"),
    "no_values": (with_weight(dims=[2**40]), '"weight"', "is 0"),
    "negative_size": (with_weight(dims=[-1]), '"weight"', "negative"),
    "count_wraps": (with_weight(dims=[2**32, 2**32]), '"weight"', "too large"),
    "rank": (with_weight(dims=[1] * 9, float_data=[1]), '"weight"', "rank 9", "limit is 8"),
    "no_element_type": (with_weight(data_type=0), '"weight"', "element type"),
    "sparse_index": (with_sparse([[0, 1], [1, 4]], [4, 4]), '"thin"', "index 4"),
    "sparse_order": (with_sparse([3, 1], [4]), '"thin"', "ascending"),
    "sparse_terabyte": (with_sparse([1, 3], [2**40]), '"thin"', "too large"),
    "dangling": (with_node("Neg", ["nothing"], ["z"], "reader"), '"reader"', '"nothing"'),
    "dangling_output": (make_model([], [], [declare("y")]), "output", '"y"'),
    "defined_twice": (with_node("Neg", ["x"], ["y"]), '"y"', "twice"),
    "cycle": (with_node("Neg", ["z"], ["z"], "ouroboros"), "cycle", '"ouroboros"'),
    "empty_constant": (with_node("Constant", [], ["z"]), "Constant", '"z"'),
    "nul_in_a_name": (with_node("Neg", ["x"], ["y\0z"]), "NUL"),
    "escape_codes": (with_node("Neg", ["\x1b[2J\x9b\n"], ["z"]), '"?[2J???"'),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_model(tmp_path, name):
    content, *words = BAD_FILES[name]
    assert_refused(save(content, tmp_path / "in.onnx"), tmp_path, *words)


BAD_DATA = {
    "absent": ({"location": "gone"}, b"", '"gone"', "No such file"),
    "no_location": ({}, b"", "location"),
    "absolute": ({"location": "/weights"}, b"", "absolute"),
    "drive": ({"location": "C:\\weights"}, b"", "absolute"),
    "parent": ({"location": "../outside"}, b"", "outside the model's folder"),
    "parent_by_detour": ({"location": "sub\\..\\..\\outside"}, b"", "outside the model's folder"),
    "link_that_leads_out": ({"location": "link"}, b"", "outside the model's folder"),
    "folder": ({"location": "."}, b"", "is a folder"),
    "pipe": ({"location": "pipe"}, b"", "not a regular file"),
    "lfs_pointer": ({"location": "data"}, LFS_POINTER, '"data"', "Git LFS"),
    "web_page": ({"location": "data"}, WEB_PAGE, '"data"', "web page"),
    "cut_short": ({"location": "data"}, bytes(1000), '"data"', "4096", "1000"),
    "offset_wraps": ({"location": "data", "offset": 2**64 - 1}, bytes(4096), "offset"),
    "negative_offset": ({"location": "data", "offset": -1}, bytes(4096), '"-1"'),
    "wrong_length": ({"location": "data", "length": 8}, bytes(4096), "is 8", "needs 4096"),
}


@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_external_data(tmp_path, name):
    entries, content, *words = BAD_DATA[name]
    folder = save(content, tmp_path / "in" / "data").parent
    (folder / "link").symlink_to(save(WEIGHT.tobytes(), tmp_path / "outside"))
    os.mkfifo(folder / "pipe")
    assert_refused(save(external_model(**entries), folder / "model.onnx"), tmp_path, '"weight"', *words)


def test_a_missing_file(tmp_path):
    assert_refused(tmp_path / "absent.onnx", tmp_path, "No such file")


def test_a_folder_gets_a_suggestion(tmp_path):
    save(product_model(), tmp_path / "repository" / "onnx" / "model.onnx")
    assert_refused(tmp_path / "repository", tmp_path, "folder", "repository/onnx/model.onnx")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent/out.onnx", "does not exist"), (".", "folder"), ("pipe", "pipe"), ("x" * 300, "too long")],
)
def test_an_output_that_cannot_be_written(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    assert cause in refusal(call_fuse, DEMO_ENCODER, tmp_path / name).replace(str(tmp_path), "")
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_the_input_keeps_its_weights(tmp_path, name):
    weights = save(WEIGHT.tobytes() + b"and more", tmp_path / "model.onnx.data")
    source = save(external_model(location=weights.name), tmp_path / "renamed.onnx")
    assert "another output name" in refusal(call_fuse, source, tmp_path / name)
    assert weights.read_bytes().endswith(b"and more")


@pytest.mark.parametrize("flags", [[], ["--external-data"]])
def test_a_limit_on_file_size_leaves_the_earlier_output(tmp_path, flags):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    call_fuse(save(product_model(), tmp_path / "out.onnx"), tmp_path / "out.onnx", *flags)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "file size" in refusal(call_fuse, DEMO_ENCODER, tmp_path / "out.onnx", *flags, preexec_fn=limit)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
