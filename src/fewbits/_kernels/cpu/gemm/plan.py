"""Which kernels multiply, in what tiles and on how many threads."""

from fewbits._kernels.cpu.gemm import microkernels as gemm_dots
from fewbits._kernels.cpu.gemm import panel as gemm_panel
from fewbits._kernels.cpu.gemm.gemv_plan import is_exact, stream_kernel
from fewbits._kernels.cpu.gemm.routines import column_unit, finishing
from fewbits._kernels.cpu.gemm.tasks import Kernel, Product, rest_kernel, share_out
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.problems import Gemm, Plan

STREAM_ROWS = 8
WORKER_PRODUCTS = 1 << 19  # the least that repays a thread; decoding a weight costs about as much as three


def plan_gemm(problem: Gemm, batch_invariant: bool = False) -> Plan:
    rows = problem.shape[1]
    if problem.groups and problem.groups.along_k:
        few_rows, reason = 0, "only this kernel takes groups along K"
    elif is_exact(problem):
        few_rows, reason = rows, "int8 products are summed exactly, as integers"
    elif batch_invariant:
        few_rows, reason = rows, "one kernel takes any number of rows, so that each is summed in the same order"
    elif rows <= STREAM_ROWS:
        few_rows, reason = rows, f"with {STREAM_ROWS} rows or fewer, the weights stream from memory"
    elif problem.groups:
        few_rows, reason = STREAM_ROWS, f"a group of {STREAM_ROWS} rows or fewer streams its weights from memory"
    else:
        few_rows, reason = 0, f"more than {STREAM_ROWS} rows repay decoding the weights into the cache"

    finish, kernels = finishing(problem, problem.epilogue), {}
    if few_rows:
        kernels["gemm_stream"] = stream_kernel(problem, finish, few_rows)
        height = min(few_rows, max(gemm_dots.COLUMNS))
        tiles = {"rows": height, "columns": gemm_dots.COLUMNS[height]}
    if few_rows < rows:
        kernels["gemm_panel"] = gemm_panel.kernel(problem, finish)
        tiles = {"rows": gemm_panel.ROWS, "columns": gemm_panel.COLUMNS, "depth": gemm_panel.DEPTH}
    launch = _launch(problem, list(kernels.values()), few_rows)
    return Plan("cpu", " or ".join(kernels), tiles, reason, launch, launch.workspace)


def _launch(problem: Gemm, kernels: list[Kernel], few_rows: int) -> Launch:
    (groups, rows, columns), unit = problem.shape, column_unit(problem)
    masked = problem.groups is not None and problem.groups.masked
    of_rows = None if problem.groups is None or problem.groups.along_k else problem.groups
    bounds = of_rows and problem.access(of_rows.tensor)
    bound_size = bounds.layout.dtype.itemsize if bounds else 0
    width = columns + -columns % unit
    rest = [rest_kernel(finishing(problem, problem.rest), width)] if of_rows and problem.rest else []
    spare = max(kernel.scratch for kernel in kernels)
    product = Product(
        groups=groups,
        rows=rows,
        columns=columns,
        column_unit=unit,
        busy_groups=groups if masked else min(groups, rows),
        few_rows=few_rows,
        for_few=kernels[0],
        for_many=kernels[-1],
        for_rest=rest[0] if rest else 0,
        bounds=of_rows.tensor if of_rows else -1,
        bound_size=bound_size,
        bound_stride=bounds.strides[0] * bound_size if bounds else 0,
        masked=masked,
        spare=spare,
        scratch=spare + max(kernel.spare for kernel in kernels + rest),
    )
    all_rows = groups * problem.groups.expected_rows if problem.groups and masked else rows
    work = (all_rows + 3 * product.busy_groups) * columns * problem.depth * len(problem.w)
    tasks = (product.busy_groups + all_rows // kernels[-1].rows) * -(-columns // unit)
    return Launch(deferred(share_out), [product], min(work // WORKER_PRODUCTS, tasks), product.scratch, problem.numbers)
