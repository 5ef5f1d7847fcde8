"""From a strip's products with one tile of keys to their weights, relative to each row's largest score so far."""

import math
from typing import Any, NamedTuple

from fewbits._kernels.cpu.attention.tiles import LINE, SCORES_PITCH
from fewbits._kernels.cpu.jit import functions
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, lane_numbers, packed
from fewbits._kernels.cpu.jit.simd import F32, F64, I32, I64, Value, Variable, loop, only_if, read

# Where the parts of a row's state are. It starts with a step of partial sums of the weights.
FIRST, STOP, MASK, FACTOR, LARGEST = (LINE + 8 * place for place in range(5))
STATE = 2 * LINE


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


def weigh(mask: str | None, capped: bool, address: Value) -> None:
    strip = read(Strip, address)
    cap = strip.cap.load(F64).cast("fptrunc", F32)
    with loop(0, strip.rows) as row:
        state, scores = strip.states + row * STATE, packed(strip.scores + row * SCORES_PITCH)
        first, stop = ((state + part).load(I64) - strip.tile for part in (FIRST, STOP))
        factor, before = ((state + part).load(F32).broadcast(WIDTH) for part in (FACTOR, LARGEST))
        masks = (state + MASK).load(I64) + strip.tile * strip.mask_stride
        largest = Variable(before)
        with loop(strip.start, strip.stop, WIDTH) as key:
            x = scores.load(Step(key)) * packed(strip.key_scales).load(Step(key)) * factor
            if capped:
                x = functions.tanh(x / cap) * cap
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
    kept.store(Step(address.like(0)), functions.decay(kept.load(Step(address.like(0)))))
    with loop(0, strip.rows) as row:
        state, scores = strip.states + row * STATE, packed(strip.scores + row * SCORES_PITCH)
        after, total = (state + LARGEST).load(F32), Variable(address.constant(0, F32, WIDTH))
        with loop(strip.start, strip.stop, WIDTH) as key:
            weights = functions.decay(scores.load(Step(key)) - after)
            total.value += weights
            scores.store(Step(key), weights * packed(strip.value_scales).load(Step(key)))
        state.store(total.value.plus_product(state.load(F32, WIDTH), (strip.kept + row * 4).load(F32)))
