"""`convert(calibration=...)`."""

import copy
import gc
import os
import weakref

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, inputs_of, run, tiny
from conftest import FIRST_SEED
from torch import nn
from written_cases import assert_same_layers

import fewbits as fb
from fewbits._formats import as_format
from fewbits.nn._calibration import batches, products, replay, staging
from fewbits.nn._calibration.rounding import round_with_feedback
from fewbits.nn._convert.joined import quantize_weight

pytestmark = [pytest.mark.usefixtures("reference"), pytest.mark.filterwarnings("error:calibration")]
INT4 = fb.Recipe("int4[1,32]")


def correlated(rows, columns=64):
    """From one distribution at every call, in which a few directions hold most of the power."""
    mixing = torch.randn(columns, columns, generator=torch.Generator().manual_seed(0))
    return torch.randn(rows, columns) * 0.9 ** torch.arange(columns) @ mixing / 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        # In place, so what is kept between calls must be a copy.
        return self.down(self.up(self.norm(x)).relu_()).add_(x)


class Skipping(nn.Module):
    """Its blocks are no simple chain."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(64, 64) for _ in range(4)])

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[3](self.blocks[2](self.blocks[1](first)) + first)


@torch.no_grad()
def error(model, original, x):
    return float((model(x.clone()) - original(x.clone())).norm())


def both(original, recipe, calibration, **options):
    return fb.convert(copy.deepcopy(original), recipe), fb.convert(
        copy.deepcopy(original), recipe, calibration=calibration, **options
    )


FORMATS = ["int4[1,48]", "uint4[1,32]:zero_point=True", "nvfp4", "mxfp4", "int8_row", "e4m3[16,32]", "mxfp8"]


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_is_gptq_and_a_sweep_of_descent_under_the_scales_that_it_chose(format):
    """In float64, a column at a time."""
    w, x, format = torch.randn(32, 80), correlated(512, 80) * torch.linspace(2, 1, 80), as_format(format)
    x = x / x.norm(dim=0) * torch.linspace(2, 1, 80)  # so that the columns are taken in their order
    hessian, damping, like = x.T @ x, torch.linspace(0.06, 0.03, 80), quantize_weight(w, format)
    (q,) = round_with_feedback(w[None], hessian[None], damping[None], [like], torch.float32)
    given = fb.Calibrated(format, scale=q.scale, zero_point=q.zero_point, global_scale=q.global_scale)
    values, left, damped = fb.dequantize(q).double(), w.double(), hessian.double() + damping.diag()
    root = torch.linalg.cholesky(damped.inverse(), upper=True)

    def nearest(column):
        return fb.dequantize(fb.quantize(left.float(), given))[:, column].double()

    for column in range(80):
        left -= ((left[:, column] - (rounded := nearest(column))) / root[column, column])[:, None] * root[column]
        left[:, column] = rounded
    for column in range(80):
        left[:, column] += (w - left) @ damped[column] / damped[column, column]
        left[:, column] = nearest(column)
    # A target within float32's rounding of a tie may go either way, and then the rest of its row differs.
    assert (values == left).all(1).sum() >= 29
    assert (x @ (values.float() - w).T).norm() < 0.7 * (x @ (fb.dequantize(like) - w).T).norm()


class Narrowed(nn.Module):
    """Of its first layer's 160 results, only a few sums of the first 64 matter."""

    def __init__(self):
        super().__init__()
        self.wide, self.mixing = nn.Linear(64, 160), nn.Parameter(torch.randn(64, 8))

    def forward(self, x):
        return self.wide(x)[:, :64] @ self.mixing


@pytest.mark.parametrize("recipe", [INT4, "nvfp4_weights", fb.Recipe("uint4[1,32]:zero_point=True")])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rows_make_up_for_each_other_where_only_their_sums_matter(recipe, where):
    """The inputs are uncorrelated, so feedback between columns gains nothing."""
    original = Narrowed()
    plain, calibrated = both(original, recipe, torch.randn(2048, 64).split(32), device=where)
    x = torch.randn(256, 64)
    assert error(calibrated, original, x) < 0.7 * error(plain, original, x)
    assert error(calibrated.wide, original.wide, x) < 1.3 * error(plain.wide, original.wide, x)


