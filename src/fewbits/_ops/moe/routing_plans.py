"""Which backend plans a `Dispatch` or a `Combine`. Off the GPU, the program is a `Map` of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import as_bits
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.routing import Combine, Dispatch
from fewbits._ops.core import backends
from fewbits._ops.core.backends import ExecContext
from fewbits._reference import routing as reference


class _Steps(NamedTuple):
    sort: Callable[..., Any]
    scatter: Callable[..., Any]
    combine: Callable[..., torch.Tensor]


def plan_dispatch(problem: Dispatch, context: ExecContext) -> Plan:
    if (steps := _steps(context)) is None:
        from fewbits._kernels.portable.moe import plan as routing_plan

        return routing_plan.plan_dispatch(problem, backends.configured(context))
    inner, slots, tokens = backends.plan_map(problem.rows, context), len(problem.rows.tensors), problem.choices.shape[0]

    def run(*given: Any) -> None:
        arguments, (places, offs) = list(given), given[slots - 2 : slots]
        for slot in problem.targets:
            arguments[slot] = given[slot].new_empty(tokens, given[slot].shape[1])
        inner.run(*arguments)
        steps.sort(given[0], places, offs)
        for slot in problem.targets:
            steps.scatter(as_bits(arguments[slot]), places, as_bits(given[slot]))

    scratch = sum(tokens * layout.shape[1] * layout.dtype.itemsize for layout in problem.targets.values())
    return replace(inner, kernel="dispatch", run=run, workspace=inner.workspace + scratch)


def plan_combine(problem: Combine, context: ExecContext) -> Plan:
    if (steps := _steps(context)) is None:
        from fewbits._kernels.portable.moe import plan as routing_plan

        return routing_plan.plan_combine(problem, backends.configured(context))
    inner, (tokens, columns) = backends.plan_map(problem.result, context), problem.result.shape

    def run(*given: Any) -> None:
        inner.run(steps.combine(*given[:3]), *given[1:])

    return replace(inner, kernel="combine", run=run, workspace=inner.workspace + 4 * tokens * columns)


def _steps(context: ExecContext) -> _Steps | None:
    backend = backends.backend_for(context.device, context.settings.backend)
    if backend == "cpu":
        from fewbits._kernels.cpu import moe as routing

        return _Steps(routing.sort_pairs, routing.scatter_rows, routing.combine_rows)
    return _Steps(_sort_plainly, _scatter_plainly, reference.combine_rows) if backend == "reference" else None


def _sort_plainly(index: torch.Tensor, places: torch.Tensor, offs: torch.Tensor) -> None:
    for target, values in zip((places, offs), reference.sort_pairs(index, len(offs)), strict=True):
        target.copy_(values)


def _scatter_plainly(rows: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(reference.scatter_rows(rows, places))
