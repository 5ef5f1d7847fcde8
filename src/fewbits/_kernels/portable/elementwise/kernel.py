"""The kernel that runs any `Map`: every cast, `glu`, the norms and most of softmax.

A CTA takes one tile of the last two axes, at one position along the others. A tile is [rows, blocks, columns
of each block], so a value that is the same across a block has a last axis of 1, and is computed once. A tile's
rows either have scales of their own or all lie in one block.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.common import codecs
from fewbits._kernels.common.codecs import MAGNITUDE, bits_of, from_bits
from fewbits._kernels.common.evaluator import IrStep, elementwise, larger, run_time_number
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.pdl import pdl_wait

ROW, COLUMN = tl.constexpr(0), tl.constexpr(1)  # among a tensor's strides. Each other axis adds a block and a stride


@dataclass(frozen=True)
class AxisTile(ConstexprStruct):
    """A tile's extent along one axis."""

    blocks: int  # a power of two
    width: int  # of each, padded to a power of two; less than a block where several tiles share it
    block: int  # its true size, or 0 for the whole axis
    ragged: bool  # whether some block is only partly inside the tensor, or is padded


@dataclass(frozen=True)
class MapView(ConstexprStruct):
    """How the kernel reaches into one tensor."""

    index: int  # among the pointers and the strides
    storage: str
    # The elements that share an address along each axis, or 0 for all of them.
    row_block: int
    column_block: int
    # Whether each of the tile's blocks lies within one of those.
    rows_nest: bool
    columns_nest: bool
    repeated: bool  # whether a row that the tile's rows share is loaded once for each
    in_pairs: bool  # whether two elements are reached at once: a byte of 4-bit data, or a word of 16-bit floats
    packed: bool
    packed_odd: bool  # whether a row ends in the middle of a byte


@dataclass(frozen=True)
class MapProgram(ConstexprStruct):
    steps: tuple[IrStep, ...]
    count: int


class MapCoords(NamedTuple):
    row_tile: Any
    column_tile: Any
    rows: Any  # of the tensor
    columns: Any
    outer: Any  # the position along each other axis


class AxisIndices(NamedTuple):
    first: Any  # of each block
    indices: Any  # of each element, or pair of them
    real: Any  # which of those exist


