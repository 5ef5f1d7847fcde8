"""Planning `wgmma_rs`: which tiles and splits suit a problem, and what the kernel is compiled for."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.scale_placement import factored, scale_folds, scaled_along_k
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm import cluster_split_k
from fewbits._kernels.hopper.gemm.config import DRAWS_AHEAD, WgmmaConfig, mixes_columns, shared_fields
from fewbits._kernels.hopper.gemm.launch import plan_launch, scratch_of
from fewbits._kernels.hopper.gemm.operands import as_matrix, dequant_dtype, element_bits, reads_x_as_stored
from fewbits._kernels.hopper.gemm.stages import WGMMA_M
from fewbits._kernels.hopper.gemm.staging import staged_result
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, RS_TILES, STEP, TileChoice
from fewbits._kernels.hopper.gemm.wgmma_rs.activations import after_writing_x, written_matrix
from fewbits._kernels.hopper.gemm.wgmma_rs.decode import DTYPES
from fewbits._kernels.hopper.gemm.wgmma_rs.kernel import wgmma_rs_kernel
from fewbits._kernels.hopper.gemm.wgmma_rs.mainloop import mainloop_ptx, schedule
from fewbits._kernels.hopper.gemm.wgmma_rs.parameters import parameters_ptx
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import ALONG_K, ELEMENTS, RUNS, WORDS, Arithmetic, Parameter, RsSmem
from fewbits._kernels.hopper.gemm.wgmma_rs.stores import store_rows_ptx
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.runtime.target import Target

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
SHIFTS_FROM = 64  # rows. With fewer, four partial sums in a step cost less than the vote on whether to shift
TRITONS_BARRIERS = 1024  # bytes of shared memory


class Requirements(NamedTuple):
    """What a problem asks of a tile whatever its row count."""

    arithmetic: Arithmetic
    shifts_from: int  # the rows of a tile
    weights: int
    block: int
    mixes_columns: bool
    staged: int | None  # the slot of the result that a store warp could write
    shared_memory: int


def _keeps_x_scale(problem: Gemm) -> bool:
    """The epilogue would wait for the scales of rows. It still gets them where it has one of w to join them with."""
    x, dtype = problem.x, dequant_dtype(problem)
    if dtype is None or dtype.itemsize > 1 or problem.access(x.scale).storage != "f32":
        return False
    return scaled_along_k(problem, x) or scaled_along_k(problem, problem.w[0])


def _parameter_slots(problem: Gemm) -> list[int | None]:
    """Of the tensors that the mainloop needs, in the order of `Arithmetic.parameters`."""
    slots = [problem.x.scale if _keeps_x_scale(problem) else None]
    for w in problem.w:
        slots += [w.scale if scaled_along_k(problem, w) else None, w.zero_point]
    return slots


def _parameter(problem: Gemm, slot: int, is_x: bool) -> Parameter | None:
    """None if its elements are too wide or too far apart."""
    access, N = problem.access(slot), problem.shape[2]
    (_, row_block, block), (across, down, along), size = access.blocks, access.strides, access.layout.dtype.itemsize
    row_block, block = row_block if down else 1, block if block < problem.k else 0
    if size > 4 or max(down, along) * size >= 1 << 32:
        return None
    in_runs = access.layout.aligned and not any(each * size % 16 for each in (across, along, N))
    if in_runs and (row_block, down) == (1, 1) and not is_x:
        return Parameter(access.storage, size, block, 1, RUNS)
    if size == 4:
        return Parameter(access.storage, size, block, row_block, WORDS)
    if along == 1 and block and STEP % block == 0:
        step_bytes = STEP // block * size
        skewed = not access.layout.aligned or any(each % 4 for each in (across * size, down * size, step_bytes))
        if not skewed or (row_block == 1 and step_bytes <= 8):
            return Parameter(access.storage, size, block, row_block, ALONG_K, skewed)
    return Parameter(access.storage, size, block, row_block, ELEMENTS)


def unsupported_reason(problem: Gemm) -> str | None:
    zero_points = [problem.access(w.zero_point) for w in problem.w if w.zero_point is not None]
    if element_bits(problem, problem.w[0]) == 4 and any(each.storage != "int8" for each in zero_points):
        return "the zero points of 4-bit elements must fit in a byte"
    if any(
        slot is not None and not _parameter(problem, slot, i == 0) for i, slot in enumerate(_parameter_slots(problem))
    ):
        return "scales and zero points must have at most 32 bits, and strides under 4 GiB"
    return None


@lru_cache(1)  # a problem is examined to choose its tile, and then again to plan with it
def requirements_of(problem: Gemm, target: Target) -> Requirements:
    w, dtype, slots = problem.w[0], dequant_dtype(problem), _parameter_slots(problem)
    assert w.format and dtype and not unsupported_reason(problem)
    parameters = tuple(None if slot is None else _parameter(problem, slot, i == 0) for i, slot in enumerate(slots))
    folds = scaled_along_k(problem, w) and scale_folds(w.format, dtype)
    arithmetic = Arithmetic(_NAMES[dtype], w.format.element, element_bits(problem, w), folds, parameters)
    # Residuals need the shifts' slow path, and come with e5m2.
    shifts_from = 0 if target.batch_invariant or arithmetic.x == "e5m2" else SHIFTS_FROM
    return Requirements(
        arithmetic,
        shifts_from,
        len(problem.w),
        problem.block,
        mixes_columns(problem),
        staged_result(problem, target),
        target.shared_memory,
    )


@cache
def smem_layout(needs: Requirements, choice: TileChoice) -> RsSmem:
    """Small boxes let the CTAs of a cluster share the epilogue."""
    tile, splits = choice
    box = math.gcd(tile.rows, WGMMA_M if splits == 1 else 16 if tile.rows <= WGMMA_M else 32)
    staged = tile.staged and splits == 1 and needs.staged is not None
    arithmetic = needs.arithmetic._replace(shifts=needs.arithmetic.can_shift and tile.rows >= needs.shifts_from)
    smem = RsSmem(arithmetic, tile.rows, tile.columns, tile.weights, tile.steps, tile.stages, box, staged)
    # Each warpgroup's results change their layout through a buffer. With three, Triton may leave gaps nearly as large.
    buffers = 3 + 2 if smem.warpgroups == 3 else 2
    element_bytes = 4 if needs.mixes_columns else 2 if box == WGMMA_M else 0
    reserved = TRITONS_BARRIERS + (0 if staged else buffers * box * WGMMA_M * element_bytes)
    while smem.nbytes > needs.shared_memory - reserved:
        smem = replace(smem, stages=smem.stages - 1)
    return smem


def usable(problem: Gemm, target: Target) -> frozenset[TileChoice]:
    return _usable(requirements_of(problem, target))


@cache
def _usable(needs: Requirements) -> frozenset[TileChoice]:
    tiles = [tile for tile in RS_TILES[needs.arithmetic.is_fp8] if tile.weights == needs.weights]
    choices = [TileChoice(tile, splits) for tile in tiles for splits in (1, *CLUSTERS)]
    return frozenset(each for each in choices if _suits(needs, smem_layout(needs, each), each.splits))


def _suits(needs: Requirements, smem: RsSmem, splits: int) -> bool:
    x_scale = needs.arithmetic.parameters[0]
    if smem.warpgroups == 3 and x_scale and x_scale.block:  # three have no registers for its blocks
        return False
    fits = smem.stages > 2 and needs.block <= smem.box_columns
    return fits and (splits == 1 or cluster_split_k.has_room(smem, splits))


@dataclass(frozen=True)
class RsConfig(WgmmaConfig):
    smem: RsSmem
    stage_k: int
    parameters: tuple[TensorView, ...]
    parameter_count: int
    skewed: tuple[TensorView, ...]  # those of the parameters whose addresses the mainloop needs
    skewed_count: int
    parameters_ptx: Assembly
    mainloop: Assembly
    residuals: TensorView | None  # see `mxfp4_x`


def _widths(smem: RsSmem, grouped: bool) -> tuple[int, ...]:
    """The last tile of a group is multiplied at the least of these that holds its rows."""
    unit = max(smem.rows // 4, 8) if grouped else smem.rows
    return tuple(range(unit, smem.rows + 1, unit))


def plan_gemm(given: Gemm, target: Target, choice: TileChoice, reason: str, residuals: int | None = None) -> Plan:
    dtype, smem = dequant_dtype(given), smem_layout(requirements_of(given, target), choice)
    assert dtype
    problem, (count, M, N) = factored(given, dtype, _keeps_x_scale(given)), given.shape
    arguments, widths = GemmArguments(problem, target), _widths(smem, given.groups is not None)
    slots, tables = _parameter_slots(given), [table for table in smem.tables if table]
    views = [arguments.view(slots[each.number], (count, N if each.number else M, given.k)) for each in tables]
    skewed = [view for view, table in zip(views, tables, strict=True) if table.parameter.skewed]
    columns = smem.box_columns
    config = RsConfig(
        **shared_fields(wgmma_rs_kernel, problem, target, arguments, choice, smem, columns, columns, bool(tables)),
        pingpong=any(schedule(smem, each).pingpong for each in widths),
        rows_are_independent=residuals is None,
        draws_ahead=DRAWS_AHEAD // smem.steps,
        mainloop=mainloop_ptx(smem, widths, residuals is not None),
        residuals=None if residuals is None else arguments.view(residuals, (count, M, given.k)),
        add_partials_ptx=cluster_split_k.add_partials_ptx(smem, False) if choice.splits > 1 else None,
        result=arguments.view(requirements_of(given, target).staged, problem.shape, True) if smem.staged else None,
        store_rows_ptx=store_rows_ptx(smem) if smem.staged else None,
        stage_k=smem.stage_k[0],
        parameters=tuple(views),
        parameter_count=len(views),
        skewed=tuple(skewed),
        skewed_count=len(skewed),
        parameters_ptx=parameters_ptx(smem),
    )
    x = as_matrix(problem, problem.x) if reads_x_as_stored(given) else written_matrix(problem, dtype)
    reason = f"w is dequantized to {str(dtype).removeprefix('torch.')} in registers; {reason}"
    plan = plan_launch(wgmma_rs_kernel, problem, target, choice, smem, x, arguments, config, reason)
    return plan if reads_x_as_stored(given) else after_writing_x(plan, problem, target, x, scratch_of(problem))
