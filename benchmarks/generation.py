"""The plain `generate` call on seeded weights in the shapes of published models, beside vLLM if installed."""

import gc
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import fewbits as fb

QWEN3 = {"head_dim": 128, "vocab_size": 151936, "num_attention_heads": 32}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-8B": (
        "qwen3",
        QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8, "num_hidden_layers": 36},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        QWEN3
        | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        | {"num_key_value_heads": 4, "num_hidden_layers": 48, "norm_topk_prob": True},
    ),
    "Llama-3.2-1B": (
        "llama",
        {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
        | {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True},
    ),
    "Gemma-3-4B": (
        "gemma3_text",
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "num_attention_heads": 8}
        | {"num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208, "sliding_window": 1024},
    ),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
}
PROMPT, STEPS, LONG_PROMPT = 500, 128, 8192
BATCHES = (1, 16, 64)
BESIDE_VLLM = [("Qwen3-8B", "fp8"), ("Qwen3-8B", "int4_weights"), ("Qwen3-30B-A3B", "fp8")]
BESIDE_BF16 = [("Llama-3.2-1B", "fp8"), ("Gemma-3-4B", "fp8"), ("gpt-oss-20b", "mxfp4_weights")]
BYTES_PER_MS = 4.3e9  # that an H200 reads


def config_of(name: str, **changes: Any) -> Any:
    kind, sizes = SHAPES[name]
    return transformers.AutoConfig.for_model(kind, **sizes | {"max_position_embeddings": 32768} | changes)


def seeded(name: str, recipe: str | None, **changes: Any) -> Any:
    """A layer at a time, so that the 16-bit model is never whole."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(name, **changes), dtype=torch.bfloat16).eval()
    torch.manual_seed(0)
    for part in [*model.model.children(), model.lm_head]:
        for module in part if isinstance(part, torch.nn.ModuleList) else [part]:
            module.to_empty(device="cuda").apply(model._init_weights)
            if recipe and isinstance(part, torch.nn.ModuleList):
                fb.convert(module, recipe)
    model.tie_weights()
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = 2, 0
    return fb.convert(model, recipe) if recipe else model


def seconds(model: Any, batch: int, prompt: int, new_tokens: int, **options: Any) -> float:
    text = (7919 * torch.arange(batch)[:, None] + 31 * torch.arange(prompt)).cuda() % 100000 + 3
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False} | options
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(text, attention_mask=torch.ones_like(text), **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def step_ms(model: Any, batch: int, steps: int = STEPS, rounds: int = 4, **options: Any) -> float:
    """What a further token adds to the call, after the prompt."""
    short, long = (min(seconds(model, batch, PROMPT, n, **options) for _ in range(rounds)) for n in (2, steps + 2))
    return round((long - short) / steps * 1e3, 3)


def prefill_ms(model: Any, prompt: int) -> float:
    """A whole call that gives one token."""
    return round(min(seconds(model, 1, prompt, 1) for _ in range(5)) * 1e3, 2)


def limit_ms(model: Any, batch: int) -> float:
    """The time to read the cache and the weights, with as many experts as random choices would reach."""
    config, total = model.config, 0.0
    for name, weight in [*model.model.layers.named_parameters(), *model.lm_head.named_parameters()]:
        unused = (1 - config.num_experts_per_tok / len(weight)) ** batch if ".experts." in name else 0
        total += weight.nbytes * (1 - unused)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = 4 * config.num_hidden_layers * config.num_key_value_heads * head * batch * (PROMPT + STEPS // 2)
    return round((total + cache) / BYTES_PER_MS, 3)


@torch.no_grad()
def check(name: str, recipe: str) -> None:
    """Many random layers amplify every rounding, so it takes a short model to hold the fast path to the eager one.

    The two must be nearer to each other than quantizing has moved the model.
    """
    text, changes = torch.randint(1000, (2, 70), device="cuda"), {"num_hidden_layers": 2}
    model, original = seeded(name, recipe, **changes), seeded(name, None, **changes)
    result = model.generate(text, max_new_tokens=8, do_sample=False, return_dict_in_generate=True, output_logits=True)
    eager, float_ = (each(result.sequences[:, :-1]).logits[:, -8:].float() for each in (model, original))
    fast = torch.stack(result.logits, 1)
    assert fb.explain(model.generate, text, max_new_tokens=8).kernel == "step"
    assert (fast - eager).norm() < (float_ - eager).norm(), (fast, eager)


def vllm_times(name: str, recipe: str) -> dict[str, float]:
    if importlib.util.find_spec("vllm") is None:
        return {}
    with tempfile.NamedTemporaryFile("r") as output:
        subprocess.run([sys.executable, "-m", "benchmarks.vllm_peer", name, recipe, output.name], check=True)
        return json.load(output)


def measure() -> Iterator[dict[str, Any]]:
    for name, recipe in BESIDE_VLLM + BESIDE_BF16:
        check(name, recipe)
        is_served = (name, recipe) in BESIDE_VLLM
        peer = vllm_times(name, recipe) if is_served else {"batch 1": step_ms(seeded(name, None), 1, 16, 2)}
        model = seeded(name, recipe)
        rows = {
            f"batch {n}": {"fewbits": step_ms(model, n), "limit": limit_ms(model, n)}
            for n in (BATCHES if is_served else (1,))
        }
        if is_served:
            rows |= {f"prefill of {n}": {"fewbits": prefill_ms(model, n)} for n in (PROMPT, LONG_PROMPT)}
        for case, times in rows.items():
            beside = {"vLLM" if is_served else "bfloat16": peer[case]} if case in peer else {}
            yield {"name": f"{name}, {recipe}", "shape": [case], "times": times | beside}
        del model
        gc.collect()
        torch.cuda.empty_cache()
