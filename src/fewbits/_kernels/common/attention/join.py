"""Where paged attention splits a tile's keys: the parts that CTAs leave, and the last launch, which joins them.

A row of a part is its sums and then its `SoftmaxState`. Each part of a tile but the first comes with a record, and the
CTAs of those records share out the tile's elements. So a join takes the same time however many parts there are, and
adds them in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.common.attention import flash
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.runtime.pdl import pdl_wait

RECORD = tl.constexpr(8)  # words
STATE = tl.constexpr(4)  # the words that follow a row's sums, which keep the next row aligned


class Pass(NamedTuple):
    """One attention kernel's share of the requests, and of the scratch memory."""

    least_rows: Any  # that a request of this pass has for each KV head
    most_rows: Any
    records: Any
    first_part: Any  # the row of `parts` at which its own start
    num_parts: Any
    parts: Any  # of all passes
    items: Any  # its schedule, if it has one
    most_items: Any


class Record(NamedTuple):
    """Part 0 starts at row `first` of the parts, and part i at `rest + i * pitch`."""

    first_query: Any
    kv_head: Any
    first_row: Any
    end_row: Any
    first: Any
    rest: Any
    pitch: Any
    parts: Any  # their count, plus 2^16 times the number of this one. With 0 there is nothing to join


@triton.jit
def pass_of(scratch, bounds):
    """The host gives places in the scratch memory in units of four words."""
    words, ints = scratch.to(tl.pointer_type(tl.int32)), ()
    for i in tl.static_range(len(bounds)):
        ints += (tl.cast(bounds[i], tl.int32),)
    at = Pass(*ints)
    records, parts, items = words + at.records * 4, scratch + at.parts * 4, words + at.items * 4
    return Pass(at.least_rows, at.most_rows, records, at.first_part, at.num_parts, parts, items, at.most_items)


@triton.jit
def takes(own, request, C: tl.constexpr):
    rows = request.queries * C.group
    return (rows >= own.least_rows) & (rows <= own.most_rows)


@triton.jit
def store_words(ptrs, words, wanted):
    for i in tl.static_range(len(words)):
        tl.store(ptrs + i, words[i], wanted)


@triton.jit
def load_words(ptrs):
    words = ()
    for i in tl.static_range(RECORD):
        words += (tl.load(ptrs + i),)
    return words


@triton.jit
def record_of(block, first, rest, pitch, index, count, C: tl.constexpr):
    """For part `index` of a tile. `first` and `rest` are rows."""
    end = tl.minimum(block.first_row + C.rows, block.num_rows)
    parts = tl.where(index > 0, count + (index << 16), 0)
    return Record(block.first_query, block.kv_head, block.first_row, end, first, rest, first * 0 + pitch, parts)


@triton.jit
def finish(arguments, own, block, part, rows, columns, sums, state, C: tl.constexpr):
    """Stores a tile's result, or if `part` is not negative the pass's part of that number."""
    if part < 0:
        flash.store_result(arguments, block, rows, columns, sums, state, C)
    else:
        starts = own.parts + (own.first_part + part * C.rows + rows) * (C.v.width + STATE)
        inside = block.first_row + rows < block.num_rows
        tl.store(tl.multiple_of(starts[:, None] + columns, [1, 16]), sums, inside[:, None])
        store_words(starts + C.v.width, state, inside)


