"""`gemm` with a batch of weights, which broadcasts as in `torch.matmul`."""

import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product
from tensors import assert_same_bits, operand, poisoned, relaid, varied

import fewbits as fb

BF16, F32 = torch.bfloat16, torch.float32
N, K = 48, 128
# The axes of x before K, and those of w before N.
BATCHES = [((3, 20), (3,)), ((20,), (3,)), ((3, 20), (1,)), ((), (3,)), ((2, 1, 20), (3,)), ((2, 3, 20), (2, 1))]


def check(x, w, bias=None, layout="contiguous"):
    shape = torch.matmul(torch.empty(x.shape, device="meta"), torch.empty(w.shape, device="meta").mT).shape
    out = relaid(poisoned(*shape, device=x.device, dtype=F32), layout)
    assert fb.gemm(x, w, bias=bias, out=out) is out
    assert_product(out, x, w, bias if bias is None or len(x.shape) == 1 else bias[..., None, :])


@pytest.mark.parametrize(("rows", "batch"), BATCHES, ids=str)
def test_batches_broadcast(device, rows, batch):
    x, w = varied(*rows, K, device=device, dtype=BF16), varied(*batch, N, K, device=device, dtype=BF16)
    check(x, w, varied(*batch, N, device=device))


@pytest.mark.parametrize("kinds", [("fp8_1x128", "fp8_128x128"), (BF16, "int4_1x128")], ids=str)
@pytest.mark.parametrize(("rows", "batch"), [BATCHES[i] for i in (1, 2, 5)], ids=str)
def test_quantized_operands(device, kinds, rows, batch):
    x, w = operand(*rows, 2 * K, kind=kinds[0], device=device), operand(*batch, N, 2 * K, kind=kinds[1], device=device)
    check(x, w)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4", "e4m3[2,16,32]", "uint4[1,32]:zero_point=True"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "stepped"])
def test_any_format_and_layout(format, layout):
    for rows, batch in [*BATCHES, ((2, 4, 1), (2, 4))]:
        x, w = relaid(varied(*rows, K, device="cpu"), layout), operand(*batch, N, K, kind=format, device="cpu")
        check(x, w, varied(N, device="cpu"), layout)


@pytest.mark.parametrize("to", ["fp8_1x128", "fp8_tensor"])
def test_an_epilogue_and_its_result_have_the_batch_axes(real_device, to):
    """Whole numbers make every sum exact."""
    x, gate, up, gain = (
        torch.randint(-2, 3, shape, device=real_device).to(BF16)
        for shape in [(2, 1, 20, K), (3, 128, K), (3, 128, K), (3, 1, 128)]
    )
    result = fb.gemm(x, (gate, up), epilogue=fb.fuse(lambda g, u, gain: F.relu(g) * u + gain, gain), to=to)
    exact = F.relu(x.double() @ gate.double().mT) * (x.double() @ up.double().mT) + gain
    with fb.options(backend="reference"):
        assert_same_bits(result, fb.quantize(exact.float(), to))


def test_empty_axes(real_device):
    for x, w in [((0, 5, 8), (1, 4, 8)), ((5, 8), (0, 4, 8)), ((2, 0, 8), (2, 4, 8)), ((2, 5, 0), (2, 4, 0))]:
        x, w = torch.ones(x, device=real_device), torch.ones(w, device=real_device)
        assert_same_bits(fb.gemm(x, w), x @ w.mT)


@pytest.mark.usefixtures("reference")
def test_one_graph_serves_every_batch():
    def function(x, w):
        return fb.dequantize(fb.gemm(x, w, to="fp8_row"))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 5):
        x, w = varied(count, 1, 7, K, device="cpu"), varied(count + 1, N, K, device="cpu")
        with torch.compiler.set_stance("default" if count == 3 else "fail_on_recompile"):
            assert_same_bits(compiled(x, w), function(x, w))
