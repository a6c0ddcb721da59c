"""Fuses one case for one target, and lists what is wrong with the result."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx

from feeds import Step, make_feed, make_mask
from programs import call_fuse, run_bundled, run_session, stock_session
from spellings.masks import real_tokens
from spellings.meaning import HEADS_FIRST
from spellings.rounding import SIGNIFICANT_BITS, with_rounding
from spellings.surroundings import MASKING_HEADS, SPARING_HEADS, adapt_feed

TARGETS = ("bundled", "ort-cuda", "ort-cpu", "onnx")
TOLERANCE = 2e-3
# Of the error that a plain run in the same half type has.
ALLOWED_MULTIPLE = 4
PACKED = {"PackedAttention", "PackedMultiHeadAttention"}
FUSED = PACKED | {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
ROTATING = {"RotaryEmbedding", "GroupQueryAttention"}
SPELLED_OUT = {"Softmax", "ReduceMean", "ReduceSumSquare", "ReduceL2", "Sqrt", "Erf", "Sigmoid"}
SPELLED_OUT |= {"LogSoftmax", "Exp", "GlobalAveragePool", "Einsum"}

# The messages with which an engine may refuse an unusual input to a decoder.
GUARD, BATCH_LIMIT = "onnx_fuse_requires_", "batch_size must be 1"
STOCK_STOPS = {"bundled": (GUARD, BATCH_LIMIT), "ort-cuda": (GUARD, BATCH_LIMIT), "ort-cpu": (BATCH_LIMIT,), "onnx": ()}
BUNDLED_STOPS = {"bundled": (), "ort-cuda": (GUARD,), "ort-cpu": (), "onnx": ()}


class Trial(NamedTuple):
    step: Step
    feed: dict
    real: np.ndarray
    expected: dict


def steps_for(case):
    paddings = ("none", "right", "left", "empty", "gaps") if case.meaning.masked else ("none",)
    if case.meaning.fixed_shapes:
        steps = [case.fixed_step._replace(padding=padding) for padding in paddings]
    else:
        steps = [Step(padding) for padding in paddings] + [Step(new=1, batch=1)]
    if case.meaning.cache and not case.meaning.fixed_shapes:
        steps += [Step(new=1, past=9), Step(new=4, past=7, batch=1), Step(paddings[-1], new=3, past=10)]
        steps += [Step("left", new=1, past=12)] * case.meaning.masked
    return steps + [steps[0]._replace(context=0)] * bool(case.surroundings.context)


def showing_last_state(case, folder):
    """The original, with an output that a head cannot hide a NaN in."""
    model = onnx.ModelProto.FromString(case.unwrapped.SerializeToString())
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(case.last_state))
    onnx.save(model, folder / "shown.onnx")
    return folder / "shown.onnx"


def with_stronger_mask(path):
    """Beside -1e9 a score of 32 is not rounded away, but moves the sum by its last bit. Beside -1e12 it is."""
    content = path.read_bytes()
    for sign in (1, -1):
        content = content.replace(np.float32(sign * 1e9).tobytes(), np.float32(sign * 1e12).tobytes())
    path.with_stem("stronger").write_bytes(content)
    return path.with_stem("stronger")


def make_trials(case, source):
    """One for each step in which the original's outputs are numbers, and do not hang on a mask's last bit."""
    shown, trials = showing_last_state(case, source.parent), []
    session = stock_session(shown)
    stronger = stock_session(with_stronger_mask(shown)) if -1e9 in case.choices.get("fill", ()) else None
    for seed, step in enumerate(steps_for(case)):
        feed = make_feed(source, step, seed)
        mask = make_mask(step.padding, step.batch, step.past + step.new, np.random.default_rng(seed))
        adapt_feed(feed, mask, case.surroundings)
        if "position_ids" in feed and step.padding == "gaps":
            feed["position_ids"] = np.random.default_rng(seed).integers(0, 40, feed["position_ids"].shape)
        expected = run_session(session, feed)
        has_padding = case.meaning.masked and case.surroundings.marks_padding
        real = real_tokens(mask, case.twist) if has_padding else np.ones_like(mask, bool)
        last_state = expected[case.last_state]
        if stronger and not np.allclose(last_state, run_session(stronger, feed)[case.last_state], atol=TOLERANCE / 10):
            continue
        # A mask of minus infinity turns a row that sees no key into NaN.
        if all(np.isfinite(value).all() for value in expected.values()):
            del expected[case.last_state]
            trials.append(Trial(step, feed, real, expected))
    return trials


def is_unusual(case, step):
    is_irregular = step.padding != "none" or case.twist in ("mask inverted", "positions doubled")
    is_causal = case.meaning.causal or case.meaning.window == 1
    return is_causal and (is_irregular or (step.batch > 1 and step.new > 1 and step.past > 0))


def specified_errors(case, trial, name, found):
    wanted, real = trial.expected[name], trial.real
    error, new = np.abs(found - wanted) / np.maximum(1, np.abs(wanted)), real[:, trial.step.past :]
    if name.startswith("present"):
        return error.transpose(case.meaning.cache_order).transpose(0, 2, 1, 3)[real]
    if name in ("picked", "pooler_output"):
        position = trial.expected["picked.at"].astype(int) if name == "picked" else 0
        return error[new[np.arange(len(new)), position]]
    return error if name in ("pooled", "whole", "picked.at") else error[new]


def difference(case, trial, actual, tolerance):
    """Describes the first output that differs where the contract specifies it; None if none does."""
    for name, wanted in trial.expected.items():
        if actual[name].shape != wanted.shape or not np.isfinite(actual[name]).all():
            return f"{name} has another shape, or is not finite"
        largest, allowed = np.max(specified_errors(case, trial, name, actual[name]), initial=0), tolerance(trial, name)
        if largest > allowed:
            return f"{name} is off by {largest:.2g}, where {allowed:.2g} is allowed"
    return None


def value_faults(case, trials, engine, run, stops, tolerance=lambda trial, name: TOLERANCE):
    for trial in trials:
        try:
            actual = run(trial.feed)
        except Exception as error:  # onnxruntime's errors have no common base
            if not (is_unusual(case, trial.step) and any(stop in str(error) for stop in stops)):
                yield f"{engine} fails on {trial.step}: {error}"
            continue
        if fault := difference(case, trial, actual, tolerance):
            yield f"{engine} is wrong on {trial.step}: {fault}"


def half_tolerance(case, trials, folder, dtype):
    """For each output, by the worst that a plain run in that type does in any trial."""
    onnx.save(with_rounding(case.unwrapped, dtype), folder / "rounded.onnx")
    session, worst = stock_session(folder / "rounded.onnx"), Counter()
    for trial in trials:
        for name, found in run_session(session, trial.feed).items():
            worst[name] = np.max(specified_errors(case, trial, name, found), initial=worst[name])
    return lambda trial, name: ALLOWED_MULTIPLE * max(worst[name], 2.0 ** (1 - SIGNIFICANT_BITS[dtype]))


def count_operators(graph):
    """Of an If, what the two branches have between them counts once."""
    counts = Counter(node.op_type for node in graph.node)
    for node in graph.node:
        if node.op_type == "If":
            first, second = (count_operators(attribute.g) for attribute in node.attribute)
            counts += first | second
    return counts


def suits_groups(meaning):
    return meaning.causal and meaning.head_size % 8 == 0 and meaning.value_size == meaning.head_size


def can_fuse(meaning, target):
    """ONNX Runtime caps scores only in GroupQueryAttention, which is causal and wants heads of a multiple of 8."""
    takes_cache = not meaning.cache or meaning.cache_order == HEADS_FIRST
    return target == "onnx" or not meaning.softcap or (suits_groups(meaning) and takes_cache)


def fills_weakly_beside_a_given_bias(case):
    """The bias may hide every key. Then some keep their scores and others do not, which no one bias can say."""
    fills = zip(case.choices.get("fill", ()), case.choices.get("masking", ()), strict=True)
    return case.meaning.bias == "input" and any(
        fill == -1e4 and way.startswith(("select", "arithmetic")) for fill, way in fills
    )


def reads_mask_in_two_ways(case):
    """Two tests of a mask, or a test and a product, agree only on 0 and 1."""
    tests = {way.replace("Cast", "not zero") for way in case.choices.get("padding", ())}
    return len(tests) > 1 or (case.surroundings.head in MASKING_HEADS and bool(tests & {"positive", "equals one"}))


def fusion_faults(case, operators, target):
    meaning = case.meaning
    if not can_fuse(meaning, target) or fills_weakly_beside_a_given_bias(case):
        return
    if left := sorted(SPELLED_OUT & set(operators)):
        yield f"not fused: {', '.join(left)}"
    elif sum(operators[name] for name in FUSED) != meaning.layers * (1 + meaning.cross):
        yield "not fused: attention"
    elif meaning.rotary_channels and not any(operators[name] for name in ROTATING):
        yield "not fused: rotary"
    elif operators["Tanh"] > (meaning.pooling == "first"):
        yield "not fused: Tanh"


def surrounding_faults(case, operators, target):
    """In front of a head that spares it, padding costs nothing."""
    meaning, surroundings = case.meaning, case.surroundings
    is_simple = surroundings.marks_padding and not (meaning.bias == "input" or meaning.cross or surroundings.subgraph)
    if not is_simple or surroundings.head not in SPARING_HEADS or reads_mask_in_two_ways(case) or target != "bundled":
        return
    # A window of one key is causal too.
    if not meaning.causal and meaning.window != 1 and not meaning.sink and not PACKED & set(operators):
        yield "padding is not removed"
    if meaning.causal and suits_groups(meaning) and meaning.cache_order == HEADS_FIRST:
        yield from ["not fused: GroupQueryAttention"] * (operators["GroupQueryAttention"] != meaning.layers)


def judge(case, trials, source, target, make_runnable=None):
    """ONNX Runtime's CPU has no packed operators, so it judges those only if `make_runnable` rewrites them."""
    result = source.with_name(f"{target}.onnx")
    done = call_fuse(source, result, "--target", target, status=None)
    if done.returncode:
        return [f"onnx-fuse fails: {done.stderr}"]
    operators = count_operators(onnx.load(result).graph)
    find_faults = surrounding_faults if case.surroundings.head else fusion_faults
    faults = [] if case.twist else list(find_faults(case, operators, target))
    if not case.twist and not case.surroundings.head and "rotary in block" in done.stdout:
        faults.append("not fused: a rotation")
    again = result.with_stem("again")
    call_fuse(result, again, "--target", target)
    changes_again = count_operators(onnx.load(again).graph) != operators
    # Once a block is packed, it may be provable that its test of the mask implies an earlier block's.
    if changes_again and reads_mask_in_two_ways(case):
        faults += value_faults(case, trials, "twice", lambda feed: run_bundled(again, feed), BUNDLED_STOPS[target])
    elif changes_again:
        faults.append("fusing the result changes it again")
    faults += value_faults(case, trials, "onnx-run", lambda feed: run_bundled(result, feed), BUNDLED_STOPS[target])
    if make_runnable or not PACKED & set(operators):
        session = stock_session(make_runnable(result) if make_runnable else result)
        faults += value_faults(
            case, trials, "ONNX Runtime", lambda feed: run_session(session, feed), STOCK_STOPS[target]
        )
    if "--remove-padding" in done.stdout:
        call_fuse(source, again, "--target", target, "--remove-padding")
        unpadded = stock_session(again)
        faults += value_faults(
            case, trials, "--remove-padding", lambda feed: run_session(unpadded, feed), STOCK_STOPS[target]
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

    tolerance = half_tolerance(case, trials, source.parent, dtype)
    return [*faults, *value_faults(case, trials, "onnx-run", run, (), tolerance)]
