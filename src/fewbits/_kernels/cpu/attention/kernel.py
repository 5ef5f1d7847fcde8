"""Flash attention with GQA: the loops that call its microkernels. No length is compiled in.

The rows of a KV head are its queries, each with every query head of its GQA group. A task is some of those rows. It
takes one tile of the KV cache at a time, and passes each strip of its rows over as much of the tile as that may see.
In decode there are few rows, and the KV cache is dequantized in registers. Keys are reached in *runs* that one page
holds, and without pages all are one run.
"""

import math
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fewbits._kernels.cpu.attention import microkernels
from fewbits._kernels.cpu.attention.microkernels import KEYS, LINE, SCORES_PITCH, STATE, Matmul, Tokens
from fewbits._kernels.cpu.elementwise.tiling import AxisStride
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import FLOAT32
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear, lane_numbers, transpose
from fewbits._kernels.cpu.jit.simd import F32, I32, I64, Value, Variable, invoke, loop, only_if, provided, read, when
from fewbits._kernels.problems.attention import SLOTS

# A call's tensors, and the parts of a worker's scratch memory.
Arguments = namedtuple("Arguments", (*SLOTS._fields, "result", "lse"))  # type: ignore[misc]
Scratch = namedtuple("Scratch", "queries sums states scores kept ones staged keys values key_scales value_scales")


class HeadTensor(NamedTuple):
    data: Any  # an `AxisStride` for each of four axes
    copy: Any  # the microkernel that loads its rows, or stores them
    size: int = 1
    scale: Any = 0
    gather: Any = 0
    in_place: int = 0  # whether microkernels read its tiles from the tensor


class AttentionParams(NamedTuple):
    tasks: int
    blocks: int  # the tasks of one KV head. With pages they are of all requests, and some are empty
    least_rows: int  # that a request has for each KV head, if it is for this launch
    most_rows: int
    requests: int  # 0 without pages
    page: int
    task_rows: int
    strip_rows: int
    kv_heads: int
    group: int  # the query heads that share one, under GQA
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
    query_lengths: Any
    query_length_size: int
    table: Any
    starts: Any
    lse: Any
    transposes: int  # whether `qk` takes keys as columns
    key_unit: int  # the keys that it takes at once
    qk: Any
    softmax: Any
    pv: Any
    buffers: Any
    scratch: int


def _stride(strides: Value, axis: int) -> Any:
    return read(AxisStride, strides + axis * size_of(AxisStride))


def _locate(address: Value, strides: Value, *indices: Value) -> Value:
    for axis, index in enumerate(indices):
        block, stride = _stride(strides, axis)
        address += index // block * stride
    return address


def _copy(operand: Any, address: Value, place: Any, rows: Value | int, tokens: Tokens, ahead: Value | int = 0) -> None:
    pitch, stride = (_stride(operand.data, axis).stride for axis in (2, 3))
    start = _locate(address, operand.data, *place)
    invoke(operand.copy, microkernels.Copy(start, pitch, stride, rows, operand.size, *tokens, ahead))


def _count(address: Value, strides: Value, size: Value, index: Value, most: Value) -> Value:
    """An entry of a tensor of integers of that size, which may be absent."""
    count = Variable(most)
    for each, type in ((4, I32), (8, I64)):
        with only_if(size.equals(each)):
            count.value = _locate(address, strides, index).load(type).cast("sext", I64).max(0).min(most)
    return count.value


def _gather(operand: Any, address: Value, place: tuple[Value, ...], tokens: Any, to: Any) -> None:
    block, stride = _stride(operand.scale, 2)
    start = _locate(address, operand.scale, *place)
    invoke(operand.gather, microkernels.Gather(start, block, stride, place[2] % block, tokens, to))


def _pitch(operand: Any) -> Any:
    return (operand.size + WIDTH - 1 & -WIDTH) * 4


