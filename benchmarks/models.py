"""A whole model of Qwen3-8B's shape with seeded weights, in bf16 and with the `fp8` recipe, both compiled.

Each is compiled by Inductor as one graph, and timed as a CUDA graph. The output head stays in bf16.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, StaticCache

import fewbits as fb
import fewbits.integrations.transformers
from benchmarks.timing import race_graphs

SHAPE = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, VOCABULARY, CACHE, PROMPT = 36, 151936, 512, 500
CASES = [(1, 4096), (1, 1), (16, 1)]  # the batch, and the tokens of one step
# The recipe and the attention of each contender.
CONTENDERS = {"sdpa in bf16": (None, "sdpa"), "bf16, our attention": (None, "fewbits"), "fewbits": ("fp8", "fewbits")}


def original(layers: int = LAYERS) -> Any:
    torch.manual_seed(0)
    config = Qwen3Config(**SHAPE, head_dim=128, num_hidden_layers=layers, vocab_size=VOCABULARY)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def contender(model: Any, name: str) -> Any:
    recipe, attention = CONTENDERS[name]
    model = copy.deepcopy(model, {id(each): each for each in model.parameters()})  # the weights are shared
    model.set_attn_implementation(attention)
    return fb.convert(model, recipe) if recipe else model


@torch.no_grad()
def step(model: Any, batch: int, tokens: int) -> Callable[[], torch.Tensor]:
    """A compiled prefill, or a decoding step after a prompt, which gives the last token's logits."""
    generator = torch.Generator("cuda").manual_seed(1)
    text = torch.randint(VOCABULARY, (batch, max(tokens, PROMPT + 1)), device="cuda", generator=generator)
    given: dict[str, Any] = {"input_ids": text[:, -tokens:].contiguous(), "logits_to_keep": 1, "use_cache": True}
    counters: list[torch.Tensor] = []
    if tokens == 1:
        given["past_key_values"] = cache = StaticCache(model.config, max_cache_len=CACHE)
        model(text[:, :PROMPT], past_key_values=cache, logits_to_keep=1)
        counters = [layer.cumulative_length for layer in cache.layers]
    compiled = torch.compile(lambda: model(**given).logits, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def run() -> torch.Tensor:
        logits = compiled()
        if counters:
            torch._foreach_sub_(counters, 1)  # so that the same step can be taken again
        return logits

    return run


def difference(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return round(float((logits.float() - expected.float()).norm() / expected.float().norm()), 3)


@torch.no_grad()
def check_one_layer() -> None:
    """Many random layers amplify every rounding, so it takes a short model to hold the kernels to the reference.

    A last bit that differs moves few activations by a step of FP8, while quantizing moves them all.
    """
    model = original(layers=1)
    ours = contender(model, "fewbits")
    for shape in ((1, 1024), (16, 1)):
        text = torch.randint(VOCABULARY, shape, device="cuda")
        with fb.options(backend="reference"):
            expected = ours(text, logits_to_keep=1).logits
        errors = [difference(each(text, logits_to_keep=1).logits, expected) for each in (ours, model)]
        assert errors[0] < errors[1] < 0.15, errors


def measure() -> Iterator[dict[str, Any]]:
    check_one_layer()
    model = original()
    models = {name: contender(model, name) for name in CONTENDERS}
    for case in CASES:
        torch.compiler.reset()
        steps = {name: step(each, *case) for name, each in models.items()}
        errors = {name: difference(run(), steps["sdpa in bf16"]()) for name, run in steps.items()}
        yield {"shape": case, "times": race_graphs({name: [run] for name, run in steps.items()}), "errors": errors}
