"""`grouped_gemm` equals a loop of GEMMs, whatever the sizes of the groups."""

import random

import offline
import planning
import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_grouped
from product_cases import BF16, EPILOGUES, FP8, Case, Rows, whole_numbers
from tensors import LAYOUTS, assert_same_bits, in_layout, operand, poisoned, varied

import fewbits as fb
from fewbits._ops.core.backends import plan_on

KINDS = [FP8, BF16, (torch.float16, torch.float16)]
layouts = pytest.mark.parametrize("layout", ["offs", "counts"])
# In `wgmma_ss`, CTAs take the tiles of a short K in turn, and draw those of a long one from a counter.
each_k = pytest.mark.parametrize("k", [384, 4608])


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check(rows, x, w, out=None):
    out = poisoned(*rows.shape, w.shape[1], device=x.device) if out is None else out
    assert rows.multiply(x, w, out=out) is out
    assert_grouped(out, rows, x, w)


def operands(rows, n, k, device, kinds=FP8):
    return operand(*rows.shape, k, kind=kinds[0], device=device), operand(
        *rows.groups, n, k, kind=kinds[1], device=device
    )


@layouts
@pytest.mark.parametrize("kinds", KINDS, ids=str)
def test_groups_of_any_size(device, kinds, layout):
    rows = Rows(layout, [5, 0, 130, 64, 0, 1], 3)
    check(rows, *operands(rows, 144, 272, device, kinds))


@layouts
@pytest.mark.parametrize("sizes", [[4, 0, 4], [0, 0, 0], [0, 0, 7], [9]], ids=str)
def test_empty_groups(device, sizes, layout):
    rows = Rows(layout, sizes, 2)
    check(rows, *operands(rows, 32, 160, device))


@pytest.mark.parametrize(
    "kinds",
    [
        ("fp8_row", "fp8_row"),
        ("fp8_tensor", "e4m3[-1,-1]"),
        ("fp8_128x128", "fp8_1x128"),
        ("e5m2[1,128]", "e4m3[2,128,128]"),
        ("e4m3[1,32]", "e4m3[16,64]"),
        (torch.bfloat16, "fp8_128x128"),
        (torch.float32, torch.float32),
    ],
    ids=str,
)
@layouts
def test_other_formats(device, kinds, layout):
    rows = Rows(layout, [70, 3, 66])
    check(rows, *operands(rows, 48, 272, device, kinds))


@pytest.mark.parametrize("n", [96, 128, 160])
def test_nothing_outside_the_tensors_is_used_or_written(device, n):
    rows = Rows("offs", [3, 2])
    frame = torch.full((7, n + 32), 7.0, device=device, dtype=torch.bfloat16)
    check(rows, *(in_layout(q, "padded", "padded") for q in operands(rows, n, 160, device)), frame[1:-1, 16:-16])
    frame[1:-1, 16:-16] = 7
    assert (frame == 7).all()


@pytest.mark.parametrize("kinds", [FP8, BF16], ids=str)
@layouts
def test_row_major_and_column_major(device, kinds, layout):
    rows = Rows(layout, [20, 7, 5], 12)
    x, w = operands(rows, 48, 160, device, kinds)
    columns = operand(3, 160, 48, kind=kinds[1], device=device).mT
    check(rows, x, columns)
    check(rows, in_layout(x, "transposed"), columns)
    check(rows, x, in_layout(w, "misaligned"), in_layout(poisoned(*rows.shape, 48, device=device), "transposed"))


def test_views_of_one_weight_stay_on_the_tuned_path(device):
    rows = Rows("offs", [3, 9])
    x, w = operands(rows, 64, 64, device, BF16)
    for view in (w[:, 32:], w[:, 1::2], w[:1].expand(2, -1, -1)):
        check(rows, x, view)
        plans = (fb.explain(fb.grouped_gemm, x, each, integers([3, 12], device)) for each in (view, w))
        assert len({plan.backend for plan in plans}) == 1


@layouts
def test_nan_stays_in_its_group(device, layout):
    rows = Rows(layout, [3, 2, 4], 2)
    x, w = operands(rows, 40, 256, device)
    w.data.view(torch.uint8)[1, 0], w.scale[2, 0, 1] = 0x7F, torch.nan
    x.data.view(torch.uint8)[rows.owners(device) < 0], x.scale[rows.owners(device) < 0] = 0x7F, torch.nan
    check(rows, x, w)


@layouts
def test_1024_groups(device, layout):
    sizes = [0] * 1024
    for group in [0, 127, 128, 129, 700, 1023] + (random.sample(range(1024), 600) if device.type == "cuda" else []):
        sizes[group] = random.randint(1, 9)
    case = Case(Rows(layout, sizes, 1), 16, 32, EPILOGUES["none"], device, BF16)
    case.check(case.run())


