"""What is particular to the CPU backend: its threads, its memory, and the edges of each of its kernels."""

import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from attention_check import operands
from cpu_check import before_a_guard_page, needs_mprotect, run_python
from tensors import assert_same_bits
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.cpu.jit import launch, threads
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.simd import I64, provided, read

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "pool"])
def many_processors(request, monkeypatch):
    """Each way of running threads, on a machine that seems to have eight processors."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(threads, "_pool", threads._new_pool())
    for name, value in (("_quota", 8), ("_avoided_until", 0), ("AVOIDED", 0)):
        monkeypatch.setattr(threads, name, value)
    if request.param == "pool":
        monkeypatch.setattr(threads, "_openmp", None)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def assert_same_values(actual, expected):
    """The same bits, except that any NaN will do."""
    nan = expected.isnan()
    assert torch.equal(actual.isnan(), nan)
    assert torch.equal(bits(actual)[~nan], bits(expected)[~nan])


def check_gemm(x, w, bias=None, out=None):
    out = torch.empty(x.shape[0], w.shape[0]) if out is None else out
    fb.gemm(x, w, bias=bias, out=out.fill_(torch.nan))
    expected = _reference.gemm(x, w, bias, torch.float64)
    magnitude = _reference.exact(x).abs() @ _reference.exact(w).abs().T + (0 if bias is None else bias.double().abs())
    # A term is rounded when each side is scaled, when multiplied, and in at most K additions; the result once more.
    bound = magnitude * (x.shape[1] + 4) * 2.0**-24 + expected.abs() * torch.finfo(out.dtype).eps / 2
    finite = expected.isfinite()
    assert_same_values(out[~finite], expected[~finite].to(out.dtype))
    assert ((out - expected).abs() <= bound)[finite].all()


def exact_operand(rows, depth, block, element="e4m3"):
    """Small integers with power-of-two scales. Their sums are exact in float32, so one lost term shows."""
    q = fb.QTensor.empty((rows, depth), fb.Format(element, block), device="cpu")
    q.data.copy_(torch.randint(-3, 4, (rows, depth)).float())
    q.scale.copy_(2.0 ** torch.randint(-1, 2, q.scale.shape))
    return q


def check_exact_gemm(x, w):
    out = torch.full((x.shape[0], w.shape[0]), torch.nan)
    assert torch.equal(fb.gemm(x, w, out=out), _reference.gemm(x, w, None, F32))


def every_kernel(seed):
    """The bits from each kernel, at sizes that are worth several threads."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(1111, 1093, generator=generator)  # used nowhere else: a plan remembers the processor count
    x, w, whole = (fb.quantize(values, format) for format in ("fp8_1x128", "fp8_128x128", "fp8_tensor"))
    products = [fb.gemm(x[:rows], w, to=F32) for rows in (1, 150)]
    experts = fb.quantize(values[:1110].view(5, 222, -1), "fp8_row")
    products.append(fb.grouped_gemm(x[:200], experts, torch.tensor([1, 1, 150, 158, 170]), to=F32))
    maps = x.data, x.scale, whole.data, whole.scale, fb.dequantize(w), fb.layer_norm(values, None)
    return [bits(result) for result in (*maps, *products)]


def all_equal(left, right):
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


def test_the_bits_do_not_depend_on_the_thread_count(many_processors):
    torch.set_num_threads(1)
    expected = every_kernel(0)
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert all_equal(every_kernel(0), expected)


def test_subnormals_are_kept_whatever_the_caller_has_set(many_processors):
    q = fb.QTensor(torch.ones(700, 512).to(E4M3), torch.full((700, 1), 2.0**-140), "fp8_row")
    x, tiny = torch.ones(2, 512), torch.tensor(2.0**-140)
    expected = [bits(tiny.expand(700, 512)), bits((tiny * 512).expand(2, 700))]
    torch.set_num_threads(3)
    fb.dequantize(q)  # workers that started later would inherit the setting, and keep it for other tests
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor never flushes")
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            assert all_equal([bits(fb.dequantize(q)), bits(fb.gemm(x, q))], expected)
        assert bits(tiny * 2) == 0  # the caller's setting is restored
    finally:
        torch.set_flush_denormal(False)


