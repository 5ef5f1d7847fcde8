"""Tiling a `CastTranspose` for a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import WHOLE
from fewbits._ir import PACKED, Node, accumulator, flatten, rebuild, rewritten, store, tensors_of
from fewbits._kernels.common import evaluator
from fewbits._kernels.portable.cast_transpose.kernel import cast_transpose_kernel
from fewbits._kernels.portable.elementwise.kernel import AxisTile, MapProgram
from fewbits._kernels.portable.elementwise.plan import Extent, view_of
from fewbits._kernels.problems import Access, Map, Plan, Strided, cdiv
from fewbits._kernels.problems.cast_transpose import CastTranspose, Copy
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch, Number, Opaque, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target
from fewbits._quant import fp8_quotient

_SIDE = 128  # of the largest block
_BLOCKS = ((1, 16), (1, 32), (1, 64), (1, _SIDE), (_SIDE, _SIDE))
_MOST_STEPS = 48  # of a program whose values fit the registers when a thread has 64 elements
_LONGER = 1 << 40  # added to each size that the kernel is compiled for, so that no block is a whole axis by chance


@dataclass(frozen=True)
class CastProgram(ConstexprStruct):
    """A program, and how it sees the tile."""

    program: MapProgram
    rows: AxisTile
    columns: AxisTile
    result: int  # the index of the value to return, counted from 1


class CastTile(NamedTuple):
    rows: int
    columns: int
    warps: int


def holds(copy: Copy) -> bool:
    """Whether the kernel can write a copy."""
    *outer, rows, columns = copy.blocks
    if max(copy.stores.shape) > 1 << 30:  # its indices are 32-bit
        return False
    return copy.has_one_scale or (set(outer) <= {1} and (rows, columns) in _BLOCKS)


def choose_tile(rows: Copy | None, columns: Copy | None, target: Target) -> CastTile:
    """A tile's sides are powers of two that hold whole blocks. One with blocks of several rows is a single block."""
    is_wide = (rows and _SIDE in rows.blocks[-2:]) or (columns and columns.blocks[-2] == _SIDE)
    width = _SIDE if is_wide else _SIDE // 2  # more CTAs at once hide more of each other's loads
    is_long = any(each and len(each.stores.program) > _MOST_STEPS for each in (rows, columns))
    return CastTile(_SIDE, width, (256 if is_wide or is_long else 128) // target.warp_size)


def plan_cast_transpose(problem: CastTranspose, target: Target, tile: CastTile) -> Plan:
    source, transposed = problem.source, problem.columns
    *outer, rows, columns = source.shape
    alike = transposed is not None and problem.alike and _is_fp8(transposed)
    if transposed and alike:  # its `accumulator` is then already what its data stores
        transposed = _with_data(transposed, lambda _: accumulator(0))
    tensors = _Tensors()
    row_tiles, column_tiles = cdiv(rows, tile.rows), cdiv(columns, tile.columns)
    programs = {
        "SOURCE": tensors.program_of(source, {}, Extent(tile.rows, 1, 1), Extent(1, tile.columns, tile.columns)),
        "ROWS": problem.rows and tensors.copy(_without_division(problem.rows), tile.rows, tile.columns),
        "COLUMNS": transposed and tensors.copy(_without_division(transposed), tile.columns, tile.rows),
    }
    partial_sums = Strided((math.prod(outer) * row_tiles * columns,), (1,), torch.float32, True)
    native = all(evaluator.is_native(each.program, each.tensors, target) for each in problem.plain)
    arguments = programs | {
        "pointers": tuple(tensors.pointers),
        "numbers": tuple(Number(len(source.tensors) + i) for i in range(source.numbers)),
        "fixed": tuple(stride * is_fixed for stride, is_fixed in zip(tensors.loose, tensors.fixed, strict=True)),
        "FIXED": sum(is_fixed << i for i, is_fixed in enumerate(tensors.fixed)),
        "loose": Opaque(tensors.loose),
        "sums": problem.sums and Pointer(problem.sums, partial_sums),
        "amax": problem.amax and Pointer(problem.amax, Strided((), (), torch.int32, False)),
        "rows": rows,
        "columns": columns,
        "length": _writable(transposed) if transposed else 0,
        "row_tiles": row_tiles if outer else None,
        "column_tiles": column_tiles,
        "PLAIN": _is_plain(source),
        "ALIKE": alike,
        "DATA": transposed and max(i for i, each in enumerate(tensors.pointers) if each.slot == _data(transposed)),
        "NATIVE": native,
    }
    num_ctas = math.prod(outer) * row_tiles * column_tiles
    if num_ctas >= 1 << 31:
        raise ValueError(f"x has shape {source.shape}, which is {num_ctas} tiles; it must have fewer than 2^31")
    options: dict[str, Any] = evaluator.options(target)
    if target.vendor == "cuda":  # ptxas would take all the registers, and leave no second CTA to hide the loads
        options |= {"maxnreg": min(target.registers // (2 * tile.warps * target.warp_size), 128)}
    launch = Launch(cast_transpose_kernel, num_ctas, arguments, pdl_mode(target), num_warps=tile.warps, **options)
    return Plan("portable", "cast_transpose", tile._asdict(), "one read for all the results", launch, 0, (launch,))


def _without_division(copy: Copy) -> Copy:
    """Each division has a branch, which keeps a thread's blocks from overlapping, and a slow path for zeros."""
    if not _is_fp8(copy):
        return copy
    copy = _with_data(copy, lambda value: fp8_quotient(*value.args) if value.op == "div" else value)
    return copy._replace(stores=copy.stores._replace(program=rewritten(copy.stores.program, _without_branch)))


def _without_branch(node: Node) -> Node:
    """Only a computed scale has a constant divisor. It keeps only normal quotients, which a GPU then gets right."""
    if node.op == "div_by_scale" or (node.op == "div" and node.args[1].op == "constant"):
        return replace(node, op="div_by_scale", constant="quick")
    return node


def _with_data(copy: Copy, change: Callable[[Node], Node]) -> Copy:
    data, *parameters = (node for node in rebuild(copy.stores.program, lambda node: node) if node.op == "store")
    program = flatten([store(data.constant, change(data.args[0])), *parameters])
    return copy._replace(stores=copy.stores._replace(program=program))


def _is_fp8(copy: Copy) -> bool:
    access: Any = copy.stores.tensors[_data(copy)]
    return access.storage in ("e4m3", "e5m2")


def _data(copy: Copy) -> int:
    return tensors_of(copy.stores.program, ["store"])[0]


def _is_plain(source: Map) -> bool:
    access = source.tensors[source.program[0].constant] if [step.op for step in source.program] == ["load"] else None
    is_bf16 = access is not None and access.storage == "bf16" and access.blocks[-2:] == (1, 1)
    return is_bf16 and 1 not in source.shape[-2:]


def _writable(copy: Copy) -> int:
    """How much of each row to write. A multiple of 16 gives wide stores, and one kernel for any length."""
    stores, length = copy.stores, copy.stores.shape[-1]
    data = _data(copy)
    accesses: Any = stores.tensors
    others = [accesses[slot].blocks[-1] for slot in tensors_of(stores.program) if slot != data]
    ends_in_a_byte = accesses[data].storage in PACKED and length % 2 == 1
    if ends_in_a_byte or any(block % 16 and block != length for block in others):
        return length
    return padded if (padded := cdiv(length, 16) * 16) <= copy.length else length


class _Tensors:
    """Gathers the pointers and strides of all three programs."""

    def __init__(self) -> None:
        self.pointers: list[Pointer] = []
        self.fixed: list[bool] = []  # whether the kernel is specialised on each stride
        self.loose: list[int] = []

    def copy(self, copy: Copy, height: int, width: int) -> CastProgram:
        rows, columns = (1, width) if copy.has_one_scale else copy.blocks[-2:]
        assert rows in (1, height) and columns <= width
        data, scale, *rest = tensors_of(copy.stores.program, ["store"])
        accesses: Any = copy.stores.tensors
        blocks = {data: (1, 1 + (accesses[data].storage in PACKED)), scale: copy.blocks[-2:]}
        blocks |= {slot: blocks[scale] for slot in rest if accesses[slot].storage == "int32"}  # zero points
        down, across = Extent(height // rows, rows, rows), Extent(width // columns, columns, columns)
        return self.program_of(copy.stores, blocks, down, across)

    def program_of(self, problem: Map, blocks: dict[int, Any], down: Extent, across: Extent) -> CastProgram:
        """`blocks` has those of the tensors whose blocks may be longer than an axis."""
        longer = problem._replace(shape=tuple(size + _LONGER for size in problem.shape[-2:]))
        views = {}
        for slot in tensors_of(problem.program):
            tensor: Any = problem.tensors[slot]
            ends = zip(tensor.blocks[-2:], tensor.strides[-2:], problem.shape[-2:], strict=True)
            own = blocks.get(slot) or [WHOLE if block == size and not stride else block for block, stride, size in ends]
            own = tuple(size if block == WHOLE else block for block, size in zip(own, longer.shape, strict=True))
            views[slot] = view_of(longer, tensor._replace(blocks=own), down, across, len(self.pointers))
            self._add(slot, tensor, own == (1, 1) or tensor.storage in PACKED)
        steps = tuple(
            evaluator.step(each, views[each.constant] if each.op in ("load", "store") else None)
            for each in problem.program
        )
        result = next((each.args[0] + 1 for each in problem.program if each.op == "store"), len(steps))
        return CastProgram(MapProgram(steps, len(steps)), AxisTile(*down, False), AxisTile(*across, False), result)

    def _add(self, slot: int, tensor: Access, has_elements: bool) -> None:
        block, stride = (tensor.blocks[0], tensor.strides[0]) if len(tensor.blocks) > 2 else (1, 0)
        self.pointers.append(stored_pointer(slot, tensor))
        self.loose += [*tensor.strides[-2:], block, stride]
        self.fixed += [*(has_elements or each == 1 for each in tensor.strides[-2:]), False, has_elements]
