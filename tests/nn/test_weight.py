"""A `Weight` is read as its values, and a write quantizes it again. Each check is against the plain tensor."""

import copy
import io
import pickle

import numpy
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from gemm_check import assert_product
from layer_cases import AFFINE, mlp, searched
from tensors import OperatorCalls, assert_same_bits, varied
from torch import nn
from torch.nn.utils import parametrize, prune

import fewbits as fb

FORMATS = ["fp8_128x128", "fp8_tensor", "int8_row", "mxfp4", "nvfp4", AFFINE.weight]
MODES = [torch.enable_grad, torch.inference_mode]


def new(format="fp8_128x128", dtype=torch.float32, device="cpu", shape=(160, 96)):
    """A weight, and its values."""
    q = fb.quantize(varied(*shape, device=device), format)
    return fb.nn.Weight(q, dtype=dtype), fb.dequantize(q, dtype)


class Own(nn.Module):
    def __init__(self, format="nvfp4"):
        super().__init__()
        self.table = new(format)[0]

    def forward(self, x):
        return F.linear(x, self.table) + fb.gemm(x, self.table)


READS = {
    "itself": lambda w: w,
    "data": lambda w: w.data,
    "cast": lambda w: w.data.double(),
    "arithmetic": lambda w: 2 * w + w.detach(),
    "reduction": lambda w: w.norm(dim=1),
    "transposed": lambda w: w.T.contiguous(),
    "rows": lambda w: w[128:],
    "rows inside a block": lambda w: w[3:77:2, 5],
    "element": lambda w: torch.tensor(w[3, 4].item()),
    "chunk": lambda w: torch.stack(w.chunk(2)),
    "reshape": lambda w: w.T.reshape(4, -1).unsqueeze(0).expand(2, -1, -1),
    "embedding": lambda w: F.embedding(torch.tensor([7, 0], device=w.device), w),
    "on the left": lambda w: w @ torch.ones(96, 3, dtype=w.dtype, device=w.device),
    "list": lambda w: torch.tensor(w.tolist()),
    "array": lambda w: torch.tensor(numpy.asarray(w.float().cpu())),
    "like": lambda w: torch.zeros_like(w).add_(0.001) + w.new_zeros(96).add_(0.001),
    "a clone is exact": lambda w: w.clone().add_(0.001),
    "a cast is exact": lambda w: w.double().add_(0.001),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("format", "dtype"), [("fp8_128x128", torch.bfloat16), ("nvfp4", torch.float32)])
def test_a_read_gives_the_values(real_device, format, dtype, read, mode):
    weight, values = new(format, dtype, real_device)
    with mode():
        found, expected = READS[read](weight), READS[read](values)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(found, expected)
    assert torch.equal(weight, values)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_it_is_a_frozen_parameter_that_shares_its_qtensor(format):
    q = fb.quantize(varied(48, 97, device="cpu"), format)
    weight = fb.nn.Weight(q)
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad
    assert (weight.shape, weight.numel(), weight.dtype, weight.nbytes) == (q.shape, 48 * 97, torch.float32, q.nbytes)
    assert weight.qtensor.data.data_ptr() == q.data.data_ptr() and weight.format == q.format
    for part in ("scale", "zero_point", "global_scale"):
        assert_same_bits(getattr(weight, part), getattr(q, part))
    assert weight.data_ptr() == weight.data.data_ptr() not in (q.data.data_ptr(), copy.deepcopy(weight).data_ptr())


