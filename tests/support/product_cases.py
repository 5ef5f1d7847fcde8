"""Products of small integers, which every backend gets exactly, so that an epilogue can be checked bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tensors import INTEGERS, assert_same_bits, poisoned, relaid, varied
from torch.utils._pytree import tree_leaves, tree_map

import fewbits as fb
from fewbits import _reference
from fewbits._formats import SCALES, as_format, scale_shape

FP8, BF16 = ("fp8_1x128", "fp8_128x128"), (torch.bfloat16, torch.bfloat16)
# Pairings of x and w, each of which is multiplied or decoded in its own way on some target.
FAMILIES = {
    "fp8": FP8,
    "fp8 rows": ("e5m2[1,-1]", "fp8_row"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "mxfp8 by mxfp4": ("mxfp8", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "int8": ("int8_row", "int8_row"),
    "fp8 weights": (torch.bfloat16, "fp8_128x128"),
    "int8 weights": (torch.float16, "int8_row"),
    "int4 weights": (torch.float16, "uint4[1,128]:zero_point=True"),
    "mxfp4 weights": (torch.bfloat16, "mxfp4"),
    "nvfp4 weights": (torch.bfloat16, "nvfp4"),
}


def whole_numbers(*shape, kind, device):
    """Integers from -4 to 4, times scales that are powers of two. `kind` is a format, or a plain tensor's dtype."""
    values = torch.randint(-4, 5, shape, device=device).float()
    if isinstance(kind, torch.dtype):
        return values.to(kind)
    format = as_format(kind)
    data = _reference.to_codes(values, format.element)
    scale = 2.0 ** torch.randint(-1, 2, scale_shape(format, shape), device=device)
    return fb.QTensor(data, scale.to(SCALES[format.scale]), format)


@dataclass
class Rows:
    """How a product's rows are grouped."""

    layout: str  # "dense", "offs" or "counts"
    sizes: list[int]
    spare: int = 0  # rows past the last offset, or past the largest count

    @cached_property
    def shape(self):
        if self.layout == "counts":
            return len(self.sizes), max(self.sizes) + self.spare
        return (sum(self.sizes) + self.spare,)

    @property
    def groups(self):
        return () if self.layout == "dense" else (len(self.sizes),)

    def owners(self, device):
        """Each row's group, or -1."""
        if self.layout == "counts":
            inside = torch.arange(self.shape[1]) < torch.tensor(self.sizes)[:, None]
            return torch.where(inside, torch.arange(len(self.sizes))[:, None], -1).to(device)
        owners = torch.repeat_interleave(torch.tensor(self.sizes))
        return F.pad(owners, (0, self.spare), value=0 if self.layout == "dense" else -1).to(device)

    def multiply(self, x, w, **kwargs):
        if self.layout == "dense":
            return fb.gemm(x, w, **kwargs)
        sizes = torch.tensor(self.sizes, dtype=torch.int32, device=getattr(x, "tensors", [x])[0].device)
        given = sizes.cumsum(0, dtype=torch.int32) if self.layout == "offs" else sizes
        return fb.grouped_gemm(x, w, **{self.layout: given}, **kwargs)

    def exact(self, x, w):
        """The float64 product, which is arbitrary in rows that have no group."""
        x, w = _reference.exact(x), _reference.exact(w)
        if self.layout != "offs":
            return x @ w.mT
        pieces = x.split([*self.sizes, self.spare])
        return torch.cat([rows @ w[min(i, len(w) - 1)].mT for i, rows in enumerate(pieces)])


class Epilogue(NamedTuple):
    to: Any
    function: Callable[..., Any] | None = None
    tensors: Callable[..., list[Any]] = lambda shape, groups, device: []
    products: int = 1
    bias: bool = False
    out_layout: str = "contiguous"


def _broadcasting(shape, groups, device):
    return [
        varied(*shape[:-1], 1, device=device),
        varied(shape[-1], device=device, dtype=torch.float16),
        varied(device=device),
        torch.rand(shape, device=device) < 0.5,
        varied(*groups, 1, shape[-1], device=device),
    ]


def _quantized(shape, groups, device):
    return [_reference.quantize(varied(*shape, device=device), format) for format in ("fp8_128x128", "mxfp4")]


def _swiglu(gate, up):
    return F.silu(gate / 64) * up


