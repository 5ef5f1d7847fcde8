"""Grouped GEMM on a GPU: FP8 beside DeepGEMM's contiguous and masked forms, and bf16 beside PyTorch's."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fewbits as fb
from benchmarks.dense import has_deepgemm
from benchmarks.timing import race_graphs
from tests.support.gemm_check import assert_product

# Groups, their mean rows, N and K. Each shape's operands are several times the size of L2.
SHAPES = [
    (8, 4096, 4096, 7168),
    (32, 256, 4096, 7168),
    (128, 256, 1536, 2048),
    (128, 256, 2048, 768),
    (32, 16, 4096, 7168),
]
CALLS = 4
ALIGNMENT = 128  # of each group in DeepGEMM's contiguous form

Contender = tuple[Callable[[], object], list[torch.Tensor]]  # a call, and where it leaves each group's result


def group_sizes(groups: int, mean: int) -> list[int]:
    draw = random.Random(0)
    return [round(mean * draw.uniform(0.5, 1.5)) for _ in range(groups)]


def integers(values: Any) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def result(*shape: int) -> torch.Tensor:
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device="cuda")


def ours(x: Any, w: Any, sizes: list[int]) -> Contender:
    offs, out = integers(sizes).cumsum(0, dtype=torch.int32), result(sum(sizes), w.shape[1])
    return partial(fb.grouped_gemm, x, w, offs, out=out), list(out.split(sizes))


def deepgemm(x: torch.Tensor, w: fb.QTensor, sizes: list[int]) -> dict[str, Contender]:
    """Its operands are padded beforehand, with their scales in the layout that it needs."""
    import deep_gemm

    E, N, K = w.shape
    rooms = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    padded, slots = x.new_zeros(sum(rooms), K), x.new_zeros(E, max(rooms), K)
    for own, room, slot in zip(x.split(sizes), padded.split(rooms), slots, strict=True):
        room[: len(own)] = slot[: len(own)] = own
    owners = integers([g if i < sizes[g] else -1 for g in range(E) for i in range(rooms[g])])
    a, b = fb.quantize(padded, "fp8_1x128"), fb.quantize(slots, "fp8_1x128")
    flat, masked, weight = result(len(padded), N), result(E, max(rooms), N), (w.data, w.scale)
    by_group = (b.data, b.scale.mT.contiguous().mT)
    return {
        "DeepGEMM contiguous": (
            partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (a.data, a.scale), weight, flat, owners),
            [room[:size] for room, size in zip(flat.split(rooms), sizes, strict=True)],
        ),
        "DeepGEMM masked": (
            partial(deep_gemm.fp8_m_grouped_gemm_nt_masked, by_group, weight, masked, integers(sizes), sum(sizes) // E),
            [slot[:size] for slot, size in zip(masked, sizes, strict=True)],
        ),
    }


def checked(contender: Contender, x: Any, w: Any, sizes: list[int]) -> list[Callable[[], object]]:
    call, results = contender
    call()
    start = 0
    for group, size in enumerate(sizes):
        assert_product(results[group], x[start : start + size], w[group])
        start += size
    return [call] * CALLS


def operands(groups: int, mean: int, N: int, K: int) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    sizes, draw = group_sizes(groups, mean), partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return draw(sum(sizes), K), draw(groups, N, K), sizes


def measure_fp8() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        x, w, sizes = operands(*shape)
        qx, qw = fb.quantize(x, "fp8_1x128"), fb.quantize(w, "fp8_128x128")
        peers = deepgemm(x, qw, sizes) if has_deepgemm() else {}
        contenders = {"fewbits": ours(qx, qw, sizes), **peers}
        yield {"shape": shape, "times": race_graphs({n: checked(c, qx, qw, sizes) for n, c in contenders.items()})}


def measure_bf16() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        x, w, sizes = operands(*shape)
        theirs = partial(torch._grouped_mm, x, w.mT, integers(sizes).cumsum(0, dtype=torch.int32))
        contenders = {"fewbits": ours(x, w, sizes), "torch._grouped_mm": (theirs, list(theirs().split(sizes)))}
        yield {"shape": shape, "times": race_graphs({n: checked(c, x, w, sizes) for n, c in contenders.items()})}
