"""What each of two ranks does in test_distributed.py. Each also works out for itself what one process would give."""

import argparse
import copy
import os
import runpy
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from gemm_check import assert_product
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fewbits as fb
from fewbits.nn._weight.state import gathered
from fewbits.parallel import ColwiseParallel, RowwiseParallel, sync_history

STYLES = {"column": ColwiseParallel, "row": RowwiseParallel}
PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), 2, rank)


def run(name, *args):
    torch.manual_seed(0)
    globals()[name](*args)


@cache
def mesh():
    return init_device_mesh("cpu", (2,))


def own(tensor, dim=0):
    return tensor.chunk(2, dim)[dist.get_rank()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_reordered(result, expected):
    """The same few hundred products, added in another order: some roundings of 2^-24 of the largest sum."""
    torch.testing.assert_close(whole(result), expected, rtol=0, atol=2.0**-19 * expected.abs().max().item())


def assert_same(result, expected):
    torch.testing.assert_close(whole(result), whole(expected), rtol=0, atol=0)


def assert_gradients(model, expected, check=assert_reordered):
    for parameter, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert parameter.requires_grad == other.requires_grad
        if other.requires_grad:
            check(parameter.grad, other.grad)


def mlp(recipe, trainable=True):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
    return fb.convert(model, recipe, trainable=trainable)


def batch():
    """The second rank's half is the larger, so the first rank's scales would clip it."""
    x, gradient = torch.randn(2, 256, 128)
    x[128:] *= 4
    return x, gradient


def spread(model, how, **policy):
    if how == "ddp":
        return DistributedDataParallel(model)
    if "tp" in how:
        parallelize_module(model, mesh() if how == "tp" else init_2d()["tp"], PLAN)
    for module in (model[0], model[2], model) if "fsdp" in how else ():
        fully_shard(module, mesh=mesh() if how == "fsdp" else init_2d()["dp"], mp_policy=MixedPrecisionPolicy(**policy))
    return model


@cache
def init_2d():
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))


def blocks_match_the_whole_batch(how):
    model, (x, gradient) = mlp("fp8"), batch()
    single = copy.deepcopy(model)
    single(x).backward(gradient)
    wrapped = spread(model, how)
    if "tp" in how:
        wrapped(x).backward(gradient)
    else:
        wrapped(own(x)).backward(2 * own(gradient))  # the ranks' gradients are averaged
    assert_gradients(model, single)


def tensor_scales_are_each_ranks_own(how, recipe):
    model = mlp(recipe)
    singles = [copy.deepcopy(model) for _ in range(2)]
    wrapped = spread(model, how)
    for _ in range(3):
        x, gradient = batch()
        for each in (model, *singles):
            each.zero_grad()
        for single, rows, part in zip(singles, x.chunk(2), gradient.chunk(2), strict=True):
            single(rows).backward(part)
        wrapped(own(x)).backward(own(gradient))
        for parameter, first, second in zip(*[each.parameters() for each in (model, *singles)], strict=True):
            assert_reordered(parameter.grad, (first.grad + second.grad) / 2)


def a_synced_history_matches_the_whole_batch(how):
    model = mlp("fp8_delayed")
    single = copy.deepcopy(model)
    single(batch()[0]).backward(batch()[1])
    model.load_state_dict(single.state_dict())
    wrapped = spread(model, how)
    for _ in range(2):
        x, gradient = batch()
        model.zero_grad()
        single.zero_grad()
        single(x).backward(gradient)
        wrapped(x if how == "tp" else own(x)).backward(gradient if how == "tp" else own(gradient))
        sync_history(model)
        for parameter, other in zip(model.parameters(), single.parameters(), strict=True):
            assert_reordered(parameter.grad, other.grad / (1 if how == "tp" else 2))
        for i in (0, 2):
            assert_reordered(model[i].amax_history, single[i].amax_history)


