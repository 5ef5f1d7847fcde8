"""The plain-PyTorch reference as a backend. Only `options(backend="reference")` chooses it.

`evaluate` is the meaning of each operation of a program.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits import _reference
from fewbits._formats import as_bits
from fewbits._ir import PACKED, TORCH_TYPES, VALUE_TYPES, Program
from fewbits._kernels.problems import K_GROUP_UNIT, Access, Gemm, Map, Operand, Plan
from fewbits._kernels.problems.attention import (
    RESULT_SLOT,
    Attention,
    AttentionInputs,
    Heads,
    PageWrite,
    write_in_steps,
)
from fewbits._kernels.problems.reduce import Reduce, Softmax
from fewbits._kernels.problems.routing import Combine, Dispatch, combine_in_steps, dispatch_in_steps
from fewbits._reference.operations import (
    attention,
    combine_rows,
    paged_attention,
    reduce,
    scatter_rows,
    softmax,
    sort_pairs,
)

Window = Sequence[range]  # the places along each axis; the last axis is whole
_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "fma": lambda a, b, c: a * b + c,
    "div_by_scale": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "rint": torch.round,
}


def evaluate(
    problem: Map, arguments: Sequence[Any], window: Window | None = None, accumulators: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Runs a program on the elements in a window, which must hold whole blocks, and returns its last value."""
    device = next(argument.device for argument in arguments if argument is not None)
    window = window or [range(size) for size in problem.shape]
    shape = tuple(map(len, window))
    tensors: Sequence[Any] = problem.tensors
    values: list[Any] = []
    for step in problem.program:
        args, dtype, value = [values[arg] for arg in step.args], TORCH_TYPES[step.type], None
        if step.op == "load":
            value = _load(arguments[step.constant], tensors[step.constant], problem.shape, window)
        elif step.op == "store":
            _store(arguments[step.constant], tensors[step.constant], problem.shape, window, args[0].expand(shape))
        elif step.op == "store_max":
            place = arguments[step.constant], tensors[step.constant], problem.shape, window
            _store(*place, torch.maximum(_load(*place), _largest(args[0].expand(shape), problem.blocks)).expand(shape))
        elif step.op == "accumulator":
            value = accumulators[step.constant]
        elif step.op in ("number", "constant"):
            scalar = step.value if step.op == "constant" else arguments[len(tensors) + step.constant]
            # With all the axes, since PyTorch divides by a lone number through its reciprocal.
            value = torch.full((1,) * len(shape), scalar, dtype=dtype, device=device)
        elif step.op in ("block_max", "tensor_max"):
            value = _largest(args[0].expand(shape), problem.blocks if step.op == "block_max" else shape)
        elif step.op in ("row_sum", "row_max"):
            value = (torch.sum if step.op == "row_sum" else torch.amax)(args[0].expand(shape), -1, keepdim=True)
        elif step.op == "convert":
            value = args[0].to(dtype)
        elif step.op == "bitcast":
            value = args[0].view(dtype)
        elif step.op == "round_to":
            value = _reference.from_codes(_reference.to_codes(args[0], step.constant), step.constant, 0)
        else:
            value = (_RENAMED.get(step.op) or getattr(torch, step.op))(*args)
        values.append(value)
    return values[-1]


