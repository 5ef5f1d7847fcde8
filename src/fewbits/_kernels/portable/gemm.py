"""GEMM for any strides: out = (x * x_scale) @ (w * w_scale).T + bias, where either operand may be plain.

Each step along K lies inside one scale block. Its product starts from zero and is scaled into an fp32
accumulator, because FP8 instructions accumulate more narrowly. A target with no FP8 instruction decodes
its tiles in registers, as does a product with one plain operand.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fewbits._kernels.axes import Matrix, matrix
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.shared import split_k
from fewbits._kernels.shared.codecs import decode_fp8, narrow, widen
from fewbits._kernels.shared.gemm import UNSPECIALIZED, W, X, common_arguments, gemm_plan, rows_per_scale, shares_scale
from fewbits._kernels.shared.launch import Constants, Launch, Pointer, as_bytes
from fewbits._kernels.shared.pdl import await_producer, pdl_mode
from fewbits._kernels.shared.split_k import add_parts, is_last, open_counter
from fewbits._kernels.shared.target import Target
from fewbits._kernels.shared.tiles import scale_pointers, split_steps, tile_position

_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Side(Constants):
    """An operand's part in a tile."""

    rows: int
    element: str | None
    encoded: bool  # whether it is loaded as bytes and decoded
    shares_scale: bool
    rows_per_scale: int
    steps_per_scale: int  # 0 if its scales are the same along K, or it has none


