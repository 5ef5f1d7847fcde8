"""The launch before `wgmma_rs` where wgmma cannot take x as it is stored, which writes it out in 16 bits."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import narrow
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, operand_values
from fewbits._kernels.hopper.gemm.operands import TmaMatrix
from fewbits._kernels.problems import Gemm, Plan, Strided, cdiv
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(512)  # a CTA's tile
ALIGNMENT = 64  # of a row, in elements


@triton.jit(do_not_specialize=["M", "K"])
def write_x_kernel(pointers, strides, numbers, written, M, K, width, X: tl.constexpr, PDL: tl.constexpr):
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(M, ROWS)
    first, tile = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across
    group, rows = tile // down, tile % down * ROWS + tl.arange(0, ROWS)[:, None]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pdl_wait(PDL)
    values = operand_values(KernelArgs(pointers, strides, numbers), TileCoords(group, rows, columns, first, M, K), X)
    values = narrow(tl.where((rows < M) & (columns < K), values, 0.0), written.dtype.element_ty)
    tl.store(written + (group.to(tl.int64) * M + rows) * width + columns, values, (rows < M) & (columns < width))


def written_matrix(problem: Gemm, dtype: torch.dtype) -> TmaMatrix:
    """Its slot follows the scratch memory's."""
    (count, M, _), masked = problem.shape, bool(problem.groups and problem.groups.masked)
    rows, width = (count if masked else 1) * M, cdiv(problem.k, ALIGNMENT) * ALIGNMENT
    slot = len(problem.tensors) + problem.numbers + 1
    return TmaMatrix(slot, Strided((rows, width), (width, 1), dtype, True), rows, width, width, M * masked)


def after_writing_x(plan: Plan, problem: Gemm, target: Target, written: TmaMatrix, scratch: Strided) -> Plan:
    arguments, M = GemmArguments(problem, target), problem.shape[1]
    program = arguments.tile_program(problem.x.value, arguments.shape_of(problem.x))
    values = arguments.common(1, scratch) | {"written": Pointer(written.slot, written.layout)}
    values |= {"width": written.k, "K": problem.k, "X": program}
    num_ctas = (problem.shape[0] if written.group_rows else 1) * cdiv(M, ROWS.value) * cdiv(written.k, COLUMNS.value)
    options = evaluator.options(target) | {"num_warps": 4}
    write = Launch(write_x_kernel, num_ctas, values, pdl_mode(target, True), **options)
    (multiply,), (shape, _, dtype, _) = plan.launches, written.layout

    def run(*given: Any) -> None:
        device = given[0].device
        counter = torch.empty(scratch.shape, dtype=scratch.dtype, device=device) if plan.workspace else None
        given = (*given, counter, torch.empty(shape, dtype=dtype, device=device))
        write(*given)
        multiply(*given)

    workspace = plan.workspace + written.layout.span * dtype.itemsize
    return replace(plan, kernel=f"write_x + {plan.kernel}", run=run, workspace=workspace, launches=(write, multiply))
