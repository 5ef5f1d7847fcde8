"""Running the epilogue on a warpgroup's accumulators.

It is computed in the accumulators' layout, where a thread has two neighbouring columns. Whole tiles of narrow
elements are loaded and stored in runs of 16 bytes instead, and change layout within each warp.
"""

from collections import namedtuple

from fewbits._kernels.common.tile_eval import fetch, put, run_with
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import END_BLOCK
from fewbits._kernels.hopper.gemm.config import WGMMA_M

LONG = gl.constexpr(12)  # steps from which one copy of a program serves all boxes, to spare the instruction cache
LONG_BOX = gl.constexpr(64)  # its columns: with more it spills
# `TileCoords`, and the first row, from which they can be made again in another layout.
EpilogueCoords = namedtuple("EpilogueCoords", "group rows columns first_column row_end column_end first_row")


@constexpr_function
def runs_layout(columns: int, run: int, warps: int):
    """Each warp keeps the 16 rows that it has in the accumulator."""
    lanes = max(min(columns // run, 8), 2)
    return gl.BlockedLayout([lanes // 2, run], [32 // lanes, lanes], [4, warps // 4], [1, 0])


@constexpr_function
def rows_layout(warps: int):
    """A warp has whole rows of a box that is 16 columns for each warp."""
    return gl.BlockedLayout([1, 8], [16 // warps, 2 * warps], [warps, 1], [1, 0])


@constexpr_function
def result_layout(columns: int, swap_ab: bool, warps: int = 4):
    """wgmma's, as [rows of x, rows of w]. Under its own name, a single column is copied into every register."""
    registers = [[0, 1], [8, 0]] + [[0, 1 << bit] for bit in range(3, columns.bit_length() - 1)]
    bases = (
        registers,
        [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
    )
    order = -1 if swap_ab else 1
    levels = [[each[::order] for each in level] for level in bases]
    return gl.DistributedLinearLayout(*levels, [], [16 * warps, columns][::order])


@jit
def make_coords(group, row, end, column, N, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return EpilogueCoords(group, rows[:, None], columns[None, :], column, end, N, row)


@jit
def in_runs(coords, COLUMNS: gl.constexpr, T: gl.constexpr):
    """The same tile's coordinates for wide accesses, or for the bytes of 4-bit data."""
    group, _, _, column, end, N, row = coords
    if T.packed:
        column, N = column // 2, N - N // 2
    return make_coords(
        group,
        row,
        end,
        column,
        N,
        coords.rows.shape[0],
        COLUMNS,
        runs_layout(COLUMNS, T.run, gl.num_warps()),
    )


@jit
def fetch_tile(arguments, coords, T: gl.constexpr):
    if T.wide and not T.packed and coords.rows.shape[0] >= WGMMA_M:
        tile = fetch(arguments, in_runs(coords, coords.columns.shape[1], T), T)
        gl.inline_asm_elementwise(END_BLOCK, "=r", [], gl.int32, False, 1)
        return tile
    else:
        return fetch(arguments, coords, T)


@jit
def arrange(tile, coords):
    return gl.convert_layout(tile, coords.rows.type.layout) if len(tile.shape) > 0 else tile


@jit
def put_tile(stored, arguments, coords, T: gl.constexpr):
    if T.packed or (T.wide and coords.rows.shape[0] >= WGMMA_M):
        runs = in_runs(coords, coords.columns.shape[1] // (2 if T.packed else 1), T)
        put(arrange(stored, runs), arguments, runs, T)
    else:
        put(stored, arguments, coords, T)


@jit
def finish(results, arguments, work, N, P: gl.constexpr, C: gl.constexpr, PUT: gl.constexpr):
    """Runs a program on each box of a warpgroup's columns. `results` are those of one weight, and then the other's."""
    WIDTH: gl.constexpr = results[0].shape[1]
    BOXES: gl.constexpr = len(results) // C.weights
    first = work.column // WIDTH
    if BOXES == 1 or P.count < LONG:
        for i in gl.static_range(BOXES):
            if not C.overhangs or (first + i) * WIDTH < N:
                finish_box(results[i::BOXES], arguments, work, first + i, N, P, C, PUT)
    else:
        for box in range(first, gl.minimum(first + BOXES, gl.cdiv(N, WIDTH))):
            finish_box(results[::BOXES], arguments, work, box, N, P, C, PUT)
            results = results[1:] + results[-1:]


@jit
def finish_box(results, arguments, work, box, N, P: gl.constexpr, C: gl.constexpr, PUT: gl.constexpr):
    ROWS: gl.constexpr = results[0].shape[0]
    WIDTH: gl.constexpr = results[0].shape[1]
    LAYOUT: gl.constexpr = rows_layout(gl.num_warps()) if C.regroups else results[0].type.layout
    arranged = ()
    for i in gl.static_range(len(results)):
        arranged += (gl.convert_layout(results[i], LAYOUT),)
    end = box * WIDTH + WIDTH if C.whole_boxes else N
    coords = make_coords(work.group, work.row, work.row_end, box * WIDTH, end, ROWS, WIDTH, LAYOUT)
    run_with(arranged, arguments, coords, P, fetch_tile, arrange, PUT)
