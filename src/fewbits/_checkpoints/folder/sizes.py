"""Sizes in a config that its tensors cannot match, and the keys that are to blame."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._checkpoints.folder.shards import Misfit, Shards
from fewbits._checkpoints.folder.sources import Source

_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|depths?|(en|de)coder_layers")
_EXPERTS = re.compile(r"(\w+_)?experts")
_WIDTHS = re.compile(
    r"\w*(size|dims?|heads?|experts|rank|channels|width|labels|embeddings|positions|groups)\w*|[dn]_\w+"
)
_SHARED = 64  # layers that a model may have beyond its tensors', since some share their weights
_MOST_NAMED = 6


def check_counts(source: Source, shards: Shards) -> None:
    """Before anything is built, since that takes time and memory for each layer."""
    numbers = (number for key in shards for number in re.findall(r"(?<!experts)\.(\d{1,9})\.", f".{key}"))
    most = 1 + max(map(int, numbers), default=0)
    for path, key, value in _numbers(source.settings):
        if _LAYERS.fullmatch(key) and not -1 <= value <= 2 * most + _SHARED:
            raise ValueError(f"{source.config} has {path} = {value}, but its tensors have at most {most} layers")
        if _EXPERTS.fullmatch(key) and value > max(len(shards), _longest(shards)):
            raise ValueError(f"{source.config} has {path} = {value}, which is more than its tensors hold")


@contextmanager
def within_reason(shards: Shards) -> Iterator[None]:
    """Stops a model that grows far past its tensors, whatever its config calls the count."""
    thread, left = threading.get_ident(), 4 * len(shards) + 1000

    def count(*_: Any) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise ValueError(f"it has far more parameters than the {len(shards)} tensors")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def oversized(source: Source, shards: Shards) -> str:
    """For a message: the sizes that no tensor can have."""
    longest = _longest(shards)
    sizes = [each for each in _numbers(source.settings) if _WIDTHS.fullmatch(each[1]) or _LAYERS.fullmatch(each[1])]
    found = [each for each in sizes if not 0 < each[2] <= longest and "position" not in each[1]]
    return f" (it has {_listed(found)})" if found else ""


@contextmanager
def naming_keys(source: Source) -> Iterator[None]:
    """Adds to a `Misfit` the keys of the config from which the size may come."""
    try:
        yield
    except Misfit as error:
        found = _suspects(source.settings, error)
        raise ValueError(f"{error}. {source.config.name} has {_listed(found)}" if found else str(error)) from None


def _suspects(settings: dict[str, Any], error: Misfit) -> list[tuple[str, str, int]]:
    numbers = list(_numbers(settings))
    if error.sizes is None:
        return [each for each in numbers if _LAYERS.fullmatch(each[1])]
    found, wanted = error.sizes
    sizes = [each for each in numbers if _WIDTHS.fullmatch(each[1]) and 0 < each[2] <= max(found, wanted)]
    # A size is mostly a product of keys, so one that divides it could be changed to give the tensor's.
    factors = [each for each in sizes if wanted % each[2] == 0 and each[2] * found % wanted == 0]
    quotients = [each for each in sizes if "head" in each[1]]
    return list(dict.fromkeys([*sorted(factors or sizes, key=lambda each: -each[2]), *quotients]))


def _numbers(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, int]]:
    """The path, the key and the value of each integer."""
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("label2id", "quantization_config"):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) is int:
            yield prefix + key, key, value
        elif isinstance(value, list) and key == "depths":
            yield from ((prefix + key, key, each) for each in value if type(each) is int)


def _longest(shards: Shards) -> int:
    """No axis of a weight is longer, even if eight of its elements share a word."""
    return 8 * max((size for entry in shards.values() for size in entry.shape), default=0)


def _listed(found: Sequence[tuple[str, str, int]]) -> str:
    return ", ".join(f"{path} = {value}" for path, _, value in found[:_MOST_NAMED])
