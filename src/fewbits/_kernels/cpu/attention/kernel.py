"""Flash attention with GQA: its plan, and the loops that call its microkernels. No length is compiled in.

The rows of a KV head are its queries, each with every query head of its GQA group. A task is some of those rows. It
takes one tile of the KV cache at a time, and passes each strip of its rows over as much of the tile as that may see.
In decode there are few rows, and the KV cache is dequantized in registers.
"""

import itertools
import math
import os
from collections import namedtuple
from typing import Any, NamedTuple

from fewbits._kernels.cpu.attention import microkernels
from fewbits._kernels.cpu.attention.microkernels import KEYS, LINE, SCORES_PITCH, STATE, Matmul, Tokens
from fewbits._kernels.cpu.elementwise.tiling import AxisStride, axis_stride
from fewbits._kernels.cpu.jit import arithmetic, host
from fewbits._kernels.cpu.jit.codecs import FLOAT32, STORED, require
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, Launch, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear, lane_numbers, transpose
from fewbits._kernels.cpu.jit.simd import F32, I32, I64, Value, Variable, invoke, loop, only_if, provided, read, when
from fewbits._kernels.problems import Access, Plan
from fewbits._kernels.problems.attention import LONGEST, Attention, Heads

DECODE_ROWS = 16
DECODE_STRIP, STRIP = 4, 6  # rows
TASK_ROWS = 192  # whose queries and sums stay in the L2 cache, beside a tile
ACCUMULATORS = 6 if host.LANES == 8 else 24  # steps that fit in the registers
WORKER_PRODUCTS = 1 << 18  # the least that repays a thread

# A call's tensors, and the parts of a worker's scratch memory.
Arguments = namedtuple("Arguments", "q q_scale k k_scale v v_scale mask lengths sinks result")
Scratch = namedtuple("Scratch", "queries sums states scores kept staged keys values key_scales value_scales")


class HeadTensor(NamedTuple):
    data: Any  # an `AxisStride` for each of four axes
    copy: Any  # the microkernel that loads its rows, or stores them
    size: int = 1
    scale: Any = 0
    gather: Any = 0
    in_place: int = 0  # whether microkernels read its tiles from the tensor


class AttentionParams(NamedTuple):
    tasks: int
    blocks: int  # the tasks of one KV head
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
    transposes: int  # whether `qk` takes keys as columns
    key_unit: int  # the keys that it takes at once
    qk: Any
    softmax: Any
    pv: Any
    buffers: Any
    scratch: int


