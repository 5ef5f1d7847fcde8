"""Adding up the parts of a tile whose K is split among programs.

The splits are a power of two, and the low bits of a work item's number say which one it is. Every program
stores its part and takes a ticket. The last to do so adds the parts in a fixed order, so the result does not
depend on timing, and no program ever waits for another.

The ticket counters live in the call's own uninitialised scratch memory, so streams and graphs share nothing
and no launch is spent on zeroing. A counter in use is `TAG` plus its count. Any other value is left over
from earlier use of the memory, and the first program to see one replaces it. The last program clears the
tag. Leftover bytes could mislead only by equalling `TAG + count`: for random bytes, 2^-60 a counter.
"""

import torch
import triton
import triton.language as tl

from fewbits._kernels.problems import Strided

MAX_SPLITS = 16
# Its halves are NaNs with payloads that no arithmetic produces, as float32 and as float64.
TAG = tl.constexpr(0x7FF5B3C9_7FA6D1E0)
COUNT_LIMIT = tl.constexpr(MAX_SPLITS)


def scratch_layout(tiles: int, splits: int, part_size: int) -> Strided:
    """The scratch memory for tiles of `part_size` elements: all the parts, then the counters."""
    return Strided((tiles * (splits * part_size + 2) if splits > 1 else 0,), (1,), torch.float32, True)


@triton.jit
def open_counter(scratch, tile, parts, split_bits, PART_SIZE: tl.constexpr):
    """Readies a tile's counter, if K is split. Call it before the main loop, which hides its latency."""
    counter = (scratch + parts * PART_SIZE).to(tl.pointer_type(tl.int64)) + tile
    if split_bits > 0:
        seen = tl.atomic_add(counter, 0, sem="relaxed")
        if (seen < TAG) | (seen >= TAG + COUNT_LIMIT):
            tl.atomic_cas(counter, seen, seen * 0 + TAG, sem="relaxed")
    return counter


@triton.jit
def is_last(own, first_part, counter, item, split_bits, PART_SIZE: tl.constexpr):
    """Stores this program's part and takes a ticket. True if all the other parts are stored too."""
    top = (1 << split_bits) - 1
    tl.store(first_part + (item & top) * PART_SIZE, own)
    tl.debug_barrier()  # one thread takes the ticket, and releases the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel") - TAG == top
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def add_parts(own, first_part, item, split_bits, PART_SIZE: tl.constexpr):
    """(part 0 + part 1) + part 2 and so on. The first two commute, so neither is read back by its owner."""
    split = item & (1 << split_bits) - 1
    total = tl.where(split < 2, own, 0.0)
    for i in range(1 << split_bits):
        if (i != split) | (split >= 2):
            total += tl.load(first_part + i * PART_SIZE, cache_modifier=".cg")
    return total
