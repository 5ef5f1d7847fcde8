"""Quantize, dequantize and the fused producers on a GPU, beside a device copy and PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.timing import race_eagerly
from fewbits import _reference
from fewbits._formats import PRESETS
from tests.support.tensors import assert_same_bits

SHAPE = (16384, 7168)


def eager_1x128(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """fp8_1x128 as one would write it in PyTorch."""
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (blocks / scale).to(torch.float8_e4m3fn).flatten(-2), scale


def swiglu_1x128(gate: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return eager_1x128(F.silu(gate.float()) * up.float())


def rms_norm_1x128(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return eager_1x128(F.rms_norm(x.float(), x.shape[-1:], weight.float(), 1e-6))


def measure() -> Iterator[dict[str, Any]]:
    inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    x, out = inputs[0], torch.empty_like(inputs[0])

    def race(name: str, moved: int, runs: dict[str, Callable[..., object]], operands: list[Any]) -> dict[str, Any]:
        calls = {contender: [partial(run, each) for each in operands] for contender, run in runs.items()}
        times = race_eagerly(calls | {"copy": [partial(out.copy_, each) for each in inputs]})
        # The time that the copy would take to move as many bytes.
        times["copy limit"] = round(times.pop("copy") * moved / (2 * out.nbytes), 2)
        return {"shape": SHAPE, "name": name, "times": times}

    for name, format in PRESETS.items():
        given = {"global_scale": 0.003} if name == "nvfp4" else {}
        runs = {"fewbits": partial(fb.quantize, format=fb.Calibrated(format, **given))}
        quantized = [runs["fewbits"](each) for each in inputs]
        q = quantized[0]
        assert_same_bits(q, _reference.quantize(x, format, **given))
        assert_same_bits(fb.dequantize(q, out=out), _reference.dequantize(q, out.dtype))
        if name == "fp8_1x128":
            runs["torch.compile"] = torch.compile(eager_1x128)
        yield race(f"quantize {name}", x.nbytes + q.nbytes, runs, inputs)
        yield race(f"dequantize {name}", x.nbytes + q.nbytes, {"fewbits": partial(fb.dequantize, out=out)}, quantized)

    up, weight = torch.randn_like(x), torch.randn_like(x[0])
    for name, operation, second, twin, peer in [
        ("SwiGLU", fb.glu, up, _reference.glu, swiglu_1x128),
        ("RMSNorm", fb.rms_norm, weight, _reference.rms_norm, rms_norm_1x128),
    ]:
        q, expected = operation(x, second, to="fp8_1x128"), twin(x, second)
        # Half a step of e4m3: 2^-4 of the value, or 2^-10 of the scale among the subnormals.
        bound = expected.abs() / 16 + _reference.spread(q.scale, q.format, q.shape) / 1000
        assert ((fb.dequantize(q) - expected).abs() <= bound).all()
        compiled = torch.compile(peer)
        runs = {
            "fewbits": lambda each, run=operation, second=second: run(each, second, to="fp8_1x128"),
            "torch.compile": lambda each, run=compiled, second=second: run(each, second),
        }
        yield race(f"{name} to fp8_1x128", x.nbytes + second.nbytes + q.nbytes, runs, inputs)
