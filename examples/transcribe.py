"""Speech to text with Whisper. The pieces of 30 seconds are requests that run side by side.

pip install transformers soundfile soxr
python examples/transcribe.py encoder.onnx decoder.onnx openai/whisper-tiny speech.wav

The decoder is that of `python -m models.pretrained`, or Optimum's merged one.
"""

import argparse
import tempfile
from pathlib import Path

import soundfile
import soxr
from transformers import AutoFeatureExtractor, AutoTokenizer

import onnx_fuse

MOST_TOKENS = 224


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("decoder", type=Path)
    parser.add_argument("repository", help="the model's name on Hugging Face, for its features and its tokenizer")
    parser.add_argument("sound", type=Path)
    parser.add_argument("--language", default="en", help="default: %(default)s")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        encoder, decoder = Path(folder, "encoder.onnx"), Path(folder, "decoder.onnx")
        onnx_fuse.fuse(args.encoder, encoder)
        onnx_fuse.fuse(args.decoder, decoder)
        session = onnx_fuse.InferenceSession(decoder, encoder=encoder)

    extractor = AutoFeatureExtractor.from_pretrained(args.repository)
    tokenizer = AutoTokenizer.from_pretrained(args.repository)
    channels, rate = soundfile.read(args.sound, dtype="float32", always_2d=True)
    sound = soxr.resample(channels.mean(axis=1), rate, extractor.sampling_rate)
    pieces = [sound[start : start + extractor.n_samples] for start in range(0, len(sound), extractor.n_samples)]
    features = extractor(pieces, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]

    task = ["<|startoftranscript|>", f"<|{args.language}|>", "<|transcribe|>", "<|notimestamps|>"]
    rows = session.generate(
        [tokenizer.convert_tokens_to_ids(task)] * len(pieces),
        inputs=[{"input_features": piece[None]} for piece in features],
        max_new_tokens=MOST_TOKENS,
        stop=tokenizer.eos_token_id,
    )
    print("".join(tokenizer.batch_decode(rows, skip_special_tokens=True)).strip())


if __name__ == "__main__":
    main()
