"""What the soak draws. Each function gives a call, and a check of its result.

`choose` picks what a kernel is compiled for, and repeats its picks at each visit to a family. `vary` gives a new size
near the one that it is given, and the values are new too.
"""

import random
from functools import partial

import torch
from attention_check import assert_attention, operands
from gemm_check import assert_grouped, assert_product
from product_cases import BF16, EPILOGUES, FAMILIES, FP8, Case, Rows
from reduction_check import FLOAT_KINDS, INTEGER_DTYPES, INTEGER_KINDS, assert_reduced, assert_softmax, terms
from tensors import FLOATS, LAYOUTS, assert_same_bits, in_layout, operand, poisoned, relaid, varied

import fewbits as fb
from tests.ops import test_sweep
from tests.ops.test_attention import KINDS
from tests.ops.test_moe import assert_moe, biases, layer, step_by_step


def _layout(choose):
    return choose(["contiguous", "contiguous", "contiguous", choose(LAYOUTS)])


def _pairing(choose):
    return choose([FP8, FP8, BF16, ("fp8_row", "fp8_row"), *[choose(list(FAMILIES.values()))] * 3])


def _rows(layout, choose, vary):
    if layout == "dense":
        return Rows(layout, [vary(choose([1, 4, 8, 20, 40, 100, 300, 1000]))])
    typical = choose([2, 12, 50, 150])
    sizes = [vary(typical) * (random.random() < 0.8) for _ in range(choose([1, 3, 8, 20]))]
    return Rows(layout, sizes, random.randint(1, 5))


def _widths(choose, grouped):
    """N and K."""
    narrow = [64, 96, 128, 131, 256, 320, 576]
    sizes = [*narrow, 1024, 2112, 4608]
    return choose(narrow if grouped else sizes), choose(sizes)


def elementwise(choose, vary, device):
    return test_sweep.random_call(choose(test_sweep.KINDS), vary(choose([1, 8, 40])), choose, device)


def dense(choose, vary, device):
    rows, (n, k), kinds = _rows("dense", choose, vary), _widths(choose, False), _pairing(choose)
    x = in_layout(operand(*rows.shape, k, kind=kinds[0], device=device), _layout(choose))
    w, bias = operand(n, k, kind=kinds[1], device=device), choose([None, varied(n, device=device)])
    call = partial(fb.gemm, x, w, bias=bias, to=choose([torch.bfloat16, choose(FLOATS)]))
    return call, lambda result: assert_product(result, x, w, bias)


def grouped(choose, vary, device):
    rows, (n, k), kinds = _rows(choose(["offs", "counts"]), choose, vary), _widths(choose, True), _pairing(choose)
    x = operand(*rows.shape, k, kind=kinds[0], device=device)
    w = operand(*rows.groups, n, k, kind=kinds[1], device=device)
    empty = poisoned(*rows.shape, n, device=device)
    return lambda: rows.multiply(x, w, out=empty.clone()), lambda result: assert_grouped(result, rows, x, w)


def epilogue(choose, vary, device):
    rows = _rows(choose(["dense", "dense", "offs", "counts"]), choose, vary)
    kinds = choose([FP8, FP8, BF16, *(FAMILIES[name] for name in ("int8", "fp8 weights", "int8 weights"))])
    case = Case(rows, *_widths(choose, True), choose(list(EPILOGUES.values())), device, kinds)
    return case.run, case.check


def moe(choose, vary, device):
    tokens = vary(choose([1, 10, 100, 400]))
    sizes = {"experts": choose([3, 16]), "choices": choose([1, 2, 6]), "inner": choose([128, 256])}
    weights, activations = choose([FP8[::-1], FP8[::-1], ("fp8_row", "fp8_row"), ("mxfp4", None), (None, None)])
    if weights is None:
        given = layer(tokens, device, dtype=torch.float32, **sizes)
        added = biases(given[2])
        return partial(fb.moe, *given, **added), lambda result: assert_moe(result, *given, **added)
    given = layer(tokens, device, weights, hidden=choose([160, 512]), **sizes)

    def invariant(function):  # or the two might be planned with other splits of K
        with fb.options(batch_invariant=True):
            return function(*given, input_format=activations, hidden_format=activations)

    return partial(invariant, fb.moe), lambda result: assert_same_bits(result, invariant(step_by_step))


def _axes(choose, vary):
    """A shape, and an axis of it."""
    varying, fixed = choose([(3, 40), (40, 1000), (2, 20000), (300, 96), (3000, 24)])
    return (vary(varying), fixed), choose([0, 1])


def reduction(choose, vary, device):
    (shape, dim), dtype = _axes(choose, vary), choose([*FLOATS, *FLOATS, *INTEGER_DTYPES])
    kind = choose(FLOAT_KINDS if dtype.is_floating_point else INTEGER_KINDS)
    layout = _layout(choose) if dtype.is_floating_point else "contiguous"
    x = relaid(terms(shape, kind, [dim], dtype, device), layout)
    return partial(fb.reduce, x, kind, dim), lambda result: assert_same_bits(result, assert_reduced(x, kind, [dim]))


def softmax(choose, vary, device):
    shape, dim = _axes(choose, vary)
    x = relaid(3 * varied(*shape, device=device, dtype=choose(FLOATS)), _layout(choose))
    return partial(fb.softmax, x, dim), lambda result: assert_softmax(result, x, dim)


def attention(choose, vary, device):
    queries, keys = choose([(0, 40), (0, 1500), (3, 200), (150, 150)])
    lengths, batch = (vary(queries) if queries else 1, vary(keys)), choose([1, 3])
    kinds = choose([torch.bfloat16, choose(list(KINDS.values()))])
    given = operands(device, kinds, batch, choose([(2, 2), (8, 2)]), lengths, choose([64, 80, 128]))
    options = choose(
        [
            {},
            {"causal": True},
            {"causal": True, "window": 33},
            {"causal": True, "lengths": torch.randint(lengths[1] + 1, (batch,), device=device)},
            {"mask": torch.rand(batch, 1, *lengths, device=device) < 0.7},
        ]
    )
    return partial(fb.attention, *given, **options), lambda result: assert_attention(result, *given, **options)


OPERATIONS = [elementwise, dense, grouped, epilogue, moe, reduction, softmax, attention]