def test_set_num_threads_is_obeyed_at_each_call(many_processors):
    def count_workers(address):
        with provided(launch.count("joined", address) < read(launch.Job, address).workers):
            (address + launch.JOB_SIZE).load(I64).atomic("add", address.like(1))

    run = launch.Launch(deferred(count_workers), [], workers=8)
    for wanted in (3, 1, 5, 2):
        torch.set_num_threads(wanted)
        workers = torch.zeros(1, dtype=torch.int64)
        run(workers)
        # The pool drops a worker that has not started by the time that the work is done.
        assert (wanted if threads._openmp else 1) <= workers.item() <= wanted


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_pytorch_s_own_workers_are_found():
    assert threads._openmp is not None


def test_python_threads_may_call_at_once(many_processors):
    expected = [every_kernel(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as callers:
        for seed, results in enumerate(callers.map(every_kernel, list(range(4)) * 3)):
            assert all_equal(results, expected[seed % 4])


class Products(torch.utils.data.Dataset):
    """Uses no parallel operation of PyTorch's, which would itself hang in a forked worker with two threads."""

    def __init__(self):
        self.values = torch.randn(600, 1024)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        w = fb.quantize(self.values, "fp8_128x128")
        return fb.gemm(fb.quantize(self.values[: 1 + 20 * index], "fp8_1x128"), w, to=F32)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("worker_threads", [1, 2])
def test_a_forked_data_loader_worker_runs_kernels_after_its_parent(worker_threads):
    torch.set_num_threads(2)
    products = Products()
    expected = [products[index] for index in range(len(products))]
    loader = DataLoader(
        products,
        batch_size=None,
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: torch.set_num_threads(worker_threads),
        collate_fn=torch.Tensor.tolist,
        timeout=120,
    )
    assert list(loader) == [product.tolist() for product in expected]


@pytest.mark.parametrize("rows", [1, 300])
def test_a_call_allocates_its_workspace_and_never_a_whole_weight(rows):
    torch.set_num_threads(2)
    x, w, out = exact_operand(rows, 2048, (1, 128)), exact_operand(2048, 2048, (128, 128)), torch.empty(rows, 2048)
    fb.gemm(x, w, out=out)  # planning is not measured
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        fb.gemm(x, w, out=out)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in record.events())
    assert 0 < allocated <= min(fb.explain(fb.gemm, x, w, out=out).workspace, w.data.nbytes // 2)


@pytest.mark.parametrize("shape", [(1, 1 << 20, 1 << 15), (8, 1 << 20, 30000), (1, 9, 1 << 28), (1 << 16,) * 3])
def test_the_workspace_is_bounded_on_any_machine(shape, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1024)
    rows, columns, depth = shape
    x, w = (torch.empty(1, dtype=BF16).expand(size, depth) for size in (rows, columns))
    assert fb.explain(fb.gemm, x, w).workspace <= 64 << 20


def test_explaining_compiles_nothing_and_loads_nothing_slow():
    run_python(
        "-c",
        """
import sys, torch, fewbits as fb
from llvmlite import binding
binding.parse_assembly = None
x, q = torch.ones(64, 64), fb.QTensor.empty((64, 64), "fp8_row", device="cpu")
for call in [(fb.quantize, x, "fp8_row"), (fb.dequantize, q), (fb.gemm, x, q), (fb.gemm, x[:1], q)]:
    assert fb.explain(*call).backend == "cpu"
assert not {"triton", "sympy"} & set(sys.modules)
""",
    )


def test_nothing_imports_numba():
    run_python(
        "-c",
        """
import sys
sys.modules["numba"] = None  # which makes importing it an error
import torch, fewbits as fb
w, index = torch.ones(2, 32, 16), torch.tensor([[0, 1]])
assert (fb.moe(torch.zeros(1, 16), w, w[:, :16], index, torch.ones(1, 2)) == 0).all()
""",
    )
    sources = Path(fb.__file__).parent.rglob("*.py")
    assert not [path for path in sources if re.search(r"(import|from) numba", path.read_text())]


@pytest.mark.parametrize(("dtype", "element"), [(F16, "e4m3"), (BF16, "e5m2")])
def test_codecs_dequantize_every_code_at_every_magnitude(dtype, element):
    powers = 2.0 ** torch.arange(-149.0, 128.0)
    scale = torch.cat([powers, powers * (1 + 2.0**-11), powers * (1 + 2.0**-8), powers * (1 + torch.rand(277))])
    data = torch.arange(256).to(torch.uint8).view(E4M3 if element == "e4m3" else E5M2).expand(len(scale), 256)
    q = fb.QTensor(data, scale[:, None], fb.Format(element, (1, -1)))
    assert_same_values(fb.dequantize(q, dtype), _reference.dequantize(q, dtype))


@pytest.mark.parametrize(
    ("shape", "block", "passes"),
    [
        ((131, 1024 + 17), (128, 128), 1),
        ((131, 1024 + 17), (128, 1), 1),
        ((2, 2**17), (1, -1), 1),
        ((3, 2**17 + 21), (1, -1), 2),
        ((1100, 300), (-1, 1), 2),
        ((5, 7, 9, 35), (2, 3, 4, 17), 2),
    ],
)
def test_only_a_block_that_no_tile_holds_takes_two_passes(shape, block, passes):
    x, format = torch.randn(shape).bfloat16(), fb.Format("e4m3", block)
    x[(0,) * x.ndim], x[(-1,) * x.ndim] = -torch.inf, torch.nan
    assert fb.explain(fb.quantize, x, format).kernel.count("map") == passes
    assert_same_bits(fb.quantize(x, format), _reference.quantize(x, format))


@pytest.mark.parametrize("rows", range(1, 9))
def test_gemv_at_the_edges_of_its_tiles(rows):
    for columns, depth in [(1, 1), (3, 15), (5, 16), (257, 17), (130, 129), (67, 2100)]:
        x, w = exact_operand(rows, depth, (3, 32)), exact_operand(columns, depth, (5, 96))
        assert fb.explain(fb.gemm, x, w).kernel == "gemv"
        check_exact_gemm(x, w)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(9, 1, 1), (16, 6, 512), (17, 7, 513), (33, 1024, 35), (129, 1025, 7), (300, 47, 1100)],
)
def test_gemm_panel_at_the_edges_of_its_tiles(rows, columns, depth):
    for count in (1, 2):
        torch.set_num_threads(count)
        x, w = exact_operand(rows, depth, (3, 192)), exact_operand(columns, depth, (5, 96))
        assert fb.explain(fb.gemm, x, w).kernel == "gemm_panel"
        check_exact_gemm(x, w)


