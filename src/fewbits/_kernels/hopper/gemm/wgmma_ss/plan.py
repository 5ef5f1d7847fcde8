"""From a problem and a tile to a launch."""

from triton import cdiv

from fewbits._kernels.common.gemm.arguments import Arguments, gemm_plan, most_tiles
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.gluon import TensorDescriptor
from fewbits._kernels.hopper.gemm.config import dense_order
from fewbits._kernels.hopper.gemm.operands import Matrix, as_matrix
from fewbits._kernels.hopper.gemm.tile_configs import Choice, Tile
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER, launch_options
from fewbits._kernels.hopper.gemm.wgmma_ss.config import configure
from fewbits._kernels.hopper.gemm.wgmma_ss.constraints import geometry, needs_of
from fewbits._kernels.hopper.gemm.wgmma_ss.kernel import stored_gemm
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import ROW_BYTES, SLAB
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.runtime.arguments import Boxed
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# L2's policies, as `createpolicy` makes them.
USUAL, READ_ONCE = 0x1000000000000000, 0x12F0000000000000
FETCHED = 256  # the bytes that L2 fetches at once
MOST_KEPT = 2_500_000  # bytes of x and the result. With more, dropping the weights first is slower.
_NO_SCRATCH = COUNTER._replace(shape=(0,))


def _descriptor(matrix: Matrix, rows: int) -> TensorDescriptor:
    step = ROW_BYTES // matrix.layout.dtype.itemsize
    return matrix.descriptor(SLAB, step, Boxed(matrix.slot, matrix.layout, rows, FETCHED))


def _policy(problem: Gemm, tile: Tile, steps: int) -> int:
    """Of the weights."""
    if problem.groups:
        return READ_ONCE if 2 * problem.groups.expected_rows <= tile.rows else USUAL
    _, M, N = problem.shape
    return READ_ONCE if tile.rows >= M and M * (steps * ROW_BYTES + 2 * N) <= MOST_KEPT else USUAL


def plan_gemm(problem: Gemm, target: Target, choice: Choice, name: str, reason: str) -> Plan:
    (tile, splits), groups, problem = choice, problem.groups, factored(problem, None)
    arguments, (x, *w) = Arguments(problem, target), [as_matrix(problem, each) for each in (problem.x, *problem.w)]
    needs = needs_of(problem, target)
    g = geometry(needs, choice)
    step = ROW_BYTES // x.layout.dtype.itemsize
    config = configure(problem, arguments, target, choice, needs, step)
    # TMA is slow to fill rows past the end, and no result needs them.
    x_rows = min(SLAB if groups else tile.rows, x.rows)
    w_rows = min(tile.columns, *(each.rows for each in w))
    tiles, steps = most_tiles(problem, tile.rows, tile.columns), cdiv(problem.depth, step)
    stages, scratch = cdiv(steps, g.steps), COUNTER if groups else _NO_SCRATCH
    values = arguments.common(1, scratch) | {
        "x": _descriptor(x, x_rows),
        "w": _descriptor(w[0], w_rows),
        "second_w": _descriptor(w[1], w_rows) if w[1:] else None,
        "x_group": x.group_rows,
        "w_group": w[0].group_rows,
        "second_group": w[-1].group_rows,
        "steps": steps,
        "stages": stages,
        "share": cdiv(stages, splits),
        "tiles": tiles,
        "order": dense_order(problem, tile),
        "nbytes": g.steps * (x_rows + len(w) * w_rows) * ROW_BYTES,
        "policy": _policy(problem, tile, steps),
        "C": config,
    }
    # As few programs as take the same number of waves leave each more of L2's bandwidth.
    most = min(tiles, target.num_sms)
    programs = tiles * splits if splits > 1 else most if groups else cdiv(tiles, cdiv(tiles, most))
    options = launch_options(target, g.warpgroups)
    launch = Launch(stored_gemm, programs, values, pdl_mode(target), splits, g.nbytes, **options)
    sizes = {"m": tile.rows, "n": tile.width, "k": step * g.steps, "splits": splits, "stages": g.stages}
    return gemm_plan("hopper", name, sizes | {"programs": programs}, reason, launch, scratch)
