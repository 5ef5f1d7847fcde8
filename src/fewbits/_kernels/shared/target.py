"""What a plan may know about a GPU."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton


@dataclass(frozen=True)
class Target:
    """A GPU's instruction set and limits."""

    vendor: str  # Triton's "cuda" or "hip", or "interpreter"
    arch: int | str  # 90 for sm90, or a name such as "gfx1201"
    warp_size: int
    processors: int
    shared_memory: int  # the most bytes that one program may have
    pdl: str = "safe"  # the mode of programmatic dependent launch that the user asks for
    batch_invariant: bool = False  # whether the user asks that a row's bits do not depend on the rows beside it

    def _at_least(self, capability: int) -> bool:
        return isinstance(self.arch, int) and self.arch >= capability

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    @property
    def multiplies_fp8(self) -> bool:
        """Whether it has a matrix instruction for e4m3 and e5m2. That of gfx942 takes the fnuz types."""
        return self._at_least(89) or str(self.arch).startswith(("gfx95", "gfx12"))

    @property
    def multiplies_bf16(self) -> bool:
        return self._at_least(80) or self.vendor == "hip"

    @property
    def converts_fp8(self) -> bool:
        """Whether Triton's FP8 casts give our bits. On sm89 they round twice, through float16."""
        return self._at_least(90)

    @property
    def launches_early(self) -> bool:
        """Whether it has programmatic dependent launch, and may use it."""
        return self._at_least(90) and self.pdl != "off"

    def limited_to(self, processors: int | None) -> "Target":
        return self if processors is None else replace(self, processors=min(processors, self.processors))


INTERPRETER = Target("interpreter", "cpu", 32, 8, 1 << 16)


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return INTERPRETER
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        gpu = driver.get_current_target()
    limits = driver.utils.get_device_properties(device.index)
    return Target(gpu.backend, gpu.arch, gpu.warp_size, limits["multiprocessor_count"], limits["max_shared_mem"])
