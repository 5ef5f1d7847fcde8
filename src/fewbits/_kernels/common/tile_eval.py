"""Running a GEMM's operand or epilogue program on one tile, in Triton or in Gluon.

A value has only the axes along which it varies, so what belongs to a row or a block is computed once.
"""

from collections import namedtuple
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.common import codecs
from fewbits._kernels.common.codecs import MAGNITUDE, bits_of, from_bits
from fewbits._kernels.common.evaluator import IrStep, constant, elementwise, larger, run_time_number
from fewbits._kernels.runtime.launch import ConstexprStruct

STRIDES = tl.constexpr(4)  # a `Strides` for each tensor
Strides = namedtuple("Strides", "group row column block_rows")  # the last is the rows that share an element


class KernelArgs(NamedTuple):
    """What a program reads. A view of a tensor has its index among the pointers."""

    pointers: Any
    strides: Any
    numbers: Any  # the bits of each run-time float64


class TileCoords(NamedTuple):
    group: Any
    rows: Any  # as a column
    columns: Any  # as a row
    first_column: Any
    row_end: Any
    column_end: Any


@dataclass(frozen=True)
class TensorView(ConstexprStruct):
    """How a kernel reaches into one tensor. A block is how many elements share an address, or 0 for all of them."""

    index: int  # among the pointers
    storage: str
    group_block: int
    row_block: int  # -1 for one that is known at run time
    column_block: int
    packed: bool
    dense_axis: int  # 0 if neighbouring rows are neighbours in memory, 1 if columns are, and otherwise -1
    run: int  # the stored elements along that axis that are aligned and all inside or all outside: 16 bytes, or 1
    in_words: bool = False  # whether each row is whole, aligned 32-bit words of bytes

    @property
    def wide(self) -> bool:
        """Whether its rows are runs of narrow elements, which Gluon has to ask for."""
        return self.dense_axis == 1 and self.row_block != 0 and self.run >= 8


@dataclass(frozen=True)
class TileProgram(ConstexprStruct):
    """A program in the form that a kernel can read. The `detail` of a load or a store is a `TensorView`."""

    steps: tuple[IrStep, ...]
    count: int
    block: int  # the columns that `block_max` covers
    native: bool  # see `codecs`


def with_literals(program: TileProgram) -> TileProgram:
    """The same program with f32 constants that are not made from bits, at the cost of a zero's sign and a NaN's bits.

    Triton dequantizes an operand in the instruction's own layout only if it comes from loads and literals alone.
    """
    steps = [
        replace(each, op="literal") if each.op == "constant" and each.dtype == tl.float32 else each
        for each in program.steps
    ]
    return replace(program, steps=tuple(steps))


@triton.jit
def strides_of(arguments, T: tl.constexpr):
    return Strides(*arguments.strides[STRIDES * T.index : STRIDES * T.index + STRIDES])


