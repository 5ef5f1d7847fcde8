"""Copying a tile between a strided tensor and a buffer with dense rows. One function serves each size of element."""

from typing import Any, NamedTuple

from fewbits._kernels.cpu.elementwise.memory import Along, Corner, Cursor
from fewbits._kernels.cpu.elementwise.tiling import Variant
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.memory import Run, square_side, transpose_square
from fewbits._kernels.cpu.jit.simd import I64, Value, invoke, loop, read, when


class Copy(NamedTuple):
    loads: Any  # whether it is from the tensor
    rows: Any
    columns: Any
    buffer: Any
    pitch: Any
    tensor: Any
    stride: Any  # along a row
    block: Any  # and the `Along` of its rows
    row_stride: Any
    position: Any


def copiers(variant: Variant, offsets: tuple[int, ...]) -> tuple[Any, ...]:
    """For each tensor, the function that copies its tile, or 0. The offsets are those of `place_buffers`."""
    own = zip(variant.tensors, offsets[len(offsets) - len(variant.tensors) :], strict=True)
    return tuple(deferred(_copy, STORED[kind.storage].size) if offset >= 0 else 0 for kind, offset in own)


def copy_tile(copiers: Value, slot: int, loads: bool, rows: Value, columns: Value, buffer: Corner, own: Corner) -> None:
    copy = int(loads), rows, columns, buffer.address, buffer.down.stride, own.address, own.across.stride, *own.down
    invoke((copiers + 8 * slot).load(I64), copy)


def _copy(size: int, address: Value) -> None:
    """A transposed tensor is walked along its own rows, in squares where it is dense."""
    copy, codec, side = read(Copy, address), STORED[f"int{8 * size}"], square_side(size)

    def ends(own: tuple[Value, Value], buffer: tuple[Value, Value]) -> Any:
        """The address and the stride of the source, and of the target."""
        orders = zip(own, buffer, strict=True), zip(buffer, own, strict=True)
        return [[(copy.loads > 0).select(*pair) for pair in order] for order in orders]

    def copy_run(own: tuple[Value, Value], buffer: tuple[Value, Value], count: Value) -> None:
        source, to = ends(own, buffer)
        Run(codec, *source).copy_to(Run(codec, *to), count)

    def at(row: Value, column: Value) -> tuple[Value, Value]:
        own = copy.tensor + row * copy.row_stride + column * copy.stride
        return own, copy.buffer + row * copy.pitch + column * size

    with when(copy.block.equals(1) & (copy.row_stride < copy.stride) & (copy.rows > 1)) as (by_columns, by_rows):
        with by_columns:
            top, left = copy.row_stride.equals(size).select(copy.rows & -side, address.like(0)), copy.columns & -side
            with loop(0, left, side) as column, loop(0, top, side) as row:
                own, buffer = at(row, column)
                for line in range(side, 2 * side):
                    (own + copy.stride * line).prefetch()
                source, to = ends((own, copy.stride), (buffer, copy.pitch))
                transpose_square(codec, source, to, side)
            with loop(top.equals(copy.rows).select(left, top.like(0)), copy.columns) as column:
                row = (column < left).select(top, top.like(0))
                own, buffer = at(row, column)
                copy_run((own, copy.row_stride), (buffer, copy.pitch), copy.rows - row)
        with by_rows:
            down = Cursor(copy.tensor, Along(copy.block, copy.row_stride, copy.position))
            with loop(0, copy.rows) as row:
                copy_run((down.address, copy.stride), (copy.buffer + row * copy.pitch, row.like(size)), copy.columns)
                down.advance(1)
