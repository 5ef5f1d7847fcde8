"""The offline comparison on an expert layer with seeded weights."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._cli.arguments import Setup
from fewbits._cli.measures import relative_error, seconds, size
from fewbits._ops.core.explain import explain
from fewbits._ops.moe.api import moe
from fewbits.nn._convert.joined import quantize_experts
from fewbits.nn._experts.layer import Experts

# Experts, choices of a token, hidden size, intermediate size and token counts. The GPU's are Qwen3-30B-A3B's.
_SHAPES = {"cpu": (16, 4, 1024, 256, (1, 16, 256)), "cuda": (128, 8, 2048, 768, (16, 512, 4096))}


def plain_experts(
    gate_up: torch.Tensor, down: torch.Tensor, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    experts, order = index.flatten().sort()
    offs = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // index.shape[1]], gate_up.mT, offs=offs).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offs)
    return (torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, index.shape) * weights[..., None]).sum(1)


@torch.no_grad()
def compare(setup: Setup) -> dict[str, Any]:
    experts, choices, hidden, intermediate, token_counts = _SHAPES[setup.device.type]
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
        runs.append(
            {
                "rows": tokens,
                "kernel": asdict(explain(moe, x, layer.gate_up, layer.down, *routing, **formats)),
                "relative_error": relative_error(converted(), original()),
                # Neither is a CUDA graph, since on most GPUs PyTorch's grouped product waits for the host.
                "original_seconds": seconds(original, setup.device),
                "converted_seconds": seconds(converted, setup.device),
            }
        )
    return {
        "experts": experts,
        "choices": choices,
        "hidden": hidden,
        "intermediate": intermediate,
        "original": {"bytes": gate_up.nbytes + down.nbytes},
        "converted": {"bytes": size(layer)},
        "runs": runs,
    }
