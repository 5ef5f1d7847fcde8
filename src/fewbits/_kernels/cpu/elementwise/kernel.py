"""The kernel for any `Map`: each tile goes through the stages of the program's schedule.

Only the program and the level of each tensor are compiled in. Sizes, strides and blocks are read at run time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fewbits._ir import PACKED
from fewbits._kernels.cpu.elementwise.memory import Corner, Tile, copy_tile, find_tile, packed_corner
from fewbits._kernels.cpu.elementwise.stages import CELLS, UNUSED, Level, Variant, schedule
from fewbits._kernels.cpu.elementwise.sweeps import Evaluator
from fewbits._kernels.cpu.elementwise.tiles import Walk, tiling
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, Launch, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.cpu.jit.simd import F64, I64, Value, only_if, read, stack
from fewbits._kernels.problems import Map, Plan

STACK = 40 << 10  # bytes of buffers that need no allocation


def plan_map(problem: Map) -> Plan:
    variant, walk, records, rows, columns = tiling(problem)
    scratch = walk.scratch if walk.scratch > STACK else 0
    launch = Launch(deferred(_kernel, variant), records, walk.tiles // walk.tiles_per_task, scratch, problem.numbers)
    reason = "a tile holds whole blocks" if problem.uses("block_max") else "one kernel serves every layout"
    return Plan("cpu", "map", {"rows": rows, "columns": columns}, reason, launch, launch.workspace)


def _kernel(variant: Variant, address: Value) -> None:
    job, worker, plan = read(Job, address), count("joined", address), schedule(variant)
    walk, offsets = read(Walk, job.layout), job.layout + size_of(Walk)
    scratch = job.scratch.equals(0).select(stack(address, STACK), job.scratch + worker * walk.scratch)
    buffers = find_buffers(variant, scratch, offsets)
    slots = [slot for slot, tensor in enumerate(variant.tensors) if tensor != UNUSED]
    tensors = {slot: (address + JOB_SIZE + 8 * slot).load(I64) for slot in slots}
    moving = {
        step.constant: tensors[step.constant]
        for step, level in zip(variant.program, plan.levels, strict=True)
        if step.op in ("load", "store", "store_max") and level is not Level.CALL
    }

    once = evaluate_once(variant, tensors, address + JOB_SIZE + 8 * len(variant.tensors))
    with claims(address, worker, walk.tiles, walk.tiles_per_task) as number:
        tile = find_tile(number, walk.axes, offsets + 8 * len(buffers), len(variant.tensors), moving)
        evaluate_tile(variant, walk, tile, buffers, scratch, once)


def find_buffers(variant: Variant, scratch: Value, offsets: Value) -> list[Value]:
    """Reads what `place_buffers` gave."""
    plan = schedule(variant)
    return [scratch + (offsets + 8 * i).load(I64) for i in range(len(plan.buffers + plan.sums + variant.tensors))]


def evaluate_tile(
    variant: Variant,
    walk: Any,
    tile: Tile,
    buffers: list[Value],
    scratch: Value,
    once: dict[int, Value],
    in_squares: bool = False,
) -> None:
    places = len(buffers) - len(variant.tensors)
    with _made_contiguous(variant, tile, buffers[places:], scratch, in_squares) as contiguous:
        evaluator = Evaluator(variant, walk, contiguous, buffers[:places], once)
        for stage in schedule(variant).stages:
            (evaluator.over_cells if stage.level in CELLS else evaluator.over_elements)(stage)


@contextmanager
def _made_contiguous(
    variant: Variant, tile: Tile, buffers: list[Value], scratch: Value, in_squares: bool
) -> Iterator[Tile]:
    """The tile, in which each strided tensor is replaced by a copy in its buffer. The others have none."""
    corners, loads, stores = dict(tile.corners), variant.dense("load"), variant.dense("store")
    codecs = {slot: STORED[variant.tensors[slot].storage] for slot in loads + stores}
    codecs = {slot: codec for slot, codec in codecs.items() if variant.tensors[slot].storage not in PACKED}
    for slot, codec in codecs.items():
        corners[slot] = packed_corner(tile, slot, codec.size, buffers[slot], buffers[slot] >= scratch)

    def copy(slots: list[int], source: dict[int, Corner], to: dict[int, Corner]) -> None:
        for slot in filter(codecs.__contains__, slots):
            _, across, down = tile.corners[slot]
            with only_if(buffers[slot] >= scratch):
                downwards = down.block.equals(1) & (down.stride < across.stride) & (tile.rows > 1)
                copy_tile(tile, codecs[slot], source[slot], to[slot], downwards, in_squares and slots is loads)

    copy(loads, tile.corners, corners)
    yield tile._replace(corners=corners)
    copy(stores, corners, tile.corners)


def evaluate_once(variant: Variant, tensors: dict[int, Value], numbers: Value) -> dict[int, Value]:
    """The values that are the same everywhere."""
    values: dict[int, Value] = {}
    for place in schedule(variant).once:
        step = variant.program[place]
        operands = [values[arg] for arg in step.args]
        if step.op == "constant":
            values[place] = arithmetic.constant(step, numbers).broadcast(WIDTH)
        elif step.op == "number":
            values[place] = (numbers + 8 * step.constant).load(F64).broadcast(WIDTH)
        elif step.op in ("load", "store"):
            codec, address = STORED[variant.tensors[step.constant].storage], tensors[step.constant]
            if step.op == "load":
                values[place] = codec.decode(address.load(codec.storage, 1)).shuffle([0] * WIDTH)
            else:
                address.store(codec.encode(operands[0]).shuffle([0]))
        else:
            values[place] = arithmetic.evaluate(variant.program, step, operands).shuffle([0] * WIDTH)
    return values
