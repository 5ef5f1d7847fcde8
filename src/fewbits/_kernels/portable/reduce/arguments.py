"""A reduction's tensors and programs, as the arguments that `reduce_memory` describes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv

from fewbits._ir import PACKED, Program
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.tile_eval import Routine
from fewbits._kernels.portable.reduce.memory import Grain, Reach, Tile
from fewbits._kernels.portable.reduce.tile_configs import Tiling, Work
from fewbits._kernels.problems import Access
from fewbits._kernels.problems.reduce import Reduce
from fewbits._kernels.runtime.launch import Number, stored_pointer
from fewbits._kernels.runtime.target import Target


class _Walk(NamedTuple):
    shape: tuple[int, ...]
    groups: list[list[int]]  # the kept axes and the reduced ones, each from the innermost
    along_reduced: bool  # whether a tile's last axis is the reduced one
    width: int  # of a tile along that

    def extent(self, reduced: bool, grain: int = 1) -> tuple[tuple[int, ...], int]:
        """A group's extent and its unit. Only the size along memory is worth a kernel of its own."""
        inner, *outer = (self.shape[axis] for axis in self.groups[reduced])
        unit = math.gcd(16, cdiv(inner, grain)) if reduced == self.along_reduced else 1
        inner = cdiv(inner, grain) // unit
        return (inner * math.prod(outer), *[inner, *outer][:-1]), unit


class _Reached(NamedTuple):
    reach: Reach
    strides: tuple[int, ...]
    grains: tuple[int, ...]


def memory_arguments(problem: Reduce, work: Work, tiling: Tiling, target: Target, sweeps: bool) -> dict[str, Any]:
    terms, last, along_reduced = problem.terms, len(problem.reduced) - 1, work.runs_along_reduced
    groups = [[axis for axis in range(last, -1, -1) if problem.reduced[axis] is gone] for gone in (False, True)]
    walk = _Walk(terms.shape, groups, along_reduced, tiling.reduced if along_reduced else tiling.kept)
    used = {slot: tensor for slot, tensor in enumerate(terms.tensors) if tensor is not None}
    reached = {slot: _reach(walk, tensor, place) for place, (slot, tensor) in enumerate(used.items())}

    def routine(program: Program, eviction: str = "") -> Routine:
        steps = [
            evaluator.step(each, replace(reached[each.constant].reach, eviction=eviction))
            if each.op in ("load", "store")
            else evaluator.step(each)
            for each in program
        ]
        return Routine(tuple(steps), len(steps), 0, target.converts_fp8)

    (kept, kept_unit), (reduced, reduced_unit) = walk.extent(False), walk.extent(True)
    furthest = max(work.kept + tiling.kept, tiling.reduced * tiling.unroll * tiling.steps(work) * tiling.splits)
    index, last_axis = tl.int32 if furthest < 1 << 31 else tl.int64, (groups[0] + groups[1]).index(last)
    units, eviction = (kept_unit, reduced_unit), "evict_first" if sweeps else ""
    return {
        "pointers": tuple(stored_pointer(slot, tensor) for slot, tensor in used.items()),
        "strides": tuple(each.strides for each in reached.values()),
        "numbers": tuple(Number(len(terms.tensors) + i) for i in range(terms.numbers)),
        "grains": tuple(each.grains for each in reached.values()),
        "kept_extent": kept,
        "reduced_extent": reduced,
        "TERMS": routine(terms.program),
        "AGAIN": routine(terms.program, eviction) if sweeps else None,
        "FINISH": routine(problem.finish, eviction),
        "TILE": Tile(tiling.kept, tiling.reduced, int(along_reduced), tiling.unroll, units, last_axis, index),
    }


def _reach(walk: _Walk, tensor: Access, place: int) -> _Reached:
    blocks = [block if block < size else 0 for block, size in zip(tensor.blocks, walk.shape, strict=True)]
    axes, (inner, *outer) = walk.groups[0] + walk.groups[1], walk.groups[walk.along_reduced]
    strides = [tensor.strides[axis] if blocks[axis] else 0 for axis in axes]
    dense_axis = strides.index(1) if 1 in strides else -1
    unit = math.gcd(16, *(stride for axis, stride in enumerate(strides) if axis != dense_axis))
    # A grain must not straddle two rows.
    size = math.gcd(blocks[inner] or 1, walk.width, walk.shape[inner] if outer else 0)
    grain: Grain | None = None
    grains: tuple[int, ...] = (1,)
    if size > 1:
        grains, grain_unit = walk.extent(walk.along_reduced, size)
        grain = Grain(size, walk.width // size, walk.along_reduced, grain_unit)
        blocks[inner] //= size
    varies = any(blocks[axis] for axis in walk.groups[0]), any(blocks[axis] for axis in walk.groups[1])
    ordered = tuple(blocks[axis] for axis in axes)
    reach = Reach(place, tensor.storage, tensor.storage in PACKED, ordered, varies, dense_axis, unit, grain, size)
    return _Reached(reach, tuple(stride // unit for stride in strides), grains)
