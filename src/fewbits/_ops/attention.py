"""`attention` and `paged_attention`."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import check_flag, check_floats, check_number, check_shape, check_tensor
from fewbits._formats import Format, block_sizes
from fewbits._ir import constant
from fewbits._kernels.problems import Access, Plan
from fewbits._kernels.problems.attention import (
    LONGEST,
    RESULT_SLOT,
    SLOTS,
    Attention,
    AttentionInputs,
    Heads,
)
from fewbits._ops.attention_checks import (
    DENSE,
    PACKED,
    PAGES,
    check_mask,
    check_operands,
    check_requests,
    check_table,
    parts_of,
)
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import runs_on_host
from fewbits._ops.core.binding import ZERO, Binding, loaded
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, Numbers, natural_dtype
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._qtensor import QTensor

Tensor = torch.Tensor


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
    lse: Output | None
    latent: bool = False  # whether v starts where k does. That is known only when it runs


def attention(
    q: Tensor | QTensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: Tensor | None = None,
    query_lengths: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    to: To = None,
    out: Tensor | QTensor | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v`, in memory that grows linearly with length.

    Each operand is [batch, heads, length, size], with a size of at most 576, and 512 for `v`. It may be a `QTensor` of
    FP8 or int8, in which all of a token's elements in one head share a scale. A query that sees no key gives zeros.

    Args:
        q: The queries. Their heads are a multiple of the keys', and neighbours share a KV head, which is GQA.
        k: The keys, which may be a KV cache.
        v: The values, whose size may differ.
        mask: Broadcasts to [batch, heads, queries, keys]. Either true where attention is allowed, or added to scores.
        causal: Whether a query sees no later key. The last query in use is aligned with the last key in use.
        scale: At least 0. By default it is 1 / sqrt(size).
        lengths: int32 or int64 [batch], read on the device: how many keys are in use. The rest may hold anything.
        query_lengths: The same for queries that are padded on the right. The rest see no key.
        window: With `causal`, how many keys a query sees, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`, before the mask.
        sinks: [heads]. One more score in each row of a head, whose value is 0.
        return_lse: Whether to give each row's log-sum-exp too, as float32 [batch, heads, queries].
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `q`, and bfloat16 for a `QTensor`.
        out: Where to write the result. Without it, `result.transpose(1, 2)` of a plain result is contiguous.
    """
    sides = [parts_of(name, each, DENSE) for name, each in (("q", q), ("k", k), ("v", v))]
    others = {"mask": mask, "lengths": lengths, "sinks": sinks, "query_lengths": query_lengths}
    for name, tensor in others.items():
        if tensor is not None:
            check_tensor(name, tensor)
    return _call(_dense, q, sides, [*others.values(), None, None], causal, scale, window, softcap, return_lse, to, out)


def paged_attention(
    q: Tensor | QTensor,
    k_pages: Tensor | QTensor,
    v_pages: Tensor | QTensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    to: To = None,
    out: Tensor | QTensor | None = None,
) -> Any:
    """`attention` for a batch of requests of any lengths, whose KV cache is in pages.

    `table`, `starts` and `lengths` are int32 and are read on the device, so one CUDA graph serves any of their values.
    Queries that belong to no request give zeros.

    Args:
        q: [tokens, heads, size], the requests one after another.
        k_pages: [pages, KV heads, page size, size], with any strides.
        v_pages: The same for the values, whose size may differ. For MLA it is `k_pages[..., :512]`, and is read once.
        table: [requests, pages of the longest]: each request's pages, in order. Requests may share pages.
        starts: [requests + 1]: where each request's queries start, and where those of the last end.
        lengths: [requests]: each request's keys, with those of its queries.
        causal: Whether a query sees no later key. A request's last query is aligned with its last key.
        scale: At least 0. By default it is 1 / sqrt(size).
        window: With `causal`, how many keys a query sees, its own included.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: [heads]. One more score in each row of a head, whose value is 0.
        return_lse: Whether to give each row's log-sum-exp too, as float32 [tokens, heads].
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `q`, and bfloat16 for a `QTensor`.
        out: Where to write the result, which is [tokens, heads, the values' size].
    """
    sides = [parts_of("q", q, PACKED), parts_of("k_pages", k_pages, PAGES), parts_of("v_pages", v_pages, PAGES)]
    for name, tensor in (("table", table), ("starts", starts), ("lengths", lengths)):
        check_tensor(name, tensor)
    if sinks is not None:
        check_tensor("sinks", sinks)
    others = [None, lengths, sinks, None, table, starts]
    return _call(_paged, q, sides, others, causal, scale, window, softcap, return_lse, to, out)


