"""What a quantization config says to fewbits alone, and how it keeps out readers that would misread the tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checks import FLOATS
from fewbits._formats import as_format, canonical

KEY = "fewbits"


def noted(
    config: dict[str, Any], meant: dict[str, Scheme], spare: Sequence[str], dtype: torch.dtype | None
) -> dict[str, Any]:
    """With each layer's own scheme, the tensors that are kept though the model lacks them, and the model's dtype."""
    names: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in meant.items():
        names[scheme].append(name)
    schemes = [
        {"weight": canonical(weight), "activation": activation and canonical(activation), "static": static}
        | ({"layers": layers} if len(names) > 1 else {})
        for (weight, activation, static), layers in names.items()
    ]
    notes = {
        key: value
        for key, value in (("schemes", schemes), ("spare", list(spare)), ("dtype", dtype and FLOATS[dtype]))
        if value
    }
    return config | {KEY: notes} if notes else config


def tied(config: dict[str, Any]) -> dict[str, Any]:
    """The output head is a copy of the embedding."""
    return config | {KEY: config.get(KEY, {}) | {"tied": True}}


def is_tied(settings: dict[str, Any]) -> bool:
    """Of the whole of config.json."""
    return (settings.get("quantization_config") or {}).get(KEY, {}).get("tied") is True


def sealed(config: dict[str, Any]) -> dict[str, Any]:
    """transformers passes over a method that it does not know. It and vLLM both raise, with these words, on this."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "only fewbits.load reads this checkpoint",
        KEY: {"sealed": config},
    }


def for_servers(config: dict[str, Any]) -> dict[str, Any]:
    """compressed-tensors rejects this status, which vLLM does not read."""
    return config | {"quantization_status": "not for transformers; use fewbits.load or vLLM"}


def unsealed(config: dict[str, Any]) -> dict[str, Any]:
    return config.get(KEY, {}).get("sealed", config)


def spare_of(config: dict[str, Any]) -> frozenset[str]:
    return frozenset(config.get(KEY, {}).get("spare", ()))


def dtype_of(config: dict[str, Any]) -> torch.dtype | None:
    name = config.get(KEY, {}).get("dtype")
    return name and {text: dtype for dtype, text in FLOATS.items()}[name]


def meaning(config: dict[str, Any], activations: bool) -> Callable[[str], Scheme | None]:
    """From a layer's name to the scheme that is noted for it."""
    found: dict[str | None, Scheme] = {}
    for each in config.get(KEY, {}).get("schemes", ()):
        activation = as_format(each["activation"]) if activations and each["activation"] else None
        scheme = Scheme(as_format(each["weight"]), activation, activation is not None and each["static"] is True)
        found |= dict.fromkeys(each.get("layers", [None]), scheme)
    return lambda layer: found.get(layer, found.get(None))
