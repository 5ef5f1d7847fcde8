"""Planning `wgmma_rs`: what the kernel is compiled for, and the launches that permute x and multiply."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._ir import tensors_of
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm import split_k
from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan, most_tiles
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.hopper.gemm.config import WgmmaConfig, dense_order, mixes_columns, reserved_bytes, shared_fields
from fewbits._kernels.hopper.gemm.dequant import DequantConfig, dequant_config
from fewbits._kernels.hopper.gemm.operands import TmaMatrix, as_matrix, dequant_dtype, element_bits
from fewbits._kernels.hopper.gemm.tile_configs import STEP, TileChoice, TileConfig
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER, launch_options
from fewbits._kernels.hopper.gemm.wgmma_rs.kernel import COLUMNS, ROWS, permute_activations_kernel, wgmma_rs_kernel
from fewbits._kernels.problems import Gemm, Plan, Strided, cdiv
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

PINGPONG_ROWS = 64  # from which a wgmma takes long enough for the other warpgroup to dequantize meanwhile


class StageSize(NamedTuple):
    """It holds a box of x for each span, and one of each weight."""

    spans: int
    row_bytes: int  # of a weight
    nbytes: int


@dataclass(frozen=True)
class RsConfig(WgmmaConfig):
    spans: int
    row_bytes: int
    stage_bytes: int
    warpgroups: int
    dequant: DequantConfig


def stage_size(problem: Gemm, tile: TileConfig) -> StageSize:
    """With few rows it is two spans of 4-bit weights, so that its barriers and its wait cost half as much.

    A pair with zero points has no registers for that.
    """
    bits = element_bits(problem, problem.w[0])
    crowded = tile.rows * tile.weights > 32 or (tile.weights == 2 and problem.w[0].zero_point is not None)
    spans = 2 if bits == 4 and not crowded else 1
    row_bytes = spans * STEP * bits // 8
    return StageSize(spans, row_bytes, spans * tile.rows * STEP * 2 + tile.width * row_bytes)


def configure(
    problem: Gemm, arguments: GemmArguments, tile: TileConfig, stages: int, dequant: DequantConfig, pdl: str
) -> RsConfig:
    """Takes the problem once it is factored."""
    stage = stage_size(problem, tile)
    return RsConfig(
        **shared_fields(problem, arguments, tile, 64),
        step=stage.spans * STEP,
        stages=stages,
        shifts_last_tile=False,
        overhangs=True,
        pingpong=tile.warpgroups == 2 and tile.rows >= PINGPONG_ROWS,
        scale_warp=problem.w[0].scale is not None or len(tensors_of(problem.w[0].value)) > 1,
        pdl=pdl,
        spans=stage.spans,
        row_bytes=stage.row_bytes,
        stage_bytes=stage.nbytes,
        warpgroups=tile.warpgroups,
        dequant=dequant,
    )


def plan_gemm(given: Gemm, target: Target, choice: TileChoice, reason: str) -> Plan:
    (tile, splits), dtype = choice, dequant_dtype(given)
    assert dtype
    problem = factored(given, dtype)
    arguments, weights = GemmArguments(problem, target), [as_matrix(problem, each) for each in problem.w]
    stage = stage_size(problem, tile)
    stages = min((target.shared_memory - reserved_bytes(tile, mixes_columns(problem))) // stage.nbytes, tile.stages)
    inputs = permuted_matrix(problem, dtype, tile.rows, stage.spans * STEP)
    config = configure(problem, arguments, tile, stages, dequant_config(given, arguments, dtype), pdl_mode(target))
    tiles, part = most_tiles(problem, tile.rows, tile.columns), tile.rows * tile.width // tile.warpgroups
    scratch = COUNTER if problem.groups else split_k.scratch_layout(tiles * tile.warpgroups, splits, part)
    values = arguments.common(splits, scratch) | {
        "x": inputs.descriptor(tile.rows, STEP),
        "w": weights[0].descriptor(tile.columns, stage.row_bytes),
        "second_w": weights[1].descriptor(tile.columns, stage.row_bytes) if weights[1:] else None,
        "x_group": inputs.group_rows,
        "w_group": weights[0].group_rows,
        "second_group": weights[-1].group_rows,
        "items": tiles * splits,
        "K": problem.k,
        "order": dense_order(problem, tile),
        "C": config,
    }
    num_ctas = min(tiles * splits, target.num_sms)
    launch = Launch(wgmma_rs_kernel, num_ctas, values, pdl_mode(target), **launch_options(target, tile.warpgroups))
    sizes = {"m": tile.rows, "n": tile.width, "k": stage.spans * STEP, "splits": splits, "stages": stages}
    plan = gemm_plan("hopper", "wgmma_rs", sizes | {"ctas": num_ctas}, reason, launch, scratch)
    return with_permute(plan, problem, target, inputs, scratch)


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
