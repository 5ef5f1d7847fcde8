"""From a problem to a launch of the Hopper GEMM."""

import torch
from triton import cdiv

from fewbits._kernels.hopper import cost
from fewbits._kernels.hopper.config import Config, Side
from fewbits._kernels.hopper.cost import Choice, Tile
from fewbits._kernels.hopper.gemm import gemm_kernel
from fewbits._kernels.hopper.gluon import TensorDescriptor, gl
from fewbits._kernels.problems import Gemm, Operand, Plan, Strided
from fewbits._kernels.shared import evaluator, split_k
from fewbits._kernels.shared.factors import factored, scaled_along_k
from fewbits._kernels.shared.gemm import Arguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.shared.launch import Launch, Pointer
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.target import Target
from fewbits._program import PACKED, tensors_of

MAX_SIZE = 1 << 30  # TMA's coordinates are 32-bit
STEP_BYTES = 128
_COUNTER = Strided((2,), (1,), torch.float32, True)


def obstacle(problem: Gemm) -> str | None:
    """Why the Hopper kernel cannot take a problem, if it cannot."""
    for name, operand in (("x", problem.x), *(("w", each) for each in problem.w)):
        if operand.data is None:
            return f"{name} is computed in registers"
        access = problem.access(operand.data)
        size, (rows, stride, _) = access.layout.dtype.itemsize, _as_matrix(problem, operand)
        if size > 2 or (operand.format is None) != (problem.x.format is None):
            return f"wgmma cannot take {name} as it is stored"
        if max(rows, problem.depth) > MAX_SIZE:
            return f"an axis of {name} is too long for TMA"
        if access.strides[2] != 1 or not access.layout.aligned or stride * size % 16 or stride < problem.depth:
            return f"TMA needs the rows of {name} contiguous and aligned to 16 bytes"
        if access.strides[0] % stride:
            return f"TMA needs the groups of {name} a whole number of rows apart"
        if scaled_along_k(problem, operand) and problem.access(operand.scale).blocks[2] % STEP_BYTES:
            return f"the blocks of {name} along K are not a multiple of {STEP_BYTES}"
    if len(problem.w) > 1 and not any(_suits(problem, tile) for tile in cost.TILES):
        return "two weights with a scale for each column and step leave no registers for blocks of 128 columns"
    return None