def _call(
    operation: Operation, q: Any, sides: list[Any], others: list[Any], causal: bool, scale: float | None,
    window: int | None, softcap: float | None, return_lse: bool, to: To, out: Any,
) -> Any:  # fmt: skip
    (q_data, q_scale, q_format), (k_data, k_scale, k_format), (v_data, v_scale, v_format) = sides
    check_flag("causal", causal)
    check_flag("return_lse", return_lse)
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1 or not causal):
        raise ValueError(f"window is {window!r}; it must be a positive integer, and come with causal=True")
    span = min(operator.index(window or 0), LONGEST)  # `index` makes Dynamo fix a symbolic number
    *rows, size = q_data.shape
    factor = max(size, 1) ** -0.5 if scale is None else _finite("scale", scale, 0)
    arguments = Arguments((factor, 1.0 if softcap is None else _finite("softcap", softcap, 2**-64)))
    arguments.inputs += [q_data, q_scale, k_data, k_scale, v_data, v_scale, *others]
    shape, lse = (*rows, v_data.shape[3]), None
    result = arguments.output("out", resolve("to", to, out, natural_dtype(q)), shape, out)
    if return_lse:
        lse = arguments.plain_output(
            "lse", torch.float32, None if out is None else q_data.new_empty(rows, dtype=torch.float32)
        )
    outputs = operation(
        AttentionCall(q_format, k_format, v_format, causal, span, softcap is not None, result, lse), arguments
    )
    attended = result_of(result, shape, outputs) if out is None else out
    return attended if lse is None else (attended, outputs[lse.slot])


def _finite(name: str, value: Any, least: float) -> float:
    if check_number(name, value, least) > 2.0**64:
        raise ValueError(f"{name} is {value}; it must be at most 2^64")
    return float(value)


def _sides(call: AttentionCall, given: AttentionInputs) -> list[tuple[Any, Any, Format | None]]:
    return [(given.q, given.q_scale, call.q), (given.k, given.k_scale, call.k), (given.v, given.v_scale, call.v)]


def _allocate(call: AttentionCall, inputs: Inputs) -> Allocated:
    given = AttentionInputs(*inputs[: len(SLOTS)])
    check_operands(given, _sides(call, given))
    rows, size = given.q.shape[:-1], given.v.shape[3]
    if given.table is not None:
        check_table(given)
    for name, counts in (("lengths", given.lengths), ("query_lengths", given.query_lengths)):
        if counts is not None:
            check_shape(name, counts.shape, (given.q if given.table is None else given.table).shape[:1])
            if counts.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} has dtype {counts.dtype}; it must have torch.int32 or torch.int64")
    if given.mask is not None:
        check_mask(given.mask, (*rows, given.k.shape[2]))
    if given.sinks is not None:
        check_floats("sinks", given.sinks)
        check_shape("sinks", given.sinks.shape, rows[1:2])
    lse = {call.lse: call.lse.allocate(rows, inputs)} if call.lse else {}
    if call.result.format or given.table is not None:
        return {call.result: call.result.allocate((*rows, size), inputs)} | lse
    (by_token,) = call.result.allocate((rows[0], rows[2], rows[1], size), inputs)
    return {call.result: [by_token.transpose(1, 2)]} | lse


def _plan(call: AttentionCall, binding: Binding) -> Plan:
    given = AttentionInputs(*binding.layouts[: len(SLOTS)])
    keys = given.k.shape[2] * (given.table.shape[1] if given.table else 1)
    is_empty = 0 in (*given.q.shape, *given.k.shape, *(given.table.shape if given.table else ()))
    plan = _plan_without_keys(call, binding) if is_empty else _plan_problem(call, binding, keys)
    if not (given.table and runs_on_host(binding.context)):
        return plan

    def run(*arguments: Any) -> None:
        check_requests(AttentionInputs(*arguments[: len(SLOTS)]), call.window)
        plan.run(*arguments)

    return replace(plan, run=run)


