"""Code that is not a known library's: a user's own module, a patch, or a repository's remote code.

It may read any variable, so a snapshot follows those that it names.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fewbits._compat import is_traced_tensor, pytree

_KNOWN = sys.stdlib_module_names | {
    *("accelerate", "fewbits", "huggingface_hub", "kernels", "numpy", "packaging", "peft", "safetensors"),
    *("tokenizers", "torch", "transformers", "triton", "typing_extensions"),
}


def is_users(value: Any) -> bool:
    """Of a function, a class or a Python module. Any other object is judged by its class."""
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):  # whose `__module__` a decorator may have copied
        name = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0] not in _KNOWN


def calls_user_code(callback: Any) -> bool:
    """A library's streamer, processor or criterion may have been given a function of the user's."""
    given = [each for each in getattr(callback, "__dict__", {}).values() if callable(each)]
    return any(is_users(each.func if isinstance(each, partial) else each) for each in (callback, *given))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(each) for each in code.co_consts if isinstance(each, CodeType)])


class Variables:
    """The values, whenever it is iterated, of what a function reads besides its arguments."""

    def __init__(self, function: FunctionType) -> None:
        self._function, names, own = weakref.ref(function), sorted(_names(function.__code__)), function.__globals__
        modules = [each for each in map(own.get, names) if isinstance(each, ModuleType) and is_users(each)]
        self._globals = [(space, name) for space in (own, *map(vars, modules)) for name in names if name in space]

    def _cells(self) -> tuple[Any, ...]:
        return getattr(self._function(), "__closure__", None) or ()

    def __iter__(self) -> Iterator[Any]:
        yield from (space.get(name) for space, name in self._globals)
        for cell in self._cells():
            contents = None
            with suppress(ValueError):  # it has no value yet
                contents = cell.cell_contents
            yield contents
        yield from (getattr(self._function(), name, None) for name in ("__defaults__", "__kwdefaults__", "__code__"))

    def restore(self, values: list[Any]) -> None:
        for (space, name), value in zip(self._globals, values, strict=False):
            space[name] = value
        for cell, value in zip(self._cells(), values[len(self._globals) :], strict=False):
            cell.cell_contents = value


def undoing(containers: Iterable[Any]) -> Callable[[], None]:
    """What puts back each that a trace has left a tensor without values in, as code does that keeps its results."""
    kinds = dict, list, set, deque, Variables
    saved = [
        (each, dict(each) if isinstance(each, dict) else list(each)) for each in containers if isinstance(each, kinds)
    ]

    def undo() -> None:
        for container, before in saved:
            old, new = (each.values() if isinstance(each, dict) else each for each in (before, container))
            known = set(map(id, old))
            added = pytree.tree_leaves([each for each in new if id(each) not in known])
            if not any(is_traced_tensor(type(each)) for each in added):
                continue
            if isinstance(container, Variables):
                container.restore(list(before))
            else:
                container.clear()
                container.extend(before) if isinstance(container, list | deque) else container.update(before)

    return undo