@pytest.mark.parametrize("recipe", [INT4, "nvfp4_weights", "mxfp4", "int8_weights"])
def test_a_plain_module_is_nearer_on_other_inputs(recipe):
    original, given = nn.Sequential(Block(), Block(), nn.Tanh(), nn.Linear(64, 32)), correlated(2048).split(512)
    before = [each.clone() for each in given]
    plain, calibrated = both(original, recipe, iter(given))
    x = correlated(256)
    assert error(calibrated, original, x) < 0.85 * error(plain, original, x)
    assert all(map(torch.equal, given, before)) and calibrated.training
    assert not any("forward" in vars(each) for each in calibrated.modules())


def sampled_architectures():
    names = list(ARCHITECTURES)
    some = {"jamba", "llama4_text", "t5", *names[FIRST_SEED % 13 :: 13]}
    return names if os.environ.get("FEWBITS_TEST_ARCHITECTURES") else some


@pytest.mark.filterwarnings("ignore:some layers stay unquantized")
@pytest.mark.parametrize("name", sorted(sampled_architectures()))
def test_any_architecture_is_nearer_on_its_batches(name):
    original = tiny(name)
    plain, calibrated = both(original, "int4_weights", [inputs_of(name, torch.float32)] * 2)
    distances = [(run(name, each) - run(name, original)).norm() for each in (plain, calibrated)]
    assert distances[1] < 0.8 * distances[0]


def test_blocks_that_are_no_chain_are_run_from_the_start():
    original = Skipping()
    with pytest.warns(UserWarning, match="do not form a simple chain"):
        plain, calibrated = both(original, INT4, correlated(2048).split(512))
    x = correlated(256)
    assert error(calibrated, original, x) < 0.7 * error(plain, original, x)


class Ending(nn.Module):
    """Its last layer's result is its own, unless it writes to that or returns more."""

    def __init__(self, way):
        super().__init__()
        self.first, self.last, self.way, self.runs = nn.Linear(64, 64), nn.Linear(64, 64), way, 0

    def forward(self, x):
        hidden = self.first(x).tanh()
        self.runs += 1
        y = self.last(hidden)
        return (y.mul_(1.05) if self.way == "writes" else y), (hidden if self.way == "more" else None)


