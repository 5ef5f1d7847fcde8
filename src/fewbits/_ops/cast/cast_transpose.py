"""Cast-transpose: the row-wise and the column-wise copy of a matrix, which the GEMMs of a backward pass need."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._formats import ELEMENTS, Format, axis_blocks, data_shape, has_global_scale
from fewbits._fusion import fuse
from fewbits._ir import PACKED, Node, Program, accumulator, flatten, load, rebuild, rewritten, store, substituted, where
from fewbits._kernels.problems import NOTHING_TO_DO, Access, Map, Plan
from fewbits._kernels.problems.cast_transpose import CastTranspose, Copy
from fewbits._kernels.problems.passes import grid_access
from fewbits._kernels.problems.reduce import Reduce
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core import backends
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import ACCUMULATOR, Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Inputs, OperandSpec, Shape, Source
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, result_of
from fewbits._ops.reduce.api import plan_reduce
from fewbits._qtensor import Calibrated, QTensor

Quantized = Format | Calibrated | None
_HADAMARD_ROWS, _SIGNS = 16, "+++-+------+-+--"


@static
class CastTransposeCall(NamedTuple):
    x: OperandSpec
    rows: Output | None
    columns: Output | None
    sums: Output | None
    amax: Output | None
    padded: bool  # whether the rows of the column-wise data may be longer than x has rows, and be written there
    always_padded: bool  # for a compiler, to which their being contiguous would be a guard on the row count
    alike: bool  # whether the two copies have one format and the same given parameters, and round to nearest


class Copies(NamedTuple):
    rows: QTensor | None  # of x
    columns: QTensor | None  # of its transpose, with contiguous rows that start on 16-byte boundaries
    sums: torch.Tensor | None  # in f32: of each column, before any rounding
    amax: torch.Tensor | None  # 0-d in f32: the largest magnitude that is finite


def cast_transpose(
    x: Source,
    rows: Quantized,
    columns: Quantized,
    *,
    sums: bool = False,
    amax: bool = False,
    hadamard: bool = False,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    out: Sequence[Any] = (),
) -> Copies:
    """Whichever of the four are asked for, from one read of x where the scales are given or have small blocks.

    With `hadamard` the column-wise copy is of x with zero rows up to a multiple of 16, each 16 rows transformed by one
    orthogonal matrix. With `stochastic` both copies round at random, from `generator` or the device's default one.
    `out` has all but the amax, and does not go with `hadamard`.

    x is a matrix or a stack. For [E, N, K] the column-wise copy is [E, K, N], and each matrix has its own sums and
    computed global scale.
    """
    if hadamard and columns is not None:
        made = cast_transpose(x, rows, None, sums=sums, amax=amax, stochastic=stochastic, generator=generator)
        values = rotated(x if isinstance(x, torch.Tensor) else dequantize(x))
        turned = cast_transpose(values, None, columns, stochastic=stochastic, generator=generator).columns
        return Copies(made.rows, turned, made.sums, made.amax)
    arguments = Arguments()
    source, shape, turned_shape = arguments.operand("x", x), tuple(x.shape), transposed(x.shape)
    if rows is None and columns is None and not sums and not amax:
        return Copies(None, None, None, None)

    def copy(place: int, to: Quantized, shape: Shape) -> Output | None:
        if to is None:
            return None
        noise = arguments.noise(shape, generator) if stochastic else ()
        return arguments.output(f"out[{place}]", to, shape, out[place] if out else None, noise)

    call = CastTransposeCall(
        x=source,
        rows=copy(0, rows, shape),
        columns=copy(1, columns, turned_shape),
        sums=arguments.plain_output("out[2]", torch.float32, out[2] if out else None) if sums else None,
        amax=arguments.plain_output("amax", torch.float32) if amax else None,
        padded=not out,
        always_padded=torch.compiler.is_compiling() and _is_dynamic(shape[-2]),
        alike=not stochastic and _are_alike(rows, columns),
    )
    outputs = list(_operation(call, arguments))
    if out:
        return Copies(out[0], out[1], out[2] if sums else None, None)
    if call.columns is not None and isinstance(call.columns.to, Format):
        slot = call.columns.slot
        outputs[slot] = outputs[slot].narrow(-1, 0, data_shape(call.columns.to, turned_shape)[-1])
    fields = (call.rows, shape), (call.columns, turned_shape), (call.sums, ()), (call.amax, ())
    return Copies(*[None if output is None else result_of(output, own, outputs) for output, own in fields])


def _is_dynamic(size: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def _are_alike(rows: Quantized, columns: Quantized) -> bool:
    if isinstance(rows, Format) and isinstance(columns, Format):
        return rows == columns
    return rows is columns


def _allocate(call: CastTransposeCall, inputs: Inputs) -> Allocated:
    shape, allocated = call.x.shape(inputs), {}
    for output, own, padded in ((call.rows, shape, False), (call.columns, transposed(shape), call.padded)):
        if output and output.format:
            parts = allocated[output] = output.allocate(own, inputs)
            if padded:
                used = parts[0].shape[-1]
                room = (used // 128 + 1) * 128 if call.always_padded else (used + 15) // 16 * 16
                parts[0] = parts[0].new_empty((*own[:-1], room))
            if len(shape) > 2 and has_global_scale(output.format) and output.computes("global_scale"):
                parts[-1] = parts[-1].new_empty((shape[0], 1, 1))
    totals = (call.sums, (*shape[:-2], shape[-1])), (call.amax, ())
    return allocated | {output: output.allocate(own, inputs) for output, own in totals if output}


def rotated(x: torch.Tensor) -> torch.Tensor:
    """TransformerEngine's Hadamard transform, which spreads an outlier over the 16 rows that share a scale.

    In float32, with zero rows up to a multiple of 16: each 16 rows times the signs and then Sylvester's H16 / 4.
    """
    *leading, rows, columns = x.shape
    groups = (rows + _HADAMARD_ROWS - 1) // _HADAMARD_ROWS
    if torch.compiler.is_compiling() or rows % _HADAMARD_ROWS:  # the question would be a guard
        x = F.pad(x, (0, 0, 0, groups * _HADAMARD_ROWS - rows))
    x = x.reshape(*leading, groups, _HADAMARD_ROWS, columns)
    places = torch.arange(_HADAMARD_ROWS, dtype=torch.float32, device=x.device)[:, None]
    result = dequantize(fuse(_butterflies, places, *x.split(1, -2)))
    return result.view(*leading, groups * _HADAMARD_ROWS, columns)


def _butterflies(place: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
    """Each bit of a result's place says whether one level adds or subtracts."""
    terms = [row * (0.25 if sign == "+" else -0.25) for row, sign in zip(rows, _SIGNS, strict=True)]
    while len(terms) > 1:
        half = torch.floor(place * 0.5)
        sign, place = 1.0 - 2.0 * (place - 2.0 * half), half
        terms = [terms[i] + sign * terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]


