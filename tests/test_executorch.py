"""`accelerate` against PyTorch's operators, ExecuTorch's Cadence reference and ExecuTorch's portable C++ kernels."""

import copy
import math
import runpy
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
import torch.nn.functional as F
from tensors import OperatorCalls, assert_same_bits

import fewbits as fb
from fewbits.integrations.executorch import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:.* is left (alone|to its own)")

QD = torch.ops.quantized_decomposed
F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64
# A type, its bounds and a zero point that is odd, so that it shows whether it is added before rounding.
RANGES = [
    (torch.int8, -128, 127, -3),
    (torch.int8, -8, 7, 1),
    (torch.uint8, 0, 255, 129),
    (torch.int16, -32768, 32767, -1001),
    (torch.uint16, 0, 65535, 30001),
    (torch.uint16, 100, 4095, 2047),
    (I32, -(2**31), 2**31 - 1, 70001),
    (I32, -(2**20), 2**20, -5),
]
WHOLE_RANGES = [each for each in RANGES if each[1] == torch.iinfo(each[0]).min]
SUFFIXES = {torch.int8: "8s", torch.uint8: "8u", torch.int16: "16s", torch.uint16: "16u", I32: "32s"}
# Under the first, ties are exact. The reciprocal of the second depends on whether it is taken in f32 or in f64.
SCALES = [0.25, 0.0137]
each_range = pytest.mark.parametrize(("dtype", "low", "high", "zero"), RANGES, ids=str)
each_whole_range = pytest.mark.parametrize(("dtype", "low", "high", "zero"), WHOLE_RANGES, ids=str)


@pytest.fixture
def reference():
    """For wide sweeps, where a kernel for each case would take too long to compile."""
    with fb.options(backend="reference"):
        yield


@pytest.fixture(scope="module")
def cadence():
    pytest.importorskip("executorch.backends.cadence.aot.ops_registrations")
    pytest.importorskip("executorch.backends.cadence.aot.ref_implementations")
    return torch.ops.cadence


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("torchao")
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "executorch_resnet.py"))


