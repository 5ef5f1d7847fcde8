"""Attention's microkernels: loading a KV tile, Q K^T, the online softmax and P V.

Each is compiled alone, so that problems share them. Elements are used as `Codec.widen` gives them, and their scales
make up the gain.
"""

import math
from typing import Any, NamedTuple

from fewbits._kernels.cpu.elementwise.memory import Along, Cursor
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH, Run, Step, lane_numbers, packed, steps, totals_of
from fewbits._kernels.cpu.jit.simd import F32, I8, I32, I64, Value, Variable, loop, only_if, read, when

KEYS = 128  # in a tile. Tiles start at its multiples, so that a row's sums do not depend on the other rows
LINE = 4 * WIDTH  # the bytes of a step of float32
SCORES_PITCH = 4 * KEYS + LINE  # with room for a step that starts at the last key
# Where the parts of a row's state are. It starts with a step of partial sums of the weights.
FIRST, STOP, MASK, FACTOR, LARGEST = (LINE + 8 * place for place in range(5))
STATE = 2 * LINE


class Tokens(NamedTuple):
    """Rows of steps."""

    address: Any
    pitch: Any  # the bytes between rows
    step: Any  # and between steps


class Copy(NamedTuple):
    """Between a tensor and `Tokens` of float32, whose rows are padded with zeros."""

    tensor: Any
    tensor_pitch: Any
    stride: Any
    rows: Any
    size: Any
    address: Any
    pitch: Any
    step: Any
    ahead: Any  # the bytes from what is read to what is prefetched


class Gather(NamedTuple):
    """The scales of consecutive tokens, as float32."""

    address: Any
    block: Any
    stride: Any
    position: Any
    tokens: Any
    to: Any  # has room for whole steps


class Matmul(NamedTuple):
    """Of a strip of float32 rows and `Tokens`."""

    left: Any
    left_pitch: Any
    right: Any
    pitch: Any
    step: Any
    k: Any
    columns: Any
    to: Any
    to_pitch: Any
    kept: Any  # the address of what to multiply each row of `to` by, or 0 to replace it
    ahead: Any  # as in `Copy`


def _widened(storage: str, codes: Value) -> Value:
    return arithmetic.convert(STORED[storage].widen(codes), F32)


def load_rows(storage: str, address: Value) -> None:
    copy = read(Copy, address)
    with loop(0, copy.rows) as row:
        run = Run(STORED[storage], copy.tensor + row * copy.tensor_pitch, copy.stride)
        for step in steps(0, copy.size, run.contiguous):
            (run.at(step) + copy.ahead).prefetch()
            to = copy.address + row * copy.pitch + step.start // WIDTH * copy.step
            to.store(_widened(storage, run.codes(step)))


def store_row(storage: str, address: Value) -> None:
    """Of one row, whose steps are contiguous."""
    copy = read(Copy, address)
    run = Run(STORED[storage], copy.tensor, copy.stride)
    for step in steps(0, copy.size, run.contiguous):
        run.store(step, packed(copy.address).load(Step(step.start)))


def gather(storage: str | None, gain: float, address: Value) -> None:
    scales = read(Gather, address)
    to = packed(scales.to)

    def one_by_one() -> None:
        cursor = Cursor(scales.address, Along(scales.block, scales.stride, scales.position))
        with loop(0, scales.tokens) as token:
            bits = cursor.address.load(I32) if storage == "f32" else cursor.address.load(I8).cast("zext", I32)
            to.at(Step(token)).store(bits)
            cursor.advance(1)

    source = Variable(scales.to)
    if storage == "f32":
        whole = scales.block.equals(1) & scales.stride.equals(4) & (scales.tokens % WIDTH).equals(0)
        with when(whole) as (in_place, scattered):
            with in_place:
                source.value = scales.address
            with scattered:
                one_by_one()
    elif storage:
        one_by_one()
    with loop(0, scales.tokens, WIDTH) as token:
        bits = packed(source.value).codes(Step(token)) if storage else token.constant(127, I32, WIDTH)
        if storage != "f32":
            bits = bits.equals(255).select(0x7FC00000, (bits << 23).max(1 << 22))
        to.store(Step(token), bits.view(F32) * gain)


