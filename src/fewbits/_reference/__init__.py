"""Each operation in plain PyTorch. This is the specification that every backend is tested against."""

from fewbits._reference.operations import dequantize, exact, gemm, glu, layer_norm, moe, quantize, rms_norm
from fewbits._reference.parts import block_amax, from_codes, spread, to_codes

__all__ = [
    "block_amax", "dequantize", "exact", "from_codes", "gemm", "glu", "layer_norm", "moe", "quantize", "rms_norm",
    "spread", "to_codes",
]  # fmt: skip
