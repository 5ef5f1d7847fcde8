"""Both copies of a matrix, its columns' sums and its largest magnitude, from one read."""

import math
import re
from unittest import mock

import pytest
import torch
from offline import TARGETS, checked_kernels, compile_for, machine_code, spills
from planning import afresh, operand
from tensors import assert_same_bits, poisoned, relaid, varied
from torch.utils._pytree import tree_map
from undefined import undefined_stores

import fewbits as fb
from fewbits._ops.cast.cast_transpose import cast_transpose, rotated
from fewbits._ops.core import backends
from fewbits._ops.core.explain import recorder
from fewbits.nn._convert.joined import by_expert

WIDE = fb.Format("e5m2", None)
NAMED = {
    name: fb.QTensor.empty((2, 2), name).format
    for name in ("fp8_1x128", "fp8_128x128", "fp8_tensor", "mxfp8", "nvfp4", "fp8_row")
}
OTHERS = {
    "wide": WIDE,
    "affine": fb.Format("uint4", (1, 32), zero_point=True),
    "square": fb.Format("e2m1", (16, 16), scale="e4m3"),
}
FORMATS = NAMED | OTHERS


def expected(x, to):
    with fb.options(backend="reference"):
        return fb.quantize(x, to)


def check(made, x, rows, columns):
    """`x` holds the values."""
    assert_same_bits(made[0], rows and expected(x, rows))
    assert_same_bits(made[1], columns and expected(x.mT, columns))


def check_sums(sums, x):
    """In any order, n terms are off by at most (n - 1) roundings of the sum of their magnitudes."""
    bound = x.shape[-2] * 2.0**-24 * x.double().abs().sum(-2)
    assert sums.dtype == torch.float32 and sums.shape == bound.shape
    assert ((sums.double() - x.double().sum(-2)).abs() <= bound).all()


@pytest.mark.parametrize("name", FORMATS)
def test_copies_have_the_bits_of_quantize(device, name):
    shape = (40, 48) if name in ("square", "fp8_row") else (150, 272)  # those take ordinary maps
    x, format = varied(*shape, device=device, dtype=torch.bfloat16), FORMATS[name]
    made = cast_transpose(x, format, format, sums=True, amax=True)
    check(made, x, format, format)
    check_sums(made.sums, x)
    assert made.amax == x.abs().max()
    assert made.columns.data.stride(0) % 16 == 0 and made.columns.data.stride(1) == 1


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_delayed_scales_keep_nan_out_of_the_amax(device, element):
    x = varied(150, 272, device=device, dtype=torch.bfloat16)
    largest = x.abs().max()
    x[x.abs() < 0.01] = math.inf
    x[3, 5] = math.nan
    to = fb.Calibrated(fb.Format(element, None), scale=torch.tensor(0.0037, device=device))
    made = cast_transpose(fb.fuse(lambda x: x * 0.0 + x, x), to, to, amax=True)
    check(made, x * 0.0 + x, to, to)
    assert made.amax == largest


@pytest.mark.parametrize("scale", [0.0, -0.0, 1e-42, 1e-25, -0.3, 1e25, 3e38, math.inf, math.nan])
def test_any_given_scale_divides_as_in_quantize(device, scale):
    x = torch.randn(16, 128) * 2 ** torch.linspace(-149, 125, 128)
    x[0, :5] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan])
    x, to = x.to(device), fb.Calibrated(WIDE, scale=torch.tensor(scale, device=device))
    check(fb.quantize(x, (to, to)), x, to, to)


@pytest.mark.gpu
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_maximum_gives_the_scale_and_the_codes_of_quantize(element):
    """The kernel divides without branches. Each block has a mantissa of its own, at any exponent."""
    bits = torch.arange(1 << 23, device="cuda") | torch.randint(256, (1 << 23,), device="cuda") << 23
    shares = torch.rand(1 << 23, 16, device="cuda").index_fill(1, torch.tensor(3, device="cuda"), -1)
    x, to = (bits.int().view(torch.float32)[:, None] * shares).view(-1, 4096), fb.Format(element, (1, 16))
    assert_same_bits(cast_transpose(x, to, None, amax=True).rows, fb.quantize(x, to))


def test_each_copy_may_be_given_its_own_scale(device):
    x = varied(40, 64, device=device, dtype=torch.bfloat16)
    to = [fb.Calibrated(WIDE, scale=torch.tensor(scale, device=device)) for scale in (0.3, 0.007)]
    check(fb.quantize(x, tuple(to)), x, *to)


@pytest.mark.parametrize("name", ["wide", "fp8_128x128"])
def test_a_source_that_is_transposed_already(device, name):
    x = varied(144, 160, device=device, dtype=torch.bfloat16).mT
    check(cast_transpose(x, FORMATS[name], FORMATS[name]), x, FORMATS[name], FORMATS[name])