WRITES = {
    "copy": lambda w, v: w.copy_(v),
    "copy to data": lambda w, v: w.data.copy_(v),
    "add": lambda w, v: w.detach().add_(v, alpha=2),
    "augmented": lambda w, v: setattr(w, "data", w.data.sub_(v)),
    "new data": lambda w, v: setattr(w, "data", v.clone()),
    "row": lambda w, v: w.__setitem__(3, 40.0),
    "mask": lambda w, v: w.data.__setitem__(v > 0, 0.0),
    "view of a view": lambda w, v: w.T[4:9].view(5, 2, 80)[:, 1].mul_(-9),
    "flat": lambda w, v: w.view(-1)[100:900].zero_(),
    "itself": lambda w, v: w[:80].add_(w[80:]),
    "out": lambda w, v: torch.mul(v, 3, out=w),
    "foreach": lambda w, v: torch._foreach_mul_([w[:80], w[80:]], [2.0, 3.0]),
    "init": lambda w, v: nn.init.normal_(w, generator=torch.Generator(w.device).manual_seed(1)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("format", ["fp8_128x128", AFFINE.weight], ids=str)
def test_a_write_quantizes_the_new_values(real_device, format, write, mode):
    (weight, values), other = new(format, device=real_device), varied(160, 96, device=real_device)
    with mode():
        for each in (weight, values):
            WRITES[write](each, other)
    assert isinstance(weight, fb.nn.Weight) and isinstance(weight, nn.Parameter)
    assert_same_bits(weight, searched(values, format))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_values_that_come_back_keep_their_codes(format):
    weight = new(format, torch.bfloat16)[0]
    before = copy.deepcopy(weight)
    weight.data.copy_(weight.clone()).mul_(1)
    weight.data = weight.data.float()
    assert weight.dtype == torch.float32
    assert_same_bits(weight, before)
    assert_same_bits(new(format)[0].copy_(weight), before)


def test_a_write_before_the_backward_pass_is_an_error():
    stacks = (fb.quantize(torch.randn(2, *shape), "fp8_row") for shape in ((64, 32), (32, 32)))
    layer, experts, x = fb.convert(nn.Linear(32, 8)), fb.nn.Experts(*stacks), torch.randn(3, 32, requires_grad=True)
    results = layer(x), experts(x, torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
    for weight, result in zip((layer.weight, experts.down_proj), results, strict=True):
        weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_a_write_inside_a_compiled_function_takes_effect():
    torch.compiler.reset()
    layer, x = fb.convert(nn.Linear(32, 8, bias=False)), torch.randn(3, 32)
    expected = 2 * layer(x)
    assert torch.equal(torch.compile(lambda: (layer.weight.mul_(2), layer(x))[1], backend="aot_eager")(), expected)


def test_new_data_leaves_the_old_as_it_was():
    weight, values = new()
    old, weight.data = weight.data, 2 * values
    assert torch.equal(old, values) and torch.equal(weight, 2 * values)


def test_a_copy_takes_as_many_global_scales_as_there_are():
    weight, joined = new("nvfp4")[0], fb.QTensor.cat([new("nvfp4", shape=(80, 96))[0] for _ in range(2)])
    alias = weight.data
    weight.copy_(fb.nn.Weight(joined))
    assert_same_bits(alias, joined)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.requires_grad_(), RuntimeError, "frozen.*fewbits.revert"),
        (lambda w: setattr(w, "requires_grad", True), RuntimeError, "frozen"),
        (lambda w: nn.Parameter(w), RuntimeError, "frozen"),
        (lambda w: w[0].fill_(torch.nan), ValueError, "written to a quantized weight holds NaN"),
        (lambda w: w.t_(), NotImplementedError, "shape or the memory"),
        (lambda w: w.resize_(3), NotImplementedError, "shape or the memory"),
        (lambda w: w.view(torch.int32), NotImplementedError, "qtensor.data"),
        (lambda w: setattr(w, "data", torch.ones(3)), ValueError, "has shape"),
        (lambda w: w.numpy().fill(0), ValueError, "read-only"),
        (lambda w: torch.from_dlpack(w), BufferError, "no memory"),
        (lambda w: w[3:].T.qtensor, AttributeError, "no qtensor"),
        (lambda w: safetensors.torch.save({"w": w}), RuntimeError, "storage"),
        (lambda w: fb.nn.Weight(w.clone()), TypeError, "must be a QTensor"),
        (lambda w: fb.nn.Weight((w.qtensor, w.qtensor[:128])), ValueError, r"qtensor\[1\] has shape"),
        (lambda w: fb.nn.Weight(w.qtensor, dtype=torch.int8), TypeError, "dtype is"),
    ],
)
def test_what_cannot_be_done_right_raises_and_changes_nothing(call, error, message):
    weight, values = new()
    with pytest.raises(error, match=message):
        call(weight)
    assert torch.equal(weight, values) and not weight.requires_grad


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [slice(None), slice(128, None)])
def test_linear_runs_on_the_codes_and_has_gradients(real_device, rows, mode, monkeypatch):
    weight, values = new(device=real_device)
    x, bias = (torch.randn(*shape, device=real_device, requires_grad=True) for shape in ((2, 3, 96), (160,)))
    with mode(), monkeypatch.context() as patch:
        patch.delattr("fewbits.nn._weight.ops.decoded")
        result = F.linear(x, weight[rows], bias[rows])
    assert_product(result.detach(), x.detach(), weight.qtensor[rows], bias.detach()[rows])
    if result.requires_grad:
        expected = torch.autograd.grad(F.linear(x, values[rows], bias[rows]).sum(), (x, bias))
        torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, bias)), expected)