@pytest.mark.parametrize("seed", range(6))
def test_random_groups(device, seed):
    choose = random.Random(torch.initial_seed() * 6 + seed).choice
    sizes = [
        choose([0, 0, 1, 7, 63, 64, 65, 128, 129] + [500] * (device.type == "cuda")) for _ in range(choose([1, 4]))
    ]
    rows = Rows(choose(["offs", "counts"]), sizes * (40 if device.type == "cuda" else 1), choose([1, 130]))
    case = Case(rows, choose([16, 272]), choose([16, 144, 400]), EPILOGUES["none"], device, choose(KINDS[:2]))
    case.check(case.run())


@pytest.mark.gpu
@layouts
@each_k
@pytest.mark.parametrize("processors", [1, 7, None])
@pytest.mark.parametrize("sizes", [[0, 1, 9, 17], [0, 63, 64, 65, 129, 500]], ids=["small", "large"])
def test_ctas_share_out_many_uneven_tiles(sizes, processors, k, layout):
    case = Case(Rows(layout, sizes * 33, 130), 272, k, EPILOGUES["none"], torch.device("cuda", 0))
    with fb.options(processors=processors):
        case.check(case.run())


@pytest.mark.parametrize("expected_rows", [0, 1, 100, 10**9])
def test_expected_rows_is_only_a_hint(device, expected_rows):
    rows = Rows("offs", [150, 2])
    x, w = (whole_numbers(*shape, 32, kind=torch.bfloat16, device=device) for shape in (rows.shape, (2, 16)))
    assert torch.equal(rows.multiply(x, w, expected_rows=expected_rows, to=torch.float32), rows.exact(x, w).float())


@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_offs_of_int64_and_any_stride_with_a_shared_bias(device, layout):
    x, w, bias = torch.ones(5, 16, device=device), torch.ones(2, 3, 16, device=device), varied(3, device=device)
    offs = torch.tensor([9, 1, 9, 4], device=device)[1::2]
    result = fb.grouped_gemm(in_layout(x, layout), w, offs, bias=bias)
    assert torch.equal(result, F.pad((16 + bias).expand(4, 3), (0, 0, 0, 1)))


def test_no_rows_and_no_k(device):
    x, w = operands(Rows("offs", [0, 0]), 16, 128, device)
    assert fb.grouped_gemm(x, w, integers([0, 0], device), to="fp8_1x128").shape == (0, 16)
    bias = varied(2, 4, device=device)
    result = fb.grouped_gemm(
        torch.ones(4, 0, device=device), torch.ones(2, 4, 0, device=device), integers([1, 3], device), bias=bias
    )
    assert torch.equal(result, F.pad(bias[[0, 1, 1]], (0, 0, 0, 1)))


BAD = [
    ("offs", [5, 2, 7], [5, 0, 2], r"offs\[1\] is 2; it must be from 5 to 8"),
    ("offs", [-3, 2, 7], [0, 2, 5], r"offs\[0\] is -3; it must be from 0 to 8"),
    ("offs", [2, 2**31 - 1, -(2**31)], [2, 6, 0], r"offs\[1\] is 2147483647"),
    ("counts", [9, -1, 3], [8, 0, 3], r"counts\[0\] is 9; it must be from 0 to 8"),
]


@pytest.mark.parametrize(("layout", "given", "clamped", "message"), BAD)
def test_bad_groups_raise_on_the_cpu_and_are_clamped_on_a_gpu(device, layout, given, clamped, message):
    rows = Rows(layout, clamped, 8 - (sum if layout == "offs" else max)(clamped))
    x, w = operands(rows, 16, 128, device)
    out, arguments = poisoned(*rows.shape, 16, device=device), {layout: integers(given, device)}
    if fb.explain(fb.grouped_gemm, x, w, **arguments).backend == "cpu":
        with pytest.raises(ValueError, match=message):
            fb.grouped_gemm(x, w, **arguments, out=out)
        assert out.isnan().all()
    else:
        expected = rows.multiply(x, w, out=out.clone())
        assert_same_bits(fb.grouped_gemm(x, w, **arguments, out=out), expected)


