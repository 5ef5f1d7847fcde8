"""`rope` against float64, and against transformers' own."""

import pytest
import torch
from elementwise_check import assert_near
from tensors import assert_same_bits, poisoned, relaid, varied
from torch.fx.experimental.proxy_tensor import make_fx

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
both_widths = pytest.mark.parametrize("share", [1, 2], ids=["full", "half"])


def terms(x, cos, sin, interleaved):
    size, place = x.shape[-1], torch.arange(x.shape[-1], device=x.device)
    pair, is_first = (place // 2, place % 2 == 0) if interleaved else (place % (size // 2), place < size // 2)
    partner = place + torch.where(is_first, 1, -1) * (1 if interleaved else size // 2)
    cos, sin = (each if each.shape[-1] == size else each[..., pair] for each in (cos, sin))
    return x.double() * cos.double(), torch.where(is_first, -1, 1) * x.double()[..., partner] * sin.double()


def assert_rotated(result, x, cos, sin, interleaved=False):
    straight, turned = terms(x, cos, sin, interleaved)
    assert_near(result, straight + turned, straight.abs() + turned.abs())


def tables(*shape, device="cpu", dtype=torch.float32):
    """No two elements are alike, so that each must be read from its own place."""
    angles = 7 * torch.rand(shape, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


@both_pairings
@both_widths
@pytest.mark.parametrize(
    ("shape", "leading", "dtype"),
    [((2, 3, 37, 128), (2, 1, 37), torch.bfloat16), ((5, 3, 22), (5, 1), torch.float16), ((2,), (), torch.float32)],
    ids=str,
)
def test_values(device, shape, leading, dtype, share, interleaved):
    x = varied(*shape, device=device, dtype=dtype)
    cos, sin = tables(*leading, shape[-1] // share, device=device, dtype=dtype if share == 1 else torch.float32)
    out = poisoned(*shape, device=device, dtype=dtype)
    assert fb.rope(x, cos, sin, interleaved=interleaved, out=out) is out
    assert_rotated(out, x, cos, sin, interleaved)


@both_pairings
def test_any_strides(device, interleaved):
    x, (cos, sin) = relaid(varied(9, 24, device=device), "transposed"), tables(9, 49, device=device)
    cos, sin, wide = cos[:, 1::2], sin[:1, 3:27].expand(9, -1), torch.full((9, 50), 7.0, device=device)
    fb.rope(x, cos, sin, interleaved=interleaved, out=wide[:, 1:49:2])
    assert_rotated(wide[:, 1:49:2], x, cos, sin, interleaved)
    assert (wide[:, ::2] == 7).all() and (wide[:, 49] == 7).all()


def test_it_has_the_bits_of_transformers_in_float32(device):
    from transformers.models.llama import modeling_llama as llama

    rotary = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=256, num_attention_heads=4))
    q = varied(2, 7, 4, 64, device=device).transpose(1, 2)
    cos, sin = (each.to(device) for each in rotary(q.cpu(), torch.randint(2000, (2, 7))))
    expected = llama.apply_rotary_pos_emb(q, q, cos, sin)[0].contiguous()
    assert_same_bits(fb.rope(q, cos[:, None], sin[:, None]), expected)
    assert_same_bits(fb.rope(q, cos[:, None, :, :32], sin[:, None, :, :32]), expected)


@both_pairings
def test_a_partial_rotation_in_place(device, interleaved):
    q, (cos, sin) = varied(4, 9, 64, device=device), tables(9, 16, device=device)
    before = q.clone()
    fb.rope(q[..., :16], cos, sin, interleaved=interleaved, out=q[..., :16])
    assert_rotated(q[..., :16], before[..., :16], cos, sin, interleaved)
    assert torch.equal(q[..., 16:], before[..., 16:])


@pytest.mark.parametrize("to", ["fp8_row", "fp8_tensor", "mxfp4", "nvfp4"])
def test_it_quantizes_its_unrounded_result(device, to):
    x, (cos, sin) = varied(3, 9, 96, device=device, dtype=torch.bfloat16), tables(9, 48, device=device)
    expected = _reference.quantize(fb.rope(x, cos, sin, to=torch.float32).cpu(), as_format(to))
    assert_same_bits(fb.rope(x, cos, sin, to=to), expected)
    assert_same_bits(fb.rope(x, cos, sin, out=fb.QTensor.empty(x.shape, to, device=device)), expected)


def test_calibrated_results(device):
    x, (cos, sin) = varied(9, 32, device=device), tables(32, device=device)
    for scale in (0.25, torch.tensor(0.25, device=device)):
        to = fb.Calibrated("fp8_tensor", scale=scale)
        assert_same_bits(fb.rope(x, cos, sin, to=to), fb.quantize(fb.rope(x, cos, sin), to))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
@pytest.mark.parametrize("to", [None, "fp8_tensor"])
def test_empty(device, shape, to):
    x = torch.empty(shape, device=device)
    assert_same_bits(fb.rope(x, x, x, to=to), fb.quantize(x, to) if to else x)


def test_the_reference_backend(reference):
    x, (cos, sin) = varied(3, 5, 12, device="cpu"), tables(5, 12)
    assert_rotated(fb.rope(x, cos, sin), x, cos, sin)


@both_pairings
@both_widths
def test_gradients(device, share, interleaved):
    leaves = [
        each.requires_grad_() for each in (varied(2, 5, 16, device=device), *tables(5, 16 // share, device=device))
    ]
    gradient = varied(2, 5, 16, device=device)
    found = torch.autograd.grad(fb.rope(*leaves, interleaved=interleaved), leaves, gradient)
    exact = [each.detach().double().requires_grad_() for each in leaves]
    expected = torch.autograd.grad(sum(terms(*exact, interleaved)), exact, gradient.double())
    positive = [each.detach().abs().requires_grad_() for each in exact]
    sizes = torch.autograd.grad(sum(map(abs, terms(*positive, interleaved))), positive, gradient.double().abs())
    for each in zip(found, expected, sizes, strict=True):
        assert_near(*each)


def test_compiled(real_device):
    def block(x, cos, sin):
        partly = x.detach().clone()
        fb.rope(partly[..., :8], cos, sin, out=partly[..., :8])
        return fb.rope(x, cos, sin, interleaved=True), partly, fb.rope(x.detach(), cos, sin, to="fp8_row").data

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        x, angles = varied(3, tokens, 16, device=real_device).requires_grad_(), tables(tokens, 8, device=real_device)
        results = [function(x, *angles) for function in (compiled, block)]
        for ours, eager in zip(*[(*each, *torch.autograd.grad(each[0], x, x)) for each in results], strict=True):
            assert_same_bits(ours.detach(), eager.detach())


def test_traced_in_place():
    x, angles = varied(5, 16, device="cpu"), tables(5, 8)
    traced = make_fx(lambda x, cos, sin: fb.rope(x, cos, sin, out=x), tracing_mode="symbolic")(x, *angles)
    expected = fb.rope(x, *angles)
    traced(x, *angles)
    assert_same_bits(x, expected)


def test_explaining_writes_nothing(device):
    x, (cos, sin) = varied(5, 16, device=device), tables(5, 8, device=device)
    before = x.clone()
    assert "+" not in fb.explain(fb.rope, x, cos, sin, out=x).kernel and torch.equal(x, before)
    assert fb.explain(fb.rope, x, cos, sin, to="fp8_row").workspace == x.nbytes


def test_meta_tensors():
    x = torch.empty(4, 8, device="meta")
    assert fb.rope(x, x, x, to=torch.float16).dtype == torch.float16 and fb.rope(x, x[0] + 1, x[0] + 1, out=x) is x


X, TABLE = torch.zeros(2, 3, 5, 16), torch.zeros(5, 16)


@pytest.mark.parametrize(
    ("error", "message", "changed"),
    [
        (ValueError, "last axis of even size", {"x": X[..., :15]}),
        (ValueError, "last axis of even size", {"x": X[0, 0, 0, 0]}),
        (ValueError, "pass a slice of x", {"cos": TABLE[:, :4]}),
        (ValueError, "pass a slice of x", {"cos": TABLE[:, :1]}),
        (ValueError, "an axis for the heads", {"cos": torch.zeros(2, 5, 16)}),
        (ValueError, "sin has shape", {"sin": TABLE[:, :8]}),
        (ValueError, "sin is on meta", {"sin": TABLE.to("meta")}),
        (ValueError, "out has shape", {"out": torch.zeros(5, 16)}),
        (ValueError, "out overlaps x", {"x": X[..., :4, :], "cos": TABLE[0], "sin": TABLE[0], "out": X[..., 1:, :]}),
        (TypeError, "the dtype of cos", {"cos": TABLE.double()}),
        (TypeError, "x is a QTensor", {"x": fb.QTensor.empty(X.shape, "fp8_row")}),
        (TypeError, "interleaved is 1", {"interleaved": 1}),
    ],
)
def test_errors(error, message, changed):
    with pytest.raises(error, match=message):
        fb.rope(**{"x": X, "cos": TABLE, "sin": TABLE} | changed)
