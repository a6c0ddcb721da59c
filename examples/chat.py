"""A chat with a language model: one line of input for each turn.

pip install transformers jinja2
python examples/chat.py model.onnx HuggingFaceTB/SmolLM2-135M-Instruct

Each turn sends the whole conversation, and the session computes only the part that it does not hold already.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import onnx_fuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an export with a KV cache")
    parser.add_argument("repository", help="the model's name on Hugging Face, for its tokenizer")
    parser.add_argument("--max-new-tokens", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--dtype", choices=("fp16", "bf16"), help="for a GPU")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.repository)
    with tempfile.TemporaryDirectory() as folder:
        fused = Path(folder, "fused.onnx")
        onnx_fuse.fuse(args.model, fused, dtype=args.dtype)
        session = onnx_fuse.InferenceSession(fused)

    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        reused_before, tokens, shown = session.requests().tokens_reused, [], ""
        session.add_request(prompt, max_new_tokens=args.max_new_tokens, stop=tokenizer.eos_token_id)
        for event in session.stream():
            if event.error:
                raise event.error
            tokens.append(event.token)
            # A character may span several tokens.
            text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
            print(text[len(shown) :], end="", flush=True)
            shown = text
        print()
        print(f"({session.requests().tokens_reused - reused_before} of {len(prompt)} tokens reused)", file=sys.stderr)
        messages.append({"role": "assistant", "content": shown})


if __name__ == "__main__":
    main()
