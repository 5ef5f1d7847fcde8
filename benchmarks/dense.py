"""Block-scaled FP8 GEMM on a GPU, beside cuBLAS, cuBLASLt and DeepGEMM."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.timing import race_graphs, race_on_host, sets_for
from tests.support.gemm_check import assert_product

SHAPES = [
    (4096, 7168, 2048),
    (4096, 4096, 7168),
    (4096, 24576, 1536),
    (4096, 7168, 16384),
    (512, 4096, 7168),
    (128, 4096, 7168),
    (128, 7168, 16384),
    (16, 4096, 7168),
    (16, 24576, 1536),
    (16, 7168, 16384),
]

Operands = tuple[fb.QTensor, fb.QTensor, torch.Tensor]


def operand_sets(M: int, N: int, K: int, device: str = "cuda") -> list[Operands]:
    return [
        (
            fb.quantize(torch.randn(M, K, device=device), "fp8_1x128"),
            fb.quantize(torch.randn(N, K, device=device), "fp8_128x128"),
            torch.empty(M, N, device=device, dtype=torch.bfloat16),
        )
        for _ in range(sets_for((M + N) * K, device))
    ]


def ours(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    return fb.gemm(x, w, out=out)


def without_pdl(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    with fb.options(pdl="off"):
        return fb.gemm(x, w, out=out)


def portable(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    with fb.options(backend="portable"):
        return fb.gemm(x, w, out=out)


def invariant(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    with fb.options(batch_invariant=True):
        return fb.gemm(x, w, out=out)


def cublaslt(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    return torch._scaled_mm(x.data, w.data.t(), x.scale, w.scale.t(), out_dtype=out.dtype, out=out)


def deepgemm(x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    sys.modules["deep_gemm"].fp8_gemm_nt((x.data, x.scale), (w.data, w.scale), out, compiled_dims="nk")
    return out


def has_deepgemm() -> bool:
    """Imports it if it is installed, and turns its dependent launch on."""
    if found := importlib.util.find_spec("deep_gemm"):
        importlib.import_module("deep_gemm").set_pdl(True)
    return bool(found)


def contenders() -> dict[str, Callable[..., torch.Tensor]]:
    if torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
        return {"fewbits": ours}
    found = {"fewbits": ours, "fewbits, PDL off": without_pdl, "fewbits portable": portable, "cuBLASLt": cublaslt}
    return found | {"DeepGEMM": deepgemm} if has_deepgemm() else found


def checked(run: Callable[..., torch.Tensor], sets: list[Operands]) -> list[Callable[[], object]]:
    x, w, out = sets[0]
    assert_product(run(x, w, out.fill_(torch.nan)), x, w)
    return [partial(run, *operands) for operands in sets]


def measure() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        sets = operand_sets(*shape)
        calls = {name: checked(run, sets) for name, run in contenders().items()}
        calls["bf16 cuBLAS"] = [
            partial(F.linear, fb.dequantize(x, torch.bfloat16), fb.dequantize(w, torch.bfloat16)) for x, w, _ in sets
        ]
        plan = fb.explain(fb.gemm, *sets[0][:2])
        yield {"shape": shape, "times": race_graphs(calls), "tiles": plan.tiles, "workspace": plan.workspace}


def measure_invariance() -> Iterator[dict[str, Any]]:
    for shape in [(16, 1024, 8192), (16, 4096, 7168), (128, 1024, 8192), (128, 4096, 7168), (4096, 4096, 7168)]:
        sets, runs = operand_sets(*shape), {"default": ours, "batch-invariant": invariant}
        yield {"shape": shape, "times": race_graphs({name: checked(run, sets) for name, run in runs.items()})}


def measure_host() -> Iterator[dict[str, Any]]:
    """Few enough calls that the launch queue never fills, so the GPU's time does not count."""
    for shape in [(16, 4096, 7168), (4096, 7168, 2048)]:
        sets = operand_sets(*shape)[:1]
        runs = contenders() | {"fewbits, allocating": lambda x, w, out: fb.gemm(x, w)}
        runs = {name: run for name, run in runs.items() if run not in (portable, without_pdl)}
        yield {"shape": shape, "times": race_on_host({name: checked(run, sets) * 100 for name, run in runs.items()})}
