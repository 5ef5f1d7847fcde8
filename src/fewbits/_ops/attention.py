"""`attention`."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fewbits._checks import FLOATS, broadcasts, check_flag, check_floats, check_number, check_shape, check_tensor
from fewbits._formats import Format, as_format, block_sizes, canonical
from fewbits._ir import constant, load
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided, strided
from fewbits._kernels.problems.attention import LARGEST_HEAD, LONGEST, Attention, Heads
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as results
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import PLAIN, natural_dtype
from fewbits._ops.core.operation import Operation
from fewbits._ops.core.outputs import To
from fewbits._ops.core.sequence import in_sequence
from fewbits._qtensor import QTensor, check_parts

Tensor = torch.Tensor
_INPUTS = ("q", "q.scale", "k", "k.scale", "v", "v.scale", "mask", "lengths", "sinks")
_ELEMENTS = ("e4m3", "e5m2", "int8")


def attention(
    q: Tensor | QTensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    to: To = None,
    out: Tensor | QTensor | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v`, in memory that grows linearly with length.

    Each operand is [batch, heads, length, size], with a size of at most 256. It may be a `QTensor` of FP8 or int8, in
    which all of a token's elements in one head share a scale. A query that may attend to nothing gives zeros.

    Args:
        q: The queries. Their heads are a multiple of the keys', and neighbours share a head of keys.
        k: The keys.
        v: The values, whose size may differ.
        mask: Broadcasts to [batch, heads, queries, keys]. Either true where attention is allowed, or added to scores.
        causal: Whether a query sees no later key. The last query is aligned with the last key in use.
        scale: At least 0. By default it is 1 / sqrt(size).
        lengths: int32 or int64 [batch], read on the device: how many keys are in use. The rest may hold anything.
        window: With `causal`, how many keys a query sees, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask.
        sinks: [heads]. One more score in each row of a head, whose value is 0.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `q`, and bfloat16 for a `QTensor`.
        out: Where to write the result. Without it, `result.transpose(1, 2)` of a plain result is contiguous.
    """
    tensors: list[Any] = []
    words = [_flatten(name, each, tensors) for name, each in (("q", q), ("k", k), ("v", v))]
    for name, tensor in (("mask", mask), ("lengths", lengths), ("sinks", sinks)):
        if tensor is not None:
            check_tensor(name, tensor)
        tensors.append(tensor)
    check_flag("causal", causal)
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1 or not causal):
        raise ValueError(f"window is {window!r}; it must be a positive integer, and come with causal=True")
    span = min(operator.index(window or 0), LONGEST)  # `index` makes Dynamo fix a symbolic number
    factor = max(q.shape[3], 1) ** -0.5 if scale is None else _finite("scale", scale, 0)
    numbers = [factor, 1.0 if softcap is None else _finite("softcap", softcap, 2**-64)]
    shape, to = (*q.shape[:3], v.shape[3]), results.resolve("to", to, out, natural_dtype(q))
    words += [results.flatten_sink(to, shape, out, tensors, numbers), "causal" if causal else "all", str(span)]
    words.append("free" if softcap is None else "capped")
    written = _operation(tensors, tuple(words), numbers, results.written(out, shape))
    return results.result(to, shape, written) if out is None else out


def _flatten(name: str, operand: Any, tensors: list[Any]) -> str:
    if isinstance(operand, QTensor):
        format = operand.format
        if format.element not in _ELEMENTS or format.zero_point or format.scale == "f64":
            raise ValueError(f"{name} is {format}; it must be FP8 or int8, with no zero point or f64 scale")
        tensors += [operand.data, operand.scale]
    elif isinstance(operand, Tensor):
        check_floats(name, operand)
        tensors += [operand, None]
    else:
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    if len(operand.shape) != 4:
        raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must be [batch, heads, length, size]")
    return canonical(operand.format) if isinstance(operand, QTensor) else PLAIN


def _finite(name: str, value: Any, least: float) -> float:
    if check_number(name, value, least) > 2.0**64:
        raise ValueError(f"{name} is {value}; it must be at most 2^64")
    return float(value)


def _names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    given, outputs = results.sink_names(constants[3])
    return [*_INPUTS, *given], outputs


