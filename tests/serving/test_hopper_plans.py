"""What a GPU would launch for layers as vLLM's loader leaves them, and the kernel that the interpreter can run."""

from functools import partial

import pytest
import torch
from engines import layers_of, loaded, written
from offline import TARGETS
from planning import afresh, planned_for
from vllm import ir

import fewbits as fb
from fewbits._formats import as_format
from fewbits._kernels.runtime.launch import Launch
from fewbits._ops.core.explain import plans_of
from fewbits.integrations._vllm import launching, operators

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "mlp_only_layers": [1],
    "num_experts": 16,
}


def launched(function, *args):
    with planned_for(TARGETS["sm90"]), afresh():
        return [(plan.backend, plan.kernel) for plan in plans_of(lambda: function(*args))]


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "int4_weights", "int4_fp8", "mxfp4_weights"])
def test_a_token_takes_two_fused_gemvs_and_a_prompt_two_tuned_gemms(tmp_path, recipe):
    written(tmp_path, "qwen3_moe", None, torch.bfloat16, **SIZES)
    layers = layers_of(loaded(tmp_path, quantization=f"fewbits_{recipe}", load_format="dummy"))
    experts = next(each for each in layers if hasattr(each, "top_k"))
    gate_up, down = (each.quant_method.matrix.codes for each in layers[-2:])
    for rows in (1, 512):
        x = torch.zeros(rows, 512, dtype=torch.bfloat16)
        dense = launched(operators.mlp, x, gate_up, None, x[0], 1e-6, x, [], down, None)
        routed = launched(operators.mixture, x, experts.quant_method.mixture.codes, None, x[0], 1e-6, x, [])
        if rows == 1:
            assert dense == routed[1:] == [("hopper", "fused_gemv")] * 2
        else:
            assert [[backend for backend, _ in each].count("hopper") for each in (dense, routed)] == [2, 3]


@pytest.mark.parametrize(("rotated", "has_norms"), [(64, True), (32, False)])
def test_the_kernel_for_heads_gives_what_vllm_does(rotated, has_norms):
    (q, k, _), table, positions = (
        torch.randn(5, 256).split([128, 64, 64], 1),
        torch.randn(9, rotated),
        torch.randperm(7),
    )
    norms = list(torch.rand(2, 64)) if has_norms else []
    with fb.options(backend="portable"):
        found = operators.heads(q, k, table[positions], 64, norms, 1e-6)
    normalized = [ir.ops.rms_norm(x.view(5, -1, 64), w, 1e-6).flatten(1) for x, w in zip((q, k), norms, strict=False)]
    torch.testing.assert_close(found, ir.ops.rotary_embedding(positions, *normalized or (q, k), 64, table, True))


def test_the_first_step_compiles_the_kernels_of_all_later_ones(monkeypatch):
    compiled, weights = set(), [fb.QTensor.empty(shape, "fp8_128x128") for shape in ((4096, 1024), (1024, 2048))]
    (gate_up, down), x = [operators.Matrix(each, as_format("fp8_1x128")) for each in weights], torch.empty(2048, 1024)

    def variants(plans, *_):
        return {launch.variant for plan in plans for launch in plan.launches}

    def step(rows):
        operators.mlp(x[:rows].bfloat16(), gate_up.codes, None, None, 0.0, None, [], down.codes, None)

    monkeypatch.setattr(launching, "COMPILING", "cpu")
    monkeypatch.setattr(launching, "compile_plans", lambda *given: compiled.update(variants(*given)))
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    with planned_for(TARGETS["sm90"]), afresh():
        step(2048)
        needed = variants(plan for rows in (2, 3, *range(1, 2048, 37)) for plan in plans_of(partial(step, rows)))
    assert len(needed) > 8 and needed <= compiled
