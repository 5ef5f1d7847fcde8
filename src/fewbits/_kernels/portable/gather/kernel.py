"""Rows with their columns in another order.

`tl.gather` takes a whole row through shared memory, so global memory is read and written in order. Loads from it at
scattered addresses would each take a cycle of the L1 cache for every line that they touch.
"""

import triton
import triton.language as tl

from fewbits._kernels.runtime.pdl import pdl_wait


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
