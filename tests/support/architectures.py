"""Tiny models of many architectures, and an input for each."""

import torch
import transformers

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GQA = SIZES | {"num_key_value_heads": 2, "head_dim": 64}
# Every token goes to every expert, so that rounding cannot change its route.
ROUTED = GQA | {"num_experts_per_tok": 3, "moe_intermediate_size": 128}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
GROUPED = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 8}
DELTA |= {"linear_num_value_heads": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SSM = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
VISION = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
PAIRED = {"vocab_size": 64, "d_model": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIRED |= {"decoder_start_token_id": 1}
SIDES = (("layers", 1), ("attention_heads", 2), ("ffn_dim", 256))
HALVES = PAIRED | {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in SIDES}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
PATCHES = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
PATCHES |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}

TOKENS = torch.arange(3, 15)[None]
CAUSAL, VISUAL, PAIR = "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"
ARCHITECTURES = {
    "llama": (CAUSAL, GQA),
    "smollm2": (CAUSAL, GQA | {"model_type": "llama", "hidden_size": 192, "tie_word_embeddings": True}),
    "qwen2": (CAUSAL, GQA),
    "mistral": (CAUSAL, GQA),
    "gemma2": (CAUSAL, GQA),
    "phi3": (CAUSAL, GQA),
    "olmo2": (CAUSAL, GQA),
    "gpt_neox": (CAUSAL, SIZES),
    "opt": (CAUSAL, SIZES | {"ffn_dim": 256, "word_embed_proj_dim": 128}),
    "starcoder2": (CAUSAL, GQA),
    "hrm_text": (CAUSAL, GQA | {"H_cycles": 1, "L_cycles": 1}),
    "gpt2": (CAUSAL, SIZES),
    "mixtral": (CAUSAL, ROUTED | {"num_local_experts": 3}),
    "qwen2_moe": (CAUSAL, ROUTED | {"num_experts": 3, "shared_expert_intermediate_size": 128}),
    "qwen3_moe": (CAUSAL, ROUTED | {"num_experts": 3}),
    "deepseek_v3": (CAUSAL, ROUTED | LATENT | GROUPED),
    "glm4_moe": (CAUSAL, ROUTED | GROUPED),
    "granitemoe": (CAUSAL, ROUTED | {"num_local_experts": 3}),
    "gpt_oss": (CAUSAL, ROUTED | {"num_local_experts": 3}),
    "llama4_text": (CAUSAL, ROUTED | {"num_local_experts": 3, "intermediate_size_mlp": 128}),
    "mamba": (CAUSAL, SIZES | {"time_step_rank": 32, "state_size": 16}),
    "jamba": (
        CAUSAL,
        ROUTED
        | {"num_hidden_layers": 2, "num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"mamba_dt_rank": 32, "use_mamba_kernels": False},
    ),
    "bamba": (CAUSAL, GQA | SSM | {"num_hidden_layers": 2, "attn_layer_indices": [1]}),
    "lfm2": (CAUSAL, GQA | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": (CAUSAL, GQA | DELTA),
    "qwen4_text": (CAUSAL, GQA | DELTA),
    "qwen3_next": (CAUSAL, ROUTED | DELTA | {"num_experts": 3, "shared_expert_intermediate_size": 128}),
    "llava": (VISUAL, {"text_config": GQA | {"model_type": "llama"}, "vision_config": VISION, "image_token_index": 63}),
    "gemma3": (
        VISUAL,
        {"text_config": GQA, "vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 63},
    ),
    "qwen3_vl": (VISUAL, {"text_config": GQA | MROPE, "vision_config": PATCHES, "image_token_id": 63}),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        HALVES | {"num_mel_bins": 8, "max_source_positions": 8, "begin_suppress_tokens": None},
    ),
    "t5": (PAIR, PAIRED | {"d_ff": 256, "d_kv": 64, "num_layers": 1, "num_heads": 2}),
    "bart": (PAIR, HALVES),
    "bert": ("AutoModelForSequenceClassification", SIZES | {"num_labels": 16}),
    "modernbert": ("AutoModelForMaskedLM", SIZES | {"cls_token_id": 1, "sep_token_id": 2}),
    "nomic_bert": ("AutoModel", SIZES),
    "vit": ("AutoModel", VISION),
}


@torch.no_grad()
def tiny(name, dtype=torch.float32):
    """Its rows differ in size, so that a scale in the wrong place shows."""
    kind, settings = ARCHITECTURES[name]
    settings = {key: dict(each) if isinstance(each, dict) else each for key, each in settings.items()}
    config = transformers.AutoConfig.for_model(**({"model_type": name} | settings))
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        model = getattr(transformers, kind).from_config(config, dtype=dtype)
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1 and "A_log" not in key:
                parameter.normal_(std=0.05).mul_(torch.rand(*parameter.shape[:-1], 1) + 0.5)
            elif key.endswith("projection_weight"):
                parameter.normal_(std=0.05)
    return model.eval()


def inputs_of(name, dtype):
    noise = torch.randn(3 * 28 * 28, generator=torch.Generator().manual_seed(0)).to(dtype)
    kind, inputs = ARCHITECTURES[name][0], {"input_ids": TOKENS}
    if kind == VISUAL:
        inputs = {"input_ids": TOKENS.where(TOKENS > 6, 63), "pixel_values": noise.view(1, 3, 28, 28)}
    if name == "qwen3_vl":
        inputs |= {"pixel_values": noise[:192].view(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (TOKENS <= 6).int()
    elif name == "whisper":
        inputs = {"input_features": noise[:128].view(1, 8, 16), "decoder_input_ids": TOKENS}
    elif name == "vit":
        inputs = {"pixel_values": noise.view(1, 3, 28, 28)}
    elif kind == PAIR:
        inputs["decoder_input_ids"] = TOKENS
    return inputs


@torch.no_grad()
def run(name, model):
    """The model's first result, in float64."""
    return model(**inputs_of(name, model.dtype))[0].double()
