"""Formats that the GEMV takes, and partitions that between them take every path."""

import torch

from fewbits._kernels.hopper.gemm.gemv.plan import GemvPartition

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MXFP4, NVFP4 = PRESETS = [(BF16, "mxfp4"), (BF16, "nvfp4")]
OTHERS = [(F16, "nvfp4"), (BF16, "e2m1[1,16]:scale=e8m0"), (BF16, "e2m1[1,32]:scale=e4m3")]
USUAL = GemvPartition(tiles=7, across=2, width=2, cluster=2)
# The first has more tiles than warps, in one team. The second has fewer rows than its threads have parameters.
UNUSUAL = [GemvPartition(tiles=5, across=4, width=4, cluster=2), GemvPartition(tiles=1, across=2, width=4, cluster=1)]
FOR_A_PAIR = GemvPartition(tiles=3, across=4, width=2, cluster=2)
