"""`quantize`."""

from typing import Any

import torch

from fewbits._checks import check_flag, check_floats, check_shape, check_tensor
from fewbits._formats import Format, as_format
from fewbits._fusion import Fused, check_operand, fuse
from fewbits._fusion.autodiff import through
from fewbits._ops.cast.cast_transpose import cast_transpose
from fewbits._ops.cast.dequantize import CastCall, cast_formula, itself
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Source
from fewbits._ops.core.operation import ElementwiseOp
from fewbits._ops.core.outputs import check_qtensor, resolve, result_of
from fewbits._qtensor import Calibrated, QTensor, Wrapper, as_input, unwrapped

One = Format | str | Calibrated | None


def quantize(
    x: Source,
    format: One | tuple[One, One] = None,
    *,
    scale: torch.Tensor | float | None = None,
    zero_point: torch.Tensor | int | None = None,
    global_scale: torch.Tensor | float | None = None,
    generator: torch.Generator | None = None,
    derivative: Fused | None = None,
    sums: bool = False,
    out: QTensor | tuple[Any, ...] | None = None,
) -> Any:
    """Quantizes in one pass, unless a computed scale covers more than a kernel's tile.

    A plain tensor gives the same bits on every backend. Parameters that are not given are computed. Each given
    one is a number, or a tensor in the shape of the block grid that is read on the device. The result holds a copy.

    With a pair of formats `x` is a matrix, and the result is a pair: `x` in the first and `x.mT` in the second.

    Args:
        x: A float32, float16 or bfloat16 tensor, a `QTensor` to requantize, or a `fuse`.
        format: A `Format`, a preset's name or a `Calibrated`; or a pair of them, where None leaves a copy out. `out`
            implies it.
        scale: The scales of the blocks.
        zero_point: Their zero points, in a format that has them.
        global_scale: The scale of the scales, in a format that has one.
        generator: If given, each element rounds up or down at random, without bias. It is on the device of `x`.
        derivative: A `fuse`, such as `fuse(F.gelu, before)`, whose result `x` is the gradient of. What is quantized and
            summed is then the gradient of its first tensor: `x` times the function's derivative, in float32.
        sums: With a pair, whether a third result holds the sum of each column of `x`, in float32.
        out: Where to write the result, or a tuple with a place for each. It keeps its strides.
    """
    check_flag("sums", sums)
    if isinstance(x, Wrapper) or isinstance(out, Wrapper):
        x, out = unwrapped(x), unwrapped(out)
    if derivative is not None:
        x = _times_derivative(x, derivative)
    is_given = scale is not None or zero_point is not None or global_scale is not None
    if isinstance(format, tuple) or (format is None and isinstance(out, tuple)):
        if is_given:
            raise ValueError("format is a pair; the parameters of each copy must be given in a Calibrated")
        return _quantize_pair(x, (None, None) if format is None else format, sums, generator, out)
    if sums:
        raise ValueError("sums is True; format must then be a pair, such as (format, None)")
    target: Any = out
    if target is not None:
        check_qtensor("out", target)
        format = target.format if format is None else format
    to = format if isinstance(format, Calibrated) else as_format(format)
    if is_given:
        if isinstance(to, Calibrated):
            raise ValueError("format is a Calibrated, which holds the parameters; they must not be given again")
        to = Calibrated(to, scale=scale, zero_point=zero_point, global_scale=global_scale)
    arguments = Arguments()
    source, shape = arguments.operand("x", x), x.shape
    if target is not None:
        resolve("format", to, target, torch.float32)  # for its checks
    result = arguments.output("out", to, shape, target, () if generator is None else arguments.noise(shape, generator))
    outputs = _operation(CastCall(source, result), arguments)
    return result_of(result, shape, outputs) if target is None else target


def _times_derivative(x: Source, derivative: Any) -> Fused:
    Arguments().operand("x", x)  # for its checks
    if not isinstance(derivative, Fused):
        raise TypeError(
            f"derivative is a {type(derivative).__name__}; it must be a fuse of the function and its arguments"
        )
    check_operand("derivative", derivative)
    check_shape("derivative", derivative.shape, tuple(x.shape))
    variable = derivative.tensors[0]
    check_shape("derivative.tensors[0]", variable.shape, tuple(x.shape))
    if isinstance(variable, torch.Tensor):
        check_floats("derivative.tensors[0]", variable)
    return through(x if isinstance(x, Fused) else fuse(itself, x), derivative)


def _quantize_pair(
    x: Source, formats: tuple[Any, ...], sums: bool, generator: torch.Generator | None, out: Any
) -> tuple[Any, ...]:
    if len(formats) != 2:
        raise ValueError(f"format is a tuple of {len(formats)}; it must be one format, or a pair")
    if out is not None and (not isinstance(out, tuple) or len(out) != 2 + sums):
        kind = f"tuple of {len(out)}" if isinstance(out, tuple) else type(out).__name__
        raise TypeError(f"out is a {kind}; it must be a tuple of {2 + sums}, like the result")
    to: list[Any] = []
    for place, format in enumerate(formats):
        target = None if out is None else out[place]
        if format is None and target is None:
            to.append(None)
            continue
        if out is not None:
            check_qtensor(f"out[{place}]", target)
        name = f"format[{place}]"
        to.append(resolve(name, as_input(format, name), target, torch.float32))
    if to[0] is None and to[1] is None:
        raise ValueError("format is (None, None); it must ask for at least one copy")
    if out is not None and sums:
        check_tensor("out[2]", out[2])
    if isinstance(x, (torch.Tensor, QTensor, Fused)) and len(x.shape) != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; for a pair of formats it must be a matrix, so flatten it")
    made = cast_transpose(x, *to, sums=sums, stochastic=generator is not None, generator=generator, out=out or ())
    return (made.rows, made.columns, made.sums) if sums else (made.rows, made.columns)


_operation = ElementwiseOp("quantize", cast_formula)
explainable(quantize)
