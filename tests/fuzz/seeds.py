"""Writes the fuzzers' first inputs: seeds.py FOLDER ONNX_FUSE [MODEL]...

FOLDER/models gets the demo models and any others given, before and after fusing, and the onnx package's operator
tests. FOLDER/tensors gets .pb and .npy files.
"""

import io
import itertools
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

DEMOS = sorted((Path(__file__).resolve().parents[2] / "models" / "demo").glob("*.onnx"))
SMALL_TENSOR_BYTES = 1024
LARGEST_OPERATOR_SEED = 4096
SEEDS_PER_OPERATOR = 4
WEIGHT_SPACING = 64


def shrink(path):
    """Points the weights at the data file that the harness provides, and drops what only makes a seed long."""
    model = onnx.load(path)
    constants = [attribute.t for node in model.graph.node for attribute in node.attribute]
    weights = [tensor for tensor in (*model.graph.initializer, *constants) if len(tensor.raw_data) > SMALL_TENSOR_BYTES]
    for index, tensor in enumerate(weights):
        if tensor.data_type != onnx.TensorProto.INT64:
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", index * WEIGHT_SPACING)
            tensor.ClearField("raw_data")
    del model.graph.value_info[2:]
    for node in model.graph.node[2:]:
        node.ClearField("name")
        node.ClearField("doc_string")
        if not node.domain:
            node.ClearField("metadata_props")
    return model


def whole_models(fuse, paths):
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused.onnx")
        for path in paths:
            yield shrink(path)
            for target in ("bundled", "ort-cpu", "onnx"):
                subprocess.run([fuse, path, fused, "--target", target, "--quiet"], check=True)
                model = shrink(fused)
                model.ClearField("metadata_props")
                yield model


def with_constant_inputs(case, first):
    """The case's inputs from `first` on become initializers, which the fuzzer can change and the optimizer fold."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared, value in list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))[first:]:
        if isinstance(value, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
            model.graph.input.remove(declared)
    return model


def operator_models():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    taken = Counter()
    for case in cases:
        operator = case.model.graph.node[-1].op_type
        model = with_constant_inputs(case, first=taken[operator] % 2)
        if taken[operator] < SEEDS_PER_OPERATOR and model.ByteSize() <= LARGEST_OPERATOR_SEED:
            taken[operator] += 1
            yield model


def tensor_files():
    for dtype, shape in itertools.product("?bhiqBHIQefdFD", [(), (0, 2), (2, 3, 2)]):
        array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
        yield numpy_helper.from_array(array, "raw").SerializeToString()
        yield helper.make_tensor(
            "listed", helper.np_dtype_to_tensor_dtype(array.dtype), shape, array
        ).SerializeToString()
        for version, variant in enumerate([array, array.T, array.astype(array.dtype.newbyteorder())], start=1):
            file = io.BytesIO()
            np.lib.format.write_array(file, variant, version=(version, 0))
            yield file.getvalue()
    for tensor in shrink(DEMOS[0]).graph.initializer[:4]:
        yield tensor.SerializeToString()


def write_all(folder, contents):
    folder.mkdir(parents=True, exist_ok=True)
    for index, content in enumerate(contents):
        (folder / str(index)).write_bytes(content)


def main(folder, fuse, *others):
    models = itertools.chain(whole_models(fuse, [*DEMOS, *others]), operator_models())
    write_all(Path(folder, "tensors"), tensor_files())
    write_all(Path(folder, "models"), (model.SerializeToString() for model in models))


if __name__ == "__main__":
    main(*sys.argv[1:])