def mixed_precision_matches_a_bfloat16_model():
    model, (x, gradient) = mlp("fp8_delayed"), batch()
    single = copy.deepcopy(model).bfloat16()
    expected = single(own(x).bfloat16())
    expected.backward(own(gradient).bfloat16())
    result = spread(model, "fsdp", param_dtype=torch.bfloat16, reduce_dtype=torch.float32)(own(x))
    result.backward(own(gradient).bfloat16())
    assert_same(result, expected)
    assert result._base is None  # a write in place to a view would drop FSDP's hook
    for parameter, other in zip(model.parameters(), single.parameters(), strict=True):
        dist.all_reduce(mean := other.grad.float() / 2)
        assert_same(parameter.grad, mean)


def a_checkpoint_restores_a_model_built_on_meta(how, trainable, folder):
    recipe = "fp8_delayed" if trainable else "fp8"
    model, (x, gradient) = mlp(recipe, trainable), batch()
    x, gradient = (x, gradient) if "tp" in how else (own(x), own(gradient))
    wrapped = spread(model, how)
    if trainable:
        wrapped(x).backward(gradient)
        model.zero_grad()
        sync_history(model)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    with torch.device("meta"):
        restored, single = mlp(recipe, trainable), mlp(recipe, trainable)
    if how != "ddp":
        spread(restored, how)
    for each in (restored, single):
        state = get_model_state_dict(each.to_empty(device="cpu"))
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(each, state)
    again = spread(restored, how) if how == "ddp" else restored
    with torch.set_grad_enabled(trainable):
        # Smaller than what was recorded, so a history started afresh would give other scales.
        result, expected, alone = again(x / 3), wrapped(x / 3), single(x / 3)
    assert_same(result, expected)
    assert_reordered(alone, expected)
    if trainable:
        result.backward(gradient)
        expected.backward(gradient)
        assert_gradients(restored, model, assert_same)


def frozen_layers_stay_as_they_are(how):
    model = mlp("fp8", trainable=False)
    model[1] = nn.LayerNorm(256)  # which trains, as do the biases
    single, (x, gradient) = copy.deepcopy(model), batch()
    wrapped = spread(model, how)
    for _ in range(2):
        single(x).backward(gradient)
        wrapped(own(x)).backward(2 * own(gradient))
    assert_gradients(model, single)
    assert_same_state(model, single)


def assert_same_state(model, expected):
    for (name, part), other in zip(model.state_dict().items(), expected.state_dict().values(), strict=True):
        assert torch.equal(gathered(part).flatten().view(torch.uint8), other.flatten().view(torch.uint8)), name


def ddp_leaves_the_codes_of_16_bit_weights(recipe):
    """It sends every parameter to the other ranks as values, which in 16 bits do not lead back to their scales."""
    for model in (mlp(recipe, trainable=False).bfloat16(), fb.convert(nn.Linear(128, 64), recipe)):
        single = copy.deepcopy(model)
        DistributedDataParallel(model)
        assert_same_state(model, single)


def a_collective_writes_to_a_weight():
    torch.manual_seed(dist.get_rank())
    layer = fb.convert(nn.Linear(128, 64), "int8_weights")
    dist.broadcast(expected := layer.weight.clone(), 0)
    dist.broadcast(layer.weight, 0)
    assert_reordered(layer.weight.clone(), expected)


