"""What the streaming kernel is told: how K is cut, how each w is read, and where its buffers are."""

import math
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Node, constant, load, rebuild
from fewbits._kernels.cpu.elementwise.tiles import reach
from fewbits._kernels.cpu.gemm import microkernels as gemm_dots
from fewbits._kernels.cpu.gemm.gemv import CHUNK, Buffers, Stream, Weight, multiply
from fewbits._kernels.cpu.gemm.microkernels import NIBBLE_STEP
from fewbits._kernels.cpu.gemm.routines import TILE_COLUMNS, Routine, column_unit, decoding, element
from fewbits._kernels.cpu.gemm.tasks import Kernel
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.problems import Access, Gemm, Operand

SLICE = 1 << 15  # the most of K that is decoded at once. Sums of that many int8 products fit int32
TASK_ROWS, TASK_COLUMNS = 32, 256  # at most
TASK_WEIGHTS = 1 << 17
INPUT_BYTES = 1 << 18  # of decoded x, which should stay in the L2 cache


class _Way(NamedTuple):
    """How the sums are taken. The row count has no part in it, so a row's bits do not depend on the others."""

    exact: bool
    step: int
    piece: int
    period: int
    slice: int


def is_exact(problem: Gemm) -> bool:
    """Whether the product is of symmetric int8 on both sides."""
    operands = problem.x, *problem.w
    return all(each.format and each.format.element == "int8" and each.zero_point is None for each in operands)


