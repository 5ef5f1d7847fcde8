"""Tiling a `Gather` for a GPU."""

from typing import Any

from fewbits._kernels.portable.gather.kernel import gather_kernel
from fewbits._kernels.problems import Plan, cdiv, next_power_of_2
from fewbits._kernels.problems.gather import LONGEST_ROW, Gather
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

THREADS = 256
PIECE = 8 * THREADS  # the columns that a CTA writes, unless there are rows enough to fill the GPU
MOST_ROWS = 4  # of a CTA, which reads the order once for all


def plan_gather(problem: Gather, target: Target) -> Plan:
    (rows, k), is_routed = problem.result.shape, problem.experts is not None
    width = next_power_of_2(k)
    columns = width if rows >= target.num_sms else min(width, PIECE)
    fit_registers = width * problem.x.dtype.itemsize <= LONGEST_ROW // 2
    together = MOST_ROWS if rows >= 2 * MOST_ROWS * target.num_sms and fit_registers and not is_routed else 1
    given: dict[str, Any] = {"rows": rows, "orders": problem.order.shape[0], "K": k, "WIDTH": width}
    given |= {"COLUMNS": columns, "ROWS": together, "CHOICES": rows // problem.x.shape[0]}
    given |= {"experts": None, "experts_strides": None}
    for slot, (name, layout) in enumerate(each for each in problem._asdict().items() if each[1] is not None):
        given |= {name: Pointer(slot, layout), f"{name}_strides": tuple(layout.strides)}
    threads = min(max(width // 16, THREADS), 1024)
    num_ctas, pdl = cdiv(rows, together) * cdiv(k, columns), pdl_mode(target, followed_by_ours=True)
    launch = Launch(gather_kernel, num_ctas, given, pdl, num_warps=threads // target.warp_size)
    tiles = {"rows": together, "columns": columns}
    return Plan("portable", "gather", tiles, "a row goes through shared memory", launch, launches=(launch,))
