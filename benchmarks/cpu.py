"""Quantize and GEMM on the CPU, beside PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.casts import eager_1x128
from benchmarks.dense import checked, operand_sets, ours
from benchmarks.timing import race_on_host, sets_for
from fewbits import _reference
from tests.tensors import assert_same_bits

SIZE = 4096


def measure() -> Iterator[dict[str, Any]]:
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
