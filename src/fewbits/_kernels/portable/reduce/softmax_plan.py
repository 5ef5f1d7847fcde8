"""Planning a `Softmax` for a GPU.

Rows that a tile holds are a `Map`, and are read once. Others are read twice: by one kernel where it has enough rows and
a plain result, and otherwise by a kernel that finds each row's largest logit and sum, and then by a `Map`.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from fewbits._ir import Node, accumulator, apply, flatten, load, rebuild, store, substituted
from fewbits._kernels.portable.elementwise.plan import holds_blocks, plan_map
from fewbits._kernels.portable.reduce import tile_configs as reduce_tiles
from fewbits._kernels.portable.reduce.plan import SOFTMAX, plan_tiled
from fewbits._kernels.portable.reduce.tile_configs import LINE, THREADS, Tiling, Work
from fewbits._kernels.problems import Map, Plan
from fewbits._kernels.problems.passes import grid_access, plan_in_passes
from fewbits._kernels.problems.reduce import Reduce, Softmax, only_stores
from fewbits._kernels.runtime.target import Target

LONGEST_HELD = 32768
QUICKEST_HELD = 8192  # a longer row takes so many registers that two sweeps are quicker, where they can be had
UNROLL = 4  # each step takes one more exponential


def plan_softmax(problem: Softmax, target: Target) -> Plan:
    invariant, work = target.batch_invariant, reduce_tiles.work_of(problem.logits, problem.reduced)
    is_last = problem.axis == len(problem.logits.shape) - 1
    fits = is_last and work.reduced <= LONGEST_HELD and (invariant or work.runs_along_reduced)
    prefers_held = fits and (invariant or work.reduced <= QUICKEST_HELD or not _fills(work, target))
    if only_stores(problem.finish) and not prefers_held:
        own = Reduce(problem.logits, problem.reduced, SOFTMAX, problem.finish).simplified(invariant)
        work = reduce_tiles.work_of(own.terms, own.reduced)
        if (tiling := _tiling(work, target)).splits == 1:
            return plan_tiled(own, work, tiling, target, sweeps=True).because("each row is swept twice")
    if not fits:
        return _plan_two_kernels(problem, target)
    logit = _logit(problem)
    weight = _weight(logit, apply("row_max", logit))
    plan = _plan_map(problem, problem.logits, weight * (1 / apply("row_sum", weight)), target)
    return plan.because("a tile holds whole rows")


def _fills(work: Work, target: Target) -> bool:
    return 2 * work.kept >= target.num_sms


def _tiling(work: Work, target: Target) -> Tiling:
    if target.batch_invariant:
        return reduce_tiles.ordered_tiling(work)
    vector, length = min(16 // work.itemsize, 8), next_power_of_2(work.reduced)
    if work.runs_along_reduced and work.reduced > QUICKEST_HELD and _fills(work, target):
        # The more threads a row has, the fewer rows are under way, and they stay in the cache for their second sweep.
        vector = vector if work.vector > 1 else vector // 2  # lone elements take a register each
        most = 256 if work.vector == 1 and work.kept >= 4 * target.num_sms else 1024
        threads = min(next_power_of_2(work.reduced + 1) // (4 * UNROLL * vector), most)
        return Tiling(1, threads * vector, UNROLL, threads, 1)
    size = THREADS * vector
    if work.runs_along_reduced:
        kept = size // min(length, size)
    else:
        kept = min(next_power_of_2(work.kept), max(LINE * vector, size // cdiv(length, UNROLL)))
    tiling = reduce_tiles.split(Tiling(kept, size // kept, UNROLL, THREADS, 1), work, target)
    return tiling._replace(splits=1) if cdiv(work.kept, kept) >= 3 * target.num_sms else tiling


def _plan_two_kernels(problem: Softmax, target: Target) -> Plan:
    logits, slot = problem.logits, len(problem.logits.tensors)
    grid = grid_access(
        logits.shape, tuple(size if gone else 1 for size, gone in zip(logits.shape, problem.reduced, strict=True))
    )
    finish = flatten(store(slot + i, accumulator(i)) for i in range(2))
    terms = logits._replace(tensors=(*logits.without_unused().tensors, grid, grid))
    own = Reduce(terms, problem.reduced, SOFTMAX, finish).simplified(target.batch_invariant)
    work = reduce_tiles.work_of(own.terms, own.reduced)
    first = plan_tiled(own, work, _tiling(work, target), target)
    probability = _weight(_logit(problem), load(slot, "f32")) * load(slot + 1, "f32")
    second = _plan_map(problem, logits._replace(tensors=(*logits.tensors, grid, grid)), probability, target)

    def run(*given: Any) -> None:
        rows = [torch.empty(work.kept, dtype=torch.float32, device=given[0].device) for _ in range(2)]
        for step in (first, second):
            step.run(*given[:slot], *rows, *given[slot:])

    return replace(
        first.because("one kernel finds each row's sum, and another divides by it"),
        kernel=f"{first.kernel} + {second.kernel}",
        run=run,
        workspace=first.workspace + second.workspace + 8 * work.kept,
        launches=first.launches + second.launches,
    )


def _logit(problem: Softmax) -> Node:
    return rebuild(problem.logits.program, lambda node: node)[-1]


def _weight(logit: Node, largest: Node) -> Node:
    return apply("exp2", (logit - largest) * math.log2(math.e))


def _plan_map(problem: Softmax, over: Map, probability: Node, target: Target) -> Plan:
    whole = over._replace(program=flatten(substituted(problem.finish, probability)))
    return plan_in_passes(whole, holds_blocks, lambda each, followed: plan_map(each, target, followed))
