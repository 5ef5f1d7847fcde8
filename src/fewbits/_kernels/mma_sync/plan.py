"""Planning `mma_gemm`: which problems it takes, with which tile, and its launch."""

import math
from dataclasses import dataclass, replace

import torch

from fewbits._ir import PACKED, tensors_of
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm import split_k
from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan, most_tiles
from fewbits._kernels.common.gemm.scale_placement import factored, scale_folds, scaled_along_k
from fewbits._kernels.common.tile_eval import TensorView, TileProgram
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.mma_sync import tiles
from fewbits._kernels.mma_sync.dequant import DequantConfig, dequant_config
from fewbits._kernels.mma_sync.kernel import mma_gemm_kernel
from fewbits._kernels.mma_sync.ptx import multiplying
from fewbits._kernels.mma_sync.stages import THREADS, WARPS, copying_w, copying_x
from fewbits._kernels.mma_sync.tiles import MmaChoice, MmaSmem, MmaTile, StageSizes
from fewbits._kernels.problems import Access, Gemm, Plan, cdiv
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

DEQUANTIZED_ELEMENTS = ("e2m1", "int4", "uint4")
HALVES = (torch.bfloat16, torch.float16)
QUAD, LONGEST_BLOCK = 32, 128  # the second is between two promotions of the partial sums
MAX_SIZE = 1 << 30  # so that a row's bytes have 32 bits
FEW_ROWS = 32  # up to which a tile's time goes on reading and dequantizing w
GROUP_SPREAD = 2  # how much larger than the expected one a group with few rows may well be
TALL_WAVES = 4  # of a grouped GEMM's CTAs. Tall tiles are uneven, and the GPU hands each CTA to the first free SM


@dataclass(frozen=True)
class Copied(ConstexprStruct):
    """The scales or the zero points of a weight, and where their table starts in a stage."""

    view: TensorView
    offset: int
    is_scale: bool


@dataclass(frozen=True)
class MmaConfig(ConstexprStruct):
    rows: int
    short_rows: int  # a group's last tile that has no more is multiplied as if it were this high. 0 if none is
    has_all_rows: bool
    columns: int  # of each weight
    weights: int
    across: int
    span: int
    step: int
    stages: int
    x_bytes: int  # of an element
    x_pitch: int  # the bytes of a row of x in a stage
    block: int  # the elements of a row that an entry of a table serves
    blocks: int  # of a step
    turns: int  # in which the threads copy one weight's part of a table
    scale_words: int
    converts_e4m3: bool
    neighbours: bool  # see `dequant`. Otherwise x is put in the other order, which costs e2m1 less with few rows
    smem: MmaSmem
    x: TensorView
    w: tuple[TensorView, ...]
    parameters: tuple[Copied, ...]
    dequant: DequantConfig
    quick: DequantConfig | None  # for spans in which every e8m0 scale is below 2, so that it can lift the elements too
    copy_x: Assembly
    copy_w: Assembly
    mma: Assembly
    masked: bool
    epilogue: TileProgram
    rest: TileProgram | None


def takes(problem: Gemm) -> bool:
    """16-bit floats or e4m3 by 4-bit weights, in rows that `cp.async` can copy, to any result but one of 4 bits."""
    x, w = problem.x, problem.w[0]
    is_fp8 = x.format is not None and x.format.element == "e4m3" and not scaled_along_k(problem, x)
    if not (is_fp8 or x.dtype in HALVES) or not w.format or w.format.element not in DEQUANTIZED_ELEMENTS:
        return False
    if problem.k % QUAD or max(*problem.shape, problem.k) >= MAX_SIZE or (problem.groups and problem.groups.along_k):
        return False
    if problem.access(w.scale).storage == "f64" or (_block(problem) < QUAD and not _folds_scale(problem)):
        return False
    if any(problem.access(slot).storage in PACKED for slot in tensors_of(problem.epilogue, ["store"])):
        return False
    return all(each.data is not None and _in_rows(problem.access(each.data)) for each in (x, *problem.w))


