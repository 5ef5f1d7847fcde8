"""Counters that need no zeroing.

They live in the call's own uninitialised scratch memory, so streams and graphs share nothing and no launch is spent
on them. A counter in use is `TAG` plus its count. Any other value is left over from earlier use of the memory, and
the first CTA to see one replaces it. Whoever takes the last ticket clears the tag. Leftover bytes could mislead
only by equalling `TAG + count`: for random bytes, 2^-64 for each count that the counter can reach.
"""

import triton
import triton.language as tl

# Its halves are NaNs with payloads that no arithmetic produces, as float32 and as float64.
TAG = tl.constexpr(0x7FF5B3C9_7FA6D1E0)


@triton.jit
def open_counter(counter, limit):
    """Readies a counter that stays below `limit`. A CTA that calls this must later take a ticket."""
    seen = tl.atomic_add(counter, 0, sem="relaxed")
    if (seen < TAG) | (seen - TAG >= limit):
        tl.atomic_cas(counter, seen, seen * 0 + TAG, sem="relaxed")


@triton.jit
def take_ticket(counter, ORDER: tl.constexpr):
    return (tl.atomic_add(counter, 1, sem=ORDER) - TAG).to(tl.int32)


@triton.jit
def close_counter(counter):
    tl.store(counter, 0)
