"""The steps of `moe` around its GEMMs, which are exact: sorting, moving rows, and adding them up."""

from unittest import mock

import offline
import planning
import pytest
import torch
from format_cases import assert_equal, assert_identical, assert_identical_values
from tensors import poisoned, relaid, varied
from torch.utils import _pytree

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format
from fewbits._kernels.portable.moe import plan as moe_plan
from fewbits._kernels.problems.routing import Combine, Dispatch
from fewbits._ops.core.explain import recorder
from fewbits._ops.moe.routing import combine, dispatch
from fewbits._reference.operations import combine_rows, sort_pairs

FORMATS = [
    "fp8_1x128",
    "fp8_row",
    "fp8_tensor",
    "fp8_128x128",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int8_row",
    fb.Format("uint4", (1, 32), zero_point=True),
    fb.Format("int8", (2, 64), zero_point=True),
    fb.Format("e5m2", (-1, 32)),
]


def choices(tokens, count, experts, device, dtype=torch.int64):
    """With repeats, and with experts just outside the range."""
    return torch.randint(-1, experts + 1, (tokens, count), dtype=dtype).to(device)


def assert_dispatched(result, rows, index, experts):
    """Holds the result to Python's own sort. `rows` has one for each token."""
    flat = index.flatten().tolist()
    order = sorted((pair for pair, expert in enumerate(flat) if 0 <= expert < experts), key=flat.__getitem__)
    places = torch.full((len(flat),), len(flat))
    places[order] = torch.arange(len(order))
    assert_equal(result.places, places.view(index.shape).int(), "places")
    counts = torch.tensor([flat[pair] for pair in order], dtype=torch.int64).bincount(minlength=experts)
    assert_equal(result.offs, counts.cumsum(0).int(), "offs")
    tokens = torch.tensor(order, dtype=torch.int64, device=index.device) // index.shape[1]
    compare = assert_identical if isinstance(rows, fb.QTensor) else assert_identical_values
    compare(result.rows[: len(order)], rows[tokens])


@pytest.mark.parametrize(
    ("tokens", "count", "experts", "dtype"),
    [(1, 1, 1, torch.int32), (5, 3, 7, torch.int64), (3, 4, 200, torch.int32), (12, 24, 5, torch.int64)],
)
def test_the_sort_is_stable(device, tokens, count, experts, dtype):
    x, index = varied(tokens, 8, device=device), choices(count, tokens, experts, device, dtype).T
    assert_dispatched(dispatch(x, index, experts), x, index, experts)


def test_chunks_are_joined_in_order(device, monkeypatch):
    # Small chunks and scans give the interpreter many of each in few CTAs.
    for name, value in (("CHUNK", 4), ("LONE_CHUNK", 4), ("SCAN_WIDTH", 8)):
        monkeypatch.setattr(moe_plan, name, value)
    x, index = varied(19, 8, device=device), choices(19, 3, 10, device)
    assert_dispatched(dispatch(x, index, 10), x, index, 10)


@pytest.mark.parametrize(
    ("tokens", "count", "experts"),
    [(32, 8, 128), (33, 8, 128), (128, 8, 32), (129, 8, 32), (4096, 8, 128), (777, 6, 2500), (262_141, 1, 3)],
)
def test_many_tokens_and_experts(real_device, tokens, count, experts):
    x = varied(tokens, 2304 if tokens < 5000 else 16, device=real_device, dtype=torch.bfloat16)
    index = choices(tokens, count, experts, real_device)
    result = dispatch(x, index, experts, format := fb.Format("e4m3", (1, 128)))
    assert_dispatched(result, fb.quantize(x, format), index, experts)
    assert result.rows.scale.stride() == fb.QTensor.empty(result.rows.shape, format).scale.stride()


def test_a_wide_index_does_not_wrap(device):
    x, index = varied(2, 8, device=device), torch.tensor([[2**32 + 1, 1], [-(2**32), 2**31]], device=device)
    assert_dispatched(dispatch(x, index, 2), x, index, 2)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_rows_are_quantized_on_the_way_or_keep_their_bits(device, format):
    x, index = varied(3, 161, device=device, dtype=torch.bfloat16), choices(3, 2, 4, device)
    q = fb.quantize(x, format)
    assert_dispatched(dispatch(x, index, 4, q.format), q, index, 4)
    assert_dispatched(dispatch(_pytree.tree_map(lambda part: relaid(part, "contiguous"), q), index, 4), q, index, 4)


def test_each_row_takes_its_own_global_scale(device):
    q = fb.QTensor.cat([fb.quantize(varied(1, 48, device=device) * 10**i, "nvfp4") for i in range(3)])
    index = choices(3, 2, 4, device)
    assert_dispatched(dispatch(q, index, 4), q, index, 4)