def kernel(address: Value) -> None:
    job, worker = read(Job, address), count("joined", address)
    params = read(AttentionParams, job.layout)
    with claims(address, worker, params.tasks) as number:
        task = _Task(params, address + JOB_SIZE, job.scratch + worker * params.scratch, number)
        with provided(task.rows > 0):
            task.run()


class KeyRun(NamedTuple):
    key: Value  # its first, counted from the tile's
    length: Value
    place: tuple[Value, ...]  # in k and v
    later: tuple[Value, ...]  # the place of what to prefetch

    def ahead(self, operand: Any) -> Value:
        return _locate(self.key.like(0), operand.data, *self.later) - _locate(
            self.key.like(0), operand.data, *self.place
        )

    def in_place(self, operand: Any, address: Value) -> Tokens:
        pitch, stride = (_stride(operand.data, axis).stride for axis in (2, 3))
        return Tokens(_locate(address, operand.data, *self.place), pitch, stride * WIDTH)


class _Task:
    def __init__(self, params: Any, arguments: Value, scratch: Value, number: Value) -> None:
        self.params, self.given, self.numbers = params, read(Arguments, arguments), arguments + size_of(Arguments)
        self.buffers = Scratch(*[scratch + offset for offset in read(Scratch, params.buffers)])
        self.q, self.k, self.v = (read(HeadTensor, each) for each in (params.q, params.k, params.v))
        self.head = number // params.blocks % params.kv_heads
        block = params.blocks - 1 - number % params.blocks  # the last rows see the most keys
        found = [
            Variable(each)
            for each in (number // params.blocks // params.kv_heads, block, block.like(0), params.queries)
        ]
        with provided(params.requests > 0):
            for variable, value in zip(found, self.find_request(block), strict=True):
                variable.value = value
        self.batch, block, self.first_query, queries = (each.value for each in found)
        self.top, rows = block * params.task_rows, queries * params.group
        is_taken = (rows >= params.least_rows) & (rows <= params.most_rows) & (block >= 0)
        self.rows = is_taken.select((rows - self.top).min(params.task_rows), rows.like(0))
        self.queries = _count(
            self.given.query_lengths, params.query_lengths, params.query_length_size, self.batch, queries
        )
        self.used_rows = (self.queries * params.group - self.top).min(self.rows)

    def find_request(self, block: Value) -> tuple[Value, Value, Value, Value]:
        """Its number, the block within it, its first query and their count. Each request has a block to spare."""
        params = self.params

        def start(request: Value) -> Value:
            return _locate(self.given.starts, params.starts, request).load(I32).cast("sext", I64)

        def first_block(request: Value) -> Value:
            return start(request) * params.group // params.task_rows + request

        low, span = Variable(block.like(0)), Variable(params.requests)
        with loop(1, span, 0):
            middle = low.value + span.value // 2
            low.value = (first_block(middle) <= block).select(middle, low.value)
            span.value -= span.value // 2
        return low.value, block - first_block(low.value), start(low.value), start(low.value + 1) - start(low.value)

    def state(self, row: Value | int) -> Value:
        return self.buffers.states + row * STATE

    def place(self, row: Value) -> tuple[Value, Value, Value]:
        row, group = row + self.top, self.params.group
        return self.batch, self.head * group + row % group, self.first_query + row // group

    def seen(self, row: Value | int, rows: Value) -> tuple[Value, Value]:
        """The first key that any of some rows may see, and the one after the last."""
        first = (self.state(row) + microkernels.FIRST).load(I64)
        return first, (self.state(rows + row - 1) + microkernels.STOP).load(I64)

    def key_place(self, key: Value) -> tuple[Value, Value, Value]:
        params, page, token = self.params, Variable(self.batch), Variable(key)
        with provided(params.requests > 0):
            page.value = (
                _locate(self.given.table, params.table, self.batch, key // params.page).load(I32).cast("sext", I64)
            )
            token.value = key % params.page
        return page.value, self.head, token.value

    @contextmanager
    def runs(self, tile: Value, start: Value, stop: Value) -> Iterator[KeyRun]:
        """Of a tile's keys from `start` to `stop`, less those that the task does not see, whose pages may be gone."""
        key = Variable(start.max(self.first_key - tile))
        with loop(0, left := Variable(stop - key.value), 0):
            place = self.key_place(tile + key.value)
            length = left.value.min(self.params.page - place[2])
            yield KeyRun(key.value, length, place, self.key_place((tile + key.value + KEYS).min(self.stop_key - 1)))
            key.value += length
            left.value -= length

    def run(self) -> None:
        params, buffers = self.params, self.buffers
        used = _count(self.given.lengths, params.lengths, params.length_size, self.batch, params.keys)
        filled = (self.rows + params.strip_rows - 1) // params.strip_rows * params.strip_rows
        clear(buffers.queries + self.rows * _pitch(self.q), (filled - self.rows) * _pitch(self.q))
        clear(buffers.sums, filled * _pitch(self.v))
        clear(buffers.kept, filled.like(LINE))
        buffers.ones.store(filled.constant(1, F32, WIDTH))
        with loop(0, self.rows) as row:
            self.begin(row, used)
        with provided(self.used_rows > 0):
            self.first_key, self.stop_key = self.seen(0, self.used_rows)
            with loop(self.first_key & -KEYS, self.stop_key, KEYS) as tile:
                self.fetch(tile, (self.stop_key - tile).min(KEYS))
                with loop(0, self.used_rows, params.strip_rows) as row:
                    self.attend(row, tile)
        with loop(0, self.rows) as row:
            self.finish(row)

    def begin(self, row: Value, used: Value) -> None:
        params, given, state, place = self.params, self.given, self.state(row), self.place(row)
        staged = self.buffers.staged
        _copy(self.q, given.q, place, 1, Tokens(self.buffers.queries + row * _pitch(self.q), 0, LINE))
        _gather(self.q, given.q_scale, place, 1, staged)
        (state + microkernels.FACTOR).store(staged.load(F32) * self.numbers.load_number().cast("fptrunc", F32))
        position = used - self.queries + place[2] - self.first_query
        (state + microkernels.FIRST).store((position - params.behind).max(0))
        (state + microkernels.STOP).store((position + params.ahead + 1).min(used))
        (state + microkernels.MASK).store(_locate(given.mask, params.mask, *place))
        staged.store(row.constant(-math.inf, F32))
        with only_if(~given.sinks.equals(0)):
            _copy(read(HeadTensor, params.sinks), given.sinks, place[1:2], 1, Tokens(staged, 0, LINE))
        sink = staged.load(F32).broadcast(WIDTH)
        largest = sink.max(arithmetic.LEAST)
        (state + microkernels.LARGEST).store(largest.lane(0))
        state.store((lane_numbers(row) > 0).select(0.0, arithmetic.decay(sink - largest)))

    def fetch(self, tile: Value, length: Value) -> None:
        """Loads a KV tile's scales, and its keys and values unless they are read in place."""
        buffers, given, k, v, pitch = self.buffers, self.given, self.k, self.v, _pitch(self.k)
        with self.runs(tile, tile.like(0), length) as run:
            _gather(k, given.k_scale, run.place, run.length, buffers.key_scales + run.key * 4)
            _gather(v, given.v_scale, run.place, run.length, buffers.value_scales + run.key * 4)
            with provided(v.in_place.equals(0)):
                values = Tokens(buffers.values + run.key * LINE, LINE, KEYS * LINE)
                _copy(v, given.v, run.place, run.length, values, run.ahead(v))
            with provided((k.in_place | self.params.transposes).equals(0)):
                _copy(
                    k, given.k, run.place, run.length, Tokens(buffers.keys + run.key * pitch, pitch, LINE), run.ahead(k)
                )
        with provided(self.params.transposes > 0), loop(0, length, WIDTH) as key:
            with self.runs(tile, key, length.min(key + WIDTH)) as run:
                staged = Tokens(buffers.staged + (run.key - key) * pitch, pitch, LINE)
                _copy(k, given.k, run.place, run.length, staged, run.ahead(k))
            transpose(FLOAT32, (buffers.staged, pitch), (buffers.keys + key * pitch, LINE), key.like(WIDTH), k.size)

    def score(self, row: Value, tile: Value, first: Value, stop: Value) -> None:
        params, buffers, pitch = self.params, self.buffers, _pitch(self.q)

        def multiply(start: Value, keys: Tokens, count: Value, ahead: Value | int) -> None:
            queries, scores = (buffers.queries + row * pitch, pitch), (buffers.scores + start * 4, SCORES_PITCH)
            invoke(params.qk, Matmul(*queries, *keys, self.k.size, count, *scores, 0, ahead))

        with when(self.k.in_place.equals(0)) as (loaded, in_place):
            with loaded:
                start, between = first & -params.key_unit, (params.transposes > 0).select(LINE, pitch)
                multiply(start, Tokens(buffers.keys + start * pitch, between, pitch * WIDTH), stop - start, 0)
            with in_place, self.runs(tile, first, stop) as run:
                multiply(run.key, run.in_place(self.k, self.given.k), run.length, run.ahead(self.k))

    def add_values(self, row: Value, tile: Value, first: Value, stop: Value) -> None:
        buffers, pitch = self.buffers, _pitch(self.v)

        def multiply(start: Value, values: Tokens, count: Value, ahead: Value | int) -> None:
            weights, sums = (buffers.scores + start * 4, SCORES_PITCH), (buffers.sums + row * pitch, pitch)
            kept = start.equals(first).select(buffers.kept, buffers.ones)
            invoke(self.params.pv, Matmul(*weights, *values, count, self.v.size, *sums, kept, ahead))

        with when(self.v.in_place.equals(0)) as (loaded, in_place):
            with loaded:
                multiply(first, Tokens(buffers.values + first * LINE, LINE, KEYS * LINE), stop - first, 0)
            with in_place, self.runs(tile, first, stop) as run:
                multiply(run.key, run.in_place(self.v, self.given.v), run.length, run.ahead(self.v))

    def attend(self, row: Value, tile: Value) -> None:
        params, buffers = self.params, self.buffers
        rows = (self.used_rows - row).min(params.strip_rows)
        first, stop = ((edge - tile).max(0).min(KEYS) for edge in self.seen(row, rows))
        with provided(first < stop):
            self.score(row, tile, first, stop)
            strip = microkernels.Strip(
                rows=rows,
                states=self.state(row),
                scores=buffers.scores,
                tile=tile,
                start=first & -WIDTH,
                stop=stop,
                key_scales=buffers.key_scales,
                value_scales=buffers.value_scales,
                mask_stride=_stride(params.mask, 3).stride,
                cap=self.numbers + 8,
                kept=buffers.kept,
            )
            invoke(params.softmax, strip)
            self.add_values(row, tile, first, stop)

    def finish(self, row: Value) -> None:
        sums, total = self.buffers.sums + row * _pitch(self.v), self.state(row).load(F32, WIDTH).reduce(Value.__add__)
        with only_if(~self.given.lse.equals(0)):
            lse = arithmetic.log(total.broadcast(WIDTH)).lane(0) + (self.state(row) + microkernels.LARGEST).load(F32)
            _locate(self.given.lse, self.params.lse, *self.place(row)).store(lse)
        with loop(0, _pitch(self.v), LINE) as offset:
            # The sign of a zero might tell how many keys without weight the strip took in.
            is_empty = total.equals(0) | (row >= self.used_rows)
            (sums + offset).store(is_empty.select(0.0, (sums + offset).load(F32, WIDTH) / total + 0.0))
        _copy(read(HeadTensor, self.params.result), self.given.result, self.place(row), 1, Tokens(sums, 0, LINE))
