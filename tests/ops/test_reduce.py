"""`reduce` on every backend. Most inputs have results that are exact in any order, so the checks are exact."""

import itertools
import math
import random

import pytest
import torch
from conftest import BACKENDS, HAS_GPU
from reduction_check import FLOAT_KINDS, INTEGER_DTYPES, INTEGER_KINDS, assert_reduced, terms
from tensors import (
    FLOATS,
    LAYOUTS,
    OperatorCalls,
    assert_same_bits,
    assert_same_values,
    operand,
    poisoned,
    relaid,
    varied,
)

import fewbits as fb
from fewbits import _reference
from fewbits._reference import operations

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(params=BACKENDS[:2])
def device(request):
    """Hopper has no kernels of its own here."""
    with fb.options(backend=request.param):
        yield torch.device("cuda", 0) if HAS_GPU and request.param == "portable" else torch.device("cpu")


def check(shape, kind, dims, dtype, device, layout="contiguous", **options):
    assert_reduced(relaid(terms(shape, kind, dims, dtype, device), layout), kind, dims, **options)


def pairings():
    """Without a GPU the dtypes take turns."""
    for kinds, dtypes in ((FLOAT_KINDS, FLOATS), (INTEGER_KINDS, INTEGER_DTYPES)):
        for (i, kind), (j, dtype) in itertools.product(enumerate(kinds), enumerate(dtypes)):
            if HAS_GPU or (i + j) % 3 == 0:
                yield kind, dtype


@pytest.mark.parametrize(("kind", "dtype"), list(pairings()), ids=str)
def test_every_kind_along_either_axis(device, kind, dtype):
    for dim in (0, 1):
        check((37, 80), kind, [dim], dtype, device)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_the_reference_is_what_python_computes(kind):
    x = terms((3, 7), kind, [1], torch.int8, "cpu")
    steps = {"sum": int.__add__, "prod": int.__mul__, "and": int.__and__, "or": int.__or__, "xor": int.__xor__}
    step = steps.get(kind, min if kind.endswith("min") else max)
    rows = (x.long().abs() if kind == "absmax" else x).tolist()
    with fb.options(backend="reference"):
        assert fb.reduce(x, kind).tolist() == [list(itertools.accumulate(row, step))[-1] for row in rows]


@pytest.mark.parametrize("dims", [[0], [1], [3], [0, 2], [1, 3], [0, 2, 3], [0, 1, 2, 3]], ids=str)
def test_any_axes(device, dims):
    check((3, 5, 4, 16), "sum", dims, F16, device)
    check((3, 5, 4, 16), "max", dims, F16, device, "transposed")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    for dim in (0, 1):
        check((33, 72), "sum", [dim], BF16, device)  # an aligned call comes first
        check((33, 72), "sum", [dim], BF16, device, layout)


@pytest.mark.parametrize("case", range(60 if HAS_GPU else 8))
def test_random_problems(device, case):
    draw = random.Random(random.random() + case)
    shape = [draw.choice([1, 2, 3, 8, 17, 48]) for _ in range(draw.randint(1, 3))]
    dims = draw.sample(range(len(shape)), draw.randint(1, len(shape)))
    dtype = draw.choice([*FLOATS, *FLOATS, *INTEGER_DTYPES])
    kind = draw.choice(FLOAT_KINDS if dtype.is_floating_point else INTEGER_KINDS)
    check(shape, kind, dims, dtype, device, draw.choice(LAYOUTS if dtype.is_floating_point else LAYOUTS[:2]))


@pytest.mark.parametrize(
    ("shape", "dim", "kind", "dtype"),
    [
        ((1, 40001), 1, "sum", F32),
        ((3, 70000), 1, "min", F16),
        ((3000, 24), 0, "mean", BF16),
        ((2100, 32), 0, "xor", torch.int8),
        ((20001, 1, 3), 0, "sum", torch.int32),
    ],
    ids=str,
)
def test_long_axes_are_split(device, shape, dim, kind, dtype):
    x = terms(shape, kind, [dim], dtype, device)
    plan = fb.explain(fb.reduce, x, kind, dim)
    assert plan.backend == "cpu" or (plan.tiles["splits"] > 1 and plan.workspace > 0)
    assert_reduced(x, kind, [dim])


def test_columns_enough_for_every_sm(device):
    check((70, 70000 if HAS_GPU else 2100), "sum", [0], F32, device)


