"""A layer whose groups are scattered is, to everything that reads it, the float layer with those weights."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product

import fewbits as fb
from fewbits.nn._transformed import Transform, adopt_transformed


def scattered(device="cpu"):
    """The layer, and the matrix that it stands for."""
    layer, order = torch.nn.Linear(128, 48, device=device), torch.randperm(128, device=device)
    q = fb.quantize(layer.weight.detach(), "int4[1,32]:zero_point=True")
    adopt_transformed(layer, q, None, Transform(order))
    return layer, fb.dequantize(q)[:, order.argsort()]


def test_its_result_and_its_gradient(real_device):
    layer, weight = scattered(real_device)
    x, gradient = (
        torch.randn(2, 3, 128, device=real_device, requires_grad=True),
        torch.randn(2, 3, 48, device=real_device),
    )
    (y := layer(x)).backward(gradient)
    assert_product(y.detach(), x.detach(), weight, layer.bias.detach())
    assert_product(x.grad, gradient, weight.mT)
    with pytest.raises(ValueError, match="input has shape"):
        layer(x.repeat(1, 1, 2))


@torch.no_grad()
def test_it_compiles_whole(reference):
    layer, x = scattered()[0], torch.randn(3, 128)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def test_its_weight_reads_in_the_inputs_order_and_cannot_be_written(reference):
    (layer, weight), x = scattered(), torch.randn(3, 128)
    assert torch.equal(layer.weight, weight) and torch.equal(layer.weight.T[3:, 1], weight.T[3:, 1])
    assert torch.equal(F.linear(x, layer.weight), F.linear(x, weight))
    for write in (lambda w: w.data.add_(1), lambda w: w[0].zero_(), lambda w: setattr(w, "data", weight)):
        with pytest.raises(NotImplementedError, match="revert"):
            write(layer.weight)
    with pytest.raises(ValueError, match="no QTensor"):
        layer.weight.qtensor  # noqa: B018


@torch.no_grad()
def test_it_is_copied_cast_adapted_and_reverted(reference):
    (layer, weight), x = scattered(), torch.randn(3, 128)
    (other := scattered()[0]).load_state_dict(layer.state_dict())
    for twin in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))
    assert torch.equal(other.bfloat16().weight, weight.bfloat16())
    adapted = peft.get_peft_model(torch.nn.Sequential(copy.deepcopy(layer)), peft.LoraConfig(target_modules=["0"]))
    assert torch.equal(adapted(x), layer(x))
    with pytest.raises(NotImplementedError, match="revert"):
        adapted.merge_and_unload()
    assert type(fb.revert(layer)) is torch.nn.Linear and list(layer.state_dict()) == ["weight", "bias"]
    assert torch.equal(layer.weight, weight)
