"""Times generation on the CPU: a conversation's second turn, and encoder-decoder models beside ONNX Runtime.

Usage: python3 -m bench.cpu_generation --chat MODEL --optimum FOLDER...    It needs the package onnx_fuse.
A folder holds Optimum's export. ONNX Runtime runs its encoder and its two decoders, which is its fastest form.
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import onnx_fuse
from bench.cpu import SMALLEST_VOCABULARY, in_turns, milliseconds, open_stock

FIRST_TURN, ANSWER, SECOND_TURN = 650, 30, 20
NEW_TOKENS, BATCH, BATCH_PROMPT = 64, 16, 32
TEXT_PROMPT, SPEECH_PROMPT = [0], [50258, 50259, 50359, 50363]
# "translate English to German: The house is wonderful.", four times
TEXT_SOURCE = [13959, 1566, 12, 2968, 10, *[37, 629, 19, 1627, 5] * 4, 1]
SPEECH_SHAPE = (1, 80, 3000)
FORMS = {"merged": ("decoder_model_merged", None), "split": ("decoder_with_past_model", "decoder_model")}

Tensors = dict[str, np.ndarray]


def made_up_source(encoder: Any) -> Tensors:
    if encoder.get_inputs()[0].name == "input_ids":
        return {"input_ids": np.array([TEXT_SOURCE]), "attention_mask": np.ones((1, len(TEXT_SOURCE)), np.int64)}
    return {"input_features": np.random.default_rng(0).standard_normal(SPEECH_SHAPE, np.float32) / 3}


def stock_tokens(encoder: Any, first: Any, later: Any, source: Tensors, prompt: Sequence[int], count: int) -> list[int]:
    """The plain loop, in which each present becomes the past of the same name."""
    known = {"encoder_hidden_states": encoder.run(["last_hidden_state"], source)[0]}
    known |= {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
    for port in first.get_inputs():
        if port.name.startswith("past"):
            known[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    text, held = list(prompt), 0
    for step in range(count):
        session = later if step else first
        known |= {"input_ids": np.array([text[held:]]), "cache_position": np.arange(held, len(text))}
        logits, *presents = session.run(None, {port.name: known[port.name] for port in session.get_inputs()})
        names = (port.name.replace("present", "past_key_values") for port in session.get_outputs()[1:])
        known |= dict(zip(names, presents, strict=True))
        held = len(text)
        text.append(int(logits[0, -1].argmax()))
    return text[len(prompt) :]


def open_fused(paths: Mapping[str, Path | None], threads: int) -> onnx_fuse.InferenceSession:
    with tempfile.TemporaryDirectory() as scratch:
        fused: dict[str, Any] = {part: Path(scratch, part) for part, path in paths.items() if path}
        for part, result in fused.items():
            onnx_fuse.fuse(str(paths[part]), result)
        return onnx_fuse.InferenceSession(fused.pop("main"), device="cpu", threads=threads, **fused)


def compare_encoder_decoder(folder: Path, args: argparse.Namespace) -> None:
    names = ("encoder_model", "decoder_model", "decoder_with_past_model")
    encoder, first, later = (open_stock(folder / f"{name}.onnx", args.threads) for name in names)
    source = made_up_source(encoder)
    prompt = TEXT_PROMPT if "input_ids" in source else SPEECH_PROMPT
    peer = partial(stock_tokens, encoder, first, later, source, prompt, NEW_TOKENS)
    for form, (main, first_step) in FORMS.items():
        parts = {"main": main, "encoder": names[0], "first_step": first_step}
        paths = {part: folder / f"{name}.onnx" if name else None for part, name in parts.items()}
        ours = partial(open_fused(paths, args.threads).generate, [prompt], inputs=[source], max_new_tokens=NEW_TOKENS)
        same = "yes" if ours() == [peer()] else "NO"
        theirs, own = in_turns([partial(milliseconds, peer), partial(milliseconds, ours)], args.turns)
        print(f"| {folder.name} | {form} | {same} | {theirs:.0f} | {own:.0f} | {theirs / own:.2f} |", flush=True)


def time_decoder(model: Path, args: argparse.Namespace) -> None:
    session, generator = open_fused({"main": model}, args.threads), np.random.default_rng(0)

    def text(length: int) -> list[int]:
        return list(generator.integers(SMALLEST_VOCABULARY, size=length))

    def first_token(prompt: list[int]) -> float:
        return milliseconds(partial(session.generate, [prompt], max_new_tokens=1))

    def turns() -> tuple[float, float]:
        prompt = text(FIRST_TURN)
        first = first_token(prompt)
        answer = session.generate([prompt], max_new_tokens=ANSWER)[0]
        return first, first_token(prompt + answer + text(SECOND_TURN))

    def step(rows: int, **sampling: Any) -> float:
        for _ in range(rows):
            session.add_request(text(BATCH_PROMPT), max_new_tokens=NEW_TOKENS, **sampling)
        return float(np.median([milliseconds(session.step) for _ in iter(lambda: session.requests().open, 0)]))

    first, second = (min(times) for times in zip(*(turns() for _ in range(args.turns)), strict=True))
    print(f"The first token after {FIRST_TURN} tokens: {first:.0f}. In the second turn: {second:.0f}")
    steps = {"greedy": partial(step, 1), "top-k": partial(step, 1, top_k=50), "top-p": partial(step, 1, top_p=0.9)}
    steps[f"{BATCH} requests"] = partial(step, BATCH)
    for name, median in zip(steps, in_turns(list(steps.values()), args.turns), strict=True):
        print(f"A step, {name}: {median:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", type=Path, help="a decoder with a cache")
    parser.add_argument("--optimum", type=Path, nargs="+", default=[], help="exports of T5 or Whisper")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    print(f"Milliseconds with {args.threads} threads; ONNX Runtime {onnxruntime.__version__}\n")
    if args.chat:
        time_decoder(args.chat, args)
    if args.optimum:
        print("\n| Model | Our form | Same tokens | ONNX Runtime | Ours | Ratio |\n" + "| --- " * 6 + "|")
    for folder in args.optimum:
        compare_encoder_decoder(folder, args)


if __name__ == "__main__":
    main()
