"""The list of a pass's work, which a launch of its own writes from the requests' lengths.

An item is a tile of rows, or one part of a tile whose keys are split because it is too much of the whole. The requests
with the longest items come first. Within one, the heads go in sections whose keys stay in L2, and later rows first.
"""

from collections import namedtuple

import triton
import triton.language as tl

from fewbits._kernels.common.attention import flash, join
from fewbits._kernels.common.attention.join import RECORD
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.runtime.pdl import pdl_wait

AT_ONCE = tl.constexpr(256)  # requests, or items
# The keys that are worth a part: while CTAs would be idle, and to even out those that are busy.
LEAST_KEYS, LEAST_KEYS_WHEN_BUSY = tl.constexpr(256), tl.constexpr(4096)
Item = namedtuple("Item", "block tiles part")
Load = namedtuple("Load", "tiles keys")  # a request's, with the keys of an average tile


@triton.jit
def count_items(own):
    """The count takes the place of one item, with room for a kernel's counter behind it."""
    return tl.load(own.items)


@triton.jit
def item_at(own, index, sizes, C: tl.constexpr):
    batch, kv_head, first_row, first_query, queries, keys, split, part = join.load_words(
        own.items + (index + 1) * RECORD
    )
    block = flash.request_block(batch, kv_head, first_row, flash.Request(first_query, queries, keys), sizes, C)
    return Item(block, flash.share_of(flash.key_tiles(block, index * 0, C), split >> 16, split & 0xFFFF), part)


@triton.jit
def tile_in_sections(tile, down, heads, section):
    """The head and the place down its rows of one of `heads * down` tiles."""
    first, within = tile // (section * down) * section, tile % (section * down)
    count = tl.maximum(tl.minimum(section, heads - first), 1)
    return first + within % count, down - 1 - within // count


@triton.jit
def load_of(own, request, sizes, C: tl.constexpr):
    tiles = tl.where(join.takes(own, request, C), tl.cdiv(request.queries * C.group, C.rows) * sizes.kv_heads, 0)
    keys = request.keys - request.queries // 2 if C.causal else request.keys
    return Load(tiles, tl.maximum(tl.minimum(keys, sizes.window) if C.windowed else keys, C.step))


@triton.jit
def splits_of(load, parts_per_key):
    """Rounding down keeps the parts of all requests within the pass's room, which is two for each CTA."""
    fair = (load.keys.to(tl.float32) * parts_per_key).to(tl.int32)
    idle, busy = tl.minimum(fair // 2, load.keys // LEAST_KEYS), tl.minimum(fair, load.keys // LEAST_KEYS_WHEN_BUSY)
    return tl.maximum(tl.maximum(idle, busy), 1)


@triton.jit(do_not_specialize=["cached_keys"])
def schedule_kernel(
    pointers, strides, numbers, extents, scratch, bounds, cached_keys, C: tl.constexpr, PDL: tl.constexpr
):
    """A CTA finds the place of one request's items, and writes them. The first also ends the lists."""
    arguments, sizes, own = (
        KernelArgs(pointers, strides, numbers),
        flash.sizes_of(extents),
        join.pass_of(scratch, bounds),
    )
    pdl_wait(PDL)
    index, lanes = tl.program_id(0), tl.arange(0, AT_ONCE)
    request = flash.request_at(arguments, index, sizes, C)
    load = load_of(own, request, sizes, C)
    if (load.tiles > 0) | (index == 0):
        work = tl.zeros((AT_ONCE,), tl.float32)
        for first in range(0, sizes.batch, AT_ONCE):
            others = load_of(own, flash.request_at(arguments, first + lanes, sizes, C), sizes, C)
            work += others.tiles.to(tl.float32) * others.keys.to(tl.float32)
        parts_per_key = (own.num_parts + 0.25) / tl.maximum(tl.sum(work), 1.0)
        splits = splits_of(load, parts_per_key)
        # Items are counted in the upper half of an integer, and parts in the lower.
        earlier, every = tl.zeros((AT_ONCE,), tl.int64), tl.zeros((AT_ONCE,), tl.int64)
        for first in range(0, sizes.batch, AT_ONCE):
            others = load_of(own, flash.request_at(arguments, first + lanes, sizes, C), sizes, C)
            theirs = splits_of(others, parts_per_key)
            items = (others.tiles * theirs).to(tl.int64)
            counts, longer = (items << 32) + tl.where(theirs > 1, items, 0), others.keys // theirs - load.keys // splits
            earlier += tl.where((longer > 0) | ((longer == 0) & (first + lanes < index)), counts, 0)
            every += counts
        before = tl.sum(earlier)
        first_item, first_part = (before >> 32).to(tl.int32), before.to(tl.int32)
        section = tl.minimum(tl.maximum(cached_keys // load.keys, 1), sizes.kv_heads)
        down, zeros = tl.maximum(load.tiles // sizes.kv_heads, 1), lanes * 0
        for first in range(0, load.tiles * splits, AT_ONCE):
            item = first + lanes
            head, place = tile_in_sections(item // splits, down, sizes.kv_heads, section)
            split, part = item % splits, tl.where(splits > 1, first_part + item, -1)
            # Requests that overlap can have more items than there is room for.
            real = (item < load.tiles * splits) & (first_item >= 0) & (item < own.most_items - first_item)
            whose = (zeros + index, head, place * C.rows, zeros + request.first_query, zeros + request.queries)
            words = whose + (zeros + request.keys, splits + (split << 16), part)  # noqa: RUF005
            join.store_words(own.items + (first_item + item + 1) * RECORD, words, real)
            block = flash.request_block(index, head, place * C.rows, request, sizes, C)
            start = own.first_part + (part - split) * C.rows
            record = join.record_of(block, start, start, C.rows, split, splits, C)
            join.store_words(own.records + part * RECORD, record, (item < load.tiles * splits) & (part >= 0))
        if index == 0:
            total = tl.sum(every)
            tl.store(own.items, tl.minimum(total >> 32, own.most_items).to(tl.int32))
            for first in range(total.to(tl.int32), own.num_parts, AT_ONCE):
                tl.store(own.records + (first + lanes + 1) * RECORD - 1, zeros, first + lanes < own.num_parts)
