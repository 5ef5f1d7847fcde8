"""Folding the batch axes of a GEMM into its rows, or with a batch of weights into its groups."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fewbits._formats import as_bits
from fewbits._ir import Program, tensors_of
from fewbits._kernels.problems import Access, Gemm, Groups, Plan, Strided
from fewbits._kernels.reference import collect, grid_of, spread
from fewbits._ops.core.operands import Shape

Folding = Callable[[Access, tuple[int, int]], Access]  # to three axes, given the folded one's block and stride


def plan_folded(problem: Gemm, batch: Sequence[int], plan: Callable[[Gemm], Plan]) -> Plan:
    """Plans a dense GEMM in which x and the epilogue still have the axes `batch` in place of groups and rows."""

    def as_rows(access: Access, rows: tuple[int, int]) -> Access:
        return access._replace(blocks=(1, rows[0], access.blocks[-1]), strides=(0, rows[1], access.strides[-1]))

    programs = (problem.x.value, (problem.k,)), (problem.epilogue, problem.shape[2:])
    return _plan_with_copies(problem, batch, programs, _folded, as_rows, plan)


def plan_batched(problem: Gemm, batch: Shape, rows: Shape, plan: Callable[[Gemm], Plan]) -> Plan:
    """Plans a GEMM in which every tensor has the axes `batch` in place of groups. `rows` is empty if x is a vector.

    Each matrix of the batch is a group, whose count is all its rows.
    """
    (count, M, N), k, slot = problem.shape, problem.k, len(problem.tensors)

    def whole_groups(access: Access, batch: Sequence[int]) -> tuple[int, int] | None:
        """The kernels reach an operand's data by its strides alone, so no run of groups may share a matrix."""
        found = _folded(access, batch)
        return found if found and found[0] in (1, count) else None

    def as_groups(access: Access, groups: tuple[int, int]) -> Access:
        blocks, strides = (1, *access.blocks[len(batch) :])[-2:], (0, *access.strides[len(batch) :])[-2:]
        return access._replace(blocks=(groups[0], *blocks), strides=(groups[1], *strides))

    def with_counts(flat: Gemm) -> Plan:
        counts = Access(Strided((count,), (1,), torch.int32, True), "int32", (1, M, N), (1, 0, 0))
        inner = plan(flat._replace(tensors=(*flat.tensors, counts), groups=Groups(slot, True, M)))

        def run(*arguments: Any) -> None:
            full = torch.full((count,), M, dtype=torch.int32, device=arguments[0].device)
            inner.run(*arguments[:slot], full, *arguments[slot:])

        return replace(inner, run=run, workspace=inner.workspace + 4 * count)

    programs = [(problem.x.value, (*rows, k)), *[(w.value, (N, k)) for w in problem.w], (problem.epilogue, (*rows, N))]
    return _plan_with_copies(problem, batch, programs, whole_groups, as_groups, with_counts)


def _plan_with_copies(
    problem: Gemm,
    batch: Sequence[int],
    programs: Sequence[tuple[Program, Shape]],
    find: Callable[[Access, Sequence[int]], tuple[int, int] | None],
    fold: Folding,
    plan: Callable[[Gemm], Plan],
) -> Plan:
    """Each program comes with its axes after `batch`. A tensor for which `find` has no one stride is copied."""
    tensors, copies, axes = list(problem.tensors), {}, len(batch)
    for program, lengths in programs:
        for slot in tensors_of(program):
            access = problem.access(slot)
            if (found := find(access, batch)) is None:
                grid = [-(-length // block) for length, block in zip(lengths, access.blocks[axes:], strict=True)]
                steps = tuple([math.prod(grid[axis:]) for axis in range(len(grid) + 1)])
                layout = Strided((math.prod(batch), *grid), steps, access.layout.dtype, True)
                copies[slot] = access, (*batch, *lengths), (*batch, *grid)
                own = [step if size > 1 else 0 for step, size in zip(steps[1:], grid, strict=True)]
                access, found = access._replace(layout=layout, strides=(*[0] * axes, *own)), (1, steps[0])
            tensors[slot] = fold(access, found)
    inner = plan(problem._replace(tensors=tuple(tensors)))
    if not copies:
        return inner
    written, window = tensors_of(problem.epilogue, ["store"]), [range(size) for size in batch]

    def run(*arguments: Any) -> None:
        flat = list(arguments)
        grids = {slot: as_bits(grid_of(arguments[slot], *copy[:2])) for slot, copy in copies.items()}
        buffers = {slot: grids[slot].new_empty(shape) for slot, (_, _, shape) in copies.items()}
        for slot, (access, _, _) in copies.items():
            if slot not in written:
                buffers[slot].copy_(spread(grids[slot], access.blocks[:axes], window))
            flat[slot] = buffers[slot].view(access.layout.dtype)
        inner.run(*flat)
        for slot in copies.keys() & written:
            collect(grids[slot], copies[slot][0].blocks[:axes], window, buffers[slot])

    copied = sum(math.prod(shape) * access.layout.dtype.itemsize for access, _, shape in copies.values())
    return replace(inner, run=run, workspace=inner.workspace + copied).because("the batch axes need a copy")


def _folded(access: Access, batch: Sequence[int]) -> tuple[int, int] | None:
    """The block and the stride with which the flattened batch reaches a tensor, if there are such."""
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
