"""Planning a `Reduce` or a `Softmax`, with a second step where the backend cannot finish its own results."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits._ir import STORAGES, TORCH_TYPES, accumulator, flatten, load, store, substituted, tensors_of
from fewbits._kernels.problems import Access, Map, Plan, Strided, in_sequence, strided
from fewbits._kernels.problems.reduce import Reduce, Softmax, only_stores
from fewbits._ops.core import backends
from fewbits._ops.core.backends import ExecContext


def plan_reduce(problem: Reduce, result: Map, context: ExecContext) -> Plan:
    """`result` is the problem's `finish`, over the shape of the result. The problem has only the terms' tensors."""

    def plan(finish: Map) -> Plan:
        spread = [tensor and _spread(tensor, problem.terms.shape, problem.reduced) for tensor in finish.tensors]
        own = problem._replace(terms=_with(problem.terms, spread), finish=finish.program)
        return backends.plan(own.simplified(context.settings.batch_invariant), context)

    planner: Any = backends.planner_for(Reduce, context.backend)
    is_dtype = len(tensors_of(result.program, ["store"])) == 1
    direct = is_dtype and (only_stores(result.program) or not planner.only_stores)
    return plan(result) if direct else _in_two_steps(result, problem.type, plan, context)


def plan_softmax(problem: Softmax, context: ExecContext) -> Plan:
    if (planner := backends.planner_for(Softmax, context.backend)) and not planner.only_stores:
        return backends.plan(problem, context)

    def plan(finish: Map) -> Plan:
        own = Softmax(_with(problem.logits.without_unused(), list(finish.tensors)), problem.axis, finish.program)
        return backends.plan(own.simplified(context.settings.batch_invariant), context)

    result = problem.logits._replace(program=problem.finish).without_unused()
    return plan(result) if only_stores(result.program) else _in_two_steps(result, "f32", plan, context)


def _with(values: Map, tensors: list[Access | None]) -> Map:
    """The same program beside further tensors."""
    own = [*values.tensors, None][: len(tensors)]
    return values._replace(tensors=tuple(mine or other for mine, other in zip(own, tensors, strict=True)))


def _spread(tensor: Access, shape: tuple[int, ...], reduced: tuple[bool, ...]) -> Access:
    """An access to a result, with or without its reduced axes, along the axes of the terms."""
    axes = list(zip(tensor.blocks, tensor.strides, strict=True))
    if len(axes) == len(shape):
        axes = [axis for axis, gone in zip(axes, reduced, strict=True) if not gone]
    along = [(size, 0) if gone else axes.pop(0) for size, gone in zip(shape, reduced, strict=True)]
    blocks, strides = zip(*along, strict=True)
    return tensor._replace(blocks=blocks, strides=strides)


def _in_two_steps(result: Map, type: str, plan: Callable[[Map], Plan], context: ExecContext) -> Plan:
    """The first step leaves its results in scratch memory, and the second is a `Map`."""
    slot, storage = len(result.tensors), STORAGES[TORCH_TYPES[type]]
    layout: Strided = strided(torch.empty(result.shape, dtype=TORCH_TYPES[type], device="meta"))
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True))
    both = result._replace(tensors=(*result.tensors, Access(layout, storage, (1,) * len(strides), strides)))
    first = plan(both._replace(program=flatten([store(slot, accumulator(0, type))])).without_unused())
    second = both._replace(program=substituted(result.program, load(slot, storage)))
    return in_sequence([first, backends.plan(second, context)], slot, [layout])