def stream_kernel(problem: Gemm, finish: Routine, rows: int) -> Kernel:
    way, weights, tallest = _way(problem), len(problem.w), max(gemm_dots.COLUMNS)
    x, w = _decoding(problem, way, problem.x, "int16"), [_weight(problem, way, each) for each in problem.w]
    x_scales = _scales(problem, problem.x, way.piece) if way.exact else 0
    decoded_dot = deferred(gemm_dots.integers) if way.exact else deferred(gemm_dots.floats, "f32", False, False)
    direct = [operand for operand, each in zip(problem.w, w, strict=True) if each.direct]
    dot = _direct_dot(problem, way, direct[0]) if direct and not way.exact else decoded_dot

    depth = min(way.slice, problem.depth + -problem.depth % way.step)
    size = 2 if way.exact else 4
    rows = min(rows + -rows % tallest, TASK_ROWS, max(INPUT_BYTES // (size * depth * tallest), 2) * tallest)
    columns = TASK_COLUMNS if depth < problem.depth else min(max(TASK_WEIGHTS // (weights * depth), 1), TASK_COLUMNS)
    columns += -columns % column_unit(problem)
    buffers, scratch = _buffers(way, rows, columns, depth, weights)

    sizes = problem.depth, way.slice, way.step, way.piece, way.period or problem.depth
    fields = tuple(field for each in w for field in each)
    stream = Stream(*sizes, x, x_scales, fields, weights, finish, dot, decoded_dot, buffers)
    routines = [x, x_scales, finish, *[routine for each in w for routine in (each.decode, each.scales)]]
    spare = max(routine.scratch for routine in routines if isinstance(routine, Routine))
    return Kernel(deferred(multiply, way.exact), stream, rows, tallest, columns, scratch, spare)


def _way(problem: Gemm) -> _Way:
    exact, w = is_exact(problem), problem.w[0]
    scaled = [access for each in (*problem.w, *[problem.x] * exact) for access in _parameters(problem, each)]
    period = math.gcd(*[access.blocks[2] for access in scaled if access.blocks[2] < problem.depth])  # 0 for whole rows
    assert period % WIDTH == 0, "a step must not span two blocks"
    step = NIBBLE_STEP if w.data is not None and problem.access(w.data).storage in PACKED else WIDTH
    piece = math.gcd(period, step) if period % step else period if 0 < period <= SLICE else math.gcd(period, SLICE)
    # An exact sum is carried from one slice to the next only where a slice is a single piece.
    return _Way(exact, step, piece, period, piece if exact and period > SLICE else SLICE - SLICE % piece)


def _parameters(problem: Gemm, operand: Operand) -> list[Access]:
    places = operand.scale, operand.zero_point, operand.global_scale
    return [problem.access(place) for place in places if place is not None]


def _decoding(problem: Gemm, way: _Way, operand: Operand, integer: str) -> Routine:
    """To float32, or for exact sums, the codes to the storage `integer`."""
    unit = math.gcd(way.slice, TILE_COLUMNS)
    if way.exact and operand.data is not None:
        return decoding(problem, [load(operand.data, "int8")], integer, unit)
    return decoding(problem, [element(operand.value)], "f32", unit)


def _weight(problem: Gemm, way: _Way, w: Operand) -> Weight:
    decode = _decoding(problem, way, w, "int8")
    scales = _scales(problem, w, way.piece) if w.format else 0
    rows = [access.blocks[1] for access in _parameters(problem, w)]
    shares = all(block % CHUNK == 0 or block >= problem.shape[2] for block in rows)
    if w.data is None or (data := problem.access(w.data)).strides[2] != 1 or (way.exact and problem.depth % WIDTH):
        return Weight(decode, scales if way.exact else 0, shares, direct=False)
    bits = 4 if data.storage in PACKED else 8 * STORED[data.storage].size
    strides = reach(data, 0).stride, reach(data, 1).stride
    return Weight(decode, scales, shares, True, w.data, *strides, bits, *_scale_lines(problem, w))


def _scale_lines(problem: Gemm, w: Operand) -> tuple[int, ...]:
    """The last fields of a `Weight`. Small blocks with zero points would otherwise wait for memory."""
    if w.scale is None or (scale := problem.access(w.scale)).blocks[1] > 1:
        return ()
    group, row, along = (reach(scale, axis).stride for axis in range(3))
    stride, last = (along, along * ((problem.depth - 1) // scale.blocks[2])) if row < along else (64, CHUNK * row)
    return w.scale, w.scale if w.zero_point is None else w.zero_point, group, row, stride, last


def _scales(problem: Gemm, operand: Operand, piece: int) -> Routine:
    """What a widened code of 1 stands for where the zero point is 0, and then any zero point."""
    known = {operand.data: 1, operand.zero_point: 0}

    def change(node: Node) -> Node:
        return constant(known[node.constant], node.type) if node.op == "load" and node.constant in known else node

    values = [rebuild(operand.value, change)[-1] * STORED[problem.access(operand.data).storage].gain]
    if operand.zero_point is not None:
        values.append(load(operand.zero_point, problem.access(operand.zero_point).storage).to("f32"))
    return decoding(problem, values, "f32", 1, piece)


def _direct_dot(problem: Gemm, way: _Way, w: Operand) -> Any:
    storage, shifted = problem.access(w.data).storage, w.zero_point is not None
    if storage in PACKED:
        return deferred(gemm_dots.nibbles, storage, min(way.piece, NIBBLE_STEP), shifted)
    return deferred(gemm_dots.floats, storage, w.format is not None, shifted)


def _buffers(way: _Way, rows: int, columns: int, depth: int, weights: int) -> tuple[tuple[int, ...], int]:
    """The fields of each `Buffer`, and the bytes of them all."""
    pieces, padding = -(-depth // way.piece), way.step + WIDTH  # which also keeps rows out of each other's cache sets
    shapes = Buffers(
        x=(rows, (2 if way.exact else 4) * (depth + padding)),
        x_scales=(rows * way.exact, 4 * pieces),
        w=(CHUNK, depth + 64 if way.exact else 4 * (min(depth, TILE_COLUMNS) + padding)),
        scales=(CHUNK, 4 * pieces),
        zero_points=(CHUNK, 4 * pieces),
        first_try=(rows, 4 * CHUNK),
        second_try=(rows, 4 * CHUNK),
        sums=(weights * rows, 4 * columns),
        carried=(weights * rows * way.exact, 8 * columns),
    )
    fields, scratch = [], 0
    for count, pitch in shapes:
        fields += [scratch, pitch, count * pitch]
        scratch += count * pitch + -count * pitch % 64
    return tuple(fields), scratch
