"""Writing x as the 16-bit floats that `wgmma_rs` multiplies: each span in the order of `dequant`, and zeros past K."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import narrow
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, operand_values
from fewbits._kernels.hopper.gemm.config import SPAN
from fewbits._kernels.hopper.gemm.operands import TmaMatrix, element_bits
from fewbits._kernels.problems import Gemm, Plan, Strided
from fewbits._kernels.problems.sizes import cdiv
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(512)


@triton.jit(do_not_specialize=["M", "K"])
def permute_activations_kernel(
    pointers, strides, numbers, permuted, M, K, width, X: tl.constexpr, BITS: tl.constexpr, PDL: tl.constexpr
):
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(M, ROWS)
    first, tile = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across
    group, rows = tile // down, tile % down * ROWS + tl.arange(0, ROWS)[:, None]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pdl_wait(PDL)
    values = operand_values(KernelArgs(pointers, strides, numbers), TileCoords(group, rows, columns, first, M, K), X)
    values = narrow(tl.where((rows < M) & (columns < K), values, 0.0), permuted.dtype.element_ty)
    SPANS: tl.constexpr = ROWS * COLUMNS // SPAN
    if BITS == 4:  # [thread, word, half, pair] to [word, pair, thread, half]
        values = values.reshape(SPANS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3)
    else:
        values = values.reshape(SPANS, 4, 16, 2).permute(0, 2, 1, 3)
    ptrs = permuted + (group.to(tl.int64) * M + rows) * width + columns
    tl.store(ptrs, values.reshape(ROWS, COLUMNS), (rows < M) & (columns < width))


def permuted_matrix(problem: Gemm, dtype: torch.dtype, tile_rows: int, step: int) -> TmaMatrix:
    """Where x is written. Rows past the last, which no result needs, are there because TMA is slow to make them up."""
    (count, M, _), masked = problem.shape, bool(problem.groups and problem.groups.masked)
    rows, width = (count if masked else 1) * M + tile_rows - 1, cdiv(problem.k, step) * step
    slot = len(problem.tensors) + problem.numbers + 1
    return TmaMatrix(slot, Strided((rows, width), (width, 1), dtype, True), rows, width, width, M * masked)


def with_permute(plan: Plan, problem: Gemm, target: Target, permuted: TmaMatrix, scratch: Strided) -> Plan:
    """The plan that permutes x and then runs `plan`."""
    arguments, M = GemmArguments(problem, target), problem.shape[1]
    program = arguments.tile_program(problem.x.value, arguments.shape_of(problem.x))
    values = arguments.common(1, scratch) | {"permuted": Pointer(permuted.slot, permuted.layout)}
    values |= {"width": permuted.k, "K": problem.k, "X": program, "BITS": element_bits(problem, problem.w[0])}
    num_ctas = (problem.shape[0] if permuted.group_rows else 1) * cdiv(M, ROWS.value)
    num_ctas *= cdiv(permuted.k, COLUMNS.value)
    options = evaluator.options(target) | {"num_warps": 4}
    permute = Launch(permute_activations_kernel, num_ctas, values, pdl_mode(target, True), **options)
    (multiply,), (shape, _, dtype, _) = plan.launches, permuted.layout

    def run(*given: Any) -> None:
        device = given[0].device
        parts = torch.empty(scratch.shape, dtype=scratch.dtype, device=device) if plan.workspace else None
        given = (*given, parts, torch.empty(shape, dtype=dtype, device=device))
        permute(*given)
        multiply(*given)

    return replace(
        plan.because(f"w is dequantized to {str(dtype).removeprefix('torch.')} in registers"),
        kernel=f"permute + {plan.kernel}",
        run=run,
        workspace=plan.workspace + permuted.layout.span * dtype.itemsize,
        launches=(permute, multiply),
    )
