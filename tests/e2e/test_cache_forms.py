"""GroupQueryAttention on padded chunks, on a cache of the window's size, and on another layer's cache."""

import numpy as np
import pytest
from single_nodes import Case, floats, ints

from programs import BAD_INPUT, call_run, run_bundled, write_inputs

HEADS, KV_HEADS, SIZE, WINDOW = 4, 2, 16, 5
COUNTS_INPUT = 16


def attention(new, capacity, totals, counts=None, keys=None, bound=None, **options):
    batch, angles = len(totals), floats(60, SIZE // 2)
    kv = [floats(batch, new if keys is None else keys, KV_HEADS * SIZE, seed=seed) for seed in (1, 2)]
    cache = [floats(batch, KV_HEADS, capacity, SIZE, seed=seed) for seed in (3, 4)]
    inputs = [floats(batch, new, HEADS * SIZE), *kv, *cache, ints(*totals) - 1, np.int32(bound or max(totals))]
    inputs += [np.cos(angles), np.sin(angles)]
    inputs += [*[None] * (COUNTS_INPUT - len(inputs)), ints(*counts)] if counts else []
    options |= {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
    return Case("GroupQueryAttention", *inputs, outputs="ykv", **options)


def sliding(*arguments, **options):
    return attention(*arguments, sliding_window_cache=1, local_window_size=WINDOW, **options)


# each with how many queries and how many slots of each row are specified
CASES = {
    "chunks": (attention(4, 12, [9, 2, 7], [4, 2, 0]), [4, 2, 0], [9, 2, 7]),
    "chunks under a loose bound": (attention(4, 12, [6, 3], [1, 3], bound=12), [1, 3], [6, 3]),
    "a chunk that ends where a first prompt would": (attention(4, 12, [4], [2]), [2], [4]),
    "window, short prompts": (sliding(4, WINDOW, [4, 4]), [4, 4], [4, 4]),
    "window, long prompts": (sliding(13, WINDOW, [13, 8, 3], [13, 8, 3]), [13, 8, 3], [5, 5, 3]),
    "window, decode": (sliding(1, WINDOW, [30, 4, 6]), [1, 1, 1], [5, 4, 5]),
    "window with slack": (sliding(1, 8, [9, 12, 13, 8]), [1] * 4, [5, 8, 5, 8]),
    "window, continuation": (sliding(7, 8, [18]), [7], [6]),
    "window and chunks": (sliding(3, WINDOW, [20, 2, 9], [2, 2, 0]), [2, 2, 0], [5, 2, 5]),
    "no keys, prompt": (attention(6, 6, [6, 6], keys=0), [6, 6], [6, 6]),
    "no keys, decode": (attention(1, 9, [9, 4], keys=0, local_window_size=WINDOW), [1, 1], [9, 4]),
    "no keys, continuation": (attention(3, 11, [8], keys=0), [3], [8]),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, tmp_path):
    (case, queries, slots), path = CASES[name], tmp_path / "case.onnx"
    expected, found = case.run_stock(tmp_path), run_bundled(path, case.save(path, case.values))
    assert {key: value.shape for key, value in found.items()} == {key: value.shape for key, value in expected.items()}
    assert all(np.isfinite(value).all() for value in found.values())
    for row, (real, held) in enumerate(zip(queries, slots, strict=True)):
        for key, part in (("y", np.s_[row, :real]), ("k", np.s_[row, :, :held]), ("v", np.s_[row, :, :held])):
            np.testing.assert_allclose(found[key][part], expected[key][part], atol=1e-4, err_msg=f"{key}, row {row}")


@pytest.mark.parametrize(
    "case, cause",
    [
        (attention(4, 12, [9], [5]), "5 new tokens"),
        (attention(4, 3, [9], [1]), "total_sequence_length is 12"),
        (attention(1, 4, [4], sliding_window_cache=1), "need a local_window_size"),
    ],
)
def test_lengths_that_do_not_fit_are_named(case, cause, tmp_path):
    inputs = write_inputs(tmp_path / "inputs", case.save(tmp_path / "case.onnx", case.values))
    assert cause in call_run(tmp_path / "case.onnx", "--inputs", inputs, status=BAD_INPUT).stderr
