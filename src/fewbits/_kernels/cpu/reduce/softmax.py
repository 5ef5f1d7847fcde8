"""The kernels for a `Softmax`.

Rows that fit in the cache keep their exponentials there. So do short columns. The others are read twice.
"""

import math
from typing import Any

from fewbits._kernels.cpu.jit.arithmetic import LEAST, decay
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH, Run, Step, packed, pairwise, steps
from fewbits._kernels.cpu.jit.simd import F32, F64, Value, Variable, loop, provided
from fewbits._kernels.cpu.reduce.tiles import FEW, TILE_ROWS, Reader, Worker, cut, find_axes, scratch_for
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.reduce import Softmax

HELD = 1 << 18  # the longest row that is read once
CHUNK = 4096  # of a longer one
_SUMMED = 1024  # terms that are added in float32. Those sums are added in float64
_LARGEST, _FACTOR, _WEIGHTS = 0, 4 * TILE_ROWS, 8 * TILE_ROWS  # where a tile of rows keeps each


def plan_softmax(problem: Softmax, batch_invariant: bool = False) -> Plan:
    axes = find_axes(problem.logits, problem.reduced, batch_invariant)
    size = problem.logits.shape[problem.axis]
    reader, sweep = cut(axes, HELD if size <= HELD else CHUNK, splits=False)
    own, targets = _WEIGHTS + 4 * sweep.tile_rows * (sweep.tile_columns + WIDTH), axes.kept
    if not axes.is_along:
        kernel, name, reason = _few if size <= FEW else _down, "softmax_columns", "vectors run along a kept axis"
        own, targets = 16 * sweep.tile_columns + 4 * FEW * WIDTH, axes.kept + axes.reduced
    elif size <= HELD:
        kernel, name, reason = _held, "softmax_rows", "a row's exponentials stay in the cache"
    else:
        kernel, name, reason = _long, "softmax_long_rows", f"rows of more than {HELD} are read twice"
    sweep = sweep._replace(target=axes.target(problem.target, targets), scratch=scratch_for(sweep, own))
    target: Any = problem.logits.tensors[problem.target]
    workers = sweep.tiles // sweep.tiles_per_task
    launch = Launch(deferred(kernel, reader, target.storage), [sweep], workers, sweep.scratch, problem.logits.numbers)
    return Plan("cpu", name, {"rows": sweep.tile_rows, "columns": sweep.tile_columns}, reason, launch, launch.workspace)


def _last_step(reader: Reader, source: Value, length: Value) -> Value:
    """The logits after a row's whole steps, of which there must be some."""
    logits = reader(source, length & -WIDTH)
    return Step(length & -WIDTH, length % WIDTH).masked(logits, logits.like(-math.inf))


def _largest(reader: Reader, source: Value, length: Value, least: Value) -> Value:
    """It misses any NaN, whose exponential shows it."""
    largest = Variable(least.broadcast(WIDTH))
    with loop(0, length & -2 * WIDTH, 2 * WIDTH) as column:
        largest.value = largest.value.max(reader(source, column).max(reader(source, column + WIDTH)))
    with provided((length & WIDTH) > 0):
        largest.value = largest.value.max(reader(source, length & -2 * WIDTH))
    with provided(length % WIDTH > 0):
        largest.value = largest.value.max(_last_step(reader, source, length))
    return largest.value.reduce(Value.max)


def _weigh(reader: Reader, source: Value, length: Value, largest: Value, weights: Run, ahead: Value) -> Value:
    """Stores the exponentials, and gives their sum as float64."""
    total, rest = Variable(source.constant(0, F64)), Variable(source.constant(0, F32, WIDTH))
    whole = length & -WIDTH
    with provided(whole < length):
        rest.value = decay(_last_step(reader, source, length) - largest)
        weights.store(Step(whole), rest.value)
    with loop(0, length, _SUMMED) as first:
        with loop(first, whole.min(first + _SUMMED), WIDTH) as column:
            (source + ahead + column * reader.size).prefetch()
            values = decay(reader(source, column) - largest)
            weights.store(Step(column), values)
            rest.value += values
        total.value += rest.value.reduce(Value.__add__).cast("fpext", F64)
        rest.value = rest.value.like(0)
    return total.value


def _reciprocal(total: Value) -> Value:
    """A sum of 0 is that of nothing but -infinity. Its weights become NaN, as 0 times infinity."""
    return (total.like(1.0) / total).cast("fptrunc", F32)


