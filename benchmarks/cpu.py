"""Quantize and GEMM on the CPU, beside PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import fewbits as fb
from benchmarks.casts import eager_1x128
from benchmarks.dense import checked, operand_sets, ours
from benchmarks.timing import race_on_host, sets_for
from fewbits import _reference
from tests.tensors import assert_same_bits

SIZE = 4096


def integers(element: str) -> Iterator[dict[str, Any]]:
    """f32 to affine integers with one given scale."""
    inputs = [torch.randn(SIZE, SIZE) for _ in range(sets_for(4 * SIZE * SIZE, "cpu"))]
    dtype, format = getattr(torch, element), fb.Format(element, None, zero_point=True)
    limits = torch.iinfo(dtype)
    scale, zero_point = 6 / (limits.max - limits.min), (limits.max + limits.min) // 2 + 3
    quantize = partial(fb.quantize, format=format, scale=scale, zero_point=zero_point)

    def decomposed(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, scale, zero_point, limits.min, limits.max, dtype)

    outs, copies = [quantize(x) for x in inputs], [x.clone() for x in inputs]
    assert_same_bits(outs[0].data, decomposed(inputs[0]))
    assert_same_bits(quantize(inputs[1], out=outs[0]).data, decomposed(inputs[1]))

    into = [partial(quantize, x, out=out) for x, out in zip(inputs, outs, strict=True)]
    copy = [partial(out.copy_, x) for x, out in zip(inputs, copies, strict=True)]
    times = race_on_host({"fewbits": into, "PyTorch": copy})
    times["PyTorch"] = round(times["PyTorch"] * (4 + dtype.itemsize) / 8, 2)
    name = f"quantize f32 to {element} with `out=`, beside a copy's time for as many bytes"
    yield {"name": name, "shape": (SIZE, SIZE), "times": times}

    runs = {"fewbits": quantize, "PyTorch": decomposed}
    times = race_on_host({name: [partial(run, x) for x in inputs] for name, run in runs.items()}, rounds=5)
    yield {"name": f"quantize f32 to {element}, beside `quantized_decomposed`", "shape": (SIZE, SIZE), "times": times}


def measure() -> Iterator[dict[str, Any]]:
    for element in ("int8", "uint16"):
        yield from integers(element)

    inputs = [torch.randn(SIZE, SIZE).bfloat16() for _ in range(sets_for(2 * SIZE * SIZE, "cpu"))]
    q = fb.quantize(inputs[0], "fp8_1x128")
    assert_same_bits(q, _reference.quantize(inputs[0], q.format))
    runs = {"fewbits": partial(fb.quantize, format="fp8_1x128"), "PyTorch": eager_1x128}
    times = race_on_host({name: [partial(run, x) for x in inputs] for name, run in runs.items()}, rounds=5)
    yield {"name": "quantize bf16 to fp8_1x128, beside eager", "shape": (SIZE, SIZE), "times": times}

    for rows, dtype in [(1, torch.bfloat16), (16, torch.float32), (512, torch.float32)]:
        sets = operand_sets(rows, SIZE, SIZE, "cpu")[: 12 if rows < 512 else 3]
        plain = [partial(F.linear, fb.dequantize(x, dtype), fb.dequantize(w, dtype)) for x, w, _ in sets]
        times = race_on_host({"fewbits": checked(ours, sets), "PyTorch": plain}, rounds=7)
        yield {"name": f"GEMM, beside {str(dtype).removeprefix('torch.')}", "shape": (rows, SIZE, SIZE), "times": times}
