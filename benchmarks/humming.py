"""4-bit GEMMs, dense and grouped, beside Humming, which is the `humming-kernels` wheel.

Both quantize the same bfloat16 weights. Quantizing the input is timed on both sides.
"""

import copy
import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.timing import race_graphs, sets_for
from tests.support.gemm_check import assert_product

INT4 = {"dtype": "int4", "group_size": 128}
MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
FP8 = {"dtype": "float8e4m3"}


class Scheme(NamedTuple):
    weight: str
    activation: str | None
    their_weight: dict[str, Any]
    their_activation: dict[str, Any]


SCHEMES = {
    "int4_weights": Scheme("int4_1x128", None, INT4, {}),
    "mxfp4_weights": Scheme("mxfp4", None, MXFP4, {}),
    "int4_fp8": Scheme("int4_1x128", "fp8_row", INT4, FP8),
    "mxfp4_fp8": Scheme("mxfp4", "fp8_row", MXFP4, FP8),
}
# N and K. The tiles were tuned on the first half of each list.
LAYERS = [
    (6144, 4096),
    (4096, 12288),
    (24576, 4096),
    (2048, 2048),
    (5120, 5120),
    (3584, 18944),
    (16384, 2048),
    (10240, 8192),
]
ROWS = [1, 16, 32, 64, 256, 4096]
EXPERTS = [(128, 8, 1536, 2048), (128, 8, 2048, 768), (64, 6, 2816, 2048), (32, 4, 4096, 1536)]  # and their choices
TOKENS = [1, 16, 128, 1024, 8192]
CHECKED_ROWS = 64
Calls = dict[str, list[Callable[[], torch.Tensor]]]


class Weights(NamedTuple):
    """Enough copies of each to exceed L2."""

    plain: torch.Tensor
    ours: list[fb.QTensor]
    theirs: list[Any]


def weights(scheme: Scheme, *shape: int, count: int | None = None) -> Weights:
    plain = torch.randn(shape, device="cuda", dtype=torch.bfloat16) * shape[-1] ** -0.5
    count, theirs = count or (sets_for(plain.numel() // 2) if len(shape) == 2 else 3), []
    if find_spec("humming"):
        from humming.layer import HummingLayer

        configs = dict(scheme.their_weight), dict(scheme.their_activation)
        experts = shape[0] if len(shape) == 3 else None
        layer = HummingLayer(*shape[-2:], *configs, num_experts=experts, torch_dtype=plain.dtype).cuda()
        layer.load_from_unquantized(plain)
        layer.transform()
        theirs = [copy.deepcopy(layer) for _ in range(count)]
    return Weights(plain, [fb.quantize(plain, scheme.weight) for _ in range(count)], theirs)


def tuned(layer: Any, rows: int, layout: str) -> dict[str, str]:
    """Only the kernel that Humming's own heuristics choose for these rows, so that it compiles no others."""
    from humming.tune import get_heuristics_config

    chosen = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=layout)
    return {"tuning_config": json.dumps(chosen), "compute_config": json.dumps({"gemm_type": layout})}


def given(scheme: Scheme, x: torch.Tensor) -> Any:
    return fb.quantize(x, scheme.activation) if scheme.activation else x


def check(calls: Calls, scheme: Scheme, x: torch.Tensor, w: fb.QTensor, rows: slice) -> None:
    """Ours element by element. Humming rounds the weights in its own way, so it need only be near."""
    ours = calls["fewbits"][0]()
    assert_product(ours[rows], given(scheme, x[rows]), w)
    for each in calls.values():
        assert (each[0]().float() - ours).norm() < 0.25 * ours.float().norm()


def dense_calls(scheme: Scheme, w: Weights, M: int) -> Calls:
    x, used = w.plain.new_empty(M, w.plain.shape[1]).normal_(), slice(4 if M > 1000 else None)
    calls: Calls = {"fewbits": [partial(lambda q: fb.gemm(given(scheme, x), q), q) for q in w.ours[used]]}
    if w.theirs:
        options = tuned(w.theirs[0], M, "dense")
        calls["Humming"] = [partial(layer, x, **options) for layer in w.theirs[used]]
    if M > 1000:
        calls["bf16 cuBLAS"] = [partial(F.linear, x, w.plain.clone()) for _ in w.ours[used]]
    check(calls, scheme, x, w.ours[0], slice(-CHECKED_ROWS, None))
    return calls


def grouped_calls(scheme: Scheme, w: Weights, tokens: int, choices: int) -> Calls:
    (E, _, K), copies = w.plain.shape, len(w.ours)
    x = w.plain.new_empty(tokens * choices, K).normal_()
    routes = [torch.randn(tokens, E, device="cuda").topk(choices).indices for _ in range(24 if tokens < 100 else 3)]
    ends = [route.flatten().bincount(minlength=E).cumsum(0).int() for route in routes]

    def ours(i: int) -> torch.Tensor:
        return fb.grouped_gemm(given(scheme, x), w.ours[i % copies], ends[i])

    calls: Calls = {"fewbits": [partial(ours, i) for i in range(len(ends))]}
    if w.theirs:
        options, layouts = (
            tuned(w.theirs[0], len(x), "grouped_contiguous"),
            [F.pad(each, (1, 0)).long() for each in ends],
        )
        calls["Humming"] = [
            partial(w.theirs[i % copies], x, expert_layout=each, **options) for i, each in enumerate(layouts)
        ]
    first = int(routes[0].min())
    check(calls, scheme, x, w.ours[0][first], slice(int(ends[0][first])))
    return calls


def measure_dense() -> Iterator[dict[str, Any]]:
    for name, scheme in SCHEMES.items():
        for N, K in LAYERS:
            w = weights(scheme, N, K)
            for M in ROWS:
                yield {"name": name, "shape": (M, N, K), "times": race_graphs(dense_calls(scheme, w, M), 5, 0.003)}


def measure_grouped() -> Iterator[dict[str, Any]]:
    for name, scheme in SCHEMES.items():
        for E, choices, N, K in EXPERTS:
            w = weights(scheme, E, N, K)
            for tokens in TOKENS:
                times = race_graphs(grouped_calls(scheme, w, tokens, choices), 5, 0.003)
                yield {"name": name, "shape": (tokens, E, choices, N, K), "times": times}
