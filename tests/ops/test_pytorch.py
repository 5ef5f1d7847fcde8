"""The operations inside PyTorch: the dispatcher, autograd, torch.compile, CUDA graphs and streams."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gemm_check import assert_product
from planning import afresh
from tensors import PRESETS, OperatorCalls, assert_same_bits, operand, poisoned, varied
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _pytree

import fewbits as fb


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "portable")])
def gpu(request):
    with fb.options(backend=None if request.param == "hopper" else request.param):
        yield torch.device("cuda", 0)


def linear(x, w, bias=None):
    return fb.gemm(fb.quantize(x, "fp8_1x128"), w, bias=bias)


def experts(x, w, offs, gain):
    """A fused operand, and an epilogue with a captured tensor, a number and two results."""
    epilogue = fb.fuse(lambda acc: (acc * gain, acc + 0.5))
    return fb.grouped_gemm(fb.fuse(lambda x: x * 2, x), w, offs, epilogue=epilogue, to=("fp8_1x128", None))


def expert_arguments(rows, device):
    x, w = varied(rows, 128, device=device, dtype=torch.bfloat16), operand(2, 256, 128, kind="nvfp4", device=device)
    return x, w, torch.tensor([1, rows - 1], dtype=torch.int32, device=device), varied(2, 1, 256, device=device)


def test_importing_loads_nothing_heavy():
    check = "import sys, fewbits; print(sorted({'triton', 'llvmlite', 'transformers', 'peft'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"


@pytest.mark.parametrize("format", PRESETS)
def test_opcheck(real_device, format):
    x, bias = varied(2, 5, 256, device=real_device), varied(48, device=real_device)
    q, w = fb.quantize(x, format), operand(48, 256, kind=format, device=real_device)
    with OperatorCalls() as calls:
        fb.quantize(x, format)
        fb.quantize(x, format, scale=q.scale)
        fb.dequantize(q, torch.bfloat16)
        fb.gemm(q, w, bias=bias)
        fb.gemm(x, w)
    assert len(calls) == 5
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_groups_and_epilogues(real_device):
    arguments = expert_arguments(5, real_device)
    with OperatorCalls() as calls:
        experts(*arguments)
    ((operator, arguments),) = calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_inductor_compiles_fuses_with_dynamic_rows(real_device):
    compiled = torch.compile(experts, fullgraph=True, dynamic=True)
    for rows in (3, 17):
        arguments = expert_arguments(rows, real_device)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            results, expected = compiled(*arguments), experts(*arguments)
        for result, twin in zip(results, expected, strict=True):
            assert_same_bits(result, twin)
        assert results[0].scale.stride() == expected[0].scale.stride()


def test_fake_and_meta_groups_give_the_real_layouts():
    def layouts(arguments):
        q, plain = experts(*arguments)
        return [(each.shape, each.stride(), each.dtype) for each in (q.data, q.scale, plain)]

    arguments = expert_arguments(5, "cpu")
    expected = layouts(arguments)
    assert layouts([each.to("meta") for each in arguments]) == expected
    with FakeTensorMode() as mode:
        assert layouts(_pytree.tree_map(mode.from_tensor, arguments)) == expected


def test_compiles_whole_with_dynamic_rows(real_device):
    w, bias = operand(48, 512, kind="fp8_128x128", device=real_device), varied(48, device=real_device)

    def function(x, w):
        q = fb.quantize(x * 2, "fp8_1x128")
        return q, fb.gemm(q, w, bias=bias), fb.dequantize(fb.quantize(x, fb.Format("e5m2", (2, 64)), scale=0.5))

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (3, 17, 200):
        x = varied(rows, 512, device=real_device)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            results, expected = compiled(x, w), function(x, w)
        for result, twin in zip(results, expected, strict=True):
            assert_same_bits(result, twin)
        assert results[0].scale.stride() == expected[0].scale.stride()


def test_compiles_with_out_and_qtensor_methods(real_device):
    def function(x, w, q, out):
        fb.quantize(x, out=q)
        return fb.gemm(fb.QTensor(q.data, q.scale, "fp8_1x128")[1:], fb.QTensor.cat([w, w]).mT.mT[128:], out=out)

    x, w = varied(5, 256, device=real_device), operand(128, 256, kind="fp8_128x128", device=real_device)
    q, out = fb.QTensor.empty(x.shape, "fp8_1x128", device=real_device), poisoned(4, 128, device=real_device)
    torch.compile(function, fullgraph=True, backend="aot_eager")(x, w, q, out)
    assert_same_bits(q, fb.quantize(x, "fp8_1x128"))
    assert_product(out, q[1:], w)


def test_compiled_code_follows_the_options():
    x = varied(3, 128, device="cpu")
    compiled = torch.compile(lambda x: fb.quantize(x, "fp8_row").scale, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x), fb.quantize(x, "fp8_row").scale)
    with fb.options(backend="hopper"), pytest.raises(ValueError, match="backend is 'hopper'"):
        compiled(x)


def test_options_inside_compiled_code():
    def function(x):
        with fb.options(backend="hopper"):
            return fb.quantize(x, "fp8_row").scale

    with pytest.raises(ValueError, match="backend is 'hopper'"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(torch.ones(2, 2))
    assert fb.explain(fb.quantize, torch.ones(2, 2), "fp8_row").backend == "cpu"


def test_options_nest_and_belong_to_their_thread():
    def backend():
        return fb.explain(fb.quantize, torch.ones(2, 2), "fp8_row").backend

    seen = []
    with fb.options(backend="reference"):
        with fb.options(processors=2):
            seen.append(backend())
        with fb.options(backend="cpu"):
            seen.append(backend())
        thread = threading.Thread(target=lambda: seen.append(backend()))
        thread.start()
        thread.join()
        seen.append(backend())
    assert [*seen, backend()] == ["reference", "cpu", "cpu", "reference", "cpu"]


def test_explain_runs_nothing(device):
    x, w = (operand(8, 256, kind=kind, device=device) for kind in ("fp8_1x128", "fp8_128x128"))
    out = poisoned(8, 8, device=device)
    explanation = fb.explain(fb.gemm, x, w, out=out)
    assert out.isnan().all()
    assert explanation.tiles and explanation.kernel in str(explanation) and explanation.reason in str(explanation)


def test_export():
    class Module(torch.nn.Module):
        def forward(self, x, w):
            return linear(x, w)

    x, w = varied(3, 128, device="cpu"), operand(16, 128, kind="fp8_128x128", device="cpu")
    assert_same_bits(torch.export.export(Module(), (x, w)).module()(x + 1, w), linear(x + 1, w))


def test_meta_tensors_give_shapes():
    result = linear(torch.empty(2, 3, 256, device="meta"), fb.QTensor.empty((48, 256), "fp8_128x128", device="meta"))
    assert result.is_meta and result.shape == (2, 3, 48)


def test_a_lazily_negated_view_is_negative():
    x = varied(3, 128, device="cpu")
    assert_same_bits(fb.quantize(torch._neg_view(x), "fp8_row"), fb.quantize(-x, "fp8_row"))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("through", ["quantize", "x", "bias", "out", "epilogue", "captured", "fused w", "given scale"])
def test_a_gradient_raises_rather_than_vanishing(through, compiled):
    w, leaf = operand(128, 128, kind="fp8_128x128", device="cpu"), torch.ones(128, requires_grad=True)
    x, offs = torch.ones(2, 128), torch.tensor([2])
    function = {
        "quantize": lambda leaf: fb.dequantize(fb.quantize(leaf, "fp8_row")),
        "x": lambda leaf: fb.gemm(leaf, w),
        "bias": lambda leaf: fb.gemm(torch.ones(128), w, bias=leaf),
        "out": lambda leaf: fb.gemm(leaf, w, out=torch.empty(128)),
        "epilogue": lambda leaf: fb.gemm(x, w, epilogue=fb.fuse(lambda acc, d: acc + d, leaf)),
        "captured": lambda leaf: fb.gemm(x, w, epilogue=fb.fuse(lambda acc: (acc, acc + leaf)))[1],
        "fused w": lambda leaf: fb.grouped_gemm(x, fb.fuse(lambda w, d: w * d, w[None], leaf), offs),
        "given scale": lambda leaf: fb.dequantize(fb.gemm(x, w, to=fb.Calibrated("int8[-1,1]", scale=leaf))),
    }[through]
    result = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(leaf)
    assert_same_bits(result.detach(), function(leaf.detach()))
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        (result + leaf).sum().backward()


def test_a_forward_derivative_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fb.quantize(forward_ad.make_dual(torch.ones(4), torch.ones(4)), "fp8_row")


def test_autograd_notices_that_out_changed():
    leaf, out = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (leaf * out).sum()
    fb.dequantize(fb.quantize(torch.zeros(4), "fp8_row"), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_and_device_change_nothing(real_device, dtype):
    """A scale for the tensor sends each result through scratch memory."""
    x, to = varied(1, 2, 7, 64, device=real_device), fb.Format("int16", None)
    calls = [(fb.attention, x, x, x), (fb.gemm, x, x[0, 0]), (fb.softmax, x), (fb.reduce, x, "sum"), (fb.glu, x, x)]
    expected = [operation(*given, to=to) for operation, *given in calls]
    torch.set_default_dtype(dtype)
    try:
        with afresh(), torch.device("meta"):
            results = [operation(*given, to=to) for operation, *given in calls]
    finally:
        torch.set_default_dtype(torch.float32)
    for result, twin in zip(results, expected, strict=True):
        assert_same_bits(result, twin)


def test_inference_mode_and_autocast_change_nothing(real_device):
    x, w = varied(70, 256, device=real_device), operand(48, 256, kind="fp8_128x128", device=real_device)
    expected = fb.gemm(x, w)
    with torch.inference_mode(), torch.autocast(real_device.type):
        assert_same_bits(fb.gemm(x.clone(), w, out=torch.empty_like(expected)), expected)


def split_problem(device):
    x, w = varied(8, 8192, device=device), operand(256, 8192, kind="fp8_128x128", device=device)
    assert fb.explain(fb.gemm, fb.quantize(x, "fp8_1x128"), w).tiles["splits"] > 1
    return x, w


def test_side_streams(gpu):
    problems = [split_problem(gpu) for _ in range(2)]
    expected = [linear(*problem) for problem in problems]
    torch.cuda.synchronize()
    results = []
    for x, w in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)
            late.copy_(x)
            results.append((late, [linear(late, w) for _ in range(50)]))
    torch.cuda.synchronize()
    for (_, repeats), twin in zip(results, expected, strict=True):
        assert_same_bits(torch.stack(repeats), twin.expand(50, -1, -1))


def test_groups_on_side_streams(gpu):
    x, w = operand(40, 256, kind="fp8_1x128", device=gpu), operand(2, 256, 256, kind="fp8_128x128", device=gpu)
    ends = [torch.tensor(each, dtype=torch.int32, device=gpu) for each in ([3, 40], [30, 33])]
    expected, results = [fb.grouped_gemm(x, w, offs, to="fp8_tensor") for offs in ends], []  # several launches each
    torch.cuda.synchronize()
    for offs in ends:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(offs)
            torch.cuda._sleep(20_000_000)
            results.append(fb.grouped_gemm(x, w, late.copy_(offs), to="fp8_tensor"))
    torch.cuda.synchronize()
    for result, twin in zip(results, expected, strict=True):
        assert_same_bits(result, twin)


def test_graphs_from_one_stream_replay_at_once(gpu):
    problems, graphs, results = [split_problem(gpu) for _ in range(2)], [], []
    for x, w in problems:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            results.append(torch.stack([linear(x, w) for _ in range(20)]))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for x, _w in problems:
            x.normal_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for problem, result in zip(problems, results, strict=True):
            assert_same_bits(result, linear(*problem).expand(20, -1, -1))


def test_a_first_call_during_capture(gpu):
    format = fb.Format("e5m2", (1, 512))  # no other test compiles this
    x, w = varied(9, 4096, device=gpu), operand(144, 4096, kind="fp8_tensor", device=gpu)
    scale, graph = torch.ones(9, 8, device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fb.gemm(fb.quantize(x, format, scale=scale), w)
        whole = fb.quantize(x, "fp8_tensor")
    scale.fill_(0.3)
    x.mul_(0.5)
    graph.replay()
    assert_same_bits(result, fb.gemm(fb.quantize(x, format, scale=scale), w))
    assert_same_bits(whole, fb.quantize(x, "fp8_tensor"))


@pytest.mark.parametrize("leftover", [0, 1, -1, 0x7FF5B3C9_7FA6D1E0 - 1, 0x7FF5B3C9_7FA6D1E0 + 16])
def test_split_k_ignores_what_its_scratch_memory_held(gpu, leftover):
    x, w = split_problem(gpu)
    x, w, out = x.bfloat16(), fb.quantize(w, "int8_row"), poisoned(8, 256, device=gpu)
    # The allocator hands the same block to the call that follows. Hopper has one only for dequantized weights.
    torch.full((fb.explain(fb.gemm, x, w).workspace // 8,), leftover, device=gpu)
    assert_product(fb.gemm(x, w, out=out), x, w)


def test_compiled_with_cuda_graphs(gpu):
    x, w = split_problem(gpu)
    compiled = torch.compile(linear, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same_bits(compiled(x.normal_(), w), linear(x, w))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_off_the_current_device():
    x, w = split_problem(torch.device("cuda", 0))
    assert_same_bits(linear(x.to("cuda:1"), w.to("cuda:1")), linear(x, w))
    assert torch.cuda.current_device() == 0


def test_a_gemm_may_be_a_threads_first_use_of_the_gpu(gpu):
    x, w = (operand(32, 256, kind=kind, device=gpu) for kind in ("fp8_1x128", "fp8_128x128"))
    out = fb.gemm(x, w, out=poisoned(32, 32, device=gpu))
    with ThreadPoolExecutor(1) as pool:
        fb.gemm(x, w, out=out).fill_(torch.nan)
        pool.submit(fb.gemm, x, w, out=out).result()
    assert_product(out, x, w)


@pytest.mark.parametrize("format", ["fp8_row", "int8_row", "mxfp8", "mxfp4", "nvfp4"])
def test_qtensor_methods_do_not_drop_a_gradient(format):
    leaf = torch.ones(4, 64, requires_grad=True)
    frozen = fb.quantize(leaf.detach(), format)
    for method in (
        lambda q: fb.QTensor.cat([frozen, q]),
        lambda q: q[[0, 1]],
        lambda q: q.mT,
        lambda q: q.to("cpu"),
        copy.copy,
    ):
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            (fb.dequantize(method(fb.quantize(leaf, format))).sum() + leaf.sum()).backward()


@pytest.mark.parametrize("length", [64, 63])
def test_4_bit_operands_compile_with_dynamic_shapes(length):
    q = fb.quantize(varied(4, length, device="cpu"), "mxfp4")
    assert_same_bits(
        torch.compile(fb.dequantize, fullgraph=True, dynamic=True, backend="aot_eager")(q), fb.dequantize(q)
    )
