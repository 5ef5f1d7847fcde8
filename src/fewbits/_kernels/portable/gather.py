"""Rows with their columns in another order.

`tl.gather` takes a whole row through shared memory, so global memory is read and written in order. Loads from it at
scattered addresses would each take a cycle of the L1 cache for every line that they touch.
"""

from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.problems import Plan, cdiv, next_power_of_2
from fewbits._kernels.problems.gather import LONGEST_ROW, Gather
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target

THREADS = 256
PIECE = 8 * THREADS  # the columns that a CTA writes, unless there are rows enough to fill the GPU
MOST_ROWS = 4  # of a CTA, which reads the order once for all


@triton.jit(do_not_specialize=["rows"])
def gather_kernel(
    x, order, experts, result, x_strides, order_strides, experts_strides, rows, orders, K: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, CHOICES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pieces: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    first, whole = (tl.program_id(0) // pieces).to(tl.int64) * ROWS, tl.arange(0, WIDTH)
    column = tl.program_id(0) % pieces * COLUMNS + tl.arange(0, COLUMNS)
    pdl_wait(PDL)
    values = ()
    for i in tl.static_range(ROWS):
        row = x + tl.minimum(first + i, rows - 1) // CHOICES * x_strides[0]
        values += (tl.load(row + whole.to(tl.int64) * x_strides[1], whole < K, 0),)
    if experts is not None:
        expert = tl.load(experts + first // CHOICES * experts_strides[0] + first % CHOICES * experts_strides[1])
        order += tl.minimum(tl.maximum(expert, 0), orders - 1).to(tl.int64) * order_strides[0]
    sources = tl.load(order + column.to(tl.int64) * order_strides[1], column < K, 0).to(tl.int32) & (WIDTH - 1)
    for i in tl.static_range(ROWS):
        tl.store(result + (first + i) * K + column, tl.gather(values[i], sources, 0), (column < K) & (first + i < rows))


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
