"""Two-layer models of many families with random weights: every block fuses, and the values stay."""

import json

import pytest
import transformers

from models.exporters import export
from models.tasks import decoder_task, signal_encoder_task, text_encoder_task
from models.weights import randomize
from programs import call_fuse

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
ALTERNATING = GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
IMAGE = {"image_size": 16, "patch_size": 4}
WINDOWS = IMAGE | {"embed_dim": 32, "depths": [2], "num_attention_heads": [2], "window_size": 2}


def alike(names, options):
    return dict.fromkeys(names.split(), options)


DECODERS = {
    **alike("biogpt bloom gpt2 gpt_bigcode gpt_neox mpt persimmon xglm", {}),
    **alike("apertus arcee cohere diffllama ernie4_5 gemma glm glm4 granite helium llama mistral nemotron", GROUPED),
    **alike("olmo olmo2 phi phi3 qwen2 qwen3 seed_oss smollm3 stablelm starcoder2", GROUPED),
    **alike("cohere2 exaone4 gemma2 gemma3_text granite_swa olmo3", ALTERNATING),
    **alike("codegen gptj", {"rotary_dim": 8}),
    "deepseek_v3": LATENT | {"qk_nope_head_dim": 16, "first_k_dense_replace": 2},
    "minicpm3": LATENT | {"qk_nope_head_dim": 16},
    "falcon": {"multi_query": False},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_oss": ALTERNATING | EXPERTS,
    "mixtral": GROUPED | EXPERTS,
    "opt": {"word_embed_proj_dim": 64, "ffn_dim": 96},
}
TEXT_ENCODERS = {
    **alike("albert bert deberta deberta-v2 electra eurobert flaubert ibert layoutlm megatron-bert mpnet", {}),
    **alike("nomic_bert rembert roberta roformer xlm xlm-roberta", {}),
    "esm": {"position_embedding_type": "rotary"},
    "lilt": {"hidden_size": 96},
    "longt5": {"d_kv": 16, "d_ff": 96, "local_radius": 3},
    "modernbert": {"local_attention": 4, "cls_token_id": 3, "sep_token_id": 4, "global_attn_every_n_layers": 2},
    "xlnet": {"d_head": 16},
}
IMAGE_ENCODERS = {
    **alike("aimv2_vision_model beit clip_vision_model deit dinov2 ijepa mlcd siglip_vision_model vit", IMAGE),
    **alike("swin swinv2", WINDOWS),
    "dinov3_vit": IMAGE | {"num_register_tokens": 2},
}
# PyTorch cannot export these pairs.
NO_EXPORT = {
    "torchscript": {"apertus", "cohere", "cohere2", "diffllama", "ernie4_5", "glm", "glm4", "helium"},
    "dynamo": {"mpt"},
}
CASES = [
    (family, exporter)
    for family in DECODERS | TEXT_ENCODERS | IMAGE_ENCODERS
    for exporter in NO_EXPORT
    if family not in NO_EXPORT[exporter]
]


def make_task(family, attention):
    options = {"attn_implementation": attention} if attention else {}
    if family in IMAGE_ENCODERS:
        config = transformers.AutoConfig.for_model(family, **SIZES | IMAGE_ENCODERS[family])
        model = transformers.AutoModel.from_config(config, **options)
        return signal_encoder_task(model, "pixel_values", (3, *[IMAGE["image_size"]] * 2))
    config = transformers.AutoConfig.for_model(family, **SIZES | TOKENS | (DECODERS | TEXT_ENCODERS)[family])
    if family in DECODERS:
        return decoder_task(transformers.AutoModelForCausalLM.from_config(config, **options))
    model = transformers.AutoModel.from_config(config, **options)
    return text_encoder_task(model.encoder if config.is_encoder_decoder else model)


@pytest.mark.parametrize(("family", "exporter"), CASES)
def test_every_block_fuses(family, exporter, tmp_path):
    """The older exporter gets the attention that is spelled out, and the newer one the family's default."""
    task = make_task(family, "eager" if exporter == "torchscript" else None)
    source, report = tmp_path / "model.onnx", tmp_path / "report.json"
    randomize(task.model)
    export(task, source, exporter)
    call_fuse(source, "--dry-run", "--verify", "--require", "attention", "--report", report)
    blocks = json.loads(report.read_text())["blocks"]
    assert len(blocks) >= SIZES["num_hidden_layers"]
    assert all(block["fusions"]["rotary"] != "declined" for block in blocks)
