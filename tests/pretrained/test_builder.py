"""What onnxruntime-genai's builder writes by default, from tiny models with random weights."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from programs import call_fuse, call_run, run_bundled, run_session, stock_session

WINDOW, KV_HEADS, HEAD_SIZE, VOCABULARY = 6, 2, 32, 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": ALTERNATING,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **ALTERNATING},
}
PROMPT, NEW_TOKENS = [5, 9, 33, 7, 70, 12, 41, 8, 20], 6


def add_mxfp4_experts(checkpoint):
    """The builder takes gpt-oss's experts in the form in which they were published."""
    tensors = safetensors.torch.load_file(checkpoint)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, depth, columns = tensors[name].shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, columns, depth // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, columns, depth // 32), 122, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, checkpoint, {"format": "pt"})


def build(family, provider, folder):
    source, result = folder / "source", folder / provider
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source)
    add_mxfp4_experts(source / "model.safetensors")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(source)
    options = ["hf_token=false", *(["qmoe_weights_prepacked=0"] if provider == "cuda" else [])]
    flags = ["-i", source, "-o", result, "-c", folder / "cache", "-p", "int4", "-e", provider, "--extra_options"]
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags, *options], check=True)
    return result / "model.onnx"


def empty_caches(model):
    """A layer that evicts gets a cache of the window's size."""
    graph = onnx.load(model, load_external_data=False).graph
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.input[-1].type.tensor_type.elem_type)
    caches = {}
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        evicts = any(attribute.name == "sliding_window_cache" and attribute.i for attribute in node.attribute)
        caches |= {name: np.zeros((1, KV_HEADS, WINDOW * evicts, HEAD_SIZE), dtype) for name in node.input[3:5]}
    return caches


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_model_fuses_verifies_runs_and_generates(family, provider, tmp_path):
    original, fused = build(family, provider, tmp_path), tmp_path / "fused.onnx"
    call_fuse(original, fused, "--verify", "--require", "attention,qkv")
    # ONNX Runtime's CPU has no norms inside GroupQueryAttention, so the CPU's file stands in.
    stands_in = family == "qwen3" and provider == "cuda"
    session = stock_session(build(family, "cpu", tmp_path) if stands_in else original)
    caches, tokens = empty_caches(original), list(PROMPT)
    for step in range(NEW_TOKENS):
        feed = {"input_ids": np.int64([tokens[-1:] if step else tokens]), **caches}
        feed["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        widened = {name: cache.astype(np.float32) for name, cache in caches.items() if stands_in}
        expected, found = run_session(session, feed | widened), run_bundled(fused, feed)
        for name, wanted in expected.items():
            # Both round each product's input, to bytes or to float16.
            np.testing.assert_allclose(found[name], wanted, atol=0.06 * np.abs(wanted).max(), err_msg=name)
        caches = {name: found[name.replace("past_key_values", "present")] for name in caches}
        tokens.append(int(found["logits"][0, -1].argmax()))
    flags = ["--prompt", ",".join(map(str, PROMPT)), "--max-new-tokens", NEW_TOKENS, "--device", "cpu"]
    assert call_run("generate", fused, *flags).stdout.split() == [str(token) for token in tokens[len(PROMPT) :]]
