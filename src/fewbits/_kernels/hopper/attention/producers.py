"""The prefill kernel's producers. One warp draws the work and starts TMA, and a converter prepares what arrives.

What lies past the last key may be NaN, so it is never read. Without pages, tiles are counted back from the last key,
and TMA gives zeros before the first. With pages, the one box that holds the last key is moved back to end with it.
"""

from collections import namedtuple
from dataclasses import dataclass
from typing import Any, NamedTuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash, join, schedule
from fewbits._kernels.common.codecs import as_f16
from fewbits._kernels.gluon import gl, jit, mbarrier
from fewbits._kernels.gluon.inline_ptx import prefetch_to_l2
from fewbits._kernels.hopper.attention.tiles import Ring, at_step, await_empty, await_full, release, stage_of
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.pdl import pdl_wait

SLICE = gl.constexpr(32)  # the keys that are converted at once, to spare the converter's registers
KeyVectors = namedtuple("KeyVectors", "k_scales mask v_scales")
# Two neighbouring columns of four keys become a word for each column.
_TRANSPOSE = gl.constexpr("""{ .reg .b32 a, b; mov.b32 a, {$2, $3}; mov.b32 b, {$4, $5};
    prmt.b32 $0, a, b, 0x6420; prmt.b32 $1, a, b, 0x7531; }""")


@dataclass(frozen=True)
class Prefill(ConstexprStruct):
    stages: int
    box: int  # the keys of one TMA copy
    converts_v: bool  # whether values are dequantized, or transposed
    converter_warps: int  # or 0
    pdl: str


class Work(NamedTuple):
    arguments: Any
    own: join.Pass
    sizes: flash.AttentionSizes
    section: Any  # without pages, the heads whose keys stay in L2 together


class Pipelines(NamedTuple):
    k: Ring  # as they are multiplied
    v: Ring
    stored_k: Ring  # as they arrive, which may be the same
    stored_v: Ring
    vectors: KeyVectors  # which travel with the keys' stage
    mailbox: Ring  # of the numbers of items


class Walk(NamedTuple):
    """An item's tiles of keys are taken from the last."""

    block: flash.QueryBlock
    part: Any
    top: Any  # the first key of the last tile
    steps: Any
    whole_start: Any  # the range of the steps that need no mask
    whole_end: Any


@jit
def count_items(work, C: gl.constexpr):
    return schedule.count_items(work.own) if C.page else work.own.most_items


@jit
def walk_of(work, index, C: gl.constexpr):
    if C.page:
        block, tiles, part = schedule.item_at(work.own, index, work.sizes, C)
        shift = 0
    else:
        down, heads = gl.cdiv(work.sizes.queries * C.group, C.rows), work.sizes.batch * work.sizes.kv_heads
        head, place = schedule.tile_in_sections(index, down, heads, work.section)
        block, part = flash.query_block(work.arguments, head, place * C.rows, work.sizes, C), gl.to_tensor(-1)
        shift = -block.num_keys & C.step - 1
        tiles = flash.key_tiles(block, shift, C)
    first, whole_first, whole_last, last = tiles
    return Walk(block, part, (last - 1) * C.step - shift, last - first, last - whole_last, last - whole_first)


@jit
def last_box(block, P: gl.constexpr):
    """Its first key, and how far its keys are moved on."""
    return block.num_keys & -P.box, -block.num_keys & P.box - 1


@jit
def is_visible(block, rows, key, columns, P: gl.constexpr, C: gl.constexpr):
    """Of the columns of a wgmma's tile that starts at `key`."""
    first, last = flash.seen_keys(block, rows, C)
    start, constants = key + (columns & 6), columns & ~6  # so that a score costs a comparison with a constant
    if C.page:
        box, gap = last_box(block, P)
        first, last = first + gl.where(first >= box, gap, 0), last + gl.where(last >= box, gap, 0)
        visible = (constants <= last - start) & ((constants + (start - box)).to(gl.uint32) >= gap)
        return visible & (constants >= first - start) if C.windowed else visible
    elif C.mask is None:
        return (constants <= last - start) & (constants >= first - start)
    else:  # a mask takes the registers that two comparisons need
        return (key + columns - first).to(gl.uint32) < gl.maximum(last + 1 - first, 0).to(gl.uint32)


