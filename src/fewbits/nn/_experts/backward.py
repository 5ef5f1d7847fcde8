"""Gradients through frozen experts. Quantizing an input counts as the identity."""

from typing import Any, NamedTuple

import torch

from fewbits._fusion import Fused
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.gemm.api import grouped_gemm
from fewbits._ops.gemm.backward import dgrad
from fewbits._ops.moe.backward import Route, activate, activation_gradient, route_of, sum_by_expert
from fewbits._ops.moe.by_expert import differs_by_expert, for_rows
from fewbits._options import state
from fewbits._qtensor import QTensor
from fewbits.nn._layer import Input
from fewbits.nn._training.layer import first_order


class Frozen(NamedTuple):
    """What a layer computes with, apart from its biases."""

    first: tuple[QTensor, ...]  # the gate if there is one, and up
    down: QTensor
    input_format: Input
    hidden_format: Input
    activation: Fused


class ThroughExperts(torch.autograd.Function):
    """Gives the result of `moe` a backward pass, which computes the experts' activations again."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: Any, first_bias: Any, down_bias: Any, index: Any, result: Any, frozen: Any
    ) -> torch.Tensor:
        codes = [q.data for q in (*frozen.first, frozen.down)]  # so that a write to them is noticed
        ctx.save_for_backward(x, weights, first_bias, down_bias, index, *codes)
        ctx.frozen, ctx.settings = frozen, state.text
        return result.clone()  # an input that is returned could not be changed in place

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return (*_gradients(ctx.frozen, gradient, ctx.needs_input_grad, *ctx.saved_tensors[:5]), None, None, None)


def _gradients(
    frozen: Frozen, gradient: torch.Tensor, needs: Any, x: Any, weights: Any, first_bias: Any, bias: Any, index: Any
) -> list[Any]:
    (of_x, of_weights, of_first_bias, of_bias), (experts, _, inner) = needs[:4], frozen.down.shape
    route, dtype = route_of(index, experts), gradient.dtype
    offs, kept, gathered = route.offs, route.kept(), route.gather(gradient)
    halves = [slice(i * inner, (i + 1) * inner) for i in range(len(frozen.first))]
    results: list[Any] = [None] * 4
    if of_x or of_weights or of_first_bias:
        rows: Any = route.gather(x)
        rows = rows.to(dtype) if frozen.input_format is None else quantize(rows, for_route(frozen.input_format, route))
        arguments = [
            grouped_gemm(rows, w, offs, bias=None if first_bias is None else first_bias[:, half], to=torch.float32)
            for w, half in zip(frozen.first, halves, strict=True)
        ]
    if of_weights:
        rows = activate(frozen.activation, arguments, kept, for_route(frozen.hidden_format, route) or dtype)
        results[1] = route.dots(gathered, grouped_gemm(rows, frozen.down, offs, bias=bias, to=dtype)).to(weights.dtype)
    rows = route.weighted(gathered, weights)
    if of_bias:
        results[3] = sum_by_expert(rows, offs).to(bias.dtype)
    if of_x or of_first_bias:
        rows = activation_gradient(frozen.activation, arguments, kept, dgrad(rows, frozen.down, offs), halves)
    if of_first_bias:
        results[2] = sum_by_expert(rows, offs).to(first_bias.dtype)
    if of_x:
        parts = [dgrad(rows[:, half], w, offs) for w, half in zip(frozen.first, halves, strict=True)]
        results[0] = route.sum_by_token(parts[0] + parts[1] if parts[1:] else parts[0], x.dtype)
    return results


def for_route(to: Input, route: Route) -> Input:
    """With any parameters for each expert spread over its rows."""
    return for_rows(to, route.owners()) if differs_by_expert(to) else to
