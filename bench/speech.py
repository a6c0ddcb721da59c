"""Times Whisper-small's generation on a GPU beside transformers' `generate`, in fp16 and with random weights.

Usage: python3 -m bench.speech FOLDER [--batches 1,16]    It needs the package onnx_fuse.
Both sides start from spectrograms on the host, run the encoder, and make the same number of tokens.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, WhisperConfig, WhisperForConditionalGeneration

import onnx_fuse
from models.exporters import export
from models.pretrained import seq2seq_tasks

PROMPT, NEW_TOKENS, SPECTROGRAM, TURNS = [50258, 50259, 50359, 50363], 100, (80, 3000), 2
SIZES = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
CONFIG: dict[str, Any] = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIZES.items()}


def prepare(folder: Path) -> Any:
    """Leaves the fused files in the folder for later calls."""
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=768, **CONFIG)).eval()
    tasks = seq2seq_tasks(model, speech=True)
    for part in ("encoder", "decoder"):
        if not (folder / f"{part}.onnx").exists():
            export(tasks[part], folder / part / "model.onnx", "torchscript")
            onnx_fuse.fuse(folder / part / "model.onnx", folder / f"{part}.onnx", dtype="fp16")
    return model


def peer_tokens(model: Any, sounds: np.ndarray) -> int:
    """The general loop, since Whisper's own only adds work around it."""
    prompts = torch.tensor([PROMPT] * len(sounds), device=model.device)
    options = GenerationConfig(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, decoder_start_token_id=PROMPT[0])
    features = torch.from_numpy(sounds).to(model.device, model.dtype)
    generate = partial(GenerationMixin.generate, model, features, options, decoder_input_ids=prompts)
    return int(generate()[:, len(PROMPT) :].cpu().numel())


def own_tokens(session: onnx_fuse.InferenceSession, sounds: np.ndarray) -> int:
    inputs = [{"input_features": sound[None]} for sound in sounds]
    return sum(map(len, session.generate([PROMPT] * len(sounds), inputs=inputs, max_new_tokens=NEW_TOKENS)))


def tokens_per_second(generate: Callable[[np.ndarray], int], batch: int) -> float:
    """Each turn has other sounds, so that nothing is reused. The first only warms up."""
    rates = []
    for turn in range(1 + TURNS):
        sounds = np.random.default_rng([turn, batch]).standard_normal((batch, *SPECTROGRAM), np.float32)
        start = time.perf_counter()
        rates.append(generate(sounds) / (time.perf_counter() - start))
    return max(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", default="1,16", help="default: %(default)s")
    args = parser.parse_args()
    model = prepare(args.folder).cuda().half()
    session = onnx_fuse.InferenceSession(
        args.folder / "decoder.onnx", encoder=args.folder / "encoder.onnx", device="cuda"
    )
    print("| Batch | transformers | Ours | Ratio |\n" + "| --- " * 4 + "|")
    for batch in map(int, args.batches.split(",")):
        theirs = tokens_per_second(partial(peer_tokens, model), batch)
        ours = tokens_per_second(partial(own_tokens, session), batch)
        print(f"| {batch} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
