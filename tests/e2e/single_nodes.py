"""Models of one node, run in onnx-run through the CPU kernels and through the reference, and in ONNX Runtime."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from programs import call_run, run_bundled, run_stock

MICROSOFT = "com.microsoft"
IR_VERSION = 10


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


class Case:
    """`inputs` holds None for one left out. `outputs` has a letter for each output, or "-" for one left out."""

    def __init__(self, op_type, *inputs, outputs="y", domain=MICROSOFT, opset=23, **attributes):
        names = [f"in{index}" if value is not None else "" for index, value in enumerate(inputs)]
        self.values = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
        self.node = helper.make_node(op_type, names, [name.strip("-") for name in outputs], domain=domain, **attributes)
        self.opset = opset

    def halved(self):
        case = copy.copy(self)
        case.values = {k: v.astype(np.float16) if v.dtype == np.float32 else v for k, v in self.values.items()}
        return case

    def save(self, path, fed):
        """The inputs that are not named in `fed` become weights. Returns the feed."""
        feed = {name: value for name, value in self.values.items() if name in fed}
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        weights = [numpy_helper.from_array(value, name) for name, value in self.values.items() if name not in fed]
        graph = helper.make_graph([self.node], "case", ports, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION), path)
        return feed

    def run_stock(self, folder):
        path = folder / "stock.onnx"
        # Its Python interface takes no arrays of four bits.
        fed = [name for name, value in self.values.items() if value.dtype.isbuiltin == 1]
        return run_stock(path, self.save(path, fed))

    def check(self, folder, expected=None, tolerance=1e-4):
        """With every input fed, with weights that are packed once, and with none fed, which the reference folds."""
        expected = expected or self.run_stock(folder)
        for fed in (list(self.values), ["in0"], []):
            path = folder / "case.onnx"
            feed = self.save(path, fed)
            found = run_bundled(path, feed, "--threads", 3) if feed else run_without_inputs(path, folder)
            for name, wanted in expected.items():
                assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape)
                np.testing.assert_allclose(found[name], wanted, tolerance, tolerance, err_msg=f"{name}, fed {fed}")


def run_without_inputs(model, folder):
    call_run(model, "--outputs", folder / "folded", "--device", "cpu")
    return {path.stem: np.load(path) for path in (folder / "folded").glob("*.npy")}
