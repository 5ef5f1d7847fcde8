"""The kernel that runs any `Map`: every cast, `glu` and the norms.

A program takes one tile of the last two axes, at one position along the others. A tile is [rows, blocks, columns
of each block], so a value that is the same across a block has a last axis of 1, and is computed once. A tile's
rows either have scales of their own or all lie in one block.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fewbits._kernels.shared.codecs import MAGNITUDE, bits_of, decode, decode_nibble, encode, encode_e2m1, from_bits
from fewbits._kernels.shared.evaluator import Step, elementwise
from fewbits._kernels.shared.launch import Constants
from fewbits._kernels.shared.pdl import await_producer


@dataclass(frozen=True)
class Span(Constants):
    """A tile's extent along one axis."""

    blocks: int  # a power of two
    width: int  # of each, padded to a power of two; less than a block where several tiles share it
    block: int  # its true size, or 0 for the whole axis


@dataclass(frozen=True)
class Reach(Constants):
    """How the kernel reaches into one tensor."""

    place: int  # among the pointers
    group: int  # which tuple holds its strides
    member: int
    storage: str
    # The elements that share a place along each axis, or 0 for all of them.
    row_block: int
    column_block: int
    # Whether each of the tile's blocks lies within one of those.
    rows_nest: bool
    columns_nest: bool
    packed: bool
    packed_odd: bool  # whether a row ends in the middle of a byte


@dataclass(frozen=True)
class Steps(Constants):
    steps: tuple[Step, ...]
    count: int


