"""Sorting, scattering and combining the rows of a mixture of experts."""

import pytest
import torch
from tensors import assert_same_bits

from fewbits._kernels.cpu import moe
from fewbits._reference import operations as reference


@pytest.mark.parametrize(("tokens", "choices", "experts"), [(1, 1, 1), (7, 3, 5), (300, 8, 1000)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_pairs_are_sorted_stably_and_unknown_experts_get_no_row(tokens, choices, experts, dtype):
    index = torch.randint(-2, experts + 2, (choices, tokens), dtype=dtype).T
    index[0, 0] = torch.iinfo(dtype).min  # the low half of int64's is expert 0
    places, offs = (torch.full(shape, -7, dtype=torch.int32) for shape in (index.shape, (experts,)))
    moe.sort_pairs(index, places, offs)
    assert all(map(torch.equal, (places, offs), reference.sort_pairs(index, experts)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_are_scattered_to_their_places_alone(dtype, transposed):
    places, _ = reference.sort_pairs(torch.randint(-1, 5, (9, 3)), 4)
    rows, expected = torch.randint(1, 100, (9, 37)).to(dtype), torch.zeros(29, 39, dtype=dtype)
    frame = expected.T.contiguous().T if transposed else expected.clone()
    moe.scatter_rows(rows, places, frame[1:-1, 1:-1])
    expected[1:-1, 1:-1] = reference.scatter_rows(rows, places)
    assert torch.equal(frame, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("columns", [1, 16, 83])
def test_each_product_is_rounded_and_added_in_order(dtype, columns):
    places, offs = reference.sort_pairs(torch.randint(-1, 5, (9, 3)), 4)
    rows, weights = torch.randn(27, columns).to(dtype), torch.rand(3, 9).to(dtype).T
    rows[offs[-1] :] = torch.nan
    assert_same_bits(moe.combine_rows(rows, places, weights), reference.combine_rows(rows, places, weights))
