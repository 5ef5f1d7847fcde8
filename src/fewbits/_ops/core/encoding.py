"""A call as text, which is how it crosses `torch.library`. Nothing else reads or writes that text.

A call is a `static` NamedTuple of None, flags, integers, names, dtypes, formats, and tuples and `static`s of those.
"""

import json
import operator
from typing import Any, TypeVar

import torch

from fewbits._formats import Format, as_format, canonical
from fewbits._ir import kept

T = TypeVar("T", bound=type)
_READERS: dict[str, Any] = {
    "tuple": lambda *items: items,
    "dtype": lambda name: getattr(torch, name.removeprefix("torch.")),
    "Format": as_format,
}


def static(kind: T) -> T:
    """Lets a NamedTuple be a call, or a part of one."""
    if _READERS.setdefault(kind.__name__, kind) is not kind:
        raise TypeError(f"another part of a call is named {kind.__name__}")
    return kind


def to_text(value: Any) -> str:
    """JSON, written so that Dynamo can follow. No name has a character that would need escaping."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(operator.index(value))  # `index` makes Dynamo fix a symbolic number
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, torch.dtype):
        return f'["dtype","{value}"]'
    if isinstance(value, Format):
        return f'["Format","{canonical(value)}"]'
    return "[" + ",".join([f'"{type(value).__name__}"', *[to_text(item) for item in value]]) + "]"


@kept
def from_text(text: str) -> Any:
    return _read(json.loads(text))


def _read(value: Any) -> Any:
    return _READERS[value[0]](*map(_read, value[1:])) if isinstance(value, list) else value
