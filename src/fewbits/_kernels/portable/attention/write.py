"""`write_pages`: one launch runs the programs of the keys and the values, each as a `Map` over one token's heads."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.portable.elementwise.kernel import AxisTile, MapCoords, MapProgram, run_program
from fewbits._kernels.portable.elementwise.plan import Extent, program_arguments, row_tile
from fewbits._kernels.problems import Access, Map, Plan, cdiv, next_power_of_2
from fewbits._kernels.problems.attention import LARGEST_KEY, PageWrite
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target

TILE_SIZE = 1024  # elements


@dataclass(frozen=True)
class Side(ConstexprStruct):
    """The keys or the values."""

    program: MapProgram
    heads: AxisTile
    columns: AxisTile
    native: bool


@triton.jit
def write_side(pointers, strides, steps, numbers, place, head_tile, heads, size, S: tl.constexpr):
    """A tensor's `steps` are the tokens that share an address, and its strides for those, for pages and within one."""
    token, page, offset = place
    moved = ()
    for i in tl.static_range(len(pointers)):
        block, token_stride, page_stride, offset_stride = steps[i]
        moved += (pointers[i] + (token // block * token_stride + page * page_stride + offset * offset_stride),)
    tile = MapCoords(head_tile, head_tile * 0, heads, size, ())
    run_program(None, KernelArgs(moved, strides, numbers), tile, S.program, S.heads, S.columns, 0, S.native)


@triton.jit(do_not_specialize=["capacity"])
def write_pages_kernel(
    k_pointers, k_strides, k_steps, k_size, v_pointers, v_strides, v_steps, v_size, numbers, slots, slot_stride, heads,
    capacity, PAGE: tl.constexpr, TILES: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head_tile = (tl.program_id(0) // TILES).to(tl.int64), (tl.program_id(0) % TILES).to(tl.int64)
    pdl_wait(PDL)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < capacity):
        place = token, slot // PAGE, slot % PAGE
        write_side(k_pointers, k_strides, k_steps, numbers, place, head_tile, heads, k_size, K)
        if V is not None:
            write_side(v_pointers, v_strides, v_steps, numbers, place, head_tile, heads, v_size, V)


def _of_one_token(problem: Map, write: PageWrite) -> tuple[Map, tuple[tuple[int, ...], ...]]:
    """A program over [heads, size], and its tensors' steps."""
    tensors: list[Access | None] = [None] * len(problem.tensors)
    steps = []
    for slot, access in enumerate(problem.tensors):
        if access and slot in write.targets:
            page, head, offset, column = (target := write.targets[slot]).strides
            tensors[slot] = Access(target, access.storage, access.blocks[1:], (head, access.strides[2] and column))
            steps.append((1, 0, page, offset))
        elif access:
            tensors[slot] = access._replace(blocks=access.blocks[1:], strides=access.strides[1:])
            steps.append((access.blocks[0] if access.strides[0] else 1, access.strides[0], 0, 0))
    return problem._replace(shape=problem.shape[1:], blocks=problem.blocks[1:], tensors=tuple(tensors)), tuple(steps)


def plan_page_write(problem: PageWrite, target: Target) -> Plan:
    (tokens,), (pages, heads, page, _) = problem.slots.shape, next(iter(problem.targets.values())).shape
    widest = max(next_power_of_2(each.shape[2]) for each in problem.maps)
    down = Extent(min(max(TILE_SIZE // widest, 1), next_power_of_2(heads)), 1, 1)
    given: dict[str, Any] = dict.fromkeys(("v_pointers", "v_strides", "v_steps", "v_size", "V"))
    for name, whole in zip("kv", problem.maps, strict=False):
        each, steps = _of_one_token(whole, problem)
        own = program_arguments(each, down, row_tile(each, next_power_of_2(LARGEST_KEY))[1], target)
        given |= {f"{name}_pointers": own["pointers"], f"{name}_strides": own["strides"], f"{name}_steps": steps}
        given |= {f"{name}_size": each.shape[1], "numbers": own["numbers"]}
        given[name.upper()] = Side(own["PROGRAM"], own["ROWS"], own["COLUMNS"], own["NATIVE"])
    given |= {"slots": Pointer(problem.slots_slot, problem.slots), "slot_stride": problem.slots.strides[0]}
    given |= {"heads": heads, "capacity": pages * page, "PAGE": page, "TILES": cdiv(heads, down.size)}
    options = evaluator.options(target) | {"num_warps": 128 // target.warp_size}
    launch = Launch(write_pages_kernel, tokens * given["TILES"], given, pdl_mode(target), **options)
    return Plan("portable", "write_pages", {"heads": down.size}, "one pass", launch, 0, (launch,))
