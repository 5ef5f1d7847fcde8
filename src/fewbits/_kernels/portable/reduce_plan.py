"""Planning a `Reduce` for a GPU, and the launch of the kernel that softmax shares."""

import math
from typing import Any

import torch
import triton.language as tl
from triton import cdiv

from fewbits._kernels.portable import lanes, reduce_tiles
from fewbits._kernels.portable.reduce import Method, reduce_kernel
from fewbits._kernels.portable.reduce_memory import Reach, Tile
from fewbits._kernels.portable.reduce_tiles import Tiling, Work
from fewbits._kernels.problems import Access, Map, Plan, Strided
from fewbits._kernels.reductions import Reduce, identity
from fewbits._kernels.shared import evaluator
from fewbits._kernels.shared.launch import Launch, Number, Pointer, stored_pointer
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.routines import Routine
from fewbits._kernels.shared.target import Target
from fewbits._program import PACKED, Program, constant, flatten

SOFTMAX = "softmax"  # a further kind, whose `finish` has the largest logit and the reciprocal of the sum


def plan_reduce(problem: Reduce, target: Target) -> Plan:
    work = reduce_tiles.work_of(problem.terms, problem.reduced)
    if is_ordered(problem, target):
        return plan_tiled(problem._replace(narrow=None), work, reduce_tiles.ordered_tiling(work), target)
    return plan_tiled(problem, work, reduce_tiles.tiling(work, target, _lanes(problem)), target)


def is_ordered(problem: Reduce, target: Target) -> bool:
    return target.batch_invariant and problem.type == "f32" and problem.kind in ("sum", "prod", SOFTMAX)