def values(scale, low, high, zero, shape=(6, 512)):
    """Ties and their neighbours on both sides, near zero and over the whole range and past it."""
    reach = min(high - low, 2**30)
    steps = torch.where(torch.rand(shape) < 0.3, 9 * torch.randn(shape), (torch.rand(shape) - 0.5) * 1.3 * reach)
    ties = ((steps.double().floor() + (low + high) // 2 - zero + 0.5) * scale).float()
    x = torch.nextafter(ties, ties + torch.randint(-1, 2, shape) * ties.abs())
    if high < 2**31 - 1:  # where the operators' conversion is defined
        x.view(-1)[:4] = torch.tensor([math.inf, -math.inf, 3e30, -3e30])
    return x


def codes(dtype, shape=(6, 512)):
    info = torch.iinfo(dtype)
    q = torch.randint(info.min // 2 if dtype == I32 else info.min, info.max // 2 if dtype == I32 else info.max, shape)
    if dtype != I32:
        q.view(-1)[:2] = torch.tensor([info.min, info.max])
    return q.to(dtype)


def parameters(shape, zero, scale_dtype=F32, zero_dtype=I64):
    scale = 0.01 + torch.rand(shape, dtype=F64)
    scale.view(-1)[0] = 0.25
    return scale.to(scale_dtype), (zero + torch.randint(0, 3, shape)).to(zero_dtype)


def graph_of(target, *args, **kwargs):
    """A graph of one node, and its inputs: the tensors among the arguments."""
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"x{i}") if isinstance(arg, torch.Tensor) else arg for i, arg in enumerate(args)]
    graph.output(graph.call_function(target, tuple(nodes), kwargs))
    return torch.fx.GraphModule(torch.nn.Module(), graph), [arg for arg in args if isinstance(arg, torch.Tensor)]


def swapped(target, *args, arithmetic="executorch", **kwargs):
    """The result of a node, which must come from one call of ours."""
    module, inputs = graph_of(target, *args, **kwargs)
    accelerate(module, arithmetic=arithmetic)
    with OperatorCalls() as calls:
        result = module(*inputs)
    assert len(calls) == 1
    assert not report(module).left
    return result


def assert_identical(actual, expected):
    assert (actual.shape, actual.stride(), actual.device) == (expected.shape, expected.stride(), expected.device)
    assert_same_bits(actual, expected)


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


class EveryPortableKernel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in zip(("scale", "zeros"), parameters((6, 1), 3, F64), strict=True):
            self.register_buffer(name, value)
            self.register_buffer(f"flat_{name}", value.flatten().clone())
            self.register_buffer(f"one_{name}", value[1].clone())

    def forward(self, x, rows):
        results = []
        for dtype, low, high, zero in RANGES:
            q = QD.quantize_per_tensor(x, 0.0137, zero, low, high, dtype)
            results += [q, QD.dequantize_per_tensor(q, 0.0137, zero, low, high, dtype)]
        for bounds in ((-127, 127, torch.int8), (-32768, 32767, torch.int16)):
            q = QD.quantize_per_channel(rows, self.flat_scale, self.flat_zeros, 0, *bounds)
            results += [q, QD.dequantize_per_channel(q, self.flat_scale, self.flat_zeros, 0, *bounds)]
            q = QD.quantize_per_token(rows, self.scale, self.zeros, *bounds)
            results += [q, QD.dequantize_per_token(q, self.scale, self.zeros, *bounds, F32)]
            q = QD.quantize_per_tensor.tensor(rows, self.one_scale, self.one_zeros, *bounds)
            results += [q, QD.dequantize_per_tensor.tensor(q, self.one_scale, self.one_zeros, *bounds)]
        return results


def test_an_edge_graph_matches_itself_and_executorchs_own_runtime(reference):
    exir, runtime = pytest.importorskip("executorch.exir"), pytest.importorskip("executorch.runtime")
    pytest.importorskip("executorch.kernels.quantized")
    model = EveryPortableKernel()
    x = torch.cat([values(0.0137, *each[1:]) for each in RANGES]).clamp(-2e7, 2e7)  # within int32, for PyTorch
    inputs = x, torch.cat([values(model.scale, -end, end, 3) for end in (127, 32767)], 1).clamp(-2e7, 2e7)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge(torch.export.export(model, inputs), compile_config=config)
    module = edge.exported_program().module()
    own = module(*inputs)
    for actual, expected in zip(accelerate(module)(*inputs), own, strict=True):
        assert_identical(actual, expected)
    assert len(report(module).swapped) == len(own)

    program = runtime.Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")
    portable = method.execute(inputs)
    for actual, expected in zip(accelerate(module, arithmetic="executorch_portable")(*inputs), portable, strict=True):
        assert_identical(actual, expected)
    assert not all(torch.equal(one, other) for one, other in zip(own, portable, strict=True))


def through(x, scale, zero):
    q = QD.quantize_per_tensor(x, scale, zero, 0, 65535, torch.uint16)
    return QD.dequantize_per_tensor(q, scale, zero, 0, 65535, torch.uint16)


class SmallNetwork(torch.nn.Module):
    """Convolutions as PT2E leaves them, written out so that only PyTorch is needed."""

    def __init__(self):
        super().__init__()
        for i, shape in enumerate([(8, 3, 3, 3), (5, 8, 1, 1)]):
            self.register_buffer(f"weight{i}", codes(torch.int8, shape))
            self.register_buffer(f"scale{i}", (1 + torch.rand(shape[0])) / 1000)
            self.register_buffer(f"zeros{i}", torch.zeros(shape[0], dtype=I64))

    def forward(self, x):
        for i in range(2):
            given = (getattr(self, f"{name}{i}") for name in ("weight", "scale", "zeros"))
            x = F.conv2d(through(x, 1.37e-4, 30001), QD.dequantize_per_channel(*given, 0, -128, 127, torch.int8)).relu()
        return through(x, 3.1e-5, 0)


def test_an_exported_network_is_identical_in_either_memory_format(real_device):
    x = torch.randn(2, 3, 12, 12, device=real_device)
    program = torch.export.export(SmallNetwork().to(real_device), (x,))
    fast = accelerate(program.module())
    assert (len(report(fast).swapped), report(fast).left) == (8, {})
    assert "quantized_decomposed" not in fast.code
    assert fast.state_dict().keys() == program.module().state_dict().keys()
    for layout in (x, x.contiguous(memory_format=torch.channels_last)):
        with torch.inference_mode():
            assert_identical(fast(layout), program.module()(layout))
        assert_identical(fast(layout), program.module()(layout))
    assert_identical(copy.deepcopy(fast)(x), fast(x))


@pytest.mark.gpu
def test_an_accelerated_network_can_be_captured():
    x = torch.randn(2, 3, 12, 12, device="cuda")
    program = torch.export.export(SmallNetwork().cuda(), (x,))
    fast, graph = accelerate(program.module()), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    assert_identical(result, program.module()(x))


def test_branches_are_swapped_without_changing_the_program(reference):
    class Branches(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: through(x, 1.0, 1), lambda x: through(x, 1.0, 9), (x,))

    x = torch.tensor([0.5, 1.5, 2.5])
    program = torch.export.export(Branches(), (x,))
    fast = accelerate(program.module(), arithmetic="hifi")
    assert [name.split(".")[0] for name in report(fast).swapped] == ["true_graph_0"] * 2 + ["false_graph_0"] * 2
    assert (fast(x).tolist(), fast(-x).tolist()) == ([1, 2, 3], [0, -1, -2])
    assert program.module()(x).tolist() == [0, 2, 2]
    assert accelerate(fast)(x).tolist() == [0, 2, 2]


def test_a_network_quantized_by_pt2e_is_identical(example):
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.Flatten()]
    x = torch.randn(2, 3, 8, 8)
    graph = example["quantized"](torch.nn.Sequential(*layers, torch.nn.Linear(288, 10)), x)
    expected = graph(x).detach()
    assert_identical(accelerate(graph)(x), expected)
    operators = [name.split(".")[1] for name in report(graph).swapped.values()]
    assert (operators.count("quantize_per_tensor"), operators.count("dequantize_per_channel")) == (4, 2)


