"""The backward passes of `glu`, the norms and `softmax`, against float64 autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import ACTIVATIONS
from tensors import OperatorCalls, assert_same_bits, varied
from torch.utils.checkpoint import checkpoint

import fewbits as fb

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
UNIT = 2.0**-24


@pytest.fixture(autouse=True)
def new_tensors_hold_nan(monkeypatch):
    def poisoned(*args, **kwargs):
        result = empty(*args, **kwargs)
        return result.fill_(torch.nan) if result.dtype in (BF16, F16, F32) else result

    empty = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", poisoned)


def gradients(function, inputs, seeds):
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    found = iter(torch.autograd.grad(function(*leaves), [x for x in leaves if x is not None], seeds))
    return [x if x is None else next(found) for x in leaves]


def assert_gradients(function, twin, inputs, seeds, errors):
    """Each is within its error in float32, and then half a unit in its own last place."""
    exact = gradients(twin, [x if x is None else x.double() for x in inputs], [seed.double() for seed in seeds])
    for x, result, expected, error in zip(inputs, gradients(function, inputs, seeds), exact, errors, strict=True):
        if x is not None:
            info = torch.finfo(x.dtype)
            bound = error + (expected.abs() + error + info.smallest_normal) * info.eps / 2
            assert (result.dtype, result.shape) == (x.dtype, x.shape)
            assert ((result.double() - expected).abs() <= bound).all()


def glu_twin(gate, up, activation="silu", limit=None, alpha=1.0, up_offset=0.0):
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (ACTIVATIONS[activation](gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)) * (up + up_offset)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"activation": name}, F32) for name in ACTIVATIONS]
    + [({"limit": 2.0, "alpha": 1.702, "up_offset": 1.0}, BF16), ({"activation": "gelu", "limit": 2.0}, F16)],
    ids=str,
)
def test_glu(device, options, dtype):
    """An activation is good to 1.5e-6 of itself. A slope has two such terms, each below 1."""
    both, seed = 3 * varied(6, 2 * 77, device=device, dtype=dtype), varied(6, 77, device=device, dtype=dtype)
    both[0, :8] = both[1, 77:85] = torch.tensor([0, -0.0, 2, -2, 14, -14, 100, -100])
    gate, up = both.chunk(2, -1)
    size = 3e-6 * seed.double().abs()
    errors = size * (up.double().abs() + options.get("up_offset", 0)), size * gate.double().abs().clamp(min=1)
    assert_gradients(partial(fb.glu, **options), partial(glu_twin, **options), (gate, up), [seed], errors)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_glu_has_slopes_far_out_and_passes_nan_on(activation):
    gate, seed = torch.tensor([1e30, -1e30, torch.nan, 1, 1]), torch.tensor([1, 1, 1, torch.nan, torch.inf])
    found, _ = gradients(partial(fb.glu, activation=activation), (gate, torch.ones(5)), [seed])
    assert found[:2].tolist() == [activation != "sigmoid", 0]
    assert found[2:4].isnan().all() and found[4] == torch.inf


def norm(name, x, residual, weight, bias):
    return getattr(fb, name)(x, weight, *([bias] if name == "layer_norm" else []), eps=1e-3, residual=residual)


def norm_twin(name, x, residual, weight, bias):
    total = x if residual is None else x + residual
    result = getattr(F, name)(total, x.shape[-1:], weight, *([bias] if name == "layer_norm" else []), eps=1e-3)
    return result if residual is None else (result, total)


@pytest.mark.parametrize(
    ("name", "shape", "dtypes"),
    [
        ("rms_norm", (2, 5, 200), (BF16, None, BF16, None)),
        ("rms_norm", (7, 1024), (F32, F32, None, None)),
        ("layer_norm", (2, 5, 200), (F16, F32, F32, F16)),
        ("layer_norm", (33,), (F32, None, None, F32)),
    ],
    ids=str,
)
def test_norm(device, name, shape, dtypes):
    """About 10 roundings and two sums in a row, each of about 10 more, relative to the largest terms in the row."""
    shapes = shape, shape, shape[-1:], shape[-1:]
    inputs = [dtype and varied(*each, device=device, dtype=dtype) for each, dtype in zip(shapes, dtypes, strict=True)]
    seeds = [varied(*shape, device=device, dtype=dtype) for dtype in dtypes[:2] if dtype]
    x, residual, weight, _ = (each if each is None else each.double() for each in inputs)
    total, seed = x if residual is None else x + residual, seeds[0].double().abs()
    largest = (seed if weight is None else seed * weight.abs()).amax(-1, keepdim=True)
    of_x = 32 * UNIT * (largest / total.std(-1, keepdim=True) + (0 if residual is None else seeds[1].abs()))
    terms = seed * (1 + norm_twin(name, total, None, None, None).abs())
    of_row = 32 * UNIT * terms.reshape(-1, shape[-1]).sum(0)
    assert_gradients(partial(norm, name), partial(norm_twin, name), inputs, seeds, (of_x, of_x, of_row, of_row))


@pytest.mark.parametrize(("shape", "dim", "dtype"), [((5, 300), -1, BF16), ((3, 20, 8), 1, F32)], ids=str)
def test_softmax(device, shape, dim, dtype):
    """docs/reductions.md bounds a probability's relative error by 160 units here. It enters twice."""
    x, seed = (varied(*shape, device=device, dtype=dtype) for _ in range(2))
    x[..., 1, 1] = -torch.inf
    y, size = x.double().softmax(dim), seed.double().abs()
    error = 320 * UNIT * y * (size + (y * size).sum(dim, keepdim=True))
    assert_gradients(partial(fb.softmax, dim=dim), partial(torch.softmax, dim=dim), [x], [seed], [error])


