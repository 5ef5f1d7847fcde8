"""Whether a module's attributes are still those with which its `forward` was traced."""

import inspect
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_OF_ANY_MODULE = frozenset([*dir(torch.nn.Module()), "forward"])


class Attributes:
    """Those of a module now, with the defaults of its class."""

    def __init__(self, module: torch.nn.Module) -> None:
        defaults = inspect.getmembers_static(type(module), lambda member: member is None or _is_value(member))
        found = dict(defaults) | vars(module)
        self._module, self._names = module, _OF_ANY_MODULE.union(found)
        self._all = [(name, value, _is_value(value)) for name, value in found.items() if name not in _OF_ANY_MODULE]
        self._traceable = [each for each in self._all if _dynamo_compares(each[1])]
        functions = inspect.getmembers(type(module), _dynamo_compares)
        self._methods = [name for name, _ in functions if name not in self._names]  # which themselves may not pickle

    def are_kept(self) -> bool:
        """A new name with an underscore is taken for another library's note, unless it hides one of the class."""
        module, compiling = self._module, torch.compiler.is_compiling()
        for name, value, by_value in self._traceable if compiling else self._all:
            now = getattr(module, name, None)
            if (type(now) is not type(value) or now != value) if by_value else now is not value:
                return False
        if compiling:  # Dynamo does not guard the names in a module's `__dict__`
            return all(_function_of(getattr(module, name)) is getattr(type(module), name) for name in self._methods)
        return all(name[0] == "_" and not hasattr(type(module), name) for name in vars(module).keys() - self._names)


def _function_of(member: Any) -> Any:
    return member.__func__ if isinstance(member, MethodType) else member


def _is_value(value: Any) -> bool:
    """NumPy's numbers are left out, since Dynamo takes them for tensors."""
    return all(map(_is_value, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _dynamo_compares(value: Any) -> bool:
    """It refuses other objects, or fails to see that one is itself."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)
    return value is None or isinstance(value, FunctionType) or _is_value(value)
