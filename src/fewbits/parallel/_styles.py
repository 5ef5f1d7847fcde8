"""The two styles, and the `forward` that they give a layer."""

import math
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor, parallel

from fewbits._checks import check_floats
from fewbits._formats import ELEMENTS, WHOLE, axis_blocks
from fewbits._qtensor import format_of
from fewbits.nn import Linear, TrainableLinear, Weight
from fewbits.nn._layer import is_sharded, result_dtype
from fewbits.nn._training.linear import linear, with_batch_axes
from fewbits.nn._transformed import TransformedLinear
from fewbits.nn._weight.state import gathered

OUTPUTS, INPUTS = range(2)  # the axes of a weight


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style of this name, with its arguments, for `fewbits.nn.Linear` and `TrainableLinear` too.

    Each rank computes some of the output features. The input's gradient is summed over the ranks in float32.
    """

    __module__ = "fewbits.parallel"

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear | TrainableLinear):
            return _ColumnForward(module, device_mesh, self).install(OUTPUTS, self.src_data_rank)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style of this name, with its arguments, for `fewbits.nn.Linear` and `TrainableLinear` too.

    Each rank multiplies some of the input features. Their products and the bias are summed in float32.
    """

    __module__ = "fewbits.parallel"

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        if isinstance(module, Linear | TrainableLinear):
            return _RowForward(module, device_mesh, self).install(INPUTS, self.src_data_rank)
        return super()._apply(module, device_mesh)


class _Forward:
    """Its `forward` replaces a layer's."""

    def __init__(self, layer: Linear | TrainableLinear, device_mesh: DeviceMesh, style: Any) -> None:
        self._layer, self._mesh = layer, device_mesh
        self._inputs, self._outputs, self._local = style.input_layouts, style.output_layouts, style.use_local_output

    def install(self, axis: int, source: int | None) -> torch.nn.Module:
        layer, mesh = self._layer, self._mesh
        if mesh.ndim != 1:
            raise ValueError(f"the mesh has {mesh.ndim} axes; it must have one, such as mesh['tp']")
        if isinstance(layer, TransformedLinear):
            raise ValueError("the layer reorders or scales its input, as for scattered groups, so it cannot be sharded")
        if "forward" in vars(layer) or any(is_sharded(each) for each in layer.parameters()):
            raise ValueError(f"{layer} is already sharded or wrapped; tensor parallelism must come first, and once")
        check_shards(layer, axis, mesh.size())
        shard(layer, axis, mesh, source)
        vars(layer).update(forward=self.forward, _tensor_parallel=True)
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Not `__call__`, for which Dynamo would compile each layer of a model anew."""
        raise NotImplementedError

    def _spread(self, input: torch.Tensor) -> DTensor:
        return input if isinstance(input, DTensor) else DTensor.from_local(input, self._mesh, self._inputs)

    def _product(self, x: torch.Tensor, bias: Any, dtype: torch.dtype, to: torch.dtype) -> torch.Tensor:
        layer = self._layer
        if isinstance(layer, Linear):
            return layer._product(x, bias, dtype, to)
        weight = _own(layer.weight).mT if layer._transposed else _own(layer.weight)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(f"this rank's input has shape {tuple(x.shape)}; its last axis must be {weight.shape[1]}")
        rows = x.reshape(-1, x.shape[-1])
        result = linear(rows, weight, bias, layer._quantizer(0, weight.device), dtype, to)
        return with_batch_axes(result, x)


class _ColumnForward(_Forward):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        layer, x, dtype = self._layer, input, result_dtype(input)
        sums_gradient = torch.is_grad_enabled() and input.requires_grad
        if sums_gradient or isinstance(input, DTensor) or not self._inputs[0].is_replicate():
            whole = self._spread(input.float() if sums_gradient else input).redistribute(placements=[Replicate()])
            x = whole.to_local(grad_placements=[Partial()])
        result = self._product(x, _own(layer.bias), dtype, dtype)
        if self._local and self._outputs[0] in (Shard(-1), Shard(result.ndim - 1)):
            return result
        spread = DTensor.from_local(result, self._mesh, [Shard(-1)]).redistribute(placements=self._outputs)
        return spread.to_local() if self._local else spread


class _RowForward(_Forward):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        x, dtype, bias = input, result_dtype(input), self._layer.bias
        if isinstance(input, DTensor) or self._inputs[0] not in (Shard(-1), Shard(input.ndim - 1)):
            x = self._spread(input).redistribute(placements=[Shard(-1)]).to_local()
        partial = DTensor.from_local(self._product(x, None, dtype, torch.float32), self._mesh, [Partial()])
        total = partial.redistribute(placements=self._outputs)
        result = (total if bias is None else total + bias).to(dtype)
        return result.to_local() if self._local else result  # type: ignore[attr-defined]


def _own(parameter: Any) -> Any:
    return None if parameter is None else parameter.to_local()


# Cutting a linear layer's weight, scales and bias into one shard for each rank.


def check_shards(layer: Linear | TrainableLinear, axis: int, ranks: int) -> None:
    name = "out_features" if axis == OUTPUTS else "in_features"
    size, units = getattr(layer, name), _units(layer, axis)
    unit = math.lcm(*[each for each in units if each != WHOLE])
    if ranks == 1 or size % (unit * ranks) == 0:
        return
    step, counts = unit * ranks, [n for n in range(2, size // unit + 1) if size % (unit * n) == 0]
    nearest = " or ".join(str(n * step) for n in (size // step, size // step + 1) if n)
    shards = "equal shards" + (f" that cut no block of {unit}" if unit > 1 else "")
    raise ValueError(
        f"{name} is {size} in {layer}; for {ranks} {shards} it must be a multiple of {step}, such as {nearest}. "
        + (f"The numbers of ranks that fit are {', '.join(map(str, counts))}" if counts else "No other number fits")
    )


def _units(layer: Linear | TrainableLinear, axis: int) -> list[int]:
    """The size of every block that lies along this axis, in any of the layer's products."""
    if isinstance(layer, TrainableLinear):
        # Each operand is also quantized transposed, so either side of its blocks comes to lie along the axis.
        other = layer.recipe.gradient if axis == OUTPUTS else layer.recipe.activation
        return [size for format in (layer.recipe.weight, other) if format for size in axis_blocks(format, 2)]
    weight, activation = layer.weight.format, format_of(layer.activation)
    units = [axis_blocks(weight, 2)[axis]]
    if axis == INPUTS:
        units += [2] if ELEMENTS[weight.element].packed else []
        units += [(activation.block or (1,))[-1]] if activation else []
    return units


