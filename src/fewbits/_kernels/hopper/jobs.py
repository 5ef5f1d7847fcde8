"""Which tile comes next, for each partition of the Hopper GEMM.

In a dense product every partition works that out alone. In a grouped one, tiles differ in cost, and programs that
drifted apart would stop sharing weights in L2. So a program draws each tile after its first from a counter, as late
as it can. The TMA warp does that, and posts the job in a mailbox for the others.

`work` is the groups, the shape, K, the bits of a work item that number its split, the most work items
that there can be, and the scratch memory.
"""

from fewbits._kernels.hopper.gluon import gl, jit, mbarrier
from fewbits._kernels.shared.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.shared.pdl import await_producer
from fewbits._kernels.shared.tiles import WINDOW, find_job, tile_position

FIELDS = gl.constexpr(32)  # one for each lane, since a reduction over a whole warp gives a uniform register


@jit
def dense_item(turn):
    return gl.program_id(0) + turn * gl.num_programs(0)


@jit
def dense_job(turn, work, C: gl.constexpr):
    M, N = work[1]
    split_bits, items = work[3:5]
    tile = dense_item(turn) >> split_bits
    if C.swapped and C.decoding is None:  # all of x is one tile
        row, column = tile * 0, tile * C.tile_columns
    else:
        i, j = tile_position(tile, gl.cdiv(M, C.tile_rows), gl.cdiv(N, C.tile_columns))
        row, column = i * C.tile_rows, j * C.tile_columns
        if C.shifts_back:
            # TMA is slow to fill rows past the end, so the last tile moves back to end with the last row. The
            # rows that it then shares with its neighbour are written twice, with the same bits.
            row = gl.maximum(gl.minimum(row, M - C.tile_rows), 0)
    return tile * 0, row, gl.where(dense_item(turn) < items, M, row), column


@jit
def counter_of(work):
    return work[5].to(gl.pointer_type(gl.int64))


@jit
def draw_job(turn, cursor, work, mailbox, C: gl.constexpr):
    """The TMA warp's next job, and its cursor."""
    if C.grouped:
        letter, posted, collected = mailbox
        mbarrier.wait(collected, turn & 1 ^ 1)
        tile = gl.program_id(0)
        if turn > 0:
            tile = gl.num_programs(0) + take_ticket(counter_of(work), "relaxed")
        lanes = gl.arange(0, WINDOW, gl.BlockedLayout([WINDOW // 32], [32], [1], [0]))
        job, cursor, tiles = find_job(tile, cursor, work[0], work[1], lanes, C.tile_rows, C.tile_columns, C.masked)
        field = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [1], [0]))
        letter.store(gl.where(field < 2, gl.where(field == 0, job[0], job[1]), gl.where(field == 2, job[2], job[3])))
        mbarrier.arrive(posted)
        # Every tile is followed by one draw, so this is the last.
        if (turn > 0) & (job[1] >= job[2]) & (tile == gl.num_programs(0) + tiles - 1):
            close_counter(counter_of(work))
        return job, cursor
    else:
        return dense_job(turn, work, C), cursor


@jit
def receive_job(turn, work, mailbox, C: gl.constexpr, OPENS: gl.constexpr = False):
    """Another partition's next job."""
    if C.grouped:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        letter, posted, collected = mailbox
        mbarrier.wait(posted, turn & 1)
        fields, field = letter.load(LAYOUT), gl.arange(0, FIELDS, LAYOUT)
        job = ()
        for i in gl.static_range(4):
            job += (gl.max(gl.where(field == i, fields, 0), 0),)
        if OPENS and (turn == 0) & (job[1] < job[2]):
            open_counter(counter_of(work), work[4])
        mbarrier.arrive(collected)
        return job
    else:
        return dense_job(turn, work, C)


@jit
def ready_counter(work, mailbox, C: gl.constexpr):
    """A spare warp opens the counter, before it collects the first job and so lets the TMA warp draw a second."""
    if C.grouped:
        turn = gl.to_tensor(0)
        live = turn == 0
        await_producer(C.pdl)
        while live:
            job = receive_job(turn, work, mailbox, C, True)
            live, turn = job[1] < job[2], turn + 1