def _in_rows(access: Access) -> bool:
    return access.is_aligned(2) and access.strides[1] < MAX_SIZE


def _dtype(problem: Gemm) -> torch.dtype:
    """Of mma's operands. FP8 becomes f16 more quickly, but that cannot hold an e8m0 scale."""
    format = problem.w[0].format
    return problem.x.dtype or (torch.bfloat16 if format and format.scale == "e8m0" else torch.float16)


def _folds_scale(problem: Gemm) -> bool:
    w = problem.w[0]
    return bool(w.format and scaled_along_k(problem, w) and scale_folds(w.format, _dtype(problem)))


def _block(problem: Gemm) -> int:
    """The longest aligned run of K that has one scale and one zero point, up to `LONGEST_BLOCK`."""
    w = problem.w[0]
    return math.gcd(problem.access(w.scale).blocks[2], LONGEST_BLOCK) if scaled_along_k(problem, w) else LONGEST_BLOCK


def scale_words(problem: Gemm) -> int:
    """The words of four scales that a row has in four quads, if they are folded and can be copied as words."""
    scales = [problem.access(each.scale) for each in problem.w]
    block = scales[0].blocks[2]
    if not _folds_scale(problem) or block not in (16, 32) or problem.k % (4 * block):
        return 0
    dense = all(each.layout.aligned and each.strides[2] == 1 for each in scales)
    return QUAD // block if dense and not any(stride % 4 for each in scales for stride in each.strides[:2]) else 0


def stage_sizes(problem: Gemm) -> StageSizes:
    w, block = problem.w[0], _block(problem) * (4 if scale_words(problem) else 1)
    return StageSizes(1 if problem.x.format else 2, block, scaled_along_k(problem, w), w.zero_point is not None)


