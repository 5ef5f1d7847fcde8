"""`rms_norm` and `layer_norm`."""

import math
from typing import Any, NamedTuple

import torch

from fewbits._checks import check_number, check_shape, output_dtype
from fewbits._ir import Node, apply, number
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, Numbers, OperandSpec, Source, Stored, natural_dtype
from fewbits._ops.core.operation import ElementwiseOp, Results, Values
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._ops.reduce.api import reduce
from fewbits._qtensor import QTensor

MAX_LENGTH = 65536  # a kernel holds a whole row

Out = torch.Tensor | QTensor | tuple[torch.Tensor | QTensor, torch.Tensor] | None


@static
class NormCall(NamedTuple):
    x: OperandSpec
    residual: OperandSpec | None
    weight: OperandSpec | None
    bias: OperandSpec | None
    centred: bool  # whether it is a layer norm
    eps: int  # its slot
    result: Output
    sum: Output | None  # of x and the residual


@static
class NormBackwardCall(NamedTuple):
    x: Stored
    residual: Stored | None
    weight: Stored | None
    gradient: Stored
    gradient_of_sum: Stored | None
    centred: bool
    eps: int
    of_x: Output | None
    of_residual: Output | None
    weight_terms: Output | None  # whose sum over the rows is the weight's gradient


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
    return _normalize(_rms_norm, False, x, residual, weight, None, eps, to, out)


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
    return _normalize(_layer_norm, True, x, residual, weight, bias, eps, to, out)


def _normalize(
    operation: ElementwiseOp, centred: bool, x: Any, residual: Any, weight: Any, bias: Any, eps: float, to: To, out: Any
) -> Any:
    eps, arguments, sum_out = check_number("eps", eps, least=0), Arguments(), None
    if residual is not None and out is not None:
        if not (isinstance(out, tuple | list) and len(out) == 2 and all(o is not None for o in out)):
            raise TypeError(f"out is a {type(out).__name__}; with a residual it must be the pair (result, sum)")
        out, sum_out = out
    sum_dtype = None if residual is None else output_dtype("out[1]", None, sum_out, natural_dtype(residual))
    call = NormCall(
        arguments.operand("x", x),
        None if residual is None else arguments.operand("residual", residual),
        None if weight is None else arguments.operand("weight", weight),
        None if bias is None else arguments.operand("bias", bias),
        centred,
        arguments.number(eps),
        arguments.output("out", resolve("to", to, out, natural_dtype(x)), shape := x.shape, out),
        None if sum_dtype is None else arguments.plain_output("out[1]", sum_dtype, sum_out),
    )
    outputs = operation(call, arguments)
    result = result_of(call.result, shape, outputs) if out is None else out
    return result if call.sum is None else (result, outputs[call.sum.slot])


def _check(call: NormCall, inputs: Inputs) -> None:
    x = call.x.shape(inputs)
    if not x or x[-1] > MAX_LENGTH:
        raise ValueError(f"x has shape {x}; it must have a last axis of at most {MAX_LENGTH}")
    for operand, expected in ((call.residual, x), (call.weight, x[-1:]), (call.bias, x[-1:])):
        if operand:
            check_shape(operand.name, operand.shape(inputs), expected)


def _formula(call: NormCall, value: Values) -> Results:
    total, y, _ = _normalized(call, value)
    y = y * value(call.weight) if call.weight else y
    return {call.result: y + value(call.bias) if call.bias else y, call.sum: total}


def _normalized(call: NormCall | NormBackwardCall, value: Values) -> tuple[Node, Node, Node]:
    """What is normalised, the result before the weight, and the factor that made it."""
    total = value(call.x) + value(call.residual) if call.residual else value(call.x)
    # The variance is taken about the mean, since mean(x * x) - mean(x)^2 cancels.
    y = _centred(total, value.row_length) if call.centred else total
    factor = apply("rsqrt", apply("row_sum", y * y) * (1 / value.row_length) + number(call.eps).to("f32"))
    return total, y * factor, factor


def _centred(x: Node, length: Node) -> Node:
    return x - apply("row_sum", x) / length


def _backward_formula(call: NormBackwardCall, value: Values) -> Results:
    (_, y, factor), gradient = _normalized(call, value), value(call.gradient)
    of_y = gradient * value(call.weight) if call.weight else gradient
    of_y = _centred(of_y, value.row_length) if call.centred else of_y
    of_x = (of_y - y * (apply("row_sum", of_y * y) * (1 / value.row_length))) * factor
    of_x = of_x + value(call.gradient_of_sum) if call.gradient_of_sum else of_x
    return {call.of_x: of_x, call.of_residual: of_x, call.weight_terms: gradient * y}


def _gradients(call: Any, inputs: Inputs, numbers: Numbers, gradients: Inputs, dtypes: list[Any]) -> dict[int, Any]:
    arguments, operands = Arguments(numbers), (call.x, call.residual, call.weight, call.bias)
    for_x, for_residual, for_weight, for_bias = [each and dtypes[each.slot] for each in operands]
    x, residual, weight = [each and arguments.tensor(each.name, inputs[each.slot]) for each in operands[:3]]
    gradient = gradients[call.result.slot]
    of_result = arguments.tensor("the gradient", gradient)
    of_sum = call.sum and arguments.tensor("that of the sum", gradients[call.sum.slot])
    # Where the two have one dtype they get one tensor, as from an addition.
    kinds = for_x, None if for_residual == for_x else for_residual, for_weight and torch.float32
    wanted: list[Any] = [dtype and arguments.plain_output("out", dtype) for dtype in kinds]
    backward = NormBackwardCall(x, residual, weight, of_result, of_sum, call.centred, call.eps, *wanted)
    outputs = _backward(backward, arguments) if any(wanted) else ()
    of_x, of_residual, terms = [output and outputs[output.slot] for output in wanted]
    of_residual = of_x if for_residual == for_x else of_residual
    results = of_x, of_residual, _sum_of_rows(terms, for_weight), _sum_of_rows(gradient, for_bias)
    return {each.slot: result for each, result in zip(operands, results, strict=True) if each}


def _sum_of_rows(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
    return None if dtype is None else reduce(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), "sum", 0, to=dtype)


_rms_norm = ElementwiseOp("rms_norm", _formula, _check, _gradients)
_layer_norm = ElementwiseOp("layer_norm", _formula, _check, _gradients)
_backward = ElementwiseOp("norm_backward", _backward_formula)
explainable(rms_norm, layer_norm)
