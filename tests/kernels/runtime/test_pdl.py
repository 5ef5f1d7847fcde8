"""Dependent launch on a GPU: beside neighbours that provoke every race, the bits are those of `pdl="off"`."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from tensors import operand, varied
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

import fewbits as fb
from fewbits import _source
from fewbits._kernels.runtime import launch, pdl

CAPABILITY = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() and not torch.version.hip else 0
pytestmark = [pytest.mark.gpu, pytest.mark.alone, pytest.mark.skipif(CAPABILITY < 9, reason="needs sm90 or later")]

DEVICE = "cuda"
MODES = ["off", "safe", "eager"]
WIDTH = 2048
DELAY_NS = tl.constexpr(200_000)
HEAD_START = 4_000_000  # cycles, about 2 ms, in which the host queues every kernel of a run
PROGRAMS = 16  # of a neighbour, which leaves most processors to our kernel


@triton.jit
def copy_bytes(source, target, size):
    for start in range(tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
        i = start + tl.arange(0, 4096)
        tl.store(target + i, tl.load(source + i, i < size), i < size)


@triton.jit
def late_kernel(source, target, size):
    gdc_wait()
    gdc_launch_dependents()
    start = globaltimer()
    while globaltimer() - start < DELAY_NS:
        tl.inline_asm_elementwise("nanosleep.u32 1000; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    copy_bytes(source, target, size)


@triton.jit
def stranger_kernel(source, target, size, WAITS: tl.constexpr):
    if WAITS:
        gdc_wait()
    copy_bytes(source, target, size)


@triton.jit
def no_wait():
    pass


def late_copy(source, target, early=False):
    """Lets the next kernel start, and only much later reads `source` and writes `target`."""
    late_kernel[(PROGRAMS,)](source, target, len(source), launch_pdl=early)


def memory(*values):
    """The bytes behind tensors and QTensors, padding included."""
    tensors = [t for v in values for t in ((v.data, v.scale) if isinstance(v, fb.QTensor) else (v,))]
    return [torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage()) for t in tensors]


def floats(*shape):
    return varied(*shape, device=DEVICE, dtype=torch.bfloat16)


def blank(rows, kind):
    """An output whose bytes no operation would write."""
    if isinstance(kind, torch.dtype):
        out = torch.empty(rows, WIDTH, dtype=kind, device=DEVICE)
    else:
        out = fb.QTensor.empty((rows, WIDTH), kind, device=DEVICE)
    for part in memory(out):
        part.fill_(0x5A)
    return out


# A case is an operation, its inputs and its output.
def quantize(format, rows, passes):
    x, out = floats(rows, WIDTH), blank(rows, format)
    assert fb.explain(fb.quantize, x, out=out).kernel.count("+") + 1 == passes
    return fb.quantize, [x], out


def dequantize():
    return fb.dequantize, [operand(16, WIDTH, kind="fp8_1x128", device=DEVICE)], blank(16, torch.bfloat16)


def fuse():
    def run(a, b, scale, out):
        fb.quantize(fb.fuse(lambda a, b: a * b + a, a, b), scale=scale, out=out)

    return run, [floats(16, WIDTH), floats(WIDTH), torch.tensor(0.05, device=DEVICE)], blank(16, "fp8_tensor")


def glu():
    return fb.glu, [floats(16, WIDTH), floats(16, WIDTH)], blank(16, "fp8_1x128")


def rms_norm():
    return fb.rms_norm, [floats(16, WIDTH), floats(WIDTH)], blank(16, "fp8_1x128")


def layer_norm():
    return fb.layer_norm, [floats(16, WIDTH), floats(WIDTH), floats(WIDTH)], blank(16, torch.bfloat16)


def gemm(backend, rows, depth, split):
    if backend == "hopper" and CAPABILITY != 9:
        pytest.skip("needs a Hopper GPU")

    def run(x, w, bias, out):
        with fb.options(backend=backend):
            fb.gemm(x, w, bias=bias, out=out)

    x = operand(rows, depth, kind="fp8_1x128", device=DEVICE)
    w = operand(WIDTH, depth, kind="fp8_128x128", device=DEVICE)
    with fb.options(backend=backend):
        plan = fb.explain(fb.gemm, x, w)
    assert (plan.backend, plan.tiles["splits"] > 1) == (backend, split)
    return run, [x, w, floats(WIDTH)], blank(rows, torch.bfloat16)


def four_bit_gemm():
    def run(x, w, out):
        fb.gemm(x, w, out=out)

    return run, [floats(16, 4096), operand(WIDTH, 4096, kind="nvfp4", device=DEVICE)], blank(16, torch.bfloat16)


def grouped_gemm(backend):
    if backend == "hopper" and CAPABILITY != 9:
        pytest.skip("needs a Hopper GPU")

    def run(x, w, offs, gain, out):
        with fb.options(backend=backend):
            fb.grouped_gemm(x, w, offs, epilogue=fb.fuse(lambda acc, gain: acc * gain, gain), out=out)

    x = operand(48, 4608, kind="fp8_1x128", device=DEVICE)  # deep enough that Hopper draws from its counter
    w = operand(3, WIDTH, 4608, kind="fp8_128x128", device=DEVICE)
    offs = torch.tensor([5, 30, 44], dtype=torch.int32, device=DEVICE)
    return run, [x, w, offs, floats(48, WIDTH)], blank(48, "fp8_1x128")


def reduce(rows, dim):
    x = floats(rows, WIDTH)
    return partial(fb.reduce, kind="sum", dim=dim), [x], torch.zeros_like(x.sum(dim))


def softmax():
    return fb.softmax, [floats(16, WIDTH)], blank(16, torch.bfloat16)


def attention(queries):
    def run(q, k, v, lengths, out):
        fb.attention(q, k, v, causal=True, lengths=lengths, out=out)

    k, v = (operand(2, 2, 700, 32, kind="fp8_row", device=DEVICE) for _ in range(2))
    q = floats(2, 4, queries, 32)
    return run, [q, k, v, torch.tensor([600, 333], device=DEVICE)], torch.zeros_like(q, dtype=torch.float32)


CASES = {
    "reduce": partial(reduce, 16, 1),
    "reduce_in_parts": partial(reduce, 4096, 0),
    "attention_decode": partial(attention, 1),
    "attention_prefill": partial(attention, 200),
    **{f"{backend}_groups": partial(grouped_gemm, backend) for backend in ("hopper", "portable")},
    "quantize": partial(quantize, "fp8_1x128", 16, passes=1),
    "quantize_two_passes": partial(quantize, "fp8_tensor", 1024, passes=2),
    **{case.__name__: case for case in (dequantize, fuse, glu, rms_norm, layer_norm, softmax, four_bit_gemm)},
    **{
        f"{backend}_{name}": partial(gemm, backend, rows, depth, split=name == "split_k")
        for backend in ("hopper", "portable")
        for name, rows, depth in (("few_rows", 16, 512), ("split_k", 16, 8192), ("many_rows", 2048, 512))
    },
}


def runs(steps, buffers, mode, count=4):
    """The buffers' bytes after each of several runs from the same start, on a stream and in a graph by turns."""
    initial = [buffer.clone() for buffer in buffers]

    def restore():
        torch.cuda.synchronize()
        for buffer, content in zip(buffers, initial, strict=True):
            buffer.copy_(content)
        torch.cuda.synchronize()

    def in_mode():
        with fb.options(pdl=mode):
            steps()

    in_mode()  # compiles
    restore()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        in_mode()
        graph.capture_end()
    results = []
    for run in (in_mode, graph.replay) * (count // 2):
        torch.cuda._sleep(HEAD_START)
        run()
        torch.cuda.synchronize()
        results.append(torch.cat(buffers))
        restore()
    return results


def wrong_runs(steps, buffers, modes=MODES, count=4):
    """How many runs in each mode leave other bytes than a run without dependent launch."""
    expected = runs(steps, buffers, "off", 2)[0]
    return {mode: sum(not torch.equal(r, expected) for r in runs(steps, buffers, mode, count)) for mode in modes}


def with_late_inputs(name, modes=MODES, between=lambda: None):
    """`wrong_runs` for each tensor that an operation reads, when the kernel before it is slow to write that one."""
    operation, inputs, out = CASES[name]()
    written, counts = memory(out), []
    for late in memory(*inputs):
        content = late.clone()

        def steps(content=content, late=late):
            late_copy(content, late)
            between()
            operation(*inputs, out=out)

        late.zero_()
        too_soon = runs(partial(operation, *inputs, out=out), [*written, late], "off", 2)[0]
        in_time = runs(steps, [*written, late], "off", 2)[0]
        assert not torch.equal(too_soon[: -len(late)], in_time[: -len(late)]), "an early read would not show"
        counts.append(wrong_runs(steps, [*written, late], modes))
        late.copy_(content)
    return counts


def with_late_reader(name, modes=MODES):
    """`wrong_runs` for each tensor that an operation writes, when the kernel before it is slow to read that one."""
    operation, inputs, out = CASES[name]()
    counts = []
    for reused in memory(out):
        read = torch.zeros_like(reused)

        def steps(reused=reused, read=read):
            late_copy(reused, read)
            operation(*inputs, out=out)

        counts.append(wrong_runs(steps, [read, *memory(out)], modes))
    return counts


def assert_never_wrong(counts):
    assert counts and not any(any(count.values()) for count in counts), counts


@pytest.mark.parametrize("name", CASES)
def test_an_operation_waits_for_each_input(name):
    assert_never_wrong(with_late_inputs(name))


@pytest.mark.parametrize("name", CASES)
def test_an_operation_waits_before_overwriting_what_is_still_read(name):
    assert_never_wrong(with_late_reader(name))


@pytest.mark.parametrize("middle", ["quantize", "hopper_few_rows", "portable_few_rows"])
@pytest.mark.parametrize("name", ["glu", "portable_few_rows"])
def test_the_third_of_a_chain_waits_for_the_first(name, middle):
    """The kernel in the middle shares no memory with the others, and only its wait orders them."""
    operation, inputs, out = CASES[middle]()
    assert_never_wrong(with_late_inputs(name, between=partial(operation, *inputs, out=out)))


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_layers_that_reuse_their_buffers(backend):
    multiply, (_, w, bias), y = gemm(backend, 16, 512, split=False)
    first, weight, q = floats(16, WIDTH), floats(WIDTH), blank(16, "fp8_1x128")
    x = blank(16, torch.bfloat16)

    def steps():
        late_copy(*memory(first, x))
        for _ in range(3):
            fb.rms_norm(x, weight, out=q)
            multiply(q[:, :512], w, bias, out=y)
            fb.glu(y, x, out=q)
            multiply(q[:, :512], w, bias, out=x)
            late_copy(*memory(x, y), early=True)
            fb.quantize(y, out=q)
            fb.dequantize(q, out=x)

    assert_never_wrong([wrong_runs(steps, memory(x, y, q))])


def without_waits(names, checked):
    """Runs our kernels with their waits taken out. It spoils the process."""
    pdl.gdc_wait = no_wait
    _source.IMPORTED += " without waits"  # or they would share their place in the cache with the real ones
    if not checked:
        launch.pdl_faults = lambda *_: []
    found = {}
    for name in names:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counts = with_late_inputs(name, ["safe"]) + with_late_reader(name, ["safe"])
        found[name] = [count["safe"] for count in counts], [str(warning.message) for warning in caught]
    return found


def spoiled(checked):
    names = ["quantize", "rms_norm", "portable_few_rows"] + ["hopper_few_rows"] * (CAPABILITY == 9)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(without_waits, names, checked).result()


def test_these_races_show_when_the_wait_is_removed():
    counts = {name: wrong for name, (wrong, _) in spoiled(checked=False).items()}
    print("wrong results in 4 runs, for each late tensor:", counts)
    assert all(all(wrong) for wrong in counts.values()), counts


def test_a_kernel_without_its_wait_is_not_launched_early():
    for name, (wrong, messages) in spoiled(checked=True).items():
        assert not any(wrong), name
        assert any("without dependent launch" in message for message in messages), (name, messages)


@pytest.mark.parametrize("name", ["quantize", "gemm"])
def test_a_strangers_kernel_after_ours(name, record_property):
    """One that waits, or is launched normally, is always right. One that does neither has no guarantee."""
    if name == "gemm":
        operation, inputs, out = CASES["hopper_split_k" if CAPABILITY == 9 else "portable_split_k"]()
    else:
        operation, inputs, out = quantize("fp8_1x128", 4096, passes=1)
    written = memory(out)[0][-PROGRAMS * 4096 :]  # what is written last, and as much as is read at once
    seen = torch.zeros_like(written)

    def steps(waits, early):
        operation(*inputs, out=out)
        stranger_kernel[(PROGRAMS,)](written, seen, len(seen), waits, launch_pdl=early)

    expected = runs(partial(steps, False, False), [written, seen], "off", 2)[0]
    assert torch.equal(*expected.chunk(2))
    for mode in MODES:
        for waits, early in ((True, True), (False, False)):
            results = runs(partial(steps, waits, early), [written, seen], mode, 10)
            assert all(torch.equal(result, expected) for result in results), (mode, waits, early)
        results = runs(partial(steps, False, True), [written, seen], mode, 200)
        assert all(torch.equal(result[: len(written)], expected[: len(written)]) for result in results), mode
        wrong = sum(not torch.equal(result, expected) for result in results)
        print(f"{name}, pdl={mode}: a stranger that never waits is wrong in {wrong} of {len(results)} runs")
        record_property(f"wrong_of_{len(results)}_{mode}", wrong)
