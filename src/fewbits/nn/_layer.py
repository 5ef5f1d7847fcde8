"""What a layer with a quantized weight does besides computing: holding, moving, saving and loading it."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits._checks import check_shape
from fewbits._formats import ELEMENTS, SCALES
from fewbits._qtensor import QTensor, assemble

_BITS = {1: torch.uint8, 4: torch.int32}
_EXACT_IN_F32 = (torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class QuantizedLayer(torch.nn.Module):
    """A module with a frozen `weight`, saved as `QTensor.state_dict` saves it.

    Its buffers are integer views of the data and the scales. Whatever changes a model's precision casts
    every floating-point buffer, FP8 included, and passes over integers.
    """

    _data: torch.Tensor
    _scale: torch.Tensor

    @property
    def weight(self) -> QTensor:
        """The quantized weight, which shares the layer's memory."""
        format = self._format
        return assemble(self._data.view(ELEMENTS[format.element].dtype), self._scale.view(SCALES[format.scale]), format)

    def _hold(self, weight: QTensor) -> None:
        self._format = weight.format
        for name, part in (("_data", weight.data), ("_scale", weight.scale)):
            self.register_buffer(name, part.detach().view(_BITS[part.itemsize]), persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            # Module.type casts integers too.
            if result.dtype != tensor.dtype and (tensor is self._data or tensor is self._scale):
                return tensor.to(result.device)
            return result

        return super()._apply(keeping_bits, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(self.weight.state_dict(f"{prefix}weight."))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unclaimed: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, True, missing_keys, unclaimed, error_msgs)
        name = f"{prefix}weight"
        found = [key for key in unclaimed if key.startswith(name)]
        unexpected_keys.extend(key for key in unclaimed if key not in found)
        expected = list(self.weight.state_dict(f"{name}."))
        if not found:
            missing_keys.extend(expected)
            return
        # PyTorch forgives missing and unexpected keys under strict=False, and never an error message.
        try:
            _check_keys(found, expected, name)
            self._load(_read(state_dict, f"{name}."), local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError, RuntimeError) as error:
            error_msgs.append(f"{layer_called(prefix.removesuffix('.'))} cannot load its weight: {error}")

    def _load(self, saved: QTensor, assign: bool) -> None:
        held = self.weight
        if saved.format != held.format:
            raise ValueError(f"the saved weight is {saved.format}; it must be {held.format}, as the layer's is")
        check_shape("the saved weight", saved.shape, held.shape)
        if assign:
            self._hold(saved)
        elif held.data.is_meta and not saved.data.is_meta:
            raise ValueError("the layer is on the meta device; load with assign=True, or call to_empty first")
        else:
            held.data.copy_(saved.data.detach())
            held.scale.copy_(saved.scale.detach())


def layer_called(name: str) -> str:
    """How messages name a layer. The root of a model has no name."""
    return f"layer {name!r}" if name else "the layer"


def _check_keys(found: list[str], expected: list[str], plain: str) -> None:
    if found == [plain]:
        raise ValueError(f"{plain!r} is not a QTensor's state; load unquantized weights first, and then convert")
    if set(found) != set(expected):
        raise ValueError(f"the state has {', '.join(found)}; it must have exactly {', '.join(expected)}")


def _read(state: dict[str, Any], prefix: str) -> QTensor:
    scale = state[f"{prefix}scale"]
    if isinstance(scale, torch.Tensor) and scale.dtype in _EXACT_IN_F32:
        state = state | {f"{prefix}scale": scale.float()}
    return QTensor.from_state_dict(state, prefix)
