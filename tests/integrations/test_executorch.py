"""Single nodes under `accelerate`, against PyTorch's operators and ExecuTorch's Cadence reference."""

import math

import numpy
import pytest
import torch
from executorch_cases import F32, F64, I32, QD, RANGES, assert_identical, codes, graph_of, parameters, values
from tensors import OperatorCalls

import fewbits as fb
from fewbits.integrations.executorch import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:.* is left (alone|to its own)")

WHOLE_RANGES = [each for each in RANGES if each[1] == torch.iinfo(each[0]).min]
SUFFIXES = {torch.int8: "8s", torch.uint8: "8u", torch.int16: "16s", torch.uint16: "16u", I32: "32s"}
# Under the first, ties are exact. The reciprocal of the second depends on whether it is taken in f32 or in f64.
SCALES = [0.25, 0.0137]
each_range = pytest.mark.parametrize(("dtype", "low", "high", "zero"), RANGES, ids=str)
each_whole_range = pytest.mark.parametrize(("dtype", "low", "high", "zero"), WHOLE_RANGES, ids=str)


@pytest.fixture(scope="module")
def cadence():
    pytest.importorskip("executorch.backends.cadence.aot.ops_registrations")
    pytest.importorskip("executorch.backends.cadence.aot.ref_implementations")
    return torch.ops.cadence


def swapped(target, *args, arithmetic="executorch", **kwargs):
    """The result of a node, which must come from one call of ours."""
    module, inputs = graph_of(target, *args, **kwargs)
    accelerate(module, arithmetic=arithmetic)
    with OperatorCalls() as calls:
        result = module(*inputs)
    assert len(calls) == 1
    assert not report(module).left
    return result


def check(target, *args, **kwargs):
    assert_identical(swapped(target, *args, **kwargs), target(*args, **kwargs))


def to(device, *args):
    return [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]


@each_range
@pytest.mark.parametrize("scale", SCALES)
def test_per_tensor_nodes_are_identical_in_every_overload(reference, dtype, low, high, zero, scale):
    for packet, x in (
        (QD.quantize_per_tensor, values(scale, low, high, zero)),
        (QD.dequantize_per_tensor, codes(dtype)),
    ):
        check(packet.default, x, scale, zero, low, high, dtype)
        for scale_dtype in (F32, F64):
            given = torch.tensor([scale], dtype=scale_dtype), torch.tensor([zero])
            check(packet.tensor, x, *given, low, high, dtype)
            check(packet.tensor2, x, *given, torch.tensor(low), torch.tensor(high), dtype)


@each_range
@pytest.mark.parametrize("scale_dtype", [F32, F64])
def test_channel_token_and_group_nodes_are_identical(reference, dtype, low, high, zero, scale_dtype):
    def check_both(per, grid, spread, before=(), after=(), output=()):
        scale, zeros = parameters(grid, zero, scale_dtype)
        x, q = values(spread(scale.double()), low, high, zero), codes(dtype)
        rest = (scale, zeros, *before, low, high, dtype, *after)
        check(getattr(QD, f"quantize_per_{per}").default, x, *rest)
        target = getattr(QD, f"dequantize_per_{per}").default
        if dtype == torch.uint16:  # PyTorch cannot subtract from it
            expected = target(q.int(), *[I32 if arg is dtype else arg for arg in rest], *output)
            assert_identical(swapped(target, q, *rest, *output), expected)
        else:
            check(target, q, *rest, *output)

    check_both("channel", (6,), lambda scale: scale[:, None], before=(0,))
    check_both("channel", (512,), lambda scale: scale, before=(-1,))
    check_both("token", (6, 1), lambda scale: scale, output=(F32,))
    check_both("channel_group", (6, 16), lambda scale: scale.repeat_interleave(32, 1), after=(32,), output=(F32,))
    check_both("channel_group", (6, 1), lambda scale: scale, after=(1024,), output=(F32,))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_and_results_are_identical(reference, half):
    x, q, bounds = (4 * torch.randn(6, 512)).to(half), codes(torch.int8), (-128, 127, torch.int8)
    check(QD.quantize_per_tensor.default, x, 0.0137, 3, *bounds)
    check(QD.quantize_per_channel.default, x, *parameters((6,), 3), 0, *bounds)
    check(QD.quantize_per_token.default, x, *parameters((6, 1), 3), *bounds)
    check(QD.dequantize_per_tensor.default, q, 0.0137, -128, *bounds, out_dtype=half)
    check(QD.dequantize_per_channel.default, q, *parameters((6,), 3), 0, *bounds, out_dtype=half)
    check(QD.dequantize_per_token.default, q, *parameters((6, 1), 3), *bounds, half)


