"""`moe`: a dispatch, two grouped GEMMs and a combine."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch

from fewbits._checks import broadcasts, check_device, check_floats, check_shape, check_tensor
from fewbits._formats import Format, axis_blocks, raw, with_blocks
from fewbits._fusion import Fused
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.routing import MOST_CHOICES, MOST_EXPERTS
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Source, natural_dtype
from fewbits._ops.core.outputs import To, resolve
from fewbits._ops.gemm.api import grouped_gemm
from fewbits._ops.gemm.pairing import check_pairing
from fewbits._ops.glu import glu_epilogue
from fewbits._ops.moe.by_expert import check_for_sorted_rows, differs_by_expert, experts_of_rows, for_rows
from fewbits._ops.moe.routing import combine, dispatch
from fewbits._options import options, state
from fewbits._qtensor import Calibrated, QTensor, as_input, assemble, format_of, is_odd, unwrapped

Weight = torch.Tensor | QTensor


def moe(
    x: Source,
    gate_up: Weight | tuple[Weight, Weight],
    down: Weight,
    index: torch.Tensor,
    weights: torch.Tensor,
    *,
    input_format: Format | str | Calibrated | None = None,
    hidden_format: Format | str | Calibrated | None = None,
    gate_up_bias: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str | Fused = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    to: To = None,
    out: torch.Tensor | QTensor | None = None,
) -> Any:
    """A mixture of experts: the sum over a token's choices of `weight * down(glu(gate(x), up(x)))`.

    Args:
        x: [T, H]: a tensor, a `QTensor` or a `fuse`.
        gate_up: [E, 2I, H] with the gate first, or a pair of [E, I, H].
        down: [E, H, I].
        index: [T, k] int32 or int64: each token's experts. One outside [0, E) adds nothing, whatever its weight.
        weights: [T, k]: what each choice's result is multiplied by.
        input_format: What `x` is quantized to, once. By default it is used as it is. A `Calibrated`
            may have parameters of shape [E, 1, 1], one for each expert; `x` is then quantized for each choice.
        hidden_format: What the input of `down` is quantized to, likewise. By default it has the dtype of `x`.
        gate_up_bias: [E, 2I], or a pair of [E, I].
        down_bias: [E, H].
        activation: As in `glu`, or a `fuse` whose function takes the gate and up. If it takes one argument the experts
            have no gate, and `gate_up` is [E, I, H].
        limit: As in `glu`.
        alpha: As in `glu`.
        up_offset: As in `glu`.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`, and bfloat16 for a `QTensor`.
        out: Where to write the result. It implies `to` and keeps its strides. It may overlap `x`.
    """
    epilogue = gate_epilogue(activation, limit, alpha, up_offset)
    gate_up, down = held_experts(gate_up), unwrapped(down)
    experts, columns, inner = check_experts(gate_up, down, gate_up_bias, down_bias, epilogue.accumulators)
    check_routing(x, index, weights, columns, down.device)
    dtype = natural_dtype(x)
    to = resolve("to", to, out, dtype)
    if out is not None:
        check_shape("out", out.shape, x.shape)
    first, hidden = as_input(input_format, "input_format"), as_input(hidden_format, "hidden_format")
    own = x.format if isinstance(x, QTensor) else dtype
    gate = gate_up[0] if isinstance(gate_up, tuple | list) else gate_up
    _check_gemm("input_format" if first else "x", first or own, "gate_up", gate)
    _check_gemm("hidden_format" if hidden else "x", hidden or dtype, "down", down)
    first_differs, hidden_differs = differs_by_expert(first), differs_by_expert(hidden)
    if first_differs:
        check_for_sorted_rows("input_format", first, experts, (index.numel(), columns), down.device)
    check_for_sorted_rows("hidden_format", hidden, experts, (index.numel(), inner), down.device)
    for tensor in epilogue.tensors:
        _check_by_expert(tensor, (experts, 1, inner), down.device)
    if epilogue.accumulators == 2:
        gate_up, gate_up_bias = as_pair(gate_up), gate_up_bias if gate_up_bias is None else as_pair(gate_up_bias)

    # Each of these kernels is followed by one of ours, unless a compiler orders them or PyTorch gathers parameters.
    strangers = first_differs or hidden_differs or torch.compiler.is_compiling()
    with options(pdl=None if strangers or "pdl=off" in state.text else "eager"):
        if first_differs and isinstance(x, Fused):
            x = dequantize(x)  # as float32, so that it is still rounded once
        rows, places, offs = dispatch(x, index, experts, None if first_differs else first)
        if first_differs or hidden_differs:
            owners = experts_of_rows(offs, index.numel())
            rows = quantize(rows, for_rows(first, owners)) if first_differs else rows
            hidden = for_rows(hidden, owners) if hidden_differs else hidden
        # One name for all three, so that each is freed as soon as it has been read.
        rows = grouped_gemm(rows, gate_up, offs, bias=gate_up_bias, epilogue=epilogue, to=hidden or dtype)
        rows = grouped_gemm(rows, down, offs, bias=down_bias, to=to if isinstance(to, torch.dtype) else dtype)
    return combine(rows, places, weights, to, out)  # type: ignore[arg-type]


def gate_epilogue(activation: str | Fused, limit: float | None, alpha: float, up_offset: float) -> Fused:
    if not isinstance(activation, Fused):
        return glu_epilogue(activation, limit, alpha, up_offset)
    if limit is not None or alpha != 1 or up_offset != 0:
        raise ValueError("activation is a fuse; limit, alpha and up_offset must then be written into its function")
    if activation.accumulators not in (1, 2) or activation.returns_tuple:
        raise TypeError(
            "activation is a fuse; its function must take the gate and up, or up alone, and return a tensor"
        )
    return activation


def held_experts(gate_up: Any) -> Any:
    """With the QTensors of any `Weight`."""
    return [unwrapped(each) for each in gate_up] if isinstance(gate_up, tuple | list) else unwrapped(gate_up, pair=True)


def check_experts(gate_up: Any, down: Any, gate_up_bias: Any, down_bias: Any, products: int) -> tuple[int, int, int]:
    """E, H and I. There are two `products` before the activation, or one where there is no gate."""
    _check_weight("down", down)
    if len(shape := down.shape) != 3 or 0 in shape or shape[0] > MOST_EXPERTS:
        raise ValueError(
            f"down has shape {tuple(shape)}; it must be [E, H, I], not empty, with E at most {MOST_EXPERTS}"
        )
    experts, columns, inner = shape
    named = []
    for name, value, check, k in (
        ("gate_up", gate_up, _check_weight, (columns,)),
        ("gate_up_bias", gate_up_bias, check_floats, ()),
    ):
        if isinstance(value, tuple | list) and len(value) == products == 2:
            named += [(f"{name}[{i}]", value[i], check, (experts, inner, *k)) for i in range(2)]
        elif value is not None or k:
            named.append((name, value, check, (experts, products * inner, *k)))
    if down_bias is not None:
        named.append(("down_bias", down_bias, check_floats, (experts, columns)))
    for name, value, check, expected in named:
        check(name, value)
        check_shape(name, value.shape, expected)
        check_device(name, value.device, "down", down.device)
    if isinstance(gate_up, tuple | list):
        gate, up = [each.format if isinstance(each, QTensor) else each.dtype for each in gate_up]
        if type(gate) is not type(up) or gate != up:
            raise TypeError(f"gate_up[1] is {up}; it must be {gate}, like gate_up[0]")
    return experts, columns, inner


def as_pair(fused: Any) -> tuple[Any, Any]:
    """The halves of axis 1, as views of the data."""
    if isinstance(fused, tuple | list):
        return fused[0], fused[1]
    if isinstance(fused, torch.Tensor):
        return fused.chunk(2, 1)  # type: ignore[return-value]
    (_, rows, k), format = fused.shape, fused.format
    outer, block, across = axis_blocks(format, 3)
    grids = [fused.scale, fused.zero_point, fused.global_scale]
    if 1 < block < rows and rows // 2 % block:
        # A block straddles the halves, so every scale is repeated over blocks that are small enough not to.
        unit = math.gcd(operator.index(block), operator.index(rows // 2))  # `index` makes Dynamo fix a symbolic size
        grids = [_repeated(grid, block // unit, rows // unit) if _has_rows(grid) else grid for grid in grids]
        format = with_blocks(format, (outer, unit, across))
    halves = [part.chunk(2, 1) if _has_rows(part) else (part, part) for part in (fused.data, *grids)]
    odd = is_odd(format, (k,))
    gate, up = [
        assemble(data, scale, format, zero, whole, odd) for data, scale, zero, whole in zip(*halves, strict=True)
    ]
    return gate, up


def _has_rows(part: Any) -> bool:
    return part is not None and part.ndim == 3 and part.shape[1] > 1


def _repeated(grid: Any, times: int, count: int) -> torch.Tensor:
    return raw(grid)[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)[:, :count].view(grid.dtype)


def _check_weight(name: str, weight: Any) -> None:
    if isinstance(weight, torch.Tensor):
        check_floats(name, weight)
    elif not isinstance(weight, QTensor):
        raise TypeError(f"{name} is a {type(weight).__name__}; it must be a tensor or a QTensor")


def check_routing(x: Any, index: Any, weights: Any, columns: int, device: torch.device) -> None:
    if not isinstance(x, torch.Tensor | QTensor | Fused):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tensor, a QTensor or a fuse")
    if isinstance(x, torch.Tensor):
        check_floats("x", x)
    if len(shape := x.shape) != 2 or shape[1] != columns:
        raise ValueError(f"x has shape {tuple(shape)}; it must be [T, {columns}], where {columns} is the H of down")
    check_tensor("index", index)
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"index has dtype {index.dtype}; it must have torch.int32 or torch.int64")
    if index.ndim != 2 or index.shape[0] != shape[0] or not 0 < index.shape[1] <= MOST_CHOICES:
        raise ValueError(
            f"index has shape {tuple(index.shape)}; it must be [{shape[0]}, k], with k from 1 to {MOST_CHOICES}"
        )
    if index.numel() >= 1 << 31:
        raise ValueError(f"index has {index.numel()} elements; it must have fewer than 2^31")
    check_floats("weights", weights)
    check_shape("weights", weights.shape, index.shape)
    for tensor in x.tensors if isinstance(x, Fused) else (x,):
        check_device("x", tensor.device, "down", device)
    check_device("index", index.device, "down", device)
    check_device("weights", weights.device, "down", device)


def _check_gemm(name: str, kind: torch.dtype | Format | Calibrated, weight_name: str, weight: Weight) -> None:
    """What `grouped_gemm` would refuse only after the dispatch, and under its own names."""
    format = None if isinstance(kind, torch.dtype) else format_of(kind)
    if format is None and isinstance(weight, torch.Tensor) and weight.dtype != kind:
        raise TypeError(
            f"{weight_name} has dtype {weight.dtype}; where neither it nor its input is quantized it must have "
            f"{kind}, the dtype that {name} gives that input"
        )
    check_pairing(format, weight.format if isinstance(weight, QTensor) else None, weight.shape[-1], (name, weight_name))


def _check_by_expert(tensor: Weight, shape: tuple[int, int, int], device: torch.device) -> None:
    if not broadcasts(tuple(tensor.shape), shape):
        raise ValueError(f"activation has a tensor of shape {tuple(tensor.shape)}; it must broadcast to {shape}")
    check_device("a tensor of activation", tensor.device, "down", device)


def _summary(plans: list[Plan]) -> Plan:
    """The first GEMM's plan, under the names of all the kernels."""
    first = next(i for i, plan in enumerate(plans) if plan.kernel.endswith(("dispatch", "none"))) + 1
    first += plans[first].kernel.endswith("map")  # which quantizes the rows by expert
    kernels = " + ".join(plan.kernel for plan in plans if plan.kernel != "none")
    workspace, launches = max(plan.workspace for plan in plans), sum((plan.launches for plan in plans), ())
    return replace(plans[first], kernel=kernels or "none", workspace=workspace, launches=launches)


explainable(moe, summary=_summary)
