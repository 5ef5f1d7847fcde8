"""transformers' Trainer saves a converted model, and reads it back with `load_state_dict`."""

from functools import partial

import pytest
import safetensors.torch
import torch
import transformers
from architectures import TOKENS, run, tiny
from written_cases import assert_same_layers

import fewbits as fb
from fewbits.nn._recipes import NAMED

pytestmark = [pytest.mark.usefixtures("reference"), pytest.mark.filterwarnings("ignore:fewbits.load reads")]


@torch.no_grad()
def other(name, recipe):
    model = tiny(name)
    for parameter in model.parameters():
        parameter.mul_(3 * torch.rand_like(parameter)).add_(0.01)
    return fb.convert(model, recipe)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("smollm2", "fp8"),
        ("llama", "nvfp4"),
        ("gpt2", "int4_weights"),
        ("llava", "int8_weights"),
        ("mixtral", "fp8_tensor"),
        ("mixtral", fb.Recipe(*NAMED["int8"], skip=[*fb.Recipe.skip, "experts"])),
        ("qwen3_moe", "nvfp4_weights"),
        ("granitemoe", "fp8"),
        ("gpt_oss", fb.Recipe("mxfp4", skip=[*fb.Recipe.skip, "self_attn"])),
        ("gpt_oss", "int8"),
        ("nomic_bert", fb.Recipe("fp8_row", skip="self_attn")),
        ("t5", "int4_weights"),
    ],
    ids=lambda each: each if isinstance(each, str) else str(each.weight),
)
def test_a_state_is_saved_and_its_shards_load_one_by_one(tmp_path, name, recipe):
    model, wanted = fb.convert(tiny(name), recipe), other(name, recipe)
    model.save_pretrained(tmp_path, state_dict=wanted.state_dict(), max_shard_size="60KB")
    assert_same_layers(fb.load(tmp_path, device="cpu"), wanted)
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    for path in shards:
        assert not model.load_state_dict(safetensors.torch.load_file(path), strict=False).unexpected_keys
    assert_same_layers(model, wanted)
    assert torch.equal(run(name, model), run(name, wanted))


def test_a_checkpoint_of_another_recipe_is_refused(tmp_path):
    fb.convert(tiny("llama"), "int8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"q_proj.* has dtype torch\.int8.*fewbits\.load"):
        fb.convert(tiny("llama"), "fp8_row").load_state_dict(
            safetensors.torch.load_file(tmp_path / "model.safetensors")
        )


@pytest.mark.parametrize(("name", "recipe", "size"), [("llama", "fp8", "1GB"), ("mixtral", "nvfp4_weights", "100KB")])
def test_trainer_resumes_and_returns_to_its_best(tmp_path, name, recipe, size):
    def trained(folder, resume=None, best=False):
        model = fb.convert(tiny(name), recipe)
        model.save_pretrained = partial(model.save_pretrained, max_shard_size=size)
        steps = {"max_steps": 3, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "learning_rate": 1e-2}
        # The loss falls, so the greatest is that of the first step.
        worst = {"load_best_model_at_end": best, "metric_for_best_model": "loss", "greater_is_better": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, use_cpu=True, report_to=[], **steps, **worst)
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
        transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train(resume)
        return model.eval()

    first, whole = tmp_path / "whole" / "checkpoint-1", trained("whole")
    assert_same_layers(trained("resumed", str(first)), whole)
    assert_same_layers(best := trained("best", best=True), fb.load(first, device="cpu"))
    assert not torch.equal(best.model.norm.weight, whole.model.norm.weight)
