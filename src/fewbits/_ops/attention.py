"""`attention`."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import FLOATS, broadcasts, check_flag, check_floats, check_number, check_shape, check_tensor
from fewbits._formats import Format, block_sizes
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.attention import (
    LARGEST_HEAD,
    LONGEST,
    RESULT_SLOT,
    SCRATCH_SLOT,
    SLOTS,
    Attention,
    AttentionInputs,
    Heads,
)
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import ZERO, Binding, loaded
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, natural_dtype
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._qtensor import QTensor, check_parts

Tensor = torch.Tensor
_ELEMENTS = ("e4m3", "e5m2", "int8")


@static
class AttentionCall(NamedTuple):
    """Its first inputs are the `AttentionInputs`, and its first numbers the factor of the scores and their cap."""

    q: Format | None
    k: Format | None
    v: Format | None
    causal: bool
    window: int  # or 0
    capped: bool
    result: Output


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
        q: The queries. Their heads are a multiple of the keys', and neighbours share a KV head, which is GQA.
        k: The keys, which may be a KV cache.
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
    q_data, q_scale, q_format = _parts("q", q)
    k_data, k_scale, k_format = _parts("k", k)
    v_data, v_scale, v_format = _parts("v", v)
    for name, tensor in (("mask", mask), ("lengths", lengths), ("sinks", sinks)):
        if tensor is not None:
            check_tensor(name, tensor)
    check_flag("causal", causal)
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1 or not causal):
        raise ValueError(f"window is {window!r}; it must be a positive integer, and come with causal=True")
    span = min(operator.index(window or 0), LONGEST)  # `index` makes Dynamo fix a symbolic number
    batch, heads, queries, size = q_data.shape
    factor = max(size, 1) ** -0.5 if scale is None else _finite("scale", scale, 0)
    arguments = Arguments((factor, 1.0 if softcap is None else _finite("softcap", softcap, 2**-64)))
    arguments.inputs += [*AttentionInputs(q_data, q_scale, k_data, k_scale, v_data, v_scale, mask, lengths, sinks)]
    shape = (batch, heads, queries, v_data.shape[3])
    result = arguments.output("out", resolve("to", to, out, natural_dtype(q)), shape, out)
    call = AttentionCall(q_format, k_format, v_format, causal, span, softcap is not None, result)
    outputs = _operation(call, arguments)
    return result_of(result, shape, outputs) if out is None else out


def _parts(name: str, operand: Any) -> tuple[Tensor, Tensor | None, Format | None]:
    if isinstance(operand, Tensor):
        check_floats(name, operand)
        data, scale, format = operand, None, None
    elif isinstance(operand, QTensor):
        data, scale, format = operand.data, operand.scale, operand.format
        if format.element not in _ELEMENTS or format.zero_point or format.scale in ("f64", "f16", "bf16"):
            raise ValueError(f"{name} is {format}; it must be FP8 or int8, with f32 or e8m0 scales and no zero point")
    else:
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    if data.ndim != 4:
        raise ValueError(f"{name} has shape {tuple(data.shape)}; it must be [batch, heads, length, size]")
    return data, scale, format


def _finite(name: str, value: Any, least: float) -> float:
    if check_number(name, value, least) > 2.0**64:
        raise ValueError(f"{name} is {value}; it must be at most 2^64")
    return float(value)


def _sides(call: AttentionCall, given: AttentionInputs) -> list[tuple[Any, Any, Format | None]]:
    return [(given.q, given.q_scale, call.q), (given.k, given.k_scale, call.k), (given.v, given.v_scale, call.v)]


def _allocate(call: AttentionCall, inputs: Inputs) -> Allocated:
    given = AttentionInputs(*inputs[: len(SLOTS)])
    _check_operands(call, given)
    (batch, heads, queries, _), (_, _, keys, size) = given.q.shape, given.v.shape
    if given.mask is not None:
        _check_mask(given.mask, (batch, heads, queries, keys))
    if given.lengths is not None:
        check_shape("lengths", given.lengths.shape, (batch,))
        if given.lengths.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"lengths has dtype {given.lengths.dtype}; it must have torch.int32 or torch.int64")
    if given.sinks is not None:
        check_floats("sinks", given.sinks)
        check_shape("sinks", given.sinks.shape, (heads,))
    if call.result.format:
        return {call.result: call.result.allocate((batch, heads, queries, size), inputs)}
    (by_token,) = call.result.allocate((batch, queries, heads, size), inputs)
    return {call.result: [by_token.transpose(1, 2)]}


def _check_operands(call: AttentionCall, given: AttentionInputs) -> None:
    q, k, v = given.q, given.k, given.v
    check_shape("k", k.shape, (q.shape[0], k.shape[1], k.shape[2], q.shape[3]))
    check_shape("v", v.shape, (*k.shape[:3], v.shape[3]))
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ValueError(f"q has {q.shape[1]} heads; it must have a multiple of the {k.shape[1]} heads of k")
    plain = None
    for name, (data, scale, format) in zip("qkv", _sides(call, given), strict=True):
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


def _plan(call: AttentionCall, binding: Binding) -> Plan:
    given = AttentionInputs(*binding.layouts[: len(SLOTS)])
    keys, shape = given.k.shape[2], (*given.q.shape[:3], given.v.shape[3])
    if 0 in shape or not keys:
        return binding.plan(binding.map(binding.over(shape).write(call.result, ZERO)))

    def heads(data: int, scale: int, format: Format | None) -> Heads:
        binding.over(own := binding.layouts[data].shape)
        return Heads(binding.place(data), binding.place(scale, block_sizes(format, own)) if format else None)

    q, k, v = [heads(*side) for side in _sides(call, SLOTS)]
    mask = given.mask and binding.over((*shape[:3], keys)).place(SLOTS.mask)
    lengths = given.lengths and binding.over(shape[:1]).place(SLOTS.lengths)
    sinks = given.sinks and binding.over(shape[1:2]).place(SLOTS.sinks)
    binding.over(shape)
    slot, window = binding.scratch() if call.result.format else RESULT_SLOT, call.window if call.window < keys else 0
    problem = Attention(q, k, v, mask, lengths, sinks, binding.place(slot), call.causal, window, call.capped)
    if not call.result.format:
        return binding.plan(problem)
    later, plan = binding.plan(binding.map(binding.write(call.result, loaded(slot, "f32")))), binding.plan(problem)
    # The kernel passes over the format's tensors to the scratch tensor, which the numbers follow.
    taken = operator.itemgetter(*SLOTS, *range(slot, slot + SCRATCH_SLOT - RESULT_SLOT))
    return binding.in_sequence([replace(plan, run=lambda *arguments: plan.run(*taken(arguments))), later])


_operation = Operation("attention", _allocate, _plan, None, [name.replace("_", ".") for name in SLOTS._fields])
explainable(attention)
