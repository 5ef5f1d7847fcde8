"""An expert layer of Qwen3-30B-A3B's shape, beside a pipeline of DeepGEMM and torch.compile, and transformers' own."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.timing import Calls, race_graphs, race_on_host
from fewbits._ops.glu import glu_epilogue
from fewbits._ops.moe.api import as_pair
from fewbits._ops.moe.routing import combine, dispatch

EXPERTS, CHOICES, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
TOKENS = (4096, 16)
SETS = 4  # of tokens. Even 16 read far more of the weights than a cache holds
TILE = 128  # the rows to which DeepGEMM's groups are padded, and the columns of a scale
# Rounding to e4m3 has a relative error of 0.027 in the root mean square. It reaches a result through the gate, up and
# hidden values, which makes about 0.05. A row that lacks one of its experts is off by more than 0.15.
MOST_ERROR = 0.08

Tensor = torch.Tensor
Tokens = tuple[Tensor, Tensor, Tensor]  # x, index and weights
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


def new_weight(rows: int, depth: int, device: str) -> fb.QTensor:
    values = torch.randn(EXPERTS, rows, depth, device=device, dtype=torch.bfloat16)
    return fb.quantize(values.mul_(depth**-0.5), "fp8_128x128")


def new_tokens(count: int, device: str) -> Tokens:
    logits, index = torch.randn(count, EXPERTS, device=device).topk(CHOICES)
    return torch.randn(count, HIDDEN, device=device, dtype=torch.bfloat16), index, logits.softmax(-1).bfloat16()


def exact(gate_up: fb.QTensor, down: fb.QTensor, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(EXPERTS):
        token, choice = torch.where(index == expert)
        gate, up = (x[token].float() @ fb.dequantize(gate_up[expert]).T).chunk(2, -1)
        total[token] += (F.silu(gate) * up) @ fb.dequantize(down[expert]).T * weights[token, choice, None]
    return total


def quantized_at(values: Tensor, group: Tensor, row: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """DeepGEMM's operand, with row i of `values` at each `(group[i, j], row[i, j])`. Its padding is never written."""
    blocks = values.float().unflatten(1, (-1, TILE))
    scale = blocks.abs().amax(2).clamp(min=1e-12) / 448
    # A row with several places goes as words, which makes the compiler quantize it once and not once for each.
    carrier = torch.int32 if row.shape[1] > 1 else torch.uint8
    data = (blocks / scale[:, :, None]).to(torch.float8_e4m3fn).flatten(1).view(carrier)
    all_data, all_scales = data.new_empty(*shape, data.shape[1]), scale.new_empty(shape[0], scale.shape[1], shape[1])
    all_data[group, row] = data[:, None]
    all_scales[group, :, row] = scale[:, None]
    return all_data, all_scales


def route_padded(x: Tensor, index: Tensor) -> tuple[Any, ...]:
    """One group of rows, where each expert starts a tile. The layouts are each row's expert and each one's end."""
    ordered, order = index.flatten().to(torch.uint8).sort(stable=True)
    ordered, experts = ordered.int(), torch.arange(EXPERTS, device=x.device, dtype=torch.int32)
    starts = torch.searchsorted(ordered, experts)
    counts = torch.searchsorted(ordered, experts, right=True) - starts
    padded = (counts + TILE - 1) // TILE * TILE
    first = padded.cumsum(0) - padded
    row = torch.empty_like(order)
    row[order] = torch.arange(len(order), device=x.device) + (first - starts)[ordered]
    group, row = torch.zeros_like(index), row.view(index.shape)
    capacity = (index.numel() + EXPERTS * (TILE - 1)) // TILE * TILE
    owners = torch.full((capacity,), -1, dtype=torch.int32, device=x.device)
    owners[row] = index.int()
    return quantized_at(x, group, row, (1, capacity)), group, row, owners, (first + counts).int()


def route_masked(x: Tensor, index: Tensor) -> tuple[Any, ...]:
    """A tile of rows for each expert. The layout is how many it uses."""
    flat, pair = index.flatten(), torch.arange(index.numel(), device=x.device)
    row = ((flat[:, None] == flat) & (pair < pair[:, None])).sum(1).view(index.shape)
    counts = (torch.arange(EXPERTS, device=x.device)[:, None] == flat).sum(1)
    return quantized_at(x, index, row, (EXPERTS, TILE)), index, row, counts.int()


