"""From a problem to launches of the Hopper attention kernels."""

import math
from typing import Any, NamedTuple

import torch

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.attention.arguments import (
    FP8,
    common_arguments,
    dot_storages,
    is_dense,
    tail_of,
    tiles_of,
    width_of,
)
from fewbits._kernels.common.attention.join import RECORD, Pass
from fewbits._kernels.common.attention.passes import PassKernel, cached_keys, needed_passes, plan_passes
from fewbits._kernels.common.gemm.arguments import gemm_plan
from fewbits._kernels.gluon import TensorDescriptor, gl
from fewbits._kernels.hopper.attention.decode import paged_decode_kernel
from fewbits._kernels.hopper.attention.gather import Gather
from fewbits._kernels.hopper.attention.latent import latent_attention_kernel
from fewbits._kernels.hopper.attention.prefill import prefill_attention_kernel
from fewbits._kernels.hopper.attention.producers import Prefill
from fewbits._kernels.hopper.attention.stream import KEY_UNIT
from fewbits._kernels.problems import Plan, Strided, cdiv
from fewbits._kernels.problems.attention import LARGEST_VALUE, SCRATCH_SLOT, SLOTS, Attention, Heads
from fewbits._kernels.runtime.launch import Launch, Opaque, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

DECODE_ROWS, LATENT_ROWS, PREFILL_ROWS = 16, 64, 128
LEAST_BOX = 16  # keys
MANY_TILES = 32  # of decoding, from which a third CTA on each SM pays
RESERVED = 1024  # bytes of an SM's shared memory, for each CTA
SMALL_ITEMS = 1500  # bytes of barriers, and for moving the rows' factors between threads


class StreamedTile(NamedTuple):
    rows: int
    step: int
    stages: int
    warps: int
    registers: int  # of a thread, when it starts
    resident: int  # the CTAs on an SM
    team: int
    gap: int


def unsupported_reason(problem: Attention, target: Target) -> str | None:
    """Why the Hopper kernels are not to take a problem, if they are not."""
    k, v = problem.k, problem.v
    if target.batch_invariant:
        return "the Hopper kernels' tiles move with the number of keys"
    if "f32" in dot_storages(problem, target):
        return "their matrix instructions have no float32"
    if not problem.table:
        if problem.q.shape[2] * problem.gqa_group <= PREFILL_ROWS // 2:
            return "few queries need flash-decoding, which splits their keys"
        return _why_no_prefill(problem, target)
    if _most_streamed_steps(problem) >= 1 << 31:
        return "the steps of all tiles must be counted in 31 bits"
    if not (is_dense(k) and is_dense(v)):
        return "each token of k and v must be dense, and whole runs of 16 aligned bytes"
    if k.data.layout.dtype.itemsize != v.data.layout.dtype.itemsize:
        return "keys and values differ in their bits"
    if any(each.scale and each.scale.storage != "f32" for each in (k, v)):
        return "scales that are not float32 cannot be copied one by one"
    if _is_latent(problem):
        return None
    if tail_of(k):
        return "keys of more than 512 must hold their values"
    return _why_no_prefill(problem, target) if needed_passes(problem, _decode_rows(problem))[1] else None


def _decode_rows(problem: Attention) -> int:
    """Speculative decoding has a few queries in every request, and a taller tile then reads their keys once."""
    typical = problem.q.shape[2] // problem.batch * problem.gqa_group
    is_narrow = max(width_of(problem.k), width_of(problem.v)) <= 128
    return DECODE_ROWS * (2 if DECODE_ROWS < typical <= 2 * DECODE_ROWS and is_narrow else 1)


def _most_streamed_steps(problem: Attention) -> int:
    """The pass for few rows has at most two tiles for each request and head, on average."""
    tiles = tiles_of(problem, LATENT_ROWS) if problem.latent else 0
    tiles += problem.batch * problem.k.shape[1] * 2
    return tiles * (cdiv(problem.most_keys, 32) + 4)


def _is_latent(problem: Attention) -> bool:
    return problem.latent and bool(tail_of(problem.k)) and problem.v.shape[3] == LARGEST_VALUE