EPILOGUES = {
    "none": Epilogue(torch.float32),
    "gelu and residual": Epilogue(
        torch.bfloat16,
        lambda acc, residual: F.gelu(acc / 64) + residual,
        lambda shape, groups, device: [varied(*shape, device=device, dtype=torch.bfloat16)],
        bias=True,
    ),
    "broadcasts": Epilogue(
        torch.float16,
        lambda acc, row, column, one, mask, group: torch.where(mask, acc * row + column, one * 0.25) - group,
        _broadcasting,
        out_layout="transposed",
    ),
    "quantized tensors": Epilogue(
        (torch.bfloat16, fb.Calibrated("fp8_tensor", scale=0.75)), lambda acc, a, b: (acc * a, acc + b), _quantized
    ),
    "fp8": Epilogue("fp8_1x128", bias=True),
    "mx": Epilogue(("mxfp4", "mxfp8"), lambda acc: (acc, acc.relu())),
    "two passes": Epilogue((fb.Calibrated("nvfp4", global_scale=0.5), "fp8_row"), lambda acc: (acc, -acc)),
    "pair": Epilogue(torch.bfloat16, _swiglu, products=2, bias=True),
    "pair to fp8": Epilogue("fp8_1x128", _swiglu, products=2),
}


class Case:
    """One product with one epilogue, and what it must give: the same function, run by `quantize` on the exact sums."""

    def __init__(self, rows, n, k, epilogue, device, kinds=FP8):
        self.rows, self.epilogue, self.shape, self.device = rows, epilogue, (*rows.shape, n), device
        self.x = whole_numbers(*rows.shape, k, kind=kinds[0], device=device)
        self.w = [whole_numbers(*rows.groups, n, k, kind=kinds[1], device=device) for _ in range(epilogue.products)]
        self.bias = [varied(*rows.groups, n, device=device) if epilogue.bias else None for _ in self.w]
        self.tensors = epilogue.tensors(self.shape, rows.groups, device)
        self.formats = epilogue.to if isinstance(epilogue.to, tuple) else (epilogue.to,)
        self.owners = rows.owners(device)

    def by_row(self, tensor):
        """A tensor with a value for each group, as one with a value for each row."""
        return tensor[self.owners, 0] if self.rows.layout == "offs" and tensor.ndim == 3 else tensor

    @cached_property
    def expected(self):
        sums = [self.rows.exact(self.x, w).float() + 0.0 for w in self.w]
        sums = [s if b is None else s + self.by_row(b[..., None, :]) for s, b in zip(sums, self.bias, strict=True)]
        tensors = [self.by_row(t) if isinstance(t, torch.Tensor) else t for t in self.tensors]
        tensors = [fb.dequantize(t) if isinstance(t, fb.QTensor) else t for t in tensors]
        function, results = self.epilogue.function or (lambda acc: acc), []
        for i, to in enumerate(self.formats):
            one = fb.fuse(lambda *args, i=i: tree_leaves(function(*args))[i], *sums, *tensors)
            values = torch.where(self.owners[..., None] >= 0, fb.dequantize(one), 0.0)
            results.append(values.to(to) if isinstance(to, torch.dtype) else _reference.quantize(values, *_given(to)))
        return results

    def poisoned(self, to):
        if isinstance(to, torch.dtype):
            return relaid(poisoned(*self.shape, device=self.device, dtype=to), self.epilogue.out_layout)
        out = fb.QTensor.empty(self.shape, _given(to)[0], device=self.device)
        for part in tree_leaves(out):
            torch.empty(0, dtype=torch.uint8, device=self.device).set_(part.untyped_storage()).fill_(0xFF)
        return out

    def run(self):
        function, out = self.epilogue.function, tuple(self.poisoned(to) for to in self.formats)
        self.rows.multiply(
            self.x,
            tuple(self.w) if self.w[1:] else self.w[0],
            bias=tuple(self.bias) if self.w[1:] else self.bias[0],
            epilogue=function and fb.fuse(function, *self.tensors),
            to=self.epilogue.to,
            out=out if out[1:] else out[0],
        )
        return out

    def check(self, results):
        for result, expected in zip(results, self.expected, strict=True):
            if self.rows.layout == "counts":
                computed = self.owners >= 0
                if isinstance(result, torch.Tensor):
                    assert result[~computed].isnan().all(), "a row past a count was written"
                result, expected = (_in_rows(each, computed) for each in (result, expected))
            tree_map(assert_same_bits, result, expected)


def _given(to):
    return (to.format, to.scale, to.zero_point, to.global_scale) if isinstance(to, fb.Calibrated) else (to,)


def _in_rows(result, rows):
    if isinstance(result, fb.QTensor) and result.format.block and result.format.block[0] > 1:
        result = fb.dequantize(result)
    parts = [part.view(INTEGERS[part.itemsize]) for part in tree_leaves(result)]
    return [part[rows] if part.ndim else part for part in parts if part.ndim or rows.any()]
