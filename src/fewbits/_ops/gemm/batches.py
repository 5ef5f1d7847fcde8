"""Folding the batch axes of a GEMM into its rows, so that backends see matrices alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fewbits._formats import as_bits
from fewbits._ir import tensors_of
from fewbits._kernels.problems import Access, Gemm, Plan, Strided
from fewbits._kernels.reference.evaluate import collect, grid_of, spread


def plan_folded(problem: Gemm, batch: Sequence[int], plan: Callable[[Gemm], Plan]) -> Plan:
    """Plans a dense GEMM in which x and the epilogue still have the axes `batch` in place of groups and rows.

    A tensor in which no one stride steps through all the rows goes through a copy.
    """
    tensors, copies = list(problem.tensors), {}
    for program, length in ((problem.x.value, problem.k), (problem.epilogue, problem.shape[2])):
        for slot in tensors_of(program):
            access = problem.access(slot)
            if (rows := _folded(access, batch)) is None:
                columns = -(-length // access.blocks[-1])
                layout = Strided((problem.shape[1], columns), (columns, 1), access.layout.dtype, True)
                copies[slot] = access, (*batch, length), columns
                access, rows = access._replace(layout=layout, strides=(int(columns > 1),)), (1, columns)
            tensors[slot] = access._replace(
                blocks=(1, rows[0], access.blocks[-1]), strides=(0, rows[1], access.strides[-1])
            )
    inner = plan(problem._replace(tensors=tuple(tensors)))
    if not copies:
        return inner
    written, window = tensors_of(problem.epilogue, ["store"]), [range(size) for size in batch]

    def run(*arguments: Any) -> None:
        flat = list(arguments)
        grids = {slot: as_bits(grid_of(arguments[slot], *copy[:2])) for slot, copy in copies.items()}
        buffers = {slot: grids[slot].new_empty((*batch, columns)) for slot, (_, _, columns) in copies.items()}
        for slot, (access, _, _) in copies.items():
            if slot not in written:
                buffers[slot].copy_(spread(grids[slot], access.blocks[:-1], window))
            flat[slot] = buffers[slot].view(access.layout.dtype)
        inner.run(*flat)
        for slot in copies.keys() & written:
            collect(grids[slot], copies[slot][0].blocks[:-1], window, buffers[slot])

    copied = sum(math.prod(batch) * columns * access.layout.dtype.itemsize for access, _, columns in copies.values())
    return replace(inner, run=run, workspace=inner.workspace + copied).because("the batch axes need a copy")


def _folded(access: Access, batch: Sequence[int]) -> tuple[int, int] | None:
    """The block and the stride with which the rows reach a tensor, if there are such."""
    axes = [axis for axis in zip(batch, access.blocks, access.strides, strict=False) if axis[0] > 1]
    shared = 1
    while axes and axes[-1][0] == axes[-1][1]:
        shared *= axes.pop()[0]
    if not axes:
        return shared, 0
    for (_, outer_block, outer), (size, block, inner) in itertools.pairwise(axes):
        if outer_block != 1 or size % block or outer != size // block * inner:
            return None
    return shared * axes[-1][1], axes[-1][2]
