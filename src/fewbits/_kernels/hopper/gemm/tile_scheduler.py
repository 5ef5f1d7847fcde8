"""The tile scheduler: which tile comes next, for each warp of a persistent Hopper GEMM. A `wave` counts a CTA's tiles.

In a dense GEMM every warp works that out alone. In a grouped one, tiles differ in cost, and CTAs that drifted apart
would stop sharing weights in L2. So a CTA draws each tile after its first from a counter, as late as it can. One warp
does that, and posts the `WorkTile` in a mailbox for the others.
"""

from collections import namedtuple
from typing import Any, NamedTuple

import torch

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm import tile_coords
from fewbits._kernels.common.gemm.tile_coords import GroupCursor, GroupSizes, TileOrder, WorkTile
from fewbits._kernels.gluon import gl, jit, mbarrier
from fewbits._kernels.gluon.pipeline import barriers
from fewbits._kernels.problems import Strided
from fewbits._kernels.runtime.counters import TAG, close_counter, open_counter
from fewbits._kernels.runtime.target import Target

COUNTER = Strided((2,), (1,), torch.float32, True)
FIRST_TICKET = gl.constexpr(TAG.value % (1 << 32))
FIELDS = gl.constexpr(32)  # one for each lane, since a reduction over a whole warp gives a uniform register
# Triton's own atomic waits for its result. This leaves its low word in the first lane.
_DRAW = gl.constexpr(
    "{ .reg .pred p; .reg .b32 t; .reg .b64 seen; mov.u32 t, %laneid; setp.lt.u32 p, t, $2; mov.u64 seen, 0;"
    "@p atom.relaxed.gpu.global.add.u64 seen, [$1], 1; cvt.u32.u64 $0, seen; }"
)
_FIRST_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, 0, 31, -1;")
Mailbox = namedtuple("Mailbox", "buffer full empty")  # the buffer holds one `WorkTile`


class SchedulerParams(NamedTuple):
    groups: GroupSizes
    M: Any
    N: Any
    along_k: Any  # a `KStages`
    num_items: Any  # the most tiles that there can be
    scratch: Any
    order: TileOrder  # of a dense GEMM


def launch_options(target: Target, warpgroups: int) -> dict[str, Any]:
    """Every warp starts with `maxnreg` registers. The producers then give theirs to the consumers."""
    return evaluator.options(target) | {"num_warps": 4, "maxnreg": 168 if warpgroups == 2 else 128}


@jit
def dense_work(tile, live, M, order, C: gl.constexpr):
    row, column = tile * 0, tile * C.tile_columns
    if C.tile_rows < M:
        row_tiles, column_tiles = order.row_tiles.to(gl.int32), order.column_tiles.to(gl.int32)
        i, j = tile_coords.tile_position(tile, row_tiles, column_tiles, C.band, order)
        row, column = i * C.tile_rows, j * C.tile_columns
        # TMA is slow to fill rows past the end, so the last tile moves back to end with the last row. The rows that
        # it then shares with its neighbour are written twice, with the same bits.
        if C.rows_are_independent:
            row = gl.minimum(row, M - C.tile_rows)
    return WorkTile(tile * 0, row, gl.where(live, M, row), column)


@jit
def counter_of(sched):
    return sched.scratch.to(gl.pointer_type(gl.int64))


@jit
def open_mailbox(RECEIVERS: gl.constexpr):
    buffer = gl.allocate_shared_memory(gl.int32, [FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(buffer, barriers(1, 1).index(0), barriers(1, RECEIVERS).index(0))


@jit
def draw_ticket(wave, work, sched):
    """For the tile after this one, if this one has rows. Only `post_drawn_work` waits for it."""
    live = work.row < work.row_end
    if live & (wave == 0):
        open_counter(counter_of(sched), sched.num_items)
    return gl.inline_asm_elementwise(_DRAW, "=r,l,r", [counter_of(sched), live.to(gl.int32)], gl.int32, False, 1)


@jit
def post_drawn_work(wave, ticket, cursor, sched, mailbox, C: gl.constexpr):
    """Finds the next work tile and posts it. Gives it, and the cursor."""
    drawn = gl.inline_asm_elementwise(_FIRST_LANE, "=r,r", [ticket], gl.int32, False, 1) - FIRST_TICKET
    tile = gl.where(wave > 0, gl.num_programs(0) + drawn, gl.program_id(0))
    lanes = gl.arange(0, tile_coords.WINDOW, gl.BlockedLayout([tile_coords.WINDOW // 32], [32], [1], [0]))
    work, cursor, tiles = tile_coords.find_work(
        tile, cursor, sched.groups, sched.M, sched.N, lanes, C.tile_rows, C.tile_columns, C.masked, C.band
    )
    mbarrier.wait(mailbox.empty, wave & 1 ^ 1)
    field = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [1], [0]))
    group, row, end, column = work
    mailbox.buffer.store(gl.where(field < 2, gl.where(field == 0, group, row), gl.where(field == 2, end, column)))
    mbarrier.arrive(mailbox.full)
    # Every tile is followed by one ticket, so this is the last.
    if (wave > 0) & (work.row >= work.row_end) & (tile == gl.num_programs(0) + tiles - 1):
        close_counter(counter_of(sched))
    return work, cursor


@jit
def scheduler_warp(sched, mailbox, C: gl.constexpr):
    """It draws a tile once the producers have both released the one before.

    A tile of few stages would not hide the draw, so then each CTA makes up its tickets, in a fixed order.
    """
    wave = gl.to_tensor(0)
    cursor, ticket, live = GroupCursor(wave, wave, wave), wave, wave == 0
    while live:
        work, cursor = post_drawn_work(wave, ticket, cursor, sched, mailbox, C)
        if sched.along_k.total > C.draws_ahead:
            mbarrier.wait(mailbox.empty, wave & 1)
            ticket = draw_ticket(wave, work, sched)
        else:
            ticket = FIRST_TICKET + gl.program_id(0) + wave * gl.num_programs(0)
        live, wave = work.row < work.row_end, wave + 1


@jit
def peek_mailbox(wave, mailbox):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    mbarrier.wait(mailbox.full, wave & 1)
    fields, field = mailbox.buffer.load(LAYOUT), gl.arange(0, FIELDS, LAYOUT)
    found = ()
    for i in gl.static_range(4):
        found += (gl.max(gl.where(field == i, fields, 0), 0),)
    return WorkTile(*found)  # type: ignore[call-arg]


@jit
def release_mailbox(mailbox):
    mbarrier.arrive(mailbox.empty)


@jit
def receive_work(wave, mailbox):
    work = peek_mailbox(wave, mailbox)
    release_mailbox(mailbox)
    return work
