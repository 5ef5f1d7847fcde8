"""Each operation in plain PyTorch. This is the specification that every backend is tested against."""

from fewbits._reference.blocks import block_amax, spread
from fewbits._reference.casts import from_codes, to_codes
from fewbits._reference.operations import dequantize, exact, gemm, glu, layer_norm, quantize, rms_norm
from fewbits._reference.routing import moe

__all__ = [
    "block_amax", "dequantize", "exact", "from_codes", "gemm", "glu", "layer_norm", "moe", "quantize", "rms_norm",
    "spread", "to_codes",
]  # fmt: skip
