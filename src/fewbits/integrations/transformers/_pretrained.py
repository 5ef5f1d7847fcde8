"""`from_pretrained` for quantized checkpoints.

transformers' quantizers are each tied to another library's layers, and it has none for some conventions. So the method
itself is wrapped. A kind that fewbits does not read goes to transformers' own, and damage is an error.
"""

import copy
import functools
import inspect
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils import cached_file

from fewbits._checkpoints.contents import Contents, contents_of, convention_of
from fewbits._checkpoints.conventions.parsing import TEXT_PARTS, quantization_settings
from fewbits._checkpoints.folder.adapters import check_adapter
from fewbits._checkpoints.folder.configs import build, forget_storage, generation_config, nested, without_code
from fewbits._checkpoints.folder.hub import Hub
from fewbits._checkpoints.folder.shards import CONFIG, Unread
from fewbits._checkpoints.folder.sources import ADAPTER_CONFIG, QUANTIZATION_FILES, Source, locate
from fewbits._checkpoints.loading import as_read_from, finish
from fewbits._checkpoints.model.sites import is_in_body
from fewbits._checkpoints.placing import Places, Request
from fewbits._checks import FLOATS
from fewbits.nn._interop.pretrained import FOLDERS

SWITCH = "FEWBITS_TRANSFORMERS"
_OF_HUB = ("cache_dir", "token", "local_files_only", "force_download", "subfolder")
_OF_PLACES = ("device_map", "max_memory", "offload_folder")
_OF_ADAPTER = ("adapter_kwargs", "adapter_name")
# With any of these the caller asks for something of transformers' own.
_THEIRS = (
    *("quantization_config", "state_dict", "gguf_file", "variant", "key_mapping"),
    *("tp_plan", "tp_size", "distributed_config", "device_mesh"),
)


def install() -> None:
    theirs = transformers.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(theirs)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        is_ours = os.environ.get(SWITCH) != "0" and name is not None and not args and not cls.is_remote_code()
        load = functools.partial(theirs, cls)
        if is_ours and all(kwargs.get(key) is None for key in _THEIRS) and (source := _source(name, kwargs)):
            try:
                plan = _surveyed(cls, name, source, kwargs)
            except Unread as error:
                if not _is_known(source.settings):
                    raise  # transformers would take the codes for the weights
                warnings.warn(f"fewbits leaves this checkpoint to transformers: {error}", stacklevel=2)
                load = functools.partial(_complete, load, source)
            else:
                return _load(functools.partial(_complete, load, source), plan)
        result = load(name, *args, **kwargs)
        if name is not None and any(kwargs.get(key) for key in ("cache_dir", "subfolder", "revision")):
            _note_folder(result[0] if isinstance(result, tuple) else result, name, kwargs)
        return result

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


class _Plan(NamedTuple):
    source: Source
    contents: Contents
    dtype: torch.dtype
    places: Places
    options: dict[str, Any]  # what is left for transformers


def _source(name: Any, kwargs: dict[str, Any]) -> Source | None:
    """None for a checkpoint that is not quantized, and for weights that have no config but the caller's."""
    if os.path.isfile(name) or not _is_quantized(name, kwargs):
        return None
    hub = Hub(**{key: kwargs[key] for key in _OF_HUB if kwargs.get(key) is not None})
    is_folder = os.path.isdir(name)
    if is_folder and not any(Path(name, hub.subfolder, each).exists() for each in (CONFIG, ADAPTER_CONFIG)):
        return None
    source = locate(name if is_folder else str(name), None if is_folder else kwargs.get("revision"), False, hub)
    if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):  # an Auto class has found it
        source = source._replace(adapter=None, adapter_id=None)
    return None if quantization_settings(source) is None else source


def _is_known(settings: dict[str, Any]) -> bool:
    """Whether transformers finds a quantizer of its own in config.json. It reads no other file for one."""
    parts = (each for each in (settings, *map(settings.get, TEXT_PARTS)) if isinstance(each, dict))
    found = next(filter(None, (each.get("quantization_config") for each in parts)), None)
    try:
        return isinstance(found, dict) and AutoHfQuantizer.supports_quant_method(found)
    except (TypeError, ValueError):  # it names no method
        return False


def _complete(theirs: Any, source: Source, name: Any, output_loading_info: bool = False, **options: Any) -> Any:
    """transformers fills in what is missing with random numbers, which is right only for a new head."""
    model, report = theirs(name, output_loading_info=True, **options)
    saved: list[Any] = [getattr(transformers, str(each), None) for each in source.settings.get("architectures") or ()]
    saved = [each for each in saved if hasattr(each, "can_generate")]
    has_head = type(model) in saved or (model.can_generate() and all(each.can_generate() for each in saved))
    for key in sorted(report["missing_keys"]):
        if is_in_body(model, key) or (has_head and model.base_model is not model):
            raise ValueError(f"the tensor {key!r}, which the config calls for, is missing from {source.folder}")
    return (model, report) if output_loading_info else model


