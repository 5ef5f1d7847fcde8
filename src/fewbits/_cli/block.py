"""The offline comparison, on a gated feed-forward block with seeded weights."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._cli.arguments import Setup
from fewbits._cli.measures import converted_twin, relative_error, seconds, size
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import explain
from fewbits._ops.gemm.api import gemm
from fewbits.nn import Linear

# Hidden size, intermediate size and row counts. A GPU needs larger ones to be kept busy.
_SHAPES = {"cpu": (1024, 4096, (1, 16, 256)), "cuda": (4096, 14336, (16, 512, 4096))}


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
    hidden, intermediate, row_counts = _SHAPES[setup.device.type]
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
    return {
        "rows": len(x),
        "kernel": asdict(explain(gemm, operand, first.weight, to=x.dtype)),
        "relative_error": relative_error(converted(x), original(x)),
        "original_seconds": _kernel_seconds(partial(original, x), x.device),
        "converted_seconds": _kernel_seconds(partial(converted, x), x.device),
    }


def _kernel_seconds(run: Callable[[], object], device: torch.device) -> float:
    """On a GPU the block runs as a CUDA graph, since with few rows Python takes longer than the kernels."""
    if device.type != "cuda":
        return seconds(run, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            run()
        return seconds(graph.replay, device)
