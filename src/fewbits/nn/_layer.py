"""What a layer with quantized weights does besides computing: holding, moving, saving and loading them."""

import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from fewbits._checks import FLOATS, check_device, check_shape
from fewbits._formats import Format, as_bits
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._qtensor import Calibrated, format_of, part_names
from fewbits.nn._interop.adapters import watch_adapters
from fewbits.nn._interop.callers import called_from
from fewbits.nn._interop.offloading import ByParameter, offloaders
from fewbits.nn._weight.state import load_weight, read_weight, saved_names, weight_state, whole_weight
from fewbits.nn._weight.tensor import Weight, as_float

Input = Format | Calibrated | None  # what a layer quantizes an input to


class QuantizedLayer(torch.nn.Module):
    """A module whose weights are `Weight`s, each saved in parts as `QTensor.state_dict` saves it.

    Its buffers are integer views of the given parameters of its inputs. Whatever changes a model's precision casts
    every floating-point buffer, and passes over integers.
    """

    _inputs: dict[str, tuple[Format | None, tuple[str, ...]]]  # each input's format, and which parameters are given

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        """Becomes the layer that it was, with these parameters in the place of its `Weight`s."""
        raise NotImplementedError

    def _decoded(self, dtype: torch.dtype | None = None) -> dict[str, torch.nn.Parameter]:
        """What `_to_float` takes."""
        return {name: as_float(each, dtype) for name, each in self._weights().items()}

    def _weights(self) -> dict[str, Any]:
        """The parameters that are quantized, also where FSDP2 has sharded them."""
        return {name: each for name, each in self._parameters.items() if whole_weight(each) is not None}

    def _forget_inputs(self) -> None:
        for name, (_, given) in vars(self).pop("_inputs").items():
            for part in given:
                delattr(self, f"_{name}_{part}")

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """A layer that is given a float weight is a float layer, which trains it and keeps any tie."""
        if param is not None and not isinstance(param, Weight) and isinstance(self._parameters.get(name), Weight):
            check_local(param)
            self._to_float(self._decoded() | {name: param})
        else:
            torch.nn.Module.register_parameter(self, name, param)

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        watch_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_adapters()

    @property
    def _hf_hook(self) -> Any:
        """accelerate's."""
        if "_hf_hook" not in vars(self):
            raise AttributeError("_hf_hook")
        return vars(self)["_hf_hook"]

    @_hf_hook.setter
    def _hf_hook(self, hook: Any) -> None:
        vars(self)["_hf_hook"] = hook
        for each in offloaders(hook):
            each.weights_map = ByParameter(each.weights_map, self)

    @_hf_hook.deleter
    def _hf_hook(self) -> None:
        del vars(self)["_hf_hook"]

    def _from_state(self, name: str, state: Mapping[str, torch.Tensor]) -> Weight:
        like = self._weights()[name]
        pieces: Any = [read_weight(state, f"{saved}.", like.format) for saved in saved_names(name, like)]
        return Weight(pieces if pieces[1:] else pieces[0], False, like.dtype, *like._arrangement)

    def _fqn_modifiers(self) -> dict[str, str]:
        """PyTorch's distributed checkpoints follow each key of the state as attributes. This says where to start."""
        return dict.fromkeys(vars(self._state_as_attributes), "_state_as_attributes")

    @property
    def _state_as_attributes(self) -> SimpleNamespace:
        parts = SimpleNamespace(**dict.fromkeys(("data", "scale", "zero_point", "global_scale", "format")))
        names = [saved for name, each in self._weights().items() for saved in saved_names(name, each)]
        return SimpleNamespace(**dict.fromkeys([*names, *self._inputs], parts))

    def _input(self, name: str) -> Input:
        format, given = self._inputs[name]
        if format is None or not given:
            return format
        parts = {part: getattr(self, f"_{name}_{part}").view(_given_dtype(format, part)) for part in given}
        return Calibrated(format, **parts)

    def _hold_input(self, name: str, to: Input, device: torch.device) -> None:
        """Numbers become tensors, so that a state holds them too."""
        given = _given(to)
        self._inputs = vars(self).get("_inputs", {}) | {name: (format_of(to), tuple(given))}
        for part, value in given.items():
            assert isinstance(to, Calibrated)
            if isinstance(value, torch.Tensor):
                check_device(f"{name}.{part}", value.device, "the weight", device)
                value = value.detach().view(()) if value.numel() == 1 else value.detach()
            held = torch.as_tensor(value, dtype=_given_dtype(to.format, part), device=device)
            self.register_buffer(f"_{name}_{part}", as_bits(held.clone()), persistent=False)

    def _given_state(self) -> dict[str, torch.Tensor]:
        given = {name: _given(self._input(name)) for name in self._inputs}
        return {f"{name}.{part}": value for name, parts in given.items() for part, value in parts.items()}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """PyTorch would swap each `Weight` for another, which fails once a compiler or a graph refers to it."""
        own = {id(getattr(self, f"_{name}_{part}")) for name, (_, given) in self._inputs.items() for part in given}

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            # Module.type casts integers too.
            return tensor.to(result.device) if result.dtype != tensor.dtype and id(tensor) in own else result

        weights = {name: _changed(each, fn) for name, each in self._weights().items() if isinstance(each, Weight)}
        self._parameters.update(dict.fromkeys(weights))
        try:
            return super()._apply(keeping_bits, recurse)
        finally:
            self._parameters.update(weights)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _refuse_their_saving()
        weights, others = self._weights(), dict[str, Any]()
        for name, weight in weights.items():
            destination.update({prefix + key: part for key, part in weight_state(name, weight).items()})
        destination.update({prefix + key: value.contiguous() for key, value in self._given_state().items()})
        super()._save_to_state_dict(others, prefix, keep_vars)
        destination.update({key: value for key, value in others.items() if key.removeprefix(prefix) not in weights})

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
        absent: list[str] = []
        unclaimed: list[str] = []
        whole = {prefix + name: (each, state_dict.pop(prefix + name, each)) for name, each in self._weights().items()}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, True, absent, unclaimed, error_msgs)
        missing_keys.extend(key for key in absent if key not in whole)
        # Distributed checkpoints add the layer's own parameters to a state.
        unclaimed += [key for key, (own, given) in whole.items() if given is not own]
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, weight in self._weights().items():
            stems = [prefix + saved for saved in saved_names(name, weight)]
            found = [
                key
                for key in unclaimed
                if re.match(rf"({'|'.join(map(re.escape, stems))})(\.|_scale|$)", key) or key == prefix + name
            ]
            unclaimed = [key for key in unclaimed if key not in found]
            parts = (*part_names(whole_weight(weight).format), "format")
            expected = [f"{stem}.{part}" for stem in stems for part in parts]
            if not found:
                missing_keys.extend(expected)
                continue
            # PyTorch forgives missing and unexpected keys under strict=False, and never an error message.
            try:
                _check_keys(found, expected, prefix + name)
                self._parameters[name] = load_weight(weight, state_dict, stems, assign)
            except (TypeError, ValueError, RuntimeError) as error:
                what = name if name == "weight" else f"{' and '.join(saved_names(name, weight))} weight"
                error_msgs.append(f"{layer_called(prefix.removesuffix('.'))} cannot load its {what}: {error}")
        held = self._given_state()
        missing_keys.extend(prefix + key for key in held if prefix + key not in unclaimed)
        for key in [key for key in unclaimed if key.removeprefix(prefix).partition(".")[0] in self._inputs]:
            unclaimed.remove(key)
            try:
                self._load_given(key.removeprefix(prefix), state_dict[key], held, assign)
            except (TypeError, ValueError, RuntimeError) as error:
                error_msgs.append(f"{layer_called(prefix.removesuffix('.'))} cannot load {key!r}: {error}")
        unexpected_keys.extend(unclaimed)

    def _load_given(self, key: str, saved: torch.Tensor, held: dict[str, torch.Tensor], assign: bool) -> None:
        if key not in held:
            raise ValueError("the layer has no such parameter; it must be made with a Calibrated that has")
        if saved.dtype != held[key].dtype and saved.dtype not in FLOATS:
            raise TypeError(f"it has dtype {saved.dtype}; it must have {held[key].dtype}")
        check_shape("it", saved.shape, held[key].shape)
        if assign:
            setattr(self, "_" + key.replace(".", "_"), as_bits(saved.detach().to(held[key].dtype)))
        else:
            held[key].copy_(saved)