def _surveyed(cls: Any, name: Any, source: Source, kwargs: dict[str, Any]) -> _Plan:
    convention_of(source, True)  # so that what cannot be read is not downloaded
    given = {key: kwargs[key] for key in (*_OF_HUB, "revision") if key in kwargs}
    taken = (*given, *_OF_PLACES, "config", "dtype", "torch_dtype", "offload_buffers")
    options = {key: value for key, value in kwargs.items() if key not in taken}
    if isinstance(config := kwargs.get("config"), transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        kept = {key: options.pop(key) for key in (*_OF_ADAPTER, "output_loading_info") if key in options}
        config, options = cls.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **given, **options
        )
        options |= kept
    forget_storage(config)
    own = {key: options[key] for key in options.keys() & inspect.signature(cls.__init__).parameters.keys()}
    source.fetch_weights()
    contents = contents_of(source, source.shards(), True, build(cls, config, **own), whole=False)
    if source.adapter is not None:
        check_adapter(source.adapter)
    asked = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
    dtype = contents.dtype if asked == "auto" else getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise Unread(f"dtype is {asked!r}; it must be float32, float16 or bfloat16")
    device_map = torch.get_default_device() if kwargs.get("device_map") is None else kwargs["device_map"]
    request = Request(device_map, kwargs.get("max_memory"), kwargs.get("offload_folder"))
    try:
        return _Plan(source, contents, dtype, request.places(contents, dtype), options)
    except ValueError as error:  # transformers has more kinds of devices
        raise Unread(str(error)) from None


def _load(theirs: Any, plan: _Plan) -> Any:
    source, contents, dtype, places, options = plan
    adapter, adapter_name = dict(options.pop("adapter_kwargs", None) or {}), options.pop("adapter_name", "default")
    generation, config = options.pop("generation_config", None) or generation_config(source), contents.empty.config
    with without_code(config):
        result = theirs(
            None,
            config=config,
            state_dict=contents.state(dtype),
            dtype=dtype,
            device_map="cpu",
            generation_config=generation,
            **options,
        )
    model = as_read_from(source, result[0] if isinstance(result, tuple) else result, contents.empty, generation)
    finish(model, source, contents, places)
    if (path := adapter.pop("_adapter_model_path", None)) is not None:
        reach = {key: value for key, value in vars(source.hub).items() if key in ("cache_dir", "token") and value}
        model.load_adapter(path, adapter_name=adapter_name, adapter_kwargs=reach | adapter)
    return result


def _is_quantized(name: Any, kwargs: dict[str, Any]) -> bool:
    """It costs an unquantized model no request but for `QUANTIZATION_FILES`. transformers reports what is wrong."""
    try:
        if isinstance(config := kwargs.get("config"), transformers.PreTrainedConfig):
            parts = [vars(each) for each in nested(config)]
        elif path := _file(name, CONFIG, kwargs):
            settings = json.loads(path.read_bytes())
            parts = [settings, *(each for each in settings.values() if isinstance(each, dict))]
        else:
            return False
        if found := [
            each[key] for each in parts for key in ("quantization_config", "compression_config") if each.get(key)
        ]:
            return isinstance(found[0], dict)  # an object is the caller's own
        return any(_file(name, file, kwargs) for file in QUANTIZATION_FILES.values())
    except (AttributeError, OSError, ValueError):
        return False


def _file(name: Any, file: str, kwargs: dict[str, Any]) -> Path | None:
    reach = {key: kwargs[key] for key in (*_OF_HUB, "revision", "proxies") if kwargs.get(key) is not None}
    quiet = {f"_raise_exceptions_for_{each}": False for each in ("gated_repo", "missing_entries", "connection_errors")}
    found = cached_file(name, file, **reach, **quiet)
    return Path(found) if found else None


def _note_folder(model: Any, name: Any, kwargs: dict[str, Any]) -> None:
    """transformers keeps only the name, and a save must find what the folder holds besides the model."""
    try:
        path = _file(name, CONFIG, kwargs | {"local_files_only": True, "force_download": False})
    except (OSError, ValueError):
        return
    if path is not None and str(model.name_or_path) == str(name):
        vars(model)[FOLDERS] = {str(name): str(path.absolute())}