def fsdp_shards_frozen_weights(recipe, rows, folder):
    """No shard ends on a block, and an odd number of rows leaves one shorter."""

    def new():
        return fb.convert(nn.Sequential(nn.Linear(160, rows), nn.Tanh(), nn.Linear(rows, 200)), recipe)

    model, x = new(), torch.randn(5, 160, requires_grad=True)
    single, size = copy.deepcopy(model), model[2].weight.nbytes
    spread(model, "fsdp")
    memory = model[2].weight.to_local()._memory
    assert memory.packed.nbytes + sum(part.nbytes for part in memory.whole.values()) < 0.51 * size + 16
    assert_same(model[0].weight, single[0].weight.clone())
    for _ in range(2):
        results = [each(x) for each in (model, single)]
        assert_same(*results)
        assert_same(*[torch.autograd.grad(result.square().sum(), x)[0] for result in results])
    assert_same_state(model, single)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    with torch.device("meta"):
        restored = spread(new(), "fsdp")
    state = get_model_state_dict(restored.to_empty(device="cpu"))
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(restored, state)
    assert_same(restored(x), single(x))
    other = new()
    set_model_state_dict(restored, other.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same(restored(x), other(x))
    with pytest.raises(NotImplementedError, match="shard of a quantized weight"), torch.no_grad():
        model[0].weight.mul_(2)
    with pytest.raises(ValueError, match="layer '0' is sharded"):
        fb.revert(model)


def fsdp_takes_a_transposed_weight():
    from transformers.pytorch_utils import Conv1D

    model, x = fb.convert(Conv1D(48, 33)), torch.randn(5, 33)
    single = copy.deepcopy(model)
    assert_same(fully_shard(model, mesh=mesh())(x), single(x))
    model.reshard()
    assert_same(model.weight, single.weight.clone())
    assert_same_state(model, single)


def fsdp_shards_an_adapted_mixture(ranks):
    import peft
    from written_cases import TOKENS, small_model

    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(fb.convert(small_model("gpt_oss", torch.float32, num_local_experts=3), "nvfp4"), lora)
    single, over = copy.deepcopy(model), mesh() if ranks == 2 else init_2d()["dp"]
    for module in (model.base_model.model.model.layers[0], model):
        fully_shard(module, mesh=over)
    for each in (model, single):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_gradients(model, single)
    assert_same_state(model, single)
    assert get_model_state_dict(model).keys() == single.state_dict().keys()


def gradients_pass_through_frozen_shards():
    model, (x, gradient) = mlp("fp8", trainable=False), batch()
    single, inputs = copy.deepcopy(model), [x.clone().requires_grad_() for _ in range(2)]
    single(inputs[0]).backward(gradient)
    spread(model, "tp")(inputs[1]).backward(gradient)
    assert_reordered(inputs[1].grad, inputs[0].grad)
    assert_gradients(model, single)


def frozen(kind):
    if kind != "calibrated":
        return fb.nn.Linear.from_float(nn.Linear(256, 256), kind)
    weight = fb.quantize(torch.randn(256, 256), fb.Format("uint4", (1, 32), zero_point=True))
    scale = torch.tensor([[0.01, 0.02]])
    return fb.nn.Linear(weight, torch.randn(256), activation=fb.Calibrated("fp8_1x128", scale=scale))


@torch.no_grad()
def a_frozen_shard_is_exact(style, kind):
    layer, x = frozen(kind), torch.randn(2, 3, 256).bfloat16()
    weight, bias, to = layer.weight.qtensor, layer.bias.clone(), layer.activation
    operand = x if to is None else fb.quantize(x, to)
    parallelize_module(layer, mesh(), STYLES[style]())
    assert_same(fb.dequantize(layer.weight), own(fb.dequantize(weight), int(style == "row")))
    assert layer.weight.qtensor.data.untyped_storage().nbytes() == weight.data.nbytes // 2
    if style == "column":
        assert_product(layer(x), operand, own(fb.dequantize(weight)), own(bias))
        return
    if kind in ("fp8_row", "nvfp4"):  # the input's computed scales are each shard's own
        operand = torch.cat([fb.dequantize(fb.quantize(half, to)) for half in x.chunk(2, -1)], -1)
    result = layer(own(x, -1))
    assert result.dtype == torch.bfloat16
    assert_product(result, operand, weight, bias)  # whose bound allows for one rounding to bfloat16, and not two


def a_trainable_shard_matches(style, sequence, transposed):
    layer = nn.Linear(256, 256)
    single = fb.convert(copy.deepcopy(layer), "fp8", trainable=True)
    if transposed:  # as GPT-2's Conv1D is known
        layer.__class__ = type("Conv1D", (nn.Module,), {"__module__": "transformers.pytorch_utils"})
        layer.weight = nn.Parameter(layer.weight.detach().mT.contiguous())
    fb.convert(layer, "fp8", trainable=True)
    x, gradient = torch.randn(2, 2, 64, 256).bfloat16()
    expected = single(wide := x.float().requires_grad_())
    expected.backward(gradient.float())

    def by_token(tensor):
        return own(tensor, 1) if sequence else tensor

    def by_feature(tensor):
        return own(tensor, -1)

    layouts = {"input_layouts" if style == "column" else "output_layouts": Shard(1)} if sequence else {}
    parallelize_module(layer, mesh(), STYLES[style](**layouts))
    before, after = (by_token, by_feature) if style == "column" else (by_feature, by_token)
    result = layer(given := before(x).clone().requires_grad_())
    result.backward(after(gradient))
    # One rounding to bfloat16, of sums that differ as in `assert_reordered`. Rounded partial sums would not pass.
    for narrow, exact in ((result, after(expected)), (given.grad, before(wide.grad))):
        assert narrow.dtype == torch.bfloat16
        torch.testing.assert_close(narrow.float(), exact, rtol=2.0**-8, atol=2.0**-19 * exact.abs().max().item())
    assert_reordered(layer.weight.grad, single.weight.grad.mT if transposed else single.weight.grad)
    assert_reordered(layer.bias.grad, single.bias.grad)


def current_scales_are_each_shards_own():
    layer, (x, gradient) = nn.Linear(256, 128, bias=False), torch.randn(2, 128, 256)
    half = nn.Linear(128, 128, bias=False)
    half.weight = nn.Parameter(own(layer.weight.detach(), 1).clone())
    expected = fb.convert(half, "fp8_tensor", trainable=True)(own(x, 1))
    expected.backward(gradient[:, :128])
    dist.all_reduce(expected := expected.detach())
    result = parallelize_module(fb.convert(layer, "fp8_tensor", trainable=True), mesh(), RowwiseParallel())(own(x, 1))
    result.backward(gradient[:, :128])
    assert_same(result, expected)
    assert_same(layer.weight.grad.to_local(), half.weight.grad)


class Gated(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(256, 256, bias) for _ in range(3))

    def forward(self, x):
        return self.last(F.silu(self.first(x)) * self.second(x))


class Projections(Gated):
    def forward(self, x):
        return self.first(x), self.second(x), self.last(x)


@torch.no_grad()
def neighbours_are_sharded_apart(bias):
    gated, projections = (fb.convert(kind(bias)).eval() for kind in (Gated, Projections))
    x = torch.randn(5, 256)
    expected = Gated.forward(gated, x)
    plan = {"first": ColwiseParallel(), "second": ColwiseParallel(), "last": RowwiseParallel()}
    assert_reordered(parallelize_module(gated, mesh(), plan)(x), expected)
    expected = Projections.forward(projections, x)
    for names in (["last"], ["first", "second", "last"]):
        sharded = parallelize_module(copy.deepcopy(projections), mesh(), dict.fromkeys(names, ColwiseParallel()))
        for name, result, each in zip(plan, sharded(x), expected, strict=True):
            assert_reordered(result, own(each, 1) if name in names else each)
    for layer in projections.children():
        fully_shard(layer, mesh=mesh())
    for result, each in zip(fully_shard(projections, mesh=mesh())(x), expected, strict=True):
        assert_reordered(result, each)


@torch.no_grad()
def other_layers_and_layouts_work():
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), frozen("fp8"))
    x = torch.randn(4, 128)
    hidden = model[0](x)
    expected = model[2](hidden)
    plan = {"0": ColwiseParallel(use_local_output=False), "2": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, mesh(), plan)
    assert_reordered(model[0](x), hidden)
    assert_reordered(model[2](DTensor.from_local(own(hidden, 1), mesh(), [Shard(1)])), expected)


