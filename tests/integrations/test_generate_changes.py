"""`generate` notices changes to a model, and leaves to it what a graph would miss."""

# ruff: noqa: F811

import copy
from functools import partial

import pytest
import torch
import transformers
from generating_cases import GREEDY, as_on_a_gpu, both, converted, model, with_activation  # noqa: F401
from generation_check import check_rounding, check_steps, errors, explained, logits_of, prompts
from transformers.models.qwen3 import modeling_qwen3

import fewbits as fb
from fewbits.integrations._generation import decoder


def _halved(module, _, output):
    return output / 2


CHANGES = {
    "a weight in place": lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(2),
    "a new parameter": lambda model: setattr(model.model.norm, "weight", torch.nn.Parameter(-model.model.norm.weight)),
    "new data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.roll(1, 0)),
    "a float layer": lambda model: fb.revert(model.model.layers[1]).mlp.down_proj.weight.neg_(),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(_halved),
    "a forward": lambda model: setattr(model.model.layers[0].mlp, "forward", torch.sin),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a number": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a class": lambda model: setattr(model.model.layers[0].mlp.act_fn, "__class__", torch.nn.Softsign),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_the_model_is_noticed(model, real_device, change):
    inputs = prompts(1, 6, device=real_device)
    for _ in range(2):
        text, before = logits_of(model, inputs, 4)
    CHANGES[change](model)
    assert errors(logits_of(model, inputs, 4, text)[1], before).min() > 1e-2
    check_steps(model, inputs, 4)


def test_patched_code_and_a_new_dtype_are_noticed(monkeypatch):
    model, inputs, source = converted(), prompts(1, 6), modeling_qwen3
    check_steps(model, inputs, 3)
    monkeypatch.setattr(source, "rotate_half", lambda x: x.flip(-1))
    check_steps(model, inputs, 3)
    monkeypatch.setattr(source.Qwen3MLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    check_steps(model, inputs, 3)
    check_rounding(model.bfloat16(), inputs, 8)


GAIN, GAINS = 1.0, {"gain": 1.0}


def test_the_variables_of_a_users_code_are_watched(monkeypatch):
    def forward(self, x):
        return x * GAIN * GAINS["gain"] * enclosed * self.gains[0] * float(self.array[0]) * self.function()

    enclosed, inputs = 1.0, prompts(1, 6)
    model = with_activation(forward, gains=[1.0], array=[1.0])
    own = model.model.layers[0].mlp.act_fn
    own.function = partial(float, 1)

    def enclose():
        nonlocal enclosed
        enclosed = 2.0

    def replace_twice():
        del own.function  # so that the next one is likely to get its id
        own.function = partial(float, 2)

    changes = [partial(monkeypatch.setitem, globals(), "GAIN", 2.0), partial(monkeypatch.setitem, GAINS, "gain", 2.0)]
    changes += [enclose, replace_twice, partial(own.gains.insert, 0, 0.5)]
    changes += [partial(setattr, own, "array", torch.ones(1).numpy())]
    assert explained(model, inputs).kernel == "step"
    for change in (*changes, lambda: own.array.fill(0.5)):
        change()
        check_steps(model, inputs, 2)


def test_a_users_code_is_given_no_padding():
    def forward(self, x):
        return torch.cat([x[:, :-1], x[:, -1:] + x.mean((0, 1))], 1)

    model, inputs = with_activation(forward), prompts(5, 7)
    assert explained(model, inputs).kernel == "step"
    check_steps(model, inputs, 3)


def test_what_a_users_code_records_is_real():
    records = []
    with_activation(lambda self, x: records.append(("x", x)) or x).generate(**prompts(1, 4), **GREEDY)
    assert [x.isfinite().all().item() for _, x in records] == [True] * GREEDY["max_new_tokens"]


def test_what_the_prompt_sets_is_seen():
    def forward(self, x):
        if x.shape[1] > 1:
            self.length, self.first = x.shape[1], x[:, :1]
        return x * self.length + self.first

    model = with_activation(forward, length=0, first=0)
    for length in (4, 6, 6):
        assert explained(model, prompts(1, 5)).kernel == "step"
        check_steps(model, prompts(1, length), 3)


def test_a_processor_may_change_the_model(model, real_device):
    attention, inputs = model.model.layers[0].self_attn, prompts(2, 5, True, real_device)

    def sharpen(text, scores):
        attention.scaling = 0.1 if text.shape[1] < 7 or text.shape[1] == 14 else 1.0
        return scores

    attention.scaling, named = 0.1, {"return_dict_in_generate": True, "output_logits": True}
    fast, eager = (torch.stack(each.logits) for each in both(model, inputs, logits_processor=[sharpen], **named))
    assert errors(fast, eager).max() < 3e-5


STREAMERS_CHANGES = {name: CHANGES[name] for name in ("a weight in place", "a number", "a hook")} | {
    "data in place": lambda model: model.model.layers[0].input_layernorm.weight.data[::2].neg_(),
    "none": lambda model: torch.zeros(2, device=model.device).add_(1),
}


@pytest.mark.parametrize("change", STREAMERS_CHANGES)
def test_a_streamer_may_change_the_model(model, real_device, monkeypatch, change):
    """The step after its token has started by then. It is a library's streamer, with a function of the user's."""
    if real_device.type == "cpu":
        monkeypatch.setattr(decoder.Decoder, "may_run_ahead", property(lambda self: self.step is not None))

    def run(model, **options):
        streamer, calls, forwards = transformers.TextStreamer(None), [], []
        streamer.end = lambda: None
        streamer.put = lambda tokens: calls.append(tokens) or len(calls) != 4 or STREAMERS_CHANGES[change](model)
        with monkeypatch.context() as patch:
            patch.setattr(
                decoder.Decoder, "_took", lambda *args, own=decoder.Decoder._took: forwards.append(1) or own(*args)
            )
            return *logits_of(model, prompts(2, 5, True, real_device), 7, streamer=streamer, **options), len(forwards)

    twin = copy.deepcopy(model)
    text, fast, forwards = run(model)
    assert errors(fast, run(twin, text=text, disable_compile=True)[1]).max() < 3e-5
    assert forwards == (0 if change == "none" else 4)


@pytest.mark.parametrize(
    ("owner", "name", "attention"),
    [
        (torch.nn.functional, "scaled_dot_product_attention", "sdpa"),
        (modeling_qwen3, "eager_attention_forward", "eager"),
        (transformers.GenerationMixin, "_sample", "sdpa"),
    ],
)
def test_a_patch_of_what_we_replace_is_left_to_run(monkeypatch, owner, name, attention):
    model, own = converted(), getattr(owner, name)
    model.set_attn_implementation(attention)
    assert explained(model, prompts(1, 4)).kernel == "step"
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: own(*args, **kwargs))
    assert explained(model, prompts(1, 4)).kernel == "eager"


STRAY = torch.ones(1)


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_counting, "changes its attributes"),
        (lambda self, x: x if x.sum() > 0 else -x, "reads the value of a tensor"),
        (lambda self, x: torch.from_numpy(x.numpy().clip(0)), "numpy"),
        (lambda self, x: x + torch.rand_like(x), "random"),
        (lambda self, x: x * globals()["STRAY"], "neither an input nor held"),
        (lambda self, x: x * STRAY.add_(1), "changes one of its tensors"),
    ],
)
def test_python_that_a_graph_would_miss_is_left_to_run(forward, reason):
    explanation = explained(with_activation(forward), prompts(1, 4))
    assert explanation.kernel == "eager" and reason in explanation.reason
