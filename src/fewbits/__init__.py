"""Low-precision kernels for PyTorch."""

from fewbits import nn, testing
from fewbits._formats import Format
from fewbits._fusion import fuse
from fewbits._ops.attention import attention, paged_attention
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import Explanation, explain
from fewbits._ops.gemm.api import gemm, grouped_gemm
from fewbits._ops.glu import glu
from fewbits._ops.moe.api import moe
from fewbits._ops.norms import layer_norm, rms_norm
from fewbits._ops.reduce.api import reduce
from fewbits._ops.reduce.softmax import softmax
from fewbits._ops.rope import rope
from fewbits._ops.write_pages import write_pages
from fewbits._options import options
from fewbits._qtensor import Calibrated, QTensor
from fewbits.integrations._load import load
from fewbits.nn._convert.convert import convert, revert
from fewbits.nn._recipes import Recipe

__version__ = "0.1.0"
__all__ = [
    "Calibrated", "Explanation", "Format", "QTensor", "Recipe", "attention", "convert", "dequantize", "explain", "fuse",
    "gemm", "glu", "grouped_gemm", "layer_norm", "load", "moe", "nn", "options", "paged_attention", "quantize",
    "reduce", "revert", "rms_norm", "rope", "softmax", "testing", "write_pages",
]  # fmt: skip
