"""`gemm` and `grouped_gemm`: their arguments, flattened for one operator each."""

from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats, check_tensor
from fewbits._fusion import Fused
from fewbits._ops import product, sinks
from fewbits._ops.explain import explainable
from fewbits._ops.operation import Operation
from fewbits._ops.sinks import To
from fewbits._ops.sources import ABSENT, Source, flatten_fused, flatten_source, natural_dtype
from fewbits._qtensor import QTensor

Weights = Source | tuple[Source, Source]
Bias = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None
Out = torch.Tensor | QTensor | tuple[torch.Tensor | QTensor, ...] | None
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
        counts: [E] integers: each group's rows. The result's other rows hold nothing, and enter no scale.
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
    tensors: list[Any] = []
    numbers: list[float] = []
    weights, biases = _weights(w, bias)
    words = [groups, *_operand("x", x, tensors, numbers)]
    for name, each in zip(product.weight_names(len(weights)), weights, strict=True):
        words += _operand(name, each, tensors, numbers)
    words += [ABSENT, ABSENT] * (2 - len(weights))
    tensors += [*biases, sizes]
    words.append(_epilogue(epilogue, len(weights), tensors, numbers))
    default = natural_dtype(x)
    if epilogue is None or not epilogue.returns_tuple:
        if out is None and (to is None or to is default):  # the usual call, whose host time matters most
            return operation(tensors, (*words, FLOATS[default]), numbers, ())[0]
        asked = [("to", to, out)]
    else:
        count = len(epilogue.dtypes)
        places = (None,) * count if out is None else _one_each("out", out, count)
        formats = _one_each("to", to, count) if isinstance(to, tuple | list) else (to,) * count
        asked = [(f"to[{i}]", formats[i], places[i]) for i in range(count)]
    shape = (*x.shape[:-1], *weights[0].shape[-2:-1])
    resolved, targets = [], []
    for name, each, place in asked:
        resolved.append(sinks.resolve(name, each, place, default))
        words.append(sinks.flatten_sink(resolved[-1], shape, place, tensors, numbers))
        targets += sinks.written(place, shape)
    outputs = operation(tensors, tuple(words), numbers, targets)
    if out is not None:
        return out
    results = []
    for each in resolved:
        results.append(sinks.result(each, shape, outputs))
        outputs = outputs[len(sinks.written(results[-1], shape)) :]
    return tuple(results) if epilogue is not None and epilogue.returns_tuple else results[0]


def _weights(w: Any, bias: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not isinstance(w, tuple | list):
        weights, biases = (w,), (bias,)
    elif len(w) != 2:
        raise ValueError(f"w has {len(w)} weights; it must be one, or a pair")
    elif bias is not None and not (isinstance(bias, tuple | list) and len(bias) == 2):
        raise TypeError(f"bias is a {type(bias).__name__}; for a pair of weights it must be a pair")
    else:
        weights, biases = tuple(w), (None, None) if bias is None else tuple(bias)  # type: ignore[assignment]
    for each in biases:
        if each is not None:
            check_floats("bias", each)
    return weights, biases


def _operand(name: str, source: Any, tensors: list[Any], numbers: list[float]) -> tuple[str, str]:
    word = flatten_source(name, source, tensors, numbers)
    return word, ABSENT if isinstance(source, QTensor) else FLOATS[natural_dtype(source)]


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
    if (
        not isinstance(values, tuple | list)
        or len(values) != count
        or (name == "out" and any(v is None for v in values))
    ):
        raise ValueError(f"the epilogue returns a tuple of {count}; {name} must be a tuple with one for each")
    return tuple(values)


_gemm = Operation("gemm", product.names, product.allocate, product.plan)
_grouped = Operation("grouped_gemm", product.names, product.allocate, product.plan)
explainable(gemm, grouped_gemm)