@pytest.mark.hub
@torch.no_grad()
def test_resnet_is_identical_and_hifi_rounding_reaches_its_logits(example):
    pixels = example["load_pixels"]([])[:1, :, :64, :64].contiguous()
    graph = example["quantized"](example["Logits"](), pixels)
    expected = graph(pixels)
    assert_identical(accelerate(graph)(pixels), expected)
    assert (len(report(graph).swapped), report(graph).left) == (216, {})
    with fb.options(backend="reference"):
        assert not torch.equal(accelerate(graph, arithmetic="hifi")(pixels), expected)


INT8 = (-128, 127, torch.int8)
FP8 = (-448, 448, torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("target", "dtype", "args", "kwargs", "reason"),
    [
        (QD.quantize_per_tensor.default, F32, (0.1, 0, *FP8), {}, "not one of ExecuTorch's integer types"),
        (QD.quantize_per_tensor.default, F32, (-0.1, 0, *INT8), {}, "scale is -0.1"),
        (QD.quantize_per_tensor.default, F32, (0.1, 300, *INT8), {}, "zero_point is 300"),
        (QD.quantize_per_tensor.default, F32, (0.1, 0, 0, 2**24 + 1, I32), {}, "cannot hold its bounds"),
        (QD.quantize_per_tensor, F32, (0.1, 0, *INT8), {}, "not among the overloads"),
        (QD.dequantize_per_tensor.default, torch.int8, (0.1, 0, *INT8), {"out_dtype": F64}, "result is torch.float64"),
        (QD.dequantize_per_tensor.default, I32, (0.1, 0, 0, 9, I32), {"out_dtype": torch.half}, "before it subtracts"),
    ],
)
def test_a_node_with_inexact_constants_is_left_and_reported(target, dtype, args, kwargs, reason):
    x = (30 * torch.randn(64)).to(dtype)
    module, _ = graph_of(target, x, *args, **kwargs)
    with pytest.warns(UserWarning, match=reason):
        accelerate(module)
    swaps, left = report(module)
    assert not swaps and reason in next(iter(left.values()))
    assert torch.equal(module(x).view(torch.uint8), target(x, *args, **kwargs).view(torch.uint8))


