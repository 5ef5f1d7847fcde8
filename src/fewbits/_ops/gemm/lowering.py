"""The call behind `gemm` and `grouped_gemm`: checking its tensors, and making a `Gemm` of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import broadcasts, check_shape
from fewbits._fusion import broadcast_shapes
from fewbits._ir import STORAGES, Node, Program, accumulator, flatten, kept, rewritten, store
from fewbits._kernels.problems import Access, Gemm, Groups, Map, Operand, Plan, Strided
from fewbits._ops.core import backends
from fewbits._ops.core.binding import ZERO, Binding, loaded, program_of
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Computed, Inputs, OperandSpec, Shape, Stored
from fewbits._ops.core.operation import Allocated
from fewbits._ops.core.outputs import Output
from fewbits._ops.gemm.folding import plan_batched, plan_folded
from fewbits._ops.gemm.pairing import check_pairing

BLOCKS_IN_KERNEL = (16, 32, 64, 128)


@static
class GroupsSpec(NamedTuple):
    tensor: Stored
    masked: bool  # whether it is `counts`, and not `offs`
    expected_rows: int  # or 0


@static
class GemmCall(NamedTuple):
    x: OperandSpec
    w: tuple[OperandSpec, ...]  # one, or a pair
    bias: tuple[Stored | None, ...]  # for each w
    groups: GroupsSpec | None
    epilogue: Computed | None
    results: tuple[Output, ...]


def allocate(call: GemmCall, inputs: Inputs) -> Allocated:
    x, *weights = [operand.shape(inputs) for operand in (call.x, *call.w)]
    _check_operands(call, inputs, x, weights)
    *groups, N, _ = weights[0]
    for bias in [each.shape(inputs) for each in call.bias if each]:
        check_shape("bias", bias, (*groups, N) if len(bias) > 1 else (N,))
    if call.groups:
        name, sizes = call.groups.tensor.name, inputs[call.groups.tensor.slot]
        check_shape(name, sizes.shape, tuple(groups))
        if sizes.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} has dtype {sizes.dtype}; it must have torch.int32 or torch.int64")
    shape, has_offs = result_shape(x, weights[0], call.groups is not None), call.groups and not call.groups.masked
    for i, each in enumerate([part.shape(inputs) for part in call.epilogue.parts] if call.epilogue else []):
        if not broadcasts(each, shape) and not (has_offs and broadcasts(each, (*groups, 1, N))):
            by_group = f", or to {(*groups, 1, N)} for a value in each group" if has_offs else ""
            raise ValueError(f"epilogue.tensors[{i}] has shape {each}; it must broadcast to {shape}{by_group}")
    return {output: output.allocate(shape, inputs) for output in call.results}


def result_shape(x: Sequence[int], w: Sequence[int], grouped: bool) -> Shape:
    if grouped or len(w) == 2:
        return (*x[:-1], w[-2])
    for ours, theirs in zip(x[:-2][::-1], w[:-2][::-1], strict=False):
        if ours != 1 and theirs != 1 and ours != theirs:
            raise ValueError(f"x has shape {tuple(x)} and w has {tuple(w)}; all but their last two axes must broadcast")
    return (*broadcast_shapes([x[:-2], w[:-2]]), *x[-2:-1], w[-2])


def check_matrices(name: str, w: Shape, grouped: bool) -> None:
    if not grouped and len(w) < 2:
        raise ValueError(f"{name} has shape {w}; it must be a matrix or a batch of them, [..., N, K]")
    if grouped and (len(w) != 3 or w[0] == 0):
        raise ValueError(f"{name} has shape {w}; it must be one or more matrices, [E, N, K]")


def plain_dtype(operand: OperandSpec, inputs: Inputs) -> torch.dtype | None:
    """What an operand is multiplied as, unless it is a QTensor."""
    return operand.dtype if isinstance(operand, Computed) else None if operand.format else inputs[operand.slot].dtype


def _check_operands(call: GemmCall, inputs: Inputs, x: Shape, weights: list[Shape]) -> None:
    w, first = weights[0], call.w[0]
    check_matrices(first.name, w, call.groups is not None)
    if not x or x[-1] != w[-1]:
        raise ValueError(f"x has shape {x}; its last axis must be {w[-1]}, the K of {first.name} {w}")
    if call.groups and not call.groups.masked and len(x) != 2:
        raise ValueError(f"x has shape {x}; with offs it must be a matrix, [M, K]")
    if call.groups and call.groups.masked and (len(x) != 3 or x[0] != w[0]):
        raise ValueError(f"x has shape {x}; with counts it must be [E, capacity, K], where E is {w[0]}")
    if len(weights) > 1:
        check_shape("w[1]", weights[1], w)
        kinds = [each.format or str(plain_dtype(each, inputs)).removeprefix("torch.") for each in call.w]
        if kinds[0] != kinds[1]:
            raise TypeError(f"w[1] is {kinds[1]}; it must be {kinds[0]}, like w[0]")
    x_dtype, w_dtype = plain_dtype(call.x, inputs), plain_dtype(first, inputs)
    if x_dtype and w_dtype and x_dtype != w_dtype:
        raise TypeError(
            f"{first.name} has dtype {w_dtype}; where neither operand is quantized it must have {x_dtype}, like x"
        )
    check_pairing(call.x.format, first.format, w[-1], ("x", first.name))


def plan(call: GemmCall, binding: Binding) -> Plan:
    x_shape, w_shape = call.x.shape(binding.layouts), call.w[0].shape(binding.layouts)
    shape, (N, K) = result_shape(x_shape, w_shape, call.groups is not None), w_shape[-2:]
    # The result's axes that choose a matrix of w, and those that choose a row for it.
    within = shape[:-1] if len(w_shape) == 2 else x_shape[-2:-1]
    matrices = w_shape[:1] if call.groups else shape[: -1 - len(within)]
    E, rows = math.prod(matrices), math.prod(within)
    x = bind_operand(binding.over((*matrices, *within, K)), call.x, K)
    w = tuple([bind_operand(binding.over((*(matrices or (1,)), N, K)), each, K) for each in call.w])

    binding.over((*matrices, *within, N))
    products = _products(*[each and _bind_bias(binding, each, len(within)) for each in call.bias])
    values = binding.read(call.epilogue, products) if call.epilogue else products
    stores, block, later = _bind_results(binding, call.results, shape, values)
    plans = [binding.plan(each) for each in later]
    if 0 not in shape:
        epilogue = _epilogue(*stores)
        problem = Gemm((E, rows, N), max(K, 1), x, w, None, tuple(binding.accesses), binding.numbers, epilogue, block)
        if call.groups:
            grouped = _grouped(problem, call.groups, binding.layouts[call.groups.tensor.slot], stores)
            plans.insert(0, binding.plan(grouped))
        elif matrices:
            plans.insert(0, plan_batched(problem, matrices, within, binding.plan))
        else:
            plans.insert(0, plan_folded(problem, within, binding.plan))
    # Rows that are not computed must enter no scale.
    scratch = range(binding.first_scratch, len(binding.layouts))
    joined = binding.in_sequence(plans, zeroed=scratch if call.groups and call.groups.masked else ())
    if call.groups and backends.runs_on_host(binding.context):
        return _checking_groups(joined, call.groups, rows)
    return joined


def bind_operand(binding: Binding, operand: OperandSpec, k: int) -> Operand:
    (value,), dtype = binding.read(operand), plain_dtype(operand, binding.layouts)
    if k == 0:
        return Operand(program_of(ZERO), torch.float32)
    if isinstance(operand, Computed):
        return Operand(_rounded(value, operand.dtype), dtype)
    data, *parameters = [slot if binding.accesses[slot] else None for slot in operand.slots]
    bound = Operand(program_of(value), dtype, operand.format, data, *parameters)
    if bound.global_scale and (outer := binding.accesses[bound.global_scale]) and outer.blocks[-1] < k:
        raise ValueError(f"{operand.name} has several global scales along K; it must have at most one for each row")
    return bound


def _bind_bias(binding: Binding, bias: Stored, row_axes: int) -> Node:
    shape, strides, _, _ = layout = binding.layouts[bias.slot]
    if len(shape) > 1 and row_axes:  # a row for each matrix
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], *strides[-2:])
        binding.layouts[bias.slot] = layout._replace(shape=shape, strides=strides)
    return binding.load(bias.slot)


def _bind_results(
    binding: Binding, results: tuple[Output, ...], shape: Shape, values: tuple[Node, ...]
) -> tuple[list[Node], int, list[Map]]:
    """The epilogue's stores and block, and a later pass for each result whose scale covers more than a tile."""
    stores: list[Node] = []
    block, later = 0, []
    for output, value in zip(results, values, strict=True):
        binding.over(shape)
        needed = output.block_in_row(shape)
        if needed == shape[-1]:
            needed = next((size for size in BLOCKS_IN_KERNEL if size >= shape[-1]), None)
        if 0 in shape:
            later.append((binding.write(output, ZERO), binding.blocks))
        elif needed == 0 or (needed in BLOCKS_IN_KERNEL and block in (0, needed)):
            stores += binding.write(output, _marked(value))
            block = block or needed or 0
        else:
            slot = binding.scratch()
            stores.append(_stored(slot, _marked(value)))
            later.append((binding.write(output, loaded(slot, "f32")), binding.blocks))
    return stores, block, [binding.map(each)._replace(blocks=blocks) for each, blocks in later]


