"""From a problem to a launch of the portable attention kernel."""

from typing import Any, NamedTuple

import torch

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.attention.arguments import (
    TYPES,
    common_arguments,
    dot_storages,
    tail_of,
    tiles_of,
    width_of,
)
from fewbits._kernels.common.attention.passes import PassKernel, needed_passes, plan_passes
from fewbits._kernels.common.gemm.arguments import gemm_plan
from fewbits._kernels.portable.attention.kernel import attention_kernel, paged_attention_kernel
from fewbits._kernels.problems import Plan, Strided, cdiv
from fewbits._kernels.problems.attention import SCRATCH_SLOT, Attention
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

FEW_ROWS, SOME_ROWS = 16, 64
MOST_SPLITS, LEAST_SHARE = 32, 128  # the keys that are worth a CTA


class AttentionTile(NamedTuple):
    rows: int
    step: int
    warps: int
    stages: int
    resident: int = 1  # the CTAs that are to share an SM, in flash-decoding, which splits the keys


def choose_tile(problem: Attention, target: Target, rows: int) -> AttentionTile:
    """The largest that fits `rows` to a KV head. With `batch_invariant` it does not depend on the lengths."""
    width = max(width_of(problem.k), width_of(problem.v))
    wide = width > 128 or "f32" in dot_storages(problem, target)
    # Where an instruction is one warp's, every warp of a tall tile holds all of a step's keys and values.
    crowded = target.instruction_rows <= FEW_ROWS and (
        wide or problem.k.scale or problem.v.scale or target.repeats_operands
    )
    stages, step = (3, 64) if target.copies_asynchronously else (1, 32)
    # Triton 3.6 faults in wgmma on tiles that it has loaded column by column, so those keep to a warp's instruction.
    by_columns = any(each.data.strides[3] != 1 for each in (problem.q, problem.k, problem.v))
    scattered = target.instruction_rows > FEW_ROWS and by_columns
    if width > 256:  # the registers hold the sums of no more rows
        tile = AttentionTile(FEW_ROWS, step // 2, 256 // target.warp_size, stages)
    elif scattered or (rows <= FEW_ROWS and not target.batch_invariant):
        keys = step // 2 if scattered or stages == 1 else step if wide else 2 * step
        tile = AttentionTile(FEW_ROWS, keys, 4, stages, 2)
    elif rows <= SOME_ROWS or wide or target.batch_invariant:
        tile = AttentionTile(SOME_ROWS, max(step >> wide + bool(crowded), 16), 4, stages, 2)
    else:
        tile = AttentionTile(128, step >> bool(crowded), 256 // target.warp_size, stages)
    if not target.has_matrix_instruction:  # its operands are in shared memory as float32
        tile = tile._replace(rows=FEW_ROWS, step=16, warps=4)
    while _shared_bytes(problem, target, tile) > target.shared_memory and (tile.stages, tile.step) != (1, 16):
        smaller = tile.step > 32 or tile.stages == 1
        tile = tile._replace(step=tile.step // 2) if smaller else tile._replace(stages=tile.stages - 1)
    return tile


def _shared_bytes(problem: Attention, target: Target, tile: AttentionTile) -> int:
    """An upper bound: the queries, the stages, and whatever changes its layout on the way to a product."""
    q, k, v = (TYPES[each].primitive_bitwidth // 8 for each in dot_storages(problem, target))
    from_shared = tile.rows >= target.instruction_rows > FEW_ROWS  # whether the instruction reads its operands there
    buffers = tile.stages if from_shared else max(tile.stages - 1, 1)
    key = tile.rows * (v + (problem.mask.layout.dtype.itemsize * tile.stages if problem.mask else 0))
    for heads, size in ((problem.k, k), (problem.v, v)):
        stored = heads.data.layout.dtype.itemsize
        width = width_of(heads) + tail_of(heads)
        key += (width * stored + 4) * buffers + width * size * (size != stored)
    return tile.rows * (width_of(problem.q) + tail_of(problem.q)) * q + tile.step * key


def _arguments(problem: Attention, target: Target, tile: AttentionTile) -> dict[str, Any]:
    dots, v = dot_storages(problem, target), problem.v
    problem = problem._replace(latent=problem.latent and dots[1] == dots[2] and width_of(problem.k) == width_of(v))
    in_pairs = v.scale and dots[2] == "f16" and v.data.is_aligned(3) and v.shape[3] % 2 == 0 and not problem.latent
    return common_arguments(problem, target, dots, tile.rows, tile.step) | {
        "TWO_LOOPS": not target.batch_invariant,
        "SUMS": 2 if in_pairs and tile.rows < SOME_ROWS else 1,
    }


def paged_pass(problem: Attention, target: Target, name: str, tile: AttentionTile) -> PassKernel:
    parts = 0 if target.batch_invariant else 2 * target.num_sms * tile.resident
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    num_ctas, arguments = tiles_of(problem, tile.rows) + parts, _arguments(problem, target, tile)
    return PassKernel(name, paged_attention_kernel, num_ctas, arguments, options, tile.rows, tile.step, parts, True)


def _plan_paged(problem: Attention, target: Target) -> Plan:
    few, many = (choose_tile(problem, target, rows) for rows in (FEW_ROWS, max(problem.gqa_group, 2 * SOME_ROWS)))
    if problem.q.shape[2] * problem.gqa_group <= SOME_ROWS * problem.batch and problem.gqa_group > FEW_ROWS:
        many = choose_tile(problem, target, SOME_ROWS)
    needed = (False, True) if few == many else needed_passes(problem, FEW_ROWS)
    tiles = [each for each, wanted in zip((("decode", few), ("prefill", many)), needed, strict=True) if wanted]
    scores, _, values = dot_storages(problem, target)
    reason = f"pages of {problem.k.shape[2]}, with scores in {scores} and values in {values}"
    return plan_passes("portable", problem, target, [paged_pass(problem, target, *each) for each in tiles], reason)


def plan_attention(problem: Attention, target: Target, tile: AttentionTile | None = None) -> Plan:
    if problem.table:
        return _plan_paged(problem, target)
    rows = problem.q.shape[2] * problem.gqa_group
    tile = tile or choose_tile(problem, target, rows)
    tiles, seen = tiles_of(problem, tile.rows), problem.window or problem.k.shape[2]
    # The hand-over of parts is tested on NVIDIA's memory model.
    may_split = tile.rows <= SOME_ROWS and target.vendor != "hip" and not target.batch_invariant
    splits = min(target.num_sms * tile.resident // tiles, cdiv(seen, LEAST_SHARE), MOST_SPLITS) if may_split else 1
    splits, part = max(splits, 1), tile.rows * (width_of(problem.v) + 2)
    scratch = Strided((tiles * (splits * part + 2) if splits > 1 else 0,), (1,), torch.float32, True)
    scores, _, values = dot_storages(problem, target)
    given = _arguments(problem, target, tile)
    given |= {"scratch": Pointer(SCRATCH_SLOT, scratch), "splits": splits, "MAY_SPLIT": may_split}
    options = evaluator.options(target) | {"num_warps": tile.warps, "num_stages": tile.stages}
    launch = Launch(attention_kernel, tiles * splits, given, pdl_mode(target), **options)
    sizes = {"rows": tile.rows, "keys": tile.step, "splits": splits, "stages": tile.stages}
    reason = f"{rows} rows to a KV head, with scores in {scores} and values in {values}"
    return gemm_plan("portable", "attention", sizes, reason, launch, scratch)
