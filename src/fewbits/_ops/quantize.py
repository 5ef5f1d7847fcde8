"""`quantize` and `dequantize`."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from fewbits._checks import check_device, check_float_dtype, check_floats, check_shape
from fewbits._formats import MIN_SCALE, Format, as_format, canonical, scale_shape
from fewbits._kernels.problems import NOTHING_TO_DO, Dequantize, Plan, Quantize, strided
from fewbits._ops import backends
from fewbits._ops.execute import PLANS_KEPT, execute, explainable
from fewbits._ops.library import needs_dispatcher, register
from fewbits._ops.outputs import claim, output_dtype
from fewbits._options import Settings, state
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
    if out is None:
        format = as_format(format)
    else:
        _check_qtensor("out", out)
        if format is not None and as_format(format) != out.format:
            raise ValueError(f"out is {out.format}; it must be {as_format(format)}, the format asked for")
        check_shape("out", out.shape, x.shape)
        check_device("out", out.device, "x", x.device)
        format = out.format
    given = None if scale is None else _given_scale(scale, format, x)
    written = () if out is None else (out.data, out.scale)
    if needs_dispatcher(x, given, *written):
        data, scales = torch.ops.fewbits.quantize(x, canonical(format), given, state.text)
        if out is None:
            return assemble(data, scales, format)
        out.data.copy_(data)
        out.scale.copy_(scales)
        return out
    if out is not None:
        claim(out.data, "out.data", {"x": x, "scale": given})
        claim(
            out.scale,
            "out.scale",
            {"x": x, "out.data": out.data, "scale": None if scale is out.scale else given},
        )
    return _quantize(x, format, given, state.text, out)


def dequantize(q: QTensor, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The values of `q`: each element times its scale in float32, rounded to `dtype`.

    Args:
        q: The quantized tensor.
        dtype: float32 (the default), float16 or bfloat16. `out` implies it.
        out: Where to write the result. It keeps its strides.
    """
    _check_qtensor("q", q)
    dtype = output_dtype("dtype", dtype, out, torch.float32, q.shape, q.device)
    if needs_dispatcher(q.data, q.scale, out):
        result = torch.ops.fewbits.dequantize(q.data, q.scale, canonical(q.format), dtype, state.text)
        return result if out is None else out.copy_(result)
    if out is not None:
        claim(out, "out", {"q.data": q.data, "q.scale": q.scale})
    return _dequantize(q, dtype, state.text, out)


def _check_qtensor(name: str, value: Any) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a QTensor")


def _given_scale(scale: torch.Tensor | float, format: Format, x: torch.Tensor) -> torch.Tensor:
    if isinstance(scale, int | float):
        if not MIN_SCALE <= scale <= _MAX_SCALE:
            raise ValueError(f"scale is {scale}; it must be positive and a normal float32")
        return torch.full(scale_shape(format, x.shape), scale, dtype=torch.float32, device=x.device)
    fitted = fit_scale(scale, format, x.shape)
    check_device("scale", scale.device, "x", x.device)
    return fitted


def _quantize(
    x: torch.Tensor, format: Format, given: torch.Tensor | None, settings: str, out: QTensor | None
) -> QTensor:
    device = x.device
    if out is None:
        out = QTensor.empty(x.shape, format, device=device)
    problem = Quantize(strided(x), strided(out.data), strided(out.scale), format, given is not None)
    execute(_plan_quantize(problem, device, settings), x, out.data, out.scale, given)
    return out


def _dequantize(q: QTensor, dtype: torch.dtype, settings: str, out: torch.Tensor | None) -> torch.Tensor:
    device = q.device
    if out is None:
        out = torch.empty(q.shape, dtype=dtype, device=device)
    problem = Dequantize(strided(q.data), strided(q.scale), strided(out), q.format)
    execute(_plan_dequantize(problem, device, settings), q.data, q.scale, out)
    return out


@lru_cache(PLANS_KEPT)
def _plan_quantize(problem: Quantize, device: torch.device, settings: str) -> Plan:
    empty = 0 in problem.x.shape
    plan = NOTHING_TO_DO if empty else backends.plan(problem, device, Settings.parse(settings))

    def run(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, given: torch.Tensor | None) -> None:
        if given is not None:
            scale.copy_(given)
        elif empty:
            scale.fill_(MIN_SCALE)  # a block that spans an empty axis still has a scale
        plan.run(x, data, scale)

    return replace(plan, run=run)


@lru_cache(PLANS_KEPT)
def _plan_dequantize(problem: Dequantize, device: torch.device, settings: str) -> Plan:
    return NOTHING_TO_DO if 0 in problem.out.shape else backends.plan(problem, device, Settings.parse(settings))


def _quantize_operator(
    x: torch.Tensor, format: str, scale: torch.Tensor | None, settings: str
) -> tuple[torch.Tensor, torch.Tensor]:
    check_floats("x", x)
    parsed = as_format(format)
    q = _quantize(x, parsed, None if scale is None else _given_scale(scale, parsed, x), settings, None)
    return q.data, q.scale


def _quantize_fake(
    x: torch.Tensor, format: str, scale: torch.Tensor | None, settings: str
) -> tuple[torch.Tensor, torch.Tensor]:
    q = QTensor.empty(x.shape, format, device=x.device)
    return q.data, q.scale


def _dequantize_operator(
    data: torch.Tensor, scale: torch.Tensor, format: str, dtype: torch.dtype, settings: str
) -> torch.Tensor:
    check_float_dtype("dtype", dtype)
    return _dequantize(QTensor(data, scale, format), dtype, settings, None)


register(
    "quantize(Tensor x, str format, Tensor? scale, str options) -> (Tensor, Tensor)",
    _quantize_operator,
    _quantize_fake,
)
register(
    "dequantize(Tensor data, Tensor scale, str format, ScalarType dtype, str options) -> Tensor",
    _dequantize_operator,
    lambda data, scale, format, dtype, settings: data.new_empty(data.shape, dtype=dtype),
)
explainable(quantize, dequantize)
