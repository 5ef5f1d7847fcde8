"""The Hopper kernel that holds a decoding step's norm, quantization, routing and product."""

import pytest
import torch
from fused_cases import CHOICES, EXPERTS, F32, FP8, GEMVS, Gemv, swiglu
from gemm_check import assert_product
from tensors import assert_same_bits, operand

import fewbits as fb
from fewbits._formats import raw
from fewbits._ops.fused.gemv import is_available

pytestmark = [pytest.mark.triton, pytest.mark.hopper]


def drawn(shape, kind):
    if kind == torch.int64:
        return torch.randint(EXPERTS, shape, device="cuda")
    return operand(*shape, kind=kind, device="cuda")


def with_exact_norm(x):
    """Rows whose mean square is a power of four, so that the norm's rounding moves no element to another code."""
    values = torch.tensor([1, -1, 1, 2, -3, 0, 0, 4], device="cuda").repeat(x.shape[1] // 8)
    return torch.stack([values[torch.randperm(len(values))] * 2.0**row for row in range(len(x))]).to(x.dtype)


def wide(value):
    return (fb.dequantize(value) if isinstance(value, fb.QTensor) else value).double()


def routed(case, index, scores):
    if case.routing == "index":
        return index, scores.double()
    index = scores.double().argsort(dim=-1, descending=True, stable=True)[:, :CHOICES]
    weights = scores.double().softmax(-1).gather(1, index)
    return index, weights / weights.sum(-1, keepdim=True) if case.routing == "normalized" else weights


def expected(case, x, weights, biases, gain, residual, index, scores, eps=0.0):
    """The result in float64, and the sum of its terms' magnitudes, carried through the epilogue."""
    if case.norm:
        x = fb.rms_norm(x, gain.float() + 1, eps=eps, to=case.kinds[1] or F32)
    elif case.kinds[1]:
        x = fb.quantize(x, case.kinds[1])
    x, sums, sizes = wide(x), [], []
    for i, w in enumerate(map(wide, weights)):
        for found, each in ((sums, lambda value: value), (sizes, torch.abs)):
            if not case.routing:
                found.append(each(x) @ each(w).T + (each(biases[i].double()) if biases else 0))
                continue
            chosen, factors = routed(case, index, scores)
            y = torch.einsum("tck,tcnk->tcn", each(x).view(case.rows, -1, case.k), each(w[chosen % EXPERTS]))
            y = y + each(biases[i].double()[chosen % EXPERTS]) if biases else y
            y = (y * each(factors * (chosen >= 0) * (chosen < EXPERTS))[..., None]).sum(1) if case.combines else y
            found.append(y.reshape(1, -1))
    if case.epilogue == "swiglu":  # the slope of SiLU is at most 1.1
        return swiglu(*sums), 2.1 * sizes[0] * sizes[1]
    extra = residual.double() if case.epilogue else 0 * sums[0][:, :1]
    return torch.cat(sums, 1) + extra, torch.cat(sizes, 1) + extra.abs()


def check(case, given, **options):
    """Products are exact, and a tensor core keeps 2^-22 of its largest term. A normalised x is rounded to 16 bits."""
    result, (exact, size) = case(**given, **options), expected(case, **given, **options)
    bound = 2.0**-8 if case.norm and not case.kinds[1] else 2.0**-18
    assert result.shape == exact.shape and ((result - exact).abs() <= bound * size + 1e-30).all()
    assert (result - exact).norm() <= 2 * bound * exact.norm() + 2.0**-20 * size.norm()
    return result


@pytest.mark.parametrize("case", GEMVS, ids=str)
def test_every_element_agrees_with_float64(case):
    given = case.tensors(drawn)
    if case.norm and case.kinds[1]:
        given["x"] = with_exact_norm(given["x"])
    if case.routing not in (None, "index"):
        given["scores"] = torch.randn_like(given["scores"]).mul(4).round() / 4 + 0.0625  # with ties, and no zeros
    first = check(case, given)
    for _ in range(20):
        assert_same_bits(case(**given), first)


def test_eps_counts():
    given = GEMVS[10].tensors(drawn)
    check(GEMVS[10], given, eps=float(given["x"].float().square().mean()))


def test_an_expert_that_does_not_exist_adds_nothing():
    case = GEMVS[14]
    given = case.tensors(drawn)
    given["index"][:, 1], given["index"][0, 4] = EXPERTS, -1
    check(case, given)


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**90])
def test_unquantized_rows_far_outside_float16(factor):
    given = GEMVS[7].tensors(drawn)
    check(GEMVS[7], given | {"x": given["x"] * factor})


@pytest.mark.parametrize("case", [GEMVS[2], GEMVS[5]], ids=str)
def test_a_nan_stays_in_its_row(case):
    given = case.tensors(drawn)
    before = case(**given)
    given["x"][1, 77] = torch.nan
    after = case(**given)
    assert after[1].isnan().all() and torch.equal(after[0::2], before[0::2])


@pytest.mark.parametrize("processors", [1, 7])
def test_few_processors_take_it_all(processors):
    case = Gemv(FP8, 2, (520,), 128, steady=False)
    with fb.options(processors=processors):
        check(case, case.tensors(drawn))


@pytest.mark.parametrize("case", [GEMVS[18], GEMVS[22]], ids=str)
def test_a_scale_that_is_not_finite_stays_in_its_row_of_w(case):
    """These rows end within a step, and those of MXFP4 share words of scales."""
    given = case.tensors(drawn)
    before, scale = case(**given), given["weights"][0].scale
    raw(scale)[1::3] = 255 if scale.itemsize == 1 else torch.nan
    spoilt = torch.zeros_like(before, dtype=torch.bool)
    spoilt[:, 1 : len(scale) : 3] = True
    after = case(**given)
    assert torch.equal(after.isnan(), spoilt) and torch.equal(after[~spoilt], before[~spoilt])


def test_any_byte_may_be_a_zero_point():
    given = GEMVS[16].tensors(drawn)
    for each in given["weights"]:
        each.zero_point.random_(-128, 128)
    check(GEMVS[16], given)


@pytest.mark.parametrize("layout", ["usual", "contiguous", "wide"])
def test_a_layer_takes_it_only_if_its_zero_points_lie_as_it_copies_them(layout):
    q, x = drawn((256, 512), "uint4[1,128]:scale=bf16:zero_point=True"), drawn((1, 512), torch.bfloat16)
    layer = fb.nn.Linear(fb.QTensor.from_state_dict(q.state_dict()) if layout == "contiguous" else q)
    layer(x)
    state = {key: part.clone() for key, part in layer.state_dict().items()}
    if layout == "wide":
        state["weight.zero_point"] = state["weight.zero_point"].int()
        state["weight.zero_point"][3, 1] = 128
    layer.load_state_dict(state, assign=layout == "usual")
    assert is_available(x.device, [layer.weight.qtensor]) == (layout == "usual")
    assert_product(layer(x), x, layer.weight.qtensor)
