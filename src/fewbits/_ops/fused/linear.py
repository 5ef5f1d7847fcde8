"""A layer's product in eager code. With few rows only its host time counts, so that is one lookup and a launch."""

import math
from typing import Any

import torch
from torch.compiler import is_compiling

from fewbits._formats import Format
from fewbits._kernels.problems.fused import GEMV_ROWS
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import plans_of
from fewbits._ops.core.operation import needs_dispatcher
from fewbits._ops.fused import gemv
from fewbits._ops.gemm.api import gemm
from fewbits._options import state
from fewbits._qtensor import Calibrated, QTensor

MOST_PLANS = 1024
_plans: dict[
    Any, Any
] = {}  # what runs the fused GEMV and the shape of its result, or None, and the formats, to keep their ids


def linear(x: Any, weight: QTensor, bias: Any, format: Format | Calibrated | None, dtype: torch.dtype, to: Any) -> Any:
    """x is quantized to the format, or without one is cast to `dtype`."""
    if format is None and x.dtype != dtype:
        x = x.to(dtype)
    if not is_compiling() and x.is_cuda and type(format) is not Calibrated:
        data, scale = weight.data, weight.scale
        if x.numel() <= GEMV_ROWS * 2 * data.shape[1] and not needs_dispatcher((x, data, bias)):
            held = id(weight.format), data.shape, data.stride(), scale.stride(), data.device
            aligned = (x.data_ptr() | data.data_ptr() | scale.data_ptr()) & 15
            added = bias if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device, bias.data_ptr() & 15)
            key = x.shape, x.stride(), x.dtype, x.device, held, aligned, added, id(format), to, state.text
            if (found := _plans.get(key)) is None:
                if len(_plans) >= MOST_PLANS:
                    _plans.clear()
                found = _plans[key] = *_planned(x, weight, bias, format, to, aligned == 0), weight.format, format
            if (run := found[0]) is not None:
                result = x.new_empty(found[1], dtype=to)
                run(x, data, scale, None, None, result) if bias is None else run(
                    x, data, scale, None, None, bias, result
                )
                return result
    return gemm(x if format is None else quantize(x, format), weight, bias=bias, to=to)


def _planned(x: torch.Tensor, weight: QTensor, bias: Any, format: Any, to: Any, is_aligned: bool) -> tuple[Any, Any]:
    rows, (height, k), biases = math.prod(x.shape[:-1]), weight.shape, [] if bias is None else [bias]
    fits = x.shape[-1:] == (k,) and all(each.shape == (height,) for each in biases)
    if not (
        fits and is_aligned and all(each.is_contiguous() and each.device == weight.device for each in (x, *biases))
    ):
        return None, None
    if not (gemv.suits(rows, x.dtype, [gemv.Matrix.of(weight)], format) and gemv.is_available(x.device, [weight])):
        return None, None
    (plan,) = plans_of(lambda: gemv.fused_gemv(x.view(rows, k), [weight], to, biases=biases, input_format=format), True)
    return plan.run, (*x.shape[:-1], height)
