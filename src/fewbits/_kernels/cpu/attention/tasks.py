"""The loops of attention, which call its routines.

The rows of a head of keys are its queries, each with every head of its group. A task is some of those rows. It takes
one tile of keys and values at a time, and passes each strip of its rows over as much of the tile as that may see.
"""

import math
from typing import Any, NamedTuple

from fewbits._kernels.cpu.attention.online_softmax import FACTOR, FIRST, LARGEST, MASK, STATE, STOP, Strip
from fewbits._kernels.cpu.attention.tiles import KEYS, LINE, SCORES_PITCH, Copy, Gather, Product, Tokens
from fewbits._kernels.cpu.elementwise.tiles import Reach
from fewbits._kernels.cpu.jit import functions
from fewbits._kernels.cpu.jit.codecs import FLOAT32
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear, lane_numbers, transpose
from fewbits._kernels.cpu.jit.simd import (
    F32,
    F64,
    I32,
    I64,
    Value,
    Variable,
    invoke,
    loop,
    only_if,
    provided,
    read,
    when,
)


class Arguments(NamedTuple):
    q: int
    q_scale: int
    k: int
    k_scale: int
    v: int
    v_scale: int
    mask: int
    lengths: int
    sinks: int
    result: int


class Buffers(NamedTuple):
    """The parts of a worker's scratch memory."""

    queries: int
    sums: int
    states: int
    scores: int
    kept: int
    staged: int
    keys: int
    values: int
    key_scales: int
    value_scales: int


class Operand(NamedTuple):
    data: Any  # a `Reach` for each of four axes
    copy: Any  # the routine that decodes it, or encodes it
    size: int = 1
    scale: Any = 0
    gather: Any = 0
    in_place: int = 0  # whether products read its tiles from the tensor


class Work(NamedTuple):
    tasks: int
    blocks: int  # the tasks of one head of keys
    task_rows: int
    strip_rows: int
    heads: int  # of keys
    group: int
    queries: int
    keys: int
    ahead: int  # how many keys after its own position a query sees
    behind: int  # and before
    q: Any
    k: Any
    v: Any
    result: Any
    sinks: Any
    mask: Any
    lengths: Any
    length_size: int
    transposes: int  # whether `score` takes keys as columns
    key_unit: int  # the keys that it takes at once
    score: Any
    weigh: Any
    blend: Any
    buffers: Any
    scratch: int


def _reach(reaches: Value, axis: int) -> Any:
    return read(Reach, reaches + axis * size_of(Reach))


def _locate(address: Value, reaches: Value, *indices: Value) -> Value:
    for axis, index in enumerate(indices):
        block, stride = _reach(reaches, axis)
        address += index // block * stride
    return address


def _copy(operand: Any, address: Value, place: tuple[Value, ...], rows: Value | int, tokens: Tokens) -> None:
    pitch, stride = (_reach(operand.data, axis).stride for axis in (2, 3))
    invoke(operand.copy, Copy(_locate(address, operand.data, *place), pitch, stride, rows, operand.size, *tokens))


def _gather(operand: Any, address: Value, place: tuple[Value, ...], tokens: Any, to: Any) -> None:
    block, stride = _reach(operand.scale, 2)
    invoke(operand.gather, Gather(_locate(address, operand.scale, *place), block, stride, place[2] % block, tokens, to))


def _pitch(operand: Any) -> Any:
    return (operand.size + WIDTH - 1 & -WIDTH) * 4


def kernel(address: Value) -> None:
    job, worker = read(Job, address), count("joined", address)
    work = read(Work, job.layout)
    with claims(address, worker, work.tasks) as number:
        _Task(work, address + JOB_SIZE, job.scratch + worker * work.scratch, number).run()