def shard(layer: Linear | TrainableLinear, axis: int, mesh: DeviceMesh, source: int | None) -> None:
    """Parameters become DTensors. `source` is the rank whose values all take, or None for each to cut its own."""
    placements: dict[str, Placement] = {"bias": Shard(0) if axis == OUTPUTS else Replicate()}
    if isinstance(layer, TrainableLinear):
        placements["weight"] = Shard(1 - axis if layer._transposed else axis)
    for name, placement in placements.items():
        if (whole := getattr(layer, name)) is not None:
            parts = distribute_tensor(whole.detach(), mesh, [placement], src_data_rank=source)
            layer.register_parameter(name, torch.nn.Parameter(parts, whole.requires_grad))
    if isinstance(layer, Linear):
        _shard_frozen(layer, axis, mesh, source)


def _shard_frozen(layer: Linear, axis: int, mesh: DeviceMesh, source: int | None) -> None:
    placements: dict[str, Placement] = {}

    def own_part(key: str, whole: torch.Tensor) -> torch.Tensor:
        cut = whole.ndim == 2 and whole.shape[axis] > 1  # otherwise it serves every shard
        placements[key] = Shard(axis) if cut else Replicate()
        own = distribute_tensor(whole.contiguous(), mesh, [placements[key]], src_data_rank=source).to_local()
        like = whole.narrow(axis, 0, own.shape[axis]) if cut else whole
        # A copy frees the whole, and keeps the order of axes that the kernels like.
        return torch.empty_like(like, device=own.device).copy_(own)

    weight = layer.weight
    bits = {name: own_part(f"weight.{name[1:-1]}", whole) for name, whole in weight._bits().items()}
    layer.weight = Weight(Weight._from_parts(bits, weight._kind, weight.dtype))
    for name, whole in list(layer.named_buffers(recurse=False)):
        setattr(layer, name, own_part(name.removeprefix("_").replace("_", ".", 1), whole))
    layer.out_features, layer.in_features = layer.weight.qtensor.shape
    state = _State(mesh, placements)
    layer.register_state_dict_post_hook(state)
    layer.register_load_state_dict_pre_hook(state.load)


class _State:
    """A frozen shard's state is DTensors. A distributed checkpoint would take a plain tensor from just one rank.

    Where FSDP2 has cut the shard further, the state has it whole again.
    """

    def __init__(self, mesh: DeviceMesh, placements: dict[str, Placement]) -> None:
        self._mesh, self._placements = mesh, placements

    def __call__(self, layer: Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, placement in self._placements.items():
            state[prefix + key] = DTensor.from_local(gathered(state[prefix + key]), self._mesh, [placement])

    def load(self, layer: Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, placement in self._placements.items():
            if isinstance(saved := state.get(prefix + key), DTensor):
                state[prefix + key] = saved.redistribute(self._mesh, [placement]).to_local()