def choices(problem: Gemm, target: Target) -> list[Choice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first."""
    (count, M, N), groups = problem.shape, problem.groups
    size = problem.access(problem.x.data).layout.dtype.itemsize
    rows = groups.expected_rows if groups else M
    work = cost.Work(count if groups else 0, rows, N * len(problem.w), problem.depth * size, target.processors)
    usable = [choice for choice in cost.choices(work) if _suits(problem, choice.tile)]
    return sorted(usable, key=lambda choice: cost.estimate(work, choice))


def _suits(problem: Gemm, tile: Tile) -> bool:
    pair = len(problem.w) == 2
    packs = any(
        problem.access(slot).storage in PACKED for slot in tensors_of(problem.epilogue + problem.rest, ["store"])
    )
    if (pair and tile.w_boxes == 1) or (not pair and tile.w_boxes == 2 and not tile.largest):
        return False
    if tile.largest and max(_staged_scales(problem, w, tile.w_box) for w in problem.w) > 1:
        return False  # two accumulators leave no registers for a scale in every column
    return not (problem.block or packs) if tile.swapped else problem.block <= tile.w_box


def plan_gemm(problem: Gemm, target: Target, choice: Choice | None = None) -> Plan:
    tile, splits = choice or choices(problem, target)[0]
    problem = factored(problem, None)
    groups, pair, arguments = problem.groups, len(problem.w) == 2, Arguments(problem, target)
    x = _side(problem, arguments, (problem.x,), tile.x_box, tile.x_boxes)
    w = _side(problem, arguments, problem.w, tile.w_box, tile.w_boxes)
    x_scales, w_scales = (
        _staged_scales(problem, problem.x, tile.x_box),
        _staged_scales(problem, problem.w[0], tile.w_box),
    )
    size = problem.access(problem.x.data).layout.dtype.itemsize
    # Each warpgroup may move a box of 16-bit values through shared memory to change its layout.
    room = target.shared_memory - 768 - (0 if tile.swapped else tile.x_rows * tile.w_box * 2)
    stage = (tile.x_rows + tile.w_rows) * STEP_BYTES + 4 * (x_scales * tile.x_boxes + w_scales * tile.w_boxes)
    stages = min(room // stage, tile.stages)
    config = Config(
        x=x,
        w=w,
        tile_rows=tile.x_rows,
        tile_columns=tile.w_rows // len(problem.w),
        pair=pair,
        swapped=tile.swapped,
        step=STEP_BYTES // size,
        stages=stages,
        loop="direct" if size == 2 else "by_turns" if tile.largest else "overlapped",
        # A second step in flight takes the registers of a second box, or of 128 columns of scales.
        overlap=1 if w_scales == 128 or (pair and not tile.swapped) else 2,
        may_split=not (groups or tile.largest),
        grouped=groups is not None,
        masked=bool(groups and groups.masked),
        shifts_back=x_scales != 1,
        epilogue=arguments.routine(problem.epilogue, problem.shape),
        rest=arguments.routine(problem.rest, problem.shape) if problem.rest else None,
        pdl=pdl_mode(target),
    )
    tiles = most_tiles(problem, tile.x_rows, tile.w_rows // len(problem.w))
    scratch = _COUNTER if groups else split_k.scratch_layout(tiles * tile.x_boxes, splits, tile.x_box * tile.w_rows)
    given = arguments.common(splits, scratch) | {
        "x": _descriptor(problem, problem.x, tile.x_box),
        "w": _descriptor(problem, problem.w[0], tile.w_box),
        "second_w": _descriptor(problem, problem.w[1], tile.w_box) if pair else None,
        "x_group": _as_matrix(problem, problem.x)[2],
        "w_group": _as_matrix(problem, problem.w[0])[2],
        "second_group": _as_matrix(problem, problem.w[-1])[2],
        "items": tiles * splits,
        "steps": cdiv(problem.depth * size, STEP_BYTES),
        "C": config,
    }
    programs = min(tiles * splits, target.processors)
    # Every warp starts with `maxnreg` registers. The loading warps then give theirs to those that multiply.
    options = evaluator.options(target) | {"num_warps": 4, "maxnreg": 168 if tile.x_boxes == 2 else 128}
    launch = Launch(gemm_kernel, programs, given, pdl_mode(target), **options)
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": STEP_BYTES // size, "splits": splits, "stages": stages}
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = (
        f"the cost model's best for {rows} x {problem.shape[2]} x {problem.depth} on {target.processors} processors"
    )
    kernel = "grouped" if groups else "few_rows" if tile.swapped else "many_rows"
    return gemm_plan("hopper", kernel, sizes | {"programs": programs}, reason, launch, scratch)


def _staged_scales(problem: Gemm, operand: Operand, rows: int) -> int:
    if not scaled_along_k(problem, operand):
        return 0
    operands = (operand,) if operand is problem.x else problem.w
    return 1 if all(shares_scale(problem, each, rows) for each in operands) else rows


def _side(problem: Gemm, arguments: Arguments, operands: tuple[Operand, ...], rows: int, boxes: int) -> Side:
    if not (scales := _staged_scales(problem, operands[0], rows)):
        return Side(rows, boxes, 0, None, None)
    reaches = [arguments.reach(each.scale, arguments.shape_of(each)) for each in operands]
    return Side(rows, boxes, scales, reaches[0], reaches[-1])


def _as_matrix(problem: Gemm, operand: Operand) -> tuple[int, int, int]:
    """All the groups as one matrix: its rows, their stride, and the rows from one group to the next."""
    count, rows = problem.shape[0], problem.shape[1 if operand is problem.x else 2]
    group_stride, stride, _ = problem.access(operand.data).strides
    if rows == 1:  # a single row may have any stride, so it is given one that TMA accepts
        stride = group_stride or cdiv(problem.depth, 16) * 16
    apart = group_stride // max(stride, 1)
    return (count - 1) * apart + rows, stride, apart


def _descriptor(problem: Gemm, operand: Operand, box_rows: int) -> TensorDescriptor:
    assert operand.data is not None
    data, (rows, stride, _) = problem.access(operand.data).layout, _as_matrix(problem, operand)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=STEP_BYTES, element_bitwidth=8 * data.dtype.itemsize, rank=2)
    box = [box_rows, STEP_BYTES // data.dtype.itemsize]
    return TensorDescriptor(Pointer(operand.data, data), [rows, problem.depth], [stride, 1], box, layout)