@jit
def receive_item(mailbox, wave):
    await_full(mailbox, wave)
    index = gl.max(at_step(mailbox.tiles, wave).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    gluon.barrier()
    release(mailbox, wave)
    return index


@jit
def post_item(mailbox, wave, index):
    await_empty(mailbox, wave)
    at_step(mailbox.tiles, wave).store(gl.full((1,), index, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    gluon.barrier()
    mbarrier.arrive(at_step(mailbox.full, wave))


@jit
def box_places(work, block, key, P: gl.constexpr, C: gl.constexpr):
    """TMA gives zeros for a page that does not exist."""
    places = ()
    for first in gl.static_range(0, C.step, P.box):
        if C.page:
            start = key + first
            live = (start < block.num_keys) & (start + P.box > flash.first_seen(block, C))
            token = (start.to(gl.uint32) % C.page).to(gl.int32) + gl.minimum(block.num_keys - start - P.box, 0)
            places += ((flash.page_of(work.arguments, block, start, live, C), token),)
        else:
            places += ((block.batch, key),)
    return places


@jit
def start_loads(descriptor, ring, step, kv_head, places):
    COLUMNS: gl.constexpr = descriptor.block_shape[3]
    BOXES: gl.constexpr = len(places) * ring.tiles.shape[2] // COLUMNS
    SHAPE: gl.constexpr = [ring.tiles.shape[0] * BOXES, 1, 1, descriptor.block_shape[2], COLUMNS]
    boxes, full = gluon.reinterpret(ring.tiles, descriptor.dtype, SHAPE, descriptor.layout), at_step(ring.full, step)
    await_empty(ring, step)
    mbarrier.expect(full, descriptor.block_type.nbytes * BOXES)
    for i in gl.static_range(len(places)):
        for j in gl.static_range(BOXES // len(places)):
            box = boxes.index(stage_of(ring.tiles, step) * BOXES + j * len(places) + i)
            gluon.tma_load(descriptor, [places[i][0], kv_head, places[i][1], j * COLUMNS], full, box)


@jit
def prefetch_queries(work, block, C: gl.constexpr):
    """To L2, since the consumers load them only when they have finished the item before."""
    LINE: gl.constexpr = 128 if C.q.scale is not None else 64  # elements
    heads, queries = flash.row_owners(block, gl.arange(0, C.rows, gl.BlockedLayout([1], [32], [1], [0])), C)
    ptrs = flash.token_ptrs(work.arguments, block.batch, heads, queries, C.q.data)
    for column in gl.static_range(0, C.q.size if C.q.data.dense_axis == 3 else 0, LINE):
        prefetch_to_l2(ptrs + column, True)


@jit
def loader(work, k, v, pipes, P: gl.constexpr, C: gl.constexpr):
    """Every item is followed by one ticket for the next."""
    pdl_wait(P.pdl)
    count, counter = count_items(work, C), work.own.items.to(gl.pointer_type(gl.int64)) + 1
    index, wave, step = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    post_item(pipes.mailbox, wave, index)
    while index < count:
        walk = walk_of(work, index, C)
        if wave > 0:
            prefetch_queries(work, walk.block, C)
        for i in range(walk.steps):
            places = box_places(work, walk.block, walk.top - i * C.step, P, C)
            start_loads(k, pipes.stored_k, step + i, walk.block.kv_head, places)
            start_loads(v, pipes.stored_v, step + i, walk.block.kv_head, places)
        index = count
        if count > gl.num_programs(0):
            if wave == 0:
                open_counter(counter, count)
            ticket = take_ticket(counter, "relaxed")
            if ticket == count - 1:
                close_counter(counter)
            index = gl.num_programs(0) + ticket
        wave, step = wave + 1, step + walk.steps
        post_item(pipes.mailbox, wave, index)


@jit
def key_vectors(work, block, key, P: gl.constexpr, C: gl.constexpr):
    """A place with no key borrows another's."""
    places = key + gl.arange(0, C.step, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if C.page:
        box, gap = last_box(block, P)
        places = gl.where(places < box, places, gl.maximum(places - gap, box))
    keys = gl.maximum(places, flash.first_seen(block, C))
    found, k, mask, v = flash.key_places(work.arguments, block, keys, C), keys, keys, keys
    if C.k.token_scales:
        k = flash.key_scales(work.arguments, block, found, C.k)
    if C.mask is not None:
        mask = gl.load(flash.tile_ptrs(work.arguments, block.batch, key * 0, key * 0, keys, C.mask))
    if C.v.token_scales:
        v = flash.key_scales(work.arguments, block, found, C.v)
    return KeyVectors(k, mask, v)


@jit
def dequantize(stored, tile, scales, X: gl.constexpr, SCALED: gl.constexpr):
    """Exactly, unless it is with their scales."""
    ALONG: gl.constexpr = X.width // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ALONG, ALONG], [gl.num_warps(), 1], [1, 0])
    KEYS: gl.constexpr = 8 * gl.num_warps()
    STEP: gl.constexpr = stored.shape[0]
    codes = stored.slice(0, KEYS).load(LAYOUT)
    for first in gl.static_range(0, STEP, KEYS):
        values = as_f16(codes, X.data.storage, True)
        if SCALED:
            values = (values.to(gl.float32) * scales.slice(first, KEYS).load(gl.SliceLayout(1, LAYOUT))[:, None]).to(
                X.dot
            )
        if first + KEYS < STEP:
            codes = stored.slice(first + KEYS, KEYS).load(LAYOUT)
        tile.slice(first, KEYS).store(values)


@jit
def transpose(stored, tile):
    """FP8 wgmma wants each column's keys side by side. Two warps put them so, in orders that spare all shuffles.

    `ldmatrix` transposes pairs of bytes. So column 2i + j becomes row 64j + i, and of each 16 keys, key 8b + 2t + c
    goes to place 4t + 2b + c.
    """
    KEYS: gl.constexpr = stored.shape[0]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, gl.NVMMADistributedLayout([2, 0], [1, 2], [16, 8]), 2)
    pairs = gluon.reinterpret(stored, gl.uint16, [KEYS, 64], gl.NVMMASharedLayout(128, 16, 2))
    slices = gluon.reinterpret(tile, gl.int32, [KEYS // SLICE, 128, SLICE // 4], gl.NVMMASharedLayout(SLICE, 32, 2))
    for i in gl.static_range(KEYS // SLICE):
        even, odd = gl.split(pairs.slice(i * SLICE, SLICE).load(LAYOUT).reshape(2, 2, 4, 2, 64).permute(4, 0, 2, 1, 3))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        keys = [first, second, third, fourth]
        columns = gl.inline_asm_elementwise(_TRANSPOSE, "=r,=r,h,h,h,h", keys, (gl.int32, gl.int32), True, 1)
        slices.index(i).store(gl.join(columns[0], columns[1]).permute(3, 0, 1, 2).reshape(128, SLICE // 4))


@jit
def hand_over(stored, ring, step):
    gluon.fence_async_shared()  # before wgmma reads what was written, and before TMA overwrites what was read
    gluon.barrier()
    mbarrier.arrive(at_step(ring.full, step))
    release(stored, step)


@jit
def converter(work, pipes, P: gl.constexpr, C: gl.constexpr):
    pdl_wait(P.pdl)
    HAS_VECTORS: gl.constexpr = C.k.token_scales or C.mask is not None
    count, vectors, wave, step = count_items(work, C), pipes.vectors, gl.to_tensor(0), gl.to_tensor(0)
    index = receive_item(pipes.mailbox, wave)
    while index < count:
        walk = walk_of(work, index, C)
        if walk.steps > 0:
            ahead = key_vectors(work, walk.block, walk.top, P, C)
            for i in range(walk.steps):
                if HAS_VECTORS or C.k.dequantized:
                    await_empty(pipes.k, step + i)
                if C.k.token_scales:
                    at_step(vectors.k_scales, step + i).store(ahead.k_scales)
                if C.mask is not None:
                    at_step(vectors.mask, step + i).store(ahead.mask.to(gl.float32))
                if C.v.token_scales:
                    vectors.v_scales.index(0).store(ahead.v_scales)
                if C.k.dequantized:
                    await_full(pipes.stored_k, step + i)
                    dequantize(
                        at_step(pipes.stored_k.tiles, step + i), at_step(pipes.k.tiles, step + i), None, C.k, False
                    )
                    hand_over(pipes.stored_k, pipes.k, step + i)
                elif HAS_VECTORS:
                    gluon.barrier()
                    mbarrier.arrive(at_step(pipes.k.full, step + i))
                ahead = key_vectors(work, walk.block, walk.top - (i + 1) * C.step, P, C)
                if P.converts_v:
                    await_full(pipes.stored_v, step + i)
                    await_empty(pipes.v, step + i)
                    stored, tile = at_step(pipes.stored_v.tiles, step + i), at_step(pipes.v.tiles, step + i)
                    if C.v.dequantized:
                        dequantize(stored, tile, vectors.v_scales.index(0), C.v, C.v.token_scales)
                    else:
                        transpose(stored, tile)
                    hand_over(pipes.stored_v, pipes.v, step + i)
        wave, step = wave + 1, step + walk.steps
        index = receive_item(pipes.mailbox, wave)
