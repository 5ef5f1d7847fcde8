"""The launches that choose tokens, and the memory that they share."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from fewbits._kernels.portable.sample import kernel
from fewbits._kernels.problems import Strided, cdiv, next_power_of_2
from fewbits._kernels.runtime.launch import Launch, Number, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

SEEN, ENDS = kernel.SEEN.value, kernel.ENDS.value
FIRST_BAN = 2 * ENDS


class Tile(NamedTuple):
    tokens: int  # that a CTA takes at a time
    threads: int


class Tiles(NamedTuple):
    scoring: Tile
    listing: Tile
    choosing: Tile
    group: int  # the tokens that share a maximum


GPU = Tiles(Tile(2048, 256), Tile(4096, 512), Tile(4096, 1024), 128)
SMALL = Tiles(Tile(256, 32), Tile(128, 32), Tile(256, 32), 16)  # for the interpreter, so that short rows loop too


class Operands(NamedTuple):
    """What each launch is called with, followed by the `Scratch` and the `Numbers`."""

    logits: Any  # [rows, vocabulary]
    text: Any  # int64 [rows, more than `length`]
    unfinished: Any  # bool [rows]
    tokens: Any  # int64 [rows]
    pad: Any  # one int64


class Scratch(NamedTuple):
    """Only `marks` and `valid` last from one call to the next."""

    marks: Any  # for each row and token, the bits `SEEN` and `ENDS`, and one for each ban that names it
    valid: Any  # cleared by a row without a distribution
    noise: Any
    keys: Any
    divisors: Any  # the noise, in the places of the keys that are drawn from
    group_keys: Any
    tops: Any
    masses: Any
    winners: Any
    listed_groups: Any
    listed_keys: Any
    listed_tokens: Any
    lists: Any


class Numbers(NamedTuple):
    """The last four change from call to call."""

    draws: float  # whether the token is drawn, and not the greedy one
    filters: float  # whether top-k, top-p or min-p applies
    races: float  # whether it is drawn without top-k
    pads: float  # whether finished rows get the padding
    penalty: float
    inverse_penalty: float
    inverse_temperature: float
    top_k: float  # 0 for none
    top_p: float
    min_p: float
    bans: float  # the bits of those in force
    remembers: float  # whether the chosen token is marked as seen
    text_stride: float
    length: float


class SamplePlan(NamedTuple):
    launches: tuple[Launch, ...]
    scratch: Scratch  # of layouts


@lru_cache(256)
def plan_sample(logits: Strided, lists: bool, target: Target, device: torch.device | None = None) -> SamplePlan:
    """`lists` says whether top-k applies. A launch stays on the device of its first call, so each has its own."""
    (rows, vocabulary), tiles = logits.shape, SMALL if target.vendor == "interpreter" else GPU
    chunks = cdiv(vocabulary, tiles.scoring.tokens)
    padded = chunks * tiles.scoring.tokens

    def each_row(width: int, dtype: torch.dtype, aligned: bool = True) -> Strided:
        return Strided((rows, width), (width, 1), dtype, aligned)

    single = Strided((1,), (1,), torch.uint8, True)
    listed, groups = each_row(padded if lists else 1, torch.int32), each_row(padded // tiles.group, torch.int32)
    scratch = Scratch(
        marks=each_row(padded, torch.uint8),
        valid=single,
        noise=each_row(vocabulary, torch.float32),
        keys=each_row(padded, torch.int32),
        divisors=each_row(padded, torch.float32),
        group_keys=groups,
        tops=each_row(chunks, torch.int64),
        masses=each_row(chunks, torch.float32),
        winners=each_row(chunks, torch.int64),
        listed_groups=groups,
        listed_keys=listed,
        listed_tokens=listed,
        lists=each_row(2, torch.int32),
    )
    operands = Operands(
        logits=logits,
        text=each_row(1 << 31, torch.int64, False),  # of any length
        unfinished=each_row(1, torch.uint8, False),
        tokens=each_row(1, torch.int64, False),
        pad=single._replace(dtype=torch.int64, aligned=False),
    )
    layouts = operands._asdict() | scratch._asdict()
    shared: dict[str, Any] = {name: Pointer(slot, layout) for slot, (name, layout) in enumerate(layouts.items())}
    shared |= {"logits_stride": logits.strides[0], "vocabulary": vocabulary, "chunks": chunks}
    shared |= {"CHUNK": tiles.scoring.tokens, "GROUP": tiles.group}
    shared["PARTS"] = max(next_power_of_2(chunks), tiles.choosing.threads)
    shared["runners"] = shared["listed_keys" if lists else "keys"]

    def launch(function: Any, num_ctas: int, tile: Tile, numbers: str) -> Launch:
        slots = tuple(Number(len(layouts) + Numbers._fields.index(name)) for name in numbers.split())
        arguments = shared | {"numbers": slots, "THREADS": tile.threads, "TILE": tile.tokens}
        pdl = pdl_mode(target, followed_by_ours=function is not kernel.choose_kernel)
        warps = cdiv(tile.threads, target.warp_size)
        return Launch(function, num_ctas, arguments, pdl, num_warps=warps, enable_fp_fusion=False)

    scoring = "bans races filters penalty inverse_penalty inverse_temperature"
    launches = [launch(kernel.score_kernel, rows * chunks, tiles.scoring, scoring)]
    if lists:
        launches.append(launch(kernel.top_k_kernel, rows, tiles.listing, "top_k"))
    choosing = "draws top_k pads remembers top_p min_p text_stride length"
    return SamplePlan((*launches, launch(kernel.choose_kernel, rows, tiles.choosing, choosing)), scratch)
