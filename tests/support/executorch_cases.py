"""Inputs and graphs for the tests of `accelerate`."""

import math

import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
import torch.nn.functional as F
from tensors import assert_same_bits

QD = torch.ops.quantized_decomposed
F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64
# A type, its bounds and a zero point that is odd, so that it shows whether it is added before rounding.
RANGES = [
    (torch.int8, -128, 127, -3),
    (torch.int8, -8, 7, 1),
    (torch.uint8, 0, 255, 129),
    (torch.int16, -32768, 32767, -1001),
    (torch.uint16, 0, 65535, 30001),
    (torch.uint16, 100, 4095, 2047),
    (I32, -(2**31), 2**31 - 1, 70001),
    (I32, -(2**20), 2**20, -5),
]


def values(scale, low, high, zero, shape=(6, 512)):
    """Ties and their neighbours on both sides, near zero and over the whole range and past it."""
    reach = min(high - low, 2**30)
    steps = torch.where(torch.rand(shape) < 0.3, 9 * torch.randn(shape), (torch.rand(shape) - 0.5) * 1.3 * reach)
    ties = ((steps.double().floor() + (low + high) // 2 - zero + 0.5) * scale).float()
    x = torch.nextafter(ties, ties + torch.randint(-1, 2, shape) * ties.abs())
    if high < 2**31 - 1:  # where the operators' conversion is defined
        x.view(-1)[:4] = torch.tensor([math.inf, -math.inf, 3e30, -3e30])
    return x


def codes(dtype, shape=(6, 512)):
    info = torch.iinfo(dtype)
    q = torch.randint(info.min // 2 if dtype == I32 else info.min, info.max // 2 if dtype == I32 else info.max, shape)
    if dtype != I32:
        q.view(-1)[:2] = torch.tensor([info.min, info.max])
    return q.to(dtype)


def parameters(shape, zero, scale_dtype=F32, zero_dtype=I64):
    scale = 0.01 + torch.rand(shape, dtype=F64)
    scale.view(-1)[0] = 0.25
    return scale.to(scale_dtype), (zero + torch.randint(0, 3, shape)).to(zero_dtype)


def graph_of(target, *args, **kwargs):
    """A graph of one node, and its inputs: the tensors among the arguments."""
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"x{i}") if isinstance(arg, torch.Tensor) else arg for i, arg in enumerate(args)]
    graph.output(graph.call_function(target, tuple(nodes), kwargs))
    return torch.fx.GraphModule(torch.nn.Module(), graph), [arg for arg in args if isinstance(arg, torch.Tensor)]


def assert_identical(actual, expected):
    assert (actual.shape, actual.stride(), actual.device) == (expected.shape, expected.stride(), expected.device)
    assert_same_bits(actual, expected)


def through(x, scale, zero):
    q = QD.quantize_per_tensor(x, scale, zero, 0, 65535, torch.uint16)
    return QD.dequantize_per_tensor(q, scale, zero, 0, 65535, torch.uint16)


class SmallNetwork(torch.nn.Module):
    """Convolutions as PT2E leaves them, written out so that only PyTorch is needed."""

    def __init__(self):
        super().__init__()
        for i, shape in enumerate([(8, 3, 3, 3), (5, 8, 1, 1)]):
            self.register_buffer(f"weight{i}", codes(torch.int8, shape))
            self.register_buffer(f"scale{i}", (1 + torch.rand(shape[0])) / 1000)
            self.register_buffer(f"zeros{i}", torch.zeros(shape[0], dtype=I64))

    def forward(self, x):
        for i in range(2):
            given = (getattr(self, f"{name}{i}") for name in ("weight", "scale", "zeros"))
            x = F.conv2d(through(x, 1.37e-4, 30001), QD.dequantize_per_channel(*given, 0, -128, 127, torch.int8)).relu()
        return through(x, 3.1e-5, 0)
