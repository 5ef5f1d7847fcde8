"""The quantized linear layer."""

from typing import Any

import torch

from fewbits._checks import check_device, check_floats, check_shape
from fewbits._formats import Format
from fewbits._ops.gemm import gemm
from fewbits._ops.quantize import quantize
from fewbits._qtensor import Calibrated, QTensor, fit_parameter, part_names
from fewbits.nn._layer import (
    Input,
    QuantizedLayer,
    as_input,
    as_parameter,
    check_quantizable,
    describe_input,
    format_of,
    quantize_weight,
    result_dtype,
)
from fewbits.nn._recipes import Recipe, as_recipe, check_formats
from fewbits.nn._trainable import TrainableLayer


class Linear(QuantizedLayer):
    """`x @ weight.mT + bias` with a frozen, quantized weight.

    The result has the input's dtype or, under autocast, the dtype of autocast.

    Args:
        weight: [out_features, in_features]. The layer shares its memory.
        bias: [out_features]. It becomes a parameter, and is not quantized.
        activation: The format to which each input is quantized. None uses the input as it is. The layer keeps a
            copy of the parameters of a `Calibrated`, which must be the same for every row.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    bias: torch.nn.Parameter | None
    _siblings: Any = None  # the `Siblings` with which it shares its input

    def __init__(
        self, weight: QTensor, bias: torch.Tensor | None = None, *, activation: Format | str | Calibrated | None = None
    ) -> None:
        super().__init__()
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

    @property
    def weight(self) -> QTensor:
        """The quantized weight, which shares the layer's memory."""
        return self._weight("weight")

    @property
    def activation(self) -> Input:
        """What each input is quantized to. The parameters of a `Calibrated` share the layer's memory."""
        return self._input("activation")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        if self._siblings is not None and self._siblings.is_open:
            return self._siblings.product(self, input)
        return gemm(self._operand(input), self.weight, bias=self.bias, to=result_dtype(input))

    def _operand(self, input: torch.Tensor) -> torch.Tensor | QTensor:
        to = self.activation
        return input.to(result_dtype(input)) if to is None else quantize(input, to)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight={self.weight.format}, activation={describe_input(self.activation)}"
        )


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
