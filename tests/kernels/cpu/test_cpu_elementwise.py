"""The CPU backend's evaluator, on programs and grids that no public call is sure to reach."""

import math
import random

import pytest
import torch
from cpu_check import before_a_guard_page, needs_mprotect
from tensors import assert_same_bits, varied

import fewbits as fb
from fewbits import _reference
from fewbits._ir import PACKED, STORAGES, apply, constant, flatten, load, number, store, where
from fewbits._kernels import cpu
from fewbits._kernels.cpu.jit.compile import _native
from fewbits._kernels.problems import Access, Map, strided
from fewbits._kernels.reference import evaluate

DTYPES = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
FLOATS = [0.0, 2.0**-149, 2.0**-127, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 2.0**23 + 1, 3e38, math.inf, math.nan]


def run(problem, *arguments):
    cpu.plan_map(problem).run(*arguments)


def both(function, *inputs):
    """Each node that the function makes of the vectors: as the kernel computes it, and as PyTorch does."""
    nodes = function(*[load(i, STORAGES[x.dtype]) for i, x in enumerate(inputs)])
    ours, theirs = ([torch.ones(inputs[0].shape, dtype=DTYPES[node.type]) for node in nodes] for _ in range(2))
    accesses = tuple(Access(strided(x), STORAGES[x.dtype], (1,), x.stride()) for x in (*inputs, *ours))
    program = flatten(store(len(inputs) + i, node) for i, node in enumerate(nodes))
    problem = Map(tuple(inputs[0].shape), (1,), accesses, 0, program).without_unused()
    run(problem, *inputs, *ours)
    evaluate(problem, [*inputs, *theirs])
    return list(zip(ours, theirs, strict=True))


def assert_agree(pairs, signed_zeros=True):
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        if signed_zeros and ours.is_floating_point():
            assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan())


def pairs_of(values):
    return torch.cartesian_prod(values, values).T.contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_arithmetic_is_ieee_and_never_fused(dtype):
    values = torch.cat([torch.tensor(FLOATS, dtype=dtype), torch.randn(10, dtype=dtype)])
    a, b = pairs_of(torch.cat([values, -values]))

    def exact(a, b):
        binary = [apply(op, a, b) for op in ("add", "sub", "mul", "div", "lt", "le", "eq", "ne")]
        unary = [apply(op, a) for op in ("neg", "abs", "rint", "floor")]
        return [*binary, *unary, a * b + a, a + b - a, a / 3, a * 2.0**-140, where(a < b, a, b), a.to("bool")]

    def extremes(a, b):
        cases = [(a, b), (a, 1.0), (1.0, a), (a, math.nan), (math.nan, a)]
        return [apply(op, *case) for op in ("min", "max") for case in cases]

    assert_agree(both(exact, a, b))
    assert_agree(both(extremes, a, b), signed_zeros=False)
    ((root, _),) = both(lambda a: [apply("sqrt", a)], a)
    exact_root = torch.tensor([math.nan if x < 0 else math.sqrt(x) for x in a.tolist()], dtype=torch.float64)
    assert_agree([(root, exact_root.to(dtype))])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_and_boolean_arithmetic(dtype):
    limits = torch.iinfo(dtype)
    a, b = pairs_of(torch.tensor([limits.min, -(2**24) - 1, -3, -1, 0, 1, 2, 31, 2**24 + 3, limits.max], dtype=dtype))

    def everything(a, b, p):
        ops, q = ("min", "max", "lt", "le", "eq", "ne", "and", "or", "xor"), a < b
        wrapping = [a + b, a - b, a * b, -a, abs(a), a << (b & 31), a >> (b & 31)]
        converted = [x.to(type) for x in (a, p) for type in DTYPES]
        return [*wrapping, *converted, *[apply(op, *pair) for op in ops for pair in ((a, b), (p, q))], where(p, a, b)]

    assert_agree(both(everything, a, b, torch.rand(len(a)) < 0.5))


def test_floats_convert_by_truncating_or_rounding():
    x = torch.randn(1000, dtype=torch.float64) * 2.0 ** torch.randint(-5, 28, (1000,))
    assert_agree(both(lambda x: [y.to(type) for y in (x, x.to("f32")) for type in DTYPES], x))


def test_codecs_round_next_to_every_16_bit_value():
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    exact = torch.cat([patterns.view(dtype).float() for dtype in (torch.float16, torch.bfloat16)]).view(torch.int32)
    x = torch.cat([exact + offset for offset in (-1, 0, 1, 0x0FFF, 0x1000, 0x1001, 0x8000)]).view(torch.float32)
    assert_agree(both(lambda x: [x.round_to(storage) for storage in ("f16", "bf16", "e4m3", "e5m2")], x))


@pytest.mark.parametrize(
    ("op", "ulps"), [("exp", 1.5), ("log", 1.5), ("tanh", 3), ("erf", 3), ("sigmoid", 3), ("rsqrt", 1.5)]
)
def test_functions_are_within_a_few_units_in_the_last_place(op, ulps):
    anywhere = torch.randint(-(2**31), 2**31, (200_000,)).to(torch.int32).view(torch.float32)
    special = torch.tensor(FLOATS)
    x = torch.cat([anywhere, torch.linspace(-5, 5, 200_001), torch.linspace(-110, 110, 200_001), special, -special])
    ((ours, _),) = both(lambda x: [apply(op, x)], x)
    exact = getattr(torch, op)(x.double())
    fixed = ~exact.float().isfinite() | (x == 0) | x.isinf() | (exact == 0)
    assert_agree([(ours[fixed], exact.float()[fixed])])
    unit = (exact.abs().log2().floor().clamp(min=-126) - 23).exp2()
    assert ((ours - exact).abs() / unit)[~fixed].max() <= ulps


