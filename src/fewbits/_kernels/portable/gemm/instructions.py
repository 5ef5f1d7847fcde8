"""Which matrix instruction multiplies two formats on a target."""

import math
from typing import NamedTuple

import torch

from fewbits._formats import ELEMENTS, WHOLE, Format, as_format
from fewbits._kernels.runtime.target import Target

BLOCK_SCALED, FP8, INT8 = "block-scaled", "FP8", "int8"
_SCALED_BLOCKS = {"e8m0": 32, "e4m3": 16}  # what a block-scaled instruction takes
_LEAST_DEPTH = 32  # of an instruction for 8-bit elements

Kind = Format | torch.dtype


class MatrixInstruction(NamedTuple):
    name: str  # one of the three above, or that of a floating dtype
    native: bool  # whether the hardware knows both formats. Otherwise the kernel decodes them, or applies MX scales

    @property
    def dtype(self) -> torch.dtype | None:
        """What quantized operands are decoded to, or None if it takes their elements as they are stored."""
        return None if self.name in (BLOCK_SCALED, FP8, INT8) else getattr(torch, self.name)

    def __str__(self) -> str:
        return f"{self.name} instructions ({'native' if self.native else 'emulated'})"


def instruction(x: Kind | str, w: Kind | str, target: Target, depth: int | None = None) -> MatrixInstruction:
    """The best instruction that takes both operands exactly. Each is a format, or the dtype of a plain tensor."""
    kinds = [each if isinstance(each, torch.dtype) else as_format(each) for each in (x, w)]
    formats = [each for each in kinds if isinstance(each, Format)]
    if plain := [each for each in kinds if isinstance(each, torch.dtype)]:
        return _floating(plain[0], target, native=not formats)
    elements, scales = {each.element for each in formats}, {each.scale for each in formats}
    blocks = [_k_block(each, depth) for each in formats]
    mixed = len(elements) > 1
    if (
        len(scales) == 1
        and formats[0].scale in target.block_scales
        and set(blocks) == {_SCALED_BLOCKS[formats[0].scale]}
        and (target.mixes_block_scaled_widths or len({ELEMENTS[each].bits for each in elements}) == 1)
    ):
        return MatrixInstruction(BLOCK_SCALED, True)
    if math.gcd(*blocks) % _LEAST_DEPTH == 0:
        if elements <= {"e4m3", "e5m2"} and (target.mixes_fp8 if mixed else target.multiplies_fp8):
            return MatrixInstruction(FP8, "e8m0" not in scales)
        if all(map(is_symmetric_int8, formats)) and target.multiplies_int8:
            return MatrixInstruction(INT8, True)
    return _floating(torch.bfloat16 if "e8m0" in scales else torch.float16, target, native=False)


def is_symmetric_int8(format: Format | None) -> bool:
    return format is not None and format.element == "int8" and not format.zero_point


def _floating(dtype: torch.dtype, target: Target, native: bool) -> MatrixInstruction:
    if dtype == torch.bfloat16 and not target.multiplies_bf16:
        return MatrixInstruction("float32", False)
    return MatrixInstruction(str(dtype).removeprefix("torch."), native)


def _k_block(format: Format, depth: int | None) -> int:
    """0 if one scale covers all of K."""
    block = WHOLE if format.block is None else (1, *format.block)[-1]
    return 0 if block == WHOLE or (depth is not None and block >= depth) else block