def test_zero_points_may_be_absent_narrow_or_whole_floats(reference):
    x, q, bounds = torch.randn(6, 512), codes(torch.int8), (-128, 127, torch.int8)
    scale = parameters((6, 16), 0)[0]
    check(QD.dequantize_per_channel.default, q, scale[:, 0].contiguous(), None, 0, *bounds)
    check(QD.dequantize_per_channel_group.default, q, scale, None, *bounds, 32, F32)
    check(QD.dequantize_per_channel_group.default, q, scale, torch.zeros(6, 16, dtype=torch.int8), *bounds, 32, F32)
    for given in (QD.choose_qparams_per_token(x, torch.int8), QD.choose_qparams_per_token_asymmetric(x, torch.int8)):
        check(QD.quantize_per_token.default, x, *given, *bounds)
        check(QD.dequantize_per_token.default, q, *given, *bounds, F32)


def test_each_kind_of_node_is_identical_on_the_kernels(real_device):
    def check_there(target, *args):
        check(target, *to(real_device, *args))

    wide, narrow = (0, 65535, torch.uint16), (-127, 127, torch.int8)
    check_there(QD.quantize_per_tensor.default, values(0.0137, 0, 65535, 30001), 0.0137, 30001, *wide)
    check_there(QD.dequantize_per_tensor.default, codes(torch.uint16), 0.0137, 30001, *wide)
    given = torch.tensor(0.0137, dtype=F64), torch.tensor(30001)
    check_there(QD.quantize_per_tensor.tensor, values(0.0137, 0, 65535, 30001), *given, *wide)
    scale, zeros = parameters((6, 1), 3, F64)
    x, q = values(scale, -127, 127, 3), codes(torch.int8)
    check_there(QD.quantize_per_channel.default, x, scale[:, 0], zeros[:, 0], 0, *narrow)
    check_there(QD.dequantize_per_channel.default, q, scale[:, 0], zeros[:, 0], 0, *narrow)
    check_there(QD.quantize_per_token.default, x, scale.float(), zeros, *narrow)
    check_there(QD.dequantize_per_channel_group.default, q, *parameters((6, 16), 3), *narrow, 32, F32)


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "one_image": lambda x: x.contiguous(memory_format=torch.channels_last)[:1],
    "one_pixel": lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, :1, :1],
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "stepped": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_are_the_graphs_own(real_device, layout):
    x, q = (
        LAYOUTS[layout](each.to(real_device)) for each in (torch.randn(2, 3, 4, 6), codes(torch.int8, (2, 3, 4, 6)))
    )
    bounds, given = (-128, 127, torch.int8), to(real_device, *parameters((3,), 1))
    with fb.options(backend=None if real_device.type == "cuda" or layout == "channels_last" else "reference"):
        check(QD.quantize_per_tensor.default, x, 0.02, 1, *bounds)
        check(QD.dequantize_per_tensor.default, q, 0.02, 1, *bounds)
        check(QD.quantize_per_channel.default, x, *given, 1, *bounds)
        check(QD.dequantize_per_channel.default, q, *given, 1, *bounds)


def test_one_node_follows_changing_shapes_and_parameters(reference):
    bounds = (-128, 127, torch.int8)
    for target, count, axis in ((QD.dequantize_per_tensor.tensor, 1, ()), (QD.dequantize_per_channel.default, 6, (0,))):
        scale, zeros = parameters((count,), 1)
        module = accelerate(graph_of(target, codes(torch.int8), scale, zeros, *axis, *bounds)[0])
        for q in (codes(torch.int8), codes(torch.int8), codes(torch.int8, (5, 6)).T, codes(torch.int8, (6, 5))):
            assert_identical(module(q, scale, zeros), target(q, scale, zeros, *axis, *bounds))
            scale.data *= 1.1
            zeros.data += 1


def test_parameters_that_require_grad_are_read_and_the_result_has_none(reference):
    x, (scale, zeros) = torch.nn.Parameter(torch.randn(6, 8)), parameters((6,), 1)
    rest = (torch.nn.Parameter(scale), zeros, 0, -128, 127, torch.int8)
    check(QD.quantize_per_channel.default, x, *rest)
    result = swapped(QD.dequantize_per_channel.default, codes(torch.int8), *rest)
    assert not result.requires_grad


def test_nan_gives_the_zero_point_and_int32_saturates(reference):
    x = torch.tensor([math.nan, 3e9, -3e9, math.inf])
    result = swapped(QD.quantize_per_tensor.default, x, 1.0, 7, -(2**31), 2**31 - 1, I32)
    assert result.tolist() == [7, 2**31 - 1, -(2**31), 2**31 - 1]


@pytest.mark.parametrize("arithmetic", ["executorch", "executorch_portable", "cadence", "hifi"])
def test_bits16_is_read_as_uint16(reference, arithmetic):
    def run(target, x, dtype):
        return swapped(target.default, x, 0.0137, 30001, 0, 65535, dtype, arithmetic=arithmetic)

    x = values(0.0137, 0, 65535, 30001)
    bits, q = run(QD.quantize_per_tensor, x, torch.bits16), run(QD.quantize_per_tensor, x, torch.uint16)
    assert bits.dtype == torch.bits16
    assert_identical(bits.view(torch.uint16), q)
    assert_identical(run(QD.dequantize_per_tensor, bits, torch.bits16), run(QD.dequantize_per_tensor, q, torch.uint16))