@triton.jit
def along_axis(tile, size, AXIS: tl.constexpr, PAIRS: tl.constexpr = False):
    if AXIS.block == 0:
        first, room = tile * AXIS.width + tl.zeros((1, 1), tl.int64), AXIS.width
    elif AXIS.block <= AXIS.width:
        first, room = (tile * AXIS.blocks + tl.arange(0, AXIS.blocks)[:, None]) * AXIS.block, AXIS.block
    else:
        PARTS: tl.constexpr = (AXIS.block - 1) // AXIS.width + 1
        first = tile // PARTS * AXIS.block + tile % PARTS * AXIS.width + tl.zeros((1, 1), tl.int64)
        room = AXIS.block - tile % PARTS * AXIS.width
    if PAIRS and AXIS.width == 1:
        index = tile * (AXIS.blocks // 2) + tl.arange(0, AXIS.blocks // 2)[:, None]
        return AxisIndices(first, index, 2 * index < size)
    elif PAIRS:
        within = tl.arange(0, AXIS.width // 2)[None, :]
        index = first // 2 + within
        return AxisIndices(first, index, (within < room // 2) & (index < tl.cast(size, tl.int64) - size // 2))
    else:
        within = tl.arange(0, AXIS.width)[None, :]
        return AxisIndices(first, first + within, (within < room) & (first + within < size))


@triton.jit
def index_along(tile, size, AXIS: tl.constexpr, BLOCK: tl.constexpr, NESTS: tl.constexpr):
    """A tensor's index along one axis, its mask, and whether this tile is the one to write there."""
    first, index, real = along_axis(tile, size, AXIS)
    if BLOCK == 0:
        return tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1), tl.full((1, 1), True, tl.int1) & (tile == 0)
    elif BLOCK == 1:
        return index, real, real
    elif NESTS:
        return first // BLOCK, first < size, (first < size) & (first % BLOCK == 0)
    else:
        return index // BLOCK, real, real


@triton.jit
def pairwise_sum(terms):
    """Each row's sum in one fixed order. That of `tl.sum` follows the layout, and so the alignment of the rows."""
    if terms.shape[2] > 1:
        return pairwise_sum(tl.sum(terms.reshape(terms.shape[0], terms.shape[1], terms.shape[2] // 2, 2), 3))
    elif terms.shape[1] > 1:
        return pairwise_sum(tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // 2, 2, 1), 2))
    else:
        return terms


@triton.jit
def as_rows(values):
    if values.shape[0] * values.shape[1] == 1:  # for AMD, Triton 3.6 crashes on an offset that is one reshaped value
        return values[:, :, None]
    else:
        return values.reshape(values.shape[0] * values.shape[1], 1, 1)


@triton.jit
def locate(pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tensor's pointers for this tile, with their masks for loading and for storing."""
    row_tile, column_tile, rows, columns, outer = tile
    own, base = strides[T.index], pointers[T.index]
    for axis in tl.static_range(len(outer)):
        base += (outer[axis] // own[2 * axis + 2]).to(tl.int64) * own[2 * axis + 3]
    i, i_real, i_writes = index_along(row_tile, rows, ROWS, T.row_block, T.rows_nest)
    if T.repeated:  # a load of another shape would get another layout, and cost a shuffle for every element
        i += tl.zeros((ROWS.blocks, ROWS.width), tl.int64)
    start = base + as_rows(i) * own[ROW]
    if T.in_pairs:
        _, j, j_real = along_axis(column_tile, columns, COLUMNS, True)
        j_writes = j_real
        if not T.packed:
            start = start.to(tl.pointer_type(tl.int32))
    else:
        j, j_real, j_writes = index_along(column_tile, columns, COLUMNS, T.column_block, T.columns_nest)
    ptrs = start + j[None, :, :] * own[COLUMN]
    return ptrs, as_rows(i_real) & j_real[None, :, :], as_rows(i_writes) & j_writes[None, :, :]


@triton.jit
def load(pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr):
    ptrs, mask, _ = locate(pointers, strides, tile, T, ROWS, COLUMNS)
    stored = tl.load(ptrs, mask)
    if T.in_pairs:
        even, odd = codecs.unpack_pairs(stored, T.storage)
        return tl.join(even, odd).reshape(stored.shape[0], COLUMNS.blocks, COLUMNS.width)
    elif T.packed:  # the tile's blocks are odd, so each element loads the byte that it is in
        even, odd = codecs.unpack_pairs(stored, T.storage)
        return tl.where(along_axis(tile.column_tile, tile.columns, COLUMNS).indices[None, :, :] % 2 == 0, even, odd)
    else:
        return codecs.from_storage(stored, T.storage, NATIVE)


@triton.jit
def store(
    values, pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr
):
    ptrs, _, mask = locate(pointers, strides, tile, T, ROWS, COLUMNS)
    if T.packed:
        values = tl.broadcast_to(values, ptrs.shape[0], COLUMNS.blocks, COLUMNS.width)
        even, odd = tl.split(values.reshape(ptrs.shape[0], ptrs.shape[1], ptrs.shape[2], 2))
        if T.packed_odd:
            pairs = along_axis(tile.column_tile, tile.columns, COLUMNS, True).indices
            odd = tl.where(2 * pairs[None, :, :] + 1 < tile.columns, odd, codecs.padding(T.storage))
        tl.store(ptrs, codecs.pack_pairs(even, odd, T.storage, NATIVE), mask)
    else:
        tl.store(ptrs, codecs.to_storage(values, T.storage, ptrs.dtype.element_ty, NATIVE), mask)


@triton.jit
def inside(tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Which elements count in a reduction. A row past the end matters only if it shares a block."""
    real = along_axis(tile.column_tile, tile.columns, COLUMNS).real[None, :, :]
    return real & as_rows(along_axis(tile.row_tile, tile.rows, ROWS).real) if ROWS.width > 1 else real


@triton.jit
def block_max(values, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr):
    """As integers, the bits of magnitudes order like the numbers, with NaN above infinity."""
    real = inside(tile, ROWS, COLUMNS)
    if NATIVE and not COLUMNS.ragged and not ROWS.ragged:  # one instruction an element instead of two
        largest = bits_of(tl.reduce(tl.abs(tl.broadcast(values, real)[0]), 2, larger, keep_dims=True))
    else:
        largest = tl.max(bits_of(values) & tl.where(real, MAGNITUDE, 0), 2, keep_dims=True)
    return tl.max(largest, 0, keep_dims=True) if ROWS.width > 1 else largest


@triton.jit
def run_step(
    a, b, c, arguments, tile, S: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr
):
    pointers, strides, numbers = arguments
    if S.op == "load":
        return load(pointers, strides, tile, S.detail, ROWS, COLUMNS, NATIVE)
    elif S.op == "number":
        return run_time_number(numbers[S.detail])
    elif S.op == "store":
        store(a, pointers, strides, tile, S.detail, ROWS, COLUMNS, NATIVE)
        return a
    elif S.op == "store_max":
        ptrs, mask, _ = locate(pointers, strides, tile, S.detail, ROWS, COLUMNS)
        largest, ptrs = tl.broadcast(block_max(a, tile, ROWS, COLUMNS, NATIVE), ptrs.to(tl.pointer_type(tl.int32)))
        tl.atomic_max(ptrs, largest, mask, sem="relaxed")
        return a
    elif S.op == "block_max":
        return from_bits(block_max(a, tile, ROWS, COLUMNS, NATIVE))
    elif S.op == "row_sum":
        terms = tl.where(along_axis(tile.column_tile, tile.columns, COLUMNS).real[None, :, :], a, 0.0)
        # One axis at a time. Triton 3.6 adds the wrong lanes when it reduces an axis that a reshape has merged.
        return pairwise_sum(terms) if S.detail else tl.sum(tl.sum(terms, 2, keep_dims=True), 1, keep_dims=True)
    elif S.op == "row_max":
        terms = tl.where(along_axis(tile.column_tile, tile.columns, COLUMNS).real[None, :, :], a, float("-inf"))
        return tl.max(tl.max(terms, 2, keep_dims=True), 1, keep_dims=True)
    else:
        return elementwise(a, b, c, S, NATIVE)


@triton.jit
def run_program(
    given, arguments, tile, PROGRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RESULT: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    """`given` is the program's accumulator. `RESULT` is the index of the value to return, counted from 1."""
    values = (tile.row_tile,)
    for i in tl.static_range(PROGRAM.count):
        if PROGRAM.steps[i].op == "accumulator":
            values += (given.reshape(given.shape[0], COLUMNS.blocks, COLUMNS.width),)
        else:
            values += (run_step(
                values[PROGRAM.steps[i].a], values[PROGRAM.steps[i].b], values[PROGRAM.steps[i].c],
                arguments, tile, PROGRAM.steps[i].itself, ROWS, COLUMNS, NATIVE,
            ),)  # fmt: skip
    return values[RESULT]


@triton.jit(do_not_specialize=["rows", "row_tiles", "column_tiles", "magic", "shift"])
def map_kernel(
    pointers, numbers, strides, outer_sizes, rows, columns, row_tiles, column_tiles, magic, shift,
    PROGRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # A division would be a tenth of some kernels' work, so the host has turned this one into a product.
    rest = (tl.program_id(0).to(tl.int64) * magic >> shift).to(tl.int32)
    column_tile, row_tile, outer = tl.program_id(0) - rest * column_tiles, rest, ()
    if len(outer_sizes) > 0:
        row_tile, rest = rest % row_tiles, rest // row_tiles
        for axis in tl.static_range(len(outer_sizes)):
            outer += (rest % outer_sizes[axis],)
            rest //= outer_sizes[axis]
    tile = MapCoords(row_tile.to(tl.int64), column_tile.to(tl.int64), rows, columns, outer)
    pdl_wait(PDL)
    run_program(None, KernelArgs(pointers, strides, numbers), tile, PROGRAM, ROWS, COLUMNS, 0, NATIVE)