def _why_no_prefill(problem: Attention, target: Target) -> str | None:
    if max(problem.k.shape[3], problem.v.shape[3]) > 256:
        return "a warpgroup's registers hold heads of at most 256"
    if problem.mask and any(problem.mask.strides[1:3]):
        return "the mask differs between queries or heads"
    if not all(each.data.is_aligned(3) and not _is_expanded(each) for each in (problem.k, problem.v)):
        return "TMA needs each token of k and v dense, and on a 16-byte boundary of its own"
    if problem.table and problem.k.shape[2] % LEAST_BOX:
        return f"TMA needs pages of a multiple of {LEAST_BOX} tokens"
    return None if _prefill_tile(problem, target) else "the dequantized tiles do not fit shared memory"


def _is_expanded(heads: Heads) -> bool:
    return any(size > 1 and not stride for size, stride in zip(heads.shape, heads.data.strides, strict=True))


def _prefill_dots(problem: Attention, target: Target) -> tuple[str, str, str]:
    """A bf16 query is the sum of two in FP8, whose products take no longer than one in 16 bits."""
    (q, k, v), stored = dot_storages(problem, target), [each.data.storage for each in (problem.q, problem.k, problem.v)]
    if width_of(problem.k) > 128 and q in FP8:  # longer sums would have to be joined in float32
        q = k = "f16"
    elif width_of(problem.k) <= 128 and stored[0] == "bf16" and stored[1] in FP8:
        q, k = "e4m3", stored[1]
    if problem.has_token_scales(problem.v):  # they are folded into the values, which then need the range
        return q, k, "bf16"
    in_fp8 = q in FP8 and all(each in FP8 for each in stored) and width_of(problem.v) == 128
    return q, k, stored[2] if in_fp8 else v


def _prefill_tile(problem: Attention, target: Target) -> tuple[int, int] | None:
    """The most keys, and then stages, for which registers and shared memory suffice."""
    dots, k, v = _prefill_dots(problem, target), width_of(problem.k), width_of(problem.v)
    key = k * (1 if dots[1] in FP8 else 2) + v * (1 if dots[2] in FP8 else 2)  # its bytes in a stage
    key += 4 * (problem.has_token_scales(problem.k) + (problem.mask is not None))
    stored = 2 * k * (dots[1] != problem.k.data.storage) + 2 * v * bool(problem.v.scale) + 4  # and in the converter's
    is_narrow = dots[0] in FP8 and problem.q.scale
    room = target.shared_memory - SMALL_ITEMS - PREFILL_ROWS * width_of(problem.q) * (1 if is_narrow else 2)
    for step, stages in ((128, 3 if dots[1] in FP8 or problem.table else 2), (128, 2), (64, 2)):
        if step * (stages * key + stored) <= room and step * v <= 16384:
            return step, stages
    return None


def _descriptor(slot: int, heads: Heads, dot: str, box: int) -> TensorDescriptor:
    data, size = heads.data, heads.data.layout.dtype.itemsize
    columns = min(width_of(heads), 128 // size)
    base = Pointer(slot, data.layout) if dot == data.storage else stored_pointer(slot, data)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=columns * size, element_bitwidth=8 * size, rank=4)
    strides = [stride or 16 for stride in data.strides]  # an axis of 1 may have any, so it gets one that TMA accepts
    return TensorDescriptor(base, list(heads.shape), strides, [1, 1, box, columns], layout)