def blocks_compiled_one_by_one_share_a_graph(recipe, trainable):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = fb.convert(nn.Sequential(*[Gated(bias=trainable) for _ in range(3)]), recipe, trainable=trainable)
    eager, (x, gradient) = copy.deepcopy(compiled), torch.randn(2, 256, 256)
    for model in (compiled, eager):
        for block, layout in zip(model, (Replicate(), Replicate(), Shard(0)), strict=True):
            last = RowwiseParallel(output_layouts=layout)
            parallelize_module(block, mesh(), {"first": ColwiseParallel(), "second": ColwiseParallel(), "last": last})
    for block in compiled:
        block.compile(fullgraph=True, backend="aot_eager")
    for _ in range(2):  # the second step reads each layer's own history
        with torch.set_grad_enabled(trainable):
            results = [model(x.clone().requires_grad_(trainable)) for model in (compiled, eager)]
        assert_same(*results)
        for result in results if trainable else ():
            result.backward(own(gradient))
        assert_gradients(compiled, eager, assert_same)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # the last block's layout differs


def saving_frozen_shards_whole_is_refused(folder):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = fb.convert(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64)))
    parallelize_module(model.model.layers[0].mlp.up_proj, mesh(), ColwiseParallel())
    with pytest.raises(ValueError, match="tensor-parallel"):
        model.save_pretrained(folder)
    assert not any(Path(folder).iterdir())


