"""The product whose groups are ranges of K, which is the gradient of the experts' weights.

Its inputs are the tensors of x and of w, and `offs`. Its constants are a word and a dtype for x and for w, and the
result's dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._ir import accumulator, constant, flatten, store
from fewbits._kernels.problems import NOTHING_TO_DO, Access, Gemm, Groups, Plan, Strided
from fewbits._ops.core import backends
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import ABSENT, Source, lone_format, source_shape, tensor_names
from fewbits._ops.core.operation import Operation
from fewbits._ops.gemm.api import flatten_operand
from fewbits._ops.gemm.lowering import Side, wire_operand
from fewbits._ops.gemm.pairing import check_pairing


def gemm_along_k(x: Source, w: Source, offs: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    """[E, M, N]: for each group, `x[:, group] @ w[:, group].mT`. That of an empty group is 0, whatever the scales.

    Args:
        x: [M, K], as in `gemm`.
        w: [N, K], likewise.
        offs: [E] int32: where each group ends. Each is clamped to K, and rounded down to a multiple of `K_GROUP_UNIT`.
        to: The result's dtype.
    """
    tensors: list[Any] = []
    numbers: list[float] = []
    words = (*flatten_operand("x", x, tensors, numbers), *flatten_operand("w", w, tensors, numbers), FLOATS[to])
    return _operation([*tensors, offs], words, numbers, ())[0]


def _sides(constants: StaticArgs) -> tuple[Side, Side]:
    return Side("x", *constants[:2]), Side("w", *constants[2:4])


def _shapes(inputs: Sequence[Any], constants: StaticArgs) -> list[tuple[int, ...]]:
    rest = iter(inputs)
    return [source_shape(side.word, rest) for side in _sides(constants)]


def _names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    return [*(name for side in _sides(constants) for name in tensor_names(side.name, side.word)), "offs"], ["out"]


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    (x, w), sides, offs = _shapes(inputs, constants), _sides(constants), inputs[-1]
    if len(x) != 2 or len(w) != 2 or x[1] != w[1]:
        raise ValueError(f"x has shape {x} and w has {w}; they must be [M, K] and [N, K]")
    if offs.ndim != 1 or offs.dtype != torch.int32:
        raise TypeError(f"offs is {tuple(offs.shape)} of {offs.dtype}; it must be [E] of torch.int32")
    if ABSENT != sides[0].dtype != sides[1].dtype != ABSENT:
        raise TypeError(f"w has dtype torch.{sides[1].dtype}; it must have torch.{sides[0].dtype}, like x")
    check_pairing(lone_format(sides[0].word), lone_format(sides[1].word), x[1])
    return [offs.new_empty((offs.shape[0], x[0], w[0]), dtype=getattr(torch, constants[4]))]


def _plan(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    (count, rows, columns), depth = outputs[0].shape, _shapes(inputs, constants)[0][1]
    if not outputs[0].span:
        return NOTHING_TO_DO
    wiring, slot, shape = Wiring(inputs, outputs), len(inputs) - 1, (count, rows, columns)
    x, w = [
        wire_operand(wiring.over((count, size, depth)), side, depth)
        for size, side in zip((rows, columns), _sides(constants), strict=True)
    ]
    result = wiring.over(shape).store(accumulator(0))
    wiring.accesses[slot] = Access(inputs[slot], "int32", (1, rows, columns), (inputs[slot].strides[0], 0, 0))
    groups, zeros = Groups(slot, True, rows, along_k=True), flatten([store(result.constant, constant(0, "f32"))])
    tensors, epilogue = tuple(wiring.accesses), flatten([result])
    problem = Gemm(shape, max(depth, 1), x, (w,), groups, tensors, wiring.numbers, epilogue, 0, zeros)
    return backends.plan(problem, context)


_operation = Operation("gemm_along_k", _names, _allocate, _plan)
