"""Two ranks, through vLLM's own collectives, give what one gives. One pair of processes runs all the engines."""

import os
import subprocess
import sys

import pytest
import torch
from engines import answers, answers_of, engine, errors, written

import fewbits as fb

# Each rank has 64 rows of the queries, and 64 or 192 columns of the next layers: a cut through blocks of 128.
CUT = {"num_key_value_heads": 1, "intermediate_size": 384, "num_experts": 4, "num_experts_per_tok": 2}
CASES = {
    "tensor": ("fp8_weights", {"compiled": "eager"}),
    "activations": ("fp8", {"dtype": "bfloat16"}),
    "expert": ("int4_weights", {"enable_expert_parallel": True}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (recipe, _) in CASES.items():
        written(folder / name, "qwen3_moe", recipe, mlp_only_layers=[0], **CUT)
    environments = [os.environ | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, __file__, folder], env=each) for each in environments]
    try:
        assert [each.wait(900) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return folder


@pytest.mark.parametrize("name", ["tensor", "expert"])
def test_two_ranks_match_one(folder, name):
    """With unquantized activations in float32, only the order of the sums differs."""
    model = fb.load(folder / name)
    for rank in "01":
        found, shape = torch.load(folder / f"{name}-{rank}.pt")
        assert shape == ((4, 128, 64) if name == "tensor" else (2, 128, 128))
        assert errors(found, model).max() < 1e-4


def test_blocks_of_activations_are_cut_with_the_weights(folder):
    """Smaller blocks round otherwise, and no worse."""
    model, plain = (fb.load(folder / "activations", activations=each) for each in (True, False))
    found, _ = torch.load(folder / "activations-0.pt")
    assert 0.5 < errors(found, plain).mean() / errors(answers_of(model, found), plain).mean() < 1.5


def experts_shape(model):
    return tuple(model.model.layers[1].mlp.experts.routed_experts.quant_method.mixture.down.shape)


if __name__ == "__main__":
    launched = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher", "seed": 0}
    own = int(os.environ["RANK"])
    for case, (_, options) in CASES.items():
        stem = f"{sys.argv[1]}/{case}"
        # They meet through a file, since a TCP store would listen on every interface.
        torch.distributed.init_process_group("gloo", f"file://{stem}.store", world_size=2, rank=own)
        with engine(stem, **launched, **options) as llm:
            torch.save((answers(llm), llm.apply_model(experts_shape)[0]), f"{stem}-{own}.pt")
