"""What the examples need from Hugging Face's packages."""

from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def load_tokenizer(repository: str) -> Any:
    """It pads and truncates as the repository's file says."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 added this step
