"""Adding up the parts of a tile whose K is split among CTAs.

The splits are a power of two, and the low bits of a work item's number say which one it is. Every CTA
stores its part and takes a ticket. The last to do so adds the parts in a fixed order, so the result does not
depend on timing, and no CTA ever waits for another. A part is a tuple of accumulators.
"""

import torch
import triton
import triton.language as tl

from fewbits._kernels.problems import Strided
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket

MAX_SPLITS = 16


def scratch_layout(tiles: int, splits: int, part_size: int) -> Strided:
    """The scratch memory for tiles of `part_size` elements: all the parts, then the counters."""
    return Strided((tiles * (splits * part_size + 2) if splits > 1 else 0,), (1,), torch.float32, True)


@triton.jit
def tile_counter(scratch, tile, parts, split_bits, PART_SIZE: tl.constexpr):
    """Readies a tile's counter, if K is split. Call it before the mainloop, which hides its latency."""
    counter = (scratch + parts * PART_SIZE).to(tl.pointer_type(tl.int64)) + tile
    if split_bits > 0:
        open_counter(counter, 1 << split_bits)
    return counter


@triton.jit
def join_splits(own, first_part, counter, item, split_bits, PART_SIZE: tl.constexpr):
    """Whether this CTA is the last of its tile, and if so the tile's accumulators."""
    SIZE: tl.constexpr = PART_SIZE // len(own)
    first_part = first_part.to(tl.pointer_type(own[0].dtype))
    top = (1 << split_bits) - 1
    split = item & top
    for i in tl.static_range(len(own)):
        tl.store(first_part + split * PART_SIZE + i * SIZE, own[i])
    tl.debug_barrier()  # one thread takes the ticket, and releases the stores of all
    last = take_ticket(counter, "acq_rel") == top
    if last:
        close_counter(counter)
        totals = ()
        for i in tl.static_range(len(own)):
            totals += (add_parts(own[i], first_part + i * SIZE, split, split_bits, PART_SIZE),)
        own = totals
    return last, own


@triton.jit
def add_parts(own, first_part, split, split_bits, PART_SIZE: tl.constexpr):
    """(part 0 + part 1) + part 2 and so on. The first two commute, so neither is read back by its owner."""
    total = tl.where(split < 2, own, 0)
    for i in range(1 << split_bits):
        if (i != split) | (split >= 2):
            total += tl.load(first_part + i * PART_SIZE, cache_modifier=".cg")
    return total
