"""Normalising and rotating the heads of new tokens, and appending their keys and values to a KV cache.

A task is a token. Each head passes through scratch memory in float32, and is rounded once.
"""

from collections import namedtuple
from typing import Any, NamedTuple

from fewbits._ir import STORAGES
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import FLOAT32, STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, Launch, claims, count
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, packed, steps
from fewbits._kernels.cpu.jit.simd import F32, I64, Value, Variable, loop, provided, read
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.fused import CacheWrite

WORKER_ELEMENTS = 1 << 15  # the least that repay a thread

# A call's tensors: their places among its arguments, their storages, or their addresses.
Tensors = namedtuple("Tensors", "q k v queries keys values position q_norm k_norm cos sin")


class CacheWriteParams(NamedTuple):
    rows: int
    tokens: int  # of each sequence
    heads: int
    kv_heads: int
    capacity: int
    size: int
    pitches: Any  # the elements between the rows of q, of k and of v
    pairs: int  # that are rotated
    is_wide: int  # whether the tables have a column for each member of a pair
    batch_stride: int  # of the tables, in elements
    token_stride: int
    places: Any
    eps: Any  # the place of each norm's
    scratch: int


def plan_cache_write(problem: CacheWrite, batch_invariant: bool) -> Plan:
    new, rope = problem.new, problem.new.rope
    layouts: Any = new.layouts
    (batch, kv_heads, capacity, size), (rows, columns) = layouts[new.keys].shape, layouts[new.q].shape
    norms, tables = [each.weight for each in new.norms] or (None, None), rope[:2] if rope else (None, None)
    places = Tensors(new.q, new.k, new.v, problem.result, new.keys, new.values, new.position, *norms, *tables)
    storages = tuple(None if each is None else STORAGES[layouts[each].dtype] for each in places)
    params = CacheWriteParams(
        rows=rows,
        tokens=rows // batch,
        heads=columns // size,
        kv_heads=kv_heads,
        capacity=capacity,
        size=size,
        pitches=tuple(layouts[each].strides[0] for each in places[:3]),
        pairs=rope.width // 2 if rope else 0,
        is_wide=layouts[rope.cos].shape[2] == rope.width if rope else 0,
        batch_stride=layouts[rope.cos].strides[0] if rope else 0,
        token_stride=layouts[rope.cos].strides[1] if rope else 0,
        places=tuple(each or 0 for each in places),
        eps=tuple(len(layouts) + each.eps for each in new.norms),
        scratch=4 * (size + -size % WIDTH),
    )
    kernel = deferred(_kernel, storages, tuple(each.offset for each in new.norms), rope and rope.interleaved)
    launch = Launch(kernel, [params], rows * columns // WORKER_ELEMENTS, params.scratch, len(new.norms))
    return Plan("cpu", "cache_write", {"tokens": 1}, "a task is a token", launch, launch.workspace)


def _kernel(storages: tuple[Any, ...], offsets: tuple[float, ...], interleaved: bool | None, address: Value) -> None:
    job, worker, arguments = read(Job, address), count("joined", address), address + JOB_SIZE
    params, codecs = read(CacheWriteParams, job.layout), Tensors(*[each and STORED[each] for each in storages])
    given = Tensors(*[(arguments + place * 8).load(I64) for place in read(Tensors, params.places)])
    head, size, whole = packed(job.scratch + worker * params.scratch), params.size, worker >= 0

    def normalize(which: int) -> None:
        squares, weight = Variable(address.constant(0, F32, WIDTH)), packed(given[7 + which], codecs[7 + which])
        with loop(0, size, WIDTH) as column:
            squares.value = squares.value.plus_product(*[head.load(Step(column))] * 2)
        eps = (arguments + (params.eps + 8 * which).load(I64) * 8).load_number().cast("fptrunc", F32)
        factor = arithmetic.rsqrt(
            (squares.value.reduce(Value.__add__) / size.cast("sitofp", F32) + eps).broadcast(WIDTH)
        )
        for step in steps(0, size, whole):
            head.store(Step(step.start), head.load(Step(step.start)) * factor * (weight.load(step) + offsets[which]))

    def members(start: Value, codec: Any, is_wide: Value) -> list[Run]:
        """Of each pair. Where a table is not wide, they are the same."""
        gap = is_wide.select(codec.size if interleaved else params.pairs * codec.size, size.like(0))
        stride = is_wide.select(2 * codec.size, size.like(codec.size)) if interleaved else size.like(codec.size)
        return [Run(codec, each, stride) for each in (start, start + gap)]

    def rotate(angles: Value) -> None:
        own = members(head.address, FLOAT32, whole)
        cos, sin = (members(given[i] + angles * codecs[i].size, codecs[i], params.is_wide > 0) for i in (9, 10))
        for step in steps(0, params.pairs, ~whole if interleaved else whole):
            a, b = (each.load(step) for each in own)
            own[0].store(step, a * cos[0].load(step) - b * sin[0].load(step))
            own[1].store(step, b * cos[1].load(step) + a * sin[1].load(step))

    with claims(address, worker, params.rows) as row:
        batch, token = row // params.tokens, row % params.tokens
        position = given.position.load(I64) + token
        for which in range(3):
            heads, source, to = params.kv_heads if which else params.heads, codecs[which], codecs[3 + which]
            start = given[which] + row * (params.pitches + 8 * which).load(I64) * source.size
            fits = (position >= 0) & (position < params.capacity) if which else whole
            with provided(fits), loop(0, heads) as number:
                place = (batch * heads + number) * params.capacity + position if which else row * heads + number
                for step in steps(0, size, whole):
                    head.store(Step(step.start), packed(start + number * size * source.size, source).load(step))
                if which < len(offsets):
                    normalize(which)
                if which < 2 and interleaved is not None:
                    rotate(batch * params.batch_stride + token * params.token_stride)
                for step in steps(0, size, whole):
                    packed(given[3 + which] + place * size * to.size, to).store(step, head.load(Step(step.start)))
