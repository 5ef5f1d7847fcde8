"""The CPU's GEMMs: every format in each kernel, exact integers, groups, epilogues and batch invariance."""

import itertools

import pytest
import torch
from cpu_check import before_a_guard_page, needs_mprotect
from gemm_check import assert_product
from tensors import assert_same_bits

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.cpu.jit.compile import _native
from fewbits._ops.gemm import lowering

F32, BF16 = torch.float32, torch.bfloat16
FORMATS = [
    "fp8_tensor",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int8_row",
    fb.Format("int4", (2, 96), zero_point=True),
    "int4_1x128",
    fb.Format("e5m2", (16, 48)),
    fb.Format("e2m1", (1, 16), scale="e4m3", divide_global=True),
    fb.Format("uint4", (1, 32), zero_point=True),
    fb.Format("uint8", (3, 64), zero_point=True),
    fb.Format("int8", (1, -1), zero_point=True, arithmetic="executorch", scale="f64"),
]


def poisoned(*shape):
    return torch.full(shape, torch.nan)


def small(*shape):
    """Integers whose sums are exact in float32, in any order."""
    return torch.randint(-3, 4, shape).float()


def codes(rows, depth, block, low=-128, high=128):
    q = fb.QTensor.empty((rows, depth), fb.Format("int8", block), device="cpu")
    q.data.random_(low, high)
    q.scale.fill_(1)
    return q


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_each_format_in_each_kernel(format):
    for rows, columns, depth in [(1, 37, 1100), (7, 18, 333), (2, 5, 7), (19, 37, 1101)]:
        x = torch.randn(rows, depth)
        w = fb.quantize((torch.randn(columns, depth) + 1) * torch.rand(columns, 1), format)
        assert_product(fb.gemm(x, w, out=poisoned(rows, columns)), x, w)
        assert_product(fb.gemm(w, x, out=poisoned(columns, rows)), w, x)


@pytest.mark.parametrize("format", ["mxfp4", "int8_row"])
@pytest.mark.parametrize("rows", [2, 19])
def test_weights_with_gaps_along_k(format, rows):
    x, q = torch.randn(rows, 600), fb.quantize(torch.randn(21, 600), format)
    w = fb.QTensor(q.data.T.contiguous().T, q.scale, format)
    assert_product(fb.gemm(x.T.contiguous().T, w, out=poisoned(rows, 21)), x, q)


@needs_mprotect
@pytest.mark.parametrize("format", [None, "nvfp4", "fp8_128x128", "uint4[1,32]:zero_point=True"])
def test_transposed_weights_are_read_where_they_are(format):
    values = torch.randn(144, 603)
    q = fb.quantize(values, format) if format else values
    data = before_a_guard_page((q.data if format else q).T.contiguous()).T
    parts = {"zero_point": q.zero_point, "global_scale": q.global_scale, "shape": q.shape} if format else {}
    w, x = fb.QTensor(data, q.scale, format, **parts) if format else data, torch.randn(7, 603)
    whole = fb.gemm(x, w, out=poisoned(7, 144))
    assert_product(whole, x, q)
    assert_same_bits(fb.gemm(x[5:6], w), whole[5:6])


def test_nan_reaches_its_own_sums_with_4_bit_weights():
    x, w = torch.randn(3, 1100), fb.quantize(torch.randn(21, 1100), "int4_1x128")
    expected = fb.gemm(x, w)
    x[1, 70], w.scale[4, 2] = torch.nan, torch.nan
    expected[1], expected[:, 4] = torch.nan, torch.nan
    torch.testing.assert_close(fb.gemm(x, w), expected, rtol=0, atol=0, equal_nan=True)


def test_4_bit_sums_that_overflow_before_they_are_scaled():
    x, w = small(3, 1100), fb.quantize(small(21, 1100), "int4_1x128")
    w.scale.fill_(2.0**-120)
    assert torch.equal(fb.gemm(x * 2.0**125, w), x @ (fb.dequantize(w) * 2.0**125).T)


