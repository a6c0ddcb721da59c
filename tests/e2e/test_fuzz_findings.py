"""Inputs that a fuzzer found, cut down. Those of the loader and the writer are with their other tests."""

import onnx
from onnx import numpy_helper

from small_models import WEIGHT, rewrite

# The Expand has sizes of its own at first. Once the others are known to agree, it does nothing and is dropped.
VANISHING_EXPAND = """
<ir_version: 8, opset_import: ["" : 18]>
main (int64[batch, length] ids, int64[batch, total, batch, length] mask, int64[1] last)
=> (float[?, ?, ?, ?] sum, float[?, ?, ?] rows)
<int64[1] one = {1}, float zero = {0}, float low = {-1e30}>
{
    batch = Shape <end = 1> (ids)
    length = Shape <start = 1> (ids)
    early = LessOrEqual (ids, one)
    real = Cast <to = 9> (mask)
    seen = And (early, real)
    bias = Where (seen, zero, low)
    shape = Concat <axis = 0> (batch, one, length, last)
    wide = Expand (bias, shape)
    rows = Gather (table, ids)
    numbers = Cast <to = 1> (ids)
    sum = Add (wide, numbers)
}
"""


def test_no_guard_reads_the_size_of_a_value_that_is_gone(tmp_path):
    model = onnx.parser.parse_model(VANISHING_EXPAND)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "table"))
    onnx.checker.check_model(rewrite(model, tmp_path, "--dtype", "fp16"))
