"""What to compile the Hopper GEMM for, given a problem whose scales are `factored` and a tile."""

from typing import NamedTuple

import torch

from fewbits._kernels.hopper.config import Config, Decoding, Parameters, Side
from fewbits._kernels.hopper.cost import STEP, Tile
from fewbits._kernels.hopper.gluon import gl
from fewbits._kernels.hopper.operands import STEP_BYTES, element_bits
from fewbits._kernels.problems import Gemm, Operand
from fewbits._kernels.shared.factors import joins_elements, scaled_along_k
from fewbits._kernels.shared.gemm import Arguments, shares_scale
from fewbits._program import PACKED, tensors_of

TURN_ROWS = 64  # from which a product takes long enough for the other warpgroup to decode meanwhile


class Boxes(NamedTuple):
    """The sizes in a `Side`."""

    rows: int
    step: int
    nbytes: int
    boxes: int
    scales: int = 0

    @property
    def in_stage(self) -> int:
        return self.boxes * (self.nbytes + 4 * self.scales)


def staged_scales(problem: Gemm, operands: tuple[Operand, ...], rows: int) -> int:
    if not scaled_along_k(problem, operands[0]):
        return 0
    return 1 if all(shares_scale(problem, each, rows) for each in operands) else rows


def boxes(problem: Gemm, tile: Tile, decodes: object) -> tuple[int, Boxes, Boxes]:
    """The elements along K in a stage, and its boxes of x and of w."""
    bits = element_bits(problem, problem.w[0])
    if decodes:
        # With few rows a stage is two spans of 4-bit weights, so that its barriers and its wait cost half as much.
        # A pair with zero points has no registers for that.
        crowded = tile.x_rows * tile.w_boxes > 32 or (tile.w_boxes == 2 and problem.w[0].zero_point is not None)
        step = 2 * STEP if bits == 4 and not crowded else STEP
        x = Boxes(tile.x_rows, STEP, tile.x_rows * STEP * 2, step // STEP)
        return step, x, Boxes(tile.w_box, step * bits // 8, tile.w_box * step * bits // 8, tile.w_boxes)
    step, rows = STEP_BYTES * 8 // bits, tile.x_rows // tile.warpgroups
    x = Boxes(rows, step, rows * STEP_BYTES, tile.warpgroups, staged_scales(problem, (problem.x,), rows))
    w = Boxes(tile.w_box, step, tile.w_box * STEP_BYTES, tile.w_boxes, staged_scales(problem, problem.w, tile.w_box))
    return step, x, w


def _regroups(problem: Gemm, tile: Tile) -> bool:
    stored = tensors_of(problem.epilogue, ["store"])
    return tile.swapped and bool(problem.block or any(problem.access(slot).storage in PACKED for slot in stored))


def reserved_bytes(problem: Gemm, tile: Tile) -> int:
    """The shared memory for the barriers, and through which each warpgroup's results change their layout."""
    size = 4 if _regroups(problem, tile) else 2 * (tile.x_rows >= 64)
    return 1024 + tile.warpgroups * (tile.x_rows * 64 * size if tile.swapped else 12288)


def decoding(problem: Gemm, arguments: Arguments, dtype: torch.dtype) -> Decoding:
    """Takes the problem before it was factored."""
    w, shape = problem.w[0], (problem.shape[0], problem.shape[2], problem.depth)
    assert w.format
    along_k, scale = scaled_along_k(problem, w), problem.access(w.scale)
    joins = along_k and joins_elements(w.format, dtype)
    return Decoding(
        element=w.format.element,
        bits=element_bits(problem, w),
        dtype=gl.bfloat16 if dtype == torch.bfloat16 else gl.float16,
        scale_storage=scale.storage,
        joins=joins,
        lifts_scales=joins and scale.storage == "e4m3" and dtype == torch.bfloat16,
        promotes=along_k and not joins,
        pieces=8 if joins and scale.blocks[2] % 32 else 4,
        weights=tuple(
            Parameters(
                arguments.reach(each.scale, shape) if along_k else None,
                None if each.zero_point is None else arguments.reach(each.zero_point, shape),
            )
            for each in problem.w
        ),
    )


def configure(
    problem: Gemm, arguments: Arguments, tile: Tile, stages: int, decodes: Decoding | None, pdl: str
) -> Config:
    step, x, w = boxes(problem, tile, decodes)
    element, groups, pair = problem.x.format and problem.x.format.element, problem.groups, len(problem.w) == 2
    if decodes or element not in ("e4m3", "e5m2"):
        loop = "decoded" if decodes else "direct"
    else:
        loop = "by_turns" if tile.largest else "overlapped"

    def side(sizes: Boxes, operands: tuple[Operand, ...]) -> Side:
        scales = [arguments.reach(each.scale, arguments.shape_of(each)) if sizes.scales else None for each in operands]
        return Side(*sizes, scales[0], scales[-1])

    return Config(
        x=side(x, (problem.x,)),
        w=side(w, problem.w),
        warpgroups=tile.warpgroups,
        tile_rows=tile.x_rows,
        tile_columns=tile.w_rows // len(problem.w),
        pair=pair,
        swapped=tile.swapped,
        step=step,
        stages=stages,
        loop=loop,
        decoding=decodes,
        accumulator=gl.int32 if element == "int8" and not decodes else gl.float32,
        depth=16 if decodes else step // 4,
        # A second step in flight takes the registers of a second box, or of 128 columns of scales.
        overlap=1 if w.scales == 128 or (pair and not tile.swapped) else 2,
        takes_turns=loop == "by_turns" or (loop == "decoded" and tile.warpgroups == 2 and tile.x_rows >= TURN_ROWS),
        scale_warp=any(each.scale is not None for each in (problem.x, *problem.w))
        or (bool(decodes) and len(tensors_of(problem.w[0].value)) > 1),
        may_split=not (groups or tile.largest),
        grouped=groups is not None,
        masked=bool(groups and groups.masked),
        shifts_back=not decodes and x.scales != 1,
        whole_boxes=problem.shape[2] % (64 if tile.swapped else tile.w_box) == 0,
        regroups=_regroups(problem, tile),
        epilogue=arguments.routine(problem.epilogue, problem.shape),
        rest=arguments.routine(problem.rest, problem.shape) if problem.rest else None,
        pdl=pdl,
    )
