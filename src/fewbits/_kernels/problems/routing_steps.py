"""A `Dispatch` or a `Combine` off the GPU, where its program is a `Map` that runs as a step of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fewbits._formats import as_bits
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.routing import Combine, Dispatch


def dispatch_in_steps(problem: Dispatch, inner: Plan, sort: Callable[..., Any], scatter: Callable[..., Any]) -> Plan:
    """`inner` is the plan of `problem.rows`."""
    tokens = problem.choices.shape[0]

    def run(*given: Any) -> None:
        arguments, places = list(given), given[problem.places_slot]
        for slot in problem.targets:
            arguments[slot] = given[slot].new_empty(tokens, given[slot].shape[1])
        inner.run(*arguments)
        sort(given[problem.index_slot], places, given[problem.offs_slot])
        for slot in problem.targets:
            scatter(as_bits(arguments[slot]), places, as_bits(given[slot]))

    scratch = sum(tokens * layout.shape[1] * layout.dtype.itemsize for layout in problem.targets.values())
    return replace(inner, kernel="dispatch", run=run, workspace=inner.workspace + scratch)


def combine_in_steps(problem: Combine, inner: Plan, combine: Callable[..., torch.Tensor]) -> Plan:
    """`inner` is the plan of `problem.result`."""
    tokens, columns = problem.result.shape

    def run(*given: Any) -> None:
        arguments, slot = list(given), problem.rows_slot
        arguments[slot] = combine(given[slot], given[problem.places_slot], given[problem.weights_slot])
        inner.run(*arguments)

    return replace(inner, kernel="combine", run=run, workspace=inner.workspace + 4 * tokens * columns)
