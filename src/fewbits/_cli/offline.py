"""The offline comparison, on a gated feed-forward block and an expert layer with seeded weights."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._cli.arguments import Setup
from fewbits._cli.measures import converted_twin, relative_error, seconds, seconds_in_turns, size
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import explain
from fewbits._ops.gemm.api import gemm
from fewbits._ops.moe.api import moe
from fewbits.nn import Linear
from fewbits.nn._convert.joined import quantize_experts
from fewbits.nn._experts.layer import Experts

# Hidden size, intermediate size and row counts. A GPU needs larger ones to be kept busy.
_BLOCK_SHAPES = {"cpu": (1024, 4096, (1, 16, 256)), "cuda": (4096, 14336, (16, 512, 4096))}


class FeedForward(torch.nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = torch.nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = torch.nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


@torch.no_grad()
def compare(setup: Setup) -> dict[str, Any]:
    return _compare_block(setup) | {"expert_layer": _compare_experts(setup)}


def _compare_block(setup: Setup) -> dict[str, Any]:
    hidden, intermediate, row_counts = _BLOCK_SHAPES[setup.device.type]
    generator = torch.Generator(setup.device).manual_seed(0)
    with torch.device("meta"):
        original = FeedForward(hidden, intermediate).to(setup.dtype)
    for weight in original.to_empty(device=setup.device).parameters():
        weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    converted, _ = converted_twin(original, setup.recipe)
    x = torch.randn(max(row_counts), hidden, generator=generator, dtype=setup.dtype, device=setup.device)
    return {
        **setup.describe(),
        "hidden": hidden,
        "intermediate": intermediate,
        "original": {"bytes": size(original)},
        "converted": {"bytes": size(converted)},
        "runs": [_run(original, converted, x[:rows], setup) for rows in row_counts],
    }


def _run(original: torch.nn.Module, converted: torch.nn.Module, x: torch.Tensor, setup: Setup) -> dict[str, Any]:
    first = next(layer for layer in converted.modules() if isinstance(layer, Linear))
    operand = x if first.activation is None else quantize(x, first.activation)
    times = _kernel_seconds([partial(original, x), partial(converted, x)], x.device)
    return {
        "rows": len(x),
        "kernel": asdict(explain(gemm, operand, first.weight, to=x.dtype)),
        "relative_error": relative_error(converted(x), original(x)),
        "original_seconds": times[0],
        "converted_seconds": times[1],
    }


def _kernel_seconds(runs: list[Callable[[], object]], device: torch.device) -> list[float]:
    """On a GPU the block runs as a CUDA graph, since with few rows Python takes longer than the kernels."""
    return [_graph_seconds(run, device) for run in runs] if device.type == "cuda" else seconds_in_turns(runs, device)


def _graph_seconds(run: Callable[[], object], device: torch.device) -> float:
    run()  # which compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            run()
        return seconds(graph.replay, device)


# Experts, choices of a token, hidden size, intermediate size and token counts. The GPU's are Qwen3-30B-A3B's.
_EXPERT_SHAPES = {"cpu": (16, 4, 1024, 256, (1, 16, 256)), "cuda": (128, 8, 2048, 768, (16, 512, 4096))}


def plain_experts(
    gate_up: torch.Tensor, down: torch.Tensor, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    experts, order = index.flatten().sort()
    offs = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // index.shape[1]], gate_up.mT, offs=offs).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offs)
    return (torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, index.shape) * weights[..., None]).sum(1)


def _compare_experts(setup: Setup) -> dict[str, Any]:
    experts, choices, hidden, intermediate, token_counts = _EXPERT_SHAPES[setup.device.type]
    generator = torch.Generator(setup.device).manual_seed(0)

    def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=setup.dtype, device=setup.device).normal_(std=std, generator=generator)

    gate_up = normal(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    down = normal(experts, hidden, intermediate, std=intermediate**-0.5)
    (gate, up), (last,) = (quantize_experts(stacks, setup.recipe.weight) for stacks in (gate_up.chunk(2, 1), [down]))
    formats: Any = dict.fromkeys(("input_format", "hidden_format"), setup.recipe.activation)
    layer = Experts((gate, up), last, **formats)
    runs = []
    for tokens in token_counts:
        x, (logits, index) = normal(tokens, hidden), normal(tokens, experts).topk(choices)
        routing = index, logits.softmax(-1)
        original, converted = partial(plain_experts, gate_up, down, x, *routing), partial(layer, x, *routing)
        # Neither is a CUDA graph, since on most GPUs PyTorch's grouped product waits for the host.
        times = seconds_in_turns([original, converted], setup.device)
        run = {
            "rows": tokens,
            "kernel": asdict(explain(moe, x, layer.gate_up, layer.down, *routing, **formats)),
            "relative_error": relative_error(converted(), original()),
            "original_seconds": times[0],
            "converted_seconds": times[1],
        }
        runs.append(run)
    return {
        "experts": experts,
        "choices": choices,
        "hidden": hidden,
        "intermediate": intermediate,
        "original": {"bytes": gate_up.nbytes + down.nbytes},
        "converted": {"bytes": size(layer)},
        "runs": runs,
    }