_stored = kept(store)


@kept
def _rounded(value: Node, dtype: torch.dtype) -> Program:
    return flatten([value if dtype == torch.float32 else value.round_to(STORAGES[dtype])])


@kept
def _products(*biases: Node | None) -> tuple[Node, ...]:
    return tuple(accumulator(i) if bias is None else accumulator(i) + bias for i, bias in enumerate(biases))


@kept
def _marked(result: Node) -> Node:
    return Node("result", "f32", (result,))


@kept
def _epilogue(*stores: Node, instead: Node | None = None) -> Program:
    """The stores without their marks, or with another value `instead` of each marked result."""

    def change(node: Node) -> Node:
        return node if node.op != "result" else node.args[0] if instead is None else instead

    return rewritten(flatten(stores), change)


def _grouped(problem: Gemm, groups: GroupsSpec, sizes: Strided, stores: list[Node]) -> Gemm:
    (count, rows, columns), masked, slot = problem.shape, groups.masked, groups.tensor.slot
    tensors = list(problem.tensors)
    for i, each in enumerate(tensors):
        if each and len(each.blocks) == 2:
            tensors[i] = each._replace(blocks=(count, *each.blocks), strides=(0, *each.strides))
    tensors[slot] = Access(sizes, STORAGES[sizes.dtype], (1, rows, columns), (sizes.strides[0], 0, 0))
    return problem._replace(
        tensors=tuple(tensors),
        groups=Groups(slot, masked, min(groups.expected_rows or (rows if masked else -(-rows // count)), rows)),
        rest=() if masked else _epilogue(*stores, instead=ZERO),
    )


def _checking_groups(inner: Plan, groups: GroupsSpec, rows: int) -> Plan:
    name, slot, masked = groups.tensor.name, groups.tensor.slot, groups.masked

    def run(*arguments: Any) -> None:
        least = 0
        for group, value in enumerate(arguments[slot].tolist()):
            if not least <= value <= rows:
                order = ", since no group may end before the one before it" if value < least and least else ""
                raise ValueError(f"{name}[{group}] is {value}; it must be from {least} to {rows}, the rows of x{order}")
            least = 0 if masked else value
        inner.run(*arguments)

    return replace(inner, run=run)
