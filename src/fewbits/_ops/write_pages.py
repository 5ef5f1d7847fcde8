"""`write_pages`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import check_shape, check_tensor
from fewbits._formats import WHOLE, Format, axis_blocks, with_blocks
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided, strided
from fewbits._kernels.problems.attention import LARGEST_KEY, PageWrite
from fewbits._ops.attention_checks import PACKED, PAGES, check_scales, parts_of
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import runs_on_host
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Inputs, OperandSpec, Source, Stored
from fewbits._ops.core.operation import Allocated, WritingOperation, check_distinct_elements
from fewbits._ops.core.outputs import Output
from fewbits._qtensor import QTensor

Tensor = torch.Tensor


@static
class Side(NamedTuple):
    """The keys or the values. Its tensors are all among the call's inputs, although it writes some."""

    source: OperandSpec
    data: Stored
    scale: Stored | None
    format: Format | None


@static
class WriteCall(NamedTuple):
    slots: Stored
    sides: tuple[Side, ...]


def write_pages(
    k: Source, v: Source | None, k_pages: Tensor | QTensor, v_pages: Tensor | QTensor | None, slots: Tensor
) -> None:
    """Puts new tokens' keys and values in their pages, in the pages' dtype or format.

    A scale for each token of each head is computed and written. One for the layer, or for a head, is read and kept.

    Args:
        k: [tokens, KV heads, size]: a tensor, a `QTensor` or a `fuse`.
        v: The same for the values. For MLA, whose values are part of its keys, it and `v_pages` are None.
        k_pages: [pages, KV heads, page size, size], with any strides.
        v_pages: The same for the values.
        slots: int32 or int64 [tokens], read on the device: `page * page size + offset`, or -1 to write nothing.
    """
    check_tensor("slots", slots)
    if (v is None) != (v_pages is None):
        raise ValueError("only one of v and v_pages is None; both must be given, or for MLA neither")
    arguments, sides, written = Arguments(), [], []
    places = arguments.tensor("slots", slots)
    for name, source, pages in (("k", k, k_pages), ("v", v, v_pages))[: 1 if v is None else 2]:
        data, scale, format = parts_of(f"{name}_pages", pages, PAGES)
        operand, stored = arguments.operand(name, source), arguments.tensor(f"{name}_pages", data)
        scales = None if scale is None else arguments.tensor(f"{name}_pages.scale", scale)
        sides.append(Side(operand, stored, scales, format))
        written += [stored.slot, scales.slot] if scales and format and _has_token_scales(format) else [stored.slot]
    _operation.write(WriteCall(places, tuple(sides)), arguments, written)


def _has_token_scales(format: Format) -> bool:
    return axis_blocks(format, 4)[:3] == (1, 1, 1)


def _check(call: WriteCall, inputs: Inputs) -> Allocated:
    slots, first = inputs[call.slots.slot], inputs[call.sides[0].data.slot]
    if slots.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"slots has dtype {slots.dtype}; it must have torch.int32 or torch.int64")
    if len(shape := call.sides[0].source.shape(inputs)) != 3:
        raise ValueError(f"k has shape {shape}; it must be [{', '.join(PACKED)}]")
    check_shape("slots", slots.shape, shape[:1])
    for source, stored, scale, format in call.sides:
        data = inputs[stored.slot]
        check_shape(stored.name, data.shape, (*first.shape[:3], data.shape[3]))
        check_shape(source.name, source.shape(inputs), (shape[0], data.shape[1], data.shape[3]))
        if data.shape[3] > LARGEST_KEY:
            raise ValueError(f"{stored.name} has heads of size {data.shape[3]}; they must have at most {LARGEST_KEY}")
        if scale and format:
            check_scales(stored.name, data, inputs[scale.slot], format)
            if not _has_token_scales(format) and axis_blocks(format, 4)[::2] != (WHOLE, WHOLE):
                raise ValueError(
                    f"{stored.name} is {format}; a scale must cover one token of one head, or all tokens of all pages"
                )
    return {}


def _plan(call: WriteCall, binding: Binding) -> Plan:
    """Each side is quantized as a tensor of [tokens, heads, size] would be, to outputs that stand for the pages."""
    layouts, maps, targets, written = binding.layouts, [], {}, []
    pages, _, page, _ = layouts[call.sides[0].data.slot].shape
    for source, data, scale, format in call.sides:
        shape, slot = source.shape(layouts), data.slot - len(binding.dtypes)
        output, parts = Output(data.name, slot, layouts[data.slot].dtype), [data]
        if scale and format:
            blocks, grid = axis_blocks(format, 4), layouts[scale.slot]
            output = output._replace(to=with_blocks(format, (blocks[0], blocks[1], WHOLE)))
            if _has_token_scales(format):
                parts.append(scale)
            else:
                output = output._replace(given=(scale._replace(name="scale"),))
                layouts[scale.slot] = grid._replace(shape=grid.shape[:3], strides=grid.strides[:3])
        for part in parts:
            targets[part.slot] = target = layouts[part.slot]
            check_distinct_elements(part.name, target)
            layouts[part.slot] = _contiguous((*shape[:2], target.shape[3]), target.dtype)
        written.append(parts)
        if 0 not in (*shape, pages, page):
            stores = binding.write(output, binding.over(shape).read(source)[0])
            maps.append(binding.map(stores[: len(parts)]))
    slots, on_host = call.slots.slot, runs_on_host(binding.context)
    plan = binding.plan(PageWrite(tuple(maps), targets, layouts[slots], slots)) if maps else NOTHING_TO_DO
    pairs = list(zip(*written, strict=False)) if len(maps) == 2 else []

    def run(*given: Any) -> None:
        for k, v in pairs:
            if given[k.slot].data_ptr() == given[v.slot].data_ptr():
                raise ValueError(
                    f"{v.name} starts where {k.name} does; they must differ, or for MLA, v and v_pages must be None"
                )
        if on_host:
            _check_slots(given[slots], pages * page)
        torch.autograd.graph.increment_version([given[slot] for slot in targets])
        plan.run(*given)

    return replace(plan, run=run)


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Strided:
    return strided(torch.empty(shape, dtype=dtype, device="meta"))


def _check_slots(slots: Tensor, capacity: int) -> None:
    for (token,) in ((slots < -1) | (slots.long() >= capacity)).nonzero()[:1].tolist():
        raise ValueError(f"slots[{token}] is {int(slots[token])}; it must be from 0 to {capacity - 1}, or -1")


_operation = WritingOperation("write_pages", _check, _plan)
