"""`gemm` and `grouped_gemm`: their arguments, flattened for one operator each."""

from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats, check_tensor
from fewbits._fusion import Fused
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import (
    ABSENT,
    LONE,
    Source,
    flatten_fused,
    flatten_quantized,
    flatten_source,
    natural_dtype,
)
from fewbits._ops.core.operation import Operation
from fewbits._ops.core.outputs import To
from fewbits._ops.gemm import lowering as product
from fewbits._ops.gemm.lowering import Shape
from fewbits._qtensor import QTensor, Wrapper, unwrapped

Weights = Source | tuple[Source, Source]
Bias = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None
Out = torch.Tensor | QTensor | tuple[torch.Tensor | QTensor, ...] | None
_SEQUENCES = (tuple, list)
_MOST_EXPECTED_ROWS = 4096  # beyond which no plan differs


def gemm(
    x: Source,
    w: Weights,
    *,
    bias: Bias = None,
    epilogue: Fused | None = None,
    to: To | tuple[To, ...] = None,
    out: Out = None,
) -> Any:
    """`epilogue(x @ w.mT + bias)`, accumulated in float32 and rounded once.

    Args:
        x: [..., K]: a tensor, a `QTensor` or a `fuse`. Leading axes are batch axes. It is never quantized.
        w: [N, K], of the same kinds; or a pair of them, which gives the epilogue two accumulators.
        bias: [N], or a pair of them for a pair of weights.
        epilogue: A `fuse` whose function takes the accumulators and then its own tensors, which broadcast against
            the result. It may return a tuple, and then so does this.
        to: A dtype, a format or a `Calibrated`, or a tuple of them. By default it is the dtype of `x`, and bfloat16
            for a `QTensor`.
        out: Where to write the result, or a tuple of such places. It implies `to` and keeps its strides.
    """
    return _multiply(_gemm, ABSENT, None, x, w, bias, epilogue, to, out)


def grouped_gemm(
    x: Source,
    w: Weights,
    offs: torch.Tensor | None = None,
    *,
    counts: torch.Tensor | None = None,
    expected_rows: int | None = None,
    bias: Bias = None,
    epilogue: Fused | None = None,
    to: To | tuple[To, ...] = None,
    out: Out = None,
) -> Any:
    """`gemm` of each group of rows with its own matrix, in one launch. The group sizes stay on the device.

    Values of `offs` or `counts` that are out of order or range raise on the CPU, and are clamped on a GPU.

    Args:
        x: With `offs`, [M, K]: the groups one after another. With `counts`, [E, capacity, K].
        w: [E, N, K], or a pair of them.
        offs: [E] integers: the row after each group's last. The result is zero from the last of them on.
        counts: [E] integers: each group's rows. The result's other rows enter no scale. They hold arbitrary values,
            in `out` too, and so does a scale that serves no others.
        expected_rows: The typical size of a group, which guides the choice of tile. By default the groups fill `x`.
        bias: [E, N] or [N], or a pair of them.
        epilogue: As in `gemm`. A tensor of shape [E, 1, N] or [E, 1, 1] has a value for each group.
        to: As in `gemm`.
        out: As in `gemm`.
    """
    if (offs is None) == (counts is None):
        raise TypeError("grouped_gemm needs either offs or counts, and not both")
    name, sizes = ("counts", counts) if offs is None else ("offs", offs)
    check_tensor(name, sizes)
    return _multiply(_grouped, f"{name}|{_hint(expected_rows)}", sizes, x, w, bias, epilogue, to, out)


def _hint(expected_rows: Any) -> int:
    """A power of two, so that few plans and compiled graphs serve every value. 0 is no hint."""
    if expected_rows is None:
        return 0
    if isinstance(expected_rows, bool) or not isinstance(expected_rows, int | torch.SymInt) or expected_rows < 0:
        raise ValueError(f"expected_rows is {expected_rows!r}; it must be an integer, at least 0")
    rows = 8
    while rows < _MOST_EXPECTED_ROWS and rows < expected_rows:
        rows *= 2
    return rows


