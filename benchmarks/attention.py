"""Attention against cuDNN in bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fewbits as fb
from benchmarks.timing import race_graphs

SIZE = 128
DECODE = [(16, 32, 8, 1, 8192), (1, 32, 8, 1, 32768)]  # batch, heads, heads of keys, queries, keys
PREFILL = [(2, 16, 16, 8192, 8192), (1, 32, 8, 4096, 4096)]
CHECKED = 64  # the last queries


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def error(result: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> float:
    """The norm of the difference from float64 over the norm of that, in the last batch entry."""
    with fb.options(backend="reference"):
        expected = fb.attention(q[-1:, :, -CHECKED:], k[-1:], v[-1:], causal=causal, to=torch.float32)
    return float((result[-1:, :, -CHECKED:] - expected).norm() / expected.norm())


def row(shape: tuple[int, ...], causal: bool, kinds: dict[str, tuple[str | None, ...]]) -> dict[str, Any]:
    batch, heads, key_heads, queries, keys = shape
    sizes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    sets = [[torch.randn(batch, *each, SIZE, device="cuda", dtype=torch.bfloat16) for each in sizes] for _ in range(4)]
    calls: dict[str, list[Callable[[], Any]]] = {"cuDNN": [partial(cudnn, *each, causal) for each in sets]}
    for name, formats in kinds.items():
        operands = [[fb.quantize(x, to) if to else x for x, to in zip(each, formats, strict=True)] for each in sets]
        calls[name] = [partial(fb.attention, *each, causal=causal) for each in operands]
        # Weights, values and result are rounded to bf16, or the weights to FP8.
        assert error(calls[name][0](), *operands[0], causal) < (2**-5 if formats[2] == "fp8_tensor" else 2**-7)
    errors = {name: round(error(each[0](), *sets[0], causal), 4) for name, each in calls.items()}
    return {"name": "causal" if causal else "all keys", "shape": shape, "times": race_graphs(calls), "errors": errors}


def measure_decode() -> Iterator[dict[str, Any]]:
    kinds = {"bf16": (None,) * 3, "FP8": (None, "fp8_row", "fp8_row"), "int8": (None, "int8_row", "int8_row")}
    for shape in DECODE:
        yield row(shape, False, kinds)


def measure_prefill() -> Iterator[dict[str, Any]]:
    kinds = {"bf16": (None,) * 3, "FP8 tensors": ("fp8_tensor",) * 3, "FP8 tokens": ("fp8_row",) * 3}
    for shape, causal in ((PREFILL[0], False), (PREFILL[1], True)):
        yield row(shape, causal, kinds | {"FP8 cache": (None, "fp8_row", "fp8_row")})