@pytest.mark.parametrize("rows", [1, 19])
def test_the_end_codes_of_e8m0(rows):
    scale = torch.tensor([[0], [255], [254]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    w = fb.QTensor(torch.full((3, 32), 0.5).to(torch.float8_e4m3fn), scale, "mxfp8")
    result = fb.gemm(torch.full((rows, 32), 2.0**-4), w)
    assert (result[:, 0] == 2.0**-127).all() and result[:, 1].isnan().all() and (result[:, 2] == 2.0**127).all()


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 5, 4096), (2, 19, 1001), (7, 3, 150_000), (70, 300, 2048)])
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_sums_are_exact_and_rounded_once(rows, columns, depth, transposed):
    x, w = codes(rows, depth, (1, -1), 100), codes(columns, depth, (1, -1), 100)
    x.data[0], w.data[0] = -128, -128  # 150,000 such products overflow int32
    w.data[1, depth // 2 :] *= -1  # a sum in float32 would lose the small difference of two large halves
    w = fb.QTensor(w.data.T.contiguous().T, w.scale, w.format) if transposed else w
    expected = (x.data.double() @ w.data.double().T).float()
    assert torch.equal(fb.gemm(x, w, out=poisoned(rows, columns)), expected)


@pytest.mark.parametrize(
    ("x_block", "w_block", "depth"),
    [((1, 32), (3, 96), 1000), ((1, 128), (1, -1), 1024), (None, (16, 48), 40000), ((1, 49152), (1, -1), 100_000)],
)
def test_int8_scales_apply_to_each_block_s_sum(x_block, w_block, depth):
    x, w = codes(7, depth, x_block), codes(21, depth, w_block)
    for q in (x, w):
        q.scale.copy_(2.0 ** torch.randint(-2, 3, q.scale.shape))
    left, right = _reference.exact(x), _reference.exact(w)
    # Only the total of each slice of 32,768 or fewer is rounded, and its sum with the slices before it.
    largest = torch.einsum("mk,nk->mnk", left, right).cumsum(-1).abs().amax(-1)
    error = (fb.gemm(x, w, out=poisoned(7, 21)) - left @ right.T).abs()
    assert (error <= largest * 3 * 2.0**-24 * -(-depth // 32000)).all()


SIZES = [[0, 1, 0, 8, 9, 3, 140, 0], [0, 0, 0], [1] * 40, [2, 0, 1, 0, 0, 0, 0, 0] * 128]


@pytest.mark.parametrize("sizes", SIZES, ids=len)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_groups_of_any_size_and_the_rows_after_them(sizes, dtype):
    offs = torch.tensor(sizes).cumsum(0).to(dtype).repeat_interleave(2)[::2]
    x, w, bias = small(sum(sizes) + 70, 50), small(len(sizes), 21, 50), small(len(sizes), 21)
    parts = [rows @ w[i].T + bias[i] for i, rows in enumerate(x[:-70].split(sizes))]
    result = fb.grouped_gemm(x, w, offs, bias=bias, out=poisoned(len(x), 21))
    assert torch.equal(result, torch.cat([*parts, torch.zeros(70, 21)]))


def test_rows_past_a_count_are_not_written():
    counts, x, w = torch.tensor([0, 1, 20, 8, 9]), small(5, 20, 50), small(5, 21, 50)
    result = fb.grouped_gemm(x, w, counts=counts, out=torch.full((5, 20, 21), 0.5))
    assert torch.equal(result, torch.where(torch.arange(20)[:, None] < counts[:, None, None], x @ w.mT, 0.5))


def test_the_kernel_clamps_bounds_that_change_after_they_are_checked(monkeypatch):
    monkeypatch.setattr(lowering, "_checking_groups", lambda plan, *_: plan)
    x, w = small(23, 31), small(5, 13, 31)  # used nowhere else: the plan is remembered
    bad, good = torch.tensor([[-5, 12, 3, 1 << 40, 20], [0, 12, 12, 23, 23]])
    assert torch.equal(fb.grouped_gemm(x, w, bad, out=poisoned(23, 13)), fb.grouped_gemm(x, w, good))
    x, counts = x.expand(5, -1, -1), bad.clamp(0, 23)
    results = [fb.grouped_gemm(x, w, counts=each, out=torch.zeros(5, 23, 13)) for each in (bad, counts)]
    assert torch.equal(*results)


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4"])
def test_a_pair_is_quantized_in_the_epilogue(format):
    for rows, columns in itertools.product([3, 37], [5, 129, 1101]):
        x, gate, up = small(rows, 40), small(columns, 40), small(columns, 40)
        residual = small(columns, rows).T
        epilogue = fb.fuse(lambda g, u, r: (g * u + r, g), residual)
        quantized, plain = fb.gemm(x, (gate, up), epilogue=epilogue, to=(format, F32))
        assert torch.equal(plain, x @ gate.T)
        assert_same_bits(quantized, _reference.quantize(plain * (x @ up.T) + residual, quantized.format))


def test_a_pair_of_int8_weights_keeps_each_one_s_sums():
    x, gate, up = (codes(rows, 40000, (1, -1), -3, 4) for rows in (7, 37, 37))
    results = fb.gemm(x, (gate, up), epilogue=fb.fuse(lambda g, u: (g, u)), to=F32)
    assert all(
        torch.equal(result, x.data.float() @ w.data.float().T) for result, w in zip(results, (gate, up), strict=True)
    )


@pytest.mark.parametrize("rows", [3, 37])
def test_fused_operands_with_blocks_of_any_size(rows):
    a, b, factor = small(rows, 1100), small(1100), 2.0
    q = fb.QTensor(small(21, 1100).to(torch.int8), 2.0 ** small(11, 220), fb.Format("int8", (2, 5)))
    result = fb.gemm(fb.fuse(lambda a, b: (a + b) * factor, a, b), fb.fuse(lambda q: (q * 0.5).float(), q))
    assert torch.equal(result, (a + b) @ fb.dequantize(q).T)


@pytest.mark.parametrize("format", [None, "fp8_128x128", "nvfp4"])
def test_batch_invariance(format):
    x, values = torch.randn(257, 1003), torch.randn(3, 41, 1003)
    x[5, 7] = torch.inf
    w = values if format is None else fb.quantize(values, format)
    with fb.options(batch_invariant=True):
        whole = fb.gemm(x, w[1])
        for first, stop in [(0, 1), (6, 7), (4, 6), (3, 6), (1, 10), (100, 257)]:
            assert_same_bits(fb.gemm(x[first:stop], w[1]), whole[first:stop])
            assert_same_bits(fb.grouped_gemm(x, w, torch.tensor([first, stop, 257]))[first:stop], whole[first:stop])


def test_only_a_new_program_compiles_anything():
    def multiply(rows, columns, depth, **options):
        x = fb.quantize(torch.ones(rows, depth), "fp8_1x128")
        fb.gemm(x, fb.quantize(torch.ones(columns, depth), "fp8_128x128"), **options)

    multiply(2, 40, 300)
    multiply(20, 40, 300, out=torch.empty(40, 20, dtype=BF16).T)
    compiled = _native.cache_info().misses
    for rows in (1, 3, 4, 8, 9, 200):
        multiply(rows, 130, 1000, out=torch.empty(130, rows, dtype=BF16).T)
    assert _native.cache_info().misses == compiled
    for rows in (1, 200):
        multiply(rows, 130, 1000, epilogue=fb.fuse(lambda product: product.abs().sqrt().tanh()))
    assert _native.cache_info().misses == compiled + 1
