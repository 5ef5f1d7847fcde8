"""Planning a `Reduce` for a GPU, and the launch of the kernel that softmax shares."""

from typing import Any

import torch
from triton import cdiv

from fewbits._ir import accumulator, constant, flatten, substituted
from fewbits._kernels.common import evaluator
from fewbits._kernels.portable.reduce import tile_configs as reduce_tiles
from fewbits._kernels.portable.reduce import warp_reduce as lanes
from fewbits._kernels.portable.reduce.arguments import memory_arguments
from fewbits._kernels.portable.reduce.kernel import Method, reduce_kernel
from fewbits._kernels.portable.reduce.tile_configs import Tiling, Work
from fewbits._kernels.problems import Plan, Strided
from fewbits._kernels.problems.reduce import Reduce, identity
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

SOFTMAX = "softmax"  # a further kind, whose `finish` has the largest logit and the reciprocal of the sum


def plan_reduce(problem: Reduce, target: Target) -> Plan:
    work = reduce_tiles.work_of(problem.terms, problem.reduced)
    problem = _in_32_bits(problem, work.reduced)
    if work.runs_along_reduced and work.vector * work.itemsize < 16:
        problem = problem._replace(narrow=None)  # packing takes a thread's elements for neighbours
    if is_ordered(problem, target):
        return plan_tiled(problem._replace(narrow=None), work, reduce_tiles.ordered_tiling(work), target)
    return plan_tiled(problem, work, reduce_tiles.tiling(work, target, _lanes(problem)), target)


def _in_32_bits(problem: Reduce, count: int) -> Reduce:
    """A sum of narrow integers is twice as quick if it is widened at the end, which is exact for so few of them."""
    loaded, *rest = problem.terms.program
    if (problem.kind, loaded.op, loaded.type, [step.op for step in rest]) != ("sum", "load", "i32", ["convert"]):
        return problem
    tensor: Any = problem.terms.tensors[loaded.constant]
    if problem.type != "i64" or count << 8 * tensor.layout.dtype.itemsize > 1 << 31:
        return problem
    finish = flatten(substituted(problem.finish, accumulator(0, "i32").to("i64")))
    return problem._replace(terms=problem.terms._replace(program=(loaded,)), finish=finish)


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
    arguments = memory_arguments(problem, work, tiling, target, sweeps) | _combiners(problem, threads, target)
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
    options: dict[str, Any] = {"num_warps": warps, **evaluator.options(target)}
    is_light = len(terms.program) <= 2 and work.itemsize > 1 and work.vector * work.itemsize == 16
    if target.vendor == "cuda" and is_light and tiling.kept > 1 and not (softmax or target.batch_invariant):
        # Left to itself, ptxas saves registers by asking for fewer vectors at a time. A lone row needs only 32.
        options["maxnreg"] = 64
    launch = Launch(reduce_kernel, tiles * tiling.splits, arguments, pdl, **options)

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
