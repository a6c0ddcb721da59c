"""Products, norms and activations, at sizes that leave ragged tiles."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from single_nodes import Case, floats, ints


def standard(op_type, *inputs, **options):
    return Case(op_type, *inputs, domain="", **options)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def nibbles(name, *shape):
    return (codes(*shape) % 16).astype(helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name)))


def blocks(bits, zero_points=None, *rest, depth=300, columns=37, size=32):
    count = -(-depth // size)
    weights = codes(columns, count, size * bits // 8), floats(columns * count) / 2**bits
    options = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    return Case("MatMulNBits", floats(2, 5, depth) / 4, *weights, zero_points, *rest, **options)


def coded(*shape, scale=0.021, zero=120):
    return codes(*shape), np.float32(scale), np.uint8(zero)


RESULT = np.float32(0.0413), np.uint8(117)
X, SKIP, GAMMA, BETA, BIAS = floats(3, 50, 75), floats(3, 50, 75, seed=1), *(floats(75, seed=s) for s in range(3))
IDS = ints(*range(12)).reshape(2, 6)
TABLES = floats(20, 75), floats(9, 75), floats(2, 75)
CASES = {
    "product": standard("MatMul", floats(3, 67, 300) / 8, floats(300, 531)),
    "product by a vector": standard("MatMul", floats(2, 3, 9), floats(9)),
    "vector by matrices": standard("MatMul", floats(9), floats(4, 9, 5)),
    "broadcast batches": standard("MatMul", floats(2, 1, 13, 40), floats(3, 40, 21)),
    "large batches": standard("MatMul", floats(3, 300, 270) / 8, floats(3, 270, 290)),
    "no depth": standard("MatMul", floats(3, 0), floats(0, 5)),
    "gemm with a bias": standard("Gemm", floats(40, 19), floats(50, 40), floats(50), transA=1, transB=1),
    "gemm, scaled": standard("Gemm", floats(19, 40), floats(40, 50), alpha=0.5),
    "gemm with a matrix added": standard("Gemm", floats(19, 40), floats(40, 50), floats(19, 1), beta=2.0),
    "fused product": Case("FusedMatMul", floats(3, 270, 300) / 4, floats(3, 290, 270), transA=1, transB=1, alpha=0.25),
    "fused product, batch inside": Case(
        "FusedMatMul", floats(7, 2, 3, 5), floats(6, 2, 3, 5), transBatchA=1, transBatchB=1, transB=1
    ),
    "fused gemm": Case(
        "FusedGemm", floats(4, 9), floats(9, 5), floats(5), activation="LeakyRelu", activation_alpha=0.2
    ),
    "4 bits": blocks(4),
    "4 bits, zero points and bias": blocks(4, codes(37 * 3), None, floats(37), size=64),
    "4 bits, float zero points": blocks(4, floats(370) + 8),
    "8 bits": blocks(8, codes(370)),
    "integers": standard("MatMulInteger", codes(2, 9, 700), codes(700, 45), np.uint8(3), codes(45)),
    "integers beyond a float's precision": standard(
        "MatMulInteger", np.full((2, 999), 255, np.uint8), np.full((999, 3), 255, np.uint8)
    ),
    "integers to floats": Case(
        "MatMulIntegerToFloat",
        *(codes(9, 70), codes(70, 45, dtype=np.int8) // 2, np.float32(0.01), floats(45) / 100),
        *(np.uint8(100), codes(45, dtype=np.int8) // 2, floats(45)),
    ),
    "batches of integers to floats": Case(
        "MatMulIntegerToFloat",
        *(codes(2, 3, 9, 70), codes(2, 3, 70, 45), np.float32(0.01), np.float32(0.002), np.uint8(100), np.uint8(7)),
    ),
    "dynamic quantisation": Case(
        "DynamicQuantizeMatMul", floats(2, 9, 70), codes(70, 45), np.float32(0.01), np.uint8(128), floats(45)
    ),
    "to bytes": standard("QuantizeLinear", X, np.float32(0.02), np.int8(-3)),
    "from bytes": standard("DequantizeLinear", *coded(3, 50, 75)),
    "to bytes by range": standard("DynamicQuantizeLinear", floats(3, 150, 75), outputs="ysz"),
    "static sum": Case("QLinearAdd", *coded(3, 9), *coded(9, scale=0.0337), *RESULT),
    "static product": Case("QLinearMul", *coded(3, 9), *coded(3, 1, zero=3), *RESULT),
    "static sigmoid": Case("QLinearSigmoid", *coded(3, 9), np.float32(1 / 256), np.uint8(0)),
    "static leaky relu": Case("QLinearLeakyRelu", *coded(3, 9), *RESULT, alpha=0.3),
    "static softmax": Case("QLinearSoftmax", *coded(3, 9), np.float32(1 / 256), np.uint8(0), axis=-1),
    "static choice": Case("QLinearWhere", floats(3, 9) > 0, *coded(3, 9), *coded(9, scale=0.0337), *RESULT),
    "static concat": Case("QLinearConcat", *RESULT, *coded(3, 9), *coded(3, 2, zero=3), axis=1),
    "static matrix product": standard(
        "QLinearMatMul", *coded(2, 5, 70), codes(70, 9), np.abs(floats(9)) / 500, codes(9), *RESULT
    ),
    "static gemm": Case(
        "QGemm", *coded(5, 70), *coded(9, 70, scale=0.002), ints(*range(0, 9000, 1000)), *RESULT, transB=1
    ),
    "static gemm to floats": Case("QGemm", *coded(70, 5), *coded(70, 9, scale=0.002), transA=1, alpha=0.5),
    "patches": standard("Conv", floats(2, 3, 48, 64), floats(10, 3, 16, 16) / 16, floats(10), strides=[16, 16]),
    "sound": standard("Conv", floats(1, 100, 77), floats(9, 100, 3) / 8, pads=[1, 1], strides=[2]),
    "groups": standard("Conv", floats(2, 6, 9, 8), floats(4, 3, 3, 2), group=2, dilations=[2, 1], pads=[0, 1, 2, 1]),
    "layer norm": standard("LayerNormalization", X + 30, GAMMA, BETA),
    "rms norm": standard("RMSNormalization", X, GAMMA),
    "simplified norm": standard("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1),
    "simplified norm of two axes": standard("SimplifiedLayerNormalization", X, SKIP[0], axis=1),
    "skip norm": Case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, outputs="y--s"),
    "skip norm, broadcast": Case("SkipLayerNormalization", X, SKIP[:1], GAMMA),
    "skip rms norm": Case("SkipSimplifiedLayerNormalization", X[0], SKIP[0], GAMMA, BIAS, outputs="y--s"),
    "embeddings": Case(
        "EmbedLayerNormalization", IDS, IDS % 2, *TABLES, GAMMA, BETA, (IDS < 9).astype(np.int32), outputs="yms"
    ),
    "embeddings at positions": Case(
        "EmbedLayerNormalization", IDS, None, *TABLES[:2], None, GAMMA, BETA, None, IDS[:1] + 2, outputs="ym"
    ),
    "quantised embeddings": Case(
        "QEmbedLayerNormalization",
        *(IDS, IDS % 2, codes(20, 75), codes(9, 75), codes(2, 75), codes(75), codes(75)[::-1], None),
        *np.float32([0.01, 0.02, 0.03, 0.01, 0.02]),
        *np.uint8([128, 100, 3, 120, 90]),
        outputs="ym",
    ),
    "quantised attention": Case(
        "QAttention",
        *(codes(2, 9, 16), codes(16, 72), floats(72), np.float32(0.01), floats(72) / 300, ints(9, 4)),
        *(np.uint8(128), codes(72), floats(2, 2, 3, 0, 8)),
        outputs="yp",
        num_heads=3,
    ),
    "lookup of 4 bits in bytes": Case("GatherBlockQuantized", codes(20, 24), IDS - 3, floats(20, 3), block_size=16),
    "lookup with zero points": Case(
        "GatherBlockQuantized", codes(20, 24), IDS, floats(20, 3), codes(20, 2), block_size=16
    ),
    "lookup of 8 bits": Case("GatherBlockQuantized", codes(20, 32), IDS, floats(20, 2), block_size=16, bits=8),
    "lookup of int4": Case(
        "GatherBlockQuantized",
        *(nibbles("INT4", 3, 20, 35), IDS, floats(3, 20, 3), nibbles("INT4", 3, 20, 3)),
        **{"block_size": 16, "gather_axis": 1, "quantize_axis": 2},
    ),
    "lookup of uint4 in blocks of rows": Case(
        "GatherBlockQuantized", nibbles("UINT4", 20, 5), IDS, floats(2, 5), block_size=16, quantize_axis=0
    ),
    "softmax": standard("Softmax", np.where(SKIP > 1, -np.inf, X * 20).astype(np.float32)),
    "gelu": Case("Gelu", X * 3),
    "bias gelu": Case("BiasGelu", X, BIAS),
    "fast gelu": Case("FastGelu", X * 3),
    "fast gelu with a bias": Case("FastGelu", X, BIAS),
    "quick gelu": Case("QuickGelu", X * 3),
    "silu": Case("QuickGelu", X * 3, alpha=1.0),
    "square": standard("Pow", X, np.float32(2)),
    "broadcast on both sides": standard("Div", floats(3, 1, 75), floats(50, 1)),
    "choice": standard("Where", SKIP[:, :1] > 0, X, np.float32(-np.inf)),
}


CASES["static softmax"].node.attribute.append(helper.make_attribute("opset", 13))


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, tmp_path):
    CASES[name].check(tmp_path)


@pytest.mark.parametrize("name", ["product", "broadcast batches", "skip norm", "bias gelu", "sound", "4 bits"])
def test_half_precision(name, tmp_path):
    expected = {key: value.astype(np.float16) for key, value in CASES[name].run_stock(tmp_path).items()}
    CASES[name].halved().check(tmp_path, expected, tolerance=1e-2)