def _count_tiles(problem: Gemm, tile: MmaTile) -> int:
    return most_tiles(problem, tile.rows, tile.w_rows // len(problem.w))


def usable(problem: Gemm, target: Target) -> list[MmaChoice]:
    """Each tile that gives the right result, however slowly. There may be none."""
    if not takes(problem) or (problem.x.format and not target.multiplies_fp8):
        return []
    known = tiles.GROUPED_TILES if problem.groups else tiles.DENSE_TILES
    offered = tiles.INVARIANT_TILES if target.batch_invariant else known
    sizes, least = stage_sizes(problem), problem.block * len(problem.w)
    high = (tile for tile in offered if tile.rows >= problem.shape[1] or not _has_all(problem, tile))
    room = target.shared_memory, problem.groups is not None
    fitting = (tiles.fitted(sizes, tile, *room) for tile in high if tile.w_rows >= least)
    return [each for each in fitting if each]


def _has_all(problem: Gemm, tile: MmaTile) -> bool:
    """Whether the tile is only for products that have no more rows, so that a CTA need not work out which it has."""
    return problem.groups is None and tile.rows <= FEW_ROWS


def chosen(problem: Gemm, target: Target) -> MmaChoice | None:
    """Among the lowest tiles that hold the rows, the fastest by the estimate."""
    if not (choices := usable(problem, target)):
        return None
    groups, heights = problem.groups, sorted({each.tile.rows for each in choices})
    rows = GROUP_SPREAD * groups.expected_rows if groups else problem.shape[1]
    height = next((each for each in heights if each >= rows), heights[-1])
    timed = []
    for choice in (each for each in choices if each.tile.rows == height):
        work = _count_tiles(problem, choice.tile), problem.k, target.num_sms
        options = [choice] if groups or target.batch_invariant else tiles.with_splits(choice, *work)
        timed += [(tiles.estimate(each, *work), each) for each in options]
    return min(timed)[1]


def _configure(given: Gemm, problem: Gemm, arguments: GemmArguments, choice: MmaChoice, target: Target) -> MmaConfig:
    """Takes the problem before and after it was factored."""
    tile, groups, format = choice.tile, given.groups, given.w[0].format
    dtype, sizes = _dtype(given), stage_sizes(given)
    assert format
    smem, dequant = tiles.smem_layout(sizes, tile, choice.stages), dequant_config(given, arguments, dtype)
    columns, shape, words = tile.w_rows // len(given.w), arguments.shape_of(problem.w[0]), scale_words(given)
    parameters = []
    for i, w in enumerate(given.w):
        if sizes.has_scales:
            parameters.append(Copied(arguments.view(w.scale, shape), smem.scales + 4 * i * columns, True))
        if sizes.has_zero_points:
            parameters.append(Copied(arguments.view(w.zero_point, shape), smem.zero_points + 4 * i * columns, False))
    x_pitch = sizes.x_bytes * tile.step
    x_every, w_every = THREADS.value * 16 // x_pitch, THREADS.value * QUAD // tile.step
    lifts = words and format.scale == "e8m0" and tile.rows <= FEW_ROWS
    return MmaConfig(
        rows=tile.rows,
        short_rows=max(tile.rows // 4, 8) if groups and tile.rows > 8 else 0,
        has_all_rows=_has_all(given, tile),
        columns=columns,
        weights=len(given.w),
        across=tile.across,
        span=tile.span,
        step=tile.step,
        stages=choice.stages,
        x_bytes=sizes.x_bytes,
        x_pitch=x_pitch,
        block=sizes.block,
        blocks=tile.step // sizes.block,
        turns=cdiv(tile.step // sizes.block * columns, THREADS.value),
        scale_words=words,
        converts_e4m3=target.multiplies_fp8,
        neighbours=format.element != "e2m1" or tile.rows > 16 or target.batch_invariant,
        smem=smem,
        x=arguments.view(problem.x.data, arguments.shape_of(problem.x)),
        w=tuple(arguments.view(each.data, shape) for each in problem.w),
        parameters=tuple(parameters),
        dequant=dequant,
        quick=replace(dequant, lifts_scales=True) if lifts else None,
        copy_x=copying_x(cdiv(tile.rows, x_every), x_every, x_pitch),
        copy_w=copying_w(cdiv(columns, w_every), w_every, tile.step // 2, tile.rows <= FEW_ROWS),
        mma=multiplying(dtype),
        masked=bool(groups and groups.masked),
        epilogue=arguments.tile_program(problem.epilogue, problem.shape),
        rest=arguments.tile_program(problem.rest, problem.shape) if problem.rest else None,
    )


def plan_gemm(given: Gemm, target: Target, choice: MmaChoice, backend: str) -> Plan:
    """`choice` must be among the usable ones, with any splits if the product is dense."""
    (tile, stages, resident, splits), problem, groups = choice, factored(given, _dtype(given)), given.groups
    arguments, count = GemmArguments(problem, target), _count_tiles(problem, tile)
    config = _configure(given, problem, arguments, choice, target)
    scratch = split_k.scratch_layout(count, splits, tile.rows * tile.w_rows)
    waves = 1 if tile.rows <= FEW_ROWS else TALL_WAVES
    num_ctas = min(count, waves * target.num_sms * resident) if groups else count * splits
    values = arguments.common(splits, scratch) | {"K": problem.k, "C": config}
    registers = min(target.registers // (resident * THREADS.value) // 8 * 8, 255)
    options = evaluator.options(target) | {"num_warps": WARPS.value, "maxnreg": registers}
    launch = Launch(mma_gemm_kernel, num_ctas, values, pdl_mode(target), **options)
    shown = {"m": tile.rows, "n": tile.w_rows, "k": tile.step, "splits": splits, "stages": stages, "ctas": num_ctas}
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = f"{rows} rows by 4-bit weights, which each warp dequantizes for its own mma.sync"
    return gemm_plan(backend, "mma_gemm", shown, reason, launch, scratch)
