"""Block-scaled FP8 GEMM on the linear layers of three models, beside DeepGEMM and cuBLASLt."""

from collections.abc import Iterator
from typing import Any

import torch

import fewbits as fb
from benchmarks import dense
from benchmarks.timing import race_graphs, sets_for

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
