"""The backward passes of `gemm`, `grouped_gemm` and `moe`, against float64 autograd."""

import pytest
import torch
import torch.nn.functional as F
from tensors import varied

import fewbits as fb

BF16, F32 = torch.bfloat16, torch.float32
E, N, K = 3, 48, 32
EPILOGUES = {  # the count of accumulators, and the function of them and of two tensors
    "residual": (1, lambda acc, full, gain: acc * 0.5 + full + gain),
    "gelu": (1, lambda acc, full, gain: F.gelu(acc) * gain + full),
    "swiglu": (2, lambda gate, up, full, gain: F.silu(gate) * up * full + gain),
    "tuple": (1, lambda acc, full, gain: (acc * gain, torch.tanh(acc + full))),
}


def gradients(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    draws = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=draws).to(BF16).to(each) for each in results]
    return torch.autograd.grad(results, leaves, seeds)


def assert_gradients(function, twin, tensors, roundings=3):
    """A row's error is a few roundings of its largest element, to the dtype of x or of a float32 sum."""
    unit = 2.0**-8 if tensors[0].dtype == BF16 else 2.0**-19
    exact = gradients(twin, [each.double() for each in tensors])
    for given, found, expected in zip(tensors, gradients(function, tensors), exact, strict=True):
        assert (found.shape, found.dtype) == (given.shape, given.dtype)
        largest = expected.abs().amax(-1, keepdim=True)
        assert ((found - expected).abs() <= roundings * unit * (largest + largest.mean() * (largest > 0))).all()


def with_epilogue(multiply, twin, name, x, w, bias, gain):
    """`twin` takes x, one weight and its bias, and gives the product and which of its rows are kept."""
    count, function = EPILOGUES[name]
    full = torch.randn_like(twin(x, w, bias)[0]).to(x.dtype)

    def ours(x, full, gain, *rest):
        w, bias = (rest[:2], rest[2:]) if count == 2 else rest
        return multiply(x, w, bias=bias, epilogue=fb.fuse(function, full, gain))

    def theirs(x, full, gain, *rest):
        products = [twin(x, rest[i], rest[count + i]) for i in range(count)]
        _, kept, owners = products[0]
        results = function(*[each[0] for each in products], full, gain if owners is None else gain[owners, 0])
        return tuple(each * kept for each in (results if isinstance(results, tuple) else [results]))

    weights, biases = [w, w.flip(-1)][:count], [bias, -bias][:count]
    assert_gradients(ours, theirs, [x, full, gain, *weights, *biases])


def dense(x, w, bias):
    return x @ w.mT + (bias if x.ndim == 1 else bias[..., None, :]), 1, None


def operands(device, dtype, rows, batch):
    x, w = varied(*rows, K, device=device, dtype=dtype), varied(*batch, N, K, device=device) * K**-0.5
    return x, w.to(dtype), varied(*batch, N, device=device, dtype=dtype)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("rows", "batch"), [((), ()), ((2, 5), ()), ((), (3,)), ((5,), (3,)), ((2, 1, 5), (3,)), ((3, 5), (1,))], ids=str
)
def test_every_shape(rows, batch):
    tensors = operands("cpu", F32, rows, batch)
    assert_gradients(lambda x, w, bias: fb.gemm(x, w, bias=bias), lambda *given: dense(*given)[0], tensors)
    for name in EPILOGUES:
        with_epilogue(fb.gemm, dense, name, *tensors, torch.randn(N))


@pytest.mark.parametrize("name", ["residual", "swiglu"])
def test_dense(real_device, name):
    with_epilogue(fb.gemm, dense, name, *operands(real_device, BF16, (2, 40), ()), torch.randn(N, device=real_device))


