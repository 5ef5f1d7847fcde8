"""Other projects' packed codes in our layout, as fast as a file is read. Each kernel runs on one thread."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import arguments_of, run_here
from fewbits._kernels.cpu.jit.simd import I8, I32, I64, Value, loop, vector

LANES = 8  # a tile is so many outputs by so many words
STRIP = 16  # words: a cache line


def _transposed(rows: list[Value]) -> list[Value]:
    """The off-diagonal blocks of 1, 2 and 4 lanes change places."""
    for size in (1, 2, 4):
        low = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
        high = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
        rows = [rows[i & ~size].shuffle(high if i & size else low, rows[i | size]) for i in range(LANES)]
    return rows


def _turn(bits: int, nibbles: tuple[int, ...] | None, moves_words: bool, job: Value) -> None:
    """A strip of the source is copied first, since at its stride all of its lines would fall into a few cache sets."""
    source, order, strip, tile, result, rows, pitch, outputs, words = arguments_of(job, 9)
    per_word, per_strip = 32 // bits, STRIP if nibbles is None else STRIP * LANES

    def code(column: Value, output: Value) -> Value:
        """Of eight neighbouring outputs."""
        if nibbles is None:
            packed = (strip + column.cast("zext", I64) // per_word * 4 * STRIP + output * 4).load(I32, LANES)
            return packed >> column % per_word * bits & 2**bits - 1
        packed = (strip + column.cast("zext", I64) * 4 * STRIP + output // 2).load(I32).broadcast(LANES)
        return packed >> Value(job.builder, vector(I32, LANES)([I32(4 * nibbles.index(i)) for i in range(LANES)])) & 15

    def word_of(number: Value, output: Value) -> Value:
        if moves_words:
            return (strip + number * 4 * STRIP + output * 4).load(I32, LANES)
        codes = [code((order + (number * per_word + i) * 4).load(I32), output) << bits * i for i in range(per_word)]
        return sum(codes[1:], codes[0])

    with loop(0, outputs, per_strip) as first:
        with loop(0, rows) as row:
            (strip + row * 4 * STRIP).store((source + row * pitch + first // per_strip * 4 * STRIP).load(I32, STRIP))
        with loop(0, (outputs - first).min(per_strip), LANES) as output, loop(0, words, LANES) as word:
            with loop(0, job.like(LANES)) as i:
                (tile + i * 4 * LANES).store(word_of(word + i, output))
            for lane, each in enumerate(_transposed([(tile + i * 4 * LANES).load(I32, LANES) for i in range(LANES)])):
                (result + ((first + output + lane) * words + word) * 4).store(each)


def turned(
    source: torch.Tensor, bits: int, shape: Sequence[int], order: torch.Tensor | None, nibbles: Sequence[int] | None
) -> torch.Tensor:
    """As `fewbits._ops.cast.repack.turned`. The result's axes are padded to whole tiles."""
    source = (F.pad(source, (0, spare)) if (spare := -source.shape[1] % STRIP) else source).contiguous()
    kernel = deferred(_turn, bits, nibbles and tuple(nibbles), order is None and nibbles is None)
    order = torch.arange(shape[1], device="cpu") if order is None else order
    order = F.pad(order.int(), (0, -len(order) % (32 // bits * LANES)))
    strip, tile = source.new_zeros(len(source) + LANES, STRIP), source.new_empty(LANES, LANES)
    result = source.new_empty(shape[0] + -shape[0] % LANES, len(order) * bits // 32)
    run_here(kernel, (source, order, strip, tile, result), len(source), 4 * source.shape[1], *result.shape)
    return result


def _swap(job: Value) -> None:
    data, size = arguments_of(job, 2)
    whole = data + size // (4 * LANES) * (4 * LANES)
    for start, stop, lanes in ((data, whole, 4 * LANES), (whole, data + size, 1)):
        with loop(start, stop, lanes) as address:
            pairs = address.load(I8, lanes)
            address.store(pairs << 4 | pairs >> 4)


def swap_nibbles(data: torch.Tensor) -> None:
    run_here(deferred(_swap), (data,), data.numel())