@pytest.mark.parametrize(
    ("shape", "name"),
    [((0, 32), "nvfp4"), ((32, 0), "fp8_1x128"), ((1, 32), "fp8_1x128"), ((17, 1), "fp8_128x128"), ((33, 47), "nvfp4")],
)
def test_small_and_empty_shapes(device, shape, name):
    x = varied(*shape, device=device)
    made = cast_transpose(x, WIDE, FORMATS[name], sums=True, amax=True)
    check(made, x, WIDE, FORMATS[name])
    check_sums(made.sums, x)
    assert made.amax == (x.abs().max() if x.numel() else 0)


@pytest.mark.parametrize("name", ["fp8_128x128", "fp8_tensor", "square"])
def test_stacked_matrices_are_each_alone(device, name):
    x = (
        varied(3, 16 if name == "square" else 48, 144, device=device)
        * torch.tensor([1.0, 30.0, 0.1], device=device)[:, None, None]
    )
    format = by_expert(FORMATS[name])
    made = cast_transpose(x, format, format, sums=True)
    with fb.options(backend="reference"):
        for found, stack in ((made.rows, x), (made.columns, x.mT)):
            assert_same_bits(found, fb.QTensor.cat([fb.quantize(each, by_expert(format)) for each in stack.split(1)]))
    check_sums(made.sums, x)
    if name == "fp8_tensor":
        assert_same_bits(cast_transpose(x, None, fb.Calibrated(format, scale=made.rows.scale)).columns, made.columns)


def test_a_weight_s_column_wise_copy_alone(device):
    x, format = varied(150, 272, device=device), FORMATS["fp8_128x128"]
    check(cast_transpose(x, None, format), x, None, format)


def test_a_non_finite_element_spoils_only_its_blocks(device):
    x, format = varied(150, 272, device=device, dtype=torch.bfloat16), FORMATS["fp8_1x128"]
    x[3, 5], x[140, 200] = math.nan, -math.inf
    check(cast_transpose(x, format, format, sums=True, amax=True), x, format, format)


@pytest.mark.parametrize("source", ["transposed", "mxfp4"])
def test_any_source(device, source):
    x = varied(40, 64, device=device)
    x = relaid(x, source) if source == "transposed" else expected(x, source)
    values = x if isinstance(x, torch.Tensor) else fb.dequantize(x)
    check(fb.quantize(x, ("int8_row", "mxfp8")), values, "int8_row", "mxfp8")
    check(fb.quantize(x, (None, "fp8_row")), values, None, "fp8_row")


def test_the_reference():
    x = varied(40, 48, device="cpu")
    with fb.options(backend="reference"):
        made = cast_transpose(x, WIDE, FORMATS["nvfp4"], sums=True, amax=True)
    check(made, x, WIDE, "nvfp4")
    check_sums(made.sums, x)
    assert made.amax == x.abs().max()


def test_a_derivative_and_the_bias_gradient_go_to_out(device):
    gradient, before = varied(40, 64, device=device), varied(40, 64, device=device)
    room = fb.quantize(poisoned(64, 48, device=device), fb.Calibrated("fp8_tensor", scale=1.0))
    rows = tree_map(lambda part: poisoned(*part.shape, device=device, dtype=part.dtype), expected(before, "fp8_1x128"))
    out = (
        rows,
        fb.QTensor(room.data[:, :40], room.scale, "fp8_tensor"),
        poisoned(64, device=device, dtype=torch.float32),
    )
    made = fb.quantize(fb.fuse(lambda g, x: torch.where(x > 0, g, 0.0), gradient, before), sums=True, out=out)
    assert all(a is b for a, b in zip(made, out, strict=True))
    values = torch.where(before > 0, gradient, 0.0)
    check(made, values, "fp8_1x128", "fp8_tensor")
    check_sums(made[2], values)
    assert room.data[:, 40:].float().isnan().all()


def test_the_hadamard_transform(device):
    x, format = varied(20, 32, device=device), FORMATS["nvfp4"]
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) * signs / 4
    groups = torch.cat([x.cpu(), torch.zeros(12, 32)]).double().view(2, 16, 32)
    bound = 4 * 2.0**-24 * matrix.abs().double() @ groups.abs()  # a rounding at each of four levels
    assert ((rotated(x).cpu().view(2, 16, 32) - matrix.double() @ groups).abs() <= bound).all()
    made = cast_transpose(x, format, format, hadamard=True)
    assert_same_bits(made.rows, expected(x, format))
    assert_same_bits(made.columns, expected(rotated(x).mT, format))
    assert cast_transpose(x[:0], format, format, hadamard=True).columns.shape == (32, 0)


def test_random_copies_are_those_of_two_calls(device):
    x, generator = varied(40, 64, device=device), torch.Generator(device)
    made = fb.quantize(x, ("nvfp4", "nvfp4"), generator=generator.manual_seed(1))
    with fb.options(backend="reference"):
        assert_same_bits(made[0], fb.quantize(x, "nvfp4", generator=generator.manual_seed(1)))
        assert_same_bits(made[1], fb.quantize(x.mT, "nvfp4", generator=generator))