def check_groups(device, dtype, name):
    """One group is empty, and the last rows are in none."""
    offs = torch.tensor([7, 7, 30], device=device)
    owners = torch.searchsorted(offs, torch.arange(34, device=device), right=True)
    kept, owners = (owners < E)[:, None], owners.clamp(max=E - 1)

    def twin(x, w, bias):
        return (w[owners] @ x[..., None])[..., 0] + bias[owners], kept, owners

    def ours(x, w, **options):
        return fb.grouped_gemm(torch.where(kept, x, torch.nan), w, offs, **options)

    tensors = operands(device, dtype, (34,), (E,))
    if name is None:
        assert_gradients(lambda x, w, bias: ours(x, w, bias=bias), lambda *given: twin(*given)[0] * kept, tensors)
    else:
        with_epilogue(ours, twin, name, *tensors, torch.randn(E, 1, N, device=device))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("name", [None, *EPILOGUES])
def test_offs(name):
    check_groups("cpu", F32, name)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("name", ["residual", "swiglu"])
def test_counts(name):
    counts = torch.tensor([5, 0, 2])
    kept = torch.arange(6)[:, None] < counts[:, None, None]

    def ours(x, w, **options):
        return fb.grouped_gemm(torch.where(kept, x, torch.nan), w, counts=counts, **options)

    tensors = operands("cpu", F32, (E, 6), (E,))
    with_epilogue(ours, lambda *given: (dense(*given)[0], kept, None), name, *tensors, torch.randn(E, 1, N))


def check_moe(device, dtype, wrap=lambda function: function):
    """Some choices are of no expert, and have NaN for a weight."""
    index = torch.randint(-1, E + 1, (20, 2), device=device)
    is_chosen, owners = (index >= 0) & (index < E), index.clamp(0, E - 1)
    x, gate_up, gate_up_bias = operands(device, dtype, (20,), (E,))
    down, weights = varied(E, K, N // 2, device=device, dtype=dtype), torch.rand(20, 2, device=device)

    def ours(x, gate_up, bias, down, weights):
        return fb.moe(x, gate_up, down, index, torch.where(is_chosen, weights, torch.nan), gate_up_bias=bias, limit=2.0)

    def twin(x, gate_up, bias, down, weights):
        gate, up = ((gate_up[owners] @ x[:, None, :, None])[..., 0] + bias[owners]).chunk(2, -1)
        hidden = F.silu(gate.clamp(max=2)) * up.clamp(-2, 2)
        return ((down[owners] @ hidden[..., None])[..., 0] * (weights * is_chosen)[..., None]).sum(1)

    assert_gradients(wrap(ours), twin, [x, gate_up, gate_up_bias, down, weights], roundings=6)


def test_moe(real_device):
    check_moe(real_device, BF16)


@pytest.mark.usefixtures("reference")
def test_moe_compiles():
    check_moe("cpu", F32, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))


@pytest.mark.usefixtures("reference")
def test_an_epilogue_reads_a_narrow_tensor_by_its_value():
    x, w, _ = operands("cpu", F32, (5,), ())
    gain = torch.randn(N).to(torch.float8_e4m3fn)
    epilogue = fb.fuse(lambda acc, gain: acc * gain.float(), gain)
    assert_gradients(lambda x, w: fb.gemm(x, w, epilogue=epilogue), lambda x, w: x @ w.mT * gain.double(), [x, w])


@pytest.mark.usefixtures("reference")
def test_no_rows_give_zeros():
    x, w, bias = operands("cpu", F32, (0,), (E,))
    for offs in (None, torch.zeros(E, dtype=torch.int32)):
        multiply = fb.gemm if offs is None else lambda x, w, bias, offs=offs: fb.grouped_gemm(x, w, offs, bias=bias)
        found = gradients(lambda x, w, bias, multiply=multiply: multiply(x, w, bias=bias), [x, w, bias])
        assert [each.shape for each in found] == [x.shape, w.shape, bias.shape]
        assert not any(each.any() for each in found)


@pytest.mark.usefixtures("reference")
def test_a_second_derivative_is_refused():
    x, w = torch.randn(2, K, requires_grad=True), torch.randn(N, K)
    (first,) = torch.autograd.grad(fb.gemm(x, w, epilogue=fb.fuse(F.gelu)).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        first.sum().backward()
