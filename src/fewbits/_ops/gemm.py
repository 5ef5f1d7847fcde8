"""`gemm`."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats, check_shape, output_dtype
from fewbits._formats import WHOLE, Format, as_format, canonical
from fewbits._kernels.problems import NOTHING_TO_DO, Gemm, Operand, Plan, Strided
from fewbits._ops import backends
from fewbits._ops.backends import Site
from fewbits._ops.batches import plan_as_matrices
from fewbits._ops.explain import explainable
from fewbits._ops.library import Constants
from fewbits._ops.operation import Operation
from fewbits._ops.sources import PLAIN
from fewbits._qtensor import QTensor, check_parts

K_BLOCK_UNIT = 32  # the depth of one FP8 matrix instruction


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
    x_data, x_scale, x_format = _parts("x", x)
    w_data, w_scale, w_format = _parts("w", w)
    if bias is not None:
        check_floats("bias", bias)
    dtype = output_dtype("to", to, out, x_data.dtype if x_scale is None else torch.bfloat16)
    inputs = x_data, x_scale, w_data, w_scale, bias
    return _gemm(inputs, (x_format, w_format, FLOATS[dtype]), (), () if out is None else (out,))[0]


def _parts(name: str, operand: Any) -> tuple[torch.Tensor, torch.Tensor | None, str]:
    if isinstance(operand, QTensor):
        if operand.data.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            check_multipliable(name, operand.format)
        return operand.data, operand.scale, canonical(operand.format)
    if not isinstance(operand, torch.Tensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    check_floats(name, operand)
    return operand, None, PLAIN


def _allocate(inputs: Sequence[Any], constants: Constants) -> list[torch.Tensor]:
    (x, x_scale, w, w_scale, bias), (x_format, w_format, dtype) = inputs, constants
    if w.ndim != 2:
        raise ValueError(f"w has shape {tuple(w.shape)}; it must be a matrix, [N, K]")
    N, K = w.shape
    if x.ndim == 0 or x.shape[-1] != K:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last axis must be {K}, the K of w {tuple(w.shape)}")
    if x_format == w_format == PLAIN and x.dtype != w.dtype:
        raise TypeError(f"w has dtype {w.dtype}; where neither operand is quantized it must have {x.dtype}, like x")
    if bias is not None:
        check_shape("bias", bias.shape, (N,))
    for name, data, scale, format in (("x", x, x_scale, x_format), ("w", w, w_scale, w_format)):
        if format != PLAIN:
            check_multipliable(name, as_format(format), K)
            check_parts(as_format(format), data.shape, data, scale)
    return [x.new_empty((*x.shape[:-1], N), dtype=getattr(torch, dtype))]


def check_multipliable(name: str, format: Format, depth: int | None = None) -> None:
    """Refuses a format that the kernels cannot multiply, at a given K or, without one, at every K."""
    if format.element not in ("e4m3", "e5m2") or format.scale not in ("f32", "pow2"):
        raise ValueError(
            f"{name} is {format}; gemm needs FP8 elements with float32 scales. To convert a QTensor, "
            "pass it to quantize with a format such as fp8_1x128"
        )
    block = format.block[-1] if format.block else WHOLE if format.block is None else 1
    if block != WHOLE and block % K_BLOCK_UNIT and (depth is None or block < depth):
        raise ValueError(
            f"{name} is {format}, with blocks of {block} along K; they must be whole rows or a multiple of "
            f"{K_BLOCK_UNIT}. Quantize {name} with its blocks along the last axis"
        )


def _plan(site: Site, inputs: list[Any], outputs: list[Strided], constants: Constants) -> Plan:
    (x, x_scale, w, w_scale, bias), (out,), (x_format, w_format, _) = inputs, outputs, constants
    if not out.span:
        return NOTHING_TO_DO
    if not w.span:
        return Plan("none", "fill", {}, "K is 0, so the result is the bias", _fill_with_bias)
    left = Operand(x, x_scale, None if x_format == PLAIN else as_format(x_format))
    right = Operand(w, w_scale, None if w_format == PLAIN else as_format(w_format))
    return plan_as_matrices(Gemm(left, right, bias, out), lambda flat: backends.plan_gemm(flat, site))


def _fill_with_bias(*tensors: Any) -> None:
    *_, bias, out = tensors
    out.zero_() if bias is None else out.copy_(bias)


_gemm = Operation("gemm", lambda _: (("x", "x.scale", "w", "w.scale", "bias"), ("out",)), _allocate, _plan)
explainable(gemm)
