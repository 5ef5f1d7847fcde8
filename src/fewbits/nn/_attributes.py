"""Whether a module's attributes are still those with which its `forward` was traced."""

import inspect
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

_OF_ANY_MODULE = frozenset([*dir(torch.nn.Module()), "forward"])


class Attributes:
    """Those of a module now, with the defaults of its class."""

    def __init__(self, module: torch.nn.Module) -> None:
        found = dict(inspect.getmembers_static(type(module), _is_default)) | vars(module)
        values = {name: getattr(module, name) for name in found if name not in _OF_ANY_MODULE}
        self._module, self._names = module, _OF_ANY_MODULE.union(found)
        self._all = [(name, value, _is_value(value)) for name, value in values.items()]
        self._traceable = [each for each in self._all if _dynamo_compares(each[1])]

    def are_kept(self) -> bool:
        """A new name with an underscore is taken for another library's note, unless it hides a method."""
        module, compiling = self._module, torch.compiler.is_compiling()
        for name, value, by_value in self._traceable if compiling else self._all:
            now = getattr(module, name, None)
            if (type(now) is not type(value) or now != value) if by_value else now is not value:
                return False
        added = () if compiling else vars(module).keys() - self._names
        return all(name[0] == "_" and not hasattr(type(module), name) for name in added)


def _is_value(value: Any) -> bool:
    """NumPy's numbers are left out, since Dynamo takes them for tensors."""
    return all(map(_is_value, value)) if type(value) is tuple else type(value) in (bool, int, float, str)


def _is_default(member: Any) -> bool:
    """Of a class. A method is not, for it is bound anew at each look."""
    return isinstance(member, staticmethod) or (_dynamo_compares(member) and not isinstance(member, FunctionType))


def _dynamo_compares(value: Any) -> bool:
    """It refuses other objects, or fails to see that one is itself."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)
    return value is None or isinstance(value, FunctionType) or _is_value(value)
