"""From a problem to a launch of `cache_write` or `decode_attention`."""

from dataclasses import dataclass
from typing import Any

import torch

from fewbits._ir import STORAGES
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.attention.arguments import TYPES
from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan
from fewbits._kernels.common.tile_eval import TileProgram
from fewbits._kernels.portable.kv_cache.kernel import cache_write_kernel, decode_attention_kernel
from fewbits._kernels.problems import Plan, Strided, cdiv, next_power_of_2
from fewbits._kernels.problems.fused import GEMV_ROWS, CacheWrite, DecodeAttention, NewTokens
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch, Number, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

THREADS, MOST_SPLITS = 128, 32
TILE_BYTES = 16384  # of keys, and as many of values
JOINED_AT_ONCE = 8192  # elements


@dataclass(frozen=True)
class HeadsConfig(ConstexprStruct):
    heads: int
    kv_heads: int
    padded_heads: int
    padded_kv_heads: int
    size: int
    width: int  # of a tile
    dtype: Any
    norm_offset: float
    rotated: int  # columns
    angles: int  # the columns of the tables
    interleaved: bool


@dataclass(frozen=True)
class DecodeConfig(ConstexprStruct):
    group: int  # the query heads that share a KV head
    padded_group: int
    rows: int  # of a product: the group's, and the new key
    step: int  # the keys in a tile
    parts_at_once: int
    capped: bool
    reads_early: bool
    native: bool
    epilogue: TileProgram


def _pointer(new: NewTokens, slot: int | None) -> Any:
    layout: Any = None if slot is None else new.layouts[slot]
    return layout and Pointer(slot or 0, layout._replace(dtype=torch.uint8) if layout.dtype == torch.bool else layout)


def _arguments(new: NewTokens) -> dict[str, Any]:
    """Those that both kernels take."""
    layouts: Any = new.layouts
    (_, kv_heads, capacity, size), rope = layouts[new.keys].shape, new.rope
    heads = layouts[new.q].shape[1] // size
    config = HeadsConfig(
        heads=heads,
        kv_heads=kv_heads,
        padded_heads=next_power_of_2(heads),
        padded_kv_heads=next_power_of_2(kv_heads),
        size=size,
        width=max(next_power_of_2(size), 16),
        dtype=TYPES[STORAGES[layouts[new.keys].dtype]],
        norm_offset=float(new.norms[0].offset) if new.norms else 0.0,
        rotated=rope.width if rope else 0,
        angles=layouts[rope.cos].shape[2] if rope else 0,
        interleaved=bool(rope and rope.interleaved),
    )
    return {
        "projections": tuple(_pointer(new, slot) for slot in (new.q, new.k, new.v)),
        "row_strides": tuple(layouts[slot].strides[0] for slot in (new.q, new.k, new.v)),
        "gains": tuple(_pointer(new, each.weight) for each in new.norms),
        "eps": tuple(Number(len(layouts) + each.eps) for each in new.norms),
        "tables": (_pointer(new, rope.cos), _pointer(new, rope.sin)) if rope else (),
        "table_strides": tuple(layouts[rope.cos].strides[:2]) if rope else (),
        "keys": _pointer(new, new.keys),
        "values": _pointer(new, new.values),
        "position": _pointer(new, new.position),
        "capacity": capacity,
        "H": config,
    }


def plan_cache_write(problem: CacheWrite, target: Target) -> Plan:
    new, layouts = problem.new, list[Any](problem.new.layouts)
    rows, batch = layouts[new.q].shape[0], layouts[new.keys].shape[0]
    given = _arguments(new) | {"result": _pointer(new, problem.result), "tokens": rows // batch}
    launch = Launch(cache_write_kernel, rows, given, pdl_mode(target), num_warps=2 * THREADS // target.warp_size)
    return Plan("portable", "cache_write", {"tokens": 1}, "a CTA takes a token's heads", launch, launches=(launch,))


def plan_decode_attention(problem: DecodeAttention, target: Target) -> Plan:
    new, layouts = problem.new, list[Any](problem.new.layouts)
    (batch, kv_heads, capacity, size), dtype = layouts[new.keys].shape, layouts[new.keys].dtype
    group, width, items = layouts[new.q].shape[1] // size // kv_heads, max(next_power_of_2(size), 16), batch * kv_heads
    stages = 3 if target.copies_asynchronously else 1
    is_crowded = stages == 1 or items > 2 * target.num_sms  # with half the tile, all CTAs may be resident at once
    step = max(min(TILE_BYTES // (width * dtype.itemsize), 128) >> is_crowded, 16)
    window = min(problem.window or capacity, capacity)
    resident = 1 if batch <= GEMV_ROWS else 2  # CTAs on an SM. One leaves room for the GEMV that follows
    # The hand-over of parts is tested on NVIDIA's memory model.
    splits = (
        1
        if target.vendor == "hip"
        else max(min(resident * target.num_sms // items, cdiv(window, step) + 1, MOST_SPLITS), 1)
    )
    padded_group = next_power_of_2(group)
    scratch = Strided((items * splits * padded_group * (width + 4),), (1,), torch.float32, True)
    early = new.keys, new.values, new.position, problem.mask, *(each.weight for each in new.norms)
    arguments = GemmArguments(problem.result, target)
    config = DecodeConfig(
        group=group,
        padded_group=padded_group,
        rows=max(next_power_of_2(group + 1), 16),
        step=step,
        parts_at_once=min(max(JOINED_AT_ONCE // (padded_group * width), 1), 16),
        capped=problem.capped,
        reads_early=problem.steady,
        native=target.converts_fp8,
        epilogue=arguments.tile_program(problem.result.epilogue, problem.result.shape),
    )
    given = arguments.common(1, scratch) | _arguments(new)
    given |= {name: _pointer(new, getattr(problem, name)) for name in ("mask", "sinks", "tickets")}
    given |= {"score_numbers": given["numbers"][:2], "window": window, "splits": splits, "C": config}
    options = evaluator.options(target) | {"num_warps": THREADS // target.warp_size, "num_stages": stages}
    launch = Launch(decode_attention_kernel, items * splits, given, pdl_mode(target), **options)
    launch = launch.reading_early(frozenset([slot for slot in early if slot is not None and problem.steady]))
    reason = f"{splits} CTAs share the keys of each of {items} KV heads"
    return gemm_plan("portable", "decode_attention", {"keys": step, "splits": splits}, reason, launch, scratch)
