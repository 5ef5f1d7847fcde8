"""`quantize` and `dequantize`."""

import torch

from fewbits._checks import output_dtype
from fewbits._formats import Format, as_format
from fewbits._fusion import Fused
from fewbits._ops.explain import explainable
from fewbits._ops.producer import Producer
from fewbits._ops.sinks import check_qtensor
from fewbits._ops.sources import Source
from fewbits._qtensor import Calibrated, QTensor


def quantize(
    x: Source,
    format: Format | str | Calibrated | None = None,
    *,
    scale: torch.Tensor | float | None = None,
    zero_point: torch.Tensor | int | None = None,
    global_scale: torch.Tensor | float | None = None,
    generator: torch.Generator | None = None,
    out: QTensor | None = None,
) -> QTensor:
    """Quantizes in one pass, unless a computed scale covers more than a kernel's tile.

    A plain tensor gives the same bits on every backend. Parameters that are not given are computed. Each given
    one is a number, or a tensor in the shape of the block grid that is read on the device. The result holds a copy.

    Args:
        x: A float32, float16 or bfloat16 tensor, a `QTensor` to requantize, or a `fuse`.
        format: A `Format`, a preset's name or a `Calibrated`. `out` implies it.
        scale: The scales of the blocks.
        zero_point: Their zero points, in a format that has them.
        global_scale: The scale of the scales, in a format that has one.
        generator: If given, each element rounds up or down at random, without bias. It is on the device of `x`.
        out: Where to write the result. It keeps its strides.
    """
    if out is not None:
        check_qtensor("out", out)
        format = out.format if format is None else format
    to = format if isinstance(format, Calibrated) else as_format(format)
    if scale is not None or zero_point is not None or global_scale is not None:
        if isinstance(to, Calibrated):
            raise ValueError("format is a Calibrated, which holds the parameters; they must not be given again")
        to = Calibrated(to, scale=scale, zero_point=zero_point, global_scale=global_scale)
    return _quantize((x,), to, out, to_name="format", stochastic=generator is not None, generator=generator)[0]


def dequantize(
    q: QTensor | Fused, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The values of `q`, computed in float32 and rounded to `dtype`.

    Args:
        q: A `QTensor`, or a `fuse` to evaluate.
        dtype: float32 (the default), float16 or bfloat16. `out` implies it.
        out: Where to write the result. It keeps its strides.
    """
    if not isinstance(q, Fused):
        check_qtensor("q", q)
    return _dequantize((q,), output_dtype("dtype", dtype, out, torch.float32), out)[0]


_quantize = Producer("quantize", ("x",), lambda values, *_: values)
_dequantize = Producer("dequantize", ("q",), lambda values, *_: values)
explainable(quantize, dequantize)
