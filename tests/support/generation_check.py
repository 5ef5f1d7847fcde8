"""Tiny language models, and `generate` held to the model's own forward pass."""

import copy

import torch
import transformers
from architectures import ARCHITECTURES, CAUSAL, VISUAL

import fewbits as fb

TWO_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# What makes an architecture differ, where the usual tiny one leaves that out.
CHANGES = {
    "mistral": {"sliding_window": 8},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0},
    "gpt_oss": WINDOWED,
    "deepseek_v3": {"num_key_value_heads": 4},
    "smollm2": {"hidden_size": 192},
}
OTHERS = dict.fromkeys(("qwen3", "gemma3_text", "cohere", "glm4", "phi", "granite", "stablelm"), "llama")
CHANGES["gemma3_text"] = WINDOWED


@torch.no_grad()
def language_model(name, dtype=torch.float32, device="cpu", **changes):
    """Its norms have weights of their own, and its attention is far from uniform."""
    kind, settings = ARCHITECTURES.get(name) or ARCHITECTURES[OTHERS.get(name, "llama")]
    assert kind in (CAUSAL, VISUAL)
    own = {"model_type": name} | copy.deepcopy(settings) | (TWO_LAYERS if kind == CAUSAL else {})
    config = transformers.AutoConfig.for_model(**own | CHANGES.get(name, {}) | changes)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        model = getattr(transformers, kind).from_config(config, dtype=dtype)
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1 and "A_log" not in key:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif "norm" in key or key.endswith(("bias", "sinks")):
                parameter.add_(0.3 * torch.randn(parameter.shape))
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model.to(device).eval()


def prompts(rows, length, padded=False, device="cpu"):
    """Row i of a padded batch starts with 2 i tokens of padding."""
    tokens = torch.randint(3, 60, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= 2 * padded * torch.arange(rows)[:, None] % length
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


class Forced(transformers.LogitsProcessor):
    """Leads to a given text, so that two runs can be compared at every step."""

    def __init__(self, text):
        self.text = text

    def __call__(self, so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, self.text[:, so_far.shape[1], None], 0.0)


def logits_of(model, inputs, new_tokens, text=None, **options):
    """The text, and the logits as [rows, steps, vocabulary]."""
    named = {"max_new_tokens": new_tokens, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**inputs, **named, logits_processor=[] if text is None else [Forced(text)], **options)
    return result.sequences, torch.stack(result.logits, 1).double()


def errors(actual, exact):
    """Of each row at each step, relative to the size of its logits."""
    return (actual - exact).norm(dim=-1) / exact.norm(dim=-1)


def check_steps(model, inputs, new_tokens):
    """In float32 with unquantized activations, the two paths differ only in the order of their sums.

    Those have at most 2^9 terms, and a token passes a few dozen of them. So they agree to 2^-24 * 2^9 = 3e-5.
    """
    text, fast = logits_of(model, inputs, new_tokens)
    _, eager = logits_of(model, inputs, new_tokens, text, disable_compile=True)
    assert errors(fast, eager).max() < 3e-5


def check_rounding(model, inputs, new_tokens):
    """In 16 bits, the fast path is about as near to the same weights in float32 as the eager path is.

    Rounding moves an activation to the next code now and then, so each path's error is noise of one size.
    """
    text, fast = logits_of(model, inputs, new_tokens)
    _, eager = logits_of(model, inputs, new_tokens, text, disable_compile=True)
    _, exact = logits_of(fb.revert(copy.deepcopy(model), torch.float32).float(), inputs, new_tokens, text)
    ours, theirs = errors(fast, exact), errors(eager, exact)
    assert ours.median() < 1.25 * theirs.median() and ours.max() < 2 * theirs.max(), (ours, theirs)
    return ours.median().item(), theirs.median().item()


def explained(model, inputs, **options):
    return fb.explain(model.generate, **inputs, **{"max_new_tokens": 4, "do_sample": False} | options)
