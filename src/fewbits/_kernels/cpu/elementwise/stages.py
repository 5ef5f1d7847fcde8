"""The order in which a tile evaluates a program, and how often it computes each value."""

from enum import Enum
from functools import cache, reduce
from typing import NamedTuple

from fewbits._ir import Program

MAXIMA = ("block_max", "store_max")
REDUCTIONS = (*MAXIMA, "row_sum")
BUFFERED = {"f32": "f32", "f64": "f64", "i32": "int32", "i64": "int64", "bool": "bool"}  # a kept value's storage


class Level(Enum):
    """What a value is computed once for. The segments, or else the columns, of a tile are its cells."""

    CALL = 0
    SEGMENT = 1  # a stretch of one row that crosses no block's edge
    COLUMN = 2  # of a tile
    ELEMENT = 3

    def join(self, other: "Level") -> "Level":
        return other if self is Level.CALL else self if other in (self, Level.CALL) else Level.ELEMENT


CELLS = (Level.SEGMENT, Level.COLUMN)


class Operand(NamedTuple):
    """What a kernel must know of a tensor at compile time."""

    storage: str
    level: Level
    blocked: bool  # whether elements of one row share a place, as in a grid of scales

    @property
    def dense(self) -> bool:
        return self.level is Level.ELEMENT and not self.blocked


UNUSED = Operand("uint8", Level.CALL, False)


class Variant(NamedTuple):
    program: Program
    tensors: tuple[Operand, ...]  # those that the program does not use are `UNUSED`
    maxima: Level  # COLUMN where blocks are one column wide, and otherwise SEGMENT

    def dense(self, op: str) -> list[int]:
        """The tensors that the program loads, or stores, which have a place for each column."""
        return [step.constant for step in self.program if step.op == op and self.tensors[step.constant].dense]


class Stage(NamedTuple):
    """One loop over a tile."""

    level: Level
    places: tuple[int, ...]  # of the instructions that it runs
    inputs: tuple[int, ...]  # of the values that earlier stages left for it


class Schedule(NamedTuple):
    levels: tuple[Level, ...]  # of each instruction
    once: tuple[int, ...]
    stages: tuple[Stage, ...]
    buffers: tuple[int, ...]  # the instructions whose values are kept in scratch memory
    sums: tuple[int, ...]  # each `row_sum` also has a buffer for one row of its terms


@cache
def schedule(variant: Variant) -> Schedule:
    """Each reduction ends a phase. A phase computes its cells' values, and then sweeps the elements."""
    program = variant.program
    levels: list[Level] = []
    phases: list[int] = []
    for step in program:
        level = reduce(Level.join, [levels[arg] for arg in step.args], Level.CALL)
        if step.op in REDUCTIONS:
            level = variant.maxima if step.op in MAXIMA else Level.SEGMENT
        elif step.op in ("load", "store"):
            level = level.join(variant.tensors[step.constant].level)
        levels.append(level)
        phases.append(max([phases[arg] + (program[arg].op in REDUCTIONS) for arg in step.args], default=0))

    def at(level: Level, phase: int) -> list[int]:
        return [i for i in everything if levels[i] is level and phases[i] == phase and i not in reductions]

    everything, stages, swept = range(len(program)), [], set[int]()
    reductions = [i for i in everything if program[i].op in REDUCTIONS]
    for phase in range(max(phases) + 1):
        # Elements are computed when first needed, and then kept, except that loading again is as cheap.
        needed = {i for i in at(Level.ELEMENT, phase) if program[i].op == "store"}
        needed |= {i for i in reductions if phases[i] == phase}
        for i in reversed(everything):
            if i in needed:
                needed |= {arg for arg in program[i].args if levels[arg] is Level.ELEMENT and arg not in swept}
        swept |= {i for i in needed if program[i].op != "load"}
        cells = [(level, at(level, phase)) for level in CELLS]
        for level, places in [*cells, (Level.ELEMENT, sorted(needed))]:
            used = {arg for i in places for arg in program[i].args if levels[arg] is not Level.CALL}
            if places:
                stages.append(Stage(level, tuple(places), tuple(sorted(used - set(places)))))

    buffers = {i for stage in stages for i in stage.inputs} | set(reductions)
    buffers |= {i for i in everything if program[i].op in ("load", "store") and levels[i] in CELLS}
    sums = tuple(i for i in reductions if program[i].op == "row_sum")
    return Schedule(tuple(levels), tuple(at(Level.CALL, 0)), tuple(stages), tuple(sorted(buffers)), sums)
