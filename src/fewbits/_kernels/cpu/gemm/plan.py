"""Which kernels multiply, in what tiles and on how many threads."""

from fewbits._kernels.cpu.gemm import gemv, microkernels, panel, tasks
from fewbits._kernels.cpu.gemm.integer import kernel as integer
from fewbits._kernels.cpu.gemm.integer.microkernels import GEMV_COLUMNS
from fewbits._kernels.cpu.gemm.tasks import GemmParams, Kernel, epilogue_routine, rest_kernel
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.codecs import require
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.problems import Gemm, Plan

GEMV_ROWS = 8
WORKER_PRODUCTS = 1 << 19  # the least that repays a thread; dequantizing a weight costs about as much as three


def plan_gemm(problem: Gemm, batch_invariant: bool = False) -> Plan:
    for format in filter(None, (operand.format for operand in (problem.x, *problem.w))):
        require(format.element, microkernels.ELEMENTS, "GEMMs")
    rows, along_k = problem.shape[1], problem.groups is not None and problem.groups.along_k
    in_integers = not along_k and integer.suits(problem)
    most = integer.GEMV_ROWS if in_integers else GEMV_ROWS
    if along_k:
        gemv_rows, reason = 0, "only the panel GEMM takes groups along K"
    elif batch_invariant:
        gemv_rows, reason = rows, "the GEMV takes any number of rows, so that each is summed in the same order"
    elif rows <= most:
        gemv_rows, reason = rows, f"with {most} rows or fewer, a GEMV reads each weight once"
    elif problem.groups:
        gemv_rows, reason = most, f"a group of {most} rows or fewer takes the GEMV"
    else:
        gemv_rows, reason = 0, f"more than {most} rows repay unpacking the weights into panels"

    epilogue, kernels = epilogue_routine(problem, problem.epilogue), {}
    if gemv_rows:
        kernels["gemv"] = (integer if in_integers else gemv).kernel(problem, epilogue, gemv_rows)
        widths = GEMV_COLUMNS if in_integers else microkernels.COLUMNS
        height = min(gemv_rows, max(widths))
        tiles = {"rows": height, "columns": widths[height]}
    if gemv_rows < rows and in_integers:
        kernels["gemm_panel"] = integer.kernel(problem, epilogue)
        tiles = {"rows": kernels["gemm_panel"].row_unit, "columns": kernels["gemm_panel"].record.chunk}
    elif gemv_rows < rows:
        kernels["gemm_panel"] = panel.kernel(problem, epilogue)
        tiles = {"rows": panel.ROWS, "columns": panel.COLUMNS, "depth": panel.SLICE}
    if in_integers:
        reason = f"blocks are summed exactly, in integers ({host.INTEGER_DOT[0]}); {reason}"
    launch = _launch(problem, list(kernels.values()), gemv_rows)
    return Plan("cpu", " or ".join(kernels), tiles, reason, launch, launch.workspace)


def _launch(problem: Gemm, kernels: list[Kernel], gemv_rows: int) -> Launch:
    (groups, rows, columns), unit = problem.shape, tasks.column_unit(problem)
    masked = problem.groups is not None and problem.groups.masked
    of_rows = None if problem.groups is None or problem.groups.along_k else problem.groups
    bounds = of_rows and problem.access(of_rows.tensor)
    bound_size = bounds.layout.dtype.itemsize if bounds else 0
    width = columns + -columns % unit
    rest = [rest_kernel(epilogue_routine(problem, problem.rest), width)] if of_rows and problem.rest else []
    spare = max(kernel.scratch for kernel in kernels)
    params = GemmParams(
        groups=groups,
        rows=rows,
        columns=columns,
        column_unit=unit,
        busy_groups=groups if masked else min(groups, rows),
        gemv_rows=gemv_rows,
        gemv=kernels[0],
        panel=kernels[-1],
        rest=rest[0] if rest else 0,
        bounds=of_rows.tensor if of_rows else -1,
        bound_size=bound_size,
        bound_stride=bounds.strides[0] * bound_size if bounds else 0,
        masked=masked,
        spare=spare,
        scratch=spare + max(kernel.spare for kernel in kernels + rest),
    )
    all_rows = groups * problem.groups.expected_rows if problem.groups and masked else rows
    work = (all_rows + 3 * params.busy_groups) * columns * problem.k * len(problem.w)
    count = (params.busy_groups + all_rows // kernels[-1].rows) * -(-columns // unit)
    workers = min(work // WORKER_PRODUCTS, count)
    return Launch(deferred(tasks.schedule_tasks), [params], workers, params.scratch, problem.numbers)