@triton.jit
def row_ptrs(arguments, group, rows, T: tl.constexpr):
    ptrs, strides = arguments.pointers[T.index], strides_of(arguments, T)
    if T.group_block > 0:
        ptrs += (group // T.group_block).to(tl.int64) * strides.group
    if T.dense_axis == 0:
        ptrs += rows
    elif T.row_block == 1:
        ptrs += rows.to(tl.int64) * strides.row
    elif T.row_block > 1:
        ptrs += (rows.to(tl.uint32) // T.row_block).to(tl.int64) * strides.row
    elif T.row_block < 0:
        ptrs += (rows // tl.cast(strides.block_rows, rows.dtype)).to(tl.int64) * strides.row
    return ptrs


@triton.jit
def column_offsets(arguments, columns, T: tl.constexpr):
    """`columns` counts stored elements: blocks, or the bytes of 4-bit data."""
    return columns if T.dense_axis == 1 else columns.to(tl.int64) * strides_of(arguments, T).column


@triton.jit
def within(coords, RUN: tl.constexpr = 1):
    """Which columns are inside. Counted from the first, this folds away where the end is a fixed distance from it."""
    WIDTH: tl.constexpr = coords.columns.shape[1]
    UNIT: tl.constexpr = RUN if WIDTH >= RUN else WIDTH  # a narrow tile starts inside a run
    return coords.columns - coords.first_column < (coords.column_end - coords.first_column) // UNIT * UNIT


@triton.jit
def locate(arguments, coords, T: tl.constexpr, BYTES: tl.constexpr = False):
    """A tensor's pointers in a tile, and their mask. With `BYTES` the columns are bytes of 4-bit data."""
    rows, columns, first, row_end = coords.rows, coords.columns, coords.first_column, coords.row_end
    ptrs, mask = row_ptrs(arguments, coords.group, rows, T), constant(1, tl.int1)
    if T.row_block != 0:
        mask &= rows < (row_end // T.run * T.run if T.dense_axis == 0 else row_end)
    # A step of 16 holds half a run of 4-bit data, and may start in the middle of one.
    RUN: tl.constexpr = columns.shape[1] if T.dense_axis == 1 and columns.shape[1] < T.run else T.run
    if BYTES or T.column_block == 1:
        ptrs = ptrs + column_offsets(arguments, first, T) + column_offsets(arguments, columns - first, T)
        mask &= within(coords, RUN if T.dense_axis == 1 else 1)
    elif tl.constexpr(T.column_block) % columns.shape[1] != 0:
        ptrs += column_offsets(arguments, columns // T.column_block, T)
        mask &= within(coords)
    elif T.column_block > 0:
        ptrs += column_offsets(arguments, first // T.column_block, T)
    if T.run > 1 and T.row_block != 0 and T.packed == BYTES:
        # Triton knows nothing of the strides, and in a worker partition nothing of the pointers.
        ptrs = tl.multiple_of(ptrs, [16, 1] if T.dense_axis == 0 else [1, 16 * RUN // T.run])
    return ptrs, mask


@triton.jit
def fetch(arguments, coords, T: tl.constexpr):
    """A tile as it is stored. Each 4-bit element has the byte that it is in."""
    ptrs, mask = locate(arguments, coords, T)
    return tl.load(ptrs, mask)


@triton.jit
def as_stored(values, arguments, coords, T: tl.constexpr, NATIVE: tl.constexpr):
    """A tile as it is to be stored, which for 4-bit data is half as wide."""
    if T.packed:
        values = tl.broadcast(tl.where(within(coords), values, codecs.padding(T.storage)), coords.rows)[0]
        even, odd = tl.split(values.reshape(values.shape[0], values.shape[1] // 2, 2))
        return codecs.pack_pairs(even, odd, T.storage, NATIVE)
    else:
        return codecs.to_storage(values, T.storage, arguments.pointers[T.index].dtype.element_ty, NATIVE)


@triton.jit
def put(stored, arguments, coords, T: tl.constexpr):
    """Stores what `as_stored` gives. For 4-bit data the columns are bytes."""
    ptrs, mask = locate(arguments, coords, T, T.packed)
    if not T.packed and T.column_block != 1 and len(stored.shape) > 0 and stored.shape[1] > 1:
        IN_ONE_BLOCK: tl.constexpr = tl.constexpr(T.column_block) % stored.shape[1] == 0
        mask &= (coords.columns - coords.first_column if IN_ONE_BLOCK else coords.columns % T.column_block) == 0
        ptrs = tl.broadcast(ptrs, stored)[0]
    tl.store(ptrs, stored, mask)


@triton.jit
def block_max(values, coords, P: tl.constexpr, ARRANGE: tl.constexpr):
    inside = tl.broadcast(tl.where(within(coords), values, 0.0), coords.rows)[0]
    ROWS: tl.constexpr = inside.shape[0]
    BLOCKS: tl.constexpr = inside.shape[1] // P.block
    blocks = inside if BLOCKS == 1 else inside.reshape(ROWS, BLOCKS, P.block)
    AXIS: tl.constexpr = len(blocks.shape) - 1
    if P.native:
        largest = tl.reduce(tl.abs(blocks), AXIS, larger, keep_dims=True)
    else:  # as integers, the bits of magnitudes order like the numbers, with NaN above infinity
        largest = from_bits(tl.max(bits_of(blocks) & MAGNITUDE, AXIS, keep_dims=True))
    return largest if BLOCKS == 1 else ARRANGE(tl.broadcast(largest, blocks)[0].reshape(inside.shape), coords)


@triton.jit
def compute(a, b, c, accumulators, fetched, arguments, coords, S: tl.constexpr, P: tl.constexpr, ARRANGE: tl.constexpr):
    if S.op == "accumulator":
        return accumulators[S.detail]
    elif S.op == "number":
        return run_time_number(arguments.numbers[S.detail])
    elif S.op == "literal":
        return tl.full((), S.literal, tl.float32)
    elif S.op == "store":
        return as_stored(a, arguments, coords, S.detail, P.native)
    elif S.op == "block_max":
        return block_max(a, coords, P, ARRANGE)
    elif S.op != "load":
        return elementwise(a, b, c, S, P.native)
    elif S.detail.packed and S.detail.column_block == 2 and fetched.shape[-1] * 2 == coords.columns.shape[1]:
        even, odd = codecs.unpack_pairs(fetched, S.detail.storage)
        return tl.join(even, odd).reshape(fetched.shape[0], coords.columns.shape[1])
    elif S.detail.packed:
        even, odd = codecs.unpack_pairs(ARRANGE(fetched, coords), S.detail.storage)
        return tl.where(coords.columns % 2 == 0, even, odd)
    else:
        return codecs.from_storage(ARRANGE(fetched, coords), S.detail.storage, P.native and fetched.numel > 1)


@triton.jit
def as_it_is(tile, coords):
    return tile


@triton.jit
def in_bytes(coords, WIDTH: tl.constexpr):
    """The same tile's coordinates for the bytes of 4-bit data."""
    first = coords.first_column // 2
    columns, end = first + tl.arange(0, WIDTH)[None, :], coords.column_end - coords.column_end // 2
    return TileCoords(coords.group, coords.rows, columns, first, coords.row_end, end)


@triton.jit
def put_elements(stored, arguments, coords, T: tl.constexpr):
    if T.packed:
        put(stored, arguments, in_bytes(coords, stored.shape[1]), T)
    else:
        put(stored, arguments, coords, T)


@triton.jit
def run_with(
    accumulators, arguments, coords, P: tl.constexpr, FETCH: tl.constexpr, ARRANGE: tl.constexpr, PUT: tl.constexpr
):
    """Runs a program and returns its last value. All its loads start first, so that arithmetic hides them.

    Gluon moves no data by itself, so a Gluon kernel fetches in its own way, and gives its own `PUT`, and an `ARRANGE`
    that brings a tile into the coordinates' layout.
    """
    fetched, values = (), (coords.columns,)  # a stand-in, for operands that an operation does not have
    for i in tl.static_range(P.count):
        fetched += (FETCH(arguments, coords, P.steps[i].detail) if P.steps[i].op == "load" else coords.columns,)
    for i in tl.static_range(P.count):
        value = compute(
            values[P.steps[i].a], values[P.steps[i].b], values[P.steps[i].c],
            accumulators, fetched[i], arguments, coords, P.steps[i].itself, P, ARRANGE,
        )  # fmt: skip
        if P.steps[i].op == "store":
            PUT(value, arguments, coords, P.steps[i].detail)
        values += (value,)
    return values[P.count]


@triton.jit
def run(accumulators, arguments, coords, P: tl.constexpr):
    return run_with(accumulators, arguments, coords, P, fetch, as_it_is, put_elements)


# An operand's values in one step along K, in Triton. K takes the columns of the coordinates. Every address is loaded
# once, and what lies outside the tensor is 0.


@triton.jit
def repeated(tile, WIDTH: tl.constexpr):
    """Each column several times over. A single one is left to broadcast."""
    if tile.shape[1] == 1 or tile.shape[1] == WIDTH:
        return tile
    else:
        copies = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], WIDTH // tile.shape[1]))
        return copies.reshape(tile.shape[0], WIDTH)


@triton.jit
def fetch_blocks(arguments, coords, T: tl.constexpr, OUTSIDE: tl.constexpr = 0):
    """A column for each of the blocks that a step holds."""
    group, rows, columns, first, row_end, end = coords
    COUNT: tl.constexpr = columns.shape[1] // T.column_block
    ptrs, mask = row_ptrs(arguments, group, rows, T), rows < row_end if T.row_block != 0 else constant(1, tl.int1)
    if T.in_words:  # a load of less than four bytes cannot be asynchronous
        words = first // (4 * T.column_block) + tl.arange(0, (COUNT + 3) // 4)[None, :]
        ptrs = ptrs.to(tl.pointer_type(tl.int32)) + words
        stored = tl.load(ptrs, mask & (words * (4 * T.column_block) < end), other=OUTSIDE)
        if COUNT == 2:
            stored >>= first // T.column_block % 4 * 8
            codes = tl.join(stored, stored >> 8)
        else:
            codes = tl.join(tl.join(stored, stored >> 16), tl.join(stored >> 8, stored >> 24))
        return codes.reshape(stored.shape[0], COUNT).to(tl.uint8)
    else:
        blocks = first // T.column_block + tl.arange(0, COUNT)[None, :]
        ptrs += column_offsets(arguments, blocks, T)
        return tl.load(ptrs, mask & (blocks * T.column_block < end), other=OUTSIDE)


@triton.jit
def fetch_step(arguments, coords, T: tl.constexpr):
    """A tile as it is stored, which for 4-bit data is half as wide, unless it is too short to be joined from pairs."""
    WIDTH: tl.constexpr = coords.columns.shape[1]
    if T.packed and T.column_block == 2 and WIDTH >= 32:
        ptrs, mask = locate(arguments, in_bytes(coords, WIDTH // 2), T, True)
        return tl.load(ptrs, mask, other=0)
    elif not T.packed and T.column_block > 1 and T.column_block < WIDTH and WIDTH % T.column_block == 0:
        return repeated(fetch_blocks(arguments, coords, T), WIDTH)
    else:
        ptrs, mask = locate(arguments, coords, T)
        return tl.load(ptrs, mask, other=0)


@triton.jit
def operand_values(arguments, coords, P: tl.constexpr):
    return run_with((), arguments, coords, P, fetch_step, as_it_is, None)
