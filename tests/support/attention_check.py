"""Operands for attention, and holding its result to float64, element by element."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from tensors import INTEGERS, operand, poisoned
from torch.utils._pytree import tree_map

import fewbits as fb
from fewbits._reference import exact
from fewbits._reference.operations import attention as reference

FP8 = ("e4m3", "e5m2")


def operands(device, kinds, batch=2, heads=(4, 2), lengths=(5, 70), size=32, v_size=None):
    """q, k and v. `kinds` is a dtype, or a dtype or a format for each."""
    kinds = (kinds,) * 3 if isinstance(kinds, torch.dtype) else kinds
    shapes = [(heads[0], lengths[0], size), (heads[1], lengths[1], size), (heads[1], lengths[1], v_size or size)]
    return [operand(batch, *shape, kind=kind, device=device) for shape, kind in zip(shapes, kinds, strict=True)]


def attend(q, k, v, dtype=torch.float32, **options):
    """Checks one call, which writes over NaN."""
    out = poisoned(*q.shape[:3], v.shape[3], device=q.device, dtype=dtype)
    given = fb.attention(q, k, v, out=out, **options)
    result, lse = given if options.pop("return_lse", False) else (given, None)
    assert result is out
    assert_attention(out, q, k, v, lse, **options)
    return out


class Paged(NamedTuple):
    arguments: tuple  # those of `paged_attention`, up to `lengths`
    requests: list  # each one's q, k and v, as a batch of one


def paged(device, kinds, requests, heads=(4, 2), size=32, v_size=None, page=16, padding=0, latent=False):
    """`requests` are counts of queries and of keys. The pages are shuffled, and all that is not in use is NaN."""
    queries, keys = ([0, *accumulate(each)] for each in zip(*requests, strict=True))
    q, k, v = operands(device, kinds, 1, heads, (queries[-1] + padding, max(keys[-1], 1)), size, v_size)
    width = max(-(-length // page) for _, length in requests) + 1
    table = torch.randperm(len(requests) * width).view(-1, width)
    slots = torch.cat(
        [
            row[torch.arange(n) // page] * page + torch.arange(n) % page
            for row, (_, n) in zip(table, requests, strict=True)
        ]
    )

    def scattered(x):
        if isinstance(x, fb.QTensor):
            by_token = x.format.block == (1, -1)
            return fb.QTensor(scattered(x.data), scattered(x.scale) if by_token else x.scale, x.format)
        pages = poisoned(table.numel(), heads[1], page, x.shape[3], device=device, dtype=x.dtype)
        bits = INTEGERS[x.itemsize]
        pages.view(bits)[slots // page, :, slots % page] = x.view(bits)[0, :, : keys[-1]].transpose(0, 1)
        return pages

    k_pages = scattered(k)
    v, v_pages = (k[..., :v_size], k_pages[..., :v_size]) if latent else (v, scattered(v))
    packed = tree_map(lambda part: part[0].transpose(0, 1) if part.ndim else part, q)
    counts = [each.to(device, torch.int32) for each in (table, torch.tensor(queries), torch.tensor(keys).diff())]
    spans = zip(pairwise(queries), pairwise(keys), strict=True)
    dense = [(q[:, :, a:b], k[:, :, c:d], v[:, :, c:d]) for (a, b), (c, d) in spans]
    return Paged((packed, k_pages, v_pages, *counts), dense)


def attend_paged(case, dtype=torch.float32, causal=True, **options):
    """Checks one call, which writes over NaN, against attention without pages."""
    q, _, v, _, starts, _ = case.arguments
    out = poisoned(*q.shape[:2], v.shape[3], device=q.device, dtype=dtype)
    result, lse = fb.paged_attention(*case.arguments, causal=causal, return_lse=True, out=out, **options)
    assert result is out and not out[starts[-1] :].any()
    for (first, end), own in zip(pairwise(starts.tolist()), case.requests, strict=True):
        if first < end and own[1].shape[2]:
            found = [each[first:end].transpose(0, 1)[None] for each in (out, lse)]
            assert_attention(found[0], *own, found[1], causal=causal, **options)
        else:
            assert not out[first:end].any()
    return out


def _element(x):
    return x.format.element if isinstance(x, fb.QTensor) else x.dtype


def assert_attention(result, q, k, v, lse=None, **options):
    """Asserts that every element is within its own error bound, and NaN exactly where it should be.

    The bound is half a unit in the result's last place, plus a share of S = weights @ |v|:

    - A weight is rounded to the 16-bit type of the second product, and a value that is decoded may be too.
    - Where that product is in FP8 a weight keeps 4 bits, and the instruction's sums 10. A faint weight is also off by
      up to 2^-18 of the largest among its 128 keys, which comes to 2^-11 of the largest value.
    - A score is off by a share of scale * |q| @ |k|.T, which `gemm_check` derives. It changes a weight, and the sum
      of the weights, by as much.
    - Exponentials and sums in float32 add 64 units of 2^-24 for arguments up to 32, and more as the square root
      of the keys.

    The log-sum-exp has the errors of the last two, and its own few roundings.
    """
    expected, expected_lse = reference(q, k, v, return_lse=True, **options)
    size = reference(q, k, exact(v).abs(), **options)
    plain = [each.dtype for each in (v, q, k) if isinstance(each, torch.Tensor)]
    if plain[:1] == [torch.float32]:
        rounding = 0
    else:
        rounding = torch.finfo(v.dtype).eps / 2 if isinstance(v, torch.Tensor) else 2 * 2.0**-8
    in_fp8 = result.is_cuda and _element(k) in FP8 and _element(q) in (*FP8, torch.bfloat16)
    share = 2.0**-10 if in_fp8 else (4 * q.shape[3] ** 0.5 + 8) * 2.0**-24
    keys, values = (exact(x).abs().nan_to_num(0, 0).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    largest = (exact(q).abs() @ keys.mT).amax(-1, keepdim=True) * options.get("scale", q.shape[3] ** -0.5)
    largest = largest.nan_to_num(0) if "query_lengths" in options else largest  # those not in use may be anything
    of_weights = 2 * share * largest + (4 * k.shape[2] ** 0.5 + 64) * 2.0**-24
    error = (rounding + of_weights) * size
    if in_fp8 and not plain and _element(v) in FP8 and v.scale.numel() <= v.shape[1] and 64 < v.shape[3] <= 128:
        error += (2.0**-4 + 2.0**-10) * size + 2.0**-11 * values.amax(2, keepdim=True)
    if lse is not None:
        assert lse.dtype == torch.float32 and torch.equal(lse.isneginf(), expected_lse.isneginf())
        off = (lse - expected_lse).abs() - of_weights[..., 0] - 2.0**-21 * expected_lse.abs()
        assert (off <= 0)[expected_lse.isfinite()].all(), "the log-sum-exp is out of bounds"
    info = torch.finfo(result.dtype)
    bound = error + (expected.abs() + error + info.smallest_normal) * info.eps / 2
    assert result.shape == expected.shape
    assert torch.equal(result.isnan(), expected.isnan()), "NaN in the wrong places"
    excess = ((result.double() - expected).abs() / bound).masked_fill(expected.isnan(), 0)
    place = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    assert (excess <= 1).all(), (
        f"{int((excess > 1).sum())} of {excess.numel()} elements are out of bounds; at {place} the result is "
        f"{result[place].item()} for {expected[place].item()}, {excess.max().item():.3g} times the bound"
    )
