"""Gradients through layers with frozen weights."""

from functools import partial

import pytest
import torch
from gemm_check import assert_product
from layer_cases import AFFINE, Gated
from tensors import assert_same_bits, operand, varied
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from fewbits._ops.gemm import backward

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def assert_gradients(layer, x, seed):
    """The weight is rounded to the dtype of the result, and the bias's gradient is a product with ones."""
    x = x.detach().requires_grad_()
    of_x, of_bias = torch.autograd.grad(layer(x), (x, layer.bias), seed)
    assert (of_x.dtype, of_bias.dtype) == (x.dtype, layer.bias.dtype)
    with fb.options(backend="reference"):
        assert_product(of_x, seed, fb.dequantize(layer.weight, seed.dtype).mT)
    rows = seed.reshape(seed.shape[:-1].numel(), seed.shape[-1])
    assert_product(of_bias, rows.new_ones(len(rows)), rows.mT)


def layer_of(format, columns, device, activation=None):
    weight = operand(144, columns, kind=format, device=device)
    return fb.nn.Linear(weight, nn.Parameter(varied(144, device=device)), activation=activation)


@pytest.mark.parametrize(
    ("format", "activation", "columns", "dtype"),
    [
        ("fp8_128x128", "fp8_1x128", 320, BF16),
        ("int4_1x128", None, 384, BF16),
        ("nvfp4", None, 301, F16),
        ("fp8_tensor", "fp8_tensor", 320, F32),
        ("mxfp4", "mxfp4", 320, BF16),
        ("int8_row", "int8_row", 320, BF16),
        (AFFINE.weight, AFFINE.activation, 320, BF16),
        (fb.Format("e5m2", (5, 48)), None, 400, BF16),
    ],
    ids=str,
)
def test_a_layer_has_gradients_slab_by_slab(real_device, monkeypatch, format, activation, columns, dtype):
    monkeypatch.setattr(backward, "SCRATCH", 1)
    layer, make = layer_of(format, columns, real_device, activation), partial(varied, device=real_device, dtype=dtype)
    assert_gradients(layer, make(2, 10, columns), make(2, 10, 144))


@pytest.mark.parametrize("rows", [(), (0,), (20,)], ids=str)
def test_any_rows_and_a_broadcast_gradient(device, rows):
    layer, make = layer_of("fp8_128x128", 320, device), partial(varied, device=device, dtype=BF16)
    assert_gradients(layer, make(*rows, 320), make(144).expand(*rows, 144))


def test_under_autocast_a_gradient_has_the_dtype_of_its_tensor():
    layer, make = layer_of("fp8_128x128", 320, "cpu"), partial(varied, device="cpu")
    layer.forward = torch.autocast("cpu", BF16)(layer.forward)
    assert_gradients(layer, make(20, 320), make(20, 144, dtype=BF16))


def test_scratch_is_bounded():
    weight = fb.QTensor.empty((14336, 4096), "nvfp4", device="meta")
    slabs = [slab for _, slab in backward.slabs(weight, BF16)]
    assert sum(map(len, slabs)) == 4096
    assert all(slab.untyped_storage().nbytes() <= backward.SCRATCH for slab in slabs)


def test_only_the_weight_is_saved_and_the_result_is_unchanged():
    layer, x, saved = layer_of("fp8_128x128", 320, "cpu", "fp8_1x128"), varied(20, 320, device="cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        result = layer(x.requires_grad_())
    assert saved == [layer.weight.qtensor.data.data_ptr(), layer.weight.scale.data_ptr()]
    with torch.no_grad():
        assert_same_bits(result.detach(), layer(x))


def test_a_second_derivative_and_a_changed_weight_raise():
    layer, x = layer_of("fp8_128x128", 320, "cpu"), varied(20, 320, device="cpu").requires_grad_()
    (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        (gradient + x).sum().backward()
    loss = layer(x).sum()
    layer.load_state_dict(layer_of("fp8_128x128", 320, "cpu").state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def all_gradients(function, model, x):
    results = function(x)
    loss = sum(each.square().sum() for each in (results if isinstance(results, tuple) else [results]))
    return torch.autograd.grad(loss, [each for each in (x, *model.parameters()) if each.requires_grad])


@pytest.mark.parametrize("how", ["checkpoint", "aot_eager"])
def test_checkpointing_and_compiling_change_no_bit(how):
    model = fb.convert(Gated().eval(), "fp8")
    recomputed = partial(checkpoint, model, use_reentrant=False)
    function = recomputed if how == "checkpoint" else torch.compile(model, fullgraph=True, dynamic=True, backend=how)
    for rows in (20, 3):
        x = torch.randn(rows, 160, requires_grad=True)
        for found, expected in zip(all_gradients(function, model, x), all_gradients(model, model, x), strict=True):
            assert_same_bits(found, expected)
