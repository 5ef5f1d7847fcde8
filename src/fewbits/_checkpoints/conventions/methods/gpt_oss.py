"""`mxfp4`, as gpt-oss has its experts: the 16 bytes of each block lie along an axis of their own."""

from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Shape, Stored
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._formats import PRESETS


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
