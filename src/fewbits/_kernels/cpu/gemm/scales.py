"""An operand's scales and zero points, gathered into scratch memory in the one layout that microkernels read.

A *piece* is a stretch of K within one block. Rows come in chunks of CHUNK, and a chunk has a line for each piece, which
holds a float32 for each row. That is how `quantize` lays scales out, so the usual gather is a copy of whole lines.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fewbits._ir import Node, Program, constant, flatten, load, rebuild, tensors_of, where
from fewbits._kernels.cpu.elementwise.memory import Along, Cursor
from fewbits._kernels.cpu.elementwise.tiling import AxisStride, axis_stride
from fewbits._kernels.cpu.gemm.tasks import Buffer
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import STORED, Codec
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.cpu.jit.simd import I32, I64, Value, Variable, invoke, loop, provided, read, stack, when
from fewbits._kernels.problems import Access, Gemm, Operand

CHUNK = WIDTH
LINE = 4 * CHUNK
LARGEST_ZERO_POINT = 1 << 14  # beyond it a sum in int32 could wrap, so the scale becomes NaN


class Gatherer(NamedTuple):
    code: Any
    tensors: Any  # for each, its place among the call's arguments and an `AxisStride` for groups, rows and pieces


class Request(NamedTuple):
    tensors: Any
    arguments: Any
    group: Any
    row: Any
    rows: Any
    piece: Any
    pieces: Any
    to: Any
    pitch: Any  # the bytes between chunks
    gap: Any  # and from a scale to its zero point


def _parameters(problem: Gemm, operand: Operand) -> list[Access]:
    places = operand.scale, operand.zero_point, operand.global_scale
    return [problem.access(place) for place in places if place is not None]


def period(problem: Gemm, operands: Sequence[Operand]) -> int:
    """The longest stretch of K within which no block of theirs ends, or 0 where all are whole rows."""
    blocks = [access.blocks[2] for each in operands for access in _parameters(problem, each)]
    common = math.gcd(*[block for block in blocks if block < problem.k])
    assert common % WIDTH == 0, "a step must not span two blocks"
    return common


def piece_of(period: int, step: int, longest: int) -> int:
    """It is whole steps, or else divides one."""
    return math.gcd(period, step) if period % step else period if 0 < period <= longest else math.gcd(period, longest)


def gatherer(problem: Gemm, operand: Operand, piece: int, zero_type: str = "f32") -> Gatherer:
    """A scale is what a widened code of 1 stands for where the zero point is 0."""
    known = {operand.data: 1, operand.zero_point: 0}

    def change(node: Node) -> Node:
        return constant(known[node.constant], node.type) if node.op == "load" and node.constant in known else node

    values = [rebuild(operand.value, change)[-1] * STORED[problem.access(operand.data).storage].gain]
    if operand.zero_point is not None:
        values.append(zero_point := load(operand.zero_point, problem.access(operand.zero_point).storage).to(zero_type))
        if zero_type == "i32":
            values[0] = where(abs(zero_point.to("f32")) <= LARGEST_ZERO_POINT, values[0], math.nan)
    program = flatten(Node("store", value.type, (value,), i) for i, value in enumerate(values))
    places = tensors_of(program, ["load"])
    program = tuple(
        each._replace(constant=places.index(each.constant)) if each.op == "load" else each for each in program
    )
    fields: list[int] = []
    for place in places:
        groups, rows, (block, stride) = (axis_stride(problem.access(place), axis) for axis in range(3))
        fields += [place, *groups, *rows, -(-block // piece), stride]
    return Gatherer(deferred(_gather, program, tuple(problem.access(each).storage for each in places)), tuple(fields))


def shape(rows: int, k_size: int, piece: int, step: int) -> tuple[int, int]:
    """The rows and the pitch of a buffer for them. Zero points take its second half."""
    return 2 * -(-rows // CHUNK), LINE * -(-(k_size + -k_size % step) // piece)


def gather(gatherer: Value, task: Any, rows: tuple[Any, Any], k: tuple[Any, Any], piece: Value, to: Buffer) -> None:
    """The rows and K are each a first and a count."""
    code, tensors = read(Gatherer, gatherer)
    pieces = k[0] // piece, (k[1] - 1) // piece + 1
    invoke(code, Request(tensors, task.arguments, task.group, *rows, *pieces, to.start, to.pitch, to.size >> 1))


def locate(start: Value, pitch: Value, row: Value) -> Value:
    """The address of a row's first scale."""
    return start + row // CHUNK * pitch + row % CHUNK * 4


class _Source:
    """One chunk's part of a tensor. Rows past the last repeat it."""

    def __init__(self, codec: Codec, request: Any, record: Value, row: Value, count: Value) -> None:
        group, (block, stride), along = (read(AxisStride, record + 8 + i * size_of(AxisStride)) for i in range(3))
        start = (request.arguments + record.load(I64) * 8).load(I64) + request.group // group.block * group.stride
        start += row // block * stride + request.piece // along.block * along.stride
        self._codec, self._cursor = codec, Cursor(start, Along(along.block, along.stride, request.piece % along.block))
        self._is_dense = block.equals(1) & stride.equals(codec.size) & count.equals(CHUNK)
        self._is_shared, self._offsets = row % block + count <= block, stack(row, 8 * CHUNK)
        with provided(~self._is_dense & ~self._is_shared):
            down = Cursor(row.like(0), Along(block, stride, row % block))
            with loop(0, row.like(CHUNK)) as lane:
                (self._offsets + lane * 8).store(down.address)
                down.advance((lane + 1 < count).cast("zext", I64))

    def next(self) -> Value:
        address, storage = self._cursor.address, self._codec.storage
        codes = Variable(address.constant(0, storage, CHUNK))
        with when(self._is_dense) as (dense, other):
            with dense:
                (address + 2 * CHUNK * self._codec.size).prefetch()
                codes.value = address.load(storage, CHUNK)
            with other, when(self._is_shared) as (shared, scattered):
                with shared:
                    codes.value = address.load(storage).broadcast(CHUNK)
                with scattered:
                    for lane in range(CHUNK):
                        code = (address + (self._offsets + lane * 8).load(I64)).load(storage)
                        codes.value = codes.value.emit("insert_element", code.ir, I32(lane))
        self._cursor.advance(1)
        return self._codec.to_values(codes.value)


def _gather(program: Program, storages: tuple[str, ...], address: Value) -> None:
    request = read(Request, address)
    with loop(0, request.rows, CHUNK) as row:
        chunk = request.row + row, (request.rows - row).min(CHUNK)
        records = [request.tensors + i * (8 + 3 * size_of(AxisStride)) for i in range(len(storages))]
        sources = [_Source(STORED[each], request, at, *chunk) for each, at in zip(storages, records, strict=True)]
        first = locate(request.to, request.pitch, row)
        with loop(first, first + request.pieces * LINE, LINE) as line:
            values: list[Any] = []
            for step in program:
                operands = [values[arg] for arg in step.args]
                if step.op == "load":
                    values.append(sources[step.constant].next())
                elif step.op == "constant":
                    values.append(arithmetic.constant(step, address).broadcast(CHUNK))
                elif step.op == "store":
                    values.append((line + request.gap * step.constant).store(operands[0]))
                else:
                    values.append(arithmetic.evaluate(program, step, operands))
