"""Whether a module's attributes are still those with which its `forward` was traced."""

import inspect
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

_OF_ANY_MODULE = frozenset([*dir(torch.nn.Module()), "forward"])


class Attributes:
    """Those of a module now, with the defaults of its class."""

    def __init__(self, module: torch.nn.Module) -> None:
        defaults = inspect.getmembers_static(type(module), lambda value: value is None or _is_value(value))
        found = dict(defaults) | vars(module)
        self._module, self._names = module, _OF_ANY_MODULE.union(found)
        self._all = [(name, value, _is_value(value)) for name, value in found.items() if name not in _OF_ANY_MODULE]
        # Dynamo refuses other objects, or takes one for another although it is the same.
        self._traceable = [
            (name, value, by_value)
            for name, value, by_value in self._all
            if by_value or value is None or isinstance(value, FunctionType | BuiltinFunctionType)
        ]

    def are_kept(self) -> bool:
        """A new name can hide a method. One with an underscore is taken for another library's note."""
        compiling = torch.compiler.is_compiling()
        for name, value, by_value in self._traceable if compiling else self._all:
            now = getattr(self._module, name, None)
            if (type(now) is not type(value) or now != value) if by_value else now is not value:
                return False
        return compiling or all(name[0] == "_" for name in vars(self._module).keys() - self._names)


def _is_value(value: Any) -> bool:
    return all(map(_is_value, value)) if type(value) is tuple else isinstance(value, int | float | str)
