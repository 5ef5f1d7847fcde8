"""`rms_norm` and `layer_norm`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fewbits._checks import check_number, check_shape, output_dtype
from fewbits._ir import Node, apply
from fewbits._ops.core.elementwise_backward import Backward, are_plain
from fewbits._ops.core.elementwise_op import Producer
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import DERIVATIVES, Derivative, Numbers, StaticArgs
from fewbits._ops.core.operands import ABSENT, Source, natural_dtype
from fewbits._ops.core.outputs import To
from fewbits._ops.reduce.api import reduce
from fewbits._qtensor import QTensor

MAX_LENGTH = 65536  # a kernel holds a whole row

Out = torch.Tensor | QTensor | tuple[torch.Tensor | QTensor, torch.Tensor] | None


def rms_norm(
    x: Source,
    weight: Source | None,
    *,
    eps: float = 1e-6,
    residual: Source | None = None,
    to: To = None,
    out: Out = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, computed in float32 and written by the same kernel.

    Args:
        x: A tensor, a `QTensor` or a `fuse`, with rows of at most 65,536.
        weight: As long as a row, or None.
        eps: Added to the mean square.
        residual: If given, `x + residual` is normalised, unrounded, and the pair `(result, x + residual)` is
            returned, with the sum in the dtype of `residual`.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`, and bfloat16 for a `QTensor`.
        out: Where to write the result, or with `residual` the pair. It implies `to` and keeps its strides.
    """
    return _normalize(_rms_norm, "rms", (x, residual, weight, None), eps, to, out)


def layer_norm(
    x: Source,
    weight: Source | None,
    bias: Source | None = None,
    *,
    eps: float = 1e-5,
    residual: Source | None = None,
    to: To = None,
    out: Out = None,
) -> Any:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` along the last axis. See `rms_norm` for the rest."""
    return _normalize(_layer_norm, "centred", (x, residual, weight, bias), eps, to, out)


def _normalize(producer: Producer, variant: str, operands: tuple[Any, ...], eps: float, to: To, out: Any) -> Any:
    residual, numbers = operands[1], [check_number("eps", eps, least=0)]
    if residual is None:
        return producer(operands, to, out, variant=variant, numbers=numbers)[0]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2 and all(o is not None for o in out)):
        raise TypeError(f"out is a {type(out).__name__}; with a residual it must be the pair (result, sum)")
    out, side_out = (None, None) if out is None else out
    dtype = output_dtype("out[1]", None, side_out, natural_dtype(residual))
    return producer(operands, to, out, variant=variant, numbers=numbers, side_dtype=dtype, side_out=side_out)


def _check(x: tuple[int, ...], residual: Any, weight: Any, bias: Any) -> None:
    if not x or x[-1] > MAX_LENGTH:
        raise ValueError(f"x has shape {x}; it must have a last axis of at most {MAX_LENGTH}")
    for name, shape, expected in (("residual", residual, x), ("weight", weight, x[-1:]), ("bias", bias, x[-1:])):
        if shape is not None:
            check_shape(name, shape, expected)


def _formula(values: list[Any], number: Callable[[], Node], length: int, variant: str) -> list[Node]:
    x, residual, weight, bias = values
    total = x if residual is None else x + residual
    y, _ = _normalized(total, number(), length, variant)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return [y] if residual is None else [y, total]


def _normalized(x: Node, eps: Node, length: int, variant: str) -> tuple[Node, Node]:
    """The result before the weight, and the factor that made it."""
    # The variance is taken about the mean, since mean(x * x) - mean(x)^2 cancels.
    y = _centred(x, length) if variant == "centred" else x
    factor = apply("rsqrt", apply("row_sum", y * y) * (1 / length) + eps.to("f32"))
    return y * factor, factor


def _centred(x: Node, length: int) -> Node:
    return x - apply("row_sum", x) / length


def _backward_formula(values: list[Any], number: Callable[[], Node], length: int, variant: str) -> list[Node]:
    """The gradients of x and of the residual, and the terms of the weight's."""
    x, residual, weight, gradient, of_sum = values
    y, factor = _normalized(x if residual is None else x + residual, number(), length, variant)
    of_y = gradient if weight is None else gradient * weight
    of_y = _centred(of_y, length) if variant == "centred" else of_y
    of_x = (of_y - y * (apply("row_sum", of_y * y) * (1 / length))) * factor
    of_x = of_x if of_sum is None else of_x + of_sum
    return [of_x, of_x, gradient * y]


def _gradients(
    inputs: list[Any], constants: StaticArgs, numbers: Numbers, gradients: list[torch.Tensor], dtypes: list[Any]
) -> list[Any]:
    present = [word != ABSENT for word in constants[:4]]
    x, residual, weight, _ = _spread(inputs, present)
    for_x, for_residual, for_weight, for_bias = _spread(dtypes, present)
    tensors = [x, residual, weight, gradients[0], None if residual is None else gradients[1]]
    # Where the two have one dtype they get one tensor, as from an addition.
    wanted = [for_x, None if for_residual == for_x else for_residual, for_weight and torch.float32]
    of_x, of_residual, terms = _backward(tensors, wanted, constants[5], numbers)
    of_residual = of_x if for_residual == for_x else of_residual
    results = [of_x, of_residual, _sum_of_rows(terms, for_weight), _sum_of_rows(gradients[0], for_bias)]
    return [result for result, is_present in zip(results, present, strict=True) if is_present]


def _spread(values: list[Any], present: list[bool]) -> list[Any]:
    rest = iter(values)
    return [next(rest) if is_present else None for is_present in present]


def _sum_of_rows(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
    return None if dtype is None else reduce(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), "sum", 0, to=dtype)


_rms_norm = Producer("rms_norm", ("x", "residual", "weight", "bias"), _formula, _check)
_layer_norm = Producer("layer_norm", ("x", "residual", "weight", "bias"), _formula, _check)
_backward = Backward("norm", ("x", "residual", "weight", "the gradient", "that of the sum"), _backward_formula)
DERIVATIVES["rms_norm"] = DERIVATIVES["layer_norm"] = Derivative(partial(are_plain, count=4), _gradients)
explainable(rms_norm, layer_norm)
