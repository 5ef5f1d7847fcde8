"""From a folder's config to the convention of its tensors. `methods/` has a file for each.

The tensors say which layers are quantized. The lists of skipped layers in configs leave out routers and heads, and
spell names as some other version of the model did.
"""

import re
from pathlib import Path
from typing import Any

from fewbits._checkpoints.conventions import notes
from fewbits._checkpoints.conventions.decoders import Convention, one_of
from fewbits._checkpoints.conventions.methods import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fbgemm,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
    quark,
    torchao,
    verbatim,
)
from fewbits._checkpoints.folder.shards import Unread, read_json
from fewbits._checkpoints.folder.sources import QUANTIZATION_FILES, Source

METHODS = {
    "fp8": fp8.read,
    "mxfp8": fp8.read_mx,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
    "awq": awq.read,
    "gptq": gptq.read,
    "auto-round": auto_round.read,
    "bitsandbytes": bitsandbytes.read,
    "quark": quark.read,
    "fbgemm_fp8": fbgemm.read,
    "torchao": torchao.read,
}
TEXT_PARTS = ("text_config", "decoder", "generator")  # of a config, where transformers looks too
_SPELLINGS = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "compressed_tensors": "compressed-tensors"}
# Keys by which a config without a `quant_method` shows its method.
_MARKS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "desc_act": "gptq",
    "config_groups": "compressed-tensors",
}


def quantization_settings(source: Source) -> tuple[Path, Any] | None:
    """The quantization config, and the file that has it. Some tools keep some of it in a file of their own."""
    parts: list[Any] = [source.settings, *map(source.settings.get, TEXT_PARTS)]
    parts = [each for each in parts if isinstance(each, dict)]
    inner = filter(None, (each.get("quantization_config") or each.get("compression_config") for each in parts))
    if (found := next(inner, None)) is None:
        apart = ((source.folder / name, _apart(source, method)) for method, name in QUANTIZATION_FILES.items())
        return next(((path, own) for path, own in apart if own), None)
    if not isinstance(found, dict):
        return source.config, found
    beside = {key: each[key] for each in parts for key in each.keys() & {"expert_dtype"}}  # as DeepSeek-V4 has it
    return source.config, _apart(source, method_of(found)) | beside | found


def _apart(source: Source, method: Any) -> dict[str, Any]:
    name = QUANTIZATION_FILES.get(method) if isinstance(method, str) else None
    if name is None or not (source.folder / name).exists():
        return {}
    own = read_json(source.folder / name)
    own = own["quantization"] if isinstance(own.get("quantization"), dict) else own
    return {"quant_method": method} | own if own.keys() & {"quant_algo", "bits", "w_bit"} else {}


def method_of(settings: dict[str, Any]) -> Any:
    named = settings.get("quant_method")
    if "quant_algo" in settings and named in (None, "fp8"):
        return "modelopt"
    if not isinstance(named, str):
        return next((method for key, method in _MARKS.items() if key in settings), named)
    return "modelopt" if named.startswith("modelopt") else _SPELLINGS.get(named.lower(), named.lower())


def read_convention(path: Path, settings: Any, activations: bool) -> Convention:
    """Without `activations`, what the config says of them is not read."""
    try:
        method = method_of(settings := notes.unsealed(settings))
        if method is None and {"bits", "group_size"} <= settings.keys():
            raise ValueError("it has bits and no quant_method, as MLX writes it; MLX's fractional offsets are not read")
        is_ours = method == notes.KEY and notes.KEY in settings
        found = (verbatim.read if is_ours else METHODS[one_of("quant_method", method, METHODS)])(settings, activations)
        return found._replace(
            meant=notes.meaning(settings, activations), spare=notes.spare_of(settings), dtype=notes.dtype_of(settings)
        )
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise Unread(f"{path} has a malformed quantization config: {type(error).__name__}: {error}") from error
    except ValueError as error:
        raise Unread(f"{path}: {error}") from None
