"""Planning a `Reduce` or a `Softmax` for a GPU."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fewbits._ir import PACKED, Node, Program, accumulator, apply, as_node, constant, flatten, load, store, substituted
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import check_storage
from fewbits._kernels.common.tile_eval import TileProgram
from fewbits._kernels.portable.elementwise.plan import plan_passes
from fewbits._kernels.portable.reduce import warp_reduce
from fewbits._kernels.portable.reduce.kernel import Grain, ReduceMethod, ReduceTile, ReduceView, reduce_kernel
from fewbits._kernels.problems import Access, Map, Plan, Strided, cdiv, next_power_of_2
from fewbits._kernels.problems.passes import grid_access, leading_tensor
from fewbits._kernels.problems.reduce import Reduce, Softmax, identity, only_stores
from fewbits._kernels.runtime.launch import Launch, Number, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# Choosing the reducing kernel's tile, and among how many CTAs to split the reduced axes.

THREADS, MOST_THREADS = 128, 512
# On an H200, memory is busiest when each SM has this many threads, all running from the start, and each asks for
# 8 vectors of 16 bytes before it waits. Twice the threads took up to a quarter longer.
RESIDENT_THREADS, VECTORS = 1024, 8
LINE = 8  # the vectors in a line of the cache
LEAST_STEPS = 2  # of a split
MOST_SPLITS = 1024
ORDERED_LENGTH, ORDERED_STEPS = 256, 64  # of a tile and of a split, where the order must be the same in every layout


class ReduceSizes(NamedTuple):
    kept: int
    reduced: int
    runs_along_reduced: bool  # whether the innermost axis of the leading tensor is reduced
    itemsize: int
    vector: int  # the elements that one load of that tensor fetches


class ReduceTiling(NamedTuple):
    kept: int
    reduced: int
    unroll: int
    threads: int
    splits: int

    def steps(self, sizes: ReduceSizes) -> int:
        """Those of each split."""
        return cdiv(sizes.reduced, self.reduced * self.unroll * self.splits)


def sizes_of(terms: Map, reduced: tuple[bool, ...]) -> ReduceSizes:
    count = math.prod(size for size, gone in zip(terms.shape, reduced, strict=True) if gone)
    kept = math.prod(terms.shape) // count
    if (tensor := leading_tensor(terms)) is None:
        return ReduceSizes(kept, count, True, 4, 1)
    inner = min(range(len(reduced)), key=lambda axis: (tensor.strides[axis] or math.inf, -terms.shape[axis]))
    itemsize, others = tensor.layout.dtype.itemsize, tensor.strides[:inner] + tensor.strides[inner + 1 :]
    dense = tensor.layout.aligned and (tensor.blocks[inner], tensor.strides[inner]) == (1, 1)
    vector = math.gcd(max(16 // itemsize, 1), terms.shape[inner], *others) if dense else 1
    return ReduceSizes(kept, count, reduced[inner], itemsize, vector)


def choose_tiling(sizes: ReduceSizes, target: Target, lanes: int) -> ReduceTiling:
    """`lanes` results are to share a word, so a thread must hold that many."""
    vector, length = 16 // sizes.itemsize, next_power_of_2(sizes.reduced)
    if not sizes.runs_along_reduced:
        return _down_columns(sizes, target, vector)
    if length <= THREADS * vector:
        return ReduceTiling(THREADS * 4 * vector // length, length, 1, THREADS, 1)
    kept = 1 if sizes.kept == 1 else lanes
    threads = min(max(length // (4 * vector), THREADS), MOST_THREADS // max(kept // 2, 1))
    unroll = 2 if kept > 1 and threads == MOST_THREADS else VECTORS // max(kept, 2)
    return with_splits(ReduceTiling(kept, threads * vector, unroll, threads, 1), sizes, target)


def _down_columns(sizes: ReduceSizes, target: Target, vector: int) -> ReduceTiling:
    """Threads share a column only as far as they must for there to be enough of them."""
    length, unroll = next_power_of_2(sizes.reduced), VECTORS // max(vector // 8, 1)

    def tiled(threads: int, width: int) -> ReduceTiling:
        size = threads * vector
        kept = min(next_power_of_2(sizes.kept), max(width * vector, size // cdiv(length, unroll)))
        return with_splits(ReduceTiling(kept, min(size // kept, length), unroll, threads, 1), sizes, target)

    if length >= LINE * unroll and 2 * sizes.kept >= target.num_sms * RESIDENT_THREADS * vector // LINE:
        return tiled(THREADS // 2, LINE)._replace(splits=1)  # columns enough, and small CTAs end closer together
    if (wide := tiled(THREADS, 2 * LINE)).splits == 1:
        return wide
    # One CTA combines a tile's splits while the others are idle, so they must be few.
    return narrow if (narrow := tiled(THREADS, LINE)).splits <= 32 else tiled(MOST_THREADS, LINE)


def ordered_tiling(sizes: ReduceSizes) -> ReduceTiling:
    """All that decides the order of a sum follows from the reduced length alone."""
    reduced = min(next_power_of_2(sizes.reduced), ORDERED_LENGTH)
    splits = min(cdiv(sizes.reduced, reduced * ORDERED_STEPS), MOST_SPLITS)
    return ReduceTiling(THREADS * 32 // reduced, reduced, 1, THREADS, splits)


def with_splits(whole: ReduceTiling, sizes: ReduceSizes, target: Target) -> ReduceTiling:
    """With as many splits as can all run at once, none of them idle."""
    whole = whole._replace(unroll=min(whole.unroll, next_power_of_2(cdiv(sizes.reduced, whole.reduced))))
    steps, num_ctas = whole.steps(sizes), target.num_sms * RESIDENT_THREADS // whole.threads
    splits = max(min(num_ctas // cdiv(sizes.kept, whole.kept), steps // LEAST_STEPS, MOST_SPLITS), 1)
    return whole._replace(splits=cdiv(steps, cdiv(steps, splits)))


def sharing_threads(tiles: ReduceTiling, sizes: ReduceSizes, lanes: int) -> int:
    """How many threads share the reduced axis, as Triton lays out a load, or 1 if none holds `lanes` results."""
    vector = min(sizes.vector, max(tiles.kept * tiles.reduced // tiles.threads, 1))
    inner, outer = (tiles.reduced, tiles.kept) if sizes.runs_along_reduced else (tiles.kept, tiles.reduced)
    across = min(max(inner // vector, 1), tiles.threads)
    down = min(tiles.threads // across, outer)
    if sizes.runs_along_reduced:
        return across if outer // down >= lanes else 1
    return down if min(vector, inner) >= lanes else 1


# The tensors and programs, as the kernel's arguments.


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


class _Viewed(NamedTuple):
    view: ReduceView
    strides: tuple[int, ...]
    grains: tuple[int, ...]


def memory_arguments(
    problem: Reduce, sizes: ReduceSizes, tiling: ReduceTiling, target: Target, sweeps: bool
) -> dict[str, Any]:
    terms, last, along_reduced = problem.terms, len(problem.reduced) - 1, sizes.runs_along_reduced
    groups = [[axis for axis in range(last, -1, -1) if problem.reduced[axis] is gone] for gone in (False, True)]
    walk = _Walk(terms.shape, groups, along_reduced, tiling.reduced if along_reduced else tiling.kept)
    used = {slot: tensor for slot, tensor in enumerate(terms.tensors) if tensor is not None}
    viewed = {slot: _view(walk, tensor, index) for index, (slot, tensor) in enumerate(used.items())}

    def tile_program(program: Program, eviction: str = "") -> TileProgram:
        steps = [
            evaluator.step(each, replace(viewed[each.constant].view, eviction=eviction))
            if each.op in ("load", "store")
            else evaluator.step(each)
            for each in program
        ]
        return TileProgram(tuple(steps), len(steps), 0, target.converts_fp8)

    (kept, kept_unit), (reduced, reduced_unit) = walk.extent(False), walk.extent(True)
    furthest = max(sizes.kept + tiling.kept, tiling.reduced * tiling.unroll * tiling.steps(sizes) * tiling.splits)
    index, last_axis = tl.int32 if furthest < 1 << 31 else tl.int64, (groups[0] + groups[1]).index(last)
    units, eviction = (kept_unit, reduced_unit), "evict_first" if sweeps else ""
    return {
        "pointers": tuple(stored_pointer(slot, tensor) for slot, tensor in used.items()),
        "strides": tuple(each.strides for each in viewed.values()),
        "numbers": tuple(Number(len(terms.tensors) + i) for i in range(terms.numbers)),
        "grains": tuple(each.grains for each in viewed.values()),
        "kept_extent": kept,
        "reduced_extent": reduced,
        "TERMS": tile_program(terms.program),
        "AGAIN": tile_program(terms.program, eviction) if sweeps else None,
        "FINISH": tile_program(problem.finish, eviction),
        "TILE": ReduceTile(tiling.kept, tiling.reduced, int(along_reduced), tiling.unroll, units, last_axis, index),
    }


def _view(walk: _Walk, tensor: Access, index: int) -> _Viewed:
    check_storage(tensor.storage)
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
    view = ReduceView(index, tensor.storage, tensor.storage in PACKED, ordered, varies, dense_axis, unit, grain, size)
    return _Viewed(view, tuple(stride // unit for stride in strides), grains)


# The launch.

SOFTMAX = "softmax"  # a further kind, whose `finish` has the largest logit and the reciprocal of the sum


def plan_reduce(problem: Reduce, target: Target) -> Plan:
    sizes = sizes_of(problem.terms, problem.reduced)
    problem = _in_32_bits(problem, sizes.reduced)
    if sizes.runs_along_reduced and sizes.vector * sizes.itemsize < 16:
        problem = problem._replace(narrow=None)  # packing takes a thread's elements for neighbours
    if is_ordered(problem, target):
        return plan_tiled(problem._replace(narrow=None), sizes, ordered_tiling(sizes), target)
    return plan_tiled(problem, sizes, choose_tiling(sizes, target, _lanes(problem)), target)


def _in_32_bits(problem: Reduce, count: int) -> Reduce:
    """A sum of narrow integers is twice as quick if it is widened at the end, which is exact for so few of them."""
    loaded, *rest = problem.terms.program
    if (problem.kind, loaded.op, loaded.type, [step.op for step in rest]) != ("sum", "load", "i32", ["convert"]):
        return problem
    tensor: Any = problem.terms.tensors[loaded.constant]
    if problem.type != "i64" or count << 8 * tensor.layout.dtype.itemsize > 1 << 31:
        return problem
    finish = substituted(problem.finish, accumulator(0, "i32").to("i64"))
    return problem._replace(terms=problem.terms._replace(program=(loaded,)), finish=finish)


def is_ordered(problem: Reduce, target: Target) -> bool:
    return target.batch_invariant and problem.type == "f32" and problem.kind in ("sum", "prod", SOFTMAX)


def plan_tiled(problem: Reduce, sizes: ReduceSizes, tiling: ReduceTiling, target: Target, sweeps: bool = False) -> Plan:
    """With `sweeps`, a softmax's `finish` has a probability instead, and runs at every element."""
    terms, softmax = problem.terms, problem.kind == SOFTMAX
    tiles, slot = cdiv(sizes.kept, tiling.kept), len(terms.tensors) + terms.numbers
    if tiles * tiling.splits >= 1 << 31:
        raise ValueError(f"the result needs {tiles * tiling.splits} tiles; it must need fewer than 2^31")
    part_bytes = (1 + softmax) * tiling.kept * int(problem.type[1:]) // 8
    int64s = tiles + 1 + cdiv(tiles * tiling.splits * part_bytes, 8) if tiling.splits > 1 else 0
    nothing = constant(identity("max" if softmax else problem.kind, problem.type), problem.type)
    type, padding = evaluator.TYPES[problem.type], evaluator.step(flatten([nothing])[0]).detail
    threads = sharing_threads(tiling, sizes, _lanes(problem)) if problem.narrow else 1
    arguments = memory_arguments(problem, sizes, tiling, target, sweeps) | _combiners(problem, threads, target)
    arguments |= {
        "scratch": Pointer(slot, Strided((int64s,), (1,), torch.int64, True)) if int64s else None,
        "tiles": tiles,
        "splits": tiling.splits,
        "steps": tiling.steps(sizes) if tiling.steps(sizes) * tiling.splits > 1 else None,
        "M": ReduceMethod(softmax, type, padding, is_ordered(problem, target), sweeps, target.converts_fp8),
    }
    warps, pdl = max(tiling.threads // target.warp_size, 1), pdl_mode(target, followed_by_ours=softmax and not sweeps)
    options: dict[str, Any] = {"num_warps": warps, **evaluator.options(target)}
    is_light = len(terms.program) <= 2 and sizes.itemsize > 1 and sizes.vector * sizes.itemsize == 16
    if target.vendor == "cuda" and is_light and tiling.kept > 1 and not (softmax or target.batch_invariant):
        # Left to itself, ptxas saves registers by asking for fewer vectors at a time. A lone row needs only 32.
        options["maxnreg"] = 64
    launch = Launch(reduce_kernel, tiles * tiling.splits, arguments, pdl, **options)

    def with_scratch(*given: Any) -> None:
        launch(*given, torch.empty(int64s, dtype=torch.int64, device=given[0].device))

    shown = {"kept": tiling.kept, "reduced": tiling.reduced * tiling.unroll, "warps": warps, "splits": tiling.splits}
    shown["lanes"] = _lanes(problem) if threads > 1 else 1
    reason = f"memory runs along a {'reduced' if sizes.runs_along_reduced else 'kept'} axis"
    kernel = SOFTMAX if softmax else "reduce"
    return Plan("portable", kernel, shown, reason, with_scratch if int64s else launch, 8 * int64s, (launch,))


def _lanes(problem: Reduce) -> int:
    return 1 if problem.narrow is None else 4 if problem.narrow.endswith("8") else 2


def _combiners(problem: Reduce, threads: int, target: Target) -> dict[str, Any]:
    kind, storage = "sum" if problem.kind == SOFTMAX else problem.kind, problem.narrow
    combine = warp_reduce.Combiner(warp_reduce.COMBINE[kind])
    if storage is None or threads == 1:
        return {"COMBINE": combine, "COMBINE_WORDS": None, "PACKING": None}
    return {
        "COMBINE": combine,
        "COMBINE_WORDS": warp_reduce.Combiner(warp_reduce.word_combiner(kind, storage, target.converts_fp8)),
        "PACKING": warp_reduce.Packing(kind, storage, 32 // _lanes(problem), not storage.startswith("u"), threads),
    }


# Softmax. Rows that a tile holds are a `Map`, and are read once. Others are read twice: by one kernel where it has
# enough rows and a plain result, and otherwise by a kernel that finds their largest logits and sums, and then a `Map`.

LONGEST_HELD = 32768
QUICKEST_HELD = 8192  # a longer row takes so many registers that two sweeps are quicker, where they can be had
UNROLL = 4  # each step takes one more exponential


def plan_softmax(problem: Softmax, target: Target) -> Plan:
    invariant, sizes = target.batch_invariant, sizes_of(problem.logits, problem.reduced)
    is_last = problem.axis == len(problem.logits.shape) - 1
    fits = is_last and sizes.reduced <= LONGEST_HELD and (invariant or sizes.runs_along_reduced)
    prefers_held = fits and (invariant or sizes.reduced <= QUICKEST_HELD or not _fills(sizes, target))
    if only_stores(problem.finish) and not prefers_held:
        own = Reduce(problem.logits, problem.reduced, SOFTMAX, problem.finish).simplified(invariant)
        sizes = sizes_of(own.terms, own.reduced)
        if (tiling := _softmax_tiling(sizes, target)).splits == 1:
            return plan_tiled(own, sizes, tiling, target, sweeps=True).because("each row is swept twice")
    if not fits:
        return _plan_two_kernels(problem, target)
    logit = as_node(problem.logits.program)
    weight = _weight(logit, apply("row_max", logit))
    plan = _plan_map(problem, problem.logits, weight * (1 / apply("row_sum", weight)), target)
    return plan.because("a tile holds whole rows")


def _fills(sizes: ReduceSizes, target: Target) -> bool:
    return 2 * sizes.kept >= target.num_sms


def _softmax_tiling(sizes: ReduceSizes, target: Target) -> ReduceTiling:
    if target.batch_invariant:
        return ordered_tiling(sizes)
    vector, length = min(16 // sizes.itemsize, 8), next_power_of_2(sizes.reduced)
    if sizes.runs_along_reduced and sizes.reduced > QUICKEST_HELD and _fills(sizes, target):
        # The more threads a row has, the fewer rows are under way, and they stay in the cache for their second sweep.
        vector = vector if sizes.vector > 1 else vector // 2  # lone elements take a register each
        most = 256 if sizes.vector == 1 and sizes.kept >= 4 * target.num_sms else 1024
        threads = min(next_power_of_2(sizes.reduced + 1) // (4 * UNROLL * vector), most)
        return ReduceTiling(1, threads * vector, UNROLL, threads, 1)
    size = THREADS * vector
    if sizes.runs_along_reduced:
        kept = size // min(length, size)
    else:
        kept = min(next_power_of_2(sizes.kept), max(LINE * vector, size // cdiv(length, UNROLL)))
    tiling = with_splits(ReduceTiling(kept, size // kept, UNROLL, THREADS, 1), sizes, target)
    return tiling._replace(splits=1) if cdiv(sizes.kept, kept) >= 3 * target.num_sms else tiling


def _plan_two_kernels(problem: Softmax, target: Target) -> Plan:
    logits, slot = problem.logits, len(problem.logits.tensors)
    blocks = tuple(size if gone else 1 for size, gone in zip(logits.shape, problem.reduced, strict=True))
    grid = grid_access(logits.shape, blocks)
    finish = flatten(store(slot + i, accumulator(i)) for i in range(2))
    terms = logits._replace(tensors=(*logits.without_unused().tensors, grid, grid))
    own = Reduce(terms, problem.reduced, SOFTMAX, finish).simplified(target.batch_invariant)
    sizes = sizes_of(own.terms, own.reduced)
    first = plan_tiled(own, sizes, _softmax_tiling(sizes, target), target)
    probability = _weight(as_node(problem.logits.program), load(slot, "f32")) * load(slot + 1, "f32")
    second = _plan_map(problem, logits._replace(tensors=(*logits.tensors, grid, grid)), probability, target)

    def run(*given: Any) -> None:
        rows = [torch.empty(sizes.kept, dtype=torch.float32, device=given[0].device) for _ in range(2)]
        for step in (first, second):
            step.run(*given[:slot], *rows, *given[slot:])

    return replace(
        first.because("one kernel finds each row's sum, and another divides by it"),
        kernel=f"{first.kernel} + {second.kernel}",
        run=run,
        workspace=first.workspace + second.workspace + 8 * sizes.kept,
        launches=first.launches + second.launches,
    )


def _weight(logit: Node, largest: Node) -> Node:
    return apply("exp2", (logit - largest) * math.log2(math.e))


def _plan_map(problem: Softmax, over: Map, probability: Node, target: Target) -> Plan:
    return plan_passes(over._replace(program=substituted(problem.finish, probability)), target)
