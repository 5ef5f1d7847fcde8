"""Finding a step's keys and values in their pages, for copies of 16 bytes a thread.

A thread takes a run of neighbouring tokens that one page holds, so it looks up one page for them all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.hopper.attention import stream
from fewbits._kernels.runtime.launch import ConstexprStruct


@dataclass(frozen=True)
class Gather(ConstexprStruct):
    heads: int  # of keys
    teams: int
    team: int  # its CTAs
    gap: int  # after each tile, in steps
    stages: int
    tokens: int  # of a thread's run
    lanes: int  # along a token
    elements: int  # in 16 bytes
    k_pitch: int  # from one token of a page to the next
    v_pitch: int


class Lookup(NamedTuple):
    """It is made a step ahead of its use, which hides the table's latency."""

    kv_head: Any
    key: Any  # the step's first
    first: Any  # of the keys that may be read
    end: Any
    pages: Any  # of each run
    key_pages: Any  # of each key, where there are scales for each


@jit
def run_starts(G: gl.constexpr, C: gl.constexpr):
    RUNS: gl.constexpr = gl.BlockedLayout([1, 1, 1], [32 // G.lanes, 1, G.lanes], [gl.num_warps(), 1, 1], [2, 1, 0])
    return gl.arange(0, C.step // G.tokens, gl.SliceLayout(1, gl.SliceLayout(2, RUNS))) * G.tokens


@jit
def each_key(C: gl.constexpr):
    return gl.arange(0, C.step, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@jit
def look_up(source, cursor, G: gl.constexpr, C: gl.constexpr):
    block, key = stream.block_at(source, cursor, G, C), stream.key_at(cursor, C)
    first, end = flash.first_seen(block, C), gl.where(cursor.left > 0, block.num_keys, 0)
    keys = key + run_starts(G, C)
    pages, key_pages = flash.page_of(source.arguments, block, keys, keys < end, C), key
    if C.k.token_scales or C.v.token_scales:
        key_pages = flash.page_of(source.arguments, block, key + each_key(C), key + each_key(C) < end, C)
    return Lookup(block.kv_head, key, first, end, pages, key_pages)


@jit
def token_starts(source, lookup, X: gl.constexpr, PITCH: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    """Where each of a step's tokens starts, and whether it may be read, as columns."""
    TILE: gl.constexpr = gl.BlockedLayout([G.tokens, G.elements], [32 // G.lanes, G.lanes], [gl.num_warps(), 1], [1, 0])
    keys = (lookup.key + run_starts(G, C))[:, None]
    within, pages = gl.arange(0, G.tokens, gl.SliceLayout(0, keys.type.layout))[None, :], lookup.pages[:, None]
    ptrs = flash.token_ptrs(source.arguments, pages, lookup.kv_head, lookup.key * 0, X.data)
    ptrs = ptrs + (keys.to(gl.uint32) % C.page).to(gl.int64) * PITCH + within.to(gl.int64) * PITCH
    live = within < gl.where(pages.to(gl.uint32) < source.sizes.pages, lookup.end - keys, 0)
    if C.windowed:
        live &= within >= lookup.first - keys
    DOWN: gl.constexpr = gl.SliceLayout(1, TILE)
    ptrs, live = (
        gl.convert_layout(ptrs.reshape(C.step), DOWN, True),
        gl.convert_layout(live.reshape(C.step), DOWN, True),
    )
    return ptrs[:, None], live[:, None]


@jit
def column_ptrs(starts, FIRST: gl.constexpr, WIDTH: gl.constexpr, X: gl.constexpr):
    ptrs, live = starts
    columns = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, ptrs.type.layout))[None, :]
    return gl.multiple_of(ptrs + columns, [1, 16]), live & (columns < X.size)


@jit
def copy_columns(tile, starts, FIRST: gl.constexpr, X: gl.constexpr):
    """What may not be read becomes zeros."""
    ptrs, live = column_ptrs(starts, FIRST, tile.shape[1], X)
    gluon.async_load(tile, ptrs, live, cache_modifier=".cg")


@jit
def scale_ptrs(source, lookup, X: gl.constexpr, C: gl.constexpr):
    keys, pages = lookup.key + each_key(C), lookup.key_pages
    tokens = (keys.to(gl.uint32) % C.page).to(gl.int32)
    live = (pages.to(gl.uint32) < source.sizes.pages) & (keys >= lookup.first)
    return flash.token_ptrs(source.arguments, pages, lookup.kv_head, tokens, X.scale), live
