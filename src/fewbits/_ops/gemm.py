"""`gemm`."""

from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats, check_shape, output_dtype
from fewbits._formats import WHOLE, as_format, axis_blocks, canonical
from fewbits._kernels.problems import NOTHING_TO_DO, Gemm, Operand, Plan, Strided
from fewbits._ops import backends
from fewbits._ops.backends import Site
from fewbits._ops.batches import plan_as_matrices
from fewbits._ops.explain import explainable
from fewbits._ops.operation import Operation
from fewbits._qtensor import QTensor

K_BLOCK_UNIT = 32  # the depth of one FP8 matrix instruction
PLAIN = "plain"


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
    return _gemm(inputs, (x_format, w_format, FLOATS[dtype]), () if out is None else (out,))[0]


def _parts(name: str, operand: Any) -> tuple[torch.Tensor, torch.Tensor | None, str]:
    if isinstance(operand, QTensor):
        return operand.data, operand.scale, canonical(operand.format)
    if not isinstance(operand, torch.Tensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    check_floats(name, operand)
    return operand, None, PLAIN


def _allocate(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    w: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None,
    x_format: str,
    w_format: str,
    dtype: str,
) -> list[torch.Tensor]:
    if w.ndim != 2:
        raise ValueError(f"w has shape {tuple(w.shape)}; it must be a matrix, [N, K]")
    N, K = w.shape
    if x.ndim == 0 or x.shape[-1] != K:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last axis must be {K}, the K of w {tuple(w.shape)}")
    if x_format == w_format == PLAIN and x.dtype != w.dtype:
        raise TypeError(f"w has dtype {w.dtype}; where neither operand is quantized it must have {x.dtype}, like x")
    if bias is not None:
        check_shape("bias", bias.shape, (N,))
    for name, parts in (("x", (x, x_scale, x_format)), ("w", (w, w_scale, w_format))):
        if parts[2] != PLAIN:
            _check_k_blocks(name, QTensor(*parts))
    return [x.new_empty((*x.shape[:-1], N), dtype=getattr(torch, dtype))]


def _check_k_blocks(name: str, q: QTensor) -> None:
    block = axis_blocks(q.format, q.ndim)[-1]
    if block != WHOLE and block % K_BLOCK_UNIT and block < q.shape[-1]:
        raise ValueError(
            f"{name} is {q.format}, with blocks of {block} along K; they must be whole rows or a multiple of "
            f"{K_BLOCK_UNIT}. Quantize {name} with its blocks along the last axis"
        )


def _plan(
    site: Site,
    x: Strided,
    x_scale: Strided | None,
    w: Strided,
    w_scale: Strided | None,
    bias: Strided | None,
    out: Strided,
    x_format: str,
    w_format: str,
    dtype: str,
) -> Plan:
    if not out.span:
        return NOTHING_TO_DO
    if not w.span:
        return Plan("none", "fill", {}, "K is 0, so the result is the bias", _fill_with_bias)
    left = Operand(x, x_scale, None if x_format == PLAIN else as_format(x_format))
    right = Operand(w, w_scale, None if w_format == PLAIN else as_format(w_format))
    return plan_as_matrices(Gemm(left, right, bias, out), lambda flat: backends.plan(flat, site))


def _fill_with_bias(*tensors: Any) -> None:
    *_, bias, out = tensors
    out.zero_() if bias is None else out.copy_(bias)


_gemm = Operation("gemm", ("x", "x.scale", "w", "w.scale", "bias"), ("out",), _allocate, _plan)
explainable(gemm)
