"""The host side that the GPU attention kernels share: the types that they multiply in, and their arguments."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from fewbits._kernels.common.codecs import check_storage
from fewbits._kernels.problems import Access, cdiv, next_power_of_2
from fewbits._kernels.problems.attention import (
    CAP_SLOT,
    FACTOR_SLOT,
    LARGEST_KEY,
    LARGEST_VALUE,
    LSE_SLOT,
    RESULT_SLOT,
    SLOTS,
    Attention,
    Heads,
)
from fewbits._kernels.runtime.launch import ConstexprStruct, Number, Opaque, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

TYPES = {"f32": tl.float32, "f16": tl.float16, "bf16": tl.bfloat16, "e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
FP8 = ("e4m3", "e5m2")


@dataclass(frozen=True)
class HeadsView(ConstexprStruct):
    """How a kernel reaches into a tensor of [batch, heads, tokens, columns]. A block of elements shares an address."""

    index: int  # among the pointers
    storage: str
    batch_block: int
    head_block: int
    token_block: int  # 0 in a mask that all queries share
    dense_axis: int  # along which neighbours are neighbours in memory: 3, 2 for scales of keys and values, or -1
    run: int  # the unit of the other strides: 16 bytes if each run along that axis is so aligned, or 1


@dataclass(frozen=True)
class HeadsOperand(ConstexprStruct):
    data: HeadsView
    scale: HeadsView | None
    size: int
    width: int  # of a tile, which is filled with zeros
    tail: int  # the width of a second tile, for the columns that MLA's keys have beyond its values
    dot: Any  # the type that it is multiplied in
    dequantized: bool  # whether that is not how it is stored
    token_scales: bool


@dataclass(frozen=True)
class AttentionConfig(ConstexprStruct):
    q: HeadsOperand
    k: HeadsOperand
    v: HeadsOperand
    mask: HeadsView | None
    lengths: HeadsView | None
    sinks: HeadsView | None
    query_lengths: HeadsView | None
    table: HeadsView | None
    starts: HeadsView | None
    result: HeadsView
    lse: HeadsView | None
    page: int  # its tokens, or 0 without a table
    latent: bool
    group: int  # the query heads that share a KV head, in GQA
    rows: int  # of a tile. A row is a query in one head of the group
    step: int  # the keys in a tile
    causal: bool
    windowed: bool
    capped: bool
    adds: bool  # whether the mask is added
    natural: bool  # whether scores are kept in natural units, and not in powers of two
    native: bool  # see `codecs`
    pdl: str


def dot_storages(problem: Attention, target: Target) -> tuple[str, str, str]:
    """The types in which q, k and v are multiplied. Weights are rounded to that of v.

    Quantized keys and values become f16, which is the quickest, and bf16 queries are scaled into its range for them.
    """
    q, k, v = (each.data.storage for each in (problem.q, problem.k, problem.v))
    wide = "f32" in (q, k, v) or ("bf16" in (k, v) and not target.multiplies_bf16)
    scores, values = ("f32" if wide else "bf16" if each == "bf16" else "f16" for each in (k, v))
    if q in FP8 and k in FP8 and (target.multiplies_fp8 if q == k else target.mixes_fp8):
        return q, k, values
    return scores, scores, values


def width_of(heads: Heads) -> int:
    return min(max(next_power_of_2(heads.shape[3]), 32), LARGEST_VALUE)


def tail_of(heads: Heads) -> int:
    return LARGEST_KEY - LARGEST_VALUE if heads.shape[3] > LARGEST_VALUE else 0


def is_dense(heads: Heads) -> bool:
    """Whether each token can be copied 16 bytes at a time."""
    return heads.data.is_aligned(3) and heads.shape[3] * heads.data.layout.dtype.itemsize % 16 == 0


def tiles_of(problem: Attention, rows: int) -> int:
    """With pages, the most that there can be."""
    (batch, _, queries, _), heads = problem.q.shape, problem.k.shape[1]
    packed = queries * problem.gqa_group + (min(problem.batch, queries) - 1) * (rows - 1) * bool(problem.table)
    if max(packed, batch * heads * cdiv(packed, rows)) >= 1 << 30:
        raise ValueError(
            f"q has shape {problem.q.shape}; it must have fewer than 2^30 tiles, and queries to a key head"
        )
    return batch * heads * cdiv(packed, rows)


def common_arguments(problem: Attention, target: Target, dots: tuple[str, ...], rows: int, step: int) -> dict[str, Any]:
    pointers: list[Pointer] = []
    strides: list[int] = []

    def view(slot: int, access: Access | None, first_axis: int = 0) -> Any:
        if access is None:
            return None
        check_storage(access.storage)
        *outer, inner = ([0] * first_axis + [*access.strides, 0, 0, 0])[:4]
        blocks = [1] * first_axis + [*access.blocks, 1, 1]
        batch, head, token = (block if stride else 1 for block, stride in zip(blocks, outer, strict=False))
        if slot == SLOTS.mask and not outer[2]:
            token = 0
        axis = 3 if inner == 1 else 2 if slot in (SLOTS.k_scale, SLOTS.v_scale) and outer[2] == token == 1 else -1
        run = 16 // access.layout.dtype.itemsize if axis > 0 and access.is_aligned(axis) else 1
        pointers.append(stored_pointer(slot, access))
        strides.extend([*(each // run for each in outer), inner])
        return HeadsView(len(pointers) - 1, access.storage, batch, head, token, axis, run)

    def operand(data: int, scale: int, heads: Heads, dot: str) -> HeadsOperand:
        views = view(data, heads.data), view(scale, heads.scale)
        dequantized = dot != heads.data.storage
        sizes = heads.shape[3], width_of(heads), tail_of(heads)
        return HeadsOperand(*views, *sizes, TYPES[dot], dequantized, problem.has_token_scales(heads))

    adds = problem.mask is not None and problem.mask.storage != "bool"
    config = AttentionConfig(
        q=operand(SLOTS.q, SLOTS.q_scale, problem.q, dots[0]),
        k=operand(SLOTS.k, SLOTS.k_scale, problem.k, dots[1]),
        v=operand(SLOTS.v, SLOTS.v_scale, problem.v, dots[2]),
        mask=view(SLOTS.mask, problem.mask),
        lengths=view(SLOTS.lengths, problem.lengths),
        sinks=view(SLOTS.sinks, problem.sinks, first_axis=1),
        query_lengths=view(SLOTS.query_lengths, problem.query_lengths),
        table=view(SLOTS.table, problem.table),
        starts=view(SLOTS.starts, problem.starts),
        result=view(RESULT_SLOT, problem.result),
        lse=view(LSE_SLOT, problem.lse),
        page=problem.k.shape[2] if problem.table else 0,
        latent=problem.latent,
        group=problem.gqa_group,
        rows=rows,
        step=step,
        causal=problem.causal,
        windowed=problem.window > 0,
        capped=problem.capped,
        adds=adds,
        natural=adds or problem.capped,
        native=target.converts_fp8,
        pdl=pdl_mode(target),
    )
    (pages, heads, _, _), queries = problem.k.shape, problem.q.shape[2]
    return {
        "pointers": tuple(pointers),
        "strides": Opaque(strides),
        "numbers": (Number(FACTOR_SLOT), Number(CAP_SLOT)),
        "extents": Opaque((problem.batch, heads, queries, problem.most_keys, problem.window, pages)),
        "C": config,
    }
