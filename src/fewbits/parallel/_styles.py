"""The two styles, and the `forward` that they give a layer."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel

from fewbits._checks import check_floats
from fewbits.nn import Linear, TrainableLinear
from fewbits.nn._layer import is_sharded, result_dtype
from fewbits.nn._training.linear import linear, with_batch_axes
from fewbits.parallel._shards import INPUTS, OUTPUTS, check_shards, shard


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