def test_an_infinite_element_is_moved_as_it_is(device):
    data = torch.tensor([[torch.inf, -torch.inf, 1.0, 2.0]], device=device).to(torch.float8_e5m2)
    q = fb.QTensor(data, torch.ones(1, 1, device=device), fb.Format("e5m2", (1, -1)))
    index = torch.tensor([[1, 0]], device=device)
    assert_dispatched(dispatch(q, index, 2), q, index, 2)


@pytest.mark.parametrize("layout", ["transposed", "misaligned", "stepped"])
def test_x_may_have_any_layout_or_be_fused(device, layout):
    x, index = varied(2, 2200, device=device, dtype=torch.float16), choices(2, 2, 3, device)
    fused = fb.fuse(lambda x: 3 * x, relaid(x, layout))
    q = fb.quantize(fused, "fp8_1x128")
    assert_dispatched(dispatch(fused, index, 3, q.format), q, index, 3)


def rows_to_combine(tokens, count, columns, device, dtype):
    """Whatever belongs to no expert is NaN."""
    places, offs = sort_pairs(choices(tokens, count, 4, device), 4)
    rows = varied(tokens * count, columns, device=device, dtype=dtype)
    rows[int(offs[-1]) :] = torch.nan
    weights = torch.randn(count, tokens, device=device, dtype=dtype).T
    return rows, places, weights.masked_fill_(places == places.numel(), torch.nan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_sum_has_the_same_bits_everywhere(device, dtype):
    rows, places, weights = given = rows_to_combine(4, 3, 1100, device, dtype)
    result = combine(*given, torch.float32, relaid(poisoned(4, 1100, device=device, dtype=torch.float32), "padded"))
    assert_identical_values(result, combine_rows(*given))
    known = places < places.numel()
    terms = torch.where(known[..., None], rows.double()[places * known] * weights[..., None].double(), 0)
    assert ((result - terms.sum(1)).abs() <= 3 * 2.0**-24 * terms.abs().sum(1)).all()  # three roundings of each


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_sum_goes_to_any_format(device, format):
    given = rows_to_combine(3, 2, 161, device, torch.bfloat16)
    expected = _reference.quantize(combine_rows(*given), as_format(format))
    assert_identical(combine(*given, expected.format), expected)


def test_many_tokens_are_combined(real_device):
    given = rows_to_combine(262_141, 2, 8, real_device, torch.bfloat16)
    assert_identical_values(combine(*given, torch.bfloat16), combine_rows(*given).bfloat16())


def routing_launches(target, tokens, format="fp8_1x128", to=torch.bfloat16):
    """Those of a layer of Qwen3-30B-A3B's shape."""
    plans = []

    def recorded(planner):
        return lambda problem, context: plans.append(planner(problem, target)) or plans[-1]

    x, index = planning.operand((tokens, 2048), torch.bfloat16), planning.operand((tokens, 8), torch.int64)
    rows, places = planning.operand((tokens * 8, 2048), x.dtype), planning.operand((tokens, 8), torch.int32)
    with (
        planning.planned_by(Dispatch, recorded(moe_plan.plan_dispatch)),
        planning.planned_by(Combine, recorded(moe_plan.plan_combine)),
        mock.patch.object(recorder, "plans", []),
        fb.options(processors=target.num_sms),  # so that no other target's plan is remembered
    ):
        dispatch(x, index, 128, as_format(format))
        combine(rows, places, planning.operand((tokens, 8), x.dtype), to)
    return [launch for plan in plans for launch in plan.launches]


def compiled_routing(name):
    """The kernels for 16 tokens. Disassembling takes longer than compiling, so it is done only where it must be."""
    target, names = offline.TARGETS[name], []
    for case in [(16,), (4096,), *[(100, "nvfp4", as_format("mxfp4"))] * (name == "sm90")]:
        for launch in routing_launches(target, *case):
            compiled = offline.compile_for(target, launch)
            assert compiled.metadata.shared <= target.shared_memory
            assert offline.has_no_stack(compiled) or not offline.spills(offline.machine_code(compiled)), compiled.name
            wide = {"dispatch_kernel": "STG.E.128", "combine_kernel": "LDG.E.128"}.get(compiled.name)
            if name == "sm90" and wide and case[0] != 100:
                assert offline.machine_code(compiled).count(wide) == 8, compiled.name
            names += [compiled.name] * (case == (16,))
    return names


@pytest.mark.triton
@pytest.mark.parametrize("name", ["sm90", "sm120", "gfx1201"])
def test_routing_compiles_without_spills(compiler, name):
    assert compiler(compiled_routing, name) == ["dispatch_kernel", "combine_kernel"]