@triton.jit
def along(tile, size, SPAN: tl.constexpr, PAIRS: tl.constexpr = False):
    """A tile along one axis: each block's first index, and the index and mask of each element or pair of them."""
    if SPAN.block == 0:
        first, room = tile * SPAN.width + tl.zeros((1, 1), tl.int64), SPAN.width
    elif SPAN.block <= SPAN.width:
        first, room = (tile * SPAN.blocks + tl.arange(0, SPAN.blocks)[:, None]) * SPAN.block, SPAN.block
    else:
        PARTS: tl.constexpr = (SPAN.block - 1) // SPAN.width + 1
        first = tile // PARTS * SPAN.block + tile % PARTS * SPAN.width + tl.zeros((1, 1), tl.int64)
        room = SPAN.block - tile % PARTS * SPAN.width
    if PAIRS and SPAN.width == 1:
        index = tile * (SPAN.blocks // 2) + tl.arange(0, SPAN.blocks // 2)[:, None]
        return first, index, 2 * index < size
    elif PAIRS:
        within = tl.arange(0, SPAN.width // 2)[None, :]
        index = first // 2 + within
        return first, index, (within < room // 2) & (index < tl.cast(size, tl.int64) - size // 2)
    else:
        within = tl.arange(0, SPAN.width)[None, :]
        return first, first + within, (within < room) & (first + within < size)


@triton.jit
def place_along(tile, size, SPAN: tl.constexpr, BLOCK: tl.constexpr, NESTS: tl.constexpr):
    """A tensor's index along one axis, its mask, and whether this tile is the one to write there."""
    first, index, real = along(tile, size, SPAN)
    if BLOCK == 0:
        return tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1), tl.full((1, 1), True, tl.int1) & (tile == 0)
    elif BLOCK == 1:
        return index, real, real
    elif NESTS:
        return first // BLOCK, first < size, (first < size) & (first % BLOCK == 0)
    else:
        return index // BLOCK, real, real


@triton.jit
def as_rows(values):
    return values.reshape(values.shape[0] * values.shape[1], 1, 1)


@triton.jit
def locate(pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tensor's pointers for this tile, with their masks for loading and for storing."""
    row_tile, column_tile, rows, columns, outer = tile
    own = strides[T.group][T.member]
    base = pointers[T.place]
    for axis in tl.static_range(len(outer)):
        base += (outer[axis] // own[2 * axis + 2]).to(tl.int64) * own[2 * axis + 3]
    i, i_real, i_writes = place_along(row_tile, rows, ROWS, T.row_block, T.rows_nest)
    if T.packed and T.columns_nest:
        _, j, j_real = along(column_tile, columns, COLUMNS, True)
        j_writes = j_real
    else:
        j, j_real, j_writes = place_along(column_tile, columns, COLUMNS, T.column_block, T.columns_nest)
    places = base + as_rows(i) * own[0] + j[None, :, :] * own[1]
    return places, as_rows(i_real) & j_real[None, :, :], as_rows(i_writes) & j_writes[None, :, :]


@triton.jit
def load(pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr):
    places, mask, _ = locate(pointers, strides, tile, T, ROWS, COLUMNS)
    stored = tl.load(places, mask)
    if not T.packed:
        return decode(stored, T.storage, NATIVE)
    elif T.columns_nest:
        pairs = tl.join(stored.to(tl.int32) << 28, stored.to(tl.int32) << 24)
        return decode_nibble(pairs.reshape(stored.shape[0], COLUMNS.blocks, COLUMNS.width), T.storage)
    else:
        odd = (along(tile[1], tile[3], COLUMNS)[1] % 2).to(tl.int32)[None, :, :]
        return decode_nibble(stored.to(tl.int32) << 28 - 4 * odd, T.storage)


@triton.jit
def store(
    values, pointers, strides, tile, T: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr
):
    places, _, mask = locate(pointers, strides, tile, T, ROWS, COLUMNS)
    if T.packed:
        codes = encode_e2m1(values) if T.storage == "e2m1" else values
        codes = tl.broadcast_to(codes, places.shape[0], COLUMNS.blocks, COLUMNS.width)
        even, odd = tl.split(codes.reshape(places.shape[0], places.shape[1], places.shape[2], 2))
        if T.packed_odd:
            odd = tl.where(2 * along(tile[1], tile[3], COLUMNS, True)[1][None, :, :] + 1 < tile[3], odd, 0)
        tl.store(places, (even & 0xF | odd << 4).to(tl.uint8), mask)
    else:
        tl.store(places, encode(values, T.storage, places.dtype.element_ty, NATIVE), mask)


@triton.jit
def inside(tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Which elements count in a reduction. A row past the end matters only if it shares a block."""
    real = along(tile[1], tile[3], COLUMNS)[2][None, :, :]
    return real & as_rows(along(tile[0], tile[2], ROWS)[2]) if ROWS.width > 1 else real


@triton.jit
def block_max(values, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """As integers, the bits of magnitudes order like the numbers, with NaN above infinity."""
    largest = tl.max(bits_of(values) & tl.where(inside(tile, ROWS, COLUMNS), MAGNITUDE, 0), 2, keep_dims=True)
    return tl.max(largest, 0, keep_dims=True) if ROWS.width > 1 else largest


@triton.jit
def run(a, b, c, arguments, tile, S: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr):
    pointers, numbers, strides = arguments
    if S.op == "load":
        return load(pointers, strides, tile, S.detail, ROWS, COLUMNS, NATIVE)
    elif S.op == "number":
        return tl.cast(numbers[S.detail], tl.int64).to(tl.float64, bitcast=True)
    elif S.op == "store":
        store(a, pointers, strides, tile, S.detail, ROWS, COLUMNS, NATIVE)
        return a
    elif S.op == "store_max":
        places, mask, _ = locate(pointers, strides, tile, S.detail, ROWS, COLUMNS)
        largest, places = tl.broadcast(block_max(a, tile, ROWS, COLUMNS), places.to(tl.pointer_type(tl.int32)))
        tl.atomic_max(places, largest, mask, sem="relaxed")
        return a
    elif S.op == "block_max":
        return from_bits(block_max(a, tile, ROWS, COLUMNS))
    elif S.op == "row_sum":
        terms = tl.where(along(tile[1], tile[3], COLUMNS)[2][None, :, :], a, 0.0)
        return tl.sum(terms.reshape(terms.shape[0], 1, COLUMNS.blocks * COLUMNS.width), 2, keep_dims=True)
    else:
        return elementwise(a, b, c, S, NATIVE)


@triton.jit(do_not_specialize=["loose_strides", "outer_sizes", "rows", "row_tiles", "column_tiles", "magic", "shift"])
def map_kernel(
    pointers, numbers, exact_strides, loose_strides, outer_sizes, rows, columns, row_tiles, column_tiles, magic, shift,
    PROGRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # A division would be a tenth of some kernels' work, so the host has turned this one into a product.
    rest = (tl.program_id(0).to(tl.int64) * magic >> shift).to(tl.int32)
    column_tile, row_tile, outer = tl.program_id(0) - rest * column_tiles, rest, ()
    if len(outer_sizes) > 0:
        row_tile, rest = rest % row_tiles, rest // row_tiles
        for axis in tl.static_range(len(outer_sizes)):
            outer += (rest % outer_sizes[axis],)  # type: ignore[assignment]
            rest //= outer_sizes[axis]
    tile = (row_tile.to(tl.int64), column_tile.to(tl.int64), rows, columns, outer)
    await_producer(PDL)
    values = (rest,)
    for i in tl.static_range(PROGRAM.count):
        value = run(
            values[PROGRAM.steps[i].a], values[PROGRAM.steps[i].b], values[PROGRAM.steps[i].c],
            (pointers, numbers, (exact_strides, loose_strides)), tile, PROGRAM.steps[i], ROWS, COLUMNS, NATIVE,
        )  # fmt: skip
        values += (value,)  # type: ignore[assignment]
