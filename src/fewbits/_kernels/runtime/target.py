"""What a plan may know about a GPU."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from fewbits._compat import triton_driver


@dataclass(frozen=True)
class Target:
    """A GPU's instruction set and limits.

    An ability is claimed only for the instruction sets that are known to have it, so any other gets a safe plan.
    """

    vendor: str  # Triton's "cuda" or "hip", or "interpreter"
    arch: int | str  # 90 for sm90, or a name such as "gfx1201"
    warp_size: int
    num_sms: int
    shared_memory: int  # the most bytes that one CTA may have
    pdl: str = "safe"  # the mode of programmatic dependent launch that the user asks for
    batch_invariant: bool = False  # whether the user asks that a row's bits do not depend on the rows beside it
    registers: int = 1 << 16  # the 32-bit registers that one CTA may have
    bytes_per_ns: int = 3352  # the peak of its memory, by default an H100's
    is_limited: bool = False  # whether `num_sms` is only a part of the GPU's

    def _at_least(self, capability: int) -> bool:
        return isinstance(self.arch, int) and self.arch >= capability

    def _is_amd(self, *families: str) -> bool:
        return str(self.arch).startswith(tuple(f"gfx{family}" for family in families))

    @property
    def has_tensor_memory(self) -> bool:
        return self.arch in (100, 103)

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    @property
    def multiplies_fp8(self) -> bool:
        """Whether it has a matrix instruction for e4m3 and e5m2. That of gfx942 takes the fnuz types."""
        return self._at_least(89) or self._is_amd("950", "120")

    @property
    def mixes_fp8(self) -> bool:
        """Whether it multiplies e4m3 by e5m2. For AMD, Triton 3.6 cannot compile that."""
        return self._at_least(89)

    @property
    def has_matrix_instruction(self) -> bool:
        """One that Triton uses, which then takes int8 too. Without it, Triton widens both operands to float32."""
        return self._at_least(80) or self.arch == "cpu" or self._is_amd("908", "90a", "942", "950", "11", "120")

    @property
    def block_scales(self) -> tuple[str, ...]:
        """The types of scale that a matrix instruction applies to blocks of floating elements."""
        if self.has_tensor_memory or self.arch == 120:
            return "e8m0", "e4m3"
        return ("e8m0",) if self._is_amd("950") else ()

    @property
    def mixes_block_scaled_widths(self) -> bool:
        """Whether that instruction multiplies FP8 by FP4. That of sm120 can, but Triton 3.6 does not use it."""
        return self.has_tensor_memory or self._is_amd("950")

    @property
    def instruction_rows(self) -> int:
        """The least rows of the first operand of its best matrix instruction.

        Where they are more than a warp's 16, the second operand must be in shared memory.
        """
        return 64 if self.is_hopper or self.has_tensor_memory else 16

    @property
    def repeats_operands(self) -> bool:
        """Whether both halves of a warp hold all of a matrix instruction's operands, in twice the registers."""
        return self._is_amd("11")

    @property
    def has_mma_sync(self) -> bool:
        """Whether it runs the kernels of `mma_sync`."""
        return self._at_least(80) and self.vendor == "cuda"

    @property
    def copies_asynchronously(self) -> bool:
        """Whether loads go straight to shared memory, so that many can be in flight without taking registers."""
        return self._at_least(80)

    @property
    def multiplies_bf16(self) -> bool:
        return self._at_least(80) or self._is_amd("90a", "942", "950", "11", "120")

    @property
    def converts_fp8(self) -> bool:
        """Whether Triton's FP8 casts give our bits. On sm89 they round twice, through float16."""
        return self._at_least(90) and self.vendor == "cuda"

    @property
    def launches_early(self) -> bool:
        """Whether it has programmatic dependent launch, and may use it."""
        return self._at_least(90) and self.vendor == "cuda" and self.pdl != "off"

    def limited_to(self, num_sms: int | None) -> "Target":
        return self if num_sms is None or num_sms >= self.num_sms else replace(self, num_sms=num_sms, is_limited=True)


INTERPRETER = Target("interpreter", "cpu", 32, 8, 1 << 16)


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return INTERPRETER
    driver = triton_driver()
    with torch.cuda.device(device):
        gpu = driver.get_current_target()
    limits = driver.utils.get_device_properties(device.index)
    num_sms, shared_memory = limits["multiprocessor_count"], limits["max_shared_mem"]
    bytes_per_ns = limits["mem_clock_rate"] * limits["mem_bus_width"] // 4_000_000  # kHz and bits, twice a cycle
    more = {"registers": limits["max_num_regs"], "bytes_per_ns": bytes_per_ns}
    return Target(gpu.backend, gpu.arch, gpu.warp_size, num_sms, shared_memory, **more)