def grid(rng, shape, blocks, storage):
    """Small whole numbers, one for each block, in a random layout. Gaps hold 100."""
    counts = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    dtype = torch.uint8 if storage in PACKED else {name: dtype for dtype, name in STORAGES.items()}[storage]
    memory = torch.full([*(counts[axis] for axis in order), rng.choice([1, 1, 1, 2])], 100, dtype=dtype)
    tensor = memory[..., 0].permute([order.index(axis) for axis in range(len(shape))])
    tensor.copy_(torch.randint(0, 256, counts) if storage in PACKED else torch.randint(1, 9, counts))
    strides = tuple(stride if count > 1 else 0 for stride, count in zip(tensor.stride(), counts, strict=True))
    return memory, Access(strided(tensor), storage, tuple(blocks), strides)


@pytest.mark.parametrize(
    ("source", "target", "sums"),
    [("bf16", "f32", False), ("uint4", "f32", False), ("bf16", "uint4", True), ("uint4", "uint4", False)],
)
def test_two_grids_of_any_blocks_at_the_edges_of_tiles(source, target, sums):
    value = load(0, source).to("f32") * load(1, "f32")
    value += apply("row_sum", value) if sums else constant(1, "f32")  # whole numbers, so any order of adding is exact
    scale = apply("block_max", value) + number(0).to("f32")
    result = value / scale * 15
    program = flatten([store(2, result.to("i32") if target in PACKED else result), store(3, scale)])
    for seed in range(60):
        rng, shape = random.Random(seed), (math.inf,)
        while math.prod(shape) > 300_000:
            shape = tuple(rng.choices([1, 2, 3, 17, 64, 130, 300, 1000, 4200, 9001], k=rng.choice([1, 2, 2, 2, 3])))
        old, new = ([min(n, rng.choice([1, 1, 1, 2, 3, 8, 16, 32, 48, 128, 5000, n])) for n in shape] for _ in range(2))
        new[-1] += target in PACKED and 1 < new[-1] < shape[-1] and new[-1] % 2
        dense = [[1] * (len(shape) - 1) + [1 + (storage in PACKED)] for storage in (source, target)]
        layouts = [(dense[0], source), (old, "f32"), (dense[1], target), (new, "f32")]
        memories, accesses = zip(*[grid(rng, shape, *layout) for layout in layouts], strict=True)
        problem, expected = Map(shape, tuple(new), accesses, 1, program), [memory.clone() for memory in memories]
        run(problem, *memories, 0.5)
        evaluate(problem, [*expected, 0.5])
        assert all(map(torch.equal, memories, expected)), (shape, old, new)


SHORT = ["int8[1,2]", "e4m3[1,4]:scale=e8m0", "uint4[1,8]:zero_point=True"]
UNEVEN = ["int8[1,3]", "uint8[1,11]:zero_point=True", "int4[1,14]", "uint4[1,22]:zero_point=True"]


@pytest.mark.parametrize("format", [*SHORT, *UNEVEN, "int4_1x128"])
def test_short_blocks_and_transposed_tensors(format):
    def transposed(x):
        return x.T.contiguous().T

    for shape in [(1, 16), (37, 70), (300, 531)]:
        x = varied(*shape, device="cpu")
        x[0, 5], x[-1, -1] = math.inf, math.nan
        expected = _reference.quantize(x, fb.quantize(x, format).format)
        out = fb.QTensor.empty(shape, format, device="cpu")
        out = fb.QTensor(transposed(out.data), out.scale.contiguous(), format, zero_point=out.zero_point, shape=shape)
        for q in (fb.quantize(x, format), fb.quantize(transposed(x), out=out)):
            assert_same_bits(q, expected)
            for values in (fb.dequantize(q), fb.dequantize(q, out=transposed(torch.empty(shape)))):
                torch.testing.assert_close(values, _reference.dequantize(expected), rtol=0, atol=0, equal_nan=True)


@needs_mprotect
@pytest.mark.parametrize("format", UNEVEN)
def test_steps_of_uneven_blocks_touch_no_byte_past_a_row(format):
    x = before_a_guard_page(varied(2, 2 * 3 * 5 * 7 * 11, device="cpu"))
    expected = _reference.quantize(x, fb.quantize(x, format).format)
    parts = expected.data, expected.scale, expected.zero_point
    data, scale, zero_point = (each if each is None else before_a_guard_page(torch.ones_like(each)) for each in parts)
    q = fb.quantize(x, out=fb.QTensor(data, scale, format, zero_point=zero_point))
    assert_same_bits(q, expected)
    assert_same_bits(fb.dequantize(q, out=x), _reference.dequantize(expected))


@pytest.mark.parametrize("length", [1000, 65536])
def test_a_row_s_sum_does_not_depend_on_the_blocks_or_the_strides(length):
    x = varied(3, length, device="cpu") + 3
    plain = fb.layer_norm(x, None)
    assert_same_bits(fb.layer_norm(x.T.contiguous().T, None), plain)
    for block in [(1, 24), (2, 1), (-1, 128)]:
        format = fb.Format("int32", block)
        assert_same_bits(fb.layer_norm(x, None, to=format), fb.quantize(plain, format))


def test_one_compilation_serves_any_size_stride_and_block():
    fb.quantize(torch.ones(2, 64, 2)[..., 0], fb.Format("e5m2", (1, 32)))
    compiled = _native.cache_info().misses
    for shape, block in [((1, 33), (1, 16)), ((500, 700), (128, 128)), ((3, 5, 9000), (1, -1))]:
        fb.quantize(torch.ones(*shape, 2)[..., 0], fb.Format("e5m2", block))
    assert _native.cache_info().misses == compiled
