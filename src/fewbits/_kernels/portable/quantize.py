"""Quantize and dequantize, for any rank, block shape and strides.

A program takes a tile of the last two axes, at one position along the others. Where a tile can hold whole
blocks, computing their scales is part of the one pass. Larger blocks take a first pass, in which each tile
offers the scale that it needs to an atomic maximum. A scale never falls as amax rises, and NaN's bits are
above all others, so that gives the block's scale whatever the order.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from fewbits._formats import ELEMENTS, Format
from fewbits._kernels.axes import Axis, blocked_axes
from fewbits._kernels.problems import Dequantize, Plan, Quantize
from fewbits._kernels.shared.codecs import decode, encode, magnitude_bits, narrow, scale_for, widen
from fewbits._kernels.shared.launch import Constants, Launch, Pointer, as_bytes
from fewbits._kernels.shared.target import Target

TILE_SIZE = 4096  # elements
WIDTH = 512  # columns of a tile with many small blocks, which leaves 8 rows to fill a sector of scales
PER_THREAD = 32
MAX_TILE_SIZE = 32768  # the most that a program's registers hold
UNSPECIALIZED = ["rows", "row_block", "row_tiles", "column_tiles", "scale_row", "scale_column"]


@dataclass(frozen=True)
class Span(Constants):
    """A tile's extent along one axis."""

    size: int  # a power of two
    blocks: int  # whole blocks inside it, or 1 for a part of one block