def test_shapes_and_dtypes():
    x = torch.ones(2, 3, 4, dtype=BF16)
    assert fb.reduce(x, "sum").shape == (2, 3)
    assert fb.reduce(x, "sum", (-1, 0), keepdim=True).tolist() == [[[8], [8], [8]]]
    assert fb.reduce(x, "sum", None).item() == 24
    assert fb.reduce(x[0, 0, 0], "max", keepdim=True).shape == ()
    assert fb.reduce(x, "sum").dtype == fb.reduce(fb.quantize(x.float(), "fp8_row"), "sum").dtype == BF16
    dtypes = {kind: fb.reduce(x.to(torch.int8), kind).dtype for kind in INTEGER_KINDS}
    assert {kind for kind, dtype in dtypes.items() if dtype != torch.int8} == {"sum", "prod", "absmax"}
    assert fb.reduce(x.to("meta"), "sum", 1).shape == (2, 4)


def test_a_broadcast_input_and_a_strided_output(device):
    x = terms((5, 1, 40), "sum", [1], F32, device).expand(5, 9, 40)
    memory = poisoned(40, 11, device=device, dtype=F32)
    fb.reduce(x, "sum", 1, out=memory[:, 1::2].T)
    assert torch.equal(memory[:, 1::2].T, x.sum(1)) and memory[:, ::2].isnan().all()


@pytest.mark.parametrize("kind", ["sum", "min", "max", "nanmin", "nanmax", "absmax"])
@pytest.mark.parametrize("dtype", FLOATS if HAS_GPU else [F16], ids=str)
def test_nan_infinity_and_subnormals(device, kind, dtype):
    x = terms((16, 48), kind, [1], dtype, device)
    x[0, 5], x[1], x[2, 47], x[3], x[4], x[5, 0] = torch.nan, torch.nan, torch.inf, -torch.inf, torch.inf, -torch.inf
    x[6], x[7], x[8] = -x[1], 0, 0
    x[6, 9], x[7, 3] = -torch.inf, torch.finfo(dtype).smallest_normal / 4
    x[8, 4] = -x[7, 3]
    assert_reduced(x, kind, [1])
    assert_reduced(x.T.contiguous(), kind, [0])


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_the_ends_of_an_integer_range(device, dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([[info.min] * 48, [info.max] * 48, [info.min, info.max] * 24]).to(dtype).to(device)
    for kind in ("sum", "min", "absmax"):
        assert_reduced(x, kind, [1])


def test_sums_accumulate_in_f32(device):
    x = torch.full((2, 4100), 60000.0, dtype=F16, device=device)
    x[:, 2050:] *= -1
    x[:, 0] = 59968
    assert fb.reduce(x, "sum").tolist() == [-32, -32]


def test_the_error_of_a_long_sum(real_device):
    """One running total would be wrong by 4%. No term here should pass through over 1024 additions."""
    x = torch.full((1 << 22,), 0.1, device=real_device)
    for view in (x, x.view(-1, 4)):
        exact = x[0].item() * len(view)
        assert ((fb.reduce(view, "sum", 0).double() - exact).abs() <= 1024 * 2.0**-24 * exact).all()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_accumulating_in_the_element_type(device, dtype, dim):
    """A term's partial sum is rounded once as it is packed, and once for each halving of up to 1024 threads."""
    x = varied(64, 128, device=device, dtype=dtype)
    error = fb.reduce(x, "sum", dim, accumulate=dtype, to=F32).double() - x.double().sum(dim)
    assert (error.abs() <= 11 * torch.finfo(dtype).eps / 2 * x.double().abs().sum(dim)).all()
    assert_reduced(torch.randint(-1, 2, (64, 128)).to(device, dtype), "mean", [dim], accumulate=dtype)


@pytest.mark.parametrize("device", BACKENDS[1:2], indirect=True)
@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 1), (F16, 2), (torch.int16, 2), (torch.uint8, 4)], ids=str)
def test_packing_is_planned_and_changes_nothing(device, dtype, lanes):
    for dim, packed in itertools.product((0, 1), (True, False)):
        x = terms((64, 128), "max", [dim], dtype, device)
        assert fb.explain(fb.reduce, x, "max", dim, packed=packed).tiles["lanes"] == (lanes if packed else 1)
        assert_reduced(x, "max", [dim], packed=packed)