def _multiply(
    operation: Operation, groups: str, sizes: Any, x: Any, w: Any, bias: Any, epilogue: Any, to: Any, out: Any
) -> Any:
    """A small product takes less time than this function does, so the usual call passes through few others."""
    tensors: list[Any] = []
    numbers: list[float] = []
    words = (groups, *flatten_operand("x", x, tensors, numbers))
    if isinstance(w, _SEQUENCES):
        biases = _biases_of_pair(w, bias)
        for name, each in zip(product.weight_names(2), w, strict=True):
            words += flatten_operand(name, each, tensors, numbers)
        w = w[0]
    else:
        biases = (bias,)
        words += (*flatten_operand("w", w, tensors, numbers), ABSENT, ABSENT)
    for each in biases:
        if each is not None:
            check_floats("bias", each)
    tensors += (*biases, sizes)
    function, default = _epilogue(epilogue, len(biases), tensors, numbers), natural_dtype(x)
    several = epilogue is not None and epilogue.returns_tuple
    if several:
        count = len(epilogue.dtypes)
        places = (None,) * count if out is None else _one_each("out", out, count)
        formats = _one_each("to", to, count) if isinstance(to, _SEQUENCES) else (to,) * count
        asked = [(sinks.resolve(f"to[{i}]", formats[i], places[i], default), places[i]) for i in range(count)]
    elif isinstance(to := sinks.resolve("to", to, out, default), torch.dtype):
        return operation(tensors, (*words, function, FLOATS[to]), numbers, () if out is None else (out,))[0]
    else:
        asked = [(to, out)]
    if len(w.shape) < 2:
        product.check_matrices("w", tuple(w.shape), sizes is not None)
    shape = (*x.shape[:-1], w.shape[-2])
    results = _into_sinks(operation, tensors, (*words, function), numbers, asked, shape)
    return out if out is not None else tuple(results) if several else results[0]


def _into_sinks(
    operation: Operation, tensors: list[Any], words: StaticArgs, numbers: list[float], asked: list[Any], shape: Shape
) -> list[Any]:
    """Runs the operation for pairs of `to` and `out`, and gives the results that it allocated."""
    targets, kept, results = [], [], []
    for to, out in asked:
        words += (sinks.flatten_sink(to, shape, out, tensors, numbers),)
        targets += sinks.written(out, shape)
        if words[0].startswith("counts"):
            kept += [(part, part.clone()) for part in sinks.own_parameters(to, out)]
    outputs = operation(tensors, words, numbers, targets)
    for part, values in kept:  # an operator's whole result is copied to `out`, and an empty group's scale is not set
        part.copy_(values)
    for to, _ in [] if targets else asked:
        results.append(sinks.result(to, shape, outputs))
        outputs = outputs[len(sinks.written(results[-1], shape)) :]
    return results


def _biases_of_pair(w: Any, bias: Any) -> tuple[Any, ...]:
    if len(w) != 2:
        raise ValueError(f"w has {len(w)} weights; it must be one, or a pair")
    if bias is not None and not (isinstance(bias, _SEQUENCES) and len(bias) == 2):
        raise TypeError(f"bias is a {type(bias).__name__}; for a pair of weights it must be a pair")
    return (None, None) if bias is None else tuple(bias)


def flatten_operand(name: str, source: Any, tensors: list[Any], numbers: list[float]) -> StaticArgs:
    if isinstance(source, Wrapper):
        source = unwrapped(source)
    if isinstance(source, QTensor):
        return flatten_quantized(source, tensors, LONE), ABSENT
    return flatten_source(name, source, tensors, numbers), FLOATS[natural_dtype(source)]


def _epilogue(epilogue: Any, products: int, tensors: list[Any], numbers: list[float]) -> str:
    if epilogue is None:
        if products > 1:
            raise TypeError("w is a pair, and there is no epilogue; it needs one that takes two accumulators")
        return ABSENT
    if not isinstance(epilogue, Fused):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; it must be fuse(function, *tensors)")
    if epilogue.accumulators != products:
        raise TypeError(
            f"the epilogue's function leaves {epilogue.accumulators} of its parameters for accumulators; "
            f"it must take {products} before its tensors, one for each w"
        )
    return flatten_fused(epilogue, tensors, numbers)


def _one_each(name: str, values: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(values, _SEQUENCES) or len(values) != count or (name == "out" and any(v is None for v in values)):
        raise ValueError(f"the epilogue returns a tuple of {count}; {name} must be a tuple with one for each")
    return tuple(values)


_gemm = Operation("gemm", product.names, product.allocate, product.plan)
_grouped = Operation("grouped_gemm", product.names, product.allocate, product.plan)
explainable(gemm, grouped_gemm)
