"""What a user waits for with nothing compiled. Each layer is timed in a new process, with an empty cache."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import fewbits as fb
from tests.support.gemm_check import assert_product

LAYERS = [(4096, 7168), (24576, 1536)]
MOST_ROWS = 4096


def _waits(N: int, K: int, cache: str) -> dict[str, float]:
    """The operands are quantized by PyTorch, so that the first product also pays for importing Triton's compiler."""
    os.environ["TRITON_CACHE_DIR"] = cache
    with fb.options(backend="reference"):
        x = fb.quantize(torch.randn(MOST_ROWS, K, device="cuda"), "fp8_1x128")
        w = fb.quantize(torch.randn(N, K, device="cuda"), "fp8_128x128")
    torch.cuda.synchronize()
    start, ends = time.perf_counter(), []
    for M in range(MOST_ROWS, 0, -1):
        result = fb.gemm(x[:M], w)
        torch.cuda.synchronize()
        ends.append(time.perf_counter() - start)
    assert_product(result, x[:1], w)
    return {"first call": round(ends[0], 2), "all row counts": round(ends[-1], 2)}


def measure() -> Iterator[dict[str, Any]]:
    spawn = multiprocessing.get_context("spawn")
    for layer in LAYERS:
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as pool:
            yield {"shape": layer, "times": pool.submit(_waits, *layer, cache).result()}
