"""The host side that the GPU GEMMs share: how their kernels reach tensors, and their scratch memory."""

from typing import Any

import torch

from fewbits._ir import PACKED, Program, kept
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import check_storage
from fewbits._kernels.common.tile_eval import TensorView, TileProgram
from fewbits._kernels.problems import Gemm, Operand, Plan, Strided, cdiv
from fewbits._kernels.runtime.launch import Launch, Number, Opaque, Pointer, stored_pointer
from fewbits._kernels.runtime.target import Target

# The row count must never cause a compilation.
UNSPECIALIZED = ["M", "count", "split_bits", "sizes_stride"]
Shape = tuple[int, int, int]
_IN_MEMORY = ("load", "store")


def shares_scale(problem: Gemm, operand: Operand, tile_rows: int) -> bool:
    """Whether all the rows of a tile have the same scale. A single row does not count, to save a compilation."""
    is_x, block = operand is problem.x, problem.access(operand.scale).blocks[1]
    anywhere = is_x and problem.groups is not None and not problem.groups.masked  # where a tile may start
    return (block % tile_rows == 0 and not anywhere) or 1 < block == problem.shape[1 if is_x else 2]


def most_tiles(problem: Gemm, rows: int, columns: int) -> int:
    """How many tiles there are, or can be whatever the sizes of the groups."""
    (count, M, N), groups = problem.shape, problem.groups
    down = cdiv(M, rows) * count if groups is None or groups.masked else min(M // rows + count + 1, M)
    if down * cdiv(N, columns) >= 1 << 30 or (groups and M >= 1 << 30):
        raise ValueError(f"the product has shape {problem.shape}; it must have fewer than 2^30 tiles, and grouped rows")
    return down * cdiv(N, columns)


class GemmArguments:
    """Gathers the tensors that a kernel reaches through `tile_eval`, and then all the arguments that kernels share."""

    def __init__(self, problem: Gemm, target: Target) -> None:
        self._problem, self._target = problem, target
        self._pointers: list[Pointer] = []
        self._strides: list[int] = []
        self._views: dict[int, TensorView] = {}

    @property
    def views(self) -> list[TensorView]:
        """Those so far, in the order of the kernel's pointers."""
        return list(self._views.values())

    def shape_of(self, operand: Operand) -> Shape:
        count, M, N = self._problem.shape
        return count, M if operand is self._problem.x else N, self._problem.k

    def view(self, slot: int | None, shape: Shape, stored: bool = False) -> TensorView:
        assert slot is not None
        if slot not in self._views:
            access = self._problem.access(slot)
            self._views[slot] = self._describe(slot, shape, stored)
            self._pointers.append(stored_pointer(slot, access))
            self._strides += [*access.strides, access.blocks[1]]
        return self._views[slot]

    def _describe(self, slot: int, shape: Shape, stored: bool) -> TensorView:
        access, groups = self._problem.access(slot), self._problem.groups
        (count, rows, columns), (group_block, row_block, block) = shape, access.blocks
        check_storage(access.storage)
        packed, run = access.storage in PACKED, 16 // access.layout.dtype.itemsize
        # An axis of 1 is a block of 1 like any other, except where the tensor never had it.
        if row_block >= rows and (rows > 1 or not (stored or len(access.layout.shape) > 1)):
            row_block = 0
        block = 0 if block >= columns > 1 and not packed else block
        dense_axis, others, length = -1, access.strides, 0
        if block == 1 + packed and access.strides[2] == 1:
            dense_axis, others, length = 1, access.strides[:2], cdiv(columns, block)
        elif (row_block, block, access.strides[1]) == (1, 1, 1):
            # The rows of a group start and end anywhere.
            length = 1 if groups and rows == self._problem.shape[1] else rows
            dense_axis, others = 0, access.strides[::2]
        aligned = dense_axis >= 0 and access.layout.aligned and not any(each % run for each in (*others, length))
        row_bytes = (*access.strides[:2], cdiv(columns, block or columns))
        in_words = run == 16 and access.strides[2] == 1 and not any(each % 4 for each in row_bytes)
        return TensorView(
            index=len(self._pointers),
            storage=access.storage,
            group_block=0 if group_block >= count else group_block,
            row_block=-1 if row_block > 1 else row_block,
            column_block=block,
            packed=packed,
            dense_axis=dense_axis,
            run=run if aligned else 1,
            in_words=in_words and access.layout.aligned and block > 2,
        )

    def tile_program(self, program: Program, shape: Shape) -> TileProgram:
        views = [self.view(each.constant, shape, each.op == "store") for each in program if each.op in _IN_MEMORY]
        native = evaluator.is_native(program, self._problem.tensors, self._target)
        return _tile_program(program, tuple(views), self._problem.block, native)

    def common(self, splits: int, scratch: Strided) -> dict[str, Any]:
        """Call this last. The launch takes the scratch memory after the numbers."""
        problem, groups = self._problem, self._problem.groups
        first_number, (count, M, N) = len(problem.tensors), problem.shape
        return {
            "pointers": tuple(self._pointers),
            "strides": Opaque(self._strides),
            "numbers": tuple(Number(first_number + i) for i in range(problem.numbers)),
            "scratch": Pointer(first_number + problem.numbers, scratch),
            "sizes": groups and Pointer(groups.tensor, problem.access(groups.tensor).layout),
            "sizes_stride": problem.access(groups.tensor).strides[0] if groups else 0,
            "count": count,
            "M": M,
            "N": N,
            "split_bits": splits.bit_length() - 1,
        }


@kept
def _tile_program(program: Program, views: tuple[TensorView, ...], block: int, native: bool) -> TileProgram:
    """There is a view for each load and store."""
    rest = iter(views)
    steps = tuple(evaluator.step(each, next(rest) if each.op in _IN_MEMORY else None) for each in program)
    return TileProgram(steps, len(steps), block, native)


def gemm_plan(backend: str, kernel: str, tiles: dict[str, int], reason: str, launch: Launch, scratch: Strided) -> Plan:
    def run(*arguments: Any) -> None:
        launch(*arguments, torch.empty(scratch.shape, dtype=scratch.dtype, device=arguments[0].device))

    workspace = scratch.span * scratch.dtype.itemsize
    return Plan(backend, kernel, tiles, reason, run if workspace else launch, workspace, (launch,))
