"""Embeds a corpus that outgrows one machine with Ray Data, and writes Parquet files. Each actor holds one session.

pip install 'ray[data]' huggingface_hub tokenizers
python examples/embed_corpus.py corpus/ embeddings/ --actors 8 --gpu

It joins the cluster that RAY_ADDRESS names, or starts Ray on this machine. Every node needs the same packages.
"""

import argparse
from pathlib import Path
from typing import Any

import ray
from sentence_search import Embedder

BATCH_SIZE = 256


class EmbedBatch:
    """Ray builds one in each actor, so the model is opened once and serves many batches."""

    def __init__(self, device: str, threads: int) -> None:
        self.embedder = Embedder(device, threads)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "embedding": self.embedder.embed(batch["text"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="a text file with one passage on each line, a folder of them, or a bucket")
    parser.add_argument("embeddings", help="the folder or bucket to write")
    parser.add_argument("--actors", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="cores for each actor (default: %(default)s)")
    parser.add_argument("--gpu", action="store_true", help="give each actor a GPU")
    args = parser.parse_args()

    ray.init(runtime_env={"working_dir": str(Path(__file__).parent)})  # so that the actors can import Embedder
    embedded = ray.data.read_text(args.corpus).map_batches(
        EmbedBatch,
        fn_constructor_args=("cuda" if args.gpu else "cpu", args.threads),
        batch_size=BATCH_SIZE,
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.threads,
        num_gpus=int(args.gpu),
    )
    embedded.write_parquet(args.embeddings)


if __name__ == "__main__":
    main()
