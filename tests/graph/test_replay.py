"""A step that is replayed on the CPU gives the bits of its graph, with no Python between its layers' kernels."""

import os

import pytest
import torch
from generation_check import errors, language_model, logits_of, prompts
from tensors import assert_same_bits

import fewbits as fb
from fewbits._graph import Replay
from fewbits._graph.nodes import aten
from fewbits._graph.replay.recording import Launched
from fewbits._graph.replay.small_operators import as_launch
from fewbits._kernels.cpu.jit import chain
from fewbits.integrations._generation import decoder, steps

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def own_sampler_and_threads():
    before = torch.get_num_threads()
    with fb.options(backend="cpu"):
        yield
    torch.set_num_threads(before)


def recording_of(model, tokens=1):
    (step,) = [each for each in steps._idle[model][0]._all() if each.shape.tokens == tokens]
    return step.replay._recording


@pytest.mark.parametrize("name", ["qwen3", "granitemoe"])
def test_a_replay_has_the_bits_of_the_graph_at_any_address_and_thread_count(name, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    models = [fb.convert(language_model(name, num_hidden_layers=3), "int4_int8") for _ in range(2)]
    inputs = prompts(2, 64)
    with monkeypatch.context() as patch:
        patch.setattr(Replay, "serves", lambda _: False)
        _, expected = logits_of(models[0], inputs, 5)
    for threads, mode in ((1, torch.inference_mode), (3, torch.no_grad), (2, torch.inference_mode)):
        torch.set_num_threads(threads)
        with mode():
            assert torch.equal(logits_of(models[1], inputs, 5)[1], expected)
        for each in models[1].model.layers[0].input_layernorm.parameters():
            each.data = each.data.clone()
    kinds = [isinstance(step, Launched) for step in recording_of(models[1]).steps]
    assert all(kinds[-3 * 9 :]) and kinds.count(False) < 9  # a layer has nine launches or more


def test_weights_that_no_longer_share_their_memory_are_recorded_again():
    model, inputs = fb.convert(language_model("qwen3"), "int4_int8"), prompts(1, 5)
    norms = [layer.input_layernorm.weight for layer in model.model.layers]
    for weight, shared in zip(norms, torch.stack([each.data for each in norms]), strict=True):
        weight.data = shared
    _, expected = logits_of(model, inputs, 4)
    norms[1].data, shared = norms[1].data.clone(), norms[1].data
    shared.zero_()
    assert torch.equal(logits_of(model, inputs, 4)[1], expected)


def test_a_processor_may_move_the_memory_of_quantized_weights():
    def logits(**options):
        model = fb.convert(language_model("qwen3"), "int8_weights")
        layer = model.model.layers[0].mlp.down_proj

        def move(text, scores):
            if text.shape[1] == 8:  # by now the step is replayed
                layer.share_memory().weight.qtensor.scale.neg_()  # which the memory that was freed cannot hold
            return scores

        named = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.generate(**prompts(1, 5), logits_processor=[move], **named, **options).logits)

    assert errors(logits(), logits(disable_compile=True)).max() < 3e-5


def test_an_interrupted_replay_leaves_the_model_usable(monkeypatch):
    model, inputs = fb.convert(language_model("qwen3"), "int4_int8"), prompts(1, 5)
    _, expected = logits_of(model, inputs, 4)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chain, "run_job", interrupted)
        logits_of(model, inputs, 4)
    assert torch.equal(logits_of(model, inputs, 4)[1], expected)


def test_small_operators_have_pytorch_s_bits():
    x, count = torch.randn(3, 1, 50), torch.tensor([(1 << 60) + 1, -7])
    cases = [
        (aten.add.Tensor, (x.to(BF16), torch.randn(4, 50).to(BF16)), {}),
        (aten.mul.Tensor, (x.to(BF16), 0.22), {}),
        (aten.add.Tensor, (count, 1), {}),
        (aten._to_copy.default, (x.mT,), {"dtype": torch.float16}),
        (aten._to_copy.default, (count.int(),), {"dtype": torch.int64}),
        (aten.zeros.default, ([3, 5],), {}),
    ]
    for op, args, kwargs in cases:
        expected = op(*args, **kwargs)
        as_launch(op, args, kwargs, result := torch.full_like(expected, 99))()
        assert_same_bits(result, expected)
    for args, kwargs in [((x.to(BF16), 0.22), {}), ((x, x), {"alpha": 2}), ((x, x.to(BF16)), {}), ((count, 0.5), {})]:
        assert as_launch(aten.add.Tensor, args, kwargs, aten.add.Tensor(*args, **kwargs)) is None


def test_a_cpu_s_chunks_have_little_padding():
    for length in range(1, 700):
        sizes = decoder._chunks(length, 128, torch.device("cpu"))
        assert sum(sizes[:-1]) < length <= sum(sizes) < length + 32 and set(sizes) <= {16, 32, 64, 128}
    assert decoder._chunks(4097, 4096, torch.device("cuda")) == [4096, 16]
    assert decoder._chunks(65, 4096, torch.device("cuda")) == [128]