def _changed(weight: Weight, fn: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """It stays the same object where it can, as a plain parameter does."""
    if not isinstance(result := fn(weight), Weight):
        raise TypeError(f"a quantized weight cannot become {result.dtype}; use fewbits.revert first")
    if result.is_meta != weight.is_meta:
        return Weight(result)
    weight.data = result
    return weight


def through_quantizing(x: torch.Tensor, to: Input) -> torch.Tensor:
    """The values of `x` once quantized, with its own gradient."""
    return x if to is None else dequantize(quantize(x.detach(), to), x.dtype) + (x - x.detach())


def describe_input(to: Input) -> str:
    return f"{to.format} (calibrated)" if isinstance(to, Calibrated) else str(to)


def layer_called(name: str) -> str:
    """How messages name a layer. The root of a model has no name."""
    return f"layer {name!r}" if name else "the layer"


def result_dtype(input: torch.Tensor) -> torch.dtype:
    """That of the input or, under autocast, that of autocast."""
    device_type = input.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return input.dtype


def is_sharded(tensor: torch.Tensor | None) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def check_local(input: torch.Tensor, parameter: torch.Tensor | None = None) -> None:
    if is_sharded(input) or is_sharded(parameter):
        raise TypeError(
            "the layer's input or a parameter is a DTensor; shard the layer with the styles of fewbits.parallel, "
            "or under fully_shard call it through the module that was sharded"
        )


def as_parameter(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    if tensor is None or isinstance(tensor, torch.nn.Parameter):
        return tensor
    return torch.nn.Parameter(tensor, tensor.requires_grad)


def _given(to: Input) -> dict[str, Any]:
    parts = {name: getattr(to, name) for name in part_names(to.format)[1:]} if isinstance(to, Calibrated) else {}
    return {name: part for name, part in parts.items() if part is not None}


def _given_dtype(format: Format, part: str) -> torch.dtype:
    return torch.int32 if part == "zero_point" else torch.float64 if format.scale == "f64" else torch.float32


def _check_keys(found: list[str], expected: list[str], whole: str) -> None:
    if found == [whole] or (whole in found and whole.endswith("_proj")):
        raise ValueError(f"{whole!r} is not a QTensor's state; load unquantized weights first, and then convert")
    if set(found) != set(expected):
        raise ValueError(f"the state has {', '.join(found)}; it must have exactly {', '.join(expected)}")


def _refuse_their_saving() -> None:
    """These would write the state under names that their readers pass over, and so leave random weights.

    A transformers model that was converted whole has a method of ours instead, which calls theirs for adapters alone.
    That of a diffusers model calls theirs under a config that has the layers.
    """
    savers = ("transformers.modeling_utils", "diffusers.models", "huggingface_hub.hub_mixin")
    ours = ("transformers.integrations.peft", "fewbits.integrations.diffusers")
    is_theirs = called_from(*savers, function="save_pretrained") and not called_from(*ours)
    if is_theirs or called_from("sentence_transformers", function="save_torch_weights"):
        raise ValueError(
            "this library cannot save quantized layers. A transformers or diffusers model can, if fewbits.convert is "
            "given the whole of it, with a recipe that skips the rest. For any other, call fewbits.revert first, or "
            "save its state_dict and load that into a converted model"
        )