@triton.jit
def join_units(arguments, parts, record, block, rank, team, SHAPE: tl.constexpr, C: tl.constexpr):
    """`SHAPE` is the parts, the units and a unit's columns that are loaded at once. A team of CTAs deals them out."""
    PARTS: tl.constexpr = SHAPE[0]
    UNITS: tl.constexpr = SHAPE[1]
    WIDTH: tl.constexpr = min(SHAPE[2], C.v.width)
    ACROSS: tl.constexpr = C.v.width // WIDTH
    count, num_units = record.parts & 0xFFFF, (record.end_row - record.first_row) * ACROSS
    for first_unit in range(rank * UNITS, num_units, team * UNITS):
        units = first_unit + tl.arange(0, UNITS)
        rows, columns = units // ACROSS, (units % ACROSS * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :]
        sums, total = tl.zeros((UNITS, WIDTH), tl.float32), tl.zeros((UNITS,), tl.float32)
        offset = total + flash.LEAST
        for first in range(0, count, PARTS):
            index = first + tl.arange(0, PARTS)[:, None]
            at = tl.where(index == 0, record.first, record.rest + index * record.pitch) + rows[None, :]
            starts, live = parts + at * (C.v.width + STATE), (index < count) & (units < num_units)[None, :]
            loaded = tl.load(starts[:, :, None] + columns[None, :, :], live[:, :, None], 0.0)
            offsets, totals = tl.load(starts + C.v.width, live, flash.LEAST), tl.load(starts + C.v.width + 1, live, 0.0)
            tl.debug_barrier()  # or the assembler would wait for some of the loads before it starts the rest
            higher = tl.maximum(offset, tl.max(offsets, 0))
            rescale, shares = flash.weight_of(offset - higher, C), flash.weight_of(offsets - higher[None, :], C)
            sums = sums * rescale[:, None] + tl.sum(loaded * shares[:, :, None], 0)
            offset, total = higher, total * rescale + tl.sum(totals * shares, 0)
        flash.store_result(arguments, block, rows, columns, sums, flash.SoftmaxState(offset, total), C)


@triton.jit
def clear_padding(arguments, start, end, sizes, C: tl.constexpr):
    """The queries before `start` and from `end` on belong to no request, and see no key."""
    ROWS: tl.constexpr = max(512 // C.v.width, 1)
    rows, zeros = tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    before, after = tl.cdiv(start * C.group, ROWS), tl.cdiv((sizes.queries - end) * C.group, ROWS)
    for item in range(tl.program_id(0), (before + after) * sizes.kv_heads, tl.num_programs(0)):
        tile = item // sizes.kv_heads
        is_before = tile < before
        padding = flash.Request(tl.where(is_before, 0, end), tl.where(is_before, start, sizes.queries - end), end * 0)
        first_row = tl.where(is_before, tile, tile - before) * ROWS
        block = flash.request_block(item * 0, item % sizes.kv_heads, first_row, padding, sizes, C)
        sums, state = tl.zeros((ROWS, C.v.width), tl.float32), flash.SoftmaxState(zeros + flash.LEAST, zeros)
        flash.store_result(arguments, block, rows, tl.arange(0, C.v.width)[None, :], sums, state, C)


@triton.jit(do_not_specialize=["records", "helpers"])
def join_kernel(
    pointers, strides, numbers, extents, scratch, bounds, records, helpers, C: tl.constexpr, PDL: tl.constexpr
):
    """Each record of every pass has `helpers` CTAs. `bounds` are those of the first pass.

    A CTA is one warp, since Triton's sums across warps would take ten times as long as all the rest.
    """
    arguments, sizes, own = KernelArgs(pointers, strides, numbers), flash.sizes_of(extents), pass_of(scratch, bounds)
    pdl_wait(PDL)
    index = tl.program_id(0) // helpers
    record = Record(*load_words(own.records + tl.where(index < records, index, 0) * RECORD))
    start = flash.count_at(arguments, sizes.batch * 0, sizes.queries, C.starts)
    end = flash.count_at(arguments, sizes.batch, sizes.queries, C.starts)
    count, rows = record.parts & 0xFFFF, record.end_row
    if (count > 0) & (index < records):
        block = flash.QueryBlock(
            rows * 0, record.kv_head, record.first_row, rows, rows, record.first_query, rows, sizes
        )
        rank, team = tl.program_id(0) % helpers * (count - 1) + (record.parts >> 16) - 1, (count - 1) * helpers
        if count <= 4:
            join_units(arguments, own.parts, record, block, rank, team, (4, 4, 128), C)
        elif count <= 16:
            join_units(arguments, own.parts, record, block, rank, team, (16, 1, 128), C)
        else:
            join_units(arguments, own.parts, record, block, rank, team, (64, 1, 32), C)
    clear_padding(arguments, start, end, sizes, C)