def bad_shards_are_refused():
    def shard(layer, style, on=None):
        return parallelize_module(layer, on or mesh(), style())

    layer = fb.convert(nn.Linear(384, 384))
    for style, name in ((ColwiseParallel, "out_features"), (RowwiseParallel, "in_features")):
        with pytest.raises(ValueError, match=rf"{name} is 384 .* block of 128 .* 256 or 512\. .* fit are 3$"):
            shard(layer, style)
    assert layer.weight.shape == (384, 384) and not isinstance(layer.bias, DTensor)
    for recipe, style, block in (
        (fb.Recipe("fp8_row", "fp8_1x128"), RowwiseParallel, 128),
        (fb.Recipe("fp8_row", "fp8_row", "fp8_1x128"), ColwiseParallel, 128),
        ("mxfp8", ColwiseParallel, 32),  # the transposed weight's
    ):
        with pytest.raises(ValueError, match=f"block of {block}"):
            shard(fb.convert(nn.Linear(96, 96), recipe, trainable=True), style)
    with pytest.raises(ValueError, match="must have one"):
        shard(frozen("fp8"), ColwiseParallel, init_2d())
    with pytest.raises(ValueError, match="already sharded"):
        shard(shard(frozen("fp8"), ColwiseParallel), RowwiseParallel)
    with pytest.raises(RuntimeError, match="shape"):
        shard(frozen("fp8"), RowwiseParallel).load_state_dict(frozen("fp8").state_dict())
    with pytest.raises(ValueError, match="last axis must be 128"):
        shard(mlp("fp8")[2], RowwiseParallel)(torch.ones(1, 256))
    for style in (parallel.ColwiseParallel, parallel.RowwiseParallel):
        with pytest.raises(TypeError, match=r"fewbits\.parallel"):
            shard(frozen("fp8"), style)
        with pytest.raises(TypeError, match=r"fewbits\.parallel"):
            shard(mlp("fp8")[0], style)(torch.ones(1, 128))


def the_example_learns(how, folder):
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_distributed.py"))["train"]
    losses = train(argparse.Namespace(parallel=how, recipe="fp8", steps=6, save=folder), torch.device("cpu"))
    assert losses[-1] < 0.85 * losses[0]
    assert (Path(folder) / ".metadata").exists()
