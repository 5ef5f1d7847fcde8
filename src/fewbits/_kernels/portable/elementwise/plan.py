"""Tiling a `Map` for a GPU."""

import math
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Program, kept
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import check_storage
from fewbits._kernels.portable.elementwise.kernel import AxisTile, MapProgram, MapView, map_kernel
from fewbits._kernels.problems import Access, Map, Plan, cdiv, next_power_of_2
from fewbits._kernels.problems.passes import plan_in_passes
from fewbits._kernels.runtime.launch import Launch, Number, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

TILE_SIZE = 4096  # elements
MAX_BLOCK_SIZE = 32768  # the most that a CTA's registers hold
WIDTH = 512  # columns of a tile with many small blocks, which leaves 8 rows to fill a sector of scales
LEAST_WIDTH = 32  # so that a row of a tile is at least a sector


class Extent(NamedTuple):
    """A tile along one axis, as an `AxisTile` describes it."""

    blocks: int
    width: int
    block: int

    @property
    def size(self) -> int:
        return self.blocks * self.width

    def is_ragged(self, length: int) -> bool:
        return (self.block or length) % self.width != 0 or length % self.width != 0

    def tiles(self, length: int) -> int:
        if self.block > self.width:
            return length // self.block * cdiv(self.block, self.width) + cdiv(length % self.block, self.width)
        return cdiv(length, self.blocks * (self.block or self.width))


def holds_blocks(problem: Map) -> bool:
    *outer, row_block, _ = problem.blocks
    holds_rows = row_block == 1 and problem.uses("row_sum")
    return set(outer) <= {1} and (holds_rows or math.prod(_least_tile(problem)) <= MAX_BLOCK_SIZE)


def _least_tile(problem: Map, holding_blocks: bool = True) -> tuple[int, int]:
    """The rows and columns that a tile must have for the program's reductions."""
    columns, (row_block, block) = problem.shape[-1], problem.blocks[-2:]
    height, width = (next_power_of_2(row_block), next_power_of_2(block)) if holding_blocks else (1, 1)
    if problem.uses("row_sum"):
        width = next_power_of_2(block) * next_power_of_2(cdiv(columns, block))
    return height, max(width, min(LEAST_WIDTH, next_power_of_2(columns)), 2)  # 4-bit data comes in pairs


