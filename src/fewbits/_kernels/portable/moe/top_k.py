"""A router's softmax and top-k, with a warp for each token."""

import torch
import triton
import triton.language as tl

from fewbits._kernels.common.codecs import widen
from fewbits._kernels.problems import Plan, Strided, next_power_of_2
from fewbits._kernels.problems.fused import TopK
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target


@triton.jit
def top_k_kernel(
    logits, index, weights, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, CHOICES: tl.constexpr, PADDED: tl.constexpr,
    NORMALIZED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Among equal logits the first expert comes first. A NaN makes the token's weights NaN."""
    pdl_wait(PDL)
    token, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, PADDED)
    values = widen(tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf")))
    shares = tl.exp(values - tl.max(values, 0))
    bits, none = values.to(tl.int32, bitcast=True), -0x80000000
    keys = tl.where(experts < EXPERTS, tl.where(values != values, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF)), none)
    chosen, best = tl.zeros((PADDED,), tl.int32), tl.zeros((PADDED,), tl.int32)
    for choice in range(CHOICES):
        largest = tl.max(keys, 0)
        expert = tl.min(tl.where(keys == largest, experts, EXPERTS), 0)
        chosen, best = tl.where(places == choice, expert, chosen), tl.where(places == choice, largest, best)
        keys = tl.where(experts == expert, none, keys)
    top = (best ^ (best >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    top = tl.where(places < CHOICES, tl.exp(top - tl.max(values, 0)), 0.0)
    tl.store(index + token * CHOICES + places, chosen, places < CHOICES)
    tl.store(weights + token * CHOICES + places, top / tl.sum(top if NORMALIZED else shares, 0), places < CHOICES)


def plan_top_k(problem: TopK, target: Target) -> Plan:
    (tokens, experts), choices = problem.logits.shape, problem.choices
    given = {
        "logits": Pointer(0, problem.logits),
        "index": Pointer(1, Strided((tokens * choices,), (1,), torch.int32, True)),
        "weights": Pointer(2, Strided((tokens * choices,), (1,), torch.float32, True)),
        "EXPERTS": experts,
        "WIDTH": next_power_of_2(experts),
        "CHOICES": choices,
        "PADDED": next_power_of_2(choices),
        "NORMALIZED": problem.normalized,
    }
    launch = Launch(top_k_kernel, tokens, given, pdl_mode(target), num_warps=1)
    return Plan("portable", "top_k", {"tokens": 1}, "a warp takes a token's logits", launch, launches=(launch,))
