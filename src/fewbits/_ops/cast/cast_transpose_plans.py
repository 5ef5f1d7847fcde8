"""The passes that make the copies of a matrix.

A maximum that covers a whole matrix is found first, once for both copies. A GPU's kernel then writes all that it can
from one read, and whatever is left takes an ordinary map or reduction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fewbits._formats import ELEMENTS, as_format, axis_blocks
from fewbits._ir import PACKED, Node, Program, accumulator, constant, flatten, load, rebuild, store, where
from fewbits._kernels.problems import NOTHING_TO_DO, Access, Map, Plan, Strided
from fewbits._kernels.problems.cast_transpose import CastTranspose, Copy
from fewbits._kernels.problems.passes import grid_access
from fewbits._kernels.problems.reduce import Reduce
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import ABSENT, source_shape
from fewbits._ops.reduce import plans as reduction_plans

SUMS, AMAX = "sums", "amax"
PADDED = "padded"  # the rows of the column-wise data are longer than the matrix has rows, and may be written there
ALIKE = "alike"  # the two sinks were given the same parameters, if any


def transposed(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def plan_copying(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    passes = _Passes(context, inputs, outputs, constants)
    plans = passes.plans()
    if not plans and not passes.zeroed:
        return NOTHING_TO_DO
    given, zeroed = len(inputs) + len(outputs), passes.zeroed
    scratch: list[Any] = passes.wiring.layouts[given:]

    def run(*arguments: Any) -> None:
        device = arguments[0].device
        tensors = [*arguments[:given], *(torch.empty(each.shape, dtype=each.dtype, device=device) for each in scratch)]
        for slot in zeroed:
            tensors[slot].zero_()
        for each in plans:
            each.run(*tensors, *arguments[given:])

    main = next((each for each in plans if each.kernel == "cast_transpose"), plans[-1] if plans else NOTHING_TO_DO)
    return replace(
        main,
        kernel=" + ".join(each.kernel for each in plans) or main.kernel,
        reason=main.reason
        if main.kernel == "cast_transpose" or len(plans) < 2
        else "each result takes a pass of its own",
        run=run,
        workspace=sum(4 * each.span for each in scratch) + max((each.workspace for each in plans), default=0),
        launches=tuple(launch for each in plans for launch in each.launches),
    )


class _Passes:
    """Every pass runs on the same tensors, so none is planned until all the scratch memory has its place."""

    def __init__(self, context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> None:
        self.context, self.shape = context, source_shape(constants[0], iter(inputs))
        self.wiring = Wiring(inputs, outputs).over(self.shape)
        self.zeroed: list[int] = []
        self._sizes, self._empty = self.wiring.shape, 0 in self.shape
        self._value = self.wiring.source("x", constants[0])[0]
        self._upright = set(range(self.wiring.next_input))  # the tensors whose `Access` has the axes of x
        if self._empty:  # a block that spans an empty axis still has a scale: that of zeros
            self._value = constant(0, "f32")
        self._maxima: dict[tuple[tuple[int, ...], Program], int] = {}
        if constants[1] != ABSENT:
            sinks.check_invariant(constants[1], self.shape, context.settings)
        self._rows, self._columns = self._wire(constants[1], False), self._wire(constants[2], True)
        self._alike = ALIKE in constants and constants[1] == constants[2] and not constants[1].endswith(sinks.RANDOM)
        if self._columns and PADDED not in constants:
            self._columns = self._columns._replace(length=self.shape[-2])
        last = len(inputs) + len(outputs) - 1
        self._sums = last - (AMAX in constants) if SUMS in constants else None
        self._amax = last if AMAX in constants else None

    def _wire(self, word: str, turned: bool) -> Copy | None:
        if word == ABSENT:
            return None
        shape, format = transposed(self.shape) if turned else self.shape, as_format(word.split("|")[0])
        stores = sinks.wire_sink(self.wiring.over(shape), word, shape, accumulator(0))
        data: Any = self.wiring.layouts[stores[0].constant]
        length = data.shape[-1] * (1 + ELEMENTS[format.element].packed)
        copy = Copy(self.wiring.map(stores), axis_blocks(format, len(shape)), length)

        def gathered(node: Node) -> Node:
            if self._empty or not (node.op == "tensor_max" or (node.op == "block_max" and copy.has_one_scale)):
                return node
            outer = copy.stores.blocks[:-2] if node.op == "block_max" else (1,) * (len(shape) - 2)
            key = (*outer, *self._sizes[-2:]), flatten(node.args)
            if key not in self._maxima:
                self._maxima[key] = self._scratch(grid_access(self._sizes, key[0]))
                self.zeroed.append(self._maxima[key])
            return load(self._maxima[key], "f32")

        program = flatten(node for node in rebuild(copy.stores.program, gathered) if node.op == "store")
        return copy._replace(stores=copy.stores._replace(program=program))

    def _scratch(self, access: Access) -> int:
        self._upright.add(len(self.wiring.layouts))
        self.wiring.layouts.append(access.layout)
        self.wiring.accesses.append(access)
        return len(self.wiring.layouts) - 1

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
                self.wiring.accesses[self._amax] = grid_access(self._sizes, self._sizes)
                finite = where(abs(accumulator(0)) < math.inf, accumulator(0), 0.0)
                later.append(lambda: self._plan_maxima({(self._sizes, flatten([finite])): self._amax}, self._sizes))
        if self._rows and not rows:
            later.append(lambda: self._plan_map(self._plainly(self._rows, False, self._value)))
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
            return backends.plan(problem, self.context, tile)

        return [kernel, lambda: self._plan_sums(load(partial, "f32"), shape)] if partial else [kernel]

    def _turned_by_map(self) -> list[Callable[[], Plan]]:
        """A map reads 4-bit data only along its rows, so such a source is decoded first."""
        if self._empty or not any(each and each.storage in PACKED for each in self._map([self._value]).tensors):
            return [lambda: self._plan_map(self._plainly(self._columns, True, self._value))]
        slot = self._scratch(grid_access(self._sizes, (1,) * len(self._sizes)))
        return [
            lambda: self._plan_map(self._map([store(slot, self._value)])),
            lambda: self._plan_map(self._plainly(self._columns, True, load(slot, "f32"))),
        ]

    def _map(self, roots: list[Node], blocks: tuple[int, ...] | None = None) -> Map:
        return self._complete(Map(self._sizes, blocks or (1,) * len(self._sizes), (), 0, flatten(roots)), False)

    def _complete(self, problem: Map, turned: bool) -> Map:
        """With all the tensors and numbers of the call."""
        tensors = tuple(
            each._replace(blocks=transposed(each.blocks), strides=transposed(each.strides))
            if each and turned and slot in self._upright
            else each
            for slot, each in enumerate(self.wiring.accesses)
        )
        return problem._replace(tensors=tensors, numbers=self.wiring.numbers).without_unused()

    def _plainly(self, copy: Any, turned: bool, value: Node) -> Map:
        stores = [node for node in _with_value(copy.stores.program, value) if node.op == "store"]
        return self._complete(copy.stores._replace(program=flatten(stores)), turned)

    def _plan_map(self, problem: Map) -> Plan:
        return backends.plan(problem, self.context) if problem.program else NOTHING_TO_DO

    def _plan_maxima(self, maxima: dict[tuple[tuple[int, ...], Program], Any], blocks: tuple[int, ...]) -> Plan:
        roots = [
            Node("store_max", "f32", (_with_value(program, self._value)[-1],), slot)
            for (own, program), slot in maxima.items()
            if own == blocks
        ]
        return self._plan_map(self._map(roots, blocks))

    def _plan_sums(self, term: Node, shape: tuple[int, ...]) -> Plan:
        assert self._sums
        terms, result = self._map([term])._replace(shape=shape), (*shape[:-2], shape[-1])
        layout: Any = self.wiring.layouts[self._sums]
        strides = tuple(stride * (size > 1) for size, stride in zip(result, layout.strides, strict=True))
        tensors: list[Access | None] = [None] * len(terms.tensors)
        tensors[self._sums] = Access(layout, "f32", (1,) * len(result), strides)
        program = flatten([store(self._sums, accumulator(0))])
        finish = Map(result, (1,) * len(result), tuple(tensors), terms.numbers, program)
        reduced = tuple(axis == len(shape) - 2 for axis in range(len(shape)))
        return reduction_plans.plan_reduce(Reduce(terms, reduced, "sum", program, None), finish, self.context)


def _with_value(program: Program, value: Node) -> list[Node]:
    return rebuild(program, lambda node: value if node.op == "accumulator" else node)
