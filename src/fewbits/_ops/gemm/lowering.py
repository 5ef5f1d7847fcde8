"""The operator behind `gemm` and `grouped_gemm`: checking its flat arguments, and making a `Gemm` of them.

Its inputs are the tensors of x and of each w, a bias for each w, `offs` or `counts`, the epilogue's tensors and
each sink's. Its constants are the groups (`layout|expected rows`), a word and a dtype for x and for two weights, the
epilogue's word, and a word for each sink.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import broadcasts, check_shape
from fewbits._ir import STORAGES, Node, Program, accumulator, constant, flatten, load, rebuild, store
from fewbits._kernels.problems import Access, Gemm, Groups, Map, Operand, Plan, Strided, strided
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import ABSENT, PARTS, TENSOR_WORD, lone_format, part_shapes, source_shape, tensor_names
from fewbits._ops.core.sequence import in_sequence
from fewbits._ops.gemm.batches import plan_folded
from fewbits._ops.gemm.pairing import check_pairing

BLOCKS_IN_KERNEL = (16, 32, 64, 128)
Shape = tuple[int, ...]


class Side(NamedTuple):
    name: str
    word: str
    dtype: str


class _Call(NamedTuple):
    layout: str  # "offs", "counts" or ABSENT
    expected_rows: int
    x: Side
    w: list[Side]
    epilogue: str
    sinks: Sequence[str]


def weight_names(count: int) -> tuple[str, ...]:
    return ("w",) if count == 1 else ("w[0]", "w[1]")


def _parse(constants: StaticArgs) -> _Call:
    groups, x, x_dtype, *weights = constants[:7]
    layout, _, expected = groups.partition("|")
    called = weight_names(1 if weights[2] == ABSENT else 2)
    w = [Side(name, *weights[2 * i : 2 * i + 2]) for i, name in enumerate(called)]
    return _Call(layout, int(expected or 0), Side("x", x, x_dtype), w, constants[7], constants[8:])


def names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    call = _parse(constants)
    inputs = [name for side in (call.x, *call.w) for name in tensor_names(side.name, side.word)]
    inputs += ["bias"] * len(call.w) + [call.layout] + tensor_names("epilogue", call.epilogue)
    outputs = []
    for i, word in enumerate(call.sinks):
        given, written = sinks.sink_names(word)
        inputs += given
        outputs += [name.replace("out", f"out[{i}]") if len(call.sinks) > 1 else name for name in written]
    return inputs, outputs


def allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    call, rest = _parse(constants), iter(inputs)
    x, *weights = [source_shape(side.word, rest) for side in (call.x, *call.w)]
    _check_operands(call, x, weights)
    *groups, N, _ = weights[0]
    for bias in itertools.islice(rest, len(weights)):
        if bias is not None:
            check_shape("bias", bias.shape, (*groups, N) if bias.ndim > 1 else (N,))
    if (sizes := next(rest)) is not None:
        check_shape(call.layout, sizes.shape, tuple(groups))
        if sizes.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{call.layout} has dtype {sizes.dtype}; it must have torch.int32 or torch.int64")
    shape = (*x[:-1], N)
    for i, each in enumerate([] if call.epilogue == ABSENT else part_shapes(call.epilogue, rest)):
        if not broadcasts(each, shape) and not (call.layout == "offs" and broadcasts(each, (*groups, 1, N))):
            by_group = f", or to {(*groups, 1, N)} for a value in each group" if call.layout == "offs" else ""
            raise ValueError(f"epilogue.tensors[{i}] has shape {each}; it must broadcast to {shape}{by_group}")
    given = [list(itertools.islice(rest, len(sinks.sink_names(word)[0]))) for word in call.sinks]
    allocated = (
        sinks.allocate_sink(word, shape, own, inputs[0].device) for word, own in zip(call.sinks, given, strict=True)
    )
    return [tensor for each in allocated for tensor in each]


def check_matrices(name: str, w: Shape, grouped: bool) -> None:
    if not grouped and len(w) != 2:
        raise ValueError(f"{name} has shape {w}; it must be a matrix, [N, K]")
    if grouped and (len(w) != 3 or w[0] == 0):
        raise ValueError(f"{name} has shape {w}; it must be one or more matrices, [E, N, K]")


def _check_operands(call: _Call, x: Shape, weights: list[Shape]) -> None:
    w, first = weights[0], call.w[0]
    check_matrices(first.name, w, call.layout != ABSENT)
    if not x or x[-1] != w[-1]:
        raise ValueError(f"x has shape {x}; its last axis must be {w[-1]}, the K of {first.name} {w}")
    if call.layout == "offs" and len(x) != 2:
        raise ValueError(f"x has shape {x}; with offs it must be a matrix, [M, K]")
    if call.layout == "counts" and (len(x) != 3 or x[0] != w[0]):
        raise ValueError(f"x has shape {x}; with counts it must be [E, capacity, K], where E is {w[0]}")
    if len(weights) > 1:
        check_shape("w[1]", weights[1], w)
        kinds = [lone_format(side.word) or side.dtype for side in call.w]
        if kinds[0] != kinds[1]:
            raise TypeError(f"w[1] is {kinds[1]}; it must be {kinds[0]}, like w[0]")
    if ABSENT != call.x.dtype != first.dtype != ABSENT:
        raise TypeError(
            f"{first.name} has dtype torch.{first.dtype}; where neither operand is quantized it must have "
            f"torch.{call.x.dtype}, like x"
        )
    check_pairing(lone_format(call.x.word), lone_format(first.word), w[-1], ("x", first.name))


def plan(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    call, wiring, rest = _parse(constants), Wiring(inputs, outputs), iter(inputs)
    (*batch, K), (*groups, N, _) = [source_shape(side.word, rest) for side in (call.x, call.w[0])]
    shape, E = (*batch, N), math.prod(groups)
    rows = batch[-1] if groups else math.prod(batch)
    x = wire_operand(wiring.over((E, rows, K) if groups else (*batch, K)), call.x, K)
    w = tuple(wire_operand(wiring.over((E, N, K)), side, K) for side in call.w)

    products = [accumulator(i) for i in range(len(w))]
    for i in range(len(w)):
        if (bias := inputs[wiring.next_input]) and bias.shape[1:]:  # a row for each group
            wiring.layouts[wiring.next_input] = bias._replace(shape=(E, 1, N), strides=(bias.strides[0], *bias.strides))
        if (added := wiring.over((E, rows, N) if groups else shape).tensor()) is not None:
            products[i] += added
    sizes, wiring.next_input = wiring.next_input, wiring.next_input + 1
    values = products if call.epilogue == ABSENT else wiring.source("epilogue", call.epilogue, products)
    for word in call.sinks:
        sinks.check_invariant(word, shape, context.settings)
    stores, block, later = _wire_sinks(wiring, call.sinks, shape, values)
    plans = [backends.plan(each, context) for each in later if each.program]
    if 0 not in shape:
        epilogue = _with_results(stores, lambda result: result)
        problem = Gemm((E, rows, N), max(K, 1), x, w, None, tuple(wiring.accesses), wiring.numbers, epilogue, block)
        if groups:
            plans.insert(0, backends.plan(_grouped(problem, call, sizes, inputs[sizes], stores), context))
        else:
            plans.insert(0, plan_folded(problem, batch, lambda flat: backends.plan(flat, context)))
    joined = in_sequence(plans, wiring, len(inputs) + len(outputs), zeroed=call.layout == "counts")
    if groups and backends.runs_on_host(context):
        return _checking_groups(joined, call.layout, sizes, rows)
    return joined


def wire_operand(wiring: Wiring, side: Side, depth: int) -> Operand:
    first, (value,) = wiring.next_input, wiring.source(side.name, side.word)
    if depth == 0:
        return Operand(flatten([constant(0, "f32")]), torch.float32)
    if format := lone_format(side.word):
        parts = [first + i if wiring.accesses[first + i] else None for i in range(len(PARTS))]
        if (outer := wiring.accesses[first + PARTS.index("global_scale")]) and outer.blocks[-1] < depth:
            raise ValueError(f"{side.name} has several global scales along K; it must have at most one for each row")
        return Operand(flatten([value]), None, format, *parts)
    dtype = getattr(torch, side.dtype)
    if side.word == TENSOR_WORD:
        return Operand(flatten([value]), dtype, None, first)
    return Operand(flatten([value if dtype == torch.float32 else value.round_to(STORAGES[dtype])]), dtype)


def _wire_sinks(
    wiring: Wiring, words: Sequence[str], shape: Shape, values: list[Node]
) -> tuple[list[Node], int, list[Map]]:
    """The epilogue's stores and block, and a later pass for each result whose scale covers more than a tile."""
    stores, block, later = [], 0, []
    for word, value in zip(words, values, strict=True):
        wiring.over(shape)
        needed = sinks.block_in_row(word, shape)
        if needed == shape[-1]:
            needed = next((size for size in BLOCKS_IN_KERNEL if size >= shape[-1]), None)
        if 0 in shape:  # a block that spans an empty axis still has a scale: that of zeros
            later.append((sinks.wire_sink(wiring, word, shape, constant(0, "f32")), wiring.blocks))
        elif needed == 0 or (needed in BLOCKS_IN_KERNEL and block in (0, needed)):
            stores += sinks.wire_sink(wiring, word, shape, Node("result", "f32", (value,)))
            block = block or needed or 0
        else:
            slot = wiring.scratch(strided(torch.empty(shape, dtype=torch.float32, device="meta")))
            stores.append(store(slot, Node("result", "f32", (value,))))
            later.append((sinks.wire_sink(wiring, word, shape, load(slot, "f32")), wiring.blocks))
    return stores, block, [wiring.map(each)._replace(blocks=blocks) for each, blocks in later]


