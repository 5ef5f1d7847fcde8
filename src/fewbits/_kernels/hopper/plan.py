"""From a problem to a launch of the Hopper GEMM."""

from triton import cdiv

from fewbits._kernels.axes import Matrix, matrix
from fewbits._kernels.hopper import cost
from fewbits._kernels.hopper.cost import STEP, Choice
from fewbits._kernels.hopper.gemm import Config, Side, gemm_kernel
from fewbits._kernels.hopper.gluon import TensorDescriptor, gl
from fewbits._kernels.problems import Gemm, Plan, Strided
from fewbits._kernels.shared import split_k
from fewbits._kernels.shared.gemm import W, X, common_arguments, gemm_plan, rows_per_scale, shares_scale
from fewbits._kernels.shared.launch import Launch, Pointer
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.target import Target

MAX_SIZE = 1 << 30  # TMA's coordinates are 32-bit


def obstacle(problem: Gemm) -> str | None:
    """Why the Hopper kernel cannot take a problem, if it cannot."""
    for name, operand in (("x", problem.x), ("w", problem.w)):
        side = matrix(*operand)
        if operand.format is None:
            return f"{name} is not quantized"
        if max(side.rows, side.depth) > MAX_SIZE:
            return f"an axis of {name} is too long for TMA"
        stride = _row_stride(operand.data)
        if side.k_stride != 1 or not operand.data.aligned or stride % 16 or stride < side.depth:
            return f"TMA needs the rows of {name} contiguous and aligned to 16 bytes"
        if side.scaled_along_k and side.k_block % STEP:
            return f"the blocks of {name} along K are not a multiple of {STEP}"
    return None


def choices(problem: Gemm, target: Target) -> list[Choice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first."""
    w = matrix(*problem.w)
    shape = (problem.out.shape[0], w.rows, w.depth, target.processors)
    # Two accumulators leave no registers for a scale in every column.
    usable = [c for c in cost.choices(*shape) if not (c.tile.two_slabs and _staged_scales(w, c.tile.w_rows) > 1)]
    return sorted(usable, key=lambda choice: cost.estimate(*shape, choice))


def plan_gemm(problem: Gemm, target: Target, choice: Choice | None = None) -> Plan:
    tile, splits = choice or choices(problem, target)[0]
    x, w, out = matrix(*problem.x), matrix(*problem.w), problem.out
    x_scales, w_scales = _staged_scales(x, tile.x_rows), _staged_scales(w, tile.w_rows)
    sides = _side(x, tile.x_rows, x_scales), _side(w, tile.w_rows, w_scales)
    groups = 2 if tile.x_rows > 64 else 1
    wide_stores = not tile.swapped and out.aligned and out.strides[1] == 1 and out.strides[0] % 8 == w.rows % 8 == 0
    room = target.shared_memory - 1024 - wide_stores * groups * 64 * 64 * out.dtype.itemsize
    stages = min(room // ((tile.x_rows + tile.w_rows) * STEP + 4 * (x_scales + w_scales)), tile.stages)
    config = Config(
        *(sides[::-1] if tile.swapped else sides),
        swapped=tile.swapped,
        groups=groups,
        slabs=2 if tile.two_slabs else 1,
        stages=stages,
        pdl=pdl_mode(target),
        overlap=1 if w_scales == 128 else 2,  # 128 columns of scales take the second product's registers
        wide_stores=wide_stores,
    )
    tiles = cost.tile_count(x.rows, w.rows, tile)
    scratch = split_k.scratch_layout(tiles * groups, splits, tile.x_rows * tile.w_rows // groups)
    arguments = common_arguments(problem, x, w, splits, scratch) | {
        "x": _descriptor(X, problem.x.data, tile.x_rows),
        "w": _descriptor(W, problem.w.data, tile.w_rows),
        "items": tiles * splits,
        "steps": cdiv(x.depth, STEP),
        "C": config,
    }
    programs = min(tiles * splits, target.processors)
    # Every warp starts with `maxnreg` registers. The loading warps then give theirs to those that multiply.
    launch = Launch(
        gemm_kernel, programs, arguments, pdl_mode(target), num_warps=4, maxnreg=168 if groups == 2 else 128
    )
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": STEP, "splits": splits, "stages": stages, "programs": programs}
    reason = f"the cost model's best for {x.rows} x {w.rows} x {x.depth} on {target.processors} processors"
    return gemm_plan("hopper", "few_rows" if tile.swapped else "many_rows", sizes, reason, launch, scratch)


def _staged_scales(operand: Matrix, rows: int) -> int:
    if not operand.scaled_along_k:
        return 0
    return 1 if shares_scale(operand, rows) else rows


def _side(operand: Matrix, rows: int, scales: int) -> Side:
    return Side(rows, scales, rows_per_scale(operand), operand.k_block // STEP if scales else 1)


def _row_stride(data: Strided) -> int:
    """A single row may have any stride, so it is given one that TMA accepts."""
    return data.strides[0] if data.shape[0] > 1 else cdiv(data.shape[1], 16) * 16


def _descriptor(slot: int, data: Strided, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
    return TensorDescriptor(Pointer(slot, data), list(data.shape), [_row_stride(data), 1], [rows, STEP], layout)