def _held(reader: Reader, storage: str, job: Value) -> None:
    """Each loop takes all of a tile's rows, so that short ones do not wait for their own results."""
    worker = Worker(job)
    length = worker.sweep.length

    def weights(row: Value) -> Run:
        return packed(worker.memory + _WEIGHTS + row * (length + WIDTH - 1 & -WIDTH) * 4)

    with worker.tiles_along() as (_, top, rows):
        worker.fetch_sources(top, rows, 0, length)
        worker.fetch_targets(top, rows, 0)
        with loop(0, rows) as row:
            largest = _largest(reader, worker.source(row), length, job.constant(LEAST, F32))
            (worker.memory + _LARGEST + row * 4).store(largest)
        with loop(0, rows) as row:
            largest = (worker.memory + _LARGEST + row * 4).load(F32)
            total = _weigh(reader, worker.source(row), length, largest, weights(row), rows * length * reader.size)
            (worker.memory + _FACTOR + row * 4).store(_reciprocal(total))
        with loop(0, rows) as row:
            target = Run(STORED[storage], worker.target(row), worker.target_stride)
            factor = (worker.memory + _FACTOR + row * 4).load(F32)
            for step in steps(0, length, target.contiguous):
                target.store(step, weights(row).load(Step(step.start)) * factor)


def _long(reader: Reader, storage: str, job: Value) -> None:
    worker = Worker(job)
    with worker.tiles_along() as (_, row, _):
        largest, total = Variable(job.constant(LEAST, F32)), Variable(job.constant(0, F64))
        with loop(0, worker.sweep.length, CHUNK) as first:
            length, before = (worker.sweep.length - first).min(CHUNK), largest.value
            worker.fetch_sources(row, 1, first, length)
            largest.value = _largest(reader, worker.source(0), length, before)
            kept = decay((before - largest.value).broadcast(WIDTH)).lane(0).cast("fpext", F64)
            ahead = job.like(CHUNK * reader.size)
            added = _weigh(reader, worker.source(0), length, largest.value, packed(worker.memory), ahead)
            total.value = total.value * kept + added
        factor = _reciprocal(total.value)
        with loop(0, worker.sweep.length, CHUNK) as first:
            length = (worker.sweep.length - first).min(CHUNK)
            worker.fetch_sources(row, 1, first, length)
            worker.fetch_targets(row, 1, first)
            source, target = worker.source(0), Run(STORED[storage], worker.target(0), worker.target_stride)
            for step in steps(0, length, target.contiguous):
                target.store(step, decay(reader(source, step.start) - largest.value) * factor)


def _few(reader: Reader, storage: str, job: Value) -> None:
    worker = Worker(job)
    depth, held, stride = worker.sweep.depth, packed(worker.memory), worker.target_stride
    with worker.tiles_down() as (_, line, left, columns):
        worker.fetch_sources(line * depth, depth, left, columns)
        worker.fetch_targets(line * depth, depth, left)
        for step in steps(0, columns, stride.equals(STORED[storage].size)):
            largest, total = (Variable(job.constant(each, F32, WIDTH)) for each in (LEAST, 0))
            with loop(0, depth) as row:
                logits = reader(worker.source(row), step.start)
                held.store(Step(row * WIDTH), logits)
                largest.value = largest.value.max(logits)
            with loop(0, depth * WIDTH, WIDTH) as place:
                weights = decay(held.load(Step(place)) - largest.value)
                held.store(Step(place), weights)
                total.value += weights
            factor = total.value.like(1.0) / total.value
            with loop(0, depth) as row:
                Run(STORED[storage], worker.target(row), stride).store(step, held.load(Step(row * WIDTH)) * factor)


def _down(reader: Reader, storage: str, job: Value) -> None:
    worker = Worker(job)
    sweep = worker.sweep
    maxima, factors = packed(worker.memory), packed(worker.memory + sweep.tile_columns * 4)
    totals = packed(worker.memory + sweep.tile_columns * 8, STORED["f64"])
    with worker.tiles_down() as (_, line, left, columns):
        with loop(0, columns, WIDTH) as column:
            maxima.store(Step(column), job.constant(LEAST, F32, WIDTH))
            totals.store(Step(column), job.constant(0, F64, WIDTH))
        with loop(0, sweep.depth, sweep.tile_rows) as top:
            rows = (sweep.depth - top).min(sweep.tile_rows)
            worker.fetch_sources(line * sweep.depth + top, rows, left, columns)
            for sources, column in worker.bands(rows, columns, reader.size, (SQUARE, 1)):
                logits, before = [reader(source, column) for source in sources], maxima.load(Step(column))
                largest = before.max(pairwise(logits, Value.max))
                added = pairwise([decay(each - largest) for each in logits], Value.__add__).cast("fpext", F64)
                kept = decay(before - largest).cast("fpext", F64)
                maxima.store(Step(column), largest)
                totals.store(Step(column), added.plus_product(totals.load(Step(column)), kept))
        with loop(0, columns, WIDTH) as column:
            factors.store(Step(column), _reciprocal(totals.load(Step(column))))
        with loop(0, sweep.depth, sweep.tile_rows) as top:
            rows = (sweep.depth - top).min(sweep.tile_rows)
            worker.fetch_sources(line * sweep.depth + top, rows, left, columns)
            worker.fetch_targets(line * sweep.depth + top, rows, left)
            with loop(0, rows) as row:
                source, target = worker.source(row), Run(STORED[storage], worker.target(row), worker.target_stride)
                for step in steps(0, columns, target.contiguous):
                    whole = Step(step.start)
                    target.store(step, decay(reader(source, step.start) - maxima.load(whole)) * factors.load(whole))
