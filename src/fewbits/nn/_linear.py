"""The quantized linear layer."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from fewbits._checks import check_device, check_floats, check_shape
from fewbits._formats import Format
from fewbits._ops.gemm import gemm
from fewbits._ops.quantize import quantize
from fewbits._ops.transposed import times_weight
from fewbits._options import state
from fewbits._qtensor import Calibrated, QTensor, as_input, fit_parameter, format_of, part_names
from fewbits.nn._adapters import guard_against_merging
from fewbits.nn._joined import quantize_weight
from fewbits.nn._layer import (
    Input,
    QuantizedLayer,
    as_parameter,
    check_local,
    check_quantizable,
    describe_input,
    result_dtype,
)
from fewbits.nn._recipes import Recipe, as_recipe, check_formats
from fewbits.nn._trainable import TrainableLayer, save_operands, saved_operands


class Linear(QuantizedLayer, torch.nn.Linear):
    """`x @ weight.mT + bias` with a frozen, quantized weight.

    The result has the input's dtype or, under autocast, the dtype of autocast. The input and the bias get gradients,
    which pass straight through the input's quantization. It is a `torch.nn.Linear` so that peft adapts it.

    Args:
        weight: [out_features, in_features]. The layer shares its memory.
        bias: [out_features]. It becomes a parameter, and is not quantized.
        activation: The format to which each input is quantized. None uses the input as it is. The layer keeps a
            copy of the parameters of a `Calibrated`, which must be the same for every row.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    compute_dtype = torch.float32  # in which peft makes and loads an adapter
    _siblings: Any = None  # the `Siblings` with which it shares its input

    def __init__(
        self, weight: QTensor, bias: torch.Tensor | None = None, *, activation: Format | str | Calibrated | None = None
    ) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(weight, QTensor):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be a QTensor. "
                "To quantize a torch.nn.Linear, use Linear.from_float"
            )
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [out_features, in_features]")
        if bias is not None:
            check_floats("bias", bias)
            check_shape("bias", bias.shape, weight.shape[:1])
            check_device("bias", bias.device, "weight", weight.device)
        self.register_parameter("bias", as_parameter(bias))
        activation = as_input(activation, "activation")
        check_formats(weight.format, format_of(activation))
        if isinstance(activation, Calibrated):
            for name in part_names(activation.format)[1:]:
                if isinstance(given := getattr(activation, name), torch.Tensor):
                    _check_for_any_rows(f"activation.{name}", given, activation.format, weight.shape[1])
        self._configure(weight, activation)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, recipe: Recipe | str = "fp8") -> "Linear":
        """A new layer from the present weight and bias of `linear`, which is not changed.

        Nothing else is carried over: neither hooks nor a subclass's `forward`.
        """
        if isinstance(linear, Linear):
            raise TypeError("linear is already quantized; it must be a torch.nn.Linear with a floating weight")
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; it must be a torch.nn.Linear")
        recipe = as_recipe(recipe)
        weight, bias = linear.weight, linear.bias
        check_quantizable("linear.weight", weight)
        copied = None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(quantize_weight(weight, recipe.weight), copied, activation=recipe.activation).train(linear.training)

    def _configure(self, weight: QTensor, activation: Input) -> None:
        self.out_features, self.in_features = weight.shape
        self._hold(weight=weight)
        self._hold_input("activation", activation, weight.device)
        guard_against_merging()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guard_against_merging()

    def reset_parameters(self) -> None:
        """The weight is frozen, so nothing changes."""

    @property
    def weight(self) -> QTensor:  # type: ignore[override]
        """The quantized weight, which shares the layer's memory."""
        return self._weight("weight")

    @property
    def activation(self) -> Input:
        """What each input is quantized to. The parameters of a `Calibrated` share the layer's memory."""
        return self._lend_input("activation")

    @property
    def _activation(self) -> Input:
        return self._input("activation")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        bias, siblings = self.bias, self._siblings
        check_local(input, bias)
        if siblings is not None and siblings.may_share() and not needs_gradient(input, siblings.layers):
            return siblings.product(self, input)
        dtype = result_dtype(input)
        return self._product(input, bias, dtype, dtype)

    def _product(self, x: torch.Tensor, bias: Any, dtype: torch.dtype, to: torch.dtype) -> torch.Tensor:
        """Unquantized operands have `dtype`, and the result has `to`."""
        if needs_gradient(x, (self,)):
            return _Frozen.apply(x, bias, self.weight, self._activation, (dtype, to))
        return gemm(as_operand(x, self._activation, dtype), self.weight, bias=bias, to=to)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight={self.weight.format}, activation={describe_input(self._activation)}"
        )


def needs_gradient(input: torch.Tensor, layers: Iterable[Linear]) -> bool:
    return torch.is_grad_enabled() and (
        input.requires_grad or any(layer.bias is not None and layer.bias.requires_grad for layer in layers)
    )


class _Frozen(torch.autograd.Function):
    """Nothing is saved but the weight."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: Any, weight: QTensor, to: Input, dtypes: Any) -> torch.Tensor:
        save_operands(ctx, weight)
        ctx.dtypes, ctx.settings = (x.dtype, None if bias is None else bias.dtype, dtypes[0]), state.text
        return gemm(as_operand(x, to, dtypes[0]), weight, bias=bias, to=dtypes[1])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = times_weight(gradient.to(ctx.dtypes[2]), saved_operands(ctx)[0], ctx.dtypes[0], ctx.settings)
        if ctx.needs_input_grad[1]:
            rows = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
            of_bias = rows.sum(0, dtype=torch.float32).to(ctx.dtypes[1])
        return of_x, of_bias, None, None, None


def as_operand(input: torch.Tensor, to: Input, dtype: torch.dtype) -> torch.Tensor | QTensor:
    return input.to(dtype) if to is None else quantize(input, to)


def _check_for_any_rows(name: str, given: torch.Tensor, format: Format, columns: int) -> None:
    if given.numel() != 1:
        if given.ndim != 2 or given.shape[0] != 1:
            raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be one value, or [1, blocks in a row]")
        fit_parameter(name, given, format, (1, columns))


def adopt(module: torch.nn.Module, weight: QTensor, activation: Input) -> None:
    """Turns a module with `weight` and `bias` parameters into a `Linear`.

    It stays the same object, so its hooks and every reference to it hold, and none keeps the old weight alive.
    """
    del module.weight
    if isinstance(module, TrainableLayer):
        module._leave_training()
    module.__class__ = Linear
    assert isinstance(module, Linear)
    module._configure(weight, activation)
