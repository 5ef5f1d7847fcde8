"""The kernels for a `Reduce`. Each takes one chunk of the reduced axes, and a further `Reduce` combines the chunks."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fewbits._ir import TORCH_TYPES, accumulator, flatten, load, store
from fewbits._kernels.cpu.elementwise.tiling import BUFFERED
from fewbits._kernels.cpu.jit.arithmetic import TYPES
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH, Run, Step, packed, pairwise, steps, totals_of
from fewbits._kernels.cpu.jit.simd import F32, I32, Value, Variable, loop, provided
from fewbits._kernels.cpu.reduce.tiles import Reader, Worker, cut, find_axes, scratch_for
from fewbits._kernels.problems import Access, Map, Plan, Strided
from fewbits._kernels.problems.reduce import Reduce, identity

CHUNK_COLUMNS, CHUNK_ROWS = 16384, 1024  # so that no running total has more than 256 terms
APART_FROM = 8192  # elements. Reading a row in several places keeps memory busier, if they are in different pages
AHEAD = 1024  # elements, at least

_LINE = 8 * SQUARE  # room for a row's partial results


def plan_reduce(problem: Reduce, batch_invariant: bool = False) -> Plan:
    terms = problem.terms
    ordered = batch_invariant and problem.type == "f32" and problem.kind in ("sum", "prod")
    axes = find_axes(terms, problem.reduced, ordered)
    if axes.is_along and len(axes.reduced) > 1 and not ordered:
        return _axis_by_axis(problem)

    chunk = CHUNK_COLUMNS if axes.is_along else CHUNK_ROWS
    chunks, chunk_stride, first, second = -(-axes.count(axes.reduced) // chunk), 0, problem, None
    if chunks > 1:
        first, second = _through_partials(problem, problem.reduced, chunks, axes.is_along)
        axes = axes._replace(values=first.terms)
        chunk_stride = _access(second, 0).strides[-1 if axes.is_along else 0] * TORCH_TYPES[problem.type].itemsize
    reader, sweep = cut(axes, chunk, splits=True)
    scratch = scratch_for(sweep, (sweep.tile_rows + WIDTH) * _LINE if axes.is_along else 8 * sweep.tile_columns)
    sweep = sweep._replace(target=axes.target(first.target, axes.kept), chunk_stride=chunk_stride, scratch=scratch)
    kernel = deferred(_along if axes.is_along else _down, reader, problem.kind, _access(first, first.target).storage)
    launch = Launch(kernel, [sweep], sweep.tiles // sweep.tiles_per_task, scratch, terms.numbers)
    if axes.is_along:
        reason = "each sum has one order" if ordered else "the reduced axis is the nearest to contiguous"
    else:
        reason = "vectors run along a kept axis"
    name, tiles = "reduce_rows" if axes.is_along else "reduce_columns", {"rows": sweep.tile_rows}
    plan = Plan("cpu", name, tiles | {"columns": sweep.tile_columns}, reason, launch, launch.workspace)
    return _followed(plan, problem, second, batch_invariant) if second else plan


def _access(problem: Reduce, slot: int) -> Any:
    return problem.terms.tensors[slot]


def _axis_by_axis(problem: Reduce) -> Plan:
    """Reduces the last axis and the others apart. Whichever leaves less goes first."""
    *sizes, last = [size if gone else 1 for size, gone in zip(problem.terms.shape, problem.reduced, strict=True)]
    now = (*[False] * len(sizes), True) if last >= math.prod(sizes) else (*problem.reduced[:-1], False)
    first, second = _through_partials(problem, now, 1, False)
    return _followed(plan_reduce(first.simplified(False)), problem, second, False)


def _through_partials(problem: Reduce, now: tuple[bool, ...], chunks: int, trailing: bool) -> tuple[Reduce, Reduce]:
    """A problem that reduces some axes into a further tensor, and one that goes from there to the target.

    The second has one more axis, its last or its first, for the chunks.
    """

    def extended(axes: Any, more: Any) -> Any:
        return (*axes, more) if trailing else (more, *axes)

    terms, storage, target = problem.terms, BUFFERED[problem.type], _access(problem, problem.target)
    shape = extended([1 if gone else size for size, gone in zip(terms.shape, now, strict=True)], chunks)
    strides = tuple(math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape))
    layout = Strided((math.prod(shape),), (1,), TORCH_TYPES[problem.type], True)
    partials = Access(layout, storage, (1,) * len(shape), strides)
    blocks = tuple(size if gone else 1 for size, gone in zip(terms.shape, now, strict=True))
    written = partials._replace(blocks=blocks, strides=strides[:-1] if trailing else strides[1:])
    others = [None if slot == problem.target else tensor for slot, tensor in enumerate(terms.tensors)]
    finish = flatten([store(len(others), accumulator(0, problem.type))])
    first = Reduce(terms._replace(tensors=(*others, written)), now, problem.kind, finish)

    reduced = extended(problem.reduced, True)
    blocks = tuple(size if gone else 1 for size, gone in zip(shape, reduced, strict=True))
    target = target._replace(blocks=blocks, strides=extended(target.strides, 0))
    rest = Map(shape, (1,) * len(shape), (partials, target), 0, flatten([load(0, storage)]))
    return first, Reduce(rest, reduced, problem.kind, flatten([store(1, accumulator(0, problem.type))]))


def _followed(plan: Plan, problem: Reduce, second: Reduce, batch_invariant: bool) -> Plan:
    later = plan_reduce(second.simplified(batch_invariant), batch_invariant)
    layout, tensors, target = _access(second, 0).layout, len(problem.terms.tensors), problem.target

    def run(*given: Any) -> None:
        partials = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
        plan.run(*given[:tensors], partials, *given[tensors:])
        later.run(partials, given[target])

    workspace = layout.span * layout.dtype.itemsize + max(plan.workspace, later.workspace)
    return replace(plan, kernel=f"{plan.kernel} + {later.kernel}", run=run, workspace=workspace)


def _extreme(choose: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
    """`Value.min` and `max` keep a NaN on their left alone. A float of all ones is NaN."""
    result = choose(left, right)
    return (result.view(I32) | right.is_nan().cast("sext", I32)).view(F32) if result.floating else result


_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": partial(_extreme, Value.min),
    "max": partial(_extreme, Value.max),
    "nanmin": lambda left, right: left.is_nan().select(right, left.min(right)),
    "nanmax": lambda left, right: left.is_nan().select(right, left.max(right)),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _along(reader: Reader, kind: str, storage: str, job: Value) -> None:
    worker, type, combine, codec = Worker(job), reader.program[-1].type, _COMBINE[kind], STORED[storage]
    sweep, nothing = worker.sweep, job.constant(identity(kind, type), TYPES[type], WIDTH)
    stride = WIDTH * (2 if type == "i64" else 4)
    with worker.tiles_along() as (chunk, top, rows):
        length = (sweep.length - chunk * sweep.chunk).min(sweep.chunk)
        worker.fetch_sources(top, rows, chunk * sweep.chunk, length)
        ahead, apart = length.max(AHEAD) * reader.size, length >= APART_FROM
        gap = apart.select(length // stride * WIDTH, length.like(WIDTH))
        advance = apart.select(WIDTH, length.like(stride))
        with loop(0, rows) as row:
            source, total = worker.source(row), Variable(nothing)
            with provided(length >= stride):
                totals = [Variable(nothing) for _ in range(0, stride, WIDTH)]
                starts = [source + gap * (place * reader.size) for place in range(len(totals))]
                with loop(0, length // stride * advance, advance) as column:
                    for start, each in zip(starts, totals, strict=True):
                        if reader.size < 4:  # for wider elements it measured slower
                            (start + column * reader.size + ahead).prefetch()
                        each.value = combine(each.value, reader(start, column))
                total.value = pairwise([each.value for each in totals], combine)
            with loop(length & -stride, length, WIDTH) as column:
                total.value = combine(
                    total.value, Step(column, length - column).masked(reader(source, column), nothing)
                )
            (worker.memory + row * _LINE).store(combine(*total.value.split(SQUARE)))
        with loop(0, rows, SQUARE) as row:
            lines = [(worker.memory + (row + line) * _LINE).load(TYPES[type], SQUARE) for line in range(SQUARE)]
            (worker.memory + row * codec.size).store(codec.to_codes(totals_of(lines, combine)))
        worker.fetch_targets(top, rows, 0)
        with loop(0, rows) as row:
            code = (worker.memory + row * codec.size).load(codec.storage)
            (worker.target(row) + chunk * sweep.chunk_stride).store(code)


def _down(reader: Reader, kind: str, storage: str, job: Value) -> None:
    worker, type, combine = Worker(job), reader.program[-1].type, _COMBINE[kind]
    sweep, totals = worker.sweep, packed(worker.memory, STORED[BUFFERED[type]])
    with worker.tiles_down() as (chunk, line, left, columns):
        with loop(0, columns, WIDTH) as column:
            totals.store(Step(column), job.constant(identity(kind, type), TYPES[type], WIDTH))
        bottom = sweep.depth.min((chunk + 1) * sweep.chunk)
        with loop(chunk * sweep.chunk, bottom, sweep.tile_rows) as top:
            rows = (bottom - top).min(sweep.tile_rows)
            worker.fetch_sources(line * sweep.depth + top, rows, left, columns)
            for sources, column in worker.bands(rows, columns, reader.size, (SQUARE, 4, 1)):
                terms = pairwise([reader(source, column) for source in sources], combine)
                totals.store(Step(column), combine(totals.load(Step(column)), terms))
        worker.fetch_targets(line, 1, left)
        target = Run(STORED[storage], worker.target(0) + chunk * sweep.chunk_stride, worker.target_stride)
        for step in steps(0, columns, target.contiguous):
            target.store(step, totals.load(Step(step.start)))
