"""`gemm`."""

from functools import lru_cache
from typing import Any

import torch

from fewbits._checks import check_device, check_floats, check_shape
from fewbits._formats import Format, block_sizes, canonical
from fewbits._kernels.problems import NOTHING_TO_DO, Gemm, Operand, Plan, strided
from fewbits._ops import backends
from fewbits._ops.batches import plan_as_matrices
from fewbits._ops.execute import PLANS_KEPT, execute, explainable
from fewbits._ops.library import needs_dispatcher, register
from fewbits._ops.outputs import claim, output_dtype
from fewbits._options import Settings, state
from fewbits._qtensor import QTensor

K_BLOCK_UNIT = 32  # the depth of one FP8 matrix instruction

_Parts = tuple[torch.Tensor, torch.Tensor | None, Format | None]


def gemm(
    x: torch.Tensor | QTensor,
    w: torch.Tensor | QTensor,
    *,
    bias: torch.Tensor | None = None,
    to: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ w.mT + bias`, accumulated in float32 and rounded once.

    Args:
        x: [..., K]. Leading axes are batch axes. A plain tensor is used as it is, never quantized.
        w: [N, K].
        bias: [N].
        to: The result's dtype. By default it is that of a plain `x`, and bfloat16 for a `QTensor`.
        out: Where to write the result. It implies `to` and keeps its strides.
    """
    left, right = _parts("x", x), _parts("w", w)
    dtype = _checked_dtype(left, right, bias, to, out)
    if needs_dispatcher(left[0], left[1], right[0], right[1], bias, out):
        result = torch.ops.fewbits.gemm(*_for_operator(left), *_for_operator(right), bias, dtype, state.text)
        return result if out is None else out.copy_(result)
    if out is not None:
        claim(out, "out", {"x": left[0], "x.scale": left[1], "w": right[0], "w.scale": right[1], "bias": bias})
    return _gemm(left, right, bias, dtype, state.text, out)


def _parts(name: str, operand: Any) -> _Parts:
    if isinstance(operand, QTensor):
        return operand.data, operand.scale, operand.format
    if not isinstance(operand, torch.Tensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    check_floats(name, operand)
    return operand, None, None


def _checked_dtype(
    left: _Parts, right: _Parts, bias: torch.Tensor | None, to: torch.dtype | None, out: torch.Tensor | None
) -> torch.dtype:
    (x, _, x_format), (w, _, w_format) = left, right
    x_shape, w_shape, device = x.shape, w.shape, x.device
    if len(w_shape) != 2:
        raise ValueError(f"w has shape {tuple(w_shape)}; it must be a matrix, [N, K]")
    if len(x_shape) == 0 or x_shape[-1] != w_shape[1]:
        raise ValueError(
            f"x has shape {tuple(x_shape)}; its last axis must be {w_shape[1]}, the K of w {tuple(w_shape)}"
        )
    check_device("w", w.device, "x", device)
    if x_format is None and w_format is None and x.dtype != w.dtype:
        raise TypeError(f"w has dtype {w.dtype}; where neither operand is quantized it must have {x.dtype}, like x")
    if bias is not None:
        check_floats("bias", bias)
        check_shape("bias", bias.shape, (w_shape[0],))
        check_device("bias", bias.device, "x", device)
    default = x.dtype if x_format is None else torch.bfloat16
    return output_dtype("to", to, out, default, (*x_shape[:-1], w_shape[0]), device)


def _gemm(
    left: _Parts,
    right: _Parts,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    settings: str,
    out: torch.Tensor | None,
) -> torch.Tensor:
    (x, x_scale, _), (w, w_scale, _) = left, right
    device = x.device
    if out is None:
        out = torch.empty((*x.shape[:-1], w.shape[0]), dtype=dtype, device=device)
    problem = Gemm(_operand(*left), _operand(*right), None if bias is None else strided(bias), strided(out))
    execute(_plan(problem, device, settings), x, x_scale, w, w_scale, bias, out)
    return out


def _operand(data: torch.Tensor, scale: torch.Tensor | None, format: Format | None) -> Operand:
    return Operand(strided(data), None if scale is None else strided(scale), format)


@lru_cache(PLANS_KEPT)
def _plan(problem: Gemm, device: torch.device, settings: str) -> Plan:
    for name, (data, _, format) in (("x", problem.x), ("w", problem.w)):
        if format is not None:
            block = block_sizes(format, data.shape)[-1]
            if block < data.shape[-1] and block % K_BLOCK_UNIT:
                raise ValueError(
                    f"{name} is {format}, with blocks of {block} along K; they must be whole rows or a multiple "
                    f"of {K_BLOCK_UNIT}. Quantize {name} with its blocks along the last axis"
                )
    if 0 in problem.out.shape:
        return NOTHING_TO_DO
    return plan_as_matrices(problem, lambda flat: backends.plan(flat, device, Settings.parse(settings)))


def _for_operator(parts: _Parts) -> tuple[torch.Tensor, torch.Tensor | None, str | None]:
    data, scale, format = parts
    return data, scale, None if format is None else canonical(format)


def _operator(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    x_format: str | None,
    w: torch.Tensor,
    w_scale: torch.Tensor,
    w_format: str | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    settings: str,
) -> torch.Tensor:
    left = _parts("x", x if x_format is None else QTensor(x, x_scale, x_format))
    right = _parts("w", w if w_format is None else QTensor(w, w_scale, w_format))
    return _gemm(left, right, bias, _checked_dtype(left, right, bias, dtype, None), settings, None)


register(
    "gemm(Tensor x, Tensor? x_scale, str? x_format, Tensor w, Tensor? w_scale, str? w_format, Tensor? bias, "
    "ScalarType dtype, str options) -> Tensor",
    _operator,
    lambda x, x_scale, x_format, w, w_scale, w_format, bias, dtype, settings: x.new_empty(
        (*x.shape[:-1], w.shape[0]), dtype=dtype
    ),
)
explainable(gemm)
