"""The kernels that write new tokens to a KV cache, and a router's top-k, on every backend."""

from functools import partial

import pytest
import torch
from attention_check import assert_attention
from fused_cases import CACHES, F32

import fewbits as fb
from fewbits._ops.fused.experts import top_k
from fewbits._ops.fused.kv_cache import decode_attention, write_cache


def drawn(shape, kind, device):
    return torch.rand(shape, device=device) < 0.7 if kind == torch.bool else torch.randn(shape, device=device).to(kind)


def prepared(heads, which):
    """The queries or the keys in float64, as [batch, heads, tokens, size], and the size of their terms."""
    x = heads[which].double().transpose(1, 2)
    if heads.norms:
        weight, offset, eps, *_ = heads.norms[which]
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + offset)
    if heads.rotation is None:
        return x, x.abs()
    cos, sin, width, interleaved = heads.rotation
    cos, sin = (each.double().repeat(1, 1, 1, width // each.shape[-1]) for each in (cos, sin))
    own = x[..., :width]
    a, b = (own[..., ::2], own[..., 1::2]) if interleaved else own.chunk(2, -1)
    turned = torch.stack([-b, a], -1 if interleaved else -2).flatten(-2)
    result, size = x.clone(), x.abs()
    result[..., :width], size[..., :width] = own * cos + turned * sin, (own * cos).abs() + (turned * sin).abs()
    return result, size


def assert_prepared(actual, heads, which):
    """A backend may round after the norm, and does after the rotation."""
    exact, size = prepared(heads, which)
    assert ((actual - exact).abs() <= (torch.finfo(actual.dtype).eps + 2.0**-20) * size + 2.0**-23).all()


def assert_appended(cache, before, heads, position):
    new = slice(position, position + heads.q.shape[1])
    assert_prepared(cache[0][:, :, new], heads, 1)
    before[0][:, :, new], before[1][:, :, new] = cache[0][:, :, new], heads.v.transpose(1, 2)
    assert all(torch.equal(a.nan_to_num(7.0), b.nan_to_num(7.0)) for a, b in zip(cache, before, strict=True))


@pytest.mark.parametrize("case", CACHES, ids=str)
def test_a_chunk_is_appended(device, case):
    make = partial(drawn, device=device)
    heads, cache, position = case.heads_of(make, 3), case.cache(make), case.capacity - 3
    before = [each.clone() for each in cache]
    assert_prepared(write_cache(heads, *cache, torch.tensor(position, device=device)), heads, 0)
    assert_appended(cache, before, heads, position)


@pytest.mark.parametrize("fill", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("case", CACHES, ids=str)
def test_one_token_attends_to_all_before_it(device, case, fill):
    make, position = partial(drawn, device=device), int(fill * (case.capacity - 1))
    heads, cache, options = case.heads_of(make, 1), case.cache(make), case.options(make)
    for each in cache:
        each[:, :, position:] = torch.nan
    before, at = [each.clone() for each in cache], torch.tensor(position, device=device)
    tickets = torch.zeros(case.batch * case.heads[1], dtype=torch.int32, device=device)
    attend = partial(decode_attention, heads, *cache, at, tickets, **options, steady=True)
    result = attend(to=F32)
    assert_appended(cache, before, heads, position)
    assert not tickets.any() and torch.equal(attend(to=F32), result)
    q, used = write_cache(heads, *before, at), slice(position + 1)
    options["mask"] = options["mask"] if options["mask"] is None else options["mask"][..., used]
    by_head = result.view(case.batch, -1, 1, case.size)
    assert_attention(by_head, q, cache[0][:, :, used], cache[1][:, :, used], causal=True, **options)
    if case.to != F32:
        assert torch.equal(fb.dequantize(attend(to=case.to)), fb.dequantize(fb.quantize(result, case.to)))


@pytest.mark.parametrize("normalized", [False, True])
def test_top_k(device, normalized):
    logits = torch.stack([torch.randperm(60) / 8 - 4 for _ in range(5)]).to(device, torch.bfloat16)
    index, weights = top_k(logits, 6, normalized)
    exact, places = logits.double().softmax(-1).topk(6)
    assert torch.equal(index.long(), places)
    torch.testing.assert_close(weights.double(), exact / (exact.sum(-1, True) if normalized else 1), rtol=2e-6, atol=0)