@triton.jit
def along(tile, size, block, SPAN: tl.constexpr):
    """Along one axis: a tile's elements, as [blocks, elements of each], and its blocks, each with their mask."""
    WIDTH: tl.constexpr = SPAN.size // SPAN.blocks
    if SPAN.blocks > 1:
        blocks = tile.to(tl.int64) * SPAN.blocks + tl.arange(0, SPAN.blocks)[:, None]
        elements = blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
        return elements, elements < size, blocks, blocks * WIDTH < size
    else:
        parts = tl.cast((block - 1) // WIDTH + 1, tl.int32)
        blocks = (tile // parts).to(tl.int64) + tl.zeros((1, 1), tl.int64)
        within = (tile % parts).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
        elements = blocks * block + within
        return elements, (within < block) & (elements < size), blocks, blocks >= 0


@triton.jit
def locate(outer, row_axis, column_axis, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's offsets into the plain tensor, the data and the scales, with their masks.

    A tile is [rows, blocks, columns of each], so that its scales broadcast against it.
    """
    rows, row_block, row_tiles, plain_row, data_row, scale_row = row_axis
    columns, column_block, column_tiles, plain_column, data_column, scale_column = column_axis
    rest = tl.program_id(0) // column_tiles
    r, r_real, i, i_real = along(rest % row_tiles, rows, row_block, ROWS)
    c, c_real, j, j_real = along(tl.program_id(0) % column_tiles, columns, column_block, COLUMNS)
    r, r_real = r.reshape(ROWS.size, 1, 1), r_real.reshape(ROWS.size, 1, 1)
    plain = r * plain_row + c[None, :, :] * plain_column
    data = r * data_row + c[None, :, :] * data_column
    scale = i[:, :, None] * scale_row + j[None, :, :] * scale_column
    rest //= row_tiles
    for axis in tl.static_range(len(outer)):
        index = (rest % outer[axis][0]).to(tl.int64)
        rest //= outer[axis][0]
        plain += index * outer[axis][2]
        data += index * outer[axis][3]
        scale += index // outer[axis][1] * outer[axis][4]
    return plain, data, r_real & c_real[None, :, :], scale, i_real[:, :, None] & j_real[None, :, :]


@triton.jit
def block_scales(values, ROWS: tl.constexpr, ELEMENT: tl.constexpr):
    amax = tl.max(magnitude_bits(values), 2, keep_dims=True)
    if ROWS.blocks < ROWS.size:
        amax = tl.max(amax, 0, keep_dims=True)
    return scale_for(amax, ELEMENT)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def cast_kernel(
    plain, data, scale, outer,
    rows, row_block, row_tiles, plain_row, data_row, scale_row,
    columns, column_block, column_tiles, plain_column, data_column, scale_column,
    JOB: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ELEMENT: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    plain_at, data_at, real, scale_at, real_block = locate(
        outer,
        (rows, row_block, row_tiles, plain_row, data_row, scale_row),
        (columns, column_block, column_tiles, plain_column, data_column, scale_column),
        ROWS,
        COLUMNS,
    )
    if JOB == "dequantize":
        values = decode(tl.load(data + data_at, real), ELEMENT, NATIVE).to(tl.float32)
        tl.store(plain + plain_at, narrow(values * tl.load(scale + scale_at, real_block), plain.dtype.element_ty), real)
    else:
        values = widen(tl.load(plain + plain_at, real, other=0.0))
        if JOB == "cast":
            scales = tl.load(scale + scale_at, real_block, other=1.0)
        else:
            scales = block_scales(values, ROWS, ELEMENT)
        if JOB == "scales":
            bits = (scale + scale_at).to(tl.pointer_type(tl.int32))
            tl.atomic_max(bits, scales.to(tl.int32, bitcast=True), real_block, sem="relaxed")
        else:
            if JOB == "quantize":
                tl.store(scale + scale_at, scales, real_block)
            tl.store(data + data_at, encode(tl.div_rn(values, scales), ELEMENT, NATIVE), real)


def plan_quantize(problem: Quantize, target: Target) -> Plan:
    x, data, scale, format, given = problem
    axes = blocked_axes(x, data, scale, format)
    pointers = {"plain": Pointer(0, x), "data": Pointer(1, as_bytes(data)), "scale": Pointer(2, scale)}
    block = next_power_of_2(axes[-2].block) * next_power_of_2(axes[-1].block)
    if given:
        return _plan("cast", "the scales are given", _launch("cast", axes, pointers, format, target))
    if block <= MAX_TILE_SIZE and all(axis.block == 1 for axis in axes[:-2]):
        return _plan(
            "quantize", "a tile holds whole blocks", _launch("quantize", axes, pointers, format, target, block)
        )

    gather, cast = (_launch(job, axes, pointers, format, target) for job in ("scales", "cast"))

    def run(x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor) -> None:
        scale.zero_()
        gather(x, data, scale)
        cast(x, data, scale)

    reason = "a block is larger than a tile, so its scale takes a pass of its own"
    return Plan("portable", "scales + cast", _sizes(cast), reason, run, 0, (gather, cast))


def plan_dequantize(problem: Dequantize, target: Target) -> Plan:
    data, scale, out, format = problem
    pointers = {"plain": Pointer(2, out), "data": Pointer(0, as_bytes(data)), "scale": Pointer(1, scale)}
    launch = _launch("dequantize", blocked_axes(out, data, scale, format), pointers, format, target)
    return _plan("dequantize", "one pass", launch)


def _plan(kernel: str, reason: str, launch: Launch) -> Plan:
    return Plan("portable", kernel, _sizes(launch), reason, launch, 0, (launch,))


def _sizes(launch: Launch) -> dict[str, int]:
    rows, columns = (int(argument.size) for argument in launch.arguments if isinstance(argument, Span))
    return {"rows": rows, "columns": columns, "warps": launch.options["num_warps"]}


def _launch(
    job: str, axes: list[Axis], pointers: dict[str, Any], format: Format, target: Target, whole_block: int = 0
) -> Launch:
    """`whole_block` is the padded size of a block that must not be shared among tiles."""
    *outer, row_axis, column_axis = axes
    size = max(TILE_SIZE, whole_block)
    least_rows = next_power_of_2(row_axis.block) if whole_block else 1
    widest = size // least_rows
    if row_axis.plain < column_axis.plain and row_axis.size > 1:  # column-major: read long runs down the columns
        widest = min(widest, max(64, whole_block // least_rows))
    elif row_axis.block == 1 and not column_axis.whole:
        widest = min(widest, max(WIDTH, whole_block))
    columns = _span(column_axis, min(widest, next_power_of_2(column_axis.size)), several=True)
    rows = _span(row_axis, size // columns[0], several=row_axis.block == 1)
    arguments = pointers | {
        "outer": tuple(tuple(axis) for axis in reversed(outer)),
        "JOB": job,
        "ROWS": Span(*rows),
        "COLUMNS": Span(*columns),
        "ELEMENT": ELEMENTS[format.element],
        "NATIVE": target.converts_fp8,
    }
    programs = math.prod(axis.size for axis in outer)
    for name, axis, (span, blocks) in (("row", row_axis, rows), ("column", column_axis, columns)):
        parts = cdiv(axis.size, axis.block) * cdiv(axis.block, span)
        tiles = cdiv(axis.size, span) if blocks > 1 else parts
        programs *= tiles
        arguments |= {f"{name}s": axis.size, f"{name}_block": axis.block, f"{name}_tiles": tiles}
        arguments |= {f"plain_{name}": axis.plain, f"data_{name}": axis.data, f"scale_{name}": axis.scale}
    warps = min(max(rows[0] * columns[0] // (PER_THREAD * target.warp_size), 1), 1024 // target.warp_size)
    return Launch(cast_kernel, programs, arguments, num_warps=warps)


def _span(axis: Axis, most: int, several: bool) -> tuple[int, int]:
    """The longest useful span of at most `most` elements. Only blocks that are a power of two can share one."""
    block = next_power_of_2(axis.block)
    if several and block == axis.block < most and not axis.whole:
        return most, most // block
    return min(block, most), 1