def _formats(constants: StaticArgs) -> list[Format | None]:
    return [None if word == PLAIN else as_format(word) for word in constants[:3]]


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[Tensor]:
    (q, k, v), (mask, lengths, sinks) = inputs[0:6:2], inputs[6:9]
    _check_operands(inputs, _formats(constants))
    batch, heads, queries, _ = q.shape
    if mask is not None:
        _check_mask(mask, (batch, heads, queries, k.shape[2]))
    if lengths is not None:
        check_shape("lengths", lengths.shape, (batch,))
        if lengths.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"lengths has dtype {lengths.dtype}; it must have torch.int32 or torch.int64")
    if sinks is not None:
        check_floats("sinks", sinks)
        check_shape("sinks", sinks.shape, (heads,))
    if "|" in constants[3]:
        return results.allocate_sink(constants[3], (batch, heads, queries, v.shape[3]), inputs[9:], q.device)
    by_token = results.allocate_sink(constants[3], (batch, queries, heads, v.shape[3]), (), q.device)[0]
    return [by_token.transpose(1, 2)]


def _check_operands(inputs: Sequence[Any], formats: list[Format | None]) -> None:
    q, k, v = inputs[0:6:2]
    check_shape("k", k.shape, (q.shape[0], k.shape[1], k.shape[2], q.shape[3]))
    check_shape("v", v.shape, (*k.shape[:3], v.shape[3]))
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ValueError(f"q has {q.shape[1]} heads; it must have a multiple of the {k.shape[1]} heads of k")
    plain = None
    for name, data, scale, format in zip("qkv", inputs[0:6:2], inputs[1:6:2], formats, strict=True):
        if not 0 < data.shape[3] <= LARGEST_HEAD:
            raise ValueError(f"{name} has heads of size {data.shape[3]}; they must have from 1 to {LARGEST_HEAD}")
        if data.shape[2] > LONGEST:
            raise ValueError(f"{name} has {data.shape[2]} tokens; it must have at most {LONGEST}")
        if format is None:
            plain = plain or (name, data.dtype)
            if data.dtype != plain[1]:
                raise TypeError(f"{name} has dtype {data.dtype}; it must have {plain[1]}, like {plain[0]}")
            continue
        check_parts(format, data.shape, data, scale, None, None)
        if scale.ndim and scale.shape[3] != 1:
            raise ValueError(f"{name} is {format}; one scale must cover all {data.shape[3]} elements of a head's token")


def _check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(f"mask has dtype {mask.dtype}; it must be bool, or float32, float16 or bfloat16 to be added")
    if not broadcasts(tuple(mask.shape), shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must broadcast to {shape}")


def _plan(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    sink, shape = constants[3], (*inputs[0].shape[:3], inputs[4].shape[3])
    results.check_invariant(sink, shape, context.settings)
    wiring = Wiring(inputs, outputs)

    def access(over: Sequence[int], format: Format | None = None) -> Any:
        wiring.over(over).tensor(block_sizes(format, over) if format else ())
        return wiring.accesses[wiring.next_input - 1]

    q, k, v = (
        Heads(access(data.shape), access(data.shape, format))
        for data, format in zip(inputs[0:6:2], _formats(constants), strict=True)
    )
    extras = access((*shape[:3], k.shape[2])), access(shape[:1]), access(shape[1:2])
    wiring.over(shape).numbers = 2
    given = len(wiring.layouts)
    if 0 in shape or not k.shape[2]:
        zeros = wiring.map(results.wire_sink(wiring, sink, shape, constant(0, "f32")))
        return backends.plan(zeros, context) if zeros.program else NOTHING_TO_DO
    quantizes = "|" in sink
    slot = (
        wiring.scratch(strided(torch.empty(shape, dtype=torch.float32, device="meta")))
        if quantizes
        else wiring.store(constant(0, "f32")).constant
    )
    result: Any = wiring.accesses[slot]
    window = int(constants[5]) if int(constants[5]) < k.shape[2] else 0
    problem = Attention(q, k, v, *extras, result, constants[4] == "causal", window, constants[6] == "capped")
    plan = backends.plan(problem, context)
    if not quantizes:
        return plan
    later = backends.plan(wiring.map(results.wire_sink(wiring, sink, shape, load(slot, "f32"))), context)
    return in_sequence([_writing_to(plan, slot), later], wiring, given)


def _writing_to(plan: Plan, slot: int) -> Plan:
    """The plan, passed over the tensors of a format to the scratch memory and the two numbers that follow them."""
    return replace(plan, run=lambda *given: plan.run(*given[: len(_INPUTS)], *given[slot : slot + 3]))


_operation = Operation("attention", _names, _allocate, _plan)
explainable(attention)
