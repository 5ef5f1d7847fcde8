"""Calibration's large float32 products. On a CPU our GEMM takes them, at up to twice the speed of PyTorch's."""

from typing import Any

import torch

from fewbits._ops.gemm.api import gemm


def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """`x @ w.mT`."""
    return gemm(x, w) if x.is_cpu else x @ w.mT


def add_product(total: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """Adds `x @ w.mT` in place."""
    return total.add_(gemm(x, w)) if x.is_cpu else total.addmm_(x, w.mT)


def linear(module: torch.nn.Linear, forward: Any, /, input: torch.Tensor) -> torch.Tensor:
    """In place of a linear layer's own `forward`, on a CPU. Only its input gets a gradient."""
    weight, bias = module.weight, module.bias
    if not all(each is None or _is_plain(each) for each in (input, weight, bias)):
        return forward(input)
    return _Linear.apply(input, weight.detach(), None if bias is None else bias.detach())


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.dtype == torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(weight)
        return gemm(x, weight, bias=bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return gemm(gradient, context.saved_tensors[0].mT), None, None
