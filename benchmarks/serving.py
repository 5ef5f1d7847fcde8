"""vLLM alone and with fewbits, on the same seeded checkpoints. Each engine has a process of its own.

`python -m benchmarks.serving MODEL RECIPE OUTPUT.json` is that process, and FEWBITS_VLLM=1 makes it ours. With
`--soak SECONDS` it serves and cancels requests for so long, and records its memory.
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.generation import BATCHES, BESIDE_VLLM, PROMPT, STEPS
from benchmarks.vllm_peer import ENVIRONMENT, served_config
from fewbits.integrations._vllm import SWITCH
from fewbits.integrations._vllm.launching import GRAPHED_TOKENS, graph_sizes

REQUESTS, PROMPTS, ANSWERS = 500, (32, 1024), (16, 512)  # the lengths' logarithms are uniform
LIMITS = {"max_model_len": 2048, "max_num_seqs": 96, "max_num_batched_tokens": 8192}
CACHED_TOKENS = 45056
# For `difference`, where unrelated results give 1.4. So many random layers amplify every rounding: two runs in plain
# PyTorch with FP8 activations differ by 0.32, if one first rounds them to bfloat16.
ROUNDING = {"fp8": 0.5, "int4_weights": 0.25}
_names = map(str, itertools.count())


def _matrix(rows: int, columns: int, gain: float, recipe: str) -> dict[str, torch.Tensor]:
    size = gain / math.sqrt(columns)
    if recipe == "fp8":
        scales = (torch.rand(rows // 128, columns // 128) + 0.5) * (size / 64)
        return {"weight": (torch.randn(rows, columns) * 64).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
    codes = torch.randint(1, 16, (rows, columns // 8, 8), dtype=torch.int32) << torch.arange(
        0, 32, 4, dtype=torch.int32
    )
    scales = (torch.rand(rows, columns // 128) + 0.5) * (size / 4.3)
    shape = torch.tensor([rows, columns])
    return {"weight_packed": codes.sum(2, dtype=torch.int32), "weight_scale": scales.bfloat16(), "weight_shape": shape}


def _layer(config: Any, recipe: str) -> dict[str, torch.Tensor]:
    """Attention picks out a few keys, and each branch adds less than the residual holds, as in a trained model."""
    width, head, experts = config.hidden_size, config.head_dim, getattr(config, "num_experts", 0)
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    inner = config.moe_intermediate_size if experts else config.intermediate_size
    shapes = {"self_attn.q": (queries, width, 1), "self_attn.o": (width, queries, 0.5)}
    shapes |= dict.fromkeys(("self_attn.k", "self_attn.v"), (keys, width, 1))
    for mlp in [f"mlp.experts.{i}" for i in range(experts)] or ["mlp"]:
        shapes |= {f"{mlp}.gate": (inner, width, 1), f"{mlp}.up": (inner, width, 1), f"{mlp}.down": (width, inner, 0.5)}
    found = {f"{name}_proj.{k}": v for name, shape in shapes.items() for k, v in _matrix(*shape, recipe).items()}
    found |= {f"{name}_layernorm.weight": torch.rand(width) + 0.5 for name in ("input", "post_attention")}
    found |= {f"self_attn.{name}_norm.weight": torch.rand(head) + 1 for name in "qk"}
    return found | ({"mlp.gate.weight": torch.randn(experts, width) / math.sqrt(width)} if experts else {})


def checkpoint(config: Any, recipe: str, device: str = "cuda") -> Iterator[tuple[str, torch.Tensor]]:
    """Its tensors are made on the device, and go through vLLM's loaders."""
    torch.manual_seed(0)
    for number in range(config.num_hidden_layers):
        with torch.device(device):
            layer = _layer(config, recipe)
        yield from ((f"model.layers.{number}.{name}", tensor) for name, tensor in layer.items())
    shape = config.vocab_size, config.hidden_size
    yield "model.embed_tokens.weight", torch.randn(shape, device=device)
    yield "model.norm.weight", torch.ones(shape[1], device=device)
    yield "lm_head.weight", torch.randn(shape, device=device).div_(math.sqrt(shape[1]))


def engine(config: Any, recipe: str, device: str = "cuda", **options: Any) -> Any:
    """Compiled, with full CUDA graphs for decoding and piecewise ones otherwise. vLLM alone gets our graphs' sizes."""
    from vllm import LLM
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    tensors = mock.patch.object(DefaultModelLoader, "get_all_weights", lambda *_: checkpoint(config, recipe, device))
    token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    memory = {"kv_cache_memory_bytes": token * CACHED_TOKENS, "gpu_memory_utilization": 0.02}
    sizes = {
        "prefill_cudagraph_capture_token_sizes": graph_sizes(GRAPHED_TOKENS),
        "max_decode_cudagraph_capture_requests": LIMITS["max_num_seqs"],
    }
    options = options if os.environ.get(SWITCH) == "1" else {"compilation_config": sizes} | options
    with tempfile.TemporaryDirectory() as folder, tensors:
        config.save_pretrained(folder)
        return LLM(folder, skip_tokenizer_init=True, max_logprobs=256, **LIMITS | memory | options)


def _submit(llm: Any, prompt: list[int], new_tokens: int, **options: Any) -> str:
    from vllm import SamplingParams

    options = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, "detokenize": False} | options
    llm.llm_engine.add_request(name := next(_names), {"prompt_token_ids": prompt}, SamplingParams(**options))
    return name


