"""Attention blocks in ONNX's text format, for tests to vary by hand."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

from programs import BAD_INPUT, call_fuse, call_run, write_inputs

WIDTH, HEADS, HEAD_SIZE, VOCABULARY = 64, 2, 32, 64
TOLERANCE = 1e-4
TOKENS = "int64[batch_size, sequence_length] input_ids, int64[batch_size, total] attention_mask"
HIDDEN = f"float[batch_size, sequence_length, {WIDTH}]"
CACHE = f"float[batch_size, {HEADS}, past_sequence_length, {HEAD_SIZE}]"
PRESENT = f"float[batch_size, {HEADS}, total, {HEAD_SIZE}]"
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "axis0": [0],
    "axis1": [1],
    "axis2": [2],
    "axis3": [3],
    "axes12": [1, 2],
    "half_head": [HEAD_SIZE // 2],
    "whole_head": [HEAD_SIZE],
    "split_heads": [0, 0, HEADS, HEAD_SIZE],
    "merge_heads": [0, 0, WIDTH],
    "any_heads": [-1, HEAD_SIZE],
    "temperatures": np.float32([[[0.1]], [[0.3]]]),
    "slopes": np.float32([[[0.84]], [[0.06]]]),
    "nothing": np.float32(0),
    "unit": np.float32(1),
    "lowest": np.finfo(np.float32).min,
    "weak": np.float32(10000),
    "scale": np.float32(HEAD_SIZE**-0.5),
    "frequencies": (100.0 ** -np.linspace(0, 1, HEAD_SIZE // 4)).astype(np.float32),
}
PADDING_BIAS = """
    flags = Cast<to=1>(attention_mask)
    spread = Unsqueeze(flags, axes12)
    padded = Sub(unit, spread)
    bias = Mul(padded, lowest)
"""


def project(layer):
    return "".join(
        f"""
        {name}{layer}_flat = MatMul(x{layer}, weight_{name}{layer})
        {name}{layer}_split = Reshape({name}{layer}_flat, split_heads)
        {name}{layer} = Transpose<perm=[0, 2, 1, 3]>({name}{layer}_split)"""
        for name in "qkv"
    )


def merge(layer):
    return f"""
        by_token{layer} = Transpose<perm=[0, 2, 1, 3]>(context{layer})
        merged{layer} = Reshape(by_token{layer}, merge_heads)
        mixed{layer} = MatMul(merged{layer}, weight_o{layer})
        x{layer + 1} = Add(x{layer}, mixed{layer})"""


def attend(layer, keys, values, masking="masked{0} = Add(scaled{0}, bias)"):
    return f"""
        turned{layer} = Transpose<perm=[0, 1, 3, 2]>({keys})
        scores{layer} = MatMul(q{layer}, turned{layer})
        scaled{layer} = Mul(scores{layer}, scale)
        {masking.format(layer)}
        weights{layer} = Softmax<axis=-1>(masked{layer})
        context{layer} = MatMul(weights{layer}, {values})
        {merge(layer)}"""


def save_model(folder, inputs, outputs, body, opset=18):
    text = f"""<ir_version: 10, opset_import: ["": {opset}]> model ({inputs}) => ({outputs}) {{
        x0 = Gather(embedding, input_ids) {body} }}"""
    model = onnx.parser.parse_model(text)
    generator = np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input}):
        if name.startswith("weight_") or name == "embedding":
            value = generator.normal(0, 0.2, (VOCABULARY, WIDTH)).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        elif name in CONSTANTS:
            model.graph.initializer.append(numpy_helper.from_array(np.array(CONSTANTS[name]), name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def fuse(model, *flags):
    result, report = model.with_name("fused.onnx"), model.with_name("report.json")
    call_fuse(model, result, "--report", report, *flags)
    return result, json.loads(report.read_text())


def stop_message(model, feed, folder):
    return call_run(
        model, "--inputs", write_inputs(folder / "inputs", feed), "--device", "cpu", status=BAD_INPUT
    ).stderr


def encoder(folder, output, pooling):
    return save_model(folder, TOKENS, output, PADDING_BIAS + project(0) + attend(0, "k0", "v0") + pooling)


def rotary_encoder(folder):
    body = """ length = Shape<start=1>(input_ids) count = Squeeze(length) places = Range(zero, count, one)
        row = Unsqueeze(places, axis0) positions = Cast<to=1>(row) column = Unsqueeze(positions, axis2)
        quarter = Mul(column, frequencies) slower = Mul(quarter, scale)
        angles = Concat<axis=-1>(quarter, slower, quarter, slower)
        by_head = Unsqueeze(angles, axis1) cos = Cos(by_head) sin = Sin(by_head)"""
    body += PADDING_BIAS + project(0).replace("q0 =", "q_plain =").replace("k0 =", "k_plain =")
    for name in "qk":
        body += f"""
        {name}_front = Slice({name}_plain, axis0, half_head, axis3)
        {name}_back = Slice({name}_plain, half_head, whole_head, axis3)
        {name}_minus = Neg({name}_back) {name}_swapped = Concat<axis=-1>({name}_minus, {name}_front)
        {name}_cos = Mul({name}_plain, cos) {name}_sin = Mul({name}_swapped, sin)
        {name}0 = Add({name}_cos, {name}_sin)"""
    return save_model(folder, TOKENS, f"{HIDDEN} x1", body + attend(0, "k0", "v0"))
