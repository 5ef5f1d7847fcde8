"""A `Map` as a kernel takes it: over the fewest axes, and in passes where a maximum covers more than a tile."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from fewbits._ir import PACKED, Node, flatten, load, rebuild, tensors_of
from fewbits._kernels.problems import Access, Map, Plan, Strided, in_sequence


def plan_in_passes(problem: Map, holds_blocks: Callable[[Map], bool], plan: Callable[[Map, bool], Plan]) -> Plan:
    """Each maximum that cannot be found in the last pass is gathered into scratch memory by an earlier one.

    Args:
        problem: Any `Map`.
        holds_blocks: Whether the backend can compute `block_max` for a collapsed problem.
        plan: Plans a collapsed problem. It is also told whether another of our passes follows at once.
    """
    whole, gathered = collapsed(problem), {"tensor_max": problem.shape} if problem.uses("tensor_max") else {}
    if problem.uses("block_max") and not holds_blocks(whole):
        gathered["block_max"] = problem.blocks
    if not gathered:
        return plan(whole, False)
    scratch: list[Access] = []
    stores: dict[str, list[Node]] = {}

    def gather(node: Node) -> Node:
        if node.op not in gathered:
            return node
        slot = len(problem.tensors) + len(scratch)
        scratch.append(grid_access(problem.shape, gathered[node.op]))
        stores.setdefault(node.op, []).append(Node("store_max", "f32", node.args, slot))
        return load(slot, "f32")

    final = [node for node in rebuild(problem.program, gather) if node.op == "store"]
    tensors = (*problem.tensors, *scratch)
    gathers = [plan(_pass(problem, gathered[op], tensors, roots), True) for op, roots in stores.items()]
    last = plan(_pass(problem, problem.blocks, tensors, final), False)
    slots = range(len(problem.tensors), len(tensors))
    whole_plan = in_sequence([*gathers, last], slots.start, [access.layout for access in scratch], zeroed=slots)
    reason = "a scale covers more than a tile, so its maximum takes a pass of its own"
    return replace(whole_plan, tiles=last.tiles, reason=reason)


def _pass(problem: Map, blocks: tuple[int, ...], tensors: tuple[Access | None, ...], roots: list[Node]) -> Map:
    return collapsed(problem._replace(blocks=blocks, tensors=tensors, program=flatten(roots)).without_unused())


def grid_access(shape: tuple[int, ...], blocks: tuple[int, ...]) -> Access:
    """Contiguous f32, with an element for each block."""
    counts = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
    strides = tuple(math.prod(counts[i + 1 :]) if count > 1 else 0 for i, count in enumerate(counts))
    return Access(Strided((math.prod(counts),), (1,), torch.float32, True), "f32", blocks, strides)


class _Axis(NamedTuple):
    size: int
    block: int
    tensors: list[tuple[int, int]]  # each one's block and stride


def collapsed(problem: Map) -> Map:
    """The same work on as few axes as possible, but at least two. The last axis stays, or ends, the last."""
    used = [tensor for tensor in problem.tensors if tensor is not None]
    last = len(problem.shape) - 1
    sums_rows = problem.uses("row_sum")
    packed = [tensor.storage in PACKED for tensor in used]
    axes: list[_Axis] = []
    for i, (size, block) in enumerate(zip(problem.shape, problem.blocks, strict=True)):
        axis = _Axis(size, block, [(tensor.blocks[i], tensor.strides[i]) for tensor in used])
        pinned = i == last and (sums_rows or (any(packed) and size % 2 == 1))
        if pinned or size > 1:
            if axes and not pinned and (merged := _merged(axes[-1], axis, [p and i == last for p in packed])):
                axes[-1] = merged
            else:
                axes.append(axis)
    return _along(problem, [_Axis(1, 1, [(1, 0)] * len(used))] * (2 - len(axes)) + axes)


def grouped(problem: Map, reduced: tuple[bool, ...], keep_order: bool) -> tuple[Map, tuple[bool, ...]]:
    """An elementwise problem on as few axes as possible, and which of those are reduced. At least one is, and one not.

    Unless they `keep_order`, axes are sorted by the strides of the largest tensor that is loaded, the greatest first.
    The last axis of 4-bit data stays the last. Apart from that one, an axis of size 1 comes first.
    """
    used = [tensor for tensor in problem.tensors if tensor is not None]
    packed = [tensor.storage in PACKED for tensor in used]
    last = len(problem.shape) - 1
    order = [i for i, size in enumerate(problem.shape) if size > 1 or (i == last and any(packed))]
    if not keep_order and not any(packed) and (leading := leading_tensor(problem)):
        order.sort(key=lambda i: -(leading.strides[i] or math.inf))
    axes: list[_Axis] = []
    flags: list[bool] = []
    for i in order:
        axis = _Axis(problem.shape[i], 1, [(tensor.blocks[i], tensor.strides[i]) for tensor in used])
        pairs = [each and i == last for each in packed]
        joins = flags[-1:] == [reduced[i]] and not (any(pairs) and axis.size % 2)
        if joins and (merged := _merged(axes[-1], axis, pairs)):
            axes[-1] = merged
        else:
            axes.append(axis)
            flags.append(reduced[i])
    missing = [flag for flag in (False, True) if flag not in flags]
    return _along(problem, [_Axis(1, 1, [(1, 0)] * len(used))] * len(missing) + axes), (*missing, *flags)


def leading_tensor(problem: Map) -> Access | None:
    """The largest that is loaded."""
    loaded = [tensor for slot in tensors_of(problem.program, ["load"]) if (tensor := problem.tensors[slot])]
    return max(loaded, key=lambda tensor: math.prod(tensor.layout.shape), default=None)


def _along(problem: Map, axes: list[_Axis]) -> Map:
    sizes, blocks, by_axis = zip(*axes, strict=True)
    along = zip(*by_axis, strict=True)  # for each tensor, its block and stride along each axis
    tensors = [t and Access(t.layout, t.storage, *zip(*next(along), strict=True)) for t in problem.tensors]
    return Map(sizes, blocks, tuple(tensors), problem.numbers, problem.program)


def _merged(outer: _Axis, inner: _Axis, packed: list[bool]) -> _Axis | None:
    size = outer.size * inner.size
    whole = outer.block == outer.size and inner.block == inner.size
    if not whole and not outer.block == inner.block == 1:
        return None
    tensors = []
    for (outer_block, outer_stride), (block, stride), pairs in zip(outer.tensors, inner.tensors, packed, strict=True):
        if outer_block == outer.size and block == inner.size and not pairs:
            tensors.append((size, 0))
        elif outer_block == 1 and block == 1 + pairs and outer_stride * block == stride * inner.size:
            tensors.append((block, stride))
        else:
            return None
    return _Axis(size, size if whole else 1, tensors)
