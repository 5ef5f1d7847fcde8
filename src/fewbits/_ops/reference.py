"""The plain-PyTorch reference as a backend. Only `options(backend="reference")` chooses it."""

from collections.abc import Callable

import torch

from fewbits import _reference
from fewbits._kernels.problems import Gemm, Map, Operand, Plan
from fewbits._ops.evaluate import evaluate
from fewbits._qtensor import QTensor


def plan_map(problem: Map) -> Plan:
    return _plan("map", lambda *arguments: evaluate(problem, arguments))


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