def test_gemv_takes_weights_that_are_strided_or_very_long():
    cases = [
        (exact_operand(2, 700, (1, 32)), exact_operand(700, 21, (32, 4)).mT),
        (exact_operand(8, 40001, (1, -1)), exact_operand(3, 40001, None)),
        (exact_operand(3, 70000, (1, 192)), exact_operand(300, 70000, (1, 96))),
    ]
    for x, w in cases:
        assert fb.explain(fb.gemm, x, w).kernel == "gemv"
        check_exact_gemm(x, w)


@pytest.mark.parametrize("rows", [3, 21])
def test_gemm_takes_strided_plain_inputs_biases_and_outputs(rows):
    x, w = torch.randn(100, rows).half().T, fb.quantize(torch.randn(37, 100), fb.Format("e5m2", (1, -1)))
    frame = torch.ones(39, rows + 2, dtype=BF16)
    check_gemm(x, w, torch.randn(37, 3).half()[:, 1], frame[1:-1, 1:-1].T)
    frame[1:-1, 1:-1] = 1
    assert (frame == 1).all()


@pytest.mark.parametrize("rows", [4, 21])
def test_nan_reaches_its_own_outputs_and_changes_no_other_bit(rows):
    x, w = (fb.quantize(torch.randn(size, 150), "fp8_1x128") for size in (rows, 11))
    expected = fb.gemm(x, w, to=F32)
    bits(x.data)[1, 149], bits(w.data)[2, 5], w.scale[10, 1] = 0x7F, 0xFF, torch.nan
    expected[1], expected[:, 2], expected[:, 10] = torch.nan, torch.nan, torch.nan
    assert_same_values(fb.gemm(x, w, to=F32), expected)


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize(("x_scale", "w_scale"), [(2.0**-120, 2.0**125), (2.0**126, 2.0**-120), (1.0, torch.inf)])
def test_extreme_scales_overflow_only_where_the_result_does(rows, x_scale, w_scale):
    x = fb.QTensor(torch.full((rows, 4100), 3.0).to(E4M3), torch.tensor(x_scale), "fp8_tensor")
    w = fb.QTensor(torch.full((5, 4100), 7.0).to(E4M3), torch.tensor(w_scale), "fp8_tensor")
    check_exact_gemm(x, w)


