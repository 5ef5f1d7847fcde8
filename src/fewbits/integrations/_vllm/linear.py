"""The quantization method of our linear layers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase

from fewbits.integrations._vllm import operators
from fewbits.integrations._vllm.shards import Run, Shard, with_narrow_scales
from fewbits.integrations._vllm.sources import Source


def own_device() -> torch.device:
    """This rank's, with the index that vLLM's config leaves out."""
    return torch.empty(0, device=get_current_vllm_config().device_config.device).device


class Loading:
    """What both of our methods do while vLLM loads a checkpoint.

    vLLM hands each tensor to the `weight_loader` of the parameter with its name. Ours are receivers with no memory.
    """

    def __init__(self, source: Source) -> None:
        config = get_current_vllm_config()
        self.source, self.device = source, own_device()
        self.is_random = config.load_config.load_format == "dummy"
        self._receivers: list[str] = []

    def receive(self, layer: Any, stem: str, shape: tuple[int, ...], load: Callable[..., Any]) -> None:
        """`load` takes the tensor's name, and then what vLLM gives."""
        for name, (part, dtype, axis) in self.source.expected().items():
            sizes = shape if part == "data" and not self.is_random else (0,)
            receiver: Any = torch.nn.Parameter(torch.zeros((), dtype=dtype).expand(sizes), requires_grad=False)
            receiver.weight_loader = partial(load, name)
            receiver.weight_loader.supports_moe_loading = True
            if axis is not None:
                receiver.output_dim = axis  # along which some models reorder a tensor's heads
            layer.register_parameter(stem + name, receiver)
            self._receivers.append(stem + name)

    def stop_receiving(self, layer: Any, dtype: torch.dtype) -> None:
        """They stay, empty, since models ask a weight for its dtype and device."""
        for name in self._receivers:
            getattr(layer, name).data = torch.empty(0, dtype=dtype, device=self.device)


class LinearMethod(Loading, LinearMethodBase):
    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **attributes: Any,
    ) -> None:  # fmt: skip
        rows, columns = sum(output_partition_sizes), input_size_per_partition
        layer.input_size_per_partition, layer.output_size_per_partition = columns, rows
        edges = output_partition_sizes[: None if rows < output_size else -1]
        first_column = layer.tp_rank * columns if columns < input_size else 0
        self._shard = Shard(layer.prefix, self.source, (1, rows, columns), input_size, first_column, edges, self.device)

        def load(name: str, _: Any, tensor: torch.Tensor, *piece: Any, **named: Any) -> None:
            piece = tuple([each for each in (*piece, *named.values()) if each is not None])
            if found := self._shard.take(piece, name, tensor):
                self._shard.put(*found, _runs(attributes["weight_loader"], rows, len(found[0]), piece))

        self.receive(layer, "", (rows, columns), load)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_random:
            self._shard.fill_at_random()
        weight, to = with_narrow_scales(layer.params_dtype, self._shard.finish())[0][0], self._shard.input_format()
        if getattr(layer, "is_mla_kv_b_proj", False):  # vLLM finds its values by multiplying the identity
            to = None
        self.matrix = operators.Matrix(weight, to)
        self.stop_receiving(layer, layer.params_dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return operators.linear(x, self.matrix.codes, bias, None, 0.0, None, [])


def _runs(loader: Callable[..., None], own: int, whole: int, piece: tuple[Any, ...]) -> Iterator[Run]:
    """Where a matrix's rows go, as the layer's own loader shows when it is given their numbers."""
    sources: Any = torch.nn.Parameter(torch.full((own,), -1, device="cpu"), requires_grad=False)
    sources.output_dim = 0
    loader(sources, torch.arange(whole, device="cpu"), *piece)
    places = (sources >= 0).nonzero()[:, 0]
    rows = sources[places]
    for count in (rows - places).unique_consecutive(return_counts=True)[1].tolist():
        yield Run(range(int(rows[0]), int(rows[0]) + count), int(places[0]))
        rows, places = rows[count:], places[count:]
