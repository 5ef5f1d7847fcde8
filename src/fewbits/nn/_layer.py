"""What a layer with quantized weights does besides computing: holding, moving, saving and loading them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from fewbits._checks import FLOATS, check_device, check_shape
from fewbits._formats import ELEMENTS, SCALES, Format, as_bits, has_global_scale
from fewbits._ops.backends import backend_for
from fewbits._options import Settings, state
from fewbits._qtensor import Calibrated, QTensor, assemble, format_of, is_odd, part_names

Input = Format | Calibrated | None  # what a layer quantizes an input to

THEIR_MODELS = "transformers.modeling_utils"
_EXACT_IN_F32 = (*FLOATS, torch.float8_e8m0fnu)


class QuantizedLayer(torch.nn.Module):
    """A module with frozen weights, each saved under its name as `QTensor.state_dict` saves it.

    Its buffers are integer views of their parts, and of the given parameters of its inputs. Whatever changes a
    model's precision casts every floating-point buffer, FP8 included, and passes over integers.
    """

    _held: dict[str, tuple[Format, bool]]  # each weight's format, and whether it is 4-bit data with odd rows
    _inputs: dict[str, tuple[Format | None, tuple[str, ...]]]  # each input's format, and which parameters are given
    _loans = 0  # how often those parameters were handed out

    def _weight(self, name: str) -> QTensor:
        format, odd = self._held[name]
        return assemble(
            getattr(self, f"_{name}_data").view(ELEMENTS[format.element].dtype),
            getattr(self, f"_{name}_scale").view(SCALES[format.scale]),
            format,
            getattr(self, f"_{name}_zero_point") if format.zero_point else None,
            getattr(self, f"_{name}_global_scale").view(torch.float32) if has_global_scale(format) else None,
            odd,
        )

    def _hold(self, **weights: QTensor) -> None:
        held = {name: (weight.format, is_odd(weight.format, weight.shape)) for name, weight in weights.items()}
        self._held = vars(self).get("_held", {}) | held
        for name, weight in weights.items():
            for part in part_names(weight.format):
                self.register_buffer(f"_{name}_{part}", _as_bits(getattr(weight, part)), persistent=False)

    def _input(self, name: str) -> Input:
        format, given = self._inputs[name]
        if format is None or not given:
            return format
        parts = {part: getattr(self, f"_{name}_{part}").view(_given_dtype(format, part)) for part in given}
        return Calibrated(format, **parts)

    def _lend_input(self, name: str) -> Input:
        """For users, who may then write to its parameters in ways that no version counter sees."""
        if not torch.compiler.is_compiling():
            self._loans += 1
        return self._input(name)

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
            self.register_buffer(f"_{name}_{part}", _as_bits(held.clone()), persistent=False)

    def _given_state(self) -> dict[str, torch.Tensor]:
        given = {name: _given(self._lend_input(name)) for name in self._inputs}
        return {f"{name}.{part}": value for name, parts in given.items() for part, value in parts.items()}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        own = {id(getattr(self, f"_{name}_{part}")) for name, (f, _) in self._held.items() for part in part_names(f)}
        own |= {id(getattr(self, f"_{name}_{part}")) for name, (_, given) in self._inputs.items() for part in given}

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            # Module.type casts integers too.
            return tensor.to(result.device) if result.dtype != tensor.dtype and id(tensor) in own else result

        return super()._apply(keeping_bits, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _refuse_their_saving()
        for name in self._held:
            destination.update(self._weight(name).state_dict(f"{prefix}{name}."))
        destination.update({prefix + key: value.contiguous() for key, value in self._given_state().items()})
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
        for name, (format, _) in self._held.items():
            found = [key for key in unclaimed if key.startswith(prefix + name)]
            unclaimed = [key for key in unclaimed if key not in found]
            expected = [f"{prefix}{name}.{part}" for part in (*part_names(format), "format")]
            if not found:
                missing_keys.extend(expected)
                continue
            # PyTorch forgives missing and unexpected keys under strict=False, and never an error message.
            try:
                _check_keys(found, expected)
                saved = _read(state_dict, f"{prefix}{name}.", format)
                self._load(name, saved, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError, RuntimeError) as error:
                what = name if name == "weight" else f"{name} weight"
                error_msgs.append(f"{layer_called(prefix.removesuffix('.'))} cannot load its {what}: {error}")
        held = self._given_state()
        missing_keys.extend(prefix + key for key in held if prefix + key not in unclaimed)
        for key in [key for key in unclaimed if key.removeprefix(prefix).partition(".")[0] in self._inputs]:
            unclaimed.remove(key)
            try:
                assign = local_metadata.get("assign_to_params_buffers", False)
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
            setattr(self, "_" + key.replace(".", "_"), _as_bits(saved.to(held[key].dtype)))
        else:
            held[key].copy_(saved)

    def _load(self, name: str, saved: QTensor, assign: bool) -> None:
        held = self._weight(name)
        if saved.format != held.format:
            raise ValueError(f"the saved weight is {saved.format}; it must be {held.format}, as the layer's is")
        check_shape("the saved weight", saved.shape, held.shape)
        if assign:
            self._hold(**{name: saved})
        elif held.data.is_meta and not saved.data.is_meta:
            raise ValueError("the layer is on the meta device; load with assign=True, or call to_empty first")
        else:
            for part in part_names(held.format):
                bits, target = _as_bits(getattr(saved, part)), getattr(self, f"_{name}_{part}")
                if bits.shape == target.shape:
                    target.copy_(bits)
                else:  # the format leaves open how many global scales there are
                    setattr(self, f"_{name}_{part}", bits.to(target.device, copy=True))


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


def check_local(input: torch.Tensor, parameter: torch.Tensor | None) -> None:
    if is_sharded(input) or is_sharded(parameter):
        raise TypeError(
            "the layer's input or a parameter is a DTensor; shard the layer with the styles of fewbits.parallel, "
            "or under fully_shard call it through the module that was sharded"
        )


def as_parameter(tensor: torch.Tensor | None) -> torch.nn.Parameter | None:
    if tensor is None or isinstance(tensor, torch.nn.Parameter):
        return tensor
    return torch.nn.Parameter(tensor, tensor.requires_grad)


def check_quantizable(name: str, weight: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} is not initialised; run the model once first")
    if weight.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {weight.dtype}; it must be float32, float16 or bfloat16")
    if weight.is_meta or weight.numel() == 0:
        return
    try:
        backend_for(weight.device, Settings.parse(state.text).backend)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from None
    # The extremes carry NaN and infinity, and need no mask as large as the weight.
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, which would spread to whole blocks; it must be finite")


def _given(to: Input) -> dict[str, Any]:
    parts = {name: getattr(to, name) for name in part_names(to.format)[1:]} if isinstance(to, Calibrated) else {}
    return {name: part for name, part in parts.items() if part is not None}


def _given_dtype(format: Format, part: str) -> torch.dtype:
    return torch.int32 if part == "zero_point" else torch.float64 if format.scale == "f64" else torch.float32


def _as_bits(part: torch.Tensor) -> torch.Tensor:
    return as_bits(part.detach())


def _check_keys(found: list[str], expected: list[str]) -> None:
    if found == [expected[0].removesuffix(".data")] or found[0].endswith("_proj"):  # as transformers' experts have
        raise ValueError(f"{found[0]!r} is not a QTensor's state; load unquantized weights first, and then convert")
    if set(found) != set(expected):
        raise ValueError(f"the state has {', '.join(found)}; it must have exactly {', '.join(expected)}")


def _read(state: dict[str, Any], prefix: str, format: Format) -> QTensor:
    for name, dtype in (("scale", SCALES[format.scale]), ("global_scale", torch.float32)):
        part = state.get(prefix + name)
        if isinstance(part, torch.Tensor) and part.dtype in _EXACT_IN_F32 and part.dtype != dtype:
            state = state | {prefix + name: _converted_exactly(name, part, dtype)}
    return QTensor.from_state_dict(state, prefix)


def _converted_exactly(name: str, part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = part.float()
    result = values.to(dtype)
    if dtype.itemsize < 4 and not part.is_meta and not ((result.float() == values) | values.isnan()).all():
        raise ValueError(f"{name} has dtype {part.dtype}, and values that {dtype} cannot hold; they must fit exactly")
    return result


def _refuse_their_saving() -> None:
    """Where only a part was converted, a transformers model round it has kept its own `save_pretrained`."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals.get("__name__") == THEIR_MODELS:
            raise ValueError(
                "transformers cannot save quantized layers; give fewbits.convert the whole model, "
                "with a recipe that skips the rest, and its save_pretrained can"
            )
        frame = frame.f_back