def _with_results(stores: list[Node], change: Callable[[Node], Node]) -> Program:
    """The stores, with each of the function's results, which `_wire_sinks` has marked, passed through `change`."""
    nodes = rebuild(flatten(stores), lambda node: change(node.args[0]) if node.op == "result" else node)
    return flatten(node for node in nodes if node.op == "store")


def _grouped(problem: Gemm, call: _Call, slot: int, sizes: Strided, stores: list[Node]) -> Gemm:
    (count, rows, columns), masked = problem.shape, call.layout == "counts"
    tensors = [
        each._replace(blocks=(count, *each.blocks), strides=(0, *each.strides))
        if each and len(each.blocks) == 2
        else each
        for each in problem.tensors
    ]
    tensors[slot] = Access(sizes, STORAGES[sizes.dtype], (1, rows, columns), (sizes.strides[0], 0, 0))
    return problem._replace(
        tensors=tuple(tensors),
        groups=Groups(slot, masked, min(call.expected_rows or (rows if masked else -(-rows // count)), rows)),
        rest=() if masked else _with_results(stores, lambda _: constant(0, "f32")),
    )


def _checking_groups(inner: Plan, name: str, slot: int, rows: int) -> Plan:
    def run(*arguments: Any) -> None:
        least = 0
        for group, value in enumerate(arguments[slot].tolist()):
            if not least <= value <= rows:
                order = ", since no group may end before the one before it" if value < least and least else ""
                raise ValueError(f"{name}[{group}] is {value}; it must be from {least} to {rows}, the rows of x{order}")
            least = value if name == "offs" else 0
        inner.run(*arguments)

    return replace(inner, run=run)
