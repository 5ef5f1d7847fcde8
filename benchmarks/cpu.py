"""Each operation on the CPU, beside PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import fewbits as fb
from benchmarks.casts import eager_1x128
from benchmarks.dense import checked, operand_sets, ours
from benchmarks.timing import Calls, race_on_host, sets_for
from fewbits import _reference
from tests.support.attention_check import assert_attention
from tests.support.gemm_check import assert_product
from tests.support.reduction_check import assert_reduced, assert_softmax, terms
from tests.support.tensors import assert_same_bits

SIZE = 4096
# The formats of w, and of x where it is quantized too.
PAIRINGS: list[tuple[Any, str]] = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_row"),
    ("fp8_128x128", "fp8_1x128"),
    (fb.Format("e5m2", (1, 128)), "fp8_1x128"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("int8_row", "int8_row"),
    (fb.Format("int8", (1, 32)), "int8_row"),
    (fb.Format("uint8", (1, 128), zero_point=True), "int8_row"),
    ("int4_1x128", "int8_row"),
    (fb.Format("uint4", (1, 128), zero_point=True), "int8_row"),
    (fb.Format("uint4", (1, 32), zero_point=True), "int8_row"),
    ("int4[1,32]:scale=f16", "int8[1,32]"),
]


def integers(element: str) -> Iterator[dict[str, Any]]:
    """f32 to affine integers with one given scale."""
    inputs = [torch.randn(SIZE, SIZE) for _ in range(sets_for(4 * SIZE * SIZE, "cpu"))]
    dtype, format = getattr(torch, element), fb.Format(element, None, zero_point=True)
    limits = torch.iinfo(dtype)
    scale, zero_point = 6 / (limits.max - limits.min), (limits.max + limits.min) // 2 + 3
    quantize = partial(fb.quantize, format=format, scale=scale, zero_point=zero_point)

    def decomposed(x: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, scale, zero_point, limits.min, limits.max, dtype)

    outs, copies = [quantize(x) for x in inputs], [x.clone() for x in inputs]
    assert_same_bits(outs[0].data, decomposed(inputs[0]))
    assert_same_bits(quantize(inputs[1], out=outs[0]).data, decomposed(inputs[1]))

    into = [partial(quantize, x, out=out) for x, out in zip(inputs, outs, strict=True)]
    copy = [partial(out.copy_, x) for x, out in zip(inputs, copies, strict=True)]
    times = race_on_host({"fewbits": into, "PyTorch": copy})
    times["PyTorch"] = round(times["PyTorch"] * (4 + dtype.itemsize) / 8, 2)
    name = f"quantize f32 to {element} with `out=`, beside a copy's time for as many bytes"
    yield {"name": name, "shape": (SIZE, SIZE), "times": times}

    runs = {"fewbits": quantize, "PyTorch": decomposed}
    times = race_on_host({name: [partial(run, x) for x in inputs] for name, run in runs.items()}, rounds=5)
    yield {"name": f"quantize f32 to {element}, beside `quantized_decomposed`", "shape": (SIZE, SIZE), "times": times}


def products(x: Any, weights: list[fb.QTensor]) -> Calls:
    assert_product(fb.gemm(x, weights[0]), x, weights[0])
    return [partial(fb.gemm, x, w) for w in weights]


def copies_of(values: torch.Tensor, format: Any) -> list[fb.QTensor]:
    return [fb.quantize(values, format) for _ in range(sets_for(fb.quantize(values, format).nbytes, "cpu"))]


def one_row() -> Iterator[dict[str, Any]]:
    x, values = torch.randn(1, SIZE).bfloat16(), torch.randn(SIZE, SIZE)
    plain = [partial(F.linear, x, values.bfloat16()) for _ in range(sets_for(2 * SIZE * SIZE, "cpu"))]
    for format, x_format in PAIRINGS:
        weights = copies_of(values, format)
        for name, inputs in (("bf16", x), (x_format, fb.quantize(x, x_format))):
            times = race_on_host({"fewbits": products(inputs, weights), "PyTorch": plain}, rounds=9)
            yield {"name": f"GEMM of {name} by {format}, beside bfloat16", "shape": (1, SIZE, SIZE), "times": times}


def many_integers(x_format: str, w_format: str, rows: int = 512) -> dict[str, Any]:
    x, w = torch.randn(rows, SIZE), torch.randn(SIZE, SIZE)
    exact = products(fb.quantize(x, x_format), [fb.quantize(w, w_format)])
    times = race_on_host({"fewbits": exact, "PyTorch": [partial(F.linear, x, w)]}, rounds=7)
    return {"name": f"GEMM of {x_format} by {w_format}, beside float32", "shape": (rows, SIZE, SIZE), "times": times}


def one_row_each(groups: int = 32, size: int = 1024) -> dict[str, Any]:
    x, values = torch.randn(groups, size).bfloat16(), torch.randn(groups, size, size)
    weights, offs = copies_of(values, "fp8_128x128"), torch.arange(1, groups + 1, dtype=torch.int32)
    for group, row in enumerate(fb.grouped_gemm(x, weights[0], offs)):
        assert_product(row, x[group], weights[0][group])
    calls = {
        "fewbits": [partial(fb.grouped_gemm, x, w, offs) for w in weights],
        "PyTorch": [partial(torch._grouped_mm, x, values.bfloat16().mT, offs) for _ in range(3)],
    }
    name = f"{groups} groups of one row by fp8_128x128, beside bfloat16 `_grouped_mm`"
    return {"name": name, "shape": (groups, size, size), "times": race_on_host(calls, rounds=9)}


def transposed(x: Any) -> Any:
    """The same values, dense along the other axis."""
    if isinstance(x, fb.QTensor):
        return fb.QTensor(transposed(x.data), x.scale, x.format, zero_point=x.zero_point)
    return x.T.contiguous().T


def layouts(size: int = 2048) -> Iterator[dict[str, Any]]:
    """Each beside the same work on dense rows in blocks of 32."""
    x, out = torch.randn(size, size), torch.empty(size, size)

    def row(name: str, ours: Any, usual: Any, rows: int = size) -> dict[str, Any]:
        times = race_on_host({"fewbits": [ours], "usual": [usual]}, rounds=7)
        return {"name": name, "shape": (rows, size), "times": times}

    for element in ("int8", "int4"):
        usual = fb.quantize(x, f"{element}[1,32]")
        for name, source, block in [
            ("transposed", transposed(x), 32),
            *[(f"blocks of {n}", x, n) for n in (10, 8, 6, 2)],
        ]:
            q = fb.quantize(source, f"{element}[1,{block}]")
            assert_same_bits(q, _reference.quantize(x, q.format))
            runs = partial(fb.quantize, source, out=q), partial(fb.quantize, x, out=usual)
            yield row(f"quantize to {element}, {name}", *runs)
            q = transposed(q) if block == 32 else q
            assert_same_bits(fb.dequantize(q), _reference.dequantize(q))
            yield row(f"dequantize {element}, {name}", *[partial(fb.dequantize, each, out=out) for each in (q, usual)])
        for rows in (1, 64):
            runs = [products(x[:rows], [each])[0] for each in (transposed(usual), usual)]
            yield row(f"GEMM of f32 by transposed {element}", *runs, rows=rows)
        for rows in (1, 4, 64):
            runs = [products(fb.quantize(x[:rows], "int8[1,32]"), [each])[0] for each in (transposed(usual), usual)]
            yield row(f"GEMM of int8 by transposed {element}", *runs, rows=rows)


def reductions(shape: tuple[int, int], dim: int) -> Iterator[dict[str, Any]]:
    axis, count = "rows" if dim else "columns", sets_for(2 * shape[0] * shape[1], "cpu")
    for kind, eager in (("sum", torch.sum), ("max", torch.amax)):
        values = terms(shape, kind, [dim], torch.float16, "cpu")
        assert_reduced(values, kind, [dim])
        inputs = [values.clone() for _ in range(count)]
        runs = {"fewbits": partial(fb.reduce, kind=kind), "PyTorch": eager}
        times = race_on_host({name: [partial(run, x, dim=dim) for x in inputs] for name, run in runs.items()}, rounds=7)
        yield {"name": f"{kind} of f16 {axis}, beside eager", "shape": shape, "times": times}

    out = torch.full_like(values, torch.nan)
    assert_softmax(fb.softmax(values, dim, out=out), values, dim)
    runs = {"fewbits": fb.softmax, "PyTorch": torch.softmax}
    times = race_on_host(
        {name: [partial(run, x, dim, out=out) for x in inputs] for name, run in runs.items()}, rounds=5
    )
    yield {"name": f"softmax of f16 {axis} with `out=`, beside eager", "shape": shape, "times": times}


def attention(queries: int, keys: int, heads: int = 16, group: int = 4, size: int = 128) -> Iterator[dict[str, Any]]:
    """Causal. PyTorch is given float32 too, which is faster where the processor has no bfloat16 instructions."""
    q, k, v = torch.randn(1, heads, queries, size), *torch.randn(2, 1, heads // group, keys, size)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)

    def calls(run: Any, dtype: torch.dtype, format: str | None = None) -> list[Any]:
        def held(x: torch.Tensor) -> Any:
            return fb.quantize(x, format) if format else x.to(dtype, copy=True)

        count = 1 if queries > 1 else sets_for(2 * held(k).nbytes, "cpu")
        return [partial(run, q.to(dtype), held(k), held(v)) for _ in range(count)]

    for dtype, format in ((torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "fp8_row")):
        own, name = calls(partial(fb.attention, causal=True), dtype, format), str(dtype).removeprefix("torch.")
        assert_attention(own[0](), *own[0].args, causal=True)
        times = race_on_host({"fewbits": own, "PyTorch": calls(sdpa, dtype)}, rounds=5)
        name = f"attention of {heads} heads over {heads // group} of {format or name}, beside {name}"
        yield {"name": name, "shape": (queries, keys, size), "times": times}


def measure() -> Iterator[dict[str, Any]]:
    for element in ("int8", "uint16"):
        yield from integers(element)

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

    yield many_integers("int8_row", "int8_row")
    yield many_integers("int8[1,32]", "int4[1,32]:scale=f16")
    yield one_row_each()
    yield from one_row()
    for shape, dim in (((SIZE, SIZE), 1), ((SIZE, SIZE), 0), ((1 << 18, 64), 1), ((128, 1 << 17), 1)):
        yield from reductions(shape, dim)
    yield from attention(1, 16384)
    yield from attention(1024, 1024)
