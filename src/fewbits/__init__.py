"""Low-precision kernels for PyTorch."""

from fewbits import nn
from fewbits._formats import Format
from fewbits._ops.explain import Explanation, explain
from fewbits._ops.gemm import gemm
from fewbits._ops.quantize import dequantize, quantize
from fewbits._options import options
from fewbits._qtensor import QTensor
from fewbits.nn._convert import convert
from fewbits.nn._recipes import Recipe

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Format",
    "QTensor",
    "Recipe",
    "convert",
    "dequantize",
    "explain",
    "gemm",
    "nn",
    "options",
    "quantize",
]