def test_our_operations_take_a_weight_for_its_qtensor():
    (weight, _), x = new("int8_row"), torch.randn(4, 96)
    stacks = [new("nvfp4", shape=shape)[0] for shape in ((2, 64, 96), (2, 64, 96), (2, 96, 64))]
    routing = torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1)
    for call in (
        lambda held: fb.gemm(x, held(weight)),
        lambda held: fb.gemm(x, held(weight[16:48])),
        lambda held: fb.dequantize(held(weight), torch.float16),
        lambda held: fb.quantize(held(weight), "mxfp8"),
        lambda held: fb.dequantize(fb.fuse(torch.abs, held(weight))),
        lambda held: fb.QTensor.cat([held(weight)] * 2),
        lambda held: fb.grouped_gemm(x, held(stacks[0]), torch.tensor([1, 4])),
        lambda held: fb.moe(x, (held(stacks[0]), held(stacks[1])), held(stacks[2]), *routing),
        lambda held: fb.moe(x, held(fb.nn.Weight((stacks[0].qtensor, stacks[1].qtensor))), held(stacks[2]), *routing),
    ):
        with OperatorCalls() as given:
            result = call(lambda each: each)
        with OperatorCalls() as expected:
            assert_same_bits(result, call(lambda each: each.qtensor))
        assert [operator for operator, _ in given] == [operator for operator, _ in expected]
    assert torch.equal(fb.dequantize(weight.mT), weight.mT.clone())
    fb.quantize(values := torch.randn(160, 96), out=weight)
    assert_same_bits(weight, fb.quantize(values, "int8_row"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_pair_is_read_and_written_as_one_tensor(transposed, interleaved):
    halves = varied(2, 3, 32, 48, device="cpu")

    def joined(gate, up):
        whole = torch.stack([gate, up], 2).flatten(1, 2) if interleaved else torch.cat([gate, up], 1)
        return whole.mT if transposed else whole

    pair = tuple(fb.quantize(half, "fp8_row") for half in halves)
    weight = fb.nn.Weight(pair, transposed=transposed, interleaved=interleaved)
    assert torch.equal(weight, joined(*map(fb.dequantize, pair)))
    weight.copy_(joined(*halves.flip(0)))
    assert_same_bits(weight.qtensor[0], fb.quantize(halves[1], "fp8_row"))


def test_a_module_of_your_own_moves_and_saves_it(real_device):
    module, other, x = Own(), Own(), torch.randn(3, 96, device=real_device, dtype=torch.float16)
    before = copy.deepcopy(module.table)
    assert module.to(real_device).half().table.dtype == torch.float16 and module.table.device == real_device
    assert_same_bits(module.table, before)
    torch.save(module.state_dict(), file := io.BytesIO())
    with torch.device("meta"):
        empty = copy.deepcopy(module).to("meta")
    for each, assign in ((other.to(real_device).half(), False), (empty, True)):
        each.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
        assert_same_bits(each.table, before)
        assert_same_bits(each(x), module(x))
    assert_same_bits(pickle.loads(pickle.dumps(module))(x), module(x))
    assert isinstance(empty.to_empty(device="cpu").table, fb.nn.Weight) and empty.share_memory().table.is_shared()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_module_of_your_own_compiles(real_device, backend):
    torch.compiler.reset()
    module, x = Own("mxfp4").to(real_device), torch.randn(3, 96, device=real_device)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for _ in range(2):
        assert_same_bits(compiled(x), module(x))
        module.table.mul_(2)


def test_a_layer_moves_after_compiling_and_keeps_its_ties():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    weight, x = fb.convert(model)[0].weight, torch.randn(3, 32)
    result = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert model.double().float()[1].weight is weight and torch.equal(model(x), result)


def test_a_converted_model_is_exported():
    model, x = fb.convert(mlp(), "mxfp4"), torch.randn(3, 160)
    with torch.no_grad():
        assert_same_bits(torch.export.export(model, (x,)).module()(x), model(x))


def test_jit_trace_is_refused_clearly():
    for model in (fb.convert(mlp()), fb.convert(mlp(), trainable=True), Own(), lambda x: fb.softmax(x)):
        with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace.*torch\.compile"):
            torch.jit.trace(model, torch.randn(3, 96 if isinstance(model, Own) else 160))


def test_a_layer_that_is_given_a_float_weight_is_a_float_layer():
    layer, tied = fb.convert(nn.Linear(32, 8)), nn.Parameter(torch.randn(8, 32))
    layer.weight = tied
    layer(x := torch.randn(3, 32)).sum().backward()
    assert type(layer) is nn.Linear and layer.weight is tied and list(layer.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close(tied.grad, x.sum(0).expand(8, -1))


@pytest.mark.parametrize("how", ["parametrize", "prune", "functional_call"])
def test_a_computed_weight_is_used(how):
    layer, x = fb.convert(nn.Linear(32, 8), "fp8_row"), torch.randn(3, 32)
    values, given = layer.weight.clone(), {}
    if how == "parametrize":
        parametrize.register_parametrization(layer, "weight", nn.ReLU())
    elif how == "prune":
        prune.custom_from_mask(layer, "weight", values > 0)
    else:
        given = {"weight": values.relu()}
    expected = F.linear(fb.dequantize(fb.quantize(x, "fp8_row")), values.relu(), layer.bias)
    torch.testing.assert_close(torch.func.functional_call(layer, given, x), expected)
