"""The kernels that take tokens to their experts and back. `_kernels/problems/routing.py` says what they compute.

The sort is by counting. Tokens are taken in chunks, where a pair's key is its expert and then its position. Its
destination is the number of lesser keys in its own chunk, of pairs up to its expert in earlier chunks, and of pairs
before its expert in later ones. The first is counted by the CTA that moves the token's row, so one chunk takes one
launch. The others come from a table, which `count_kernel` fills and `scan_kernel` sums over the chunks.
"""

from collections import namedtuple

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import widen
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.portable.elementwise.kernel import MapCoords, along_axis, run_program, run_step
from fewbits._kernels.runtime.pdl import pdl_wait

Routing = namedtuple("Routing", "expert_ids token_stride choice_stride tokens experts")


@triton.jit
def keys_at(routing, chunk, position, real, CHOICES: tl.constexpr, CHUNK: tl.constexpr):
    """Whatever is not a pair with an expert sorts after those that are."""
    index, token_stride, choice_stride, tokens, experts = routing
    token = chunk.to(tl.int64) * (CHUNK // CHOICES) + position // CHOICES
    offset = token * token_stride + (position % CHOICES).to(tl.int64) * choice_stride
    expert = tl.load(index + offset, real & (token < tokens), -1)
    return tl.where((expert >= 0) & (expert < experts), expert.to(tl.int32), experts) * CHUNK + position


@triton.jit
def count_below(bounds, routing, chunk, CHOICES: tl.constexpr, CHUNK: tl.constexpr):
    """How many of a chunk's keys are less than each of a column of bounds."""
    position = tl.arange(0, CHUNK)[None, :]
    keys = keys_at(routing, chunk, position, position < CHUNK // CHOICES * CHOICES, CHOICES, CHUNK)
    return tl.sum((keys < bounds).to(tl.int32), 1, keep_dims=True)


@triton.jit
def count_experts(table, chunks, routing, chunk, tile, CHOICES: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr):
    """`table[e, chunk]` becomes the number of the chunk's pairs whose expert is at most e."""
    expert = tile * TILE + tl.arange(0, TILE)[:, None]
    counts = count_below((expert + 1) * CHUNK, routing, chunk, CHOICES, CHUNK)
    tl.store(table + expert.to(tl.int64) * chunks + chunk, counts, expert < routing.experts)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def count_kernel(
    table, index, token_stride, choice_stride, tokens, experts, chunks,
    CHOICES: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    routing = Routing(index, token_stride, choice_stride, tokens, experts)
    count_experts(table, chunks, routing, tl.program_id(0) % chunks, tl.program_id(0) // chunks, CHOICES, CHUNK, TILE)


@triton.jit(do_not_specialize=["chunks"])
def scan_kernel(table, offs, chunks, WIDTH: tl.constexpr, PDL: tl.constexpr):
    """Turns an expert's row of the table into running sums, of which the last is its `offs`."""
    pdl_wait(PDL)
    row = table + tl.program_id(0).to(tl.int64) * chunks
    first, total = 0, 0
    while first < chunks:
        chunk = first + tl.arange(0, WIDTH)
        counts = tl.load(row + chunk, chunk < chunks, 0)
        tl.store(row + chunk, total + tl.cumsum(counts, 0), chunk < chunks)
        total += tl.sum(counts)
        first += WIDTH
    tl.store(offs + tl.program_id(0), total)


@triton.jit
def find_destinations(table, offs, chunks, routing, token, choice, CHOICES: tl.constexpr, CHUNK: tl.constexpr):
    chunk, position = token // (CHUNK // CHOICES), token % (CHUNK // CHOICES) * CHOICES + choice
    keys = keys_at(routing, chunk, position, choice < CHOICES, CHOICES, CHUNK)
    expert, elsewhere = keys // CHUNK, 0
    real = expert < routing.experts
    if table is not None:
        own, has_lesser = table + expert.to(tl.int64) * chunks + chunk, real & (expert > 0)
        later = tl.load(offs + expert - 1, has_lesser, 0) - tl.load(own - chunks, has_lesser, 0)
        elsewhere = tl.load(own - 1, tl.where(real, chunk, 0) > 0, 0) + later
    return tl.where(real, count_below(keys, routing, chunk, CHOICES, CHUNK) + elsewhere, routing.tokens * CHOICES)


@triton.jit
def tile_at(row, column_tile, rows, columns):
    return MapCoords(row.to(tl.int64), column_tile.to(tl.int64), rows, columns, ())


@triton.jit
def run_or_scatter(
    a, b, c, arguments, tile, destinations,
    S: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    if S.op == "store":
        for choice in tl.static_range(CHOICES):
            moved = tile_at(destinations[choice], tile.column_tile, tile.rows * CHOICES, tile.columns)
            run_step(a, b, c, arguments, moved, S, ROWS, COLUMNS, NATIVE)
        return a
    else:
        return run_step(a, b, c, arguments, tile, S, ROWS, COLUMNS, NATIVE)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def dispatch_kernel(
    pointers, numbers, strides, destinations, offs, table, index, token_stride, choice_stride, tokens, experts, chunks,
    columns, CHOICES: tl.constexpr, PADDED: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
    COLUMN_TILES: tl.constexpr, PROGRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A CTA takes a tile of one token's row. Without a table, those after the last token count the `offs`."""
    token, column_tile = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES
    routing = Routing(index, token_stride, choice_stride, tokens, experts)
    pdl_wait(PDL)
    if table is None and token >= tokens:
        count_experts(offs, 1, routing, token * 0, tl.program_id(0) - tokens * COLUMN_TILES, CHOICES, CHUNK, TILE)
    else:
        choice, tile = tl.arange(0, PADDED)[:, None], tile_at(token, column_tile, tokens, columns)
        arguments, values, own = KernelArgs(pointers, strides, numbers), (token,), ()
        for i in tl.static_range(PROGRAM.count):
            # A program starts with a load as a rule, and that is on its way while the destinations are found.
            if i == 1:
                found = find_destinations(table, offs, chunks, routing, token, choice, CHOICES, CHUNK)
                for j in tl.static_range(CHOICES):
                    own += (tl.sum(tl.sum(tl.where(choice == j, found, 0), 0), 0),)
            value = run_or_scatter(
                values[PROGRAM.steps[i].a], values[PROGRAM.steps[i].b], values[PROGRAM.steps[i].c],
                arguments, tile, own, PROGRAM.steps[i].itself, CHOICES, ROWS, COLUMNS, NATIVE,
            )  # fmt: skip
            values += (value,)
        for j in tl.static_range(CHOICES):
            tl.store(destinations + token * CHOICES + j, own[j], column_tile == 0)


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(
    pointers, numbers, strides, rows, destinations, weights, token_stride, choice_stride, tokens, columns, padded_rows,
    CHOICES: tl.constexpr, COLUMN_TILES: tl.constexpr,
    PROGRAM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NATIVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tile = tile_at(tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES, tokens, columns)
    column = along_axis(tile.column_tile, columns, COLUMNS).indices[None, :, :]
    pdl_wait(PDL)
    total = tl.zeros((1, COLUMNS.blocks, COLUMNS.width), tl.float32)
    for choice in tl.static_range(CHOICES):
        destination = tl.load(destinations + tile.row_tile * CHOICES + choice)
        weight = widen(tl.load(weights + tile.row_tile * token_stride + choice * tl.cast(choice_stride, tl.int64)))
        real = destination < (tokens * CHOICES if padded_rows is None else padded_rows)
        row = tl.load(rows + destination.to(tl.int64) * columns + column, column < tl.where(real, columns, 0), 0.0)
        total += tl.where(real, weight, 0.0) * widen(row)
    run_program(total, KernelArgs(pointers, strides, numbers), tile, PROGRAM, ROWS, COLUMNS, 0, NATIVE)
