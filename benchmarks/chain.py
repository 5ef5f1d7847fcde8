"""A decode step's feed-forward block in each mode of dependent launch: norm, GEMM, SwiGLU and GEMM."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fewbits as fb
from benchmarks.timing import race_graphs, sets_for

ROWS = 16
SIZES = [(4096, 12288), (2048, 768)]  # hidden, intermediate
MODES = ("off", "safe", "eager")
REPLAYS = 10_000

Layer = tuple[torch.Tensor, fb.QTensor, fb.QTensor]


def new_layer(hidden: int, intermediate: int) -> Layer:
    def weight(rows: int, depth: int) -> fb.QTensor:
        return fb.quantize(torch.randn(rows, depth, device="cuda") / math.sqrt(depth), "fp8_128x128")

    norm = (1 + torch.randn(hidden, device="cuda") / 8).bfloat16()
    return norm, weight(2 * intermediate, hidden), weight(hidden, intermediate)


def block(mode: str, x: torch.Tensor, layer: Layer) -> torch.Tensor:
    norm, gate_up, down = layer
    with fb.options(pdl=mode):
        gate, up = fb.gemm(fb.rms_norm(x, norm, to="fp8_1x128"), gate_up).chunk(2, -1)
        return fb.gemm(fb.glu(gate, up, to="fp8_1x128"), down)


def assert_same_bits(mode: str, x: torch.Tensor, layers: list[Layer]) -> None:
    """Each replay runs two layers in the same buffers, so a read that comes too soon finds the other's values."""

    def two_blocks(mode: str) -> torch.Tensor:
        return block(mode, block(mode, x, layers[0]), layers[1]).view(torch.int16)

    expected = two_blocks("off")
    assert expected.view(x.dtype).isfinite().all() and expected.any()
    two_blocks(mode)  # compiles
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrong += (two_blocks(mode) != expected).any()
    for _ in range(REPLAYS):
        graph.replay()
    assert wrong.item() == 0, f"with pdl={mode!r}, {wrong.item()} of {REPLAYS} replays differ from pdl='off'"


def measure() -> Iterator[dict[str, Any]]:
    for hidden, intermediate in SIZES:
        x = torch.randn(ROWS, hidden, device="cuda").bfloat16()
        layers = [new_layer(hidden, intermediate) for _ in range(sets_for(3 * hidden * intermediate))]
        for mode in MODES:
            assert_same_bits(mode, x, layers)
        calls = {mode: [partial(block, mode, x, layer) for layer in layers] for mode in MODES}
        yield {"shape": (ROWS, hidden, intermediate), "times": race_graphs(calls), "replays": REPLAYS}
