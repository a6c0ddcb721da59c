"""Files as they are found in the wild."""

import os
import shutil
import stat

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from programs import DEMO_DECODER, DEMO_ENCODER, call_fuse, count_operators, run_bundled, run_stock
from small_models import FEED, WEIGHT, external_model, product_model, rewrite, save

PAGE_BYTES = 4096


def assert_gives_weight(source, result, expected=WEIGHT):
    """Both programs read the source rightly."""
    np.testing.assert_array_equal(run_bundled(source, FEED)["y"], expected)
    call_fuse(source, result)
    onnx.checker.check_model(result)
    np.testing.assert_array_equal(run_stock(result, FEED)["y"], expected)


def save_external(source, path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(onnx.load(source), path, save_as_external_data=True, **options)
    return path


def weights_of(path):
    return [(tensor.name, tensor.raw_data) for tensor in onnx.load(path).graph.initializer]


def test_a_hugging_face_cache(tmp_path):
    snapshot = tmp_path / "snapshots" / "revision"
    snapshot.mkdir(parents=True)
    for name, blob in [
        ("model.onnx", external_model(location="model.onnx_data")),
        ("model.onnx_data", WEIGHT.tobytes()),
    ]:
        save(blob, tmp_path / "blobs" / name[::-1])
        (snapshot / name).symlink_to(f"../../blobs/{name[::-1]}")
    blobs = {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}
    assert_gives_weight(snapshot / "model.onnx", tmp_path / "out.onnx")
    assert_gives_weight(snapshot / "model.onnx", snapshot / "model.onnx")
    assert {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()} == blobs


def test_a_link_to_the_model_alone(tmp_path):
    save(WEIGHT.tobytes(), tmp_path / "store" / "weights")
    (tmp_path / "link.onnx").symlink_to(save(external_model(location="weights"), tmp_path / "store" / "model.onnx"))
    assert_gives_weight(tmp_path / "link.onnx", tmp_path / "out.onnx")


@pytest.mark.parametrize("location", ["./sub/wéights", "sub\\wéights", ".\\sub\\wéights", "sub/../sub//wéights"])
def test_odd_paths_in_a_read_only_folder(tmp_path, location):
    folder = tmp_path / "my modèles"
    save(b"!" + WEIGHT.tobytes(), folder / "sub" / "wéights")
    source = save(external_model(location=location, offset=1), folder / "模型 1.onnx")
    folder.chmod(0o555)
    before = folder.stat().st_mtime_ns
    assert_gives_weight(source, tmp_path / "résultat 1.onnx")
    assert folder.stat().st_mtime_ns == before
    assert (tmp_path / "résultat 1.onnx.data").read_bytes() == WEIGHT.tobytes()


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_moved_and_aligned(tmp_path, fused, one_file):
    source = save_external(DEMO_DECODER, tmp_path / "in" / "model.onnx", all_tensors_to_one_file=one_file)
    call_fuse(source, tmp_path / "out.onnx")
    shutil.rmtree(source.parent)
    assert weights_of(tmp_path / "out.onnx") == weights_of(fused(DEMO_DECODER))
    tensors = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    places = [{entry.key: entry.value for entry in tensor.external_data} for tensor in tensors if tensor.external_data]
    assert {(place["location"], int(place["offset"]) % PAGE_BYTES) for place in places} == {("out.onnx.data", 0)}


@pytest.mark.parametrize("flags", [[], ["--external-data"], ["--dtype", "fp16"]])
def test_the_same_input_gives_the_same_bytes(tmp_path, flags):
    contents = []
    for _ in range(2):
        call_fuse(DEMO_ENCODER, tmp_path / "out.onnx", *flags)
        contents.append({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert contents[0] == contents[1]
    assert ("out.onnx.data" in contents[0]) == ("--external-data" in flags)


def test_the_output_may_be_the_input(tmp_path, fused):
    path = save_external(DEMO_DECODER, tmp_path / "model.onnx", location="model.onnx.data")
    path.chmod(0o640)
    call_fuse(path, path)
    assert weights_of(path) == weights_of(fused(DEMO_DECODER))
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def reverse_nodes(model):
    model.graph.node.reverse()


def spell_out_domain(model):
    for owner in (*model.opset_import, *model.graph.node):
        owner.domain = "ai.onnx"


def make_ancient(model):
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )


@pytest.mark.parametrize("change", [reverse_nodes, spell_out_domain, make_ancient])
def test_another_spelling_changes_nothing(tmp_path, fused, change):
    plain, encoder = product_model(), onnx.load(DEMO_ENCODER)
    change(plain)
    assert_gives_weight(save(plain, tmp_path / "plain.onnx"), tmp_path / "out.onnx")
    change(encoder)
    assert rewrite(encoder, tmp_path).graph.input == onnx.load(DEMO_ENCODER).graph.input
    assert count_operators(tmp_path / "out.onnx") == count_operators(fused(DEMO_ENCODER))


@pytest.mark.parametrize("find_indices", [np.flatnonzero, np.argwhere])
@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_weights(tmp_path, find_indices, as_node):
    dense = np.where(WEIGHT % 7 == 3, WEIGHT, 0)
    values, indices = numpy_helper.from_array(dense[dense != 0], "weight"), numpy_helper.from_array(find_indices(dense))
    sparse, model = helper.make_sparse_tensor(values, indices, dense.shape), product_model()
    model.graph.ClearField("initializer")
    if as_node:
        model.graph.node.append(helper.make_node("Constant", [], ["weight"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    assert_gives_weight(save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx", dense)


def test_a_newer_ir_version_is_fused_and_mentioned(tmp_path, fused):
    model = onnx.load(DEMO_ENCODER)
    model.ir_version = 99
    report = call_fuse(save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx").stdout
    assert "99" in report and "newer" in report
    assert onnx.load(tmp_path / "out.onnx").ir_version == 99
    assert count_operators(tmp_path / "out.onnx") == count_operators(fused(DEMO_ENCODER))


def test_a_newer_opset_passes_through_and_is_mentioned(tmp_path):
    model = product_model(opset=99)
    model.graph.node[1].op_type = "NotInventedYet"
    report = call_fuse(save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx").stdout
    assert "99" in report and "newer" in report
    assert onnx.load(tmp_path / "out.onnx") == model


def test_a_model_without_attention_is_written_back(tmp_path):
    done = call_fuse(save(product_model(), tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert "no attention" in done.stdout.lower()
    assert not done.stderr
    assert onnx.load(tmp_path / "out.onnx") == product_model()