def plan_attention(problem: Attention, batch_invariant: bool = False) -> Plan:
    (batch, _, queries, size), (_, heads, keys, v_size) = problem.q.shape, problem.v.shape
    rows = queries * problem.gqa_group
    is_decode = rows <= DECODE_ROWS
    transposes = batch_invariant or not is_decode
    strip = _even_share(rows, DECODE_STRIP) if is_decode else STRIP
    # No sum depends on which rows share a task, so there may be more tasks where there are more processors.
    blocks = -(-(1 if is_decode else 2) * (os.cpu_count() or 1) // (batch * heads))
    most_rows = min(max(rows // blocks, 1 if is_decode else 24), TASK_ROWS)
    task_rows = strip * _even_share(-(-rows // strip), most_rows // strip)
    blocks = -(-rows // task_rows)

    q = _head_tensor(problem.q, False)
    k, v = _head_tensor(problem.k, not transposes), _head_tensor(problem.v, is_decode)
    key_width, value_width = _width(strip, KEYS), _width(strip, v_size)
    if transposes:
        qk = deferred(microkernels.outer_products, "f32", strip, key_width, False)
    else:
        qk = deferred(microkernels.dot_products, problem.k.data.storage if k.in_place else "f32", strip)
    stored = problem.v.data.storage if v.in_place else "f32"
    pitch, v_pitch = (-(-each // WIDTH) * LINE for each in (size, v_size))
    sizes = Scratch(
        queries=task_rows * pitch,
        sums=task_rows * v_pitch,
        states=task_rows * STATE,
        scores=strip * SCORES_PITCH + LINE,
        kept=LINE,
        staged=WIDTH * pitch,
        keys=0 if k.in_place else KEYS * pitch,
        values=0 if v.in_place else KEYS * v_pitch,
        key_scales=4 * KEYS,
        value_scales=4 * KEYS,
    )
    *offsets, scratch = itertools.accumulate(sizes, initial=0)
    sinks, result = problem.sinks, problem.result
    params = AttentionParams(
        tasks=batch * heads * blocks,
        blocks=blocks,
        task_rows=task_rows,
        strip_rows=strip,
        kv_heads=heads,
        group=problem.gqa_group,
        queries=queries,
        keys=keys,
        ahead=0 if problem.causal else LONGEST,
        behind=(problem.window or LONGEST) - 1,
        q=q,
        k=k,
        v=v,
        result=HeadTensor(_strides(result), deferred(microkernels.store_row, result.storage), v_size),
        sinks=HeadTensor(_strides(sinks), deferred(microkernels.load_rows, sinks.storage)) if sinks else 0,
        mask=_strides(problem.mask),
        lengths=_strides(problem.lengths),
        length_size=problem.lengths.layout.dtype.itemsize if problem.lengths else 0,
        transposes=transposes,
        key_unit=key_width * WIDTH if transposes else WIDTH,
        qk=qk,
        softmax=deferred(microkernels.online_softmax, problem.mask and problem.mask.storage, problem.capped),
        pv=deferred(microkernels.outer_products, stored, strip, value_width, bool(v.in_place)),
        buffers=tuple(offsets),
        scratch=scratch,
    )
    products = batch * heads * (rows + 3) * (problem.window or keys) * (size + v_size)
    launch = Launch(deferred(kernel), [params], min(products // WORKER_PRODUCTS, params.tasks), scratch, 2)
    if batch_invariant:
        reason = "keys are always transposed, so that each score is summed in the same order"
    elif is_decode:
        reason = f"with {DECODE_ROWS} rows or fewer to a KV head (decode), the KV cache is read in place"
    else:
        reason = f"more than {DECODE_ROWS} rows to a KV head (prefill) repay dequantizing each tile of the KV cache"
    return Plan("cpu", "attention", {"rows": task_rows, "keys": KEYS}, reason, launch, launch.workspace)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


def _width(rows: int, columns: int) -> int:
    """The steps of an outer product."""
    return next(each for each in (4, 2, 1) if each * rows <= ACCUMULATORS and -(-columns // WIDTH) % each == 0)


def _strides(tensor: Access | None) -> tuple[int, ...]:
    axes = len(tensor.blocks) if tensor else 0
    return tuple(field for axis in range(4) for field in axis_stride(tensor if axis < axes else None, axis))


def _head_tensor(heads: Heads, in_registers: bool) -> HeadTensor:
    data, scale, size = heads.data, heads.scale, heads.shape[3]
    require(data.storage, ("f32", "f16", "bf16", "e4m3", "e5m2", "int8"), "attention")
    require(scale.storage if scale else "f32", ("f32", "uint8"), "attention")  # the latter is e8m0
    load = deferred(microkernels.load_rows, data.storage)
    gather = deferred(microkernels.gather, scale and scale.storage, STORED[data.storage].gain)
    in_place = in_registers and data.strides[3] == 1 and size % WIDTH == 0
    return HeadTensor(_strides(data), load, size, _strides(scale), gather, in_place)


def _stride(strides: Value, axis: int) -> Any:
    return read(AxisStride, strides + axis * size_of(AxisStride))


def _locate(address: Value, strides: Value, *indices: Value) -> Value:
    for axis, index in enumerate(indices):
        block, stride = _stride(strides, axis)
        address += index // block * stride
    return address


def _copy(operand: Any, address: Value, place: tuple[Value, ...], rows: Value | int, tokens: Tokens) -> None:
    pitch, stride = (_stride(operand.data, axis).stride for axis in (2, 3))
    start = _locate(address, operand.data, *place)
    invoke(operand.copy, microkernels.Copy(start, pitch, stride, rows, operand.size, *tokens))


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
        _Task(params, address + JOB_SIZE, job.scratch + worker * params.scratch, number).run()


class _Task:
    def __init__(self, params: Any, arguments: Value, scratch: Value, number: Value) -> None:
        self.params, self.given, self.numbers = params, read(Arguments, arguments), arguments + size_of(Arguments)
        self.buffers = Scratch(*[scratch + offset for offset in read(Scratch, params.buffers)])
        self.q, self.k, self.v = (read(HeadTensor, each) for each in (params.q, params.k, params.v))
        self.batch, self.head = number // params.blocks // params.kv_heads, number // params.blocks % params.kv_heads
        self.top = (params.blocks - 1 - number % params.blocks) * params.task_rows  # the last rows see the most keys
        self.rows = (params.queries * params.group - self.top).min(params.task_rows)

    def state(self, row: Value | int) -> Value:
        return self.buffers.states + row * STATE

    def place(self, row: Value) -> tuple[Value, Value, Value]:
        row, group = row + self.top, self.params.group
        return self.batch, self.head * group + row % group, row // group

    def seen(self, row: Value | int, rows: Value) -> tuple[Value, Value]:
        """The first key that any of some rows may see, and the one after the last."""
        first = (self.state(row) + microkernels.FIRST).load(I64)
        return first, (self.state(rows + row - 1) + microkernels.STOP).load(I64)

    def run(self) -> None:
        params, buffers, given = self.params, self.buffers, self.given
        used = Variable(params.keys)
        for size, type in ((4, I32), (8, I64)):
            with only_if(params.length_size.equals(size)):
                length = _locate(given.lengths, params.lengths, self.batch).load(type)
                used.value = length.cast("sext", I64).max(0).min(params.keys)
        filled = (self.rows + params.strip_rows - 1) // params.strip_rows * params.strip_rows
        clear(buffers.queries + self.rows * _pitch(self.q), (filled - self.rows) * _pitch(self.q))
        clear(buffers.sums, filled * _pitch(self.v))
        clear(buffers.kept, filled.like(LINE))
        with loop(0, self.rows) as row:
            self.begin(row, used.value)
        first, stop = self.seen(0, self.rows)
        with loop(first & -KEYS, stop, KEYS) as tile:
            keys, values = self.fetch(tile, (stop - tile).min(KEYS))
            with loop(0, self.rows, params.strip_rows) as row:
                self.attend(row, tile, keys, values)
        with loop(0, self.rows) as row:
            self.finish(row)

    def begin(self, row: Value, used: Value) -> None:
        params, given, state, place = self.params, self.given, self.state(row), self.place(row)
        staged = self.buffers.staged
        _copy(self.q, given.q, place, 1, Tokens(self.buffers.queries + row * _pitch(self.q), 0, LINE))
        _gather(self.q, given.q_scale, place, 1, staged)
        (state + microkernels.FACTOR).store(staged.load(F32) * self.numbers.load_number().cast("fptrunc", F32))
        position = used - params.queries + place[2]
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

    def fetch(self, tile: Value, length: Value) -> tuple[Tokens, Tokens]:
        """Loads a KV tile's scales, and its keys and values unless they are read in place."""
        params, buffers, given, k, v = self.params, self.buffers, self.given, self.k, self.v
        place = self.batch, self.head, tile
        _gather(k, given.k_scale, place, length, buffers.key_scales)
        _gather(v, given.v_scale, place, length, buffers.value_scales)
        keys, values = Tokens(buffers.keys, _pitch(k), LINE), Tokens(buffers.values, LINE, KEYS * LINE)
        with provided(v.in_place.equals(0)):
            _copy(v, given.v, place, length, values)
        with when(params.transposes > 0) as (as_columns, as_rows):
            with as_columns, loop(0, length, WIDTH) as key:
                staged = keys._replace(address=buffers.staged)
                _copy(k, given.k, (*place[:2], tile + key), (length - key).min(WIDTH), staged)
                transpose(FLOAT32, staged[:2], (keys.address + key * keys.pitch, LINE), key.like(WIDTH), k.size)
            with as_rows, provided(k.in_place.equals(0)):
                _copy(k, given.k, place, length, keys)

        def chosen(operand: Any, address: Value, loaded: Tokens) -> Tokens:
            pitch, stride = (_stride(operand.data, axis).stride for axis in (2, 3))
            own = _locate(address, operand.data, *place), pitch, stride * WIDTH
            return Tokens(*[operand.in_place.equals(0).select(*pair) for pair in zip(loaded, own, strict=True)])

        return chosen(k, given.k, keys), chosen(v, given.v, values)

    def attend(self, row: Value, tile: Value, keys: Tokens, values: Tokens) -> None:
        params, buffers = self.params, self.buffers
        rows = (self.rows - row).min(params.strip_rows)
        first, stop = ((edge - tile).max(0).min(KEYS) for edge in self.seen(row, rows))
        with provided(first < stop):
            start, pitch = first & -params.key_unit, _pitch(self.q)
            queries, scores = (buffers.queries + row * pitch, pitch), (buffers.scores + start * 4, SCORES_PITCH)
            between = (params.transposes > 0).select(LINE, keys.pitch)
            right = Tokens(keys.address + start * keys.pitch, between, pitch * WIDTH)
            invoke(params.qk, Matmul(*queries, *right, self.k.size, stop - start, *scores, 0))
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
            weights, pitch = (buffers.scores + first * 4, SCORES_PITCH), _pitch(self.v)
            right = values._replace(address=values.address + first * values.pitch)
            sums = buffers.sums + row * pitch, pitch
            invoke(params.pv, Matmul(*weights, *right, stop - first, self.v.size, *sums, buffers.kept))

    def finish(self, row: Value) -> None:
        sums, total = self.buffers.sums + row * _pitch(self.v), self.state(row).load(F32, WIDTH).reduce(Value.__add__)
        with loop(0, _pitch(self.v), LINE) as offset:
            # The sign of a zero might tell how many keys without weight the strip took in.
            (sums + offset).store(total.equals(0).select(0.0, (sums + offset).load(F32, WIDTH) / total + 0.0))
        _copy(read(HeadTensor, self.params.result), self.given.result, self.place(row), 1, Tokens(sums, 0, LINE))
