"""Attention on the CPU: the edges of its tiles, its memory, and what it compiles."""

import pytest
import torch
from attention_check import attend, operands
from cpu_check import before_a_guard_page, needs_mprotect

import fewbits as fb
from fewbits._kernels.cpu.jit.compile import _native

BF16 = torch.bfloat16


@needs_mprotect
@pytest.mark.parametrize(("queries", "size"), [(1, 32), (1, 21), (19, 32), (19, 21)])
def test_no_byte_past_the_kv_cache_is_touched(queries, size):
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
        return _native.cache_info().misses

    run(1, 100)
    compiled = run(20, 100)
    assert {run(queries, keys) for queries in (1, 21, 50) for keys in (17, 128, 399)} == {compiled}
