"""A linear layer's forward and backward pass, with all quantizing counted, beside bf16 and torchao's float8."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import fewbits as fb
from benchmarks.timing import race_eagerly

TOKENS, FEATURES = 16384, (4096, 14336)
RECIPES = ["fp8", "fp8_tensor", "fp8_delayed"]


def with_torchao(layer: torch.nn.Module) -> Any:
    """Its default, per-tensor current scaling, which is meant to be compiled."""
    from torchao.float8 import convert_to_float8_training

    return torch.compile(convert_to_float8_training(layer), dynamic=False)


def contenders() -> dict[str, Callable[[torch.nn.Module], Any]]:
    ours = {recipe: partial(fb.convert, recipe=recipe, trainable=True) for recipe in RECIPES}
    return {"bf16": lambda layer: layer, **ours} | ({"torchao": with_torchao} if find_spec("torchao") else {})


def step(layer: Any, x: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The result and both gradients."""
    x = x.detach().requires_grad_()
    result = layer(x)
    return result.detach(), *torch.autograd.grad(result, (x, layer.weight), gradient)


def saved_bytes(layer: Any, x: torch.Tensor) -> int:
    """Of all that the backward pass keeps, but for the weight itself."""
    sizes = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        layer(x.detach().requires_grad_())
    return sum(size for place, size in sizes.items() if place != layer.weight.untyped_storage().data_ptr())


def measure() -> Iterator[dict[str, Any]]:
    original = torch.nn.Linear(*FEATURES, bias=False, device="cuda", dtype=torch.bfloat16)
    x, gradient = (torch.randn(TOKENS, size, device="cuda", dtype=torch.bfloat16) for size in FEATURES)
    layers = {name: convert(copy.deepcopy(original)) for name, convert in contenders().items()}
    expected = step(original, x, gradient)
    for name, layer in layers.items():
        for ours, theirs in zip(step(layer, x, gradient), expected, strict=True):
            # e5m2 rounds by 5.3% rms and e4m3 by 2.6%, which make 5.9% in a product.
            assert (ours.float() - theirs).norm() < 0.07 * theirs.float().norm(), name
    yield {
        "shape": (TOKENS, *FEATURES),
        "times": race_eagerly({name: [partial(step, layer, x, gradient)] for name, layer in layers.items()}),
        "saved_bytes": {name: saved_bytes(layer, x) for name, layer in layers.items()},
    }
