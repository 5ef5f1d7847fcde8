"""Whole graphs under `accelerate`, beside ExecuTorch's portable C++ kernels, and the nodes that it leaves."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch_cases import (
    F32,
    F64,
    I32,
    I64,
    QD,
    RANGES,
    SmallNetwork,
    assert_identical,
    codes,
    graph_of,
    parameters,
    through,
    values,
)

import fewbits as fb
from fewbits.integrations.executorch import accelerate, report

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:.* is left (alone|to its own)")


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("torchao")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "executorch_resnet.py"))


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

    if torch.__version__ < "2.13":
        pytest.skip("ExecuTorch's own quantized kernels are built for a newer PyTorch, and do not load")
    program = runtime.Runtime.get().load_program(edge.to_executorch().buffer)
    method = program.load_method("forward")
    portable = method.execute(inputs)
    for actual, expected in zip(accelerate(module, arithmetic="executorch_portable")(*inputs), portable, strict=True):
        assert_identical(actual, expected)
    assert not all(torch.equal(one, other) for one, other in zip(own, portable, strict=True))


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
        return through(x, 1.0, 1), QD.quantize_per_tensor(x, 1.0, 0, -127, 127, torch.int8)

    module = torch.fx.experimental.proxy_tensor.make_fx(two_nodes)(torch.ones(3))
    code = module.code
    with pytest.raises(ValueError, match=r"node quantize_per_tensor_1 .* 'hifi': its bounds are"):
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