@pytest.mark.parametrize(
    ("scale_dtype", "zero", "zero_dtype", "grid", "result", "reason"),
    [
        (torch.bfloat16, 0, I64, (6, 1), F32, "scales are torch.bfloat16"),
        (F32, 0.5, F32, (6, 1), F32, "not integers"),
        (F32, 0, F64, (6, 1), F32, "zero points are torch.float64"),
        (F32, 5, torch.int8, (6, 1), F32, "can wrap"),
        (F32, 0, I64, (6,), F32, r"scales have shape \(6,\)"),
        (F64, 0, I64, (6, 1), torch.half, "straight to 16 bits"),
    ],
)
def test_a_node_with_inexact_tensors_falls_back_and_is_reported(scale_dtype, zero, zero_dtype, grid, result, reason):
    args = (codes(torch.int8, (6, 6)), *parameters(grid, zero, scale_dtype, zero_dtype), *INT8, result)
    module, inputs = graph_of(QD.dequantize_per_token.default, *args)
    accelerate(module)
    with pytest.warns(UserWarning, match=reason):
        assert_identical(module(*inputs), QD.dequantize_per_token(*args))
    assert (len(report(module).swapped), len(report(module).left)) == (0, 1)


def test_other_arithmetics_refuse_what_they_cannot_reproduce(reference):
    def two_nodes(x):
        return through(x, 1.0, 1), QD.quantize_per_tensor(x, 1.0, 0, *INT8)

    module = torch.fx.experimental.proxy_tensor.make_fx(two_nodes)(torch.ones(3))
    code = module.code
    with pytest.raises(ValueError, match=r"node quantize_per_tensor_1 .* 'hifi': HiFi leaves int8 to NNLib"):
        accelerate(module, arithmetic="hifi")
    assert module.code == code and not report(module).swapped
    with pytest.raises(ValueError, match=r"'cadence': its input is torch\.float16"):
        accelerate(module, arithmetic="cadence")(torch.ones(3).half())


def test_a_node_that_only_the_last_arithmetic_could_take_gets_its_operator_back(reference):
    args = (torch.tensor([0.0, 1.0]), 1.0, 20, -8, 7, torch.int8)
    module, inputs = graph_of(QD.quantize_per_tensor.default, *args)
    assert accelerate(module, arithmetic="cadence")(*inputs).tolist() == [20, 21]
    with pytest.warns(UserWarning, match="zero_point is 20"):
        assert accelerate(module)(*inputs).tolist() == [7, 7]
    assert not list(module.children())


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"graph_module is a ReLU; it must be a torch\.fx\.GraphModule"):
        accelerate(torch.nn.ReLU())
    with pytest.raises(ValueError, match="arithmetic is 'dsp'; it must be one of"):
        accelerate(torch.fx.symbolic_trace(torch.nn.ReLU()), arithmetic="dsp")


def test_the_integration_imports_neither_executorch_nor_torchao():
    code = "import sys, fewbits.integrations.executorch; assert not {'executorch', 'torchao'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