X, W, OFFS = torch.ones(4, 32), torch.ones(2, 8, 32), torch.tensor([1, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "either offs or counts", {"offs": None}),
        (TypeError, "either offs or counts", {"counts": OFFS}),
        (TypeError, "offs is a list; it must be a tensor", {"offs": [1, 4]}),
        (TypeError, "offs has dtype torch.float32", {"offs": OFFS.float()}),
        (ValueError, r"offs has shape \(3,\); it must have shape \(2,\)", {"offs": F.pad(OFFS, (1, 0))}),
        (ValueError, "offs is on meta; it must be on cpu", {"offs": OFFS.to("meta")}),
        (ValueError, r"one or more matrices, \[E, N, K\]", {"w": W[0]}),
        (ValueError, "with offs it must be a matrix", {"x": X[None]}),
        (ValueError, r"with counts it must be \[E, capacity, K\]", {"offs": None, "counts": OFFS}),
        (ValueError, r"bias has shape \(4, 8\); it must have shape \(2, 8\)", {"bias": X[:, :8]}),
        (ValueError, "expected_rows is -1", {"expected_rows": -1}),
        (
            ValueError,
            r"or to \(2, 1, 8\) for a value in each group",
            {"epilogue": fb.fuse(lambda a, d: a + d, W[:, 0, :8])},
        ),
    ],
)
def test_bad_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        fb.grouped_gemm(**{"x": X, "w": W, "offs": OFFS} | arguments)


def test_under_torch_compile(real_device):
    def layer(x, gate, up, offs, gain):
        epilogue = fb.fuse(lambda g, u, gain: F.silu(g) * u * gain * 0.5, gain)
        x = fb.quantize(x, "fp8_1x128")
        return fb.grouped_gemm(x, (gate, up), offs, expected_rows=x.shape[0] // 2, epilogue=epilogue, to="fp8_1x128")

    gate, up = (operand(2, 256, 128, kind="fp8_128x128", device=real_device) for _ in range(2))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 17):
        x, gain = varied(m, 128, device=real_device), varied(2, 1, 256, device=real_device)
        result, expected = (run(x, gate, up, integers([1, m - 1], real_device), gain) for run in (compiled, layer))
        assert_same_bits(result, expected)
        assert result.scale.stride() == expected.scale.stride()


@pytest.mark.parametrize("compiled", [False, True])
def test_an_empty_group_keeps_the_scale_that_out_was_given(real_device, compiled):
    def layer(x, w, counts, out):
        return fb.grouped_gemm(x, w, counts=counts, to=fb.Calibrated(out.format, scale=out.scale), out=out)

    x, w = torch.ones(2, 4, 32, device=real_device), torch.ones(2, 16, 32, device=real_device)
    scale = 1 + torch.rand(2, 1, 1, device=real_device)
    out = fb.QTensor(poisoned(2, 4, 16, device=real_device, dtype=torch.float8_e4m3fn), scale.clone(), "e4m3[-1,-1]")
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    run(x, w, integers([0, 4], real_device), out)
    assert_same_bits(out.scale, scale)
    assert_same_bits(out.data[1], fb.quantize(x @ w.mT, out.format, scale=scale).data[1])


def test_a_given_global_scale_is_stored_when_the_first_group_is_empty(device):
    rows = Rows("counts", [0, 3])
    x, w = operands(rows, 32, 32, device, BF16)
    out = fb.QTensor.empty((*rows.shape, 32), "nvfp4", device=device)
    out.global_scale.fill_(torch.nan)
    assert rows.multiply(x, w, to=fb.Calibrated("nvfp4", global_scale=0.5), out=out).global_scale.item() == 0.5


def distinct_kernels(name, backend):
    target, w, hashes = offline.TARGETS[name], planning.operand((8, 2112, 7168), FP8[1]), set()
    for m in [*range(1, 130), *range(130, 4097, 13), 4096]:
        x, offs = planning.operand((m, 7168), FP8[0]), planning.operand((8,), torch.int32)
        plan = plan_on(planning.problem_of(fb.grouped_gemm, x, w, offs), target, backend)
        hashes.add(offline.compile_for(target, plan.launches[0]).hash)
    return len(hashes)


@pytest.mark.triton
@pytest.mark.parametrize(("name", "backend"), [("sm90", "hopper"), ("sm120", "portable")])
def test_all_row_counts_need_few_kernels(compiler, name, backend):
    assert compiler(distinct_kernels, name, backend) <= 8


@pytest.mark.gpu
@each_k
@pytest.mark.parametrize("backend", [None, "portable"])
def test_graphs_replay_with_other_groups_on_two_streams(backend, k):
    x, w = operands(Rows("offs", [128, 128]), 8704, k, "cuda")
    offs, graphs, results = integers([128, 256], "cuda"), [torch.cuda.CUDAGraph() for _ in range(2)], []
    with fb.options(backend=backend, processors=40):
        for graph in graphs:
            with torch.cuda.graph(graph):
                results.append(fb.grouped_gemm(x, w, offs))
        for ends in ([0, 256], [255, 256], [1, 2]):
            offs.copy_(integers(ends, "cuda"))
            for result in results:
                result.fill_(torch.nan)
            torch.cuda.synchronize()
            for graph in graphs:
                with torch.cuda.stream(torch.cuda.Stream()):
                    graph.replay()
            torch.cuda.synchronize()
            for result in results:
                assert_same_bits(result, fb.grouped_gemm(x, w, offs))
