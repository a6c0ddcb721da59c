"""One encoder-decoder model in the three forms that exporters write: plain, split in two decoders, and merged."""

import numpy as np
import pytest

from decoders import HEAD_COUNTS, HEAD_SIZE, HEADS, VOCABULARY, WIDTH, onnx_fuse, open_session, save_text
from programs import BAD_INPUT, call_run, run_stock

SOURCES, PROMPTS, STEPS = [[5, 17, 9, 3, 22, 1], [9, 1], [3, 2, 8]], [[0], [0, 4, 6], [0]], 10
PARTS = ("decoder_key", "decoder_value", "encoder_key", "encoder_value")
LOGITS = f"float[b,s,{VOCABULARY}] logits"
FIRST = "int64[b,s] input_ids, int64[b,e] encoder_attention_mask"
STATES = f"float[b,e,{WIDTH}] encoder_hidden_states"


def ports(side, parts=PARTS):
    return ", ".join(f"float[b,{HEADS},{side}_{part[0]},{HEAD_SIZE}] {side}_0_{part}" for part in parts)


def heads(result, source):
    return f"""{result}_rows = MatMul({source}, w_{result[1:]}) {result}_split = Reshape({result}_rows, by_heads)
        {result} = Transpose<perm=[0,2,1,3]>({result}_split)"""


def step(p, *, past, source_past):
    """Names start with the letter `p`. Gives PLOGITS, and the four presents."""
    cross = [f"past_0_encoder_{part}" if source_past else f"{p}c{part[0]}" for part in ("key", "value")]
    made = (
        "" if source_past else f"{heads(cross[0], 'encoder_hidden_states')} {heads(cross[1], 'encoder_hidden_states')}"
    )
    own = ", , past_0_decoder_key, past_0_decoder_value" if past else ""
    return f"""{p}x = Gather(w_table, input_ids) {heads(f"{p}q", f"{p}x")} {heads(f"{p}k", f"{p}x")}
        {heads(f"{p}v", f"{p}x")} {made}
        {p}a, {p}keys, {p}values = Attention<is_causal=1>({p}q, {p}k, {p}v{own})
        {p}real = Cast<to=9>(encoder_attention_mask) {p}row = Unsqueeze({p}real, middle)
        {p}count = Shape<start=1>(input_ids) {p}shape = Concat<axis=0>(ones, {p}count, at_1)
        {p}mask = Expand({p}row, {p}shape) {p}query = Add({p}a, {p}q)
        {p}c = Attention({p}query, {cross[0]}, {cross[1]}, {p}mask) {p}sum = Add({p}c, {p}query)
        {p}t = Transpose<perm=[0,2,1,3]>({p}sum) {p}size = Shape({p}x) {p}y = Reshape({p}t, {p}size)
        {p}logits = MatMul({p}y, w_logits)"""


def given_out(p, count):
    names = ["logits", *(f"present_0_{part}" for part in PARTS)][:count]
    sources = ("logits", "keys", "values", "ck", "cv")
    return " ".join(f"{name} = Identity({p}{source})" for name, source in zip(names, sources, strict=False))


def branch(p, *, past):
    """As in Optimum's, the branch with a past gives out no keys of the source."""
    empty = f"Constant<value=float[0,{HEADS},1,{HEAD_SIZE}] {{}}>()"
    unused = f"{p}ck = {empty} {p}cv = {empty}" if past else ""
    results = ", ".join(p + name for name in ("logits", "keys", "values", "ck", "cv"))
    return f"{p}_branch () => ({results}) {{{step(p, past=past, source_past=past)} {unused}}}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, own = tmp_path_factory.mktemp("encoder-decoder"), PARTS[:2]
    encoder = f"""x = Gather(w_source_table, input_ids) real = Cast<to=9>(attention_mask) row = Unsqueeze(real, middle)
        count = Shape<start=1>(input_ids) shape = Concat<axis=0>(ones, count, at_1) mask = Expand(row, shape)
        q = MatMul(x, w_eq) a = Attention<{HEAD_COUNTS}>(q, x, x, mask) states = Add(a, x)"""
    outputs = ", ".join(["logits", *(f"present_0_{part}" for part in PARTS)])
    texts = {
        "encoder": ("int64[b,e] input_ids, int64[b,e] attention_mask", f"float[b,e,{WIDTH}] states", encoder),
        "plain": (
            f"{FIRST}, {STATES}, {ports('past', own)}",
            f"{LOGITS}, {ports('present', own)}",
            step("f", past=True, source_past=False) + given_out("f", 3),
        ),
        "first": (
            f"{FIRST}, {STATES}",
            f"{LOGITS}, {ports('present')}",
            step("f", past=False, source_past=False) + given_out("f", 5),
        ),
        "later": (
            f"{FIRST}, {ports('past')}",
            f"{LOGITS}, {ports('present', own)}",
            step("g", past=True, source_past=True) + given_out("g", 3),
        ),
        "merged": (
            f"{FIRST}, {STATES}, {ports('past')}, bool[1] use_cache_branch",
            f"{LOGITS}, {ports('present')}",
            f"""{outputs} = If<then_branch={branch("g", past=True)}, else_branch={branch("f", past=False)}>(
                use_cache_branch)""",
        ),
    }
    return {name: save_text(folder / f"{name}.onnx", *text) for name, text in texts.items()}