class Ended(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.inner, self.out = Ending(way), nn.Linear(64, 64)

    def forward(self, x):
        y, more = self.inner(x)
        return self.out(y if more is None else y + more / 20)


@pytest.mark.parametrize(("way", "runs"), [("ends", 3), ("writes", 5), ("more", 5)])
def test_a_module_goes_on_from_its_last_layer_to_the_same_bits(way, runs, monkeypatch):
    original, given = Ended(way), [correlated(256)]
    model = fb.convert(copy.deepcopy(original), INT4, calibration=given)
    assert model.inner.runs == runs  # in the first pass, and then for each of two models
    monkeypatch.setattr(replay, "_KEPT_BYTES", 0)
    assert_same_layers(model, fb.convert(original, INT4, calibration=given))


def test_pytorchs_encoder_is_calibrated_in_spite_of_its_fast_path():
    original = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    plain, calibrated = both(original, INT4, [correlated(0).view(0, 32, 64), correlated(2048).view(-1, 32, 64)])
    x = correlated(256).view(-1, 32, 64)
    assert error(calibrated, original, x) < 0.8 * error(plain, original, x)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_model_that_takes_use_cache_among_other_keywords_runs_without_a_cache():
    model, caches = tiny("granitemoe", torch.bfloat16), set()
    model.register_forward_hook(lambda _, __, result: caches.add(result.past_key_values))
    fb.convert(model, INT4, calibration=[inputs_of("granitemoe", torch.bfloat16)])
    assert caches == {None}


class Hiding(nn.Module):
    """It takes no `use_cache`, so the blocks write to a cache."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens)


def test_state_that_blocks_share_keeps_no_batch_alive():
    model, caches = Hiding(tiny("llama", torch.bfloat16)), weakref.WeakSet()
    model.register_forward_hook(lambda _, __, result: caches.add(result.past_key_values))
    fb.convert(model, INT4, calibration=[torch.randint(3, 64, (1, 16))])
    gc.collect()
    assert not caches


def test_a_layer_that_runs_only_with_gradients_is_named():
    model = Block()
    model.forward = lambda x: model.down(model.up(x)) if torch.is_grad_enabled() else model.up(x)
    with pytest.warns(UserWarning) as caught:
        fb.convert(model, INT4, calibration=[correlated(64)])
    assert "no inputs for layer 'down'" in str(caught[-1].message)


def test_a_model_without_gradients_has_its_tokens_count_alike():
    original = Block()
    original.register_forward_hook(lambda _, __, y: y.detach())
    with pytest.warns(UserWarning, match="weights all tokens alike"), torch.inference_mode():
        plain, calibrated = both(original, INT4, correlated(2048).split(512))
    x = correlated(256)
    assert error(calibrated, original, x) < 0.7 * error(plain, original, x)


@pytest.mark.parametrize("mode", [torch.inference_mode(), torch.autocast("cpu")], ids=["inference", "autocast"])
def test_the_callers_mode_changes_no_bit(mode):
    original, given = nn.Sequential(Block(), Block()), [correlated(256)]
    with mode:
        inside = fb.convert(copy.deepcopy(original), INT4, calibration=given)
    assert_same_layers(inside, fb.convert(original, INT4, calibration=given))


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_tensor"])
def test_an_input_that_was_all_zeros_keeps_a_dynamic_scale(recipe):
    original, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(32, 64)
    model = fb.convert(copy.deepcopy(original), recipe, calibration=[torch.zeros(8, 64)])
    assert [type(each.activation) for each in model] == [fb.Format, fb.Calibrated]
    assert error(model[0], original[0], x) < 0.25 * original[0](x).norm()


@pytest.mark.parametrize("calibration", [None, [torch.eye(64)]])
@pytest.mark.parametrize("format", ["int4[1,32]", "uint4[1,32]:zero_point=True", "nvfp4"])
def test_every_scale_is_positive(format, calibration):
    """Some of vLLM's kernels misread negative ones."""
    layer = nn.Linear(64, 64)
    layer.weight.data[0].abs_(), layer.weight.data[1].abs_().neg_()
    assert (fb.convert(layer, fb.Recipe(format), calibration=calibration).weight.qtensor.scale.float() > 0).all()


def test_an_expert_with_few_tokens_or_none_is_no_worse():
    model = tiny("qwen3_moe").model.layers[0].mlp.experts
    x, index = correlated(1024, 128), torch.zeros(1024, 1, dtype=torch.int64)
    index[:3] = 1
    batch = {"hidden_states": x, "top_k_index": index, "top_k_weights": torch.ones(1024, 1)}
    plain, calibrated = both(model, INT4, [batch])
    ratios, x = [], correlated(1024, 128)
    for expert in range(3):
        arguments = x, torch.full_like(index, expert), batch["top_k_weights"]
        errors = [(each(*arguments) - model(*arguments)).norm() for each in (calibrated, plain)]
        ratios.append(float(errors[0].detach() / errors[1].detach()))
    assert ratios[0] < 0.6 and ratios[1] < 1 and ratios[2] == pytest.approx(1, abs=0.01)  # which differs only in ties


@pytest.mark.parametrize("x", [torch.zeros(8, 64), torch.ones(4096, 64), torch.randn(1, 64)], ids=["0", "same", "one"])
def test_a_singular_hessian_is_no_error(x):
    original = nn.Linear(64, 64, bias=False)
    plain, calibrated = both(original, INT4, [x])
    assert error(calibrated, original, x) <= error(plain, original, x)
    assert error(calibrated, original, torch.eye(64)) < 1.2 * error(plain, original, torch.eye(64))


def test_padding_counts_for_nothing():
    tokens, mask = torch.randint(3, 64, (2, 16)), (torch.arange(16) < torch.tensor([[16], [6]])).long()
    first, second = (
        fb.convert(
            tiny("llama"), INT4, calibration=[{"input_ids": tokens.where(mask > 0, pad), "attention_mask": mask}]
        )
        for pad in (0, 9)
    )
    assert_same_layers(first, second)


@pytest.mark.parametrize(("name", "recipe"), [("llama", "nvfp4"), ("mixtral", "fp8_tensor")])
def test_static_scales_are_shared_and_leave_room(name, recipe):
    model, seen = tiny(name), []
    attention = model.model.layers[0].self_attn
    with attention.q_proj.register_forward_pre_hook(lambda _, x: seen.append(float(x[0].abs().max()))):
        run(name, model)
    fb.convert(model, recipe, calibration=[inputs_of(name, torch.float32)])
    part, reach = ("global_scale", 6 * 448) if recipe == "nvfp4" else ("scale", 448)
    (scale,) = {float(getattr(each.activation, part)) for each in attention.children()}
    assert 2 * seen[0] <= scale * reach < 8 * seen[0]
    inputs = [each._input(key) for each in model.modules() for key in getattr(each, "_inputs", ())]
    assert len(inputs) > 5 and all(isinstance(each, fb.Calibrated) for each in inputs)
    (again := fb.convert(tiny(name), recipe)).load_state_dict(model.state_dict())
    assert_same_layers(model, again)


def test_the_same_seed_gives_the_same_bits_and_keeps_the_random_state(monkeypatch):
    monkeypatch.setitem(batches.TOKENS, "cpu", 64)
    monkeypatch.setattr(batches, "WINDOW", 16)
    models, state = [tiny("smollm2") for _ in range(3)], torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        fb.convert(model, INT4, calibration="sampled", seed=seed, head="int8_row")
    assert torch.equal(torch.get_rng_state(), state) and models[0].lm_head.weight is models[0].model.embed_tokens.weight
    assert_same_layers(*models[:2])
    assert not torch.equal(run("smollm2", models[0]), run("smollm2", models[2]))


def test_an_offloaded_model_is_calibrated_two_blocks_at_a_time(tmp_path, monkeypatch):
    kind, settings = ARCHITECTURES["llama"]
    monkeypatch.setitem(ARCHITECTURES, "llama", (kind, settings | {"num_hidden_layers": 3, "intermediate_size": 64}))
    tiny("llama").save_pretrained(tmp_path / "source")
    places = {"model.layers": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "source", device_map=places, offload_folder=tmp_path / "offload"
    )
    loaded, load = [], staging.Stage.load

    def counting(stage, name):
        load(stage, name)
        loaded.append(sum(not each.mlp.up_proj.weight.is_meta for each in model.model.layers))

    monkeypatch.setattr(staging.Stage, "load", counting)
    given = [inputs_of("llama", torch.float32)]
    fb.convert(model, "int4_weights", calibration=given)
    assert max(loaded) == 2
    assert torch.equal(run("llama", model), run("llama", fb.convert(tiny("llama"), "int4_weights", calibration=given)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [torch.ones(0, 64)]}, "batches are empty"),
        ({"calibration": "some text"}, "calibration is a str; it must be 'sampled', or an iterable"),
        ({"calibration": torch.ones(4, 64)}, "calibration is a Tensor"),
        ({"calibration": ["some text"]}, "calibration batch 0 is a str"),
        ({"calibration": "sampled"}, "a Sequential is no causal language model"),
        ({"calibration": [torch.ones(4, 64), torch.ones(4, 63)]}, "the model refuses calibration batch 1: .*63"),
        ({"calibration": [{"tokens": torch.ones(4, 64)}]}, "the model refuses calibration batch 0: .*tokens"),
        ({"calibration": [torch.ones(4, 64), torch.full((4, 64), torch.nan)]}, "batch 1, .* layer '0.up' holds NaN"),
        ({"calibration": [torch.ones(4, 64)], "trainable": True}, "it must be None with trainable=True"),
        ({"calibration": [torch.ones(4, 64)], "seed": -1}, "seed is -1"),
        ({"seed": 1}, "must come with calibration"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    model = nn.Sequential(Block(), Block()).bfloat16()
    before = [(type(each), set(vars(each)), [*map(id, each.parameters())]) for each in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        fb.convert(model, INT4, **options)
    assert before == [(type(each), set(vars(each)), [*map(id, each.parameters())]) for each in model.modules()]


def test_a_cpus_products_are_those_of_the_layer():
    layer, x, gradient = nn.Linear(40, 24), torch.randn(2, 9, 40, requires_grad=True), torch.randn(2, 9, 24)
    with fb.options(backend="cpu"):
        ours, theirs = products.linear(layer, None, x), layer(x)
        gradients = [torch.autograd.grad(each, x, gradient)[0] for each in (ours, theirs)]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_experts_too_large_for_f16_scales_change_nothing(name):
    model = tiny("mixtral")
    getattr(model.model.layers[-1].mlp.experts, name).data[-1, -1, -1] = 1e6
    with pytest.raises(ValueError, match=f"{name} of .* scales end at 65504"):
        fb.convert(model, "int4_int8")
    assert not any(isinstance(each, fb.nn.Linear | fb.nn.Experts) for each in model.modules())