def block(x, residual, weight, bias):
    y, total = fb.layer_norm(x, weight, bias, residual=residual, to=BF16)
    hidden = fb.glu(y, fb.rms_norm(total, weight), activation="gelu_tanh", limit=3.0)
    return fb.softmax(hidden, 0, to=F32)


def block_inputs(rows, device="cpu"):
    return [varied(*shape, device=device) for shape in [(rows, 48), (rows, 48), (48,), (48,)]]


def under_autocast(*inputs):
    with torch.autocast("cpu", BF16):
        return block(*inputs)


@pytest.mark.parametrize("how", ["autocast", "checkpoint", "reentrant", "inductor"])
def test_pytorch_changes_no_bit_and_accumulates(how):
    function = {
        "autocast": under_autocast,
        "checkpoint": partial(checkpoint, block, use_reentrant=False),
        "reentrant": partial(checkpoint, block, use_reentrant=True),
    }.get(how) or torch.compile(block, fullgraph=True, dynamic=True, backend=how)
    for rows in (3, 17):
        inputs, seed = block_inputs(rows), varied(rows, 48, device="cpu")
        leaves = [x.clone().requires_grad_() for x in inputs]
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            for _ in range(2):
                function(*leaves).backward(seed)
        for leaf, once in zip(leaves, gradients(block, inputs, [seed]), strict=True):
            assert_same_bits(leaf.grad, 2 * once)


@pytest.mark.parametrize("place", range(4))
def test_one_gradient_alone_is_the_same(place):
    inputs, seed = block_inputs(3), varied(3, 48, device="cpu")
    expected = gradients(block, inputs, [seed])[place]
    inputs[place].requires_grad_()
    assert_same_bits(torch.autograd.grad(block(*inputs), inputs[place], seed)[0], expected)


def test_no_rows_give_zeros_and_no_axes_are_one():
    x, residual, weight, bias = gradients(block, block_inputs(0), [torch.ones(0, 48)])
    assert x.shape == residual.shape == (0, 48)
    assert weight.tolist() == bias.tolist() == [0] * 48
    one = torch.tensor(1.0)
    assert gradients(fb.softmax, [one], [one]) == [0]
    assert gradients(partial(fb.glu, activation="relu"), [one, 3 * one], [one]) == [3, 1]


def test_the_backward_pass_has_the_options_of_the_forward_one():
    leaves = [x.requires_grad_() for x in block_inputs(3)]
    with fb.options(backend="reference"):
        loss = block(*leaves).sum()
    with OperatorCalls() as calls:
        loss.backward()
    assert {arguments[-1] for _, arguments in calls} == {"backend=reference "}


def test_a_changed_input_is_noticed():
    leaf, up = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = fb.glu(leaf, up).sum()
    up.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


OPERATIONS = {
    "glu": lambda x, **options: fb.glu(x, x, **options),
    "rms_norm": lambda x, **options: fb.rms_norm(x, None, **options),
    "layer_norm": lambda x, **options: fb.layer_norm(x, None, **options),
    "softmax": fb.softmax,
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("case", ["format", "out", "QTensor", "fuse", "twice"])
def test_other_calls_raise_rather_than_drop_a_gradient(name, case):
    leaf, operation = torch.randn(2, 32, requires_grad=True), OPERATIONS[name]
    result = {
        "format": lambda: fb.dequantize(operation(leaf, to="fp8_row")),
        "out": lambda: operation(leaf, out=torch.empty(2, 32)),
        "QTensor": lambda: operation(fb.QTensor(torch.ones(2, 32, dtype=torch.int8), leaf[:, :1], "int8_row")),
        "fuse": lambda: operation(fb.fuse(lambda x: x * 2, leaf)),
        "twice": lambda: torch.autograd.grad(operation(leaf).sum(), leaf, create_graph=True)[0],
    }[case]()
    message = {"twice": "no second derivatives", "format": "has no backward pass"}.get(case, f"{name} has no .* unless")
    with pytest.raises(NotImplementedError, match=message):
        (result + leaf).sum().backward()


@pytest.mark.parametrize("name", ["reduce", "attention"])
def test_other_operations_raise_rather_than_drop_a_gradient(name):
    leaf = torch.randn(1, 1, 2, 32, requires_grad=True)
    others = {"reduce": ("sum",), "attention": (leaf, leaf)}[name]
    with fb.options(backend="reference"), pytest.raises(NotImplementedError, match=f"{name} has no backward pass"):
        (getattr(fb, name)(leaf, *others).sum() + leaf.sum()).backward()
