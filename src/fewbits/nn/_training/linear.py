"""The linear layer whose three products are in low precision."""

from typing import Any

import torch

from fewbits._checks import check_floats
from fewbits._compat import unsafe_view
from fewbits._ops.gemm.api import gemm, grouped_gemm
from fewbits._ops.gemm.backward import grouped_wgrad
from fewbits._ops.moe.backward import sum_by_expert
from fewbits._options import state
from fewbits.nn._interop.adapters import watch_adapters
from fewbits.nn._layer import check_local, result_dtype
from fewbits.nn._recipes import Recipe
from fewbits.nn._training.layer import (
    GRADIENT,
    INPUT,
    WEIGHT,
    Quantizer,
    TrainableLayer,
    enter_training,
    first_order,
    save_operands,
    saved_operands,
)


class TrainableLinear(TrainableLayer, torch.nn.Linear):
    """A `torch.nn.Linear` that `convert(model, recipe, trainable=True)` has given low-precision products.

    Its `weight` and `bias` are the parameters that it had. The result has the input's dtype or, under autocast, the
    dtype of autocast.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    _transposed: bool  # whether the weight is [in_features, out_features], as in GPT-2

    def __init__(self) -> None:
        raise TypeError("a TrainableLinear is made by fewbits.convert(torch.nn.Linear(...), recipe, trainable=True)")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        check_local(input, self.weight)
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(f"input has shape {tuple(input.shape)}; it must have a last axis of {self.in_features}")
        x, weight = input.reshape(-1, self.in_features), self.weight.mT if self._transposed else self.weight
        result = linear(x, weight, self.bias, self._quantizer(0, weight.device), result_dtype(input))
        return with_batch_axes(result, input)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._transposed:
            watch_adapters()

    def _leave_training(self) -> None:
        super()._leave_training()
        del self._transposed

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_formats()}"


def with_batch_axes(result: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """Not as a view, like `torch.matmul`: a write in place to a view drops the hooks that `fully_shard` puts on it."""
    return unsafe_view(result, [*input.shape[:-1], result.shape[-1]])


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    quantize: Quantizer,
    dtype: torch.dtype,
    to: torch.dtype | None = None,
    offs: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ weight.mT + bias` for a matrix x. Unquantized operands have `dtype`, and by default so has the result.

    With `offs` there is a weight and a bias for each group of rows, and the groups are padded as a `Route`'s are.
    """
    trains = torch.is_grad_enabled() and weight.requires_grad
    return _Linear.apply(x, weight, bias, offs, quantize, (dtype, to or dtype), trains)


class _Linear(torch.autograd.Function):
    """The input is saved as its column-wise copy alone.

    The weight's is made in the backward pass: saved, it would keep every layer's whole weight alive under FSDP.
    """

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: Any, bias: Any, offs: Any, quantize: Quantizer, dtypes: Any, trains: bool
    ) -> torch.Tensor:
        (dtype, to), known = dtypes, quantize.known()
        inputs = quantize(x, INPUT, known, dtype, columns=trains)
        weights = quantize(weight, WEIGHT, known, dtype, columns=False)
        scale = quantize.weight_scale(weights.rows)
        save_operands(ctx, inputs.columns if trains else None, weight, scale, offs, known, inputs.amax, weights.amax)
        ctx.quantize, ctx.dtypes = quantize, (x.dtype, None if bias is None else bias.dtype, dtype)
        ctx.settings = state.text
        return _product(inputs.rows, weights.rows, offs, bias=bias, to=to)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        inputs, weight, scale, offs, known, *maxima = saved_operands(ctx)
        (of_x, of_weight, of_bias), quantize, dtype = ctx.needs_input_grad[:3], ctx.quantize, ctx.dtypes[2]
        is_dense = offs is None
        rows, columns, sums, amax = quantize(
            gradient, GRADIENT, known, dtype, rows=of_x, columns=of_weight, sums=of_bias and is_dense
        )
        results: list[Any] = [None] * 7
        if of_x:
            weights = quantize(weight, WEIGHT, known, dtype, rows=False, scale=scale)
            results[0] = _product(rows, weights.columns, offs, to=ctx.dtypes[0])
        if of_weight:
            to = weight.dtype
            results[1] = gemm(columns, inputs, to=to) if is_dense else grouped_wgrad(columns, inputs, offs, to)
        if of_bias:
            results[2] = (sums if is_dense else sum_by_expert(gradient, offs)).to(ctx.dtypes[1])
        quantize.record(*maxima, amax)
        return tuple(results)


def _product(x: Any, weight: Any, offs: torch.Tensor | None, **keywords: Any) -> torch.Tensor:
    return gemm(x, weight, **keywords) if offs is None else grouped_gemm(x, weight, offs, **keywords)


def adopt_trainable(module: Any, transposed: bool, recipe: Recipe, generator: torch.Generator | None) -> None:
    """Turns a linear module into a `TrainableLinear`. It stays the same object, with the same parameters."""
    if transposed:
        watch_adapters()
    enter_training(module, TrainableLinear)
    module.out_features, module.in_features = module.weight.shape[:: -1 if transposed else 1]
    module._transposed = transposed
    module._configure(recipe, generator, 1, module.weight.device)
