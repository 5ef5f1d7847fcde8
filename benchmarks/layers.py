"""Block-scaled FP8 GEMM on the linear layers of three models, beside DeepGEMM and cuBLASLt."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fewbits as fb
from benchmarks import dense
from benchmarks.timing import race_graphs, sets_for
from tests.support.gemm_check import assert_product

# N and K, with projections of the same input joined, as servers run them.
LAYERS = {
    "DeepSeek-V3": [
        (2112, 7168),
        (24576, 1536),
        (32768, 512),
        (7168, 16384),
        (4096, 7168),
        (7168, 2048),
        (36864, 7168),
        (7168, 18432),
    ],
    "Qwen3-8B": [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "Llama-3-70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
}
ROWS = [1, 16, 64, 128, 512, 2048, 4096]
CHECKED_ROWS = 256


def weight_sets(N: int, K: int) -> list[fb.QTensor]:
    draw = partial(torch.randn, N, K, device="cuda", dtype=torch.bfloat16)
    return [fb.quantize(draw(), "fp8_128x128") for _ in range(sets_for(N * K))]


def operand_sets(M: int, weights: list[fb.QTensor]) -> list[dense.Operands]:
    """The scales of x have room for a multiple of four rows, or DeepGEMM would copy them."""
    (N, K), room = weights[0].shape, -(-M // 4) * 4
    inputs = [fb.quantize(torch.randn(room, K, device="cuda"), "fp8_1x128")[:M] for _ in weights]
    return [
        (x, w, torch.empty(M, N, device="cuda", dtype=torch.bfloat16)) for x, w in zip(inputs, weights, strict=True)
    ]


def checked(run: Callable[..., torch.Tensor], sets: list[dense.Operands]) -> list[Callable[[], object]]:
    """The last rows are held to float64, and all must have been written."""
    x, w, out = sets[0]
    result = run(x, w, out.fill_(torch.nan))
    assert not result.isnan().any()
    assert_product(result[-CHECKED_ROWS:], x[-CHECKED_ROWS:], w)
    return [partial(run, *operands) for operands in sets]


def contenders(M: int) -> dict[str, Callable[..., torch.Tensor]]:
    """cuBLASLt refuses a single row."""
    wanted = ("fewbits", "DeepGEMM", "cuBLASLt")[: 2 + (M > 1)]
    return {name: run for name, run in dense.contenders().items() if name in wanted}


def measure() -> Iterator[dict[str, Any]]:
    for model, layers in LAYERS.items():
        for N, K in layers:
            weights = weight_sets(N, K)
            for M in ROWS:
                sets = operand_sets(M, weights)
                times = race_graphs({name: checked(run, sets) for name, run in contenders(M).items()}, rounds=5)
                yield {
                    "name": model,
                    "shape": (M, N, K),
                    "times": times,
                    "tiles": fb.explain(fb.gemm, *sets[0][:2]).tiles,
                }
