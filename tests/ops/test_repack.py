"""Moving packed codes, against a code at a time."""

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits._ops.cast.repack import reordered, swap_nibbles, turned

AWQ = (0, 2, 4, 6, 1, 3, 5, 7)


@pytest.fixture(params=["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    with fb.options(**({} if request.param == "cuda" else {"backend": request.param})):
        yield "cuda" if request.param == "cuda" else "cpu"


def packed(codes, bits, places=None):
    """Words along the last axis."""
    codes = F.pad(codes, (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    return (codes[..., list(places or range(32 // bits))] << bits * torch.arange(32 // bits)).sum(2).int()


def unpacked(data, bits, columns):
    assert data.dtype == torch.uint8 and data.shape[1] == -(-columns * bits // 8)
    return (data if bits == 8 else torch.stack([data & 15, data >> 4], 2).flatten(1))[:, :columns].long().cpu()


@pytest.mark.parametrize("shape", [(256, 128), (1, 8), (139, 203), (24, 72)])
@pytest.mark.parametrize(("bits", "nibbles"), [(4, None), (8, None), (4, AWQ)])
def test_codes_are_turned_and_reordered(place, bits, nibbles, shape):
    codes, order = torch.randint(2**bits, shape), torch.randperm(shape[1])
    words = (packed(codes, bits).T if nibbles is None else packed(codes.T, 4, nibbles)).contiguous().to(place)
    data = turned(words, bits, shape, None, nibbles)
    assert torch.equal(unpacked(data, bits, shape[1]), codes)
    for found in (turned(words, bits, shape, order.to(place), nibbles), reordered(data, bits, order.to(place))):
        assert torch.equal(unpacked(found, bits, shape[1]), codes[:, order])


def test_nibbles_are_swapped(place):
    data = torch.randint(256, (70,), dtype=torch.uint8, device=place)
    wanted = torch.cat([data[:67] % 16 * 16 + data[:67] // 16, data[67:]])
    swap_nibbles(data[:67])
    assert torch.equal(data, wanted)