def lone_tokens(files, source, prompt):
    """Without a cache: the whole text is run again for each token."""
    mask, text = np.ones((1, len(source)), np.int64), list(prompt)
    states = run_stock(files["encoder"], {"input_ids": np.array([source]), "attention_mask": mask})["states"]
    for _ in range(STEPS):
        feed = {"input_ids": np.array([text]), "encoder_attention_mask": mask, "encoder_hidden_states": states}
        text.append(int(run_stock(files["first"], feed)["logits"][0, -1].argmax()))
    return text[len(prompt) :]


def open_form(files, form, **options):
    first_step = files["first"] if form == "later" else None
    return open_session(files[form], encoder=files["encoder"], first_step=first_step, **options)


@pytest.mark.parametrize("form", ["plain", "later", "merged"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_each_source_gets_its_own_tokens(files, form, is_fused, fused):
    wanted = [lone_tokens(files, *pair) for pair in zip(SOURCES, PROMPTS, strict=True)]
    session = open_form({name: fused(path) if is_fused else path for name, path in files.items()}, form)
    assert session.generate(PROMPTS, sources=SOURCES, max_new_tokens=STEPS) == wanted
    assert wanted[0] != wanted[2]

    # A late request takes the merged form's other branch in the same step, and its source has padding.
    session.add_request(PROMPTS[0], source=SOURCES[0], max_new_tokens=STEPS)
    events = session.step() + session.step()
    padded = {"input_ids": [[*SOURCES[1], 7, 7]], "attention_mask": [[1, 1, 0, 0]]}
    late = session.add_request(PROMPTS[1], inputs=padded, max_new_tokens=STEPS)
    events += session.stream()
    assert [[event.token for event in events if (event.request == late) == side] for side in (0, 1)] == wanted[:2]


def test_the_cross_attentions_keys_are_made_once(files):
    session = open_form(files, "plain", profile=True)
    session.add_request([0], source=SOURCES[0])
    products = []
    for _ in range(3):
        session.step()
        products.append(session.profile(trace=True).count('"Linear"'))
    assert products[1] == products[2] < products[0]


def test_the_command_takes_a_source(files):
    flags = ["--encoder", files["encoder"], "--first-step", files["first"], "--source", "9,1", "--prompt", 0]
    printed = call_run("generate", files["later"], *flags, "--max-new-tokens", STEPS).stdout
    assert list(map(int, printed.split())) == lone_tokens(files, [9, 1], [0])


@pytest.mark.parametrize(
    ("form", "parts", "words"),
    [
        ("plain", [], "'encoder_hidden_states'.* or from an --encoder"),
        ("later", ["encoder"], "--first-step"),
    ],
)
def test_a_missing_part_is_named(files, form, parts, words):
    session = open_session(files[form], **{part: files[part] for part in parts})
    with pytest.raises(onnx_fuse.ModelError, match=words):
        session.add_request([0], source=[1] if parts else [])


def test_a_missing_source_is_named(files):
    done = call_run("generate", files["plain"], "--encoder", files["encoder"], "--prompt", 0, status=BAD_INPUT)
    assert "the encoder needs the input 'input_ids'. Give it by name or with --source" in done.stderr
