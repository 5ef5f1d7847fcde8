"""The plain-PyTorch reference as a backend. Only `options(backend="reference")` chooses it."""

from collections.abc import Callable

import torch

from fewbits import _reference
from fewbits._kernels.problems import Dequantize, Gemm, Operand, Plan, Quantize
from fewbits._qtensor import QTensor


def plan_quantize(problem: Quantize) -> Plan:
    def run(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> None:
        q = _reference.quantize(x, problem.format, scale if problem.given else None)
        data.copy_(q.data)
        if not problem.given:
            scale.copy_(q.scale)

    return _plan("quantize", run)


def plan_dequantize(problem: Dequantize) -> Plan:
    def run(data: torch.Tensor, scale: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(_reference.dequantize(QTensor(data, scale, problem.format)))

    return _plan("dequantize", run)


def plan_gemm(problem: Gemm) -> Plan:
    def run(
        x: torch.Tensor,
        x_scale: torch.Tensor,
        w: torch.Tensor,
        w_scale: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        operands = _operand(problem.x, x, x_scale), _operand(problem.w, w, w_scale)
        problem.out.view(out).copy_(_reference.gemm(*operands, bias, out.dtype))

    return _plan("gemm", run)


def _operand(layout: Operand, data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | QTensor:
    if layout.scale is None or layout.format is None:
        return layout.data.view(data)
    return QTensor(layout.data.view(data), layout.scale.view(scale), layout.format)


def _plan(kernel: str, run: Callable[..., None]) -> Plan:
    return Plan("reference", kernel, {}, "the options ask for plain PyTorch", run)
