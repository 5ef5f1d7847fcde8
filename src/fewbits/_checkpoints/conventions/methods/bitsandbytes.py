"""`bitsandbytes`: NF4, whose scales may be quantized in turn, and the weights of LLM.int8()."""

import math
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Layer, Shape, Stored, one_of
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.folder.shards import Shards, called, check_fit, parse_json
from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, PRESETS, Format
from fewbits._ops.cast.repack import swap_nibbles

_STATE = ".weight.quant_state.bitsandbytes__nf4"
_NF4 = {"data": ("",), "scale": (".weight.absmax",), "state": (_STATE,)} | {
    name: (f".weight.{name}",) for name in ("quant_map", "nested_absmax", "nested_quant_map")
}
_INT8 = {"data": ("",), "scale": (".SCB",), "layout": (".weight_format",)}
_LONGEST_STATE = 4096


def read(settings: dict[str, Any], activations: bool) -> Convention:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        # Its inputs' outliers stay in 16 bits. Here all of each input does.
        return Convention(lambda _: Scheme(PRESETS["int8_row"], None), _INT8, layout=lambda _: _Int8, has_conv1d=True)
    advice = "bitsandbytes' fp4 is a table of its own, and not e2m1"
    one_of("bnb_4bit_quant_type", settings.get("bnb_4bit_quant_type", "fp4"), ("nf4",), advice)
    return Convention(_scheme, _NF4, layout=lambda _: _Nf4, has_conv1d=True)


def _scheme(layer: Layer) -> Scheme:
    """Blocks run on from one row to the next, so ours are their pieces that no row's end cuts."""
    if _STATE not in layer.keys:
        raise ValueError(f"the tensor {layer.names[0] + _STATE!r} is missing")
    state = _state(layer.shards, layer.keys[_STATE])
    return Scheme(Format("nf4", (1, math.gcd(state["blocksize"], state["shape"][-1]))), None)


def _state(shards: Shards, key: str) -> dict[str, Any]:
    if shards[key].dtype == torch.uint8 and shards[key].nbytes <= _LONGEST_STATE:
        state = parse_json(shards.read(key).numpy().tobytes(), called(shards, key))
        shape, offset = state.get("shape"), state.get("nested_offset", 0.0)
        if isinstance(shape, list) and shape and isinstance(offset, int | float) and state.get("quant_type") == "nf4":
            sizes = [*shape, state.get("blocksize"), state.get("nested_blocksize", 1)]
            if all(type(size) is int and size > 0 for size in sizes):
                return state
    raise ValueError(f"{called(shards, key)} must hold the JSON of an NF4 weight, with its shape and its blocksize")


class _Nf4(Stored):
    """The matrix is flattened, with the even element in the high half of a byte. Its bytes may pose as floats."""

    def own_shape(self) -> Shape:
        return tuple(_state(self.shards, self._key("state"))["shape"])

    def _expected(self) -> Expected:
        state, count = _state(self.shards, self._key("state")), math.prod(self.shape)
        check_fit(f"the weight that {self._called('state')} describes", state["shape"], self.shape)
        size, blocks = self.shards[self._key("data")].dtype.itemsize, math.ceil(count / state["blocksize"])
        found: Expected = {
            "data": ((torch.uint8, torch.int8, *FLOATS), [(count // 2 // size, 1), (count // 2 // size,)]),
            "scale": ((torch.float32,), [(blocks,)]),
            "quant_map": ((torch.float32,), [(16,)]),
        }
        if "nested_blocksize" in state:
            found["scale"] = (torch.uint8,), [(blocks,)]
            found["nested_absmax"] = (torch.float32,), [(math.ceil(blocks / state["nested_blocksize"]),)]
            found["nested_quant_map"] = (torch.float32,), [(256,)]
        return found

    def _data(self) -> torch.Tensor:
        if self._read("quant_map").tolist() != list(ELEMENTS["nf4"].table):
            raise ValueError(f"{self._called('quant_map')} is not the table of NF4")
        data = self._read("data").flatten().view(torch.uint8).view(*self.shape[:-1], -1)
        swap_nibbles(data)
        return data

    def _scale(self) -> torch.Tensor:
        state, scale = _state(self.shards, self._key("state")), self._read("scale")
        if "nested_blocksize" in state:
            outer = self._read("nested_absmax").repeat_interleave(min(state["nested_blocksize"], len(scale)))
            scale = self._read("nested_quant_map").index_select(0, scale.int()).mul_(outer[: len(scale)])
            scale += state.get("nested_offset", 0.0)
        piece = math.gcd(state["blocksize"], self.shape[-1])
        pieces = math.prod(self.shape) // piece
        if piece < state["blocksize"]:
            scale = scale.repeat_interleave(min(state["blocksize"] // piece, pieces))[:pieces]
        return self._checked_scale(scale)


class _Int8(Stored):
    def _data(self) -> torch.Tensor:
        if self._has("layout") and self._read("layout").any():
            raise ValueError(f"{self._called('layout')} says that the codes are in a GPU's tiles; only rows are read")
        return super()._data()

    def _scale(self) -> torch.Tensor:
        largest = super()._scale()  # the magnitude of each row
        return largest / torch.full_like(largest, 127)  # CUDA would multiply by the reciprocal of a number
