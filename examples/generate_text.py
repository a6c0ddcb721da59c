"""Fuses a language model and streams its answer to a prompt.

pip install huggingface_hub tokenizers
python examples/generate_text.py model.onnx HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

The model is an export with a KV cache; the README shows how to make one.
"""

import argparse
import json
import tempfile
from pathlib import Path

from hub import load_tokenizer
from huggingface_hub import hf_hub_download

import onnx_fuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("repository", help="the model's name on Hugging Face, for its tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which takes the likeliest token")
    parser.add_argument("--dtype", choices=("fp16", "bf16"), help="for a GPU")
    args = parser.parse_args()

    tokenizer = load_tokenizer(args.repository)
    config = json.loads(Path(hf_hub_download(args.repository, "config.json")).read_text())
    with tempfile.TemporaryDirectory() as folder:
        fused = Path(folder, "fused.onnx")
        onnx_fuse.fuse(args.model, fused, dtype=args.dtype)
        session = onnx_fuse.InferenceSession(fused)

    tokens, shown = tokenizer.encode(args.prompt).ids, 0

    def show(_row: int, token: int) -> None:
        nonlocal shown
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may span several tokens
        print(text[shown:], end="", flush=True)
        shown = len(text)

    session.generate(
        [tokens],
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        stop=config.get("eos_token_id", ()),
        on_token=show,
    )
    print()


if __name__ == "__main__":
    main()
