"""The quantized linear layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._checks import check_device, check_floats, check_shape
from fewbits._formats import Format
from fewbits._ops.fused.linear import linear
from fewbits._ops.gemm.backward import dgrad
from fewbits._options import state
from fewbits._qtensor import Arrangement, Calibrated, QTensor, as_input, fit_parameter, format_of, part_names, pieces_of
from fewbits.nn._convert.joined import check_quantizable, quantize_weight
from fewbits.nn._interop.adapters import watch_adapters
from fewbits.nn._interop.offloading import change_class
from fewbits.nn._layer import (
    Input,
    QuantizedLayer,
    as_parameter,
    check_local,
    describe_input,
    result_dtype,
    through_quantizing,
)
from fewbits.nn._recipes import Recipe, as_recipe, check_formats
from fewbits.nn._training.layer import TrainableLayer, save_operands, saved_operands
from fewbits.nn._weight.state import whole_weight
from fewbits.nn._weight.tensor import Weight, in_place_of


class Linear(QuantizedLayer, torch.nn.Linear):
    """`x @ weight.mT + bias` with a frozen, quantized weight.

    The result has the input's dtype or, under autocast, the dtype of autocast. The input and the bias get gradients,
    which pass straight through the input's quantization.

    Args:
        weight: [out_features, in_features]. The layer shares its memory. A `QTensor` becomes a `Weight` in the dtype
            of the bias, if there is one.
        bias: [out_features]. It becomes a parameter, and is not quantized.
        activation: The format to which each input is quantized. None uses the input as it is. The layer keeps a
            copy of the parameters of a `Calibrated`, which must be the same for every row.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    weight: Weight  # type: ignore[assignment]
    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    _float_class: type = torch.nn.Linear
    _transposed = False  # whether the weight is [in_features, out_features], as in GPT-2

    def __init__(
        self,
        weight: QTensor | Weight,
        bias: torch.Tensor | None = None,
        *,
        activation: Format | str | Calibrated | None = None,
    ) -> None:
        QuantizedLayer.__init__(self)
        if not isinstance(weight, QTensor | Weight):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be a QTensor. "
                "To quantize a torch.nn.Linear, use Linear.from_float"
            )
        if isinstance(weight, Weight) and (weight._transposed or weight._count > 1):
            raise ValueError("weight is transposed or a pair; it must be one QTensor, such as its qtensor")
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [out_features, in_features]")
        if bias is not None:
            check_floats("bias", bias)
            check_shape("bias", bias.shape, weight.shape[:1])
            check_device("bias", bias.device, "weight", weight.device)
        is_parameter = isinstance(weight, Weight) and isinstance(weight, torch.nn.Parameter)
        dtype = None if bias is None or isinstance(weight, Weight) else bias.dtype
        self.weight = weight if is_parameter else Weight(weight, dtype=dtype)  # type: ignore[assignment]
        self.register_parameter("bias", as_parameter(bias))
        activation = as_input(activation, "activation")
        check_formats(weight.format, format_of(activation))
        if isinstance(activation, Calibrated):
            for name in part_names(activation.format)[1:]:
                if isinstance(given := getattr(activation, name), torch.Tensor):
                    _check_for_any_rows(f"activation.{name}", given, activation.format, weight.shape[1])
        self._configure(activation)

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
        quantized = Weight(quantize_weight(weight, recipe.weight), dtype=weight.dtype)
        return cls(quantized, copied, activation=recipe.activation).train(linear.training)

    def _configure(self, activation: Input) -> None:
        self.out_features, self.in_features = self.weight.qtensor.shape
        self._hold_input("activation", activation, self.weight.device)

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        self._forget_inputs()
        self._parameters.update(weights)
        vars(self).pop("_transposed", None)
        change_class(self, vars(self).pop("_float_class", torch.nn.Linear))

    @property
    def activation(self) -> Input:
        """What each input is quantized to. The parameters of a `Calibrated` share the layer's memory."""
        return self._input("activation")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        bias, dtype = self.bias, result_dtype(input)
        check_local(input, bias)
        return self._product(input, bias, dtype, dtype)

    def _product(self, x: torch.Tensor, bias: Any, dtype: torch.dtype, to: torch.dtype) -> torch.Tensor:
        """Unquantized operands have `dtype`, and the result has `to`."""
        weight, activation = self.weight, self._input("activation")
        if not (
            isinstance(weight, Weight)
            and weight._is_whole
            and weight._count == 1
            and weight._transposed == self._transposed
        ):
            check_local(weight)  # otherwise it is computed, as by a parametrization or an adapter
            x = through_quantizing(x, activation).to(dtype)
            return F.linear(
                x, (weight.mT if self._transposed else weight).to(dtype), None if bias is None else bias.to(dtype)
            ).to(to)
        return frozen_product(x, pieces_of(weight)[0], bias, activation, dtype, to)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weight={getattr(whole_weight(self.weight), 'format', 'computed')}, "
            f"activation={describe_input(self.activation)}"
        )


def frozen_product(
    x: torch.Tensor, weight: QTensor, bias: Any, activation: Input, dtype: torch.dtype, to: torch.dtype
) -> torch.Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Frozen.apply(x, bias, weight, activation, (dtype, to))
    return linear(x, weight, bias, activation, dtype, to)


class _Frozen(torch.autograd.Function):
    """Nothing is saved but the weight."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: Any, weight: QTensor, to: Input, dtypes: Any) -> torch.Tensor:
        save_operands(ctx, weight)
        ctx.dtypes, ctx.settings = (x.dtype, None if bias is None else bias.dtype, dtypes[0]), state.text
        return linear(x, weight, bias, to, *dtypes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = dgrad(gradient.to(ctx.dtypes[2]), saved_operands(ctx)[0], None, ctx.dtypes[0], ctx.settings)
        if ctx.needs_input_grad[1]:
            rows = gradient.reshape(math.prod(gradient.shape[:-1]), gradient.shape[-1])
            of_bias = rows.sum(0, dtype=torch.float32).to(ctx.dtypes[1])
        return of_x, of_bias, None, None, None


def _check_for_any_rows(name: str, given: torch.Tensor, format: Format, columns: int) -> None:
    if given.numel() != 1:
        if given.ndim != 2 or given.shape[0] != 1:
            raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be one value, or [1, blocks in a row]")
        fit_parameter(name, given, format, (1, columns))


def adopt(module: Any, weight: QTensor | Weight, activation: Input) -> None:
    """Turns a module with `weight` and `bias` parameters into a `Linear`.

    It stays the same object, so its hooks and every reference to it hold, and none keeps the old weight alive.
    """
    if isinstance(module, TrainableLayer):
        module._leave_training()
    transposed = not isinstance(module, torch.nn.Linear)
    own = weight if isinstance(weight, Weight) else in_place_of(module.weight, weight, Arrangement(transposed))
    module._parameters["weight"], module._float_class, module._transposed = own, type(module), transposed
    watch_adapters()
    change_class(module, Linear)
    module._configure(activation)
