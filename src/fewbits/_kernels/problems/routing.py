"""What a backend is asked on the way to the experts and back.

A *pair* is a token and one of its choices. Sorted stably by expert, the pairs are the rows of a grouped GEMM, and a
pair's *place* is its row. A pair whose expert is out of range has the place `pairs`, which is no row.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import as_bits
from fewbits._kernels.problems import Map, Plan, Strided

MOST_EXPERTS = 1 << 20  # so that an expert and a position among 1024 pairs fit one int32
MOST_CHOICES = 128  # GPU kernels are unrolled over them, and with this many take most of a minute to compile
LONGEST_BLOCK = 16384  # the most columns that a maximum in one of these programs covers


class Dispatch(NamedTuple):
    """Sorts the pairs, runs a program on each token's row, and stores the results at each of its places.

    The plan runs on the program's tensors and then its numbers. Rows that are no pair's place are not written.
    """

    choices: Strided  # the index, [tokens, choices]
    experts: int
    rows: Map  # over [tokens, columns]. It stores as if to contiguous tensors with a row for each token
    targets: dict[int, Strided]  # the tensors that it really stores to, with a row for each pair
    index_slot: int
    places_slot: int  # which receives the places, as contiguous int32 in the index's shape
    offs_slot: int  # which receives each expert's `offs`


class Combine(NamedTuple):
    """Adds up each token's rows times their weights, and runs a program on the sums.

    A sum is in f32, starts from 0, and takes the choices in order, with each product rounded. The plan runs on the
    program's tensors and then its numbers.
    """

    rows: Strided  # contiguous, with one for each pair unless they are padded
    places: Strided  # [tokens, choices], contiguous. One past the rows adds nothing
    weights: Strided
    result: Map  # over [tokens, columns]. It loads the sums as if they were in `rows_slot`, in contiguous f32
    rows_slot: int
    places_slot: int
    weights_slot: int


# Off the GPU, the program of either is a `Map` that runs as a step of its own.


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
