"""The calls of a fused graph that are both run on a GPU and compiled without one."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits._formats import as_format
from fewbits._ops.fused.gemv import fused_gemv
from fewbits._ops.fused.kv_cache import Heads
from fewbits._ops.fused.norms import Norm
from fewbits._ops.fused.rotary import Rotation

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FP8, INT4 = ("fp8_128x128", "fp8_1x128"), ("int4_1x128", None)


def swiglu(gate, up):
    return F.silu(gate) * up


class Gemv(NamedTuple):
    kinds: tuple[Any, Any]  # of the weights, and the input's format
    rows: int
    heights: tuple[int, ...]
    k: int
    norm: bool = False
    epilogue: str | None = None  # "residual" or "swiglu"
    bias: bool = False
    routing: str | None = None  # "index", "softmax" or "normalized"
    combines: bool = False
    dtype: torch.dtype = BF16
    steady: bool = True

    def __str__(self):
        return "-".join(str(each).replace(" ", "") for each in self if each)

    def tensors(self, make):
        """`make` takes a shape and a kind."""
        each, products = (EXPERTS,) if self.routing else (), self.rows * (1 if self.combines else CHOICES)
        columns = self.heights[0] if self.epilogue else sum(self.heights)
        result = (1, products * columns) if self.routing else (self.rows, columns)
        return {
            "x": make((self.rows * (CHOICES if self.combines else 1), self.k), self.dtype),
            "weights": [make((*each, height, self.k), self.kinds[0]) for height in self.heights],
            "biases": [make((*each, height), self.dtype) for height in self.heights if self.bias],
            "gain": make((self.k,), self.dtype),
            "residual": make(result, self.dtype),
            "index": make((self.rows, CHOICES), torch.int64),
            "scores": make((self.rows, CHOICES if self.routing == "index" else EXPERTS), self.dtype),
        }

    def __call__(self, x, weights, biases, gain, residual, index, scores, eps=0.0):
        epilogues = {"swiglu": fb.fuse(swiglu), "residual": fb.fuse(lambda y, other: y + other, residual)}
        routing = index if self.routing == "index" else None, scores, CHOICES, self.routing == "normalized"
        return fused_gemv(
            x,
            weights,
            F32,
            biases=biases,
            norm=Norm(gain, 1.0, eps) if self.norm else None,
            input_format=self.kinds[1] and as_format(self.kinds[1]),
            routing=self.routing and (*routing, self.combines),
            epilogue=epilogues.get(self.epilogue),
            steady=self.steady,
        )


EXPERTS, CHOICES = 40, 6
GEMVS = [
    Gemv(FP8, 1, (4096, 1024, 1024), 4096, norm=True),
    Gemv(FP8, 1, (4096,), 12288, epilogue="residual"),
    Gemv(FP8, 3, (1160, 1160), 1024, norm=True, epilogue="swiglu", bias=True),
    Gemv(FP8, 2, (8,), 128, steady=False),
    Gemv(INT4, 1, (6144, 6144), 4096, norm=True, epilogue="swiglu"),
    Gemv(INT4, 4, (520, 136, 136), 2304, bias=True, dtype=F16),
    Gemv(INT4, 2, (2056,), 9728, epilogue="residual"),
    Gemv(("fp8_128x128", None), 2, (1000,), 1152),
    Gemv(("fp8_row", "fp8_row"), 2, (264, 24), 8192, norm=True),
    Gemv(("int8_row", "int8_row"), 4, (1104,), 640, bias=True),
    Gemv((BF16, None), 1, (40000,), 512, norm=True),
    Gemv(FP8, 1, (768, 768), 2048, norm=True, epilogue="swiglu", routing="normalized"),
    Gemv(FP8, 1, (2048,), 768, epilogue="residual", routing="normalized", combines=True),
    Gemv(INT4, 3, (264, 264), 512, epilogue="swiglu", routing="index"),
    Gemv(INT4, 3, (520,), 256, routing="index", combines=True),
    Gemv(("fp8_row", "fp8_row"), 4, (1096,), 384, routing="softmax", combines=True, dtype=F16),
    Gemv(("int4[1,128]:scale=f16:zero_point=True", None), 1, (528, 144, 144), 2432, norm=True, dtype=F16),
    Gemv(("uint4[1,32]:zero_point=True", None), 3, (272, 272), 1056, epilogue="swiglu"),
    Gemv(("int4[1,64]:scale=bf16", "fp8_row"), 1, (1160,), 576, bias=True),
    Gemv(("uint4[1,32]:scale=bf16:zero_point=True", None), 2, (272,), 768, routing="index", combines=True),
    Gemv(("mxfp4", None), 1, (264, 264), 2880, norm=True, epilogue="swiglu", bias=True, routing="normalized"),
    Gemv(("mxfp4", "fp8_row"), 1, (520,), 2880, epilogue="residual", bias=True, routing="normalized", combines=True),
    Gemv(("mxfp4", None), 4, (520, 136), 1248),
    Gemv((BF16, None), 2, (32,), 2880, norm=True, bias=True),
]


class Cached(NamedTuple):
    """New tokens, and a cache."""

    batch: int
    heads: tuple[int, int]
    size: int
    capacity: int
    rotated: int = 0
    half_tables: bool = False
    interleaved: bool = False
    norms: bool = False
    window: int | None = None
    extras: bool = False  # a mask, sinks and a cap
    dtype: torch.dtype = BF16
    to: Any = F32

    def __str__(self):
        return "-".join(str(each).replace(" ", "") for each in self if each)

    def heads_of(self, make, tokens):
        """The projections are columns of one matrix."""
        counts = [self.heads[0], self.heads[1], self.heads[1]]
        joined = make((self.batch, tokens, sum(counts), self.size), self.dtype)
        norms = tuple(Norm(make((self.size,), self.dtype), 1.0, eps) for eps in (1e-6, 0.5) if self.norms)
        cos, sin = (make((self.batch, 1, tokens, self.rotated >> self.half_tables), self.dtype) for _ in range(2))
        rotation = Rotation(cos, sin, self.rotated, self.interleaved) if self.rotated else None
        return Heads(*joined.split(counts, 2), norms, rotation)

    def cache(self, make):
        return [make((self.batch, self.heads[1], self.capacity, self.size), self.dtype) for _ in range(2)]

    def options(self, make):
        return {
            "mask": make((self.batch, 1, 1, self.capacity), torch.bool) if self.extras else None,
            "sinks": make(self.heads[:1], self.dtype) if self.extras else None,
            "softcap": 3.0 if self.extras else None,
            "window": self.window,
            "scale": self.size**-0.5,
        }


CACHES = [
    Cached(1, (4, 1), 128, 768, 128, norms=True),
    Cached(2, (6, 2), 64, 400, 64, half_tables=True, window=150, extras=True, dtype=F16),
    Cached(3, (3, 3), 80, 160, 32, interleaved=True, norms=True, dtype=F32),
    Cached(2, (2, 1), 256, 96, to=as_format("fp8_1x128")),
]
