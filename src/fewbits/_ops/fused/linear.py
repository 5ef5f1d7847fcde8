"""A layer's product in eager code. With few rows only its host time counts, so that is one lookup and a launch."""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from fewbits._formats import Format
from fewbits._kernels.problems.fused import GEMV_X
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import plans_of
from fewbits._ops.core.operation import needs_dispatcher
from fewbits._ops.fused import gemv
from fewbits._ops.gemm.api import gemm
from fewbits._options import state
from fewbits._qtensor import Calibrated, QTensor

MOST_PLANS = 4096


class Planned(NamedTuple):
    weight: "weakref.ref[QTensor]"
    format: Any  # so that no other takes its `id`
    run: Any  # the fused GEMV, or None where that does not suit
    shape: tuple[int, ...]


_plans: dict[Any, Planned] = {}


def linear(x: Any, weight: QTensor, bias: Any, format: Format | Calibrated | None, dtype: torch.dtype, to: Any) -> Any:
    """x is quantized to the format, or without one is cast to `dtype`."""
    if format is None and x.dtype != dtype:
        x = x.to(dtype)
    if not is_compiling() and x.is_cuda and x.numel() <= GEMV_X and type(format) is not Calibrated:
        data, zero = weight.data, weight.zero_point
        if not needs_dispatcher((x, data, bias)) and x.is_contiguous() and x.data_ptr() & 15 == 0:
            added = bias if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device, bias.data_ptr() & 15)
            key = id(weight), x.shape, x.dtype, x.get_device(), added, id(format), to, state.text
            if (found := _plans.get(key)) is None or found.weight() is not weight:
                if len(_plans) >= MOST_PLANS:
                    _plans.clear()
                found = _plans[key] = _planned(x, weight, bias, format, to)
            if found.run is not None and (zero is None or zero.itemsize == 1):  # loading a state may widen them
                result = x.new_empty(found.shape, dtype=to)
                found.run(x, data, weight.scale, zero, None, *((result,) if bias is None else (bias, result)))
                return result
    return gemm(x if format is None else quantize(x, format), weight, bias=bias, to=to)


def _planned(x: torch.Tensor, weight: QTensor, bias: Any, format: Any, to: Any) -> Planned:
    """What `gemm` would refuse is left to it."""
    rows, (height, k), biases = math.prod(x.shape[:-1]), weight.shape, [] if bias is None else [bias]
    fits = x.shape[-1:] == (k,) and all(each.shape == (height,) and each.is_contiguous() for each in biases)
    fits = fits and all(each.device == weight.device for each in (x, *biases))
    plans = []
    if fits and gemv.suits(rows, x.dtype, [gemv.Matrix.of(weight)], format) and gemv.is_available(x.device, [weight]):
        named: Any = {"biases": biases, "input_format": format}
        plans = plans_of(lambda: gemv.fused_gemv(x.view(rows, k), [weight], to, **named), alone=True)
    return Planned(weakref.ref(weight), format, plans[0].run if plans else None, (*x.shape[:-1], height))
