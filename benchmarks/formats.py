"""Products in the other formats on a GPU, each beside the fastest that PyTorch has for it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks import dense
from benchmarks.timing import race_graphs, sets_for

SHAPES = dense.SHAPES[:4]
FEW_ROWS = [(1, 7168, 16384), (16, 7168, 16384)]
WEIGHTS = ["int4_1x128", "mxfp4", "nvfp4", "int8_row", "fp8_128x128"]
PAIRINGS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_row"),
    ("int8_row", "int8_row"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    *[(None, weights) for weights in WEIGHTS],
]
Tensor = torch.Tensor


def plain_sets(M: int, N: int, K: int, count: int) -> list[tuple[Tensor, Tensor]]:
    draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return [(draw(M, K), draw(N, K)) for _ in range(count)]


def quantized(sets: list[tuple[Tensor, Tensor]], x_format: str | None, w_format: str) -> list[Any]:
    out = sets[0][0].new_empty(len(sets[0][0]), len(sets[0][1]))
    return [(fb.quantize(x, x_format) if x_format else x, fb.quantize(w, w_format), out) for x, w in sets]


def scaled_mm(x: fb.QTensor, w: fb.QTensor, out: Tensor) -> Tensor:
    return torch._scaled_mm(x.data, w.data.t(), x.scale, w.scale.t(), out_dtype=out.dtype, use_fast_accum=False)


def int_mm(x: fb.QTensor, w: fb.QTensor, out: Tensor) -> Tensor:
    """The int32 sums, without their scales."""
    return torch._int_mm(x.data, w.data.t())


def torch_int4(x: Tensor, w: fb.QTensor, out: Tensor) -> Callable[[], Tensor]:
    """PyTorch's kernel takes offset codes, the even one in the high nibble, and rounds each weight to bf16."""
    codes = w.data ^ 0x88
    packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    scales = torch.stack([w.scale.t(), torch.zeros_like(w.scale.t())], -1).bfloat16().contiguous()
    return partial(torch._weight_int4pack_mm, x, packed, 128, scales)


def measure_few_rows() -> Iterator[dict[str, Any]]:
    for M, N, K in FEW_ROWS:
        plain = plain_sets(M, N, K, sets_for(N * K // 2))
        for format in WEIGHTS:
            sets = quantized(plain, None, format)
            calls = {"fewbits": dense.checked(dense.ours, sets), "bf16 cuBLAS": [partial(F.linear, *s) for s in plain]}
            if format == "int4_1x128":
                calls["PyTorch int4"] = theirs = [torch_int4(*each) for each in sets]
                expected = dense.ours(*sets[0]).float()
                assert (theirs[0]() - expected).norm() < 0.01 * expected.norm()
            yield {"name": format, "shape": (M, N, K), "times": race_graphs(calls)}


def measure_many_rows() -> Iterator[dict[str, Any]]:
    for M, N, K in SHAPES:
        plain = plain_sets(M, N, K, 4)
        for x_format, w_format in PAIRINGS:
            sets = quantized(plain, x_format, w_format)
            if x_format == "int8_row":
                peer, calls = "_int_mm", [partial(int_mm, *each) for each in sets]
            elif x_format in ("fp8_tensor", "fp8_row"):
                peer, calls = "_scaled_mm", dense.checked(scaled_mm, sets)
            else:
                peer, calls = "bf16 cuBLAS", [partial(F.linear, *each) for each in plain]
            times = race_graphs({"fewbits": dense.checked(dense.ours, sets), "PyTorch": calls}, rounds=5)
            yield {"name": f"{x_format or 'bf16'} by {w_format}, beside {peer}", "shape": (M, N, K), "times": times}
