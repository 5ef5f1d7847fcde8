"""int8 activations by integer weights: each block is summed exactly, with every instruction set."""

import pytest
import torch
from cpu_check import before_a_guard_page, needs_mprotect
from gemm_check import assert_product
from tensors import assert_same_bits

import fewbits as fb
from fewbits import _reference

F32 = torch.float32
PAIRINGS = [
    ("int8[1,64]", "int4_1x128"),
    ("int8_row", "uint4[1,32]:zero_point=True"),
    ("int8[1,16]", "uint8[3,48]:zero_point=True"),
    ("int8[2,96]", "int8_row"),
]


def random_codes(shape, format):
    """Any codes and zero points, with scales of 1."""
    q = fb.QTensor.empty(shape, format, device="cpu")
    q.data.view(torch.uint8).random_(256)
    q.scale.fill_(1)
    if q.zero_point is not None:
        q.zero_point.random_(16)
    return q


@pytest.mark.parametrize(("x_format", "w_format"), PAIRINGS)
def test_at_the_edges_of_tiles_and_steps(x_format, w_format):
    sizes = [(1, 37, 1152), (2, 130, 576), (3, 5, 7), (4, 1030, 64), (1, 18, 333), (5, 17, 2112), (131, 150, 1100)]
    for rows, columns, depth in sizes:
        x = fb.quantize(torch.randn(rows, depth) * torch.rand(rows, 1), x_format)
        w = fb.quantize((torch.randn(columns, depth) + 1) * torch.rand(columns, 1), w_format)
        assert "in integers" in fb.explain(fb.gemm, x, w).reason
        assert_product(fb.gemm(x, w, out=torch.full((rows, columns), torch.nan)), x, w)


def transposed(q, place=lambda data: data):
    return fb.QTensor(place(q.data.mT.contiguous()).mT, q.scale, q.format, zero_point=q.zero_point, shape=q.shape)


@needs_mprotect
@pytest.mark.parametrize(("x_format", "w_format"), PAIRINGS)
def test_transposed_weights(x_format, w_format):
    for rows, columns, depth in [(1, 16, 64), (4, 2096, 192), (3, 48, 33_408), (2, 37, 128), (1, 32, 100)]:
        x = fb.quantize(torch.randn(rows, depth) * torch.rand(rows, 1), x_format)
        w = fb.quantize((torch.randn(columns, depth) + 1) * torch.rand(columns, 1), w_format)
        out = torch.full((rows, columns), torch.nan)
        assert_product(fb.gemm(x, transposed(w, before_a_guard_page), out=out), x, w)


@pytest.mark.parametrize(("x_format", "w_format"), PAIRINGS[:2])
@pytest.mark.parametrize("rows", [2, 9])
def test_the_largest_codes_overflow_no_narrow_sum(x_format, w_format, rows):
    x, w = random_codes((rows, 1024), x_format), random_codes((32, 1024), w_format)
    x.data[0], x.data[1], w.data[0], w.data[1], w.data[2] = -128, 127, 0x77, 0x88, 0xFF
    for each in (w, transposed(w)):
        assert torch.equal(fb.gemm(x, each, to=F32), _reference.gemm(x, w, None, F32))


@pytest.mark.parametrize("rows", [1, 9])
def test_an_earlier_nan_does_not_reach_a_piece_of_padding(rows):
    x, w = random_codes((rows, 48), "int8[1,16]"), random_codes((40, 48), "uint8[3,48]:zero_point=True")
    poison = [random_codes((size, 64), each.format) for size, each in ((rows, x), (40, w))]
    for each in poison:
        each.scale.fill_(torch.nan)
    assert fb.gemm(*poison, to=F32).isnan().all()
    assert torch.equal(fb.gemm(x, w, to=F32), _reference.gemm(x, w, None, F32))


@needs_mprotect
@pytest.mark.parametrize("format", ["int4[1,32]:scale=f16", "uint4[1,32]:zero_point=True"])
@pytest.mark.parametrize("depth", [64, 576, 960, 33_408])
def test_groups_of_32_give_the_same_bits_however_their_scales_lie(format, depth):
    x, w = fb.quantize(torch.randn(3, depth), "int8[1,32]"), fb.quantize(torch.randn(2, 37, depth) + 1, format)
    parts = [each if each is None else before_a_guard_page(each.contiguous()) for each in (w.scale, w.zero_point)]
    by_rows, offs = fb.QTensor(w.data, parts[0], format, zero_point=parts[1]), torch.tensor([1, 3])
    result = fb.grouped_gemm(x, by_rows, offs, to=F32)
    assert_product(result[1:], x[1:], w[1])
    assert_same_bits(result, fb.grouped_gemm(x, w, offs, to=F32))


@pytest.mark.parametrize("rows", [1, 9])
def test_a_zero_point_that_could_wrap_a_sum_gives_nan(rows):
    x, w = random_codes((rows, 1024), "int8_row"), random_codes((3, 1024), "uint8[1,-1]:zero_point=True")
    x.data[0], w.zero_point[:, 0] = -128, torch.tensor([-(1 << 14), 1 << 14, 1 << 20])
    result = fb.gemm(x, w, to=F32)
    assert torch.equal(result[:, :2], _reference.gemm(x, w, None, F32)[:, :2]) and result[:, 2].isnan().all()


@pytest.mark.parametrize(("columns", "layout"), [(150, lambda w: w), (144, transposed)], ids=["dense", "transposed"])
def test_groups_take_either_kernel_and_a_pair_shares_x(columns, layout):
    sizes = [0, 1, 4, 5, 0, 140, 2]
    x = fb.quantize(torch.randn(sum(sizes), 256), "int8[1,64]")
    pair = [layout(fb.quantize(torch.randn(len(sizes), columns, 256), "int4_1x128")) for _ in range(2)]
    offs = torch.tensor(sizes).cumsum(0)
    results = fb.grouped_gemm(x, pair, offs, epilogue=fb.fuse(lambda g, u: (g, u)), to=F32)
    for result, w in zip(results, pair, strict=True):
        for group, (end, size) in enumerate(zip(offs.tolist(), sizes, strict=True)):
            assert_product(result[end - size : end], x[end - size : end], w[group])


@pytest.mark.parametrize(("columns", "layout"), [(37, lambda w: w), (48, transposed)], ids=["dense", "transposed"])
def test_batch_invariance(columns, layout):
    x = fb.quantize(torch.randn(41, 1152), "int8[1,64]")
    w = layout(fb.quantize(torch.randn(columns, 1152), "int4_1x128"))
    with fb.options(batch_invariant=True):
        whole = fb.gemm(x, w, to=F32)
        for first, stop in [(0, 1), (4, 6), (3, 6), (1, 10)]:
            assert_same_bits(fb.gemm(x[first:stop], w, to=F32), whole[first:stop])


@needs_mprotect
@pytest.mark.parametrize("rows", [1, 9])
def test_no_byte_past_a_tensor_is_read(rows):
    def guarded(q):
        return fb.QTensor(before_a_guard_page(q.data), before_a_guard_page(q.scale.T).T, q.format, shape=q.shape)

    for depth in (64, 130, 384):
        x, w = (fb.quantize(torch.randn(size, depth), f) for size, f in zip((rows, 19), PAIRINGS[0], strict=True))
        assert_product(fb.gemm(guarded(x), guarded(w), to=F32), x, w)
