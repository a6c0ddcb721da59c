"""Fuses one case for one target, and lists what is wrong with the result."""

from collections import Counter

import numpy as np
import onnx

from feeds import Step, make_feed, real_part
from programs import call_fuse, run_bundled, run_session, stock_session
from spellings.masks import real_tokens

TARGETS = ("bundled", "ort-cuda", "ort-cpu", "onnx")
TOLERANCE = 2e-3
HALF_TOLERANCES = {"fp16": 0.1, "bf16": 0.8}
PACKED = {"PackedAttention", "PackedMultiHeadAttention"}
FUSED = PACKED | {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
ROTATING = {"RotaryEmbedding", "GroupQueryAttention"}
SPELLED_OUT = {"Softmax", "ReduceMean", "ReduceSumSquare", "ReduceL2", "Sqrt", "Erf", "Sigmoid"}

# The messages with which an engine may refuse an unusual input to a decoder.
GUARD, BATCH_LIMIT = "onnx_fuse_requires_", "batch_size must be 1"
STOCK_STOPS = {"bundled": (GUARD, BATCH_LIMIT), "ort-cuda": (GUARD, BATCH_LIMIT), "ort-cpu": (BATCH_LIMIT,), "onnx": ()}
BUNDLED_STOPS = {"bundled": (), "ort-cuda": (GUARD,), "ort-cpu": (), "onnx": ()}


def steps_for(case):
    paddings = ("none", "right", "left", "gaps") if case.meaning.masked else ("none",)
    if case.meaning.fixed_shapes:
        return [case.fixed_step._replace(padding=padding) for padding in paddings]
    steps = [Step(padding) for padding in paddings] + [Step(new=1, batch=1)]
    if case.meaning.cache:
        steps += [Step(new=1, past=9), Step(new=4, past=7, batch=1), Step(paddings[-1], new=3, past=10)]
        steps += [Step("left", new=1, past=12)] * case.meaning.masked
    return steps


def make_trials(case, source):
    """(step, feed, the original's outputs), for each step in which those are numbers."""
    session, trials = stock_session(source), []
    for seed, step in enumerate(steps_for(case)):
        feed = make_feed(source, step, seed)
        if "position_ids" in feed and step.padding == "gaps":
            feed["position_ids"] = np.random.default_rng(seed).integers(0, 40, feed["position_ids"].shape)
        expected = run_session(session, feed)
        # A mask of minus infinity turns a row that sees no key into NaN.
        if all(np.isfinite(value).all() for value in expected.values()):
            trials.append((step, feed, expected))
    return trials


def is_unusual(case, step):
    is_padded = step.padding != "none" or case.twist == "mask inverted"
    return case.meaning.causal and (is_padded or (step.batch > 1 and step.new > 1 and step.past > 0))


def difference(case, step, feed, expected, actual, tolerance):
    """Describes the first output that differs on real tokens; None if none does."""
    mask = feed.get("attention_mask", np.ones((step.batch, step.past + step.new)))
    masked = {"attention_mask": real_tokens(mask, case.twist)}
    for name, wanted in expected.items():
        found = actual[name]
        if found.shape != wanted.shape or not np.isfinite(found).all():
            return f"{name} has another shape, or is not finite"
        error = np.abs(found - wanted) / np.maximum(1, np.abs(wanted))
        if name.startswith("present"):
            error = error.transpose(case.meaning.cache_order)
        largest = np.max(error if name == "pooled" else real_part(name, error, masked), initial=0)
        if largest > tolerance:
            return f"{name} is off by {largest:.2g}"
    return None


def value_faults(case, trials, engine, run, stops, tolerance=TOLERANCE):
    for step, feed, expected in trials:
        try:
            actual = run(feed)
        except Exception as error:  # onnxruntime's errors have no common base
            if not (is_unusual(case, step) and any(stop in str(error) for stop in stops)):
                yield f"{engine} fails on {step}: {error}"
            continue
        if fault := difference(case, step, feed, expected, actual, tolerance):
            yield f"{engine} is wrong on {step}: {fault}"


def count_operators(graph):
    """Of an If, what the two branches have between them counts once."""
    counts = Counter(node.op_type for node in graph.node)
    for node in graph.node:
        if node.op_type == "If":
            first, second = (count_operators(attribute.g) for attribute in node.attribute)
            counts += first | second
    return counts


def can_fuse(meaning, target):
    """ONNX Runtime caps scores only in GroupQueryAttention, which is causal and wants heads of a multiple of 8."""
    suits_groups = meaning.causal and meaning.head_size % 8 == 0 and meaning.value_size == meaning.head_size
    return target == "onnx" or not meaning.softcap or suits_groups


def fusion_faults(case, operators, target):
    meaning = case.meaning
    if not can_fuse(meaning, target):
        return
    if left := sorted(SPELLED_OUT & set(operators)):
        yield f"not fused: {', '.join(left)}"
    elif sum(operators[name] for name in FUSED) != meaning.layers * (1 + meaning.cross):
        yield "not fused: attention"
    elif meaning.rotary_channels and not any(operators[name] for name in ROTATING):
        yield "not fused: rotary"
    elif operators["Tanh"] > (meaning.pooling == "first"):
        yield "not fused: Tanh"


def judge(case, trials, source, target, make_runnable=None):
    """ONNX Runtime's CPU has no packed operators, so it judges those only if `make_runnable` rewrites them."""
    result = source.with_name(f"{target}.onnx")
    done = call_fuse(source, result, "--target", target, status=None)
    if done.returncode:
        return [f"onnx-fuse fails: {done.stderr}"]
    operators = count_operators(onnx.load(result).graph)
    faults = [] if case.twist else list(fusion_faults(case, operators, target))
    again = result.with_stem("again")
    call_fuse(result, again, "--target", target)
    if count_operators(onnx.load(again).graph) != operators:
        faults.append("fusing the result changes it again")
    faults += value_faults(case, trials, "onnx-run", lambda feed: run_bundled(result, feed), BUNDLED_STOPS[target])
    if make_runnable or not PACKED & set(operators):
        session = stock_session(make_runnable(result) if make_runnable else result)
        faults += value_faults(
            case, trials, "ONNX Runtime", lambda feed: run_session(session, feed), STOCK_STOPS[target]
        )
    return faults


def judge_conversion(case, trials, source, dtype):
    """The result is valid ONNX in the new type, and near the original."""
    result, again = source.with_name(f"{dtype}.onnx"), source.with_name("again.onnx")
    call_fuse(source, result, "--target", "onnx", "--dtype", dtype)
    call_fuse(result, again, "--target", "onnx", "--dtype", dtype)
    onnx.checker.check_model(result, full_check=True)
    graph = onnx.load(result).graph
    faults = [] if count_operators(onnx.load(again).graph) == count_operators(graph) else ["converts again"]
    types = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in graph.input
    }
    if any(name.startswith("past") and kind == np.float32 for name, kind in types.items()):
        faults.append("the cache is not converted")

    def run(feed):
        outputs = run_bundled(result, {name: value.astype(types[name]) for name, value in feed.items()})
        return {name: value.astype(np.float32) for name, value in outputs.items()}

    return [*faults, *value_faults(case, trials[::2], "onnx-run", run, (), HALF_TOLERANCES[dtype])]
