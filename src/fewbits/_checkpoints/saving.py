"""`save_pretrained` for a transformers model with quantized layers."""

import copy
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.conventions.choosing import Choice
from fewbits._checkpoints.conventions.encoders import Harm
from fewbits._checkpoints.folder.companions import fold_tokenizer
from fewbits._checkpoints.folder.configs import forget_storage
from fewbits._checkpoints.folder.shards import CONFIG, Held, Shards, read_json
from fewbits._checkpoints.folder.sources import ADAPTER_CONFIG
from fewbits._checkpoints.loading import check_folder
from fewbits._checkpoints.model.operands import Layers, State
from fewbits._checkpoints.model.origins import Origin, origin_of, replaced_origin
from fewbits._checkpoints.model.sites import Keys, as_saved
from fewbits._checkpoints.output.permissions import restrict
from fewbits._checkpoints.output.publishing import updating, weight_files
from fewbits._checkpoints.output.writing import SHARD_SIZE, Bundles, as_bytes, write_json, write_shards
from fewbits._checkpoints.ties import is_untied
from fewbits._checks import check_flag, check_shape
from fewbits.nn._convert.survey import list_reasons
from fewbits.nn._layer import QuantizedLayer, is_sharded

_NOT_PASSED: Any = object()
_BIASES = ("bias", "gate_up_bias", "down_bias")
_UNSAVED = ("attn_implementation", "experts_implementation")  # which transformers reads from a config, and never writes


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = _NOT_PASSED,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    variant: None = None,
    *,
    portable: bool | None = None,
    **_: Any,  # transformers' own method also passes over what it does not know
) -> None:
    """By default it refuses a model that transformers cannot read, unless the caller passes `state_dict`.

    Trainers pass that, even as None, and cannot pass `portable`. A refusal would end their run and lose its work.
    """
    if variant is not None:
        raise ValueError("variant is given; it must be None for a model with quantized layers")
    if push_to_hub:
        raise ValueError("push_to_hub is True; for a model with quantized layers, call model.push_to_hub")
    if portable is not None:
        check_flag("portable", portable)
    shard_size = as_bytes("max_shard_size", max_shard_size)
    folder = Path(os.path.realpath(save_directory))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"save_directory is the file {folder}; it must be a folder")
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} holds an adapter, which readers would put on this model; move it, or save elsewhere"
        )
    given = state_dict is not _NOT_PASSED and state_dict is not None
    if given and not is_main_process:  # which may hold none of it
        return
    state = dict(state_dict if given else model.state_dict())  # type: ignore[arg-type]
    if absent := [key for key, tensor in state.items() if tensor.is_meta or is_sharded(tensor)]:
        raise ValueError(f"{absent[0]} is on the meta device, or sharded; the whole model must be in memory")
    try:
        is_portable = portable if state_dict is _NOT_PASSED else bool(portable)
        layers, plain, choice = _chosen(model, state, is_portable, untie=portable is not False)
    except ValueError as error:
        raise ValueError(f"the model cannot be saved: {error}") from None
    if portable is None and choice.harm > Harm.UNSERVED:
        reasons = list_reasons(choice.reasons(True))
        warnings.warn(f"fewbits.load reads this checkpoint, and transformers refuses it: {reasons}", stacklevel=3)
    if is_main_process:
        _write(model, layers, plain, choice, folder, shard_size)


def save_reverted(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """transformers' own method, with the spare tensors of the model's source."""
    origin = origin_of(model, Keys(model, {}), Path(os.path.realpath(save_directory))) if is_main_process else None
    if origin is None or not origin.spare:
        return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *args, **kwargs)
    # Their files may be overwritten, so they can no longer be mapped.
    (origin := origin._replace(spare=_apart(origin.spare))).attach(model)
    _, spare = origin.spare_tensors(None, model.dtype)
    state = {**(model.state_dict() if state_dict is None else state_dict), **{key: spare.read(key) for key in spare}}
    type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **kwargs)


def _chosen(
    model: Any, state: dict[str, torch.Tensor], portable: bool | None, untie: bool
) -> tuple[Layers, dict[str, torch.Tensor], Choice]:
    """Mamba multiplies by the values of dt_proj's weight, so where no convention has its codes, those will do."""
    layers = Layers(model, state, untie=untie)
    plain = _plain_state(model, layers, state)
    try:
        return layers, plain, layers.choice(portable)
    except ValueError as error:
        read = [name for name in layers.modules if name.endswith(".dt_proj")]
        with suppress(ValueError):
            if read:
                values = {f"{name}.weight": layers.modules[name].get_parameter("weight").clone() for name in read}
                rest = Layers(model, state, read, untie)
                return rest, _plain_state(model, rest, state | values), rest.choice(portable)
        raise error


