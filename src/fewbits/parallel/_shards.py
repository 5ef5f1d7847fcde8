"""Cutting a linear layer's weight, scales and bias into one shard for each rank."""

import math
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from fewbits._formats import ELEMENTS, WHOLE, axis_blocks
from fewbits._qtensor import format_of
from fewbits.nn import Linear, TrainableLinear, Weight
from fewbits.nn._weight.state import gathered

OUTPUTS, INPUTS = range(2)  # the axes of a weight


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