def plan_tiled(problem: Reduce, work: Work, tiling: Tiling, target: Target, sweeps: bool = False) -> Plan:
    """With `sweeps`, a softmax's `finish` has a probability instead, and runs at every element."""
    terms, softmax = problem.terms, problem.kind == SOFTMAX
    tiles, slot = cdiv(work.kept, tiling.kept), len(terms.tensors) + terms.numbers
    if tiles * tiling.splits >= 1 << 31:
        raise ValueError(f"the result needs {tiles * tiling.splits} tiles; it must need fewer than 2^31")
    part_bytes = (1 + softmax) * tiling.kept * int(problem.type[1:]) // 8
    words = tiles + 1 + cdiv(tiles * tiling.splits * part_bytes, 8) if tiling.splits > 1 else 0
    padding = constant(identity("max" if softmax else problem.kind, problem.type), problem.type)
    padding_step = evaluator.step(flatten([padding])[0])
    threads = reduce_tiles.sharing_threads(tiling, work, _lanes(problem)) if problem.narrow else 1
    arguments = _memory(problem, work, tiling, target, sweeps) | _combiners(problem, threads, target)
    arguments |= {
        "scratch": Pointer(slot, Strided((words,), (1,), torch.int64, True)) if words else None,
        "tiles": tiles,
        "splits": tiling.splits,
        "steps": tiling.steps(work) if tiling.steps(work) * tiling.splits > 1 else None,
        "M": Method(
            softmax,
            evaluator.TYPES[problem.type],
            padding_step.detail,
            is_ordered(problem, target),
            sweeps,
            target.converts_fp8,
        ),
    }
    warps, pdl = max(tiling.threads // target.warp_size, 1), pdl_mode(target, followed_by_ours=softmax and not sweeps)
    launch = Launch(reduce_kernel, tiles * tiling.splits, arguments, pdl, num_warps=warps, **evaluator.options(target))

    def with_scratch(*given: Any) -> None:
        launch(*given, torch.empty(words, dtype=torch.int64, device=given[0].device))

    shown = {"kept": tiling.kept, "reduced": tiling.reduced * tiling.unroll, "warps": warps, "splits": tiling.splits}
    shown["lanes"] = _lanes(problem) if threads > 1 else 1
    reason = f"memory runs along a {'reduced' if work.runs_along_reduced else 'kept'} axis"
    kernel = SOFTMAX if softmax else "reduce"
    return Plan("portable", kernel, shown, reason, with_scratch if words else launch, 8 * words, (launch,))


def _lanes(problem: Reduce) -> int:
    return 1 if problem.narrow is None else 4 if problem.narrow.endswith("8") else 2


def _combiners(problem: Reduce, threads: int, target: Target) -> dict[str, Any]:
    kind, storage = "sum" if problem.kind == SOFTMAX else problem.kind, problem.narrow
    combine = lanes.Combiner(lanes.COMBINE[kind])
    if storage is None or threads == 1:
        return {"COMBINE": combine, "COMBINE_WORDS": None, "PACKING": None}
    return {
        "COMBINE": combine,
        "COMBINE_WORDS": lanes.Combiner(lanes.word_combiner(kind, storage, target.converts_fp8)),
        "PACKING": lanes.Packing(kind, storage, 32 // _lanes(problem), not storage.startswith("u"), threads),
    }


def _memory(problem: Reduce, work: Work, tiling: Tiling, target: Target, sweeps: bool) -> dict[str, Any]:
    """The arguments that `reduce_memory` describes, and the programs."""
    terms, last = problem.terms, len(problem.reduced) - 1
    groups = [[axis for axis in range(last, -1, -1) if problem.reduced[axis] is gone] for gone in (False, True)]
    used = {slot: tensor for slot, tensor in enumerate(terms.tensors) if tensor is not None}
    reaches = {slot: _reach(terms, tensor, groups, place) for place, (slot, tensor) in enumerate(used.items())}

    def routine(program: Program, eviction: str = "") -> Routine:
        steps = [
            evaluator.step(each, Reach(**reaches[each.constant][0], eviction=eviction))
            if each.op in ("load", "store")
            else evaluator.step(each)
            for each in program
        ]
        return Routine(tuple(steps), len(steps), 0, target.converts_fp8)

    extents, units = [], []
    for axes, along_memory in zip(groups, (not work.runs_along_reduced, work.runs_along_reduced), strict=True):
        inner, *outer = (terms.shape[axis] for axis in axes)
        units.append(math.gcd(16, inner) if along_memory else 1)
        extents.append((inner // units[-1] * math.prod(outer), *[inner // units[-1], *outer][:-1]))
    reached = max(work.kept + tiling.kept, tiling.reduced * tiling.unroll * tiling.steps(work) * tiling.splits)
    index, last_axis = tl.int32 if reached < 1 << 31 else tl.int64, (groups[0] + groups[1]).index(last)
    eviction = "evict_first" if sweeps else ""
    return {
        "pointers": tuple(stored_pointer(slot, tensor) for slot, tensor in used.items()),
        "strides": tuple(strides for _, strides in reaches.values()),
        "numbers": tuple(Number(len(terms.tensors) + i) for i in range(terms.numbers)),
        "kept_extent": extents[0],
        "reduced_extent": extents[1],
        "TERMS": routine(terms.program),
        "AGAIN": routine(terms.program, eviction) if sweeps else None,
        "FINISH": routine(problem.finish, eviction),
        "TILE": Tile(
            tiling.kept,
            tiling.reduced,
            int(work.runs_along_reduced),
            tiling.unroll,
            (units[0], units[1]),
            last_axis,
            index,
        ),
    }


def _reach(terms: Map, tensor: Access, groups: list[list[int]], place: int) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The fields of a tensor's `Reach`, and its strides."""
    blocks = {axis: block if block < terms.shape[axis] else 0 for axis, block in enumerate(tensor.blocks)}
    axes = groups[0] + groups[1]
    strides = [tensor.strides[axis] if blocks[axis] else 0 for axis in axes]
    dense_axis = strides.index(1) if 1 in strides else -1
    unit = math.gcd(16, *(stride for axis, stride in enumerate(strides) if axis != dense_axis))
    fields = {
        "place": place,
        "storage": tensor.storage,
        "packed": tensor.storage in PACKED,
        "blocks": tuple(blocks[axis] for axis in axes),
        "varies": tuple(any(blocks[axis] for axis in group) for group in groups),
        "dense_axis": dense_axis,
        "unit": unit,
    }
    return fields, tuple(stride // unit for stride in strides)
