"""What is particular to `reduce` and `softmax` on the CPU: their tiles' edges and their memory."""

import random

import pytest
import torch
from cpu_check import before_a_guard_page, needs_mprotect
from reduction_check import assert_reduced, assert_softmax, terms
from tensors import LAYOUTS, assert_same_bits, in_layout, operand, poisoned, relaid

import fewbits as fb
from fewbits._kernels.cpu.reduce import kernel, softmax

F32, BF16 = torch.float32, torch.bfloat16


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
    for shape, dim in (((2, 2 * kernel.CHUNK_COLUMNS + extra), 1), ((2 * kernel.CHUNK_ROWS + extra, 19), 0)):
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