def _prefill_pass(problem: Attention, target: Target) -> PassKernel:
    dots, tile = _prefill_dots(problem, target), _prefill_tile(problem, target)
    assert tile
    step, stages = tile
    box = math.gcd(problem.k.shape[2], step) if problem.table else step
    if dots[1] != problem.k.data.storage or problem.has_token_scales(problem.v):
        warps = 4
    else:
        warps = 2 if problem.has_token_scales(problem.k) or problem.v.scale or problem.mask else 0
    pdl = pdl_mode(target, followed_by_ours=bool(problem.table))
    given = common_arguments(problem._replace(latent=False), target, dots, PREFILL_ROWS, step) | {
        "k": _descriptor(SLOTS.k, problem.k, dots[1], box),
        "v": _descriptor(SLOTS.v, problem.v, dots[2], box),
        "section": min(max(cached_keys(problem) // problem.most_keys, 1), problem.batch * problem.k.shape[1]),
        "P": Prefill(stages, box, bool(problem.v.scale), warps, pdl),
    }
    # Every warp starts with `maxnreg` registers. The producers then give their own to the consumers.
    options = {"num_warps": 4, "maxnreg": 128 if warps == 4 else 168}
    num_ctas = target.num_sms if problem.table else min(target.num_sms, tiles_of(problem, PREFILL_ROWS))
    return PassKernel(
        "prefill", prefill_attention_kernel, num_ctas, given, options, PREFILL_ROWS, step, 2 * num_ctas, True
    )


def _streamed_pass(name: str, kernel: Any, problem: Attention, target: Target, tile: StreamedTile) -> PassKernel:
    """Of a kernel that finds its own work, and gathers its pages by `cp.async`."""
    k, v, size = problem.k, problem.v, problem.k.data.layout.dtype.itemsize
    lanes = min(min(tail_of(k) or width_of(k), width_of(v)) * size // 16, 8)
    gather = Gather(
        heads=k.shape[1],
        teams=tile.resident * target.num_sms // tile.team,
        team=tile.team,
        gap=tile.gap,
        stages=tile.stages,
        tokens=math.gcd(k.shape[2], KEY_UNIT.value, max(tile.step * lanes // (32 * tile.warps), 1)),
        lanes=lanes,
        elements=16 // size,
        k_pitch=k.data.strides[2],
        v_pitch=v.data.strides[2],
    )
    dots = ("bf16" if k.data.storage == "bf16" else "f16",) * 3
    given = common_arguments(problem._replace(latent=_is_latent(problem)), target, dots, tile.rows, tile.step)
    num_ctas = tile.resident * target.num_sms // tile.team * tile.team
    options = {"num_warps": tile.warps, "maxnreg": tile.registers}
    return PassKernel(name, kernel, num_ctas, given | {"G": gather}, options, tile.rows, tile.step, 2 * num_ctas, False)


def _decode_pass(problem: Attention, target: Target, rows: int) -> PassKernel:
    widths = width_of(problem.k) + tail_of(problem.k) + width_of(problem.v) * (not _is_latent(problem))
    key = widths * problem.k.data.layout.dtype.itemsize
    is_narrow = rows * widths <= DECODE_ROWS * 256  # whether three CTAs have registers enough
    if key <= 512:
        # A third CTA hides more of the time between tiles, and leaves more parts to join.
        is_crowded = problem.batch * problem.k.shape[1] >= MANY_TILES and is_narrow
        step, warps, resident = (128 if key <= 256 else 64), 4, 2 + is_crowded
    else:
        step, warps, resident = (64, 8, 1) if key <= 1152 else (32, 4, 1)
    room = (target.shared_memory + RESERVED) // resident - RESERVED - SMALL_ITEMS - 2 * rows * step
    stages, registers = min(room // (step * (key + 8)), 4), 168 if is_narrow else 255
    tile = StreamedTile(rows, step, stages, warps, registers, resident, team=1, gap=1)
    return _streamed_pass("decode", paged_decode_kernel, problem, target, tile)


def _latent_pass(problem: Attention, target: Target) -> PassKernel:
    rows = cdiv(problem.q.shape[2], problem.batch) * problem.gqa_group
    team = min(1 if rows <= LATENT_ROWS else 2 if rows <= 2 * LATENT_ROWS else 4, target.num_sms)
    tile = StreamedTile(LATENT_ROWS, step=64, stages=2, warps=4, registers=168, resident=1, team=team, gap=3)
    return _streamed_pass("latent", latent_attention_kernel, problem, target, tile)


def _plan_paged(problem: Attention, target: Target) -> Plan:
    rows = _decode_rows(problem)
    few, many = needed_passes(problem, rows)
    passes = [_decode_pass(problem, target, rows)] if few else []
    if many:
        passes.append((_latent_pass if _is_latent(problem) else _prefill_pass)(problem, target))
    return plan_passes("hopper", problem, target, passes, f"pages of {problem.k.shape[2]}")


def plan_attention(problem: Attention, target: Target) -> Plan:
    if problem.table:
        return _plan_paged(problem, target)
    own, scratch = _prefill_pass(problem, target), Strided((RECORD.value,), (1,), torch.float32, True)
    bounds = Pass(0, 0, 0, 0, 0, 0, 0, most_items=tiles_of(problem, own.rows))
    given = own.arguments | {"scratch": Pointer(SCRATCH_SLOT, scratch), "bounds": Opaque(bounds)}
    launch = Launch(own.kernel, own.num_ctas, given, pdl_mode(target), **own.options, **evaluator.options(target))
    scores, _, values = _prefill_dots(problem, target)
    reason = f"many queries, with scores in {scores} and values in {values}"
    return gemm_plan("hopper", "attention", {"rows": own.rows, "keys": own.step}, reason, launch, scratch)