# A maximum that covers a whole matrix is found first, once for both copies. A GPU's kernel then writes all that it can
# from one read, and whatever is left takes an ordinary map or reduction.


def transposed(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def plan_passes(call: CastTransposeCall, binding: Binding) -> Plan:
    passes = _Passes(call, binding)
    plans = passes.plans()
    whole, main = binding.in_sequence(plans, passes.zeroed), passes.kernel or (plans[-1] if plans else NOTHING_TO_DO)
    reason = main.reason if passes.kernel or len(plans) < 2 else "each result takes a pass of its own"
    return replace(whole, backend=main.backend, tiles=main.tiles, reason=reason)


class _Passes:
    """Every pass runs on the same tensors, so none is planned until all the scratch memory has its place."""

    def __init__(self, call: CastTransposeCall, binding: Binding) -> None:
        self.context, self.shape = binding.context, call.x.shape(binding.layouts)
        self.binding = binding.over(self.shape)
        self.zeroed: list[int] = []
        self.kernel: Plan | None = None  # a GPU's, which writes from one read
        self._sizes, self._empty, self._alike = binding.shape, 0 in self.shape, call.alike
        (self._value,) = binding.read(call.x)
        self._upright = set(call.x.names())  # the tensors whose `Access` has the axes of x
        self._maxima: dict[tuple[tuple[int, ...], Program], int] = {}
        self._rows, self._columns = self._bind(call.rows, False), self._bind(call.columns, True)
        if self._columns and not call.padded:
            self._columns = self._columns._replace(length=self.shape[-2])
        self._sums, self._amax = (None if each is None else binding.slot_of(each) for each in (call.sums, call.amax))

    def _bind(self, output: Output | None, turned: bool) -> Copy | None:
        if output is None or (format := output.format) is None:
            return None
        shape = transposed(self.shape) if turned else self.shape
        stores = self.binding.over(shape).write(output, ACCUMULATOR, has_rows=not turned)
        length = self.binding.layouts[self.binding.slot_of(output)].shape[-1] * (1 + ELEMENTS[format.element].packed)
        copy = Copy(self.binding.map(stores), axis_blocks(format, len(shape)), length)

        def gathered(node: Node) -> Node:
            if self._empty or not (node.op == "tensor_max" or (node.op == "block_max" and copy.has_one_scale)):
                return node
            outer = copy.stores.blocks[:-2] if node.op == "block_max" else (1,) * (len(shape) - 2)
            key = (*outer, *self._sizes[-2:]), flatten(node.args)
            if key not in self._maxima:
                self._maxima[key] = self._scratch(grid_access(self._sizes, key[0]))
                self.zeroed.append(self._maxima[key])
            return load(self._maxima[key], "f32")

        return copy._replace(stores=copy.stores._replace(program=rewritten(copy.stores.program, gathered)))

    def _scratch(self, access: Access) -> int:
        slot = self.binding.scratch()
        self.binding.layouts[slot], self.binding.accesses[slot] = access.layout, access
        self._upright.add(slot)
        return slot

    def plans(self) -> list[Plan]:
        rows, columns, tile = self._tiled()
        later: list[Callable[[], Plan]] = []
        self.zeroed += [slot for slot in (self._amax, self._sums if self._empty else None) if slot]
        if tile:
            later += self._in_tiles(rows, columns, tile)
        elif not self._empty:
            if self._sums:
                later.append(lambda: self._plan_sums(self._value, self._sizes))
            if self._amax:
                self.binding.accesses[self._amax] = grid_access(self._sizes, self._sizes)
                finite = where(abs(accumulator(0)) < math.inf, accumulator(0), 0.0)
                later.append(lambda: self._plan_maxima({(self._sizes, flatten([finite])): self._amax}, self._sizes))
        if self._rows and not rows:
            later.append(lambda: self.binding.plan(self._plainly(self._rows, False, self._value)))
        if self._columns and not columns:
            later += self._turned_by_map()
        blocks = dict.fromkeys(each for each, _ in self._maxima)
        plans = [self._plan_maxima(self._maxima, each) for each in blocks] + [make() for make in later]
        return [each for each in plans if each is not NOTHING_TO_DO]

    def _tiled(self) -> tuple[Copy | None, Copy | None, Any]:
        """The copies that a GPU's kernel will write, and its tile. A map is the better kernel for the rows alone."""
        planner = None if self._empty else backends.planner_for(CastTranspose, self.context.backend)
        if planner is None:
            return None, None, None
        tiler = backends.module_of(planner)
        rows, columns = (each if each and tiler.holds(each) else None for each in (self._rows, self._columns))
        if not columns and not (rows and (self._sums or self._amax)):
            return None, None, None
        return rows, columns, tiler.choose_tile(rows, columns, backends.configured(self.context))

    def _in_tiles(self, rows: Copy | None, columns: Copy | None, tile: Any) -> list[Callable[[], Plan]]:
        shape = (*self._sizes[:-2], -(-self._sizes[-2] // tile.rows), self._sizes[-1])
        partial = self._sums and self._scratch(grid_access(shape, (1,) * len(shape)))

        def kernel() -> Plan:
            sides = [(rows, False), (columns, True)]
            own = [each and each._replace(stores=self._complete(each.stores, turned)) for each, turned in sides]
            plain = tuple(self._plainly(each, turned, self._value) for each, turned in sides if each)
            alike = bool(self._alike and rows and rows.has_one_scale)
            problem = CastTranspose(self._map([self._value]), own[0], own[1], alike, plain, partial, self._amax)
            self.kernel = backends.plan(problem, self.context, tile)
            return self.kernel

        return [kernel, lambda: self._plan_sums(load(partial, "f32"), shape)] if partial else [kernel]

    def _turned_by_map(self) -> list[Callable[[], Plan]]:
        """A map reads 4-bit data only along its rows, so such a source is dequantized first."""
        if self._empty or not any(each and each.storage in PACKED for each in self._map([self._value]).tensors):
            return [lambda: self.binding.plan(self._plainly(self._columns, True, self._value))]
        slot = self._scratch(grid_access(self._sizes, (1,) * len(self._sizes)))
        return [
            lambda: self.binding.plan(self._map([store(slot, self._value)])),
            lambda: self.binding.plan(self._plainly(self._columns, True, load(slot, "f32"))),
        ]

    def _map(self, roots: list[Node], blocks: tuple[int, ...] | None = None) -> Map:
        return self._complete(Map(self._sizes, blocks or (1,) * len(self._sizes), (), 0, flatten(roots)), False)

    def _complete(self, problem: Map, turned: bool) -> Map:
        """With all the tensors and numbers of the call."""
        tensors = tuple(
            each._replace(blocks=transposed(each.blocks), strides=transposed(each.strides))
            if each and turned and slot in self._upright
            else each
            for slot, each in enumerate(self.binding.accesses)
        )
        return problem._replace(tensors=tensors, numbers=self.binding.numbers).without_unused()

    def _plainly(self, copy: Any, turned: bool, value: Node) -> Map:
        return self._complete(copy.stores._replace(program=substituted(copy.stores.program, value)), turned)

    def _plan_maxima(self, maxima: dict[tuple[tuple[int, ...], Program], Any], blocks: tuple[int, ...]) -> Plan:
        roots = [
            Node("store_max", "f32", (_with_value(program, self._value)[-1],), slot)
            for (own, program), slot in maxima.items()
            if own == blocks
        ]
        return self.binding.plan(self._map(roots, blocks))

    def _plan_sums(self, term: Node, shape: tuple[int, ...]) -> Plan:
        assert self._sums
        terms, result = self._map([term])._replace(shape=shape), (*shape[:-2], shape[-1])
        layout: Any = self.binding.layouts[self._sums]
        strides = tuple(stride * (size > 1) for size, stride in zip(result, layout.strides, strict=True))
        tensors: list[Access | None] = [None] * len(terms.tensors)
        tensors[self._sums] = Access(layout, "f32", (1,) * len(result), strides)
        program = flatten([store(self._sums, accumulator(0))])
        finish = Map(result, (1,) * len(result), tuple(tensors), terms.numbers, program)
        reduced = tuple(axis == len(shape) - 2 for axis in range(len(shape)))
        return plan_reduce(Reduce(terms, reduced, "sum", program, None), finish, self.context)


def _with_value(program: Program, value: Node) -> list[Node]:
    return rebuild(program, lambda node: value if node.op == "accumulator" else node)


_operation = Operation("cast_transpose", _allocate, plan_passes)
