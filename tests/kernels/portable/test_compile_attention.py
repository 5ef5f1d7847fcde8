"""The attention kernels compile for each target, fit, and multiply with the instruction that they should."""

import re

import pytest
import torch
from offline import MORE_SPILLS, TARGETS, checked_kernels, has_turn, machine_code, main_loops, spills_in_main_loops
from planning import afresh, operand, planned_by, planned_for

import fewbits as fb
from fewbits._kernels.problems import NOTHING_TO_DO
from fewbits._kernels.problems.attention import Attention
from fewbits._kernels.runtime.target import Target
from fewbits._ops.core import backends
from fewbits._ops.core.explain import plans_of

pytestmark = pytest.mark.triton
BF16, F32, ROW = torch.bfloat16, torch.float32, "fp8_row"
# The kinds of q, k and v, the queries, the head size, and the shape of a mask.
CASES = {
    "decode": ((BF16, ROW, ROW), 1, 128, None),
    "prefill": ((BF16,) * 3, 1024, 128, None),
    "fp8": ((ROW,) * 3, 1024, 128, (1024,)),
    "int8 decode": ((BF16, "int8_row", "int8_row"), 8, 80, (1024,)),
    "widest": ((BF16,) * 3, 1024, 256, (1024, 1024)),
    "f32": ((F32,) * 3, 1, 256, None),
    "fp8 cache": ((BF16, ROW, ROW), 1024, 128, None),
    "fp8 weights": (("fp8_tensor",) * 3, 1024, 128, None),
    "widest unmasked": ((BF16,) * 3, 1024, 256, None),
}
FP8_PRODUCT = r"QGMMA|QMMA|UTCQMMA|v_(?:mfma|wmma)\w*(?:fp8|f8f6f4)"


def plan_for(target, backend, case):
    kinds, queries, size, mask = CASES[case]
    shapes = [(2, 8, queries, size), (2, 2, 1024, size), (2, 2, 1024, size)]
    plans = []

    def plan(problem, site):
        plans.append(backends.plan_on(problem, target, backend))
        return NOTHING_TO_DO

    with planned_by(Attention, plan), afresh():
        fb.explain(fb.attention, *map(operand, shapes, kinds), causal=True, mask=mask and operand(mask, torch.bool))
    return plans[0]


def built(name, backend, case):
    plan = plan_for(TARGETS[name], backend, case)
    assert plan.backend == backend
    (kernel,) = checked_kernels(TARGETS[name], plan)
    return machine_code(kernel), 0 if case in ("f32", "widest") else spills_in_main_loops(kernel)


def portable_cases():
    yield from ((name, case) for name in TARGETS for i, case in enumerate(("decode", "prefill")) if has_turn(name, i))
    yield from {"sm89": "fp8", "sm120": "widest", "gfx942": "f32", "gfx1201": "fp8", "gfx950": "int8 decode"}.items()


@pytest.mark.parametrize(("name", "case"), list(portable_cases()))
def test_portable_attention(compiler, name, case):
    code, spills = compiler(built, name, "portable", case)
    assert case == "f32" or (main_loops(code) and not spills)
    assert bool(re.search(FP8_PRODUCT, code)) == (case == "fp8" and TARGETS[name].multiplies_fp8)


def fits_a_t4(case):
    target = Target("cuda", 75, 32, 40, 65_536)
    return len(checked_kernels(target, plan_for(target, "portable", case)))


def test_fp8_attention_fits_a_t4(compiler):
    assert compiler(fits_a_t4, "fp8") == 1


@pytest.mark.parametrize("case", ["prefill", "fp8", "fp8 weights", "fp8 cache", "widest unmasked"])
def test_hopper_attention(compiler, case):
    code, spills = compiler(built, "sm90", "hopper", case)
    assert "UTMALDG" in code and ("HGMMA" in code) == (case != "fp8 weights") and ("QGMMA" in code) == ("fp8" in case)
    # Beside a converter of four warps, a consumer reloads an address or two in each of its three loops.
    # With FP8 weights it has three tiles of sums, which leave no register for a later ptxas to waste.
    assert spills <= (11 * MORE_SPILLS if case == "fp8 weights" else 6 * ("fp8" in case) + 3 * MORE_SPILLS)
    # One thread releases a stage for its whole warpgroup, so they must all have met since their wgmma ended.
    assert not re.search(r"WARPGROUP\.DEPBAR((?!BAR\.SYNC).)*SYNCS\.ARRIVE\.TRANS64\.A1T0", code, re.DOTALL)


# The kind of the pages, the tokens of 8 requests, the heads of queries and of keys, and their size.
PAGED = {
    "mixed": (BF16, 999, (8, 2), 128),
    "fp8 decode": ("fp8_tensor", 8, (8, 2), 128),
    "latent": (BF16, 8, (16, 1), 576),
    "latent of many heads": (ROW, 8, (128, 1), 576),
}


def built_for_pages(name, case):
    """The spills of each kernel that multiplies."""
    kind, tokens, (heads, kv_heads), size = PAGED[case]
    k = operand((99, kv_heads, 16, size), kind)
    counts = [operand(shape, torch.int32) for shape in ((8, 64), (9,), (8,))]
    # Tensors without memory all start at 0, and only their strides can say that they are not MLA's.
    values = k[..., :512] if size == 576 else operand((99, kv_heads, 16, 2 * size), kind)[..., :size]

    def calls():
        fb.write_pages(operand((tokens, kv_heads, size), BF16), None, k, None, operand((tokens,), torch.int64))
        fb.paged_attention(operand((tokens, heads, size), BF16), k, values, *counts)

    with planned_for(TARGETS[name]), afresh():
        plans = plans_of(calls)
    kernels = {each.name: each for plan in plans for each in checked_kernels(TARGETS[name], plan)}
    return {key: spills_in_main_loops(each) for key, each in kernels.items() if main_loops(machine_code(each))}


@pytest.mark.parametrize(
    ("name", "case", "kernels"),
    [
        ("sm90", "mixed", ["paged_decode_kernel", "prefill_attention_kernel"]),
        ("sm90", "fp8 decode", ["paged_decode_kernel"]),
        ("sm90", "latent", ["paged_decode_kernel"]),
        ("sm90", "latent of many heads", ["latent_attention_kernel"]),
        ("sm120", "mixed", ["paged_attention_kernel"]),
        ("sm80", "latent", ["paged_attention_kernel"]),
        ("gfx942", "fp8 decode", ["paged_attention_kernel"]),
    ],
)
def test_paged_attention(compiler, name, case, kernels):
    spills = compiler(built_for_pages, name, case)
    assert list(spills) == kernels
    # MLA's queries, or its sums, fill the registers.
    assert max(spills.values()) <= (4 + MORE_SPILLS if "latent" in case else 0)
