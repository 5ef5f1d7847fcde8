"""What is particular to `reduce`, `softmax` and `attention` on the CPU: their tiles' edges, memory and threads."""

import os
import platform
import random
import sys

import pytest
import torch
from attention_check import attend, operands
from reduction_check import assert_reduced, assert_softmax, terms
from tensors import LAYOUTS, assert_same_bits, in_layout, operand, poisoned, relaid

import fewbits as fb
from fewbits._kernels.cpu.jit import compile as native
from fewbits._kernels.cpu.reduce import kernel as reduce
from fewbits._kernels.cpu.reduce import softmax
from tests.kernels.cpu.test_cpu import before_a_guard_page, run_python

F32, BF16 = torch.float32, torch.bfloat16
needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def check_softmax(x, dim, values=None, out=None):
    out = poisoned(*x.shape, device="cpu", dtype=F32) if out is None else out
    assert_softmax(fb.softmax(x, dim, out=out), x if values is None else values, dim)


def random_axes():
    shape = [random.choice([1, 2, 3, 8, 15, 16, 17, 40, 70]) for _ in range(random.randint(1, 3))]
    shape.insert(random.randint(0, len(shape)), random.choice([1, 5, 33] + [300, 1100, 2100] * (len(shape) < 3)))
    return shape, sorted(random.sample(range(len(shape)), random.randint(1, len(shape))))


@pytest.mark.parametrize("invariant", [False, True])
def test_random_shapes_and_layouts(invariant):
    with fb.options(batch_invariant=invariant):
        for _ in range(40):
            shape, dims = random_axes()
            x = relaid(terms(shape, "sum", dims, F32, "cpu"), random.choice(LAYOUTS))
            assert_reduced(x, "sum", dims)
            check_softmax(x, dims[0], out=relaid(poisoned(*shape, device="cpu", dtype=F32), random.choice(LAYOUTS)))


@pytest.mark.parametrize(
    "format", ["mxfp4", fb.Format("int8", (3, 24)), fb.Format("uint4", (1, 48), zero_point=True)], ids=str
)
def test_blocks_and_nibbles_along_any_axis(format):
    for shape, layout in (((3, 37, 101), "contiguous"), ((2, 70, 6), "contiguous"), ((40, 5, 50), "stepped")):
        q = in_layout(operand(*shape, kind=format, device="cpu"), layout)
        values = fb.dequantize(q, F32)
        for dims in ([0], [1], [2], [0, 2], [0, 1, 2]):
            assert_reduced(q, "max", dims, values)
        with fb.options(batch_invariant=True):
            for dims in ([0], [1], [0, 2]):
                assert_same_bits(fb.reduce(q, "sum", dims, to=F32), fb.reduce(values, "sum", dims))


def test_an_invariant_sum_over_axes_that_do_not_merge():
    x = torch.randn(50, 3, 701)
    with fb.options(batch_invariant=True):
        assert_same_bits(fb.reduce(x, "sum", (0, 2))[1], fb.reduce(x[:, 1].contiguous(), "sum", None))


@pytest.mark.parametrize("extra", [0, 1])
def test_the_edges_of_chunks(extra):
    for shape, dim in (((2, 2 * reduce.CHUNK_COLUMNS + extra), 1), ((2 * reduce.CHUNK_ROWS + extra, 19), 0)):
        assert_reduced(terms(shape, "sum", [dim], F32, "cpu"), "sum", [dim])
    x = torch.randn(4, softmax.HELD + extra) + torch.linspace(0, 20, softmax.HELD + extra)
    x[1, : 3 * softmax.CHUNK], x[2], x[3, 5] = -torch.inf, -torch.inf, torch.nan
    check_softmax(x, 1)


@needs_mprotect
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (50, 3), (20, 7), (9, 131)])
def test_no_byte_past_a_row_is_touched(shape):
    x = before_a_guard_page(terms(shape, "sum", [0], F32, "cpu"))
    for dim in (0, 1):
        assert_reduced(x, "sum", [dim])
        check_softmax(x, dim, out=before_a_guard_page(torch.empty(shape)))


@needs_mprotect
@pytest.mark.parametrize(("queries", "size"), [(1, 32), (1, 21), (19, 32), (19, 21)])
def test_no_byte_past_the_keys_is_touched(queries, size):
    q, k, v = operands("cpu", (BF16, "fp8_row", BF16), lengths=(queries, 131), size=size)
    k = fb.QTensor(before_a_guard_page(k.data), before_a_guard_page(k.scale), k.format)
    mask = before_a_guard_page(torch.rand(queries, 131) < 0.8)
    attend(before_a_guard_page(q), k, before_a_guard_page(v), mask=mask)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 11, 16, 17, 193])
def test_attention_at_the_edges_of_its_strips(rows):
    attend(*operands("cpu", BF16, 1, (1, 1), (rows, 257), 64), causal=True, window=140)


def test_a_new_length_compiles_nothing():
    q, k, v = operands("cpu", (BF16, "fp8_row", "fp8_row"), lengths=(50, 400))

    def run(queries, keys):
        fb.attention(q[:, :, :queries], k[:, :, :keys], v[:, :, :keys], causal=True)
        return native._native.cache_info().misses

    run(1, 100)
    compiled = run(20, 100)
    assert {run(queries, keys) for queries in (1, 21, 50) for keys in (17, 128, 399)} == {compiled}


def test_the_bits_depend_on_neither_threads_nor_processors(monkeypatch):
    x, before = torch.randn(1500, 1300), torch.get_num_threads()
    q, k, v = operands("cpu", BF16, 1, (4, 1), (100, 900))

    def results(processors):
        monkeypatch.setattr(os, "cpu_count", lambda: processors)
        torch.set_num_threads(processors)
        # A plan remembers the processor count, so each count has strides of its own.
        own, keys = (
            torch.empty(*a.shape[:-1], a.shape[-1] + processors, dtype=a.dtype)[..., :-processors].copy_(a)
            for a in (x, k)
        )
        sums = [fb.reduce(own, "sum", dim) for dim in (0, 1, None)]
        attended = [fb.attention(q[:, :, :queries], keys, v, causal=True, to=F32) for queries in (3, 100)]
        return [*sums, fb.softmax(own, 0), fb.softmax(own, 1), *attended]

    try:
        for one, many in zip(results(1), results(7), strict=True):
            assert_same_bits(one, many)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="other processors have the instructions")
def test_a_processor_without_fma_or_float16_instructions_is_right():
    run_python("-m", "pytest", __file__, "-q", "-p", "no:cacheprovider", "-k", "no_byte", FEWBITS_TEST_GENERIC_CPU="1")
