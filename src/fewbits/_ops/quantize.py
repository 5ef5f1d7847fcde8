"""`quantize` and `dequantize`."""

from dataclasses import replace
from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats, check_tensor, output_dtype
from fewbits._formats import MIN_SCALE, Format, as_format, canonical, scale_shape
from fewbits._kernels.problems import NOTHING_TO_DO, Dequantize, Plan, Quantize, Strided
from fewbits._ops import backends
from fewbits._ops.backends import Site
from fewbits._ops.explain import explainable
from fewbits._ops.operation import Operation
from fewbits._qtensor import QTensor, assemble, fit_scale

_MAX_SCALE = torch.finfo(torch.float32).max


def quantize(
    x: torch.Tensor,
    format: Format | str | None = None,
    *,
    scale: torch.Tensor | float | None = None,
    out: QTensor | None = None,
) -> QTensor:
    """Quantizes a tensor, to the same bits on every backend.

    Args:
        x: A float32, float16 or bfloat16 tensor.
        format: A `Format` or a preset's name. `out` implies it.
        scale: Scales to use instead of computing them: one number, or a tensor in the shape of the block
            grid, which is read on the device. The result holds a copy.
        out: Where to write the result. It keeps its strides.
    """
    check_floats("x", x)
    if out is not None:
        _check_qtensor("out", out)
        if format is not None and as_format(format) != out.format:
            raise ValueError(f"out is {out.format}; it must be {as_format(format)}, the format asked for")
    format = as_format(format) if out is None else out.format
    if isinstance(scale, int | float):
        if not MIN_SCALE <= scale <= _MAX_SCALE:
            raise ValueError(f"scale is {scale}; it must be positive and a normal float32")
        scale = torch.full(scale_shape(format, x.shape), scale, dtype=torch.float32, device=x.device)
    elif scale is not None:
        check_tensor("scale", scale)
        scale = fit_scale(scale.clone() if out is not None and scale is out.scale else scale, format, x.shape)
    data, scales = _quantize((x, scale), (canonical(format),), () if out is None else (out.data, out.scale))
    return assemble(data, scales, format) if out is None else out


def dequantize(q: QTensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The values of `q`: each element times its scale in float32, rounded to `dtype`.

    Args:
        q: The quantized tensor.
        dtype: float32 (the default), float16 or bfloat16. `out` implies it.
        out: Where to write the result. It keeps its strides.
    """
    _check_qtensor("q", q)
    constants = canonical(q.format), FLOATS[output_dtype("dtype", dtype, out, torch.float32)]
    return _dequantize((q.data, q.scale), constants, () if out is None else (out,))[0]


def _check_qtensor(name: str, value: Any) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a QTensor")


def _allocate_quantized(x: torch.Tensor, given: torch.Tensor | None, format: str) -> list[torch.Tensor]:
    q = QTensor.empty(x.shape, format, device=x.device)
    return [q.data, q.scale]


def _allocate_dequantized(data: torch.Tensor, scale: torch.Tensor, format: str, dtype: str) -> list[torch.Tensor]:
    return [data.new_empty(QTensor(data, scale, format).shape, dtype=getattr(torch, dtype))]


def _plan_quantize(site: Site, x: Strided, given: Strided | None, data: Strided, scale: Strided, format: str) -> Plan:
    problem = Quantize(x, data, scale, as_format(format), given is not None)
    plan = backends.plan(problem, site) if x.span else NOTHING_TO_DO

    def run(x: torch.Tensor, given: torch.Tensor | None, data: torch.Tensor, scale: torch.Tensor) -> None:
        if given is not None:
            scale.copy_(given)
        elif plan is NOTHING_TO_DO:
            scale.fill_(MIN_SCALE)  # a block that spans an empty axis still has a scale
        plan.run(x, data, scale)

    return replace(plan, run=run)


def _plan_dequantize(site: Site, data: Strided, scale: Strided, out: Strided, format: str, dtype: str) -> Plan:
    return backends.plan(Dequantize(data, scale, out, as_format(format)), site) if out.span else NOTHING_TO_DO


_quantize = Operation("quantize", ("x", "scale"), ("out.data", "out.scale"), _allocate_quantized, _plan_quantize)
_dequantize = Operation("dequantize", ("q.data", "q.scale"), ("out",), _allocate_dequantized, _plan_dequantize)
explainable(quantize, dequantize)
