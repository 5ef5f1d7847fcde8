"""What a bias, a GELU and a residual add to the time of a block-scaled FP8 product."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.dense import checked, operand_sets, ours
from benchmarks.timing import race_graphs

SHAPES = [(4096, 4096, 7168), (512, 4096, 7168), (16, 4096, 7168)]
FUNCTIONS = {
    "no residual": lambda acc, residual: F.gelu(acc),
    "GELU": lambda acc, residual: F.gelu(acc) + residual,
    "tanh GELU": lambda acc, residual: F.gelu(acc, approximate="tanh") + residual,
}


def fused(function: Callable[..., Any], x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> Callable[[], object]:
    bias, residual = torch.randn_like(out[0]), torch.randn_like(out)
    call = partial(fb.gemm, x, w, bias=bias, epilogue=fb.fuse(function, residual), out=out)
    expected = function(fb.gemm(x, w, bias=bias, to=torch.float32), residual)
    torch.testing.assert_close(call().float(), expected, rtol=2**-8, atol=1e-3)  # half a place, and sums' order
    return call


def measure() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        sets = operand_sets(*shape)
        calls = {name: [fused(function, *each) for each in sets] for name, function in FUNCTIONS.items()}
        yield {"shape": shape, "times": race_graphs({"plain": checked(ours, sets), **calls})}