def _write(
    model: Any, layers: Layers, plain: dict[str, torch.Tensor], choice: Choice, folder: Path, shard_size: int
) -> None:
    origin = origin_of(model, layers.keys, folder)
    holder = origin if origin and origin.spare else replaced_origin(model, layers.keys, folder)
    quantized, spare = holder.spare_tensors(choice, model.dtype) if holder else ([], Held(folder, {}))
    noted = [*spare, *(key for bundle in quantized for key in bundle)]
    shapes = {key: entry.shape for key, entry in spare.items()}
    elsewhere = origin is not None and origin.source.folder.resolve() != folder
    with updating(folder, origin.guards() if origin and elsewhere else ()) as new:
        write_shards(new, _bundles(layers, plain, choice, quantized, spare), shard_size)
        settings = _write_configs(model, origin, new)
        write_json(new / CONFIG, choice.settings(settings, layers.keys, model.dtype, shapes, noted))
        if origin is not None and elsewhere:
            origin.companions(folder).copy_to(new)
            fold_tokenizer(new, folder)
            for path in weight_files(new):
                restrict(path, origin.weights()[0])
        try:
            check_folder(new, layers.keys.model if _needs_its_own_class(model, folder) else None)
        except ValueError as error:
            reason = str(error).replace(str(new), str(folder))
            raise ValueError(f"the model is not saved, since it could not be loaded again: {reason}") from None


def _needs_its_own_class(model: Any, folder: Path) -> bool:
    """`load` cannot build a class from outside transformers, so such a model never replaces one of another class."""
    if type(model).__module__.startswith("transformers."):
        return False
    try:
        return read_json(folder / CONFIG).get("architectures") == [type(model).__name__]
    except ValueError:
        return True


def _write_configs(model: Any, origin: Origin | None, new: Path) -> dict[str, Any]:
    if model.can_generate():
        model.generation_config.save_pretrained(new)
    forget_storage(config := copy.deepcopy(model.config))
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model._auto_class is not None:  # its class came with a checkpoint, and goes with this one
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, new, config=config)
    config.save_pretrained(new)
    kept = {key: value for key, value in (origin.source.settings if origin else {}).items() if key in _UNSAVED}
    # The tensors are named by the rules of this type, which may not be that of the config's class.
    return kept | read_json(new / CONFIG) | {"model_type": model.config.model_type}


def _plain_state(model: Any, layers: Layers, whole: State) -> dict[str, torch.Tensor]:
    """All but the quantized weights, with tied tensors once."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    named = {
        name: each for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, QuantizedLayer)
    }
    own = {f"{name}.{key}" for name, layer in named.items() for key in layer.state_dict() if key not in _BIASES}
    state = {key: tensor for key, tensor in whole.items() if key not in own}
    sites = [each.site for each in layers.operands.values()]
    for site in sites:
        if site.biased:
            joined = state.pop(f"{site.name}.gate_up_bias")
            bias = state[f"{site.parts[0].parameter}_bias"] = torch.empty_like(joined)
            for part, half in zip(site.parts, joined.chunk(len(site.parts) - 1, 1), strict=False):
                bias[:, part.rows] = half
            state[f"{site.parts[-1].parameter}_bias"] = state.pop(f"{site.name}.down_bias")
    wanted = layers.keys.model.state_dict(keep_vars=True)
    # A tensor that is tied needs only one of its names.
    present = {
        id(wanted[key]) for key in (*state, *(part.parameter for site in sites for part in site.parts)) if key in wanted
    }
    for key, expected in wanted.items():
        if key in state:
            check_shape(key, state[key].shape, expected.shape)
        elif id(expected) not in present:
            raise ValueError(f"it has no {key}, which its config calls for")
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    if strangers := [key for key in state if key not in wanted]:
        raise ValueError(f"it has {strangers[0]}, which its config does not give, so nothing reads it")
    return state if is_untied(layers.keys.model) else remove_tied_weights_from_state_dict(state, model)


def _bundles(
    layers: Layers, plain: dict[str, torch.Tensor], choice: Choice, quantized: Bundles, spare: Shards
) -> Bundles:
    keys = layers.keys
    # What transformers would join cannot be joined once a part of it is quantized.
    is_broken_up = any(part.parameter in keys.rearranged for site in choice.sites for part in site.parts)
    as_held = {*(keys.stacked if choice.packs_experts else ()), *(keys.rearranged if is_broken_up else ())}
    fused = {key: tensor for key, tensor in plain.items() if key in as_held}
    for key, tensor in (fused | as_saved(keys.model, {key: plain[key] for key in plain if key not in fused})).items():
        yield _apart({key: tensor})
    for site in choice.sites:
        yield from map(_apart, choice.bundles(site, layers.operands[site.name].matrix, layers.dtype))
    yield from map(_apart, quantized)
    yield from ({key: spare.read(key)} for key in spare)


def _apart(bundle: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory, as experts and their scales may."""
    return {
        key: each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, each in bundle.items()
    }