@pytest.mark.parametrize("kind", ["sum", "prod", "min", "nanmax", "absmax"])
def test_init_joins_once(device, kind):
    x = terms((3, 33000 if kind == "sum" else 40), kind, [1], F32, device)
    given = torch.tensor([-64, torch.nan, 0.5], device=device)
    for init, column in ((-32, torch.full_like(given, -32)), (given, given)):
        expected = operations.reduce(torch.cat([x, column[:, None]], 1), kind, [1])
        assert_same_values(fb.reduce(x, kind, init=init), expected.float())


def test_init_joins_last(device):
    """Any earlier, it would swallow the ones."""
    assert fb.reduce(torch.ones(64, device=device), "sum", init=2.0**28).item() == 2**28 + 64


@pytest.mark.parametrize(
    ("kind", "dtype", "init"),
    [("sum", torch.int8, -(2**62) - 1), ("max", torch.uint32, 2**32 - 5), ("and", torch.int16, -256)],
    ids=str,
)
def test_an_integer_init(device, kind, dtype, init):
    x = terms((4, 20), kind, [1], dtype, "cpu")
    expected = operations.reduce(torch.cat([x.long(), torch.full((4, 1), init)], 1), kind, [1])
    result = fb.reduce(x.to(device), kind, init=init)
    assert torch.equal(result.cpu().long(), expected)
    given = torch.tensor([init]).to(result.dtype).to(device)
    assert torch.equal(fb.reduce(x.to(device), kind, init=given, to=torch.int64).cpu(), expected)


