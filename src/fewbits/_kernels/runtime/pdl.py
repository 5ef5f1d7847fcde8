"""Programmatic dependent launch: what a kernel does so that it may start before its predecessor has ended."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fewbits._kernels.runtime.target import Target


def pdl_mode(target: Target, followed_by_ours: bool = False) -> str:
    """Whether a kernel is to "wait", to wait and then "release" its successor, or neither: "off"."""
    if not target.launches_early:
        return "off"
    return "release" if followed_by_ours or target.pdl == "eager" else "wait"


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Call this before touching global memory, in every partition.

    Stores must wait too, since the allocator may have handed us a buffer that the predecessor still reads. The
    release comes after the wait, or our successor could overtake our predecessor.
    """
    if PDL != "off":
        gdc_wait()
    if PDL == "release":
        gdc_launch_dependents()
