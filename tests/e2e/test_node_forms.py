"""Where ONNX Runtime runs a form of one of our operators, so do we. NODE_FORMS=N tries N random forms of each."""

import os
import re
from collections import defaultdict

import numpy as np
import onnx
import pytest
from node_forms import Stock, bent, difference, fault_in, form, microsoft, own_seeds, pick, standard_seeds
from single_nodes import floats, ints

from programs import call_fuse

FORMS_OF_EACH = int(os.environ.get("NODE_FORMS", "6"))
EVERY_INPUT = 99


def longs(*values):
    return np.array(values, np.int64)


def lstm(*activations, **attributes):
    attributes |= {"activations": list(activations)} if activations else {}
    weights = floats(2, 20, 3) / 3, floats(2, 20, 5) / 3, floats(2, 40) / 3
    return form("LSTM", floats(4, 2, 3), *weights, outputs=3, hidden_size=5, direction="bidirectional", **attributes)


X, PLACES, TABLES = floats(2, 3, 16), np.arange(6).reshape(2, 3), (floats(9, 4), floats(9, 4, seed=1))
IMAGE = floats(1, 2, 5, 4)
STEP = floats(2, 1, 64), None, None, *[floats(2, 1, 4, 16)] * 2, ints(4, 4), np.int32(5), *[floats(9, 8)] * 2
GROUPS = {"outputs": 3, "num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
FORMS = {
    "signal without parts": form("STFT", floats(2, 20), np.int64(3), floats(8), np.int64(8)),
    "window as a column": form("STFT", floats(2, 20, 1), np.int64(3), floats(8, 1)),
    "tables for whole heads": microsoft("RotaryEmbedding", X, PLACES, *TABLES, num_heads=2, rotary_embedding_dim=4),
    "packed batching": microsoft("RotaryEmbedding", X, PLACES, *TABLES, is_packed_batching=1),
    "spare positions": microsoft("GroupQueryAttention", *STEP, PLACES, **GROUPS),
    "negative softcap": microsoft("GroupQueryAttention", *STEP, softcap=-1.0, **GROUPS),
    "no cache to share": microsoft("Attention", X, floats(16, 48) / 4, num_heads=2, past_present_share_buffer=1),
    "scale of each token": form("SimplifiedLayerNormalization", floats(2, 4, 4), floats(4, 1)),
    "one scale": form("SimplifiedLayerNormalization", X, np.float32(2)),
    "scales as a column": form("GroupNormalization", IMAGE, floats(2, 1), floats(1), num_groups=2),
    "axis reduced twice": form("ReduceSum", X, longs(0, 0, 2)),
    "axis of a scalar": form("ReduceL1", np.float32(-2), longs(-1)),
    "mean of nothing": form("ReduceMean", floats(2, 0), longs(1)),
    "axis squeezed twice": form("Squeeze", floats(1, 3), longs(0, -2)),
    "empty part that does not fit": form("Concat", floats(1, 0, 5), X, axis=1),
    "slope larger than the input": form("PRelu", floats(1, 16), X),
    "infinities and no bound": form("Clip", np.float32([np.inf, -np.inf, 1]), np.float32(np.nan)),
    "scalar searched": form("NonZero", np.float32(2)),
    "no lane to search": form("ArgMax", floats(0, 0), axis=1),
    "condition as a row": form("Compress", floats(6), floats(1, 5) > 0),
    "one batch for all tuples": form("GatherND", X[:1], PLACES[..., None] % 3, batch_dims=1),
    "blank auto_pad": form("Conv", IMAGE, floats(3, 2, 2, 2), auto_pad=""),
    "no region": form(
        "Resize", IMAGE, None, np.float32([1, 1, 2, 2]), coordinate_transformation_mode="tf_crop_and_resize"
    ),
    "experimental operator": form("ThresholdedRelu", X, opset=8),
    "coupled gates": lstm(input_forget=1),
    "activations": lstm("HardSigmoid", "Relu", "Softsign", "Sigmoid", "Elu", "LeakyRelu"),
    "activations with parameters": lstm(
        *("Sigmoid", "ScaledTanh", "Affine", "Sigmoid", "ThresholdedRelu", "Softplus"),
        activation_alpha=[0.5, 0.7, 0.1],
        activation_beta=[2.0, 0.3],
    ),
}


@pytest.fixture(scope="module")
def stock():
    process = Stock()
    yield process
    process.close()


@pytest.mark.parametrize("name", FORMS)
def test_an_odd_form_gives_onnx_runtimes_result(name, stock, tmp_path):
    assert fault_in(FORMS[name], EVERY_INPUT, stock, tmp_path) is None
    assert not fault_in(FORMS[name], 1, stock, tmp_path)


@pytest.mark.parametrize(
    "node",
    [
        form("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
        form("Upsample", IMAGE, np.float32([1, 1, 2, 1.5]), opset=9, mode="linear"),
        form("Resize", IMAGE, np.float32([1, 1, 2.5, 1.5]), opset=10),
        form("Resize", IMAGE, np.float32([1, 1, 0.6, 0.8]), opset=10),
    ],
    ids=str,
)
def test_an_old_resize_keeps_its_meaning_in_a_new_opset(node, stock, tmp_path):
    model, feed = node.model(1)
    model.graph.node.append(onnx.helper.make_node("MatMul", ["y0", "weight"], ["product"]))
    width = stock.run(*node.model(1))[0].shape[-1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(width, dtype=np.float32), "weight"))
    model.graph.output[0].name = "product"
    onnx.save(model, tmp_path / "in.onnx")
    call_fuse(tmp_path / "in.onnx", tmp_path / "out.onnx", "--dtype", "fp16")
    result = onnx.load(tmp_path / "out.onnx")
    assert result.opset_import[0].version > node.opset
    np.testing.assert_allclose(stock.run(result, feed), stock.run(model, feed), atol=5e-3)


def test_a_wrong_result_is_seen():
    assert difference([X * 1.01], [X]) and difference([X[:1]], [X]) and not difference([X], [X])


def is_excused(node, fault):
    """The gaps that docs/operators.md lists, and forms whose result ONNX Runtime leaves to chance."""
    op, options = node.op_type, node.attributes
    is_empty = any(x is not None and x.size == 0 for x in node.inputs)
    if fault.startswith("not fused"):
        return False
    if fault.startswith("refused"):
        is_gap = re.search(r"only 0 and 1|training mode|not implement|is out of range for pads|p must be 1", fault)
        is_unchecked = op in {"Attention", "GroupQueryAttention", "GatherND", "ArgMax", "ArgMin"} or "Skip" in op
        return is_gap or is_empty or is_unchecked or "Quantize" in op
    return (
        op in {"Cast", "CastLike"}  # of NaN and what is out of range
        or (op == "Dropout" and node.opset < 12 and "output 1" in fault)
        or (op == "TopK" and options.get("sorted", 1) != 1)
        or (op == "Celu" and options.get("alpha") == 0)
        or (op.endswith("Pool") and "dilations" in options and "auto_pad" in options)
        or (op.startswith("Scatter") and options.get("reduction") == b"mean")
        or (op == "RotaryEmbedding" and options.get("rotary_embedding_dim", 0) % 2)
        or (op == "Attention" and options.get("qk_matmul_output_mode") == 2 and "output 0" not in fault)
        or (op == "MultiHeadAttention" and not all(node.outputs))
        or (re.search("Quant|Integer|QLinear", op) and is_empty)
    )


def test_random_forms_give_onnx_runtimes_result(stock, tmp_path):
    seeds = defaultdict(list)
    for seed in [*standard_seeds(), *own_seeds()]:
        seeds[seed.domain + seed.op_type].append(seed)
    faults, agreements = [], 0
    for name, choices in seeds.items():
        rng = np.random.default_rng(list(name.encode()))
        for _ in range(FORMS_OF_EACH):
            node = bent(rng, pick(rng, choices))
            fault = fault_in(node, pick(rng, [1, EVERY_INPUT]), stock, tmp_path) if node.inputs else False
            agreements += fault is None
            if fault and not is_excused(node, fault):
                faults.append(f"{node}: {fault}")
    assert not faults, "\n".join(faults)
    assert agreements > len(seeds) * FORMS_OF_EACH / 3