def test_explain_shows_one_maximum_for_both_copies(device):
    x = varied(40, 64, device=device)
    kernel = fb.explain(fb.quantize, x, ("fp8_tensor", WIDE)).kernel
    assert kernel.count(" + ") == (1 if kernel.endswith("cast_transpose") else 2)
    assert kernel.endswith("cast_transpose") == (fb.explain(fb.quantize, x, WIDE).backend != "cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": (WIDE,)}, ValueError, "a tuple of 1"),
        ({"format": (None, None)}, ValueError, "at least one copy"),
        ({"format": (WIDE, torch.float32)}, TypeError, r"format\[1\] is a dtype"),
        ({"format": WIDE, "sums": True}, ValueError, "must then be a pair"),
        ({"scale": 1.0}, ValueError, "in a Calibrated"),
        ({"x": torch.ones(2, 4, 8)}, ValueError, "must be a matrix"),
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"out": fb.QTensor.empty((4, 8), WIDE)}, TypeError, "a tuple of 2"),
        ({"out": (fb.QTensor.empty((4, 8), WIDE), None)}, TypeError, r"out\[1\] is a NoneType"),
        ({"out": (fb.QTensor.empty((4, 8), WIDE),) * 2}, ValueError, r"\(8, 4\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fb.quantize(**{"x": torch.ones(4, 8), "format": (WIDE, WIDE)} | arguments)


def test_one_graph_serves_a_backward_pass_of_any_length():
    format = FORMATS["nvfp4"]

    class Gram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            made = cast_transpose(gradient, format, format, sums=True, hadamard=True, stochastic=True)
            return fb.dequantize(made.rows) + made.sums + fb.reduce(made.columns, "sum", to=torch.float32)

    torch._dynamo.reset()
    compiled = torch.compile(lambda x: Gram.apply(x), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (150, 300, 256):
        x, gradient, results = torch.ones(rows, 32, requires_grad=True), varied(rows, 32, device="cpu"), []
        for function in (Gram.apply, compiled):
            torch.manual_seed(rows)
            with torch._dynamo.config.patch(error_on_recompile=True):
                results += torch.autograd.grad(function(x), x, gradient)
        assert_same_bits(*results)


def planned(target, name, rows, columns=4096, turned=False):
    x, to = operand((rows, columns), torch.bfloat16), FORMATS.get(name)
    x = x.mT if turned else x
    if name == "delayed":
        x, to = fb.fuse(lambda x: x * 0.0 + x, x), fb.Calibrated(WIDE, scale=torch.ones(()))
    with (
        mock.patch.multiple(backends, backend_for=lambda *_: "portable", configured=lambda _: TARGETS[target]),
        mock.patch.multiple(recorder, plans=[], alone=True),
        afresh(),
    ):
        cast_transpose(x, to, to, amax=name == "delayed")
        return recorder.plans[0]


def built(target, name):
    kernels = [checked_kernels(TARGETS[target], planned(target, name, rows))[-1] for rows in (16384, 1000, 77)]
    return len({each.hash for each in kernels}), machine_code(kernels[0])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("target", "name"), [("sm90", "fp8_1x128"), ("sm90", "mxfp8"), ("sm90", "delayed"), ("gfx1201", "fp8_1x128")]
)
def test_one_kernel_with_wide_accesses_serves_any_row_count(compiler, target, name):
    count, code = compiler(built, target, name)
    assert count == 1 and not spills(code)
    if target == "sm90":
        assert re.search("LDSM|STSM", code) and "LDS.U8" not in code  # the values, not the bytes, change threads
        narrow = set(re.findall(r"(?:LDG|STG)\.E\.(?:U8|U16|64)", code))
        assert "LDG.E.128" in code and narrow == ({"STG.E.U8"} if name == "mxfp8" else set())  # its scales are bytes


def faults(name, turned):
    return [
        undefined_stores(machine_code(compile_for(TARGETS["sm90"], each)))
        for each in planned("sm90", name, 160, 272, turned).launches
    ]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["delayed", "wide", "fp8_128x128"])
@pytest.mark.parametrize("turned", [False, True])
def test_ptxas_writes_every_byte_of_both_copies(compiler, name, turned):
    assert not any(compiler(faults, name, turned))


def test_an_unwritten_byte_is_found():
    packing = ["LOP3.LUT R2, R1, 0xffff, RZ, 0xc0, !PT", "PRMT R3, R7, 0x3340, R2", "PRMT R5, R3, {}, R8"]
    code = "".join(f"/*0010*/ {line} ;" for line in (*packing, "@P0 STG.E.64 desc[UR6][R30.64], R4"))
    assert undefined_stores(code.format("0x5410")) and not undefined_stores(code.format("0x5440"))