@each_range
@pytest.mark.parametrize("scale", SCALES)
def test_cadence_nodes_are_identical_to_their_reference(cadence, reference, dtype, low, high, zero, scale):
    for name, x in (("quantize", values(scale, low, high, zero)), ("dequantize", codes(dtype))):
        for suffix in ("", f"_asym{SUFFIXES[dtype]}"):
            check(getattr(cadence, f"{name}_per_tensor{suffix}").default, x, scale, zero, low, high, dtype)


@each_whole_range
def test_requantize_is_identical_to_its_reference_in_one_call(cadence, reference, dtype, low, high, zero):
    for out_dtype, _, out_high, out_zero in WHOLE_RANGES:
        # Twice the scale makes every other value a tie.
        for out_scale in (0.5, 0.0137 * high / min(out_high, 2**20)):
            q, numbers = codes(dtype), (0.25, zero, out_scale, out_zero)
            check(cadence.requantize.per_tensor, q, *numbers, out_dtype)
            tensors = [torch.tensor([number], dtype=F32 if isinstance(number, float) else I32) for number in numbers]
            check(cadence.requantize.default, q, *tensors, out_dtype)


def test_requantize_runs_on_the_kernels_and_alike_in_both_dsp_builds(cadence, real_device):
    args = (codes(torch.uint16).to(real_device), 0.25, 30001, 0.5, -1001, torch.int16)
    for arithmetic in ("executorch", "cadence", "hifi"):
        result = swapped(cadence.requantize.per_tensor, *args, arithmetic=arithmetic)
        assert_identical(result, cadence.requantize.per_tensor(*args))


@each_range
def test_cadence_arithmetic_ignores_the_bounds(reference, dtype, low, high, zero):
    x, info = values(0.0137, low, high, zero).clamp(-1e7, 1e7), torch.iinfo(dtype)
    result = swapped(QD.quantize_per_tensor.default, x, 0.0137, zero, low, high, dtype, arithmetic="cadence")
    assert_identical(result, QD.quantize_per_tensor(x, 0.0137, zero, info.min, info.max, dtype))


@pytest.mark.parametrize(("dtype", "low", "high", "zero"), WHOLE_RANGES[1:], ids=str)
@pytest.mark.parametrize("scale", SCALES)
def test_hifi_arithmetic_adds_the_zero_point_and_rounds_ties_away(reference, dtype, low, high, zero, scale):
    x = values(scale, low, high, zero)
    total = (x.numpy() * numpy.float32(1 / scale) + numpy.float32(zero)).astype(numpy.float64)
    expected = torch.from_numpy(numpy.trunc(total + numpy.copysign(0.5, total)).clip(low, high)).to(dtype)
    args = (QD.quantize_per_tensor.default, x, scale, zero, low, high, dtype)
    assert_identical(swapped(*args, arithmetic="hifi"), expected)
    assert not torch.equal(swapped(*args), expected)


@pytest.mark.parametrize("scale", SCALES)
def test_hifi_quantizes_to_int8_as_nnlib_does(scale):
    x = values(scale, -128, 127, -5)
    steps = (x.numpy() * (numpy.float32(1) / numpy.float32(scale))).astype(numpy.float64)
    expected = torch.from_numpy((numpy.trunc(steps + numpy.copysign(0.5, steps)) - 5).clip(-128, 127)).to(torch.int8)
    args = (QD.quantize_per_tensor.default, x, scale, -5, -128, 127, torch.int8)
    assert_identical(swapped(*args, arithmetic="hifi"), expected)
    assert not torch.equal(swapped(*args), expected)


def test_hifi_checks_the_bounds_only_in_the_operator_without_a_suffix(cadence, reference):
    args = (torch.tensor([0.5, 300.0]), 1.0, 0, 0, 15, torch.uint8)
    assert swapped(cadence.quantize_per_tensor_asym8u.default, *args, arithmetic="hifi").tolist() == [1, 255]
    with pytest.raises(ValueError, match="HiFi kernel rejects"):
        swapped(cadence.quantize_per_tensor.default, *args, arithmetic="hifi")


def test_dsp_builds_run_other_nodes_on_the_portable_kernels(reference):
    scale, zeros = parameters((6, 1), 30001, F64)
    x, bounds = values(scale, 100, 60000, 30001), (100, 60000, torch.uint16)
    for args in (
        (QD.quantize_per_token.default, x, scale, zeros, *bounds),
        (QD.quantize_per_channel.default, x, scale[:, 0], zeros[:, 0], 0, *bounds),
    ):
        expected = swapped(*args, arithmetic="executorch_portable")
        assert not torch.equal(expected, swapped(*args))
        for arithmetic in ("cadence", "hifi"):
            assert_identical(swapped(*args, arithmetic=arithmetic), expected)
