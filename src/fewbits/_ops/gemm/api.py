"""`gemm` and `grouped_gemm`: from their arguments to a `GemmCall`."""

from typing import Any

import torch

from fewbits._checks import check_floats, check_tensor
from fewbits._fusion import Fused
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import deferred
from fewbits._ops.core.operands import EPILOGUE, PARTS, Computed, OperandSpec, Source, Stored, natural_dtype
from fewbits._ops.core.operation import Operation
from fewbits._ops.core.outputs import To, resolve, result_of
from fewbits._ops.gemm import lowering
from fewbits._ops.gemm.lowering import GemmCall, GroupsSpec
from fewbits._qtensor import Calibrated, QTensor, Wrapper, unwrapped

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
        w: [..., N, K], of the same kinds; or a pair of them, which gives the epilogue two accumulators. Leading axes
            broadcast against those of `x`, as in `torch.matmul`.
        bias: [N], or with the leading axes of `w`; or a pair of them for a pair of weights.
        epilogue: A `fuse` whose function takes the accumulators and then its own tensors, which broadcast against
            the result. It may return a tuple, and then so does this.
        to: A dtype, a format or a `Calibrated`, or a tuple of them. By default it is the dtype of `x`, and bfloat16
            for a `QTensor`.
        out: Where to write the result, or a tuple of such places. It implies `to` and keeps its strides.
    """
    return multiply(_gemm, x, w, bias, epilogue, to, out)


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
    return multiply(_grouped, x, w, bias, epilogue, to, out, sizes, offs is None, _hint(expected_rows))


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


def multiply(
    operation: Operation, x: Any, w: Any, bias: Any, epilogue: Any, to: Any, out: Any,
    sizes: torch.Tensor | None = None, masked: bool = False, expected_rows: int = 0,
) -> Any:  # fmt: skip
    """A small GEMM takes less time than this function does, so the usual call passes through few others."""
    arguments = Arguments()
    activations = take_operand(arguments, "x", x)
    weights: tuple[OperandSpec, ...]
    if isinstance(w, _SEQUENCES):
        pair = _biases_of_pair(w, bias)
        weights = take_operand(arguments, "w[0]", w[0]), take_operand(arguments, "w[1]", w[1])
        w, biases = w[0], tuple([None if each is None else _take_bias(arguments, each) for each in pair])
    else:
        weights, biases = (take_operand(arguments, "w", w),), (None if bias is None else _take_bias(arguments, bias),)
    groups = None
    if sizes is not None:
        groups = GroupsSpec(arguments.tensor("counts" if masked else "offs", sizes), masked, expected_rows)
    function = None if epilogue is None and len(weights) == 1 else _take_epilogue(arguments, epilogue, len(weights))
    several, default = epilogue is not None and epilogue.returns_tuple, natural_dtype(x)
    if several:
        count = len(epilogue.dtypes)
        places = (None,) * count if out is None else _one_each("out", out, count)
        formats = _one_each("to", to, count) if isinstance(to, _SEQUENCES) else (to,) * count
        asked = [(resolve(f"to[{i}]", formats[i], places[i], default), places[i]) for i in range(count)]
    elif isinstance(to := default if to is None and out is None else resolve("to", to, out, default), torch.dtype):
        result = arguments.plain_output("out", to, out)
        return operation(GemmCall(activations, weights, biases, groups, function, (result,)), arguments)[0]
    else:
        asked = [(to, out)]
    if len(w.shape) < 2:
        lowering.check_matrices("w", tuple(w.shape), sizes is not None)
    shape = lowering.result_shape(x.shape, w.shape, sizes is not None)
    names = [f"out[{i}]" if len(asked) > 1 else "out" for i in range(len(asked))]
    results = tuple([arguments.output(name, to, shape, place) for name, (to, place) in zip(names, asked, strict=True)])
    held = [(part, part.clone()) for to, place in asked for part in _own_parameters(to, place)] if masked else []
    outputs = operation(GemmCall(activations, weights, biases, groups, function, results), arguments)
    for part, values in held:  # an operator's whole result is copied to `out`, and an empty group's scale is not set
        part.copy_(values)
    if out is not None:
        return out
    if several:
        return tuple([result_of(each, shape, outputs) for each in results])
    return result_of(results[0], shape, outputs)


def _own_parameters(to: Any, out: Any) -> list[torch.Tensor]:
    """The parameters that `to` gives by naming those that `out` already holds."""
    if out is None or not isinstance(to, Calibrated):
        return []
    parts = [(getattr(to, name), getattr(out, name)) for name in PARTS[1:]]
    return [held for given, held in parts if held is not None and given is held]


def _biases_of_pair(w: Any, bias: Any) -> tuple[Any, ...]:
    if len(w) != 2:
        raise ValueError(f"w has {len(w)} weights; it must be one, or a pair")
    if bias is not None and not (isinstance(bias, _SEQUENCES) and len(bias) == 2):
        raise TypeError(f"bias is a {type(bias).__name__}; for a pair of weights it must be a pair")
    return (None, None) if bias is None else tuple(bias)


def take_operand(arguments: Arguments, name: str, source: Any) -> OperandSpec:
    if type(source) is QTensor:
        return arguments.quantized(name, source)
    return arguments.operand(name, unwrapped(source) if isinstance(source, Wrapper) else source)


def _take_bias(arguments: Arguments, bias: Any) -> Stored:
    check_floats("bias", bias)
    return arguments.tensor("bias", bias)


def _take_epilogue(arguments: Arguments, epilogue: Any, products: int) -> Computed:
    if epilogue is None:
        raise TypeError("w is a pair, and there is no epilogue; it needs one that takes two accumulators")
    if not isinstance(epilogue, Fused):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; it must be fuse(function, *tensors)")
    if epilogue.accumulators != products:
        raise TypeError(
            f"the epilogue's function leaves {epilogue.accumulators} of its parameters for accumulators; "
            f"it must take {products} before its tensors, one for each w"
        )
    return arguments.fused(EPILOGUE, epilogue)


def _one_each(name: str, values: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(values, _SEQUENCES) or len(values) != count or (name == "out" and any(v is None for v in values)):
        raise ValueError(f"the epilogue returns a tuple of {count}; {name} must be a tuple with one for each")
    return tuple(values)


_gemm = Operation("gemm", lowering.allocate, lowering.plan, deferred("gemm", "gemm_gradients"))
_grouped = Operation("grouped_gemm", lowering.allocate, lowering.plan, deferred("gemm", "gemm_gradients"))
explainable(gemm, grouped_gemm)