@triton.jit
def load_tile(pointers, mask, SIDE: tl.constexpr, DOT: tl.constexpr, CONVERTS_FP8: tl.constexpr):
    tile = tl.load(pointers, mask, other=0.0)
    if SIDE.encoded:
        return decode_fp8(tile, SIDE.element, CONVERTS_FP8).to(DOT)
    elif tl.float32 == DOT:
        return widen(tile)
    else:
        return tile


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gemm_kernel(
    x, w, x_scale, w_scale, bias, out, scratch, M, N, K, split_bits, x_row, x_k, w_row, w_k,
    x_scale_row, x_scale_k, w_scale_row, w_scale_k, bias_stride, out_row, out_column,
    XS: tl.constexpr, WS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr, DOT: tl.constexpr,
    CONVERTS_FP8: tl.constexpr, MAY_SPLIT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    PART_SIZE: tl.constexpr = XS.rows * WS.rows
    item = tl.program_id(0)
    tile = item >> split_bits
    # Sizes may come within a tile of 2^31, so nothing is added to them in 32 bits.
    i, j = tile_position(tile, ((M - 1) // XS.rows + 1).to(tl.int32), tl.cast((N - 1) // WS.rows + 1, tl.int32))
    first, last = split_steps(item, split_bits, tl.cast((K - 1) // STEP + 1, tl.int32))
    await_producer(PDL)
    if MAY_SPLIT:
        counter = open_counter(scratch, tile, tl.num_programs(0), split_bits, PART_SIZE)
    m0, n0 = i.to(tl.int64) * XS.rows, j.to(tl.int64) * WS.rows
    m, n = m0 + tl.arange(0, XS.rows), n0 + tl.arange(0, WS.rows)
    k = tl.arange(0, STEP)
    k0 = first.to(tl.int64) * STEP
    x += m[:, None] * x_row + (k0 + k)[None, :] * x_k
    w += n[None, :] * w_row + (k0 + k)[:, None] * w_k
    if x_scale is not None:
        x_scale = scale_pointers(x_scale, m0 if XS.shares_scale else m, M, x_scale_row, XS.rows_per_scale)
    if w_scale is not None:
        w_scale = scale_pointers(w_scale, n0 if WS.shares_scale else n, N, w_scale_row, WS.rows_per_scale)

    acc = tl.zeros((XS.rows, WS.rows), tl.float32)
    # num_stages on the loop, not on the launch, also pipelines the loads of the scales.
    for step in tl.range(first, last, num_stages=STAGES):
        inside = k < tl.minimum(K - tl.cast(step, tl.int64) * STEP, STEP).to(tl.int32)
        x_tile = load_tile(x, (m < M)[:, None] & inside[None, :], XS, DOT, CONVERTS_FP8)
        w_tile = load_tile(w, (n < N)[None, :] & inside[:, None], WS, DOT, CONVERTS_FP8)
        scale = tl.full((1, 1), 1.0, tl.float32)
        if XS.steps_per_scale > 0:
            by_row = tl.load(x_scale + tl.cast(step // XS.steps_per_scale, tl.int64) * x_scale_k)
            scale = scale * (by_row if XS.shares_scale else by_row[:, None])
        if WS.steps_per_scale > 0:
            by_column = tl.load(w_scale + tl.cast(step // WS.steps_per_scale, tl.int64) * w_scale_k)
            scale = scale * (by_column if WS.shares_scale else by_column[None, :])
        # As `acc + dot`, this would be rewritten to accumulate inside the instruction.
        acc = tl.fma(tl.dot(x_tile, w_tile, input_precision="ieee"), scale, acc)
        x += STEP * tl.cast(x_k, tl.int64)
        w += STEP * tl.cast(w_k, tl.int64)

    mask = (m < M)[:, None] & (n < N)[None, :]
    if MAY_SPLIT and split_bits > 0:
        within = tl.arange(0, XS.rows)[:, None] * WS.rows + tl.arange(0, WS.rows)[None, :]
        parts = scratch + (tile << split_bits) * PART_SIZE + within
        if not is_last(acc, parts, counter, item, split_bits, PART_SIZE):
            return
        acc = add_parts(acc, parts, item, split_bits, PART_SIZE)
    scale = tl.full((1, 1), 1.0, tl.float32)  # one factor, since a huge scale may meet a tiny one
    if x_scale is not None and XS.steps_per_scale == 0:
        scale = scale * (tl.load(x_scale) if XS.shares_scale else tl.load(x_scale)[:, None])
    if w_scale is not None and WS.steps_per_scale == 0:
        scale = scale * (tl.load(w_scale) if WS.shares_scale else tl.load(w_scale)[None, :])
    acc *= scale
    if bias is not None:
        acc += widen(tl.load(bias + n * bias_stride, n < N))[None, :]
    tl.store(out + m[:, None] * out_row + n[None, :] * out_column, narrow(acc, out.dtype.element_ty), mask)


def plan_gemm(problem: Gemm, target: Target) -> Plan:
    x, w = matrix(*problem.x), matrix(*problem.w)
    dot = _dot_dtype(problem, target)
    x_rows, w_rows, warps = _tile(x.rows, dot)
    step = math.gcd(128 // dot.itemsize, *(side.k_block for side in (x, w) if side.scaled_along_k))
    stage_bytes = (x_rows + w_rows) * (step * dot.itemsize + 4)
    stages = min(target.shared_memory // stage_bytes, 2 if target.vendor == "hip" else 6 if x_rows == 16 else 4)
    tiles = triton.cdiv(x.rows, x_rows) * triton.cdiv(w.rows, w_rows)
    may_split = x_rows < 128 and target.vendor != "hip"  # the hand-over of parts is tested on NVIDIA's memory model
    splits = _splits(tiles, x.depth, target) if may_split else 1
    scratch = split_k.scratch_layout(tiles, splits, x_rows * w_rows)
    arguments = common_arguments(problem, x, w, splits, scratch) | {
        "K": x.depth,
        "MAY_SPLIT": may_split,
        "STEP": step,
        "STAGES": stages,
        "DOT": _TRITON_TYPES.get(dot),
        "CONVERTS_FP8": target.converts_fp8,
    }
    for name, slot, operand, side, rows in (("x", X, problem.x, x, x_rows), ("w", W, problem.w, w, w_rows)):
        element = operand.format.element if operand.format else None
        encoded = element is not None and dot.itemsize > 1
        arguments |= {
            name: Pointer(slot, as_bytes(operand.data) if encoded else operand.data),
            f"{name}_row": side.row_stride,
            f"{name}_k": side.k_stride,
            f"{name.upper()}S": Side(
                rows, element, encoded, shares_scale(side, rows), rows_per_scale(side), _steps_per_scale(side, step)
            ),
        }
    launch = Launch(gemm_kernel, tiles * splits, arguments, pdl_mode(target), num_warps=warps, num_stages=stages)
    sizes = {"m": x_rows, "n": w_rows, "k": step, "splits": splits, "stages": stages}
    instruction = "FP8" if dot.itemsize == 1 else str(dot).removeprefix("torch.")
    return gemm_plan("portable", "gemm", sizes, f"{x.rows} rows, multiplied in {instruction}", launch, scratch)


def _dot_dtype(problem: Gemm, target: Target) -> torch.dtype:
    """The type that the matrix instruction takes. It holds both operands exactly."""
    plain = [operand.data.dtype for operand in (problem.x, problem.w) if operand.format is None]
    if not plain:
        # For AMD, Triton 3.6 cannot compile a product of e4m3 and e5m2.
        mixed = problem.x.data.dtype != problem.w.data.dtype and target.vendor == "hip"
        return problem.x.data.dtype if target.multiplies_fp8 and not mixed else torch.float16
    return torch.float32 if plain[0] == torch.bfloat16 and not target.multiplies_bf16 else plain[0]


def _tile(rows: int, dot: torch.dtype) -> tuple[int, int, int]:
    """The rows of x and of w in a tile, and its warps."""
    if rows <= 16:
        return 16, 64, 4
    return (64, 64, 4) if rows <= 256 or dot == torch.float32 else (128, 128, 8)


def _splits(tiles: int, depth: int, target: Target) -> int:
    """Enough to give every processor a program, while each still has 1024 of K."""
    return 1 << max(1, min(target.processors // tiles, depth // 1024, split_k.MAX_SPLITS)).bit_length() - 1


def _steps_per_scale(side: Matrix, step: int) -> int:
    return side.k_block // step if side.scaled_along_k else 0
