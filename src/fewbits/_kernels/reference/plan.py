"""The plain-PyTorch reference as a backend. Only `options(backend="reference")` chooses it.

Each planner is told whether the call is batch-invariant, and has no use for it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._formats import Format
from fewbits._ir import Program
from fewbits._kernels.problems import K_GROUP_UNIT, Gemm, Map, Operand, Plan
from fewbits._kernels.problems.attention import RESULT_SLOT, Attention, AttentionInputs, Heads
from fewbits._kernels.problems.reduce import Reduce, Softmax
from fewbits._kernels.problems.routing import Combine, Dispatch, combine_in_steps, dispatch_in_steps
from fewbits._kernels.reference.evaluate import evaluate
from fewbits._reference import routing
from fewbits._reference.blocks import spread
from fewbits._reference.operations import attention, reduce, softmax


def plan_map(problem: Map, _: bool = False) -> Plan:
    return _plan("map", lambda *arguments: evaluate(problem, arguments))


def plan_gemm(problem: Gemm, _: bool = False) -> Plan:
    count, rows, columns = problem.shape

    def values(operand: Operand, size: int, group: range, within: range, arguments: Sequence[Any]) -> torch.Tensor:
        each = Map((count, size, problem.k), (1, 1, 1), problem.tensors, problem.numbers, operand.value)
        return evaluate(each, arguments, (group, within, range(problem.k))).double().expand(1, len(within), -1)

    def finish(program: Program, group: range, within: range, arguments: Sequence[Any], *products: Any) -> None:
        each = Map(problem.shape, (1, 1, problem.block or 1), problem.tensors, problem.numbers, program)
        evaluate(each, arguments, (group, within, range(columns)), products)

    def run(*arguments: Any) -> None:
        within = range(0)
        for index, within in enumerate(_rows_of_groups(problem, arguments)):
            if within:
                group = range(index, index + 1)
                x = values(problem.x, rows, group, within, arguments)
                products = [(x @ values(w, columns, group, range(columns), arguments).mT).float() for w in problem.w]
                finish(problem.epilogue, group, within, arguments, *products)
        if problem.rest and within.stop < rows:
            finish(problem.rest, range(count - 1, count), range(within.stop, rows), arguments)

    def run_along_k(*arguments: Any) -> None:
        assert problem.groups is not None
        ends = arguments[problem.groups.tensor].clamp(0, problem.k) // K_GROUP_UNIT * K_GROUP_UNIT
        sides = (problem.x, rows), (problem.w[0], columns)
        x, w = (values(operand, size, range(1), range(size), arguments) for operand, size in sides)
        for index, (first, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            product = x[..., first:end] @ w[..., first:end].mT
            program = problem.epilogue if first < end else problem.rest
            finish(program, range(index, index + 1), range(rows), arguments, product.float())

    return _plan("gemm", run_along_k if problem.groups and problem.groups.along_k else run)


def plan_attention(problem: Attention, _: bool = False) -> Plan:
    def values(heads: Heads, data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if heads.scale is None:
            return data
        return data.float().double() * spread(scale.float().double(), Format("int8", heads.scale.blocks), heads.shape)

    def run(*given: Any) -> None:
        t, (result, factor, cap) = AttentionInputs(*given[:RESULT_SLOT]), given[RESULT_SLOT:]
        q = values(problem.q, t.q, t.q_scale)
        k, v = values(problem.k, t.k, t.k_scale), values(problem.v, t.v, t.v_scale)
        options = {"causal": problem.causal, "window": problem.window, "softcap": cap * problem.capped}
        result.copy_(attention(q, k, v, mask=t.mask, scale=factor, lengths=t.lengths, sinks=t.sinks, **options))

    return _plan("attention", run)


def plan_reduce(problem: Reduce, _: bool = False) -> Plan:
    dims = [axis for axis, gone in enumerate(problem.reduced) if gone]
    shape = [1 if gone else size for size, gone in zip(problem.terms.shape, problem.reduced, strict=True)]

    def reduced(terms: torch.Tensor) -> torch.Tensor:
        return reduce(terms, problem.kind, dims).to(terms.dtype).reshape(shape)

    return _between("reduce", problem.terms, reduced, problem.finish)


def plan_softmax(problem: Softmax, _: bool = False) -> Plan:
    return _between("softmax", problem.logits, lambda x: softmax(x, problem.axis).float(), problem.finish)


def plan_dispatch(problem: Dispatch, _: bool = False) -> Plan:
    def sort(index: torch.Tensor, places: torch.Tensor, offs: torch.Tensor) -> None:
        for target, values in zip((places, offs), routing.sort_pairs(index, len(offs)), strict=True):
            target.copy_(values)

    def scatter(rows: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(routing.scatter_rows(rows, places))

    return dispatch_in_steps(problem, plan_map(problem.rows), sort, scatter)


def plan_combine(problem: Combine, _: bool = False) -> Plan:
    return combine_in_steps(problem, plan_map(problem.result), routing.combine_rows)


def _between(kernel: str, values: Map, compute: Callable[[torch.Tensor], torch.Tensor], finish: Program) -> Plan:
    def run(*given: Any) -> None:
        results = compute(evaluate(values, given).expand(values.shape))
        evaluate(values._replace(program=finish), given, accumulators=[results])

    return _plan(kernel, run)


def _rows_of_groups(problem: Gemm, arguments: Sequence[Any]) -> list[range]:
    rows, groups = problem.shape[1], problem.groups
    if groups is None:
        return [range(rows)]
    given = arguments[groups.tensor].clamp(0, rows)
    if groups.masked:
        return [range(count) for count in given.tolist()]
    return [range(*ends) for ends in itertools.pairwise([0, *given.cummax(0).values.tolist()])]


def _plan(kernel: str, run: Callable[..., Any]) -> Plan:
    return Plan("reference", kernel, {}, "the options ask for plain PyTorch", run)