@needs_mprotect
@pytest.mark.parametrize("rows", [1, 7, 19])
def test_no_byte_past_a_tensor_is_touched(rows):
    def quantized(size):
        x = before_a_guard_page(torch.randn(size, 131))
        expected = _reference.quantize(x, fb.Format("e4m3", (1, 128)))
        parts = [before_a_guard_page(torch.zeros_like(part)) for part in (expected.data, expected.scale)]
        q = fb.quantize(x, out=fb.QTensor(*parts, "fp8_1x128"))
        assert torch.equal(fb.dequantize(q, out=x), _reference.dequantize(expected))
        return q

    check_gemm(quantized(rows), quantized(13), out=before_a_guard_page(torch.empty(rows, 13)))


@needs_mprotect
@pytest.mark.parametrize("length", [1, 31, 48, 131])
def test_no_byte_past_4_bit_data_is_touched(length):
    x = before_a_guard_page(torch.randn(3, length))
    expected = _reference.quantize(x, fb.Format("e2m1", (1, 32), scale="e8m0"))
    parts = [before_a_guard_page(torch.zeros_like(part)) for part in (expected.data, expected.scale)]
    q = fb.quantize(x, out=fb.QTensor(*parts, expected.format, shape=x.shape))
    assert torch.equal(fb.dequantize(q, out=x), _reference.dequantize(expected))


@needs_mprotect
@pytest.mark.parametrize("format", ["nvfp4", "int8_row"])
def test_a_gemm_reads_no_byte_past_4_bit_or_integer_data(format):
    for depth in (48, 64, 131):
        q = fb.quantize(torch.randn(13, depth), format)
        parts = [before_a_guard_page(part) for part in (q.data, q.scale)]
        w = fb.QTensor(*parts, format, global_scale=q.global_scale, shape=q.shape)
        check_gemm(fb.quantize(torch.randn(1, depth), "int8_row"), w)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="other processors have the instructions")
def test_a_processor_without_fma_or_float16_instructions_is_right():
    check = "from fewbits._kernels.cpu.jit import host; assert (host.NAME, host.FEATURES) == ('generic', '')"
    run_python("-c", check, FEWBITS_TEST_GENERIC_CPU="1")
    chosen = "codecs or takes_strided or ieee or last_place or past_a_row or past_the_kv_cache or added_in_order"
    folder = Path(__file__).parent
    run_python("-m", "pytest", folder, "-q", "-p", "no:cacheprovider", "-k", chosen, FEWBITS_TEST_GENERIC_CPU="1")


def test_reductions_and_attention_do_not_depend_on_the_thread_count(monkeypatch):
    x, before = torch.randn(1500, 1300), torch.get_num_threads()
    q, k, v = operands("cpu", BF16, 1, (4, 1), (100, 900))

    def results(processors):
        monkeypatch.setattr(os, "cpu_count", lambda: processors)
        torch.set_num_threads(processors)
        # A plan remembers the processor count, so each count has strides of its own.
        own, keys = (
            torch.empty(*a.shape[:-1], a.shape[-1] + processors, dtype=a.dtype)[..., :-processors].copy_(a)
            for a in (x, k)
        )
        sums = [fb.reduce(own, "sum", dim) for dim in (0, 1, None)]
        attended = [fb.attention(q[:, :, :queries], keys, v, causal=True, to=F32) for queries in (3, 100)]
        return [*sums, fb.softmax(own, 0), fb.softmax(own, 1), *attended]

    try:
        for one, many in zip(results(1), results(7), strict=True):
            assert_same_bits(one, many)
    finally:
        torch.set_num_threads(before)