def grid_of(tensor: torch.Tensor, access: Access, shape: Sequence[int]) -> torch.Tensor:
    """A view with one element for each of an access's blocks."""
    sizes = [-(-size // block) for size, block in zip(shape, access.blocks, strict=True)]
    return tensor.detach().as_strided(sizes, access.strides)


def spread(grid: torch.Tensor, blocks: Sequence[int], window: Window) -> torch.Tensor:
    """A grid's element for each place in a window. An axis of one block stays, to broadcast."""
    for axis, (places, block) in enumerate(zip(window, blocks, strict=True)):
        if grid.shape[axis] > 1 and block == 1:
            grid = grid.narrow(axis, places.start, len(places))
        elif grid.shape[axis] > 1:
            owners = torch.arange(places.start, places.stop, device=grid.device) // block
            grid = as_bits(grid).index_select(axis, owners).view(grid.dtype)
    return grid


def collect(grid: torch.Tensor, blocks: Sequence[int], window: Window, values: torch.Tensor) -> None:
    """The inverse of `spread`: writes the first of each block's values."""
    for axis, (places, block) in enumerate(zip(window, blocks, strict=True)):
        first, end = places.start // block, (places.stop - 1) // block + 1
        grid = grid.narrow(axis, first, end - first)
        if block > 1:
            starts = torch.arange(first, end, device=grid.device) * block - places.start
            values = values.index_select(axis, starts.clamp(min=0))
    grid.copy_(values)


def _load(tensor: torch.Tensor, access: Access, shape: tuple[int, ...], window: Window) -> torch.Tensor:
    storage, blocks = access.storage, (*access.blocks[:-1], 1) if access.storage in PACKED else access.blocks
    grid = grid_of(tensor, access, shape)
    if storage in PACKED:
        grid = _reference.from_codes(spread(grid, blocks[:-1], window[:-1]), storage, shape[-1])
    else:
        grid = spread(grid.view(getattr(torch, storage)) if storage in ("uint8", "uint16") else grid, blocks, window)
    return grid.to(TORCH_TYPES[VALUE_TYPES[storage]])


def _store(tensor: torch.Tensor, access: Access, shape: tuple[int, ...], window: Window, values: torch.Tensor) -> None:
    grid, storage, blocks = as_bits(grid_of(tensor, access, shape)), access.storage, access.blocks
    if storage in PACKED or (VALUE_TYPES[storage] == "f32" and storage != "f32"):
        values = _reference.to_codes(values, storage)
    if storage in PACKED:
        blocks, window = (*blocks[:-1], 1), [*window[:-1], range(values.shape[-1])]
    collect(grid, blocks, window, as_bits(values) if values.is_floating_point() else values)


def _largest(values: torch.Tensor, blocks: Sequence[int]) -> torch.Tensor:
    bits = values.view(torch.int32) & 0x7FFFFFFF
    for axis, block in enumerate(blocks):
        along = bits.movedim(axis, -1)
        bits = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return spread(bits.view(torch.float32), blocks, [range(size) for size in values.shape])


# Each planner is told whether the call is batch-invariant, and has no use for it.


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
        data = data.detach().as_strided(heads.shape, heads.data.layout.strides)
        if heads.scale is None:
            return data
        scales = grid_of(scale, heads.scale, heads.shape).float().double()
        return data.float().double() * spread(scales, heads.scale.blocks, [range(size) for size in heads.shape])

    def run(*given: Any) -> None:
        t, (result, lse, factor, cap) = AttentionInputs(*given[:RESULT_SLOT]), given[RESULT_SLOT:]
        q = values(problem.q, t.q, t.q_scale)
        k, v = values(problem.k, t.k, t.k_scale), values(problem.v, t.v, t.v_scale)
        options = {"causal": problem.causal, "window": problem.window, "softcap": cap * problem.capped}
        options |= {"scale": factor, "sinks": t.sinks, "return_lse": True}
        if problem.table:
            found = paged_attention(q[0].transpose(0, 1), k, v, t.table, t.starts, t.lengths, **options)
        else:
            found = attention(q, k, v, mask=t.mask, lengths=t.lengths, query_lengths=t.query_lengths, **options)
        result.copy_(found[0])
        if lse is not None:
            lse.copy_(found[1])

    return _plan("attention", run)


def plan_page_write(problem: PageWrite, _: bool = False) -> Plan:
    return write_in_steps(problem, [plan_map(each) for each in problem.maps])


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
        for target, values in zip((places, offs), sort_pairs(index, len(offs)), strict=True):
            target.copy_(values)

    def scatter(rows: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(scatter_rows(rows, places))

    return dispatch_in_steps(problem, plan_map(problem.rows), sort, scatter)


def plan_combine(problem: Combine, _: bool = False) -> Plan:
    return combine_in_steps(problem, plan_map(problem.result), combine_rows)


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