def outer_products(storage: str, rows: int, width: int, prefetches: bool, address: Value) -> None:
    """`left @ right`, `width` steps at a time, to which the columns are rounded up. Each sum runs in order."""
    product, codec = read(Matmul, address), STORED[storage]
    lefts = [product.left + product.left_pitch * row for row in range(rows)]
    with loop(0, product.columns, width * WIDTH) as column:
        totals = [[Variable(address.constant(0, F32, WIDTH)) for _ in range(width)] for _ in range(rows)]
        right = Variable(product.right + column // WIDTH * product.step)

        def add(k: Value) -> None:
            starts = [right.value + product.step * part for part in range(width)]
            for start in starts[:: max(64 // (WIDTH * codec.size), 1)] if prefetches else ():
                (start + product.ahead).prefetch()
            parts = [_widened(storage, start.load(codec.storage, WIDTH)) for start in starts]
            for left, row_totals in zip(lefts, totals, strict=True):
                factor = (left + k * 4).load(F32)
                for total, part in zip(row_totals, parts, strict=True):
                    total.value = total.value.plus_product(part, factor)
            right.value += product.pitch

        with loop(0, product.k & -2, 2) as k:
            add(k)
            add(k + 1)
        with loop(product.k & -2, product.k) as k:
            add(k)
        places = [
            (row, product.to + product.to_pitch * row + column * 4 + part * LINE, total.value)
            for row, row_totals in enumerate(totals)
            for part, total in enumerate(row_totals)
        ]
        with when(product.kept.equals(0)) as (replacing, adding):
            with replacing:
                for _, to, total in places:
                    to.store(total)
            with adding:
                for row, to, total in places:
                    to.store(total.plus_product(to.load(F32, WIDTH), (product.kept + 4 * row).load(F32)))


def dot_products(storage: str, rows: int, address: Value) -> None:
    """`left @ right.T`, for up to four rows. K is whole steps, and the last column may be written again."""
    product, codec = read(Matmul, address), STORED[storage]
    count = SQUARE >> (rows - 1).bit_length()
    with loop(0, product.columns, count) as column:
        keys = [product.right + (column + i).min(product.columns - 1) * product.pitch for i in range(count)]
        totals = [[Variable(address.constant(0, F32, LANES)) for _ in keys] for _ in range(rows)]
        with loop(0, product.k, WIDTH) as k:
            for i, key in enumerate(keys):
                start = key + k * codec.size
                (start + product.ahead).prefetch()
                parts = _widened(storage, start.load(codec.storage, WIDTH)).split(LANES)
                for row in range(rows):
                    left = (product.left + product.left_pitch * row + k * 4).load(F32, WIDTH)
                    for part, lanes in zip(parts, left.split(LANES), strict=True):
                        totals[row][i].value = totals[row][i].value.plus_product(part, lanes)
        sums = totals_of([total.value for row_totals in totals for total in row_totals], Value.__add__)
        for row, lanes in enumerate(sums.split(count)[:rows]):
            (product.to + product.to_pitch * row + column * 4).store(lanes)


class Strip(NamedTuple):
    rows: Any
    states: Any
    scores: Any
    tile: Any  # its first key, from which the next two count
    start: Any  # a multiple of WIDTH
    stop: Any
    key_scales: Any
    value_scales: Any  # the weights are multiplied by them
    mask_stride: Any
    cap: Any  # its address
    kept: Any  # where to write the factor by which each row's earlier weights shrink


def online_softmax(mask: str | None, capped: bool, address: Value) -> None:
    """From a strip's products with one tile of keys to their weights, relative to each row's largest score so far."""
    strip = read(Strip, address)
    cap = strip.cap.load_number().cast("fptrunc", F32)
    with loop(0, strip.rows) as row:
        state, scores = strip.states + row * STATE, packed(strip.scores + row * SCORES_PITCH)
        first, stop = ((state + part).load(I64) - strip.tile for part in (FIRST, STOP))
        factor, before = ((state + part).load(F32).broadcast(WIDTH) for part in (FACTOR, LARGEST))
        masks = (state + MASK).load(I64) + strip.tile * strip.mask_stride
        largest = Variable(before)
        with loop(strip.start, strip.stop, WIDTH) as key:
            x = scores.load(Step(key)) * packed(strip.key_scales).load(Step(key)) * factor
            if capped:
                x = arithmetic.tanh(x / cap) * cap
            if mask:
                given = Run(STORED[mask], masks, strip.mask_stride).load(Step(key, (strip.stop - key).min(WIDTH)))
                x = (~given).select(-math.inf, x) if mask == "bool" else x + given
            score = Variable(x)
            with only_if((key < first) | (key + WIDTH > stop)):
                low, high = ((edge - key).cast("trunc", I32) for edge in (first, stop))
                score.value = ((lane_numbers(x) < low) | (lane_numbers(x) >= high)).select(-math.inf, x)
            scores.store(Step(key), score.value)
            largest.value = largest.value.max(score.value)  # it may miss a NaN, whose weight is still NaN
        after = largest.value.reduce(Value.max)
        (state + LARGEST).store(after)
        (strip.kept + row * 4).store(before.lane(0) - after)

    kept = packed(strip.kept)
    kept.store(Step(address.like(0)), arithmetic.decay(kept.load(Step(address.like(0)))))
    with loop(0, strip.rows) as row:
        state, scores = strip.states + row * STATE, packed(strip.scores + row * SCORES_PITCH)
        after, total = (state + LARGEST).load(F32), Variable(address.constant(0, F32, WIDTH))
        with loop(strip.start, strip.stop, WIDTH) as key:
            weights = arithmetic.decay(scores.load(Step(key)) - after)
            total.value += weights
            scores.store(Step(key), weights * packed(strip.value_scales).load(Step(key)))
        state.store(total.value.plus_product(state.load(F32, WIDTH), (strip.kept + row * 4).load(F32)))
