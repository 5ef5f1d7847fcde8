"""Splitting a `Map` into passes, where a maximum covers more than a backend's tile can hold."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from fewbits._ir import Node, flatten, load, rebuild
from fewbits._kernels.problems import Access, Map, Plan, Strided, in_sequence
from fewbits._kernels.problems.axes import collapsed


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
