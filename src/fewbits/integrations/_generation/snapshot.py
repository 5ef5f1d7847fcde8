"""All that a trace of a model depends on, read at each `generate`, and the twin of the model that is traced.

A trace and its CUDA graph copy no weight and keep none alive. They know a tensor by its place in `Snapshot.tensors`.
"""

import copy
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from logging import Logger
from operator import attrgetter, call, itemgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from transformers import PreTrainedConfig

from fewbits._compat import forward_hooks, has_global_forward_hooks
from fewbits._formats import Format
from fewbits._qtensor import Wrapper
from fewbits.integrations._attention import NAME, WITHOUT_SOFTCAP
from fewbits.integrations._generation.user_code import Variables, is_users

_SIMPLE = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device, Format])
_CONTAINERS = (list, tuple, set, frozenset, deque)
_PARTS: dict[Any, Callable[[Any], tuple[Any, ...]]] = {
    partial: lambda each: (each.func, *each.args, each.keywords),
    MethodType: lambda each: (each.__func__, each.__self__),
    property: lambda each: (each.fget,),
    (staticmethod, classmethod): lambda each: (each.__func__,),
}
# Every module's own, and those of a model that its forward pass does not read.
_UNREAD = {*vars(torch.nn.Module()), "generation_config", "hf_quantizer", "_fewbits_origin", "_fewbits_folders"}
_REPLACED_CALLS = ("forward", "_compiled_call_impl")
_DEEPEST = 6
_TABLES = itemgetter("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_LAYOUT = attrgetter("shape", "dtype", "is_cuda")
SERVED = (
    None,
    NAME,
    WITHOUT_SOFTCAP,
    "eager",
    "sdpa",
    "flex_attention",
    *(f"flash_attention_{version}" for version in (2, 3, 4)),
)


class Snapshot:
    """Attributes:
    description: What the model's Python may branch on. It holds no module and no tensor.
    tensors: The plain tensors of all the modules, each once.
    refusal: Why no trace could stand for the model, if that shows already.
    has_user_code: Whether any of its code is not a known library's.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.description: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.refusal = "a forward hook is registered for all modules" if has_global_forward_hooks() else None
        self.modules: list[torch.nn.Module] = []
        self.wrappers: list[Wrapper] = []
        self.containers: list[Any] = []  # the dicts, lists and namespaces that it read besides
        self._numbers: dict[int, int] = {}  # of all that has been described, by id
        self.has_user_code, self.is_watchable = False, True
        self._classes: dict[type, None] = {}
        self._attentions: set[str | None] = set()
        self._module(model)
        self._code()

    def _module(self, module: Any) -> None:
        own, add, kind = vars(module), self.description.append, type(module)
        if self._has_met(module):
            return
        self.modules.append(module)
        self._class(kind)
        if own["training"] or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            self._check_calls(module)
        for name in own.keys() - _UNREAD:
            add(name)
            if type(value := own[name]) in _SIMPLE:
                add(value)
                continue
            if name in _REPLACED_CALLS:
                self.refusal = f"the forward of a {kind.__name__} is replaced, as by accelerate or torch.compile"
            self._value(value, 0)
        for tensors in (own["_parameters"], own["_buffers"]):
            for name, tensor in tensors.items():
                add(name)
                self._tensor(tensor) if tensor is not None else add(None)
        add(tuple(own["_modules"]))
        for child in own["_modules"].values():
            self._module(child) if child is not None else add(None)

    def _check_calls(self, module: torch.nn.Module) -> None:
        """transformers' own hooks do nothing unless hidden states or attentions are asked for."""
        self.description.append(module.training)
        hooks = [each for each in forward_hooks(module) if "output_capturing" not in getattr(each, "__module__", "")]
        if hooks:
            self.refusal = f"a {type(module).__name__} has a forward hook, which must run at every step"

    def _has_met(self, value: Any) -> bool:
        if (number := self._numbers.get(id(value))) is None:
            self._numbers[id(value)] = len(self._numbers)
            return False
        self.description.append(number)
        return True

    def _tensor(self, tensor: Any) -> None:
        if self._has_met(tensor):
            return
        if type(tensor) is torch.nn.Parameter or type(tensor) is torch.Tensor:
            self.tensors.append(tensor)
            self.description.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()))
        elif isinstance(tensor, Wrapper):
            self.wrappers.append(tensor)
            self.description.append((tensor.dtype, tensor._description, tensor._arrangement, tensor._is_whole))
            for q in tensor._pieces:
                for part in (q.data, q.scale, q.zero_point, q.global_scale):
                    if part is not None:
                        self._tensor(part)
        else:
            self.refusal = f"it holds a {type(tensor).__name__}"

    def _value(self, value: Any, depth: int) -> None:
        add = self.description.append
        if type(value) in _SIMPLE:
            add(value)
        elif isinstance(value, torch.Tensor):
            self._tensor(value)
        elif isinstance(value, torch.nn.Module):
            self._module(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif depth == _DEEPEST or isinstance(value, ModuleType | Logger):
            add(id(value))
        elif parts := next((parts(value) for kind, parts in _PARTS.items() if isinstance(value, kind)), None):
            for each in parts:  # a module is the one that holds it, or a wrapper around the model
                add(id(each)) if isinstance(each, torch.nn.Module) else self._value(each, depth + 1)
        elif isinstance(value, (dict, *_CONTAINERS)):
            self.containers.append(value)
            add(tuple(map(str, value)) if isinstance(value, dict) else len(value))
            for each in value.values() if isinstance(value, dict) else value:
                add(each) if type(each) in _SIMPLE else self._value(each, depth + 1)
        elif hasattr(value, "tobytes"):  # an array, which can change in place
            add((type(value), getattr(value, "shape", None), value.tobytes()))
            self.is_watchable = False
        elif not hasattr(value, "__dict__"):
            add((id(value), value))  # so that no other object gets its id
        elif not self._has_met(value):
            self._class(type(value))
            self._value(vars(value), depth + 1)
            if isinstance(value, PreTrainedConfig):
                self._attentions.add(value._attn_implementation)

    def _function(self, function: FunctionType) -> None:
        self.description.append(weakref.ref(function))
        if is_users(function) and not self._has_met(function):
            self.has_user_code = True
            self.containers.append(variables := Variables(function))
            for each in variables:
                self._value(each, 0)
        elif isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
            self._function(inner)

    def _class(self, kind: type) -> None:
        self.description.append(weakref.ref(kind))
        if kind not in self._classes:
            self._classes[kind] = None
            for base in filter(is_users, kind.__mro__):
                self.containers.append(vars(base).values())
                for name, each in list(vars(base).items()):
                    if isinstance(each, FunctionType) or not name.startswith("__"):
                        self._value(each, 0)

    def _code(self) -> None:
        """A library's method or global that is patched changes the model too."""
        kinds = dict.fromkeys(map(type, self.modules))
        bases = {base: None for kind in kinds for base in kind.__mro__ if not base.__module__.startswith("fewbits")}
        names = {base.__module__: None for base in bases if "forward" in vars(base)}
        files = list(filter(None, map(sys.modules.get, names)))
        for space in (each for each in (*bases, *files) if not is_users(each)):
            self.containers.append(values := vars(space).values())
            for each in [each for each in values if type(each) in _CODE]:
                self._value(each, 0)
        if unserved := self._attentions.difference(SERVED):
            self.refusal = f"its attention is {unserved.pop()!r}"
        if "eager" in self._attentions and any(is_users(vars(each).get("eager_attention_forward")) for each in files):
            self.refusal = "its eager attention is not transformers' own"


_CODE = _SIMPLE | {FunctionType}


class Watch:
    """Tells whether a snapshot still holds, in a tenth of the time that a new one takes.

    It compares the `id` of all that the snapshot read. An `id` stands for one object while that lives, so the end of
    one counts as a change. Those that cannot tell of their end, such as numbers, are kept alive.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.refusal, self.has_user_code = snapshot.refusal, snapshot.has_user_code
        self._ended: list[Any] = [] if snapshot.is_watchable else [None]
        self._containers = snapshot.containers + [e.values() for e in snapshot.containers if isinstance(e, dict)]
        parts = {id(part) for each in snapshot.wrappers for q in each._pieces for part in vars(q).values()}
        loose = [each for each in snapshot.tensors if id(each) not in parts]  # whose layouts can change in place
        objects = snapshot.modules, snapshot.wrappers, loose, snapshot.tensors
        self._objects: list[Any] = [[weakref.ref(each, self._ended.append) for each in kind] for kind in objects]
        self._addresses = list(map(torch.Tensor.data_ptr, snapshot.tensors))
        self._getters = [_getter(*sorted(vars(each).keys() - _UNREAD)) for each in snapshot.modules]
        values, self._layouts = self._read(*objects[:3])
        self._ids, pieces = list(map(id, values)), {id(each._pieces) for each in snapshot.wrappers}
        distinct = {id(each): each for each in values if id(each) not in pieces}.values()  # whose tensors are watched
        self._kept = [weakref.ref(e, self._ended.append) if type(e).__weakrefoffset__ else e for e in distinct]

    def _read(self, modules: list[Any], wrappers: list[Any], loose: list[Any]) -> tuple[list[Any], list[Any]]:
        """What is compared by `id`, and what by value. It is all done by built-in functions, for their speed."""
        owns: list[Any] = list(map(vars, modules))
        tables: list[Any] = list(chain.from_iterable(map(_TABLES, owns)))
        values = chain(map(call, self._getters, owns), map(dict.values, filter(None, tables)), self._containers)
        layouts = [*map(type, modules), *map(len, owns), *map(len, tables), has_global_forward_hooks()]
        layouts += [*map(_LAYOUT, loose), *map(torch.Tensor.stride, loose), *map(attrgetter("dtype"), wrappers)]
        return [*chain.from_iterable(values), *map(attrgetter("_pieces"), wrappers)], layouts

    def alive(self) -> list[torch.Tensor] | None:
        """The snapshot's tensors, if they all still have their memory."""
        tensors: list[Any] = list(map(call, self._objects[3]))
        return None if self._ended or list(map(torch.Tensor.data_ptr, tensors)) != self._addresses else tensors

    def tensors(self) -> list[torch.Tensor] | None:
        """The snapshot's, unless anything has changed."""
        objects = [list(map(call, kind)) for kind in self._objects[:3]]
        if self._ended:
            return None
        try:
            values, layouts = self._read(*objects)
        except KeyError:  # an attribute has been deleted
            return None
        return self.alive() if layouts == self._layouts and list(map(id, values)) == self._ids else None


@cache
def _getter(*names: str) -> Any:
    """It gives a tuple, since it has at least two names."""
    return itemgetter("training", "training", *names)


def twin_of(model: torch.nn.Module) -> Any:
    """The same tensors in modules and configs of its own, with our attention. Other threads may be using the model."""
    twins: dict[int, Any] = {}

    def twin(value: Any) -> Any:
        own: Any
        if isinstance(value, dict | list):
            own = copy.copy(value)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                own[key] = twin(each)
            return own
        if not isinstance(value, torch.nn.Module | PreTrainedConfig):
            return value
        if id(value) not in twins:
            own = twins[id(value)] = object.__new__(type(value))
            vars(own).update({name: twin(each) if _may_hold(each) else each for name, each in vars(value).items()})
            if isinstance(value, PreTrainedConfig):
                is_sdpa = value._attn_implementation == "sdpa"
                vars(own)["_attn_implementation_internal"] = WITHOUT_SOFTCAP if is_sdpa else NAME
        return twins[id(value)]

    return twin(model)


def _may_hold(value: Any) -> bool:
    return type(value) in (dict, list) or isinstance(value, torch.nn.Module | PreTrainedConfig)
