"""Tiling a `Dispatch` and a `Combine` for a GPU."""

from typing import Any

import torch

from fewbits._ir import accumulator, rewritten
from fewbits._kernels.common import evaluator
from fewbits._kernels.portable.elementwise.plan import program_arguments, row_tile
from fewbits._kernels.portable.moe.kernel import combine_kernel, count_kernel, dispatch_kernel, scan_kernel
from fewbits._kernels.problems import Map, Plan, Strided, cdiv, next_power_of_2
from fewbits._kernels.problems.routing import Combine, Dispatch
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

CHUNK = 256  # pairs
LONE_CHUNK = 1024  # up to this many are one chunk all the same, which saves two launches
EXPERTS_AT_ONCE = 8  # of a CTA that counts
SCAN_WIDTH = 128  # chunks
THREADS = 128
# The columns of a tile. With `THREADS`, each has 16 bytes of FP8 to store, or of every bf16 row to load.
DISPATCH_WIDTH, COMBINE_WIDTH = 2048, 1024


def plan_dispatch(problem: Dispatch, target: Target) -> Plan:
    (tokens, choices), experts, slots = problem.choices.shape, problem.experts, len(problem.rows.tensors)
    pairs, padded = tokens * choices, next_power_of_2(choices)
    chunk = LONE_CHUNK if CHUNK < pairs <= LONE_CHUNK else CHUNK
    chunks, counters = cdiv(tokens, chunk // choices), cdiv(experts, EXPERTS_AT_ONCE)
    tensors = list(problem.rows.tensors)
    for slot, layout in problem.targets.items():
        access: Any = tensors[slot]
        strides = (layout.strides[0], access.strides[1] and layout.strides[1])
        tensors[slot] = access._replace(layout=layout, blocks=(1, access.blocks[1]), strides=strides)
    arguments, tiles, options = _tiled(problem.rows._replace(tensors=tuple(tensors)), DISPATCH_WIDTH, target)
    arguments |= {
        "index": Pointer(problem.index_slot, problem.choices),
        "destinations": _integers(problem.places_slot, pairs),
        "offs": _integers(problem.offs_slot, experts),
        "table": _integers(slots + problem.rows.numbers, experts * chunks) if chunks > 1 else None,
        "token_stride": problem.choices.strides[0],
        "choice_stride": problem.choices.strides[1],
        "experts": experts,
        "chunks": chunks,
        "CHOICES": choices,
        "PADDED": padded,
        "CHUNK": chunk,
        "TILE": EXPERTS_AT_ONCE,
        "WIDTH": SCAN_WIDTH,
    }
    num_ctas = tokens * arguments["COLUMN_TILES"] + (counters if chunks == 1 else 0)
    move = Launch(dispatch_kernel, num_ctas, arguments, pdl_mode(target), **options)
    if chunks == 1:
        return Plan("portable", "dispatch", tiles, "each token finds its own rows", move, 0, (move,))
    pdl = pdl_mode(target, followed_by_ours=True)
    count = Launch(count_kernel, chunks * counters, arguments, pdl, num_warps=1)
    launches = count, Launch(scan_kernel, experts, arguments, pdl, num_warps=1), move

    def run(*given: Any) -> None:
        table = torch.empty(experts * chunks, dtype=torch.int32, device=given[0].device)
        for launch in launches:
            launch(*given, table)

    reason = f"the pairs are counted in {chunks} chunks"
    return Plan("portable", "count + scan + dispatch", tiles, reason, run, 4 * experts * chunks, launches)


def plan_combine(problem: Combine, target: Target) -> Plan:
    sums = "load", problem.rows_slot
    program = rewritten(problem.result.program, lambda n: accumulator(0) if (n.op, n.constant) == sums else n)
    result = problem.result._replace(program=program).without_unused()
    arguments, tiles, options = _tiled(result, COMBINE_WIDTH, target)
    arguments |= {
        "rows": Pointer(problem.rows_slot, problem.rows),
        "destinations": Pointer(problem.places_slot, problem.places),
        "weights": Pointer(problem.weights_slot, problem.weights),
        "token_stride": problem.weights.strides[0],
        "choice_stride": problem.weights.strides[1],
        "padded_rows": None if problem.rows.shape[0] == problem.places.span else problem.rows.shape[0],
        "CHOICES": problem.places.shape[1],
    }
    num_ctas = result.shape[0] * arguments["COLUMN_TILES"]
    if target.vendor == "cuda" and tiles["columns"] <= COMBINE_WIDTH:
        options["maxnreg"] = 64  # left to itself, ptxas saves registers by asking for half of the rows at a time
    launch = Launch(combine_kernel, num_ctas, arguments, pdl_mode(target), **options)
    return Plan("portable", "combine", tiles, "one pass", launch, 0, (launch,))


def _tiled(problem: Map, width: int, target: Target) -> tuple[dict[str, Any], dict[str, int], dict[str, Any]]:
    """The arguments, the tile and the compile options of a kernel whose CTAs each take part of one row."""
    (tokens, columns), (down, across) = problem.shape, row_tile(problem, width)
    arguments = program_arguments(problem, down, across, target)
    arguments |= {"tokens": tokens, "columns": columns, "COLUMN_TILES": across.tiles(columns)}
    warps = max(THREADS, across.size // 32) // target.warp_size
    return arguments, {"columns": across.size, "warps": warps}, {"num_warps": warps, **evaluator.options(target)}


def _integers(slot: int, count: int) -> Pointer:
    return Pointer(slot, Strided((count,), (1,), torch.int32, True))
