"""The kernel for any `Map`: each tile goes through the stages of the program's schedule, which are loops over it.

Only the program and the level of each tensor are compiled in. Sizes, strides and blocks are read at run time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fewbits._ir import PACKED
from fewbits._kernels.cpu.elementwise import copying, memory, tiling
from fewbits._kernels.cpu.elementwise.memory import Cells, Cursor, Tile
from fewbits._kernels.cpu.elementwise.tiling import Level, Stage, Variant, schedule
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import FLOAT32, MAGNITUDE, STORED, Codec
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, Launch, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, packed, partial_steps, steps
from fewbits._kernels.cpu.jit.simd import F32, I32, I64, Value, Variable, loop, only_if, read, stack
from fewbits._kernels.problems import Map, Plan
from fewbits._kernels.problems.passes import plan_in_passes

STACK = 40 << 10  # bytes of buffers that need no allocation
_SUM_STEPS = 4
Values = dict[int, Value]  # by the number of an instruction, or of a tensor


def plan_map(problem: Map, batch_invariant: bool = False) -> Plan:
    return plan_in_passes(problem, tiling.holds_blocks, lambda each, _: _plan_pass(each))


def _plan_pass(problem: Map) -> Plan:
    variant, walk, (offsets, *axes), rows, columns = tiling.choose(problem)
    records = [walk._replace(copiers=copying.copiers(variant, offsets)), offsets, *axes]
    scratch = walk.scratch if walk.scratch > STACK else 0
    launch = Launch(deferred(_kernel, variant), records, walk.tiles // walk.tiles_per_task, scratch, problem.numbers)
    reason = "a tile holds whole blocks" if problem.uses("block_max") else "one kernel serves every layout"
    return Plan("cpu", "map", {"rows": rows, "columns": columns}, reason, launch, launch.workspace)


def _kernel(variant: Variant, address: Value) -> None:
    job, worker, plan = read(Job, address), count("joined", address), schedule(variant)
    walk, offsets = read(tiling.Walk, job.layout), job.layout + size_of(tiling.Walk)
    scratch = job.scratch.equals(0).select(stack(address, STACK), job.scratch + worker * walk.scratch)
    buffers = find_buffers(variant, scratch, offsets)
    slots = [slot for slot, tensor in enumerate(variant.tensors) if tensor != tiling.UNUSED]
    tensors = {slot: (address + JOB_SIZE + 8 * slot).load(I64) for slot in slots}
    moving = {
        step.constant: tensors[step.constant]
        for step, level in zip(variant.program, plan.levels, strict=True)
        if step.op in ("load", "store", "store_max") and level is not Level.CALL
    }

    once = evaluate_once(variant, tensors, address + JOB_SIZE + 8 * len(variant.tensors))
    with claims(address, worker, walk.tiles, walk.tiles_per_task) as number:
        tile = memory.find_tile(number, walk.axes, offsets + 8 * len(buffers), len(variant.tensors), moving)
        evaluate_tile(variant, walk, tile, buffers, scratch, once)


def find_buffers(variant: Variant, scratch: Value, offsets: Value) -> list[Value]:
    """Reads what `place_buffers` gave."""
    plan = schedule(variant)
    return [scratch + (offsets + 8 * i).load(I64) for i in range(len(plan.buffers + plan.sums + variant.tensors))]


def evaluate_tile(variant: Variant, walk: Any, tile: Tile, buffers: list[Value], scratch: Value, once: Values) -> None:
    places = len(buffers) - len(variant.tensors)
    with _made_contiguous(variant, tile, buffers[places:], scratch, walk.copiers) as contiguous:
        evaluator = Evaluator(variant, walk, contiguous, buffers[:places], once)
        for stage in schedule(variant).stages:
            (evaluator.over_cells if stage.level in tiling.CELLS else evaluator.over_elements)(stage)


@contextmanager
def _made_contiguous(variant: Variant, tile: Tile, buffers: list[Value], scratch: Value, copy: Value) -> Iterator[Tile]:
    """The tile, in which each strided tensor is replaced by a copy in its buffer. The others have none."""
    corners, loads, stores = dict(tile.corners), variant.dense("load"), variant.dense("store")
    for slot in loads + stores:
        size = STORED[variant.tensors[slot].storage].size
        corners[slot] = memory.packed_corner(tile, slot, size, buffers[slot], buffers[slot] >= scratch)

    def copy_each(slots: list[int]) -> None:
        for slot in slots:
            kind, own = variant.tensors[slot], tile.corners[slot]
            share = 2 if kind.storage in PACKED else kind.share
            with only_if(buffers[slot] >= scratch):
                places = (own.across.position + tile.columns + (share - 1)) // share
                copying.copy_tile(copy, slot, slots is loads, tile.rows, places, corners[slot], own)

    copy_each(loads)
    yield tile._replace(corners=corners)
    copy_each(stores)


def evaluate_once(variant: Variant, tensors: Values, numbers: Value) -> Values:
    """The values that are the same everywhere."""
    values: Values = {}
    for place in schedule(variant).once:
        step = variant.program[place]
        operands = [values[arg] for arg in step.args]
        if step.op == "constant":
            values[place] = arithmetic.constant(step, numbers).broadcast(WIDTH)
        elif step.op == "number":
            values[place] = (numbers + 8 * step.constant).load_number().broadcast(WIDTH)
        elif step.op in ("load", "store"):
            codec, address = STORED[variant.tensors[step.constant].storage], tensors[step.constant]
            if step.op == "load":
                values[place] = codec.to_values(address.load(codec.storage, 1)).shuffle([0] * WIDTH)
            else:
                address.store(codec.to_codes(operands[0]).shuffle([0]))
        else:
            values[place] = arithmetic.evaluate(variant.program, step, operands).shuffle([0] * WIDTH)
    return values


class Evaluator:
    """Emits the stages of one tile."""

    def __init__(self, variant: Variant, walk: Any, tile: Tile, buffers: list[Value], once: Values) -> None:
        self.variant, self.program, self.plan = variant, variant.program, schedule(variant)
        self.walk, self.tile, self.once = walk, tile, once
        self.buffers = dict(zip(self.plan.buffers, buffers, strict=False))
        self.terms = dict(zip(self.plan.sums, buffers[len(self.buffers) :], strict=True))
        one = tile.rows.like(1)
        self.segments = (tile.columns - 1) // walk.segment + 1
        self.cells = {
            Level.SEGMENT: Cells(tile.rows, self.segments, walk.segment),
            Level.COLUMN: Cells(one, tile.columns, one),
        }

    def codec(self, place: int) -> Codec:
        """Of the tensor that an instruction loads or stores."""
        return STORED[self.variant.tensors[self.program[place].constant].storage]

    def row(self, slot: int, cursor: Cursor) -> Any:
        return memory.row_of(self.variant.tensors[slot], cursor.address, self.tile.corners[slot].across)

    def buffer(self, place: int, first: Value | int = 0) -> Run:
        """Holds values, or for a store to cells, codes."""
        step = self.program[place]
        codec = self.codec(place) if step.op == "store" else STORED[tiling.BUFFERED[step.type]]
        return packed(self.buffers[place] + first * codec.size, codec)

    def over_cells(self, stage: Stage) -> None:
        cells, program = self.cells[stage.level], self.program
        total = cells.rows * cells.per_row
        loads, stores = ([i for i in stage.places if program[i].op == op] for op in ("load", "store"))
        for place in loads:
            codec, buffer = self.codec(place), self.buffer(place)
            with cells.each(self.tile.corners[program[place].constant]) as (cell, address):
                (buffer.address + cell * codec.size).store(address.load(codec.storage))
        # Backwards, because a load's values replace its codes, which may be narrower.
        with loop(0, total, WIDTH) as done:
            step = Step((total - 1 & -WIDTH) - done)
            values = self.once | {place: self.buffer(place).load(step) for place in stage.inputs}
            for place in stage.places:
                operands = [values[arg] for arg in program[place].args]
                if place in loads:
                    values[place] = packed(self.buffers[place], self.codec(place)).load(step)
                else:
                    stored = place in stores
                    values[place] = operands[0] if stored else arithmetic.evaluate(program, program[place], operands)
                if place in self.buffers:
                    self.buffer(place).store(step, values[place])
        for place in stores:
            with cells.each(self.tile.corners[program[place].constant]) as (cell, address):
                address.store(self.buffer(place).at(Step(cell)).load(self.codec(place).storage))

    def over_elements(self, stage: Stage) -> None:
        tile, program, levels = self.tile, self.program, self.plan.levels
        maxima = [i for i in stage.places if program[i].op in tiling.MAXIMA and not self.variant.short]
        shared = [i for i in stage.inputs if levels[i] is Level.SEGMENT]
        by_segment = [i for i in maxima if levels[i] is Level.SEGMENT]
        for place in maxima:
            if place not in by_segment:
                with loop(0, tile.columns, WIDTH) as column:
                    self.buffer(place).store(Step(column), column.constant(0, F32, WIDTH))
        slots = [program[i].constant for i in stage.places if program[i].op in ("load", "store")]
        cursors = {slot: Cursor(tile.corners[slot].address, tile.corners[slot].down) for slot in slots}
        # Memory would be idle during the last sweep, whose inputs are cached, so it fetches those of the next tile.
        last = [each for each in self.plan.stages if each.level is Level.ELEMENT][-1]
        fetched = self.variant.dense("load") if stage is last else []
        ahead = {slot: Cursor(tile.following(slot), tile.corners[slot].down) for slot in fetched}
        length = self.walk.segment if shared or by_segment else tile.columns

        with loop(0, tile.rows) as row:
            runs = {slot: self.row(slot, cursor) for slot, cursor in cursors.items()}
            following = [self.row(slot, cursor) for slot, cursor in ahead.items()]
            cell = Variable(row * self.segments)
            with loop(0, tile.columns, length) as first:
                values = self.once | {place: self.broadcast(place, cell.value) for place in shared}
                largest = {i: Variable(row.constant(0, self.compared(i).storage, WIDTH)) for i in by_segment}
                stop, fast = tile.columns.min(first + length), self.walk.whole_steps > 0
                for step in steps(first, stop, fast, self.variant.span, self.variant.tail):
                    for run in following if step.length is None else ():
                        run.at(step).prefetch()
                    self.step(stage, step, row, runs, dict(values), largest)
                for place, lanes in largest.items():
                    value = self.compared(place).to_values(lanes.value.reduce(Value.max))
                    self.buffer(place, cell.value).address.store(value)
                cell.value += 1
            for place in stage.places:
                if place in self.terms:
                    self.fill(place, row * self.segments, self.segments, _sum(self.terms[place], tile.columns))
            for cursor in (*cursors.values(), *ahead.values()):
                cursor.advance(1)

        for place in maxima:
            if program[place].op == "store_max":
                self.raise_stored(place)
            elif place in by_segment:
                self.join_segments(place)

    def step(
        self, stage: Stage, step: Step, row: Value, runs: dict[int, Any], values: Values, largest: dict[int, Variable]
    ) -> None:
        """One vector of elements. In a buffer it is always whole: later steps overwrite what lies past its end."""
        whole, levels, codes = Step(step.start), self.plan.levels, {}

        def buffer(place: int) -> Run:
            return self.buffer(place, row * (self.tile.columns + WIDTH) if levels[place] is Level.ELEMENT else 0)

        values |= {place: buffer(place).load(whole) for place in stage.inputs if place not in values}
        for place in stage.places:
            instruction = self.program[place]
            operands = [values[arg] for arg in instruction.args]
            if instruction.op == "load":
                codes[place] = runs[instruction.constant].codes(step)
                values[place] = self.codec(place).to_values(codes[place])
            elif instruction.op == "store":
                runs[instruction.constant].store(step, operands[0])
            elif instruction.op == "row_sum":
                packed(self.terms[place]).store(whole, operands[0])
            elif place in largest:
                codec = self.compared(place)
                bits = operands[0].view(I32) if codec is FLOAT32 else codes[instruction.args[0]]
                largest[place].value = largest[place].value.max(step.masked(bits & (1 << 8 * codec.size - 1) - 1))
            elif instruction.op in tiling.MAXIMA and self.variant.short:
                magnitudes = operands[0].view(I32) & MAGNITUDE
                magnitudes = magnitudes if step.length is None else step.masked(magnitudes)
                values[place] = _largest_in_blocks(magnitudes, self.variant.short)
                if place in self.buffers:
                    buffer(place).store(whole, values[place])
            elif instruction.op in tiling.MAXIMA:
                magnitudes = step.masked(operands[0].view(I32) & MAGNITUDE)
                buffer(place).store(whole, buffer(place).codes(whole).max(magnitudes).view(F32))
            else:
                values[place] = arithmetic.evaluate(self.program, instruction, operands)
                if place in self.buffers:
                    buffer(place).store(whole, values[place])

    def compared(self, place: int) -> Codec:
        """The type in whose bits a maximum is found. As integers, NaN is above infinity."""
        (source,) = self.program[place].args
        loaded = self.program[source].op == "load" and self.plan.levels[source] is Level.ELEMENT
        return self.codec(source) if loaded and self.codec(source).size == 2 else FLOAT32

    def broadcast(self, place: int, cell: Value) -> Value:
        buffer = self.buffer(place, cell)
        return buffer.codec.to_values(buffer.address.load(buffer.codec.storage)).broadcast(WIDTH)

    def fill(self, place: int, first: Value, cells: Value, value: Value) -> None:
        with loop(first, first + cells) as cell:
            (self.buffers[place] + cell * 4).store(value)

    def join_segments(self, place: int) -> None:
        """Gives each segment the maximum of its whole block."""
        walk, segments = self.walk, self.segments
        with (
            only_if(walk.block_rows * walk.block_segments > 1),
            loop(0, self.tile.rows, walk.block_rows) as top,
            loop(0, segments, walk.block_segments) as left,
        ):
            bottom, width = self.tile.rows.min(top + walk.block_rows), walk.block_segments.min(segments - left)
            largest = Variable(top.constant(0, I32))
            with loop(top, bottom) as row, loop(0, width) as cell:
                largest.value = largest.value.max(self.buffer(place, row * segments + left + cell).address.load(I32))
            with loop(top, bottom) as row:
                self.fill(place, row * segments + left, width, largest.value)

    def raise_stored(self, place: int) -> None:
        corner = self.tile.corners[self.program[place].constant]
        with self.cells[self.plan.levels[place]].each(corner) as (cell, address):
            largest = self.buffer(place, cell).address.load(I32)
            with only_if(largest > address.load(I32)):  # a stale value is too small, which costs only time
                address.atomic("max", largest)


def _largest_in_blocks(magnitudes: Value, block: int) -> Value:
    """In each lane, that of its block, within which the lanes are rotated."""
    for bit in range((block - 1).bit_length()):
        rotated = [min(lane - lane % block + (lane + (1 << bit)) % block, WIDTH - 1) for lane in range(WIDTH)]
        magnitudes = magnitudes.max(magnitudes.shuffle(rotated))
    return magnitudes.view(F32)


def _sum(terms: Value, length: Value) -> Value:
    """In an order that depends on the length alone."""
    totals = [Variable(terms.constant(0, F32, WIDTH)) for _ in range(_SUM_STEPS)]
    whole = length & -WIDTH * _SUM_STEPS
    with loop(0, whole, WIDTH * _SUM_STEPS) as first:
        for i, total in enumerate(totals):
            total.value += packed(terms).load(Step(first + i * WIDTH))
    rest = Variable(terms.constant(0, F32, WIDTH))
    for step in partial_steps(whole, length):
        rest.value += step.masked(packed(terms).load(Step(step.start)))
    a, b, c, d = (total.value for total in totals)
    return ((a + b) + (c + d) + rest.value).reduce(Value.__add__)