class _Task:
    def __init__(self, work: Any, arguments: Value, scratch: Value, number: Value) -> None:
        self.work, self.given, self.numbers = work, read(Arguments, arguments), arguments + size_of(Arguments)
        self.buffers: Any = Buffers(*[scratch + offset for offset in read(Buffers, work.buffers)])
        self.q, self.k, self.v = (read(Operand, each) for each in (work.q, work.k, work.v))
        self.batch, self.head = number // work.blocks // work.heads, number // work.blocks % work.heads
        self.top = (work.blocks - 1 - number % work.blocks) * work.task_rows  # the last rows see the most keys
        self.rows = (work.queries * work.group - self.top).min(work.task_rows)

    def state(self, row: Value | int) -> Value:
        return self.buffers.states + row * STATE

    def place(self, row: Value) -> tuple[Value, Value, Value]:
        row, group = row + self.top, self.work.group
        return self.batch, self.head * group + row % group, row // group

    def seen(self, row: Value | int, rows: Value) -> tuple[Value, Value]:
        """The first key that any of some rows may see, and the one after the last."""
        return (self.state(row) + FIRST).load(I64), (self.state(rows + row - 1) + STOP).load(I64)

    def run(self) -> None:
        work, buffers, given = self.work, self.buffers, self.given
        used = Variable(work.keys)
        for size, type in ((4, I32), (8, I64)):
            with only_if(work.length_size.equals(size)):
                length = _locate(given.lengths, work.lengths, self.batch).load(type)
                used.value = length.cast("sext", I64).max(0).min(work.keys)
        filled = (self.rows + work.strip_rows - 1) // work.strip_rows * work.strip_rows
        clear(buffers.queries + self.rows * _pitch(self.q), (filled - self.rows) * _pitch(self.q))
        clear(buffers.sums, filled * _pitch(self.v))
        clear(buffers.kept, filled.like(LINE))
        with loop(0, self.rows) as row:
            self.begin(row, used.value)
        first, stop = self.seen(0, self.rows)
        with loop(first & -KEYS, stop, KEYS) as tile:
            keys, values = self.fetch(tile, (stop - tile).min(KEYS))
            with loop(0, self.rows, work.strip_rows) as row:
                self.attend(row, tile, keys, values)
        with loop(0, self.rows) as row:
            self.finish(row)

    def begin(self, row: Value, used: Value) -> None:
        work, given, state, place = self.work, self.given, self.state(row), self.place(row)
        staged = self.buffers.staged
        _copy(self.q, given.q, place, 1, Tokens(self.buffers.queries + row * _pitch(self.q), 0, LINE))
        _gather(self.q, given.q_scale, place, 1, staged)
        (state + FACTOR).store(staged.load(F32) * self.numbers.load(F64).cast("fptrunc", F32))
        position = used - work.queries + place[2]
        (state + FIRST).store((position - work.behind).max(0))
        (state + STOP).store((position + work.ahead + 1).min(used))
        (state + MASK).store(_locate(given.mask, work.mask, *place))
        staged.store(row.constant(-math.inf, F32))
        with only_if(~given.sinks.equals(0)):
            _copy(read(Operand, work.sinks), given.sinks, place[1:2], 1, Tokens(staged, 0, LINE))
        sink = staged.load(F32).broadcast(WIDTH)
        largest = sink.max(functions.LEAST)
        (state + LARGEST).store(largest.lane(0))
        state.store((lane_numbers(row) > 0).select(0.0, functions.decay(sink - largest)))

    def fetch(self, tile: Value, length: Value) -> tuple[Tokens, Tokens]:
        """Decodes a tile's scales, and its keys and values unless they are read in place."""
        work, buffers, given, k, v = self.work, self.buffers, self.given, self.k, self.v
        place = self.batch, self.head, tile
        _gather(k, given.k_scale, place, length, buffers.key_scales)
        _gather(v, given.v_scale, place, length, buffers.value_scales)
        keys, values = Tokens(buffers.keys, _pitch(k), LINE), Tokens(buffers.values, LINE, KEYS * LINE)
        with provided(v.in_place.equals(0)):
            _copy(v, given.v, place, length, values)
        with when(work.transposes > 0) as (as_columns, as_rows):
            with as_columns, loop(0, length, WIDTH) as key:
                staged = keys._replace(address=buffers.staged)
                _copy(k, given.k, (*place[:2], tile + key), (length - key).min(WIDTH), staged)
                transpose(FLOAT32, staged[:2], (keys.address + key * keys.pitch, LINE), key.like(WIDTH), k.size)
            with as_rows, provided(k.in_place.equals(0)):
                _copy(k, given.k, place, length, keys)

        def chosen(operand: Any, address: Value, decoded: Tokens) -> Tokens:
            pitch, stride = (_reach(operand.data, axis).stride for axis in (2, 3))
            own = _locate(address, operand.data, *place), pitch, stride * WIDTH
            return Tokens(*[operand.in_place.equals(0).select(*pair) for pair in zip(decoded, own, strict=True)])

        return chosen(k, given.k, keys), chosen(v, given.v, values)

    def attend(self, row: Value, tile: Value, keys: Tokens, values: Tokens) -> None:
        work, buffers = self.work, self.buffers
        rows = (self.rows - row).min(work.strip_rows)
        first, stop = ((edge - tile).max(0).min(KEYS) for edge in self.seen(row, rows))
        with provided(first < stop):
            start, pitch = first & -work.key_unit, _pitch(self.q)
            queries, scores = (buffers.queries + row * pitch, pitch), (buffers.scores + start * 4, SCORES_PITCH)
            between = (work.transposes > 0).select(LINE, keys.pitch)
            right = Tokens(keys.address + start * keys.pitch, between, pitch * WIDTH)
            invoke(work.score, Product(*queries, *right, self.k.size, stop - start, *scores, 0))
            strip = Strip(
                rows=rows,
                states=self.state(row),
                scores=buffers.scores,
                tile=tile,
                start=first & -WIDTH,
                stop=stop,
                key_scales=buffers.key_scales,
                value_scales=buffers.value_scales,
                mask_stride=_reach(work.mask, 3).stride,
                cap=self.numbers + 8,
                kept=buffers.kept,
            )
            invoke(work.weigh, strip)
            weights, pitch = (buffers.scores + first * 4, SCORES_PITCH), _pitch(self.v)
            right = values._replace(address=values.address + first * values.pitch)
            sums = buffers.sums + row * pitch, pitch
            invoke(work.blend, Product(*weights, *right, stop - first, self.v.size, *sums, buffers.kept))

    def finish(self, row: Value) -> None:
        sums, total = self.buffers.sums + row * _pitch(self.v), self.state(row).load(F32, WIDTH).reduce(Value.__add__)
        with loop(0, _pitch(self.v), LINE) as offset:
            # The sign of a zero might tell how many keys without weight the strip took in.
            (sums + offset).store(total.equals(0).select(0.0, (sums + offset).load(F32, WIDTH) / total + 0.0))
        _copy(read(Operand, self.work.result), self.given.result, self.place(row), 1, Tokens(sums, 0, LINE))
