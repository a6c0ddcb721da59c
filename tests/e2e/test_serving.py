"""What a long-lived process does to its sessions."""

import ctypes
import multiprocessing
import shutil

import numpy as np
import pytest
from onnx import TensorProto

from feeds import Step, make_feed
from oddities import without_attention
from programs import BUILD, DEMO_ENCODER

ctypes.CDLL(BUILD / "lib" / "libonnxfuse.so.0")  # the package then finds it by its name

import onnx_fuse  # noqa: E402

FEED = make_feed(DEMO_ENCODER, Step("right"))


def open_on_cpu(path):
    return onnx_fuse.InferenceSession(path, device="cpu", threads=3)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("kept_share", [0, 1])
def test_a_file_overwritten_in_place_is_an_error(tmp_path, external, kept_share):
    onnx_fuse.fuse(DEMO_ENCODER, tmp_path / "model.onnx", external_data=external)
    session = open_on_cpu(tmp_path / "model.onnx")
    session.run(None, FEED)
    weights = tmp_path / ("model.onnx.data" if external else "model.onnx")
    weights.write_bytes(bytes(weights.stat().st_size * kept_share))
    with pytest.raises(onnx_fuse.Error, match=f"{weights.name} was overwritten"):
        session.run(None, FEED)


def test_a_file_replaced_by_another_keeps_its_answers(tmp_path):
    path = shutil.copy(DEMO_ENCODER, tmp_path / "model.onnx")
    session = open_on_cpu(path)
    expected = session.run(None, FEED)
    onnx_fuse.fuse(DEMO_ENCODER, path, dtype="fp16")
    np.testing.assert_array_equal(session.run(None, FEED)[0], expected[0])


def test_a_warm_up_and_a_trim_change_no_answer():
    session = open_on_cpu(DEMO_ENCODER)
    expected = session.run(None, FEED)
    session.warm_up(FEED)
    assert session.trim() == 0
    np.testing.assert_array_equal(session.run(None, FEED)[0], expected[0])
    with pytest.raises(onnx_fuse.InputError, match="missing"):
        session.warm_up({})


def test_a_large_output_is_reused_only_once_no_view_of_it_is_left(tmp_path):
    session = open_on_cpu(without_attention(tmp_path, TensorProto.FLOAT))

    def run(value):
        return session.run(None, {"x": np.full(1 << 20, value, np.float32)})[0]

    view = run(1).reshape(2, -1)[0, ::2]
    address = view.ctypes.data
    others = [run(2), run(3)]
    assert (view == 1).all() and (others[0] == 2).all()
    del view
    again = run(4)
    assert again.ctypes.data == address and (again == 4).all() and again.flags.writeable


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_child_uses_and_replaces_a_session():
    sessions = [open_on_cpu(DEMO_ENCODER) for _ in range(2)]
    feed = {name: np.tile(value, (16, 1)) for name, value in FEED.items()}
    expected = [session.run(None, feed)[0] for session in sessions]

    def work():
        sessions[0] = open_on_cpu(DEMO_ENCODER)
        while sessions:
            np.testing.assert_array_equal(sessions.pop().run(None, feed)[0], expected[0])

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
