"""Quantize and dequantize on a GPU, beside a device copy and PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fewbits as fb
from benchmarks.timing import race_eagerly
from fewbits import _reference
from tests.tensors import PRESETS, assert_same_bits

SHAPE = (16384, 7168)


def eager_1x128(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """fp8_1x128 as one would write it in PyTorch."""
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale


def measure() -> Iterator[dict[str, Any]]:
    inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    out = torch.empty_like(inputs[0])
    copy = [partial(out.copy_, x) for x in inputs]

    def race(name: str, moved: int, calls: dict[str, Any]) -> dict[str, Any]:
        times = race_eagerly(calls | {"copy": copy})
        # The time that the copy would take to move as many bytes.
        times["copy limit"] = round(times.pop("copy") * moved / (2 * out.nbytes), 2)
        return {"shape": SHAPE, "name": name, "times": times}

    for format in PRESETS:
        quantized = [fb.quantize(x, format) for x in inputs]
        q = quantized[0]
        assert_same_bits(q, _reference.quantize(inputs[0], q.format))
        assert_same_bits(fb.dequantize(q, out=out), _reference.dequantize(q, out.dtype))
        runs = {"fewbits": partial(fb.quantize, format=format)}
        if format == "fp8_1x128":
            runs |= {"torch.compile": torch.compile(eager_1x128), "eager": eager_1x128}
        calls = {name: [partial(run, x) for x in inputs] for name, run in runs.items()}
        yield race(f"quantize {format}", out.nbytes + q.nbytes, calls)
        calls = {"fewbits": [partial(fb.dequantize, q, out=out) for q in quantized]}
        yield race(f"dequantize {format}", out.nbytes + q.nbytes, calls)