def activate(products: Tensor, group: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = products[group.flatten(), row.flatten()].float().chunk(2, -1)
    return quantized_at(F.silu(gate) * up, group.view(-1, 1), row.view(-1, 1), products.shape[:2])


def add_up(products: Tensor, group: Tensor, row: Tensor, weights: Tensor) -> Tensor:
    terms = [products[group[:, j], row[:, j]].float() * weights[:, j, None].float() for j in range(CHOICES)]
    return sum(terms).to(products.dtype)


def deepgemm_layer(gate_up: fb.QTensor, down: fb.QTensor, tokens: int, by_ends: bool = False) -> Layer:
    """No step touches a row of padding, and each buffer is freed once it has been read."""
    import deep_gemm

    masked = tokens <= TILE
    steps = route_masked if masked else route_padded, activate, add_up
    route, middle, last = (torch.compile(step, fullgraph=True, dynamic=False) for step in steps)

    def product(rows: tuple[Tensor, Tensor], w: fb.QTensor, layout: Tensor) -> Tensor:
        data, scale = rows[0].view(torch.float8_e4m3fn), rows[1].mT
        out = data.new_empty(*data.shape[:2], w.shape[1], dtype=torch.bfloat16)
        if masked:
            expected = -(-tokens * CHOICES // EXPERTS)
            deep_gemm.fp8_m_grouped_gemm_nt_masked((data, scale), (w.data, w.scale), out, layout, expected)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                (data[0], scale[0]), (w.data, w.scale), out[0], layout, use_psum_layout=by_ends
            )
        return out

    def layer(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        rows, group, row, *layouts = route(x, index)
        layout = layouts[by_ends]
        rows = product(rows, gate_up, layout)
        rows = middle(rows, group, row)
        rows = product(rows, down, layout)
        return last(rows, group, row, weights)

    return layer


def transformers_layer(gate_up: fb.QTensor, down: fb.QTensor) -> Layer:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=EXPERTS, hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    layer.gate_up_proj, layer.down_proj = (
        torch.nn.Parameter(fb.dequantize(w, torch.bfloat16), requires_grad=False) for w in (gate_up, down)
    )
    return layer


def contenders(gate_up: fb.QTensor, down: fb.QTensor, tokens: int) -> dict[str, Layer]:
    def ours(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return fb.moe(x, gate_up, down, index, weights, input_format="fp8_1x128", hidden_format="fp8_1x128")

    found = {"fewbits": ours}
    if importlib.util.find_spec("deep_gemm"):
        found["DeepGEMM"] = deepgemm_layer(gate_up, down, tokens)
        if tokens > TILE:
            try:  # this layout skips the tiles that no expert uses, and not every release has it for Hopper
                (by_ends := deepgemm_layer(gate_up, down, tokens, by_ends=True))(*new_tokens(tokens, down.device.type))
                found["DeepGEMM, psum layout"] = by_ends
            except RuntimeError as error:
                warnings.warn(f"DeepGEMM refuses the psum layout: {error}", stacklevel=1)
    if importlib.util.find_spec("transformers"):
        found["transformers bf16"] = transformers_layer(gate_up, down)
    return found


def stages(gate_up: fb.QTensor, down: fb.QTensor, sets: list[Tokens]) -> dict[str, Calls]:
    """The steps of `fb.moe`, each on its own."""
    format, epilogue = fb.Format("e4m3", (1, 128)), glu_epilogue("silu", None, 1.0, 0.0)
    calls: dict[str, Any] = {"sort, quantize and gather": [], "gate and up": [], "down": [], "combine": []}
    for x, index, weights in sets:
        rows, places, offs = (first := partial(dispatch, x, index, EXPERTS, format))()
        second = partial(fb.grouped_gemm, rows, as_pair(gate_up), offs, epilogue=epilogue, to=format)
        third = partial(fb.grouped_gemm, second(), down, offs)
        last = partial(combine, third(), places, weights, x.dtype)
        for each, call in zip(calls.values(), (first, second, third, last), strict=True):
            each.append(call)
    return calls


def checked(name: str, layer: Layer, sets: list[Tokens], expected: Tensor) -> Calls:
    error = ((layer(*sets[0]) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert error < MOST_ERROR, f"a row of {name} has a relative error of {error}"
    return [partial(layer, *tokens) for tokens in sets]


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that a call holds at once, with its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(device: str = "cuda") -> Iterator[dict[str, Any]]:
    gate_up, down = new_weight(2 * INTERMEDIATE, HIDDEN, device), new_weight(HIDDEN, INTERMEDIATE, device)
    for tokens in TOKENS:
        sets = [new_tokens(tokens, device) for _ in range(SETS)]
        expected = exact(gate_up, down, *sets[0])
        calls = {name: checked(name, run, sets, expected) for name, run in contenders(gate_up, down, tokens).items()}
        yield {
            "shape": (tokens, EXPERTS, CHOICES, HIDDEN, INTERMEDIATE),
            "times": race_graphs(calls),
            "peak_bytes": {name: peak_bytes(each[0]) for name, each in calls.items()},
            "host": race_on_host(calls, rounds=5),
            "stages": race_graphs(stages(gate_up, down, sets)),
        }