def test_no_rows_and_empty_rows(device):
    x = torch.empty(0, 128, device=device)
    assert fb.reduce(x, "max").shape == (0,) and fb.reduce(x, "sum", keepdim=True, to="fp8_tensor").shape == (0, 1)
    for kind, init, expected in [("sum", None, 0), ("prod", 3, 3), ("mean", None, math.nan), ("nanmin", -2, -2)]:
        assert_same_values(fb.reduce(x, kind, 0, init=init), torch.full((128,), float(expected)))
    assert fb.reduce(x, "absmax", 0, init=-2).tolist() == [2] * 128
    assert fb.reduce(x.to(torch.uint8), "and", 0).tolist() == [255] * 128
    assert fb.reduce(x.to(torch.int8), "min", 0, init=127).tolist() == [127] * 128


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128", "mxfp4", "nvfp4", "int4_1x128"])
def test_a_qtensor_is_dequantized(device, format):
    q = operand(2, 5, 161, kind=format, device=device)
    for dims in ([2], [0, 1]):
        assert_reduced(q, "max", dims, _reference.dequantize(q))


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4", "int4_1x128"] if HAS_GPU else ["mxfp4"])
@pytest.mark.parametrize("shape", [(70, 7168), (300, 352)] if HAS_GPU else [(9, 352)], ids=str)
def test_sums_of_blocks_count_each_element_once(device, format, shape):
    """Every block reaches its element type's largest value, so scales are powers of two, and sums are exact."""
    largest, block = {"fp8_1x128": (448, 128), "mxfp4": (6, 32), "int4_1x128": (7, 128)}[format]
    x = torch.randint(-4, 5, shape).float()
    x[:, ::block] = largest
    x *= 2.0 ** torch.randint(3, (shape[0], shape[1] // block + 1)).repeat_interleave(block, 1)[:, : shape[1]]
    q = _reference.quantize(x, format)
    assert torch.equal(_reference.dequantize(q), x)
    for dims in ([0], [1], [0, 1]):
        assert_reduced(q.to(device), "sum", dims, x)


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_a_broadcast_row_of_4_bit_data(device, columns):
    q, other = operand(1, columns, kind="mxfp4", device=device), terms((2, columns), "sum", [0], F32, device)
    assert_reduced(fb.fuse(lambda q, other: q + other, q, other), "sum", [0, 1], _reference.dequantize(q) + other)


def test_integer_sums_on_both_sides_of_32_bits(device):
    for count in (1 << 15, (1 << 15) + 1):
        x = torch.full((count,), 65535).to(torch.uint16).to(device)
        assert fb.reduce(x, "sum").item() == count * 65535


def test_special_scales_and_zero_points(device):
    data = torch.full((2, 32), 256.0).to(torch.float8_e4m3fn)
    scale = torch.tensor([[0], [255]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    result = fb.reduce(fb.QTensor(data, scale, "mxfp8").to(device), "max", to=F32)
    assert_same_values(result, torch.tensor([2.0**-119, torch.nan]))
    codes, zero = torch.full((1, 5), 127, dtype=torch.int8), torch.tensor(-128, dtype=torch.int32)
    q = fb.QTensor(codes, torch.tensor(1.0), fb.Format("int8", None, zero_point=True), zero_point=zero)
    assert fb.reduce(q.to(device), "sum", to=F32).item() == 5 * 255


@pytest.mark.parametrize("dim", [0, 1])
def test_a_fuse_whose_padding_would_count(device, dim):
    a, b, gain = terms((21, 50), "sum", [1], F16, device), terms((50,), "sum", [0], F32, device), 3
    assert_reduced(fb.fuse(lambda a, b: a * b * gain + 1, a, b), "sum", [dim], a.float() * b * gain + 1)
    assert_reduced(fb.fuse(lambda a: a > 0, a), "sum", [dim], (a > 0).float())


@pytest.mark.parametrize("to", ["fp8_row", "mxfp4"])
def test_a_quantized_result(device, to):
    x = terms((3, 7, 64), "sum", [1], BF16, device)
    x[0] = 0
    assert_same_bits(fb.reduce(x, "sum", 1, to=to), _reference.quantize(x.float().sum(1), to))


@pytest.mark.parametrize("length", [100, 17000])
def test_batch_invariance(device, length):
    x = varied(257 if HAS_GPU or length == 100 else 3, length, device=device)
    with fb.options(batch_invariant=True):
        whole = fb.reduce(x, "sum")
        assert_same_bits(fb.reduce(relaid(x[2:3], "misaligned"), "sum"), whole[2:3])
        assert_same_bits(fb.reduce(x.T.contiguous(), "sum", 0), whole)
        check((3, length), "sum", [1], F16, device)
        with pytest.raises(ValueError, match="scale from several rows"):
            fb.reduce(x, "sum", keepdim=True, to="fp8_tensor")


def test_rows_far_apart(real_device):
    x = terms((3, 256), "sum", [1], BF16, real_device)
    view = torch.empty_strided(x.shape, (1 << 30, 1), dtype=x.dtype, device=real_device).copy_(x)
    for dim in (0, 1):
        assert_reduced(view, "sum", [dim], x)


@pytest.mark.parametrize("rows", [65536, 262141])
def test_many_rows(real_device, rows):
    for dim in (0, 1):
        check((rows, 8), "max", [dim], F16, real_device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4099, 7168), (200003, 64), (130, 131072), (300, 50257), (5000, 1000)], ids=str)
@pytest.mark.parametrize(("kind", "dtype"), [("sum", F16), ("max", BF16), ("min", torch.int8)], ids=str)
def test_large_shapes(shape, kind, dtype):
    x = torch.randint(-100, 101, shape, device="cuda").to(dtype)
    x = x if kind == "sum" else torch.where(torch.rand(shape, device="cuda") < 0.002, x, 0)
    for dim in (0, 1):
        assert torch.equal(fb.reduce(x, kind, dim, to=F32), operations.reduce(x, kind, [dim]).float())


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.ones((1 << 31) + 48, dtype=torch.int8, device="cuda")
    x[-1] = 5
    assert fb.reduce(x, "sum").item() == len(x) + 4
    each = fb.reduce(x[:, None], "max")
    assert torch.equal(each, x)


@pytest.mark.gpu
def test_splits_on_streams_and_in_graphs():
    """Each first call is made during capture, and the graphs then run at once, many times."""
    inputs, graphs, results = [varied(3, 300_000, device="cuda") for _ in range(2)], [], []
    streams = [torch.cuda.Stream() for _ in inputs]
    for x in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append((fb.reduce(x, "sum"), fb.softmax(x)))
    for _ in range(20):
        for x, graph, stream in zip(inputs, graphs, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(100_000)
                x.normal_()
                graph.replay()
        torch.cuda.synchronize()
        for x, (total, probabilities) in zip(inputs, results, strict=True):
            with torch.cuda.stream(streams[0]):
                eager = fb.reduce(x, "sum"), fb.softmax(x)
            torch.cuda.synchronize()
            assert torch.equal(total, eager[0]) and torch.equal(probabilities, eager[1])


@pytest.mark.gpu
@pytest.mark.parametrize("leftover", [0, 1, -1])
def test_splits_ignore_what_their_scratch_memory_held(leftover):
    x = terms((70000, 64), "sum", [0], F32, "cuda")
    torch.full((fb.explain(fb.reduce, x, "sum", 0).workspace // 8,), leftover, device="cuda")  # and frees it
    assert torch.equal(fb.reduce(x, "sum", 0), x.sum(0))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", ["reduce", "softmax"])
def test_dependent_launch_beside_a_slow_neighbour(monkeypatch, name):
    from tests.kernels.runtime import test_pdl as pdl

    if pdl.CAPABILITY < 9:
        pytest.skip("needs sm90 or later")

    def case():
        """Both are split, and the softmax is two kernels."""
        if name == "reduce":
            return lambda x, out: fb.reduce(x, "sum", 0, keepdim=True, out=out), [x], pdl.blank(1, BF16)
        return lambda x, out: fb.softmax(x, 0, out=out), [x], pdl.blank(len(x), BF16)

    x = pdl.floats(512, pdl.WIDTH)
    monkeypatch.setitem(pdl.CASES, name, case)
    pdl.assert_never_wrong(pdl.with_late_inputs(name) + pdl.with_late_reader(name))


def test_opcheck(real_device):
    x = varied(4, 64, device=real_device)
    with OperatorCalls() as calls:
        fb.reduce(x, "max", 0, init=x[0].clone())
        fb.reduce(x.to(torch.int8), "sum", keepdim=True)
        fb.softmax(x, to="fp8_row")
    assert len(calls) == 3
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_compiles_whole_with_dynamic_rows(real_device):
    def run(x, counts):
        squares = fb.reduce(fb.fuse(lambda v: v * v, x), "sum", (0, -1), keepdim=True, init=2.0)
        return squares, fb.reduce(counts, "xor", 0, init=3), fb.reduce(x, "max", 1, to="fp8_row")

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    for rows in (3, 17):
        x, counts = varied(rows, 5, 32, device=real_device), terms((rows, 4), "xor", [0], torch.int16, real_device)
        for actual, expected in zip(compiled(x, counts), run(x, counts), strict=True):
            assert_same_bits(actual, expected)


X = torch.ones(3, 4)
BYTES = X.to(torch.int8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.reduce(X, "sum", 2), ValueError, "dim is 2; it must be from -2 to 1"),
        (lambda: fb.reduce(X, "sum", (1, -1)), ValueError, "none twice"),
        (lambda: fb.reduce(X, "sum", ()), ValueError, "at least one axis"),
        (lambda: fb.reduce(X, "sum", 1.0), TypeError, "dim is a float"),
        (lambda: fb.reduce(X, "median"), ValueError, "kind is 'median'"),
        (lambda: fb.reduce(X, "xor"), TypeError, "'xor', which torch.float32 lacks"),
        (lambda: fb.reduce(BYTES, "mean"), TypeError, "'mean', which torch.int8 lacks"),
        (lambda: fb.reduce(X.double(), "sum"), TypeError, "the dtype of x is torch.float64"),
        (lambda: fb.reduce([1.0], "sum"), TypeError, "x is a list"),
        (lambda: fb.reduce(X[:0], "max", 0), ValueError, "the max is over no elements"),
        (lambda: fb.reduce(X, "sum", keepdim=1), TypeError, "keepdim is 1"),
        (lambda: fb.reduce(X, "mean", init=0), ValueError, "None for a mean"),
        (lambda: fb.reduce(X, "sum", init=X[0]), ValueError, r"init has shape \(4,\)"),
        (lambda: fb.reduce(BYTES, "sum", init=0.5), TypeError, "init is a float"),
        (lambda: fb.reduce(BYTES, "sum", init=X[:, 0]), TypeError, "init has dtype torch.float32"),
        (lambda: fb.reduce(BYTES, "max", init=128), ValueError, "init is 128; it must be from -128 to 127"),
        (lambda: fb.reduce(BYTES, "sum", to=torch.int8), TypeError, "must hold every sum"),
        (lambda: fb.reduce(X, "sum", to=torch.int64), TypeError, "to is torch.int64"),
        (lambda: fb.reduce(X, "sum", out=torch.ones(4)), ValueError, "out has shape"),
        (lambda: fb.reduce(X, "sum", out=X[:, 0]), ValueError, "out overlaps x"),
        (lambda: fb.reduce(X, "sum", accumulate=F16), ValueError, "accumulate is torch.float16"),
        (lambda: fb.reduce(X.half(), "max", accumulate=F16), ValueError, "accumulate is torch.float16"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
