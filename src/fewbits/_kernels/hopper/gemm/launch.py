"""The launch of either wgmma GEMM."""

from typing import Any

from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan, most_tiles
from fewbits._kernels.gluon import TensorDescriptor
from fewbits._kernels.hopper.gemm.config import dense_order
from fewbits._kernels.hopper.gemm.operands import TmaMatrix, as_matrix
from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, WGMMA_M, Stages
from fewbits._kernels.hopper.gemm.tile_configs import TileChoice, TileConfig
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER, launch_options
from fewbits._kernels.problems import Gemm, Plan, Strided, cdiv
from fewbits._kernels.runtime.arguments import Boxed
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# L2's policies, as `createpolicy` makes them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
FETCHED = 256  # the bytes that L2 fetches at once
MOST_KEPT = 2_500_000  # bytes of x and the result. With more, dropping the weights first is slower.
_NO_SCRATCH = COUNTER._replace(shape=(0,))


def scratch_of(problem: Gemm) -> Strided:
    return COUNTER if problem.groups else _NO_SCRATCH


def _descriptor(matrix: TmaMatrix, rows: int, row_bytes: int) -> TensorDescriptor:
    step = row_bytes // matrix.layout.dtype.itemsize
    return matrix.descriptor(WGMMA_M, step, Boxed(matrix.slot, matrix.layout, rows, FETCHED))


def _l2_policy(problem: Gemm, tile: TileConfig, x: TmaMatrix) -> int:
    """Of the weights."""
    if problem.groups:
        return EVICT_FIRST if 2 * problem.groups.expected_rows <= tile.rows else EVICT_NORMAL
    _, M, N = problem.shape
    is_small = M * (x.k * x.layout.dtype.itemsize + 2 * N) <= MOST_KEPT
    return EVICT_FIRST if tile.rows >= M and is_small else EVICT_NORMAL


def plan_launch(
    kernel: Any,
    problem: Gemm,
    target: Target,
    choice: TileChoice,
    smem: Stages,
    x: TmaMatrix,
    arguments: GemmArguments,
    config: Any,
    reason: str,
) -> Plan:
    """`arguments` are those that `config` was made with."""
    (tile, splits), groups, w = choice, problem.groups, [as_matrix(problem, each) for each in problem.w]
    # TMA is slow to fill rows past the end, and no result needs them.
    x_box = smem.x_box(groups is not None)
    x_rows, w_rows = min(x_box, x.rows), min(tile.columns, *(each.rows for each in w))
    box_bytes = x_rows * ROW_BYTES, *[w_rows * smem.w_pitch] * len(w)
    tiles, stages = most_tiles(problem, tile.rows, tile.columns), cdiv(problem.k, smem.stage_k[0])
    values = arguments.common(1, scratch_of(problem)) | {
        "x": _descriptor(x, x_rows, ROW_BYTES),
        "w": _descriptor(w[0], w_rows, smem.w_pitch),
        "second_w": _descriptor(w[1], w_rows, smem.w_pitch) if w[1:] else None,
        "x_group": x.group_rows,
        "w_group": w[0].group_rows,
        "second_group": w[-1].group_rows,
        "K": problem.k,
        "stages": stages,
        "split_stages": cdiv(stages, splits),
        "tiles": tiles,
        "order": dense_order(problem, tile),
        "nbytes": sum(box_bytes[box.source] for box in smem.tma_boxes(x_box) if not box.row),
        "policy": _l2_policy(problem, tile, x),
        "C": config,
    }
    # As few CTAs as take the same number of waves leave each more of L2's bandwidth.
    most = min(tiles, target.num_sms)
    num_ctas = tiles * splits if splits > 1 else most if groups else cdiv(tiles, cdiv(tiles, most))
    options = launch_options(target, smem.warpgroups) | {"num_warps": smem.first_partition}
    launch = Launch(kernel, num_ctas, values, pdl_mode(target), splits, smem.nbytes, **options)
    sizes = {"m": tile.rows, "n": tile.width, "k": smem.stage_k[0], "splits": splits, "stages": smem.stages}
    name = kernel.__name__.removesuffix("_kernel")
    return gemm_plan("hopper", name, sizes | {"ctas": num_ctas}, reason, launch, scratch_of(problem))
