"""Tiny transformers models that attend through fewbits, and their twins that do not."""

import torch
import transformers
from transformers import AutoModelForCausalLM

import fewbits as fb
from fewbits.integrations._attention import function

WINDOW, CAPACITY = 6, 32
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
DECODER = SIZES | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": WINDOW},
    "gemma2": DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": WINDOW},
    "deepseek_v3": SIZES | LATENT | {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.2},
    "llama4_text": DECODER | EXPERTS | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32},
    "doge": DECODER,  # edits its mask
    "bloom": SIZES | {"initializer_range": 0.2},  # adds the mask to scores of its own
    "bert": SIZES | {"intermediate_size": 32, "initializer_range": 0.2},
    "bart": BART | {"vocab_size": 64, "d_model": 32, "init_std": 0.2},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
}


def no_gradients():
    with torch.no_grad():
        yield


def recorded_calls(monkeypatch):
    """The arguments of each call of `attention`."""
    seen = []

    def record(q, k, v, **options):
        seen.append({"k": k, "v": v, **options})
        return fb.attention(q, k, v, **options)

    monkeypatch.setattr(function, "attention", record)
    return seen


def build(name, device, implementation="fewbits", kind=AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    with torch.random.fork_rng(devices=[]):  # so that twins have the same weights
        model = kind.from_config(config, attn_implementation=implementation)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=1)
    return model.to(device).eval()


def twins(name, device, **options):
    return [build(name, device, implementation, **options) for implementation in ("fewbits", "eager")]


def batch(device, padded=True, length=20):
    mask = torch.arange(length) >= torch.tensor([[0], [5 * padded]])
    return torch.randint(3, 64, (2, length)).to(device), mask.long().to(device)


def assert_same(got, expected, bound=2**-13):
    """In float32 the two differ by the order of sums: 2^-24 for each of some two thousand operations in a chain."""
    torch.testing.assert_close(got, expected, rtol=0, atol=bound * expected.abs().max().item())


def in_steps(model, tokens, mask, cache, ends=(9, 10, 11, 18, 19, 20), start=0):
    """The logits of the tokens that are not padding, fed in pieces."""
    pieces = [
        model(tokens[:, a:b], attention_mask=None if mask is None else mask[:, :b], past_key_values=cache).logits
        for a, b in zip((start, *ends), ends, strict=False)
    ]
    return torch.cat(pieces, 1) if mask is None else torch.cat(pieces, 1)[mask[:, start : ends[-1]].bool()]


def assert_linear(calls):
    assert calls
    assert all(call["mask"] is None or call["mask"].shape[1:3] == (1, 1) for call in calls)
