"""Which kernel multiplies, in what tiles and on how many threads."""

from functools import partial

from fewbits._kernels.cpu import gemm_panel, gemm_stream
from fewbits._kernels.cpu.launch import Launch
from fewbits._kernels.cpu.operands import describe
from fewbits._kernels.problems import Gemm, Plan

STREAM_ROWS = 8
STREAM_SCRATCH = 1 << 20
WORKER_PRODUCTS = 1 << 19  # the least that repays a thread; decoding a weight costs about as much as three


def plan_gemm(problem: Gemm) -> Plan:
    variant, records = describe(problem)
    (rows, columns), depth = problem.out.shape, problem.w.data.shape[1]
    workers = (rows + 3) * columns * depth // WORKER_PRODUCTS

    if rows > STREAM_ROWS:
        reason = f"more than {STREAM_ROWS} rows repay decoding the weights into the cache"
    elif problem.w.data.strides[1] != 1:
        reason = "the weights are not contiguous along K"
    elif (few := gemm_stream.tiles_for(rows, depth)).scratch > STREAM_SCRATCH:
        reason = "K is too long to keep x decoded"
    else:
        tile_rows = gemm_stream.tile_rows(rows)
        build = partial(gemm_stream.build, variant, tile_rows)
        launch = Launch(build, [*records, few], min(workers, -(-columns // few.columns)), few.scratch)
        tiles = {"rows": tile_rows, "columns": gemm_stream.COLUMNS[tile_rows]}
        reason = f"with {STREAM_ROWS} rows or fewer, the weights are decoded in registers"
        return Plan("cpu", "gemm_stream", tiles, reason, launch, launch.workspace)

    many = gemm_panel.tiles_for(rows, columns, depth)
    tasks = -(-rows // many.rows) * -(-columns // (8 * gemm_panel.COLUMNS))
    launch = Launch(partial(gemm_panel.build, variant), [*records, many], min(workers, tasks), many.scratch)
    tiles = {"rows": gemm_panel.ROWS, "columns": gemm_panel.COLUMNS, "depth": gemm_panel.DEPTH}
    return Plan("cpu", "gemm_panel", tiles, reason, launch, launch.workspace)
