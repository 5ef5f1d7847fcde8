"""`torch.compile(model, backend="fewbits")`."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from architectures import inputs_of, tiny
from generation_check import errors

import fewbits as fb
from fewbits._graph import Runner
from fewbits._graph.backend import backend


@pytest.fixture
def calls(monkeypatch):
    """What the fused graphs have run."""
    counts, run = Counter(), Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda self, inputs: counts.update(self.count_calls()) or run(self, inputs))
    torch.compiler.reset()
    return counts


def on(device, inputs):
    return {name: each.to(device) for name, each in inputs.items()}


def test_it_has_its_name():
    assert torch._dynamo.lookup_backend("fewbits") is backend


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", {"products[3 weights]": 1, "rotate": 2, "products[2 weights, epilogue]": 1, "normalize": 3}),
        ("bert", {"products[3 weights]": 1, "normalize[residual]": 1}),
        ("vit", {"products[3 weights]": 1, "normalize": 2}),
        ("qwen3_moe", {"experts[top-k]": 1}),
    ],
)
@torch.no_grad()
def test_models_give_their_own_results(calls, name, expected):
    """In float32 only the order of sums differs, as in `check_steps`."""
    model, inputs = fb.convert(tiny(name), "int8_weights"), inputs_of(name, torch.float32)
    assert errors(torch.compile(model, backend=backend)(**inputs)[0], model(**inputs)[0]).max() < 3e-5
    assert {key: calls[key] for key in expected} == expected, calls


@torch.no_grad()
def test_a_diffusion_transformer(calls, real_device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1, "sample_size": 8}
    model = fb.convert(diffusers.DiTTransformer2DModel(**sizes).to(real_device, torch.bfloat16).eval(), "fp8")
    inputs = on(real_device, {"timestep": torch.tensor([3, 700]), "class_labels": torch.tensor([1, 2])})
    x, exact = torch.randn(2, 4, 8, 8).to(real_device, torch.bfloat16), fb.revert(copy.deepcopy(model), torch.float32)
    ours, eager = (each(x, **inputs)[0].flatten().float() for each in (torch.compile(model, backend=backend), model))
    exact = exact.float()(x.float(), **inputs)[0].flatten()
    assert errors(ours, exact) < 1.25 * errors(eager, exact)
    assert calls["attention"] == 1 and calls["elementwise[quantized result]"] >= 1, calls


class Block(torch.nn.Module):
    """Code of a user's own, which changes tensors in place and reads them by other names."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)

    def forward(self, x):
        a, b = self.first(x), self.second(x)
        seen, before = a[..., :64], F.gelu(a) * b
        a += 1
        b *= 0.5
        heads = a.view(len(x), -1, 2, 64).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads[:, :, :3], heads, heads, is_causal=True)
        return seen * 2, before + b, attended, x.clone(), b.transpose(0, 1)


@torch.no_grad()
def test_writes_aliases_strides_and_new_shapes(calls):
    model = fb.convert(Block(), "int8_weights")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for tokens in (5, 9, 12, 5):
        x = torch.randn(2, tokens, 128)
        results = compiled(x)
        torch.testing.assert_close(results, model(x), rtol=0, atol=1e-5, check_stride=True)
        assert results[3].data_ptr() != x.data_ptr()
    assert calls


def test_gradients_and_changed_inputs_take_the_plain_graph(calls):
    layer, x = fb.convert(torch.nn.Sequential(torch.nn.Linear(128, 8)), "int8_weights"), torch.randn(2, 128)
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    for function, leaf in zip((torch.compile(layer, backend=backend), layer), leaves, strict=True):
        function(leaf).square().sum().backward()
    assert torch.equal(leaves[0].grad, leaves[1].grad)
    with torch.no_grad():
        before = x.clone()
        torch.compile(lambda x: layer(x.mul_(2)), backend=backend)(x)
    assert torch.equal(x, 2 * before) and not calls


@torch.library.custom_op("fewbits_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def _turned(x):
    return x.transpose(-1, -2).contiguous()


def _written_through_a_view(x):
    y = _turned(x) * 2
    y.view(-1)[:5] = 0
    return y


def _normalized(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


FUNCTIONS = {
    "attention of a copy": lambda x: F.scaled_dot_product_attention(*[_turned(x)[None]] * 3),
    "another's operator on a copy": lambda x: in_memory_order(_turned(x)),
    "the bits of a copy": lambda x: _turned(x).view(torch.int16) + 1,
    "a copy as complex numbers": lambda x: torch.view_as_complex(x.transpose(0, 2).contiguous()) * 2,
    "a write through a view": _written_through_a_view,
    "a comparison in place": lambda x: (x * 2).gt_(0),
    "a power in place": lambda x: (x * 2).pow_(2),
    "a transpose in place": lambda x: (x * 2).transpose_(0, 1) + 1,
    "strides of a copy": lambda x: _turned(x).as_strided((4, 3), (5, 2), 7) * 2,
    "strides of a slice": lambda x: (x * 2)[1].as_strided((4, 3), (5, 2)) * 2,
    "a conjugate": lambda x: torch.complex(x, x).conj().imag * 2,
    "the norm of a number": lambda x: (s := x.sum()) * torch.rsqrt((s * s).mean(-1, True) + 1e-6),
    "a rounding before a norm": lambda x: _normalized(x.bfloat16().float()),
    "a rounding after a norm": lambda x: _normalized(x).bfloat16().float() * x[0, 0].half().float(),
    "a rounding within a run": lambda x: (x * 3).bfloat16().float().sin() * 2 + (x + 1).half().float(),
    "a rounding after a product": lambda x: F.linear(x[0].round(), x[1] * 0 + 129.5).bfloat16().float() + 1,
    "selu": lambda x: F.selu(x * 2) + 1,
    "options": lambda x: F.softplus(F.leaky_relu(x, 0.3), 2, 1).clamp(max=0.5).add(x, alpha=3),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@torch.no_grad()
def test_passes_leave_the_meaning_of_other_code(calls, name):
    x, function = torch.randn(2, 6, 16), FUNCTIONS[name]
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
