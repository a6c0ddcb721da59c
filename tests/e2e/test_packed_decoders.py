"""`run` computes a decoder's real tokens only. It fills the padding from a real token, which shows that it did."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from decoders import WIDTH, weight_named
from feeds import Step, assert_same_on_real_tokens, make_feed
from programs import DEMO_DECODER, run_bundled, run_stock

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])


def padding_repeats_a_real_token(values, real):
    return all((row[~flags] == row[flags][0]).all() for row, flags in zip(values, real, strict=True) if flags.any())


@pytest.mark.parametrize("past", [0, 4])
@pytest.mark.parametrize("padding", ["left", "right", "gaps", "empty"])
def test_a_fused_decoder_leaves_out_its_padding(padding, past, fused):
    feed = make_feed(DEMO_DECODER, Step(padding, past=past))
    results = run_bundled(fused(DEMO_DECODER), feed)
    assert_same_on_real_tokens(results, run_stock(DEMO_DECODER, feed), feed, 1e-4)
    assert padding_repeats_a_real_token(results["logits"], feed["attention_mask"][:, past:] != 0)


def published(path, head):
    """Two layers whose lengths come from the mask, as onnxruntime-genai's builder writes them."""

    def layer(n):
        return f"""q{n} = MatMul(x{n}, w_q{n}) k{n} = MatMul(x{n}, w_k{n})
            a{n}, keys{n}, values{n} = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
                q{n}, k{n}, x{n}, , , last, total)
            o{n} = MatMul(a{n}, w_o{n}) x{n + 1} = Add(o{n}, x{n})"""

    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[b,s,{WIDTH}] x0, int64[b,s] attention_mask) => (float[b,t,{WIDTH}] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] far = {{99}}, int64[1] end = {{-1}}, int64 second = {{1}}>
        {{ sums = ReduceSum<keepdims=0>(attention_mask, one) ends = Sub(sums, one) last = Cast<to=6>(ends)
           shape = Shape(attention_mask) slots = Gather(shape, second) total = Cast<to=6>(slots)
           {layer(0)} {layer(1)} {head} }}"""
    )
    names = sorted({name for node in model.graph.node for name in node.input if name.startswith("w_")})
    model.graph.initializer.extend(numpy_helper.from_array(weight_named(name) / 2, name) for name in names)
    onnx.save(model, path)
    return path


def feed_for(mask):
    return {"x0": np.random.default_rng(0).standard_normal((*mask.shape, WIDTH), np.float32), "attention_mask": mask}


def test_a_published_decoder_leaves_out_its_padding(tmp_path):
    path, feed = published(tmp_path / "model.onnx", "y = MatMul(x2, w_head)"), feed_for(MASK)
    results = run_bundled(path, feed)
    assert_same_on_real_tokens(results, run_stock(path, feed), feed, 1e-4)
    assert padding_repeats_a_real_token(results["y"], MASK != 0)


@pytest.mark.parametrize(
    "head",
    [
        "y = ReduceMean(x2, one)",
        "y = Slice(x2, end, far, one)",
        "y = Softmax<axis=1>(x2)",
        "turned = Transpose<perm=[0,2,1]>(x2) scores = MatMul(x2, turned) y = MatMul(scores, x2)",
    ],
)
def test_a_published_decoder_keeps_padding_that_is_read(head, tmp_path):
    path, feed = published(tmp_path / "model.onnx", head), feed_for(MASK)
    np.testing.assert_allclose(run_bundled(path, feed)["y"], run_stock(path, feed)["y"], rtol=1e-3, atol=1e-3)