def _tile(problem: Map) -> tuple[Extent, Extent]:
    (rows, columns), (row_block, block) = problem.shape[-2:], problem.blocks[-2:]
    height, least = _least_tile(problem, problem.uses("block_max"))
    size = max(TILE_SIZE // 2 if problem.uses("row_max") else TILE_SIZE, height * least)
    first = next((tensor for tensor in problem.tensors if tensor and tensor.blocks[-2:] == (1, 1)), None)
    if rows > 1 and first and first.strides[-2] < first.strides[-1]:  # column-major: read long runs down the columns
        wanted = 64
    else:
        wanted = WIDTH if rows > 1 and block < columns and (row_block == 1 or block == 1) else size
    padded = next_power_of_2(block) * next_power_of_2(cdiv(columns, block))
    across = _extent(columns, block, max(least, min(wanted, size // height, padded)), several=True)
    return _extent(rows, row_block, max(size // across.size, 1), several=row_block == 1), across


def _extent(length: int, block: int, room: int, several: bool) -> Extent:
    width = next_power_of_2(block)
    if block == length > 1:
        return Extent(1, min(width, room), 0)
    return Extent(room // width if several and width < room else 1, min(width, room), block)


def row_tile(problem: Map, width: int) -> tuple[Extent, Extent]:
    """A tile of one row, of `width` columns unless the row is shorter or a maximum covers more."""
    columns, block = problem.shape[-1], problem.blocks[-1]
    padded = next_power_of_2(block) * next_power_of_2(cdiv(columns, block))
    room = max(_least_tile(problem, problem.uses("block_max"))[1], min(width, padded))
    return Extent(1, 1, 1), _extent(columns, block, room, several=True)


def program_arguments(problem: Map, down: Extent, across: Extent, target: Target) -> dict[str, Any]:
    """What a kernel needs in order to run the program on a tile."""
    pointers: list[Pointer] = []
    strides, views = [], {}
    for slot, tensor in enumerate(problem.tensors):
        if tensor is not None:
            views[slot] = view_of(problem, tensor, down, across, len(pointers))
            pointers.append(stored_pointer(slot, tensor))
            by_axis = list(zip(tensor.blocks, tensor.strides, strict=True))[-3::-1]
            strides.append((*tensor.strides[-2:], *(each for pair in by_axis for each in pair)))
    return {
        "pointers": tuple(pointers),
        "numbers": tuple(Number(len(problem.tensors) + i) for i in range(problem.numbers)),
        "strides": tuple(strides),
        "PROGRAM": _map_program(problem.program, tuple(views.items()), target.batch_invariant),
        "ROWS": AxisTile(*down, down.is_ragged(problem.shape[-2])),
        "COLUMNS": AxisTile(*across, across.is_ragged(problem.shape[-1])),
        "NATIVE": evaluator.is_native(problem.program, problem.tensors, target),
    }


@kept
def _map_program(program: Program, views: tuple[tuple[int, Any], ...], batch_invariant: bool) -> MapProgram:
    by_slot, order = dict(views), {"row_sum": batch_invariant}  # whether it is fixed
    in_memory = "load", "store", "store_max"
    details = [by_slot[each.constant] if each.op in in_memory else order.get(each.op) for each in program]
    steps = tuple(map(evaluator.step, program, details))
    return MapProgram(steps, len(steps))


def plan_passes(problem: Map, target: Target) -> Plan:
    """Of any `Map`, where `plan_map` takes only a collapsed one whose maxima a tile holds."""
    return plan_in_passes(problem, holds_blocks, lambda each, followed: plan_map(each, target, followed))


def plan_map(problem: Map, target: Target, followed_by_ours: bool = False) -> Plan:
    *outer, rows, columns = problem.shape
    down, across = _tile(problem)
    assert not problem.uses("block_max") or (down.width >= problem.blocks[-2] and across.width >= problem.blocks[-1])
    assert not problem.uses("row_sum") or across.tiles(columns) == 1
    row_tiles, column_tiles = down.tiles(rows), across.tiles(columns)
    shift = 31 + (column_tiles - 1).bit_length()
    arguments = program_arguments(problem, down, across, target) | {
        "outer_sizes": tuple(outer[::-1]),
        "rows": rows,
        "columns": columns,
        "row_tiles": row_tiles,
        "column_tiles": column_tiles,
        "magic": cdiv(1 << shift, column_tiles),  # exact for every dividend below 2^31
        "shift": shift,
    }
    # A large tile is one reduction, which is cheaper among fewer threads.
    size = down.size * across.size
    warps = min(max(size // ((64 if size > TILE_SIZE else 32) * target.warp_size), 1), 1024 // target.warp_size)
    num_ctas, pdl = math.prod(outer) * row_tiles * column_tiles, pdl_mode(target, followed_by_ours)
    if num_ctas >= 1 << 31:
        raise ValueError(f"this layout needs {num_ctas} tiles; it must need fewer than 2^31, so make it contiguous")
    launch = Launch(map_kernel, num_ctas, arguments, pdl, num_warps=warps, **evaluator.options(target))
    kernel = "maximum" if problem.uses("store_max") else "map"
    tiles = {"rows": down.size, "columns": across.size, "warps": warps}
    return Plan("portable", kernel, tiles, "one pass", launch, 0, (launch,))


def view_of(problem: Map, tensor: Access, down: Extent, across: Extent, index: int) -> MapView:
    (rows, columns), (row_block, block) = problem.shape[-2:], tensor.blocks[-2:]
    packed = _is_packed(tensor)
    check_storage(tensor.storage)
    # An axis of 1 is a block of 1 like any other.
    row_block, block = 0 if row_block == rows > 1 else row_block, 0 if block == columns > 1 and not packed else block
    return MapView(
        index=index,
        storage=tensor.storage,
        row_block=row_block,
        column_block=block,
        rows_nest=_nests(down, row_block),
        columns_nest=not packed and _nests(across, block),
        repeated=row_block == 0 and block == 1 and (down.width == 1 or across.width > 1),
        in_pairs=(across.block % 2 == 0 or across.block == 1) and (packed or _loads_words(problem, tensor)),
        packed=packed,
        packed_odd=packed and columns % 2 == 1,
    )


def _loads_words(problem: Map, tensor: Access) -> bool:
    """Whether to load 16-bit floats in pairs, which gives the load the shape, and so the layout, of a 4-bit store."""
    stored = [problem.tensors[step.constant] for step in problem.program if step.op == "store"]
    return (
        tensor.storage in ("f16", "bf16")
        and any(map(_is_packed, stored))
        and not any(each is tensor for each in stored)
        and (tensor.blocks[-1], tensor.strides[-1], tensor.layout.aligned) == (1, 1, True)
        and all(each % 2 == 0 for each in (problem.shape[-1], *tensor.strides[:-1]))
    )


def _is_packed(tensor: Access | None) -> bool:
    return tensor is not None and tensor.storage in PACKED


def _nests(extent: Extent, block: int) -> bool:
    """Whether each run of `extent.width` elements lies within one `block`."""
    return block % (extent.block or extent.width) == 0
