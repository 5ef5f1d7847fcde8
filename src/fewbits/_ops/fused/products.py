"""The products of one input with one weight or several."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from fewbits._fusion.tracer import Traced, trace
from fewbits._kernels.problems.fused import FusedGemv
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.backends import ExecContext, configured, has_planner
from fewbits._ops.fused import gemv
from fewbits._ops.fused.norms import Norm, bound, normalize
from fewbits._ops.gemm.api import gemm
from fewbits._options import Settings, options, state

MOST_ROWS_SIDE_BY_SIDE = 64


@cache
def _both() -> Traced:
    return trace(lambda first, second: (first, second), [], 2)


def products(
    x: Any,
    weights: Sequence[Any],
    biases: Sequence[Any],
    shape: Sequence[int],
    to: Any,
    input_format: Any = None,
    norm: Norm | None = None,
    epilogue: Traced | None = None,
    tensors: Sequence[torch.Tensor] = (),
    steady: bool = False,
    is_alone: bool = True,
    follows: int = 0,
) -> Any:
    """One result, or without an epilogue a list for several weights. `shape` is that of a result's rows.

    Args:
        x: It is normalised and quantized first, where that is asked for.
        weights: With an epilogue they are its accumulators.
        biases: A tensor for each weight, or None for each.
        tensors: The epilogue's.
        steady: Whether the weights, the norm's too, may be read before the kernel before has ended.
        is_alone: Whether a fused GEMV must keep two of its CTAs off one SM, which the one before may have done for it.
        follows: The bytes of weights that the kernel before reads, if that is a fused GEMV.
    """
    rows, heights = math.prod(shape), [each.shape[0] for each in weights]
    if isinstance(x, torch.Tensor) and isinstance(to, torch.dtype):
        matrices = [*map(gemv.Matrix.of, weights)]
        if gemv.suits(rows, x.dtype, matrices, input_format) and gemv.is_available(x.device, weights):
            flat = [each.expand(*shape, heights[0]).reshape(rows, -1) for each in tensors]
            named: Any = {
                "biases": [each for each in biases if each is not None],
                "norm": norm,
                "steady": steady,
                "is_alone": is_alone,
                "follows": follows,
            }
            function = epilogue and bound(epilogue, flat)
            y = gemv.fused_gemv(x.reshape(rows, -1), weights, to, input_format=input_format, epilogue=function, **named)
            y = y.view(*shape, -1)
            return y if epilogue or len(weights) == 1 else y.split_with_sizes(heights, -1)
    if x.shape[:-1] != shape:
        x = x.reshape(*shape, -1)
    if norm is not None:
        x = normalize(x, norm, input_format or x.dtype)
    elif input_format is not None:
        x = quantize(x, input_format)
    if len(weights) == 1 or epilogue is not None:
        w, bias = (weights, biases) if weights[1:] else (weights[0], biases[0])
        return gemm(x, w, bias=bias, epilogue=epilogue and bound(epilogue, tensors), to=to)  # type: ignore[arg-type]
    if len(weights) == 2:
        return _two(x, weights, biases, to)
    first: Any = partial(gemm, x, weights[0], bias=biases[0], to=to)
    others = partial(_two, x, weights[1:], biases[1:], to)
    if rows > MOST_ROWS_SIDE_BY_SIDE or not has_planner(FusedGemv, x.device):
        return [first(), *others()]
    return _side_by_side(first, others, heights[0] / sum(heights), x.device)


def _two(x: Any, weights: Sequence[Any], biases: Sequence[Any], to: Any) -> Any:
    if weights[0].shape == weights[1].shape:
        return gemm(x, (weights[0], weights[1]), bias=(biases[0], biases[1]), epilogue=bound(_both()), to=to)
    return [gemm(x, weight, bias=bias, to=to) for weight, bias in zip(weights, biases, strict=True)]


@cache
def _branch(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _side_by_side(first: Callable[[], Any], others: Callable[[], Any], share: float, device: torch.device) -> list[Any]:
    """With few rows a launch costs as much as its work, so a CUDA graph gives each a branch and a share of the SMs."""
    num_sms = configured(ExecContext(device, Settings.parse(state.text))).num_sms
    own = min(max(round(share * num_sms / 4) * 4, 1), max(num_sms - 1, 1))
    main = torch.cuda.current_stream(device)
    branch = _branch(device) if torch.cuda.is_current_stream_capturing() else main
    branch.wait_stream(main)
    with torch.cuda.stream(branch), options(processors=max(num_sms - own, 1)):
        rest = others()
    with options(processors=own):
        result = first()
    main.wait_stream(branch)
    return [result, *rest]
