"""The parts of a GEMM that are compiled for each program: dequantizing an operand, and the epilogue.

A routine runs a program over a patch of one group's matrix, as a tile of a `Map` would, between the call's tensors
and buffers in scratch memory. The mainloops call it through a pointer, and so are compiled only once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Instruction, Node, Program, flatten, rebuild, tensors_of
from fewbits._kernels.cpu.elementwise.kernel import evaluate_once, evaluate_tile, find_buffers
from fewbits._kernels.cpu.elementwise.memory import Along, Corner, Tile
from fewbits._kernels.cpu.elementwise.tiling import AxisStride, Level, TensorKind, Variant, axis_stride, place_buffers
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.cpu.jit.simd import I64, Value, invoke, loop, read
from fewbits._kernels.problems import Access, Gemm

TILE_ROWS, TILE_COLUMNS = 16, 512


class Routine(NamedTuple):
    code: Any
    columns: int  # of a tile
    segment: int
    block_segments: int
    block_rows: int
    whole_steps: int
    numbers: int  # the place of its first among the call's arguments
    offsets: Any  # from `place_buffers`
    tensors: Any  # for each, its place among the call's arguments and an `AxisStride` for each axis
    scratch: int


class Patch(NamedTuple):
    routine: Any
    arguments: Any
    scratch: Any
    group: Any
    row: Any
    rows: Any
    column: Any
    columns: Any
    buffer: Any  # where the first holds the patch's first element
    pitch: Any  # bytes from one row of a buffer to the next
    gap: Any  # and from one buffer to the next


def run(routine: Value, task: Any, rows: tuple[Any, Any], columns: tuple[Any, Any], *buffers: Value | int) -> None:
    """Rows and columns are each a first and a count, and `buffers` are the last fields of a `Patch`."""
    buffer, pitch, gap = (*buffers, 0, 0, 0)[:3]
    patch = Patch(routine, task.arguments, task.spare, task.group, *rows, *columns, buffer, pitch, gap)
    invoke(read(Routine, routine).code, patch)


def epilogue_routine(problem: Gemm, program: Program) -> Routine:
    """Runs an epilogue on a buffer of float32 for each product. Patches start at multiples of `column_unit`."""
    products = 1 + max((step.constant for step in program if step.op == "accumulator"), default=-1)
    loads = [replace(i, op="load", constant=~i.constant) if i.op == "accumulator" else i for i in program]
    return _routine(problem, problem.tensors, tuple(loads), ["f32"] * products, problem.shape[2], column_unit(problem))


def column_unit(problem: Gemm) -> int:
    return max(problem.block, WIDTH)


def dequant_routine(problem: Gemm, values: Sequence[Node], storage: str, unit: int, piece: int = 1) -> Routine:
    """Writes each of an operand's values to a buffer. Patches start at multiples of `unit` columns.

    A column stands for `piece` elements along K, which must share their place in every tensor that is loaded.
    """
    program = flatten(Node("store", value.type, (value,), ~place) for place, value in enumerate(values))
    tensors = list(problem.tensors)
    for place in tensors_of(program, ["load"]):
        groups, rows, block = problem.access(place).blocks
        tensors[place] = problem.access(place)._replace(blocks=(groups, rows, -(-block // piece)))
    return _routine(problem, tensors, program, [storage] * len(values), -(-problem.depth // piece), unit)


def element(program: Program) -> Node:
    return rebuild(program, lambda node: node)[-1]


def _routine(
    problem: Gemm, accesses: Sequence[Any], program: Program, buffers: list[str], size: int, unit: int
) -> Routine:
    """In the program, buffer i is tensor ~i."""
    # Tensors and numbers are numbered afresh, so that a routine is compiled once wherever they stand in a call.
    used = [step.constant for step in program if step.op in ("load", "store") and step.constant >= 0]
    places = list(dict.fromkeys(used))
    slots = {place: slot for slot, place in enumerate([~i for i in range(len(buffers))] + places)}
    first_number = min((step.constant for step in program if step.op == "number"), default=0)

    def renumbered(step: Instruction) -> Instruction:
        if step.op == "number":
            return replace(step, constant=step.constant - first_number)
        return replace(step, constant=slots[step.constant]) if step.op in ("load", "store") else step

    program = tuple(map(renumbered, program))
    tensors: dict[int, Access] = {slots[place]: accesses[place] for place in places}
    kinds = [TensorKind(storage, Level.ELEMENT, False) for storage in buffers]
    kinds += [_kind(tensor, size, unit) for tensor in tensors.values()]
    variant = Variant(program, tuple(kinds), Level.SEGMENT)

    block = problem.block if any(step.op == "block_max" for step in program) else 0
    edges = [tensor.blocks[2] for slot, tensor in tensors.items() if kinds[slot].level is Level.SEGMENT]
    edges = [edge for edge in (*edges, block) if 0 < edge < size]
    segment = math.gcd(TILE_COLUMNS, unit, *edges) if edges else TILE_COLUMNS
    strided = [slot for slot, tensor in tensors.items() if kinds[slot].dense and tensor.strides[2] != 1]
    strided = strided if size >= WIDTH else []  # short rows are read one element at a time anyway
    columns = min(size, TILE_COLUMNS)
    offsets, scratch = place_buffers(variant, TILE_ROWS, columns, segment, strided)
    axis_strides = [(place, *[n for axis in range(3) for n in axis_stride(accesses[place], axis)]) for place in places]
    return Routine(
        code=deferred(_kernel, variant, len(buffers)),
        columns=columns,
        segment=segment,
        block_segments=-(-block // segment),
        block_rows=1,
        whole_steps=not any(kinds[slot].storage in PACKED for slot in strided),
        numbers=len(problem.tensors) + first_number,
        offsets=offsets,
        tensors=tuple(field for record in axis_strides for field in record),
        scratch=scratch,
    )


def _kind(tensor: Access, size: int, unit: int) -> TensorKind:
    """Only the columns decide it, so neither a new row count nor a new stride compiles anything."""
    block = tensor.blocks[2]
    if block == 1 or tensor.storage in PACKED:
        return TensorKind(tensor.storage, Level.ELEMENT, False)
    by_segment = block >= size or math.gcd(block, unit) % WIDTH == 0
    return TensorKind(tensor.storage, Level.SEGMENT if by_segment else Level.ELEMENT, True)


def _kernel(variant: Variant, buffers: int, address: Value) -> None:
    patch = read(Patch, address)
    routine, zero, one = read(Routine, patch.routine), address.like(0), address.like(1)
    once = evaluate_once(variant, {}, patch.arguments + routine.numbers * 8)
    kept = find_buffers(variant, patch.scratch, routine.offsets)
    with loop(0, patch.rows, TILE_ROWS) as row, loop(0, patch.columns, routine.columns) as column:
        corners = {}
        for slot, kind in enumerate(variant.tensors):
            if slot < buffers:
                size = address.like(STORED[kind.storage].size)
                start = patch.buffer + patch.gap * slot + row * patch.pitch + column * size
                corners[slot] = Corner(start, Along(one, size, zero), Along(one, patch.pitch, zero))
            else:
                record = routine.tensors + (slot - buffers) * (8 + 3 * size_of(AxisStride))
                corners[slot] = _corner(patch.arguments, record, patch.group, patch.row + row, patch.column + column)
        tile = Tile((patch.columns - column).min(routine.columns), (patch.rows - row).min(TILE_ROWS), one > 0, corners)
        evaluate_tile(variant, routine, tile, kept, patch.scratch, once, in_squares=True)


def _corner(arguments: Value, record: Value, *indices: Value) -> Corner:
    address, alongs = (arguments + record.load(I64) * 8).load(I64), []
    for axis, index in enumerate(indices):
        block, stride = read(AxisStride, record + 8 + axis * size_of(AxisStride))
        address += index // block * stride
        alongs.append(Along(block, stride, index % block))
    return Corner(address, alongs[2], alongs[1])
