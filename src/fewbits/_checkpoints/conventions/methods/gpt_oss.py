"""`mxfp4`, as gpt-oss has its experts: the 16 bytes of each block lie along an axis of their own."""

from collections.abc import Iterator
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Shape, Stored
from fewbits._checkpoints.conventions.encoders import (
    Encoder,
    Harm,
    Matrices,
    Obstacle,
    fused_parameters,
    is_mx,
    partial_groups,
)
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.model.sites import Site
from fewbits._checkpoints.output.writing import Bundles
from fewbits._formats import (
    PRESETS,
    raw,
)


def read(settings: dict[str, Any], activations: bool) -> Convention:
    suffixes = {"data": ("blocks",), "scale": ("scales",)}
    return Convention(lambda _: Scheme(PRESETS["mxfp4"], None), suffixes, layout=lambda _: _InBlocks)


class _InBlocks(Stored):
    def own_shape(self) -> Shape:
        *rows, blocks, _ = self.shards[self._key("data")].shape
        return (*rows, 32 * blocks)

    def _expected(self) -> Expected:
        return super()._expected() | {"data": ((torch.uint8,), [(*self.shape[:-1], self.shape[-1] // 32, 16)])}

    def _data(self) -> torch.Tensor:
        return self._read("data").flatten(-2)


class GptOss(Encoder):
    name = "gpt-oss MXFP4"

    def holds(self, scheme: Scheme) -> bool:
        return is_mx(scheme.weight, "e2m1") and scheme.activation is None

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if not site.gpt_oss:
            yield Obstacle(Harm.IMPOSSIBLE, "gpt-oss's MXFP4 has that model's experts and nothing else")
        yield from partial_groups(site, 32)

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}

    def bundles(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Bundles:
        for parameter, data, scale in fused_parameters(site, get):
            yield {f"{parameter}_blocks": data.unflatten(-1, (-1, 16)), f"{parameter}_scales": raw(scale)}