def _finished(llm: Any) -> dict[str, Any]:
    found = {}
    while llm.llm_engine.has_unfinished_requests():
        found |= {each.request_id: each.outputs[0] for each in llm.llm_engine.step() if each.finished}
    return found


def _text(draws: random.Random, length: int) -> list[int]:
    return [draws.randrange(3, 30000) for _ in range(length)]


def _length(draws: random.Random, bounds: tuple[int, int]) -> int:
    return round(math.exp(draws.uniform(*map(math.log, bounds))))


def log_probabilities(llm: Any) -> list[list[float]]:
    """Of 256 tokens, after each prompt and at two further steps. One token is allowed, so all engines see one text."""
    draws, rows = random.Random(0), []
    for batch in (1, 3, 16):
        names = [
            _submit(
                llm,
                _text(draws, _length(draws, PROMPTS)),
                3,
                logprob_token_ids=[*range(256)],
                allowed_token_ids=[3 + i],
            )
            for i in range(batch)
        ]
        found = _finished(llm)
        rows += [[step[token].logprob for token in range(256)] for name in names for step in found[name].logprobs]
    return rows


def difference(first: list[list[float]], second: list[list[float]]) -> float:
    """In the row where it is largest, as a root mean square over the spread."""
    a, b = torch.tensor(first), torch.tensor(second)
    return float(((a - b).square().mean(1).sqrt() / a.std(1)).max())


def step_ms(llm: Any, batch: int) -> float:
    """The median over runs of 16 steps, with the scheduler and the sampler, once every prompt has been read."""
    draws, times = random.Random(batch), []
    for _ in range(batch):
        _submit(llm, _text(draws, PROMPT), STEPS + 16)
    while len(llm.llm_engine.step()) < batch:
        pass
    for _ in range(STEPS // 16):
        start = time.perf_counter()
        tokens = sum(len(llm.llm_engine.step()) for _ in range(16))
        times.append((time.perf_counter() - start) * batch / tokens)
    _finished(llm)
    return round(statistics.median(times) * 1e3, 3)


def mixed_ms(llm: Any) -> float:
    """From the first step to the last, for requests that all wait at the start."""
    draws = random.Random(REQUESTS)
    for _ in range(REQUESTS):
        _submit(llm, _text(draws, _length(draws, PROMPTS)), _length(draws, ANSWERS))
    start = time.perf_counter()
    assert len(_finished(llm)) == REQUESTS
    return round((time.perf_counter() - start) * 1e3)


def times(llm: Any) -> dict[str, float]:
    return {f"batch {n}": step_ms(llm, n) for n in BATCHES} | {f"{REQUESTS} requests": mixed_ms(llm)}


def soak(llm: Any, seconds: float) -> Iterator[dict[str, int]]:
    """Counts and megabytes, twenty times. The load swings between 1 and 200 requests, and some share a prefix."""
    import psutil

    draws, running, counts, start = random.Random(0), [], {"finished": 0, "cancelled": 0}, time.perf_counter()
    prefixes = [[], [], _text(draws, 100), _text(draws, 300)]
    for sample in range(1, 21):
        while (now := time.perf_counter() - start) < seconds * sample / 20:
            while len(running) < 200 ** abs(math.sin(now / 5)):
                prompt = draws.choice(prefixes) + _text(draws, _length(draws, PROMPTS))
                running.append(_submit(llm, prompt, _length(draws, ANSWERS), temperature=draws.choice((0, 1))))
            if draws.random() < len(running) / 500:
                llm.llm_engine.abort_request([running.pop(draws.randrange(len(running)))])
                counts["cancelled"] += 1
            for name in [each.request_id for each in llm.llm_engine.step() if each.finished]:
                running.remove(name)
                counts["finished"] += 1
        memory = {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
        memory["host"] = psutil.Process().memory_info().rss
        yield {"seconds": round(now)} | counts | {name: each >> 20 for name, each in memory.items()}
    llm.llm_engine.abort_request(running)


def _served(name: str, recipe: str, switch: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("r") as output:
        command = [sys.executable, "-m", "benchmarks.serving", name, recipe, output.name]
        subprocess.run(command, check=True, env=os.environ | ENVIRONMENT | {SWITCH: switch})
        return json.load(output)


def rows(name: str, recipe: str, ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    error = difference(theirs["log-probabilities"], ours["log-probabilities"])
    assert 0 < error < ROUNDING[recipe], error
    for case, time_ in ours["times"].items():
        found = {"fewbits": time_, "vLLM": theirs["times"][case]}
        yield {"name": f"{name}, {recipe}", "shape": [case], "times": found, "difference": round(error, 3)}


def measure() -> Iterator[dict[str, Any]]:
    for name, recipe in BESIDE_VLLM if find_spec("vllm") else ():
        yield from rows(name, recipe, _served(name, recipe, "1"), _served(name, recipe, "0"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "recipe", "output"):
        parser.add_argument(name)
    parser.add_argument("--soak", type=float, metavar="SECONDS")
    arguments, start = parser.parse_args(), time.perf_counter()
    os.environ.update(ENVIRONMENT)  # before vLLM reads it
    llm = engine(served_config(arguments.model, arguments.recipe), arguments.recipe)
    start_up = {"start-up": round((time.perf_counter() - start) * 1e3)}
    found: dict[str, Any] = {"log-probabilities": log_probabilities(llm)}
    found |= {"soak": list(soak(llm, arguments.soak))} if arguments.soak else {"times": times(llm) | start_up}
    Path(arguments.output).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
