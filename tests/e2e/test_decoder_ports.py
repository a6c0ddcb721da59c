"""Generation finds what each port is for, or asks. It never prints the wrong tokens."""

from dataclasses import replace

import numpy as np
import pytest

from decoders import (
    LAYERS,
    VOCABULARY,
    WHOLE,
    WIDTH,
    Decoder,
    StaticDecoder,
    lone_logits,
    onnx_fuse,
    open_session,
    weight_named,
)
from programs import BAD_INPUT, BAD_USAGE, TARGETS, call_run

PROMPTS, STEPS = [[5, 17, 9, 3, 22], [9], [3, 2, 8]], 8
CACHES = [f"{side}_{n}_{part}" for side in ("past", "present") for n in range(LAYERS) for part in ("key", "value")]
USUAL = ["input_ids", "attention_mask", "position_ids", "logits", *CACHES]
NAMELESS = {name: f"port{'abcdefghijkl'[index]}" for index, name in enumerate(USUAL)}
BOTH_OUTPUTS = f"float[b,s,{VOCABULARY}] other, {Decoder.outputs}"


def expected(decoder, folder):
    path = decoder.save(folder / "reference.onnx")
    return [lone_logits(path, prompt, STEPS)[0] for prompt in PROMPTS]


def generate(path, **options):
    return open_session(path, **options).generate(PROMPTS, max_new_tokens=STEPS)


@pytest.mark.parametrize("target", [None, *TARGETS])
@pytest.mark.parametrize(
    "hidden",
    [
        "is_real = Cast<to=9>(attention_mask)",
        "is_real = Equal(attention_mask, zero)",
        "is_padding = Cast<to=9>(attention_mask) is_real = Not(is_padding)",
    ],
)
@pytest.mark.parametrize("names", [{}, NAMELESS], ids=["named", "nameless"])
def test_the_graph_tells_each_role_and_the_masks_sense(names, hidden, target, tmp_path, fused):
    path = Decoder(hidden=hidden, names=names).save(tmp_path / "model.onnx")
    # That target's attention takes no positions, so nothing is left to show what they were for.
    ports = {names["position_ids"]: "positions"} if names and target == "ort-cuda" else {}
    assert generate(fused(path, "--target", target) if target else path, ports=ports) == expected(Decoder(), tmp_path)


def test_logits_are_the_output_that_a_projection_makes(tmp_path):
    head = f"wide = MatMul(last, w_other) other = LpNormalization(wide) {Decoder.head}"
    decoder = Decoder(head=head, outputs=BOTH_OUTPUTS, names=NAMELESS)
    path = decoder.save(tmp_path / "model.onnx", w_other=-weight_named("w_logits"))
    assert generate(path) == expected(Decoder(), tmp_path)


def test_two_heads_need_the_flag(tmp_path):
    decoder = Decoder(head=f"other = MatMul(last, w_other) {Decoder.head}", outputs=BOTH_OUTPUTS, names=NAMELESS)
    path = decoder.save(tmp_path / "model.onnx", w_other=-weight_named("w_logits"))
    with pytest.raises(onnx_fuse.ModelError, match=r"more than one output.*--port OUTPUT=logits"):
        generate(path)
    assert generate(path, ports={NAMELESS["logits"]: "logits"}) == expected(Decoder(), tmp_path)


def test_hidden_states_are_not_taken_for_logits(tmp_path):
    decoder = Decoder(head="states = Identity(last)", outputs=f"float[b,s,{WIDTH}] states")
    done = call_run("generate", decoder.save(tmp_path / "model.onnx"), "--prompt", 1, status=BAD_INPUT)
    assert "no output that is seen to hold logits" in done.stderr and not done.stdout


def test_a_mask_of_unknown_sense_needs_the_flag(tmp_path):
    hidden = "odd = Mod(attention_mask, boundary) is_real = Less(odd, one)"
    path = Decoder(hidden=hidden, names={"attention_mask": "gaps"}).save(tmp_path / "model.onnx")
    done = call_run("generate", path, "--prompt", 1, status=BAD_INPUT)
    assert "--port gaps=ROLE" in done.stderr and not done.stdout
    assert generate(path, ports={"gaps": "padding"}) == expected(Decoder(), tmp_path)


def test_a_state_that_nothing_pairs_needs_the_flag(tmp_path):
    decoder = WHOLE["a recurrent state"]
    path = replace(decoder, names={"past_sum": "memory", "present_sum": "next"}).save(tmp_path / "model.onnx")
    with pytest.raises(onnx_fuse.ModelError, match="'memory'"):
        generate(path)
    assert generate(path, ports={"memory": "next"}) == expected(decoder, tmp_path)


def test_lengths_are_found_by_what_reads_them(tmp_path):
    decoder = StaticDecoder()
    decoder.names = NAMELESS
    assert generate(decoder.save(tmp_path / "model.onnx")) == expected(StaticDecoder(), tmp_path)


def test_further_inputs_are_given_by_name(tmp_path):
    steering = np.random.default_rng(0).standard_normal((2, 1, 1, WIDTH), np.float32)
    twist = "more = MatMul(steer, w_steer) x0 = Add(embedded, more)"
    path = Decoder(ports=f"{Decoder.ports}, float[b,1,{WIDTH}] steer", twist=twist).save(tmp_path / "model.onnx")
    fixed = [
        Decoder(twist=twist.replace("(steer", "(w_s")).save(tmp_path / f"{n}.onnx", w_s=steering[n]) for n in (0, 1)
    ]
    wanted = [lone_logits(each, PROMPTS[0], STEPS)[0] for each in fixed]
    inputs = [{"steer": each} for each in steering]
    assert open_session(path).generate([PROMPTS[0]] * 2, max_new_tokens=STEPS, inputs=inputs) == wanted
    np.save(tmp_path / "steer.npy", steering[1])
    flags = ["--prompt", ",".join(map(str, PROMPTS[0])), "--max-new-tokens", STEPS, "--inputs", tmp_path]
    assert call_run("generate", path, *flags).stdout.split() == list(map(str, wanted[1]))


@pytest.mark.parametrize(
    ("port", "words"),
    [
        ("nothing=mask", "no input 'nothing'"),
        ("attention_mask=masque", "neither an output nor one of logits, tokens"),
        ("attention_mask", "not NAME=ROLE"),
        ("input_ids=logits", "no output 'input_ids'"),
    ],
)
def test_a_wrong_flag_is_explained(port, words, tmp_path):
    path = Decoder().save(tmp_path / "model.onnx")
    assert words in call_run("generate", path, "--prompt", 1, "--port", port, status=BAD_USAGE).stderr


@pytest.mark.parametrize(("name", "words"), [("position_ids", "feeds the input"), ("typo", "no input named 'typo'")])
def test_a_wrong_further_input_is_explained(name, words, tmp_path):
    with pytest.raises(onnx_fuse.InputError, match=words):
        open_session(Decoder().save(tmp_path / "model.onnx")).add_request([1], inputs={name: [[0]]})