def _plan_without_keys(call: AttentionCall, binding: Binding) -> Plan:
    given = AttentionInputs(*binding.layouts[: len(SLOTS)])
    rows = given.q.shape[:-1]
    plans = [binding.plan(binding.map(binding.over((*rows, given.v.shape[3])).write(call.result, ZERO)))]
    if call.lse:
        lse, after_heads = constant(-math.inf, "f32"), len(rows) - 2
        if sinks := given.sinks:
            binding.layouts[SLOTS.sinks] = sinks._replace(
                shape=(*sinks.shape, *[1] * after_heads), strides=(*sinks.strides, *[0] * after_heads)
            )
            lse = binding.over(rows).load(SLOTS.sinks)
        plans.append(binding.plan(binding.map(binding.over(rows).write(call.lse, lse))))
    return binding.in_sequence(plans)


def _unpacked(access: Access) -> Access:
    """[tokens, heads, ...] as a batch of one: [1, heads, tokens, ...]."""

    def moved(axes: Sequence[int], first: int) -> tuple[int, ...]:
        return (first, axes[1], axes[0], *axes[2:]) if axes else ()

    layout = access.layout._replace(shape=moved(access.layout.shape, 1), strides=moved(access.layout.strides, 0))
    return Access(layout, access.storage, moved(access.blocks, 1), moved(access.strides, 0))


def _plan_problem(call: AttentionCall, binding: Binding, keys: int) -> Plan:
    given = AttentionInputs(*binding.layouts[: len(SLOTS)])
    shape = (*given.q.shape[:-1], given.v.shape[3])

    def placed(slot: int, over: Sequence[int] = (), blocks: Sequence[int] = ()) -> Any:
        layout = binding.layouts[slot]
        return layout and binding.over(over or layout.shape).place(slot, blocks)

    def by_head(access: Any) -> Any:
        return _unpacked(access) if given.table and len(access.blocks) < 4 else access

    def heads(data: int, scale: int, format: Format | None) -> Heads:
        own = binding.layouts[data].shape
        return Heads(by_head(placed(data)), by_head(placed(scale, own, block_sizes(format, own))) if format else None)

    q, k, v = [heads(*side) for side in _sides(call, SLOTS)]
    others = [placed(SLOTS.mask, (*shape[:-1], keys)), *map(placed, SLOTS[SLOTS.lengths :])]
    lse_slots = [binding.slot_of(call.lse)] if call.lse else []
    lse = by_head(placed(lse_slots[0])) if call.lse else None
    binding.over(shape)
    slot, window = binding.scratch() if call.result.format else RESULT_SLOT, call.window if call.window < keys else 0
    latent = call.latent and (k.data.strides, k.data.storage) == (v.data.strides, v.data.storage) and k.shape >= v.shape
    results = by_head(placed(slot)), lse
    plan = binding.plan(Attention(q, k, v, *others, *results, call.causal, window, call.capped, latent))  # type: ignore[call-arg]

    numbers = len(binding.layouts)

    def run(*arguments: Any) -> None:
        results = arguments[slot], arguments[lse_slots[0]] if lse_slots else None
        plan.run(*arguments[:RESULT_SLOT], *results, *arguments[numbers : numbers + 2])

    if not call.result.format:
        return replace(plan, run=run)
    later = binding.plan(binding.map(binding.over(shape).write(call.result, loaded(slot, "f32"))))
    return binding.in_sequence([replace(plan, run=run), later])


class _PagedOperation(Operation):
    def _run(self, call: Any, inputs: Inputs, numbers: Numbers, options: str, out: Sequence[Tensor] = ()) -> Any:
        if inputs[SLOTS.k].data_ptr() == inputs[SLOTS.v].data_ptr():
            call = call._replace(latent=True)
        return super()._run(call, inputs, numbers, options, out)


_NAMES = [name.replace("_scale", ".scale") for name in SLOTS._fields]
_dense = Operation("attention", _allocate, _plan, None, _NAMES)
_PAGED_NAMES = [*_NAMES[:2], "k_pages", "k_pages.scale", "v_pages", "v_pages.scale", *_NAMES[SLOTS.mask :]]
_paged = _PagedOperation("paged_attention", _allocate, _plan, None, _PAGED_NAMES)
explainable(attention, paged_attention)
